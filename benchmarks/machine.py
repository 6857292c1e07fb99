"""This machine, in words."""

import importlib.metadata
import importlib.util

from pallas_kernels import native


def describe() -> str:
    target = native.settings().target
    versions = [
        f"{package} {importlib.metadata.version(package)}"
        for package in ("jax", "torch")
        if importlib.util.find_spec(package)
    ]
    return ", ".join([f"{target.device.cores} cores of {target.cpu} ({target.device.name})", *versions])
