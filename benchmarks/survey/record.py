"""Lists the convolutions, pools and matmuls that real models run on one example. Nothing is downloaded.

pip install torch torchvision transformers
python -m benchmarks.survey.record > benchmarks/survey/layers.json
"""

import collections
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torchvision
import transformers
from absl import app
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.harness import Spec, Tensor

_IMAGE = (1, 3, 224, 224)
_TOKENS = 128


def _torchvision(name: str, shape: Sequence[int] = _IMAGE, **options: bool) -> None:
    torchvision.models.get_model(name, **options).eval()(torch.randn(shape))


def _transformers(name: str, example: Tensor, **config: object) -> None:
    kind = getattr(transformers, name)
    kind(kind.config_class(attn_implementation="eager", **config)).eval()(example)


def _whisper_tiny() -> None:
    config = transformers.WhisperConfig(attn_implementation="eager")
    transformers.WhisperModel(config).eval().encoder(torch.randn(1, 80, 3000))


def _vitpose() -> None:
    backbone = transformers.VitPoseBackboneConfig(out_indices=[12])
    options = {"backbone_config": backbone, "use_simple_decoder": False, "num_labels": 17}
    _transformers("VitPoseForPoseEstimation", torch.randn(1, 3, 256, 192), **options)


def _gpt2() -> None:
    """A prompt, and one step of decoding."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(attn_implementation="eager")).eval()
    model.generate(torch.zeros(1, _TOKENS, dtype=torch.long), min_new_tokens=2, max_new_tokens=2)


# The audio is about one second long, except Whisper's fixed 30.
_MODELS: dict[str, Callable[[], None]] = {
    "googlenet": lambda: _torchvision("googlenet", aux_logits=False, init_weights=False),
    "mobilenet_v3": lambda: _torchvision("mobilenet_v3_small"),
    "regnet": lambda: _torchvision("regnet_y_400mf"),
    "superpoint": lambda: _transformers("SuperPointForKeypointDetection", torch.rand(1, 3, 120, 160)),
    "poolformer": lambda: _transformers("PoolFormerModel", torch.randn(_IMAGE)),
    "vitpose": _vitpose,
    "r2plus1d": lambda: _torchvision("r2plus1d_18", (1, 3, 4, 112, 112)),
    "whisper": _whisper_tiny,
    "wav2vec2": lambda: _transformers("Wav2Vec2Model", torch.randn(1, 16000)),
    "hifigan": lambda: _transformers("SpeechT5HifiGan", torch.randn(1, 64, 80)),
    "encodec": lambda: _transformers("EncodecModel", torch.randn(1, 1, 24000)),
    "gpt2": _gpt2,
}


def _channels_last(x: Tensor) -> list[int]:
    return list(x.movedim(1, -1).shape)


def _convolution(x: Tensor, w: Tensor, _: Tensor, *options: Any) -> Spec:
    strides, padding, dilation, is_transposed, _, groups = options
    outputs, inputs, *window = w.shape
    usual = {"strides": [1] * len(window), "padding": [0] * len(window), "dilation": [1] * len(window)}
    given = dict(zip(usual, (strides, padding, dilation), strict=True))
    return {
        "family": "transposed" if is_transposed else "grouped" if groups > 1 else "dense",
        "x": _channels_last(x),
        "window": window,
        "out_channels": inputs * groups if is_transposed else outputs,
        **{name: values for name, values in given.items() if set(values) != set(usual[name])},
        **({"groups": groups} if groups > 1 else {}),
    }


def _pool(
    op: str, x: Tensor, window: list[int], strides: Sequence[int] = (), padding: Sequence[int] = (0,), *_: Any
) -> Spec:
    """Without `ceil_mode`, which changes only the last row."""
    geometry = {"window": window[0], "strides": (strides or window)[0], "padding": padding[0]}
    return {"family": "pool", "op": op, "x": _channels_last(x if x.ndim > 3 else x[:, None]), **geometry}


def _mean(x: Tensor, axes: Sequence[int], *_: Any) -> Spec | None:
    """That over all spatial axes is a global pool."""
    is_global = x.ndim > 3 and sorted(axis % x.ndim for axis in axes) == list(range(2, x.ndim))
    spec = {"family": "pool", "op": "adaptive_avg_pool", "x": _channels_last(x), "output": 1}
    return spec if is_global else None


def _matmul(*operands: Tensor) -> Spec:
    """A layer's weights are `[in, out]`, as JAX's libraries store them."""
    *_, a, b = operands
    spec = {"family": "matmul", "m": a.shape[-2], "k": a.shape[-1], "n": b.shape[-1]}
    return spec | {"batch": len(a), "transpose_b": b.stride(-1) > 1} if a.ndim > 2 else spec


_LAYERS: dict[str, Callable[..., Spec | None]] = {
    "convolution": _convolution,
    "max_pool2d_with_indices": functools.partial(_pool, "max_pool"),
    "avg_pool2d": functools.partial(_pool, "avg_pool"),
    "mean.dim": _mean,
    **dict.fromkeys(("mm", "addmm", "bmm"), _matmul),
}


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, op: Any, _: object, args: Sequence[Any], kwargs: Any = None) -> object:
        describe = _LAYERS.get(op.__name__.removesuffix(".default"))
        if describe and (spec := describe(*args)):
            self.counts[json.dumps(spec)] += 1
        return op(*args, **(kwargs or {}))


def main(_: Sequence[str]) -> None:
    lists = []
    for name, run in _MODELS.items():
        with torch.no_grad(), _Recording() as recording:
            run()
        lines = [json.dumps(json.loads(spec) | {"count": count}) for spec, count in recording.counts.items()]
        lists.append(f'"{name}": [\n' + ",\n".join(lines) + "\n]")
    print("{\n" + ",\n".join(lists) + "\n}")


if __name__ == "__main__":
    app.run(main)
