"""Runs the propagation of Shardy, JAX's partitioner, on a program, and reads the shardings that it finds."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding, Sharding
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy, stablehlo

from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat.private import config, mlir
from pallas_kernels.support.jaxprs import Jaxpr

Mesh = jax.sharding.Mesh | AbstractMesh
Dimensions = list[tuple[str, ...]]  # The mesh axes that shard each axis of an array.
_NUMBER = "cubek.number_"
# Shardy has no rules for CHLO's ops, which XLA too expands first.
_PIPELINE = "builtin.module(symbol-dce,func.func(chlo-legalize-to-stablehlo),sdy-propagation-pipeline)"


class Boundary(NamedTuple):
    """What a `jit` is told of its arguments' and its results' shardings, and the mesh set round it."""

    arguments: tuple[Sharding | None, ...]
    results: tuple[Sharding | None, ...]
    mesh: Mesh

    @staticmethod
    def of(arguments: Sequence[object], results: Sequence[object], mesh: Mesh) -> "Boundary":
        """Takes anything but a sharding for none."""
        taken, given = (
            tuple(x if isinstance(x, Sharding) else None for x in own) for own in (arguments, results)
        )
        return Boundary(taken, given, mesh)


def meshes_in(jaxpr: Jaxpr, boundary: Boundary) -> list[Mesh]:
    """The meshes that a program names. Those that have devices come first."""

    def named(thing: object) -> Iterator[Mesh]:
        if isinstance(thing, tuple):
            yield from (mesh for each in thing for mesh in named(each))
        elif isinstance(thing, NamedSharding | Mesh):
            yield thing.mesh if isinstance(thing, NamedSharding) else thing

    things: list[object] = [boundary, *(tuple(equation.params.values()) for equation in jaxprs.walk(jaxpr))]
    things += [getattr(x.aval, "sharding", None) for x in jaxprs.opened(jaxpr)[0].invars]
    found = dict.fromkeys(mesh for mesh in named(tuple(things)) if not mesh.empty)
    return sorted(found, key=lambda mesh: isinstance(mesh, AbstractMesh))


def is_shardy() -> bool:
    return config.use_shardy_partitioner.value


def is_sharded_on_cpu(jaxpr: Jaxpr, boundary: Boundary) -> bool:
    if not (found := meshes_in(jaxpr, boundary)):
        return False
    if isinstance(found[0], AbstractMesh):
        return jax.default_backend() == "cpu"
    return found[0].devices.flat[0].platform == "cpu"


def _lower_tag(_: mlir.LoweringRuleContext, x: ir.Value, *, number: int) -> list[ir.Value]:
    """Notes the number on the op that gave `x`, if that will last. A further op can sway Shardy's choices."""
    if not (isinstance(x, ir.OpResult) and x.owner.operation.name.startswith("stablehlo.")):
        x = stablehlo.ConvertOp(x.type, x).result
    x.owner.attributes[f"{_NUMBER}{number}"] = ir.IntegerAttr.get(ir.IndexType.get(), x.result_number)
    return [x]


# An identity whose sharding `propagated` gives under its number.
tag = core.Primitive("cubek_tag")
tag.def_abstract_eval(lambda x, number: x)
mlir.register_lowering(tag, _lower_tag, cacheable=False)


def propagated(
    function: Callable[..., Sequence[jax.Array]], like: Jaxpr, boundary: Boundary
) -> dict[int, Dimensions | None]:
    """The sharding of each tagged value that has one, in a function of the same types as a jaxpr.

    It is None for a value that is sharded over a part of a mesh axis. The function is lowered as for export,
    and so has no kernel.
    """
    jitted = jax.jit(function, in_shardings=boundary.arguments, out_shardings=list(boundary.results))
    lowered = jitted.trace(*jaxprs.avals(jaxprs.opened(like)[0].invars)).lower(
        lowering_platforms=("cpu",), _private_parameters=mlir.LoweringParameters(for_export=True)
    )
    module, found = lowered.compiler_ir(), dict[int, Dimensions | None]()

    def read(operation: ir.Operation) -> ir.WalkResult:
        attributes = operation.attributes
        for name in attributes if "sdy.sharding" in attributes else ():
            if name.startswith(_NUMBER):
                shardings = sdy.TensorShardingPerValueAttr(attributes["sdy.sharding"]).shardings
                sharding = sdy.TensorShardingAttr(shardings[ir.IntegerAttr(attributes[name]).value])
                found[int(name.removeprefix(_NUMBER))] = _dimensions(sharding)
        return ir.WalkResult.ADVANCE

    with module.context:
        stablehlo.register_stablehlo_passes()
        _as_xla_has_it((functions := ir.SymbolTable(module.operation))["main"].operation, functions)
        passmanager.PassManager.parse(_PIPELINE).run(module.operation)
        module.operation.walk(read)
    return found


def _as_xla_has_it(operation: ir.Operation, functions: ir.SymbolTable) -> None:
    """Rewrites an op, and those inside it, as XLA does first. Shardy's choices depend on a program's form."""
    for inner in [each for region in operation.regions for block in region for each in block.operations]:
        _as_xla_has_it(inner.operation, functions)
    match operation.name:
        case "func.call":
            _put_in_line(operation, functions)
        case "stablehlo.broadcast_in_dim":
            _reshape_if_nothing_repeats(operation)
        case "stablehlo.while":
            _capture_invariants(operation)


def _put_in_line(call: ir.Operation, functions: ir.SymbolTable) -> None:
    """jaxlib's MLIR has the pass for this, but not the interfaces that it needs."""
    callee = (
        functions[ir.FlatSymbolRefAttr(call.attributes["callee"]).value].operation.clone(ip=False).operation
    )
    _as_xla_has_it(callee, functions)
    (block,) = callee.regions[0].blocks
    *body, end = block.operations
    _replace(block.arguments, call.operands)
    _replace(call.results, end.operands)
    for each in body:
        each.move_before(call)
    call.erase()
    callee.erase()


def _reshape_if_nothing_repeats(broadcast: ir.Operation) -> None:
    x, result = broadcast.operands[0], broadcast.result
    axes = list(ir.DenseI64ArrayAttr(broadcast.attributes["broadcast_dimensions"]))
    if math.prod(x.type.shape) == math.prod(result.type.shape) and axes == sorted(axes):
        reshape = stablehlo.ReshapeOp(result.type, x, loc=broadcast.location, ip=ir.InsertionPoint(broadcast))
        for name in set(broadcast.attributes) - {"broadcast_dimensions"}:
            reshape.attributes[name] = broadcast.attributes[name]
        _replace([result], reshape.results)
        broadcast.erase()


def _capture_invariants(loop: ir.Operation) -> None:
    """Makes a loop read from outside what it only passes on."""
    test, body = (region.blocks[0] for region in loop.regions)
    *_, end = body.operations
    for i, operand in enumerate(loop.operands):
        if end.operands[i] == body.arguments[i]:
            _replace([test.arguments[i], body.arguments[i]], [operand, operand])
            end.operands[i] = body.arguments[i]


def _replace(values: Iterable[ir.Value], others: Iterable[ir.Value]) -> None:
    for value, other in zip(values, others, strict=True):
        value.replace_all_uses_with(other)


def _dimensions(sharding: "sdy.TensorShardingAttr") -> Dimensions | None:
    dimensions = [
        list(map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(own).axes))
        for own in sharding.dimension_shardings
    ]
    if any(axis.sub_axis_info for axes in dimensions for axis in axes):
        return None
    return [tuple(axis.name for axis in axes) for axes in dimensions]
