"""Evaluates equations on one device's shards, with the collectives between them. No type here has a mesh."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from cubek_jax.primitives import fused
from cubek_jax.programs import forwarding
from cubek_jax.programs.sharded import flattening, layouts, shards, sums
from cubek_jax.programs.sharded.layouts import Inside, Layouts
from cubek_jax.programs.sharded.shards import Axes, Spec
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import meshes
from pallas_kernels.support.jaxprs import Atom, Aval, Equation, Jaxpr

# Elements. The devices meet for each array, which takes about 60 us, and as long as copying so many twice.
_MOST_JOINED = 1 << 15


class Shard(NamedTuple):
    """A device's part of an array, or its term of that part, still to be summed `across` some axes."""

    array: jax.Array
    spec: Spec
    across: Axes = ()


class Values:
    """The shards of a body's values. Each is sent at most once for each spec."""

    def __init__(self, layouts: Layouts, jaxpr: Jaxpr, waiting: Collection[core.Var]) -> None:
        body, constants = jaxprs.opened(jaxpr)
        self._layouts, self._waiting = layouts, waiting
        self._constants = dict(zip(body.constvars, constants, strict=True))
        self._terms: dict[core.Var, Shard] = {}
        self._arrays: dict[tuple[core.Var, Spec], jax.Array] = {}

    def keep(self, variable: core.Var, shard: Shard) -> None:
        if shard.across:
            self._terms[variable] = shard
        else:
            own, self._arrays[variable, shard.spec] = self._layouts.spec(variable), shard.array
            self._arrays[variable, own] = self._moved(shard.array, shard.spec, own)

    def across(self, atom: Atom, spec: Spec) -> Axes:
        """The axes across which a value is still to be summed, if it may be read as terms in this spec."""
        shard = self._terms.get(atom) if isinstance(atom, core.Var) and atom in self._waiting else None
        return shard.across if shard and shard.spec == spec == self._layouts.spec(atom) else ()

    def read(self, atom: Atom, spec: Spec, across: Axes = ()) -> jax.Array:
        """A value's shard in a spec, or an array whose sum `across` some axes is that."""
        if isinstance(atom, core.Literal):
            return shards.once(self._moved(meshes.on_host(atom.val), shards.whole(len(spec)), spec), across)
        if (own := self.across(atom, spec)) and set(own) <= set(across):
            return shards.once(self._terms[atom].array, tuple(name for name in across if name not in own))
        if (atom, spec) not in self._arrays:
            self._arrays[atom, spec] = self._moved(*self._nearest(atom, spec), spec)
        return shards.once(self._arrays[atom, spec], across)

    def _nearest(self, variable: core.Var, spec: Spec) -> tuple[jax.Array, Spec]:
        """A shard from which to get the one in `spec`."""
        if equation := self._layouts.remade.get(variable):
            cut, read = self._layouts.cut_for(equation, spec), layouts.reads(equation)
            pairs = zip(equation.invars, cut.operands, strict=True)
            operands = [self.read(atom, own) for atom, own in pairs if atom in read]
            with meshes.in_place_of(equation):
                return cut.run(*operands)[0], cut.results[0]
        own = self._layouts.spec(variable)
        if variable in self._constants:
            self._arrays[variable, own] = meshes.on_host(self._constants.pop(variable))
        elif variable in self._terms:
            self._sum(variable)
        return self._arrays[variable, own], own

    def _sum(self, variable: core.Var) -> None:
        """Sums a value across the devices. If it is small, other small ones that cannot wait go with it."""

        def kind(shard: Shard) -> object:
            return (shard.across, shard.array.dtype) if shard.array.size <= _MOST_JOINED else id(shard)

        own = self._terms[variable]
        joined = {
            other: shard
            for other, shard in self._terms.items()
            if kind(shard) == kind(own) and (other is variable or other not in self._waiting)
        }
        totals = shards.summed([shard.array for shard in joined.values()], own.across)
        for other, total in zip(joined, totals, strict=True):
            self.keep(other, Shard(total, self._terms.pop(other).spec))

    def _moved(self, array: jax.Array, given: Spec, wanted: Spec) -> jax.Array:
        return functools.reduce(self._layouts.devices.moved, shards.moves(given, wanted), array)


@dataclasses.dataclass(frozen=True)
class Device:
    """One device's view of a program. Unless the program `rounds`, no mark in it may round activations."""

    layouts: Layouts
    rounds: bool

    def run(
        self,
        jaxpr: Jaxpr,
        equations: Sequence[Equation],
        given: Mapping[core.Var, Shard],
        results: Sequence[Atom],
        totals: Collection[Atom] = (),
    ) -> Values:
        """Evaluates some equations of a jaxpr. Of the `results` to be read, the `totals` may be terms."""
        waiting = sums.waiting(equations, results, totals) | {x for x, shard in given.items() if shard.across}
        values = Values(self.layouts, jaxpr, waiting)
        for variable, shard in given.items():
            values.keep(variable, shard)
        for equation in equations:
            if self.layouts.is_remade(equation):
                continue
            with meshes.in_place_of(equation):
                run = self._holder if equation.primitive.name in flattening.HOLDERS else self._plain
                for variable, shard in zip(equation.outvars, run(equation, values), strict=True):
                    values.keep(variable, shard)
        return values

    def traced(self, inside: Inside, first_carry: int = 0, totals: dict[int, Axes] | None = None) -> Jaxpr:
        """The jaxpr of a body on one device. The other arguments are those of `_body`."""
        avals = jaxprs.avals(jaxprs.opened(inside.jaxpr)[0].invars)
        types = [
            Aval(self.layouts.devices.shard_shape(aval.shape, spec), aval.dtype, aval.weak_type)
            for aval, spec in zip(avals, inside.arguments, strict=True)
        ]
        return forwarding.traced_like(
            inside.jaxpr, functools.partial(self._body, inside, first_carry, totals or {}), types
        )

    def _body(
        self, inside: Inside, first_carry: int, totals: dict[int, Axes], *arguments: jax.Array
    ) -> list[jax.Array]:
        """Runs a body. The carries in `totals` are terms across those axes, and across any that it adds."""
        body = jaxprs.opened(inside.jaxpr)[0]
        given = {
            variable: Shard(array, spec, totals.get(i - first_carry, ()))
            for i, (variable, array, spec) in enumerate(
                zip(body.invars, arguments, inside.arguments, strict=True)
            )
        }
        equations, results = (
            layouts.needed(inside.jaxpr),
            list(zip(body.outvars, inside.results, strict=True)),
        )
        values = self.run(inside.jaxpr, equations, given, body.outvars, [body.outvars[i] for i in totals])
        for i in totals:
            totals[i] = _joined([totals[i], values.across(*results[i])])
        return [values.read(atom, spec, totals.get(i, ())) for i, (atom, spec) in enumerate(results)]

    def _plain(self, equation: Equation, values: Values) -> list[Shard]:
        cut = self.layouts.cut(equation)
        wanted, linear = list(zip(equation.invars, cut.operands, strict=True)), sums.linear_operands(equation)
        across = _joined([values.across(*wanted[i]) for i in linear])
        if not set(across).isdisjoint(_joined([axes for spec in cut.operands for axes in spec])):
            across = ()
        results = cut.run(*(values.read(*pair, across * (i in linear)) for i, pair in enumerate(wanted)))
        across = _joined([across, cut.reduced * cut.factors.gives_terms])
        return [
            Shard(meshes.forgotten(x), spec, across) for x, spec in zip(results, cut.results, strict=True)
        ]

    def _holder(self, equation: Equation, values: Values) -> list[Shard]:
        operand_specs, specs, bodies = self.layouts.holding(equation)
        operands, totals = list(map(values.read, equation.invars, operand_specs)), dict[int, Axes]()
        if equation.primitive.name in ("jit", "shard_map"):
            results = self._call(equation, bodies[0])(*operands)
        elif equation.primitive.name == "scan":
            results, totals = self._scan(equation, bodies[0], operands)
        else:
            traced = {id(inside.jaxpr): self.traced(inside) for inside in bodies}
            parameters = forwarding.with_jaxprs(equation.params, lambda jaxpr: traced[id(jaxpr)])
            results = equation.primitive.bind(*operands, **parameters)
        return [Shard(*pair, totals.get(i, ())) for i, pair in enumerate(zip(results, specs, strict=True))]

    def _call(self, equation: Equation, inside: Inside) -> Callable[..., Sequence[jax.Array]]:
        function, liberties = (
            functools.partial(self._body, inside, 0, {}),
            fused.liberties_in(equation.params),
        )
        if not fused.is_marked(equation.params):
            return function
        return fused.marked(function, liberties if self.rounds else liberties.unrounded)

    def _scan(
        self, equation: Equation, inside: Inside, operands: Sequence[jax.Array]
    ) -> tuple[Sequence[jax.Array], dict[int, Axes]]:
        """A scan's results, and the axes across which each of its totals is still to be summed."""
        (fixed, carried), body = jaxprs.scan_operands(equation), jaxprs.opened(inside.jaxpr)[0]
        places = sums.totals(layouts.needed(inside.jaxpr), body.invars[fixed:][:carried], body.outvars)
        totals, assumed = dict.fromkeys(places, Axes()), None
        while (
            totals != assumed
        ):  # Only a trace shows the axes, and then the carries must arrive as terms too.
            assumed = dict(totals)
            jaxpr = self.traced(inside, fixed, totals)
        operands = [shards.once(x, totals.get(i - fixed, ())) for i, x in enumerate(operands)]
        return equation.primitive.bind(*operands, **equation.params | {"jaxpr": jaxpr}), totals


def _joined(groups: Sequence[Axes]) -> Axes:
    return tuple(sorted({name for axes in groups for name in axes}))
