"""What the kernels assume and only a GPU can confirm, each as one tiny kernel with an exact answer.

When a routine is wrong on hardware, these say which assumption is to blame.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.hopper.call import Call, Inputs, ThreadBlock
from pallas_kernels.hopper.lanes import WARPGROUP
from pallas_kernels.hopper.matmul.stages import tiled
from pallas_kernels.language.indices import Indexer, Ref, Refs, indexer, span
from pallas_kernels.planning.device import H100
from pallas_kernels.problems import Array
from pallas_kernels.simulator.launcher import launcher
from pallas_kernels.support.compat import mosaic

# A function of no arguments that runs a kernel, and what it must return.
Trial = tuple[Callable[[], jax.Array], np.ndarray]
_HALF = np.dtype(np.float16)


def _integers(*shape: int, dtype: DTypeLike = np.float16) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 100, shape).astype(dtype)


def _trial(
    kernel: Callable[..., None], inputs: Inputs, expected: np.ndarray, scratch: Sequence[object] = ()
) -> Trial:
    call = Call("assumption", kernel, {"result": Array.like(expected)}, blocks=1, scratch=scratch)
    return lambda: launcher(H100)(call, inputs)["result"], expected


def _union(swizzle: int) -> object:
    """A box of 4 x 2 x 8 pixels, and the same as a matrix of 64 rows."""
    panel, swizzled = swizzle // 2, plgpu.SwizzleTransform(swizzle)
    return mosaic.ref_union(
        plgpu.SMEM((4, 2, 8, panel), np.float16, transforms=(swizzled,)),
        tiled((64, panel), _HALF, swizzle),
    )


def _box(block: ThreadBlock, starts: Sequence[int], panel: int) -> Indexer:
    """The starts are traced, since Pallas refuses a slice that it can see to overhang."""
    return indexer(*map(span, [block.number + start for start in starts], (4, 2, 8, panel)))


def _box_times_identity(swizzle: int, starts: Sequence[int], in_registers: bool = False) -> Trial:
    panel = swizzle // 2
    x = _integers(5, 3, 9, panel + 8)
    window = tuple(
        slice(64 + start, 64 + start + n) for start, n in zip(starts, (4, 2, 8, panel), strict=True)
    )
    expected = np.pad(x, [(64, 64)] * 4)[window].reshape(64, panel).astype(np.float32)

    def kernel(
        block: ThreadBlock, inputs: Sequence[Ref], outputs: Refs, union: Ref, identity: Ref, barrier: Ref
    ) -> None:
        plgpu.copy_gmem_to_smem(inputs[0].at[_box(block, starts, panel)], union[0], barrier)
        plgpu.copy_gmem_to_smem(inputs[1], identity, barrier)
        plgpu.barrier_wait(barrier)

        def multiply(sums: Ref) -> jax.Array:
            plgpu.wgmma(sums, union[1][...] if in_registers else union[1], identity)
            return sums[...]

        outputs["result"][...] = pl.run_scoped(multiply, plgpu.ACC((64, panel), np.dtype(np.float32)))

    scratch = [_union(swizzle), tiled((panel, panel), _HALF, swizzle), plgpu.Barrier(num_arrivals=2)]
    return _trial(kernel, [x, np.eye(panel, dtype=np.float16)], expected, scratch)


def _matrix_stored_as_box() -> Trial:
    matrix = _integers(64, 64)

    def kernel(block: ThreadBlock, inputs: Sequence[Ref], outputs: Refs, union: Ref, barrier: Ref) -> None:
        plgpu.copy_gmem_to_smem(inputs[0], union[1], barrier)
        plgpu.barrier_wait(barrier)
        plgpu.copy_smem_to_gmem(union[0], outputs["result"].at[_box(block, (0, 0, 0, 0), 64)])
        plgpu.wait_smem_to_gmem(0)

    return _trial(
        kernel, [matrix], matrix.reshape(4, 2, 8, 64)[:3, :, :7, :40], [_union(128), plgpu.Barrier()]
    )


def _boxes_as_tiles() -> Trial:
    """Boxes of 8 rows and a narrow swizzle, one after another, are the tiles of a wider matrix."""
    x, panel = _integers(16, 64), 32
    swizzled = plgpu.SwizzleTransform(2 * panel)

    def kernel(block: ThreadBlock, inputs: Sequence[Ref], outputs: Refs, union: Ref, barrier: Ref) -> None:
        for number, (row, column) in enumerate(np.ndindex(2, 2)):
            box = inputs[0].at[pl.ds(8 * row, 8), pl.ds(panel * column, panel)]
            plgpu.copy_gmem_to_smem(box, union[0].at[0, number], barrier)
        plgpu.barrier_wait(barrier)
        plgpu.copy_smem_to_gmem(union[1].at[0], outputs["result"])
        plgpu.wait_smem_to_gmem(0)

    union = mosaic.ref_union(
        plgpu.SMEM((1, 4, 8, panel), np.float16, transforms=(swizzled,)),
        tiled((1, *x.shape), _HALF, 2 * panel),
    )
    return _trial(kernel, [x], x, [union, plgpu.Barrier(num_arrivals=4)])


def _folded_dimensions() -> Trial:
    """A stride of 2 makes six dimensions, and TMA has five."""
    x = _integers(4, 2, 2, 8, 2, 64)

    def kernel(block: ThreadBlock, inputs: Sequence[Ref], outputs: Refs, union: Ref, barrier: Ref) -> None:
        images, rows, columns, channels = _box(block, (0, 0, -1, 0), 64)
        plgpu.copy_gmem_to_smem(inputs[0].at[images, rows, 1, columns, 1, channels], union[0], barrier)
        plgpu.barrier_wait(barrier)
        plgpu.copy_smem_to_gmem(union[1], outputs["result"])
        plgpu.wait_smem_to_gmem(0)

    expected = np.pad(x[:, :, 1, :-1, 1], [(0, 0), (0, 0), (1, 0), (0, 0)]).reshape(64, 64)
    return _trial(kernel, [x], expected, [_union(128), plgpu.Barrier()])


def _rows_reversed(dtype: DTypeLike, run: int, repeat: int, is_shared: bool = False) -> Trial:
    """Each thread loads another's row, or zeros, and all but the last few store."""
    x, rows = (_integers(WARPGROUP, 8, dtype=np.int32) - 50).astype(dtype), WARPGROUP - 3
    sources = np.arange(8) // run * run + np.arange(8) % run // repeat
    expected = np.where(np.arange(WARPGROUP)[:, None] % 3 > 0, x[::-1, sources], x.dtype.type(0))[:rows]

    def kernel(block: ThreadBlock, inputs: Sequence[Ref], outputs: Refs, shared: Ref, barrier: Ref) -> None:
        if is_shared:
            plgpu.copy_gmem_to_smem(inputs[0], shared, barrier)
            plgpu.barrier_wait(barrier)
        lanes, source = block.rows(8), shared if is_shared else inputs[0]
        row, column = lanes.iota(0), lanes.iota(1)
        values = lanes.gather(source, (WARPGROUP - 1 - row) * 8 + column, row % 3 > 0, run, repeat)
        lanes.scatter(outputs["result"], row * 8 + column, row < rows, values, run)

    return _trial(kernel, [x], expected, [plgpu.SMEM(x.shape, x.dtype), plgpu.Barrier()])


TRIALS: dict[str, Callable[[], Trial]] = {
    **{f"box_is_matrix_{n}": functools.partial(_box_times_identity, n, (1, 0, 1, 0)) for n in (128, 64, 32)},
    "overhang_reads_zero": functools.partial(_box_times_identity, 128, (2, 2, 3, 64)),
    "negative_start_reads_zero": functools.partial(_box_times_identity, 128, (0, -1, -3, 0)),
    "left_operand_in_registers": functools.partial(_box_times_identity, 128, (0, 0, 0, 0), True),
    "matrix_is_box_and_stores_are_clipped": _matrix_stored_as_box,
    "boxes_are_tiles": _boxes_as_tiles,
    "squeezed_dimensions_fold": _folded_dimensions,
    "threads_access_vectors": functools.partial(_rows_reversed, jnp.bfloat16, 8, 1),
    "threads_access_elements": functools.partial(_rows_reversed, np.float32, 1, 1),
    "threads_repeat_signed_bytes": functools.partial(_rows_reversed, np.int8, 8, 2),
    "threads_widen_unsigned_bytes": functools.partial(_rows_reversed, np.uint8, 4, 1),
    "threads_read_shared_memory": functools.partial(_rows_reversed, np.float16, 4, 1, True),
}


def holds(name: str) -> bool:
    function, expected = TRIALS[name]()
    return np.array_equal(jax.jit(function)(), expected)
