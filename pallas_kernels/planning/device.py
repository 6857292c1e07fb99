"""Descriptions of the hardware that a plan is made for. Plain data, so any host can plan for any other."""

import dataclasses

import numpy as np

CACHE_LINE = 64
# In elements. Kernels move data in vectors at least this wide, even where they multiply in narrower ones.
NARROWEST_VECTOR = 4


@dataclasses.dataclass(frozen=True)
class Cpu:
    """What planning needs to know of a CPU. Cache sizes are bytes per core."""

    name: str
    vector_bytes: int
    registers: int
    l1: int = 32 << 10
    l2: int = 512 << 10
    cores: int = 2
    model: str = "generic"
    # The dot-product instructions worth using: the factors' dtype, and how many they add.
    dots: tuple[tuple[str, int], ...] = ()
    multipliers: int = 2  # The multiply-adds of whole vectors that a core starts in a cycle.

    def lanes(self, dtype: np.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


SSE = Cpu("sse", vector_bytes=16, registers=16)
AVX2 = Cpu("avx2", vector_bytes=32, registers=16)
AVX512 = Cpu("avx512", vector_bytes=64, registers=32, l2=1 << 20)
NEON = Cpu("neon", vector_bytes=16, registers=32, l1=64 << 10, l2=1 << 20)
# Plans for the interpreter, on a processor that has no compiled kernels.
OTHER = Cpu("other", vector_bytes=16, registers=32)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """What planning needs to know of a GPU. `shared_bytes` is the most that one block may ask for."""

    name: str
    multiprocessors: int
    shared_bytes: int = 227 << 10
    registers: int = 64 << 10


H100 = Gpu("H100", multiprocessors=132)
