"""A training step of whole models beside XLA and PyTorch.

python -m benchmarks.models --workloads=resnet18 --profile

On the two JAX sides only convolution, pooling and matmul differ. PyTorch runs its own fused normalisation.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from absl import app, flags

import cubek_jax as ck
from benchmarks import harness
from cubek_jax.tools.trainer import resnet
from cubek_jax.tools.trainer.resnet import Ops, Tensor, Weights

_CUBEK = Ops(
    ck.conv, lambda x: ck.max_pool(x, 3, 2, 1), lambda x: ck.adaptive_avg_pool(x, 1)[:, 0, 0], ck.matmul
)
BATCH = flags.DEFINE_integer("batch", 8, "Images per step.", lower_bound=2)
SIZE = flags.DEFINE_integer("size", 224, "The images' side in pixels.", lower_bound=1)
PROFILE = flags.DEFINE_bool("profile", False, "Print where the time of our step goes.")

_CLASSES, _RATE = 1000, 0.01
# MobileNetV2's stages: expansion, channels, blocks and first stride.
_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def _mobilenet_blocks() -> Iterator[tuple[str, int, int, int, int]]:
    """Each block's name, its input, hidden and output channels, and its stride."""
    inputs = 32
    for i, (expansion, outputs, count, stride) in enumerate(_STAGES):
        for j in range(count):
            yield f"{i}.{j}", inputs, inputs * expansion, outputs, 1 if j else stride
            inputs = outputs


def _mobilenet_weights(rng: np.random.Generator, channels: int, classes: int) -> Weights:
    layers = [("stem", 3, channels, 32), ("head", 1, 320, 1280)]
    for name, inputs, hidden, outputs, _ in _mobilenet_blocks():
        layers += [(f"{name}.expand", 1, inputs, hidden)] if hidden > inputs else []
        layers += [(f"{name}.depthwise", 3, 1, hidden), (f"{name}.project", 1, hidden, outputs)]
    weights = resnet.dense_weights(rng, 1280, classes)
    for name, *sizes in layers:
        weights |= resnet.conv_weights(rng, name, f"{name}.norm", *sizes)  # type: ignore[arg-type]
    return weights


def _mobilenet_v2(ops: Ops, weights: Weights, images: jax.Array) -> jax.Array:
    def layer(x: jax.Array, name: str, stride: int = 1) -> jax.Array:
        return resnet.conv_norm(ops, weights, x, name, f"{name}.norm", stride)

    x = ops.relu6(layer(images, "stem", 2))
    for name, inputs, hidden, outputs, stride in _mobilenet_blocks():
        y = ops.relu6(layer(x, f"{name}.expand")) if hidden > inputs else x
        y = layer(ops.relu6(layer(y, f"{name}.depthwise", stride)), f"{name}.project")
        x = x + y if inputs == outputs else y
    return ops.dense(ops.global_pool(ops.relu6(layer(x, "head"))), weights["fc.weight"], weights["fc.bias"])


_MODELS: list[harness.Spec] = [
    {"name": "resnet18", "model": resnet.resnet18, "weights": resnet.initial_weights},
    {"name": "mobilenet_v2", "model": _mobilenet_v2, "weights": _mobilenet_weights},
]


def _torch_step(
    model: Callable[..., Tensor], weights: Weights, images: np.ndarray, labels: np.ndarray
) -> harness.Rival:
    import torch
    from torch.nn import functional

    def channels_first(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, *args, **options: function(x.movedim(-1, 1), *args, **options).movedim(1, -1)

    def conv(x: Tensor, w: Tensor, *, strides: int, **options: int) -> Tensor:
        return functional.conv2d(x, w.permute(3, 2, 0, 1), stride=strides, **options)

    ops = Ops(
        channels_first(conv),
        channels_first(lambda x: functional.max_pool2d(x, 3, 2, 1)),
        lambda x: x.mean((1, 2)),
        lambda x, w, bias: torch.addmm(bias, x, w),
        channels_first(
            lambda x, scale, bias: functional.batch_norm(
                x, None, None, scale, bias, training=True, eps=resnet.epsilon(x.movedim(1, -1))
            )
        ),
        functional.relu,
        functional.relu6,
    )
    tensors = {name: torch.tensor(w) for name, w in sorted(weights.items())}
    tensors = {
        name: w.movedim(-1, 0).contiguous().movedim(0, -1).requires_grad_() for name, w in tensors.items()
    }
    inputs, targets = torch.tensor(images), torch.tensor(labels).long()

    def step() -> Sequence[Tensor]:
        loss = functional.cross_entropy(model(ops, tensors, inputs), targets)
        gradients = torch.autograd.grad(loss, list(tensors.values()))
        return loss, *(
            w.detach() - _RATE * gradient for w, gradient in zip(tensors.values(), gradients, strict=True)
        )

    return step


def _profile(step: Callable[..., object], *args: object) -> None:
    """Adds up the time of the step's ops, by kernel or by kind of XLA op."""
    milliseconds: dict[str, float] = collections.defaultdict(float)
    for timing in ck.profile(step, *args):
        of_xla = f"XLA {'reductions' if 'reduce' in timing.op else 'elementwise'}"
        milliseconds[f"kernel {timing.op}" if timing.nbytes else of_xla] += 1e3 * timing.seconds
    total = sum(milliseconds.values())
    print("\nshare of the ops' time; ops that XLA runs side by side overlap")
    for kind, spent in sorted(milliseconds.items(), key=lambda item: -item[1]):
        print(f"  {kind:32} {spent:7.1f} ms {spent / total:4.0%}")


def build(spec: harness.Spec) -> harness.Case:
    rng = np.random.default_rng(0)
    weights = spec["weights"](rng, 3, _CLASSES)
    # A normalisation cancels the bias of the one before it. Biases of zero would then hold only noise.
    weights = {name: w + 0.1 if name.endswith(".bias") else w for name, w in weights.items()}
    images = rng.standard_normal((BATCH.value, SIZE.value, SIZE.value, 3), np.float32)
    labels = rng.integers(_CLASSES, size=BATCH.value, dtype=np.int32)

    def step(ops: Ops, *args: Tensor) -> object:
        return resnet.train_step(functools.partial(spec["model"], ops), _RATE, *args)[::2]

    args = jax.device_put((weights, images, labels))
    ours, xla = (harness.jitted(functools.partial(step, ops), *args) for ops in (_CUBEK, resnet.XLA))
    rivals = {harness.OURS: ours} | ({"xla": xla} if "xla" in harness.peers() else {})
    if "torch" in harness.peers():
        rivals["torch"] = _torch_step(spec["model"], weights, images, labels)
    if PROFILE.value:
        _profile(functools.partial(step, _CUBEK), *args)
    return harness.Case(spec["name"], spec["name"], rivals, tolerance=1e-2, expected=xla)


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments {argv[1:]}")
    title = f"training step, batch {BATCH.value}, {SIZE.value} px"
    harness.run(title, [functools.partial(build, spec) for spec in harness.chosen(_MODELS)])


if __name__ == "__main__":
    app.run(main)
