"""A transposed convolution, or an input gradient, whose result has too few channels to fill a vector.

    multiply: each position along the last axis gives a frame, of all its taps and channels side by side
    add the frames where they overlap, as a pool
    crop the padding

The weights are `[*taps, in, out]`, so the frames are a product with the same weights, and vectors run along
space. An inverse STFT is the extreme case: one matmul, and next to nothing after it.
"""

import dataclasses
import math

import jax
import numpy as np
from jax import lax

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.cpu.pooling import pool
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Pool, Product, Results
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.geometry import MAX_AXIS, Window
from pallas_kernels.problems.product import Form

# With more, the direct kernel fills half of the widest vector, and stores nothing in between.
_MOST_CHANNELS = 7


def accepts(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    """Whether it computes an `x` of few channels. A forced blueprint is the direct kernel's."""
    form = problem.form
    if blueprint or problem.slot != "x" or not form.windows or form.groups > 1 or form.algorithm != "direct":
        return False
    last = form.windows[-1]
    is_narrow = problem.x.shape[-1] <= _MOST_CHANNELS and last.taps > 1 and last.dilation == 1
    is_narrow &= not problem.is_quantized
    return is_narrow and _adding(problem).source.size + last.readers**2 + abs(last.low) <= MAX_AXIS


def plan(problem: Product, blueprint: Blueprint | None, device: Cpu) -> Plan:
    steps = [step for output in problem.outputs if output.epilogue for step in output.epilogue.formula.steps]
    framing = matmul.plan(_framing(problem), None, device)
    return dataclasses.replace(
        framing, problem=problem, left_to_xla=steps[0].operation.name if steps else None
    )


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    adding = _adding(problem)
    padded = adding.source.nbytes if adding.source.size > _framing(problem).result.size else 0
    copying = speeds.streaming(2 * (padded + adding.result.nbytes), 0, device.cores, device.cores)
    pooling = pool.cost(adding, pool.plan(adding, None, device), device)
    return matmul.cost(_framing(problem), plan, device) + pooling + copying + 2 * speeds.KERNEL_CYCLES


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    framing, adding, window = _framing(problem), _adding(problem), problem.form.windows[-1]
    (images, _, width), channels = adding.source.shape, problem.x.shape[-1]
    factors = {name: operands[name] for name in framing.operands}
    frames = matmul.multiply(plan, factors, launcher, framing)["result"].reshape(images, window.outputs, -1)
    frames = _padded(frames, axis=2, low=0, size=window.readers * width)
    pooling = dataclasses.replace(pool.plan(adding, None, launcher.device), op="add_frames")
    sums = pool.launch(adding, pooling, {"source": frames}, launcher)["result"]
    sums = _padded(sums.reshape(images, -1), axis=1, low=-window.low * channels, size=window.size * channels)
    bias = plain(operands["bias"]) if problem.bias else None
    return problem.finish_whole(sums.reshape(problem.x.shape), bias)


def _framing(problem: Product) -> Product:
    """The product whose result has a frame for each position of `y` along the last axis."""
    *outer, last = problem.form.windows
    *taps, _, channels, outputs = problem.w.shape
    return Product(
        Form((*outer, Window(last.outputs, last.outputs, 1))),
        "x",
        x=Array((*problem.x.shape[:-2], last.outputs, last.taps * channels), problem.accumulator),
        w=Array((*taps, 1, last.taps * channels, outputs), problem.w.dtype),
        y=problem.y,
        precision=problem.precision,
        constants=problem.constants,
    )


def _adding(problem: Product) -> Pool:
    """The sum pool that adds overlapping frames.

    A frame is cut into pieces of one stride. Its piece `i` meets piece `i + 1` of the frame before.
    """
    window, images = problem.form.windows[-1], math.prod(problem.x.shape[:-2])
    frames, pieces = window.outputs, window.readers
    low = (pieces - 1) ** 2
    diagonals = Window(frames * pieces, frames + pieces - 1, pieces, pieces, max(pieces - 1, 1), low, low)
    shape = images, diagonals.size, window.stride * problem.x.shape[-1]
    return Pool("sum", (diagonals,), Array(shape, problem.accumulator))


def _padded(x: jax.Array, axis: int, low: int, size: int) -> jax.Array:
    """Pads or crops an axis to `size`, with `low` zeros in front. A negative `low` crops there."""
    margins = [(low, size - low - length, 0) if i == axis else (0, 0, 0) for i, length in enumerate(x.shape)]
    return lax.pad(x, np.zeros((), x.dtype), margins)
