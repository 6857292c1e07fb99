"""The cost model's view of whole models on many cores. Nothing is timed.

python -m benchmarks.scaling --cores=16,64

The gain is the estimated cycles of a step's kernels on one AVX-512 core, over those of its plans for many.
It counts uneven rounds, repeated packing and the waking of threads. It counts neither XLA's ops nor the limit
of the memory that the cores share, so a real machine will gain less. Beside each gain is the op that is left
with the most time, and its own gain.
"""

import collections
import dataclasses
from collections.abc import Sequence

from absl import app, flags

import cubek_jax as ck
from benchmarks import harness, transformer, whole_models
from benchmarks.transformer_layers import SHAPES
from pallas_kernels import native
from pallas_kernels.native import targets

CORES = flags.DEFINE_list("cores", ["16", "64"], "The machines' cores.")


def cycles(step: harness.Step, cores: int) -> collections.Counter[str]:
    """By op, the estimated time of a step's kernels."""
    device, found = dataclasses.replace(targets.AVX512.device, cores=cores), collections.Counter[str]()
    with native.configure(target=dataclasses.replace(targets.AVX512, device=device)):
        for plan in ck.explain(ck.jit(step.function), *step.arguments):
            found[plan.op] += int(plan.cycles)
    return found


def main(_: Sequence[str]) -> None:
    models = dict.fromkeys(whole_models.NAMES, whole_models.step_for) | dict.fromkeys(
        SHAPES, transformer.step_for
    )
    specs = [
        {"name": f"{name}_{task}", "family": task, "model": name}
        for task in ("training", "inference")
        for name in models
    ]
    for spec in harness.chosen(specs):
        step = models[spec["model"]](spec["model"], spec["family"] == "training")
        alone, cells = cycles(step, 1), [f"{spec['name']:26}"]
        for cores in map(int, CORES.value):
            ((op, longest),) = (many := cycles(step, cores)).most_common(1)
            cells.append(
                f"{cores} cores {alone.total() / many.total():5.1f}x; {op:16} {alone[op] / longest:5.1f}x"
            )
        print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    app.run(main)
