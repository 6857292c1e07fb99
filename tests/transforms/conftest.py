import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compilation():
    """These tests spend their time in XLA's LLVM passes, on tiny arrays. Our kernels compile as always."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
