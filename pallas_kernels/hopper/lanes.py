"""Arrays spread over the threads of one warpgroup, and loads and stores at an address of each thread's own.

Pallas addresses global memory by slices, with one start for the whole warpgroup. A window with padding, an
unaligned row or a packed weight needs one address and one bounds check per thread, so `gather` and `scatter`
are written in MLIR. JAX's interpreter cannot run that, and gets the same accesses, checked, in NumPy.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import compat

WARPGROUP = 128
# The widest load or store of one thread, and the alignment that TMA asks of a row.
VECTOR_BYTES = 16


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype of a gathered value. Mosaic has no arithmetic on bytes, so narrow integers become int32."""
    return np.dtype(np.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else dtype


@dataclasses.dataclass(frozen=True)
class Lanes:
    """The arrays of one shape and register layout. Each thread holds vectors along the last axis."""

    shape: tuple[int, int]
    layout: Any

    @staticmethod
    def rows(width: int) -> "Lanes":
        """Thread `i` holds row `i`, as one vector."""
        return Lanes((WARPGROUP, width), plgpu.Layout.TCGEN05_TMEM_NATIVE(width))

    @property
    def width(self) -> int:
        return self.layout.to_mgpu().vector_length

    def iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(np.int32, self.shape, axis, layout=self.layout)

    def full(self, value: Any, dtype: Any) -> jax.Array:
        """`value` as an array of this layout, if it is a scalar."""
        if np.shape(value):
            return value
        scalar = value if isinstance(value, jax.Array) else np.array(value, dtype)
        return plgpu.layout_cast(lax.broadcast(scalar, self.shape), self.layout)

    def where(self, mask: jax.Array, chosen: Any, other: jax.Array) -> jax.Array:
        """Mosaic gives a selection from a scalar the mask's signedness, so the scalar is spread first."""
        return lax.select(mask, self.full(chosen, other.dtype), other)

    def all(self, conditions: Iterable[Any]) -> jax.Array:
        masks = [self.full(condition, bool) for condition in conditions if condition is not True]
        return functools.reduce(lax.bitwise_and, masks) if masks else self.full(True, bool)

    def gather(self, ref: Any, offsets: Any, mask: jax.Array, run: int, repeat: int = 1) -> jax.Array:
        """The elements at the row-major `offsets` of `ref`, and zero outside `mask`.

        Every `run` elements of a vector are one aligned load, at the offset and under the mask of the first.
        It reads `run / repeat` neighbours and repeats each.
        """
        offsets, dtype = self.full(offsets, np.int32), widened(ref.dtype)
        if compat.forced_interpreter():
            result = jax.ShapeDtypeStruct(self.shape, dtype)
            read = functools.partial(_read, run, repeat)
            return jax.pure_callback(read, result, ref[...], offsets, mask)
        signed = ref.dtype.kind == "i"

        @plgpu.inline_mgpu(
            arg_types=(compat.read_only_ref(), self.layout, self.layout),
            return_type=plgpu.ShapeDtypeStruct(self.shape, dtype, layout=self.layout),
        )
        def load(_: Any, memory: Any, offsets: Any, mask: Any) -> Any:
            registers = np.empty_like(offsets.registers)
            for i in np.ndindex(registers.shape):
                runs = _runs(offsets.registers[i], mask.registers[i], run)
                items = [x for at, wanted in runs for x in _load(memory, at, wanted, run // repeat, signed)]
                items = [item for item in items for _ in range(repeat)]
                registers[i] = vector.from_elements(ir.VectorType.get((len(items),), items[0].type), items)
            is_signed = dtype.kind == "i" if dtype.kind in "iu" else None
            return mgpu.FragmentedArray(_registers=registers, _layout=offsets.layout, _is_signed=is_signed)

        return load(ref, offsets, mask)

    def scatter(self, ref: Any, offsets: Any, mask: jax.Array, values: jax.Array, run: int) -> None:
        """Stores as `gather` loads. Integers are cut to the width of `ref`."""
        offsets, values = self.full(offsets, np.int32), values.astype(widened(ref.dtype))
        if compat.forced_interpreter():
            result = jax.ShapeDtypeStruct(ref.shape, ref.dtype)
            ref[...] = jax.pure_callback(
                functools.partial(_written, run), result, ref[...], offsets, mask, values
            )
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), self.layout, self.layout, self.layout))
        def store(_: Any, memory: Any, offsets: Any, mask: Any, values: Any) -> None:
            for i in np.ndindex(values.registers.shape):
                items = _items(values.registers[i])
                for j, (at, wanted) in enumerate(_runs(offsets.registers[i], mask.registers[i], run)):
                    with mgpu.when(wanted):
                        _store(memory, at, items[j * run : (j + 1) * run])

        store(ref, offsets, mask, values)


def _places(run: int, repeat: int, size: int, offsets: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
    """The places that the hardware would touch, and for which elements."""
    first, wanted = (np.repeat(np.asarray(x)[:, ::run], run, axis=1) for x in (offsets, mask))
    places = (first + np.arange(first.shape[1]) % run // repeat)[wanted]
    if ((places < 0) | (places >= size) | (first[wanted] % (run // repeat) > 0)).any():
        raise IndexError(f"a thread accesses an array of {size} elements out of bounds or unaligned")
    return places, wanted


def _read(run: int, repeat: int, array: Any, offsets: Any, mask: Any) -> np.ndarray:
    places, wanted = _places(run, repeat, array.size, offsets, mask)
    values = np.zeros(wanted.shape, widened(array.dtype))
    values[wanted] = np.ravel(np.asarray(array))[places]
    return values


def _written(run: int, array: Any, offsets: Any, mask: Any, values: Any) -> np.ndarray:
    """The interpreter sees no race between threads, but fills new memory with NaN or the largest integer."""
    places, wanted = _places(run, 1, array.size, offsets, mask)
    flat = np.asarray(array).flatten()
    old = flat[places]
    is_new = old == np.iinfo(old.dtype).max if old.dtype.kind in "iu" else old != old
    if not is_new.all() or len(set(places)) < len(places):
        raise RuntimeError("two threads store to one element")
    flat[places] = np.asarray(values)[wanted].astype(flat.dtype)
    return flat.reshape(array.shape)


def _items(register: Any, step: int = 1) -> list[Any]:
    return [vector.extract(register, [], [i]) for i in range(0, register.type.shape[0], step)]


def _runs(offsets: Any, mask: Any, run: int) -> Iterable[tuple[Any, Any]]:
    return zip(_items(offsets, run), _items(mask, run), strict=True)


def _access(memory: Any, offset: Any, count: int) -> tuple[Any, Any, int]:
    """The global address, type and alignment of `count` elements."""
    element = memory.type.element_type
    base = llvm.addrspacecast(llvm.PointerType.get(1), mgpu.utils.memref_ptr(memory))
    address = mgpu.utils.getelementptr(base, [arith.extui(ir.IntegerType.get_signless(64), offset)], element)
    return address, ir.VectorType.get((count,), element), min(count * element.width // 8, VECTOR_BYTES)


def _load(memory: Any, offset: Any, wanted: Any, count: int, signed: bool) -> list[Any]:
    # An unwanted load reads element 0, so that no branch keeps the loads from being in flight together.
    address, kind, alignment = _access(memory, arith.select(wanted, offset, mgpu.c(0, offset.type)), count)
    loaded = arith.select(
        wanted, llvm.load(kind, address, alignment=alignment, invariant=True), mgpu.c(0, kind)
    )
    if isinstance(kind.element_type, ir.IntegerType) and kind.element_type.width < 32:
        wide = ir.VectorType.get((count,), ir.IntegerType.get_signless(32))
        loaded = (arith.extsi if signed else arith.extui)(wide, loaded)
    return _items(loaded)


def _store(memory: Any, offset: Any, items: Sequence[Any]) -> None:
    address, kind, alignment = _access(memory, offset, len(items))
    stored = vector.from_elements(ir.VectorType.get((len(items),), items[0].type), items)
    llvm.store(stored if stored.type == kind else arith.trunci(kind, stored), address, alignment=alignment)
