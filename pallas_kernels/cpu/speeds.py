"""What the costs of all the CPU's routines assume. The figures were fitted on Zen 3."""

# From beyond L2, in long runs.
MEMORY_BYTES_PER_CYCLE = 6
# Vector instructions, in elementwise work with its loads and stores.
OPERATIONS_PER_CYCLE = 1.5
# Until a sleeping worker takes its first program.
WAKE_CYCLES = 30_000
# One more kernel, with the wait for the one before.
KERNEL_CYCLES = 20_000
# A program of a kernel that only streams: long enough to hide its start, and within L2.
BYTES_PER_PROGRAM = 256 << 10


def streaming(nbytes: int, arithmetic: float, programs: int, cores: int) -> float:
    """The cycles of a kernel that moves `nbytes` once, and computes for `arithmetic` cycles in all."""
    total = nbytes / MEMORY_BYTES_PER_CYCLE + arithmetic
    return min(total, total / min(programs, cores) + WAKE_CYCLES)
