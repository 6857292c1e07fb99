"""A sweep over each block of a kernel's result, as soon as the block is finished and while it is in cache.

A short formula that only stores is applied sooner still, to the values that the kernel writes. Otherwise
the kernel writes its block where the sweep will store one of its own results, and the sweep replaces it
in place. Only if it stores nothing of that dtype does the block go to scratch.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.tree_util import Partial

from pallas_kernels.cpu.blocks import Coordinates, Span
from pallas_kernels.cpu.call import Kernel
from pallas_kernels.cpu.dynamic import subroutine, value
from pallas_kernels.cpu.fusion import prologues
from pallas_kernels.cpu.fusion.block import Blocks, Loops
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Indexer, Ref, Refs, int32, is_known
from pallas_kernels.problems import Sweep
from pallas_kernels.problems.geometry import round_up

# A block must reduce at least so many elements to each of its partial results, which XLA merges.
_FEWEST_REDUCED = 8
# A longer formula runs faster in loops of its own, where its constants stay in registers.
_LONGEST_IN_REGISTERS = 8


def blocks_of(kernel: Kernel, sweep: Sweep) -> Blocks | None:
    """Those of the kernel's result, unless they are too narrow for vectors, or lie across a reduction."""
    result = kernel.outputs["result"]
    *outer, last = result.spans
    assert last.length is not None
    size, length = value(last.size), value(last.length)
    if _fits_registers(sweep):
        return Blocks(sweep, result.spans, kernel.lanes)
    columns = min(length, size)
    # Two vectors divide most blocks, so that like layers have one kernel.
    widths = [2 * kernel.lanes, 3 * kernel.lanes, min(kernel.lanes, columns)]
    width = next((width for width in widths if round_up(columns, width) <= length), 0)
    if width < min(kernel.lanes, sweep.shape[-1]):
        return None
    last = last._replace(overhangs=last.overhangs or size % width != 0)
    blocks = Blocks(sweep, (*outer, last), width)
    largest = max((blocks.partial_results[name].size for name in blocks.scratch), default=0)
    return blocks if largest * _FEWEST_REDUCED <= result.size else None


def _fits_registers(sweep: Sweep) -> bool:
    only_stores = all(output.kind == "store" and output.broadcast.is_whole for output in sweep.sinks)
    return only_stores and sweep.work <= _LONGEST_IN_REGISTERS


class _Epilogue(NamedTuple):
    """The names of an epilogue's refs.

    Attributes:
      dtype: that of the kernel's own result.
      terms: the others that the formula reads.
      upcoming: those as large as the result.
      stored: the results that are no reductions.
    """

    loops: Loops
    spans: Sequence[Span]
    dtype: np.dtype
    terms: Sequence[str]
    upcoming: Sequence[str]
    stored: Sequence[str]


def with_epilogue(kernel: Kernel, blocks: Blocks) -> Kernel:
    """The kernel that gives the sweep's partial results in place of its "result"."""
    sweep, dtype = blocks.sweep, kernel.outputs["result"].dtype
    _, *named = ((f"epilogue.{name}", blocked) for name, blocked in blocks.operands.items())
    terms, scratch = dict(named), blocks.scratch
    whole = [name for name, term in zip(terms, sweep.terms[1:], strict=True) if term.broadcast.is_whole]
    epilogue = _Epilogue(
        blocks.loops,
        blocks.spans,
        dtype,
        list(terms),
        whole,
        [name for name in sweep.results if name not in scratch],
    )
    if _fits_registers(sweep):
        body = Partial(_in_registers, kernel.body, epilogue)
    else:
        # By the number of their value in the formula, where the kernel's own is the first.
        homes = {
            number: output.names(i)[0]
            for i, (output, number) in enumerate(zip(sweep.sinks, sweep.formula.results, strict=True))
            if output.kind == "store" and output.dtype == dtype
        }
        scratch |= {} if homes else {"home": blocks.one_block(dtype, (True,) * len(blocks.spans))}
        ends = list(enumerate(kernel.grid))[len(kernel.grid) - kernel.sequential :]
        body = Partial(
            _in_cache, kernel.body, epilogue, homes[min(homes)] if homes else "home", 0 in homes, ends
        )
    others = {name: blocked for name, blocked in kernel.outputs.items() if name != "result"}
    return kernel._replace(
        body=body,
        inputs={**kernel.inputs, **terms},
        outputs=others | blocks.partial_results,
        scratch={**kernel.scratch, **scratch},
    )


@dataclasses.dataclass(frozen=True)
class _Finishing:
    """Stands for the ref of the kernel's result. Reading it gives the first of the sweep's, to prefetch."""

    loops: Loops
    dtype: np.dtype
    terms: Sequence[Ref]
    results: Sequence[Ref]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    def __getitem__(self, entries: Indexer) -> jax.Array:
        return self.results[0][entries]

    def __setitem__(self, entries: Indexer, values: jax.Array) -> None:
        results = prologues.evaluate(self.loops.formula, [values], self.terms, self.loops.terms[1:], entries)
        for ref, result in zip(self.results, results, strict=True):
            ref[entries] = lax.convert_element_type(result, ref.dtype)


def _in_registers(
    inner: Partial, epilogue: _Epilogue, coordinates: Coordinates, inputs: Refs, outputs: Refs, scratch: Refs
) -> None:
    results = [outputs[name] for name in epilogue.stored]
    finishing = _Finishing(epilogue.loops, epilogue.dtype, [inputs[name] for name in epilogue.terms], results)
    upcoming = [*(inputs[name] for name in epilogue.upcoming), *results[1:]]
    inner(coordinates, {**inputs, "upcoming": upcoming}, {**outputs, "result": finishing}, scratch)


def _in_cache(
    inner: Partial,
    epilogue: _Epilogue,
    home: str,
    is_kept: bool,
    ends: Sequence[tuple[int, Index]],
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    """`is_kept` is whether the kernel's own result is one of the sweep's. `ends` has the sequential axes."""
    block = {**scratch, **outputs}[home]
    upcoming = [
        *(inputs[name] for name in epilogue.upcoming),
        *(outputs[name] for name in epilogue.stored if name != home),
    ]
    inner(coordinates, {**inputs, "upcoming": upcoming}, {**outputs, "result": block}, scratch)
    reductions = {
        name: scratch[name]
        for output in epilogue.loops.outputs
        if output.kind != "store"
        for name in output.names
    }
    results = {
        name: outputs[name] for name in (*epilogue.stored, *reductions) if not (is_kept and name == home)
    }
    terms = [block, *(inputs[name] for name in epilogue.terms)]
    # All the grid points of a program write to one block.
    are_last = [lax.eq(pl.program_id(axis), int32(end - 1)) for axis, end in ends if not is_known(end, 1)]
    loops.when(
        functools.reduce(lax.bitwise_and, are_last) if are_last else True,
        lambda: _sweep(
            epilogue.loops,
            [along.extent(coordinates) for along in epilogue.spans],
            terms,
            results,
            reductions,
        ),
    )


_sweep = subroutine(Loops.run)
