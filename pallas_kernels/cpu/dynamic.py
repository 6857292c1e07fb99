"""Splits what describes a kernel into its structure, which is compiled, and its sizes, which it gets later.

A description is a pytree. Its `Dynamic` leaves are the sizes, and all else is structure. A kernel is traced
from the structure alone, so it can depend on nothing that the structure's key leaves out.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, ParamSpec

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from pallas_kernels import native
from pallas_kernels.language.indices import Index, Traced

Arguments = ParamSpec("Arguments")


class Dynamic(Traced):
    """A size that is known now, and that the kernel will take for unknown. Wrap it once to share it."""

    def __init__(self, value: int) -> None:
        self.value = value


class Slot(Traced):
    """What a `Dynamic` is while a kernel is traced for the compiler."""

    def __init__(self, number: int) -> None:
        self.number = number

    @property
    def array(self) -> jax.Array:  # type: ignore[override]
        return native.size(self.number)


def value(index: Index) -> int:
    """A size as an int, before or while its kernel is interpreted."""
    return (
        index if isinstance(index, int) else index.value if isinstance(index, Dynamic) else int(index.array)
    )


class _Hole(NamedTuple):
    number: int


class Structure(NamedTuple):
    """A pytree with some leaves taken out. It is hashable."""

    tree: PyTreeDef
    leaves: tuple[Hashable, ...]

    @staticmethod
    def of(description: object, kinds: type | tuple[type, ...] = Dynamic) -> tuple["Structure", list[Any]]:
        """Splits a description into its structure and its distinct leaves of those `kinds`."""
        leaves, tree = jax.tree.flatten(description)
        taken = {id(leaf): leaf for leaf in leaves if isinstance(leaf, kinds)}
        holes = {identity: _Hole(number) for number, identity in enumerate(taken)}
        return Structure(tree, tuple([holes.get(id(leaf), leaf) for leaf in leaves])), list(taken.values())

    def filled(self, fillings: Sequence[object]) -> Any:
        return self.tree.unflatten(
            fillings[leaf.number] if isinstance(leaf, _Hole) else leaf for leaf in self.leaves
        )


def with_constants(structure: Structure, sizes: Sequence[Dynamic]) -> Any:
    """Fills in the sizes for the interpreter, as constants that Python does not fold: the same kernel."""
    return structure.filled([Traced(np.int32(size.value)) for size in sizes])


def subroutine(function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """A function of refs and indices that is traced and compiled once for each structure of its arguments."""

    def traced(structure: Structure, *given: jax.Array) -> None:
        arguments, options = structure.filled([each if each.shape else Traced(each) for each in given])
        function(*arguments, **options)

    traced.__name__ = native.SUBROUTINE
    jitted = jax.jit(traced, static_argnums=0)

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> None:
        # Indices that happen to be one and the same must not make another structure.
        apart = jax.tree.map(
            lambda leaf: Traced(leaf.array) if isinstance(leaf, Traced) else leaf, (arguments, options)
        )
        structure, given = Structure.of(apart, (Traced, jax.core.Tracer, jax.Ref))
        jitted(structure, *(each.array if isinstance(each, Traced) else each for each in given))

    return call
