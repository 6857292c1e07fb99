"""Shapes that fill no vector along their channels, and large pooling windows. Forward passes only.

python -m benchmarks.awkward
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from absl import app, flags
from jax import lax

import cubek_jax as ck
from benchmarks import conv, harness, matmul, ops, pool
from benchmarks.harness import Case, Spec, Tensor


def _filter(spec: Spec) -> Case:
    case = conv.build(spec)
    signal, taps = (np.ravel(array) for array in ops.random(*conv.operand_shapes(spec)))
    by_numpy = {"numpy": lambda: [np.convolve(signal, taps[::-1], "valid").reshape(1, -1, 1)]}
    return dataclasses.replace(case, rivals={**case.rivals, **by_numpy})


def _channels_first(spec: Spec) -> Case:
    groups = spec["x"][1]

    def in_lax(x: jax.Array, w: jax.Array, backend: str | None = None) -> jax.Array:
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)

    def in_torch(x: Tensor, w: Tensor) -> Tensor:
        import torch

        return torch.conv2d(x, w, padding="same", groups=groups)

    return ops.case(spec, ops.random(spec["x"], (groups, 1, 3, 3)), ck.accelerate(in_lax), in_lax, in_torch)


_MAXIMA: Spec = {"op": "max_pool", "x": [8, 20, 20, 256], "strides": 1}
_WORKLOADS: list[tuple[Callable[[Spec], Case], Spec]] = [
    (_filter, {"name": "fir", "x": [1, 1_000_000, 1], "window": [101], "out_channels": 1}),
    (
        conv.build,
        {
            "name": "inverse_stft",
            "family": "transposed",
            "x": [4, 400, 1026],
            "window": [1024],
            "out_channels": 1,
            "strides": 256,
        },
    ),
    (_channels_first, {"name": "channels_first", "x": [8, 64, 56, 56]}),
    (matmul.build, {"name": "thin", "m": 500_000, "k": 3, "n": 3}),
    (pool.build, _MAXIMA | {"name": "max_9", "window": 9, "padding": 4}),
    (pool.build, _MAXIMA | {"name": "max_13", "window": 13, "padding": 6}),
]


def main(argv: Sequence[str]) -> None:
    passes, builders = ops.start(argv), {spec["name"]: build for build, spec in _WORKLOADS}
    specs = harness.chosen([{"family": "awkward"} | spec for _, spec in _WORKLOADS])
    harness.run(
        f"Awkward shapes, {passes}", [functools.partial(builders[spec["name"]], spec) for spec in specs]
    )


if __name__ == "__main__":
    flags.set_default(ops.PASS, "forward")
    app.run(main)
