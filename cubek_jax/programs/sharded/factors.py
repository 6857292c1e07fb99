"""The axes along which each primitive can be cut, written as in an einsum.

Axes that have one name are cut alike, and an axis that has None is not cut. A name that the results lack is
reduced across the devices. A primitive without a rule runs on whole arrays.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax

from cubek_jax.primitives import quantized
from cubek_jax.primitives.base import Bound
from cubek_jax.primitives.liberties import witness
from cubek_jax.programs.sharded import shards
from cubek_jax.programs.sharded.shards import Axes, Devices, Spec
from pallas_kernels.problems import Quantized
from pallas_kernels.problems.formula import PRIMITIVES
from pallas_kernels.problems.strided import Shape
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Equation

Names = Sequence[Hashable]
Run = Callable[..., Sequence[jax.Array]]  # (cut, *operands)


class Factors(NamedTuple):
    """The names of the axes of each operand and each result.

    Attributes:
      run: does one device's work, where binding the primitive to the shards would not.
      pieces: for a name whose units, such as groups, may not be divided, the number of those.
      gives_terms: whether the results are terms of a sum across the devices. Else `run` reduces them.
    """

    operands: Sequence[Names]
    results: Sequence[Names]
    run: Run | None = None
    pieces: Mapping[str, int] | Mapping[int, int] = {}
    gives_terms: bool = True


@dataclasses.dataclass(frozen=True)
class Cut:
    """An equation, with the specs of the shards that it takes and gives, and the mesh axes of each name."""

    equation: Equation
    factors: Factors
    devices: Devices
    operands: Sequence[Spec]
    results: Sequence[Spec]
    axes: Mapping[Hashable, Axes]

    @staticmethod
    def along(equation: Equation, factors: Factors, devices: Devices, axes: Mapping[Hashable, Axes]) -> "Cut":
        operands, results = (
            [tuple(axes.get(name, ()) for name in names) for names in side] for side in factors[:2]
        )
        return Cut(equation, factors, devices, operands, results, axes)

    def count(self, name: Hashable) -> int:
        return self.devices.count(self.axes.get(name, ()))

    @property
    def shape(self) -> Shape:
        """Of a shard of the first result."""
        return self.devices.shard_shape(jaxprs.aval(self.equation.outvars[0]).shape, self.results[0])

    @property
    def reduced(self) -> Axes:
        kept = {name for names in self.factors.results for name in names}
        return tuple(sorted(axis for name, axes in self.axes.items() if name not in kept for axis in axes))

    def run(self, *operands: jax.Array) -> Sequence[jax.Array]:
        return self.factors.run(self, *operands) if self.factors.run else self.bind(*operands)

    def bind(self, *operands: jax.Array, **changes: object) -> list[jax.Array]:
        primitive, parameters = self.equation.primitive, self.equation.params
        shardings = {name: None for name in ("sharding", "out_sharding") if name in parameters}
        results = primitive.bind(*operands, **primitive.get_bind_params(parameters | shardings | changes))
        return results if primitive.multiple_results else [results]


Rule = Callable[..., Factors | None]  # (equation, the shapes of its operands and then its results)
_RULES: dict[str, Rule] = {}


def factors_of(equation: Equation) -> Factors:
    name, shapes = equation.primitive.name, jaxprs.shapes([*equation.invars, *equation.outvars])
    rule = _pass if Bound.among(equation.params) else _RULES.get(name)
    is_known = name in _UNLISTED or jaxprs.is_understood(equation)
    factors = (rule(equation, *shapes) if rule and is_known else None) or _along(equation, range(0), shapes)
    named = [
        [None if size == 1 else name for name, size in zip(names, shape, strict=True)]
        for names, shape in zip([*factors.operands, *factors.results], shapes, strict=True)
    ]
    return factors._replace(operands=named[: len(equation.invars)], results=named[len(equation.invars) :])


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _along(
    equation: Equation, axes: Iterable[int], shapes: Sequence[Shape], run: Run | None = None
) -> Factors:
    """The factors of an equation that treats the positions along these axes alike, in all its arrays."""
    kept = set(axes)
    named = [[axis if axis in kept else None for axis in range(len(shape))] for shape in shapes]
    return Factors(named[: len(equation.invars)], named[len(equation.invars) :], run)


def _alike(shapes: Sequence[Shape], but: Iterable[int] = ()) -> set[int]:
    """The axes that have one size in all the arrays but the scalars."""
    arrays = [shape for shape in shapes if shape]
    return {axis for axis, sizes in enumerate(zip(*arrays, strict=False)) if len(set(sizes)) == 1} - set(but)


def _shaping(parameter: str) -> Run:
    return lambda cut, *operands: cut.bind(*operands, **{parameter: cut.shape})


# Elementwise work. The mesh axes of a collective are never among those that cut an array here.

IDENTITIES = frozenset({"sharding_constraint", "reshard", "mesh_cast", "pvary", "name", witness.name})
_COLLECTIVES = "psum", "psum_invariant", "pmax", "pmin", "ppermute"


@_rule(*PRIMITIVES.keys() - {"bitcast_convert_type"}, *_COLLECTIVES, "threefry2x32", "random_clone")
def _elementwise(equation: Equation, *shapes: Shape) -> Factors:
    def psum(cut: Cut, x: jax.Array) -> list[jax.Array]:
        return [lax.psum(x, equation.params["axes"])]

    run = psum if equation.primitive.name == "psum_invariant" else None
    return _along(equation, range(len(shapes[-1])), shapes, run)


@_rule(*IDENTITIES, "device_put", "optimization_barrier")
def _identity(equation: Equation, *shapes: Shape) -> Factors:
    named = [
        [(i, axis) for axis in range(len(shape))] for i, shape in enumerate(jaxprs.shapes(equation.invars))
    ]
    return Factors(
        named, named, None if equation.primitive.name == "optimization_barrier" else lambda _, *x: x
    )


@_rule("bitcast_convert_type", "random_wrap", "random_unwrap", "random_seed")
def _leading(equation: Equation, *shapes: Shape) -> Factors:
    """These add or take away trailing axes."""
    return _along(equation, range(min(map(len, shapes))), shapes)


@_rule("random_split", "random_fold_in")
def _derived_keys(equation: Equation, *shapes: Shape) -> Factors | None:
    """A scalar key may be folded with an array."""
    rule = _leading if equation.primitive.name == "random_split" else _elementwise
    return rule(equation, *shapes) if _is_threefry(equation) else None


def _is_threefry(equation: Equation) -> bool:
    """Only such keys are known to draw apart. A batch of `rbg` keys draws everything from its first."""
    return str(jaxprs.dtypes(equation)[0]) == "key<fry>"


# Views.


@_rule("transpose")
def _transpose(equation: Equation, x: Shape, _: Shape) -> Factors:
    return Factors([range(len(x))], [equation.params["permutation"]])


@_rule("broadcast_in_dim")
def _broadcast(equation: Equation, x: Shape, result: Shape) -> Factors:
    return Factors([equation.params["broadcast_dimensions"]], [range(len(result))], _shaping("shape"))


@_rule("empty")
def _empty(equation: Equation, result: Shape) -> Factors:
    return Factors([], [range(len(result))], _shaping("shape"))


@_rule("iota")
def _iota(equation: Equation, result: Shape) -> Factors:
    def run(cut: Cut) -> list[jax.Array]:
        return [_positions(cut, equation.params["dimension"], equation.params["dtype"])]

    return Factors([], [range(len(result))], run)


def _positions(cut: Cut, axis: int, dtype: np.dtype) -> jax.Array:
    """For each element of the result's shard, its position along an axis of the whole result."""
    if not (axes := cut.results[0][axis]):
        return lax.broadcasted_iota(dtype, cut.shape, axis)
    line = lax.iota(np.int32, cut.shape[axis]) + lax.axis_index(axes) * np.int32(cut.shape[axis])
    return lax.broadcast_in_dim(line.astype(dtype), cut.shape, [axis])


@_rule("reshape", "squeeze")
def _reshape(equation: Equation, x: Shape, result: Shape) -> Factors:
    """Two axes are cut alike if as many elements come before each."""

    def names(shape: Sequence[int]) -> list[int | None]:
        starts = itertools.accumulate(shape, lambda count, size: count * size, initial=1)
        return [None if size == 1 else start for start, size in zip(starts, shape, strict=False)]

    is_squeeze = equation.primitive.name == "squeeze"
    order = (not is_squeeze and equation.params["dimensions"]) or range(len(x))
    before, after = dict(zip(order, names([x[axis] for axis in order]), strict=True)), names(result)
    shared = {*before.values()} & {*after}
    operand = [before[axis] if before[axis] in shared else None for axis in range(len(x))]
    run = None if is_squeeze else _shaping("new_sizes")
    return Factors([operand], [[name if name in shared else None for name in after]], run)


@_rule("concatenate", "split", "dynamic_update_slice", "tile", "top_k")
def _joining(equation: Equation, *shapes: Shape) -> Factors:
    axis = equation.params.get("dimension", equation.params.get("axis"))
    return _along(equation, _alike(shapes, [] if axis is None else [axis]), shapes)


@_rule("rev", "sort", "cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
def _ordering(equation: Equation, *shapes: Shape) -> Factors:
    (axes,) = (
        equation.params[name] for name in ("dimensions", "dimension", "axis") if name in equation.params
    )
    return _along(equation, _alike(shapes, np.atleast_1d(axes).tolist()), shapes)


@_rule("pad")
def _pad(equation: Equation, *shapes: Shape) -> Factors:
    return _along(
        equation, (i for i, own in enumerate(equation.params["padding_config"]) if not any(own)), shapes
    )


@_rule("slice", "dynamic_slice")
def _slice(equation: Equation, *shapes: Shape) -> Factors:
    parameter = "limit_indices" if equation.primitive.name == "slice" else "slice_sizes"

    def run(cut: Cut, *operands: jax.Array) -> list[jax.Array]:
        return cut.bind(
            *operands, **{parameter: cut.devices.shard_shape(equation.params[parameter], cut.results[0])}
        )

    return _along(equation, _alike(shapes), shapes, run)


@_rule("stack", "unstack")
def _stack(equation: Equation, *shapes: Shape) -> Factors:
    rank, axis = max(map(len, shapes)), equation.params["axis"]
    whole = [None if i == axis else i for i in range(rank)]
    named = [whole if len(shape) == rank else whole[:axis] + whole[axis + 1 :] for shape in shapes]
    return Factors(named[: len(equation.invars)], named[len(equation.invars) :])


# Reductions and products.

_ACROSS = {"reduce_max": lax.pmax, "reduce_or": lax.pmax, "reduce_min": lax.pmin, "reduce_and": lax.pmin}


@_rule("reduce_sum", "reduce_prod", "argmax", "argmin", *_ACROSS)
def _reduce(equation: Equation, x: Shape, _: Shape) -> Factors:
    name, kept = equation.primitive.name, [i for i in range(len(x)) if i not in equation.params["axes"]]

    def run(cut: Cut, x: jax.Array) -> list[jax.Array]:
        return [_ACROSS[name](own, cut.reduced) if cut.reduced else own for own in cut.bind(x)]

    is_bitwise = name in ("reduce_or", "reduce_and") and jaxprs.dtypes(equation)[0] != np.bool_
    if name in _ACROSS and not is_bitwise:
        return Factors([range(len(x))], [kept], run, gives_terms=False)
    return Factors([[i if i in kept or name == "reduce_sum" else None for i in range(len(x))]], [kept])


@_rule("dot_general")
def _dot(equation: Equation, *shapes: Shape) -> Factors:
    (summed, batch), operands, free = equation.params["dimension_numbers"], [], []
    for side, shape in enumerate(shapes[:2]):
        shared = {axis: ("summed", i) for i, axis in enumerate(summed[side])}
        shared |= {axis: ("batch", i) for i, axis in enumerate(batch[side])}
        operands.append([shared.get(axis, (side, axis)) for axis in range(len(shape))])
        free += [(side, axis) for axis in range(len(shape)) if axis not in shared]
    return Factors(operands, [[*(("batch", i) for i in range(len(batch[0]))), *free]])


@_rule("conv_general_dilated")
def _conv(equation: Equation, *shapes: Shape) -> Factors:
    """With groups, a shard has whole ones."""
    parameters, grouping = equation.params, "feature_group_count"
    leading: Sequence[Names] = ("batch", "in"), ("out", "in"), ("batch", "out")
    if parameters["batch_group_count"] > 1:
        leading, grouping = (("group", "in"), ("group", "in"), (None, "group")), "batch_group_count"
    elif parameters[grouping] > 1:
        leading = ("batch", "group"), ("group", None), ("batch", "group")
    spatial = [_spatial(equation, shapes, axis) for axis in range(len(shapes[0]) - 2)]
    *operands, result = (
        [[*leading[i], *(names[i] for names in spatial)][place] for place in np.argsort(order)]
        for i, order in enumerate(parameters["dimension_numbers"])
    )

    def run(cut: Cut, *operands: jax.Array) -> list[jax.Array]:
        return cut.bind(*operands, **{grouping: parameters[grouping] // cut.count("group")})

    return Factors(operands, [result], run, {"group": parameters[grouping]})


def _spatial(equation: Equation, shapes: Sequence[Shape], axis: int) -> Names:
    """A spatial axis in a convolution's three arrays. It is cut only if no shard needs another's edge."""
    parameters = equation.params
    orders = parameters["dimension_numbers"]
    size, window, _ = (shape[order[2 + axis]] for shape, order in zip(shapes, orders, strict=True))
    steps = [parameters[name][axis] for name in ("window_strides", "lhs_dilation", "rhs_dilation")]
    if any(parameters["padding"][axis]) or max(steps) > 1 or window not in (1, size):
        return None, None, None
    return (axis, None, axis) if window == 1 else (axis, axis, None)


@_rule(
    *(f"reduce_window_{kind}" for kind in ("sum", "max", "min")),
    "select_and_scatter_add",
    "select_and_gather_add",
)
def _window(equation: Equation, *shapes: Shape) -> Factors:
    parameters = equation.params
    steps = [
        parameters[name]
        for name in ("window_dimensions", "window_strides", "base_dilation")
        if name in parameters
    ]
    moving = (
        i
        for i, padding in enumerate(parameters["padding"])
        if any(padding) or any(own[i] > 1 for own in steps)
    )
    return _along(equation, _alike(shapes, moving), shapes)


def _pass(equation: Equation, *_: Shape) -> Factors:
    bound: Bound = equation.params["bound"]
    cuts = bound.cuts(jaxprs.avals(equation.invars))

    def run(cut: Cut, *leaves: jax.Array) -> list[jax.Array]:
        add_up = functools.partial(lax.psum, axis_name=cut.reduced) if cut.reduced else None
        counts = {name: cut.count(name) for name in cuts.pieces}
        return list(bound.options.on_shard(bound.operands(leaves), counts, add_up).values())

    return Factors(cuts.operands, cuts.results, run, cuts.pieces, gives_terms=False)


# Lookups. If a table's rows are sharded, each device takes the indices that fall among its own.

_ROWS, _DROPS = "rows", lax.GatherScatterMode.FILL_OR_DROP


def _lookup(
    shapes: Sequence[Shape],
    window: Sequence[int],
    dropped: Sequence[int],
    indexed: Sequence[int],
    *batching: Sequence[int],
) -> list[Names]:
    """The names of a table, its indices and its rows. The other arguments are the dimension numbers."""
    table, indices, rows, *_ = shapes
    named: dict[int, Hashable] = dict(zip(*batching, strict=True))
    windows = dict(zip(window, (i for i in range(len(table)) if i not in (*dropped, *named)), strict=True))
    named |= {
        own: ("window", own)
        for axis, own in windows.items()
        if rows[axis] == table[own] and own not in indexed
    }
    named |= {indexed[0]: _ROWS} if len(indexed) == 1 and indexed[0] in dropped else {}
    positions = iter(range(len(indices)))
    return [
        list(map(named.get, range(len(table)))),
        [*range(len(indices) - 1), None],
        [named.get(windows[axis]) if axis in windows else next(positions) for axis in range(len(rows))],
    ]


def _among_own_rows(cut: Cut, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The indices into this device's rows, and which of them lie outside the whole table."""
    rows = jaxprs.aval(cut.equation.invars[0]).shape[list(cut.factors.operands[0]).index(_ROWS)]
    inside = jnp.clip(indices, 0, min(rows - 1, jnp.iinfo(indices.dtype).max))
    is_outside = (inside != indices) & (cut.equation.params["mode"] == _DROPS)
    own = inside.astype(np.int32) - lax.axis_index(cut.axes[_ROWS]) * np.int32(rows // cut.count(_ROWS))
    return jnp.where(is_outside, -1, own), is_outside


@_rule("gather")
def _gather(equation: Equation, *shapes: Shape) -> Factors:
    numbers, dtype = equation.params["dimension_numbers"], jaxprs.aval(equation.outvars[0]).dtype
    table, indices, rows = _lookup(shapes, *numbers)

    def run(cut: Cut, x: jax.Array, indices: jax.Array) -> list[jax.Array]:
        sizes = tuple(map(min, equation.params["slice_sizes"], x.shape))
        if _ROWS not in cut.axes:
            return cut.bind(x, indices, slice_sizes=sizes)
        own, is_outside = _among_own_rows(cut, indices)
        (found,) = cut.bind(
            x,
            own,
            slice_sizes=sizes,
            mode=_DROPS,
            fill_value=0,
            unique_indices=False,
            indices_are_sorted=False,
        )
        if equation.params["mode"] != _DROPS:
            return [found]
        is_outside = jnp.expand_dims(is_outside[..., 0], numbers.offset_dims)
        return [
            jnp.where(
                is_outside,
                shards.once(np.array(equation.params["fill_value"], dtype), cut.axes[_ROWS]),
                found,
            )
        ]

    return Factors([table, indices], [rows], run, {} if jnp.issubdtype(dtype, np.number) else {_ROWS: 1})


@_rule("scatter", "scatter-add", "scatter_add")
def _scatter(equation: Equation, *shapes: Shape) -> Factors:
    table, *others = _lookup(shapes, *equation.params["dimension_numbers"])
    is_sum = equation.primitive.name != "scatter" and jaxprs.aval(equation.outvars[0]).dtype != np.bool_
    if not is_sum:  # Only additions from several devices can be merged.
        others = [[name if name in table else None for name in names] for names in others]

    def run(cut: Cut, x: jax.Array, indices: jax.Array, updates: jax.Array) -> list[jax.Array]:
        x = shards.once(x, cut.reduced)
        if _ROWS not in cut.axes:
            return cut.bind(x, indices, updates)
        own, _ = _among_own_rows(cut, indices)
        return cut.bind(x, own, updates, mode=_DROPS, unique_indices=False, indices_are_sorted=False)

    return Factors([table, *others], [table], run)


# Arrays that are made on each device.


@_rule(quantized.mark.name)
def _dequantized(equation: Equation, floats: Shape, _: Shape, scales: Shape, __: Shape) -> Factors:
    """The floats come from the codes and the scales, so that only those are sent."""
    stored, names = equation.params["quantization"], range(len(floats))

    def run(cut: Cut, codes: jax.Array, scales: jax.Array) -> list[jax.Array]:
        own = Quantized(codes, scales, dataclasses.replace(stored, columns=cut.shape[-1]))
        return [quantized.dequantize(own, jaxprs.aval(equation.outvars[0]).dtype)]

    pieces = {axis: stored.pieces(floats, axis) for axis in names}
    return Factors([names, names, names], [names], run, pieces)


@_rule("random_bits")
def _random_bits(equation: Equation, keys: Shape, result: Shape) -> Factors | None:
    """Threefry hashes each element's number, so that a device can draw its own shard."""
    if not _is_threefry(equation):
        return None
    is_numbered = (
        traces.draws_by_number(equation)
        and not keys
        and equation.params["bit_width"] <= 32
        and math.prod(result) < 2**32
    )

    def run(cut: Cut, key: jax.Array) -> list[jax.Array]:
        if not cut.axes:
            return cut.bind(key)
        strides = np.cumprod([1, *result[:0:-1]], dtype=np.uint32)[::-1]
        numbers = functools.reduce(
            lax.add, (_positions(cut, i, strides.dtype) * own for i, own in enumerate(strides))
        )
        halves = jax.extend.random.threefry2x32_p.bind(
            *jax.random.key_data(key), lax.full_like(numbers, 0), numbers
        )
        return [lax.bitwise_xor(*halves).astype(jaxprs.aval(equation.outvars[0]).dtype)]

    return _along(
        equation, range(len(result if is_numbered else keys)), (keys, result), run if is_numbered else None
    )


# No rule of fusion reads these, so `support/parameters.py` does not list their parameters.
_UNLISTED = {
    *(*IDENTITIES, *_COLLECTIVES, "optimization_barrier", "threefry2x32"),
    *(name for name in _RULES if name.startswith(("random_", "cum", "arg"))),
    *("reduce_and", "reduce_or", "reduce_prod", "reduce_window_min", "sort", "tile", "top_k"),
}
