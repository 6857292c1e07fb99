"""Convolutions whose vectors run along space."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels.problems import Fused
from tests.checks import check, random
from tests.transforms.comparing import assert_same, whole_numbers, with_vjp


@pytest.mark.parametrize(
    ("x", "taps", "options"),
    [
        ((2, 333, 1), (21,), {"padding": "SAME"}),
        ((1, 500, 1), (19,), {"strides": 4, "padding": 3}),
        ((1, 150, 1), (5,), {"dilation": 3, "padding": [(12, 0)]}),
        ((2, 9, 43, 1), (3, 5), {"padding": "SAME"}),
    ],
)
def test_one_channel_with_a_nan_at_the_end(x, taps, options):
    signal, w = random(x, (*taps, 1, 1))
    signal[0].flat[-1] = np.nan
    check("conv", signal, w, **options)


def test_lanes_along_the_taps_stop_at_the_last_one():
    x, w = random((1, 60, 1), (11, 1, 1))
    x[0, 30] = np.inf
    check("conv", x, w, strides=3, gradients=False, blueprint=ck.Blueprint((1, 1, 8), (2, 1, 1), (4, 1, 2)))


@pytest.mark.parametrize(
    ("x", "w", "options"),
    [
        ((2, 50, 66), (64, 1, 66), {"strides": 16}),
        ((3, 41, 50), (50, 2, 50), {"strides": 20, "padding": [(25, 3)], "output_padding": 7}),
        ((2, 1, 2, 60, 70), (2, 24, 1, 70), {"strides": (2, 30)}),
    ],
)
def test_overlapping_frames(prefer, x, w, options):
    prefer("overlap_add")
    arrays = random(x, w, w[-2:-1])
    arrays[0].flat[arrays[0].size // 4] = np.nan
    (plan,) = ck.explain(lambda *arrays: ck.conv_transpose(*arrays, **options), *arrays)
    assert plan.routine == "overlap_add"
    check("conv_transpose", *arrays, **options)


def test_an_inverse_stft_adds_frames_and_a_wide_layer_does_not(two_avx2_cores):
    def routine(w):
        arrays = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((4, 400, w[-1]), w))
        return ck.explain(lambda x, w: ck.conv_transpose(x, w, strides=len(w) // 4), *arrays)[0].routine

    assert [routine((1024, 1, 1026)), routine((16, 64, 128))] == ["overlap_add", "direct"]


def test_frames_between_fused_work(prefer):
    prefer("overlap_add")
    x, w, window = whole_numbers((4, 300, 66), (64, 1, 66), (66,))

    def synthesis(x, w):
        return jnp.maximum(ck.conv_transpose(x * window + 1, w, strides=16), 0) * 2

    assert "overlap_add" in [(plan.core or plan).routine for plan in ck.explain(ck.jit(synthesis), x, w)]
    assert_same(ck.jit(synthesis)(x, w), synthesis(x, w))


def _depthwise(x, w):
    return lax.conv_general_dilated(x, w, (2, 1), [(1, 1), (2, 0)], feature_group_count=len(w))


def _groups(function, *arrays):
    problems = [plan.problem for plan in ck.explain(function, *arrays)]
    problems = [problem.core if isinstance(problem, Fused) else problem for problem in problems]
    return [problem.form.groups for problem in problems if hasattr(problem, "form")]


@pytest.mark.parametrize("wrap", [ck.jit, ck.accelerate])
def test_channels_first_depthwise_runs_by_planes(wrap):
    arrays = whole_numbers((3, 10, 9, 21), (10, 1, 3, 3))
    assert _groups(wrap(_depthwise), *arrays) == [1]
    assert_same(jax.jit(wrap(with_vjp(_depthwise)))(*arrays), with_vjp(_depthwise)(*arrays))


@pytest.mark.parametrize("wrap", [lambda function: function, ck.accelerate])
def test_after_a_dense_convolution_it_runs_by_pixels(wrap):
    def block(x, dense, w):
        return _depthwise(jnp.maximum(lax.conv(x, dense, (1, 1), "SAME"), 0.5), w)

    arrays = whole_numbers((3, 6, 9, 21), (16, 6, 3, 3), (16, 1, 3, 3))
    assert _groups(ck.jit(wrap(block)), *arrays) == [1, 16]
    assert_same(ck.jit(with_vjp(wrap(block)))(*arrays), with_vjp(block)(*arrays))
