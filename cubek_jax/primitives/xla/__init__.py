"""The `xla` backend: every problem from lax, with the kernels' semantics and their residuals."""

import jax

from cubek_jax.primitives.xla import pools, products
from pallas_kernels.problems import Elementwise, Operands, Pool, Problem, Product, Reduction, Results, Unpool
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.epilogue import finish
from pallas_kernels.support.compat import traces


@traces.own_settings()
def run(problem: Problem, operands: Operands[jax.Array], platform: str = "cpu") -> Results:
    """Computes a problem in lax. An empty one gives constants, with no convolution, dot or window."""
    if isinstance(problem, Product):
        return products.product(problem, operands, platform)
    arrays = {name: plain(operand) for name, operand in operands.items()}
    match problem:
        case Pool():
            return pools.pool(problem, **arrays)
        case Unpool():
            return {"result": pools.unpool(problem, **arrays)}
        case Reduction():
            return finish(
                problem.outputs, arrays["source"].sum(problem.axes, problem.accumulator, keepdims=True)
            )
        case Elementwise():
            return problem.apply(arrays)
    raise AssertionError("fusion makes problems for the CPU's kernels alone")
