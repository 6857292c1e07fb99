"""`ck.jit`, and what happens to a marked program while it is lowered."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from cubek_jax.ops.conv import checked_liberties
from cubek_jax.primitives import fused
from cubek_jax.primitives.liberties import Liberties, may_round
from cubek_jax.programs import accelerate, marking
from cubek_jax.programs.forwarding import Parameters
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import hooks, jits, lowerings, private
from pallas_kernels.support.jaxprs import Aval, Jaxpr
from pallas_kernels.support.parameters import unknown

Function = Callable[..., object]


def jit(
    fn: Function | None = None,
    /,
    *,
    algorithm: str = "direct",
    activations: DTypeLike | None = None,
    **options: Any,
) -> Any:
    """`jax.jit`, with the whole program on these kernels and the work between them fused into them.

    It sees the program after differentiation, wherever `jax.grad` stands. Sums may be reordered, and products
    and additions contracted. On any platform but the CPU it is `jax.jit`.

    Args:
      fn: the function to compile. Without it, the result is a decorator.
      algorithm: "winograd" allows that for every convolution which it makes faster, as in `conv`.
      activations: "int8" allows floats that meet integer codes to be rounded to bytes, as in `matmul`. A
        program that is differentiated rounds none.
      **options: those of `jax.jit`.

    Example:
      >>> @ck.jit
      ... def layer(x, w):
      ...     return jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME"))
      >>> layer(jnp.ones((2, 8, 16, 16)), jnp.ones((16, 8, 3, 3))).max()
      Array(72., dtype=float32)
    """
    liberties = checked_liberties(algorithm, activations)
    if fn is None:
        return functools.partial(jit, **liberties._asdict(), **options)
    if not callable(fn):
        raise TypeError(f"jit takes a function, not {fn!r}")
    statics = [(name, _frozen(options.get(name))) for name in ("static_argnums", "static_argnames")]
    caller = _caller(fn, algorithm, *statics, ("activations", liberties.activations))
    options.update(statics)
    return jits.standing_for(caller.function(), jax.jit(caller, **options))


def _frozen(numbers_or_names: Any) -> object:
    is_several = isinstance(numbers_or_names, Iterable) and not isinstance(numbers_or_names, str)
    return tuple(numbers_or_names) if is_several else numbers_or_names


class _Caller:
    """Calls a function inside a marked `jit`. It has that function's name, signature and source.

    It does not keep the function alive, because the cache keeps it for as long as the function lives.
    """

    def __init__(self, fn: Function, algorithm: str, *options: tuple[str, object]) -> None:
        self.function: Callable[[], Any] = weakref.ref(fn)
        self._algorithm, self._options = algorithm, options
        functools.update_wrapper(self, fn, updated=())
        self.__name__ = private.fun_name(fn)
        self.__wrapped__ = weakref.proxy(fn)  # JAX's messages give its line.
        with contextlib.suppress(TypeError, ValueError):  # A built-in may have none.
            self.__signature__ = inspect.signature(fn)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        options = dict[str, Any](self._options)
        liberties = Liberties(self._algorithm, options.pop("activations", None))
        return fused.marked(self.function(), liberties, **options)(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return _caller, (self.function(), self._algorithm, *self._options)


_callers = private.weakref_lru_cache(_Caller)


def _caller(fn: Function, algorithm: str, *options: tuple[str, object]) -> _Caller:
    """The cached `_Caller`, so that `jit(fn)` finds what an earlier `jit(fn)` compiled, as in JAX."""
    return _callers(fn, algorithm, *options)


def _lower(
    lowering: mlir.LoweringRuleContext, *operands: ir.Value, **parameters: Any
) -> Sequence[ir.Value] | None:
    """Lowers a marked `jit`. It gives None to leave the program to JAX's own rule."""
    if unknown("jit", parameters):
        return None
    if fused.is_marked(parameters) and not lowerings.is_only_for_cpu(lowering):
        # Only our mark made it a call.
        as_it_was = functools.partial(jaxprs.evaluate, parameters["jaxpr"])
        return mlir.lower_fun(as_it_was)(lowering, *operands)
    if not marking.is_worth_fusing(parameters):
        return None
    body = on_cpu(parameters, lowerings.is_partitioned(lowering), fused.compiling())
    return mlir.lower_fun(body)(lowering, *operands)


def on_cpu(
    parameters: Parameters, is_partitioned: bool, launch: fused.Launch
) -> Callable[..., Sequence[jax.Array]]:
    """The function that runs the body of a marked `jit`: fused, or pass by pass if it is sharded."""
    jaxpr, liberties = parameters["jaxpr"], fused.liberties_in(parameters)
    avals = jaxprs.avals(jaxprs.opened(jaxpr)[0].invars)
    if is_partitioned or any(not aval.sharding.mesh.empty for aval in avals if isinstance(aval, Aval)):
        return functools.partial(_accelerated, jaxpr, liberties)
    from cubek_jax.programs.fusion import steps

    return steps.fusing(launch, parameters)


def _accelerated(jaxpr: Jaxpr, liberties: Liberties, *arguments: jax.Array) -> Sequence[jax.Array]:
    """Runs each pass of the program on its own, since a fused kernel cannot be sharded."""
    liberties = liberties if may_round(jaxpr) else liberties.unrounded
    return accelerate.each_pass(jax.core.eval_jaxpr, liberties)(*jaxprs.opened(jaxpr), *arguments)


hooks.precede_jit_lowering(_lower)
