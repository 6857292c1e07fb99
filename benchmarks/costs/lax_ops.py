"""Times random dots, convolutions and pools of lax, on XLA and on these kernels.

python -m benchmarks.costs.lax_ops            replaces the file of times, from which `fit` prices XLA's work

Most lie where the choice is close: small, thin or degenerate, and in any layout.
"""

import functools
import json
import math
import pathlib
import random
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app
from jax import lax

from benchmarks import machine
from cubek_jax.programs import lax_rules
from cubek_jax.tools import peaks
from pallas_kernels import native
from pallas_kernels.support import jaxprs

FILE = pathlib.Path(__file__).with_name("lax_ops.jsonl")
_COUNTS = {"dot": 300, "conv": 140, "pool": 120}
# Each op lies between these bounds, so that it takes from some microseconds to some milliseconds.
_FEWEST_ELEMENTS, _MOST_ELEMENTS, _MOST_PRODUCTS = 2**12, 2**22, 2**29
_ROUNDS, _LONGEST_SECONDS = 12, 0.1


class Op(NamedTuple):
    """A "dot", "conv" or "pool" with its options, or its gradient in one operand."""

    kind: str
    options: Sequence[Any]
    shapes: Sequence[Sequence[int]]
    dtype: str = "float32"
    gradient: int | None = None

    def apply(self, *operands: jax.Array) -> jax.Array:
        if self.kind == "dot":
            return jnp.einsum(*self.options, *operands)
        if self.kind == "pool":
            name, window, strides, padding = self.options
            initial, combine = (-np.inf, lax.max) if name == "max" else (0.0, lax.add)
            return lax.reduce_window(operands[0], initial, combine, window, strides, padding)
        layout, stride, padding, groups = self.options
        numbers = layout, "HWIO" if layout == "NHWC" else "OIHW", layout
        x, w = operands
        return lax.conv_general_dilated(x, w, (stride, stride), padding, None, None, numbers, groups)

    def equation(self) -> jaxprs.Equation:
        """The one primitive that does the work."""

        def gradient(*operands: jax.Array) -> jax.Array:
            return jax.grad(lambda *operands: self.apply(*operands).sum(), self.gradient or 0)(*operands)

        types = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]
        equations = jaxprs.walk(jax.make_jaxpr(self.apply if self.gradient is None else gradient)(*types))
        return [equation for equation in equations if equation.primitive in lax_rules.RULES][-1]


def _size(rng: random.Random, most: int) -> int:
    """Evenly over the logarithm, and mostly round, as the sizes in models are."""
    size = round(math.exp(rng.uniform(0, math.log(most))))
    unit = 1 << max(size.bit_length() - 2, 0)
    return size // unit * unit if rng.random() < 0.7 else size


def _dot(rng: random.Random) -> Op:
    sizes = {"b": _size(rng, 4096), **{axis: _size(rng, 8192) for axis in "mnk"}}
    batch = rng.choice([None] * 6 + [0] * 3 + [1, 2])
    sides = [list(rng.choice([own, own, own[::-1]])) for own in ("mk", "kn")]
    if batch is not None:
        sides = [[*side[:batch], "b", *side[batch:]] for side in sides]
    subscripts = ",".join(map("".join, sides)) + "->" + "b" * (batch is not None) + "mn"
    shapes = [[sizes[axis] for axis in side] for side in sides]
    return Op("dot", [subscripts], shapes, rng.choice(["float32"] * 3 + ["bfloat16"]))


def _conv(rng: random.Random) -> Op:
    layout, side, groups = rng.choice(["NHWC", "NCHW"]), _size(rng, 256), rng.choice([1, 1, _size(rng, 256)])
    inputs, outputs = (_size(rng, 256 if groups == 1 else 4) for _ in range(2))
    taps, batch = rng.choice([1, 1, 2, 3, 3, side]), _size(rng, 64)
    x = [batch, side, side, groups * inputs] if layout == "NHWC" else [batch, groups * inputs, side, side]
    w = [taps, taps, inputs, groups * outputs][:: 1 if layout == "NHWC" else -1]
    options = layout, rng.choice([1, 1, 2]), "VALID" if taps == side else "SAME", groups
    return Op("conv", options, [x, w], gradient=rng.choice([None, None, 0, 1]))


def _pool(rng: random.Random) -> Op:
    spatial = rng.choice([[_size(rng, 16384)], *[[_size(rng, 256)] * 2] * 3])
    taps = min(rng.choice([1, 2, 2, 3, 3, 7, _size(rng, 256), 256]), spatial[0])
    stride, place = rng.choice([1, 2, taps]), rng.choice([1, 1 + len(spatial)])

    def axes(batch: int, along: list[int], channels: int) -> list[int]:
        return [batch, *along, channels] if place > 1 else [batch, channels, *along]

    window = [axes(1, [each] * len(spatial), 1) for each in (taps, stride)]
    options = rng.choice(["max", "sum"]), *window, rng.choice(["VALID", "SAME"] if taps < 8 else ["VALID"])
    return Op(
        "pool", options, [axes(_size(rng, 64), spatial, _size(rng, 512))], gradient=rng.choice([None, 0])
    )


def _is_in_bounds(op: Op) -> bool:
    x, *others = op.shapes
    if max(map(math.prod, op.shapes)) > _MOST_ELEMENTS:
        return False
    result = jax.eval_shape(op.apply, *(jax.ShapeDtypeStruct(shape, op.dtype) for shape in op.shapes))
    if op.kind == "dot":
        terms = x[op.options[0].index("k")]
    elif op.kind == "conv":  # XLA takes long over groups.
        terms = math.prod(others[0]) // result.shape[op.options[0].index("C")] * op.options[-1]
    else:  # It also visits each tap for every input of a gradient.
        terms = 16 * math.prod(op.options[1]) * (math.prod(x) // result.size if op.gradient == 0 else 1)
    largest = max(result.size, *map(math.prod, op.shapes))
    return _FEWEST_ELEMENTS <= largest <= _MOST_ELEMENTS and result.size * terms <= _MOST_PRODUCTS


def _microseconds(equation: jaxprs.Equation) -> list[float]:
    """XLA's time and ours. They take turns, and each keeps its best."""
    rule = lax_rules.RULES[equation.primitive]
    operands = [jnp.asarray(np.full(aval.shape, 0.5, aval.dtype)) for aval in jaxprs.avals(equation.invars)]
    sides: list[Callable[..., object]] = [
        functools.partial(equation.primitive.bind, **equation.params),
        functools.partial(rule, jaxprs.aval(equation.outvars[0]), equation.params),
    ]
    calls, rounds = [jax.jit(side).lower(*operands).compile() for side in sides], list[list[float]]()
    while len(rounds) < _ROUNDS and (len(rounds) < 2 or np.sum(rounds) < _LONGEST_SECONDS):
        rounds.append([])
        for call in calls:
            start = time.perf_counter()
            jax.block_until_ready(call(*operands))
            rounds[-1].append(time.perf_counter() - start)
    return (1e6 * np.min(rounds, 0)).round(1).tolist()


def main(_: Sequence[str]) -> None:
    # JAX would hand XLA's side to another thread, and not ours, whose FLOPs it cannot see. That takes 40 us.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    device = native.settings().target.device
    gigahertz = (
        max(peaks.peak().flops for _ in range(5))
        / 1e9
        / (device.cores * device.multipliers * device.vector_bytes / 2)
    )
    with FILE.open("w") as file:
        print(json.dumps({"machine": machine.describe(), "gigahertz": round(gigahertz, 2)}), file=file)
        for (kind, count), draw in zip(_COUNTS.items(), (_dot, _conv, _pool), strict=True):
            rng = random.Random(kind)
            while count:
                if _is_in_bounds(op := draw(rng)):
                    print(json.dumps([op, _microseconds(op.equation())], separators=(",", ":")), file=file)
                    count -= 1


if __name__ == "__main__":
    app.run(main)
