"""Traces and lowers as if for one device, and reads the shardings that XLA chooses."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib.mlir import ir

from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.compat.lowerings import automatic_devices, operand_types
from pallas_kernels.support.compat.private import (
    config,
    core,
    mesh_lib,
    mlir,
    sharding_impls,
    xla_client,
)
from pallas_kernels.support.jaxprs import Aval, Equation, Jaxpr

# What `jax.set_mesh` sets, which refuses to run under a trace. It moved in jax 0.11.
_SET_MESH = getattr(mesh_lib, "device_context", None) or config.device_context


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    """Traces as if for one device, with neither shardings nor varying axes in the types."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), config._check_vma(False):
        yield


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs computations at once and on one device, whatever is being traced and whatever mesh is set."""
    previous = _SET_MESH.swap_local(mesh_lib.empty_concrete_mesh)
    try:
        with jax.core.eval_context(), without_mesh():
            yield
    finally:
        _SET_MESH.set_local(previous)


@contextlib.contextmanager
def in_place_of(equation: Equation) -> Iterator[None]:
    with traces.in_place_of(equation), without_mesh():
        yield


def has_mesh(jaxpr: Jaxpr) -> bool:
    """Whether any type in a program has a mesh."""
    variables = [
        *jaxprs.opened(jaxpr)[0].invars,
        *(x for equation in jaxprs.walk(jaxpr) for x in equation.outvars),
    ]
    return any(not aval.sharding.mesh.empty for aval in jaxprs.avals(variables) if isinstance(aval, Aval))


def plain(aval: Aval) -> Aval:
    """The type with no mesh. A token's or a ref's stays as it is."""
    with without_mesh():
        return Aval(aval.shape, aval.dtype, aval.weak_type) if isinstance(aval, Aval) else aval


# An identity whose result has another mesh or sharding in its type.
retyped = core.Primitive("cubek_retyped")
retyped.def_abstract_eval(lambda x, aval: aval)
mlir.register_lowering(
    retyped, lambda lowering, x, aval: [mlir.lower_with_sharding_in_types(lowering, x, aval)]
)


def _as_type(x: jax.Array, aval: Aval) -> jax.Array:
    return x if jax.typeof(x) == aval else retyped.bind(x, aval=aval)


def forgotten(x: jax.Array) -> jax.Array:
    """`x`, with no mesh in its type."""
    return x if jax.typeof(x).sharding.mesh.empty else _as_type(x, plain(jax.typeof(x)))


def on_host(constant: Any) -> jax.Array:
    """A constant of a jaxpr, with no mesh in its type."""
    if (aval := jax.typeof(constant)).sharding.mesh.empty:
        return constant
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return forgotten(constant)
    with jax.transfer_guard("allow"):
        return cast(jax.Array, np.array(constant, aval.dtype))


def call_without_mesh(
    function: Callable[..., Sequence[jax.Array]], *tracers: jax.Array
) -> Sequence[jax.Array]:
    """Calls the function of a shard with no mesh. Else its types would pick up any that is set."""
    with without_mesh():
        return function(*map(forgotten, tracers))


def on_each_device(
    function: Callable[..., Sequence[jax.Array]],
    mesh: jax.sharding.Mesh | jax.sharding.AbstractMesh,
    in_specs: Sequence[PartitionSpec],
    out_specs: Sequence[PartitionSpec],
    types: Sequence[Aval],
) -> Callable[..., list[jax.Array]]:
    """`shard_map` over all of a mesh, whatever kinds of axis the operands and the results' `types` have."""
    abstract = mesh.abstract_mesh

    def on_device(*shards: jax.Array) -> list[jax.Array]:
        manual = NamedSharding(jax.sharding.get_abstract_mesh(), PartitionSpec())
        return [
            _as_type(x, jax.typeof(x).update(sharding=manual)) for x in call_without_mesh(function, *shards)
        ]

    def mapped(*operands: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(abstract):
            pairs = zip(operands, in_specs, strict=True)
            typed = [
                _as_type(x, jax.typeof(x).update(sharding=NamedSharding(abstract, spec))) for x, spec in pairs
            ]
            run = jax.shard_map(
                on_device, mesh=mesh, in_specs=tuple(in_specs), out_specs=list(out_specs), check_vma=False
            )
            return list(map(_as_type, run(*typed), types))

    return mapped


def lower_without_mesh(
    function: Callable[..., object], lowering: mlir.LoweringRuleContext, *operands: ir.Value
) -> list[ir.Value]:
    """Lowers `function`, traced `without_mesh`, and gives its results the shardings of their types."""
    inner = lowering.replace(avals_in=list(map(plain, operand_types(lowering))))
    if (count := automatic_devices(lowering)) > 1:
        # custom_partitioning insists on devices, but only counts them. Asking jit for the real ones would
        # forbid abstract meshes, and programs with two meshes.
        devices = sharding_impls.ShardingContext(count, (jax.local_devices()[0],) * count)
        inner = inner.replace(module_context=lowering.module_context.replace(axis_context=devices))
    with without_mesh():
        results = mlir.lower_fun(function, multiple_results=True)(inner, *operands)
    lowering.tokens_out = inner.tokens_out
    return [
        mlir.lower_with_sharding_in_types(lowering, result, aval) if isinstance(aval, Aval) else result
        for result, aval in zip(results, lowering.avals_out, strict=True)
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
