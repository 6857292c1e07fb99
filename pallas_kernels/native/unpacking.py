"""Translates `top_field`, in as few instructions as each target allows."""

import numpy as np

from pallas_kernels.native import elementwise, values
from pallas_kernels.native.ir import Builder, Vec, splat_constant, vector_constant

# The floats that one of AVX-512's permutations looks up. It ignores the higher bits of an index.
_TABLE = 16


def emit(builder: Builder, bits: int, number: int, words: Vec) -> Vec:
    has_table = builder.target.has_mask_registers and words.width == _TABLE
    return (_looked_up if has_table and 2**bits <= _TABLE else _shuffled)(builder, bits, number, words)


def _looked_up(builder: Builder, bits: int, number: int, words: Vec) -> Vec:
    tops = (np.arange(_TABLE, dtype=np.int32) << 32 - bits).tolist()
    table = vector_constant([values.literal(top, values.F32) for top in tops], "float")
    indices = builder.binary("lshr", words, bits * number)
    return builder.pure(
        builder.call("llvm.x86.avx512.permvar.sf.512", table.type, table, indices), "float", _TABLE
    )


def _shuffled(builder: Builder, bits: int, number: int, words: Vec) -> Vec:
    """Shifts the field to the top of its byte, and shuffles that up. Other bytes' fields share the shift."""
    byte, place = divmod(number, 8 // bits)
    mask = int(np.full(4, -1 << 8 - bits, np.int8).view(np.int32)[0])
    tops = builder.binary("and", builder.binary("shl", words, 8 - bits * (place + 1)), mask)
    count = 4 * words.width
    octets = elementwise.bitcast(builder, tops, np.dtype(np.uint8), count)
    lanes = [i - 3 + byte if i % 4 == 3 else count for i in range(count)]
    moved = builder.shuffle(octets, splat_constant(0, "i8", count), lanes)
    return builder.cast("sitofp", elementwise.bitcast(builder, moved, values.I32, words.width), "float")
