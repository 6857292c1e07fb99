"""Rewrites each reader of a dequantized array to read its codes and scales, so that no floats are built.

A rule is a function in JAX that stands for one equation. It gets `_Weights` for each such operand, and raises
`NotCovered` to leave the equation as it is.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax.primitives import quantized
from cubek_jax.primitives.base import Bound
from cubek_jax.primitives.product import ProductPass
from cubek_jax.primitives.quantized import Codes
from cubek_jax.programs import lax_rules
from cubek_jax.programs.fusion.graph import Node
from cubek_jax.programs.fusion.views import View
from cubek_jax.programs.lax_rules import NotCovered
from pallas_kernels.problems import Product, Quantized, dtypes
from pallas_kernels.problems.strided import Strided
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation, Jaxpr

Origins = Mapping[Node, Quantized[Any]]  # For each dequantized node, the views of its codes and its scales.
# Under so few rows a weight is not rounded to a half type, which would take longer than reading it.
_FEW_ROWS = 8
_HOLDERS = "scan", "while", "cond", "remat2"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Weights:
    """A view of the floats that `origin` stands for, in a `dtype` that may be wider."""

    origin: Codes
    view: Strided = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @staticmethod
    def transposed(stored: Codes, axes: Sequence[int], dtype: np.dtype) -> "_Weights":
        """The array whose axis `i` is axis `axes[i]` of the stored one."""
        return _Weights(stored, Strided.dense(stored.shape).taken(axes), dtype)

    def in_order(self, axes: Sequence[int]) -> Codes:
        """The codes with these axes of the view, outermost first. Unless they lie so, XLA copies them."""
        view = self.view.taken(axes)
        lying = sorted(view.pieces, key=lambda piece: -piece[1])
        if not view.pieces or not lying[-1][1]:
            raise NotCovered("it is a scalar, or broadcast")
        stored = self.origin
        if len(lying) > 1:
            stored = _reshaped(stored, tuple(size for size, _ in lying))
            stored = quantized.transposed(stored, list(map(lying.index, view.pieces)))
        return _reshaped(stored, view.shape)

    def as_it_lies(self) -> tuple[Codes, list[int]]:
        """The codes with the view's axes in their stored order, and the place of each axis among those."""
        order = self.view.order
        return self.in_order(order), np.argsort(order).tolist()

    def floats(self) -> jax.Array:
        """Dequantizes the view. The floats are marked again, for whatever reads them next."""
        stored, axes = self.as_it_lies()
        return quantized.dequantize(stored, self.dtype).transpose(axes)

    def selected(self, axis: int, select: quantized.Select) -> "_Weights":
        stored, axes = self.as_it_lies()
        return _Weights.transposed(quantized.selected(stored, axes[axis], select), axes, self.dtype)


Operand = jax.Array | _Weights
Rule = Callable[..., Sequence[jax.Array]]  # (equation, *operands)
_RULES: dict[str, Rule] = {}


def rewritten(
    origins: Origins, equation: Equation, operands: Sequence[View]
) -> tuple[Jaxpr, list[View]] | None:
    """A jaxpr that computes the equation from codes, and its operands. None if no rule covers it."""
    rule = _product if Bound.among(equation.params) else _RULES.get(equation.primitive.name)
    if not (rule and any(view.node in origins for view in operands)):
        return None
    if traces.is_annotated(equation) or not jaxprs.is_understood(equation):
        return None

    def attempt(places: Collection[int]) -> tuple[Jaxpr, list[View]] | None:
        given = [origins[view.node] if i in places else view for i, view in enumerate(operands)]
        return _traced(rule, equation, operands, given) if places else None

    # One that needs its floats, such as the rows that a loop starts from, must not hold up the rest.
    places = [i for i, view in enumerate(operands) if view.node in origins]
    return attempt(places) or (attempt([i for i in places if attempt([i])]) if len(places) > 1 else None)


def holding_codes(equation: Equation, operands: Sequence[jax.Array | Codes]) -> Jaxpr | None:
    """A loop, a branch or a checkpoint as a jaxpr of these operands' leaves, which dequantizes inside it."""
    has_codes = any(isinstance(x, Quantized) for x in operands)
    if not (has_codes and equation.primitive.name in _HOLDERS and traces.is_plain(equation)):
        return None

    def function(*arrays: jax.Array | Codes) -> Sequence[jax.Array]:
        weights = (
            _Weights(x, Strided.dense(aval.shape), aval.dtype) if isinstance(x, Quantized) else x
            for x, aval in zip(arrays, jaxprs.avals(equation.invars), strict=True)
        )
        return _RULES[equation.primitive.name](equation, *weights)

    try:
        return jax.make_jaxpr(function)(*operands)
    except NotCovered:
        return None


def _traced(
    rule: Rule, equation: Equation, views: Sequence[View], given: Sequence[View | Quantized[Any]]
) -> tuple[Jaxpr, list[View]] | None:
    def function(*arrays: jax.Array | Codes) -> Sequence[jax.Array]:
        operands = (
            _Weights(x, Strided(view.axes), view.node.dtype) if isinstance(x, Quantized) else x
            for x, view in zip(arrays, views, strict=True)
        )
        return rule(equation, *operands)

    def typed(view: View) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(view.shape, view.node.dtype)

    types = [
        jax.tree.map(typed, own) if isinstance(own, Quantized) else aval
        for own, aval in zip(given, jaxprs.avals(equation.invars), strict=True)
    ]
    try:
        return jax.make_jaxpr(function)(*types), jax.tree.leaves(given)
    except NotCovered:
        return None


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _reshaped(x: Codes, shape: tuple[int, ...]) -> Codes:
    if not (reshaped := quantized.reshaped(x, shape)):
        raise NotCovered("its scales do not lie along the axes")
    return reshaped


def _floats(x: Operand) -> jax.Array:
    return x.floats() if isinstance(x, _Weights) else x


def _as_type(x: Codes, dtype: np.dtype) -> Codes:
    return dataclasses.replace(x, quantization=dataclasses.replace(x.quantization, dtype=dtype))


# Products.


@_rule("dot_general", "conv_general_dilated")
def _lax_product(equation: Equation, *operands: Operand) -> list[jax.Array]:
    """Rewrites lax's product as a pass, whatever its size, since XLA would need the floats."""
    result = jaxprs.aval(equation.outvars[0])
    return [lax_rules.RULES[equation.primitive](result, dict(equation.params), *map(_floats, operands))]


def _product(equation: Equation, *leaves: Operand) -> list[jax.Array]:
    bound: Bound = equation.params["bound"]
    options, operands = bound.options, dict(bound.tree.unflatten(leaves))
    names = [name for name, operand in operands.items() if isinstance(operand, _Weights)]
    if not isinstance(options, ProductPass) or options.blueprint or not set(names) <= {"x", "w"}:
        raise NotCovered("only a factor can be quantized")
    problem, form = bound.problem(jaxprs.avals(equation.invars)), options.form
    assert isinstance(problem, Product)
    for name in names:
        view = operands[name].view
        *instances, rows, columns = axes = range(len(view.shape))
        is_transposed = not form.windows and 0 < view.strides[rows] < view.strides[columns]
        stored = operands[name].in_order([*instances, columns, rows] if is_transposed else axes)
        form = form.transposed(name) if is_transposed else form
        if not form.takes_quantized(name, stored):
            raise NotCovered("its bytes or blocks lie across taps or groups")
        has_few_rows = problem.products <= _FEW_ROWS * view.count
        operands[name] = _as_type(stored, stored.quantization.working_dtype) if has_few_rows else stored
    return list(dataclasses.replace(options, form=form).bind(operands).values())


@_rule("convert_element_type")
def _convert(equation: Equation, x: _Weights) -> list[jax.Array]:
    dtype, stored = jaxprs.aval(equation.outvars[0]).dtype, x.origin
    if dtype not in dtypes.FLOATS:
        raise NotCovered("no kernel unpacks to that dtype")
    is_widened = jnp.promote_types(stored.dtype, dtype) == dtype
    if not (is_widened or stored.dtype == np.float32):
        raise NotCovered("it would round twice")
    return [_Weights(stored if is_widened else _as_type(stored, dtype), x.view, dtype).floats()]


# Lookups.


def _cut_axis(x: Operand, sizes: Sequence[int]) -> int:
    """The one axis along which `sizes` is not all of `x`. Raises `NotCovered` unless there is just one."""
    if not isinstance(x, _Weights):
        raise NotCovered("only its indices come from the weights")
    cut = [axis for axis, size in enumerate(x.view.shape) if size != sizes[axis]]
    if len(cut) != 1:
        raise NotCovered("it cuts several axes")
    return cut[0]


@_rule("slice")
def _slice(equation: Equation, x: _Weights) -> list[jax.Array]:
    parameters, axis = equation.params, _cut_axis(x, jaxprs.aval(equation.outvars[0]).shape)
    start, limit = parameters["start_indices"][axis], parameters["limit_indices"][axis]
    step = parameters["strides"][axis] if parameters["strides"] else 1
    select = lambda array, own: lax.slice_in_dim(array, start, limit, step, own)  # noqa: E731
    return [x.selected(axis, select).floats()]


@_rule("split")
def _split(equation: Equation, x: _Weights) -> list[jax.Array]:
    """Rewrites a split as one slice for each part."""
    ends = itertools.pairwise(itertools.accumulate(map(int, equation.params["sizes"]), initial=0))
    return [lax.slice_in_dim(_floats(x), *pair, axis=equation.params["axis"]) for pair in ends]


@_rule("dynamic_slice")
def _dynamic_slice(equation: Equation, x: _Weights, *starts: jax.Array) -> list[jax.Array]:
    axis = _cut_axis(x, sizes := equation.params["slice_sizes"])

    def select(array: jax.Array, own: int) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, starts[axis], sizes[axis], own, allow_negative_indices=False)

    return [x.selected(axis, select).floats()]


@_rule("rev")
def _reverse(equation: Equation, x: _Weights) -> list[jax.Array]:
    for axis in equation.params["dimensions"]:
        x = x.selected(axis, jnp.flip)
    return [x.floats()]


@_rule("gather")
def _gather(equation: Equation, x: _Weights, indices: jax.Array) -> list[jax.Array]:
    """Gathers rows of codes. The same gather on positions says which are wanted, and where each goes."""
    parameters = equation.params
    numbers, sizes = parameters["dimension_numbers"], parameters["slice_sizes"]
    axis, rank = _cut_axis(x, sizes), len(sizes)
    if numbers.operand_batching_dims:
        raise NotCovered("each example has a table of its own")
    others = [other for other in range(rank) if other != axis]
    positions = jnp.expand_dims(jnp.arange(x.view.shape[axis], dtype=np.int32), others)
    lengths = [sizes[axis] if own == axis else 1 for own in range(rank)]
    rows = lax.gather(positions, indices, numbers, lengths, mode=parameters["mode"], fill_value=-1)

    def select(array: jax.Array, own: int) -> jax.Array:
        return jnp.take(array, rows.ravel(), own, mode="clip")

    kept = [own for own in range(rank) if own not in numbers.collapsed_slice_dims]
    whole = [place for place, own in zip(numbers.offset_dims, kept, strict=True) if own != axis]
    order, shape = (
        [i for i in range(rows.ndim) if i not in whole] + whole,
        jaxprs.aval(equation.outvars[0]).shape,
    )
    x, fills = x.selected(axis, select), parameters["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    # A NaN goes into the row's scale, so that a product may still read the codes.
    if fills and np.isnan(parameters["fill_value"]):
        stored, axes = x.as_it_lies()
        is_missing = jnp.expand_dims(rows.ravel() < 0, [own for own in range(rank) if own != axes[axis]])
        stored = dataclasses.replace(stored, scales=jnp.where(is_missing, np.nan, stored.scales))
        x, fills = _Weights.transposed(stored, axes, x.dtype), False
    floats = jnp.moveaxis(x.floats(), axis, 0).reshape([shape[place] for place in order])
    floats = floats.transpose(np.argsort(order))
    return [
        jnp.where(rows < 0, np.asarray(parameters["fill_value"], floats.dtype), floats) if fills else floats
    ]


# Control flow. The codes go in, and are dequantized inside.


def _as_they_lie(operands: Sequence[Operand]) -> list[Operand]:
    """The operands with their codes in stored order, so that any reshape is done outside the body."""
    return [_Weights.transposed(*x.as_it_lies(), x.dtype) if isinstance(x, _Weights) else x for x in operands]


def _calling(jaxpr: Jaxpr, *operands: Operand) -> list[jax.Array]:
    return jaxprs.evaluate(jaxpr, *map(_floats, operands))


def _state(operands: Sequence[Operand]) -> list[jax.Array]:
    if any(isinstance(x, _Weights) for x in operands):
        raise NotCovered("a loop changes it")
    return list(map(_floats, operands))


@_rule("scan")
def _scan(equation: Equation, *operands: Operand) -> list[jax.Array]:
    parameters, (fixed, carried) = equation.params, jaxprs.scan_operands(equation)
    constants, sliced = _as_they_lie(operands[:fixed]), fixed + carried

    def step(state: list[jax.Array], layers: list[Operand]) -> tuple[list[jax.Array], list[jax.Array]]:
        results = _calling(parameters["jaxpr"], *constants, *state, *layers)
        return results[:carried], results[carried:]

    stacks = [_stack(x) if isinstance(x, _Weights) else x for x in operands[sliced:]]
    state, stacked = lax.scan(step, _state(operands[fixed:sliced]), stacks, **jaxprs.scan_options(equation))
    return [*state, *stacked]


def _stack(x: _Weights) -> _Weights:
    """A stack as `scan` takes it: with the view of one layer, and the layers' axis in both leaves."""
    stored, (first, *others) = x.as_it_lies()
    quantization, layers = stored.quantization, stored.shape[0]
    if first or not others or (quantization.block_size and quantization.axis == -len(stored.shape)):
        raise NotCovered("its layers share bytes or blocks")
    scales = jnp.broadcast_to(stored.scales, (layers, *stored.scales.shape[1:]))
    layer = Strided.dense(stored.shape).taken(others)
    return _Weights(dataclasses.replace(stored, scales=scales), layer, x.dtype)


@_rule("while")
def _while(equation: Equation, *operands: Operand) -> list[jax.Array]:
    parameters, first = equation.params, equation.params["cond_nconsts"]
    second = first + parameters["body_nconsts"]
    constants = _as_they_lie(operands[:second])
    return lax.while_loop(
        lambda state: _calling(parameters["cond_jaxpr"], *constants[:first], *state)[0],
        lambda state: _calling(parameters["body_jaxpr"], *constants[first:], *state),
        _state(operands[second:]),
    )


@_rule("cond")
def _cond(equation: Equation, index: jax.Array, *operands: Operand) -> list[jax.Array]:
    if equation.params.get("branches_platforms"):
        raise NotCovered("its branches are for other platforms")
    branches = [functools.partial(_calling, branch) for branch in equation.params["branches"]]
    return lax.switch(index, branches, *_as_they_lie(operands))


@_rule("remat2")
def _checkpoint(equation: Equation, *operands: Operand) -> list[jax.Array]:
    parameters, (leaves, tree) = equation.params, jax.tree.flatten(_as_they_lie(operands))
    inner = jax.make_jaxpr(lambda *leaves: _calling(parameters["jaxpr"], *jax.tree.unflatten(tree, leaves)))
    body, constants = jaxprs.opened(inner(*leaves))
    if constants:
        raise NotCovered("a checkpoint holds no constants")
    changed = {"jaxpr": body, "prevent_cse": bool(np.any(parameters["prevent_cse"]))}
    return equation.primitive.bind(*leaves, **parameters | changed)
