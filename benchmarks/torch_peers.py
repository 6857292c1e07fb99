"""A model of PyTorch as a rival: in PyTorch itself, and exported to ONNX Runtime and OpenVINO."""

import functools
import io
import warnings
from collections.abc import Sequence

import torch
from torch import nn

from benchmarks import harness
from pallas_kernels import native

CORES = native.settings().target.device.cores


def rivals(
    model: nn.Module, inputs: Sequence[torch.Tensor], is_training: bool, dtype: str
) -> dict[str, harness.Rival]:
    """The peers that were asked for. Only PyTorch trains. A model of images gets its channels last."""
    torch.set_num_threads(CORES)
    others = {} if is_training else _exported(model.eval(), [x.contiguous() for x in inputs], dtype)
    model = model.train(is_training).to(getattr(torch, dtype), memory_format=torch.channels_last)
    inputs = [x.to(getattr(torch, dtype)) if x.is_floating_point() else x for x in inputs]

    def gradients() -> Sequence[torch.Tensor]:
        return torch.autograd.grad((model(*inputs) - 1).square().mean(), list(model.parameters()))

    return {"torch": gradients if is_training else torch.inference_mode()(lambda: [model(*inputs)])} | others


def _exported(model: nn.Module, inputs: Sequence[torch.Tensor], dtype: str) -> dict[str, harness.Rival]:
    engines = {"onnx": harness.onnx_rival, "openvino": functools.partial(harness.openvino_rival, dtype=dtype)}
    if not (names := [name for name in engines if name in harness.peers()]):
        return {}
    exported, feed = io.BytesIO(), {f"input{i}": x.numpy() for i, x in enumerate(inputs)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, tuple(inputs), exported, input_names=list(feed), dynamo=False)
    return {name: engines[name](exported.getvalue(), feed, CORES) for name in names}  # type: ignore[operator]
