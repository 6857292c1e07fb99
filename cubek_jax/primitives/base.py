"""`Pass`, and the JAX primitive that is made from it.

A primitive carries options and no plan: `vmap` and sharding change its shapes after tracing, so it is planned
while it is lowered. It takes the leaves of the operands, and its rules give the pass the pytree again.
"""

import abc
import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef
from jaxlib.mlir import ir

from cubek_jax.primitives import dispatch, interpreters, sharding, xla
from cubek_jax.primitives.liberties import Liberties
from cubek_jax.primitives.sharding import AddUp, Cuts
from pallas_kernels import native
from pallas_kernels.errors import SetupError
from pallas_kernels.native import ffi
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Problem, Results, dtypes
from pallas_kernels.problems.arrays import Leaf, Shaped, described
from pallas_kernels.problems.epilogue import Epilogue
from pallas_kernels.support.compat import lowerings, meshes, private, rules
from pallas_kernels.support.jaxprs import Aval

Arrays = Operands[jax.Array]
Tangents = Mapping[str, jax.Array]  # By name, for the operands or results that have one.
Self = TypeVar("Self", bound="Pass")


class Pass(abc.ABC):
    """The options of one pass. Subclasses are frozen dataclasses."""

    backend: str | None

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    def blueprint(self) -> Blueprint | None:
        return None

    @abc.abstractmethod
    def problem(self, operands: Operands[Array]) -> Problem: ...

    def bind(self: Self, operands: Arrays, vjp: Callable[[Self, Arrays], Results] | None = None) -> Results:
        """Runs the pass. `vjp` is a `jax.custom_vjp` of this method, for reverse mode to go through."""
        problem = self.problem(described(operands))
        leaves, tree = jax.tree.flatten(
            collections.OrderedDict((name, operands[name]) for name in problem.operands)
        )
        # Under shard_map, the transpose of this cast is what sums a weight's gradient across the shards.
        results = _primitive(self.name).bind(
            *private.match_varying_axes(*leaves), bound=Bound(self, tree, vjp)
        )
        return dict(zip(problem.results, results, strict=True))

    def allowing(self, liberties: Liberties) -> "Pass":
        """This pass, free to take the liberties that the whole program has been allowed."""
        return self

    def for_accelerators(self, operands: Arrays) -> Arrays:
        """The operands as a GPU or a TPU should get them."""
        return operands

    def batched(self, operands: Arrays, size: int) -> tuple["Pass", Arrays]:
        """The pass and the operands that handle one more leading axis, of `size` or 1 in each operand."""
        return self, jax.tree.map(lambda array: jnp.broadcast_to(array, (size, *array.shape[1:])), operands)

    @abc.abstractmethod
    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Results, Tangents]:
        """The results, which may include further ones, and their tangents."""

    @abc.abstractmethod
    def transpose(self, name: str, like: "Type", cotangent: jax.Array, known: Arrays) -> jax.Array:
        """The cotangent of an operand in which the pass is linear, from that of the result."""

    @abc.abstractmethod
    def cuts(self, operands: Operands[Array]) -> Cuts:
        """The axes along which the pass can be sharded."""

    def on_shard(self, operands: Arrays, counts: Mapping[str, int], add_up: AddUp | None) -> Results:
        """Runs on one shard, given the number of shards along each cut, and any sum across them."""
        return self.bind(operands)

    def sums(self, operands: Arrays, results: Results) -> tuple[jax.Array, Epilogue | None] | None:
        """For checkify: the sums that the pass computes, if any, and what it applies to them."""
        return None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Type:
    """The type of an operand, which its gradient must have. As a residual it holds no array."""

    aval: Aval

    @staticmethod
    def of(array: jax.Array) -> "Type":
        return Type(jax.typeof(array))

    def conform(self, gradient: jax.Array) -> jax.Array:
        return sharding.like(jnp.broadcast_to(gradient, self.aval.shape), self.aval)


@dataclasses.dataclass(frozen=True)
class Bound:
    """The primitive's one parameter: the pass, the structure of its operands, and any `custom_vjp`."""

    options: Pass
    tree: PyTreeDef
    vjp: Callable[..., Results] | None

    @staticmethod
    def among(parameters: Mapping[str, object]) -> "Bound | None":
        """The `Bound` in an equation's parameters, or None if its primitive is not a pass."""
        bound = parameters.get("bound")
        return bound if isinstance(bound, Bound) else None

    def operands(self, leaves: Sequence[Leaf]) -> Operands[Leaf]:
        return dict(self.tree.unflatten(leaves))

    def problem(self, leaves: Sequence[Shaped]) -> Problem:
        return self.options.problem(described(self.operands(leaves)))

    def cuts(self, leaves: Sequence[Shaped]) -> Cuts:
        return self.options.cuts(described(self.operands(leaves)))

    def plan(self, leaves: Sequence[Shaped], platform: str) -> Plan:
        options, problem = self.options, self.problem(leaves)
        plan = dispatch.plan(options.name, problem, options.backend, options.blueprint, platform)
        if not self.rounds_for(plan):
            return plan
        types = jax.tree.map(lambda array: array.struct, described(self.operands(leaves)))
        rounded = options.problem(described(jax.eval_shape(options.for_accelerators, types)))
        return dispatch.plan(options.name, rounded, options.backend, None, platform)

    def rounds_for(self, plan: Plan) -> bool:
        """Whether a kernel takes its operands `for_accelerators`. A forced blueprint may not suit those."""
        return plan.backend == "hopper" and not self.options.blueprint

    @property
    def places(self) -> dict[str, int]:
        """The index among the leaves of each operand that can be differentiated."""
        places = self.tree.unflatten(range(self.tree.num_leaves))
        return {name: place for name, place in places.items() if isinstance(place, int)}

    def __repr__(self) -> str:
        return repr(self.options)


@functools.cache
def _primitive(name: str) -> core.Primitive:
    primitive = core.Primitive(f"cubek_{name}")
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(private.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda *avals, bound: sharding.result_types(bound.cuts(avals), avals))
    batching.primitive_batchers[primitive] = _batch
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    rules.register_linearization(primitive)
    for platform in ("cpu", "cuda", None):
        mlir.register_lowering(
            primitive, functools.partial(_lower, platform or "another platform"), platform=platform
        )
    interpreters.register(primitive, _in_lax)
    rules.register_checkify_rule(primitive, _checkify)
    return primitive


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, bound: Bound
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(leaves, axes, strict=True))
    size = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    leading = [leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    options, operands = bound.options.batched(bound.operands(leading), size)
    results = options.bind(operands, bound.vjp)
    return list(results.values()), [0] * len(results)


def _jvp(
    leaves: Sequence[jax.Array],
    changes: Sequence[jax.Array | ad.Zero],
    *,
    bound: Bound,
    is_reverse: bool = False,
) -> tuple[list[jax.Array], list[jax.Array | ad.Zero]]:
    options, vjp = bound.options, bound.vjp
    operands, outputs = bound.operands(leaves), bound.problem(leaves).results
    tangents = {
        name: change
        for name, place in bound.places.items()
        if not isinstance(change := changes[place], ad.Zero) and change.dtype != jax.dtypes.float0
    }
    moved: Tangents
    if not (tangents and dtypes.is_inexact(outputs["result"].dtype)):
        results, moved = options.bind(operands), {}
    elif is_reverse and vjp:
        moving = {name: operands[name] for name in tangents}
        results, moved = jax.jvp(lambda moving: vjp(options, {**operands, **moving}), [moving], [tangents])
    else:
        results, moved = options.jvp(operands, tangents)

    def tangent(name: str) -> jax.Array | ad.Zero:
        is_moved = name in moved and dtypes.is_inexact(outputs[name].dtype)
        return moved[name] if is_moved else ad.Zero(jax.typeof(results[name]).to_tangent_aval())

    return [results[name] for name in outputs], list(map(tangent, outputs))


def _transpose(
    cotangents: Sequence[jax.Array | ad.Zero], *leaves: jax.Array, bound: Bound
) -> list[jax.Array | None]:
    gradients: list[jax.Array | None] = [None] * len(leaves)
    if isinstance(cotangent := cotangents[0], ad.Zero):
        return gradients
    known = {
        name: operand
        for name, operand in bound.operands(leaves).items()
        if not ad.is_undefined_primal(operand)
    }
    for name, place in bound.places.items():
        if name not in known:
            like = Type(leaves[place].aval)
            gradients[place] = like.conform(bound.options.transpose(name, like, cotangent, known))
    return gradients


def _lower(
    platform: str, lowering: mlir.LoweringRuleContext, *leaves: ir.Value, bound: Bound
) -> Sequence[ir.Value]:
    with native.shared_by(lowerings.devices(lowering) if platform == "cpu" else 1):
        return _lower_on_own_cores(platform, lowering, leaves, bound)


def _lower_on_own_cores(
    platform: str, lowering: mlir.LoweringRuleContext, leaves: Sequence[ir.Value], bound: Bound
) -> Sequence[ir.Value]:
    avals = lowerings.operand_types(lowering)
    plan, mesh = bound.plan(avals, platform), sharding.mesh_of(avals)
    if plan.backend == "cpu" and lowerings.is_for_export(lowering):
        plan = _exported(bound.options, plan)

    def run(*leaves: jax.Array) -> list[jax.Array]:
        operands = bound.operands(leaves)
        operands = bound.options.for_accelerators(operands) if bound.rounds_for(plan) else operands
        return list(dispatch.run(plan, operands).values())

    def on_shard(counts: Mapping[str, int], add_up: AddUp | None, *leaves: jax.Array) -> list[jax.Array]:
        return list(bound.options.on_shard(bound.operands(leaves), counts, add_up).values())

    if plan.routine is None:
        return meshes.lower_without_mesh(
            functools.partial(_in_lax, bound=bound, platform=platform), lowering, *leaves
        )
    # XLA cannot call back for a shard from inside a shard_map, so there the automatic axes are gathered.
    if (mesh.explicit_axes and not mesh.auto_axes) or (mesh.auto_axes and mesh.manual_axes):
        return mlir.lower_fun(functools.partial(sharding.by_types, bound.cuts(avals), on_shard))(
            lowering, *leaves
        )
    if (devices := lowerings.automatic_devices(lowering)) > 1:
        if plan.backend == "cpu":
            ffi.register()  # JAX's cache may hold the executable, and then no kernel is lowered.
        key = dispatch.fingerprint(bound.options, plan.problem, platform, jax.enable_x64.value)
        partitioned = functools.partial(sharding.by_compiler, bound.cuts(avals), on_shard, devices, key)
        return meshes.lower_without_mesh(partitioned, lowering, *leaves)
    return meshes.lower_without_mesh(run, lowering, *leaves)


def _exported(options: Pass, plan: Plan) -> Plan:
    if options.backend or options.blueprint:
        raise SetupError(
            f"{plan.op} asks for a CPU kernel, which is machine code in this process and cannot be exported; "
            'pass backend="xla", or neither a backend nor a blueprint'
        )
    return Plan(plan.problem, "xla", op=plan.op)


def _in_lax(*leaves: jax.Array, bound: Bound, platform: str = "cpu") -> list[jax.Array]:
    operands = bound.operands(leaves)
    operands = operands if platform == "cpu" else bound.options.for_accelerators(operands)
    return list(xla.run(bound.options.problem(described(operands)), operands, platform).values())


def _checkify(checks: rules.Checks, *leaves: jax.Array, bound: Bound) -> list[jax.Array]:
    """Runs the kernel, and reports what lax would: a NaN from a sum, and the errors of an epilogue."""
    operands = bound.operands(leaves)
    results = bound.options.bind(operands, bound.vjp)
    if computed := bound.options.sums(operands, results):
        sums, epilogue = computed
        checks.look_for_nans(sums)
        if epilogue and jax.typeof(sums).sharding.mesh.empty:  # It was traced for no mesh.
            checks.look_into(lambda sums: epilogue({"sums": sums}), sums)
    return list(results.values())
