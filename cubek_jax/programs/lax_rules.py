"""lax's convolution, dot and window primitives, as passes between transposes.

A rule takes the type of lax's result, then the primitive's parameters and operands, which lax has checked.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

from cubek_jax.ops import arguments
from cubek_jax.primitives.liberties import Liberties
from cubek_jax.primitives.pool import PoolPass
from cubek_jax.primitives.product import ProductPass
from cubek_jax.programs import planes
from cubek_jax.programs.forwarding import Parameters
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.arrays import described
from pallas_kernels.problems.dtypes import lowest
from pallas_kernels.problems.geometry import MAX_AXIS, Window, span
from pallas_kernels.problems.pool import Kind
from pallas_kernels.problems.precision import Precision, is_met
from pallas_kernels.problems.product import SLOTS, Form
from pallas_kernels.support.jaxprs import Aval, Equation

Rule = Callable[..., jax.Array]
_MARK = "left to lax: "


class NotCovered(Exception):
    """Raised by a rule where the kernels cannot give lax's result."""


def leaving(reason: str) -> contextlib.AbstractContextManager[None]:
    """Marks the op bound inside as left to lax, by a name scope, which survives every transformation."""
    return jax.named_scope(_MARK + reason)


def why_left(equation: Equation) -> str | None:
    """The reason that `leaving` recorded on this op, or on the op that it is a derivative of, if any."""
    marks = [scope.name for scope in equation.source_info.name_stack.stack if scope.name.startswith(_MARK)]
    return marks[0] if marks and equation.primitive in RULES else None


def _require(holds: bool, reason: str) -> None:
    if not holds:
        raise NotCovered(reason)


def _require_numbers(operands: Sequence[jax.Array], result: Aval, precision: Precision = None) -> None:
    own = {result.dtype, *(x.dtype for x in operands)}
    floats = own <= set(dtypes.FLOATS)
    # Sums wrap in int32, which gives a narrower integer lax's bits, and a wider one other bits.
    wraps = (
        all(x.dtype in dtypes.BYTES for x in operands)
        and result.dtype.kind in "iu"
        and result.dtype.itemsize <= 4
    )
    sources = " and ".join(str(x.dtype) for x in operands)
    _require(floats or wraps, f"the kernels do not sum {sources} into {result.dtype}")
    _require(is_met(precision, own), f"the kernels do not take the dot algorithm {precision} for {sources}")


def _checked(windows: Sequence[Window]) -> tuple[Window, ...]:
    _require(
        1 <= len(windows) <= arguments.MAX_RANK, f"the kernels take 1 to 3 spatial axes, not {len(windows)}"
    )
    try:
        arguments.check_limits(windows)
    except ValueError as error:
        raise NotCovered(str(error)) from None
    return tuple(windows)


def _inverse(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


class _Side(NamedTuple):
    """One of the three arrays of a convolution.

    `axes` locates its two plain axes, among n (batch), c (input features) and k (output features). The groups
    are the major part of the one called `grouped`.
    """

    shape: tuple[int, ...]
    axes: dict[str, int]
    spatial: tuple[int, ...]
    grouped: str

    @property
    def sizes(self) -> list[int]:
        return [self.shape[axis] for axis in self.spatial]

    @property
    def ends_in_space(self) -> bool:
        return self.spatial == tuple(range(2, len(self.shape)))

    def view(self, slot: str, first: str, last: str, groups: int) -> "_View":
        """The view that lays it out as a pass's `slot`, with the groups the major part of the last axis."""
        grouped, split = self.axes[self.grouped], [groups] if groups > 1 else []

        def place(axis: int) -> int:
            return axis + len(split) if axis >= grouped else axis

        shape = (*self.shape[:grouped], *split, self.shape[grouped] // groups, *self.shape[grouped + 1 :])
        spatial, plain = [*map(place, self.spatial)], [place(self.axes[first])]
        major = spatial + plain if slot == "w" else plain + spatial
        return _View(self.shape, shape, [*major, *([grouped] if split else []), place(self.axes[last])])


class _View(NamedTuple):
    original: tuple[int, ...]
    split: tuple[int, ...]
    order: list[int]

    def of(self, x: jax.Array) -> jax.Array:
        x = x.reshape(self.split).transpose(self.order)
        return x.reshape(*x.shape[: len(self.original) - 1], -1)

    def undo(self, x: jax.Array) -> jax.Array:
        x = x.reshape([self.split[axis] for axis in self.order])
        return x.transpose(_inverse(self.order)).reshape(self.original)


def conv(
    result: Aval,
    parameters: Parameters,
    lhs: jax.Array,
    rhs: jax.Array,
    is_adjoint: bool = False,
    algorithm: str = "direct",
) -> jax.Array:
    """lax's convolution as a product pass, between transposes.

    Input `i` and tap `t` meet in output `o` if `i * lhs_dilation + low == o * stride + t * rhs_dilation`.
    A pass has that form with one index, that of its x, undilated. So whichever of the three arrays has steps
    of 1 becomes x, and lax's own gradients come out as the passes that they are, with no zeros stuffed in.
    With no stride either side will do, and `is_adjoint` chooses the result.
    """
    _require_numbers([lhs, rhs], result, parameters["precision"])
    left, right, out = parameters["dimension_numbers"]
    by_batch = parameters["batch_group_count"] > 1
    groups = parameters["feature_group_count"] * parameters["batch_group_count"]
    sides = {
        "lhs": _Side(lhs.shape, {"n": left[0], "c": left[1]}, left[2:], "n" if by_batch else "c"),
        "rhs": _Side(rhs.shape, {"k": right[0], "c": right[1]}, right[2:], "k"),
        "out": _Side(result.shape, {"n": out[0], "k": out[1]}, out[2:], "k"),
    }
    steps = {
        "lhs": parameters["lhs_dilation"],
        "rhs": parameters["rhs_dilation"],
        "out": parameters["window_strides"],
    }
    # lax writes a weight gradient by calling the batch its features, which leaves them in front.
    is_weight_gradient = by_batch or left[1] < left[0]
    w_first = ["out", "rhs"] if is_weight_gradient else ["rhs", "out"]
    choices = ("out", "lhs", "rhs") if is_adjoint else ("lhs", *w_first[::-1])
    x = next((name for name in choices if set(steps[name]) <= {1}), "lhs")
    w, y = w_first if x == "lhs" else ("rhs" if x == "out" else "out", "lhs")
    stuffing = [step - 1 if x == "lhs" else 0 for step in steps["lhs"]]

    windows = []
    for i, (low, _) in enumerate(parameters["padding"]):
        size, taps, outputs = (sides[name].sizes[i] for name in (x, w, y))
        size += (size - 1) * stuffing[i]
        stride, dilation = int(steps[y][i]), int(steps[w][i])
        low = int(low) if x == "lhs" else span(taps, dilation) - 1 - int(low)
        high = (outputs - 1) * stride + span(taps, dilation) - low - size
        windows.append(Window(size, outputs, taps, stride, dilation, low, high))
    form = Form(_checked(windows), groups)

    if any(stuffing):
        gaps = dict(zip(left[2:], stuffing, strict=True))
        lhs = lax.pad(lhs, np.zeros((), lhs.dtype), [(0, 0, gaps.get(axis, 0)) for axis in range(lhs.ndim)])
        sides["lhs"] = sides["lhs"]._replace(shape=lhs.shape)
    ((batch,), (inputs,), (outputs_,)) = (
        sides[one].axes.keys() & sides[other].axes.keys() for one, other in ((x, y), (x, w), (w, y))
    )
    views = {
        x: sides[x].view("x", batch, inputs, groups),
        w: sides[w].view("w", inputs, outputs_, groups),
        y: sides[y].view("y", batch, outputs_, groups),
    }

    def flipped(name: str, array: jax.Array) -> jax.Array:
        return lax.rev(array, sides[name].spatial) if name == w and x != "lhs" else array

    given = {"lhs": lhs, "rhs": rhs}
    slot = SLOTS[(x, w, y).index("out")]
    op = "conv_transpose" if slot == "x" else "conv"
    options = ProductPass(op, form, slot, (), result.dtype, precision=parameters["precision"]).allowing(
        Liberties(algorithm)
    )
    factors = {own: name for own, name in zip(SLOTS, (x, w, y), strict=True) if own != slot}
    arrays = {str(own): views[name].of(flipped(name, given[name])) for own, name in factors.items()}
    if (
        sides[x].ends_in_space
        and sides[y].ends_in_space
        and planes.suits_planes(options.problem(described(arrays)))
    ):
        return flipped("out", views["out"].undo(planes.by_planes(options, arrays)))
    return flipped("out", views["out"].undo(options.bind(arrays)["result"]))


def dot(result: Aval, parameters: Parameters, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    _require_numbers([lhs, rhs], result, parameters["precision"])
    summed, batch = parameters["dimension_numbers"]
    # The sum may run in any order, so it takes the one in which the larger operand is stored.
    order = np.argsort(summed[lhs.size < rhs.size])
    # The rows keep their axes, as instances, so that each can be sharded.
    x, x_sums_first = _matrices(lhs, batch[0], [summed[0][i] for i in order], keeps_axes=True)
    w, w_sums_first = _matrices(rhs, batch[1], [summed[1][i] for i in order], keeps_axes=False)
    form, instances = Form(transpose_x=x_sums_first, transpose_w=not w_sums_first), (False,) * (x.ndim - 2)
    options = ProductPass("matmul", form, "y", instances, result.dtype, precision=parameters["precision"])
    return options.bind({"x": x, "w": jnp.expand_dims(w, range(w.ndim - 2, x.ndim - 2))})["result"].reshape(
        result.shape
    )


def _matrices(
    x: jax.Array, batch: Sequence[int], summed: list[int], keeps_axes: bool
) -> tuple[jax.Array, bool]:
    """`x` as a stack of matrices with its last axis still last, and whether the sum is their first axis."""
    own = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
    sums_first = bool(own and summed) and max(summed) < max(own)
    apart = own[:-1] if keeps_axes and not sums_first else []
    parts = [[axis] for axis in (*batch, *apart)] + (
        [summed, own] if sums_first else [own[len(apart) :], summed]
    )
    shape = [math.prod(x.shape[axis] for axis in part) for part in parts]
    _require(max(shape) <= MAX_AXIS, "the kernels take at most 2^30 elements on an axis")
    return x.transpose([axis for part in parts for axis in part]).reshape(shape), sums_first


class _Pooling(NamedTuple):
    """A window over any axes, as a pool: `order` puts the axes as batch, spatial and channel."""

    order: list[int]
    windows: tuple[Window, ...]
    padding: list[tuple[int, int, int]]

    @staticmethod
    def of(x: jax.Array, parameters: Parameters) -> "_Pooling":
        ones, windows, padding = [1] * x.ndim, [], []
        names = ("window_dimensions", "window_strides", "window_dilation", "base_dilation")
        for size, (low, high), *steps in zip(
            x.shape, parameters["padding"], *(parameters.get(name, ones) for name in names), strict=True
        ):
            taps, stride, dilation, spacing = map(int, steps)
            # Pools neither crop nor dilate their input, so those two are done first.
            padding.append((min(low, 0), min(high, 0), spacing - 1))
            size = span(size, spacing) + min(low, 0) + min(high, 0)
            _require(size > 0, "the padding crops the whole input")
            windows.append(
                Window.sliding(size, taps, stride, dilation, (max(int(low), 0), max(int(high), 0)))
            )
        windows.append(Window(1, 1, 1))
        slides = [(window.taps, window.stride, window.low, window.high) != (1, 1, 0, 0) for window in windows]
        # The axis added after the others serves as the channels only if all the others slide.
        channel = max((axis for axis in range(x.ndim) if not slides[axis]), default=x.ndim)
        others = [axis for axis in (x.ndim, *range(x.ndim)) if axis != channel]

        def spatial() -> list[int]:
            return others[next((i for i, axis in enumerate(others) if slides[axis]), -1) :]

        if len(spatial()) > arguments.MAX_RANK:
            others.sort(key=slides.__getitem__)
        return _Pooling([*others, channel], _checked([windows[axis] for axis in spatial()]), padding)

    def enter(self, x: jax.Array) -> jax.Array:
        return x[..., None].transpose(self.order)

    def leave(self, y: jax.Array) -> jax.Array:
        return y.transpose(_inverse(self.order))[..., 0]

    def padded(self, x: jax.Array, value: float) -> jax.Array:
        return self.enter(lax.pad(x, np.array(value, x.dtype), self.padding) if np.any(self.padding) else x)

    def winners(self, x: jax.Array) -> jax.Array:
        options = PoolPass("max_pool", "max", self.windows, keeps_taps=True, selects_as_lax=True)
        return options.bind({"source": self.padded(lax.stop_gradient(x), lowest(x.dtype))})["taps"]

    def run(self, op: str, kind: Kind, **operands: jax.Array) -> jax.Array:
        return self.leave(PoolPass(op, kind, self.windows, selects_as_lax=True).bind(operands)["result"])


def _max_pooling(x: jax.Array, parameters: Parameters) -> _Pooling:
    _require(x.dtype in dtypes.FLOATS or x.dtype.kind in "iu", f"the kernels do not pool {x.dtype}")
    _require(
        parameters.get("select_prim", primitives.ge_p) is primitives.ge_p, "the kernels have no min pool"
    )
    return _Pooling.of(x, parameters)


def max_pool(result: Aval, parameters: Parameters, x: jax.Array) -> jax.Array:
    pooling = _max_pooling(x, parameters)
    return pooling.run("max_pool", "max", source=pooling.padded(x, lowest(x.dtype)))


def max_pool_tangent(result: Aval, parameters: Parameters, tangent: jax.Array, x: jax.Array) -> jax.Array:
    pooling = _max_pooling(x, parameters)
    return pooling.run("max_pool", "max_pick", source=pooling.padded(tangent, 0), taps=pooling.winners(x))


def max_pool_gradient(result: Aval, parameters: Parameters, cotangent: jax.Array, x: jax.Array) -> jax.Array:
    pooling = _max_pooling(x, parameters)
    gradient = pooling.run("max_pool", "max_route", source=pooling.enter(cotangent), taps=pooling.winners(x))
    uncrop = [(-low, -high, 0) for low, high, _ in pooling.padding]
    return lax.pad(gradient, np.zeros((), x.dtype), uncrop) if np.any(uncrop) else gradient


def sum_pool(result: Aval, parameters: Parameters, x: jax.Array) -> jax.Array:
    _require_numbers([x], result)
    pooling = _Pooling.of(x, parameters)
    return pooling.run("sum_pool", "sum", source=pooling.padded(x, 0))


RULES: dict[core.Primitive, Rule] = {
    primitives.conv_general_dilated_p: conv,
    primitives.dot_general_p: dot,
    primitives.reduce_window_max_p: max_pool,
    primitives.reduce_window_sum_p: sum_pool,
    primitives.select_and_gather_add_p: max_pool_tangent,
    primitives.select_and_scatter_add_p: max_pool_gradient,
}
# The operands in each of which a primitive is linear. A max pool's derivatives only compare their last.
LINEAR_OPERANDS: dict[core.Primitive, tuple[int, ...]] = dict.fromkeys(RULES, (0,)) | {
    primitives.conv_general_dilated_p: (0, 1),
    primitives.dot_general_p: (0, 1),
    primitives.reduce_window_max_p: (),
}
