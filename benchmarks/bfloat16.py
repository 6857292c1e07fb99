"""Models in bf16 under `ck.jit`, beside the same in f32, PyTorch in bf16, and OpenVINO as it chooses.

pip install ".[peers]" && pip install --no-deps openvino
CUBEK_AMX=1 python -m benchmarks.bfloat16 --workloads=resnet50_training,bert_inference

Keras' models are under `mixed_bfloat16`. The others have all their weights and inputs in bf16. Ours may lie
twice as far from the results in f32 as `jax.jit`'s in bf16 do. The other peers have weights of their own.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import cubek_jax as ck
from benchmarks import harness, loops, transformer, whole_models
from benchmarks.harness import Step
from benchmarks.transformer_layers import SHAPES
from pallas_kernels import native
from pallas_kernels.native import targets

AVX2 = flags.DEFINE_bool("avx2", False, "Whether to compile for AVX2, which has no instruction for bf16.")

_FURTHER = 2  # Two ways of rounding err independently.


def _in_bf16(step: Step) -> Step:
    arguments = jax.tree.map(lambda x: x.astype(jnp.bfloat16) if x.dtype == np.float32 else x, step.arguments)
    return step._replace(arguments=arguments)


def _network(name: str, is_training: bool) -> tuple[Step, Step, dict[str, harness.Rival]]:
    wide = whole_models.step_for(name, is_training)
    is_keras = name in whole_models.KERAS
    narrow = whole_models.step_for(name, is_training, "mixed_bfloat16") if is_keras else _in_bf16(wide)
    return wide, narrow, whole_models.foreign_rivals(name, is_training, "bfloat16")


def _transformer(name: str, is_training: bool) -> tuple[Step, Step, dict[str, harness.Rival]]:
    wide = transformer.step_for(name, is_training)
    return wide, _in_bf16(wide), transformer.foreign_rivals(name, is_training, "bfloat16")


def _loop(name: str, is_training: bool) -> tuple[Step, Step, dict[str, harness.Rival]]:
    return loops.step_for(name, np.float32)[0], loops.step_for(name, jnp.bfloat16)[0], {}


def build(spec: harness.Spec) -> harness.Case:
    wide, narrow, foreign = spec["steps"](spec["model"], spec["family"] == "training")
    ours, in_f32, plain = narrow.rival(ck.jit), wide.rival(ck.jit), narrow.rival(jax.jit)
    theirs, exact = (np.concatenate(rival(), None, dtype=np.float32) for rival in (plain, in_f32))
    rivals = {harness.OURS: ours, "f32": in_f32} | ({"xla": plain} if "xla" in harness.peers() else {})
    return harness.Case(
        spec["name"],
        spec["family"],
        rivals | foreign,
        tolerance=_FURTHER * harness.distance(theirs, exact),
        references=dict.fromkeys((harness.OURS, "f32"), in_f32),
        foreign=tuple(foreign),
        is_model=True,
    )


def main(_: Sequence[str]) -> None:
    models: dict[str, Callable[..., object]] = dict.fromkeys(whole_models.NAMES, _network)
    models |= dict.fromkeys(SHAPES, _transformer)
    specs = [
        {"name": f"{name}_{task}", "family": task, "model": name, "steps": steps}
        for task, own in (("inference", models), ("training", models | dict.fromkeys(loops.NAMES, _loop)))
        for name, steps in own.items()
    ]
    with native.configure(target=targets.AVX2 if AVX2.value else native.settings().target):
        harness.run(
            "Models under ck.jit, bf16", [functools.partial(build, spec) for spec in harness.chosen(specs)]
        )


if __name__ == "__main__":
    flags.set_default(harness.PEERS, ["torch", "openvino"])
    flags.set_default(harness.SECONDS, 2)
    app.run(main)
