"""`quantize_tree` and `dequantize`. docs/quantized.md gives the rules."""

import functools
import warnings
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr
from jax.typing import DTypeLike

from cubek_jax.ops import arguments
from cubek_jax.ops.quantize import blocks_of, kind_name, quantize
from cubek_jax.ops.quantized_array import QuantizedArray
from cubek_jax.tools.weights import choosing, nodes
from cubek_jax.tools.weights.choosing import NARROWEST
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.quantization import KINDS
from pallas_kernels.support.compat import private

Tree = TypeVar("Tree")

_FEWEST_CHANNELS = 8  # Blocks along fewer would be mostly scales.
# The elements to a scale. Narrow models lose the most to few bits, and their bytes matter least.
_BYTE_BLOCK, _TABLE_BLOCK, _BLOCK, _NARROW_BLOCK, _NARROW = 128, 64, 32, 16, 2048
# The other axis wins below this ratio of squared errors. Any trained matrix's axes differ by less than that.
_CLEARLY_BETTER = 0.85


def quantize_tree(
    tree: Tree,
    kind: DTypeLike = "int8",
    *,
    block_size: int | EllipsisType | None = ...,
    where: Callable[[KeyPath, jax.Array], bool | DTypeLike | EllipsisType] | None = None,
    verbose: bool = False,
) -> Tree:
    """The same tree, with its large float weights as `QuantizedArray`s. What was shared stays shared.

    A weight is known by its name, such as `kernel`, `weight`, `w_up` or `embedding`, or by having none. Any
    other array may be a table, a statistic or a cache, and stays as it is.

    Args:
      tree: any pytree.
      kind: as in `quantize`. Under 8 bits, embeddings, the output layer and grouped values become int8.
      block_size: the elements that share a scale, or None for a whole array. By default 64 or 128 for 8 bits,
        and otherwise 16 or 32.
      where: is asked about each float array, with its path as in `jax.tree.map_with_path`. It returns False
        to leave that alone, True for `kind`, another kind, or `...` for the default choice.
      verbose: whether to print what becomes of each float array, and why.

    Example:
      >>> small = ck.quantize_tree({"kernel": jnp.ones((256, 512)), "bias": jnp.ones(512)}, "int4")
      >>> small["kernel"].kind, small["bias"].dtype
      ('int4', dtype('float32'))
    """
    name = kind_name(kind)
    if block_size is not ... and block_size is not None:
        arguments.integer("block_size", block_size, least=1)
    if not (where is None or callable(where)):
        raise TypeError(f"where must be a function of a path and a leaf, not {where!r}")
    pairs, _ = jax.tree.flatten_with_path(tree, is_leaf=nodes.is_quantized)
    floats = {i: pair for i, pair in enumerate(pairs) if _is_float_array(pair[1])}
    defaults = _defaults(tree, list(floats.values()), name)
    outputs_first = choosing.outputs_first([(path, tuple(leaf.shape)) for path, leaf in floats.values()])
    leaves, done = [leaf for _, leaf in pairs], dict[tuple[int, str], QuantizedArray]()
    for i, (path, leaf) in floats.items():
        answer = where(path, leaf) if where else ...
        choice = defaults[id(leaf)] if answer is ... else _answer(answer, name, path)
        if choice.kind and not _has_codes(leaf):
            choice = _Choice(None, "it is a scalar, empty or not finite")
        if choice.kind:
            key = id(leaf), choice.kind
            role = _Role(path in outputs_first, choosing.is_table(path))
            leaves[i] = done[key] = done.get(key) or _quantized(
                jnp.asarray(leaf), choice.kind, block_size, role
            )
        if verbose:
            print(_report(path, leaf, leaves[i], choice.reason))
    if not (done or where) and any(choice.reason == choosing.UNKNOWN for choice in defaults.values()):
        warnings.warn("quantize_tree found no weight's name; see verbose=True, and pass where", stacklevel=2)
    return nodes.with_leaves(tree, leaves)


def dequantize(tree: Tree) -> Tree:
    """The same tree, with floats for every `QuantizedArray`.

    Under `ck.jit` they are never built: each matmul, convolution and row lookup reads the codes.
    """
    leaves = jax.tree.leaves(tree, is_leaf=nodes.is_quantized)
    distinct = {id(leaf): leaf for leaf in leaves if nodes.is_quantized(leaf)}
    floats = {key: leaf.dequantize() for key, leaf in distinct.items()}
    return nodes.with_leaves(tree, [floats.get(id(leaf), leaf) for leaf in leaves])


class _Choice(NamedTuple):
    kind: str | None  # None leaves the array as it is.
    reason: str


class _Role(NamedTuple):
    has_outputs_first: bool
    is_table: bool


def _is_float_array(leaf: Any) -> bool:
    """Whether `leaf` is an array of floats. A Keras variable counts as its array."""
    if nodes.is_quantized(leaf):
        return False
    is_array = isinstance(leaf, jax.Array | np.ndarray) or hasattr(leaf, "__jax_array__")
    return is_array and leaf.dtype in dtypes.FLOATS


def _has_codes(leaf: jax.Array) -> bool:
    """Whether it is non-empty, finite and no scalar. One with an infinity is a mask, and would be NaNs."""
    return min(leaf.shape, default=0) > 0 and not (private.is_eager() and not jnp.isfinite(leaf).all())


def _defaults(tree: object, floats: Sequence[tuple[KeyPath, jax.Array]], kind: str) -> dict[int, _Choice]:
    """The choice for each array, by its id. One that lies under two paths is a weight if either says so."""
    choices, weights = {}, {}
    stacks = choosing.stack_lengths(tuple(leaf.shape) for _, leaf in floats)
    state = set(
        map(id, jax.tree.leaves(list(filter(choosing.is_state, jax.tree.leaves(tree, choosing.is_state)))))
    )
    for path, leaf in floats:
        if id(leaf) in state:
            choices[id(leaf)] = _Choice(None, "it is no parameter")
        elif obstacle := choosing.obstacle(path, tuple(leaf.shape), stacks):
            choices[id(leaf)] = _Choice(None, obstacle)
        else:
            weights[id(leaf)] = tuple(leaf.shape)
    choices |= dict.fromkeys(weights, _Choice(kind, "it is a weight"))
    vocabulary = choosing.vocabulary(list(weights.values()))
    for path, leaf in floats if KINDS[kind].bits < 8 else ():
        if id(leaf) in weights and (vocabulary in leaf.shape or choosing.is_sensitive(path)):
            choices[id(leaf)] = _Choice("int8", "it is an embedding or an output layer")
        elif id(leaf) in weights and choosing.is_shared_by_heads(path, tuple(leaf.shape)):
            choices[id(leaf)] = _Choice("int8", "several heads share its values")
    return choices


def _report(path: KeyPath, before: jax.Array, after: object, reason: str) -> str:
    name, outcome = choosing.dotted(path) or "the root", "stays"
    if isinstance(after, QuantizedArray):
        blocks = f"blocks of {after.block_size} along axis {after.quantization.axis}"
        outcome = f"becomes {after.kind} with {blocks if after.block_size else 'one scale'}"
    return f"{name}: {before.dtype}{list(before.shape)} {outcome}, since {reason}"


def _answer(answer: Any, kind: str, path: KeyPath) -> _Choice:
    if isinstance(answer, bool | np.bool_):
        return _Choice(kind if answer else None, "where says so")
    try:
        return _Choice(kind_name(answer), "where says so")
    except ValueError:
        raise ValueError(
            f"where must return False, True, ... or one of {tuple(KINDS)}, "
            f"but for {keystr(path)} gave {answer!r}"
        ) from None


def _quantized(x: jax.Array, kind: str, block_size: int | EllipsisType | None, role: _Role) -> QuantizedArray:
    if has_few_bits := KINDS[kind].bits < 8:
        most = _NARROW_BLOCK if min(x.shape[-2:]) < _NARROW else _BLOCK
    else:  # An embedding may be the output layer too, where the largest activations meet it.
        most = _TABLE_BLOCK if role.is_table else _BYTE_BLOCK

    def size_along(axis: int) -> int | None:
        return _usual_block(x.shape, axis, most) if block_size is ... else block_size

    axis, *others = _axes(x.shape)[:: -1 if role.has_outputs_first else 1]
    if others and has_few_bits and (size := size_along(axis)) and private.is_eager():
        usual, other = (_coarseness(x, size, each) for each in (axis, *others))
        axis = others[0] if other < _CLEARLY_BETTER * usual else axis
    search = has_few_bits or role.is_table
    return quantize(x, kind, block_size=size_along(axis), axis=axis, scale_dtype=jnp.bfloat16, search=search)


def _axes(shape: tuple[int, ...]) -> list[int]:
    """The axes that blocks may lie along, the usual one first. Never heads, taps or a stack's layers."""
    follows_taps = len(shape) > 2 and shape[-2] >= max(shape[-3], _FEWEST_CHANNELS)
    if follows_taps and shape[-2] < NARROWEST:  # Blocks along the outputs might lie across groups.
        return [-2]
    wide = [axis for axis in (-2, -1)[-len(shape) :] if shape[axis] >= NARROWEST]
    return wide or [max(range(-1, -len(shape), -1), key=shape.__getitem__, default=-1)]


def _usual_block(shape: tuple[int, ...], axis: int, most: int) -> int:
    """The default block size. Axes that a model may merge, such as its heads', get one that divides them."""
    dividing = [size for size in range(most, most // 4, -1) if shape[axis] % size == 0]
    # Kernels are fastest on a power of two, and a large one takes few more scales.
    dividing.sort(key=lambda size: size.bit_count() > 1 or size < _BLOCK)
    return dividing[0] if len(shape) > 2 and dividing else most


@functools.partial(jax.jit, static_argnums=(1, 2))
def _coarseness(x: jax.Array, block_size: int, axis: int) -> jax.Array:
    """The mean square of each block's largest magnitude, to which the squared error is proportional."""
    return jnp.square(abs(blocks_of(x.astype(np.float32), block_size, axis)).max(0)).mean()
