"""A jaxpr as a graph, through one table from primitive to rule. What has no rule stays opaque."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend import core

from cubek_jax.primitives import dispatch, fused, quantized
from cubek_jax.primitives.base import Bound
from cubek_jax.primitives.liberties import NONE, Liberties, may_round, witness
from cubek_jax.primitives.product import ProductPass
from cubek_jax.programs import gains, lax_rules, marking, picking, planes
from cubek_jax.programs.fusion import arithmetic, dequantizing, graph, in_place, moments, storing, views
from cubek_jax.programs.fusion.graph import (
    SEVERAL,
    Anchor,
    Argument,
    Builder,
    Captured,
    Graph,
    Map,
    Node,
    Opaque,
    Pick,
    Rearrange,
    Whole,
)
from cubek_jax.programs.fusion.views import View
from cubek_jax.programs.loops import conditional, constants, residuals, scanning
from pallas_kernels.problems import Array, Blank, Elementwise, Pool, Product, Quantized, Reduction, dtypes
from pallas_kernels.problems.formula import IDENTITIES, PRIMITIVES, Operation
from pallas_kernels.problems.sweep import Kind
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Aval, Equation, Jaxpr

# A rule gives the views of the equation's results, or None to leave it opaque.
Rule = Callable[..., Sequence[View] | None]  # (reader, equation, *operands)
SomeRule = TypeVar("SomeRule", bound=Rule)
_RULES: dict[str, Rule] = {}


def read(jaxpr: Jaxpr, liberties: Liberties = NONE) -> Graph:
    reader = _Reader(liberties, may_round(jaxpr))
    avals = jaxprs.avals(jaxprs.opened(jaxpr)[0].invars)
    arguments = [reader.typed(Argument(i), (), aval) for i, aval in enumerate(avals)]
    results = reader.inline(residuals.lightened(jaxpr), arguments)
    return Graph([views.dense(reader, result) for result in results], reader.effects)


class _Reader(Builder):
    def __init__(self, liberties: Liberties, rounds: bool) -> None:
        super().__init__()
        self.liberties, self._rounds = liberties, rounds
        self.effects: list[Node] = []
        self.blanks = itertools.count()
        self.iotas: dict[tuple[np.dtype, int], View] = {}
        self.origins: dict[Node, Quantized[Any]] = {}

    @property
    def allowed(self) -> Liberties:
        return self.liberties if self._rounds else self.liberties.unrounded

    def inline(self, jaxpr: Jaxpr, arguments: Sequence[View]) -> list[View]:
        body, arrays = jaxprs.opened(jaxpr)
        known, outer = dict(zip(body.invars, arguments, strict=True)), self.scope
        for variable, array in zip(body.constvars, arrays, strict=True):
            known[variable] = self._captured(array, jaxprs.aval(variable))

        def view(atom: jaxprs.Atom) -> View:
            return (
                self._captured(atom.val, jaxprs.aval(atom)) if isinstance(atom, core.Literal) else known[atom]
            )

        for equation in body.eqns:
            self.scope = "/".join(filter(None, [outer, *jaxprs.scopes(equation)]))
            operands, rule = list(map(view, equation.invars)), _rule_for(equation)
            if self.origins and (rewritten := dequantizing.rewritten(self.origins, equation, operands)):
                results: Sequence[View] | None = self.inline(*rewritten)
            else:
                results = rule(self, equation, *operands) if rule else None
            results = self._opaque(equation, operands) if results is None else results
            known.update(zip(equation.outvars, results, strict=True))
        self.scope = outer
        return list(map(view, body.outvars))

    def typed(self, op: Argument | Captured | Pick, operands: Sequence[Node], aval: Aval) -> View:
        shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", SEVERAL)
        return View.of(self.node(op, operands, shape, dtype), shape)

    def _captured(self, array: Any, aval: Aval) -> View:
        if _is_plain(aval) and not aval.shape and not isinstance(array, jax.core.Tracer):
            return View.of(self.constant(array, aval.dtype))
        return self.typed(Captured(array), (), aval)

    def _opaque(self, equation: Equation, operands: Sequence[View]) -> list[View]:
        parameters = marking.with_marked_bodies(equation.primitive, equation.params, self.allowed)
        op = Opaque(equation.replace(params=parameters))
        nodes = [views.dense(self, operand) for operand in operands]
        node = self.node(op, nodes + self.effects if jaxprs.has_effects(equation) else nodes)
        if jaxprs.has_effects(equation):
            self.effects = [node]
        return [self.typed(Pick(i), [node], aval) for i, aval in enumerate(jaxprs.avals(equation.outvars))]


def _is_plain(aval: object) -> bool:
    return (
        isinstance(aval, Aval)
        and aval.dtype in dtypes.IN_KERNELS
        and aval.size > 0
        and traces.is_on_device(aval)
    )


def _rule_for(equation: Equation) -> Rule | None:
    if not traces.is_plain(equation):
        return None
    # Until it is differentiated, a checkpoint is only a call.
    if equation.primitive.name in jaxprs.CALLS or equation.params.get("differentiated") is False:
        return _call
    if equation.primitive.name == jaxprs.ENCLOSED:
        return _call if equation.params["backend"] in (None, "cpu") else None
    avals = jaxprs.avals([*equation.invars, *equation.outvars])
    if equation.primitive.name == "scan":  # It passes random keys on as they are.
        avals = [
            aval
            for aval in avals
            if not jax.dtypes.issubdtype(getattr(aval, "dtype", SEVERAL), jax.dtypes.prng_key)
        ]
    if not all(map(_is_plain, avals)):
        return None
    return _pass if Bound.among(equation.params) else _RULES.get(equation.primitive.name)


def _rule(*names: str) -> Callable[[SomeRule], SomeRule]:
    def register(rule: SomeRule) -> SomeRule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _result(equation: Equation) -> Aval:
    return jaxprs.aval(equation.outvars[0])


def _call(reader: _Reader, equation: Equation, *operands: View) -> list[View]:
    outer, reader.liberties = reader.liberties, fused.liberties_in(equation.params, reader.liberties)
    results = reader.inline(jaxprs.callee(equation), operands)
    reader.liberties = outer
    return results


@_rule(quantized.mark.name)
def _dequantized(reader: _Reader, equation: Equation, floats: View, codes: View, scales: View) -> list[View]:
    node = views.dense(reader, floats)
    reader.origins[node] = Quantized[Any](codes, scales, equation.params["quantization"])
    return [View.of(node, floats.shape)]


# Views.


@_rule("transpose")
def _transpose(reader: _Reader, equation: Equation, x: View) -> list[View]:
    return [x.taken(equation.params["permutation"])]


@_rule("broadcast_in_dim")
def _broadcast(reader: _Reader, equation: Equation, x: View) -> list[View]:
    return [x.placed(_result(equation).shape, equation.params["broadcast_dimensions"])]


@_rule("iota")
def _iota(reader: _Reader, equation: Equation) -> list[View] | None:
    """Reads an iota of several axes as a broadcast of one, so that a mask made from it need not be stored."""
    shape, dtype, axis = _result(equation).shape, _result(equation).dtype, equation.params["dimension"]
    if len(shape) == 1:
        return None
    if (line := reader.iotas.get((dtype, shape[axis]))) is None:
        (line,) = reader.inline(jax.make_jaxpr(functools.partial(lax.iota, dtype, shape[axis]))(), [])
        reader.iotas[dtype, shape[axis]] = line
    return [line.placed(shape, [axis])]


@_rule("reshape", "squeeze")
def _reshape(reader: _Reader, equation: Equation, x: View) -> list[View]:
    order = equation.params["dimensions"] if equation.primitive.name == "reshape" else None
    return [views.reshaped(reader, x.taken(order) if order else x, _result(equation).shape)]


# The parameters that have an entry for each axis, and those that name axes.
_BY_AXIS = ("padding_config", "start_indices", "limit_indices", "strides")
_AXES = ("dimension", "axis", "dimensions")


@_rule("pad", "slice", "rev", "concatenate", "split")
def _rearrange(reader: _Reader, equation: Equation, *operands: View) -> list[View]:
    """Applies it in the order of the largest operand's node, so that transposes round it still cancel."""
    x = max(operands, key=lambda view: (view.node.is_activation, view.node.size))
    if equation.primitive.name == "slice" and _result(equation).shape == x.shape:
        return [x]
    order, parameters = x.order, dict(equation.params)
    for name, value in equation.params.items():
        if name in _BY_AXIS and value is not None:
            parameters[name] = tuple(value[axis] for axis in order)
        elif name in _AXES:
            parameters[name] = (
                tuple(sorted(map(order.index, value))) if np.ndim(value) else order.index(value)
            )
    transposed = [operand.taken(order) if operand.shape else operand for operand in operands]
    op = Rearrange(
        Operation(equation.primitive, tuple(parameters.items())), tuple(x.shape for x in transposed)
    )
    nodes = [views.dense(reader, operand) for operand in transposed]
    if (earlier := _reversal(nodes[0])) and earlier.op == op:
        results = list(earlier.operands)
    else:
        node, is_activation = reader.node(op, nodes), x.node.is_activation
        results = [
            reader.node(Pick(i), [node], tuple(aval.shape[axis] for axis in order), aval.dtype, is_activation)
            for i, aval in enumerate(jaxprs.avals(equation.outvars))
        ]
    return [
        View.of(result, tuple(aval.shape[axis] for axis in order)).placed(aval.shape, order)
        for result, aval in zip(results, jaxprs.avals(equation.outvars), strict=True)
    ]


def _reversal(node: Node) -> Node | None:
    """The `rev` that gave the node, if one did."""
    source = node.operands[0] if node.op == Pick(0) else node
    return source if isinstance(source.op, Rearrange) and source.op.operation.name == "rev" else None


# Arithmetic.


@_rule(*PRIMITIVES)
def _elementwise(reader: _Reader, equation: Equation, *operands: View) -> list[View]:
    return [arithmetic.mapped(reader, Operation.of(equation), operands, _result(equation).dtype)]


@_rule("device_put")
def _put(reader: _Reader, equation: Equation, *operands: View) -> Sequence[View] | None:
    return None if any(equation.params["devices"]) else operands


@_rule(*IDENTITIES, witness.name)
def _identity(reader: _Reader, equation: Equation, x: View) -> list[View]:
    return [x]


@_rule("bitcast_convert_type")
def _bitcast(reader: _Reader, equation: Equation, x: View) -> list[View] | None:
    return _elementwise(reader, equation, x) if x.shape == _result(equation).shape else None


@_rule("convert_element_type")
def _convert(reader: _Reader, equation: Equation, x: View) -> list[View]:
    return [_converted(reader, x, _result(equation).dtype)]


def _converted(reader: _Reader, x: View, dtype: np.dtype) -> View:
    if x.node.dtype == dtype:
        return x
    if (value := arithmetic.constant_of(x)) is not None and dtypes.is_float(dtype):
        with np.errstate(over="ignore"):
            return View(x.axes, reader.constant(value, dtype))
    return arithmetic.mapped(reader, Operation.conversion(dtype), [x], dtype)


@_rule("pow")
def _power(reader: _Reader, equation: Equation, x: View, y: View) -> list[View]:
    """Reads a constant power of 1, 2 or 3 as `integer_pow`. XLA multiplies out the same three."""
    if (exponent := arithmetic.constant_of(y)) in (1, 2, 3) and not y.shape:
        operation = Operation(lax.integer_pow_p, (("y", int(exponent or 0)),))
        return [arithmetic.mapped(reader, operation, [x], x.node.dtype)]
    return _elementwise(reader, equation, x, y)


@_rule("eq")
def _equal(reader: _Reader, equation: Equation, x: View, y: View) -> list[View]:
    """Reads `x == max(x, y)`, from the derivative of `max`, as `x >= y`, which needs no maximum."""
    (equal,) = _elementwise(reader, equation, x, y)
    node = equal.node
    assert isinstance(node.op, Map)
    (term, extreme), (broadcast, whole) = node.operands, node.op.broadcasts
    if not (isinstance(extreme.op, Map) and extreme.op.operation.name in ("max", "min") and whole.is_whole):
        return [equal]
    pairs = list(zip(extreme.operands, extreme.op.broadcasts, strict=True))
    if (term, broadcast) not in pairs:
        return [equal]
    nodes, broadcasts = zip(*(pairs if pairs[0] == (term, broadcast) else pairs[::-1]), strict=True)
    op = Map(Operation(lax.ge_p if extreme.op.operation.name == "max" else lax.le_p), broadcasts)
    return [View(equal.axes, reader.node(op, nodes, extreme.shape, node.dtype, node.is_activation))]


@_rule("reduce_sum", "reduce_max", "reduce_min")
def _reduce(reader: _Reader, equation: Equation, x: View) -> list[View] | None:
    kind: Any = equation.primitive.name.removeprefix("reduce_")
    if not dtypes.is_float(dtype := x.node.dtype):
        return None
    return [_reduced(reader, kind, x, equation.params["axes"], dtype)]


def _reduced(reader: _Reader, kind: Kind, x: View, axes: Sequence[int], dtype: np.dtype) -> View:
    """Reduces `x` to `dtype`. A half type is summed in f32, and rounded once."""
    reducing: arithmetic.Reducing = functools.partial(arithmetic.reduction, reader, kind)
    if kind == "sum":
        x, reducing = _unrounded(reader, x), moments.Sums(reader).of
    return _converted(reader, arithmetic.reduced(reader, kind, x, axes, reducing), dtype)


def _unrounded(reader: _Reader, x: View) -> View:
    """The terms of a sum, in the dtype that it adds in. Any that are rounded sums are taken unrounded.

    A gradient is summed over one broadcast after another, and only unrounded can those become one sum.
    """
    node, dtype = x.node, dtypes.accumulator(x.node.dtype)
    source = node.operands[0] if node.name == "convert_element_type" and node.dtype != dtype else node
    is_sum = isinstance(source.op, graph.Reduction) and source.op.kind == "sum" and source.dtype == dtype
    return View(x.axes, source) if is_sum else _converted(reader, x, dtype)


@_rule("gather")
def _gather(reader: _Reader, equation: Equation, x: View, indices: View) -> list[View] | None:
    """Only what a kernel gives is worth reading whole."""
    jaxpr = picking.gather(equation) if x.node.is_activation else None
    return reader.inline(jaxpr, [x, indices]) if jaxpr else None


@_rule("scatter-add", "scatter_add")
def _scatter_add(reader: _Reader, equation: Equation, x: View, *others: View) -> list[View] | None:
    """Only a constant is worth writing whole. XLA updates any other array in place."""
    jaxpr = picking.scatter_add(equation) if arithmetic.constant_of(x) is not None else None
    return reader.inline(jaxpr, [x, *others]) if jaxpr else None


@_rule("scatter")
def _scatter(reader: _Reader, equation: Equation, x: View, *others: View) -> list[View] | None:
    jaxpr = picking.scatter(equation) if x.size >= storing.SMALLEST else None
    return reader.inline(jaxpr, [x, *others]) if jaxpr else None


# Loops.


@_rule("scan", "while")
def _loop(reader: _Reader, equation: Equation, *operands: View) -> list[View] | None:
    numbers = {i: number for i, x in enumerate(operands) if (number := arithmetic.constant_of(x)) is not None}
    places = constants.places(equation) if constants.is_loop(equation) else ()
    compact = [x.without_repeats if i in places else x for i, x in enumerate(operands)]
    if any(x.shape != own.shape for x, own in zip(operands, compact, strict=True)):
        avals = [
            aval.update(shape=x.shape) for aval, x in zip(jaxprs.avals(equation.invars), compact, strict=True)
        ]
        return reader.inline(constants.broadcasting_inside(equation, avals, numbers), compact)
    if equation.primitive.name == "while":
        jaxpr = conditional.rewritten(equation)
    else:
        jaxpr = scanning.rewritten(
            equation, {i: number for i, number in numbers.items() if not operands[i].shape}
        )
    return reader.inline(jaxpr, operands) if jaxpr else None


@_rule("empty")
def _empty(reader: _Reader, equation: Equation) -> list[View] | None:
    """XLA would fill the array with zeros, and then copy those for each loop that writes one like it."""
    array = Array.like(_result(equation))
    if array.size < storing.SMALLEST:
        return None
    node = reader.node(Whole("blank", Blank(array, next(reader.blanks))))
    return [View.of(reader.node(Pick(0), [node], array.shape, array.dtype))]


@_rule(fused.placeholder.name)
def _whole(reader: _Reader, equation: Equation, *operands: View) -> list[View]:
    op = Whole(equation.params["op"], equation.params["problem"])
    node = reader.node(op, [views.dense(reader, operand) for operand in operands])
    return [
        View.of(reader.node(Pick(i), [node], aval.shape, aval.dtype, is_activation=True))
        for i, aval in enumerate(jaxprs.avals(equation.outvars))
    ]


# Anchors.


@_rule(*(primitive.name for primitive in lax_rules.RULES))
def _lax_op(reader: _Reader, equation: Equation, *operands: View) -> list[View] | None:
    """Reads one of lax's products or pools as passes, if that gains."""
    op = gains.Op.of(equation)
    if op.primitive is lax.dot_general_p and (product := _outer_product(reader, op, operands)):
        return [product]
    is_laid_out = any(operand.node.is_activation for operand in operands)
    if not gains.gains(op, True, is_laid_out, sum(x.size for x in operands if _is_read_in_place(x))):
        return None
    # lax reverses the weights for an input gradient. The adjoint pass does so again, and the two cancel.
    is_adjoint = op.primitive is lax.conv_general_dilated_p and bool(_reversal(operands[1].node))
    passes = _as_passes(op, is_adjoint)
    return reader.inline(passes, operands) if passes else None


def _outer_product(reader: _Reader, dot: gains.Op, factors: Sequence[View]) -> View | None:
    """A dot that sums nothing, as a multiplication. `vmap` makes such of each example's weight gradient."""
    parameters, shape = dict[str, Any](dot.parameters), dot.result.shape
    summed, batch = parameters["dimension_numbers"]
    is_plain = {x.node.dtype for x in factors} == {dot.result.dtype} and dot.result.dtype in dtypes.FLOATS[:2]
    if summed[0] or not batch[0] or not is_plain or not isinstance(parameters["precision"], tuple | None):
        return None
    places, operands = itertools.count(len(batch[0])), []
    for x, own in zip(factors, batch, strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in own]
        ordered = x.taken([*own, *free])
        dense = View.of(views.dense(reader, ordered), ordered.shape)
        operands.append(dense.placed(shape, [*range(len(own)), *(next(places) for _ in free)]))
    return arithmetic.applied(reader, lax.mul_p, *operands)


def _is_read_in_place(x: View) -> bool:
    """Whether a factor is a transposed matrix, or a slice of a stack."""
    if x.is_dense:
        return x.node.op == Pick(0) and in_place.is_named(x.node.operands[0], "dynamic_slice")
    return x.taken(reversed(range(len(x.axes)))).is_dense


@functools.lru_cache(maxsize=1024)
def _as_passes(op: gains.Op, is_adjoint: bool) -> Jaxpr | None:
    rule = functools.partial(lax_rules.conv, is_adjoint=True) if is_adjoint else lax_rules.RULES[op.primitive]
    try:
        return jax.make_jaxpr(functools.partial(rule, op.result, dict(op.parameters)))(*op.operands)
    except lax_rules.NotCovered:
        return None


def _pass(reader: _Reader, equation: Equation, *operands: View) -> list[View] | None:
    """Reads a pass as an anchor, a sum or maps. One that names a blueprint or another backend is opaque."""
    bound: Bound = equation.params["bound"]
    bound = dataclasses.replace(bound, options=bound.options.allowing(reader.allowed))
    options, problem = bound.options, bound.problem(jaxprs.avals(equation.invars))
    if options.backend not in (None, "cpu") or options.blueprint or dispatch.cpu_obstacle(problem):
        return None
    match problem:
        case Product() if planes.is_by_planes(problem) and _lies_by_pixels(problem, operands):
            return reader.inline(_by_pixels(bound, *jaxprs.avals(equation.invars)), operands)
        case Product() if not problem.form.windows:
            return _anchor(reader, options.name, *_as_they_lie(problem, operands))
        case Product() | Pool():
            return _anchor(reader, options.name, problem, operands)
        case Reduction() if dtypes.is_float(problem.accumulator):
            total = _reduced(reader, "sum", operands[0], problem.axes, problem.result.dtype)
            return [views.reshaped(reader, total, problem.result.shape)]
        case Elementwise() if not problem.function.lacking(
            "cpu", lambda step: set(jaxprs.dtypes(step)) <= dtypes.IN_KERNELS
        ):
            pairs = zip(operands, problem.function.arguments, strict=True)
            arguments = [_converted(reader, operand, dtype) for operand, (_, dtype) in pairs]
            (result,) = reader.inline(problem.function.jaxpr, arguments)
            shape = problem.result.shape
            return [_converted(reader, result, problem.dtype).placed(shape, range(len(result.shape)))]
    return None


def _as_they_lie(problem: Product, operands: Sequence[View]) -> tuple[Product, Sequence[View]]:
    """The matmul and its operands, changed to read a transposed factor in place, as in `x @ w.T`."""
    if problem.is_quantized:
        return problem, operands
    lying = dict(zip(problem.operands, operands, strict=True))
    for slot in sorted(lying.keys() & {"x", "w"}):
        *instances, rows, columns = range(len(lying[slot].shape))
        if not lying[slot].is_dense and (view := lying[slot].taken([*instances, columns, rows])).is_dense:
            stored: dict[str, Any] = {slot: Array(view.shape, view.node.dtype)}
            problem, lying[slot] = (
                dataclasses.replace(problem, form=problem.form.transposed(slot), **stored),
                view,
            )
    return problem, list(lying.values())


def _lies_by_pixels(problem: Product, operands: Sequence[View]) -> bool:
    """Whether an image's planes are interleaved in memory, as those that a dense convolution gave are."""
    images = [view for slot, view in zip(problem.operands, operands, strict=True) if slot != "w"]
    return any(view.strides[-problem.form.rank - 1] == 1 for view in images)


@functools.lru_cache(maxsize=1024)
def _by_pixels(bound: Bound, *avals: Aval) -> Jaxpr:
    options = bound.options
    assert isinstance(options, ProductPass)
    return jax.make_jaxpr(lambda *leaves: planes.by_pixels(options, bound.tree.unflatten(leaves)))(*avals)


def _anchor(reader: _Reader, name: str, problem: Product | Pool, operands: Sequence[View]) -> list[View]:
    """Adds an anchor. A max pool keeps its taps, so as to be the same node that its gradient looks at."""
    count = len(problem.results)
    if isinstance(problem, Pool) and problem.kind == "max":
        problem = dataclasses.replace(problem, keeps_taps=True)
    node = reader.node(Anchor(name, problem), [views.dense(reader, operand) for operand in operands])
    is_activation = not (isinstance(problem, Product) and problem.is_weight_gradient)
    return [
        View.of(reader.node(Pick(i), [node], _squeezed(array.shape), array.dtype, is_activation), array.shape)
        for i, array in enumerate(list(problem.results.values())[:count])
    ]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
