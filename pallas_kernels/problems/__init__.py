"""What a kernel is asked to compute: shapes, dtypes and geometry, and no data.

Every problem has `operands` and `results`, which are dicts of arrays by name. The first result is "result",
except in those that fusion makes.
"""

from pallas_kernels.problems.arrays import Array, Operands, Quantized, Results, leaves
from pallas_kernels.problems.blank import Blank
from pallas_kernels.problems.chain import Chain
from pallas_kernels.problems.elementwise import Elementwise
from pallas_kernels.problems.fused import Fused
from pallas_kernels.problems.pool import Pool, Unpool
from pallas_kernels.problems.product import Product
from pallas_kernels.problems.recurrence import Recurrence
from pallas_kernels.problems.reduction import Reduction
from pallas_kernels.problems.sweep import Sweep

__all__ = [
    "Array",
    "Blank",
    "Chain",
    "Elementwise",
    "Fused",
    "Operands",
    "Pool",
    "Problem",
    "Product",
    "Quantized",
    "Recurrence",
    "Reduction",
    "Results",
    "Sweep",
    "Unpool",
    "arrays_of",
    "is_empty",
    "nbytes",
]

Problem = Product | Pool | Unpool | Reduction | Elementwise | Sweep | Fused | Chain | Recurrence | Blank


def arrays_of(problem: Problem) -> list[Array]:
    """The arrays that the problem reads or writes."""
    return [*leaves(problem.operands), *problem.results.values()]


def is_empty(problem: Problem) -> bool:
    return any(array.size == 0 for array in arrays_of(problem))


def nbytes(problem: Problem) -> int:
    return sum(array.nbytes for array in arrays_of(problem))
