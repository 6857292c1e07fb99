"""Turns a traced `pallas_call` into an LLVM module.

A program is one point of the parallel grid axes; it loops over the sequential ones. The module exports
`handler`, which takes XLA's call frame and hands the programs to the runtime's `launch`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.errors import CompileError
from pallas_kernels.native import amx, halves, memory, prefetching, subroutines, tiles, translate, values
from pallas_kernels.native.affine import Affine
from pallas_kernels.native.ir import ATTRIBUTES, Builder, Vec
from pallas_kernels.native.memory import Ref
from pallas_kernels.native.sizes import BOUND, Results
from pallas_kernels.native.subroutines import Argument, Subroutine
from pallas_kernels.native.targets import Target
from pallas_kernels.native.values import I32, Value
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.support import jaxprs

# The parameters of a `pallas_call` equation, whose classes are private to JAX.
Parameters = dict[str, Any]

# A prime above any number of programs, so that multiplying by it permutes them.
_SHUFFLE = 2**61 - 1
_NO_SIZES = Vec("null", "ptr")

_unravellers: dict[Hashable, Subroutine] = {}


class Options(NamedTuple):
    """The options of one translation. `lower` and `Settings` explain them."""

    lanes: int
    target: Target
    checked: bool
    trusted: bool
    cycles: float | None
    edges_apart: bool
    slots: Sequence[int] | None
    views: Mapping[int, Sequence[int | None]]
    results: Results


class _Shapes:
    """A call's shapes within one function. Each `BOUND` is loaded from `sizes` when it is first needed."""

    def __init__(self, builder: Builder, call: Parameters, slots: Sequence[int] | None, sizes: Vec) -> None:
        self.size = functools.cache(functools.partial(_loaded, builder, sizes))
        remaining: Iterator[int] = iter(slots or ())

        def extents(shape: Sequence[int]) -> Callable[[], list[Value]]:
            own = [next(remaining) if slots is not None and size == BOUND else None for size in shape]
            return lambda: [
                values.constant(builder, np.array(size, I32)) if slot is None else self.size(slot)
                for size, slot in zip(shape, own, strict=True)
            ]

        def limits(shape: Sequence[int]) -> Callable[[], list[Affine]]:
            own = extents(shape)
            return lambda: [extent.index(builder) for extent in own()]

        mappings = call["grid_mapping"].block_mappings
        self.grid, self.arrays, self.blocks = extents(call["grid_mapping"].grid)(), [], []
        for mapping in mappings:
            self.arrays.append(limits(mapping.array_aval.shape))
            self.blocks.append(limits([getattr(dim, "block_size", 1) for dim in mapping.block_shape]))
        scratch = jaxprs.avals(call["jaxpr"].invars[len(mappings) :])
        self.avals = [mapping.array_aval for mapping in mappings] + scratch
        self.arrays += [limits(aval.shape) for aval in scratch]

    def points(self, builder: Builder, axes: Sequence[int]) -> Affine:
        return math.prod((self.grid[axis].index(builder) for axis in axes), start=Affine(1))

    def scratch_starts(self, builder: Builder) -> list[Vec]:
        """The byte offset of each scratch array, each on a cache line, and then their end."""
        starts = [Vec("0", "i64")]
        for aval, shape in list(zip(self.avals, self.arrays, strict=True))[len(self.blocks) :]:
            nbytes = math.prod(shape(), start=Affine(aval.dtype.itemsize)) + (CACHE_LINE - 1)
            lines = builder.binary("and", nbytes.emit(builder), -CACHE_LINE)
            starts.append(builder.binary("add", starts[-1], lines))
        return starts


def _loaded(builder: Builder, sizes: Vec, slot: int) -> Value:
    address = builder.at_entry(f"getelementptr i32, {sizes}, i64 {slot}", "ptr")
    vec = builder.at_entry(f"load i32, {address}, !invariant.load !{{}}", "i32")
    return Value(I32, (), [vec], affine=Affine.unknown(vec))


def module(call: Parameters, semantics: Sequence[str], options: Options) -> tuple[str, dict[str, str]]:
    """The IR of the kernel's module, and by name that of each subroutine that it calls."""
    if not options.target.is_supported:
        raise CompileError(
            "kernels are compiled for x86-64 and aarch64 on POSIX systems, not for "
            f"{options.target.triple}; pass backend='xla'"
        )
    _check_supported(call, semantics)
    parallel = [axis for axis, kind in enumerate(semantics) if kind == "parallel"]
    has_f16 = halves.has_f16_instructions(options.target)
    body, program, handler = (Builder(options.lanes, options.target, has_f16) for _ in range(3))
    _body(body, call, parallel, options)
    _program(program, call, parallel, options)
    _handler(handler, call, parallel, options)
    pointers = "".join(f"ptr noalias %p{i}, " for i in range(len(call["jaxpr"].invars)))
    lines = [
        *(body.globals | program.globals | handler.globals).values(),
        f"define internal ptr @body({pointers}ptr noalias %sizes, i64 %index, i64 %previous)",
        f"    noinline {ATTRIBUTES} {{",
        *body.lines,
        "}",
        "define internal ptr @program(ptr %buffers, ptr %scratch, i64 %index, i64 %previous) nounwind {",
        *program.lines,
        "}",
        "define ptr @handler(ptr %frame) nounwind {",
        *handler.lines,
        "}",
    ]
    return "\n".join(lines), body.subroutines


def _handler(builder: Builder, call: Parameters, parallel: Sequence[int], options: Options) -> None:
    """Hands the programs to the runtime."""
    frame = Vec("%frame", "ptr")
    shapes = _Shapes(
        builder, call, options.slots, _NO_SIZES if options.slots is None else _first_operand(builder, frame)
    )
    programs = shapes.points(builder, parallel).emit(builder)
    if options.checked:
        workers = programs
    elif options.slots is not None:
        workers = shapes.size(0).index(builder).emit(builder)
    else:
        nbytes = sum(aval.size * aval.dtype.itemsize for aval in shapes.avals[: len(shapes.blocks)])
        cost = call["cost_estimate"] or pl.CostEstimate(0, 0, nbytes)
        workers = Vec(
            str(options.target.device.workers(cost.bytes_accessed, cost.flops, options.cycles)), "i64"
        )
    counts = programs, builder.intrinsic("smin", workers, programs), shapes.scratch_starts(builder)[-1]
    poisons = options.checked and not options.results.aliased
    launch = builder.call(
        "launch", "ptr", frame, Vec("@program", "ptr"), *counts, Vec(str(int(poisons)), "i1")
    )
    builder.do(f"ret {builder.effect(launch, 'ptr')}")


def _first_operand(builder: Builder, frame: Vec) -> Vec:
    """The address of the first operand's data. `runtime.ll` names the fields on the way."""
    start = "{ i64, ptr, ptr, ptr, i32, { i64, ptr, i64, ptr, ptr } }"
    address = builder.at_entry(f"getelementptr {start}, {frame}, i32 0, i32 5, i32 4", "ptr")
    for step in (
        "load ptr, {}",
        "load ptr, {}",
        "getelementptr {{ i64, ptr, i32, ptr }}, {}, i32 0, i32 3",
        "load ptr, {}",
    ):
        address = builder.at_entry(step.format(address), "ptr")
    return address


def _program(builder: Builder, call: Parameters, parallel: Sequence[int], options: Options) -> None:
    """Finds the arrays and the scratch of one program, and runs its body."""
    sizes = _NO_SIZES if options.slots is None else builder.at_entry("load ptr, ptr %buffers", "ptr")
    shapes = _Shapes(builder, call, options.slots, sizes)
    *starts, end = shapes.scratch_starts(builder)
    first, inputs = options.slots is not None, call["grid_mapping"].num_inputs
    outputs = (inputs + options.results.aliased + number for number in options.results.numbers)
    numbers = [first + number for number in (*range(inputs), *outputs)]
    slots = [builder.pure(f"getelementptr ptr, ptr %buffers, i64 {number}", "ptr") for number in numbers]
    arguments = [builder.effect(f"load ptr, {slot}", "ptr") for slot in slots]
    arguments += [builder.pure(f"getelementptr i8, ptr %scratch, {start}", "ptr") for start in starts]
    index, previous = Vec("%index", "i64"), Vec("%previous", "i64")
    if options.checked:
        programs = shapes.points(builder, parallel).emit(builder)
        is_kept = _poison_scratch(builder, call, previous, end)
        index = _shuffled(builder, index, programs)
        previous = builder.select(is_kept, _shuffled(builder, previous, programs), Vec("-1", "i64"))
    listed = ", ".join(map(str, [*arguments, sizes, index, previous]))
    uses_amx = options.target.has_amx and _has(call, *tiles.PRIMITIVES)
    with amx.configured(builder) if uses_amx else contextlib.nullcontext():
        error = builder.effect(f"call ptr @body({listed})", "ptr")
    builder.do(f"ret {error}")


def _check_supported(call: Parameters, semantics: Sequence[str]) -> None:
    mapping = call["grid_mapping"]
    if mapping.num_dynamic_grid_bounds or mapping.num_index_operands or call["input_output_aliases"]:
        raise CompileError("dynamic grids, scalar prefetch and aliased outputs are not supported")
    if len(semantics) != len(mapping.grid) or not set(semantics) <= {"parallel", "sequential"}:
        raise CompileError(
            f"declare each axis of the grid {mapping.grid} parallel or sequential: {semantics}"
        )
    for shape in [mapping.grid, *(block.array_aval.shape for block in mapping.block_mappings)]:
        if max(shape, default=0) >= 2**31:
            raise CompileError(f"indices are int32, so every axis must be shorter than 2^31, unlike {shape}")


def _has(call: Parameters, *primitives: str) -> bool:
    return any(equation.primitive.name in primitives for equation in jaxprs.walk(call["jaxpr"]))


def _poison_scratch(builder: Builder, call: Parameters, previous: Vec, nbytes: Vec) -> Vec:
    """Fills scratch with NaN, and says if it was kept instead: every other time, if the kernel asks."""
    is_even = builder.binary("icmp eq", builder.binary("and", previous, 1), 0)
    is_kept = builder.binary("and", is_even, int(_has(call, "follows")))
    length = builder.select(is_kept, Vec("0", "i64"), nbytes)
    builder.do(builder.call("memset", "ptr", Vec("%scratch", "ptr"), Vec("255", "i32"), length))
    return is_kept


def _shuffled(builder: Builder, index: Vec, programs: Vec) -> Vec:
    """A permutation of the program index that runs backwards, in large steps.

    The last program falls a quarter of the way along, where no thread starts or ends.
    """
    step = builder.binary("urem", Vec(str(_SHUFFLE), "i64"), programs)
    index = builder.binary("add", index, builder.binary("sub", programs, builder.binary("lshr", programs, 2)))
    scaled = builder.binary("urem", builder.binary("mul", index, step), programs)
    return builder.binary("sub", builder.binary("sub", programs, 1), scaled)


def _body(builder: Builder, call: Parameters, parallel: list[int], options: Options) -> None:
    shapes, mappings = (
        _Shapes(builder, call, options.slots, Vec("%sizes", "ptr")),
        call["grid_mapping"].block_mappings,
    )
    grid, checks = shapes.grid, options.checked or not options.trusted
    sequential = [axis for axis in range(len(grid)) if axis not in parallel]
    refs = [
        Ref.whole(
            aval, sizes(), Vec(f"%p{i}", "ptr"), options.checked, checks, i < call["grid_mapping"].num_inputs
        )
        for i, (aval, sizes) in enumerate(zip(shapes.avals, shapes.arrays, strict=True))
    ]
    for number, slots in options.views.items():
        offset, *strides = (Affine(1) if slot is None else shapes.size(slot).index(builder) for slot in slots)
        refs[number] = refs[number].strided(builder, offset, strides)

    def unravel(index: Vec, axes: list[int]) -> dict[int, Value]:
        ids = _unravelled(builder, index, [grid[axis] for axis in axes], is_shared=bool(options.slots))
        return dict(zip(axes, ids, strict=True))

    program, previous = Vec("%index", "i64"), Vec("%previous", "i64")
    outer, steps = unravel(program, parallel), shapes.points(builder, sequential).emit(builder)
    queue = prefetching.Queue.on_stack(builder)

    earlier = unravel(previous, parallel) if _has(call, "follows") else {}

    def follows(axes: Sequence[int]) -> Vec:
        is_same = builder.binary("icmp sge", previous, 0)
        for axis in axes:
            ids = (program_ids[axis].parts[0] for program_ids in (earlier, outer))
            is_same = builder.binary("and", is_same, builder.binary("icmp eq", *ids))
        return is_same

    def context_at(program_ids: dict[int, Value], index: Vec) -> translate.Context:
        hints = translate.Hints(follows, functools.partial(block_of, program_ids, index), queue)
        return translate.Context(
            builder, grid, [program_ids[axis] for axis in range(len(grid))], shapes.size, hints, queue.front
        )

    def block(context: translate.Context, number: int) -> Ref:
        return _block(context, refs[number], mappings[number], shapes.blocks[number](), options.trusted)

    def block_of(program_ids: dict[int, Value], index: Vec, view: Ref, is_next: bool) -> Ref:
        """A ref's block at this step or the next. After the last, the next program most likely runs."""
        if is_next:
            index = builder.binary("add", index, 1)
            ahead = builder.binary("add", program, builder.binary("udiv", index, steps))
            program_ids = unravel(ahead, parallel) | unravel(index, sequential)
        number = [ref.pointer for ref in refs].index(view.pointer)
        return block(context_at(program_ids, index), number) if number < len(mappings) else refs[number]

    def step(index: Vec, _: list[Vec]) -> list[Vec]:
        context = context_at(outer | unravel(index, sequential), index)
        views = [block(context, number) for number in range(len(mappings))]
        inner = [view.unguarded() for view in views]
        queue.clear(builder)

        def run(views: list[Ref]) -> list[Vec]:
            translate.evaluate(context, call["jaxpr"], *views, *refs[len(mappings) :])
            return []

        if not options.edges_apart or inner == views:
            return run(views)
        return builder.branch(memory.lie_inside(builder, views), lambda: run(inner), lambda: run(views))

    builder.repeat(steps, [], step)
    builder.do("ret ptr null")


def _unravelled(builder: Builder, index: Vec, shape: Sequence[Value], is_shared: bool) -> list[Value]:
    """The row-major coordinates of an index. If the work `is_shared`, a subroutine leaves them on the stack.

    That spares each kernel the code, and LLVM cannot move the divisions into the loops that use them.
    """
    bounds = [(0, max(size.index(builder).bounds[1], 1) - 1) for size in shape]
    sizes = [size.parts[0] for size, (_, last) in zip(shape, bounds, strict=True) if last]
    if is_shared and sizes:
        stack = builder.at_entry(f"alloca i32, i32 {len(sizes)}", "ptr")
        subroutines.call(builder, _unravellers, _store_coordinates, [stack, index, *sizes])
        vecs = [builder.effect(f"load i32, {_element(builder, stack, i)}", "i32") for i in range(len(sizes))]
    else:
        vecs = _coordinates(builder, index, sizes)
    remaining = iter(vecs)
    ids = [next(remaining) if last else Vec("0", "i32") for _, last in bounds]
    return [
        Value(I32, (), [vec], affine=Affine.unknown(vec, own)) for vec, own in zip(ids, bounds, strict=True)
    ]


def _coordinates(builder: Builder, index: Vec, sizes: Sequence[Vec]) -> list[Vec]:
    found: list[Vec] = []
    for size in reversed(sizes):
        size = builder.intrinsic("smax", builder.cast("sext", size, "i64"), Vec("1", "i64"))
        found.insert(0, builder.cast("trunc", builder.binary("urem", index, size), "i32"))
        index = builder.binary("udiv", index, size)
    return found


def _store_coordinates(builder: Builder, arguments: Sequence[Argument]) -> None:
    stack, index, *sizes = cast(Sequence[Vec], arguments)
    for i, coordinate in enumerate(_coordinates(builder, index, sizes)):
        builder.do(f"store {coordinate}, {_element(builder, stack, i)}")


def _element(builder: Builder, integers: Vec, number: int) -> Vec:
    return builder.pure(f"getelementptr i32, {integers}, i64 {number}", "ptr")


def _block(
    context: translate.Context, array: Ref, mapping: Any, limits: Sequence[Affine], trusted: bool
) -> Ref:
    """The ref to an array's block. A trusted kernel keeps inside on each unpadded or squeezed axis."""
    indices = translate.evaluate(context, mapping.index_map_jaxpr, *context.program_ids)
    extents = []
    for extent, dim, value, limit in zip(array.extents, mapping.block_shape, indices, limits, strict=True):
        index = value.index(context.builder)
        if isinstance(dim, pl.Squeezed):
            extents.append(extent.block(index, limit, None, vouched=trusted))
        elif isinstance(dim, pl.Blocked):
            extents.append(extent.block(index * limit, limit, dim.block_size, vouched=False))
        elif isinstance(dim, pl.Element):
            vouched = trusted and not any(dim.padding)
            own = extent.block(index + -dim.padding[0], limit, dim.block_size, vouched)
            extents.append(own._replace(starts_inside=trusted and not dim.padding[0]))
        else:
            raise CompileError(f"the block dimension {dim} is not supported")
    return dataclasses.replace(array, extents=tuple(extents))
