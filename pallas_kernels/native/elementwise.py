"""Elementwise primitives on single vectors, with XLA's semantics."""

from collections.abc import Callable

import numpy as np

from pallas_kernels.native import halves, library
from pallas_kernels.native.ir import Builder, Vec, mangled, vector_type
from pallas_kernels.native.values import BF16, BOOL, F16, F32, F64, element_type, filled, is_float

Rule = Callable[..., Vec]  # (builder, dtype of the operands, *operands)

# The primitives that are one rounding instruction, and those whose result needs no rounding.
_ARITHMETIC = frozenset({"add", "add_any", "sub", "mul", "div", "sqrt", "fma"})
_EXACT = frozenset({"max", "min", "neg", "abs", "floor", "ceil"})


def convert(builder: Builder, x: Vec, source: np.dtype, target: np.dtype) -> Vec:
    element = element_type(target)
    if source == target:
        return x
    if source in (BF16, F16):
        return convert(builder, halves.widen(builder, x, source), F32, target)
    if target in (BF16, F16):
        single = _round_to_odd(builder, x) if source == F64 else convert(builder, x, source, F32)
        return halves.narrow(builder, single, target)
    if target == BOOL:
        return RULES["ne"](builder, source, x, filled(0, source, x.width))
    if is_float(source) and is_float(target):
        return builder.cast("fpext" if target == F64 else "fptrunc", x, element)
    if is_float(source):
        result = Vec("", element, x.width)
        name = f"llvm.fpto{'s' if target.kind == 'i' else 'u'}i.sat.{mangled(result)}.{mangled(x)}"
        return builder.pure(builder.call(name, result.type, x), element, x.width)
    if is_float(target):
        return builder.cast("sitofp" if source.kind == "i" else "uitofp", x, element)
    if source == BOOL or target.itemsize > source.itemsize:
        return builder.cast("sext" if source.kind == "i" else "zext", x, element)
    return x if target.itemsize == source.itemsize else builder.cast("trunc", x, element)


def _round_to_odd(builder: Builder, x: Vec) -> Vec:
    """f64 to f32 with a sticky last bit, so that rounding on to a half type amounts to rounding once."""
    single = builder.cast("fptrunc", x, "float")
    back = builder.cast("fpext", single, "double")
    grew = builder.binary("fcmp ogt", builder.intrinsic("fabs", back), builder.intrinsic("fabs", x))
    truncated = builder.binary(
        "sub", builder.cast("bitcast", single, "i32"), builder.cast("zext", grew, "i32")
    )
    sticky = builder.cast("zext", builder.binary("fcmp one", back, x), "i32")
    return builder.cast("bitcast", builder.binary("or", truncated, sticky), "float")


def _by_kind(floating: str, signed: str, unsigned: str | None = None) -> Rule:
    """An instruction, or an intrinsic if it starts with `@`, for each kind of dtype."""

    def rule(builder: Builder, dtype: np.dtype, *operands: Vec) -> Vec:
        name = floating if is_float(dtype) else signed if dtype.kind == "i" else unsigned or signed
        return (
            builder.intrinsic(name[1:], *operands)
            if name.startswith("@")
            else builder.binary(name, *operands)
        )

    return rule


def _divide(opcode: str) -> Rule:
    """Division or remainder. x86 traps on `x / 0` and `INT_MIN / -1`, where XLA gives -1 and INT_MIN."""

    def rule(builder: Builder, dtype: np.dtype, x: Vec, y: Vec) -> Vec:
        if is_float(dtype):
            return builder.binary("f" + opcode, x, y)
        signed = dtype.kind == "i"
        trap = zero = builder.binary("icmp eq", y, 0)
        if signed:
            lowest = builder.binary("icmp eq", x, int(np.iinfo(dtype).min))
            trap = builder.binary("or", zero, builder.binary("and", lowest, builder.binary("icmp eq", y, -1)))
        result = builder.binary(
            ("s" if signed else "u") + opcode, x, builder.select(trap, filled(1, dtype, x.width), y)
        )
        return builder.select(zero, filled(-1, dtype, x.width) if opcode == "div" else x, result)

    return rule


def _shift(opcode: str) -> Rule:
    """The rule for a shift. By the width or more, LLVM's is undefined and XLA's shifts every bit out."""

    def rule(builder: Builder, dtype: np.dtype, x: Vec, y: Vec) -> Vec:
        bits = 8 * dtype.itemsize
        beyond = builder.binary("ashr", x, bits - 1) if opcode == "ashr" else filled(0, dtype, x.width)
        return builder.select(builder.binary("icmp ult", y, bits), builder.binary(opcode, x, y), beyond)

    return rule


def _extreme(name: str) -> Rule:
    """Maximum or minimum. A NaN on either side wins, and -0 is less than 0."""

    def rule(builder: Builder, dtype: np.dtype, x: Vec, y: Vec) -> Vec:
        if not is_float(dtype):
            return builder.intrinsic(("s" if dtype.kind == "i" else "u") + name, x, y)
        if name == "max" and y == filled(0, dtype, y.width):  # A ReLU. LLVM's has one more instruction.
            return builder.select(builder.binary("fcmp ugt", x, y), x, y)
        return builder.intrinsic(name + "imum", x, y)

    return rule


def _multiply(builder: Builder, dtype: np.dtype, x: Vec, y: Vec) -> Vec:
    if not is_float(dtype):
        return builder.binary("mul", x, y)
    product = builder.binary("fmul", x, y)
    builder.factors[product] = x, y
    return product


def _add(opcode: str) -> Rule:
    """Addition or subtraction. It becomes an FMA with the first of its operands that is a product.

    LLVM would decide that by whatever else reads the product, and so differently in each kernel.
    """

    def rule(builder: Builder, dtype: np.dtype, x: Vec, y: Vec) -> Vec:
        if not is_float(dtype):
            return builder.binary(opcode, x, y)

        def signed(term: Vec) -> Vec:
            return _negate(builder, dtype, term) if opcode == "sub" else term

        if factors := builder.factors.get(x):
            return builder.intrinsic("fmuladd", *factors, signed(y))
        if factors := builder.factors.get(y):
            return builder.intrinsic("fmuladd", signed(factors[0]), factors[1], x)
        return builder.binary("f" + opcode, x, y)

    return rule


def rounded(builder: Builder, x: Vec) -> Vec:
    """The same value under another name, so that no FMA takes its factors. It takes no instruction."""
    if x not in builder.factors:
        return x
    builder.flushed.add(renamed := builder.cast("bitcast", x, x.element))
    return renamed


def _negate(builder: Builder, dtype: np.dtype, x: Vec) -> Vec:
    if is_float(dtype):
        return builder.pure(f"fneg {x}", x.element, x.width)
    return builder.binary("sub", filled(0, dtype, x.width), x)


def _absolute(builder: Builder, dtype: np.dtype, x: Vec) -> Vec:
    return (
        builder.intrinsic("fabs", x)
        if is_float(dtype)
        else RULES["max"](builder, dtype, x, _negate(builder, dtype, x))
    )


def _count_leading_zeros(builder: Builder, dtype: np.dtype, x: Vec) -> Vec:
    return builder.intrinsic("ctlz", x, Vec("false", "i1"))  # Zero is no poison.


def _from_library(name: str) -> Rule:
    return lambda builder, dtype, *operands: library.call(
        builder, name, *(_flushed(builder, dtype, x) for x in operands)
    )


def _flushed(builder: Builder, dtype: np.dtype, x: Vec) -> Vec:
    """Flushes subnormals to zero. The C library would tell one by its bits, and then multiply it as 0."""
    zero, least = (filled(value, dtype, x.width) for value in (0, np.finfo(dtype).tiny))
    is_subnormal = builder.binary("fcmp olt", builder.intrinsic("fabs", x), least)
    return builder.select(is_subnormal, builder.intrinsic("copysign", zero, x), x)


def bitcast(builder: Builder, x: Vec, target: np.dtype, width: int) -> Vec:
    element = element_type(target)
    return builder.pure(f"bitcast {x} to {vector_type(element, width)}", element, width)


# No fast-math flag is set, so an expression has the same bits in every kernel.
RULES: dict[str, Rule] = {
    "add": _add("add"),
    "add_any": _add("add"),
    "sub": _add("sub"),
    "mul": _multiply,
    "div": _divide("div"),
    "rem": _divide("rem"),
    "max": _extreme("max"),
    "min": _extreme("min"),
    "neg": _negate,
    "abs": _absolute,
    "eq": _by_kind("fcmp oeq", "icmp eq"),
    "ne": _by_kind("fcmp une", "icmp ne"),
    "lt": _by_kind("fcmp olt", "icmp slt", "icmp ult"),
    "le": _by_kind("fcmp ole", "icmp sle", "icmp ule"),
    "gt": _by_kind("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": _by_kind("fcmp oge", "icmp sge", "icmp uge"),
    "not": lambda builder, dtype, x: builder.binary("xor", x, filled(-1, dtype, x.width)),
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
    **{name: _by_kind(name, name) for name in ("and", "or", "xor")},
    **{name: _by_kind("@" + name, "@" + name) for name in ("sqrt", "floor", "ceil", "fma")},
    "clz": _count_leading_zeros,
    "population_count": _by_kind("@ctpop", "@ctpop"),
    **{name: _from_library(name) for name in library.FUNCTIONS},
}


def apply(builder: Builder, primitive: str, dtype: np.dtype, *operands: Vec) -> Vec:
    """Emits an elementwise primitive. Half types are computed in f32 and rounded back."""
    wide = F32 if dtype in (BF16, F16) else dtype
    result = RULES[primitive](builder, wide, *(convert(builder, x, dtype, wide) for x in operands))
    if primitive in _ARITHMETIC:  # XLA's threads flush its subnormals.
        builder.flushed.add(result)
    if dtype == BF16 and primitive in _EXACT:
        return halves.exact_bf16(builder, result)
    if dtype == BF16 and primitive in _ARITHMETIC:
        return halves.rounded_bf16(builder, result)
    return result if result.element == "i1" else convert(builder, result, wide, dtype)
