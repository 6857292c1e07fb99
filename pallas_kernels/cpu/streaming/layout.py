"""A product as a few rows times a stored matrix of codes, and how that matrix is cut into blocks.

A lane loads a 32-bit word, which holds several codes. Field `j` of a vector of words is then every so many
columns from column `j` on. That order costs nothing, since only the few rows, or their sums, must follow it.
"""

import dataclasses
import functools
import math

import numpy as np

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.matmul.constraints import most_accumulators
from pallas_kernels.language import summation
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Product, Quantized
from pallas_kernels.problems.contraction import Contraction, View, contract
from pallas_kernels.problems.geometry import cdiv, round_up
from pallas_kernels.problems.quantization import KINDS, Quantization

# With more, the multiplying takes several times as long as the unpacking, and the main loop does it better.
_MOST_ROWS = 6
# This block and the next, which is on its way, stay in L2 beside all else.
_BLOCK_BYTES = 64 << 10
# Of the stored matrix. Fewer that share their scales would spend as long on those as on the codes.
_FEWEST_LINES, _USUAL_LINES, _MOST_LINES = 8, 32, 64
# Memory serves a shorter stretch of each line at well under its speed.
_SHORTEST_STRETCH = 1024


@dataclasses.dataclass(frozen=True)
class Layout:
    """The stored matrix has `lines` of `columns` codes. The `rows` are those of the other factor."""

    problem: Product
    device: Cpu

    @functools.cached_property
    def contraction(self) -> Contraction:
        return contract(self.problem)

    @functools.cached_property
    def matrix(self) -> View:
        return self.contraction.rhs if self.contraction.rhs.stored else self.contraction.lhs

    @functools.cached_property
    def other(self) -> View:
        return self.contraction.lhs if self.contraction.rhs.stored else self.contraction.rhs

    @functools.cached_property
    def operand(self) -> Quantized:
        return getattr(self.problem, self.matrix.name)

    @property
    def quantization(self) -> Quantization:
        return self.operand.quantization

    @property
    def lines(self) -> int:
        return self.operand.shape[-2]

    @property
    def columns(self) -> int:
        return self.operand.shape[-1]

    @functools.cached_property
    def sums_lines(self) -> bool:
        """Whether the matrix is `[in, out]`, so that lanes hold different sums. If not, they share one."""
        return self.matrix.axes[0] in self.contraction.k

    @property
    def kept_axis(self) -> str:
        return self.matrix.axes[self.sums_lines]

    @property
    def row_axes(self) -> list[str]:
        return [axis for axis in self.contraction.out.axes if axis != self.kept_axis]

    @functools.cached_property
    def rows(self) -> int:
        return math.prod(self.contraction.sizes[axis] for axis in self.row_axes)

    # The scales.

    @functools.cached_property
    def sharing(self) -> tuple[int, int]:
        """The lines and the columns that one scale serves, which are 0 for all of them."""
        counts, quantization = self.operand.scales.shape, self.quantization
        lines, columns = (
            0 if counts[axis] == 1 else (axis == quantization.axis and quantization.block_size) or 1
            for axis in (-2, -1)
        )
        return lines, columns

    @property
    def scales_columns(self) -> bool:
        """Whether each column has scales of its own. If not, each line has."""
        return self.sharing[1] == 1

    @property
    def code_unit(self) -> np.float32:
        """What turns a code at the top of an int32 into its number."""
        return np.float32(2.0 ** (self.quantization.bits - 32))

    @property
    def lift(self) -> np.float32:
        """A factor of each scale that meets a row before its code, so that no term is flushed on the way."""
        return np.float32(2**self.quantization.bits if self.sums_lines != self.scales_columns else 1)

    @property
    def sum_unit(self) -> np.float32:
        """What turns a sum into the true one."""
        return self.code_unit / self.lift

    @property
    def is_supported(self) -> bool:
        axes, matrix = self.contraction, self.matrix
        if not matrix.stored or self.other.stored or self.problem.form.windows:
            return False
        is_one_matrix = len(matrix.axes) == 2 and self.lines * self.columns == math.prod(self.operand.shape)
        if not (is_one_matrix and len(axes.k) == 1 and axes.k[0] in matrix.axes):
            return False
        if self.rows > _MOST_ROWS:
            return False
        lines, columns = self.sharing
        if self.scales_columns:
            are_whole = lines % _FEWEST_LINES == 0
        else:
            are_whole = lines <= 1 and columns % self.fields == 0
            are_whole &= columns % self.width == 0 or self.width % columns == 0
        runs = cdiv(self.counts[0], summation.LONG_RUN) if self.sums_lines else self.spans
        return (
            are_whole
            and KINDS[self.quantization.kind].mantissa is None
            # Values are never formed, and so cannot be rounded to a half type.
            and self.quantization.dtype == self.problem.accumulator == np.float32
            and self.columns >= self.width
            and runs <= summation.SHORT_RUN
            and self.kept_axis not in self.other.axes
            and (not axes.bias or axes.bias.axes == [self.kept_axis])
        )

    # The registers.

    @property
    def lanes(self) -> int:
        return self.device.lanes(np.dtype(np.float32))

    @property
    def fields(self) -> int:
        """The codes in a word."""
        return 32 // self.quantization.bits

    @property
    def width(self) -> int:
        """The columns in a strip, which is one vector of words."""
        return self.lanes * self.fields

    @property
    def strip_bytes(self) -> int:
        return self.device.vector_bytes

    @functools.cached_property
    def sums_per_row(self) -> int:
        """For each row: the fields whose sums are in registers together, or the lines, with two sums each."""
        room = most_accumulators(self.device) // self.rows
        most = min(room, self.fields) if self.sums_lines else min(room // 2, _FEWEST_LINES // 2)
        return 1 << most.bit_length() - 1

    # The block.

    @functools.cached_property
    def strips(self) -> int:
        """Those in one block."""
        total = cdiv(self.columns, self.width)
        if not self.sums_lines:
            return total
        cores, nbytes = speeds.workers(self.problem, self.device), total * self.strip_bytes
        each = min(nbytes // (cores * _SHORTEST_STRETCH), speeds.PROGRAMS_PER_CORE)
        blocks = round_up(max(each * cores, cdiv(nbytes * _USUAL_LINES, _BLOCK_BYTES)), cores)
        # A block starts where a scale does. The last is slower if it is short.
        unit = max(self.sharing[1] // self.width, 1)
        sizes = [round_up(cdiv(total, count), unit) for count in range(blocks, 2 * blocks + 1, cores)]
        return next((size for size in sizes if total % size == 0), sizes[0])

    @functools.cached_property
    def block_lines(self) -> int:
        """Where columns have scales, all these lines share them."""
        fitting = _BLOCK_BYTES // (self.strips * self.strip_bytes)
        wanted = _USUAL_LINES if self.sums_lines else min(max(fitting, _FEWEST_LINES), _MOST_LINES)
        return math.gcd(1 << wanted.bit_length() - 1, self.sharing[0] if self.scales_columns else 0)

    @property
    def spans(self) -> int:
        """Under `[out, in]`: the parts of a line, so that the rows' elements for one fill half of L1."""
        fitting = self.device.l1 // 2 // (self.rows * self.width * 4)
        return cdiv(self.strips, min(max(fitting, 1), summation.LONG_RUN))

    @property
    def counts(self) -> tuple[int, int]:
        """The blocks down the lines, and across the columns."""
        return cdiv(self.lines, self.block_lines), cdiv(self.columns, self.strips * self.width)
