"""Asks Shardy, JAX's partitioner, how it would shard each value of a flattened program under `jax.jit`."""

import functools
from collections.abc import Collection, Iterable, Sequence

import jax
from jax import lax
from jax.extend import core
from jax.sharding import NamedSharding

from cubek_jax.primitives import fused
from cubek_jax.programs import forwarding
from cubek_jax.programs.sharded import flattening
from cubek_jax.programs.sharded.shards import Axes, Devices, Spec, Unfit
from pallas_kernels.errors import SetupError
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import partitioner, traces
from pallas_kernels.support.compat.partitioner import Boundary
from pallas_kernels.support.jaxprs import Atom, Jaxpr

# A variable that is missing is replicated. One with None lies in a way that no `shard_map` can say.
Specs = dict[core.Var, Spec | None]


def specs(jaxpr: Jaxpr, boundary: Boundary, devices: Devices) -> Specs:
    def spec(variable: core.Var, dimensions: Sequence[str | Axes | None] | None) -> Spec | None:
        if dimensions is None:
            return None
        shape = jaxprs.aval(variable).shape
        own = devices.spec_of(dimensions[: len(shape)], len(shape))  # Random keys have further axes in XLA.
        return None if any(size % devices.count(axes) for size, axes in zip(shape, own, strict=True)) else own

    arguments = zip(jaxprs.opened(jaxpr)[0].invars, boundary.arguments, strict=True)
    found = {x: spec(x, tuple(own.spec)) for x, own in arguments if isinstance(own, NamedSharding)}
    tagging = _Tagging()
    try:
        by_number = partitioner.propagated(
            functools.partial(tagging.evaluated, jaxpr, found.keys()), jaxpr, boundary
        )
    except SetupError:
        raise Unfit("an op names a backend or a blueprint") from None
    found |= {tagging.tagged[number]: spec(tagging.tagged[number], own) for number, own in by_number.items()}
    for variable, same in tagging.aliases:
        if isinstance(same, core.Var) and same in found:
            found[variable] = found[same]
    return found


class _Tagging:
    """Evaluates a program without its marks, and tags each array with its variable's place in `tagged`."""

    def __init__(self) -> None:
        self.tagged: list[core.Var] = []
        self.aliases: list[tuple[core.Var, Atom]] = []  # The two sides of each mark, in order.

    def evaluated(
        self, jaxpr: Jaxpr, settled: Collection[core.Var], *arguments: jax.Array
    ) -> list[jax.Array]:
        """The `settled` arguments get no tag, through which one reader's sharding would reach the others."""
        body, known = jaxprs.opened(jaxpr)[0], jaxprs.bound(jaxpr, arguments)
        read = set(jaxprs.variables([*body.outvars, *(x for equation in body.eqns for x in equation.invars)]))

        def tag(variables: Iterable[core.Var]) -> None:
            for variable in variables:
                if (
                    isinstance(aval := variable.aval, jaxprs.Aval)
                    and traces.is_ordinary(aval)
                    and aval.size > 1
                ):
                    known[variable] = partitioner.tag.bind(known[variable], number=len(self.tagged))
                    self.tagged.append(variable)
                    if variable not in read:  # Else it would be dropped, and taken for replicated.
                        lax.dce_sink(known[variable], prevent_mlir_dce=True)

        tag(x for x in body.invars if x not in settled)
        for equation in body.eqns:
            operands = [jaxprs.read(known, atom) for atom in equation.invars]
            if fused.is_marked(equation.params) and traces.is_plain(equation):
                inner = jaxprs.opened(equation.params["jaxpr"])[0]
                self.aliases += zip(inner.invars, equation.invars, strict=True)
                results = self.evaluated(equation.params["jaxpr"], set(inner.invars), *operands)
                self.aliases += zip(equation.outvars, inner.outvars, strict=True)
                known.update(zip(equation.outvars, results, strict=True))
            else:
                results = traces.rebind(flattening.with_bodies(equation, self._body), operands)
                known.update(zip(equation.outvars, results, strict=True))
                tag(equation.outvars)
        return [jaxprs.read(known, atom) for atom in body.outvars]

    def _body(self, jaxpr: Jaxpr) -> Jaxpr:
        return forwarding.traced_like(jaxpr, functools.partial(self.evaluated, jaxpr, ()))
