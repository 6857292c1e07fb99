"""Fast, exact matmul, convolution and pooling for JAX, as natively compiled Pallas kernels."""

from cubek_jax import lax
from cubek_jax._accelerate import accelerate
from cubek_jax._autotune import autotune
from cubek_jax._checkpoint import dots_saveable, dots_with_no_batch_dims_saveable
from cubek_jax._conv import conv, conv_transpose
from cubek_jax._explain import explain
from cubek_jax._matmul import matmul
from cubek_jax._pools import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool, max_unpool
from cubek_jax._quantize import QuantizedArray, quantize
from pallas_kernels.blueprint import Blueprint, Size
from pallas_kernels.errors import SetupError
from pallas_kernels.plan import Plan

__version__ = "0.1.0"

__all__ = [
    "Blueprint",
    "Plan",
    "QuantizedArray",
    "SetupError",
    "Size",
    "accelerate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "autotune",
    "avg_pool",
    "conv",
    "conv_transpose",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "explain",
    "lax",
    "matmul",
    "max_pool",
    "max_unpool",
    "quantize",
]
