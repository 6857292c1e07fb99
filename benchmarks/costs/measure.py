"""Times some blueprints of the products in whole models, with the work that is fused to them.

pip install ".[peers]"
python -m benchmarks.costs.measure            replaces this processor's file
python -m benchmarks.costs.measure --more     adds the blueprints that today's prices rank first

A first round draws its blueprints widely. After `fit`, a second finds where the new prices are too low.
"""

import dataclasses
import functools
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import cubek_jax as ck
from benchmarks import whole_models
from benchmarks.costs import records
from cubek_jax.tools import peaks
from pallas_kernels import native
from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.convolution.winograd import cost as winograd
from pallas_kernels.cpu.matmul import search
from pallas_kernels.cpu.routines import BACKEND
from pallas_kernels.native import targets
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Fused, Product
from pallas_kernels.problems.strided import Shape

MORE = flags.DEFINE_bool("more", False, "Add to the measurements.")
AVX2 = flags.DEFINE_bool("avx2", False, "On a processor with AVX-512, run the kernels of one without.")
WINOGRAD = flags.DEFINE_bool("winograd", False, "Time Winograd's kernel instead, for a file of its own.")

# With the side of an image, and whether it trains. Batches are small enough to keep each call short.
_MODELS = [
    ("resnet50", 224, True),
    ("mobilenet_v2", 224, True),
    ("efficientnet_b0", 224, False),
    ("convnext_tiny", 224, True),
    ("vit", 224, True),
    ("unet", 64, True),
]
_BATCH, _PER_MODEL = 4, 20
# What the models lack, with its gradients: the shapes of the factors, and any options of a convolution.
_OTHERS: list[tuple[Shape, Shape, dict[str, Any] | None]] = [
    *(
        ((m, k), (k, n), None)
        for m, k, n in [(1, 3072, 3072), (3, 1536, 6144), (12, 3072, 2048), (6000, 3000, 1)]
    ),
    *(((m, k), (k, n), None) for m, k, n in [(100_000, 24, 5), (48, 40_000, 96), (640,) * 3, (1536,) * 3]),
    ((256, 6144), (6144, 2304), None),
    ((48, 160, 80), (48, 80, 160), None),
    ((32, 48, 768), (32, 768, 96), None),
    ((4, 196, 196, 3), (14, 14, 3, 512), {"strides": 14}),
    ((4, 40, 40, 256), (3, 3, 16, 256), {"padding": 1, "groups": 16}),
    ((4, 60, 60, 288), (5, 5, 1, 288), {"padding": 4, "dilation": 2, "groups": 288}),
    ((4, 160, 160, 40), (3, 3, 1, 40), {"padding": 1, "groups": 40}),
    ((8, 8, 8, 384), (3, 3, 384, 384), {"padding": 1}),
    ((4, 48, 48, 96), (4, 4, 96, 192), {"padding": 1, "strides": 2}),
]
# The batch, the side of an image, and the channels in and out.
_WINOGRAD_LAYERS = [
    *(
        (batch, *layer)
        for batch in (1, 6)
        for layer in [(52, 64, 64), (26, 128, 160), (13, 320, 256), (8, 512, 448)]
    ),
    *((1, 160, 48, 64), (2, 96, 16, 32), (2, 60, 192, 256), (32, 16, 96, 96)),
]
_DRAWN, _FIRST, _ROUNDS = 6, 6, 12


def _passes(shapes: Sequence[Shape], options: dict[str, Any] | None) -> Iterator[Product]:
    """The products of an op and of its gradients."""
    op = ck.matmul if options is None else functools.partial(ck.conv, **options)
    step = jax.value_and_grad(lambda factors: op(*factors).sum())
    passes = ck.explain(step, [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes])
    yield from (plan.problem for plan in passes if plan.routine != "overlap_add")  # type: ignore[misc]


def _winograd_problems() -> Iterator[Product | Fused]:
    for batch, side, inputs, outputs in _WINOGRAD_LAYERS:
        shapes = (batch, side, side, inputs), (3, 3, inputs, outputs)
        yield from (problem.by("winograd") for problem in _passes(shapes, {"padding": 1}))


def _problems() -> Iterator[Product | Fused]:
    for name, side, is_training in _MODELS:
        model = whole_models.model_of(name, side)
        step, x = (
            ck.jit(whole_models.step_of(model, is_training)),
            jnp.ones((_BATCH if is_training else 1, side, side, 3)),
        )
        plans = [
            plan
            for plan in ck.explain(step, model.weights, model.state, x)
            if isinstance((plan.core or plan).problem, Product)
        ]
        distinct = list(
            dict.fromkeys(plan.problem for plan in plans if (plan.core or plan).routine != "overlap_add")
        )
        yield from random.Random(name).sample(distinct, min(_PER_MODEL, len(distinct)))  # type: ignore[misc]
    for *shapes, options in _OTHERS:
        yield from _passes(shapes, options)


def _microseconds(problem: Product | Fused, blueprints: Sequence[Blueprint]) -> dict[Blueprint, float]:
    """The blueprints take turns, and each keeps its best time."""
    launcher = Launcher(native.settings())
    operands = jax.tree.map(
        lambda array: jnp.asarray(np.full(array.shape, 0.5, array.dtype)), problem.operands
    )
    plans = [
        dataclasses.replace(BACKEND.plan(problem, each, launcher.device), op="timed") for each in blueprints
    ]
    calls = [jax.jit(functools.partial(BACKEND.launch, plan, launcher=launcher)) for plan in plans]
    times = np.zeros((_ROUNDS, len(calls)))
    for turn in np.ndindex(times.shape):
        start = time.perf_counter()
        jax.block_until_ready(calls[turn[1]](operands))
        times[turn] = 1e6 * (time.perf_counter() - start)
    return dict(zip(blueprints, times.min(0).tolist(), strict=True))


def _blueprints(problem: Product, device: Cpu, rng: random.Random | None) -> list[Blueprint]:
    """Those that the prices rank first, and in a first round, which has an `rng`, some others."""
    if problem.form.algorithm == "winograd":
        wide = winograd.ranked(problem, device)
        first = wide[:_FIRST]
    elif rng:
        wide = search.ranked(problem, device, count=2, blocks=60)
        first = [search.best(problem, device), *search.varied(problem, device)[:_FIRST]]
    else:
        first = [search.best(problem, device), *search.ranked(problem, device, count=2, blocks=2)[:4]]
    return first + rng.sample(wide, min(_DRAWN, len(wide))) if rng else first


def _measure() -> None:
    device, problems = (
        native.settings().target.device,
        list(_winograd_problems() if WINOGRAD.value else _problems()),
    )
    path = records.FOLDER / f"{targets.host().cpu}_{device.name}{'_winograd' * WINOGRAD.value}.json"
    earlier = [each.microseconds for each in records.Measurements.read(path).records] if MORE.value else []
    found = []
    for number, problem in enumerate(problems):
        core, known = (
            problem.as_planned if isinstance(problem, Fused) else problem,
            earlier[number] if earlier else {},
        )
        assert isinstance(core, Product)
        chosen = _blueprints(core, device, None if known else random.Random(number))
        # The fastest so far runs again, since the machine's own speed drifts.
        anchor = [min(known, key=known.__getitem__)] if known else []
        times = _microseconds(problem, list(dict.fromkeys(anchor + chosen)))
        drift = known[anchor[0]] / times[anchor[0]] if known else 1
        found.append(
            records.Record(core, known | {blueprint: drift * each for blueprint, each in times.items()})
        )
        print(f"{number + 1} of {len(problems)}", end="\r", flush=True)
    records.Measurements(device, peaks.peak().flops, found).write(path)


def main(_: Sequence[str]) -> None:
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Handing a call to another thread is noisy.
    target = targets.host()
    if AVX2.value:
        narrow = dataclasses.replace(target.device, name="avx2", vector_bytes=32, registers=16)
        target = targets.target(narrow, target.triple, "znver3")
    with native.configure(target=target):
        _measure()


if __name__ == "__main__":
    app.run(main)
