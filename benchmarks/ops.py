"""What the benchmarks of single ops share: their flags, and one case from three spellings of an op."""

import ast
import functools
import json
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import cubek_jax as ck
from benchmarks import harness
from benchmarks.harness import Rival, Spec, Tensor

SHAPE = flags.DEFINE_string(
    "shape", None, "One workload of your own, as JSON like an entry of workloads.json."
)
DTYPE = flags.DEFINE_enum(
    "dtype", "float32", ["float32", "bfloat16", "float16", "float64"], "The operands' dtype."
)
PASS = flags.DEFINE_enum(
    "pass", "both", ["forward", "both"], "The forward pass alone, or with all gradients."
)
BACKEND = flags.DEFINE_enum("backend", None, ["cpu", "hopper", "interpret", "xla"], "Our backend.")
BLUEPRINT = flags.DEFINE_string(
    "blueprint",
    None,
    "Forces the forward pass, written as ck.explain prints it: 'tile=1x8x1 partition=6x2x4 ...'.",
)
AUTOTUNE = flags.DEFINE_float(
    "autotune", 0, "Also race blueprints tuned for this many seconds, and not kept."
)
EXPLAIN = flags.DEFINE_bool("explain", False, "Print each workload's plans.")

Order = Sequence[int] | None  # Of the axes in memory.
Spelling = Callable[..., jax.Array]


def blueprint() -> ck.Blueprint | None:
    if BLUEPRINT.value is None:
        return None
    fields: dict[str, Any] = dict(word.split("=") for word in BLUEPRINT.value.split())
    for name, text in fields.items():
        if name in ("tile", "partition", "stage"):
            fields[name] = ck.Size(*map(int, text.split("x")))
        elif not text.islower():
            fields[name] = ast.literal_eval(text)
    return ck.Blueprint(**fields)


def random(*shapes: Sequence[int]) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.standard_normal(shape, np.float32), DTYPE.value) for shape in shapes]


def _jax_rival(function: Spelling, cotangent: jax.Array, operands: Sequence[jax.Array]) -> tuple[Any, ...]:
    def both(cotangent: jax.Array, *operands: jax.Array) -> object:
        result, vjp = jax.vjp(function, *operands)
        return result, vjp(cotangent)

    return (both, cotangent, *operands) if PASS.value == "both" else (function, *operands)


def _torch_rival(
    function: Callable[..., Tensor],
    cotangent: jax.Array,
    operands: Sequence[jax.Array],
    orders: Sequence[Order],
) -> Rival:
    import torch

    def tensor(x: jax.Array, order: Order) -> Tensor:
        """With our axes, and in memory in `order`."""
        values = torch.tensor(np.asarray(x, np.float32)).to(getattr(torch, DTYPE.value))
        return values.permute(order).contiguous().permute(*np.argsort(order)) if order else values

    both = PASS.value == "both"
    tensors = [tensor(x, order).requires_grad_(both) for x, order in zip(operands, orders, strict=True)]
    incoming = tensor(cotangent, None)

    def run() -> Sequence[Tensor]:
        result = function(*tensors)
        return [result, *torch.autograd.grad(result, tensors, incoming)] if both else [result]

    return run


def _tuned(ours: Spelling, cotangent: jax.Array, operands: Sequence[jax.Array]) -> Spelling:
    """With the winners forced. They go to a file of their own, so that the other rivals do not take them."""
    users_file = os.environ.get("CUBEK_TUNING_FILE", "")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUBEK_TUNING_FILE"] = f"{folder}/tuning"
        plans = ck.autotune(*_jax_rival(ours, cotangent, operands), seconds=AUTOTUNE.value)
    os.environ["CUBEK_TUNING_FILE"] = users_file
    tuned = [plan for plan in plans if plan.origin == "tuned"]
    roles = ["_".join(plan.op.split("_")[-2:]) if "grad" in plan.op else "forward" for plan in tuned]
    winners = {role: plan.blueprint for role, plan in zip(roles, tuned, strict=True)}
    return functools.partial(ours, blueprint={"forward": blueprint()} | winners) if winners else ours


def case(
    spec: Spec,
    operands: Sequence[jax.Array],
    ours: Spelling,
    xla: Spelling,
    torch: Callable[..., Tensor],
    *,
    flops_per_pass: float = 0,
    torch_orders: Sequence[Order] = (None, None),
    variants: dict[str, Spelling] | None = None,
    references: dict[str, Spelling] | None = None,
    our_operands: Sequence[Any] | None = None,
) -> harness.Case:
    """`variants` are further spellings to race, with `references` for those that compute something else.

    `torch_orders` gives PyTorch its own memory layouts.
    """
    (cotangent,) = random(jax.eval_shape(xla, *operands).shape)
    spellings: dict[str, Spelling] = {
        harness.OURS: functools.partial(ours, backend=BACKEND.value),
        **(variants or {}),
    }
    own = our_operands or operands
    if AUTOTUNE.value:
        spellings["tuned"] = _tuned(spellings[harness.OURS], cotangent, own)
    rivals = {
        name: harness.jitted(*_jax_rival(spelling, cotangent, own)) for name, spelling in spellings.items()
    }
    expected = harness.jitted(*_jax_rival(xla, cotangent, operands))
    rivals |= {"xla": expected} if "xla" in harness.peers() else {}
    if "torch" in harness.peers():
        rivals["torch"] = _torch_rival(torch, cotangent, operands, torch_orders[: len(operands)])
    if EXPLAIN.value:
        print(ck.explain(*_jax_rival(spellings[harness.OURS], cotangent, own)).table())
    passes = 1 + len(operands) if PASS.value == "both" else 1
    return harness.Case(
        spec["name"],
        spec["family"],
        rivals,
        tolerance=1e-3 if cotangent.dtype.itemsize > 2 else 5e-2,
        flops=passes * flops_per_pass,
        traffic=passes * sum(x.nbytes for x in jax.tree.leaves((cotangent, own))),
        expected=expected,
        references={
            name: harness.jitted(*_jax_rival(spelling, cotangent, operands))
            for name, spelling in (references or {}).items()
        },
    )


def start(argv: Sequence[str]) -> str:
    """Acts on the flags, and says what they time."""
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    if DTYPE.value == "float64":
        jax.config.update("jax_enable_x64", True)
    return f"{DTYPE.value}, {'forward and gradients' if PASS.value == 'both' else 'forward'}"


def main(kind: str, build: Callable[[Spec], harness.Case], argv: Sequence[str]) -> None:
    passes = start(argv)
    own = SHAPE.value and [{"name": "shape", "family": kind} | json.loads(SHAPE.value)]
    specs = own or harness.chosen(harness.workloads(kind))
    harness.run(f"{kind}, {passes}", [functools.partial(build, spec) for spec in specs])
