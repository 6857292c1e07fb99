"""A prefetch, which Pallas cannot express. Under the interpreter it does nothing."""

from typing import TypeVar

import jax
from jax.extend import core
from jax.interpreters import mlir

Anchor = TypeVar("Anchor")

prefetch_p = core.Primitive("prefetch")
prefetch_p.def_impl(lambda anchor, *_: anchor)
prefetch_p.def_abstract_eval(lambda anchor, *_: anchor)
mlir.register_lowering(prefetch_p, lambda _, anchor, *reads: [anchor])


def prefetch(anchor: Anchor, *reads: jax.Array) -> Anchor:
    """Turns `reads`, which come straight from refs, into prefetches, and returns `anchor`.

    Use the result: Pallas drops whatever nothing depends on.
    """
    return prefetch_p.bind(anchor, *reads)
