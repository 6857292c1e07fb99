"""Caches ops that are called outside `jit`, so that each checks its arguments once, and not at every call.

The whole op runs under a `jit` whose static argument says all that its options hold. That cannot be said of a
user's own epilogue, which may read anything. With one, the op runs as it is written, and traces it each time.
"""

import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar, cast

import jax
import numpy as np
from jax import lax

from cubek_jax.ops.quantized_array import QuantizedArray
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.support.compat import private

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_IMMUTABLE = frozenset({types.NoneType, bool, int, str, lax.Precision, type(jax.numpy.float32)})


class _Unknown(Exception):
    """Raised for an option that has no cache key, since it may change in a way that no key would show."""


class _Call(tuple[Hashable, ...]):
    """The cache key of a call. If `jit` must trace, it calls `run`, which holds this call's own options."""

    run: Callable[..., object]


@functools.partial(jax.jit, static_argnums=0)
def _run(call: _Call, arrays: dict[str, object]) -> object:
    return call.run(**arrays)


def cached(*array_names: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """A decorator that caches an op's eager calls. `array_names` are the parameters that take arrays."""

    def decorate(op: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        parameters = inspect.signature(op).parameters.values()
        positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]

        @functools.wraps(op)
        def dispatch(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            options = dict(zip(positional, args, strict=False), **kwargs)
            if not private.is_eager() or len(options) < len(args) + len(kwargs):
                return op(*args, **kwargs)
            arrays = {name: options.pop(name) for name in array_names if _is_array(options.get(name))}
            try:
                call = _Call((op, *options, *map(_key, options.values())))
            except _Unknown:
                pass
            else:
                call.run = functools.partial(cast(Callable[..., Result], op), **options)
                return _run(call, arrays)
            return op(*args, **kwargs)

        return dispatch

    return decorate


def _is_array(value: object) -> bool:
    return isinstance(value, (private.ArrayImpl, QuantizedArray))


def _key(value: object) -> Hashable:
    """An option's cache key. It tells apart all that an op can, such as 1 and True, or 0.0 and -0.0."""
    kind: type = type(value)
    if kind in _IMMUTABLE:
        return kind, value
    if isinstance(value, (tuple, list)) and kind in (tuple, list):
        return tuple([_key(item) for item in value])
    if kind is float or isinstance(value, (np.number, np.dtype, Blueprint)):
        return kind, repr(value)
    if isinstance(value, dict) and kind is dict:
        return kind, _key(list(value.items()))
    if isinstance(value, functools.partial) and kind is functools.partial:
        return kind, _key((value.func, value.args, value.keywords))
    if id(value) in _constants():
        return value
    raise _Unknown


@functools.cache
def _constants() -> dict[int, object]:
    """The functions of JAX that an epilogue may be, and NumPy's types. None has a state of its own."""
    found = [
        value for module in (jax.nn, jax.numpy, lax) for value in vars(module).values() if callable(value)
    ]
    return {id(value): value for value in (*found, *np.sctypeDict.values())}
