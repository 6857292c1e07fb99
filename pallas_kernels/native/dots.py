"""Dot-product instructions, which add a few narrow products to each 32-bit lane."""

from collections.abc import Callable

from pallas_kernels.native import values
from pallas_kernels.native.ir import Builder, Vec, vector_type
from pallas_kernels.native.values import Value


def accumulation(b: Builder, matrix: Value, vector: Value) -> Callable[[Vec], Vec] | None:
    """What adds `matrix @ vector` to a vector of sums in one instruction, if the target has that."""
    if len(matrix.shape) != 2 or vector.shape != matrix.shape[1:] or vector.dtype != matrix.dtype:
        return None
    lanes, depth = matrix.shape
    name = b.dots.get((matrix.dtype.name, depth))
    if name is None or lanes != b.lanes or 4 * lanes != b.vector_bytes:
        return None
    element = "bfloat" if matrix.dtype == values.BF16 else values.element_type(matrix.dtype)

    def narrow(vec: Vec) -> Vec:
        return b.pure(f"bitcast {vec} to {vector_type(element, lanes * depth)}", element, lanes * depth)

    def add_to(sums: Vec) -> Vec:
        word = b.pure(f"bitcast {vector.cut(b, [depth])[0]} to i32", "i32")
        factors = narrow(matrix.cut(b, [lanes * depth])[0]), narrow(b.splat(word, lanes))
        if "pmadd" in name:
            return b.binary("add", sums, b.pure(b.call(name, sums.type, *factors), "i32", lanes))
        return b.pure(b.call(name, sums.type, sums, *factors), sums.element, lanes)

    return add_to
