"""What follows the sum of a product: the bias, the epilogue and the cast.

They run inside the kernel, with two exceptions that XLA finishes in one fused pass: partial sums of a split
K, and an epilogue with an operation that Mosaic GPU does not lower.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from pallas_kernels import compat
from pallas_kernels.contraction import Contraction
from pallas_kernels.hopper.lanes import Lanes, widened
from pallas_kernels.hopper.operands import Operand, Point, Refs
from pallas_kernels.problems import Product

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call"}
_IDENTITIES = {"copy", "stop_gradient"}
_LOWERED = set(
    """abs add and convert_element_type cos div eq erf exp exp2 ge gt integer_pow le log logistic lt max min
    mul ne neg not or rsqrt select_n sin sqrt square sub tanh xor""".split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Ending:
    problem: Product
    c: Contraction
    splits: int

    @functools.cached_property
    def _epilogue(self) -> Any:
        epilogue = self.problem.epilogue or (lambda sums: sums)
        return jax.make_jaxpr(epilogue)(jax.ShapeDtypeStruct((), self.problem.finishing))

    @functools.cached_property
    def left_to_xla(self) -> str | None:
        """What the kernel leaves undone, if anything."""
        if self.splits > 1:
            return "XLA adds the partial sums"
        if unlowered := [eqn for eqn in _equations(self._epilogue) if not _lowers(eqn)]:
            return f"XLA applies the epilogue, for its '{unlowered[0].primitive.name}'"
        is_float = [
            jnp.issubdtype(x.dtype, jnp.floating) for x in (*self._epilogue.out_avals, self.problem.result)
        ]
        return "XLA converts the result to integers" if is_float[0] > is_float[1] else None

    @property
    def dtypes(self) -> tuple[np.dtype, ...]:
        """Those of the kernel's outputs."""
        if self.splits > 1:
            return (self.problem.accumulator,)
        return (self.problem.finishing,) if self.left_to_xla else tuple(r.dtype for r in self.problem.results)

    def bias(self, lanes: Lanes, ref: Any, point: Point, extents: Mapping[str, int]) -> jax.Array | None:
        """The bias that the kernel adds at `point`, whose vectors run along n."""
        if ref is None or self.splits > 1:
            return None
        values = Operand(self.c.bias, ref.dtype).load(
            lanes, Refs(ref), point, extents, (self.c.n, lanes.width)
        )
        return values.astype(self.problem.finishing)

    def in_kernel(self, lanes: Lanes, sums: jax.Array, bias: jax.Array | None) -> list[jax.Array]:
        if self.splits > 1:
            return [sums]
        sums = sums.astype(self.problem.finishing)
        sums = sums if bias is None else sums + bias
        if self.left_to_xla:
            return [sums]
        (result,) = _apply(self._epilogue, lanes, [sums])
        return [result.astype(widened(self.dtypes[0])), sums][: len(self.dtypes)]

    def after(self, outputs: Sequence[jax.Array], bias: jax.Array | None) -> list[jax.Array]:
        """The problem's results, from the kernel's outputs."""
        problem = self.problem
        if self.splits == 1:
            results = [output.reshape(problem.result.shape) for output in outputs]
            return problem.finish(results[0]) if self.left_to_xla else results
        sums = outputs[0].reshape(self.splits, *problem.result.shape).sum(0, problem.accumulator)
        sums = sums.astype(problem.finishing)
        if bias is not None:
            sums += jnp.expand_dims(bias, range(-problem.form.rank, -1)).astype(sums.dtype)
        return problem.finish(sums)


def _called(eqn: Any) -> Any:
    return (eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]) if eqn.primitive.name in _CALLS else None


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield from _equations(inner) if (inner := _called(eqn)) else [eqn]


def _lowers(eqn: Any) -> bool:
    name, dtypes = eqn.primitive.name, [atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)]
    if name not in _LOWERED | _IDENTITIES or not set(dtypes) <= set(
        map(np.dtype, ("float32", "int32", "bool"))
    ):
        return False
    if name == "convert_element_type":
        return dtypes[1] in (dtypes[0], np.float32)
    if name == "select_n":
        return dtypes[0] == np.bool_
    # XLA defines an integer division by zero, and LLVM does not.
    return eqn.params.get("y", 2) > 1 and (name != "div" or dtypes[0] == np.float32)


def _apply(closed: Any, lanes: Lanes, arguments: Sequence[jax.Array]) -> list[jax.Array]:
    """A function of scalars on whole arrays, with its calls inlined: Mosaic lowers no custom derivative."""
    jaxpr, constants = compat.open_jaxpr(closed)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *arguments), strict=True))

    def read(atom: Any) -> jax.Array:
        return lanes.full(atom.val if isinstance(atom, core.Literal) else values[atom], atom.aval.dtype)

    for eqn in jaxpr.eqns:
        results = list(map(read, eqn.invars))
        if inner := _called(eqn):
            results = _apply(inner, lanes, results)
        elif eqn.primitive.name not in _IDENTITIES:
            results = [eqn.primitive.bind(*results, **eqn.params)]
        values |= zip(eqn.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))
