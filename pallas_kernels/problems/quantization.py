"""The stored form of a quantized operand, and its arithmetic in plain JAX, for kernels and for XLA alike.

Codes are packed along the last axis, the first in the lowest bits of its byte. Each row starts a new byte.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.problems.geometry import cdiv


class Kind(NamedTuple):
    """A two's-complement integer, or a float of a sign, an exponent and `mantissa` bits."""

    bits: int
    largest: float
    mantissa: int | None = None

    @property
    def lowest(self) -> float:
        return -self.largest - (self.mantissa is None)

    @property
    def least_exponent(self) -> int:
        """The exponent of the smallest normal float."""
        return 2 - 2 ** (self.bits - 2 - (self.mantissa or 0))


KINDS = {
    "int8": Kind(8, 127),
    "int4": Kind(4, 7),
    "int2": Kind(2, 1),
    "float8_e4m3fn": Kind(8, 448, mantissa=3),
    "float8_e5m2": Kind(8, 57344, mantissa=2),
    "float4_e2m1fn": Kind(4, 6, mantissa=1),
}


@dataclasses.dataclass(frozen=True)
class Quantization:
    """How an array is stored as codes and scales.

    One scale serves `block_size` elements along `axis` (counted from the end), or with None all.
    `columns` is the length of the last axis, and `dtype` that of the array that the codes stand for.
    """

    kind: str
    block_size: int | None
    axis: int
    columns: int
    dtype: np.dtype

    @property
    def bits(self) -> int:
        return KINDS[self.kind].bits

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def working_dtype(self) -> np.dtype:
        return self.dtype if self.dtype.itemsize >= 4 else np.dtype(np.float32)

    def pieces(self, shape: tuple[int, ...], axis: int) -> int:
        """The most equal parts, of whole bytes and blocks, that an axis of the array can be cut into."""
        byte = self.per_byte if axis == len(shape) - 1 else 1
        block = (self.block_size or 1) if axis == self.axis % len(shape) else 1
        unit = math.lcm(byte, block)
        return 1 if shape[axis] % unit else shape[axis] // unit

    def decode(self, top: jax.Array) -> jax.Array:
        """The numbers whose codes fill the highest bits of the int32s `top`. The bits below are ignored."""
        kind = KINDS[self.kind]
        if kind.mantissa is None:
            return (top >> np.int32(32 - kind.bits)).astype(self.working_dtype)
        code = (top >> np.int32(32 - kind.bits)) & np.int32(2 ** (kind.bits - 1) - 1)
        rebiased = (code << np.int32(23 - kind.mantissa)) + np.int32((126 + kind.least_exponent) << 23)
        # XLA flushes subnormal f32s to zero, so a subnormal code cannot pass through one.
        subnormal = code.astype(np.float32) * np.float32(2.0 ** (kind.least_exponent - kind.mantissa))
        size = jnp.where(code < 2**kind.mantissa, subnormal, lax.bitcast_convert_type(rebiased, np.float32))
        return jnp.where(top < 0, -size, size).astype(self.working_dtype)

    def scaled(self, numbers: jax.Array, scales: jax.Array) -> jax.Array:
        return (numbers * scales.astype(self.working_dtype)).astype(self.dtype)

    def encode(self, numbers: jax.Array) -> jax.Array:
        """Rounds each number to its nearest code, ties to even. The codes are not yet packed."""
        kind = KINDS[self.kind]
        numbers = jnp.clip(jnp.nan_to_num(numbers), kind.lowest, kind.largest)
        if kind.mantissa is None:
            return jnp.round(numbers).astype(np.int32) & (2**kind.bits - 1)
        exponent = jnp.frexp(jnp.maximum(abs(numbers), 2.0**kind.least_exponent))[1] - 1
        steps = jnp.round(jnp.ldexp(abs(numbers), kind.mantissa - exponent))
        codes = ((exponent - kind.least_exponent) << kind.mantissa) + steps.astype(np.int32)
        return codes | (numbers < 0).astype(np.int32) << (kind.bits - 1)

    def nearest(self, numbers: jax.Array) -> jax.Array:
        """Rounds to the nearest numbers that have a code."""
        kind = KINDS[self.kind]
        if kind.mantissa is None:
            return jnp.round(jnp.clip(numbers, kind.lowest, kind.largest))
        return self.decode(self.encode(numbers) << np.int32(32 - kind.bits))

    def pack(self, codes: jax.Array) -> jax.Array:
        size = cdiv(self.columns, self.per_byte)
        codes = jnp.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, size * self.per_byte - self.columns)])
        codes = codes.astype(np.uint8).reshape(*codes.shape[:-1], size, self.per_byte)
        return (codes << self._shifts(codes.ndim)).sum(-1, np.uint8)

    def unpack(self, values: jax.Array) -> jax.Array:
        codes = values[..., None] >> self._shifts(values.ndim + 1) & np.uint8(2**self.bits - 1)
        return codes.reshape(*values.shape[:-1], values.shape[-1] * self.per_byte)[..., : self.columns]

    def _shifts(self, rank: int) -> np.ndarray:
        """Where each code starts in its byte."""
        return np.array(range(0, 8, self.bits), np.uint8, ndmin=rank)

    def spread(self, scales: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """The scales, which have the array's rank, in a form that broadcasts to its `shape`."""
        if self.block_size is None:
            return scales
        return jnp.take(scales, jnp.arange(shape[self.axis]) // self.block_size, self.axis, mode="clip")

    def dequantize(self, values: jax.Array, scales: jax.Array) -> jax.Array:
        top = self.unpack(values).astype(np.int32) << np.int32(32 - self.bits)
        return self.scaled(self.decode(top), self.spread(scales, top.shape))
