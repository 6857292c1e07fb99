"""The engine of `accelerate`: a JAX trace that sees each primitive on its way to the enclosing trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core, linear_util
from jax.extend.core import primitives

from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import hooks, private
from pallas_kernels.support.jaxprs import Aval, Jaxpr

Parameters = dict[str, Any]  # The parameters of any primitive.
Result = TypeVar("Result")
Subfunction = Callable[..., object] | linear_util.WrappedFun


class ForwardingTrace(private.Trace):
    """A trace that hands each primitive on to its parent. It has no tracers, so values stay as they are.

    Subclasses override `process`. Functions that a primitive calls, such as a custom derivative's, run under
    a trace of the same class.
    """

    # jit's fast path would skip this trace, which passes for its parent, unless something sets them apart.
    _current_kinds = jax.make_user_context(default_value=())

    def __init__(self, parent: private.Trace) -> None:
        super().__init__()
        self.parent_trace, self.requires_low = parent, False
        # Flax refuses to update a module, such as a BatchNorm's statistics, under another trace than its own.
        self._weakref = parent._weakref
        self._outer_kinds: tuple[type, ...] = parent._kinds if isinstance(parent, ForwardingTrace) else ()
        self._kinds: tuple[type, ...] = (*self._outer_kinds, type(self))

    def program(self, primitive: core.Primitive, parameters: Parameters) -> Parameters:
        """The parameters to bind for a primitive that holds programs."""
        return parameters

    def process(
        self, primitive: core.Primitive, operands: Sequence[jax.Array], parameters: Parameters
    ) -> object:
        """Binds a primitive, or whatever replaces it. The enclosing trace is current meanwhile."""
        raise NotImplementedError

    @classmethod
    def call(cls, function: Callable[..., Result], /, *args: object, **kwargs: object) -> Result:
        with cls.current():
            return function(*args, **kwargs)

    @classmethod
    @contextlib.contextmanager
    def current(cls) -> Iterator[None]:
        with core.take_current_trace() as parent:
            trace = parent if type(parent) is cls else cls(parent)
            with core.set_current_trace(trace), cls._current_kinds(trace._kinds):
                yield

    @contextlib.contextmanager
    def _outside(self) -> Iterator[None]:
        with core.set_current_trace(self.parent_trace), self._current_kinds(self._outer_kinds):
            yield

    def _bind(
        self,
        primitive: core.Primitive,
        functions: Sequence[Subfunction],
        operands: Sequence[jax.Array],
        parameters: Parameters,
    ) -> object:
        def wrapped(function: Subfunction) -> Subfunction:
            if isinstance(function, linear_util.WrappedFun):
                return linear_util.transformation2(self.call)(function)
            return lambda *args: self.call(function, *args)

        with self._outside():
            return primitive.bind(*operands, subfuns=tuple(map(wrapped, functions)), **parameters)

    def stage_value(self, value: object) -> object:
        with self._outside():
            return self.parent_trace.stage_value(value)

    def process_primitive(
        self, primitive: core.Primitive, operands: Sequence[jax.Array], parameters: Parameters, /
    ) -> object:
        with self._outside():
            return self.process(primitive, operands, parameters)

    def process_call(
        self,
        primitive: core.Primitive,
        function: Subfunction,
        operands: Sequence[jax.Array],
        parameters: Parameters,
        /,
    ) -> object:
        return self._bind(primitive, [function], operands, parameters)

    def process_shard_map(
        self,
        primitive: core.Primitive,
        function: Subfunction,
        operands: Sequence[jax.Array],
        /,
        **parameters: object,
    ) -> object:
        return self._bind(primitive, [function], operands, parameters)

    def process_custom_jvp_call(
        self, primitive: core.Primitive, *arguments: Any, **parameters: object
    ) -> object:
        """Forwards a custom derivative. `arguments` are the function, its rules, and last the operands."""
        return self._bind(primitive, arguments[:-1], arguments[-1], parameters)

    process_custom_vjp_call = process_custom_jvp_call


def _call_jit(trace: private.Trace, parameters: Parameters, run: Callable[[Parameters], object]) -> object:
    """Rewrites an outermost `jit` here instead of binding it, so only its first call runs any Python."""
    if isinstance(trace, ForwardingTrace):
        with trace._outside():
            if private.is_eager():
                return run(trace.program(primitives.jit_p, parameters))
    return run(parameters)


private.hide_frames(__file__)
hooks.intercept_jit_calls(_call_jit)


def carried(function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` under the current kind of trace, if that is ours. A fresh trace would drop it."""
    with core.take_current_trace() as trace:
        return functools.partial(trace.call, function) if isinstance(trace, ForwardingTrace) else function


def retraced(jaxpr: Jaxpr, wrap: Callable[[Callable[..., object]], Callable[..., object]]) -> Jaxpr:
    """The jaxpr of `wrap(function)` for the function that `jaxpr` computes, open if `jaxpr` is."""
    body, constants = jaxprs.opened(jaxpr)
    return traced_like(jaxpr, wrap(lambda *operands: jax.core.eval_jaxpr(body, constants, *operands)))


def traced_like(jaxpr: Jaxpr, function: Callable[..., object], avals: Sequence[Aval] | None = None) -> Jaxpr:
    """The jaxpr of a function that is to take the place of `jaxpr`, by default for the same types.

    Where `jaxpr` is open, as a checkpoint's is, a call inside it holds any new constants.
    """
    avals = jaxprs.avals(jaxprs.opened(jaxpr)[0].invars) if avals is None else avals
    closed = jax.make_jaxpr(function)(*avals)
    if closed.consts and not hasattr(jaxpr, "consts"):
        closed = jax.make_jaxpr(jax.jit(functools.partial(jaxprs.evaluate, closed)))(*avals)
    return closed if hasattr(jaxpr, "consts") else closed.jaxpr


def with_jaxprs(parameters: Parameters, change: Callable[[Jaxpr], Jaxpr]) -> Parameters:
    """The parameters, with `change` of each jaxpr among them."""

    def changed(parameter: object) -> object:
        if isinstance(parameter, tuple) and any(isinstance(item, Jaxpr) for item in parameter):
            return getattr(parameter, "_make", tuple)(map(changed, parameter))
        return change(parameter) if isinstance(parameter, Jaxpr) else parameter

    return {name: changed(parameter) for name, parameter in parameters.items()}
