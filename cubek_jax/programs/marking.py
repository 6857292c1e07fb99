"""Marks the large programs that a primitive holds, so that each is fused while it is lowered."""

import functools

from jax.extend import core

from cubek_jax.primitives import fused
from cubek_jax.programs import forwarding
from cubek_jax.programs.forwarding import Parameters
from pallas_kernels.support import compat, jaxprs
from pallas_kernels.support.jaxprs import Jaxpr

# The primitives whose bodies are fused each on its own. A checkpoint thus shares no work with its outside.
HOLDERS = frozenset({"jit", "scan", "while", "cond", "remat2"})
# With no array of so many elements, a program has nothing to fuse, and no product to gain on.
_LARGE = 1 << 11


def is_worth_fusing(parameters: Parameters) -> bool:
    return fused.is_marked(parameters) and is_large(parameters["jaxpr"])


def is_large(jaxpr: Jaxpr) -> bool:
    atoms = (atom for equation in jaxprs.walk(jaxpr) for atom in (*equation.invars, *equation.outvars))
    sizes = (getattr(atom.aval, "size", 0) for atom in atoms)
    return any(isinstance(size, int) and size >= _LARGE for size in sizes)


@compat.weakref_lru_cache
def _marked_jaxpr(jaxpr: Jaxpr, algorithm: str) -> Jaxpr | None:
    """None if nothing changes. The cache lets `jit` find what it compiled for the last call."""
    equations = jaxprs.opened(jaxpr)[0].eqns
    is_done = len(equations) == 1 and _is_marked_for(equations[0].params, algorithm)
    marked = functools.partial(fused.marked, algorithm=algorithm)
    return forwarding.retraced(jaxpr, marked) if is_large(jaxpr) and not is_done else None


def _is_marked_for(parameters: Parameters, algorithm: str) -> bool:
    return fused.is_marked(parameters) and fused.algorithm_in(parameters, algorithm) == fused.algorithm_in(
        parameters
    )


def with_marked_bodies(primitive: core.Primitive, parameters: Parameters, algorithm: str) -> Parameters:
    if primitive.name not in HOLDERS or _is_marked_for(parameters, algorithm):
        return parameters
    return forwarding.with_jaxprs(parameters, lambda jaxpr: _marked_jaxpr(jaxpr, algorithm) or jaxpr)
