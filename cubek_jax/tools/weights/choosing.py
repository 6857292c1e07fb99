"""Which leaves of a tree `quantize_tree` takes for weights. docs/quantized.md gives the rules.

Numbers cannot tell a weight from a table, a statistic or a cache, and shapes seldom can. So a leaf that has a
name must have a weight's. No list of those is complete, but one that it misses only stays as it is.
"""

import math
import re

from jax.tree_util import KeyPath, keystr

_FEWEST_ELEMENTS = 2**14  # A smaller array stays in the cache as floats.
# With fewer elements across its longest axis, an array is a depthwise kernel or a stack of vectors.
NARROWEST = 64
_VOCABULARY_RATIO = 6  # A hidden layer is usually 4 times as wide as the model.

# A name that ends in one of these is a weight's, whatever comes before.
_WEIGHT = re.compile(r"(kernel|weight|filter|embed|embedding|proj|projection)s?|emb|w(.|te|pe|kv|qkv)?")
# So is one that has only these, since plain JAX names a matrix for its layer.
_LAYER = re.compile(
    r"(linear|dense|conv|layer|expert|param|head)s?|fc|ffn?|mlp|attn|qkv|up|down|gate|in|out|input|output"
    r"|hidden|lm|classifier|unembed|ih|hh|l"
)
# These hold what is named like a weight and is none: an optimizer's moments, and a stack of norms' scales.
_OTHER = re.compile(r"optimizer|mu|nu|stats|cached?")
_NORM = re.compile(r"\w*norm|ln[a-z]?")
_SENSITIVE = re.compile(r"embed|\b(wte|wpe|lm_head|logits|classifier)\b", re.IGNORECASE)

UNKNOWN = "its path is not a weight's"


def dotted(path: KeyPath) -> str:
    """Without the attribute in which Flax boxes an array."""
    is_boxed = len(path) > 1 and getattr(path[-1], "name", None) == "value"
    return keystr(path[:-1] if is_boxed else path, simple=True, separator=".")


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)]


def obstacle(path: KeyPath, shape: tuple[int, ...]) -> str | None:
    """Why a float array is not taken for a weight, if it is not."""
    if math.prod(shape) < max(_FEWEST_ELEMENTS, NARROWEST * max(shape, default=1)):
        return "it is small or narrow"
    names = list(filter(None, map(_words, re.split(r"[./]", dotted(path)))))
    if not names:  # A bare array, or a list of them as Keras has.
        return None
    *outer, name = names
    is_named = _WEIGHT.fullmatch(name[-1]) or name[0] == "w" or all(map(_is_known, name))
    is_of_norm = any(map(_NORM.fullmatch, name + (outer[-1] if outer else []))) and "kernel" not in name
    is_other = any(words[:2] == ["opt", "state"] or any(map(_OTHER.fullmatch, words)) for words in names)
    return None if is_named and not (is_of_norm or is_other) else UNKNOWN


def _is_known(word: str) -> bool:
    return bool(_WEIGHT.fullmatch(word) or _LAYER.fullmatch(word))


def is_sensitive(path: KeyPath) -> bool:
    """Whether it names an embedding or an output layer, which lose the most to few bits."""
    return bool(_SENSITIVE.search(dotted(path)))


def vocabulary(shapes: list[tuple[int, ...]]) -> int | None:
    """The longest axis of all, if it is far longer than the other, and only one or two matrices have it."""
    longest = max(map(max, shapes), default=0)
    having = [shape for shape in shapes if longest in shape]
    are_tables = all(len(shape) == 2 and longest >= _VOCABULARY_RATIO * min(shape) for shape in having)
    return longest if len(having) <= 2 and are_tables else None
