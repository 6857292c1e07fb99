"""The private and the changing parts of Mosaic GPU, and of its interpreter."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from pallas_kernels.support.compat.private import (
    config,
    xla_client,
)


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
    """A new CPU client, with its own pool of threads."""
    return xla_client.make_cpu_client()


def gpu_interpreter() -> tuple[ModuleType, ModuleType]:
    """The callbacks and the jaxpr interpreter behind Mosaic GPU's interpret mode, for the simulator."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

    return gpu_callbacks, jaxpr_interpret
