"""Descriptions of the hardware that a plan is made for. Plain data, so any host can plan for any other."""

import dataclasses

import numpy as np

from pallas_kernels.planning.instructions import Instruction

CACHE_LINE = 64
# In elements. Kernels move data in vectors at least this wide, even where they multiply in narrower ones.
NARROWEST_VECTOR = 4
_MOST_OF_L3 = 2 << 20
WAKE_CYCLES = 30_000  # Until a sleeping worker takes its first program.
MEMORY_BYTES_PER_CYCLE = 6  # That one core moves beyond L2, in long runs.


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
    dots: tuple[Instruction, ...] = ()  # The dot-product instructions that are worth using.
    multipliers: int = 2  # The multiply-adds of whole vectors that a core starts in a cycle.
    l3: int = 4 << 20
    l3_bytes_per_cycle: int = 8  # That a core streams from there, while its neighbours do too.
    withheld: int = 0  # Further cores that the process may run on, but has no time or no thread for.

    @property
    def cache(self) -> int:
        """The L3 bytes that a core can count on. A virtual machine lists its host's, but not the sharers."""
        return min(self.l3 // 2, _MOST_OF_L3)

    def workers(self, nbytes: int, flops: int = 0, cycles: float | None = None) -> int:
        """The cores worth waking to move so many bytes, and for arithmetic of so many f32 FLOPs or cycles."""
        if cycles is None:
            cycles = flops / (2 * self.multipliers * self.vector_bytes / 4)
        return min(1 + int((cycles + nbytes / MEMORY_BYTES_PER_CYCLE) // WAKE_CYCLES), self.cores)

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
