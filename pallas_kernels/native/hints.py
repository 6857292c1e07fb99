"""What Pallas cannot say of memory: what to fetch early, what not to, and what scratch still holds.

None of it changes a result. Under the interpreter nothing is fetched, and nothing is known of scratch.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

Anchor = TypeVar("Anchor")

# The most cache lines of one ref in one share. A core follows about so many misses, and then waits.
LINES_PER_SHARE = 32


def _primitive(name: str, interpreted: Callable[..., object]) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.def_impl(interpreted)
    mlir.register_lowering(primitive, mlir.lower_fun(interpreted, multiple_results=False))
    return primitive


_prefetch = _primitive("prefetch", lambda anchor, *_: anchor)
_prefetch.def_abstract_eval(lambda anchor, *_: anchor)
_prefetch_next = _primitive("prefetch_next", lambda anchor, *_, shares: anchor)
_prefetch_next.def_abstract_eval(lambda anchor, *_, shares: anchor)
_fence = _primitive("fence", lambda anchor: anchor)
_fence.def_abstract_eval(lambda anchor: anchor)
_follows = _primitive("follows", lambda axes: np.False_)
_follows.def_abstract_eval(lambda axes: jax.core.ShapedArray((), np.bool_))


def prefetch(anchor: Anchor, *reads: jax.Array) -> Anchor:
    """Turns `reads`, which come straight from refs, into prefetches, and returns `anchor`.

    Use the result: Pallas drops whatever nothing depends on.
    """
    return _prefetch.bind(anchor, *reads)


def prefetch_next(anchor: Anchor, share: jax.typing.ArrayLike, shares: int, *reads: jax.Array) -> Anchor:
    """Prefetches one of so many shares of the blocks that some refs will have at the next grid point.

    Any read of a ref stands for it. It returns `anchor`, as `prefetch` does.
    """
    return _prefetch_next.bind(anchor, share, *reads, shares=shares)


def fence(anchor: Anchor) -> Anchor:
    """Keeps LLVM from moving a load or a store across this point. It returns `anchor`, as `prefetch` does."""
    return _fence.bind(anchor)


def follows(axes: tuple[int, ...]) -> jax.Array:
    """Whether scratch is as another program left it, which had the same ids on these parallel axes."""
    return _follows.bind(axes=axes)
