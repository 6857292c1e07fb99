"""Plain f64 NumPy versions of every op and its VJP. They share no code with the library.

Each returns `(result, vjp)`, where `vjp(cotangent)` gives the gradients of the array arguments.
"""

import itertools
import math

import numpy as np


def each(value, rank):
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def pads(padding, sizes, spans, strides):
    if not isinstance(padding, str):
        return [tuple(each(entry, 2)) for entry in each(padding, len(sizes))]
    result = []
    for size, span, stride in zip(sizes, spans, strides, strict=True):
        total = max(0, (math.ceil(size / stride) - 1) * stride + span - size)
        small, large = total // 2, total - total // 2
        result.append(
            {"VALID": (0, 0), "SAME": (small, large), "SAME_LOWER": (large, small)}[padding.upper()]
        )
    return result


def matmul(a, b, bias=None, *, transpose_a=False, transpose_b=False):
    left = a[None] if a.ndim == 1 else a.swapaxes(-1, -2) if transpose_a else a
    right = b[:, None] if b.ndim == 1 else b.swapaxes(-1, -2) if transpose_b else b
    full = left @ right + (0 if bias is None else bias)
    y = full.squeeze(tuple(axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1))

    def back_to(gradient, like, x, transposed):
        gradient = gradient.sum(tuple(range(gradient.ndim - like.ndim)))
        gradient = gradient.sum(tuple(i for i, size in enumerate(like.shape) if size == 1), keepdims=True)
        return (gradient.swapaxes(-1, -2) if transposed and x.ndim > 1 else gradient).reshape(x.shape)

    def vjp(g):
        g = g.reshape(full.shape)
        da = back_to(g @ right.swapaxes(-1, -2), left, a, transpose_a)
        db = back_to(left.swapaxes(-1, -2) @ g, right, b, transpose_b)
        return [da, db] + ([] if bias is None else [g.sum(tuple(range(g.ndim - 1)))])

    return y, vjp


class _Convolution:
    """The three passes, a tap at a time, on the positions where that tap lies inside the input."""

    def __init__(self, sizes, outputs, w, strides, lows, dilation, groups):
        self.sizes, self.outputs, self.w, self.groups = sizes, outputs, w, groups
        self.taps = []
        for tap in np.ndindex(w.shape[:-2]):
            axes = zip(outputs, strides, tap, dilation, lows, strict=True)
            read = [np.arange(count) * s + t * d - low for count, s, t, d, low in axes]
            kept = [np.flatnonzero((at >= 0) & (at < size)) for at, size in zip(read, sizes, strict=True)]
            inputs = [at[k] for at, k in zip(read, kept, strict=True)]
            self.taps.append((tap, (..., *np.ix_(*inputs), slice(None)), (..., *np.ix_(*kept), slice(None))))

    def split(self, x):
        return x.reshape(math.prod(x.shape[:-1]), self.groups, x.shape[-1] // self.groups)

    def zeros(self, like, sizes, channels):
        return np.zeros((*like.shape[: -len(sizes) - 1], *sizes, channels))

    def forward(self, x):
        y = self.zeros(x, self.outputs, self.w.shape[-1])
        for tap, inputs, outputs in self.taps:
            y[outputs] += np.einsum("pgi,igo->pgo", self.split(x[inputs]), self.split(self.w[tap])).reshape(
                y[outputs].shape
            )
        return y

    def adjoint(self, y):
        x = self.zeros(y, self.sizes, self.w.shape[-2] * self.groups)
        for tap, inputs, outputs in self.taps:
            x[inputs] += np.einsum("pgo,igo->pgi", self.split(y[outputs]), self.split(self.w[tap])).reshape(
                x[inputs].shape
            )
        return x

    def weights(self, x, y):
        w = np.zeros(self.w.shape)
        for tap, inputs, outputs in self.taps:
            w[tap] = np.einsum("pgi,pgo->igo", self.split(x[inputs]), self.split(y[outputs])).reshape(
                w[tap].shape
            )
        return w


def _geometry(x, window, strides, dilation):
    rank = len(window)
    strides, dilation = each(strides, rank), each(dilation, rank)
    return (
        x.shape[-rank - 1 : -1],
        [(k - 1) * d + 1 for k, d in zip(window, dilation, strict=True)],
        strides,
        dilation,
    )


def _bias_gradient(bias, g):
    return [] if bias is None else [g.sum(tuple(range(g.ndim - 1)))]


def conv(x, w, bias=None, *, strides=1, padding="VALID", dilation=1, groups=1):
    sizes, spans, strides, dilation = _geometry(x, w.shape[:-2], strides, dilation)
    pairs = pads(padding, sizes, spans, strides)
    axes = zip(sizes, pairs, spans, strides, strict=True)
    outputs = [max(0, (size + sum(pair) - span) // s + 1) for size, pair, span, s in axes]
    c = _Convolution(sizes, outputs, w, strides, [low for low, _ in pairs], dilation, groups)
    y = c.forward(x) + (0 if bias is None else bias)
    return y, lambda g: [c.adjoint(g), c.weights(x, g), *_bias_gradient(bias, g)]


def conv_transpose(x, w, bias=None, *, strides=1, padding="VALID", output_padding=0, dilation=1, groups=1):
    counts, spans, strides, dilation = _geometry(x, w.shape[:-2], strides, dilation)
    sizes = [count * s for count, s in zip(counts, strides, strict=True)]
    pairs = pads(padding, sizes, spans, strides)
    if not str(padding).upper().startswith("SAME"):
        axes = zip(counts, strides, spans, pairs, each(output_padding, len(counts)), strict=True)
        sizes = [(count - 1) * s + span - sum(pair) + extra for count, s, span, pair, extra in axes]
    c = _Convolution(sizes, counts, w, strides, [low for low, _ in pairs], dilation, groups)
    y = c.adjoint(x) + (0 if bias is None else bias)
    return y, lambda g: [c.forward(g), c.weights(g, x), *_bias_gradient(bias, g)]


def _sliding(x, window_shape, strides, padding, dilation, ceil_mode):
    """For each axis and output: the inputs that it reads, and its number of taps with the padding."""
    window = each(window_shape, x.ndim - 2)
    sizes, spans, strides, dilation = _geometry(x, window, strides, dilation)
    axes = []
    for size, span, s, d, (low, high) in zip(
        sizes, spans, strides, dilation, pads(padding, sizes, spans, strides), strict=True
    ):
        count = (size + low + high - span) // s + 1
        ceiled = math.ceil((size + low + high - span) / s) + 1
        if ceil_mode and not str(padding).upper().startswith("SAME") and (ceiled - 1) * s < size + low:
            count = ceiled
        taps = [range(o * s - low, o * s - low + span, d) for o in range(count)]
        axes.append([([i for i in t if 0 <= i < size], sum(i < size + high for i in t)) for t in taps])
    return axes


def _adaptive(x, output_shape):
    outputs = each(output_shape, x.ndim - 2)
    axes = []
    for size, count in zip(x.shape[-len(outputs) - 1 : -1], outputs, strict=True):
        windows = [range(o * size // count, -(-(o + 1) * size // count)) for o in range(count)]
        axes.append([(window, len(window)) for window in windows])
    return axes


def _windows(x, axes):
    """The images as [batch, position, channel], the result's shape, and each window's positions and taps."""
    batch, sizes = x.shape[: -len(axes) - 1], x.shape[-len(axes) - 1 : -1]
    flat = np.arange(math.prod(sizes)).reshape(sizes)
    windows = [
        (
            flat[np.ix_(*(np.array(inputs, int) for inputs, _ in window))].ravel(),
            math.prod(n for _, n in window),
        )
        for window in itertools.product(*axes)
    ]
    return (
        x.reshape(math.prod(batch), flat.size, x.shape[-1]),
        (*batch, *map(len, axes), x.shape[-1]),
        windows,
    )


def _average(x, axes, count_include_pad):
    images, shape, windows = _windows(x, axes)
    windows = [(places, max(taps if count_include_pad else len(places), 1)) for places, taps in windows]
    y = np.zeros((len(images), len(windows), x.shape[-1]))
    for o, (places, divisor) in enumerate(windows):
        y[:, o] = images[:, places].sum(1) / divisor

    def vjp(g):
        dx, g = np.zeros(images.shape), g.reshape(y.shape)
        for o, (places, divisor) in enumerate(windows):
            dx[:, places] += g[:, o, None] / divisor
        return [dx.reshape(x.shape)]

    return y.reshape(shape), vjp


def _max(x, axes, return_indices):
    images, shape, windows = _windows(x, axes)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    y = np.full((len(images), len(windows), x.shape[-1]), lowest, x.dtype)
    indices = np.full(y.shape, -1)
    for o, (places, _) in enumerate(windows):
        for place in places:
            value = images[:, place]
            wins = (indices[:, o] < 0) | (value > y[:, o]) | np.isnan(value)
            y[:, o], indices[:, o] = np.where(wins, value, y[:, o]), np.where(wins, place, indices[:, o])

    def vjp(g):
        dx = np.zeros(images.shape)
        b, o, c = np.nonzero(indices >= 0)
        np.add.at(dx, (b, indices[b, o, c], c), g.reshape(y.shape)[b, o, c])
        return [dx.reshape(x.shape)]

    return ((y.reshape(shape), indices.reshape(shape)) if return_indices else y.reshape(shape)), vjp


def max_pool(x, window_shape, strides, padding="VALID", *, dilation=1, ceil_mode=False, return_indices=False):
    return _max(x, _sliding(x, window_shape, strides, padding, dilation, ceil_mode), return_indices)


def avg_pool(
    x, window_shape, strides, padding="VALID", *, dilation=1, ceil_mode=False, count_include_pad=True
):
    return _average(x, _sliding(x, window_shape, strides, padding, dilation, ceil_mode), count_include_pad)


def adaptive_avg_pool(x, output_shape):
    return _average(x, _adaptive(x, output_shape), True)


def adaptive_max_pool(x, output_shape, *, return_indices=False):
    return _max(x, _adaptive(x, output_shape), return_indices)


def max_unpool(y, indices, output_shape):
    sizes = each(output_shape, y.ndim - 2)
    batch, channels = y.shape[: -len(sizes) - 1], y.shape[-1]
    flat = (math.prod(batch), math.prod(y.shape[len(batch) : -1]), channels)
    owners = {}
    for (b, row, c), place in np.ndenumerate(np.reshape(indices, flat)):
        if 0 <= place < math.prod(sizes):
            owners[b, place, c] = b, row, c
    x = np.zeros((flat[0], math.prod(sizes), channels))
    for place, owner in owners.items():
        x[place] = y.reshape(flat)[owner]

    def vjp(g):
        dy = np.zeros(flat)
        for place, owner in owners.items():
            dy[owner] = g.reshape(x.shape)[place]
        return [dy.reshape(y.shape)]

    return x.reshape(*batch, *sizes, channels), vjp


def attention(query, key, value, bias=0, mask=True, *, scale=None):
    """The gradients are those of the first three. A masked logit is very low, and not infinite."""
    group, scale = query.shape[2] // key.shape[2], scale or query.shape[-1] ** -0.5
    keys, values = (np.repeat(x, group, 2) for x in (key, value))
    logits = np.where(mask, np.einsum("bqhd,bkhd->bhqk", query, keys) * scale + bias, -1e300)
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    shares /= shares.sum(-1, keepdims=True)

    def vjp(g):
        pulls = np.einsum("bqhd,bkhd->bhqk", g, values)
        slopes = scale * mask * shares * (pulls - (shares * pulls).sum(-1, keepdims=True))
        by_head = np.einsum("bhqk,bqhd->bkhd", slopes, query), np.einsum("bhqk,bqhd->bkhd", shares, g)
        grouped = (x.reshape(*key.shape[:3], group, -1).sum(3) for x in by_head)
        return np.einsum("bhqk,bkhd->bqhd", slopes, keys), *grouped

    return np.einsum("bhqk,bkhd->bqhd", shares, values), vjp
