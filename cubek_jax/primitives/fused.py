"""The mark on a program that is to be fused, and the kernels that it then becomes.

A marked program is the body of a `jit` with a name of ours. JAX's transformations work on that body as it was
written, and keep the name. It is fused only while it is lowered, after all of them, so its kernels need no
derivative and no batching rule.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

from cubek_jax.primitives import dispatch
from cubek_jax.primitives.liberties import NONE, Liberties, witnessed
from pallas_kernels.problems import Fused, Problem
from pallas_kernels.support.compat import jits
from pallas_kernels.support.jaxprs import Aval

Result = TypeVar("Result")
Constants = Sequence[ArrayLike]
# Takes the name of a pass, its problem, the constants of a `Fused` one, and the leaves of the other operands,
# in any shapes of the right sizes. Gives the results in order.
Launch = Callable[[str, Problem, Constants, Sequence[jax.Array]], Sequence[jax.Array]]

_MARK = "cubek_fused_"  # The name of its liberties follows it.
# Products in a scope of this name become chains even where that is no faster, for the sake of memory.
ALWAYS_CHAINED = "ck.attention"

# Stands for a kernel in a program that is only inspected, and never lowered.
placeholder = core.Primitive("cubek_kernel")
placeholder.multiple_results = True
placeholder.def_abstract_eval(
    lambda *_, op, problem: [Aval(array.shape, array.dtype) for array in problem.results.values()]
)


def marked(
    function: Callable[..., Result], liberties: Liberties = NONE, **options: Any
) -> Callable[..., Result]:
    """`jax.jit(function, **options)`, marked. It is fused only inside another `jit`."""

    @functools.wraps(function)
    def named(*args: object, **kwargs: object) -> Result:
        if not liberties.activations:
            return function(*args, **kwargs)
        return witnessed(function(*witnessed(args, "argument"), **witnessed(kwargs, "argument")), "result")

    named.__name__ = _MARK + liberties.name
    return jax.jit(named, **options)


def is_marked(parameters: Mapping[str, object]) -> bool:
    """Whether these are the parameters of a marked `jit`."""
    return str(parameters.get("name")).startswith(_MARK)


def liberties_in(parameters: Mapping[str, object], outer: Liberties = NONE) -> Liberties:
    """The liberties of a call's body: those of its own mark, and the `outer` ones."""
    is_own = is_marked(parameters)
    return Liberties.named(str(parameters["name"]).removeprefix(_MARK)).within(outer) if is_own else outer


def describe(op: str, problem: Problem, _: Constants, leaves: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """A `Launch` that compiles nothing."""
    return placeholder.bind(*leaves, op=op, problem=problem)


def compiling() -> Launch:
    """A `Launch` for a program that is about to be lowered. Like layers are traced once within it."""

    # In line, each call has its own layer's name, and one that is to leave its loop can.
    shared = jax.jit(
        lambda op, problem, leaves: _run(op, problem, (), leaves), static_argnums=(0, 1), inline=jits.INLINE
    )

    def launch(
        op: str, problem: Problem, constants: Constants, leaves: Sequence[jax.Array]
    ) -> list[jax.Array]:
        # JAX keeps static arguments in a cache of its own, and would never let go of the constants.
        return _run(op, problem, constants, leaves) if constants else shared(op, problem, leaves)

    return launch


def interpret(
    op: str, problem: Problem, constants: Constants, leaves: Sequence[jax.Array]
) -> list[jax.Array]:
    """A `Launch` that runs each kernel under Pallas' interpreter."""
    return _run(op, problem, constants, leaves, "interpret")


def _run(
    op: str, problem: Problem, constants: Constants, leaves: Sequence[jax.Array], backend: str = "cpu"
) -> list[jax.Array]:
    remaining, names = iter(leaves), problem.constants if isinstance(problem, Fused) else ()
    known: dict[str, Any] = dict(zip(names, map(np.asarray, constants), strict=True))
    operands = known | {
        name: jax.tree.map(lambda leaf: lax.reshape(next(remaining), leaf.shape), operand)
        for name, operand in problem.operands.items()
        if name not in known
    }
    plan = dataclasses.replace(dispatch.plan_on_cpu(op, problem), backend=backend)
    return list(dispatch.run(plan, operands, defers=True).values())
