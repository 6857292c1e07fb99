"""Puts an epilogue on any kernel that writes a "result". The kernel itself knows nothing of it.

In registers: the kernel's ref is a stand-in, which evaluates the formula on whatever is written to it. That
serves an op's own epilogue, and a short fused one that only stores.

In cache: a sweep runs over each block as soon as it is finished. The kernel writes its block where the sweep
will store one of its own results, and the sweep replaces it in place. Only if it stores nothing of that dtype
does the block go to scratch.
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

from pallas_kernels.cpu.blocks import Blocked, Coordinates, Span
from pallas_kernels.cpu.call import Kernel
from pallas_kernels.cpu.dynamic import subroutine, value
from pallas_kernels.cpu.fusion import prologues
from pallas_kernels.cpu.fusion.block import Blocks, Loops, Varies
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Index, Indexer, Ref, Refs, int32, is_known
from pallas_kernels.problems import Sweep
from pallas_kernels.problems.epilogue import Output, formula_of
from pallas_kernels.problems.formula import Formula
from pallas_kernels.problems.geometry import round_up

# A block must reduce at least so many elements to each of its partial results, which XLA merges.
_FEWEST_REDUCED = 8
# A longer formula runs faster in loops of its own, where its constants stay in registers.
_LONGEST_IN_REGISTERS = 8


def with_outputs(kernel: Kernel, outputs: tuple[Output, ...]) -> Kernel:
    """The kernel that stores an op's outputs in place of its sums, which it must cast to the ref's dtype."""
    sums, body = kernel.outputs["result"], kernel.body
    if outputs[1:] or outputs[0].epilogue:
        names = [output.name for output in outputs]
        body = Partial(
            _in_registers, body, _Finishing(formula_of(outputs, sums.dtype), sums.dtype, names), []
        )
    return kernel._replace(
        body=body, outputs={each.name: Blocked(sums.spans, each.dtype) for each in outputs}
    )


def blocks_of(kernel: Kernel, sweep: Sweep) -> Blocks | None:
    """The sweep in the blocks of the kernel's result, unless they are too narrow, or cut a reduction up."""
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
    """An epilogue that runs in cache, with the names of its refs.

    Attributes:
      terms: the arrays that the formula reads, beside the kernel's own result.
      upcoming: the terms that are as large as the result.
      stored: the results that are no reductions.
    """

    loops: Loops
    spans: Sequence[Span]
    terms: Sequence[str]
    upcoming: Sequence[str]
    stored: Sequence[str]


def with_epilogue(kernel: Kernel, blocks: Blocks) -> Kernel:
    """The kernel that gives the sweep's partial results in place of its "result"."""
    sweep, dtype = blocks.sweep, kernel.outputs["result"].dtype
    _, *named = ((f"epilogue.{name}", blocked) for name, blocked in blocks.operands.items())
    terms, scratch = dict(named), blocks.scratch
    whole = [name for name, term in zip(terms, sweep.terms[1:], strict=True) if term.view.is_whole]
    stored = [name for name in blocks.partial_results if name not in scratch]
    if _fits_registers(sweep):
        finishing = _Finishing(blocks.loops.formula, dtype, stored, list(terms), blocks.loops.terms[1:])
        body = Partial(_in_registers, kernel.body, finishing, whole)
    else:
        epilogue = _Epilogue(blocks.loops, blocks.spans, list(terms), whole, stored)
        # By the number of their value in the formula, where the kernel's own is the first.
        homes = {
            number: output.names(i)[0]
            for i, (output, number) in enumerate(zip(sweep.sinks, sweep.formula.results, strict=True))
            if output.kind == "store" and output.dtype == dtype
        }
        scratch |= {} if homes else {"home": blocks.one_block(dtype, (True,) * len(blocks.spans))}
        ends = list(enumerate(kernel.grid))[len(kernel.grid) - kernel.sequential :]
        body = Partial(
            _in_cache,
            kernel.body,
            epilogue,
            homes.get(0, next(iter(homes.values()))) if homes else "home",
            0 in homes,
            ends,
        )
    others = {name: blocked for name, blocked in kernel.outputs.items() if name != "result"}
    return kernel._replace(
        body=body,
        inputs={**kernel.inputs, **terms},
        outputs=others | blocks.partial_results,
        scratch={**kernel.scratch, **scratch},
        placed=blocks.placed("epilogue."),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Finishing:
    """Stands for the ref of a kernel's result, of `dtype`. A read gives the first of `results`, to prefetch.

    Before the kernel is traced, `results` and `terms` have the names of the refs.
    """

    formula: Formula
    dtype: np.dtype
    results: Sequence[Ref]
    terms: Sequence[Ref] = ()
    varies: Sequence[Varies] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.results[0].shape

    def __getitem__(self, entries: Indexer) -> jax.Array:
        return self.results[0][entries]

    def __setitem__(self, entries: Indexer, values: jax.Array) -> None:
        results = prologues.evaluate(self.formula, [values], self.terms, self.varies, entries)
        for ref, result in zip(self.results, results, strict=True):
            ref[entries] = lax.convert_element_type(result, ref.dtype)


def _in_registers(
    inner: Partial,
    named: _Finishing,
    whole: Sequence[str],
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    """Runs the kernel on a stand-in. It is told to prefetch the `whole` terms, and the other results."""
    results = [outputs[name] for name in named.results]
    finishing = dataclasses.replace(named, results=results, terms=[inputs[name] for name in named.terms])
    upcoming = [*inputs.get("upcoming", ()), *(inputs[name] for name in whole), *results[1:]]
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
    """Runs the kernel into the block `home`, and sweeps that after the last step on the axes in `ends`.

    `is_kept` is whether the kernel's own result is one of the sweep's.
    """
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
