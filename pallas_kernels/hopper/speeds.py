"""What the costs of all Hopper's routines assume, for one multiprocessor and one clock cycle.

The figures follow from the H100's data sheet or are guesses. None has been measured.
"""

from pallas_kernels import problems
from pallas_kernels.planning.device import Gpu
from pallas_kernels.problems import Problem

TENSOR_MULTIPLY_ADDS = 2048  # With 16-bit operands.
PLAIN_MULTIPLY_ADDS = 128
SHARED_BYTES, L2_BYTES, MEMORY_BYTES = 128, 48, 14
LAUNCH_CYCLES = 5000
# Half of the threads that a multiprocessor can hold. A sum is split until there are this many.
BUSY_THREADS = 1024


def streaming(problem: Problem, plan: object, device: Gpu) -> float:
    """The cycles of a kernel that is bound by moving its arrays once."""
    return problems.nbytes(problem) / (MEMORY_BYTES * device.multiprocessors)


def copying(nbytes: int, device: Gpu) -> float:
    """The cycles of a further kernel, of XLA's, that reads and writes so many bytes."""
    return LAUNCH_CYCLES + nbytes / (MEMORY_BYTES * device.multiprocessors)
