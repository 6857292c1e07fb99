"""Every op and its gradients lower for CUDA, with no convolution, dot or window left to XLA."""

import dataclasses
import inspect
import re
from unittest import mock

import jax
import numpy as np
import pytest

from benchmarks.hopper import cases

LEFT_TO_XLA = re.compile(
    r"stablehlo\.(convolution|dot|dot_general|reduce_window|select_and_scatter|scatter)\b"
)
# The small cases add the knobs, dtypes and loaders that no workload has.
SMALL = [
    dataclasses.replace(case, has_gradients=False)
    for case in cases.small()
    if case.quantized or case.dtype == np.float32 or {"blueprint", "epilogue"} & set(case.options)
]
CASES = cases.workloads() + SMALL
# These differ from another workload only in size.
REPEATS = re.compile(r"square_(512|2048)|qwen|decode_16|resnet_(28|14|7)|batch1|efficientnet_24|hifigan|burn")


def assert_lowers(case):
    from jax.experimental.mosaic.gpu import core

    asked, launch = [], core._launch

    def counting(*arguments, **options):
        buffers = inspect.signature(launch).bind(*arguments, **options).arguments["smem_buffers"]
        asked.append(core._smem_tree_size(buffers))
        return launch(*arguments, **options)

    function = jax.jit(case.with_gradients(case.forward("hopper")))
    with mock.patch.object(core, "_launch", counting):
        text = function.trace(*case.types()).lower(lowering_platforms=("cuda",)).as_text()
    assert not LEFT_TO_XLA.search(text)
    assert len(re.findall(r"custom_call @mosaic_gpu", text)) == len(case.plans()) > 0
    # A plan counts shared memory just as Mosaic GPU does.
    assert {plan.scratch_bytes for plan in case.plans()} - {0} <= set(asked)


@pytest.mark.parametrize(
    "case",
    [pytest.param(x, id=x.name, marks=[pytest.mark.slow] * bool(REPEATS.search(x.name))) for x in CASES],
)
def test_cases_lower(case):
    assert_lowers(case)


@pytest.mark.parametrize("name", ["conv/tilewise", "matmul/int8", "unit/forced", "pool/adaptive_average"])
def test_kernels_lower_with_x64_on(name):
    with jax.enable_x64():
        assert_lowers(next(case for case in CASES if case.name == name))


def test_the_trials_of_the_assumptions_lower():
    from benchmarks.hopper import assumptions

    for trial in assumptions.TRIALS.values():
        assert "mosaic_gpu" in jax.jit(trial()[0]).trace().lower(lowering_platforms=("cuda",)).as_text()
