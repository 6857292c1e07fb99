"""Traces and lowers as if for one device, and reads the shardings that XLA chooses."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxlib.mlir import ir

from pallas_kernels.support.compat.lowerings import automatic_devices, operand_types
from pallas_kernels.support.compat.private import (
    config,
    core,
    mlir,
    sharding_impls,
    xla_client,
)
from pallas_kernels.support.jaxprs import Aval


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
    """Calls a `custom_partitioning` shard with no mesh. Its types pick up any set while XLA compiles."""
    with without_mesh():
        return function(*map(_forget_mesh.bind, tracers))


def lower_without_mesh(
    function: Callable[..., object], lowering: mlir.LoweringRuleContext, *operands: ir.Value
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
