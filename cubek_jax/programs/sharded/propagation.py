"""Asks Shardy, JAX's partitioner, how it would shard each value of a flattened program."""

import functools
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend import core

from cubek_jax.programs import forwarding
from cubek_jax.programs.sharded import flattening
from cubek_jax.programs.sharded.shards import Devices, Spec, Unfit
from pallas_kernels.errors import SetupError
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import partitioner, traces
from pallas_kernels.support.compat.partitioner import Boundary
from pallas_kernels.support.jaxprs import Jaxpr

# A variable that is missing is replicated. One with None lies in a way that no `shard_map` can say.
Specs = dict[core.Var, Spec | None]


def specs(jaxpr: Jaxpr, boundary: Boundary, devices: Devices) -> Specs:
    tagged = list[core.Var]()
    try:
        found = partitioner.propagated(functools.partial(_tagging, tagged, jaxpr), jaxpr, boundary)
    except SetupError:
        raise Unfit("an op names a backend or a blueprint") from None

    def spec(variable: core.Var, dimensions: Sequence[Sequence[str]] | None) -> Spec | None:
        if dimensions is None:
            return None
        shape = jaxprs.aval(variable).shape  # Random keys have further axes in XLA.
        own = tuple(
            tuple(name for name in axes if devices.sizes[name] > 1) for axes in dimensions[: len(shape)]
        )
        return None if any(size % devices.count(axes) for size, axes in zip(shape, own, strict=True)) else own

    return {tagged[number]: spec(tagged[number], dimensions) for number, dimensions in found.items()}


def _tagging(tagged: list[core.Var], jaxpr: Jaxpr, *arguments: jax.Array) -> list[jax.Array]:
    """Evaluates a jaxpr, and tags each array with its variable's place in `tagged`."""
    body, known = jaxprs.opened(jaxpr)[0], jaxprs.bound(jaxpr, arguments)

    read = set(jaxprs.variables([*body.outvars, *(x for equation in body.eqns for x in equation.invars)]))

    def tag(variables: Sequence[core.Var]) -> None:
        for variable in variables:
            if isinstance(variable.aval, jaxprs.Aval) and variable.aval.size > 1:
                known[variable] = partitioner.tag.bind(known[variable], number=len(tagged))
                tagged.append(variable)
                if variable not in read:  # Else it would be dropped, and taken for replicated.
                    lax.dce_sink(known[variable], prevent_mlir_dce=True)

    def with_tags(inner: Jaxpr) -> Jaxpr:
        return forwarding.traced_like(inner, functools.partial(_tagging, tagged, inner))

    tag(body.invars)
    for equation in body.eqns:
        operands = [jaxprs.read(known, atom) for atom in equation.invars]
        results = traces.rebind(flattening.with_bodies(equation, with_tags), operands)
        known.update(zip(equation.outvars, results, strict=True))
        tag(equation.outvars)
    return [jaxprs.read(known, atom) for atom in body.outvars]
