"""Conversions between f32 and the bits of bf16 and f16. They round to nearest, ties to even.

Where the processor has no instruction for one, LLVM would call its own runtime library, which a Python
process does not have.
"""

import functools

import numpy as np

from pallas_kernels.native import machine_code
from pallas_kernels.native.ir import Builder, Vec, vector_type
from pallas_kernels.native.targets import Target
from pallas_kernels.native.values import BF16, F32, I32, filled

_F32_QUIET, _F32_INFINITY, _F32_MAGNITUDE = 0x0040_0000, 0x7F80_0000, 0x7FFF_FFFF
_F16_QUIET, _F16_INFINITY, _F16_MAGNITUDE, _F16_SIGN = 0x0200, 0x7C00, 0x7FFF, 0x8000
_F16_LEAST_NORMAL = 0x0400
_F16_SUBNORMAL_STEP = 2.0**-24
_F16_DROPPED = 23 - 10  # The bits of mantissa that f32 has beyond f16's.
_REBIAS = (127 - 15) << 23  # The difference of the exponents' biases, in f32's exponent field.

_ROUND_TRIP = """
define float @round_trip(float %x, ptr %from, ptr %to) {
  %narrow = fptrunc float %x to half
  store half %narrow, ptr %to
  %loaded = load half, ptr %from
  %wide = fpext half %loaded to float
  ret float %wide
}
"""


@functools.cache
def has_f16_instructions(target: Target) -> bool:
    """Whether the target converts f16. LLVM is asked: a name or a feature can imply F16C or rule it out."""
    return "__truncsfhf2" not in machine_code.assembly(_ROUND_TRIP, target)


def widen(builder: Builder, x: Vec, source: np.dtype) -> Vec:
    if source == BF16:
        return builder.widened.get(x) or builder.cast(
            "bitcast", builder.binary("shl", builder.cast("zext", x, "i32"), 16), "float"
        )
    if builder.has_f16_instructions:
        return builder.cast("fpext", builder.cast("bitcast", x, "half"), "float")
    return builder.cast("bitcast", _widen_f16(builder, builder.cast("zext", x, "i32")), "float")


def narrow(builder: Builder, x: Vec, target: np.dtype) -> Vec:
    if target == BF16:
        return _narrow_to_bf16(builder, x)
    if builder.has_f16_instructions:
        return builder.cast("bitcast", builder.cast("fptrunc", x, "half"), "i16")
    return builder.cast("trunc", _narrow_to_f16(builder, x), "i16")


def exact_bf16(builder: Builder, x: Vec) -> Vec:
    """The bits of f32s that are bf16s already. Work that goes on from them takes `x`, and moves no lane."""
    narrow = builder.cast("trunc", builder.binary("lshr", builder.cast("bitcast", x, "i32"), 16), "i16")
    builder.widened[narrow] = x
    return narrow


def rounded_bf16(builder: Builder, x: Vec) -> Vec:
    """Rounds the result of arithmetic on bf16s. Its NaNs have no low bits that could carry."""
    return _cut(builder, x, _carried(builder, builder.cast("bitcast", x, "i32"), 16))


def _narrow_to_bf16(builder: Builder, x: Vec) -> Vec:
    """NaNs go round the carry, which would turn some into infinities."""
    bits = builder.cast("bitcast", x, "i32")
    nan = builder.binary("or", bits, _F32_QUIET)
    return _cut(
        builder, x, builder.select(builder.binary("fcmp uno", x, x), nan, _carried(builder, bits, 16))
    )


def _cut(builder: Builder, x: Vec, carried: Vec) -> Vec:
    """`x` as bf16, from its bits with the carry. LLVM keeps only the form that is read, narrow or wide."""
    wide = builder.cast("bitcast", builder.binary("and", carried, -1 << 16), "float")
    if not (x in builder.flushed and x.width == 16 and builder.target.converts_to_bf16):
        return exact_bf16(builder, wide)
    name = "llvm.x86.avx512bf16.cvtneps2bf16.512"
    converted = builder.pure(builder.call(name, vector_type("bfloat", x.width), x), "bfloat", x.width)
    builder.widened[narrow := builder.cast("bitcast", converted, "i16")] = wide
    return narrow


def _carried(builder: Builder, bits: Vec, dropped: int) -> Vec:
    """Rounds to the bits above the low ones, ties to even. A carry rightly moves the exponent."""
    odd = builder.binary("and", builder.binary("lshr", bits, dropped), 1)
    return builder.binary("add", builder.binary("add", bits, (1 << dropped - 1) - 1), odd)


def _widen_f16(builder: Builder, bits: Vec) -> Vec:
    """Converts f16 bits to f32 bits. No step makes a subnormal f32, which XLA's threads flush to zero."""
    magnitude = builder.binary("and", bits, _F16_MAGNITUDE)
    shifted = builder.binary("shl", magnitude, _F16_DROPPED)
    scaled = builder.binary(
        "fmul", builder.cast("sitofp", magnitude, "float"), filled(_F16_SUBNORMAL_STEP, F32, bits.width)
    )
    wide = builder.select(
        builder.binary("icmp slt", magnitude, _F16_LEAST_NORMAL),
        builder.cast("bitcast", scaled, "i32"),
        builder.binary("add", shifted, _REBIAS),
    )
    wide = builder.select(
        builder.binary("icmp sge", magnitude, _F16_INFINITY),
        builder.binary("or", shifted, _F32_INFINITY),
        wide,
    )
    return builder.binary("or", wide, builder.binary("shl", builder.binary("and", bits, _F16_SIGN), 16))


def _narrow_to_f16(builder: Builder, x: Vec) -> Vec:
    bits = builder.cast("bitcast", x, "i32")
    magnitude = builder.binary("and", bits, _F32_MAGNITUDE)
    normal = _carried(builder, builder.binary("sub", magnitude, _REBIAS), _F16_DROPPED)
    normal = builder.binary("lshr", normal, _F16_DROPPED)
    normal = builder.intrinsic("smin", normal, filled(_F16_INFINITY, I32, x.width))
    # From 0.5 on, f32's steps are those of f16's subnormals, so the addition does the rounding.
    offset = filled(0.5, F32, x.width)
    raised = builder.binary("fadd", builder.cast("bitcast", magnitude, "float"), offset)
    subnormal = builder.binary(
        "sub", builder.cast("bitcast", raised, "i32"), builder.cast("bitcast", offset, "i32")
    )
    is_subnormal = builder.binary("icmp slt", magnitude, (_F16_LEAST_NORMAL << _F16_DROPPED) + _REBIAS)
    nan = builder.binary(
        "or", builder.binary("and", builder.binary("lshr", bits, _F16_DROPPED), _F16_MAGNITUDE), _F16_QUIET
    )
    half = builder.select(
        builder.binary("fcmp uno", x, x), nan, builder.select(is_subnormal, subnormal, normal)
    )
    return builder.binary("or", half, builder.binary("and", builder.binary("lshr", bits, 16), _F16_SIGN))
