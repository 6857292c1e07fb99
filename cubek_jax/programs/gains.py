"""Every comparison with XLA: which of lax's ops, and which sweeps, are faster on these kernels.

An op's time here is that of its passes' plans. Its time under XLA is a sum of things that XLA does, each at a
price that `python -m benchmarks.costs.fit` finds. Both are estimated for the two cores on which the prices
were measured, so a program is divided between the two in the same way on every host.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.extend.core import primitives

from cubek_jax.primitives import dispatch
from cubek_jax.primitives.base import Bound
from cubek_jax.programs import lax_rules
from cubek_jax.programs.forwarding import Parameters
from pallas_kernels import native
from pallas_kernels.planning.device import AVX512
from pallas_kernels.problems import Chain, Problem, Recurrence
from pallas_kernels.problems.geometry import round_up
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import meshes, traces
from pallas_kernels.support.jaxprs import Aval

Amounts = collections.Counter[str]

# In cycles.
PRICES = {
    "element in a loop": 0.42,  # Of an operand or of the result.
    "element widened": 0.97,  # From a half type.
    "element transposed": 1.3,
    "library call": 13000.0,
    "matrix": 580.0,  # Of a batch.
    "element packed": 0.57,  # By the library.
    "element written": 0.81,
    "product": 0.017,
    "patch element": 1.2,  # Of a convolution's windows, as the rows of a matrix.
    "tap": 0.65,  # Of a window, after its first.
    "tap scattered": 8.6,  # By a max pool's gradient.
}

# A product of this depth takes about as long to compute again as its result takes to store and read back.
DEEPEST_RECOMPUTED = 256
# On so few elements anything takes about a microsecond, on either side.
TINY = 2**11
# Below this many, XLA's loop takes no longer than calling a kernel, and needs no compiling of ours.
_SMALLEST_SWEEP = 2**14
_LONG_CYCLES = 500_000  # With less than this for each core, the products apart would leave cores idle too.
# The estimates are rough. But in a fused program a kernel also saves its neighbours' passes over memory.
_CAUTION, _CAUTION_WHEN_FUSED = 1.1, 0.6
_FEWEST_CYCLES_SAVED = 15_000  # By a dot. Programs have many small ones, which would not repay compiling.
_FEW_TERMS = 4  # XLA turns a convolution with so few into broadcasts, in a loop with its neighbours.
_LONGEST_WINDOW = 2**14  # XLA adds a window's taps one by one, and beyond so many loses half of f32's digits.
# Cycles for each element between two products, set by hand: for one operation on it, for reading and
# writing it once more, and for memory that is fresh, as it is in an array of so many.
_SWEPT, _PASS, _FRESH, _MOST_REUSED = 1 / 64, 0.7, 2, 2**22
_MOST_LOOP_WEIGHTS = 2**19  # More lie far beyond L2, and are better shared out among the threads.
_LANES = 16  # Its library pads the columns to these.


class Op(NamedTuple):
    """A dot, a convolution or a window of lax."""

    primitive: core.Primitive
    parameters: tuple[tuple[str, object], ...]
    operands: tuple[Aval, ...]
    result: Aval

    @staticmethod
    def of(equation: jaxprs.Equation) -> "Op":
        *operands, result = jaxprs.avals([*equation.invars, *equation.outvars])
        return Op(equation.primitive, tuple(equation.params.items()), tuple(operands), result)


def gains(op: Op, is_fused: bool, is_laid_out: bool = False, copied: int = 0) -> bool:
    """Whether to take an op from XLA. If a kernel has laid its operand out, our transposes cancel.

    So many elements of a dot's operands are transposed or sliced, and so `copied` by XLA and not by us.
    """
    is_dot, examples = op.primitive is primitives.dot_general_p, traces.mapped_size()
    if not is_dot and examples * max(aval.size for aval in (op.result, *op.operands)) <= TINY:
        return True
    theirs = on_xla(op)
    if op.primitive is primitives.reduce_window_sum_p and theirs["tap"] > _LONGEST_WINDOW * op.result.size:
        return True
    theirs["element transposed"] += is_dot * copied
    allowed = _priced(theirs) - is_dot * _FEWEST_CYCLES_SAVED / examples
    if allowed <= 0:
        return False
    cycles, copies = on_kernels(op)
    # XLA fuses its own loops with their neighbours too, but not its library's calls or its windows.
    caution = _CAUTION_WHEN_FUSED if is_fused and theirs.keys() & {"library call", "tap"} else _CAUTION
    return cycles * caution + _priced(copies) * (not is_laid_out) < allowed


def multiplications(dot: Op) -> int:
    (_, summed), _ = dict[str, Any](dot.parameters)["dimension_numbers"]
    return dot.result.size * math.prod(dot.operands[1].shape[axis] for axis in summed)


def is_weight_gradient(op: Op) -> bool:
    """Whether it is a dense layer's. A transpose follows, which only fusion and XLA's own dot absorb."""
    if op.primitive is not primitives.dot_general_p:
        return False
    (summed, _), (batch, _) = dict[str, Any](op.parameters)["dimension_numbers"]
    return not batch and op.operands[0].ndim - 1 not in summed


def sweep_gains(size: int, results: int, is_update: bool) -> bool:
    """Whether a sweep with no product or pool beats XLA's loops. An update neither reduces nor reads one.

    XLA's reductions are slow. Its maps are not, and can update a donated array in place. But it compiles and
    calls a loop for each result, and a normalisation has a dozen for its channels alone.
    """
    return results > 1 if size < _SMALLEST_SWEEP else not is_update


def recurrence_gains(loop: Recurrence) -> bool:
    """Whether a loop is faster as one kernel, in which every thread reads all the weights in every turn."""
    weights = sum(array.size for array in loop.weights.values())
    return loop.products >= TINY * loop.turns and weights <= _MOST_LOOP_WEIGHTS


class Apart(NamedTuple):
    """Products in a row that run one by one, and so store the `size` elements that pass between them.

    Attributes:
      ours, theirs: those that run on kernels, and on XLA.
      work: the vector instructions on each of those elements.
      reductions: those that the work has to wait for. Each takes one more kernel, and pass over memory.
      spared: about how many arrays of that size are stored, which chains would not store.
      copied: the elements that are transposed for the products.
    """

    ours: Sequence[Problem]
    theirs: Sequence[Op]
    size: int
    work: int
    reductions: int
    spared: int
    copied: int


def saved_by_chains(chains: Sequence[Chain], apart: Apart) -> float:
    """The cycles that some chains save, beside the same work apart. It is negative if they lose."""
    theirs = (max(_priced(on_xla(op)) - _FEWEST_CYCLES_SAVED, 0) for op in apart.theirs)
    products = sum(map(_cycles, apart.ours)) + sum(theirs)
    passes = (
        apart.work * _SWEPT + apart.reductions * _PASS
    ) * apart.size + apart.reductions * _FEWEST_CYCLES_SAVED
    fresh = apart.spared * apart.size * _FRESH * (apart.size >= _MOST_REUSED)
    copies = apart.copied * PRICES["element transposed"]
    ours = sum(_cycles(chain) * _idling(chain) for chain in chains)
    return products + passes + fresh + copies - ours * _CAUTION


def _idling(chain: Chain) -> float:
    """How much longer a long chain takes, where it has too few blocks for this processor's cores."""
    cores = min(native.settings().target.device.cores, int(_cycles(chain) // _LONG_CYCLES))
    if cores <= AVX512.cores:
        return 1
    plan = dispatch.plan_on_cpu("", chain, dataclasses.replace(AVX512, cores=cores))
    return max(cores / math.prod(plan.grid), 1)


@functools.lru_cache(maxsize=1024)  # Like layers share theirs.
def _cycles(problem: Problem) -> float:
    return dispatch.plan_on_cpu("", problem, AVX512).cycles


def _priced(amounts: Amounts) -> float:
    return sum(PRICES[name] * amount for name, amount in amounts.items())


@functools.lru_cache(maxsize=1024)  # Like layers share theirs.
def on_kernels(op: Op) -> tuple[float, Amounts]:
    """The cycles of an op's passes, and XLA's copies round them. What has no kernel counts as free."""
    cycles, copies = 0.0, Amounts()
    with meshes.without_mesh(), traces.own_settings():
        *operands, result = (Aval(aval.shape, aval.dtype) for aval in (*op.operands, op.result))
        rule = functools.partial(lax_rules.RULES[op.primitive], result, dict(op.parameters))
        try:
            equations = list(jaxprs.walk(jax.make_jaxpr(rule)(*operands)))
        except lax_rules.NotCovered:
            equations = []
    for equation in equations:
        avals = jaxprs.avals(equation.invars)
        if (bound := Bound.among(equation.params)) and not dispatch.cpu_obstacle(bound.problem(avals)):
            cycles += _cycles(bound.problem(avals))
        elif equation.primitive is primitives.transpose_p:
            copies += _transposing(avals[0], equation.params["permutation"])
    return cycles, copies


def on_xla(op: Op) -> Amounts:
    """How much of each priced thing XLA does for an op."""
    avals = (*op.operands, op.result)
    amounts = _RULES.get(op.primitive, _window)(dict(op.parameters), op.result, *op.operands)
    amounts["element widened"] = sum(aval.size for aval in avals if aval.dtype.itemsize < 4)
    amounts["element in a loop"] = 0 if amounts["library call"] else sum(aval.size for aval in avals)
    return amounts


def _transposing(array: Aval, order: Sequence[int]) -> Amounts:
    order = [axis for axis in order if array.shape[axis] > 1]
    return Amounts({"element transposed": array.size * (order != sorted(order))})


def _library(count: int, rows: int, depth: int, columns: int) -> Amounts:
    """A batch of matmuls in XLA's library."""
    own = {
        "matrix": 1,
        "element packed": depth * (rows + columns),
        "element written": rows * columns,
        "product": rows * depth * round_up(columns, _LANES),
    }
    return Amounts({"library call": 1} | {name: count * amount for name, amount in own.items()})


def _dot(parameters: Parameters, result: Aval, lhs: Aval, rhs: Aval) -> Amounts:
    """A dot with a vector, or with a sum of one term, is a plain loop. Any other goes to a library."""
    summed, batch = parameters["dimension_numbers"]
    count, depth = (math.prod(rhs.shape[axis] for axis in axes[1]) for axes in (batch, summed))
    rows, columns = (array.size // (count * depth) for array in (lhs, rhs))
    is_loop = min(rows, depth, columns) == 1
    amounts = Amounts() if is_loop else _library(count, rows, depth, columns)
    # It puts the batch first, and for the library the left operand's sum last.
    for array, first, last in ((lhs, batch[0], () if is_loop else summed[0]), (rhs, batch[1], ())):
        others = [axis for axis in range(array.ndim) if axis not in (*first, *last)]
        amounts += _transposing(array, [*first, *others, *last])
    return amounts


def _conv(parameters: Parameters, result: Aval, lhs: Aval, rhs: Aval) -> Amounts:
    """A convolution is a matmul of its patches, channels last. Groups are multiplied out, zeros and all."""
    left, (outputs, inputs, *window), out = parameters["dimension_numbers"]
    groups = parameters["feature_group_count"] * parameters["batch_group_count"]
    rows, terms = result.size // rhs.shape[outputs], rhs.size // rhs.shape[outputs]
    if groups == 1 and all(result.shape[axis] == 1 for axis in out[2:]) and list(left) == sorted(left):
        return _library(1, rows, terms, rhs.shape[outputs])  # Channels first, they are matrices as they lie.
    amounts = _transposing(rhs, [*window, inputs, outputs])
    for array, (images, channels, *spatial) in ((lhs, left), (result, out)):
        amounts += _transposing(array, [images, *spatial, channels])
    if terms * groups <= _FEW_TERMS or rhs.size == parameters["feature_group_count"]:
        return amounts
    patches = Amounts({"patch element": rows * terms * groups})
    return amounts + patches + _library(1, rows, terms * groups, rhs.shape[outputs])


def _window(parameters: Parameters, result: Aval, *operands: Aval) -> Amounts:
    return +Amounts({"tap": result.size * (math.prod(parameters["window_dimensions"]) - 1)})


def _scatter(parameters: Parameters, result: Aval, cotangent: Aval, x: Aval) -> Amounts:
    return Amounts({"tap scattered": cotangent.size * math.prod(parameters["window_dimensions"])})


_RULES: dict[core.Primitive, Callable[..., Amounts]] = {
    primitives.conv_general_dilated_p: _conv,
    primitives.dot_general_p: _dot,
    primitives.select_and_scatter_add_p: _scatter,
}
