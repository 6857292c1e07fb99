"""Transformers and attention alone under `ck.jit`, beside `jax.jit`, PyTorch, ONNX Runtime and OpenVINO.

pip install ".[peers]" && pip install --no-deps openvino
python -m benchmarks.transformer --workloads=inference,training,attention

A model has three layers, and its values are checked against `jax.jit`'s. The other peers run the same layers
with weights of their own. Under a padding mask, from half to all of a sequence is tokens.
Attention alone is checked against PyTorch's. Its cotangent depends on its result, as in any model, so that
the backward pass cannot share the forward pass's work.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import nnx

import cubek_jax as ck
from benchmarks import harness
from benchmarks.transformer_layers import SHAPES, Shape, Transformer

# The batch, the length, the heads and their depth.
_ATTENTION = ((8, 128, 12, 64), (4, 512, 8, 64), (2, 1024, 12, 32), (1, 2048, 8, 128), (1, 8192, 4, 64))
_MOST_FOR_XLA = 1 << 28  # Bytes of scores.


def _compiled(step: harness.Step) -> harness.Rival:
    compiled = ck.jit(step.function).lower(*step.arguments).compile()
    print(f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:4.0f} MB of temporaries", end=" ")
    return step.rival(lambda _: compiled)


def _inputs(shape: Shape) -> list[np.ndarray]:
    """A model's input, and any mask."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape[:3], np.float32)
    is_token = np.arange(shape.length) < rng.integers(shape.length // 2, shape.length + 1, (shape.batch, 1))
    return [x, is_token] if shape.mask == "padding" else [x]


def step_for(name: str, is_training: bool) -> harness.Step:
    graph, weights = nnx.split(Transformer(SHAPES[name], nnx.Rngs(0)))

    def apply(weights: nnx.State, x: jax.Array, is_token: jax.Array | None = None) -> jax.Array:
        return nnx.merge(graph, weights)(x, is_token)

    def loss(weights: nnx.State, *inputs: jax.Array) -> jax.Array:
        return jnp.square(apply(weights, *inputs).astype(np.float32) - 1).mean()

    arguments = weights, *map(jnp.asarray, _inputs(SHAPES[name]))
    return harness.Step(jax.value_and_grad(loss) if is_training else apply, arguments)


def foreign_rivals(name: str, is_training: bool, dtype: str = "float32") -> dict[str, harness.Rival]:
    if "torch" not in harness.peers():
        return {}
    from benchmarks import torch_transformers

    return torch_transformers.rivals(SHAPES[name], is_training, _inputs(SHAPES[name]), dtype)


def model_case(spec: harness.Spec) -> harness.Case:
    name, is_training = spec["model"], spec["family"] == "training"
    step, foreign = step_for(name, is_training), foreign_rivals(name, is_training)
    plain, rivals = step.rival(jax.jit), {harness.OURS: _compiled(step)}
    rivals |= {"xla": plain} if "xla" in harness.peers() else {}
    return harness.Case(
        spec["name"], spec["family"], rivals | foreign, expected=plain, foreign=tuple(foreign), is_model=True
    )


def attention_case(spec: harness.Spec) -> harness.Case:
    (batch, length, heads, _), is_causal, has_gradients = (
        spec["shape"],
        spec["is_causal"],
        spec["has_gradients"],
    )
    arrays = list(np.random.default_rng(0).standard_normal((4, *spec["shape"]), np.float32))

    def step(query: jax.Array, key: jax.Array, value: jax.Array, cotangent: jax.Array) -> object:
        result, back = jax.vjp(
            functools.partial(jax.nn.dot_product_attention, is_causal=is_causal), query, key, value
        )
        return result, back(cotangent * result) if has_gradients else ()

    own = harness.Step(step, list(map(jnp.asarray, arrays)))
    plain, rivals = own.rival(jax.jit), {harness.OURS: _compiled(own)}
    if "xla" in harness.peers() and 4 * batch * heads * length**2 <= _MOST_FOR_XLA:
        rivals["xla"] = plain
    if "torch" in harness.peers():
        from benchmarks import torch_transformers

        rivals["torch"] = torch_transformers.attention(arrays, is_causal, has_gradients)
    flops = (12 if has_gradients else 4) * arrays[0].size * length / (2 if is_causal else 1)
    return harness.Case(spec["name"], spec["family"], rivals, flops=flops, expected=plain)


def main(_: Sequence[str]) -> None:
    specs: list[harness.Spec] = [
        {"name": f"{name}_{task}", "family": task, "model": name}
        for task in ("inference", "training")
        for name in SHAPES
    ]
    specs += [
        {
            "name": f"{'causal' if is_causal else 'plain'}_{shape[1]}_{task}",
            "family": f"attention_{task}",
            "model": "attention",
            "shape": shape,
            "is_causal": is_causal,
            "has_gradients": task == "gradients",
        }
        for task in ("forward", "gradients")
        for is_causal in (False, True)
        for shape in _ATTENTION
    ]
    cases = [
        functools.partial(attention_case if "shape" in spec else model_case, spec)
        for spec in harness.chosen(specs)
    ]
    harness.run("Transformers under ck.jit, f32", cases)


if __name__ == "__main__":
    flags.set_default(harness.PEERS, ["xla", "torch", "onnx", "openvino"])
    flags.set_default(harness.SECONDS, 2)
    app.run(main)
