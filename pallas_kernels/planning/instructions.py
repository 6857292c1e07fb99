"""The instructions that multiply in the CPU's block product, one to a row.

Each adds a tile to some sums: `rows` vectors, each lane of which gains `depth` products. To add one, give it
a row, and teach `native/dots.py` to emit it if its intrinsic has another form.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.problems import Product
from pallas_kernels.problems.product import factor_slots


class Instruction(NamedTuple):
    """A multiplying instruction. A processor of the `family` has it if it has LLVM's `feature`.

    Attributes:
      operands, sums: the dtypes that it multiplies, and adds in.
      slots: its speed, as the time that it takes beside one multiply-add of floats.
    """

    operands: str
    depth: int
    sums: str
    family: str = ""
    feature: str = ""
    intrinsic: str = ""
    slots: float = 1
    rows: int = 1

    def takes(self, factors: Sequence[np.dtype], sums: np.dtype) -> bool:
        """Whether it holds factors of these dtypes exactly, and adds in that of the sums."""
        return sums.name == self.sums and all(
            factor.name == self.operands or (self.operands == "int16" and factor.itemsize == 1)
            for factor in factors
        )


# Of two for one purpose, a processor uses the later. Arm's bfdot is left out because it rounds to odd, and
# the dots of uint8 with int8 because they serve only that pair, both of which int16 holds.
DOTS = (
    Instruction("int16", 2, "int32", "sse", "", "x86.sse2.pmadd.wd"),
    Instruction("int16", 2, "int32", "avx2", "", "x86.avx2.pmadd.wd"),
    Instruction("int16", 2, "int32", "avx2", "avxvnni", "x86.avx512.vpdpwssd.256"),
    Instruction("int16", 2, "int32", "avx512", "", "x86.avx512.pmaddw.d.512"),
    Instruction("int16", 2, "int32", "avx512", "avx512vnni", "x86.avx512.vpdpwssd.512"),
    Instruction("bfloat16", 2, "float32", "avx512", "avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
    Instruction("int8", 4, "int32", "neon", "dotprod", "aarch64.neon.sdot.v4i32.v16i8"),
    Instruction("uint8", 4, "int32", "neon", "dotprod", "aarch64.neon.udot.v4i32.v16i8"),
)


def taking(problem: Product) -> Mapping[int, Instruction]:
    """By depth, the dot instructions that can multiply a product's factors, and the plain one."""
    return _taking(
        problem.accumulator, *(getattr(problem, slot).dtype for slot in factor_slots(problem.slot))
    )


@functools.cache
def _taking(sums: np.dtype, *factors: np.dtype) -> Mapping[int, Instruction]:
    # Every processor has the plain one. Integers take a multiplication and then an addition.
    plain = Instruction(sums.name, 1, sums.name, slots=2 if sums.kind == "i" else 1)
    return {1: plain} | {row.depth: row for row in DOTS if row.takes(factors, sums)}
