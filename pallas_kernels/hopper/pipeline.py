"""Pallas' warp-specialized pipeline, with a BlockSpec for each TMA copy of a step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.hopper.call import WARPGROUP_AXIS, Entry
from pallas_kernels.language.indices import Index, Ref, Traced, int32
from pallas_kernels.support.compat import mosaic

PRODUCER_REGISTERS = 40  # Pallas gives the rest to the consumers.


class Copy(NamedTuple):
    """The box of a global array at any point of a contraction, and its place in every slot of a buffer."""

    array: Ref
    box: Callable[[Mapping[str, Index]], Sequence[Entry]]
    slots: Ref

    def entries(self, point: Mapping[str, Index], anything: Index) -> list[Entry]:
        """The box's indices, all traced: Pallas refuses a known overhang, or a BlockSpec that stays put."""
        zero = anything.zero if isinstance(anything, Traced) else 0
        return [
            (each[0] + zero, each[1]) if isinstance(each, tuple) else each + zero for each in self.box(point)
        ]


def run(
    steps: Traced,
    point: Callable[[Index], Mapping[str, Index]],
    copies: Sequence[Copy],
    body: Callable[[Index, Sequence[Ref]], None],
    consume: Callable[[Callable[[Sequence[Ref]], object]], None],
    consumers: int,
    registers: int,
    slots: int,
    filled: Ref,
    freed: Ref,
) -> None:
    """Runs the pipeline. Each consumer runs `consume`, which gives its accumulators to the loop of `body`.

    Every thread starts with `registers`. Step `i` finds its blocks in slot `i % slots`. The buffers are the
    caller's, since `wgmma` reads several blocks as one matrix, and since the next pipeline then loads while
    these consumers still store. With `steps` known while tracing, Pallas would unroll the first copies, and
    the producer would spill.
    """

    def spec(copy: Copy) -> plgpu.BlockSpec:
        def starts(step: jax.Array) -> list[Any]:
            entries = copy.entries(point(Traced(step)), Traced(step))
            return [int32(entry[0] if isinstance(entry, tuple) else entry) for entry in entries]

        shape = [pl.Element(entry[1]) if isinstance(entry, tuple) else None for entry in copy.box(first)]
        return plgpu.BlockSpec(shape, starts)

    def step(indices: Sequence[jax.Array], *refs: Any) -> Sequence[Ref]:
        body(Traced(indices[0]), refs[-1])
        return refs[-1]

    first = point(0)
    emit: Callable[..., Any] = plgpu.emit_pipeline_warp_specialized  # Its annotations allow no carry.
    emit(
        step,
        grid=(steps.array,),
        in_specs=list(map(spec, copies)),
        max_concurrent_steps=np.int32(slots),  # Under x64, Pallas would take a Python int as int64.
        memory_registers=mosaic.pipeline_registers(PRODUCER_REGISTERS, registers * (consumers + 1)),
        wg_axis=WARPGROUP_AXIS,
        num_compute_wgs=consumers,
        compute_context=consume,
    )(
        *(copy.array for copy in copies),
        allocations=mosaic.pipeline_allocations([copy.slots for copy in copies], filled, freed),
    )
