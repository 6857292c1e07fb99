"""Chooses the shards that each equation works on, given those that the partitioner wants of its arrays."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax import lax
from jax.extend import core

from cubek_jax.primitives import quantized
from cubek_jax.programs.sharded import flattening, shards
from cubek_jax.programs.sharded.factors import Cut, factors_of
from cubek_jax.programs.sharded.propagation import Specs
from cubek_jax.programs.sharded.shards import Axes, Devices, Spec, Unfit
from pallas_kernels.problems.formula import PRIMITIVES
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Atom, Equation, Jaxpr

_VIEWS = frozenset({"broadcast_in_dim", "reshape", "slice", "squeeze", "transpose", "convert_element_type"})
_CHEAP = frozenset({*_VIEWS, *PRIMITIVES, "empty", "iota", "pvary"})
_DEEPEST = 64  # Remade values in a row, which are followed by recursion.


class Inside(NamedTuple):
    """A body, with the specs that its arguments arrive in and that its results leave in."""

    jaxpr: Jaxpr
    arguments: Sequence[Spec]
    results: Sequence[Spec]


class Holding(NamedTuple):
    """The specs that an equation with bodies takes its operands and gives its results in."""

    operands: Sequence[Spec]
    results: Sequence[Spec]
    bodies: Sequence[Inside]


def reads(equation: Equation) -> Sequence[Atom]:
    """The operands that a device needs. It dequantizes its own shard."""
    return equation.invars[equation.primitive is quantized.mark :]


def needed(jaxpr: Jaxpr) -> list[Equation]:
    body, found = jaxprs.opened(jaxpr)[0], []
    live = set(jaxprs.variables(body.outvars))
    for equation in reversed(body.eqns):
        if jaxprs.has_effects(equation) or not live.isdisjoint(equation.outvars):
            found.append(equation)
            live.update(jaxprs.variables(reads(equation)))
    return found[::-1]


class Layouts:
    """The choices for one flattened program.

    Attributes:
      remade: the equations of values that are never sent, but made again in whatever spec a reader wants.
        Those are constants, broadcasts of scalars, and views of dequantized weights.
    """

    def __init__(self, jaxpr: Jaxpr, specs: Specs, devices: Devices) -> None:
        self.devices, self._specs = devices, specs
        self.remade: dict[core.Var, Equation] = {}
        self._constants: set[core.Var] = set()
        self._cuts: dict[int, Cut] = {}
        self._find_remade(jaxpr)

    def _find_remade(self, jaxpr: Jaxpr) -> None:
        body, dequantized, depths = jaxprs.opened(jaxpr)[0], set[core.Var](), dict[core.Var, int]()
        self._constants.update(body.constvars)
        for equation in body.eqns:
            for inner in flattening.bodies(equation):
                self._find_remade(inner)
            if not self._gives_one_array(equation):
                continue
            name, operands, (result,) = (
                equation.primitive.name,
                jaxprs.variables(equation.invars),
                equation.outvars,
            )
            if name in _CHEAP and all(x in self._constants or not jaxprs.aval(x).shape for x in operands):
                self._constants.add(result)
            elif equation.primitive is quantized.mark or (name in _VIEWS and operands[0] in dequantized):
                dequantized.add(result)
            else:
                continue
            if (depth := 1 + max((depths.get(x, 0) for x in operands), default=0)) <= _DEEPEST:
                self.remade[result], depths[result] = equation, depth

    def _gives_one_array(self, equation: Equation) -> bool:
        """Whether it is a plain equation with one result that is no scalar, and all its arrays have specs."""
        try:
            specs = list(map(self.spec, [*equation.invars, *equation.outvars]))
        except Unfit:
            return False
        return len(equation.outvars) == 1 and bool(specs[-1]) and traces.is_plain(equation)

    def spec(self, atom: Atom) -> Spec:
        """The spec that the partitioner wants. A constant, which has one for each reader, counts as whole."""
        if not isinstance(atom.aval, jaxprs.Aval) or not traces.is_ordinary(atom.aval):
            raise Unfit(f"it has an array of the type {atom.aval}")
        if isinstance(atom, core.Literal) or atom in self._constants or atom not in self._specs:
            return shards.whole(atom.aval.ndim)
        if (spec := self._specs[atom]) is None:
            raise Unfit("an array is sharded unevenly, or over a part of a mesh axis")
        return spec

    def is_remade(self, equation: Equation) -> bool:
        return any(variable in self.remade for variable in equation.outvars)

    def sources(self, atoms: Sequence[Atom]) -> list[core.Var]:
        """The values that must be at hand for these to be read."""
        found, waiting = dict[core.Var, None](), jaxprs.variables(atoms)[::-1]
        while waiting:
            if (variable := waiting.pop()) not in found and variable in self.remade:
                waiting += jaxprs.variables(reads(self.remade[variable]))
            found[variable] = None
        return [variable for variable in found if variable not in self.remade]

    def check(self, equation: Equation, is_manual: bool = False) -> None:
        """Raises `Unfit` unless each device can do its part, and send no more than it would under XLA."""
        name, wanted = equation.primitive.name, list(map(self.spec, equation.outvars))
        given = list(map(self.spec, equation.invars))
        if self.is_remade(equation):
            return
        if traces.is_placed(equation) and not is_manual:
            raise Unfit(f"{name} names a device, a memory or a layout")
        changes: list[tuple[Spec, Spec]] = []
        if name in flattening.HOLDERS:
            operands, results, bodies = self.holding(equation)
            for body, arguments, outputs in bodies:
                changes += zip(
                    [*arguments, *self._results(body)], [*self._arguments(body), *outputs], strict=True
                )
                for inner in needed(body):
                    self.check(inner, is_manual or name == "shard_map")
        elif not is_manual and (jaxprs.has_effects(equation) or traces.runs_user_code(equation)):
            raise Unfit(f"{name} runs once for all the devices")
        else:
            operands, results = (cut := self.cut(equation)).operands, cut.results
            gathered = {name for pair in zip(given, operands, strict=True) for name in shards.gathered(*pair)}
            uncut = {
                name
                for spec, names in zip(given, cut.factors.operands, strict=True)
                for axes, factor in zip(spec, names, strict=True)
                for name in axes * (factor is None)
            }
            sliced = {name for pair in zip(results, wanted, strict=True) for name in shards.sliced(*pair)}
            if gathered & (uncut if cut.reduced else uncut | sliced):
                raise Unfit(f"{name} works across an axis that is sharded")
        changes += zip([*given, *results], [*operands, *wanted], strict=True)
        if not all(itertools.starmap(shards.is_direct, changes)):
            raise Unfit(f"{name} needs shards to change places")

    # Equations without bodies.

    def cut(self, equation: Equation) -> Cut:
        """Of the cuts that its arrays suggest, that with the fewest collectives, and then bytes."""
        if id(equation) not in self._cuts:
            specs = list(map(self.spec, [*equation.invars, *equation.outvars]))
            cuts = self._reshaping(equation, specs) or self._candidates(equation, specs)
            self._cuts[id(equation)] = min(cuts, key=self._cost) if len(cuts) > 1 else cuts[0]
        return self._cuts[id(equation)]

    def cut_for(self, equation: Equation, spec: Spec) -> Cut:
        """The cut that gives the one result as nearly in a spec as it can."""
        cuts = self._candidates(
            equation, [*(shards.whole(len(x)) for x in jaxprs.shapes(equation.invars)), spec]
        )
        return max(cuts, key=lambda cut: self.devices.count(*cut.axes.values()))

    def _reshaping(self, equation: Equation, specs: Sequence[Spec]) -> list[Cut]:
        """A reshape that leaves each element on its device, even if it merges or splits the sharded axes."""
        is_reshape = equation.primitive.name == "reshape" and jaxprs.is_understood(equation)
        if not is_reshape or equation.params["dimensions"]:
            return []
        before, after = map(self.devices.places, jaxprs.shapes([*equation.invars, *equation.outvars]), specs)
        cut = Cut(equation, factors_of(equation), self.devices, specs[:1], specs[1:], {})
        return [cut] if before == after else []

    def _candidates(self, equation: Equation, specs: Sequence[Spec]) -> list[Cut]:
        factors, shapes = factors_of(equation), jaxprs.shapes([*equation.invars, *equation.outvars])
        pieces, wishes = dict[Hashable, int](factors.pieces.items()), dict[Hashable, dict[Axes, None]]()
        for names, shape, spec in zip([*factors.operands, *factors.results], shapes, specs, strict=True):
            for name, size, axes in zip(names, shape, spec, strict=True):
                pieces[name] = math.gcd(pieces.get(name, 0), size)
                if axes and name is not None:
                    wishes.setdefault(name, {})[axes] = None
        options = [
            [axes for axes in own if pieces[name] % self.devices.count(axes) == 0]
            for name, own in wishes.items()
        ]
        return [
            Cut.along(
                equation,
                factors,
                self.devices,
                {name: axes for name, axes in zip(wishes, chosen, strict=True) if axes},
            )
            for chosen in itertools.product(*([*own, ()] for own in options))
            if sum(map(len, chosen)) == len({name for axes in chosen for name in axes})
        ]

    def _cost(self, cut: Cut) -> tuple[int, int, int]:
        equation, sent = cut.equation, list[int]()
        for atom, spec in zip(equation.invars, cut.operands, strict=True):
            sent += _nbytes(atom, self.devices.sent(jaxprs.aval(atom).shape, self.spec(atom), spec))
        for atom, spec in zip(equation.outvars, cut.results, strict=True):
            shape = jaxprs.aval(atom).shape
            sent += _nbytes(atom, [math.prod(self.devices.shard_shape(shape, spec))] * bool(cut.reduced))
            sent += _nbytes(atom, self.devices.sent(shape, spec, self.spec(atom)))
        # XLA would sooner send the indices and their rows than a sharded table or its gradient.
        adds_rows = equation.primitive is lax.scatter_add_p and any(self.spec(equation.outvars[0]))
        is_lookup = equation.primitive is lax.gather_p or adds_rows
        amounts = (sum(sent), len(sent)) if is_lookup else (len(sent), sum(sent))
        return *amounts, -self.devices.count(*cut.axes.values())

    # Equations with bodies.

    def holding(self, equation: Equation) -> Holding:
        parameters, name = equation.params, equation.primitive.name
        if not (name == "shard_map" or jaxprs.is_understood(equation)):
            raise Unfit(f"{name} has a parameter from a later JAX")
        results = list(map(self.spec, equation.outvars))
        if name == "while":
            test, body = parameters["cond_jaxpr"], parameters["body_jaxpr"]
            fixed, arguments = self._arguments(test)[: parameters["cond_nconsts"]], self._arguments(body)
            carried, answer = arguments[parameters["body_nconsts"] :], self._results(test)
            if any(answer[0]):
                raise Unfit("each device would end a while loop on its own")
            return Holding(
                fixed + arguments,
                carried,
                [Inside(test, fixed + carried, answer), Inside(body, arguments, carried)],
            )
        if name == "cond":
            arguments = self._arguments(parameters["branches"][0])
            return Holding(
                [(), *arguments], results, [Inside(x, arguments, results) for x in parameters["branches"]]
            )
        body = parameters["jaxpr"]
        inside = Inside(body, arguments := self._arguments(body), outputs := self._results(body))
        if name == "scan":
            fixed_count, carried_count = jaxprs.scan_operands(equation)
            first_stack = fixed_count + carried_count
            outputs[:carried_count] = arguments[fixed_count:first_stack]
            return Holding(_stacked(arguments, first_stack), _stacked(outputs, carried_count), [inside])
        if name == "shard_map":
            outer = functools.partial(map, self._within)
            return Holding(
                list(outer(parameters["in_specs"], arguments)),
                list(outer(parameters["out_specs"], outputs)),
                [inside],
            )
        return Holding(arguments, outputs, [inside])

    def _arguments(self, body: Jaxpr) -> list[Spec]:
        return list(map(self.spec, jaxprs.opened(body)[0].invars))

    def _results(self, body: Jaxpr) -> list[Spec]:
        return list(map(self.spec, jaxprs.opened(body)[0].outvars))

    def _within(self, partitions: jax.sharding.PartitionSpec, inner: Spec) -> Spec:
        """The spec of an array whose shards under a `shard_map` are sharded again, over its other axes."""
        return tuple(map(tuple.__add__, self.devices.spec_of(partitions, len(inner)), inner))


def _stacked(specs: Sequence[Spec], first: int) -> list[Spec]:
    return [*specs[:first], *(((), *spec) for spec in specs[first:])]


def _nbytes(atom: Atom, sizes: Iterable[int]) -> list[int]:
    return [size * jaxprs.aval(atom).dtype.itemsize for size in sizes]
