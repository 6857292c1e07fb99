"""`explain`: the plans of every pass in a function, and their facts in words."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
from jax.extend import core
from jax.sharding import NamedSharding

from cubek_jax.primitives import dispatch, fused
from cubek_jax.primitives.base import Bound
from cubek_jax.programs import forwarding, gains, jit, lax_rules, marking
from cubek_jax.tools.summary import Work, summary
from pallas_kernels import native, problems
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Chain, Fused, Problem, Product, Recurrence, dtypes, leaves
from pallas_kernels.problems.formula import IDENTITIES, PRIMITIVES
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import meshes, partitioner, traces
from pallas_kernels.support.compat.partitioner import Boundary
from pallas_kernels.support.jaxprs import Atom, Aval, Equation, Jaxpr

_PLATFORMS = {"cpu": "cpu", "cuda": "cuda", "gpu": "cuda", "rocm": "rocm", "tpu": "tpu"}
# What a routine's blueprint is for, where that is not the problem itself.
_BLUEPRINT_SUBJECTS = {
    "winograd": "the matmul at Winograd's points",
    "winograd_apart": "the matmul between Winograd's transforms",
    "overlap_add": "the product whose frames are then added",
}
# The primitives that XLA runs as one loop with their neighbours, and those that it does not run at all.
_FREE = frozenset({"reshape", "squeeze", meshes.retyped.name, *IDENTITIES})
_LOOPED = frozenset({*PRIMITIVES, *_FREE, "broadcast_in_dim", "iota"})
_COLLECTIVES = frozenset({"all_gather", "all_to_all", "pmax", "pmin", "ppermute", "psum", "reduce_scatter"})
# The primitives whose jaxprs are not programs to walk: they combine two elements, or are a kernel.
_SCALAR_BODIES = frozenset(
    {"reduce", "reduce_window", "scatter", "scatter-add", "scatter_add", "pallas_call"}
)


class _LaxProblem(NamedTuple):
    operands: dict[str, Array]
    results: dict[str, Array]


class Plans(tuple[Plan, ...]):
    """A tuple of plans that prints as a summary of the whole program."""

    works: Sequence[Work] = ()
    unfused: Sequence[str] = ()  # Why each part of a sharded program is left to XLA's partitioner.

    def __repr__(self) -> str:
        return summary(self.works, self.unfused)

    def table(self) -> str:
        """One row for each plan."""
        header = "op", "operands", "backend", "routine", "blueprint", "grid", "bounds checks", "why"
        rows = [header, *map(_row, self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., object], *args: object, platform: str | None = None, **kwargs: object) -> Plans:
    """The plan of each kernel that `jax.jit(fn)(*args, **kwargs)` would run, in order. Nothing is compiled.

    The result prints as one screen: the totals, the kernels by layer, and what was left to XLA and why. Its
    `table()` has a row for each plan. An op that the kernels do not cover has a plan too, with the reason.
    Shapes are one device's in a fused program and inside `shard_map`, and else those of the whole arrays.

    Args:
      fn: any function that can be traced; `jax.grad(f)` shows the backward passes too, and `ck.jit(f)` what
        is fused.
      *args: arrays or `jax.ShapeDtypeStruct`s, in any pytrees. These may hold other things too, as an
        Equinox model does.
      platform: "cpu", "cuda" (or "gpu"), "rocm" or "tpu"; by default JAX's default.
      **kwargs: more of the same.

    Example:
      >>> (plan,) = ck.explain(ck.matmul, jnp.ones((64, 32)), jnp.ones((32, 16)), platform="cpu")
      >>> plan.op, plan.backend
      ('matmul', 'cpu')
    """
    platform = platform or jax.default_backend()
    if platform not in _PLATFORMS:
        raise ValueError(f'platform must be "cpu", "cuda", "gpu", "rocm" or "tpu", not {platform!r}')
    fn = forwarding.carried(fn)
    try:
        traced, boundary = _traced(fn, (args, kwargs), lambda leaf: True)
    except (TypeError, ValueError):  # Some leaf is no array, or is needed as a Python value.
        traced, boundary = _traced(
            fn, (args, kwargs), lambda leaf: hasattr(leaf, "shape") and hasattr(leaf, "dtype")
        )
    devices = max((mesh.size for mesh in partitioner.meshes_in(traced, boundary)), default=1)
    divided, unfused = jit.divided(traced, boundary) if _PLATFORMS[platform] == "cpu" else (None, ())
    walk = _Walk(_PLATFORMS[platform], devices > 1, list(unfused))
    with native.shared_by(devices if walk.platform == "cpu" else 1):
        works = list(walk.works(jaxprs.pruned(divided or traced)))
    plans = Plans(dataclasses.replace(work.plan, reason=_reason(work.plan)) for work in works if work.plan)
    plans.works, plans.unfused = works, walk.unfused
    return plans


def _traced(
    fn: Callable[..., object], arguments: object, is_traced: Callable[[object], bool]
) -> tuple[Jaxpr, Boundary]:
    given, structure = jax.tree.flatten(arguments)

    def call(traced: dict[int, jax.Array]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(structure, (dict(enumerate(given)) | traced).values())
        return [leaf for leaf in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(leaf, jax.Array)]

    jaxpr = jax.make_jaxpr(call)(traced := {i: leaf for i, leaf in enumerate(given) if is_traced(leaf)})
    shardings = [getattr(leaf, "sharding", None) for leaf in traced.values()]
    on_meshes = [own if isinstance(own, NamedSharding) else None for own in shardings]
    return jaxpr, Boundary.of(on_meshes, [None] * len(jaxpr.out_avals), jax.sharding.get_abstract_mesh())


@dataclasses.dataclass(frozen=True)
class _Walk:
    """Goes through a program as lowering will. `layer` and `repeats` are those of the jaxpr that it is in."""

    platform: str
    is_partitioned: bool
    unfused: list[str]
    layer: tuple[str, ...] = ()
    repeats: int = 1

    def works(self, jaxpr: Jaxpr) -> Iterator[Work]:
        body = jaxprs.opened(jaxpr)[0]
        # XLA keeps a value in registers if only elementwise work gives and reads it.
        looped = [equation for equation in body.eqns if equation.primitive.name in _LOOPED]
        others = [equation for equation in body.eqns if equation.primitive.name not in _LOOPED]
        unstored = {variable for equation in looped for variable in equation.outvars}
        unstored -= _variables(body.outvars, *(equation.invars for equation in others))
        for equation in body.eqns:
            inner = dataclasses.replace(self, layer=(*self.layer, *jaxprs.scopes(equation)))
            if bodies := inner._bodies(equation):
                inner = dataclasses.replace(
                    inner,
                    repeats=self.repeats * equation.params.get("length", 1),
                    is_partitioned=self.is_partitioned and not _is_all_manual(equation),
                )
                with traces.inside(equation):
                    works = [work for body in bodies for work in inner.works(body)]
                yield from works
            elif equation.primitive.name not in _FREE:
                moved = jaxprs.avals(_variables(equation.invars, equation.outvars) - unstored)
                nbytes = sum(
                    _count(aval.size) * aval.dtype.itemsize for aval in moved if isinstance(aval, Aval)
                )
                yield inner._work(equation, nbytes)

    def _bodies(self, equation: Equation) -> list[Jaxpr]:
        if self.platform == "cpu" and marking.is_fused(equation):
            avals = jaxprs.avals(equation.invars)
            with equation.ctx.manager:
                if body := jit.fusing(equation.params, self.is_partitioned, fused.describe):
                    with meshes.without_mesh():
                        return [jax.make_jaxpr(body)(*map(meshes.plain, avals))]
                if not self.unfused:
                    self.unfused.append("a shard_map round it leaves some axes or some sums to XLA")
                return [jax.make_jaxpr(jit.by_passes(equation.params))(*avals)]
        return (
            [] if equation.primitive.name in _SCALAR_BODIES else list(core.jaxprs_in_params(equation.params))
        )

    def _work(self, equation: Equation, nbytes: int) -> Work:
        name, plan = equation.primitive.name, self._plan(equation)
        if plan:
            name, why = plan.op, _reason(plan) if plan.backend == "xla" else ""
        elif equation.primitive in lax_rules.RULES:
            why = _why_declined(equation, self.platform)
        elif name in _LOOPED or name.startswith("reduce_"):
            name, why = "elementwise work and sums", "small, or not fused"
        else:
            why = "it is a collective" if name in _COLLECTIVES else "it has no kernel"
        if plan and isinstance(plan.problem, Fused):
            nbytes = problems.nbytes(plan.problem)  # Its constants are no operands of the equation.
        flops = _count(_flops(equation, plan))
        return Work(name, "/".join(self.layer), self.repeats * flops, self.repeats * nbytes, plan, why)

    def _plan(self, equation: Equation) -> Plan | None:
        def numbered(atoms: Sequence[Atom]) -> dict[str, Array]:
            return {str(i): Array.like(aval) for i, aval in enumerate(jaxprs.avals(atoms))}

        if bound := Bound.among(equation.params):
            return bound.plan(jaxprs.avals(equation.invars), self.platform)
        if equation.primitive is fused.placeholder:
            return dispatch.plan_on_cpu(equation.params["op"], equation.params["problem"])
        if obstacle := lax_rules.why_left(equation):
            problem = _LaxProblem(numbered(equation.invars), numbered(equation.outvars))
            return Plan(cast(Problem, problem), "xla", op=equation.primitive.name, obstacle=obstacle)
        return None


def _is_all_manual(equation: Equation) -> bool:
    """Whether it is a `shard_map` inside which no axis of the mesh is left to divide."""
    if equation.primitive.name != "shard_map":
        return False
    mesh = equation.params["mesh"]
    manual = {*equation.params["newly_manual_axes"], *mesh.manual_axes}
    return all(size == 1 or name in manual for name, size in mesh.shape.items())


def _variables(*groups: Sequence[Atom]) -> set[core.Var]:
    return {atom for group in groups for atom in group if isinstance(atom, core.Var)}


def _count(amount: object) -> int:
    """`amount` as an int, or 0 if it is symbolic."""
    return int(amount) if isinstance(amount, numbers.Integral) else 0


def _flops(equation: Equation, plan: Plan | None) -> object:
    core_problem = (plan.core or plan).problem if plan else None
    if isinstance(core_problem, Product | Chain | Recurrence):
        return 2 * core_problem.products
    if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    _, rhs, result = jaxprs.avals([*equation.invars, *equation.outvars])
    axes = equation.params["dimension_numbers"]
    summed = axes[0][1] if equation.primitive.name == "dot_general" else axes.rhs_spec[1:]
    return 2 * result.size * math.prod(rhs.shape[axis] for axis in summed)


def _why_declined(equation: Equation, platform: str) -> str:
    if platform != "cpu":
        return f"the program is for {platform}"
    is_known = all(_count(aval.size) for aval in jaxprs.avals([*equation.invars, *equation.outvars]))
    if is_known and not gains.gains(gains.Op.of(equation), is_fused=True):
        return "XLA is as fast on this shape"
    return "outside ck.jit, or of a kind that has no kernel"


def _reason(plan: Plan) -> str:
    if plan.backend == "xla":
        return plan.obstacle or "asked for"
    if plan.routine is None:
        return "an array is empty, so no kernel runs"
    is_hopper = plan.backend == "hopper"
    clauses = ["asked for" if plan.is_named else f"the default on {'Hopper' if is_hopper else 'CPU'}"]
    subject = _BLUEPRINT_SUBJECTS.get((plan.core or plan).routine or "")
    if plan.origin:
        clauses.append(f"blueprint {plan.origin}, for {subject}" if subject else f"blueprint {plan.origin}")
    elif not is_hopper:
        clauses.append("no blueprint")
    notes = [f"{plan.routine} routine"] if is_hopper else []
    if not is_hopper and plan.blueprint and plan.blueprint.tile.m > 1:
        notes.append(_on_tiles(cast(Product, (plan.core or plan).problem)))
    if plan.loaders:
        notes.append(f"{plan.stages} stages by {' and '.join(plan.loaders)}")
    if plan.left_to_xla == "reduce_sum" and plan.routine != "elementwise":
        notes.append("XLA adds the partial sums")
    elif plan.left_to_xla:
        notes.append(f"XLA applies the epilogue, for its '{plan.left_to_xla}'")
    return "; ".join(filter(None, [*clauses, ", ".join(notes)]))


def _on_tiles(problem: Product) -> str:
    unit = "AMX" if native.settings().target.has_amx else "AMX's software form"
    rounds = problem.parts and any(factor.dtype != dtypes.BFLOAT16 for factor in problem.factors)
    return f"on {unit}" + (f", with each factor rounded to {problem.parts} bf16" if rounds else "")


def _row(plan: Plan) -> tuple[str, ...]:
    cells = (
        plan.op,
        " ".join(map(str, leaves(plan.problem.operands))),
        plan.backend,
        (plan.core or plan).routine,
        str(plan.blueprint or ""),
        "x".join(map(str, plan.grid)),
        ",".join(plan.bounds_checks),
        plan.reason,
    )
    return tuple(cell or "-" for cell in cells)
