"""Machine code, kept on disk between processes.

Whatever goes wrong here costs a recompile and nothing else. The entries are executed, so the folder is used
only if nobody else can write to it.
"""

import contextlib
import hashlib
import itertools
import os
import pathlib
from collections.abc import Callable

from pallas_kernels.support import files, software

MAX_BYTES = 64 << 20
_WRITES_PER_TRIM = 100
_SUFFIX = ".entry"
_writes = itertools.count()


def fetch(key: object, compute: Callable[[], bytes]) -> bytes:
    """Caches what `compute` gives. `repr(key)` must hold all that this depends on, but the software."""
    if (path := _path(key)) is None:
        return compute()
    name = path.stem
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry == _sealed(name, content := entry[hashlib.sha256().digest_size :]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return content
    content = compute()
    if software.KERNELS.digest() is None:  # It may have imported modules of another version.
        return content
    with contextlib.suppress(OSError):
        files.write_atomically(path, _sealed(name, content))
        if next(_writes) % _WRITES_PER_TRIM == 0:
            _trim(path.parent)
    return content


def has(key: object) -> bool:
    return (path := _path(key)) is not None and os.path.exists(path)


def _path(key: object) -> pathlib.Path | None:
    directory, source = _directory(), software.KERNELS.digest()
    if directory is None or source is None:
        return None
    return directory / (
        hashlib.sha256(repr((source, software.versions(), key)).encode()).hexdigest() + _SUFFIX
    )


def _sealed(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest() + content


def _directory() -> pathlib.Path | None:
    if os.environ.get("CUBEK_CACHE") == "0":
        return None
    root = os.environ.get("CUBEK_CACHE_DIR") or files.user_directory("XDG_CACHE_HOME", "~/.cache")
    directory = pathlib.Path(root, "kernels")
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return None
    return directory if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


def _trim(directory: pathlib.Path) -> None:
    """Removes the entries that were used longest ago."""
    entries = [(path.stat(), path) for path in directory.glob("*" + _SUFFIX)]
    entries.sort(key=lambda entry: -entry[0].st_mtime_ns)
    totals = itertools.accumulate(max(status.st_size, 4096) for status, _ in entries)
    for (_, path), total in zip(entries, totals, strict=True):
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
