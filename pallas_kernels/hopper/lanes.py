"""Arrays distributed over the threads of one warpgroup, and loads and stores at each thread's own address.

Pallas addresses memory by slices, with one start for the whole warpgroup. A window with padding, an
unaligned row or a packed weight needs one address and one bounds check per thread, so `gather` and `scatter`
are written in MLIR.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.language.indices import Condition, Index, Ref, Traced, int32
from pallas_kernels.problems import dtypes
from pallas_kernels.support.compat import mosaic

WARP, WARPGROUP = 32, 128
# The widest load or store of one thread, and the alignment that TMA asks of a row.
VECTOR_BYTES = 16
# Threads address global memory by an int32 offset.
MOST_ELEMENTS = 2**31

Layout = Any  # A member of `plgpu.Layout`, or one that was called with parameters.
Fragments = mgpu.FragmentedArray  # An array as the registers of one thread.


def vector_width(size: int, *dtypes: np.dtype) -> int:
    """The longest vectors into which `size` elements divide. Bytes are widened, so they count as two."""
    return math.gcd(size, VECTOR_BYTES // max(2, *(dtype.itemsize for dtype in dtypes)))


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype of a gathered value. Mosaic has no arithmetic on bytes, so narrow integers become int32."""
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else dtype


@dataclasses.dataclass(frozen=True)
class Lanes:
    """The arrays of one shape and register layout. Each thread holds vectors along the last axis."""

    shape: tuple[int, int]
    layout: Layout

    @property
    def width(self) -> int:
        return self.layout.to_mgpu().vector_length

    def iota(self, axis: int) -> Traced:
        return Traced(plgpu.broadcasted_iota(np.int32, self.shape, axis, layout=self.layout))

    def full(self, value: ArrayLike, dtype: np.dtype) -> jax.Array:
        """`value` as an array of this layout, if it is a scalar."""
        if isinstance(value, jax.Array) and value.shape:
            return value
        scalar = value if isinstance(value, jax.Array) else np.array(value, dtype)
        return plgpu.layout_cast(lax.broadcast(scalar, self.shape), self.layout)

    def index(self, index: Index) -> jax.Array:
        return self.full(int32(index), dtypes.INT32)

    def where(self, mask: jax.Array, chosen: ArrayLike, other: jax.Array) -> jax.Array:
        """`lax.select`, with a scalar broadcast first, or Mosaic would give it the mask's signedness."""
        return lax.select(mask, self.full(chosen, other.dtype), other)

    def all(self, conditions: Iterable[Condition]) -> jax.Array:
        masks = [self.full(condition, dtypes.BOOL) for condition in conditions if condition is not True]
        return functools.reduce(lax.bitwise_and, masks) if masks else self.full(True, dtypes.BOOL)

    def gather(self, ref: Ref, offsets: Index, mask: Condition, run: int, repeat: int = 1) -> jax.Array:
        """The elements at the row-major `offsets` of `ref`, and zero outside `mask`.

        Every `run` elements of a vector are one aligned load, at the offset and under the mask of the first.
        It reads `run / repeat` neighbours and repeats each.
        """
        return self.load(ref, self.index(offsets), self.all([mask]), run, repeat)

    def scatter(self, ref: Ref, offsets: Index, mask: Condition, values: jax.Array, run: int) -> None:
        """Stores as `gather` loads. Integers are cut to the width of `ref`."""
        self.store(ref, self.index(offsets), self.all([mask]), values.astype(widened(ref.dtype)), run)

    def load(self, ref: Ref, offsets: jax.Array, mask: jax.Array, run: int, repeat: int) -> jax.Array:
        """Emits the MLIR loads for `gather`."""
        dtype = widened(ref.dtype)
        signed = ref.dtype.kind == "i"

        @plgpu.inline_mgpu(
            arg_types=(mosaic.read_only_ref(), self.layout, self.layout),
            return_type=plgpu.ShapeDtypeStruct(self.shape, dtype, layout=self.layout),
        )
        def load(_: object, memory: ir.Value, offsets: Fragments, mask: Fragments) -> Fragments:
            registers = np.empty_like(offsets.registers)
            for i in np.ndindex(registers.shape):
                runs = _runs(offsets.registers.item(i), mask.registers.item(i), run)
                items = [
                    x for offset, wanted in runs for x in _load(memory, offset, wanted, run // repeat, signed)
                ]
                items = [item for item in items for _ in range(repeat)]
                registers[i] = vector.from_elements(ir.VectorType.get((len(items),), items[0].type), items)
            is_signed = dtype.kind == "i" if dtype.kind in "iu" else None
            return Fragments(_registers=registers, _layout=offsets.layout, _is_signed=is_signed)

        return load(ref, offsets, mask)

    def store(self, ref: Ref, offsets: jax.Array, mask: jax.Array, values: jax.Array, run: int) -> None:
        """Emits the MLIR stores for `scatter`."""

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), self.layout, self.layout, self.layout))
        def store(
            _: object, memory: ir.Value, offsets: Fragments, mask: Fragments, values: Fragments
        ) -> None:
            for i in np.ndindex(values.registers.shape):
                items = _items(values.registers.item(i))
                for j, (offset, wanted) in enumerate(
                    _runs(offsets.registers.item(i), mask.registers.item(i), run)
                ):
                    with mgpu.when(wanted):
                        _store(memory, offset, items[j * run : (j + 1) * run])

        store(ref, offsets, mask, values)


def _items(register: ir.Value, step: int = 1) -> list[ir.Value]:
    return [vector.extract(register, [], [i]) for i in range(0, register.type.shape[0], step)]


def _runs(offsets: ir.Value, mask: ir.Value, run: int) -> Iterable[tuple[ir.Value, ir.Value]]:
    return zip(_items(offsets, run), _items(mask, run), strict=True)


def _access(memory: ir.Value, offset: ir.Value, count: int) -> tuple[ir.Value, ir.VectorType, int]:
    """The address, type and alignment of `count` elements."""
    element, base = memory.type.element_type, mgpu.utils.memref_ptr(memory)
    base = base if memory.type.memory_space else llvm.addrspacecast(llvm.PointerType.get(1), base)
    address = mgpu.utils.getelementptr(base, [arith.extui(ir.IntegerType.get_signless(64), offset)], element)
    return address, ir.VectorType.get((count,), element), min(count * element.width // 8, VECTOR_BYTES)


def _load(memory: ir.Value, offset: ir.Value, wanted: ir.Value, count: int, signed: bool) -> list[ir.Value]:
    # An unwanted load reads element 0, so that no branch keeps the loads from being in flight together.
    address, kind, alignment = _access(memory, arith.select(wanted, offset, mgpu.c(0, offset.type)), count)
    loaded = arith.select(
        wanted,
        llvm.load(kind, address, alignment=alignment, invariant=not memory.type.memory_space),
        mgpu.c(0, kind),
    )
    if isinstance(kind.element_type, ir.IntegerType) and kind.element_type.width < 32:
        wide = ir.VectorType.get((count,), ir.IntegerType.get_signless(32))
        loaded = (arith.extsi if signed else arith.extui)(wide, loaded)
    return _items(loaded)


def _store(memory: ir.Value, offset: ir.Value, items: Sequence[ir.Value]) -> None:
    address, kind, alignment = _access(memory, offset, len(items))
    stored = vector.from_elements(ir.VectorType.get((len(items),), items[0].type), items)
    llvm.store(stored if stored.type == kind else arith.trunci(kind, stored), address, alignment=alignment)
