"""What the kernel cache and the tuning file share: where they live, and writes that are all or nothing."""

import os
import pathlib
import tempfile


def user_directory(variable: str, default: str) -> pathlib.Path:
    """This library's folder under one of the XDG base directories."""
    return pathlib.Path(os.environ.get(variable) or os.path.expanduser(default), "cubek-jax")


def write_atomically(path: pathlib.Path, content: bytes) -> None:
    """Only its owner can read the file."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=path.suffix)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(name, path)
    finally:
        pathlib.Path(name).unlink(missing_ok=True)
