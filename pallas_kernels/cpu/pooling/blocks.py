"""How a pool is cut up: into blocks of images, of rows (the first spatial axis) and of channels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Kernel
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.language.indices import Index, Traced, clamp
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Pool, dtypes
from pallas_kernels.problems.geometry import Window, cdiv
from pallas_kernels.problems.pool import ADJOINTS, Kind

# In vectors. It bounds the code that one position unrolls into.
_WIDEST_PARTITION = 32


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A pool cut into blocks. In the blueprint, m counts the result's rows and n the channels."""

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

    @functools.cached_property
    def spans(self) -> tuple[Span, ...]:
        """The spans of the result."""
        problem, block = self.problem, self.blueprint.block
        rows, *inner = map(Dynamic, problem.positions)
        width = self.blueprint.tile.n * self.blueprint.partition.n
        sized = int if problem.channels == self.blueprint.tile.n else Dynamic
        return (
            Span.tiled(Dynamic(problem.images), Dynamic(self.blueprint.batch), "image"),
            Span.tiled(rows, Dynamic(block.m), "row"),
            *map(Span.whole, inner),
            Span.tiled(sized(problem.channels), sized(block.n), "channel", problem.channels % width != 0),
        )

    @functools.cached_property
    def source_spans(self) -> tuple[Span, ...]:
        """The spans of the source. Neighbouring blocks overlap as windows do."""
        rows, *inner = map(Dynamic, self.problem.source.shape[len(self.problem.batch_shape) : -1])
        reach = Span(rows, Dynamic(self.source_rows), (("source_row", 1),))
        return self.spans[0], reach, *map(Span.whole, inner), self.spans[-1]

    @property
    def described(self) -> "Gathering":
        problem = self.problem
        as_lax = problem.keeps_taps and problem.selects_as_lax
        sizes = Dynamic(problem.window_size), self.spans, self.blueprint.tile.n * self.blueprint.partition.n
        return Gathering(problem.kind, problem.source.dtype, problem.keeps_taps, as_lax, *sizes)

    def kernel(self, body: Partial, device: Cpu) -> Kernel:
        """The kernel round `body`. A forward pass has its taps by position, and an adjoint gathers them."""
        problem, (offset, advance, length) = self.problem, self._source_rows
        inputs = {
            name: Blocked(
                self.spans if name == "taps" and not problem.is_adjoint else self.source_spans, array.dtype
            )
            for name, array in problem.operands.items()
        }
        outputs = {name: Blocked(self.spans, array.dtype) for name, array in problem.results.items()}
        locate = Partial(_locate, *map(Dynamic, (offset, advance, self._rows - length)))
        lanes = device.lanes(dtypes.accumulator(problem.source.dtype))
        return Kernel(body, locate, tuple(map(Dynamic, self.grid)), inputs, outputs, lanes)

    @property
    def source_rows(self) -> int:
        return self._source_rows[2]

    @functools.cached_property
    def _source_rows(self) -> tuple[int, int, int]:
        """`(offset, advance, length)`: block `i` reads within `length` rows from `offset + i * advance`."""
        window, height = self.problem.windows[0], self.blueprint.block.m
        blocks = np.arange(self.grid[1], dtype=np.int64)
        reads = window.outputs_of if self.problem.is_adjoint else window.inputs_of
        first, last = reads(blocks * height, (blocks + 1) * height - 1)
        advance = int(first[-1] - first[0]) // max(len(blocks) - 1, 1)
        offset = int((first - blocks * advance).min())
        length = int((last - blocks * advance).max()) - offset + 1
        return offset, advance, min(max(length, 1), self._rows)

    @property
    def _rows(self) -> int:
        return self.problem.source.shape[len(self.problem.batch_shape)]


class Gathering(NamedTuple):
    """What a kernel knows of a pool. `spans` are the result's, and `width` is the channels in a partition."""

    kind: Kind
    dtype: np.dtype
    keeps_taps: bool
    selects_as_lax: bool
    window_size: Index
    spans: tuple[Span, ...]
    width: int

    @property
    def is_adjoint(self) -> bool:
        return self.kind in ADJOINTS.values()

    @property
    def accumulator(self) -> np.dtype:
        return dtypes.accumulator(self.dtype)


def _locate(offset: Index, advance: Index, spare: Index, ids: Sequence[Traced]) -> Coordinates:
    """A grid point's coordinates. The source's blocks at the edges are moved inside the array."""
    image, row, channel = ids
    return {
        "image": image,
        "row": row,
        "channel": channel,
        "source_row": clamp(row * advance + offset, 0, spare),
    }
