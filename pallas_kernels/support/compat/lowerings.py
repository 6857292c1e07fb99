"""What a lowering rule can know of its program: the platforms, and the devices."""

import re
from typing import cast

from jaxlib.mlir import ir

from pallas_kernels.support.compat.private import (
    mlir,
    sharding_impls,
)
from pallas_kernels.support.jaxprs import Aval

# Calls, transformations and control flow.
_NOT_LAYERS = re.compile(
    r"jit\(.*?\)|\w+\(|\)|\b(while/(body|cond)|cond/branch_\w+)\b"
    r"|\b(checkpoint|closed_call|custom_partitioning|eval_jaxpr|rematted_computation|shard_map)\b"
)


def operand_types(lowering: mlir.LoweringRuleContext) -> list[Aval]:
    return cast(list[Aval], list(lowering.avals_in))


def layer_in(path: str) -> str:
    """The model's own scopes in the name that JAX gives to lowered code."""
    return "/".join(filter(None, _NOT_LAYERS.sub("", path).split("/")))


def named_for_traces(lowering: mlir.LoweringRuleContext, name: str) -> ir.Location:
    """A location for new ops. XLA names an instruction, and so its events, by the last part of that alone."""
    label = "-".join(re.findall(r"[\w.]+", f"{layer_in(str(lowering.name_stack))}/{name}"))
    named = ir.Location.name(f"{lowering.name_stack}/{label}".lstrip("/"), childLoc=ir.Location.unknown())
    return ir.Location.name(f"{name}:", childLoc=named)  # JAX reads this form when it puts a call in line.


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
