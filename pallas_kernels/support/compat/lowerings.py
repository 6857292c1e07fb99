"""What a lowering rule can know of its program: the platforms, and the devices."""

import re
from typing import cast

from jaxlib.mlir import ir

from pallas_kernels.support.compat.private import (
    mlir,
    sharding_impls,
)
from pallas_kernels.support.jaxprs import Aval


def operand_types(lowering: mlir.LoweringRuleContext) -> list[Aval]:
    return cast(list[Aval], list(lowering.avals_in))


def named_for_traces(lowering: mlir.LoweringRuleContext, name: str) -> ir.Location:
    """A location for new ops. XLA names an instruction, and so its events, by the last part of that alone."""
    scopes = (entry.name for entry in lowering.name_stack.stack if type(entry).__name__ == "Scope")
    label = "-".join(
        re.findall(r"[\w.]+", "/".join([*(x for x in scopes if not x.startswith("jit(")), name]))
    )
    return ir.Location.name(f"{lowering.name_stack}/{label}".lstrip("/"), childLoc=ir.Location.current)


def is_for_export(lowering: mlir.LoweringRuleContext) -> bool:
    return lowering.module_context.lowering_parameters.for_export


def is_only_for_cpu(lowering: mlir.LoweringRuleContext) -> bool:
    """Whether the program is lowered for the CPU alone, and for this process rather than for export."""
    platforms = lowering.platforms or lowering.module_context.platforms
    return tuple(platforms) == ("cpu",) and not is_for_export(lowering)


def is_partitioned(lowering: mlir.LoweringRuleContext) -> bool:
    """Whether XLA will yet divide the program among devices. It will not under a `shard_map` of all axes."""
    context = lowering.module_context.axis_context
    if isinstance(context, sharding_impls.SPMDAxisContext):
        return any(size > 1 for name, size in context.mesh.shape.items() if name not in context.manual_axes)
    return devices(lowering) > 1


def devices(lowering: mlir.LoweringRuleContext) -> int:
    """The number of devices that run the program, in all processes."""
    context = lowering.module_context.axis_context
    return (
        context.mesh.size
        if isinstance(context, sharding_impls.SPMDAxisContext)
        else automatic_devices(lowering)
    )


def automatic_devices(lowering: mlir.LoweringRuleContext) -> int:
    """The number of devices that XLA partitions this lowering over. Inside `shard_map` it is 1."""
    return getattr(lowering.module_context.axis_context, "num_devices", 1)
