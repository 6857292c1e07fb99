"""Operands that are computed as they are loaded. The kernel reads what it takes for a block of an array."""

import dataclasses
from collections.abc import Sequence

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.cpu.call import Blocked, Call
from pallas_kernels.language.indices import Indexer, Ref, Refs, int32
from pallas_kernels.problems import Sweep
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.sweep import Term
from pallas_kernels.support.compat import Slice


def with_head(call: Call, name: str, sweep: Sweep) -> Call:
    """The call that takes the sweep's terms in place of its input `name`, whose blocks are by element."""
    whole = plain(call.inputs[name])
    terms = {
        f"{name}.{own}": _blocked(whole, term) for own, term in zip(sweep.operands, sweep.terms, strict=True)
    }
    varies = [term.spread.over(whole.shape) for term in sweep.terms]

    def kernel(inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        computed = _Computed(sweep, [inputs[own] for own in terms], varies)
        call.kernel({**inputs, name: computed}, outputs, scratch)

    others = {own: blocked for own, blocked in call.inputs.items() if own != name}
    return dataclasses.replace(call, key=(call.key, name, sweep), kernel=kernel, inputs=others | terms)


def _blocked(whole: Blocked, term: Term) -> Blocked:
    """The blocks of `whole`, less the axes along which the term is broadcast."""
    varies, spec = term.spread.over(whole.shape), whole.spec
    assert spec.block_shape and spec.index_map

    def starts(*along_grid: jax.Array) -> Indexer:
        assert spec.index_map
        pairs = zip(spec.index_map(*along_grid), varies, strict=True)
        return tuple(start if has else int32(0) for start, has in pairs)

    block = [element if has else pl.Element(1) for element, has in zip(spec.block_shape, varies, strict=True)]
    return Blocked(term.spread.within(whole.shape), term.dtype, pl.BlockSpec(block, starts))


@dataclasses.dataclass(frozen=True)
class _Computed:
    """Stands for a ref. Like a ref's, its values outside the array mean nothing, so padding comes after."""

    sweep: Sweep
    terms: Sequence[Ref]
    varies: Sequence[Sequence[bool]]

    @property
    def arrays(self) -> list[Ref]:
        """The terms that are not broadcast."""
        return [ref for ref, term in zip(self.terms, self.sweep.terms, strict=True) if term.spread.is_whole]

    def __getitem__(self, entries: Indexer) -> jax.Array:
        return evaluate(self.sweep, [], self.terms, self.varies, entries)[0]


def evaluate(
    sweep: Sweep,
    given: Sequence[jax.Array],
    terms: Sequence[Ref],
    varies: Sequence[Sequence[bool]],
    entries: Indexer,
) -> Sequence[jax.Array]:
    """The sweep's formula at one place of a block. Its first terms are `given`, and the others are read."""
    lengths = {axis: int(entry.size) for axis, entry in enumerate(entries) if isinstance(entry, Slice)}
    shape = tuple(lengths.values())

    def read(ref: Ref, varies: Sequence[bool]) -> jax.Array:
        values = ref[tuple(entry if has else int32(0) for entry, has in zip(entries, varies, strict=True))]
        return lax.broadcast_in_dim(values, shape, [i for i, axis in enumerate(lengths) if varies[axis]])

    return sweep.formula([*given, *map(read, terms, varies)], shape)
