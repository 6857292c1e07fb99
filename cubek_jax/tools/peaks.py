"""What this machine can do at best, measured with two small Pallas kernels."""

import dataclasses
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels import native
from pallas_kernels.language import loops
from pallas_kernels.language.indices import Ref, int32
from pallas_kernels.support.compat import meshes

_PROGRAMS, _TRIPS, _ROW = 64, 1 << 16, 64


@dataclasses.dataclass(frozen=True)
class Peak:
    """On all cores: f32 FLOP/s from registers, and bytes/s read from an array larger than any cache."""

    flops: float
    bandwidth: float

    def __str__(self) -> str:
        return f"peaks of {self.flops / 1e9:.0f} GFLOP/s and {self.bandwidth / 1e9:.0f} GB/s"


@meshes.eagerly()
def peak() -> Peak:
    device = native.settings().target.device
    lanes = device.vector_bytes // 4
    width = lanes * device.registers * 3 // 4

    def multiply(x_ref: Ref, out_ref: Ref) -> None:
        factor = x_ref[0, 0]
        out_ref[...] = loops.loop(_TRIPS, lambda _, total: total * factor + factor, x_ref[0])

    def read(x_ref: Ref, out_ref: Ref) -> None:
        out_ref[...] = loops.loop(_TRIPS // 2, lambda i, total: total + x_ref[int32(i)], x_ref[0])

    def seconds(kernel: Callable[[Ref, Ref], None], rows: int, columns: int) -> float:
        x = jnp.full((_PROGRAMS, rows, columns), 0.5, np.float32)
        call = pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct((_PROGRAMS, columns), x.dtype),
            grid=(_PROGRAMS,),
            in_specs=[pl.BlockSpec((None, rows, columns), lambda i: (i, 0, 0))],
            out_specs=pl.BlockSpec((None, columns), lambda i: (i, 0)),
        )
        run = jax.jit(native.lower(call, x, semantics=["parallel"], cycles=_PROGRAMS * _TRIPS, trusted=True))
        return min(timeit.repeat(lambda: jax.block_until_ready(run(x)), number=1, repeat=12))

    flops = 2 * _PROGRAMS * _TRIPS * width / seconds(multiply, 1, width)
    return Peak(flops, 4 * _PROGRAMS * (_TRIPS // 2) * _ROW / seconds(read, _TRIPS // 2, _ROW))
