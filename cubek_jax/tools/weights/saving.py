"""`save` and `load`: the file, and fitting it to a template."""

import json
import os
import pathlib
import zlib
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from cubek_jax.tools.weights import manifest, nodes
from cubek_jax.tools.weights.manifest import Path, spelled
from pallas_kernels.support import files

FORMAT = 1
_FORMAT, _TREE, _CHECKSUM = "cubek_jax.format", "cubek_jax.tree", "cubek_jax.crc32"


def _safetensors() -> ModuleType:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise ImportError('save and load need safetensors: pip install "cubek-jax[safetensors]"') from error
    return safetensors


def save(path: str | os.PathLike[str], tree: object) -> None:
    """Writes a pytree of arrays and `QuantizedArray`s to one safetensors file, whole or not at all.

    Numbers, strings, None and random keys are kept too. Functions, such as an Equinox model's, are left out.
    A function or a static field that holds an array is refused, since the file would lack that.
    """
    safetensors, description = _safetensors(), manifest.Description(tree)
    text = json.dumps(description.root, separators=(",", ":"))
    metadata = {_FORMAT: str(FORMAT), _TREE: text, _CHECKSUM: str(zlib.crc32(text.encode()))}
    try:
        with files.rewriting(pathlib.Path(os.path.realpath(path))) as draft:
            safetensors.numpy.save_file(description.tensors, draft, metadata)
    except (OSError, safetensors.SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from error


def load(path: str | os.PathLike[str], like: object = None) -> Any:
    """Reads what `save` wrote, and checks every byte of it. No code from the file runs.

    Args:
      path: the file.
      like: a tree with the same paths and shapes, which is filled. Its leaves may be arrays or shapes: the
        file alone says what is quantized, and each dtype. Without it, other classes become dicts.
    """
    safetensors = _safetensors()
    pathlib.Path(path).open("rb").close()  # Python's errors name the path and the cause.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            tree = _tree_in(file, path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, damaged or not a safetensors file: {error}") from error
    return tree if like is None else _fitted(tree, like, (), {})


def _tree_in(file: Any, path: str | os.PathLike[str]) -> object:
    metadata = file.metadata() or {}
    if _FORMAT not in metadata:
        raise ValueError(f"{path} was not written by ck.save; read it with safetensors.numpy.load_file")
    if metadata[_FORMAT] != str(FORMAT):
        raise ValueError(
            f"{path} has format {metadata[_FORMAT]}, but this release reads {FORMAT}; upgrade cubek-jax"
        )
    try:
        if str(zlib.crc32(metadata[_TREE].encode())) != metadata[_CHECKSUM]:
            raise ValueError("the checksum of its manifest differs")
        return manifest.build(json.loads(metadata[_TREE]), file.get_tensor)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _fitted(stored: object, like: object, path: Path, built: dict[int, tuple[object, object]]) -> object:
    """`like`, filled from `stored`. `built` has what each node of either tree first became, by its id."""
    held, wanted = nodes.branch(stored), nodes.branch(like)
    if held and wanted:
        manifest.refuse_hidden_arrays(like, path, "like")
        items, slots = held.children, wanted.children
        if missing := [key for key in slots if key not in items]:
            raise ValueError(f"like has {spelled((*path, missing[0]))}, but the file does not")
        if extra := [key for key in items if key not in slots]:
            raise ValueError(f"the file has {spelled((*path, extra[0]))}, but like does not")
        filled = wanted.rebuild(_fitted(items[key], slot, (*path, key), built) for key, slot in slots.items())
        # What either tree shares stays shared, unless the other has different things in those places.
        # A plain container is no layer, so the template alone decides for that.
        deciding = [like] if type(like) in (dict, list, tuple) else [stored, like]
        earlier = [built.setdefault(id(node), (node, filled))[1] for node in deciding]
        return next((node for node in earlier if node is not filled and nodes.is_equal(node, filled)), filled)
    if stored is None and isinstance(like, manifest.FUNCTIONS):
        manifest.refuse_hidden_arrays(like, path, "like")
        return like
    if not _fits(stored, like):
        raise ValueError(f"at {spelled(path)} the file has {_summary(stored)}, but like has {_summary(like)}")
    return stored


def _fits(stored: Any, like: Any) -> bool:
    """Whether a leaf matches `like`, which may be a bare shape. All floats match, as do all non-floats."""
    if isinstance(like, tuple):
        return getattr(stored, "shape", None) == like
    if _is_number(stored) and _is_number(like):
        are_floats = {jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact) for x in (stored, like)}
        return len(are_floats) == 1 and tuple(getattr(like, "shape", ())) == getattr(stored, "shape", ())
    return type(stored) is type(like)


def _is_number(leaf: object) -> bool:
    return hasattr(leaf, "shape") or isinstance(leaf, int | float)


def _summary(node: Any) -> str:
    if hasattr(node, "shape"):
        return f"{node.dtype}{list(node.shape)}"
    return f"a {type(node).__name__}" if isinstance(node, dict | list) or callable(node) else f"{node!r:.60}"
