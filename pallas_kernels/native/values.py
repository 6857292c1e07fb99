"""A JAX array inside a kernel, held as LLVM vectors.

In the standard layout each row (the last axis) is cut into vectors of `Builder.lanes` elements, whatever the
dtype, so that operands of different dtypes line up. Reshapes, transposes, slices and broadcasts emit nothing:
they permute a map from elements to lanes, and a chain of them becomes one shuffle network when it is used.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from pallas_kernels.errors import CompileError
from pallas_kernels.native.affine import Affine
from pallas_kernels.native.ir import Builder, Vec, splat_constant, vector_constant
from pallas_kernels.problems import dtypes

F32, F64, BF16, F16 = dtypes.FLOATS
BOOL, I32 = dtypes.BOOL, dtypes.INT32

# A value is unrolled into instructions, so a large one would take minutes to compile.
MAX_VECTORS = 4096
_SLOTS = 256  # A place is `part * _SLOTS + lane`.

Lane = tuple[Vec, int]


@functools.cache
def element_type(dtype: np.dtype) -> str:
    """The LLVM type of one element. Half types travel as their bits, for which LLVM never calls a library."""
    named = {BOOL: "i1", BF16: "i16", F16: "i16", F32: "float", F64: "double"}
    if dtype in named:
        return named[dtype]
    if dtype.kind in "iu":
        return f"i{8 * dtype.itemsize}"
    raise CompileError(f"the dtype {dtype} is not supported")


def is_float(dtype: np.dtype) -> bool:
    return dtype in dtypes.FLOATS


def literal(number: object, dtype: np.dtype) -> str:
    array = np.asarray(number).astype(dtype)
    if dtype in (F32, F64):
        return f"0x{int(array.astype(F64).view(np.uint64)):016X}"
    return str(int(array.view(np.uint16) if dtype in (BF16, F16) else array))


def filled(number: object, dtype: np.dtype, width: int = 1) -> Vec:
    return splat_constant(literal(number, dtype), element_type(dtype), width)


def row_widths(shape: Sequence[int], lanes: int) -> list[int]:
    """The widths of the vectors that hold one row of `shape`."""
    full, tail = divmod(shape[-1] if shape else 1, lanes)
    if math.prod(shape[:-1]) * (full + bool(tail)) > MAX_VECTORS:
        raise CompileError(
            f"a value of shape {tuple(shape)} takes more than {MAX_VECTORS} vectors; loop over it"
        )
    return [lanes] * full + ([tail] if tail else [])


def vector_widths(shape: Sequence[int], lanes: int) -> list[int]:
    """The widths of the vectors that hold all the rows of `shape`."""
    return row_widths(shape, lanes) * math.prod(shape[:-1])


@dataclasses.dataclass(frozen=True)
class Value:
    """An array in vectors. `places` maps each element to a lane of `parts`; None is the standard layout.

    The other fields say more of some values: an index's form, the ref that a load came from, and how to
    compute a dot and add it to a vector in one instruction.
    """

    dtype: np.dtype
    shape: tuple[int, ...]
    parts: Sequence[Vec]
    places: np.ndarray | None = None
    affine: Affine | None = None
    read_from: object = None
    add_to: Callable[[Vec], Vec] | None = None

    @functools.cached_property
    def located(self) -> np.ndarray:
        return _consecutive(self.parts).reshape(self.shape) if self.places is None else self.places

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Value:
        """The result of `move`, a NumPy function that only rearranges elements."""
        places = np.asarray(move(self.located))
        return Value(self.dtype, places.shape, self.parts, places)

    def broadcast(self, shape: tuple[int, ...]) -> Value:
        return self if shape == self.shape else self.moved(lambda places: np.broadcast_to(places, shape))

    def vectors(self, builder: Builder) -> list[Vec]:
        """The vectors of the standard layout."""
        if self.places is None:
            return list(self.parts)
        return self.cut(builder, vector_widths(self.shape, builder.lanes))

    def cut(self, builder: Builder, widths: Sequence[int]) -> list[Vec]:
        """The elements in row-major order, as vectors of these widths."""
        if len(self.parts) == 1 == self.parts[0].width:
            return [builder.splat(self.parts[0], width) for width in widths]
        lanes = iter(
            [(self.parts[place // _SLOTS], place % _SLOTS) for place in self.located.ravel().tolist()]
        )
        return _gather(builder, [[next(lanes) for _ in range(width)] for width in widths])

    def index(self, builder: Builder) -> Affine:
        """A scalar as an index."""
        if self.affine is not None:
            return self.affine
        if self.dtype != I32 or self.shape:
            raise CompileError(f"an index must be an int32 scalar, not {self.dtype}{list(self.shape)}")
        return Affine.unknown(self.vectors(builder)[0])


def _consecutive(parts: Sequence[Vec]) -> np.ndarray:
    return np.array([i * _SLOTS + lane for i, part in enumerate(parts) for lane in range(part.width)], int)


def from_pieces(dtype: np.dtype, shape: tuple[int, ...], parts: Sequence[Vec]) -> Value:
    """The value whose elements, in row-major order, fill `parts` of any widths."""
    return Value(dtype, shape, parts, _consecutive(parts).reshape(shape))


def from_vectors(dtype: np.dtype, shape: tuple[int, ...], parts: Sequence[Vec]) -> Value:
    is_index = dtype == I32 and not shape
    return Value(dtype, shape, parts, affine=Affine.unknown(parts[0]) if is_index else None)


@functools.lru_cache(maxsize=1024)
def _scalar(content: bytes, dtype: np.dtype) -> Value:
    number = np.frombuffer(content, dtype)[0]
    # Under x64 the literal in an index map is an int64.
    return Value(
        dtype, (), [filled(number, dtype)], affine=Affine(int(number)) if dtype.kind == "i" else None
    )


def constant(builder: Builder, array: np.ndarray) -> Value:
    if not array.shape:
        return _scalar(array.tobytes(), array.dtype)
    widths = vector_widths(array.shape, builder.lanes)
    texts = iter([literal(number, array.dtype) for number in array.ravel()])
    parts = [
        vector_constant([next(texts) for _ in range(width)], element_type(array.dtype)) for width in widths
    ]
    return Value(array.dtype, array.shape, parts)


def joined(values: Sequence[Value], join: Callable[[list[np.ndarray]], np.ndarray]) -> Value:
    """The result of `join`, a NumPy function that only rearranges the elements of several arrays."""
    parts: list[Vec] = []
    located = []
    for value in values:
        located.append(value.located + len(parts) * _SLOTS)
        parts += value.parts
    places = join(located)
    return Value(values[0].dtype, places.shape, parts, places)


def _gather(builder: Builder, wanted: list[list[Lane]]) -> list[Vec]:
    """One vector for each list of lanes. Those that draw on the same sources share their shuffles."""
    groups: dict[tuple[Vec, ...], list[int]] = {}
    for i, lanes in enumerate(wanted):
        groups.setdefault(tuple(dict.fromkeys(vec for vec, _ in lanes)), []).append(i)
    results: dict[int, Vec] = {}
    for sources, members in groups.items():
        results.update(zip(members, _network(builder, sources, [wanted[i] for i in members]), strict=True))
    return [results[i] for i in range(len(wanted))]


def _network(builder: Builder, sources: Sequence[Vec], wanted: list[list[Lane]]) -> list[Vec]:
    """Merges the sources in pairs, once for each half of the results: a transpose takes n log n shuffles."""
    if len(sources) <= 2:
        return [_pick(builder, lanes) for lanes in wanted]
    middle = (len(sources) + 1) // 2
    results = []
    cut = (len(wanted) + 1) // 2
    for side, half in enumerate(filter(None, (wanted[:cut], wanted[cut:]))):
        needed = dict.fromkeys(lane for lanes in half for lane in lanes)
        moved: dict[Lane, Lane] = {}
        for pair in zip(sources[:middle], sources[middle:], strict=False):
            # Lanes of one source stay put and the other's fill the gaps: the cheap shuffles on x86.
            staying, moving = (sorted(x for x in needed if x[0] == pair[which]) for which in (side, 1 - side))
            slots: list[Lane | None] = [None] * max(pair[0].width, pair[1].width, len(staying + moving))
            for lane in staying:
                slots[lane[1]] = lane
            for lane in moving:
                slots[slots.index(None)] = lane
            merged = _pick(builder, slots)
            moved.update({lane: (merged, i) for i, lane in enumerate(slots) if lane})
        results += _gather(builder, [[moved.get(lane, lane) for lane in lanes] for lanes in half])
    return results


def _pick(builder: Builder, lanes: Sequence[Lane | None]) -> Vec:
    """One shuffle of at most two vectors."""
    sources = list(dict.fromkeys(lane[0] for lane in lanes if lane))
    width = max(source.width for source in sources)
    mask = [sources.index(lane[0]) * width + lane[1] if lane else -1 for lane in lanes]
    if len(sources) == 1:
        return sources[0] if mask == list(range(width)) else builder.shuffle(sources[0], None, mask)
    if width == 1:
        width, mask = 2, [max(2 * lane, -1) for lane in mask]
    x, y = (
        source
        if source.width == width
        else builder.shuffle(source, None, [*range(source.width)] + [-1] * (width - source.width))
        for source in sources
    )
    return builder.shuffle(x, y, mask)
