"""Translates a kernel's jaxpr into LLVM IR, through one table from primitive to rule."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.extend import core

from pallas_kernels.errors import CompileError
from pallas_kernels.native import (
    affine,
    amx,
    composites,
    dots,
    elementwise,
    halves,
    memory,
    prefetching,
    subroutines,
    tiles,
    transcendentals,
    unpacking,
    values,
)
from pallas_kernels.native.affine import Affine
from pallas_kernels.native.hints import SUBROUTINE
from pallas_kernels.native.ir import Builder, Vec
from pallas_kernels.native.memory import Ref, Selection
from pallas_kernels.native.values import BOOL, I32, Value
from pallas_kernels.problems.formula import IDENTITIES
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import private, traces
from pallas_kernels.support.jaxprs import Equation, Jaxpr


class Hints(NamedTuple):
    """Answers hints: whether scratch `follows` a program, and a ref's `block` at this step or the next."""

    follows: Callable[[Sequence[int]], Vec]
    block: Callable[[Ref, bool], Ref]
    queue: prefetching.Queue


@dataclasses.dataclass(frozen=True)
class Context:
    """The grid, the sizes and what answers the hints. A subroutine has only the `front` of the queue."""

    builder: Builder
    grid: Sequence[Value] = ()
    program_ids: Sequence[Value] = ()
    size: Callable[[int], Value] | None = None
    hints: Hints | None = None
    front: Vec | None = None


class Unwritten(NamedTuple):
    """A tile, which is in no vectors. All that can be done with it is to `write` it to a ref."""

    write: Callable[[Ref], None]


Rule = Callable[..., Value | Unwritten | list[Value]]  # (context, equation, *operands)
SomeRule = TypeVar("SomeRule", bound=Rule)
_RULES: dict[str, Rule] = {}
_subroutines: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, subroutines.Subroutine]]
_subroutines = weakref.WeakKeyDictionary()
_HINTS = ("prefetch", "queue")
# A power by repeated squaring loses a digit or two at this exponent.
_LARGEST_WHOLE_POWER = 64


def evaluate(context: Context, closed: Jaxpr, *arguments: Value | Ref) -> list[Value]:
    jaxpr, constants = jaxprs.opened(closed)
    known = dict[core.Var, Value | Ref | Unwritten](zip(jaxpr.invars, arguments, strict=True))
    for variable, array in zip(jaxpr.constvars, constants, strict=True):
        known[variable] = values.constant(context.builder, np.asarray(array, jaxprs.aval(variable).dtype))

    def read(atom: jaxprs.Atom) -> Value | Ref | Unwritten:
        if isinstance(atom, core.Literal):
            return values.constant(context.builder, np.asarray(atom.val, jaxprs.aval(atom).dtype))
        return known[atom]

    used, tiled, hinted = _uses(jaxpr)
    for equation in jaxpr.eqns:
        try:
            if equation.primitive.name == "get" and ((own := equation.outvars[0]) in tiled or own in hinted):
                ref, *leaves = map(read, equation.invars)
                assert isinstance(ref, Ref)
                ref = dataclasses.replace(ref, checks_indices=False, poisons=True) if own in hinted else ref
                known[own] = _view(context.builder, equation, ref, cast(list[Value], leaves))
                continue
            if equation.primitive.name == "swap" and equation.outvars[0] not in used:
                cast(Rule, _store)(context, equation, *map(read, equation.invars))
                continue
            if equation.primitive.name not in _RULES:
                raise CompileError(
                    f"the CPU compiler cannot translate the primitive '{equation.primitive.name}'"
                )
            results = _RULES[equation.primitive.name](context, equation, *map(read, equation.invars))
        except CompileError as error:
            error.line = error.line or traces.source_line(equation)
            raise
        known.update(zip(equation.outvars, results if isinstance(results, list) else [results], strict=False))
    return cast(list[Value], [read(atom) for atom in jaxpr.outvars])


def _uses(jaxpr: core.Jaxpr) -> tuple[set[core.Var], ...]:
    """The values that are needed, those that tiles take, and those that only hints take.

    Of the last two kinds just the address is taken. A hint's may lie anywhere.
    """
    used, tiled, hinted = list(jaxpr.outvars), list[jaxprs.Atom](), list[jaxprs.Atom]()
    for equation in jaxpr.eqns:
        cut = 1 if equation.primitive.name in _HINTS else len(equation.invars)
        (tiled if equation.primitive.name in tiles.PRIMITIVES else used).extend(equation.invars[:cut])
        hinted += equation.invars[cut:]
    needed, *others = ({x for x in atoms if isinstance(x, core.Var)} for atoms in (used, tiled, hinted))
    return needed, *(own - needed for own in others)


def _rule(*names: str) -> Callable[[SomeRule], SomeRule]:
    def register(rule: SomeRule) -> SomeRule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _result(equation: Equation) -> tuple[np.dtype, tuple[int, ...]]:
    aval = jaxprs.aval(equation.outvars[0])
    return aval.dtype, aval.shape


# Arithmetic.


def _map(
    builder: Builder, dtype: np.dtype, shape: tuple[int, ...], function: Callable[..., Vec], *operands: Value
) -> Value:
    columns = [x.broadcast(shape).vectors(builder) for x in operands]
    return values.from_vectors(dtype, shape, [function(*vecs) for vecs in zip(*columns, strict=True)])


def _apply(
    builder: Builder, primitive: str, dtype: np.dtype, shape: tuple[int, ...], *operands: Value
) -> Value:
    return _map(
        builder,
        dtype,
        shape,
        functools.partial(elementwise.apply, builder, primitive, operands[0].dtype),
        *operands,
    )


def _converted(builder: Builder, x: Value, dtype: np.dtype) -> Value:
    if x.dtype == dtype:
        return x
    return _map(builder, dtype, x.shape, lambda vec: elementwise.convert(builder, vec, x.dtype, dtype), x)


@_rule(*elementwise.RULES)
def _elementwise(context: Context, equation: Equation, *operands: Value) -> Value:
    builder, (dtype, shape) = context.builder, _result(equation)
    if equation.primitive.name == "add" and operands[1].add_to and operands[0].shape == operands[1].shape:
        return _map(builder, dtype, shape, operands[1].add_to, operands[0])
    if dtype == I32 and not shape and all(x.dtype == I32 for x in operands):
        return _index_arithmetic(builder, equation.primitive.name, operands)
    if dtype != BOOL:  # `mul` can be asked for a result wider than its operands.
        operands = tuple(_converted(builder, x, dtype) for x in operands)
    return _apply(builder, equation.primitive.name, dtype, shape, *operands)


def _index_arithmetic(builder: Builder, primitive: str, operands: Sequence[Value]) -> Value:
    """An operation on int32 scalars, with what is then known of its result."""
    vec, known = (
        elementwise.apply(builder, primitive, I32, *(x.vectors(builder)[0] for x in operands)),
        [x.index(builder) for x in operands],
    )
    if primitive in ("div", "rem") and known[1].terms:
        # LLVM would move a division by an unknown into each loop whose addresses depend on it.
        return values.from_vectors(I32, (), [builder.opaque(vec)])
    return Value(I32, (), [vec], affine=affine.combine(primitive, known, vec))


@_rule("optimization_barrier")
def _barrier(context: Context, equation: Equation, *operands: Value) -> list[Value]:
    """Computes each value here as it stands: a product rounded, shuffles done, an index in a register."""
    builder = context.builder

    def passed(x: Value) -> Value:
        if x.affine is None or x.dtype != I32:
            return Value(
                x.dtype, x.shape, [elementwise.rounded(builder, part) for part in x.vectors(builder)]
            )
        whole = builder.opaque(x.affine.emit(builder))
        return Value(
            x.dtype,
            (),
            [builder.cast("trunc", whole, x.parts[0].element)],
            affine=Affine.unknown(whole),
        )

    return list(map(passed, operands))


@_rule("convert_element_type")
def _convert(context: Context, equation: Equation, x: Value) -> Value:
    return _converted(context.builder, x, _result(equation)[0])


@_rule("bitcast_convert_type")
def _bitcast(context: Context, equation: Equation, x: Value) -> Value:
    builder, (dtype, shape) = context.builder, _result(equation)
    if not (ratio := dtype.itemsize // x.dtype.itemsize):
        pieces = [
            elementwise.bitcast(builder, vec, dtype, vec.width * shape[-1]) for vec in x.vectors(builder)
        ]
        return values.from_pieces(dtype, shape, pieces)
    widths = values.vector_widths(shape, builder.lanes)
    parts = zip(x.cut(builder, [ratio * width for width in widths]), widths, strict=True)
    return values.from_vectors(
        dtype, shape, [elementwise.bitcast(builder, vec, dtype, width) for vec, width in parts]
    )


@_rule("top_field")
def _top_field(context: Context, equation: Equation, words: Value) -> Value:
    emit = functools.partial(
        unpacking.emit, context.builder, equation.params["bits"], equation.params["number"]
    )
    return _map(context.builder, *_result(equation), emit, words)


@_rule("add_bytes", "byte_sums", "interleave")
def _on_quads(context: Context, equation: Equation, *operands: Value) -> Value:
    emit = functools.partial(getattr(dots, equation.primitive.name), context.builder, **equation.params)
    return _map(context.builder, *_result(equation), emit, *operands)


@_rule(*tiles.PRIMITIVES)
def _on_tiles(context: Context, equation: Equation, *reads: Ref) -> Unwritten:
    emit = getattr(amx, equation.primitive.name)
    return Unwritten(lambda into: emit(context.builder, into, *reads, **equation.params))


@_rule("select_n")
def _select(context: Context, equation: Equation, which: Value, *cases: Value) -> Value:
    builder = context.builder

    def choose(selector: Vec, chosen: Vec, *others: Vec) -> Vec:
        if any(case in builder.widened for case in (chosen, *others)):
            wide = (halves.widen(builder, case, values.BF16) for case in (chosen, *others))
            return halves.exact_bf16(builder, choose(selector, *wide))
        for i, other in enumerate(others, 1):
            chosen = builder.select(builder.binary("icmp eq", selector, i), other, chosen)
        return chosen

    return _map(builder, *_result(equation), choose, which, *cases)


@_rule("dot_general")
def _dot(context: Context, equation: Equation, x: Value, y: Value) -> Value:
    """A sum of outer products: a broadcast and an FMA for each vector of the result, for each k."""
    builder, (dtype, shape) = context.builder, _result(equation)
    (x_summed, y_summed), (x_batch, _) = equation.params["dimension_numbers"]
    if x_batch or len(x_summed) != 1:
        raise CompileError("a dot must contract one axis and have no batch axes")
    is_wide = dtype == (values.F32 if values.is_float(x.dtype) else I32)
    if is_wide and x_summed[0] == 1 and (add_to := dots.accumulation(builder, x, y)):
        return Value(dtype, shape, [add_to(values.filled(0, dtype, builder.lanes))], add_to=add_to)
    wide = values.F32 if dtype in (values.BF16, values.F16) else dtype
    x, y = _converted(builder, x, wide), _converted(builder, y, wide)
    column = x.shape[: x_summed[0]] + x.shape[x_summed[0] + 1 :] + (1,) * (len(y.shape) - 1)

    def product(k: int) -> Value:
        left = x.moved(lambda places: places.take(k, x_summed[0]).reshape(column))
        return _apply(builder, "mul", wide, shape, left, y.moved(lambda places: places.take(k, y_summed[0])))

    products = map(product, range(x.shape[x_summed[0]]))
    return _converted(
        builder, functools.reduce(functools.partial(_apply, builder, "add", wide, shape), products), dtype
    )


@_rule("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
def _reduce(context: Context, equation: Equation, x: Value) -> Value:
    """Folds halves together, with the rows packed side by side so that every step uses full vectors."""
    dtype, shape = _result(equation)
    primitive = equation.primitive.name.removeprefix("reduce_").replace("sum", "add")
    axes, rows = tuple(equation.params["axes"]), math.prod(shape)
    x = x.moved(lambda places: np.moveaxis(places, axes, range(-len(axes), 0)).reshape(rows, -1))

    def columns(x: Value, start: int, stop: int) -> Value:
        return x.moved(lambda places: places[:, start:stop].ravel())

    while (length := x.shape[1]) > 1:
        half = length // 2
        halves = columns(x, 0, half), columns(x, half, 2 * half)
        pieces = [
            _apply(context.builder, primitive, dtype, (rows * half,), *halves),
            columns(x, 2 * half, length),
        ]
        x = values.joined(
            pieces, lambda both: np.hstack([piece.reshape(rows, piece.size // rows) for piece in both])
        )
    return x.moved(lambda places: places.reshape(shape))


def _inlined(context: Context, name: str, parameters: Mapping[str, object], *operands: Value) -> list[Value]:
    """Translates a primitive that is written in plain JAX."""
    types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    return evaluate(context, jax.make_jaxpr(_composed(name, *parameters.items()))(*types), *operands)


@functools.cache
def _composed(name: str, *parameters: tuple[str, object]) -> Callable[..., object]:
    """A composite's rule with its parameters. It is cached, so that JAX traces it once for each type."""
    return functools.partial(composites.RULES[name], **dict(parameters))


@_rule(*composites.RULES)
def _composite(context: Context, equation: Equation, *operands: Value) -> list[Value]:
    name, (x, *_), builder = equation.primitive.name, operands, context.builder
    if x.dtype != values.BF16 or name not in transcendentals.COARSE:
        return _inlined(context, name, equation.params, *operands)
    jaxpr = jax.make_jaxpr(transcendentals.COARSE[name])(jax.ShapeDtypeStruct(x.shape, values.F32))
    (wide,) = evaluate(context, jaxpr, _converted(builder, x, values.F32))
    return [_map(builder, x.dtype, x.shape, functools.partial(halves.rounded_bf16, builder), wide)]


@_rule("pow")
def _power(context: Context, equation: Equation, x: Value, y: Value) -> Value | list[Value]:
    """Translates `pow`. A small, constant, whole power is multiplied out."""
    exponent = getattr(equation.invars[1], "val", math.nan)
    if abs(exponent) <= _LARGEST_WHOLE_POWER and exponent % 1 == 0:
        return _inlined(context, "integer_pow", {"y": int(exponent)}, x)
    return _elementwise(context, equation, x, y)


# Rearranging.


@_rule("iota")
def _iota(context: Context, equation: Equation) -> Value:
    dtype, shape = _result(equation)
    values.row_widths(shape, context.builder.lanes)
    return values.constant(context.builder, np.indices(shape)[equation.params["dimension"]].astype(dtype))


@_rule("broadcast_in_dim")
def _broadcast(context: Context, equation: Equation, x: Value) -> Value:
    shape = _result(equation)[1]
    sizes = dict(zip(equation.params["broadcast_dimensions"], x.shape, strict=True))
    spread = [sizes.get(axis, 1) for axis in range(len(shape))]
    return x.moved(lambda places: np.broadcast_to(places.reshape(spread), shape))


@_rule("reshape", "squeeze")
def _reshape(context: Context, equation: Equation, x: Value) -> Value:
    order = equation.params["dimensions"] if equation.primitive.name == "reshape" else None
    return x.moved(
        lambda places: (places.transpose(order) if order else places).reshape(_result(equation)[1])
    )


@_rule("transpose")
def _transpose(context: Context, equation: Equation, x: Value) -> Value:
    return x.moved(lambda places: places.transpose(equation.params["permutation"]))


@_rule("rev")
def _reverse(context: Context, equation: Equation, x: Value) -> Value:
    return x.moved(lambda places: np.flip(places, equation.params["dimensions"]))


@_rule("slice")
def _slice(context: Context, equation: Equation, x: Value) -> Value:
    steps = equation.params["strides"] or [1] * len(x.shape)
    window = tuple(map(slice, equation.params["start_indices"], equation.params["limit_indices"], steps))
    return x.moved(lambda places: places[window])


@_rule("concatenate")
def _concatenate(context: Context, equation: Equation, *operands: Value) -> Value:
    return values.joined(operands, lambda places: np.concatenate(places, equation.params["dimension"]))


@_rule("stack")
def _stack(context: Context, equation: Equation, *operands: Value) -> Value:
    return values.joined(operands, lambda places: np.stack(places, equation.params["axis"]))


@_rule(*IDENTITIES, "copy_p", "multiple_of")
def _identity(context: Context, equation: Equation, x: Value) -> Value:
    return x


# The grid, and refs.


@_rule("program_id")
def _program_id(context: Context, equation: Equation) -> Value:
    return context.program_ids[equation.params["axis"]]


@_rule("num_programs")
def _num_programs(context: Context, equation: Equation) -> Value:
    return context.grid[equation.params["axis"]]


@_rule("size")
def _size(context: Context, equation: Equation) -> Value:
    assert context.size
    return context.size(equation.params["slot"])


def _view(builder: Builder, equation: Equation, ref: Ref, leaves: Sequence[Value]) -> Ref:
    def index(x: Value | int | jax.Array) -> Affine:
        return x.index(builder) if isinstance(x, Value) else Affine(int(x))

    for transform in jax.tree.unflatten(equation.params["tree"], leaves):
        if not isinstance(transform, private.NDIndexer):
            raise CompileError(f"a ref can be indexed, but not changed by {type(transform).__name__}")
        selections = []
        for entry in transform.indices:
            if not isinstance(entry, pl.Slice):
                selections.append(Selection(index(entry)))
            elif isinstance(entry.size, Value) or entry.size < 1:
                raise CompileError("a slice of a ref must have a static, positive size")
            else:
                selections.append(Selection(index(entry.start), int(entry.size), int(entry.stride)))
        ref = ref.view(builder, selections, lambda: traces.source_line(equation))
    return ref


@_rule("get")
def _get(context: Context, equation: Equation, ref: Ref, *leaves: Value) -> Value:
    view = _view(context.builder, equation, ref, leaves)
    return dataclasses.replace(memory.load(context.builder, view), read_from=view)


def _source(read: Value | Ref) -> Ref:
    if isinstance(read, Ref):
        return read
    if not isinstance(read.read_from, Ref):
        raise CompileError("only a value that was just read from a ref can be prefetched")
    return read.read_from


@_rule("prefetch")
def _prefetch(context: Context, equation: Equation, anchor: Value, *reads: Value) -> Value:
    for read in reads:
        prefetching.whole(context.builder, _source(read))
    return anchor


@_rule("queue")
def _queue(context: Context, equation: Equation, anchor: Value, *reads: Value) -> Value:
    assert context.hints
    for read in reads:
        context.hints.queue.append(
            context.builder, context.hints.block(_source(read), equation.params["is_next"])
        )
    return anchor


@_rule("prefetch_queued")
def _prefetch_queued(context: Context, equation: Equation, anchor: Value, lines: Value) -> Value:
    assert context.front
    prefetching.fetch(context.builder, context.front, lines.index(context.builder).emit(context.builder))
    return anchor


@_rule("fence")
def _fence(context: Context, equation: Equation, anchor: Value) -> Value:
    context.builder.fence()
    return anchor


@_rule("may_flush")
def _may_flush(context: Context, equation: Equation, x: Value) -> Value:
    """The vectors get other names, since other readers of `x` may not flush it."""
    renamed = [context.builder.cast("bitcast", vec, vec.element) for vec in x.vectors(context.builder)]
    context.builder.flushed.update(renamed)
    return values.from_vectors(x.dtype, x.shape, renamed)


@_rule("follows")
def _follows(context: Context, equation: Equation) -> Value:
    assert context.hints
    return Value(BOOL, (), [context.hints.follows(equation.params["axes"])])


def _store(context: Context, equation: Equation, ref: Ref, x: Value | Unwritten, *leaves: Value) -> None:
    if ref.is_input:
        raise CompileError(
            "a kernel may not write to an input, which is the caller's own array; use an output or scratch"
        )
    view = _view(context.builder, equation, ref, leaves)
    return x.write(view) if isinstance(x, Unwritten) else memory.store(context.builder, view, x)


@_rule("swap", "addupdate")
def _swap(context: Context, equation: Equation, ref: Ref, x: Value, *leaves: Value) -> Value:
    old = memory.load(context.builder, _view(context.builder, equation, ref, leaves))
    if equation.primitive.name == "addupdate":
        x = _apply(context.builder, "add", x.dtype, old.shape, old, x)
    _store(context, equation, ref, x, *leaves)
    return old


# Control flow.


def _flatten(builder: Builder, operands: Sequence[Value]) -> list[Vec]:
    return [vec for x in operands for vec in x.vectors(builder)]


def _unflatten(builder: Builder, variables: Sequence[core.Var], vecs: Sequence[Vec]) -> list[Value]:
    remaining: Iterator[Vec] = iter(vecs)
    results = []
    for aval in jaxprs.avals(variables):
        count = len(values.vector_widths(aval.shape, builder.lanes))
        results.append(values.from_vectors(aval.dtype, aval.shape, [next(remaining) for _ in range(count)]))
    return results


@_rule(*jaxprs.CALLS)
def _call(context: Context, equation: Equation, *operands: Value | Ref) -> list[Value]:
    callee = jaxprs.callee(equation)
    if equation.params.get("name") != SUBROUTINE or not context.hints:
        return evaluate(context, callee, *operands)

    def body(builder: Builder, arguments: list[subroutines.Argument]) -> None:
        evaluate(
            Context(builder, front=cast(Vec, arguments[0])), callee, *cast(list[Value | Ref], arguments[1:])
        )

    may_fail = any(isinstance(operand, Ref) and operand.checks_indices for operand in operands)
    known = _subroutines.setdefault(callee, {})
    subroutines.call(context.builder, known, body, [context.hints.queue.front, *operands], may_fail)
    return []


@_rule("cond")
def _cond(context: Context, equation: Equation, which: Value, *operands: Value | Ref) -> list[Value]:
    builder, branches = context.builder, equation.params["branches"]

    def arm(i: int) -> list[Vec]:
        return _flatten(builder, evaluate(context, branches[i], *operands))

    def from_branch(i: int) -> list[Vec]:
        if i == len(branches) - 1:
            return arm(i)
        return builder.branch(
            builder.binary("icmp eq", which.vectors(builder)[0], i),
            lambda: arm(i),
            lambda: from_branch(i + 1),
        )

    return _unflatten(builder, equation.outvars, from_branch(0))


@_rule("while")
def _while(context: Context, equation: Equation, *operands: Value) -> list[Value]:
    builder, first = context.builder, equation.params["cond_nconsts"]
    second = first + equation.params["body_nconsts"]

    def run(name: str, constants: Sequence[Value], state: list[Vec]) -> list[Vec]:
        return _flatten(
            builder,
            evaluate(
                context, equation.params[name], *constants, *_unflatten(builder, equation.outvars, state)
            ),
        )

    final = builder.loop(
        _flatten(builder, operands[second:]),
        lambda state: run("cond_jaxpr", operands[:first], state)[0],
        lambda state: run("body_jaxpr", operands[first:second], state),
    )
    return _unflatten(builder, equation.outvars, final)


@_rule("scan")
def _scan(context: Context, equation: Equation, *operands: Value) -> list[Value]:
    builder, body, length = context.builder, equation.params["jaxpr"], equation.params["length"]
    inner = jaxprs.opened(body)[0]
    pairs = zip([*equation.invars, *equation.outvars], [*inner.invars, *inner.outvars], strict=True)
    if any(jaxprs.aval(outside).shape != jaxprs.aval(inside).shape for outside, inside in pairs):
        raise CompileError("a scan may carry values, as fori_loop does, but not slice or stack them")
    split = len(operands) - len(equation.outvars)

    def steps(count: int, carry: list[Value]) -> list[Value]:
        for _ in range(count):
            carry = evaluate(context, body, *operands[:split], *carry)
        return carry

    unroll = equation.params["unroll"] or max(length, 1)
    trips, rest = divmod(length, unroll)
    if trips <= 1:
        return steps(length, list(operands[split:]))
    final = builder.repeat(
        trips,
        _flatten(builder, operands[split:]),
        lambda _, state: _flatten(builder, steps(unroll, _unflatten(builder, equation.outvars, state))),
    )
    return steps(rest, _unflatten(builder, equation.outvars, final))
