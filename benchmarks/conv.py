"""Convolution beside XLA and PyTorch.

python -m benchmarks.conv --workloads=dense,mobilenet_56
python -m benchmarks.conv --shape='{"x": [8, 32, 32, 64], "window": [3, 3], "out_channels": 64}'
"""

import functools
import math
from typing import Any

import jax
import numpy as np
from absl import app, flags
from jax import lax

import cubek_jax as ck
from benchmarks import harness, ops

WINOGRAD = flags.DEFINE_bool("winograd", False, "Also race Winograd where it applies, and print both errors.")
FUSED = flags.DEFINE_bool("fused", False, "Also race ours with a bias and relu fused in.")

_DEFAULTS = {"strides": 1, "padding": 0, "dilation": 1, "groups": 1}


def operand_shapes(spec: ops.Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    channels = [spec["x"][-1], spec["out_channels"]][:: -1 if spec["family"] == "transposed" else 1]
    return tuple(spec["x"]), (*spec["window"], channels[0] // spec.get("groups", 1), channels[1])


def ours(spec: ops.Spec) -> ops.Spelling:
    op = ck.conv_transpose if spec["family"] == "transposed" else ck.conv
    return functools.partial(op, **{name: spec.get(name, default) for name, default in _DEFAULTS.items()})


def _per_axis(spec: ops.Spec, name: str) -> list[int]:
    return np.broadcast_to(spec[name], len(spec["window"])).tolist()


def _xla(spec: ops.Spec, x: jax.Array, w: jax.Array) -> jax.Array:
    rank = len(spec["window"])
    strides, dilation, sides = (_per_axis(spec, name) for name in ("strides", "dilation", "padding"))
    layouts: Any = tuple(layout.replace("*", "DHW"[-rank:]) for layout in ("N*C", "*IO", "N*C"))
    if spec["family"] == "transposed":
        axes = zip(spec["window"], dilation, sides, strict=True)
        padding = [((taps - 1) * gap - side,) * 2 for taps, gap, side in axes]
        return lax.conv_transpose(x, w, strides, padding, dilation, layouts, transpose_kernel=True)
    padding = [(side, side) for side in sides]
    return lax.conv_general_dilated(x, w, strides, padding, None, dilation, layouts, spec["groups"])


def _torch(spec: ops.Spec, x: harness.Tensor, w: harness.Tensor) -> harness.Tensor:
    """PyTorch has no channels-last layout in 1-D, so a signal is an image of one row."""
    import torch

    rank = len(spec["window"])
    if rank == 1:
        x, w = x[:, None], w[None]
    options = {
        name: [_DEFAULTS[name]] * (rank == 1) + _per_axis(spec, name)
        for name in ("strides", "padding", "dilation")
    }
    name = f"conv{'_transpose' * (spec['family'] == 'transposed')}{max(rank, 2)}d"
    weight = w.movedim((-1, -2), (0, 1))
    y = getattr(torch, name)(
        x.movedim(-1, 1), weight, None, options.pop("strides"), groups=spec["groups"], **options
    )
    return y.movedim(1, -1).squeeze(1) if rank == 1 else y.movedim(1, -1)


def _suits_winograd(spec: ops.Spec) -> bool:
    return spec["window"] == [3, 3] and {*_per_axis(spec, "strides"), *_per_axis(spec, "dilation")} == {1}


def _print_errors(x: jax.Array, w: jax.Array, algorithms: dict[str, ops.Spelling]) -> None:
    """Relative L2, of the result and both gradients, against the direct kernel in f64."""
    (cotangent,) = ops.random(jax.eval_shape(algorithms["direct"], x, w).shape)

    def passes(conv: ops.Spelling, dtype: jax.typing.DTypeLike) -> list[np.ndarray]:
        result, vjp = jax.vjp(conv, x.astype(dtype), w.astype(dtype))
        return [np.asarray(array, np.float64) for array in (result, *vjp(cotangent.astype(dtype)))]

    with jax.enable_x64():
        exact = passes(algorithms["direct"], np.float64)
    for name, conv in algorithms.items():
        errors = [
            np.linalg.norm(a - b) / np.linalg.norm(b)
            for a, b in zip(passes(conv, x.dtype), exact, strict=True)
        ]
        print(f"{name} errors in y, dx, dw: {', '.join(f'{error:.1e}' for error in errors)};", end=" ")
    print()


def _biased_relu(
    conv: ops.Spelling, fused: ops.Spelling, bias: jax.Array, x: jax.Array, w: jax.Array
) -> jax.Array:
    """Rounding decides the side of a sum next to zero, and so its gradient. There `fused` is followed."""
    wide = np.promote_types(x.dtype, np.float32)
    sums = conv(x.astype(wide), w.astype(wide)) + bias
    is_active = jax.numpy.where(abs(sums) < 1e-3, fused(x, w) > 0, sums > 0)
    return jax.numpy.where(is_active, sums, 0).astype(x.dtype)


def build(spec: ops.Spec) -> harness.Case:
    spec = _DEFAULTS | spec
    x, w = ops.random(*operand_shapes(spec))
    xla = functools.partial(_xla, spec)
    positions = x.shape if spec["family"] == "transposed" else jax.eval_shape(xla, x, w).shape
    variants: dict[str, ops.Spelling] = {}
    references: dict[str, ops.Spelling] = {}
    if WINOGRAD.value and spec["family"] != "transposed" and _suits_winograd(spec):
        variants["winograd"] = functools.partial(ours(spec), algorithm="winograd")
        _print_errors(x, w, {"direct": ours(spec)} | variants)
    if FUSED.value:
        (bias,) = ops.random([spec["out_channels"]])
        variants["fused"] = functools.partial(ours(spec), bias=bias, epilogue=jax.nn.relu)
        references["fused"] = functools.partial(_biased_relu, xla, variants["fused"], bias)
    return ops.case(
        spec,
        [x, w],
        functools.partial(ours(spec), blueprint=ops.blueprint()),
        xla,
        functools.partial(_torch, spec),
        flops_per_pass=2 * math.prod(positions[:-1]) * w.size,
        variants=variants,
        references=references,
        torch_orders=[None, (w.ndim - 1, *range(w.ndim - 1))],
    )


if __name__ == "__main__":
    app.run(functools.partial(ops.main, "conv", build))
