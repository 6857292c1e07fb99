"""A sweep over each block of a kernel's result, as soon as the block is finished and while it is in cache.

A short formula that only stores is applied sooner still, to the values that the kernel writes. Otherwise
the kernel writes its block where the sweep will store one of its own results, and the sweep replaces it
in place. Only if it stores nothing of that dtype does the block go to scratch.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.cpu.call import Call
from pallas_kernels.cpu.fusion import heads
from pallas_kernels.cpu.fusion.block import Blocks, chunk_width
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Indexer, Ref, Refs, int32
from pallas_kernels.problems import Array, Sweep
from pallas_kernels.problems.geometry import round_up

# A block must fold at least so many elements into each of its partial results, which are XLA's to merge.
_FEWEST_FOLDED = 8
# The kernel repeats a formula for each of its accumulators. A longer one would spill, and compile slowly.
_LONGEST_IN_REGISTERS = 8


def blocks_of(call: Call, sweep: Sweep) -> Blocks | None:
    """Those of the call's result, unless they are too narrow for vectors, or lie across a fold."""
    result = call.outputs["result"]
    assert result.spec.block_shape and result.spec.index_map
    block = tuple(map(int, result.spec.block_shape))  # type: ignore[arg-type]
    if _fits_registers(sweep):
        return Blocks(sweep, result.shape, block, result.spec.index_map, block[-1])
    columns = min(block[-1], result.shape[-1])
    width = chunk_width(sweep, columns, call.lanes)
    if width < min(call.lanes, sweep.shape[-1]) or round_up(columns, width) > block[-1]:
        return None
    blocks = Blocks(sweep, result.shape, block, result.spec.index_map, width)
    largest = max((blocks.partial_results[name].size for name in blocks.scratch), default=0)
    return blocks if largest * _FEWEST_FOLDED <= result.size else None


def _fits_registers(sweep: Sweep) -> bool:
    only_stores = all(sink.kind == "store" and sink.spread.is_whole for sink in sweep.sinks)
    return only_stores and sweep.work <= _LONGEST_IN_REGISTERS


@dataclasses.dataclass(frozen=True)
class _Finishing:
    """Stands for the ref of the kernel's result. Reading it gives the first of the sweep's, to prefetch."""

    blocks: Blocks
    terms: Sequence[Ref]
    results: Sequence[Ref]

    @property
    def dtype(self) -> np.dtype:
        return self.blocks.sweep.terms[0].dtype

    def __getitem__(self, entries: Indexer) -> jax.Array:
        return self.results[0][entries]

    def __setitem__(self, entries: Indexer, values: jax.Array) -> None:
        sweep = self.blocks.sweep
        varies = [term.spread.over(self.blocks.shape) for term in sweep.terms[1:]]
        for ref, result in zip(
            self.results, heads.evaluate(sweep, [values], self.terms, varies, entries), strict=True
        ):
            ref[entries] = result.astype(ref.dtype)


def with_tail(call: Call, blocks: Blocks) -> Call:
    """The call that gives the sweep's partial results in place of its "result"."""
    sweep, dtype = blocks.sweep, call.outputs["result"].dtype
    _, *terms = (f"tail.{name}" for name in sweep.operands)
    _, *blocked_terms = blocks.operands.values()
    # By the number of their value in the formula, where the kernel's own is the first.
    homes = {
        value: sink.names(i)[0]
        for i, (sink, value) in enumerate(zip(sweep.sinks, sweep.formula.results, strict=True))
        if sink.kind == "store" and sink.dtype == dtype
    }

    whole_terms = [name for name, term in zip(terms, sweep.terms[1:], strict=True) if term.spread.is_whole]
    stored = [name for name in sweep.results if name not in blocks.scratch]

    def in_registers(inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        finishing = _Finishing(blocks, [inputs[name] for name in terms], [outputs[name] for name in stored])
        upcoming = [*(inputs[name] for name in whole_terms), *finishing.results[1:]]
        call.kernel({**inputs, "upcoming": upcoming}, {**outputs, "result": finishing}, scratch)

    def in_cache(inputs: Refs, outputs: Refs, scratch: Refs) -> None:
        home = outputs[homes[min(homes)]] if homes else scratch["home"]
        swept = [*(inputs[name] for name in whole_terms), *(outputs[name] for name in stored)]
        upcoming = [ref for ref in swept if ref is not home]
        call.kernel({**inputs, "upcoming": upcoming}, {**outputs, "result": home}, scratch)
        along_grid = [pl.program_id(axis) for axis in range(len(call.grid))]
        unwritten = {name: ref for name, ref in outputs.items() if name != homes.get(0)}
        loops.when(
            _is_last(call, along_grid),
            lambda: blocks.run(along_grid, [home, *(inputs[name] for name in terms)], unwritten, scratch),
        )

    others = {name: blocked for name, blocked in call.outputs.items() if name != "result"}
    return dataclasses.replace(
        call,
        key=(call.key, sweep),
        kernel=in_registers if _fits_registers(sweep) else in_cache,
        inputs={**call.inputs, **dict(zip(terms, blocked_terms, strict=True))},
        outputs=others | blocks.partial_results,
        scratch={
            **call.scratch,
            **blocks.scratch,
            **({} if homes or _fits_registers(sweep) else {"home": Array(blocks.block, dtype)}),
        },
    )


def _is_last(call: Call, along_grid: list[jax.Array]) -> bool | jax.Array:
    """Whether a program has reached the last of its grid points, all of which write to one block."""
    sequential = range(len(call.grid) - call.sequential, len(call.grid))
    ends = [
        lax.eq(along_grid[axis], int32(call.grid[axis] - 1)) for axis in sequential if call.grid[axis] > 1
    ]
    return functools.reduce(lax.bitwise_and, ends) if ends else True
