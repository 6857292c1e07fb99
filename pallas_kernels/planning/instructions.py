"""The instructions that multiply in the CPU's block product, one to a row.

Each adds a tile to some sums: `rows` vectors, each lane of which gains `depth` products. To add one, give it
a row, and teach `native/dots.py` to emit it if its intrinsic has another form.
"""

from typing import NamedTuple

import numpy as np

from pallas_kernels.problems import Product


class Instruction(NamedTuple):
    """A processor has it if it is of the `family` and has the `feature`, in LLVM's words.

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

    def takes(self, problem: Product) -> bool:
        """Whether it holds both factors exactly, and adds as the product does."""
        return problem.accumulator.name == self.sums and all(
            factor.dtype.name == self.operands or (self.operands == "int16" and factor.dtype.itemsize == 1)
            for factor in problem.factors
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


def plain(dtype: np.dtype) -> Instruction:
    """What every processor has. Integers take a multiplication and then an addition."""
    return Instruction(dtype.name, 1, dtype.name, slots=2 if dtype.kind == "i" else 1)


def taking(problem: Product) -> dict[int, Instruction]:
    """By depth, the dot instructions that can multiply a product's factors, and the plain one."""
    return {1: plain(problem.accumulator)} | {row.depth: row for row in DOTS if row.takes(problem)}
