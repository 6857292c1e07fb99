"""Winograd against the direct kernel, on every 3 x 3 layer at stride 1 of ResNet and of VGG.

python -m benchmarks.winograd
"""

import dataclasses
import functools
from collections.abc import Sequence

from absl import app, flags

from benchmarks import conv, harness, ops
from benchmarks.harness import OURS, Case, Spec

# The side of the image, and the channels in and out.
_LAYERS = {
    "resnet": [(56, 64, 64), (28, 128, 128), (14, 256, 256), (7, 512, 512)],
    "vgg": [
        (224, 3, 64),
        (224, 64, 64),
        (112, 64, 128),
        (112, 128, 128),
        (56, 128, 256),
        (56, 256, 256),
        (28, 256, 512),
        (28, 512, 512),
        (14, 512, 512),
    ],
}


def build(spec: Spec) -> Case:
    """Here Winograd is ours, and the direct kernel a rival."""
    case = conv.build(spec)
    rivals = dict(case.rivals)
    return dataclasses.replace(
        case, rivals={OURS: rivals.pop("winograd"), "direct": rivals.pop(OURS), **rivals}
    )


def main(argv: Sequence[str]) -> None:
    passes = ops.start(argv)
    specs = [
        {
            "name": f"{model} {batch}x{side}x{side}x{inputs} to{outputs}",
            "family": f"{model}_batch_{batch}",
            "x": [batch, side, side, inputs],
            "window": [3, 3],
            "out_channels": outputs,
            "padding": 1,
        }
        for batch in (1, 8)
        for model, layers in _LAYERS.items()
        for side, inputs, outputs in layers
    ]
    harness.run(f"Winograd, {passes}", [functools.partial(build, spec) for spec in harness.chosen(specs)])


if __name__ == "__main__":
    flags.set_default(conv.WINOGRAD, True)
    flags.set_default(harness.PEERS, ["torch"])
    flags.set_default(harness.SECONDS, 0.3)
    app.run(main)
