"""How a pool is cut up: into blocks of images, of rows (the first spatial axis) and of channels."""

import dataclasses
import functools

import jax
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.call import Blocked
from pallas_kernels.language.indices import Index, Indexer, Traced, clamp, indexer
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Pool, dtypes
from pallas_kernels.problems.geometry import Window, cdiv, round_up

# In vectors. It bounds the code that one position unrolls into.
_WIDEST_PARTITION = 32


@dataclasses.dataclass(frozen=True)
class Blocks:
    """In the blueprint, m counts the result's rows and n the channels."""

    problem: Pool
    blueprint: Blueprint

    @staticmethod
    def inferred(problem: Pool, device: Cpu) -> "Blocks":
        tile = min(problem.channels, device.lanes(dtypes.accumulator(problem.source.dtype)))
        # A vector of maxima also takes registers for its taps and its comparison.
        most = device.registers // (4 if problem.kind.startswith("max") else 2)
        # A large window does not stay in cache for a second partition, which costs more than spilled sums do.
        window_bytes = problem.window_size * problem.channels * problem.source.dtype.itemsize
        if problem.kind in ("average", "sum") and window_bytes > device.l2:
            most = _WIDEST_PARTITION
        vectors, rows = cdiv(problem.channels, tile), problem.positions[0]
        partition = cdiv(vectors, cdiv(vectors, most))
        nbytes = max(problem.result.nbytes, problem.source.nbytes)
        programs = cdiv(nbytes, speeds.bytes_per_program(nbytes, device))
        row_blocks = min(rows, cdiv(programs, problem.images))
        # Channels are cut only for the cores' sake, since whole rows read faster.
        channel_blocks = cdiv(
            min(programs, speeds.PROGRAMS_PER_CORE * device.cores), problem.images * row_blocks
        )
        stage = Size(cdiv(rows, row_blocks), cdiv(cdiv(vectors, partition), channel_blocks), 1)
        batch = max(problem.images // programs, 1)
        return Blocks(problem, Blueprint(Size(1, tile, 1), Size(1, partition, 1), stage, batch=batch))

    def plan(self) -> Plan:
        images, rows, channels = self.grid
        checks = {
            f"position{i}": isinstance(window, Window) and max(window.low, window.overhang) > 0
            for i, window in enumerate(self.problem.windows)
        }
        checks["channel"] = self.problem.channels % self.blueprint.block.n != 0
        checked = tuple(axis for axis, is_checked in checks.items() if is_checked)
        return Plan(self.problem, "cpu", self.blueprint, (rows, channels, images), checked, origin="inferred")

    @property
    def grid(self) -> tuple[int, int, int]:
        problem, block = self.problem, self.blueprint.block
        images = cdiv(problem.images, self.blueprint.batch)
        return images, cdiv(problem.positions[0], block.m), cdiv(problem.channels, block.n)

    @property
    def operands(self) -> dict[str, Blocked]:
        """A forward pass has its taps by position, and an adjoint gathers them."""
        return {
            name: self._by_position(array)
            if name == "taps" and not self.problem.is_adjoint
            else self._gathered(array)
            for name, array in self.problem.operands.items()
        }

    @property
    def results(self) -> dict[str, Blocked]:
        return jax.tree.map(self._by_position, self.problem.results)

    @staticmethod
    def whole(table: np.ndarray) -> Blocked:
        return Blocked(table.shape, table.dtype, pl.BlockSpec())

    @property
    def source_rows(self) -> int:
        return self._source_rows[2]

    def first_source_row(self, block: Index) -> Index:
        """Blocks of the source overlap as windows do. Those at the edges are moved inside the array."""
        offset, advance, length = self._source_rows
        spare = self._rows(self.problem.source) - length
        return clamp(block * advance + offset, 0, spare) if spare else 0

    @functools.cached_property
    def _source_rows(self) -> tuple[int, int, int]:
        """Block `i` of the result reads within `length` rows from `offset + i * advance`."""
        window, height = self.problem.windows[0], self.blueprint.block.m
        blocks = np.arange(self.grid[1], dtype=np.int64)
        reads = window.outputs_of if self.problem.is_adjoint else window.inputs_of
        first, last = reads(blocks * height, (blocks + 1) * height - 1)
        advance = int(first[-1] - first[0]) // max(len(blocks) - 1, 1)
        offset = int((first - blocks * advance).min())
        length = int((last - blocks * advance).max()) - offset + 1
        return offset, advance, min(max(length, 1), self._rows(self.problem.source))

    def _rows(self, array: Array) -> int:
        return array.shape[len(self.problem.batch_shape)]

    def _shape(self, array: Array) -> tuple[int, ...]:
        return self.problem.images, *array.shape[len(self.problem.batch_shape) :]

    def _gathered(self, array: Array) -> Blocked:
        """By element, since neighbouring blocks overlap."""
        batch, width = self.blueprint.batch, self.blueprint.block.n
        images, _, *inner, channels = self._shape(array)

        def index_map(*along_grid: jax.Array) -> Indexer:
            image, row, channel = map(Traced, along_grid)
            return indexer(image * batch, self.first_source_row(row), *[0] * len(inner), channel * width)

        rows = pl.Element(self.source_rows)
        block = _tiling(images, batch), rows, *map(pl.Element, inner), _tiling(channels, width)
        return Blocked(self._shape(array), array.dtype, pl.BlockSpec(block, index_map))

    def _by_position(self, array: Array) -> Blocked:
        inner, block = self._shape(array)[2:-1], self.blueprint.block
        spec = pl.BlockSpec(
            (self.blueprint.batch, block.m, *inner, block.n),
            lambda image, row, channel: (image, row, *indexer(*[0] * len(inner)), channel),
        )
        return Blocked(self._shape(array), array.dtype, spec)


def _tiling(size: int, length: int) -> pl.Element:
    """Blocks side by side, the last of which may overhang."""
    return pl.Element(length, (0, round_up(size, length) - size))
