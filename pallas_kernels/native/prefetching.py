"""Asks for the cache lines of a ref, into L2. A prefetch cannot fault, so none of this needs a guard."""

import itertools
import math

from pallas_kernels.native.affine import Affine
from pallas_kernels.native.hints import LINES_PER_SHARE
from pallas_kernels.native.ir import Builder, Vec
from pallas_kernels.native.memory import Ref
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems.geometry import cdiv

_HINTS = [Vec(str(hint), "i32") for hint in (0, 2, 1)]  # To read, of middling locality, data.

Axis = tuple[int, int]  # A length, and a stride in bytes.


def whole(builder: Builder, ref: Ref) -> None:
    outer, lines = _stretches(ref)
    origin = ref.origin * ref.dtype.itemsize
    for moves in itertools.product(*(range(0, length * stride, stride) for length, stride in outer)):
        _fetch(builder, ref.pointer, origin + sum(moves), lines)


def share(builder: Builder, ref: Ref, number: Vec, shares: int) -> None:
    """The ref's stretches of memory are cut into pieces of a few lines, and each share has some of those."""
    outer, lines = _stretches(ref)
    wanted = min(cdiv(lines * math.prod(length for length, _ in outer), shares), LINES_PER_SHARE)
    piece = cdiv(lines, cdiv(lines, wanted))
    axes = [*outer, (cdiv(lines, piece), piece * CACHE_LINE)]
    count = min(cdiv(math.prod(length for length, _ in axes), shares), LINES_PER_SHARE // piece)
    corner = (ref.origin * ref.dtype.itemsize).offset(builder, ref.pointer, "i8")

    def fetch_piece(i: Vec, _: list[Vec]) -> list[Vec]:
        rest, address = builder.binary("add", builder.binary("mul", number, count), i), corner
        for length, stride in reversed(axes):
            move = builder.binary("mul", builder.binary("urem", rest, length), stride)
            address = builder.pure(f"getelementptr i8, {address}, {move}", "ptr")
            rest = builder.binary("udiv", rest, length)
        _fetch(builder, address, Affine(), piece)
        return []

    builder.repeat(count, [], fetch_piece)


def _stretches(ref: Ref) -> tuple[list[Axis], int]:
    """The axes along which separate stretches of memory lie, and the cache lines of each."""
    nbytes = ref.dtype.itemsize
    axes = [(min(each.length or 1, each.size), each.step * each.stride * nbytes) for each in ref.extents]
    axes = [axis for axis in axes if axis[0] > 1]
    while axes and axes[-1][1] == nbytes:
        nbytes *= axes.pop()[0]
    return axes, cdiv(nbytes, CACHE_LINE)


def _fetch(builder: Builder, pointer: Vec, start: Affine, lines: int) -> None:
    for line in range(lines):
        address = (start + line * CACHE_LINE).offset(builder, pointer, "i8")
        builder.do(builder.call("llvm.prefetch.p0", "void", address, *_HINTS))
