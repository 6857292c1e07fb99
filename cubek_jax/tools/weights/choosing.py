"""Which leaves of a tree `quantize_tree` takes for weights. docs/quantized.md gives the rules.

Numbers cannot tell a weight from a table, a statistic or a cache, and shapes seldom can. So a leaf that has a
name must have a weight's. No list of those is complete, but one that it misses only stays as it is.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence

from jax.tree_util import DictKey, KeyPath, SequenceKey, keystr

_FEWEST_ELEMENTS = 2**14  # A smaller array stays in the cache as floats.
# With fewer elements across its longest axis, an array is a depthwise kernel or a stack of vectors.
NARROWEST = 64
_VOCABULARY_RATIO = 6  # A hidden layer is usually 4 times as wide as the model.

# A name that ends in one of these is a weight's, whatever comes before.
_WEIGHT = re.compile(r"(kernel|weight|filter|embed|embedding|proj|projection)s?|emb|w(.|te|pe|kv|qkv)?")
# So is one that has only these, since plain JAX names a matrix for its layer...
_LAYER = re.compile(
    r"(linear|dense|conv|layer|expert|param|head|token)s?|fc|ffn?|mlp|attn|qkv|up|down|gate|out|lm|classifier"
    r"|unembed|c"
)
# ...or these too, after a word for a weight. Alone they might be a cache's.
_ROLE = re.compile(r"query|key|value|in|input|output|hidden|ih|hh|[hikloqvx]")
# These hold what is named like a weight and is none: an optimizer's moments, tables, and norms' scales.
_OTHER = re.compile(r"optimizer|stats|cached?|rotary|rope")
_MOMENTS = (["opt", "state"], ["mu"], ["nu"])
_NORM = re.compile(r"\w*norm|ln[a-z]?|rms|[bg]n|scale")
_TABLE = re.compile(r"embed|\b(wte|wpe)\b", re.IGNORECASE)
_OUTPUT = re.compile(r"\b(lm_head|logits|classifier)\b", re.IGNORECASE)
_VALUES = re.compile(r"\b(wv|w_v|v_proj|att(n|ention)\w*\.(v|value))(\.(weight|kernel|w))?$", re.IGNORECASE)

UNKNOWN = "its path is not a weight's"


def dotted(path: KeyPath) -> str:
    """A path as dotted names, without the `value` attribute in which Flax boxes an array."""
    is_boxed = len(path) > 1 and getattr(path[-1], "name", None) == "value"
    return keystr(path[:-1] if is_boxed else path, simple=True, separator=".")


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)]


def obstacle(path: KeyPath, shape: tuple[int, ...], stacks: Collection[int]) -> str | None:
    """Why a float array is not taken for a weight, if it is not. `stacks` has the tree's `stack_lengths`."""
    if math.prod(shape) < max(_FEWEST_ELEMENTS, NARROWEST * max(shape, default=1)):
        return "it is small or narrow"
    if len(shape) == 2 and shape[0] in stacks:
        return "it has a vector for each layer of a stack"
    names = list(filter(None, map(_words, re.split(r"[./]", dotted(path)))))
    # A bare array, or a list of them as Keras has, is taken at the caller's word.
    is_weight = _is_a_weights(names) if names else all(isinstance(key, SequenceKey | DictKey) for key in path)
    return None if is_weight else UNKNOWN


def _is_a_weights(names: list[list[str]]) -> bool:
    """Whether a path names a weight. `names` has the words of each part of the path."""
    *_, owner, name = [], *names
    if any(words in _MOMENTS or any(map(_OTHER.fullmatch, words)) for words in names):
        return False
    if "kernel" not in name and any(map(_is_a_norms, (owner, name))):
        return False
    known = [_WEIGHT, _LAYER, _ROLE] if _WEIGHT.fullmatch(name[0]) else [_WEIGHT, _LAYER]
    return bool(_WEIGHT.fullmatch(name[-1])) or all(
        any(own.fullmatch(word) for own in known) for word in name
    )


def _is_a_norms(words: list[str]) -> bool:
    return any(map(_NORM.fullmatch, words)) and "proj" not in words


def stack_lengths(shapes: Iterable[tuple[int, ...]]) -> set[int]:
    """The first axes of the stacks of matrices, as `scan` takes layers."""
    return {shape[0] for shape in shapes if len(shape) > 2 and min(shape[-2:]) >= NARROWEST}


def is_state(node: object) -> bool:
    """Whether it is one of Flax's variables, such as a `Cache` or a `BatchStat`, and no parameter."""
    classes = {kind.__name__ for kind in type(node).__mro__ if kind.__module__.startswith("flax.")}
    return "Variable" in classes and "Param" not in classes


def is_table(path: KeyPath) -> bool:
    return bool(_TABLE.search(dotted(path)))


def is_sensitive(path: KeyPath) -> bool:
    """Whether it names an embedding or an output layer, which lose the most to few bits."""
    return is_table(path) or bool(_OUTPUT.search(dotted(path)))


def is_shared_by_heads(path: KeyPath, shape: tuple[int, ...]) -> bool:
    """Whether it projects to values that several heads share.

    In SmolLM2 those are 3% of the weights, and a third of what int4 loses.
    """
    return (
        bool(_VALUES.search(dotted(path)))
        and len(shape) > 1
        and max(shape[-2:]) >= 2 * min(shape[-2:]) >= 2 * NARROWEST
    )


def outputs_first(leaves: Sequence[tuple[KeyPath, tuple[int, ...]]]) -> set[KeyPath]:
    """The matrices that lie as `[out, in]`. PyTorch and Equinox call those `weight`.

    So does GPT-2 its `[in, out]`, which their biases give away.
    """
    shapes = {dotted(path): shape for path, shape in leaves}
    named = {
        path: shape
        for path, shape in leaves
        if dotted(path).split(".")[-1] == "weight"
        and len(shape) in (2, 3)
        and shape[-1] >= NARROWEST
        and not is_table(path)
    }
    biases = (
        (shape, shapes.get(dotted(path).removesuffix("weight") + "bias", ())) for path, shape in named.items()
    )
    return (
        set() if any(bias == (*shape[:-2], shape[-1]) != shape[:-1] for shape, bias in biases) else set(named)
    )


def vocabulary(shapes: list[tuple[int, ...]]) -> int | None:
    """The longest axis of all, if it is far longer than the other, and only one or two matrices have it."""
    longest = max(map(max, shapes), default=0)
    having = [shape for shape in shapes if longest in shape]
    are_tables = all(len(shape) == 2 and longest >= _VOCABULARY_RATIO * min(shape) for shape in having)
    return longest if len(having) <= 2 and are_tables else None
