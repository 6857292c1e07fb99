"""A training step under `ck.jit` on several devices of this host, beside the same step on one.

python -m benchmarks.sharded --devices=2 --workloads=auto,explicit,shard_map,fsdp,tensor

Both have all the cores. The first three spellings shard the batch. `fsdp` also shards each weight, and
`tensor` shards only a transformer's heads and hidden features. `xla` is `jax.jit` on the same devices.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import cubek_jax as ck
from benchmarks import harness
from benchmarks.transformer_layers import SHAPES, Transformer

DEVICES = flags.DEFINE_integer("devices", 2, "The devices that share this host.", lower_bound=2)

_AXIS, _SPELLINGS = "devices", ("auto", "explicit", "shard_map", "fsdp", "tensor")
# The axis of each of a transformer's matrices that tensor parallelism shards.
_FEATURES = {"query": 1, "key": 1, "value": 1, "out": 0, "up": 1, "down": 0}


class Block(nnx.Module):
    """An inverted residual block: 1 x 1, depthwise and 1 x 1 convolutions, each with a normalisation."""

    def __init__(self, width: int, norm: Callable[[int], nnx.Module], rngs: nnx.Rngs) -> None:
        conv, hidden = functools.partial(nnx.Conv, use_bias=False, rngs=rngs), 4 * width
        self.widen = nnx.Sequential(conv(width, hidden, (1, 1)), norm(hidden), nnx.silu)
        self.mix = nnx.Sequential(
            conv(hidden, hidden, (3, 3), feature_group_count=hidden), norm(hidden), nnx.silu
        )
        self.narrow = nnx.Sequential(conv(hidden, width, (1, 1)), norm(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.narrow(self.mix(self.widen(x)))


class Model(NamedTuple):
    module: nnx.Module
    inputs: Sequence[np.ndarray | None]


def model_of(name: str) -> Model:
    rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
    if shape := SHAPES.get(name):
        x = rng.standard_normal(shape[:3], np.float32)
        return Model(Transformer(shape, rngs), [x, rng.random(shape[:2]) < 0.9])
    kind = functools.partial(nnx.GroupNorm, num_groups=8) if name == "group_norm" else nnx.BatchNorm
    blocks = (Block(32, functools.partial(kind, rngs=rngs), rngs) for _ in range(4))
    return Model(nnx.Sequential(*blocks), [rng.standard_normal((16, 40, 40, 32), np.float32)])


def step_of(model: Model, spelling: str | None = None) -> harness.Step:
    """The loss and its gradients, with the arguments on the devices. Without a spelling, on one."""
    graph, weights, state = nnx.split(model.module, nnx.Param, ...)

    def loss(weights: nnx.State, *inputs: jax.Array) -> jax.Array:
        return jnp.square(nnx.merge(graph, weights, state, copy=True)(*inputs) - 1).mean()

    if not spelling:
        return harness.Step(jax.value_and_grad(loss), jax.device_put((weights, *model.inputs)))
    mesh = jax.make_mesh(
        (DEVICES.value,), (_AXIS,), (AxisType.Explicit if spelling == "explicit" else AxisType.Auto,)
    )
    batch = PartitionSpec() if spelling == "tensor" else PartitionSpec(_AXIS)
    specs = jax.tree.map_with_path(functools.partial(_spec, spelling), weights), *[batch] * len(model.inputs)
    arguments = jax.device_put(
        (weights, *model.inputs), jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    )
    mapped = jax.shard_map(
        lambda *own: jax.lax.pmean(loss(*own), _AXIS), mesh=mesh, in_specs=specs, out_specs=PartitionSpec()
    )
    return harness.Step(jax.value_and_grad(mapped if spelling == "shard_map" else loss), arguments)


def _spec(spelling: str, path: jax.tree_util.KeyPath, weight: jax.Array) -> PartitionSpec:
    *_, layer, name, _ = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    if name == "kernel" and spelling == "fsdp":
        return PartitionSpec(*[None] * int(np.argmax(weight.shape)), _AXIS)
    if name == "kernel" and spelling == "tensor":
        return PartitionSpec(*[None] * _FEATURES[layer], _AXIS)
    return PartitionSpec()


def build(spec: harness.Spec) -> harness.Case:
    model = model_of(spec["model"])
    alone, sharded = step_of(model), step_of(model, spec["family"])
    plain = alone.rival(jax.jit)
    rivals = {harness.OURS: sharded.rival(ck.jit), "one device": alone.rival(ck.jit)}
    rivals |= {"xla": sharded.rival(jax.jit)} if "xla" in harness.peers() else {}
    return harness.Case(spec["name"], spec["family"], rivals, 1e-3, expected=plain, is_model=True)


def main(_: Sequence[str]) -> None:
    jax.config.update("jax_num_cpu_devices", DEVICES.value)
    # Under `shard_map` a batch norm would have to name the axis, and is then another model.
    spellings = {
        "group_norm": _SPELLINGS[:4],
        "batch_norm": _SPELLINGS[:2],
        "bert": _SPELLINGS,
        "minilm": _SPELLINGS,
    }
    specs = [
        {"name": f"{name}_{spelling}", "family": spelling, "model": name}
        for name, own in spellings.items()
        for spelling in own
    ]
    cases = [functools.partial(build, spec) for spec in harness.chosen(specs)]
    harness.run(f"Training steps on {DEVICES.value} devices, f32", cases)


if __name__ == "__main__":
    flags.set_default(harness.PEERS, ["xla"])
    flags.set_default(harness.SECONDS, 3)
    app.run(main)
