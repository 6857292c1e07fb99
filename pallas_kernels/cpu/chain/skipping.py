"""Finds a mask under which a chain need not visit whole chunks of columns.

Where a mask hides a column, a select puts a constant in place of a product. What follows from that is alike
in all the hidden columns of a row, and so can be computed once. If all that those columns would add to sums
is then zero, they are skipped. That is known only at run time: in a row that is wholly masked it is not so.
A mask that is added hides where it is so low that only a bound matters.

A zero is taken to cancel whatever it multiplies, so a NaN that lies under the mask may be lost.
"""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.chain import Apply, Contract, Read, Reduce, Step, by_columns, sources_of
from pallas_kernels.problems.formula import Operation, Scalar, Source

# Half of f32's lowest value. An added mask hides from here down: only a number near overflow could lift it.
_HIDES = -(2.0**127)


class Skipping(NamedTuple):
    """How to skip, in numbers of steps.

    Attributes:
      mask: a boolean step, which hides an element by being `hiding`.
      zeros: values for each row, which must all be zero, or false.
      extremes: each maximum or minimum, with what the hidden columns give to it.
    """

    mask: int
    hiding: bool
    zeros: tuple[Source, ...]
    extremes: tuple[tuple[int, Source], ...]


class _Vague(enum.Enum):
    """What is known of a value that may differ between the hidden columns."""

    UNKNOWN = enum.auto()
    LOW = enum.auto()  # It is of the order of `_HIDES`, or lower.


_Value = Source | _Vague


def from_terms(steps: Sequence[Step]) -> list[bool]:
    """For each step, whether it needs no product and no reduction."""
    found: list[bool] = []
    for step in steps:
        found.append(isinstance(step, Read | Apply) and all(found[source] for source in sources_of(step)))
    return found


def found(steps: tuple[Step, ...], outputs: Sequence[int]) -> tuple[tuple[Step, ...], Skipping | None]:
    """The first mask that allows skipping, and the steps with those for hidden columns after them."""
    if not any(map(by_columns(steps).__getitem__, outputs)):
        for hidden in (*_selected(steps), *_added(steps)):
            if skipping := hidden.skipping():
                return tuple(hidden.steps), skipping
    return steps, None


def _early_sources(steps: Sequence[Step], name: str) -> Iterator[tuple[Apply, int]]:
    """Each step of this primitive, with each of its sources that has columns and needs no product."""
    is_wide, is_early = by_columns(steps), from_terms(steps)
    for step in steps:
        if isinstance(step, Apply) and step.operation.name == name:
            yield from ((step, source) for source in sources_of(step) if is_wide[source] and is_early[source])


def _selected(steps: Sequence[Step]) -> Iterator["_Hidden"]:
    for step, mask in _early_sources(steps, "select_n"):
        if mask == step.sources[0] and steps[mask].dtype == dtypes.BOOL:
            yield from (
                _Hidden(steps, mask, hiding, {mask: Scalar.of(hiding, dtypes.BOOL)})
                for hiding in (False, True)
            )


def _added(steps: Sequence[Step]) -> Iterator["_Hidden"]:
    for step, term in _early_sources(steps, "add"):
        if _has_range(step.dtype):
            yield _Hidden(
                [*steps, _compared(lax.le_p, term, _HIDES, step.dtype)], len(steps), True, {term: _Vague.LOW}
            )


def _has_range(dtype: np.dtype) -> bool:
    return dtypes.is_float(dtype) and float(jnp.finfo(dtype).min) < _HIDES


def _compared(primitive: core.Primitive, source: Source, bound: float, dtype: np.dtype) -> Apply:
    return Apply(Operation(primitive), (source, Scalar.of(bound, dtype)), dtypes.BOOL)


class _Hidden:
    """Evaluates the steps for a hidden column, from some that are `given`. A known value has no columns."""

    def __init__(self, steps: Sequence[Step], mask: int, hiding: bool, given: Mapping[int, _Value]) -> None:
        self.steps, self.is_wide, self.mask, self.hiding = list(steps), by_columns(steps), mask, hiding
        self.zeros: list[Source] = []
        self.values: list[_Value] = []
        for number, step in enumerate(steps):
            if number in given or not self.is_wide[number]:
                self.values.append(given.get(number, number))
            else:
                self.values.append(self._applied(step) if isinstance(step, Apply) else _Vague.UNKNOWN)

    def skipping(self) -> Skipping | None:
        extremes = []
        for number, step in enumerate(self.steps):
            if not isinstance(step, Reduce | Contract):
                continue
            value, kind = self.values[step.source], step.kind if isinstance(step, Reduce) else "sum"
            if value is _Vague.LOW and kind == "max":
                self._require_high(number, step.dtype)
            elif isinstance(value, _Vague):
                return None
            elif kind == "sum":
                self.zeros.append(value)
            else:
                extremes.append((number, value))
        return Skipping(self.mask, self.hiding, tuple(dict.fromkeys(self.zeros)), tuple(extremes))

    def _applied(self, step: Apply) -> _Value:
        values = [self.values[source] if isinstance(source, int) else source for source in step.sources]
        known, name = [value for value in values if not isinstance(value, _Vague)], step.operation.name
        if name == "select_n" and isinstance(values[0], Scalar):
            return values[1 + int(values[0].value)]
        if len(known) == len(values):
            return self._step(Apply(step.operation, tuple(known), step.dtype, step.is_rounded))
        if _Vague.LOW in values:
            return self._of_low(step, values)
        # A factor that only the mask makes alike may be zero. So may both cases of a dropout's select.
        is_factor = any(self.is_wide[source] and self.values[source] in known for source in sources_of(step))
        if is_factor and (
            name == "mul" or (name == "select_n" and len(known) == len(values) - 1 and values[0] not in known)
        ):
            self.zeros += known
            return Scalar.of(0, step.dtype)
        return _Vague.UNKNOWN

    def _of_low(self, step: Apply, values: Sequence[_Value]) -> _Value:
        name = step.operation.name
        if name == "sub" and not isinstance(values[1], _Vague):
            self._require_high(values[1], step.dtype)
            return _Vague.LOW
        if name == "exp":
            return Scalar.of(0, step.dtype)
        return (
            _Vague.LOW
            if name in ("add", "convert_element_type") and _has_range(step.dtype)
            else _Vague.UNKNOWN
        )

    def _require_high(self, source: Source, dtype: np.dtype) -> None:
        """Skips only if a value lies far above the low ones, as it does unless its row is wholly masked."""
        self.zeros.append(self._step(_compared(lax.le_p, source, _HIDES / 16, dtype)))

    def _step(self, step: Apply) -> int:
        self.steps.append(step)
        return len(self.steps) - 1
