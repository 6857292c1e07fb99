"""Fast matmul, convolution and pooling for JAX, as natively compiled Pallas kernels.

The names here are the public ones. Each folder imports only from those below it, and from `pallas_kernels`:

tools/       `explain`, `profile`, `autotune`, the trainer, and quantizing and saving a model's weights
programs/    whole programs: `jit` and its fusion, `accelerate`, `attention`, and the drop-ins for lax
ops/         the public functions, with their `custom_vjp`s
primitives/  one JAX primitive for each pass, with its other rules; the choice of backend; the `xla` backend
"""

from cubek_jax import _old_paths, lax  # noqa: F401
from cubek_jax.ops.conv import conv, conv_transpose
from cubek_jax.ops.matmul import matmul
from cubek_jax.ops.pools import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool, max_unpool
from cubek_jax.ops.quantize import quantize
from cubek_jax.ops.quantized_array import QuantizedArray
from cubek_jax.programs.accelerate import accelerate, accelerated
from cubek_jax.programs.attention import attention
from cubek_jax.programs.checkpoint import dots_saveable, dots_with_no_batch_dims_saveable
from cubek_jax.programs.jit import jit
from cubek_jax.tools.autotune import autotune
from cubek_jax.tools.explain import explain
from cubek_jax.tools.profile import profile
from cubek_jax.tools.weights.saving import load, save
from cubek_jax.tools.weights.trees import dequantize, quantize_tree
from pallas_kernels.errors import SetupError
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.plan import Plan

__version__ = "0.1.0"

__all__ = [
    "Blueprint",
    "Plan",
    "QuantizedArray",
    "SetupError",
    "Size",
    "accelerate",
    "accelerated",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "attention",
    "autotune",
    "avg_pool",
    "conv",
    "conv_transpose",
    "dequantize",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "explain",
    "jit",
    "lax",
    "load",
    "matmul",
    "max_pool",
    "max_unpool",
    "profile",
    "quantize",
    "quantize_tree",
    "save",
]
