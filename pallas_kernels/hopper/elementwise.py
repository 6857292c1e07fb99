"""Elementwise functions on Hopper: in the registers of any kernel, and as a kernel of their own.

In that one, each thread loads a vector of every operand, applies the function, and stores a vector.
"""

import functools
import math

import jax
import numpy as np
from jax import lax

from pallas_kernels import problems
from pallas_kernels.hopper.call import Call, Launcher, ThreadBlock
from pallas_kernels.hopper.lanes import WARPGROUP, Lanes, vector_width
from pallas_kernels.language.indices import Refs
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Gpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Elementwise, Operands, Results, dtypes
from pallas_kernels.problems.epilogue import Epilogue, Scalars
from pallas_kernels.problems.formula import Operation
from pallas_kernels.problems.geometry import cdiv
from pallas_kernels.support import jaxprs


def lacking(function: Epilogue | None, dtype: np.dtype, result: np.dtype) -> str | None:
    """The first primitive that Mosaic GPU cannot lower, from `dtype` through `function` to `result`."""
    if function and (name := function.lacking("hopper", _takes)):
        return name
    is_truncated = dtypes.is_float(function.dtype if function else dtype) and not dtypes.is_float(result)
    return "convert_element_type" if is_truncated else None


def _takes(equation: jaxprs.Equation) -> bool:
    first, *_, last = own = jaxprs.dtypes(equation)
    if not set(own) <= {dtypes.FLOAT32, dtypes.INT32, dtypes.BOOL}:
        return False
    conditions = {
        "convert_element_type": last in (first, dtypes.FLOAT32),
        "select_n": first == dtypes.BOOL,
        "integer_pow": equation.params.get("y", 0) > 1,
        "div": first == dtypes.FLOAT32,  # XLA defines an integer division by zero, and LLVM does not.
    }
    return conditions.get(equation.primitive.name, True)


def apply(function: Epilogue, lanes: Lanes, arrays: Scalars) -> jax.Array:
    """Evaluates the function's formula, with each constant laid out as Mosaic needs."""

    def bind(operation: Operation, operands: list[jax.Array]) -> jax.Array:
        primitive = lax.add_p if operation.name == "add_any" else operation.primitive
        return primitive.bind(*operands, **dict(operation.parameters))

    arguments = [arrays[name].astype(dtype) for name, dtype in function.arguments]
    return function.formula.interpret(arguments, lambda scalar: lanes.full(scalar.value, scalar.dtype), bind)[
        0
    ]


def _width(problem: Elementwise) -> int:
    return vector_width(problem.result.size, *(array.dtype for array in problems.arrays_of(problem)))


def plan(problem: Elementwise, blueprint: Blueprint | None, device: Gpu) -> Plan:
    blocks = cdiv(problem.result.size // _width(problem), WARPGROUP)
    return Plan(
        problem, "hopper", grid=(blocks,), left_to_xla=lacking(problem.function, problem.dtype, problem.dtype)
    )


def launch(problem: Elementwise, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    if plan.left_to_xla:
        return problem.apply(operands)
    return launcher(
        Call(plan.op, functools.partial(_kernel, problem), problem.results, math.prod(plan.grid)), operands
    )


def _kernel(problem: Elementwise, block: ThreadBlock, inputs: Refs, outputs: Refs) -> None:
    lanes = block.rows(_width(problem))
    thread = block.thread(lanes)
    offset, exists = thread * lanes.width, thread < problem.result.size // lanes.width
    arrays = {name: lanes.gather(ref, offset, exists, lanes.width) for name, ref in inputs.items()}
    lanes.scatter(outputs["result"], offset, exists, apply(problem.function, lanes, arrays), lanes.width)
