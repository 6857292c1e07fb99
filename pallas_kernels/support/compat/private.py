"""JAX's private names, behind one check of its version."""

# ruff: noqa: F401

import os

import jax

from pallas_kernels.support import versions

with versions.relying_on("jax", jax.__version__):
    from jax._src import checkify, config, core, pjit, sharding_impls, source_info_util, traceback_util
    from jax._src import mesh as mesh_lib
    from jax._src.array import ArrayImpl
    from jax._src.core import Trace
    from jax._src.core import auto_insert_reshard as match_varying_axes
    from jax._src.core import trace_state_clean as is_eager
    from jax._src.dispatch import apply_primitive
    from jax._src.interpreters import ad, batching, mlir, partial_eval
    from jax._src.lax.lax import _convert_element_type, canonicalize_precision
    from jax._src.lib import xla_client
    from jax._src.numpy import array_methods
    from jax._src.pjit import _run_python_pjit
    from jax._src.state.indexing import NDIndexer, Slice
    from jax._src.util import fun_name, weakref_lru_cache, wraps


def hide_frames(path: str) -> None:
    """Hides `path` from tracebacks and source locations, so that messages still name the user's line."""
    source_info_util.register_exclusion(path)
    traceback_util.register_exclusion(path)


hide_frames(os.path.dirname(__file__))
