"""Every distinct layer of a dozen real models beside XLA and PyTorch, listed by the time that it loses.

python -m benchmarks.survey --half=held_out
python -m benchmarks.survey --workloads=matmul --dtype=bfloat16
python -m benchmarks.survey --workloads=hifigan,pool --batches=1
"""

import functools
from collections.abc import Callable, Sequence

from absl import app, flags

from benchmarks import conv, harness, matmul, ops, pool
from benchmarks.harness import OURS, Row, Spec
from benchmarks.survey import layers

HALF = flags.DEFINE_enum("half", None, layers.HALVES, "One half of the layers; by default both.")
BATCHES = flags.DEFINE_list("batches", list(map(str, layers.BATCHES)), "The examples in a batch.")
EVERY = flags.DEFINE_integer("every", 1, "Take one in so many of the workloads.", lower_bound=1)

_BUILDERS = {"pool": pool.build, "matmul": matmul.build}
_LISTED = 20


def _behind_peer(row: Row) -> float:
    return 1 - min(row["ratios"].values(), default=1)


def _behind_limit(row: Row) -> float:
    return 1 - row["share_of_peak"]


def _print_losses(
    title: str, specs: Sequence[Spec], rows: Sequence[Row], share: Callable[[Row], float]
) -> None:
    """`share` is the part of a row's time that is lost. A layer counts as often as its models run it."""
    losses = [
        (spec["count"] * row["milliseconds"][OURS] * share(row), share(row), spec["model"], spec["name"])
        for spec, row in zip(specs, rows, strict=True)
    ]
    print(f"\nTime lost to {title}")
    for milliseconds, part, model, name in sorted(losses, reverse=True)[:_LISTED]:
        if milliseconds > 0:
            print(f"{milliseconds:9.2f} ms {part:4.0%}  {model:13}{name}")


def main(argv: Sequence[str]) -> None:
    passes = ops.start(argv)
    everything = layers.workloads(list(map(int, BATCHES.value)))
    specs = [spec for spec in harness.chosen(everything) if HALF.value in (None, spec["half"])]
    specs = specs[:: EVERY.value]
    cases = [functools.partial(_BUILDERS.get(spec["family"], conv.build), spec) for spec in specs]
    rows = harness.run(f"Layers of real models, {passes}", cases)
    _print_losses("the faster peer", specs, rows, _behind_peer)
    _print_losses("the machine's limit", specs, rows, _behind_limit)


if __name__ == "__main__":
    flags.set_default(harness.SECONDS, 0.1)
    app.run(main)
