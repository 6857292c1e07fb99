"""Reading jaxprs, in the same way on every supported JAX."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval
from jax.typing import ArrayLike

from pallas_kernels.support import parameters

Aval = jax.core.ShapedArray
Atom = core.Var | core.Literal
Equation = core.JaxprEqn
Jaxpr = core.Jaxpr | core.ClosedJaxpr

CHOICE = "cubek_or_lax"  # The primitive that runs its jaxpr where kernels take the work, else lax's op.
ENCLOSED = "cubek_enclosed"  # The primitive of an op that is a program, and is fused on its own.
KERNEL = "cubek_call"  # The primitive that calls a kernel.
# The primitives that run one jaxpr, once, on their own operands.
PLAIN_CALLS = frozenset({"jit", "closed_call", "eval_jaxpr", CHOICE})
CUSTOM_DERIVATIVE_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = PLAIN_CALLS | CUSTOM_DERIVATIVE_CALLS


def opened(jaxpr: Jaxpr) -> tuple[core.Jaxpr, list[ArrayLike]]:
    """A jaxpr and its constants. Before 0.11 closed and open jaxprs are two classes."""
    return cast(core.Jaxpr, getattr(jaxpr, "jaxpr", jaxpr)), list(getattr(jaxpr, "consts", ()))


def bound(jaxpr: Jaxpr, arguments: Iterable[jax.Array]) -> dict[core.Var, Any]:
    """The values that a jaxpr starts from: its constants, and these arguments."""
    body, constants = opened(jaxpr)
    return dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))


def evaluate(jaxpr: Jaxpr, *operands: ArrayLike) -> list[jax.Array]:
    return jax.core.eval_jaxpr(*opened(jaxpr), *operands)


def variables(atoms: Iterable[Atom]) -> list[core.Var]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def read(known: Mapping[core.Var, ArrayLike], atom: Atom) -> jax.Array:
    return cast(jax.Array, atom.val if isinstance(atom, core.Literal) else known[atom])


def needed(jaxpr: core.Jaxpr, wanted: Iterable[Atom], known: Collection[core.Var] = ()) -> list[Equation]:
    """The equations that give some values from those that are known, in order."""
    missing, found = set(variables(wanted)).difference(known), []
    for equation in reversed(jaxpr.eqns):
        if not missing.isdisjoint(equation.outvars):
            found.append(equation)
            missing.update(variable for variable in variables(equation.invars) if variable not in known)
    return found[::-1]


def has_effects(program: Equation | Jaxpr) -> bool:
    """Whether it does more than give results. JAX also lists the use of a mesh axis as an effect."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in program.effects)


def x64_for(jaxpr: Jaxpr) -> contextlib.AbstractContextManager[None]:
    """Turns on 64-bit types if a program has any. It may have been traced under another setting."""
    return jax.enable_x64(jax.enable_x64.value or _has_64_bits(jaxpr))


def _has_64_bits(jaxpr: Jaxpr) -> bool:
    atoms = (atom for equation in walk(jaxpr) for atom in (*equation.invars, *equation.outvars))
    found = {getattr(atom.aval, "dtype", None) for atom in atoms}
    return not found.isdisjoint(map(np.dtype, (np.float64, np.int64, np.uint64)))


def pruned(closed: Jaxpr) -> Jaxpr:
    """A closed jaxpr without the work that no result needs. It keeps all its arguments."""
    body, constants = opened(closed)
    used, _ = partial_eval.dce_jaxpr(body, [True] * len(body.outvars), instantiate=True)
    return core.ClosedJaxpr(used, constants)


def named_as(original: Jaxpr, closed: Jaxpr) -> Jaxpr:
    """A closed jaxpr, with the names that another has for its function, its arguments and its results."""
    body, constants = opened(closed)
    return core.ClosedJaxpr(body.replace(debug_info=opened(original)[0].debug_info), constants)


def is_understood(equation: Equation) -> bool:
    """Whether a rule for its primitive knows all of its parameters."""
    return not parameters.unknown(equation.primitive.name, equation.params)


def callee(equation: Equation) -> Jaxpr:
    """The jaxpr that one of the `CALLS` runs."""
    return equation.params.get("jaxpr") or equation.params["call_jaxpr"]


def walk(jaxpr: Jaxpr, enters: Callable[[Equation], bool] = lambda _: True) -> Iterator[Equation]:
    """Yields every equation, and those of the jaxprs that it holds if `enters` says so.

    A jaxpr that several equations share is visited once, or nested calls would take exponential time.
    """
    waiting = [opened(jaxpr)[0]]
    seen = set(waiting)
    while waiting:
        for equation in waiting.pop().eqns:
            yield equation
            for inner in core.jaxprs_in_params(equation.params) if enters(equation) else ():
                if inner not in seen:
                    seen.add(inner)
                    waiting.append(inner)


def aval(atom: Atom) -> Aval:
    return cast(Aval, atom.aval)


def avals(atoms: Iterable[Atom]) -> list[Aval]:
    return list(map(aval, atoms))


def dtypes(equation: Equation) -> list[np.dtype]:
    """The dtypes of its operands, and then of its results."""
    return [each.dtype for each in avals([*equation.invars, *equation.outvars])]


def shapes(atoms: Iterable[Atom]) -> list[tuple[int, ...]]:
    """The shape of each atom. A token counts as a scalar."""
    return [getattr(atom.aval, "shape", ()) for atom in atoms]


def scan_operands(equation: Equation) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those are carried."""
    body = opened(equation.params["jaxpr"])[0]

    def unsliced(outside: Iterable[Atom], inside: Iterable[Atom]) -> int:
        return sum(map(operator.eq, shapes(outside), shapes(inside)))

    carried = unsliced(equation.outvars, body.outvars)
    return unsliced(equation.invars, body.invars) - carried, carried


def scan_options(equation: Equation) -> dict[str, Any]:
    """The keywords with which `lax.scan` runs as this scan does."""
    return {name: equation.params[name] for name in ("length", "reverse", "unroll")}


def scopes(equation: Equation) -> list[str]:
    """The `jax.named_scope`s round an equation, without the transformations that it went through."""
    return [entry.name for entry in equation.source_info.name_stack.stack if type(entry).__name__ == "Scope"]
