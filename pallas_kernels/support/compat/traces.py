"""What JAX knows of the trace in progress, and of the equations that it has made."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from pallas_kernels.support.compat.private import (
    _convert_element_type,
    ad,
    batching,
    config,
    core,
    partial_eval,
    pjit,
    sharding_impls,
    source_info_util,
)
from pallas_kernels.support.jaxprs import Atom, Aval, Equation, is_understood, needed, read


def is_staging() -> bool:
    """Whether a jaxpr is being built, under whatever transformations."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def mapped_size() -> int:
    """The number of examples that the `vmap`s round the current trace map over, if that is known."""
    trace, size = core.trace_ctx.trace, 1
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        count = trace.axis_data.size if isinstance(trace, batching.BatchTrace) else 1
        trace, size = getattr(trace, "parent_trace", None), size * (count if isinstance(count, int) else 1)
    return size


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Turns off the checking and debugging modes that are meant for the caller's code, not for ours."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        jax.check_tracer_leaks(False),
        config.eager_constant_folding(False),
        config.error_checking_behavior_nan("ignore"),
        config.error_checking_behavior_divide("ignore"),
        config.error_checking_behavior_oob("ignore"),
    ):
        yield


def is_derivative(equation: Equation | None = None) -> bool:
    """Whether an equation was made while JAX differentiated, or by default whether it does so now."""
    names = equation.source_info.name_stack if equation else source_info_util.current_name_stack()
    return any(type(entry).__name__ == "Transform" and entry.name != "vmap" for entry in names.stack)


def is_ref(aval: object) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def source_line(equation: Equation) -> str:
    """The file, line and function of the user's code that an equation came from."""
    return source_info_util.summarize(equation.source_info)


@contextlib.contextmanager
def in_place_of(equation: Equation) -> Iterator[None]:
    """Gives new equations the name, the source line and the settings of this one."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with (
        source_info_util.user_context(equation.source_info.traceback, name_stack=names),
        equation.ctx.manager,
    ):
        yield


def rebind(equation: Equation, operands: Sequence[object]) -> list[jax.Array]:
    """The results of an equation on other operands, under its own name and settings."""
    primitive = equation.primitive
    with in_place_of(equation):
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def extend(jaxpr: core.Jaxpr, known: dict[core.Var, Any], wanted: Sequence[Atom]) -> list[jax.Array]:
    """Evaluates some of a jaxpr's values from those that are known. What it computes becomes known too."""
    for equation in needed(jaxpr, wanted, known):
        results = rebind(equation, [read(known, atom) for atom in equation.invars])
        known |= {x: result for x, result in zip(equation.outvars, results, strict=True) if x not in known}
    return [read(known, atom) for atom in wanted]


def one_traceback() -> contextlib.AbstractContextManager[object]:
    """Gives each new equation the caller's traceback. Taking its own is slow, under so deep a stack."""
    return source_info_util.user_context(source_info_util.current().traceback)


def in_scope(name: str) -> contextlib.AbstractContextManager[object]:
    return source_info_util.extend_name_stack(name) if name else contextlib.nullcontext()


@contextlib.contextmanager
def inside(equation: Equation) -> Iterator[None]:
    """Traces as in the equation's body, where a `shard_map` has bound the names of its axes."""
    if equation.primitive.name != "shard_map":
        yield
        return
    with (
        core.extend_axis_env_nd(list(equation.params["mesh"].shape.items())),
        config._check_vma(equation.params["check_vma"]),
    ):
        yield


def is_plain(equation: Equation) -> bool:
    """Whether a rule for its primitive may take its place: it knows all that the equation asks for."""
    return is_understood(equation) and not is_annotated(equation)


def is_annotated(equation: Equation) -> bool:
    """Whether it tells XLA more than what to compute: metadata, where to run, a sharding or a layout."""
    context, parameters, place = equation.ctx, equation.params, _place(equation)
    if equation.primitive is not pjit.jit_p:
        return bool(place or context.xla_metadata)
    shardings = *parameters["in_shardings"], *parameters["out_shardings"]
    layouts = *parameters["in_layouts"], *parameters["out_layouts"]
    is_sharded = not all(isinstance(sharding, sharding_impls.UnspecifiedValue) for sharding in shardings)
    return bool(place or context.xla_metadata or is_sharded or any(layouts))


def is_placed(equation: Equation) -> bool:
    """Whether it tells XLA where to run, or an array's memory or layout. A sharding does not count."""
    parameters, place = equation.params, _place(equation)
    layouts = *parameters.get("in_layouts", ()), *parameters.get("out_layouts", ()), parameters.get("layout")
    return bool(
        place or any(layouts) or (equation.primitive.name == "device_put" and any(parameters["devices"]))
    )


def _place(equation: Equation) -> object:
    """Where `compute_on` asks for it to run, under whichever name this JAX keeps that."""
    context = equation.ctx
    return getattr(context, "compute_type", None) or getattr(context, "compute_on_context_manager", None)


def runs_user_code(equation: Equation) -> bool:
    """Whether it calls code that has its own rule for sharding, or that JAX runs on one device alone."""
    return equation.primitive.name in ("pure_callback", "custom_partitioning", "ffi_call", "call_exported")


def draws_by_number(equation: Equation) -> bool:
    """Whether Threefry's `random_bits` gives the hash of each element's number, as it does by default."""
    with equation.ctx.manager:
        return config.threefry_partitionable.value


def is_ordinary(aval: Aval) -> bool:
    """Whether it has plain sizes, lies in ordinary memory, and stands for no sum yet to be taken."""
    spec, manual = aval.sharding.spec, aval.mat
    is_pending = spec.unreduced or spec.reduced or manual.unreduced or manual.reduced
    is_plain = all(isinstance(size, int) for size in aval.shape)
    return is_plain and aval.memory_space == core.MemorySpace.Device and not is_pending


def is_on_device(aval: Aval) -> bool:
    """Whether it is in ordinary memory, and belongs to no mesh."""
    return aval.memory_space == core.MemorySpace.Device and aval.sharding.mesh.empty


def weakly_typed(x: jax.Array) -> jax.Array:
    return _convert_element_type(x, x.dtype, weak_type=True)


def instantiated(cotangent: jax.Array | SymbolicZero) -> jax.Array:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent
