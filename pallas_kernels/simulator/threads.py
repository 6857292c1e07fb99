"""Loads and stores at each thread's own address. They are MLIR on a GPU, which the interpreter cannot run."""

import functools

import jax
import numpy as np

from pallas_kernels.hopper.lanes import Lanes, widened
from pallas_kernels.language.indices import Ref


class SimulatedLanes(Lanes):
    """Makes the same accesses in NumPy, and raises for one that is out of bounds, unaligned or a race."""

    def load(self, ref: Ref, offsets: jax.Array, mask: jax.Array, run: int, repeat: int) -> jax.Array:
        result = jax.ShapeDtypeStruct(self.shape, widened(ref.dtype))
        return jax.pure_callback(functools.partial(_read, run, repeat), result, ref[...], offsets, mask)

    def store(self, ref: Ref, offsets: jax.Array, mask: jax.Array, values: jax.Array, run: int) -> None:
        result = jax.ShapeDtypeStruct(ref.shape, ref.dtype)
        ref[...] = jax.pure_callback(
            functools.partial(_written, run), result, ref[...], offsets, mask, values
        )


def _places(
    run: int, repeat: int, size: int, offsets: np.ndarray, mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The places that the hardware would touch, and for which elements."""
    first, wanted = (np.repeat(np.asarray(x)[:, ::run], run, axis=1) for x in (offsets, mask))
    places = (first + np.arange(first.shape[1]) % run // repeat)[wanted]
    if ((places < 0) | (places >= size) | (first[wanted] % (run // repeat) > 0)).any():
        raise IndexError(f"a thread accesses an array of {size} elements out of bounds or unaligned")
    return places, wanted


def _read(run: int, repeat: int, array: np.ndarray, offsets: np.ndarray, mask: np.ndarray) -> np.ndarray:
    places, wanted = _places(run, repeat, array.size, offsets, mask)
    values = np.zeros(wanted.shape, widened(array.dtype))
    values[wanted] = np.ravel(np.asarray(array))[places]
    return values


def _written(
    run: int, array: np.ndarray, offsets: np.ndarray, mask: np.ndarray, values: np.ndarray
) -> np.ndarray:
    """`array` after a scatter. Raises if two threads store to one element.

    The interpreter sees no such race, but it fills new memory with NaN or the largest integer.
    """
    places, wanted = _places(run, 1, array.size, offsets, mask)
    flat = np.asarray(array).flatten()
    old = flat[places]
    is_new = old == np.iinfo(old.dtype).max if old.dtype.kind in "iu" else old != old
    if not is_new.all() or len(set(places)) < len(places):
        raise RuntimeError("two threads store to one element")
    flat[places] = np.asarray(values)[wanted].astype(flat.dtype)
    return flat.reshape(array.shape)
