"""A tree as named tensors, and the JSON that says what each is. docs/quantized.md states the format."""

import dataclasses
import functools
import itertools
import types
import zlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax.ops.quantized_array import QuantizedArray, checked_leaves
from cubek_jax.tools.weights import nodes
from pallas_kernels.problems.quantization import Quantization

Path = tuple[Hashable, ...]
Entry = dict[str, Any]  # JSON, with a "type".
Tensors = dict[str, np.ndarray]

_SCALARS = (type(None), bool, int, float, str)
# What safetensors can write from NumPy and read back.
_DTYPES = (
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
# The functions that a file omits and a template restores. Other callables, such as a Keras model, are not.
FUNCTIONS = (
    *(types.FunctionType, types.BuiltinFunctionType, functools.partial, type, np.dtype, np.ufunc),
    *(jnp.ufunc, jax.custom_jvp, jax.custom_vjp, type(jnp.matmul)),
)
_RESERVED = "__metadata__"


def spelled(path: Path) -> str:
    return "/".join(map(str, path)) or "the root"


def refuse_hidden_arrays(node: object, path: Path, whose: str = "the tree") -> None:
    """Raises if `node` holds an array that is no leaf. Loading would silently keep the template's.

    A scalar in a static field, such as a learning rate, is a setting as a Python number is.
    """
    if found := nodes.branch(node):
        array = next((array for array in nodes.hidden_arrays(found.static) if array.ndim), None)
    else:
        array = next(nodes.hidden_arrays(node), None)
    if array is None:
        return
    fields = getattr(node, "__dict__", {}).items() if found else ()
    holding = [name for name, field in fields if any(each is array for each in nodes.hidden_arrays(field))]
    raise TypeError(
        f"in {whose}, {spelled((*path, *holding[:1]))} holds an array, {array.dtype}{list(array.shape)}, "
        f"{'in a static field' if found else 'inside a function'}, but a file has only leaves; make it one, "
        "as jax.tree_util.Partial does its arguments, or if it is a constant save jax.tree.leaves(tree)"
    )


class Description:
    """The entry of a tree, in `root`, and its arrays, in `tensors`."""

    def __init__(self, tree: object) -> None:
        self.tensors: Tensors = {}
        # By id. Each holds its node, so that no other can take that id.
        self._earlier: dict[int, tuple[object, Entry]] = {}
        self._labels = itertools.count()
        self.root = self._entry(tree, ())

    def _entry(self, node: object, path: Path) -> Entry:
        """The entry of `node`. An object that appears in several places has one "shared" label in all."""
        entry = self._unlabelled(node, path)
        _, first = self._earlier.setdefault(id(node), (node, entry))
        if first is not entry and entry["type"] not in ("value", "function"):
            entry["shared"] = first.setdefault("shared", next(self._labels))
        return entry

    def _unlabelled(self, node: object, path: Path) -> Entry:
        if isinstance(node, QuantizedArray):
            jax.eval_shape(checked_leaves, node)
            leaves = {name: self._entry(getattr(node, name), (*path, name)) for name in ("values", "scales")}
            stored = dataclasses.asdict(node.quantization) | {"dtype": node.dtype.name}
            return {"type": "quantized", "quantization": stored, "transposed": node.is_transposed, **leaves}
        if found := nodes.branch(node):
            refuse_hidden_arrays(node, path)
            entries = {key: self._entry(child, (*path, key)) for key, child in found.children.items()}
            if type(node) in (list, tuple):
                return {"type": type(node).__name__, "items": list(entries.values())}
            return {"type": "dict", "items": [[_describe_key(key, path), entries[key]] for key in entries]}
        if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
            data = self._entry(jax.random.key_data(node), path)
            return {"type": "key", "impl": str(jax.random.key_impl(node)), "data": data}
        if isinstance(node, jax.Array | np.ndarray | np.generic) or hasattr(node, "__jax_array__"):
            return _tensor(np.asarray(node), self.tensors, path)
        if isinstance(node, _SCALARS):
            return {"type": "value", "value": node}
        if isinstance(node, FUNCTIONS):
            refuse_hidden_arrays(node, path)
            return {"type": "function"}
        raise TypeError(
            f"{spelled(path)} is a {type(node).__name__}, which is no array, number, string or pytree"
        )


def _describe_key(key: object, path: Path) -> Entry:
    if isinstance(key, tuple):
        return {"type": "tuple", "items": [_describe_key(item, path) for item in key]}
    if not isinstance(value := key.item() if isinstance(key, np.generic) else key, _SCALARS):
        raise TypeError(f"{spelled(path)} has the key {key!r}, but a file holds numbers, strings and tuples")
    return {"type": "value", "value": value}


def _tensor(array: np.ndarray, tensors: Tensors, path: Path) -> Entry:
    if array.dtype.name not in _DTYPES:
        raise TypeError(f"{spelled(path)} has dtype {array.dtype}, but a file holds only {_DTYPES}; cast it")
    name = spelled(path)
    while name in tensors or name == _RESERVED:
        name += "'"
    tensors[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
    return {"type": "array", "tensor": name, "crc32": _checksum(tensors[name])}


def _checksum(array: np.ndarray) -> int:
    heading = f"{array.dtype.name}{list(array.shape)}".encode()
    return zlib.crc32(array.ravel().view(np.uint8).data, zlib.crc32(heading))


def build(root: Entry, read: Callable[[str], np.ndarray]) -> Any:
    """The tree that an entry describes, with None for a function."""
    shared: dict[int, object] = {}

    def node(entry: Entry) -> Any:
        built = _built(entry, node, read)
        return shared.setdefault(entry["shared"], built) if "shared" in entry else built

    return node(root)


def _built(entry: Entry, child: Callable[[Entry], Any], read: Callable[[str], np.ndarray]) -> Any:
    match entry:
        case {"type": "dict", "items": items}:
            return {child(key): child(item) for key, item in items}
        case {"type": "list" | "tuple" as kind, "items": items}:
            return (list if kind == "list" else tuple)(map(child, items))
        case {"type": "array", "tensor": name, "crc32": checksum}:
            if _checksum(array := read(name)) != checksum:
                raise ValueError(f"the checksum of {name} differs")
            # Without `jax_enable_x64`, JAX would round one of 64 bits.
            return jnp.asarray(array) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
        case {"type": "quantized", "quantization": stored, "values": values, "scales": scales}:
            quantization = Quantization(**stored | {"dtype": jnp.dtype(stored["dtype"])})
            opened = QuantizedArray(child(values), child(scales), quantization)
            jax.eval_shape(checked_leaves, opened)
            return opened.mT if entry["transposed"] else opened
        case {"type": "key", "impl": impl, "data": data}:
            return jax.random.wrap_key_data(child(data), impl=impl)
        case {"type": "value", "value": value}:
            return value
        case {"type": "function"}:
            return None
    raise ValueError("an entry of its manifest has no known type")
