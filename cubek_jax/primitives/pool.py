"""The passes of the pools and of `max_unpool`."""

import abc
import dataclasses

import jax

from cubek_jax.primitives.base import Arrays, Pass, Tangents, Type
from cubek_jax.primitives.sharding import Cuts
from pallas_kernels.problems import Array, Operands, Pool, Results, Unpool
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.geometry import Adaptive, Window
from pallas_kernels.problems.pool import ADJOINTS, Kind


class _Linear(Pass):
    """A pass that is linear in its "source", and whose operands share their batch axes and channels."""

    @property
    @abc.abstractmethod
    def rank(self) -> int:
        """The number of spatial axes."""

    @abc.abstractmethod
    def adjoint(self) -> Pass: ...

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Results, Tangents]:
        return self.bind(operands), self.bind({**operands, **tangents})

    def transpose(self, name: str, like: Type, cotangent: jax.Array, known: Arrays) -> jax.Array:
        return self.adjoint().bind({**known, "source": cotangent})["result"]

    def cuts(self, operands: Operands[Array]) -> Cuts:
        batch = len(operands["source"].shape) - self.rank - 1
        names = (*(f"batch{i}" for i in range(batch)), *[None] * self.rank, "channel")
        return Cuts.of(self.problem(operands), dict.fromkeys(operands, names), names)


@dataclasses.dataclass(frozen=True)
class PoolPass(_Linear):
    """A pool's pass, with the fields of `Pool`. "max" alone is not linear: its tangent is a "max_pick"."""

    op: str
    kind: Kind
    windows: tuple[Window | Adaptive, ...]
    keeps_taps: bool = False
    count_include_pad: bool = True
    backend: str | None = None
    selects_as_lax: bool = False

    @property
    def name(self) -> str:
        if self.kind in ADJOINTS.values():
            return f"{self.op}_grad"
        return f"{self.op}_tangent" if self.kind == "max_pick" else self.op

    @property
    def rank(self) -> int:
        return len(self.windows)

    def problem(self, operands: Operands[Array]) -> Pool:
        source, as_lax = plain(operands["source"]), self.selects_as_lax and self.kind == "max"
        return Pool(self.kind, self.windows, source, self.keeps_taps, self.count_include_pad, as_lax)

    def of_kind(self, kind: Kind, *, keeps_taps: bool = False) -> "PoolPass":
        return dataclasses.replace(self, kind=kind, keeps_taps=keeps_taps)

    def adjoint(self) -> "PoolPass":
        both_ways = ADJOINTS | {adjoint: kind for kind, adjoint in ADJOINTS.items()}
        return self.of_kind(both_ways[self.kind])

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Results, Tangents]:
        if self.kind != "max":
            return super().jvp(operands, tangents)
        results = self.of_kind("max", keeps_taps=True).bind(operands)
        return results, self.of_kind("max_pick").bind({**tangents, "taps": results["taps"]})

    def sums(self, operands: Arrays, results: Results) -> tuple[jax.Array, None] | None:
        return None if self.kind.startswith("max") else (results["result"], None)


@dataclasses.dataclass(frozen=True)
class UnpoolPass(_Linear):
    places: int
    is_adjoint: bool = False
    backend: str | None = None

    @property
    def name(self) -> str:
        return "max_unpool_grad" if self.is_adjoint else "max_unpool"

    @property
    def rank(self) -> int:
        return 1

    def problem(self, operands: Operands[Array]) -> Unpool:
        return Unpool(plain(operands["source"]), plain(operands["indices"]), self.places, self.is_adjoint)

    def adjoint(self) -> "UnpoolPass":
        return dataclasses.replace(self, is_adjoint=not self.is_adjoint)
