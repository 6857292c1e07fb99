"""The compiler's entry point."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence

import jax

from pallas_kernels.errors import CompileError
from pallas_kernels.native import ffi, targets, unrolling
from pallas_kernels.native.sizes import Results
from pallas_kernels.native.targets import Target
from pallas_kernels.problems.arrays import Shaped
from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces

_SUBROUTINES_IN_MEMORY = 256  # Several times those of a large model.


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


def settings() -> Settings:
    default = Settings(targets.host(), checked=os.environ.get("CUBEK_CHECKED") == "1")
    return dataclasses.replace(default, **dict(_overrides.value))


def configure(**changes: Target | bool) -> contextlib.AbstractContextManager[None]:
    """Changes fields of the `Settings` within a `with` block, in this thread."""
    return _overrides(tuple((dict(_overrides.value) | changes).items()))


def shared_by(devices: int) -> contextlib.AbstractContextManager[None]:
    """Plans for one of so many devices, which run at once. Those of this process divide its cores evenly."""
    sharers, target = min(devices, jax.local_device_count("cpu")) if devices > 1 else 1, settings().target
    cores = max(targets.host().device.cores // sharers, 1)
    if sharers == 1 or cores >= target.device.cores:
        return contextlib.nullcontext()
    withheld = target.device.withheld + target.device.cores - cores
    device = dataclasses.replace(target.device, cores=cores, withheld=withheld)
    return configure(target=dataclasses.replace(target, device=device))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A `pallas_call` as LLVM IR, with that of each subroutine. Calling it gives the list of its outputs."""

    name: str
    ir: str
    subroutines: Mapping[str, str] = dataclasses.field(compare=False)
    target: Target
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]

    def assembly(self) -> str:
        from pallas_kernels.native import machine_code

        return "".join(machine_code.assembly(ir, self.target) for ir in (self.ir, *self.subroutines.values()))

    def object_code(self) -> bytes:
        from pallas_kernels.native import machine_code

        subroutines = {name: _shared_code(ir, self.target) for name, ir in self.subroutines.items()}
        return ffi.bundle(machine_code.object_code(self.ir, self.target), subroutines)

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        if _types(arrays) != self.inputs:
            raise TypeError(f"the kernel {self.name} was compiled for {self.inputs}, not {_types(arrays)}")
        return ffi.call(self._package, self.outputs, arrays)

    @functools.cached_property
    def _package(self) -> ffi.Package:
        return ffi.package(self.name, self.object_code(), self.target)


@functools.lru_cache(maxsize=_SUBROUTINES_IN_MEMORY)
def _shared_code(ir: str, target: Target) -> bytes:
    from pallas_kernels.native import machine_code

    return machine_code.object_code(ir, target)


def _types(arrays: Sequence[Shaped]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)


def lower(
    call: Callable[..., object],
    *inputs: Shaped,
    semantics: Sequence[str],
    lanes: int | None = None,
    using: Settings | None = None,
    cycles: float | None = None,
    trusted: bool = False,
    edges_apart: bool = False,
    slots: Sequence[int] | None = None,
    views: Mapping[int, Sequence[int | None]] | None = None,
    results: Results | None = None,
) -> Kernel:
    """Translates a `pallas_call`.

    Args:
      call: what `pl.pallas_call` returned.
      *inputs: arrays, or anything else with their shapes and dtypes.
      semantics: "parallel" or "sequential" for each axis of the grid.
      lanes: the elements in a vector; by default as many f32 as the target's registers hold.
      using: the settings; by default the current ones.
      cycles: what the arithmetic takes on one core, which decides how many threads are woken; by default it
        follows from the FLOPs in the call's `cost_estimate`.
      trusted: whether the kernel answers for its own size and indices, as those of this package do. Any other
        is refused if it is too large, and has each index that is computed at run time checked.
      edges_apart: whether the kernel is translated twice, so that blocks inside their arrays have no guard.
      slots: for a trusted kernel that takes a vector of sizes before its inputs, which of them each `BOUND`
        stands for: in the grid, then in each array's shape and its block's, and then in those of scratch.
      views: for each array of such a kernel that is a strided view, by number, the sizes that are its offset
        and its strides. None is a stride of 1.
      results: where its outputs lie, if they are not the results of its call one by one.
    """
    from pallas_kernels.native import program  # It imports Pallas, which is slow.

    using = using or settings()
    equations = jax.make_jaxpr(call)(*_types(inputs)).eqns
    if [equation.primitive.name for equation in equations] != ["pallas_call"]:
        raise CompileError(
            f"expected one pallas_call, found {[equation.primitive.name for equation in equations]}"
        )
    (equation,) = equations
    lanes = lanes or using.target.device.vector_bytes // 4
    if not trusted:
        unrolling.check(equation.params["jaxpr"], lanes)
    options = program.Options(
        lanes,
        using.target,
        using.checked,
        trusted,
        cycles,
        edges_apart,
        slots,
        views or {},
        results or Results(tuple(range(len(equation.outvars))), 0),
    )
    with traces.own_settings():
        ir, subroutines = program.module(equation.params, semantics, options)
    name, outputs = equation.params["name"] or "kernel", _types(jaxprs.avals(equation.outvars))
    return Kernel(name, ir, subroutines, using.target, _types(inputs), outputs)
