"""A blueprint laid over a contraction: the block on each axis, and how often each operand's is loaded.

The numbers of a stage may be arrays. All that follows from them then is too, which prices many at once.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pallas_kernels.cpu import tile_product
from pallas_kernels.cpu.block_product import Partition
from pallas_kernels.language import summation
from pallas_kernels.planning import instructions
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems import Product
from pallas_kernels.problems.contraction import Access, Contraction, Dims, contract, is_tap
from pallas_kernels.problems.geometry import cdiv, round_up

Count = Any  # An int or a bool, or an array of them.

# Loops over up to so many channels are too short for a count that is known only at run time: a layer of 16
# or 24 took 1.2 to 1.8 times as long.
_FEW_CHANNELS = 32
_CHANNELS = frozenset({"in", "out", "group"})
_ADDED = frozenset({"single", "sum"})  # The axes of size 1 that a contraction may need.
# Up to so many steps along k, calling the block product and reading its sums back would cost over 3%.
SHORT_SUM = 96
# Under fewer rows, a product is too quick, or too bound by memory, to repay a kernel for its sizes.
_FEW_ROWS = 16
# A right stage that is kept from block to block is not prefetched. Under so many rows, the wait is small.
_MANY_ROWS = 512


def where(condition: Count, yes: Count, no: Count) -> Count:
    return np.where(condition, yes, no) if isinstance(condition, np.ndarray) else yes if condition else no


def least(first: Count, second: Count) -> Count:
    return min(first, second) if type(first) is type(second) is int else np.minimum(first, second)


def most(first: Count, second: Count) -> Count:
    return max(first, second) if type(first) is type(second) is int else np.maximum(first, second)


def contraction(problem: Product) -> Contraction:
    """The product's contraction. One image keeps its batch axis, and so has the same kernel as several."""
    return contract(problem, bool(problem.form.windows) and min(problem.x.shape[-1], problem.y.shape[-1]) > 1)


def instructions_for(problem: Product) -> Mapping[int, instructions.Instruction]:
    """By depth, those that can multiply the contraction's left operand by its right."""
    axes = contraction(problem)
    return instructions.taking((axes.lhs.dtype, axes.rhs.dtype), problem.accumulator, problem.parts)


@dataclasses.dataclass(frozen=True, eq=False)
class Blocking:
    problem: Product
    blueprint: Blueprint

    @functools.cached_property
    def contraction(self) -> Contraction:
        return contraction(self.problem)

    @functools.cached_property
    def accumulator(self) -> np.dtype:
        return self.problem.accumulator

    def size(self, axes: Sequence[str]) -> int:
        return math.prod(map(self.contraction.sizes.__getitem__, axes))

    # The tile and the partition.

    @functools.cached_property
    def lanes(self) -> int:
        tile = self.blueprint.tile
        return tile.n if tile.n > 1 else tile.k

    @functools.cached_property
    def depth(self) -> int:
        """The elements along k in a lane's word. A matrix unit's tile is as many words long as it is tall."""
        return self.instruction.depth // self.instruction.rows

    @functools.cached_property
    def instruction(self) -> instructions.Instruction:
        """The instruction that multiplies. Where the processor lacks it, the compiler uses others."""
        return instructions_for(self.problem)[self.blueprint.tile.n * self.blueprint.tile.k // self.lanes]

    @functools.cached_property
    def on_tiles(self) -> Partition | None:
        """The partition, if it is a matrix unit's."""
        if self.instruction.rows == 1:
            return None
        own = self.blueprint.partition
        return tile_product.partition_of(self.instruction, self.problem.parts or 1, own.m, own.n)

    @property
    def height(self) -> int:
        """The rows in a partition."""
        return self.blueprint.tile.m * self.blueprint.partition.m

    def stage_dtype(self, view: Access) -> np.dtype:
        """What an operand is packed as. A matrix unit splits the left one's f32s only as it gathers them."""
        left, right = self.instruction.factors
        if view is self.contraction.rhs:
            return right
        return view.dtype if self.planes > 1 else left

    @property
    def planes(self) -> int:
        """Those of the right stage."""
        return tile_product.planes(self.on_tiles.parts) if self.on_tiles else 1

    def itemsize(self, view: Access) -> int:
        """The bytes that an element of an operand takes in its stage."""
        return self.stage_dtype(view).itemsize * (self.planes if view is self.contraction.rhs else 1)

    @functools.cached_property
    def lane_axis(self) -> str:
        axes = self.contraction
        if self.blueprint.across_groups:
            return axes.batch[-1]
        return axes.k[-1] if self.blueprint.tile.n < self.lanes else axes.n

    @functools.cached_property
    def _units(self) -> dict[str, int]:
        return {self.contraction.k[-1]: self.depth, self.lane_axis: self.lanes}

    def unit(self, axis: str) -> int:
        """The elements of `axis` in one tile."""
        return self._units.get(axis, 1)

    @functools.cached_property
    def panel_width(self) -> int:
        return self.blueprint.partition.n * self.unit(self.contraction.n)

    def granule(self, axis: str) -> int:
        """The elements of `axis` that a partition takes at once, whether they exist or not."""
        if axis == self.sliding_axis:
            return self.blueprint.partition.m
        return self.panel_width if axis == self.contraction.n else self.unit(axis)

    @functools.cached_property
    def sliding_axis(self) -> str | None:
        """The axis along which a partition's rows lie side by side, or None if they may lie anywhere.

        Their offsets are then static, and in a depthwise convolution they share their loads.
        """
        axes, is_packed = self.contraction, self.blueprint.lhs_order != "unpacked"
        return axes.m[-1] if axes.m and (axes.shares_columns or (self.has_short_k and is_packed)) else None

    # What is compiled in.

    def is_static(self, axis: str) -> bool:
        """Whether the axis's size is compiled in, as that of a few channels is, and of a window over them."""
        axes = self.contraction
        if is_tap(axis):
            return axes.shares_columns or (
                axis in axes.k and (is_tap(axes.k[-1]) or self.is_static(axes.k[-1]))
            )
        is_few = axis in _CHANNELS and axes.sizes[axis] <= _FEW_CHANNELS
        is_few |= axis == "group" == self.lane_axis != axes.n  # Its block is the stride of a stage's pixels.
        return axis in _ADDED or (is_few and self._pixels >= _FEW_ROWS)

    @functools.cached_property
    def _pixels(self) -> int:
        """The number of pixels in all images. A matrix's rows count as pixels."""
        return self.size(
            [axis for axis in self.contraction.sizes if axis not in _CHANNELS and not is_tap(axis)]
        )

    @functools.cached_property
    def has_static_k(self) -> bool:
        return all(map(self.is_static, self.contraction.k))

    @functools.cached_property
    def has_short_k(self) -> bool:
        """Whether k is static, or a matrix's few columns. To a matrix unit all sums are alike."""
        if self.on_tiles:
            return False
        axes = self.contraction
        is_plain = len(axes.k) == 1 and self.size(axes.m) >= _FEW_ROWS
        # With few columns, it is better to spread the prefetches along k, as only the block product does.
        longest = self.depth * min(SHORT_SUM, 2 * axes.sizes[axes.n])
        return self.has_static_k or (is_plain and self.size(axes.k) <= longest)

    @functools.cached_property
    def is_short(self) -> Count:
        """Whether k is short, and is also one block and one run of a sum."""
        k = self.contraction.k
        return self.has_short_k and (self.count(k) == 1) & (self.volume(k) <= summation.LONG_RUN)

    # The block.

    @functools.cached_property
    def blocks(self) -> dict[str, Count]:
        """The elements of each axis in one block. Along k it holds no more than a short run of long runs."""
        axes, blueprint, block = self.contraction, self.blueprint, self.blueprint.block
        longest = summation.LONG_RUN * summation.SHORT_RUN * blueprint.tile.k
        longest = tile_product.longest_sum(self.on_tiles) if self.on_tiles else longest
        blocks = dict.fromkeys(axes.batch, 1) | self._box(axes.m, block.m)
        blocks |= self._box(axes.k, least(block.k, longest))
        blocks[axes.n] = least(
            blueprint.stage.n * self.panel_width, round_up(axes.sizes[axes.n], self.panel_width)
        )
        for axis in axes.batch[-1:]:
            blocks[axis] = round_up(least(blueprint.batch, axes.sizes[axis]), self.unit(axis))
        return blocks

    def _box(self, axes: Sequence[str], budget: Count) -> dict[str, Count]:
        """Blocks that hold at most `budget` elements together, filled from the innermost axis.

        Taps go before all but a cache line of the channels, since every further tap reuses the same patch.
        """
        blocks, taps = {}, self.size(list(filter(is_tap, axes)))
        for axis in reversed(axes):
            size, room = round_up(self.contraction.sizes[axis], self.granule(axis)), budget
            if axis == axes[-1] and not is_tap(axis) and axis != self.sliding_axis and taps > 1:
                line = max(CACHE_LINE // self.accumulator.itemsize, self.unit(axis), self.blueprint.tile.k)
                room = where(
                    budget < size * taps, least(budget, most(line, budget // taps // line * line)), budget
                )
            blocks[axis] = least(size, room) if axis == axes[-1] else cdiv(size, cdiv(size, room))
            budget = budget // blocks[axis]
        return blocks

    @functools.cached_property
    def counts(self) -> dict[str, Count]:
        """The blocks along each axis."""
        return {axis: cdiv(size, self.blocks[axis]) for axis, size in self.contraction.sizes.items()}

    def count(self, axes: Sequence[str]) -> Count:
        return math.prod(self.counts[axis] for axis in axes)

    def volume(self, axes: Sequence[str]) -> Count:
        """The tiles in one block along `axes`."""
        return math.prod(self.blocks[axis] // self.unit(axis) for axis in axes)

    @functools.cached_property
    def partitions(self) -> tuple[Count, Count, Count]:
        """The partitions in one block: along m, the batch and n."""
        axes = self.contraction
        rows = cdiv(self.volume(axes.m), self.height)
        return rows, self.volume(axes.batch), self.blocks[axes.n] // self.panel_width

    @functools.cached_property
    def programs(self) -> Count:
        """The blocks of the result."""
        axes = self.contraction
        return self.count((*axes.batch, *axes.m, axes.n))

    @functools.cached_property
    def phases(self) -> list[int]:
        """The stride phases along each axis that has any."""
        return [min(window.stride, window.size) for window in self.contraction.phases.values()]

    @property
    def splits(self) -> Count:
        return self.blueprint.split_k

    @functools.cached_property
    def steps(self) -> Count:
        """The blocks along k that one program adds up, at most."""
        return cdiv(self.count(self.contraction.k), self.splits)

    # The operands' blocks.

    def needs_zeros(self, view: Access, i: int) -> bool:
        """Whether elements outside the operand's dimension `i` enter a sum: padding, or k's last vector."""
        axes, dim = self.contraction, view.dims[i]
        if dim == axes.plain(axes.k[-1]):
            return dim.size % self.unit(axes.k[-1]) != 0
        only_taps = (
            bool(dim.terms) and all(axis in axes.phases for axis, _ in dim.terms) and dim.terms[0][1] > 0
        )
        return axes.pads(dim) and not only_taps

    def needs_packing(self, view: Access) -> bool:
        if view is self.contraction.lhs and self.on_tiles:  # It is gathered from wherever k is a slice.
            is_copied = (
                view.stored is not None or self.contraction.plain(self.contraction.k[-1]) not in view.dims
            )
        else:
            is_copied = self.depth > 1
        return is_copied or any(self.needs_zeros(view, i) for i in range(len(view.dims)))

    def reaches(self, dims: Dims) -> list[Count]:
        """How much of each dimension one block spans, padding included."""
        return [
            1 + dim.slack + sum(abs(factor) * (self.blocks[axis] - 1) for axis, factor in dim.terms)
            for dim in dims
        ]

    @functools.cached_property
    def stage_bytes(self) -> Count:
        """The bytes of both operands' blocks, roughly."""
        views = self.contraction.lhs, self.contraction.rhs
        return sum(self.itemsize(view) * math.prod(self.reaches(view.dims)) for view in views)

    def stretches(self, dims: Dims) -> Count:
        """The separate stretches of memory in one block."""
        stretches, is_whole = 1, True
        for dim, reach in reversed(list(zip(dims, self.reaches(dims), strict=True))):
            stretches = stretches * where(is_whole, 1, least(reach, dim.size))
            is_whole = is_whole & (reach >= dim.size)
        return stretches

    @functools.cached_property
    def walks_down(self) -> Count:
        """Whether a thread's blocks follow each other along m, and not along n, since that packs less."""
        axes = self.contraction
        if self.size(axes.m) < _MANY_ROWS or axes.shares_columns:
            return False
        left, right = (math.prod(self.reaches(view.dims)) for view in (axes.lhs, axes.rhs))
        down, across = self.count(axes.m), self.counts[axes.n]
        return (self.steps == 1) & (across > 1) & (left + right / down < left / across + right)

    def sharers(self, view: Access) -> Count:
        """How many programs in a row have one and the same block of an operand, and no other."""
        axes = self.contraction
        if any(dim.shift for dim in view.dims):
            return 1
        down, across = self.count(axes.m), self.counts[axes.n]
        if view is axes.rhs:
            return where((self.steps == 1) & (self.walks_down | (across == 1)), down, 1)
        return (
            1
            if axes.shares_columns
            else where((self.steps == 1) & where(self.walks_down, down == 1, True), across, 1)
        )
