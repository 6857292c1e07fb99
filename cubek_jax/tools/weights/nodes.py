"""Pytrees one node at a time, so that a node which stands in two places can stay one object."""

import collections
import functools
import gc
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import tree_util

from cubek_jax.ops.quantized_array import QuantizedArray

Tree = TypeVar("Tree")


class Branch(NamedTuple):
    """One node of a pytree.

    Attributes:
      children: by key, index or attribute.
      rebuild: gives a like node with other children.
      static: its class, and whatever it holds beside its children.
    """

    children: dict[Hashable, object]
    rebuild: Callable[[Iterable[object]], object]
    static: object


def branch(node: object) -> Branch | None:
    """`node` taken apart one level deep, or None for a leaf."""
    if type(node) is dict:  # JAX would sort its keys, and a module's may be both names and numbers.
        return Branch(node, lambda children: dict(zip(node, children, strict=True)), dict)
    structure: Any  # Its class has no stubs.
    pairs, structure = tree_util.tree_flatten_with_path(node, is_leaf=lambda other: other is not node)
    if is_quantized(node) or node is None or (pairs and not pairs[0][0]):
        return None
    children = {_key(entry): child for (entry,), child in pairs}
    return Branch(children, functools.partial(jax.tree.unflatten, structure), structure.node_data())


def _key(entry: object) -> Hashable:
    return next((getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name)), str(entry))


def is_quantized(node: object) -> bool:
    return isinstance(node, QuantizedArray)


def with_leaves(tree: Tree, leaves: Sequence[object]) -> Tree:
    """`jax.tree.unflatten`, except that a node which stands twice, and gets the same leaves, stays one."""
    remaining = iter(leaves)
    # Each holds the old node too, so that no other can take its id.
    built: dict[tuple[int, ...], tuple[object, object]] = {}

    def rebuilt(node: object) -> Any:
        structure: Any
        children, structure = jax.tree.flatten(node, lambda other: other is not node or is_quantized(other))
        if structure.node_data() is None:
            return next(remaining)
        children = list(map(rebuilt, children))
        if (key := (id(node), *map(id, children))) not in built:
            built[key] = (node, children), structure.unflatten(children)
        return built[key][1]

    return rebuilt(tree)


def is_equal(first: Any, second: Any) -> bool:
    """Whether two trees have the same structure, dtypes and bits."""
    if first is second:
        return True
    if (one := branch(first)) and (other := branch(second)):
        is_alike = one.static == other.static and list(one.children) == list(other.children)
        return is_alike and all(map(is_equal, one.children.values(), other.children.values()))
    if is_quantized(first) and is_quantized(second):
        return is_equal(*map(jax.tree.flatten, (first, second)))
    if hasattr(first, "dtype") and hasattr(second, "dtype"):
        return (first.shape, first.dtype) == (second.shape, second.dtype) and _bytes(first) == _bytes(second)
    return type(first) is type(second) and first == second


def _bytes(array: jax.Array) -> bytes:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def hidden_arrays(holder: object) -> Iterator[jax.Array | np.ndarray]:
    """Yields the arrays that a function or a static field holds: in a closure, default, `partial` or object.

    Modules, classes and a function's globals are the program's, and no part of the tree.
    """
    waiting, seen = collections.deque[Any]([holder]), {id(holder): holder}
    while waiting:
        item = waiting.popleft()
        # A mesh keeps its devices in an array of objects.
        if issubclass(type(item), jax.Array | np.ndarray) and item.dtype != object:
            yield item
            continue
        if isinstance(item, types.FunctionType):
            held = [item.__closure__, item.__defaults__, item.__kwdefaults__, vars(item)]
        else:
            held = [] if issubclass(type(item), type | types.ModuleType) else gc.get_referents(item)
        waiting += (each for each in held if id(each) not in seen)
        seen |= {id(each): each for each in held}
