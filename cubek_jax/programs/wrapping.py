"""Runs a callable's calls through a decorator, and otherwise leaves it the object that it was.

Libraries take pytrees and dataclasses apart and rebuild them from their class, so those get a twin: an
instance of a subclass, which shares their attributes. Any other object may depend on its identity, so it
stays behind a proxy.
"""

import contextlib
import copy
import dataclasses
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import jax

from pallas_kernels.support.compat import jits

Wrapped = TypeVar("Wrapped", bound=Callable[..., object])

_HEAP = 1 << 9  # Py_TPFLAGS_HEAPTYPE, which every class written in Python has.
# The special methods that concern the proxy itself, and not what it stands for.
_UNFORWARDED = {
    *vars(object).keys() - {"__str__", "__format__", "__lt__", "__le__", "__gt__", "__ge__"},
    *("__call__", "__class_getitem__", "__copy__", "__deepcopy__", "__del__", "__get__", "__getattr__"),
}


class Runner(Protocol):
    def __call__(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object: ...


class Decorator(NamedTuple):
    """A way to wrap: `public` is the function that wraps, as pickles name it, and `run` makes each call."""

    public: Callable[[Any], object]
    run: Runner


def wrap(decorator: Decorator, fn: Wrapped) -> Wrapped:
    kind = type(fn)
    if issubclass(kind, _Proxy):
        return fn if cast(_Proxy, fn)._decorator == decorator else cast(Wrapped, _proxy(decorator, fn))
    if _twin_classes.get((decorator, kind.__base__)) is kind:
        return fn
    if isinstance(fn, types.FunctionType) and _found_by_name(fn) is not fn:
        # A definition that is being decorated must stay a function, and will pickle by its name.
        return cast(Wrapped, function(decorator.run, fn))
    is_rebuilt = jax.tree_util.is_tree_node(kind) or dataclasses.is_dataclass(kind)
    if is_rebuilt and _keeps_its_state_in_attributes(kind):
        with contextlib.suppress(Exception):  # A class may refuse subclasses, in any way that it likes.
            return cast(Wrapped, _sharing_attributes(_twin_class(decorator, kind), fn))
    return cast(Wrapped, _proxy(decorator, fn))


def function(runner: Runner, fn: Callable[..., object]) -> Callable[..., Any]:
    @functools.wraps(fn)
    def run(*args: object, **kwargs: object) -> object:
        return runner(fn, *args, **kwargs)

    return run


def _found_by_name(fn: object) -> object:
    found: object = sys.modules.get(getattr(fn, "__module__", ""))
    for name in getattr(fn, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


def _keeps_its_state_in_attributes(kind: type) -> bool:
    """Whether all state is in `__dict__`. A twin could not share slots or a built-in base's storage."""

    def has_storage(base: type) -> bool:
        members = vars(base)
        is_built_in = (
            isinstance(members.get("__new__"), types.BuiltinFunctionType) or not base.__flags__ & _HEAP
        )
        return is_built_in or any(
            isinstance(member, types.MemberDescriptorType) for member in members.values()
        )

    return bool(kind.__dictoffset__) and not any(map(has_storage, kind.__mro__[:-1]))


def _children(node: object) -> tuple[list[tuple[Any, Any]], Any]:
    """The children of a pytree's root with their keys, and the structure that puts them back."""
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    return [(path[0], child) for path, child in children], structure


def _hash(original: object, wrapped: object) -> int:
    """The original's hash, for `jax.jit`, or an identity's if it refuses, as a module of arrays may."""
    try:
        return hash(original)
    except TypeError:
        return object.__hash__(wrapped)


# Twins.

# One twin class for each decorator and base, since `jit` and `tree.map` tell pytrees apart by their classes.
_twin_classes: weakref.WeakValueDictionary[tuple[Decorator, type | None], type] = (
    weakref.WeakValueDictionary()
)


def _sharing_attributes(kind: type, other: object) -> Any:
    instance: object = object.__new__(kind)
    object.__setattr__(instance, "__dict__", vars(other))
    return instance


def _is_method(member: object) -> bool:
    """Whether `member` binds as a method: a function, or one that `jit` or the like has decorated."""
    return callable(member) and hasattr(type(member), "__get__") and not isinstance(member, staticmethod)


def _twin_class(decorator: Decorator, base: type) -> type:
    if known := _twin_classes.get((decorator, base)):
        return known
    # Libraries derive the names of parameters from that of the class.
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    twin: Any = types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(names))
    plain = functools.partial(_sharing_attributes, base)

    members: dict[str, object] = {
        name: function(decorator.run, member) if inspect.isfunction(member) else _proxy(decorator, member)
        for name, member in inspect.getmembers_static(twin, _is_method)
        if name == "__call__" or not name.startswith("_")
    }
    members["__copy__"] = lambda self: decorator.public(copy.copy(plain(self)))
    members["__reduce_ex__"] = lambda self, _: (decorator.public, (plain(self),))
    if twin.__hash__ is not object.__hash__:
        members["__hash__"] = lambda self: _hash(plain(self), self)
        members["__eq__"] = lambda self, other: self is other or super(twin, self).__eq__(other)
    # Set afterwards, so that the library's metaclass does not wrap the methods once more.
    for name, member in members.items():
        type.__setattr__(twin, name, member)
    if jax.tree_util.is_tree_node(base) and not jax.tree_util.is_tree_node(twin):
        jax.tree_util.register_pytree_with_keys(
            twin,
            lambda self: _children(plain(self)),
            lambda structure, children: _sharing_attributes(twin, structure.unflatten(children)),
        )
    return _twin_classes.setdefault((decorator, base), twin)


# Proxies.


class _Proxy:
    __slots__ = ("__weakref__", "__wrapped__", "_decorator", "_notes")
    __wrapped__: Any
    _notes: dict[str, object]  # What is set on the proxy of a function, which its other callers must not see.
    _decorator: Decorator

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._decorator.run(self.__wrapped__, *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        if name in (*_Proxy.__slots__, "__call__", "__get__", "__reduce_ex__", "__deepcopy__"):
            return object.__getattribute__(self, name)
        if name in self._notes:
            return self._notes[name]
        fn = self.__wrapped__
        # Whoever finds a built-in type, such as a `partial`, may reach round the proxy for what it holds.
        if name == "__class__" and not (inspect.isfunction(fn) or _keeps_its_state_in_attributes(type(fn))):
            return type(self)
        if name in ("lower", "trace") and jits.is_jitted(fn):
            return getattr(jits.jitted_again(fn, functools.partial(function, self._decorator.run)), name)
        value = getattr(fn, name)
        is_public_method = inspect.ismethod(value) and value.__self__ is fn and not name.startswith("_")
        return _proxy(self._decorator, value) if is_public_method else value

    def __setattr__(self, name: str, value: object) -> None:
        if inspect.isfunction(self.__wrapped__):
            self._notes[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        """Equal only to a like proxy. If it equalled the original, `jit` would mix up their code."""
        return self is other or (
            type(other) is type(self) and self.__wrapped__ == cast(_Proxy, other).__wrapped__
        )

    def __hash__(self) -> int:
        return _hash(self.__wrapped__, self)

    def __copy__(self) -> object:
        return self._decorator.public(copy.copy(self.__wrapped__))

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: object) -> Any:
        if _found_by_name(self) is self:
            return self.__qualname__
        return self._decorator.public, (self.__wrapped__,)


def _proxy(decorator: Decorator, fn: object) -> _Proxy:
    kind: type = type(fn)
    proxy: _Proxy = object.__new__(_proxy_class(kind))
    object.__setattr__(proxy, "_decorator", decorator)
    object.__setattr__(proxy, "__wrapped__", fn)
    object.__setattr__(proxy, "_notes", {})
    return proxy


@functools.cache
def _proxy_class(kind: type) -> type:
    """A proxy class with the special methods and pytree rules of `kind`, which are looked up by class."""

    def forwarding(name: str) -> Callable[..., object]:
        return lambda self, *args: getattr(self.__wrapped__, name)(*args)

    def bound(self: _Proxy, instance: object, owner: type | None = None) -> object:
        return (
            self if instance is None else _proxy(self._decorator, self.__wrapped__.__get__(instance, owner))
        )

    def flatten(self: _Proxy) -> tuple[list[tuple[Any, Any]], Any]:
        children, structure = _children(self.__wrapped__)
        return children, (self._decorator, structure)

    special = (name for name in dir(kind) if name.startswith("__") and name not in _UNFORWARDED)
    members = {name: forwarding(name) for name in special if _is_method(inspect.getattr_static(kind, name))}
    if hasattr(kind, "__get__"):
        members["__get__"] = bound
    proxy_class = type(kind.__name__, (_Proxy,), {"__slots__": (), **members})
    if jax.tree_util.is_tree_node(kind):
        jax.tree_util.register_pytree_with_keys(
            proxy_class, flatten, lambda known, children: _proxy(known[0], known[1].unflatten(children))
        )
    return proxy_class
