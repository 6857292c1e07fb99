"""Dot-product instructions, which add a few narrow products to each 32-bit lane."""

from collections.abc import Callable

import numpy as np

from pallas_kernels.native import elementwise, values
from pallas_kernels.native.ir import Builder, Vec, splat_constant, vector_type
from pallas_kernels.native.quads import interleaving
from pallas_kernels.native.values import Value
from pallas_kernels.planning.instructions import Instruction

_I16 = np.dtype(np.int16)


def accumulation(builder: Builder, matrix: Value, vector: Value) -> Callable[[Vec], Vec] | None:
    """What adds `matrix @ vector` to a vector of sums with no shuffles, if the target can do that."""
    if len(matrix.shape) != 2 or vector.shape != matrix.shape[1:] or vector.dtype != matrix.dtype:
        return None
    lanes, depth = matrix.shape
    if lanes != builder.lanes:
        return None
    names = {
        (row.operands, row.depth): f"llvm.{row.intrinsic}"
        for row in builder.target.device.dots
        if not row.mixes
    }
    name = names.get((matrix.dtype.name, depth))
    if name is None or 4 * lanes != builder.target.device.vector_bytes:
        return _bf16_pairs(builder, matrix, vector) if (matrix.dtype, depth) == (values.BF16, 2) else None
    element = "bfloat" if matrix.dtype == values.BF16 else values.element_type(matrix.dtype)

    def narrow(vec: Vec) -> Vec:
        return builder.pure(f"bitcast {vec} to {vector_type(element, lanes * depth)}", element, lanes * depth)

    def add_to(sums: Vec) -> Vec:
        factors = map(narrow, _words(builder, matrix, vector))
        if "pmadd" in name:
            return builder.binary(
                "add", sums, builder.pure(builder.call(name, sums.type, *factors), "i32", lanes)
            )
        return builder.pure(builder.call(name, sums.type, sums, *factors), sums.element, lanes)

    return add_to


def _words(builder: Builder, matrix: Value, vector: Value) -> tuple[Vec, Vec]:
    """Each row of the matrix in a 32-bit lane, and the vector in every lane."""
    lanes, depth = matrix.shape
    rows = elementwise.bitcast(builder, matrix.cut(builder, [lanes * depth])[0], values.I32, lanes)
    return rows, builder.splat(
        elementwise.bitcast(builder, vector.cut(builder, [depth])[0], values.I32, 1), lanes
    )


def _bf16_pairs(builder: Builder, matrix: Value, vector: Value) -> Callable[[Vec], Vec]:
    """Two FMAs in place of the instruction. A bf16 is the upper half of an f32, so no lane has to move."""

    def add_to(sums: Vec) -> Vec:
        words = _words(builder, matrix, vector)
        firsts = [builder.binary("shl", word, 16) for word in words]
        seconds = [builder.binary("and", word, -1 << 16) for word in words]
        for bits in (firsts, seconds):
            product = elementwise.apply(
                builder, "mul", values.F32, *(builder.cast("bitcast", x, "float") for x in bits)
            )
            sums = elementwise.apply(builder, "add", values.F32, sums, product)
        return sums

    return add_to


def add_bytes(builder: Builder, sums: Vec, codes: Vec, rounded: Vec, *, instruction: Instruction) -> Vec:
    """Translates `add_bytes`, for one of the target's rows."""
    name, lanes = f"llvm.{instruction.intrinsic}", sums.width
    codes, rounded = (elementwise.bitcast(builder, x, np.dtype(np.int8), 4 * lanes) for x in (codes, rounded))
    if "pmadd" not in name:
        return builder.pure(builder.call(name, sums.type, sums, codes, rounded), "i32", lanes)
    if instruction.operands == "int8":
        codes, rounded = (
            builder.intrinsic("abs", codes, Vec("false", "i1")),
            _signed_as(builder, rounded, codes),
        )
    pairs = builder.pure(builder.call(name, vector_type("i16", 2 * lanes), codes, rounded), "i16", 2 * lanes)
    if instruction.sums == "int32":
        return builder.binary("add", sums, _added_in_pairs(builder, pairs))
    halves = builder.binary("add", elementwise.bitcast(builder, sums, _I16, 2 * lanes), pairs)
    return elementwise.bitcast(builder, halves, values.I32, lanes)


def byte_sums(builder: Builder, sums: Vec, *, instruction: Instruction) -> Vec:
    """Translates `byte_sums`."""
    if instruction.sums == "int32":
        return sums
    return _added_in_pairs(builder, elementwise.bitcast(builder, sums, _I16, 2 * sums.width))


def _added_in_pairs(builder: Builder, halves: Vec) -> Vec:
    name = "llvm.x86.avx2.pmadd.wd" if halves.width == 16 else "llvm.x86.avx512.pmaddw.d.512"
    ones, lanes = splat_constant(1, "i16", halves.width), halves.width // 2
    return builder.pure(builder.call(name, vector_type("i32", lanes), halves, ones), "i32", lanes)


def _signed_as(builder: Builder, x: Vec, signs: Vec) -> Vec:
    """`x`, negated where `signs` is negative. AVX-512 has a mask for that, in place of AVX2's instruction."""
    if x.width == 32:
        return builder.pure(builder.call("llvm.x86.avx2.psign.b", x.type, x, signs), "i8", x.width)
    negated = builder.binary("sub", splat_constant(0, "i8", x.width), x)
    return builder.select(builder.binary("icmp slt", signs, 0), negated, x)


def interleave(builder: Builder, first: Vec, second: Vec, *, bits: int, half: int) -> Vec:
    """Translates `interleave`."""
    lanes = interleaving(first.width, bits, half)
    pair = (elementwise.bitcast(builder, x, np.dtype(f"int{bits}"), len(lanes)) for x in (first, second))
    return elementwise.bitcast(
        builder, builder.shuffle(next(pair), next(pair), lanes), values.I32, first.width
    )
