"""Where the kernel cache and the tuning file live, and writes that are all or nothing."""

import contextlib
import fcntl
import os
import pathlib
import shutil
import stat
import uuid
from collections.abc import Iterator

# The modes that files are created with. The umask, or the folder's default ACL, then takes bits away.
_PRIVATE, _ORDINARY = 0o600, 0o666
_ANY_WRITER = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def user_directory(variable: str, default: str) -> pathlib.Path:
    """This library's folder under one of the XDG base directories."""
    return pathlib.Path(os.environ.get(variable) or os.path.expanduser(default), "cubek-jax")


def write_atomically(path: pathlib.Path, content: bytes) -> None:
    """Writes a file whole or not at all. Only its owner can read it."""
    with _replacement(path, _PRIVATE) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def rewriting(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yields a draft that then replaces a user's file, so that the file is on disk whole or as it was.

    An existing file keeps its access, and a new one follows the umask.
    """
    _require_writable(path)
    exists = path.exists()
    with _replacement(path, _PRIVATE if exists else _ORDINARY) as draft:
        mode = draft.stat().st_mode
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        # A library may have put a file of its own in the draft's place.
        if draft.stat().st_mode != mode:
            draft.chmod(mode)
        if exists:
            _copy_access(path, draft)
            os.utime(draft)


@contextlib.contextmanager
def editing(path: pathlib.Path) -> Iterator[None]:
    """Locks `path` against other editors. Raises `OSError` if it is not a file that may be changed."""
    _require_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = path.with_name(f"{path.name}.lock")
    try:
        handle = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, _ORDINARY)
    except PermissionError:
        if not lock.exists():
            raise
        # Another user's lock. Only NFS needs it open for writing.
        handle = os.open(lock, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        # Whoever may change the file must be able to take its lock, whatever this process's umask.
        if path.exists():
            _copy_access(path, lock)
        yield
    finally:
        os.close(handle)


def _require_writable(path: pathlib.Path) -> None:
    """Raises if `path` is read-only or special, like /dev/null. A rename would replace it regardless."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISREG(mode):
        raise OSError("it is not a regular file")
    if not (mode & _ANY_WRITER and os.access(path, os.W_OK, effective_ids=True)):
        raise PermissionError("it is read-only")


def _copy_access(source: pathlib.Path, target: pathlib.Path) -> None:
    """Copies the group, the mode with any ACL, and the owner, where this user and file system permit."""
    status = source.stat()
    with contextlib.suppress(OSError):
        os.chown(target, -1, status.st_gid)
    with contextlib.suppress(OSError):
        shutil.copystat(source, target)
    with contextlib.suppress(OSError):
        os.chown(target, status.st_uid, -1)


@contextlib.contextmanager
def _replacement(path: pathlib.Path, mode: int) -> Iterator[pathlib.Path]:
    """An empty file that takes the place of `path` if the block succeeds."""
    draft = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    draft.touch(mode, exist_ok=False)
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
