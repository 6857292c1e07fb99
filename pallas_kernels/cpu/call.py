"""A Pallas kernel with its grid and blocks, and the launcher that compiles or interprets it."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.tree_util import Partial

from pallas_kernels import native
from pallas_kernels.cpu import dynamic
from pallas_kernels.cpu.blocks import Blocked, Coordinates, Placed, blocked_leaves, is_blocked
from pallas_kernels.cpu.dynamic import Dynamic, Slot, Structure
from pallas_kernels.errors import CompileError, SetupError
from pallas_kernels.language.indices import Index, Traced
from pallas_kernels.native import ffi
from pallas_kernels.planning import cache
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Operands, Results
from pallas_kernels.problems.arrays import plain
from pallas_kernels.problems.sweep import offset_of

# Several times the distinct kernels of a large model's training step. Others come back from the disk.
_KERNELS_IN_MEMORY = 512
# A compiler waits for the interpreter's lock between its calls of LLVM, so even two cores need a few.
_COMPILERS = 3


def named(*names: str) -> Partial:
    """A `locate` function for a kernel whose coordinates are its program ids, under these names."""
    return Partial(_named, names)


def _named(names: Sequence[str], ids: Sequence[Traced]) -> Coordinates:
    return dict(zip(names, ids, strict=True))


class Kernel(NamedTuple):
    """All that decides a kernel's code, and the sizes that it runs on. Its functions may close over nothing.

    Attributes:
      body: takes a grid point's coordinates, and a ref for each leaf of `inputs`, `outputs` and `scratch`.
      locate: gives those coordinates, from the program ids.
      lanes: the elements in a vector.
      sequential: how many of the grid's last axes one program walks in order. The others are parallel.
      edges_apart: as in `native.lower`, for a kernel that reads its blocks in its innermost loop.
      placed: the outputs that are views.
    """

    body: Partial
    locate: Partial
    grid: tuple[Index, ...]
    inputs: Operands[Blocked]
    outputs: Mapping[str, Blocked]
    lanes: int
    scratch: Mapping[str, Blocked] = {}
    sequential: int = 0
    edges_apart: bool = False
    placed: Mapping[str, Placed] = {}

    @property
    def results(self) -> list[str]:
        """The outputs that have arrays of their own, in the order of the call's results."""
        return sorted(
            name for name in self.outputs if name not in self.placed or self.placed[name].result == name
        )

    @property
    def bases(self) -> dict[str, str]:
        """The results that take the place of an operand, with its name. Those follow the call's inputs."""
        return {
            name: base for name in self.results if name in self.placed and (base := self.placed[name].base)
        }

    def interpreted(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        """Runs the kernel under Pallas' interpreter, from its inputs' leaves to its outputs'."""
        call = self._pallas_call(dynamic.value, lambda array: array.padded_spec(self.locate), interpret=True)
        return call(*arrays)

    def translated(self, settings: native.Settings) -> native.Kernel:
        """Traces a kernel whose sizes are `Slot`s, and translates it to LLVM IR."""

        def traced(index: Index) -> int:
            return index if isinstance(index, int) else native.BOUND

        extents: list[Index | None] = list(self.grid)
        for array in blocked_leaves((self.inputs, self.outputs)):
            extents += [*(span.size for span in array.spans), *(span.length for span in array.spans)]
        extents += [span.size for array in blocked_leaves(self.scratch) for span in array.spans]
        return native.lower(
            self._pallas_call(traced, lambda array: array.spec(self.locate, traced), interpret=False),
            *(_struct(array, traced) for array in blocked_leaves(self.inputs)),
            semantics=["parallel"] * (len(self.grid) - self.sequential) + ["sequential"] * self.sequential,
            lanes=self.lanes,
            using=settings,
            trusted=True,
            edges_apart=self.edges_apart,
            slots=[each.number for each in extents if isinstance(each, Slot)],
            views={
                number: [
                    each.number if isinstance(each, Slot) else None for each in (array.offset, *array.strides)
                ]
                for number, array in enumerate(blocked_leaves((self.inputs, self.outputs)))
                if array.strides
            },
            results=native.Results(
                tuple(
                    self.results.index(self.placed[name].result if name in self.placed else name)
                    for name in sorted(self.outputs)
                ),
                len(self.bases),
            ),
        )

    def _pallas_call(
        self, traced: Callable[[Index], int], spec: Callable[[Blocked], pl.BlockSpec], interpret: bool
    ) -> Callable[..., Sequence[jax.Array]]:
        trees = self.inputs, self.outputs, self.scratch
        inputs, outputs, scratch = map(blocked_leaves, trees)

        def kernel(*refs: jax.Array) -> None:
            coordinates = self.locate([Traced(pl.program_id(axis)) for axis in range(len(self.grid))])
            self.body(coordinates, *jax.tree.unflatten(jax.tree.structure(trees, is_blocked), refs))

        return pl.pallas_call(
            kernel,
            grid=tuple(map(traced, self.grid)),
            in_specs=list(map(spec, inputs)),
            out_specs=list(map(spec, outputs)),
            out_shape=[_struct(array, traced) for array in outputs],
            scratch_shapes=[pl.ANY(_struct(array, traced).shape, array.dtype) for array in scratch],
            interpret=interpret,
        )


def _struct(array: Blocked, traced: Callable[[Index], int] = dynamic.value) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct([traced(span.size) for span in array.spans], array.dtype)


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel, with what only its launch needs.

    Attributes:
      flops: the arithmetic that it does.
      cycles: what that takes on one core, if it is not multiply-adds at full speed.
    """

    name: str
    kernel: Kernel
    flops: int = 0
    cycles: float | None = None

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in blocked_leaves((self.kernel.inputs, self.kernel.outputs)))

    def split(self, device: Cpu) -> tuple[Structure, list[Dynamic]]:
        """The kernel's structure and its sizes. The first size is the threads that are worth waking."""
        return Structure.of((Dynamic(device.workers(self.nbytes, self.flops, self.cycles)), self.kernel))

    def compiled(self, settings: native.Settings) -> native.Kernel:
        structure, sizes = self.split(settings.target.device)
        return _translated(structure, len(sizes), settings)


def _translated(structure: Structure, sizes: int, settings: native.Settings) -> native.Kernel:
    _, kernel = structure.filled(list(map(Slot, range(sizes))))
    return kernel.translated(settings)


@dataclasses.dataclass(frozen=True)
class Within:
    """Stands for an input that lies in a larger flat `array`, from an `offset` on."""

    array: jax.Array
    offset: jax.Array


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Runs calls as machine code, or under Pallas' interpreter.

    If it `defers`, LLVM compiles each call on another thread while Python traces the next.
    """

    settings: native.Settings
    interprets: bool = False
    defers: bool = False

    @property
    def device(self) -> Cpu:
        return self.settings.target.device

    def __call__(self, call: Call, inputs: Operands[jax.Array]) -> Results:
        """Runs a call on `inputs`, which may have more than it takes."""
        kernel, arrays, further = _with_views(call.kernel, inputs)
        structure, sizes = dataclasses.replace(call, kernel=kernel).split(self.device)
        bases = {name: plain(inputs[base]) for name, base in kernel.bases.items()}
        views = [(array, offset_of(name)) for name, array in kernel.inputs.items()]
        views += [(kernel.outputs[name], placed.offset or "") for name, placed in kernel.placed.items()]
        further |= {id(plain(array).offset): plain(inputs[name]) for array, name in views if name in inputs}
        types = {
            name: jax.ShapeDtypeStruct([dynamic.value(kernel.placed[name].size)], kernel.outputs[name].dtype)
            if name in kernel.placed
            else _struct(kernel.outputs[name])
            for name in kernel.results
        }
        types |= {name: jax.ShapeDtypeStruct(base.shape, base.dtype) for name, base in bases.items()}
        if self.interprets:
            bases = {name: jnp.zeros_like(types[name]) for name in kernel.placed if name in types} | bases
            return _interpreted(kernel, dynamic.with_constants(structure, sizes)[1], arrays, bases, further)
        code = _code(structure, len(sizes), self.settings, jax.enable_x64.value)
        numbers: jax.typing.ArrayLike = np.array([size.value for size in sizes], np.int32)
        for slot, size in enumerate(sizes):
            numbers = jnp.asarray(numbers).at[slot].add(further[id(size)]) if id(size) in further else numbers
        # Machine code sees only addresses, and XLA would compute a small array again for each of its shapes.
        operands = [numbers, *(lax.reshape(array, (array.size,)) for array in arrays), *bases.values()]
        aliases = {1 + len(arrays) + i: kernel.results.index(name) for i, name in enumerate(bases)}
        package = functools.partial(code.package, call.name)
        try:
            code.start() if self.defers else package()
        except CompileError as error:
            raise SetupError(f"{call.name} cannot be compiled for the CPU: {error}") from None
        work = ffi.Work(call.name, call.flops, call.nbytes)
        results = ffi.call_later(package, work, [*types.values()], operands, aliases)
        return dict(zip(types, results, strict=True))


def _with_views(
    kernel: Kernel, inputs: Operands[jax.Array]
) -> tuple[Kernel, list[jax.Array], dict[int, jax.Array]]:
    """The kernel with a view for each input that is `Within` another array, and the arrays that it reads.

    Then what is added to each such view's offset at run time, by the identity of that size.
    """
    blocks, tree = jax.tree.flatten(dict(kernel.inputs), is_blocked)
    arrays, further = jax.tree.leaves({name: inputs[name] for name in kernel.inputs}), {}
    for i, given in enumerate(arrays):
        if isinstance(given, Within):
            blocks[i], arrays[i] = blocks[i].as_view(), given.array
            further[id(blocks[i].offset)] = given.offset
    return kernel._replace(inputs=jax.tree.unflatten(tree, blocks)), arrays, further


def _interpreted(
    kernel: Kernel,
    filled: Kernel,
    arrays: Sequence[jax.Array],
    bases: Results,
    further: Mapping[int, jax.Array],
) -> Results:
    """Interprets a kernel, which is `filled` with its sizes. Each view is an array of its own meanwhile."""

    def places(view: Blocked) -> jax.Array:
        return view.places(further.get(id(view.offset), 0))

    pairs = zip(blocked_leaves(kernel.inputs), arrays, strict=True)
    given = filled.interpreted(
        *(x.ravel()[places(own)] if own.strides else x.reshape(own.shape) for own, x in pairs)
    )
    results = dict(zip(sorted(kernel.outputs), given, strict=True))
    for name, placed in kernel.placed.items():
        bases[placed.result] = (
            bases[placed.result].ravel().at[places(kernel.outputs[name])].set(results.pop(name))
        )
    return results | bases


@functools.cache
def _compilers(process: int) -> ThreadPoolExecutor:
    """The pool of compiling threads. Each process has its own, since a fork keeps no thread."""
    return ThreadPoolExecutor(_COMPILERS, "cubek_compiler")


class _Code:
    """The machine code of a structure, from the cache on disk or from the compiler."""

    def __init__(self, structure: Structure, sizes: int, settings: native.Settings, x64: bool) -> None:
        self._translated, self._target = (
            functools.partial(_translated, structure, sizes, settings),
            settings.target,
        )
        text = repr(structure)
        assert "<locals>" not in text, "a closure holds more than its key can show"
        self._key = re.sub(r" at 0x\w+", "", text), settings, x64
        self._started: Future[bytes] | None = None

    def start(self) -> None:
        if not (self._started or "_object_code" in vars(self) or cache.has(self._key)):
            self._started = _compilers(os.getpid()).submit(self._translated().object_code)

    def package(self, name: str) -> ffi.Package:
        return ffi.package(name, self._object_code, self._target)

    @functools.cached_property
    def _object_code(self) -> bytes:
        return cache.fetch(self._key, self._started.result if self._started else self._compiled)

    def _compiled(self) -> bytes:
        return self._translated().object_code()


_code = functools.lru_cache(maxsize=_KERNELS_IN_MEMORY)(_Code)
