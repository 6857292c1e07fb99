"""Every op and its gradients lower for CUDA, with no convolution, dot or window left to XLA."""

import re

import jax
import pytest

from benchmarks.hopper import cases

LEFT_TO_XLA = re.compile(
    r"stablehlo\.(convolution|dot|dot_general|reduce_window|select_and_scatter|scatter)\b"
)
CASES = cases.workloads() + cases.small()


def assert_lowers(case):
    function = jax.jit(case.with_gradients(case.forward("hopper")))
    text = function.trace(*case.types()).lower(lowering_platforms=("cuda",)).as_text()
    assert not LEFT_TO_XLA.search(text)
    assert len(re.findall(r"custom_call @mosaic_gpu", text)) == len(case.plans()) > 0


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cases_lower(case):
    assert_lowers(case)


@pytest.mark.parametrize("name", ["conv/transposed", "matmul/int8", "unit/forced", "pool/adaptive_max_1d"])
def test_kernels_lower_with_x64_on(name):
    with jax.enable_x64():
        assert_lowers(next(case for case in CASES if case.name == name))
