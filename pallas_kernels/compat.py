"""Every private JAX import, and every difference between the supported JAX versions."""

from typing import Any

from jax._src import config, source_info_util
from jax._src.dispatch import apply_primitive
from jax._src.lax.lax import canonicalize_precision
from jax._src.state.indexing import NDIndexer

__all__ = ["NDIndexer", "apply_primitive", "canonicalize_precision", "open_jaxpr", "source_line"]


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. Before 0.11 closed and open jaxprs are two classes."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def source_line(eqn: Any) -> str:
    """The file, line and function of the user's code that an equation came from."""
    return source_info_util.summarize(eqn.source_info)


def forced_interpreter() -> Any:
    """The parameters of the enclosing `plgpu.force_gpu_interpret_mode`, or None."""
    return config.pallas_tpu_interpret_mode_context_manager.value


def gpu_interpreter() -> tuple[Any, Any]:
    """The callbacks and the jaxpr interpreter behind Mosaic GPU's interpret mode, for tests to extend."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret

    return gpu_callbacks, jaxpr_interpret
