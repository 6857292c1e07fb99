"""Matmul, convolution and pooling as Pallas kernels for CPUs, and how their blueprints are chosen."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pallas_kernels.cpu.planning import candidates, launch, plan, unsupported

__all__ = ["candidates", "launch", "plan", "unsupported"]


def __getattr__(name: str) -> Any:
    """Loads the kernels on first use, since importing Pallas takes longer than all of `cubek_jax`."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module("pallas_kernels.cpu.planning"), name)
