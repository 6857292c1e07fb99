"""Convolution on Hopper: the matmul's tensor-core kernel, with a moving box for its left operand.

M is a box of images and pixels, which each tap moves, and TMA fills what lies outside the image with zeros
(`matmul/boxes.py`). A strided input gradient is one dense sum for each stride phase. Depthwise convolutions
and narrow groups would leave a tile almost empty, so they go to `matmul/unit.py`.

A box is at least 16 channels deep, and a weight gradient's may not overhang a window. Where either wastes
much, as in a first layer, XLA first unfolds the taps of the last axis into the channels.
"""

import contextlib
import dataclasses
import functools
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.errors import SetupError
from pallas_kernels.hopper import speeds
from pallas_kernels.hopper.call import Launcher
from pallas_kernels.hopper.lanes import MOST_ELEMENTS
from pallas_kernels.hopper.matmul import routine as tensor
from pallas_kernels.hopper.matmul import tiling
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Gpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Array, Operands, Product, Results
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.geometry import Window


def accepts(problem: Product, blueprint: Blueprint | None, device: Gpu) -> bool:
    form = problem.form
    return bool(form.windows) and form.algorithm == "direct" and tiling.wants_tensor_cores(problem, blueprint)


def plan(problem: Product, blueprint: Blueprint | None, device: Gpu) -> Plan:
    chosen = _cheapest(problem, blueprint, device)
    loaders = chosen.loaders if chosen.problem == problem else ("TMA after unfolding", *chosen.loaders[1:])
    return dataclasses.replace(chosen, problem=problem, loaders=loaders)


def cost(problem: Product, plan: Plan, device: Gpu) -> float:
    return _cheapest(problem, plan.blueprint, device).cycles


def launch(problem: Product, plan: Plan, operands: Operands[jax.Array], launcher: Launcher) -> Results:
    if (inner := as_it_runs(problem, plan, launcher.device)) != problem:
        operands = {**operands, "x": _unfold(problem, plain(operands["x"]).reshape(problem.x.shape))}
    return tensor.launch(inner, plan, operands, launcher)


def as_it_runs(problem: Product, plan: Plan, device: Gpu) -> Product:
    """The product that the kernel runs: `problem`, or its unfolded form if that is cheaper."""
    return cast(Product, _cheapest(problem, plan.blueprint, device).problem)


@functools.lru_cache(maxsize=1024)
def _cheapest(problem: Product, blueprint: Blueprint | None, device: Gpu) -> Plan:
    def planned(inner: Product, copying: float) -> Plan:
        plan = tensor.plan(inner, blueprint, device)
        return dataclasses.replace(plan, cycles=tensor.cost(inner, plan, device) + copying)

    if not (unfolded := _unfolded(problem)):
        return planned(problem, 0)
    copying = speeds.copying(problem.array("x").nbytes + unfolded.array("x").nbytes, device)
    plans = []
    for inner, cycles in (problem, 0.0), (unfolded, copying):
        with contextlib.suppress(SetupError):
            plans.append(planned(inner, cycles))
    # If neither fits, the error is that of the problem as it was given.
    return min(plans, key=lambda plan: plan.cycles) if plans else planned(problem, 0)


def _unfolded(problem: Product) -> Product | None:
    """`problem` with the last axis's taps moved into the channels of `x`. `w` and `y` keep their order."""
    *others, last = problem.form.windows
    plain_window = Window(last.outputs, last.outputs, 1)
    if problem.slot == "x" or problem.is_quantized or last == plain_window:
        return None
    x = Array((*problem.x.shape[:-2], last.outputs, last.taps * problem.x.shape[-1]), problem.x.dtype)
    w = Array(
        (*problem.w.shape[:-3], 1, last.taps * problem.w.shape[-2], problem.w.shape[-1]), problem.w.dtype
    )
    form = dataclasses.replace(problem.form, windows=(*others, plain_window))
    return dataclasses.replace(problem, form=form, x=x, w=w) if x.size <= MOST_ELEMENTS else None


def _unfold(problem: Product, x: jax.Array) -> jax.Array:
    window = problem.form.windows[-1]
    starts, taps = (jnp.arange(count, dtype=np.int32) for count in (window.outputs, window.taps))
    places = starts[:, None] * window.stride + taps * window.dilation - window.low
    patches = jnp.take(x, jnp.where(places < 0, window.size, places), -2, mode="fill", fill_value=0)
    return patches.reshape(*patches.shape[:-1], problem.form.groups, -1).swapaxes(-3, -2)
