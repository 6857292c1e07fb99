"""The problems that a workload comes to, for the benchmarks that read plans and run nothing."""

from collections.abc import Iterator

import jax
import numpy as np

import cubek_jax as ck
from benchmarks import conv, pool
from benchmarks.harness import Spec
from pallas_kernels.problems import Problem


def problems(spec: Spec) -> Iterator[tuple[str, Problem]]:
    """Those of the forward pass and of each gradient."""
    if spec["family"] == "matmul":
        batch, (m, k, n) = [spec.get("batch", 1)], (spec[name] for name in "mkn")
        function, shapes = ck.matmul, [(*batch, m, k), (*batch, k, n)]
    elif spec["family"] == "pool":
        function, shapes = pool.ours(spec), [spec["x"]]
    else:
        function, shapes = conv.ours(spec), list(conv.operand_shapes(spec))
    step = jax.value_and_grad(lambda arrays: function(*arrays).sum())
    for plan in ck.explain(step, [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]):
        yield plan.op, plan.problem
