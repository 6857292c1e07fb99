"""A small Pallas compiler for CPUs: a `pallas_call` becomes vector machine code behind an XLA FFI call.

It translates and does not schedule. docs/compiler.md states the subset and the contract with kernels.
"""

from pallas_kernels.native.fields import top_field
from pallas_kernels.native.hints import (
    SUBROUTINE,
    fence,
    follows,
    may_flush,
    prefetch,
    prefetch_queued,
    queue,
)
from pallas_kernels.native.kernel import Kernel, Settings, configure, lower, settings, shared_by
from pallas_kernels.native.library import FUNCTIONS as SCALAR_FUNCTIONS
from pallas_kernels.native.quads import SEGMENT_WORDS, add_bytes, byte_sums, interleave
from pallas_kernels.native.sizes import BOUND, Results, size

__all__ = [
    "BOUND",
    "SCALAR_FUNCTIONS",
    "SEGMENT_WORDS",
    "SUBROUTINE",
    "Kernel",
    "Results",
    "Settings",
    "add_bytes",
    "byte_sums",
    "configure",
    "fence",
    "follows",
    "interleave",
    "lower",
    "may_flush",
    "prefetch",
    "prefetch_queued",
    "queue",
    "settings",
    "shared_by",
    "size",
    "top_field",
]
