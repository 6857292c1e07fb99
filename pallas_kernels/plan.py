"""A problem and a blueprint that passed validation, with what follows from them."""

import dataclasses

from pallas_kernels.blueprint import Blueprint
from pallas_kernels.problems import Problem


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one pass will run.

    Attributes:
      problem: the shapes, dtypes and geometry.
      backend: "cpu", "hopper", "interpret" or "xla".
      blueprint: the blueprint, or None where the backend takes none.
      grid: the number of blocks along m, along n and along the batch.
      bounds_checks: the axes that the blocks do not divide, or on which a window reaches into padding.
      scratch_bytes: the working memory of each thread, or on Hopper the shared memory of a block.
      op: the name of the pass, such as "conv" or "conv_input_grad".
      reason: why this backend and blueprint were chosen.
    """

    problem: Problem
    backend: str
    blueprint: Blueprint | None = None
    grid: tuple[int, ...] = ()
    bounds_checks: tuple[str, ...] = ()
    scratch_bytes: int = 0
    op: str = ""
    reason: str = ""
