"""Winograd with its points in memory, so that any blueprint of the main loop can multiply them.

for each chunk of images that fits the cache:
  transform the two factors to points
  multiply them, as a matmul with one group for each point
  transform the result back, and finish it
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.convolution.winograd import points, transforms
from pallas_kernels.cpu.convolution.winograd.transforms import Tiles
from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.language import summation
from pallas_kernels.language.indices import Index, int32
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Product, Results
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.problems.product import SLOTS, Form, Slot, factor_slots

# The transformed images of a chunk should stay in L3.
_BYTES_PER_CHUNK = 4 << 20
# Transforming one value takes about as long as this many multiply-adds.
_TRANSFORM_COST = 48


def plan(problem: Product, blueprint: Blueprint | None, device: Cpu) -> Plan:
    return matmul.plan(problem, blueprint, device, on_main_loop=_matmul(_chunk(problem)))


def candidates(problem: Product, device: Cpu) -> list[Blueprint]:
    return matmul.candidates(_matmul(_chunk(problem)), device)


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    inner = _matmul(_chunk(problem))
    multiply_adds_per_cycle = 2 * device.lanes(problem.accumulator) * device.cores
    transforming = sum(inner.array(slot).size for slot in SLOTS) * _TRANSFORM_COST / multiply_adds_per_cycle
    return _chunks(problem) * (matmul.cost(inner, plan, device) + transforming)


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    return matmul.finishing(problem, plan, functools.partial(_convolve, plan, operands, launcher))


def _convolve(plan: Plan, operands: Operands[jax.Array], launcher: Launcher, problem: Product) -> Results:
    problem = dataclasses.replace(problem, fused_work=(), constants=())
    chunk, count = _chunk(problem), _chunks(problem)
    tiles, inner = _tiles(chunk), _matmul(chunk)
    factors = {slot: plain(operands[slot]) for slot in factor_slots(problem.slot)}

    def to_points(slot: Slot, array: jax.Array) -> jax.Array:
        call = transforms.to_points(f"{plan.op}_transform_{slot}", chunk, slot, tiles[slot], launcher.device)
        return launcher(call, {"image": array})["points"]

    def multiply(factors: Operands[jax.Array]) -> jax.Array:
        return matmul.multiply(plan, factors, launcher, inner)["result"].reshape(inner.result.shape)

    def from_points(sums: jax.Array) -> Results:
        inputs = {"points": sums}
        if problem.bias:
            by_image = (*chunk.result.shape[:-3], problem.bias.shape[-1])
            inputs["bias"] = jnp.broadcast_to(plain(operands["bias"])[..., None, :], by_image)
        name = f"{plan.op}_transform_{problem.slot}"
        return launcher(transforms.from_points(name, chunk, tiles[problem.slot], launcher.device), inputs)

    if count == 1:
        return from_points(multiply({slot: to_points(slot, array) for slot, array in factors.items()}))
    chunks = {
        slot: array.reshape(count, -1, *array.shape[1:]) for slot, array in factors.items() if slot != "w"
    }
    if problem.slot == "w":

        def add_chunk(i: Index, total: jax.Array) -> jax.Array:
            return total + multiply(
                {slot: to_points(slot, images[int32(i)]) for slot, images in chunks.items()}
            )

        zeros = jnp.zeros(inner.result.shape, inner.result.dtype)
        return from_points(summation.loop(count, add_chunk, zeros, most=count, run=summation.SHORT_RUN))
    weights = to_points("w", factors["w"])
    ((slot, images),) = chunks.items()
    return lax.map(lambda part: from_points(multiply({"w": weights, slot: to_points(slot, part)})), images)


def _tiles(problem: Product) -> dict[Slot, Tiles]:
    windows, (*_, inputs, outputs) = problem.form.windows, problem.w.shape
    # The input gradient is a convolution of y with the window reversed, so x and y exchange their parts.
    backwards = problem.slot == "x"
    sizes = [window.size if backwards else window.outputs for window in windows]

    def multiply_adds(m: int) -> int:
        tiles = math.prod(problem.y.shape[:-3]) * math.prod(cdiv(size, m) for size in sizes)
        values = tiles * (problem.x.shape[-1] + outputs) + inputs * outputs
        return (m + 2) ** 2 * (tiles * inputs * outputs + _TRANSFORM_COST * values)

    def images(slot: Slot) -> tuple[int, ...]:
        *batch, rows, columns, channels = problem.array(slot).shape
        return math.prod(batch), rows, columns, 1, channels

    m = min(points.PAIRS, key=multiply_adds)
    (patch, window, tile), counts = points.transforms(m), tuple(cdiv(size, m) for size in sizes)
    lows = tuple(2 - window.low if backwards else window.low for window in windows)
    read: Slot = "y" if backwards else "x"
    written: Slot = "x" if backwards else "y"
    weights = (math.prod(problem.w.shape[:-4]), 3, 3, inputs, outputs)
    return {
        read: Tiles(images(read), patch, counts, m, lows),
        "w": Tiles(weights, window, (1, 1), 3, is_reversed=backwards),
        written: Tiles(images(written), tile, counts, m),
    }


def _chunk(problem: Product) -> Product:
    """The problem on as many images as keep their transforms in cache, if the weights' are smaller still."""
    tiles, images = _tiles(problem), problem.y.shape[-4]
    nbytes = {slot: math.prod(tiles[slot].points_shape) * problem.accumulator.itemsize for slot in SLOTS}
    most = _BYTES_PER_CHUNK * images // (nbytes["x"] + nbytes["y"])
    if problem.x.shape[:-4] or most >= images or nbytes["w"] > _BYTES_PER_CHUNK / 2:
        return problem
    count = next(count for count in range(max(most, 1), 0, -1) if images % count == 0)
    x, y = (Array((count, *array.shape[1:]), array.dtype) for array in (problem.x, problem.y))
    return dataclasses.replace(problem, x=x, y=y)


def _chunks(problem: Product) -> int:
    return problem.y.shape[-4] // _chunk(problem).y.shape[-4]


def _matmul(chunk: Product) -> Product:
    """The product between the transforms."""
    arrays, tiles = [], _tiles(chunk)
    for slot in SLOTS:
        instances, (*_, count, channels) = chunk.array(slot).shape[:-4], tiles[slot].points_shape
        rows = chunk.w.shape[-2] if slot == "w" else chunk.y.shape[-4] * math.prod(tiles[slot].counts)
        arrays.append(Array((*instances, rows, count * channels), chunk.accumulator))
    x, w, y = arrays
    return Product(Form(groups=count * chunk.form.groups), chunk.slot, x, w, y)
