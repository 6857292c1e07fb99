"""The compiler's entry point."""

import contextlib
import ctypes
import dataclasses
import hashlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pallas_kernels.errors import CompileError
from pallas_kernels.native import program, targets
from pallas_kernels.native.targets import Target


@dataclasses.dataclass(frozen=True)
class Settings:
    """How kernels are compiled.

    Checked mode shuffles the programs, fills scratch, outputs and overhang with NaN, and turns an index
    outside its block into an error.
    """

    target: Target
    checked: bool


# A JAX context, so that `jit` does not reuse what it compiled under other settings.
_overrides = jax.make_user_context(default_value=())
_registered: set[str] = set()
_llvm_lock = threading.Lock()


def settings() -> Settings:
    default = Settings(targets.host(), checked=os.environ.get("CUBEK_CHECKED") == "1")
    return dataclasses.replace(default, **dict(_overrides.value))


def configure(**changes: Any) -> contextlib.AbstractContextManager[None]:
    """Changes fields of the `Settings` within a `with` block, in this thread."""
    return _overrides(tuple((dict(_overrides.value) | changes).items()))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A `pallas_call` as LLVM IR. Calling it gives the list of its outputs."""

    name: str
    ir: str
    target: Target
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]

    def assembly(self) -> str:
        from pallas_kernels.native import machine_code

        with _llvm_lock:
            return machine_code.assembly(self.ir, self.target)

    def __call__(self, *arrays: Any) -> Sequence[jax.Array]:
        if _types(arrays) != self.inputs:
            raise TypeError(f"the kernel {self.name} was compiled for {self.inputs}, not {_types(arrays)}")
        return jax.ffi.ffi_call(self._register(), self.outputs)(*arrays)

    def _register(self) -> str:
        """Compiles the kernel, once per process, and returns the name of its FFI target."""
        from pallas_kernels.native import machine_code

        code = "\n".join([self.target.triple, self.target.cpu, self.target.features, self.ir])
        name = f"cubek_{self.name}_{hashlib.sha256(code.encode()).hexdigest()[:16]}"
        with _llvm_lock:
            if name not in _registered:
                address = machine_code.load(machine_code.object_code(self.ir, self.target))
                jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
                _registered.add(name)
        return name


def _types(arrays: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def lower(
    call: Callable[..., Any],
    *inputs: Any,
    semantics: Sequence[str],
    lanes: int | None = None,
    using: Settings | None = None,
) -> Kernel:
    """Translates a `pallas_call`.

    Args:
      call: what `pl.pallas_call` returned.
      *inputs: arrays, or anything else with their shapes and dtypes.
      semantics: "parallel" or "sequential" for each axis of the grid.
      lanes: the elements in a vector; by default as many f32 as the target's registers hold.
      using: the settings; by default the current ones.
    """
    using = using or settings()
    eqns = jax.make_jaxpr(call)(*_types(inputs)).eqns
    if [eqn.primitive.name for eqn in eqns] != ["pallas_call"]:
        raise CompileError(f"expected one pallas_call, found {[eqn.primitive.name for eqn in eqns]}")
    (eqn,) = eqns
    lanes = lanes or using.target.device.vector_bytes // 4
    ir = program.module(eqn.params, semantics, lanes, using.target, using.checked)
    outputs = _types([var.aval for var in eqn.outvars])
    return Kernel(eqn.params["name"] or "kernel", ir, using.target, _types(inputs), outputs)
