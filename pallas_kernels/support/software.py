"""Names the software that this process runs, for the keys of whatever outlives the process."""

import contextlib
import functools
import hashlib
import os
import pathlib

import jax
import jaxlib
import numpy as np


class Source:
    """A package's files as they were at its import. They stand for its version, as a checkout has none."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._paths = sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".ll"))
        self._stamps = self._read_stamps()
        self._digest = hashlib.sha256(b"\0".join(map(pathlib.Path.read_bytes, self._paths))).hexdigest()

    def digest(self) -> str | None:
        """The files' hash, or None once one has changed: modules load lazily, so two versions may mix."""
        with contextlib.suppress(OSError):
            if self._paths and self._read_stamps() == self._stamps:
                return self._digest
        return None

    def _read_stamps(self) -> list[tuple[int, int, int]]:
        statuses = map(os.stat, self._paths)
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]


KERNELS = Source(pathlib.Path(__file__).parents[1])


@functools.cache
def versions() -> tuple[object, ...]:
    import llvmlite.binding

    libraries = (jax, jaxlib, np, llvmlite)
    return (*(library.__version__ for library in libraries), llvmlite.binding.llvm_version_info)
