"""Calls machine code from an XLA program.

A call carries its kernel's object code as an attribute, and names the one target of `dispatch.ll`. So an
executable is complete in itself, and runs in any process that loads it or finds it in JAX's cache.
"""

import ctypes
import functools
import hashlib
import json
import re
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import mlir
from jax.typing import ArrayLike
from jaxlib.mlir import ir

from pallas_kernels.errors import SetupError
from pallas_kernels.native import targets
from pallas_kernels.native.targets import Target
from pallas_kernels.support import imports, jaxprs
from pallas_kernels.support.compat import lowerings

# Saved executables hold this name and the fields of `Package`. Other fields need another name.
TARGET = "cubek_kernel"
_HASH_DIGITS = 16
_WORK = "cubek_work"

_lock = threading.RLock()
_kept: list[object] = []  # What native code points to.


class Package(NamedTuple):
    """The attributes of a call, in the order of their names. All but the first are compressed."""

    kernel: bytes  # Its name, which ends in a hash of the others.
    object_code: bytes  # What `bundle` gives.
    processor: bytes  # The triple, the features that the code may use, and then "amx" if it may use that.
    runtime: bytes


def bundle(kernel: bytes, subroutines: Mapping[str, bytes]) -> bytes:
    """The object code of a kernel, and then the name and the code of each subroutine, as zlib streams."""
    named = [part for name, code in subroutines.items() for part in (name.encode(), code)]
    return b"".join(map(zlib.compress, [kernel, *named]))


def _streams(bundled: bytes) -> Iterator[bytes]:
    while bundled:
        stream = zlib.decompressobj()
        yield stream.decompress(bundled)
        bundled = stream.unused_data


def package(name: str, bundled: bytes, target: Target) -> Package:
    parts = bundled, *_shared_parts(target)
    digest = hashlib.sha256(b"".join(parts)).hexdigest()[:_HASH_DIGITS]
    return Package(f"cubek_{name}_{digest}".encode(), *parts)


@functools.cache
def _shared_parts(target: Target) -> tuple[bytes, bytes]:
    from pallas_kernels.native import machine_code

    processor = json.dumps(
        [target.triple, sorted(target.required_features), *["amx"] * target.has_amx]
    ).encode()
    runtime = machine_code.object_code(machine_code.source("runtime.ll"), target)
    return zlib.compress(processor), zlib.compress(runtime)


Types = Sequence[jax.ShapeDtypeStruct]


class Work(NamedTuple):
    """What one call does. A compiled program's text has it, for profiles."""

    name: str
    flops: int
    nbytes: int

    @staticmethod
    def within(instruction: str) -> "Work | None":
        found = re.search(rf'{_WORK}="(\w+) (\d+) (\d+)"', instruction)
        return Work(found[1], int(found[2]), int(found[3])) if found else None


def call(kernel: Package, outputs: Types, arrays: Sequence[ArrayLike]) -> Sequence[jax.Array]:
    register()
    return jax.ffi.ffi_call(TARGET, outputs)(*arrays, **kernel._asdict())


_call_later = core.Primitive(jaxprs.KERNEL)
_call_later.multiple_results = True
_call_later.def_abstract_eval(lambda *_, outputs, **__: outputs)


def call_later(
    kernel: Callable[[], Package],
    work: Work,
    outputs: Types,
    arrays: Sequence[ArrayLike],
    aliases: Mapping[int, int],
) -> Sequence[jax.Array]:
    """Calls a kernel in a program that is yet to be lowered. Only then is the package asked for.

    `aliases` gives, by number, the output of each array that it updates in place.
    """
    avals = tuple(jax.core.ShapedArray(output.shape, output.dtype) for output in outputs)
    return _call_later.bind(*arrays, kernel=kernel, work=work, outputs=avals, aliases=tuple(aliases.items()))


def _lower(
    lowering: mlir.LoweringRuleContext,
    *arrays: ir.Value,
    kernel: Callable[[], Package],
    work: Work,
    outputs: object,
    aliases: Sequence[tuple[int, int]],
) -> Sequence[ir.Value | Sequence[ir.Value]]:
    register()
    described = ir.DictAttr.get({_WORK: ir.StringAttr.get(" ".join(map(str, work)))})
    options: dict[str, Any] = {
        "operand_output_aliases": dict(aliases),
        "extra_attributes": {"mhlo.frontend_attributes": described},
    }
    with lowerings.named_for_traces(lowering, work.name):
        return jax.ffi.ffi_lowering(TARGET, **options)(lowering, *arrays, **kernel()._asdict())


mlir.register_lowering(_call_later, _lower, cacheable=False)  # A cached rule does not see its scopes.


def register() -> None:
    """Makes the target known to XLA. It loads LLVM, so it waits until a kernel is called or may be loaded."""
    with _lock:
        _dispatcher()


@functools.cache
def _dispatcher() -> dict[str, int]:
    from pallas_kernels.native import machine_code

    code = machine_code.object_code(machine_code.source("dispatch.ll"), targets.host())
    callback = ctypes.cast(_link, ctypes.c_void_p).value or 0
    functions = machine_code.link(code, ["instantiate", "execute", "insert"], link=callback)
    stages = {
        name: jax.ffi.pycapsule(ctypes.c_void_p(functions[name])) for name in ("instantiate", "execute")
    }
    jax.ffi.register_ffi_target(TARGET, stages, platform="cpu")
    return functions


class _Span(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("length", ctypes.c_size_t))


class _Entry(ctypes.Structure):
    _fields_ = (
        ("next", ctypes.c_void_p),
        ("handler", ctypes.c_void_p),
        ("hash", ctypes.c_char * _HASH_DIGITS),
    )


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(ctypes.POINTER(_Span)))
def _link(attributes: Sequence["ctypes._Pointer[_Span]"]) -> int | None:
    """Links a new kernel when XLA asks. It returns any error's text: no exception can pass through XLA."""
    try:
        spans = [attributes[i].contents for i in range(len(Package._fields))]
        with _lock:
            _insert(Package(*(ctypes.string_at(span.start, span.length) for span in spans)))
    except BaseException as error:
        _kept.append(message := ctypes.create_string_buffer((str(error) or repr(error)).encode()))
        return ctypes.addressof(message)
    return None


def _insert(kernel: Package) -> None:
    from pallas_kernels.native import machine_code

    triple, features, *uses_amx = json.loads(zlib.decompress(kernel.processor))
    if lacking := targets.host().lacks(triple, features):
        raise SetupError(
            f"the kernel {kernel.kernel.decode()} was compiled for a processor with {', '.join(lacking)}, "
            "which this one lacks; compile the function here, or save it with jax.export"
        )
    if uses_amx and not targets.offers_amx(targets.host()):
        raise SetupError(
            f"the kernel {kernel.kernel.decode()} was compiled for AMX, which the operating system refuses "
            "this process; compile the function here, or save it with jax.export"
        )
    code, *named = _streams(kernel.object_code)
    imports = {
        name.decode(): _subroutine(name.decode(), own)
        for name, own in zip(named[::2], named[1::2], strict=True)
    }
    handler = machine_code.link(code, ["handler"], launch=_launch(kernel.runtime), **imports)["handler"]
    _kept.append(entry := _Entry(handler=handler, hash=kernel.kernel[-_HASH_DIGITS:]))
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_dispatcher()["insert"])(ctypes.addressof(entry))


@functools.cache
def _subroutine(name: str, code: bytes) -> int:
    from pallas_kernels.native import machine_code

    return machine_code.link(code, [name])[name]


@functools.cache
def _launch(runtime: bytes) -> int:
    from pallas_kernels.native import machine_code

    functions = machine_code.link(zlib.decompress(runtime), ["launch", "initialize"])
    if status := ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_bool)(functions["initialize"])(
        sys.platform == "linux"
    ):
        raise OSError(status, "cannot create the thread-local key for kernel scratch")
    return functions["launch"]


@imports.after("jax.experimental.serialize_executable")
def _prepare_for_saved_executables() -> None:
    if targets.host().is_supported:
        register()
