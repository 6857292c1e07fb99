"""The pieces of models in plain JAX, channels last, and what the fusion tests ask of a program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.problems import Fused, Sweep


def conv(x, w, stride=1, padding="SAME"):
    return lax.conv_general_dilated(
        x,
        w,
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // w.shape[2],
    )


def two_pass(x, scale, shift, axes):
    """As Keras spells it."""
    factor = lax.rsqrt(x.var(axes, keepdims=True) + 1e-3) * scale
    return x * factor + (shift - x.mean(axes, keepdims=True) * factor)


def one_pass(x, scale, shift, axes):
    """As Flax does."""
    mean = x.mean(axes, keepdims=True)
    variance = jnp.maximum(jnp.square(x).mean(axes, keepdims=True) - jnp.square(mean), 0)
    return (x - mean) * (lax.rsqrt(variance + 1e-3) * scale) + shift


def centred(x, scale, shift, axes):
    """As a textbook does."""
    deviations = x - x.mean(axes, keepdims=True)
    return deviations / jnp.sqrt((deviations**2).mean(axes, keepdims=True) + 1e-3) * scale + shift


def rms(x, scale, shift, axes):
    return x * lax.rsqrt((x * x).mean(axes, keepdims=True) + 1e-3) * scale + shift


def group_norm(norm, x, scale, shift, groups):
    return (
        norm(x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups), 1, 0, (1, 2, 4)).reshape(x.shape)
        * scale
        + shift
    )


def step(function):
    """The result, and its gradients under a fixed cotangent."""

    @functools.wraps(function)
    def both(*args):
        result, pullback = jax.vjp(function, *args)
        cotangent = np.random.default_rng(1).standard_normal(result.shape, np.float32)
        return result, pullback(cotangent.astype(result.dtype))

    return both


def fused(function, *args):
    with native.configure(checked=True):
        return ck.jit(function)(*args)


def errors(actual, expected):
    """The L2 distance of each leaf, over the largest norm among those of its shape."""
    pairs = [
        (np.asarray(a, np.float64), np.asarray(b, np.float64))
        for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    ]
    assert all(a.shape == b.shape for a, b in pairs)
    norms = {b.shape: max(np.linalg.norm(c) for _, c in pairs if c.shape == b.shape) for _, b in pairs}
    return np.array([np.linalg.norm(a - b) / max(norms[b.shape], 1e-30) for a, b in pairs])


def in_f64(function, *args):
    with jax.enable_x64():
        return jax.tree.map(np.asarray, jax.jit(function)(*jax.tree.map(lambda x: np.float64(x), args)))


def assert_as_close_as_jax(function, *args):
    """To plain JAX in f64. Either side's error is one draw of the roundings, hence the factor."""
    exact = in_f64(function, *args)
    ours, theirs = errors(fused(function, *args), exact), errors(jax.jit(function)(*args), exact)
    assert np.all(ours <= 3 * theirs + 4 * jnp.finfo(args[0].dtype).eps), (ours, theirs)


def kernels(function, *args):
    """Each kernel's op, with "<" before it for each prologue and ">" after it for an epilogue."""

    def spelled(plan):
        is_fused = isinstance(plan.problem, Fused)
        return (
            "<" * (is_fused and len(plan.problem.heads))
            + plan.op
            + ">" * (is_fused and bool(plan.problem.tail))
        )

    return list(map(spelled, passes(function, *args)))


def passes(function, *args):
    """The kernels' plans, less those for the few numbers of each channel or row."""
    plans = [plan for plan in ck.explain(ck.jit(function), *args) if plan.backend == "cpu"]
    return [plan for plan in plans if not isinstance(plan.problem, Sweep) or plan.problem.size > 1000]


def sweeps(function, *args):
    return [plan.problem for plan in passes(function, *args) if isinstance(plan.problem, Sweep)]


def chains(function, *args):
    return [plan.problem for plan in ck.explain(ck.jit(function), *args) if plan.op == "chain"]


def temporaries(function, *args, **options):
    return ck.jit(function, **options).lower(*args).compile().memory_analysis().temp_size_in_bytes


def training(function):
    """The result, and the gradients of a loss. The backward pass has to wait for the forward pass."""

    @functools.wraps(function)
    def both(*args):
        result, pullback = jax.vjp(function, *args)
        return result, pullback(jnp.clip(result, -1, 1))

    return both
