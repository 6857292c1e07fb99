"""Defines a primitive that this compiler translates itself, and that runs as plain JAX anywhere else."""

from collections.abc import Callable

from jax.extend import core
from jax.interpreters import mlir


def _like_first(first: object, *_: object, **__: object) -> object:
    return first


def define(
    name: str, interpreted: Callable[..., object], typed: Callable[..., object] = _like_first
) -> core.Primitive:
    """`typed` gives the type of its one result, which by default is its first operand's."""
    primitive = core.Primitive(name)
    primitive.def_impl(interpreted)
    primitive.def_abstract_eval(typed)
    mlir.register_lowering(primitive, mlir.lower_fun(interpreted, multiple_results=False))
    return primitive
