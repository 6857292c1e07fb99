"""Translates the primitives of `tiles.py`: to Intel's AMX, or where the target has none to plain vectors.

Each function writes its result to `into`. Both forms take the same addresses and strides, so the software
form tests all of a kernel but the instructions themselves.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from pallas_kernels.native import elementwise, values
from pallas_kernels.native.ir import Builder, Vec, vector_constant
from pallas_kernels.native.memory import Ref
from pallas_kernels.native.tiles import REGISTERS, ROWS, WORDS
from pallas_kernels.planning.instructions import Instruction

_ROW_BYTES = 4 * WORDS
# What ldtilecfg reads: palette 1, the bytes in a row of each tile from byte 16, and their rows from byte 48.
CONFIGURATION = b"".join(
    [
        bytes([1]).ljust(16, b"\0"),
        (_ROW_BYTES.to_bytes(2, "little") * REGISTERS).ljust(32, b"\0"),
        bytes([ROWS] * REGISTERS).ljust(16, b"\0"),
    ]
)


@contextlib.contextmanager
def configured(builder: Builder) -> Iterator[None]:
    """Gives the code within our shapes of tiles, and then gives the thread back its own.

    PyTorch and llama.cpp configure a thread once and count on that afterwards. If it had no configuration,
    loading those zeros releases the tiles.
    """
    ours, theirs = (
        builder.at_entry(f"alloca [{len(CONFIGURATION)} x i8], align 64", "ptr") for _ in range(2)
    )
    builder.do(f"store {vector_constant(list(CONFIGURATION), 'i8')}, {ours}")
    _call(builder, "x86.sttilecfg", theirs)
    _call(builder, "x86.ldtilecfg", ours)
    yield
    _call(builder, "x86.ldtilecfg", theirs)


def clear_tile(builder: Builder, into: Ref) -> None:
    if builder.target.has_amx:
        _call(builder, "x86.tilezero", _number(into))
    else:
        builder.do(f"store [{ROWS} x <{WORDS} x i32>] zeroinitializer, {_address(builder, into)}, align 4")


def load_tile(builder: Builder, into: Ref, rows: Ref, *, stride: int, streams: bool) -> None:
    start, pitch = _address(builder, rows), stride * rows.dtype.itemsize
    if builder.target.has_amx:
        name = "x86.tileloaddt164" if streams else "x86.tileloadd64"
        _call(builder, name, _number(into), start, Vec(str(pitch), "i64"))
    else:
        _copy(builder, start, pitch, _address(builder, into), _ROW_BYTES)


def store_tile(builder: Builder, into: Ref, _: Ref, tile: Ref, *, stride: int) -> None:
    start, pitch = _address(builder, into), stride * into.dtype.itemsize
    if builder.target.has_amx:
        _call(builder, "x86.tilestored64", _number(tile), start, Vec(str(pitch), "i64"))
    else:
        _copy(builder, _address(builder, tile), _ROW_BYTES, start, pitch)


def multiply_tiles(
    builder: Builder, into: Ref, _: Ref, left: Ref, right: Ref, *, instruction: Instruction
) -> None:
    if builder.target.has_amx:
        return _call(builder, instruction.intrinsic, *map(_number, (into, left, right)))
    dtype, parts = np.dtype(instruction.sums), instruction.depth // WORDS

    def add(x: Vec, y: Vec) -> Vec:
        return elementwise.apply(builder, "add", dtype, x, y)

    def add_row(row: Vec, _: list[Vec]) -> list[Vec]:
        """As in Intel's manual, each part of the words has a sum of its own, and then those are added."""

        def add_word(word: Vec, sums: list[Vec]) -> list[Vec]:
            own = _moved(builder, _moved(builder, _address(builder, left), row, _ROW_BYTES), word, 4)
            words = (
                builder.splat(builder.effect(f"load i32, {own}", "i32"), WORDS),
                _row(builder, _moved(builder, _address(builder, right), word, _ROW_BYTES), "i32"),
            )
            factors = (_parts(builder, *pair) for pair in zip(words, instruction.factors, strict=True))
            products = (elementwise.apply(builder, "mul", dtype, x, y) for x, y in zip(*factors, strict=True))
            return list(map(add, sums, products))

        total, *others = builder.repeat(WORDS, [values.filled(0, dtype, WORDS)] * parts, add_word)
        address = _moved(builder, _address(builder, into), row, _ROW_BYTES)
        for term in (*others, _row(builder, address, total.element)):
            total = add(total, term)
        builder.do(f"store {total}, {address}, align 4")
        return []

    builder.repeat(ROWS, [], add_row)


def _parts(builder: Builder, words: Vec, dtype: np.dtype) -> list[Vec]:
    """The elements of each word, as f32s or int32s."""
    if dtype == values.BF16:
        halves = builder.binary("shl", words, 16), builder.binary("and", words, -1 << 16)
        return [builder.cast("bitcast", half, "float") for half in halves]
    down = "ashr" if dtype.kind == "i" else "lshr"
    return [builder.binary(down, builder.binary("shl", words, up), 24) for up in (24, 16, 8, 0)]


def _copy(builder: Builder, source: Vec, source_pitch: int, destination: Vec, pitch: int) -> None:
    def copy_row(row: Vec, _: list[Vec]) -> list[Vec]:
        words = _row(builder, _moved(builder, source, row, source_pitch), "i32")
        builder.do(f"store {words}, {_moved(builder, destination, row, pitch)}, align 1")
        return []

    builder.repeat(ROWS, [], copy_row)


def _row(builder: Builder, address: Vec, element: str) -> Vec:
    return builder.effect(f"load <{WORDS} x {element}>, {address}, align 1", element, WORDS)


def _moved(builder: Builder, address: Vec, count: Vec, nbytes: int) -> Vec:
    return builder.pure(f"getelementptr [{nbytes} x i8], {address}, {count}", "ptr")


def _address(builder: Builder, ref: Ref) -> Vec:
    return ref.origin.offset(builder, ref.pointer, values.element_type(ref.dtype))


def _number(tile: Ref) -> Vec:
    return Vec(str(tile.extents[0].start.constant), "i8")


def _call(builder: Builder, intrinsic: str, *arguments: Vec) -> None:
    builder.do(builder.call(f"llvm.{intrinsic}", "void", *arguments))
