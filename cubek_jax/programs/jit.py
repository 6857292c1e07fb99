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
from pallas_kernels import native
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import hooks, jits, lowerings, meshes, partitioner, private
from pallas_kernels.support.compat.partitioner import Boundary
from pallas_kernels.support.jaxprs import Jaxpr
from pallas_kernels.support.parameters import unknown

Function = Callable[..., object]
Program = Callable[..., Sequence[jax.Array]]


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
    return lowered(lowering, operands, parameters, fused.compiling())


def lowered(
    lowering: mlir.LoweringRuleContext,
    operands: Sequence[ir.Value],
    parameters: Parameters,
    launch: fused.Launch,
) -> Sequence[ir.Value]:
    """Lowers the body of a marked `jit` for the CPU."""
    with native.shared_by(lowerings.devices(lowering)):
        if body := fusing(parameters, lowerings.is_partitioned(lowering), launch):
            return meshes.lower_without_mesh(body, lowering, *operands)
        return mlir.lower_fun(by_passes(parameters))(lowering, *operands)


def fusing(parameters: Parameters, is_partitioned: bool, launch: fused.Launch) -> Program | None:
    """The function that runs a marked `jit` fused, with no mesh. None unless its body is one device's."""
    from cubek_jax.programs.fusion import steps

    jaxpr = None if is_partitioned else parameters["jaxpr"]
    if jaxpr and meshes.has_mesh(jaxpr):
        from cubek_jax.programs.sharded import program

        jaxpr = program.without_mesh(jaxpr, fused.liberties_in(parameters))
    return steps.fusing(launch, parameters | {"jaxpr": jaxpr}) if jaxpr else None


def by_passes(parameters: Parameters) -> Program:
    """The function that runs each pass of a marked `jit` on its own, so that XLA can divide it."""
    jaxpr, liberties = parameters["jaxpr"], fused.liberties_in(parameters)
    liberties = liberties if may_round(jaxpr) else liberties.unrounded
    return functools.partial(accelerate.each_pass(jax.core.eval_jaxpr, liberties), *jaxprs.opened(jaxpr))


@private.weakref_lru_cache
def divided(jaxpr: Jaxpr, boundary: Boundary) -> tuple[Jaxpr | None, Sequence[str]]:
    """A whole program with its sharded marks as each device's own, if it has any; and why some are not."""
    outside = jaxprs.walk(jaxpr, enters=lambda equation: equation.primitive.name != "shard_map")
    if not any(map(marking.is_fused, outside)) or not partitioner.is_sharded_on_cpu(jaxpr, boundary):
        return None, ()
    from cubek_jax.programs.sharded import program

    return program.divided(jaxpr, boundary)


hooks.precede_jit_lowering(_lower)
hooks.rewrite_before_lowering(lambda jaxpr, boundary: divided(jaxpr, boundary)[0] or jaxpr)
