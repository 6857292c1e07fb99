"""What a running pool carries along an axis, for each kind of pass.

An element is a vector of values under "result", and for a max pool their "taps". Within a scan a tap counts
from one input that the whole group shares, so that the taps of different windows can be compared.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from pallas_kernels.language import summation
from pallas_kernels.language.indices import Index, int32
from pallas_kernels.problems import Results, dtypes

# The tap of a place that won nothing. No shift by a window brings it up to 0, or makes it wrap round.
_NO_TAP = np.int32(-(2**30))


class Scan(Protocol):
    """A scan from a group's pivot. Each group runs one backwards and one forwards."""

    def start(self, pivot: Callable[[], Results]) -> Results:
        """The first state, given what reads the element at the pivot."""

    def absorb(self, state: Results, element: Results, backwards: bool) -> Results: ...

    def emit(self, state: Results, first_tap: Index, backwards: bool) -> tuple[Results, Results]:
        """This scan's share of the position whose taps begin at `first_tap`, and the state that is left."""

    def merge(self, earlier: Results, later: Results) -> Results:
        """Combines the two shares of a position."""


def larger(earlier: Results, later: Results) -> Results:
    """The larger of two elements. The first maximum wins a tie, and the last NaN beats all."""
    value = later["result"]
    if "selected" in earlier:
        is_nan = value != value
        wins = is_nan | (later["selected"] > earlier["selected"])
        chosen = {name: jnp.where(wins, later[name], earlier[name]) for name in ("selected", "taps")}
        return chosen | {"result": jnp.where(is_nan, value, earlier["result"])}
    if "taps" not in earlier:  # The inner choice is one instruction.
        return {
            "result": jnp.where(
                value != value, value, jnp.where(value > earlier["result"], value, earlier["result"])
            )
        }
    wins = (value > earlier["result"]) | (value != value)
    return {name: jnp.where(wins, later[name], earlier[name]) for name in earlier}


def as_candidate(element: Results) -> Results:
    """Recasts an element for a pool that `selects_as_lax`, where whatever follows a NaN takes its place.

    So a NaN stands for the lowest value at the next tap, under "selected". "result" only remembers the NaN.
    """
    value = element["result"]
    selected = jnp.where(value != value, dtypes.lowest(value.dtype), value)
    return {"result": value, "selected": selected, "taps": element["taps"] + (value != value)}


def as_winner(candidate: Results, window_size: Index) -> Results:
    """The inverse of `as_candidate`, for a whole window. If nothing beat the lowest value, tap 0 wins."""
    value, selected, taps = (candidate[name] for name in ("result", "selected", "taps"))
    taps = jnp.where((value != value) | (selected > dtypes.lowest(value.dtype)), taps, 0)
    return {
        "result": jnp.where(value != value, value, selected),
        "taps": jnp.minimum(taps, int32(window_size - 1)),
    }


class Maximum:
    """The scan of a max pool. The pivot is in every window of its group, and may safely count twice."""

    def start(self, pivot: Callable[[], Results]) -> Results:
        return pivot()

    def absorb(self, state: Results, element: Results, backwards: bool) -> Results:
        return larger(element, state) if backwards else larger(state, element)

    def emit(self, state: Results, first_tap: Index, backwards: bool) -> tuple[Results, Results]:
        return state, state

    def merge(self, earlier: Results, later: Results) -> Results:
        return larger(earlier, later)


@dataclasses.dataclass(frozen=True)
class Sum:
    """The scan of a sum. Nothing is ever subtracted, so a NaN or a huge value stays in its own windows."""

    width: int
    dtype: np.dtype
    is_compensated: bool

    def start(self, pivot: Callable[[], Results]) -> Results:
        return self.zeros()

    def zeros(self) -> Results:
        names = ("result", "lost") if self.is_compensated else ("result",)
        return dict.fromkeys(names, jnp.zeros(self.width, self.dtype))

    def absorb(self, state: Results, element: Results, backwards: bool) -> Results:
        if not self.is_compensated:
            return self.merge(state, element)
        zeros = jnp.zeros(self.width, self.dtype)
        total, lost = summation.two_sum(state["result"], element["result"] + state["lost"], zeros)
        return {"result": total, "lost": lost}

    def emit(self, state: Results, first_tap: Index, backwards: bool) -> tuple[Results, Results]:
        return {"result": state["result"]}, state

    def merge(self, earlier: Results, later: Results) -> Results:
        return {"result": earlier["result"] + later["result"]}


@dataclasses.dataclass(frozen=True)
class Route:
    """Carries the cotangents of a max pool to their winners, among a group of `inputs`.

    The windows that a scan has absorbed all cover the inputs that it has yet to pass. So those with a winner
    there have the same winner, and one sum and one tap stand for them all.
    """

    sums: Sum
    inputs: Index
    taps_per_input: int

    def start(self, pivot: Callable[[], Results]) -> Results:
        return self._nothing()

    def _nothing(self) -> Results:
        return self.sums.zeros() | {"taps": jnp.full(self.sums.width, _NO_TAP)}

    def absorb(self, state: Results, element: Results, backwards: bool) -> Results:
        is_here = (element["taps"] >= 0) & (element["taps"] < int32(self.inputs * self.taps_per_input))
        term = jnp.where(is_here, element["result"], jnp.zeros_like(element["result"]))
        taps = jnp.where(is_here, element["taps"], state["taps"])
        return self.sums.absorb(state, {"result": term}, backwards) | {"taps": taps}

    def emit(self, state: Results, first_tap: Index, backwards: bool) -> tuple[Results, Results]:
        taps, nothing = state["taps"], self._nothing()
        won = taps >= int32(first_tap) if backwards else taps < int32(first_tap + self.taps_per_input)
        share = {name: jnp.where(won, state[name], nothing[name]) for name in ("result", "taps")}
        return share, {name: jnp.where(won, nothing[name], state[name]) for name in state}

    def merge(self, earlier: Results, later: Results) -> Results:
        return self.sums.merge(earlier, later) | {"taps": jnp.maximum(earlier["taps"], later["taps"])}
