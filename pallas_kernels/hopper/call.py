"""Launching a Mosaic GPU kernel."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.lanes import WARPGROUP, Lanes, Layout
from pallas_kernels.language.indices import Index, Ref, Traced
from pallas_kernels.planning.device import Gpu
from pallas_kernels.problems import Array, Results

WARPGROUP_AXIS = "warpgroup"
Inputs = Any  # A pytree of arrays.
Scratch = Any  # A pytree of shared buffers and barriers.
Entry = Index | tuple[Index, int]  # One element of an axis, or a start and a size.


def part(ref: Ref, *entries: Entry) -> Ref:
    """The ref to a part of another. Mosaic GPU wants a known index as a Python int."""

    def unwrapped(entry: Entry) -> object:
        if isinstance(entry, tuple):
            return pl.ds(unwrapped(entry[0]), entry[1])  # type: ignore[arg-type]
        return entry if isinstance(entry, int) else entry.array

    return ref.at[tuple(map(unwrapped, entries))]


@dataclasses.dataclass(frozen=True)
class ThreadBlock:
    """The block of threads that runs a kernel: its number in the grid, and the arrays that it can hold."""

    number: Traced
    lanes: Callable[[tuple[int, int], Layout], Lanes] = Lanes

    @property
    def warpgroup(self) -> Traced:
        return Traced(lax.axis_index(WARPGROUP_AXIS))

    def rows(self, width: int) -> Lanes:
        """The layout in which thread `i` holds row `i`, as one vector of `width`."""
        return self.lanes((WARPGROUP, width), plgpu.Layout.TCGEN05_TMEM_NATIVE(width))

    def thread(self, rows: Lanes) -> Traced:
        """Each thread's number in a grid of blocks of one warpgroup."""
        return self.number * WARPGROUP + rows.iota(0)


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel to launch. `kernel(thread_block, inputs, outputs, *scratch)` gets a ref for each array."""

    name: str
    kernel: Callable[..., None]
    outputs: Mapping[str, Array]
    blocks: int
    warpgroups: int = 1
    scratch: Sequence[Scratch] = ()


@dataclasses.dataclass(frozen=True)
class Launcher:
    device: Gpu

    def __call__(self, call: Call, inputs: Inputs) -> Results:
        arrays, structure = jax.tree.flatten(inputs)

        def body(*refs: object) -> None:
            rest = iter(refs[len(arrays) :])
            outputs = {name: next(rest) for name in call.outputs}
            block = ThreadBlock(Traced(lax.axis_index("block")))
            call.kernel(block, jax.tree.unflatten(structure, refs[: len(arrays)]), outputs, *rest)

        launch = plgpu.kernel(
            body,
            out_type=[array.struct for array in call.outputs.values()],
            scratch_types=call.scratch,
            grid=(call.blocks,),
            grid_names=("block",),
            num_threads=call.warpgroups,
            thread_name=WARPGROUP_AXIS,
            # Under Lane semantics the kernel states every register layout, which per-thread addressing needs.
            compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
            kernel_name=call.name,
        )
        return dict(zip(call.outputs, launch(*arrays), strict=True))
