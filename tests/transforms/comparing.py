"""What the tests of the transformations share: comparing pytrees, and looking at what a function runs."""

import functools
import os
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck

ROOT = pathlib.Path(__file__).parents[2]


def whole_numbers(*shapes, dtype=np.float32, seed=0, largest=3):
    """Arrays on which every sum is exact, so that two orders of summation must agree to the bit."""
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.integers(-largest, largest + 1, shape).astype(dtype)) for shape in shapes]


def like(tree, seed=1, largest=3):
    leaves, structure = jax.tree.flatten(tree)
    draw = functools.partial(whole_numbers, largest=largest)
    return structure.unflatten(draw(x.shape, dtype=x.dtype, seed=seed + i)[0] for i, x in enumerate(leaves))


def assert_same(actual, expected, tolerance=0):
    """The same structure, types and elements, within `tolerance` times the largest element of the array."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = (np.asarray(x).astype(np.complex128 if x.dtype.kind == "c" else np.float64) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance and tolerance * abs(b).max(initial=0))


def with_vjp(function):
    """The result of `function`, and its gradients under a fixed random cotangent."""

    def both(*args):
        result, pullback = jax.vjp(function, *args)
        with jax.ensure_compile_time_eval():
            cotangent = like(result)
        return result, pullback(cotangent)

    return both


def ops(function, *args):
    return [plan.op for plan in ck.explain(function, *args)]


def left_to_xla(lowered, dots=False):
    pattern = "convolution|reduce_window|select_and_scatter" + "|dot_general" * dots
    return re.findall(rf"stablehlo\.({pattern})\b", lowered.as_text())


def on_kernels(function, *args, dots=True):
    """The result of `function`, which must leave no convolution, pool or dot to XLA."""
    lowered = jax.jit(function).lower(*args)
    assert not left_to_xla(lowered, dots)
    return lowered.compile()(*args)


def python(*arguments, **environment):
    """Starts another Python that finds the project."""
    path = os.pathsep.join([str(ROOT), *sys.path])
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ
        | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        | environment,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def output(process):
    """What a process printed. It must succeed."""
    try:
        text, _ = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, text
    return text
