"""What follows the sum of a product: the bias, the epilogue and the cast.

They run inside the kernel, with two exceptions that XLA finishes in one fused pass: partial sums of a split
K, and an epilogue with an operation that Mosaic GPU does not lower.
"""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import numpy as np

from pallas_kernels.errors import require
from pallas_kernels.hopper import elementwise
from pallas_kernels.hopper.lanes import MOST_ELEMENTS, Lanes, widened
from pallas_kernels.hopper.matmul import operands
from pallas_kernels.hopper.matmul.operands import Point
from pallas_kernels.language.indices import Refs
from pallas_kernels.problems import Operands, Product, Results
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.contraction import Contraction
from pallas_kernels.problems.epilogue import Output


@dataclasses.dataclass(frozen=True)
class Ending:
    problem: Product
    contraction: Contraction
    splits: int

    def check(self) -> None:
        sums = self.splits * self.problem.result.size
        require(
            sums <= MOST_ELEMENTS, "the partial sums exceed 2^31 elements", split_k=self.splits, sums=sums
        )

    @functools.cached_property
    def left_to_xla(self) -> str | None:
        """The primitive that keeps the kernel from finishing, if one does."""
        if self.splits > 1:
            return "reduce_sum"
        finishing, outputs = self.problem.finishing, self.problem.outputs
        return next(
            filter(
                None, (elementwise.lacking(output.epilogue, finishing, output.dtype) for output in outputs)
            ),
            None,
        )

    @property
    def dtypes(self) -> dict[str, np.dtype]:
        """The dtypes of the kernel's outputs, by name."""
        if self.left_to_xla:
            return {"result": self.problem.accumulator if self.splits > 1 else self.problem.finishing}
        return {output.name: output.dtype for output in self.problem.outputs}

    @property
    def adds_bias(self) -> bool:
        """Whether the kernel adds a bias. With a split K, XLA adds it afterwards."""
        return self.problem.bias is not None and self.splits == 1

    def bias(self, lanes: Lanes, inputs: Refs, point: Point, extents: Mapping[str, int]) -> jax.Array:
        """The bias at `point`, whose vectors run along n."""
        axes = self.contraction
        assert axes.bias
        values = operands.load(axes.bias, lanes, inputs["bias"], point, extents, (axes.n, lanes.width))
        return values.astype(self.problem.finishing)

    def in_kernel(self, lanes: Lanes, sums: jax.Array, bias: jax.Array | None) -> Results:
        def apply(output: Output, sums: jax.Array) -> jax.Array:
            values = elementwise.apply(output.epilogue, lanes, {"sums": sums}) if output.epilogue else sums
            return values.astype(widened(output.dtype))

        if self.splits > 1:
            return {"result": sums}
        return (self.problem.unfinished() if self.left_to_xla else self.problem).finish(sums, bias, apply)

    def after(self, outputs: Results, arrays: Operands[jax.Array]) -> Results:
        """The problem's results, from the kernel's outputs."""
        problem = self.problem
        if self.splits == 1:
            return problem.finish(outputs["result"]) if self.left_to_xla else outputs
        sums = outputs["result"].reshape(self.splits, *problem.result.shape).sum(0, problem.accumulator)
        return problem.finish_whole(sums, plain(arrays["bias"]) if problem.bias else None)
