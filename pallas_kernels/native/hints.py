"""What Pallas cannot say: what to fetch early, what not to, what scratch holds, and what to share.

None of it changes a result. Under the interpreter nothing is fetched, and nothing is known of scratch.
"""

from typing import TypeVar

import jax
import numpy as np

from pallas_kernels.native.primitives import define

Anchor = TypeVar("Anchor")

# A `jit` of this name is compiled once, apart from the kernels that call it. It takes refs and scalars, and
# has no result.
SUBROUTINE = "cubek_subroutine"


_prefetch = define("prefetch", lambda anchor, *_: anchor)
_queue = define("queue", lambda anchor, *_, is_next: anchor)
_prefetch_queued = define("prefetch_queued", lambda anchor, lines: anchor)
_fence = define("fence", lambda anchor: anchor)
_may_flush = define("may_flush", lambda x: x)
_follows = define("follows", lambda axes: np.False_, lambda axes: jax.core.ShapedArray((), np.bool_))


def prefetch(anchor: Anchor, *reads: jax.Array) -> Anchor:
    """Turns `reads`, which come straight from refs, into prefetches, and returns `anchor`.

    Use the result: Pallas drops whatever nothing depends on.
    """
    return _prefetch.bind(anchor, *reads)


def queue(anchor: Anchor, *reads: jax.Array, is_next: bool) -> Anchor:
    """Queues the blocks that some refs have now, or at the next grid point. Each point starts with no queue.

    Any read of a ref stands for it. It returns `anchor`, as `prefetch` does.
    """
    return _queue.bind(anchor, *reads, is_next=is_next)


def prefetch_queued(anchor: Anchor, lines: jax.typing.ArrayLike) -> Anchor:
    """Prefetches so many cache lines from the front of the queue. It returns `anchor`, as `prefetch` does."""
    return _prefetch_queued.bind(anchor, lines)


def fence(anchor: Anchor) -> Anchor:
    """Keeps LLVM from moving a load or a store across this point. It returns `anchor`, as `prefetch` does."""
    return _fence.bind(anchor)


def may_flush(x: jax.Array) -> jax.Array:
    """`x`, which has no subnormals, or whose readers would take them for zeros. It is quicker to narrow."""
    return _may_flush.bind(x)


def follows(axes: tuple[int, ...]) -> jax.Array:
    """Whether scratch is as another program left it, which had the same ids on these parallel axes."""
    return _follows.bind(axes=axes)
