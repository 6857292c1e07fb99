"""A sweep as a kernel of its own: each program sweeps one block, if it can a stretch of memory.

It also runs the two passes that are sweeps already: an elementwise function, and a sum along axes.
"""

import itertools
import math
from collections.abc import Sequence

import jax
from jax.tree_util import Partial

from pallas_kernels import problems
from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.blocks import Coordinates, Span
from pallas_kernels.cpu.call import Call, Kernel, Launcher, named
from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.cpu.fusion.block import Blocks, Loops, chunk_width
from pallas_kernels.language.indices import Refs
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Elementwise, Operands, Reduction, Results, Sweep, dtypes
from pallas_kernels.problems.epilogue import Epilogue, finish
from pallas_kernels.problems.formula import Formula
from pallas_kernels.problems.geometry import MAX_AXIS, cdiv, round_up
from pallas_kernels.problems.strided import Shape, Strided
from pallas_kernels.problems.sweep import Output, Term
from pallas_kernels.support import jaxprs

Swept = Sweep | Elementwise | Reduction

# A page of f32, so that a row's lanes add few terms each, and a block of wide rows still holds many.
_MOST_COLUMNS = 1024
# Its values stay in L2 for a second round, and its partial results are few beside them.
_BLOCK_ELEMENTS = 1 << 15
# So many elements take a few microseconds in any kernel, so they all share the plainest.
_SMALL = 1 << 13
# A block adds up so many rows within the error that `language/summation.py` allows.
_MOST_REDUCED_ROWS = 2048


def lacking(*functions: Epilogue | None) -> str | None:
    """A primitive in these that the compiler does not translate, if there is one."""

    def takes(equation: jaxprs.Equation) -> bool:
        return set(jaxprs.dtypes(equation)) <= dtypes.IN_KERNELS

    return next(filter(None, (function.lacking("cpu", takes) for function in functions if function)), None)


def plan(problem: Swept, blueprint: Blueprint | None, device: Cpu) -> Plan:
    blocks = _blocks(problem, device)
    left_to_xla = lacking(problem.function) if isinstance(problem, Elementwise) else None
    return Plan(problem, "cpu", grid=tuple(map(cdiv, blocks.shape, blocks.block)), left_to_xla=left_to_xla)


def cost(problem: Swept, plan: Plan, device: Cpu) -> float:
    arithmetic = _cycles(_as_sweep(problem), device)
    return speeds.streaming(problems.nbytes(problem), arithmetic, math.prod(plan.grid), device.cores)


def launch(problem: Swept, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    if isinstance(problem, Elementwise) and plan.left_to_xla:
        return problem.apply(operands)
    return run(plan.op, problem, operands, launcher)


def run(name: str, problem: Swept, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    blocks = _blocks(problem, launcher.device)
    sweep, axes = blocks.sweep, [along.terms[0][0] for along in blocks.spans]
    kernel = Kernel(
        Partial(_kernel, blocks.loops, blocks.spans, sweep.names),
        named(*axes),
        tuple(map(Dynamic, map(cdiv, blocks.shape, blocks.block))),
        blocks.operands,
        blocks.partial_results,
        _lanes(sweep, launcher.device),
        blocks.scratch,
        placed=blocks.placed(),
    )
    terms = {term: operands[own] for term, own in zip(sweep.operands, problem.operands, strict=True)}
    results = blocks.merged(launcher(Call(name, kernel, cycles=_cycles(sweep, launcher.device)), terms))
    if isinstance(problem, Sweep):
        return results
    (result,) = results.values()
    return finish(problem.outputs, result) if isinstance(problem, Reduction) else {"result": result}


def _kernel(
    sweep: Loops,
    spans: Sequence[Span],
    terms: Sequence[str],
    coordinates: Coordinates,
    inputs: Refs,
    outputs: Refs,
    scratch: Refs,
) -> None:
    sweep.run(
        [along.extent(coordinates) for along in spans], [inputs[name] for name in terms], outputs, scratch
    )


def _as_sweep(problem: Swept) -> Sweep:
    if isinstance(problem, Sweep):
        return problem
    if isinstance(problem, Elementwise):
        whole = Strided.whole(problem.result.size)
        terms = tuple(Term.of(array.dtype, whole) for array in problem.arrays)
        return Sweep(problem.formula, terms, (Output("store", problem.dtype, whole),))
    source, kept = problem.source, [not is_summed for is_summed in problem.summed]
    output = Output("sum", problem.accumulator, Strided.broadcast(source.shape, kept))
    return Sweep(Formula((), (0,)), (Term.of(source.dtype, Strided.whole(source.size)),), (output,))


def _shape(problem: Swept) -> Shape:
    """The shape to sweep: as few axes as there can be, unless one would be too long for an int32 index."""
    if isinstance(problem, Sweep):
        return problem.shape
    sizes = problem.result.shape if isinstance(problem, Elementwise) else problem.source.shape
    summed = problem.summed if isinstance(problem, Reduction) else [False] * len(sizes)
    axes, shape = [axis for axis in zip(sizes, summed, strict=True) if axis[0] > 1], []
    for _, alike in itertools.groupby(reversed(axes), key=lambda axis: axis[1]):
        shape.append(1)
        for size, _ in alike:
            shape[-1:] = [shape[-1] * size] if shape[-1] * size <= MAX_AXIS else [shape[-1], size]
    return tuple(reversed(shape)) or (1,)


def _cycles(sweep: Sweep, device: Cpu) -> float:
    """The cycles of the sweep's arithmetic, on one core."""
    return sweep.size / _lanes(sweep, device) * sweep.work / speeds.OPERATIONS_PER_CYCLE


def _lanes(sweep: Sweep, device: Cpu) -> int:
    return device.lanes(dtypes.accumulator(*(array.dtype for array in problems.arrays_of(sweep))))


def _blocks(problem: Swept, device: Cpu) -> Blocks:
    sweep, shape = _as_sweep(problem), _shape(problem)
    *outer, columns = shape
    lanes, is_reduced = _lanes(sweep, device), any(output.kind != "store" for output in sweep.sinks)
    elements = _BLOCK_ELEMENTS
    if not isinstance(problem, Reduction):  # An op's sums have the same bits on any number of cores.
        elements = min(elements, speeds.bytes_per_program(4 * sweep.size, device) // 4)  # As if of f32.
    is_small = sweep.size <= _SMALL
    width = lanes if is_small else chunk_width(sweep, columns, lanes)
    block = [round_up(cdiv(columns, cdiv(columns, _MOST_COLUMNS if is_reduced else elements)), width)]
    elements = min(elements, _MOST_REDUCED_ROWS * block[0]) if is_reduced else elements
    for size in reversed(outer):
        room = max(elements // math.prod(block), 1)
        block.insert(0, cdiv(size, cdiv(size, room)))
    spans = [
        Span.tiled(Dynamic(size), Dynamic(length), f"axis{i}")
        for i, (size, length) in enumerate(zip(shape, block, strict=True))
    ]
    if columns < 2 * lanes and not is_small:
        spans[-1] = Span.tiled(columns, columns, "columns")
    else:
        spans[-1] = spans[-1]._replace(overhangs=is_small or columns % width != 0)
    return Blocks(sweep, tuple(spans), width)
