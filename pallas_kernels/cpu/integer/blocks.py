"""Cuts an integer product into blocks."""

from typing import NamedTuple

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.integer.layout import Layout, is_thin, sizes_of
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Product, dtypes
from pallas_kernels.problems.geometry import cdiv, round_up

_MOST_ROWS = 256  # Staging then takes under 2% of the time.
_BLOCK_BYTES = 128 << 10  # Of codes, or of sums. This block and the next stay in L2.
_THIN_BYTES = 32 << 10  # In a block of a thin product. Fewer would not hide its start.
_BYTES_PER_SPLIT = 512 << 10  # Beside so many, adding up the splits costs little.
# Of each line, in a block. Memory serves a shorter one far below its speed, and longer ones would crowd L2.
_SHORTEST_STRETCH, _LONGEST_STRETCH = 1 << 10, 6 << 10


class Blocks(NamedTuple):
    """A problem's sizes, each with that of a block.

    `sources` are the rows of the activations, and a program adds up `steps` blocks along the depth.
    """

    sources: int
    taps: int
    rows: tuple[int, int]
    columns: tuple[int, int]
    depth: tuple[int, int]
    steps: int

    @property
    def splits(self) -> int:
        return cdiv(cdiv(*self.depth), self.steps)

    @property
    def grid(self) -> tuple[int, int, int, int, int]:
        return self.splits, cdiv(*self.rows), cdiv(*self.columns), self.taps, self.steps


def blocks_of(problem: Product, layout: Layout, device: Cpu) -> Blocks:
    (rows, taps, depth, columns), cores = sizes_of(problem), speeds.workers(problem, device)
    height, strips = layout.partition.rows, cdiv(columns, layout.strip)
    strip_bytes, downs, splits = layout.strip // layout.per_byte, cdiv(rows, _MOST_ROWS), 1
    if layout.sums_lanes:
        across, pieces = cdiv(strips, cdiv(2 * _THIN_BYTES, strip_bytes * depth)), cdiv(depth, layout.piece)
    elif layout.sums_lines and is_thin(problem):
        # Memory is far faster in one stretch than in a part of each line. So the cores split the depth.
        line = strips * strip_bytes
        across = cdiv(line, _LONGEST_STRETCH)
        pieces = cdiv(_THIN_BYTES * across, line * layout.piece)
        for_each_core = min(cdiv(line * depth, _BYTES_PER_SPLIT * cores), speeds.PROGRAMS_PER_CORE)
        splits = cdiv(for_each_core * cores, across) if cores > 1 else 1
    else:
        if not layout.streams and (downs > 1 or strips < cores):
            downs = min(round_up(downs, cores), cdiv(rows, height))
        fitting = max(_BLOCK_BYTES // (cdiv(rows, downs) * layout.strip * dtypes.FLOAT32.itemsize), 1)
        wanted = cdiv(_SHORTEST_STRETCH, strip_bytes) if layout.sums_lines else 1
        across = _balanced(strips, min(fitting, wanted), downs, cores)
        pieces = max(_BLOCK_BYTES // (cdiv(strips, across) * strip_bytes * layout.piece), 1)
    block_rows, block_columns = round_up(cdiv(rows, downs), height), cdiv(strips, across) * layout.strip
    block_depth = round_up(cdiv(depth, cdiv(depth, pieces * layout.piece)), layout.piece)
    sources, steps = problem.array("x").size // depth, cdiv(cdiv(depth, block_depth), splits)
    return Blocks(sources, taps, (rows, block_rows), (columns, block_columns), (depth, block_depth), steps)


def _balanced(strips: int, most: int, downs: int, cores: int) -> int:
    """The number of blocks, of up to `most` strips, with which the busiest core has the least to do."""

    def busiest(count: int) -> int:
        return cdiv(count * downs, cores) * cdiv(strips, count)

    return min(range(cdiv(strips, most), cdiv(strips, most) + 2 * cores), key=busiest)
