"""What matmul and the convolutions share: their `custom_vjp`, and the way from their arguments to a pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal
from jax.typing import ArrayLike, DTypeLike

from cubek_jax.ops import arguments
from cubek_jax.ops.quantized_array import QuantizedArray, as_operand
from cubek_jax.primitives import elementwise, fused
from cubek_jax.primitives.base import Arrays, Type
from cubek_jax.primitives.product import ROLES, ProductPass
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.problems import Array, Operands, Product, Quantized, Results, dtypes
from pallas_kernels.problems.arrays import described
from pallas_kernels.problems.epilogue import Function, trace
from pallas_kernels.problems.product import SLOTS, Form, Slot, factor_slots
from pallas_kernels.support.compat import private, traces

Blueprints = Blueprint | Mapping[str, Blueprint | None] | None
Shape = tuple[int, ...]

jax.tree_util.register_static(Product)


class _Residuals(NamedTuple):
    """What the backward rule is given. The first two hold no array.

    Attributes:
      wanted: the operands that are differentiated.
      factors: for each of those factors, the other one.
      saved: the epilogue's slope, if there is an epilogue.
    """

    problem: Product
    wanted: dict[str, Type]
    factors: Arrays
    saved: Results


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(options: ProductPass, operands: Arrays) -> Results:
    return options.bind(operands)


def _forward(
    options: ProductPass, primals: Mapping[str, CustomVJPPrimal | Quantized]
) -> tuple[Results, _Residuals]:
    operands = jax.tree.map(lambda primal: primal.value, primals)
    problem = options.problem(described(operands))
    saved = options.with_derivatives(problem).bind(operands)
    result = saved.pop("result")
    perturbed = [
        name for name, primal in primals.items() if isinstance(primal, CustomVJPPrimal) and primal.perturbed
    ]
    first, second = factor_slots(options.slot)
    factors: Arrays = {
        other: operands[other] for slot, other in ((first, second), (second, first)) if slot in perturbed
    }
    return {"result": result}, _Residuals(
        problem, {name: Type.of(operands[name]) for name in perturbed}, factors, saved
    )


def _backward(
    options: ProductPass, residuals: _Residuals, cotangents: Results
) -> tuple[dict[str, jax.Array | None]]:
    """Differentiates the epilogue, and then runs a product for each factor and a reduction for the bias."""
    problem, wanted, factors, saved = residuals
    cotangent = traces.instantiated(cotangents["result"])
    if options.epilogue:
        cotangent = elementwise.cotangent(problem, saved, cotangent, options.backend)
    gradients = {
        name: wanted[name].conform(options.transpose(name, wanted[name], cotangent, factors))
        for name in (*reversed(factor_slots(options.slot)), "bias")
        if name in wanted
    }
    return ({name: gradients.get(name) for name in problem.operands},)


_product.defvjp(_forward, _backward, symbolic_zeros=True)


def apply(
    op: str,
    form: Form,
    factors: Mapping[Slot, jax.Array | QuantizedArray],
    result_shape: Shape,
    *,
    bias: ArrayLike | None,
    channels: int,
    epilogue: Function | None,
    precision: lax.PrecisionLike,
    out_dtype: DTypeLike | None,
    backend: str | None,
    blueprint: Blueprints,
) -> jax.Array:
    """Runs the forward pass of `op` on `factors`, which get leading axes of size 1 as needed."""
    operands: dict[str, jax.Array | Quantized[jax.Array]] = {
        slot: as_operand(x) if isinstance(x, QuantizedArray) else x for slot, x in factors.items()
    }
    if bias is not None:
        operands["bias"] = arguments.array("bias", bias)
        if (shape := operands["bias"].shape) != (channels,):
            raise ValueError(f"bias must have shape ({channels},), one per output channel, not {shape}")
    promoted = _promotion(op, operands)
    instances = max(form.rank, *(factor.ndim for factor in factors.values())) - form.rank
    views = {
        name: _view(operand, instances + (1 if name == "bias" else form.rank), promoted)
        for name, operand in operands.items()
    }
    options = ProductPass(
        op,
        form,
        slot=next(slot for slot in SLOTS if slot not in factors),
        summed=(False,) * instances,
        dtype=promoted if out_dtype is None else _result_dtype(out_dtype),
        precision=private.canonicalize_precision(precision),
        backend=arguments.backend(backend),
        blueprints=_blueprints(op, blueprint),
    )

    def run(options: ProductPass, operands: Arrays) -> jax.Array:
        return _run(options, tuple(jax.tree.leaves(views)), result_shape, operands)

    if epilogue is None:
        return run(options, operands)
    finishing = options.problem(views).finishing
    follows_epilogue = out_dtype is None and not dtypes.is_inexact(promoted)
    if traced := trace(epilogue, result_shape, finishing):
        dtype = traced.dtype if follows_epilogue else options.dtype
        return run(dataclasses.replace(options, epilogue=traced, dtype=dtype), operands)

    def with_arrays(operands: Arrays) -> jax.Array:
        """Applies the epilogue as plain code, which JAX differentiates and fusion puts in the kernel."""
        result = epilogue(run(options.linear(finishing), operands))
        return result if follows_epilogue else result.astype(options.dtype)

    # It is marked for fusion only under `jit`: outside, each call would compile again.
    return (fused.marked(with_arrays) if traces.is_staging() else with_arrays)(operands)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(options: ProductPass, views: tuple[Array, ...], result_shape: Shape, operands: Arrays) -> jax.Array:
    leaves, tree = jax.tree.flatten(operands)
    viewed = [leaf.reshape(view.shape).astype(view.dtype) for leaf, view in zip(leaves, views, strict=True)]
    return options.bind(jax.tree.unflatten(tree, viewed), vjp=_product)["result"].reshape(result_shape)


def _promotion(op: str, operands: Operands[jax.Array]) -> np.dtype:
    """The dtype of the result, as in `jnp.matmul`, except that two factors of bytes give int32."""
    kinds = {
        name: operand.dtype if isinstance(operand, Quantized) else operand
        for name, operand in operands.items()
    }
    factors = [name for name in operands if name != "bias"]
    of_bytes = all(operands[name].dtype in dtypes.BYTES for name in factors)
    with traces.own_settings() if of_bytes else contextlib.nullcontext():  # The int32 is not the caller's.
        dtype = jnp.result_type(*(kinds | dict.fromkeys(factors if of_bytes else (), dtypes.INT32)).values())
    if dtype == dtypes.BOOL:
        raise TypeError(f"{op} takes numbers, not bool; cast the operands")
    return dtype


def _view(
    operand: jax.Array | Quantized[jax.Array], rank: int, promoted: np.dtype
) -> Array | Quantized[Array]:
    """The operand's shape and dtype for the pass. It is cast only if the kernel would convert otherwise."""

    def ranked(array: jax.Array) -> Array:
        return Array((1,) * (rank - array.ndim) + array.shape, array.dtype)

    if isinstance(operand, Quantized):
        return jax.tree.map(ranked, operand)
    are_floats = dtypes.is_float(operand.dtype) and dtypes.is_float(promoted)
    is_widened_exactly = operand.dtype in dtypes.BYTES or (are_floats and not jax.typeof(operand).weak_type)
    return ranked(operand) if is_widened_exactly else Array(ranked(operand).shape, promoted)


def _result_dtype(out_dtype: DTypeLike) -> np.dtype:
    try:
        dtype = jax.dtypes.canonicalize_dtype(out_dtype)
    except TypeError:
        dtype = None
    if dtype is None or not jnp.issubdtype(dtype, jnp.number):
        raise TypeError(f"out_dtype must be a numeric dtype such as jnp.float32, not {out_dtype!r}")
    return dtype


def _blueprints(op: str, blueprint: Blueprints) -> tuple[tuple[str, Blueprint], ...]:
    by_role, roles = (
        blueprint if isinstance(blueprint, Mapping) else {"forward": blueprint},
        sorted(ROLES[op].values()),
    )
    for role, forced in by_role.items():
        if role not in roles:
            raise ValueError(f"the keys of blueprint for {op} must be among {roles}, not {role!r}")
        if not isinstance(forced, Blueprint | None):
            raise TypeError(f"blueprint must be a ck.Blueprint or a dict of them by pass, not {forced!r}")
        if forced:
            forced.check_fields()
    return tuple((role, forced) for role in roles if (forced := by_role.get(role)))
