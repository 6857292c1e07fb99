"""`max_unpool` and its adjoint on CPU. One program owns an image's block of channels, so nothing races."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels import scalars as s
from pallas_kernels.cpu.call import Call
from pallas_kernels.device import CACHE_LINE, Cpu
from pallas_kernels.geometry import cdiv
from pallas_kernels.problems import Array, Unpool
from pallas_kernels.scalars import Scalar


def _width(problem: Unpool) -> int:
    return min(problem.indices.shape[-1], CACHE_LINE // problem.source.dtype.itemsize)


def grid(problem: Unpool) -> tuple[int, int]:
    return math.prod(problem.indices.shape[:-2]), cdiv(problem.indices.shape[-1], _width(problem))


def call(name: str, problem: Unpool, device: Cpu) -> Call:
    (count, channels), width = problem.indices.shape[-2:], _width(problem)

    def blocked(array: Array) -> tuple[Array, pl.BlockSpec]:
        view = Array((math.prod(array.shape[:-2]), *array.shape[-2:]), array.dtype)
        return view, pl.BlockSpec((None, array.shape[-2], width), lambda b, c: (b, 0, c))

    def kernel(source_ref: Any, indices_ref: Any, out_ref: Any, owners_ref: Any) -> None:
        here = s.minimum(s.sub(channels, s.mul(pl.program_id(1), width)), width)

        def clear(row: Scalar) -> None:
            out_ref[s.int32(row), :] = jnp.zeros(width, out_ref.dtype)

        def for_each_index(action: Any) -> None:
            def element(row: Any, channel: Any) -> None:
                place = indices_ref[row, channel]
                s.when((place >= 0) & (place < problem.places), lambda: action(row, place, channel))

            s.each(count, lambda row: s.each(here, lambda channel: element(s.int32(row), s.int32(channel))))

        def scatter(row: Any, place: Any, channel: Any) -> None:
            out_ref[place, channel] = source_ref[row, channel]

        def claim(row: Any, place: Any, channel: Any) -> None:
            owners_ref[place, channel] = row

        def gather(row: Any, place: Any, channel: Any) -> None:
            value = source_ref[place, channel]
            out_ref[row, channel] = jnp.where(owners_ref[place, channel] == row, value, jnp.zeros_like(value))

        s.each(out_ref.shape[0], clear)
        for action in (claim, gather) if problem.is_adjoint else (scatter,):
            for_each_index(action)

    return Call(
        name,
        kernel,
        grid=grid(problem),
        semantics=["parallel"] * 2,
        inputs=list(map(blocked, problem.operands)),
        outputs=list(map(blocked, problem.results)),
        scratch=[Array((problem.places if problem.is_adjoint else 1, width), np.dtype(np.int32))],
        lanes=device.vector_bytes // 4,
    )
