"""Asks for cache lines, into L2. A prefetch cannot fault, so none of this needs a guard."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pallas_kernels.native import subroutines
from pallas_kernels.native.affine import Affine
from pallas_kernels.native.ir import Builder, Vec
from pallas_kernels.native.memory import Ref
from pallas_kernels.native.subroutines import Argument, Subroutine
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems.geometry import cdiv

_HINTS = [Vec(str(hint), "i32") for hint in (0, 2, 1)]  # To read, of middling locality, data.
# The stretches that a queue holds, in 32 KB of stack. A block of more would not stay in L2 anyway.
_CAPACITY = 2048
_ENTRY = "[2 x i64]"  # The address of a stretch's next line, and of its end.
_ZERO = Vec("0", "i64")

_appenders: dict[Hashable, Subroutine] = {}


def whole(builder: Builder, ref: Ref) -> None:
    """Prefetches every cache line of a ref of a static shape."""
    axes = [(each.length, each.stride * each.step) for each in ref.extents if (each.length or 1) > 1]
    elements = 1
    while axes and axes[-1][1] == Affine(elements):
        elements *= axes.pop()[0] or 1
    for moves in itertools.product(*([stride * i for i in range(length or 1)] for length, stride in axes)):
        start = sum(moves, ref.origin) * ref.dtype.itemsize
        for line in range(cdiv(elements * ref.dtype.itemsize, CACHE_LINE)):
            _fetch(builder, (start + line * CACHE_LINE).offset(builder, ref.pointer, "i8"))


def _fetch(builder: Builder, address: Vec) -> None:
    builder.do(builder.call("llvm.prefetch.p0", "void", address, *_HINTS))


class Queue(NamedTuple):
    """Stretches of memory that are prefetched a few lines at a time. An empty stretch follows the last.

    `front` holds the address of the first entry. That is all that a subroutine is given, to fetch from it.
    """

    front: Vec
    entries: Vec
    length: Vec

    @staticmethod
    def on_stack(builder: Builder) -> "Queue":
        return Queue(
            *(
                builder.at_entry(f"alloca {kind}", "ptr")
                for kind in ("ptr", f"[{_CAPACITY + 1} x {_ENTRY}]", "i64")
            )
        )

    def clear(self, builder: Builder) -> None:
        builder.do(f"store {self.entries}, {self.front}")
        builder.do(f"store i64 0, {self.length}")
        builder.do(f"store {_ENTRY} zeroinitializer, {self.entries}")

    def append(self, builder: Builder, block: Ref) -> None:
        subroutines.call(builder, _appenders, _append, [self.entries, self.length, block.unguarded()])


def fetch(builder: Builder, front: Vec, lines: Vec) -> None:
    """Prefetches so many lines of a queue, or what is left of it."""

    def take(state: list[Vec]) -> list[Vec]:
        """Prefetches as much as is wanted of the first stretch, and gives the bytes still wanted."""
        entry = builder.effect(f"load ptr, {front}", "ptr")
        start, end = (builder.effect(f"load i64, {field}", "i64") for field in _fields(builder, entry))
        stop = builder.intrinsic("umin", builder.binary("add", start, state[0]), end)

        def step(line: list[Vec]) -> list[Vec]:
            _fetch(builder, builder.cast("inttoptr", line[0], "ptr"))
            return [builder.binary("add", line[0], CACHE_LINE)]

        def move_on() -> list[Vec]:
            is_last = builder.binary("icmp eq", end, 0)
            following = builder.pure(f"getelementptr {_ENTRY}, {entry}, i64 1", "ptr")
            builder.do(f"store {builder.select(is_last, entry, following)}, {front}")
            return [
                builder.select(
                    is_last, _ZERO, builder.binary("sub", state[0], builder.binary("sub", stop, start))
                )
            ]

        builder.loop([start], lambda line: builder.binary("icmp ult", line[0], stop), step)
        builder.do(f"store {stop}, {entry}")
        return builder.branch(builder.binary("icmp ult", stop, end), lambda: [_ZERO], move_on, likely=True)

    builder.loop(
        [builder.binary("mul", lines, CACHE_LINE)],
        lambda state: builder.binary("icmp sgt", state[0], 0),
        take,
    )


def _fields(builder: Builder, entry: Vec) -> list[Vec]:
    return [entry, builder.pure(f"getelementptr i64, {entry}, i64 1", "ptr")]


def _append(builder: Builder, arguments: Sequence[Argument]) -> None:
    """Queues the part of a block that lies inside its array. Rows that lie end to end are one stretch."""
    entries, length, block = arguments
    assert isinstance(entries, Vec) and isinstance(length, Vec) and isinstance(block, Ref)
    corner, nbytes = builder.cast("ptrtoint", block.pointer, "i64"), Vec(str(block.dtype.itemsize), "i64")
    one, loops = Vec("1", "i64"), []
    for extent in reversed(block.extents):
        size, stride = extent.size.emit(builder), (extent.stride * block.dtype.itemsize).emit(builder)
        start = builder.intrinsic("smax", extent.start.emit(builder), _ZERO)
        end = builder.intrinsic("smin", (extent.start + extent.limit).emit(builder), size)
        count = builder.intrinsic("smax", builder.binary("sub", end, start), _ZERO)
        corner = builder.binary("add", corner, builder.binary("mul", start, stride))
        joins = builder.binary("icmp eq", stride, nbytes)
        nbytes = builder.binary("mul", nbytes, builder.select(joins, count, one))
        loops.append((builder.select(joins, one, count), stride))

    def write(number: Vec, *stretch: Vec) -> None:
        entry = builder.pure(f"getelementptr {_ENTRY}, {entries}, {number}", "ptr")
        for field, address in zip(_fields(builder, entry), stretch, strict=True):
            builder.do(f"store {address}, {field}")

    def walk(depth: int, start: Vec, number: Vec) -> Sequence[Vec]:
        if not depth:  # The last axis never needs a loop.
            write(number, builder.binary("and", start, -CACHE_LINE), builder.binary("add", start, nbytes))
            return [builder.intrinsic("smin", builder.binary("add", number, 1), Vec(str(_CAPACITY), "i64"))]
        count, stride = loops[depth]
        return builder.repeat(
            count,
            [number],
            lambda i, state: walk(
                depth - 1, builder.binary("add", start, builder.binary("mul", i, stride)), *state
            ),
        )

    (number,) = walk(len(loops) - 1, corner, builder.effect(f"load i64, {length}", "i64"))
    write(number, _ZERO, _ZERO)
    builder.do(f"store {number}, {length}")
