"""What the costs of all the CPU's routines assume. The figures were set by hand, on Zen 3."""

from typing import Any

import numpy as np

from pallas_kernels import problems
from pallas_kernels.planning.device import MEMORY_BYTES_PER_CYCLE, WAKE_CYCLES, Cpu
from pallas_kernels.problems import Product
from pallas_kernels.problems.geometry import cdiv

Number = Any  # Or an array of them.

# Vector instructions, in elementwise work with its loads and stores.
OPERATIONS_PER_CYCLE = 1.5
# One more kernel, with the wait for the one before.
KERNEL_CYCLES = 20_000
# Of a multiply-add, as a chain of them in a loop shows it.
FMA_LATENCY = 4.2
# Cycles that each load of the block product takes from its multiplying.
_LOAD = 1 / 8
# Lines are evicted well before it is full.
USABLE_SHARE_OF_L2 = 0.6
# Of reading and arithmetic, the share of the shorter that prefetching fails to hide.
_UNHIDDEN = 0.25
# A core that is held up costs this share of one program's time.
_STRAGGLER_SHARE = 0.1
# A program of a kernel that only streams: long enough to hide its start, and within L2.
BYTES_PER_PROGRAM = 256 << 10
_FEWEST_BYTES_PER_PROGRAM = 32 << 10
PROGRAMS_PER_CORE = 4  # With so many, a core that starts late holds nobody up.


def bytes_per_program(nbytes: int, device: Cpu) -> int:
    """The bytes of an array that each program streams through: fewer where many cores share a small one."""
    share = nbytes // (PROGRAMS_PER_CORE * device.cores)
    return min(max(1 << max(share.bit_length() - 1, 0), _FEWEST_BYTES_PER_PROGRAM), BYTES_PER_PROGRAM)


def workers(problem: Product, device: Cpu) -> int:
    """The cores that will be woken for a product. Cutting it up for any more would only add packing."""
    return device.workers(problems.nbytes(problem), 2 * problem.products)


def step_cycles(rows: int, vectors: int, device: Cpu) -> float:
    """The cycles of one step along the sum, for a register tile of so many rows and vectors."""
    return max(rows * vectors / device.multipliers, FMA_LATENCY) + (rows + vectors) * _LOAD


def streaming(nbytes: int, arithmetic: float, programs: int, cores: int) -> float:
    """The cycles of a kernel that moves `nbytes` once, and computes for `arithmetic` cycles in all."""
    total = nbytes / MEMORY_BYTES_PER_CYCLE + arithmetic
    return min(total, total / min(programs, cores) + WAKE_CYCLES)


def overlapping(arithmetic: float, reading: float) -> float:
    """The cycles of a kernel that prefetches while it computes. That hides most of the shorter time."""
    return max(arithmetic, reading) + min(arithmetic, reading) * _UNHIDDEN


def share(programs: Number, cores: int) -> Number:
    """The fraction of some equal programs' total time that passes until the last core is done."""
    return (cdiv(programs, cores) + (_STRAGGLER_SHARE if cores > 1 else 0)) / programs


def parallel(cycles: Number, programs: Number, cores: int) -> Number:
    """The time of so many cycles of work in equal programs. One core does it all if that is quicker."""
    return np.minimum(cycles * share(programs, cores) + WAKE_CYCLES, cycles)


def share_beyond(size: Number, capacity: float) -> Number:
    return 1 - capacity / np.maximum(size, capacity)
