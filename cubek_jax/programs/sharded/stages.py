"""Puts a program's equations into stages, which the devices and XLA's partitioner take in turns."""

import collections
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jax.extend import core

from cubek_jax.programs.sharded.layouts import Layouts
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Atom, Equation


class Stage(NamedTuple):
    """Some equations, with the values that they take from earlier stages and give to later ones."""

    equations: Sequence[Equation]
    is_unfit: bool
    taken: Sequence[core.Var]
    given: Sequence[core.Var]


def stages(
    layouts: Layouts, equations: Sequence[Equation], unfit: Collection[int], results: Sequence[Atom]
) -> list[Stage]:
    """`unfit` has the identities of the equations that are XLA's. One that is remade is in no stage."""
    equations = [each for each in equations if not layouts.is_remade(each)]
    sources = {id(equation): layouts.sources(equation.invars) for equation in equations}
    numbers, by_number = _numbers(equations, sources, unfit), collections.defaultdict(list)
    for equation in equations:
        by_number[numbers[id(equation)]].append(equation)
    found, read_later = [], set(layouts.sources(results))
    for number, own in sorted(by_number.items(), reverse=True):
        made = dict.fromkeys(x for equation in own for x in equation.outvars)
        taken = list(dict.fromkeys(x for equation in own for x in sources[id(equation)] if x not in made))
        found.append(Stage(own, bool(number % 2), taken, [x for x in made if x in read_later]))
        read_later.update(taken)
    return found[::-1]


def _numbers(
    equations: Sequence[Equation], sources: dict[int, list[core.Var]], unfit: Collection[int]
) -> dict[int, int]:
    """The stage of each equation, by its identity. The odd ones are XLA's.

    An equation runs as early as it can. But one that gives as much as it takes waits for its first reader, so
    that the two can be fused.
    """
    numbers, made, last_effect = dict[int, int](), dict[core.Var, int](), 0
    for equation in equations:
        has_effects = jaxprs.has_effects(equation)
        earliest = max([last_effect * has_effects, *(made.get(x, 0) for x in sources[id(equation)])])
        numbers[id(equation)] = number = earliest + (earliest + (id(equation) in unfit)) % 2
        last_effect = number if has_effects else last_effect
        made.update(dict.fromkeys(equation.outvars, number))
    first_read = dict[core.Var, int]()
    for equation in reversed(equations):
        wanted = [first_read[x] for x in equation.outvars if x in first_read]
        can_wait = wanted and id(equation) not in unfit and not jaxprs.has_effects(equation)
        if can_wait and sum(_sizes(equation.outvars)) >= max(_sizes(equation.invars), default=0):
            numbers[id(equation)] = min(wanted) // 2 * 2
        for variable in sources[id(equation)]:
            first_read[variable] = min(first_read.get(variable, numbers[id(equation)]), numbers[id(equation)])
    return numbers


def _sizes(atoms: Sequence[Atom]) -> list[int]:
    return [aval.size for aval in jaxprs.avals(atoms)]
