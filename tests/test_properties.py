"""Seeded random problems against the reference, in checked mode. CUBEK_SEEDS=200 draws more of them."""

import os

import jax
import pytest

from tests import draws
from tests.checks import check, x64_for

SEEDS = int(os.environ.get("CUBEK_SEEDS", "16"))


def cases(seeds=SEEDS):
    """Most seeds run on the CPU kernels, and the first few on every JAX."""
    counts = {"cpu": seeds, "xla": seeds, "interpret": seeds // 4}
    return pytest.mark.parametrize(
        ("backend", "seed"),
        [
            pytest.param(backend, seed, marks=[pytest.mark.short] * (seed < 2))
            for backend, count in counts.items()
            for seed in range(count)
        ],
    )


@cases()
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_convolutions(op, backend, seed):
    arrays, options = draws.convolution(seed, transposed=op == "conv_transpose")
    with x64_for(arrays[0].dtype):
        check(op, *arrays, backend=backend, **options)


@cases(2 * SEEDS)
def test_pools(backend, seed):
    op, x, options = draws.pool(seed)
    with x64_for(x.dtype):
        check(op, x, backend=backend, **options)


@cases()
def test_matmul(backend, seed):
    arrays, options = draws.matmul(seed)
    with x64_for(arrays[0].dtype):
        check("matmul", *arrays, backend=backend, **options)


@pytest.mark.parametrize("seed", range(SEEDS, SEEDS + SEEDS // 2))
@pytest.mark.parametrize("op", ["conv", "matmul"])
def test_small_blueprints(op, seed):
    arrays, options = draws.convolution(seed) if op == "conv" else draws.matmul(seed)
    roles = ["forward", *(["input_grad", "weight_grad"] if op == "conv" else ["lhs_grad", "rhs_grad"])]
    blueprints = {role: draws.blueprint(3 * seed + i) for i, role in enumerate(roles)}
    with jax.enable_x64(seed % 2 == 0 or arrays[0].dtype.itemsize == 8):
        check(op, *arrays, blueprint=blueprints, checked=seed % 4 > 0, **options)
