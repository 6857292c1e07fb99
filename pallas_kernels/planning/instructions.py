"""The instructions that multiply in the CPU's block product, one to a row.

Each adds a tile to some sums: `rows` vectors, each lane of which gains `depth` products. To add one, give it
a row, and teach `native/dots.py` to emit it if its intrinsic has another form.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pallas_kernels.problems import dtypes


class Instruction(NamedTuple):
    """A multiplying instruction. A processor of the `family` has it if it has LLVM's `feature`.

    Attributes:
      operands, sums: the dtypes that it multiplies, and adds in.
      slots: its speed, as the time that it takes beside one multiply-add of floats.
      rows: more than one on a matrix unit.
      mixes: whether `operands` are only its vector's. The other factor is then int8.
      left: on a matrix unit, the left factor's dtype if that is not `operands` too.
    """

    operands: str
    depth: int
    sums: str
    family: str = ""
    feature: str = ""
    intrinsic: str = ""
    slots: float = 1
    rows: int = 1
    mixes: bool = False
    left: str = ""

    @property
    def factors(self) -> tuple[np.dtype, np.dtype]:
        """The dtypes of its left and its right factor."""
        return np.dtype(self.left or self.operands), np.dtype(self.operands)

    def takes(self, factors: Sequence[np.dtype], sums: np.dtype, parts: int) -> bool:
        """Whether it multiplies these dtypes, left and right, exactly or as so many `parts` of bf16."""
        if self.mixes or sums.name != self.sums:
            return False
        return (self.rows > 1 and parts > 0) or all(
            given == own or (own == np.int16 and given.itemsize == 1)
            for given, own in zip(factors, self.factors, strict=True)
        )

    def takes_codes(self, bits: int) -> bool:
        """Whether it multiplies codes of so many bits by rounded activations."""
        if self.rows > 1:  # Storing and scaling each group's sums would take longer than tiles of bf16 do.
            return False
        return self.operands == "int8" or (self.mixes and bits <= int(self.operands.removeprefix("uint")))

    def offset(self, bits: int) -> int:
        """What it needs added to each code, so that none is negative."""
        return 0 if (self.operands, bits) == ("int8", 8) else 2 ** (bits - 1)

    @property
    def longest_sum(self) -> int:
        """The terms that its sums hold. Two of int16 each take half, at up to 15 x 128 a term."""
        return 32 if self.sums == "int16" else 2**16


# Of two for one purpose, a processor uses the later. Arm's bfdot is left out because it rounds to odd.
# pmaddubsw saturates its pairs of products. Codes of four bits cannot reach that, nor can the magnitudes of
# bytes, once their signs have moved to the other factor, which must not be -128.
DOTS = (
    Instruction("int16", 2, "int32", "sse", "", "x86.sse2.pmadd.wd"),
    Instruction("int16", 2, "int32", "avx2", "", "x86.avx2.pmadd.wd"),
    Instruction("int16", 2, "int32", "avx2", "avxvnni", "x86.avx512.vpdpwssd.256"),
    Instruction("int16", 2, "int32", "avx512", "", "x86.avx512.pmaddw.d.512"),
    Instruction("int16", 2, "int32", "avx512", "avx512vnni", "x86.avx512.vpdpwssd.512"),
    Instruction("int8", 4, "int32", "avx2", "", "x86.avx2.pmadd.ub.sw", slots=2.5, mixes=True),
    Instruction("uint4", 4, "int16", "avx2", "", "x86.avx2.pmadd.ub.sw", slots=1.3, mixes=True),
    Instruction("uint8", 4, "int32", "avx2", "avxvnni", "x86.avx512.vpdpbusd.256", mixes=True),
    Instruction("int8", 4, "int32", "avx512", "", "x86.avx512.pmaddubs.w.512", slots=4, mixes=True),
    Instruction("uint4", 4, "int16", "avx512", "", "x86.avx512.pmaddubs.w.512", slots=2, mixes=True),
    Instruction("uint8", 4, "int32", "avx512", "avx512vnni", "x86.avx512.vpdpbusd.512", mixes=True),
    Instruction("bfloat16", 2, "float32", "avx512", "avx512bf16", "x86.avx512bf16.dpbf16ps.512"),
    Instruction("int8", 4, "int32", "neon", "dotprod", "aarch64.neon.sdot.v4i32.v16i8"),
    Instruction("uint8", 4, "int32", "neon", "dotprod", "aarch64.neon.udot.v4i32.v16i8"),
    Instruction("bfloat16", 32, "float32", "amx", "amx-bf16", "x86.tdpbf16ps", slots=32, rows=16),
    Instruction("int8", 64, "int32", "amx", "amx-int8", "x86.tdpbssd", slots=32, rows=16),
    Instruction("uint8", 64, "int32", "amx", "amx-int8", "x86.tdpbuud", slots=32, rows=16),
    Instruction("int8", 64, "int32", "amx", "amx-int8", "x86.tdpbusd", slots=32, rows=16, left="uint8"),
    Instruction("uint8", 64, "int32", "amx", "amx-int8", "x86.tdpbsud", slots=32, rows=16, left="int8"),
)


@functools.cache
def taking(factors: tuple[np.dtype, np.dtype], sums: np.dtype, parts: int) -> Mapping[int, Instruction]:
    """By depth, the dot instructions that can multiply such factors, and the plain one."""
    # Every processor has the plain one. Integers take a multiplication and then an addition.
    plain = Instruction(sums.name, 1, sums.name, slots=2 if sums.kind == "i" else 1)
    return {1: plain} | {row.depth: row for row in DOTS if row.takes(factors, sums, parts)}


def for_parts(rows: Sequence[Instruction]) -> Instruction | None:
    """The row that multiplies tiles of bf16, if a processor has a matrix unit."""
    return next((row for row in rows if row.rows > 1 and row.operands == "bfloat16"), None)


def for_codes(rows: Sequence[Instruction], bits: int) -> Instruction | None:
    """The fastest of a processor's rows for codes of so many bits, if it has any."""
    return min((row for row in rows if row.takes_codes(bits)), key=lambda row: row.slots, default=None)


def for_bytes(rows: Sequence[Instruction], *factors: np.dtype) -> Instruction | None:
    """The row that multiplies any unsigned byte by any signed one, if the factors are bytes."""
    are_bytes = all(factor in dtypes.BYTES for factor in factors)
    return next((row for row in rows if are_bytes and row.mixes and row.operands == "uint8"), None)
