"""Dot-product instructions, which add a few narrow products to each 32-bit lane."""

from collections.abc import Callable

from pallas_kernels.native import elementwise, values
from pallas_kernels.native.ir import Builder, Vec, vector_type
from pallas_kernels.native.values import Value


def accumulation(builder: Builder, matrix: Value, vector: Value) -> Callable[[Vec], Vec] | None:
    """What adds `matrix @ vector` to a vector of sums with no shuffles, if the target can do that."""
    if len(matrix.shape) != 2 or vector.shape != matrix.shape[1:] or vector.dtype != matrix.dtype:
        return None
    lanes, depth = matrix.shape
    if lanes != builder.lanes:
        return None
    names = {(row.operands, row.depth): f"llvm.{row.intrinsic}" for row in builder.target.device.dots}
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
