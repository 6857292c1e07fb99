"""Describes a product as a few rows times a stored matrix of codes, and cuts that matrix into blocks."""

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.matmul.constraints import most_accumulators
from pallas_kernels.language import summation
from pallas_kernels.language.indices import Index
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Product, Quantized
from pallas_kernels.problems.contraction import Access, Contraction, contract
from pallas_kernels.problems.geometry import cdiv, round_up
from pallas_kernels.problems.quantization import KINDS

Extent = TypeVar("Extent", bound=Index, covariant=True)
EXTENTS = "lines", "columns", "block_lines", "block_strips", "blocks"  # The fields of that type.

F32 = np.dtype(np.float32)
# With more, the multiplying takes several times as long as the unpacking, and the main loop does it better.
_MOST_ROWS = 6
# This block and the next, which is on its way, stay in L2 beside all else.
_BLOCK_BYTES = 64 << 10
# In a block. Fewer that share their scales would spend as long on those as on the codes.
FEWEST_LINES, _USUAL_LINES, _MOST_LINES = 8, 32, 64
# Memory serves a shorter stretch of each line at well under its speed.
_SHORTEST_STRETCH = 1024
# The most steps in a block, and the most blocks that add to one sum. The two share a long run's error.
RUN = summation.LONG_RUN // 2


class Layout(NamedTuple, Generic[Extent]):
    """A stored matrix has `lines` of `columns` codes. A strip is the columns in one vector of 32-bit words.

    The kernel gets the `Extent`s when it runs, and is compiled for the rest.

    Attributes:
      blocks: those along the sum, which one program takes in turn.
      sums_lines: whether the matrix is `[in, out]`, so that each lane has a sum of its own.
      rows: those of the other factor.
      fields: the codes in a word.
      sums_per_row: the fields, or under `[out, in]` the lines, whose sums are in registers together.
      sharing: the lines and the columns that one scale serves, which are 0 for all of them.
      overhangs: whether the last few lines, and whether the last strip, overhang the matrix. Only then do
        they pay for it, which with masks would be up to a third of the time.
    """

    lines: Extent
    columns: Extent
    block_lines: Extent
    block_strips: Extent
    blocks: Extent
    sums_lines: bool
    rows: int
    lanes: int
    fields: int
    sums_per_row: int
    sharing: tuple[int, int]
    overhangs: tuple[bool, bool]

    @property
    def width(self) -> int:
        """The columns in a strip."""
        return self.lanes * self.fields

    @property
    def strip_bytes(self) -> int:
        return self.lanes * F32.itemsize

    @property
    def scales_columns(self) -> bool:
        """Whether each column has scales of its own. If not, each line has."""
        return self.sharing[1] == 1


def programs(layout: Layout[int]) -> int:
    """The blocks of the results."""
    if layout.sums_lines:
        return cdiv(layout.columns, layout.block_strips * layout.width)
    return cdiv(layout.lines, layout.block_lines)


def scratch_shapes(layout: Layout[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the ordered rows, by step of the sum, and of the sums, by run of blocks and panel."""
    runs, rows, lanes = cdiv(layout.blocks, RUN), layout.rows, layout.lanes
    if layout.sums_lines:
        return (round_up(layout.lines, lanes), rows), (runs, layout.block_strips, rows, layout.fields, lanes)
    ordered = cdiv(layout.columns, layout.width), rows * layout.width
    return ordered, (runs, layout.block_lines // FEWEST_LINES, rows, FEWEST_LINES, lanes)


def sides(axes: Contraction) -> tuple[Access, Access]:
    """The factor that is the matrix, and the one that is the rows."""
    return (axes.rhs, axes.lhs) if axes.rhs.stored else (axes.lhs, axes.rhs)


def layout_of(problem: Product, device: Cpu) -> Layout[int] | None:
    """Lays a problem out, or gives None if the kernel cannot run it."""
    axes = contract(problem)
    matrix, other = sides(axes)
    if not matrix.stored or other.stored or problem.form.windows or len(matrix.axes) != 2 or len(axes.k) != 1:
        return None
    operand: Quantized = getattr(problem, matrix.name)
    (lines, columns), quantization = operand.shape[-2:], operand.quantization
    sums_lines = matrix.axes[0] in axes.k
    kept = matrix.axes[sums_lines]
    rows = math.prod(axes.sizes[axis] for axis in axes.out.axes if axis != kept)
    lanes, fields, sharing = device.lanes(F32), 32 // quantization.bits, operand.sharing
    width = lanes * fields
    if not (
        lines * columns == math.prod(operand.shape)
        and axes.k[0] in matrix.axes
        and kept not in other.axes
        and (not axes.bias or axes.bias.axes == [kept])
        and rows <= _MOST_ROWS
        and columns >= width
        and KINDS[quantization.kind].mantissa is None
        # Values are never formed, and so cannot be rounded to a half type.
        and quantization.dtype == problem.accumulator == F32
        and _are_aligned(sharing, fields, width)
    ):
        return None
    room, strips = most_accumulators(device) // rows, cdiv(columns, width)
    if sums_lines:
        block_lines = math.gcd(sharing[0], _USUAL_LINES) if sharing[1] == 1 else _USUAL_LINES
        block_strips = _shared_out(
            strips, max(sharing[1] // width, 1), speeds.workers(problem, device), device
        )
        blocks, sums_per_row = cdiv(lines, block_lines), min(room, fields)
    else:
        fitting = min(max(_BLOCK_BYTES // (strips * device.vector_bytes), FEWEST_LINES), _MOST_LINES)
        # Lines that share their columns' scales stay together, since each program scales the rows anew.
        is_shared = sharing[1] == 1 and sharing[0] > 0
        block_lines = math.gcd(sharing[0], _MOST_LINES) if is_shared else _power_of_two(fitting)
        # The rows' elements for one block fill at most half of L1.
        blocks = cdiv(strips, min(max(device.l1 // 2 // (rows * width * F32.itemsize), 1), RUN))
        # A line needs a second register, for its sum within one strip.
        block_strips, sums_per_row = cdiv(strips, blocks), min(room, FEWEST_LINES) // 2
    if blocks > RUN * summation.SHORT_RUN:
        return None
    overhangs = not sums_lines and lines % FEWEST_LINES != 0, columns % width != 0
    sizes = lines, columns, block_lines, block_strips, blocks
    return Layout(*sizes, sums_lines, rows, lanes, fields, _power_of_two(sums_per_row), sharing, overhangs)


def _are_aligned(sharing: tuple[int, int], fields: int, width: int) -> bool:
    """Whether each scale serves whole panels of lines, or else whole words that tile a strip."""
    lines, columns = sharing
    if columns == 1:
        return lines % FEWEST_LINES == 0
    return lines <= 1 and columns % fields == 0 and (columns % width == 0 or width % columns == 0)


def _shared_out(strips: int, unit: int, cores: int, device: Cpu) -> int:
    """The strips in a block of `[in, out]`, a multiple of `unit`. Equal blocks balance the cores."""
    nbytes = strips * device.vector_bytes
    each = min(nbytes // (cores * _SHORTEST_STRETCH), speeds.PROGRAMS_PER_CORE)
    blocks = round_up(max(each * cores, cdiv(nbytes * _USUAL_LINES, _BLOCK_BYTES)), cores)
    sizes = [round_up(cdiv(strips, count), unit) for count in range(blocks, 2 * blocks + 1, cores)]
    return next((size for size in sizes if strips % size == 0), sizes[0])


def _power_of_two(most: int) -> int:
    return 1 << most.bit_length() - 1
