"""Operands that are computed as they are loaded. The kernel reads what it takes for a block of an array."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import lax
from jax.tree_util import Partial

from pallas_kernels.cpu.blocks import Coordinates
from pallas_kernels.cpu.call import Kernel
from pallas_kernels.cpu.fusion import factors
from pallas_kernels.cpu.fusion.block import Varies, blocked_term, varying
from pallas_kernels.language.indices import Indexer, Ref, Refs, int32
from pallas_kernels.problems import Sweep
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.formula import Formula
from pallas_kernels.support.compat.private import Slice


def with_prologue(kernel: Kernel, name: str, sweep: Sweep) -> Kernel:
    """The kernel that takes the sweep's terms in place of its input `name`."""
    whole, names = plain(kernel.inputs[name]), [f"{name}.{own}" for own in sweep.names]
    varies = [varying(term.view, whole.shape) for term in sweep.terms]
    inputs = {own: blocked for own, blocked in kernel.inputs.items() if own != name}
    inputs |= {own: blocked_term(term, whole.spans) for own, term in zip(names, sweep.terms, strict=True)}
    are_whole = [term.view.is_whole for term in sweep.terms]
    computed = Computed(factors.dynamic(sweep.formula), names, varies, are_whole)
    return kernel._replace(body=Partial(_body, kernel.body, name, computed), inputs=inputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Computed:
    """Stands for a ref, and evaluates a prologue at each read.

    Like a ref's, its values outside the array mean nothing, so padding comes after.
    Before the kernel is traced, `terms` has the names of the refs.
    """

    formula: Formula
    terms: Sequence[Ref]
    varies: Sequence[Varies]
    are_whole: Sequence[bool]

    @property
    def arrays(self) -> list[Ref]:
        """The terms that are not broadcast."""
        return [ref for ref, is_whole in zip(self.terms, self.are_whole, strict=True) if is_whole]

    def __getitem__(self, entries: Indexer) -> jax.Array:
        return evaluate(self.formula, [], self.terms, self.varies, entries)[0]


def _body(
    inner: Partial,
    name: str,
    prologue: Computed,
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    computed = dataclasses.replace(prologue, terms=[inputs[own] for own in prologue.terms])
    inner(coordinates, {**inputs, name: computed}, outputs, scratch)


def evaluate(
    formula: Formula,
    given: Sequence[jax.Array],
    terms: Sequence[Ref],
    varies: Sequence[Varies],
    entries: Indexer,
) -> Sequence[jax.Array]:
    """The formula at one place of a block. Its first terms are `given`, and the others are read."""
    lengths = {axis: int(entry.size) for axis, entry in enumerate(entries) if isinstance(entry, Slice)}
    shape = given[0].shape if given else tuple(lengths.values())

    def read(ref: Ref, varies: Varies) -> jax.Array:
        values = ref[tuple(entry if has else int32(0) for entry, has in zip(entries, varies, strict=True))]
        return lax.broadcast_in_dim(values, shape, [i for i, axis in enumerate(lengths) if varies[axis]])

    return formula([*given, *map(read, terms, varies)], shape)
