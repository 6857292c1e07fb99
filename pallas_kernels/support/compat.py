"""Every private JAX import, and every difference between the supported JAX versions."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, cast

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxlib.mlir import ir

from pallas_kernels.support import jaxprs, versions
from pallas_kernels.support.jaxprs import Aval, Equation

with versions.relying_on("jax", jax.__version__):
    from jax._src import checkify, config, core, pjit, sharding_impls, source_info_util, traceback_util
    from jax._src.array import ArrayImpl
    from jax._src.core import Trace
    from jax._src.core import auto_insert_reshard as match_varying_axes
    from jax._src.core import trace_state_clean as is_eager
    from jax._src.dispatch import apply_primitive
    from jax._src.interpreters import ad, batching, mlir, partial_eval
    from jax._src.interpreters.mlir import lower_jaxpr_to_module
    from jax._src.lax.lax import _convert_element_type, canonicalize_precision
    from jax._src.lib import xla_client
    from jax._src.numpy import array_methods
    from jax._src.pjit import _run_python_pjit
    from jax._src.state.indexing import NDIndexer, Slice
    from jax._src.util import fun_name, weakref_lru_cache, wraps

__all__ = [
    "ArrayImpl",
    "NDIndexer",
    "Slice",
    "Trace",
    "apply_primitive",
    "canonicalize_precision",
    "fun_name",
    "is_eager",
    "match_varying_axes",
    "weakref_lru_cache",
]

Function = Callable[..., object]

# For `jit(inline=...)`: while tracing. From 0.12, True means while lowering.
_INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def hide_frames(file: str) -> None:
    """For code that stands between a user's line and JAX's, so that messages still name the user's."""
    source_info_util.register_exclusion(file)
    traceback_util.register_exclusion(file)


hide_frames(__file__)


def is_inlined(parameters: Mapping[str, object]) -> bool:
    """Whether these are the parameters of a `jit` that stands for one operation, such as `jnp.matmul`."""
    return parameters.get("inline") in (True, _INLINE)


def is_asked_by_matmul_operator() -> bool:
    """For a `__jax_array__` property. JAX's `x @ y` converts a `y` that has one, and defers to others."""
    return sys._getframe(2).f_code is array_methods._operator_matmul.__code__


def is_ref(aval: object) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def source_line(equation: Equation) -> str:
    """The file, line and function of the user's code that an equation came from."""
    return source_info_util.summarize(equation.source_info)


def rebind(equation: Equation, operands: Sequence[object]) -> list[jax.Array]:
    """The results of an equation on other operands, under its own name and settings."""
    primitive, source = equation.primitive, equation.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def in_scope(name: str) -> contextlib.AbstractContextManager[object]:
    return source_info_util.extend_name_stack(name) if name else contextlib.nullcontext()


def is_annotated(equation: Equation) -> bool:
    """Whether it tells XLA more than what to compute: metadata, where to run, a sharding or a layout."""
    context, parameters = equation.ctx, equation.params
    place = getattr(context, "compute_type", None) or getattr(context, "compute_on_context_manager", None)
    if equation.primitive is not pjit.jit_p:
        return bool(place or context.xla_metadata)
    shardings = *parameters["in_shardings"], *parameters["out_shardings"]
    layouts = *parameters["in_layouts"], *parameters["out_layouts"]
    is_sharded = not all(isinstance(sharding, sharding_impls.UnspecifiedValue) for sharding in shardings)
    return bool(place or context.xla_metadata or is_sharded or any(layouts))


def is_on_device(aval: Aval) -> bool:
    """Whether it is in ordinary memory, and belongs to no mesh."""
    return aval.memory_space == core.MemorySpace.Device and aval.sharding.mesh.empty


def precede_jit_lowering(rule: Callable[..., Sequence[ir.Value] | None]) -> None:
    """Offers each nested `jit` to `rule`, and to JAX's own rule if that gives None."""
    entry = mlir._lowerings[pjit.jit_p]

    def both(*arguments: Any, **parameters: Any) -> Any:
        results = rule(*arguments, **parameters)
        return entry.rule(*arguments, **parameters) if results is None else results

    mlir._lowerings[pjit.jit_p] = dataclasses.replace(entry, rule=both)


def precede_lowering_for_one_cpu(look: Callable[[jaxprs.Jaxpr], None]) -> None:
    """Shows `look` each whole program that is about to be lowered for one CPU device of this process."""

    def both(name: str, jaxpr: Any, **options: Any) -> Any:
        is_local = tuple(options["platforms"]) == ("cpu",) and not options["lowering_parameters"].for_export
        if is_local and getattr(options["axis_context"], "num_devices", 0) == 1:
            look(jaxpr)
        return lower_jaxpr_to_module(name, jaxpr, **options)

    mlir.lower_jaxpr_to_module = both  # type: ignore[assignment]


def intercept_jit_calls(rule: Callable[[Trace, Any, Callable[[Any], object]], object]) -> None:
    """`rule(trace, parameters, run)` stands for `run(parameters)` in each call that leaves `jit`'s fast path.

    If `run` finds no trace current, the next call like this one takes the fast path to what it compiled.
    """

    @functools.wraps(_run_python_pjit)  # A pickled `jit` then refers to it by JAX's name.
    def intercepted(call: Any, *arguments: Any, **options: Any) -> object:
        def run(parameters: Any) -> object:
            return _run_python_pjit(call._replace(params=parameters), *arguments, **options)

        return rule(core.trace_ctx.trace, call.params, run)

    pjit._run_python_pjit = intercepted  # type: ignore[assignment]


def forced_interpreter() -> object:
    """The parameters of the enclosing `plgpu.force_gpu_interpret_mode`, or None."""
    return config.pallas_tpu_interpret_mode_context_manager.value


def read_only_ref() -> object:
    """The type of a ref that `plgpu.inline_mgpu` only reads. From 0.12 a kernel's input must be one."""
    from jax.experimental.pallas.mosaic_gpu import RefType

    fields: dict[str, Any] = {"write": False} if hasattr(RefType, "write") else {}
    return RefType(**fields)


def ref_union(*buffers: object) -> object:
    """Buffers that share their memory. The class moved in 0.12."""
    from jax.experimental import pallas
    from jax.experimental.pallas import mosaic_gpu

    return (pallas if hasattr(pallas, "RefUnion") else mosaic_gpu).RefUnion(*buffers)


def pipeline_registers(producer: int, owned: int) -> int:
    """The `memory_registers` of a warp-specialized pipeline, in a block whose warpgroups own `owned` in all.

    Pallas divides 512 less this number among the consumers. Five warpgroups start with only 5 x 96, so their
    consumers would wait for ever.
    """

    class Registers(int):
        def __rsub__(self, assumed: int) -> int:
            return owned - producer

    return Registers(producer)


def pipeline_allocations(buffers: Sequence[object], filled: object, freed: object) -> dict[str, object]:
    """What a warp-specialized pipeline's `get_allocations` would give, with the caller's own buffers."""
    return {
        "flat_in_smem_refs": list(buffers),
        "flat_out_smem_refs": [],
        "flat_produced_barrier_refs": [filled],
        "flat_consumed_barrier_refs": [freed],
    }


def new_cpu_client() -> Any:
    """One with its own pool of threads."""
    return xla_client.make_cpu_client()


def gpu_interpreter() -> tuple[ModuleType, ModuleType]:
    """The callbacks and the jaxpr interpreter behind Mosaic GPU's interpret mode, for the simulator."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

    return gpu_callbacks, jaxpr_interpret


def weakly_typed(x: jax.Array) -> jax.Array:
    return _convert_element_type(x, x.dtype, weak_type=True)


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Turns off the checking and debugging modes that are meant for the caller's code, not for ours."""
    with (
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.disable_jit(False),
        config.eager_constant_folding(False),
        config.error_checking_behavior_nan("ignore"),
        config.error_checking_behavior_divide("ignore"),
        config.error_checking_behavior_oob("ignore"),
    ):
        yield


def register_linearization(primitive: core.Primitive) -> None:
    """Linearizes by the primitive's JVP rule, and passes that rule `is_reverse=True` under `jax.vjp`."""

    def rule(is_vjp: bool, nonzeros: Sequence[bool], *primals: jax.Array, **params: object) -> object:
        return ad.fallback_linearize_rule(primitive, is_vjp, nonzeros, *primals, is_reverse=is_vjp, **params)

    ad.primitive_linearizations[primitive] = rule


def is_jitted(function: object) -> bool:
    return type(function) is type(jax.numpy.matmul)


def jitted_again(jitted: Any, wrap: Callable[[Function], Function]) -> Function:
    """`jit(wrap(function), **options)`, for `jitted = jit(function, **options)`."""
    return pjit._cpp_pjit(wrap(jitted._fun), jitted._jit_info)


def standing_for(function: Function, jitted: Any) -> Function:
    """`jitted`, with the attributes of `function`. It keeps that alive, and so does each copy of it.

    An attribute could not: `functools.wraps` overwrites those, and `copy` and `pickle` drop them.
    """
    state = jitted.__getstate__()
    compile_and_call = state["cache_miss"]

    def cache_miss(*args: object, **kwargs: object) -> object:
        return compile_and_call(*args, **kwargs)

    cache_miss.__wrapped__ = function  # type: ignore[attr-defined]
    result = jitted.__new__(type(jitted))
    result.__setstate__(state | {"cache_miss": cache_miss})
    wraps(function)(result)
    result._fun, result._jit_info = jitted._fun, jitted._jit_info
    return result


@dataclasses.dataclass
class Checks:
    """What checkify has found, while it interprets one primitive. From 0.11 it passes a context along."""

    primitive: core.Primitive
    context: Sequence[Any]
    error: checkify.Error
    enabled: frozenset[Any]

    def look_for_nans(self, x: jax.Array) -> None:
        self.error = checkify.check_nans(*[self.primitive, *self.context, self.error, self.enabled, [x]])

    def look_into(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> None:
        self.run(jax.make_jaxpr(function)(x), x)

    def run(self, jaxpr: Any, *operands: jax.Array) -> list[jax.Array]:
        arguments: list[Any] = [*self.context, jaxpr, self.enabled, self.error, *operands]
        self.error, results = checkify.checkify_jaxpr(*arguments)
        return results


def register_checkify_rule(primitive: core.Primitive, rule: Function) -> None:
    """`rule` takes `Checks`, the operands and the parameters, and gives the results."""
    first = 3 if hasattr(checkify, "CheckifyContext") else 2

    def adapted(*arguments: Any, **params: object) -> tuple[checkify.Error, object]:
        *context, error, enabled = arguments[:first]
        checks = Checks(primitive, context, error, enabled)
        results = rule(checks, *arguments[first:], **params)
        return checks.error, results

    checkify.error_checks[primitive] = adapted


def pallas_cost_rules() -> dict[core.Primitive, Function]:
    from jax._src.pallas import cost_estimate

    return cost_estimate._cost_rules


def pallas_cost(function: Function, *operands: jax.ShapeDtypeStruct) -> object:
    from jax._src.pallas import cost_estimate

    return cost_estimate.cost_estimate_jaxpr(jax.make_jaxpr(function)(*operands))


def mapped_size() -> int:
    """The number of examples that the `vmap`s round the current trace map over, if that is known."""
    trace, size = core.trace_ctx.trace, 1
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        count = trace.axis_data.size if isinstance(trace, batching.BatchTrace) else 1
        trace, size = getattr(trace, "parent_trace", None), size * (count if isinstance(count, int) else 1)
    return size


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


def is_staging() -> bool:
    """Whether a jaxpr is being built, under whatever transformations."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def instantiated(cotangent: jax.Array | SymbolicZero) -> jax.Array:
    return ad.zeros_like_aval(cotangent.aval) if isinstance(cotangent, SymbolicZero) else cotangent


def operand_types(lowering: mlir.LoweringRuleContext) -> list[Aval]:
    return cast(list[Aval], list(lowering.avals_in))


def is_for_export(lowering: mlir.LoweringRuleContext) -> bool:
    return lowering.module_context.lowering_parameters.for_export


def is_only_for_cpu(lowering: mlir.LoweringRuleContext) -> bool:
    """And for this process."""
    platforms = lowering.platforms or lowering.module_context.platforms
    return tuple(platforms) == ("cpu",) and not is_for_export(lowering)


def is_partitioned(lowering: mlir.LoweringRuleContext) -> bool:
    """Whether XLA or a `shard_map` spreads it over devices."""
    context = lowering.module_context.axis_context
    return not isinstance(context, sharding_impls.ShardingContext) or context.num_devices > 1


def automatic_devices(lowering: mlir.LoweringRuleContext) -> int:
    """The number of devices that XLA partitions this lowering over. Inside `shard_map` it is 1."""
    return getattr(lowering.module_context.axis_context, "num_devices", 1)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Traces as if for one device, with neither shardings nor varying axes in the types."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), config._check_vma(False):
        yield


def _plain(aval: Aval) -> Aval:
    with without_mesh():
        return core.ShapedArray(aval.shape, aval.dtype)


_forget_mesh = core.Primitive("cubek_forget_mesh")
_forget_mesh.def_abstract_eval(_plain)
mlir.register_lowering(_forget_mesh, lambda _, x: [x])


def call_without_mesh(function: Callable[..., list[jax.Array]], *tracers: jax.Array) -> list[jax.Array]:
    """For a `custom_partitioning` shard, whose types pick up any mesh that is set while XLA compiles."""
    with without_mesh():
        return function(*map(_forget_mesh.bind, tracers))


def lower_without_mesh(
    function: Function, lowering: mlir.LoweringRuleContext, *operands: ir.Value
) -> list[ir.Value]:
    """Lowers `function`, traced `without_mesh`, and gives its results the shardings of their types."""
    inner = lowering.replace(avals_in=list(map(_plain, operand_types(lowering))))
    if (count := automatic_devices(lowering)) > 1:
        # custom_partitioning insists on devices, but only counts them. Asking jit for the real ones would
        # forbid abstract meshes, and programs with two meshes.
        devices = sharding_impls.ShardingContext(count, (jax.local_devices()[0],) * count)
        inner = inner.replace(module_context=lowering.module_context.replace(axis_context=devices))
    with without_mesh():
        results = mlir.lower_fun(function, multiple_results=True)(inner, *operands)
    return [
        mlir.lower_with_sharding_in_types(lowering, *pair)
        for pair in zip(results, lowering.avals_out, strict=True)
    ]


def tiles(array: jax.ShapeDtypeStruct, devices: int) -> np.ndarray:
    """The devices of an array that XLA has sharded, with an axis for each of its own and one for replicas."""
    sharding = array.sharding and array.sharding._to_xla_hlo_sharding(array.ndim)
    if sharding is None or not sharding.is_tiled():
        return np.arange(devices).reshape(*[1] * array.ndim, -1)
    counts = sharding.tile_assignment_dimensions()[: array.ndim]
    return np.reshape(sharding.tile_assignment_devices(), (*counts, -1))


def tiled(devices: np.ndarray) -> jax.sharding.Sharding:
    """The inverse of `tiles`."""
    sharding = xla_client.HloSharding.subgroup_with_device_ordering(
        np.ascontiguousarray(devices, np.int64), [xla_client.OpSharding.Type.REPLICATED]
    )
    return sharding_impls.GSPMDSharding((jax.local_devices()[0],) * devices.size, sharding)
