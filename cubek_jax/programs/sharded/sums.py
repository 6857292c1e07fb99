"""Finds the sums across devices that can wait, since only linear equations read them.

What leads up to such a sum stays one kernel, and two sums that are added become one. A total that a loop only
adds to, such as a weight's gradient, is summed once after the loop.
"""

import collections
from collections.abc import Collection, Sequence

import numpy as np
from jax.extend import core

from cubek_jax.programs.sharded.factors import IDENTITIES
from pallas_kernels.problems import dtypes
from pallas_kernels.support import jaxprs
from pallas_kernels.support.jaxprs import Atom, Equation

_ADDITIONS = "add", "add_any"
_LINEAR = frozenset(
    {
        *(*_ADDITIONS, *IDENTITIES, "sub", "neg", "reduce_sum"),
        *("broadcast_in_dim", "concatenate", "reshape", "rev", "slice", "split", "squeeze", "transpose"),
    }
)


def linear_operands(equation: Equation) -> range:
    """The places of the operands for which an equation can take terms, and then gives terms too."""
    name, operands = equation.primitive.name, equation.invars
    if not (operands and all(dtypes.is_float(dtype) for dtype in jaxprs.dtypes(equation))):
        return range(0)
    if name == "convert_element_type":
        return range(equation.params["new_dtype"].itemsize > jaxprs.aval(operands[0]).dtype.itemsize)
    if (
        name in ("mul", "div", "pad")
        and isinstance(number := operands[1], core.Literal)
        and not jaxprs.aval(number).shape
    ):
        return range(bool(number.val == 0 if name == "pad" else 0 < abs(number.val) < np.inf))
    return range(len(operands) if name in _LINEAR else 0)


def waiting(
    equations: Sequence[Equation], results: Sequence[Atom], totals: Collection[Atom]
) -> set[core.Var]:
    """The values that may stay terms. Of the results, only the `totals` of a loop may.

    Elsewhere a value must have one reader, which gives one array that is no larger. Else more would be sent.
    """
    readers, given = _readers(equations), set(jaxprs.variables(results))
    into_totals, found = set(jaxprs.variables(totals)), set[core.Var]()
    for variable in (x for equation in reversed(equations) for x in equation.outvars):
        own = readers[variable]
        if variable in given or not all(place in linear_operands(reader) for reader, place in own):
            continue
        outputs = [x for reader, _ in own for x in reader.outvars]
        if into_totals.issuperset(outputs):
            into_totals.add(variable)
        elif len(outputs) == 1 and jaxprs.aval(outputs[0]).size <= jaxprs.aval(variable).size:
            found.add(variable)
    return found | into_totals


def totals(equations: Sequence[Equation], carries: Sequence[core.Var], results: Sequence[Atom]) -> list[int]:
    """The places of the carries that a loop's body only adds to."""
    readers = _readers(equations)

    def is_total(place: int, total: core.Var) -> bool:
        while len(own := readers[total]) == 1 and total not in results:
            if own[0][0].primitive.name not in (*_ADDITIONS, *IDENTITIES) or not linear_operands(own[0][0]):
                return False
            total = own[0][0].outvars[0]
        return not own and [i for i, result in enumerate(results) if result is total] == [place]

    return [place for place, carry in enumerate(carries) if is_total(place, carry)]


def _readers(equations: Sequence[Equation]) -> collections.defaultdict[core.Var, list[tuple[Equation, int]]]:
    """The equations that read each value, with its place among their operands."""
    readers = collections.defaultdict[core.Var, list[tuple[Equation, int]]](list)
    for equation in equations:
        for place, atom in enumerate(equation.invars):
            if isinstance(atom, core.Var):
                readers[atom].append((equation, place))
    return readers
