"""Functions that kernels call. Each is a module of its own, which is compiled once for all of them."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from typing import NamedTuple

from pallas_kernels.native import values
from pallas_kernels.native.affine import Affine
from pallas_kernels.native.ir import ATTRIBUTES, Builder, Vec
from pallas_kernels.native.memory import Extent, Ref
from pallas_kernels.native.values import Value

Argument = Value | Ref | Vec  # A value is a scalar.
Passed = Affine | Vec
_HASH_DIGITS = 16
# This convention passes a dozen arguments in registers, and saves none.
_CONVENTION = "preserve_nonecc"


class Subroutine(NamedTuple):
    """A subroutine's name and IR. `used` numbers the scalars that it takes, of all in its arguments."""

    name: str
    ir: str
    used: list[int]


def call(
    builder: Builder,
    known: MutableMapping[Hashable, Subroutine],
    body: Callable[[Builder, list[Argument]], object],
    arguments: Sequence[Argument],
    may_fail: bool = False,
) -> None:
    """Calls what `body` writes, unless `known` has it for such arguments. No two refs may share an array."""
    numbers: dict[tuple[Passed, int], int] = {}

    def parameter(owner: int, scalar: Passed) -> Vec:
        name = f"%a{numbers.setdefault((scalar, owner), len(numbers))}"
        return Vec(name, "i64" if isinstance(scalar, Affine) else scalar.element)

    forms = [
        _with_scalars(argument, functools.partial(parameter, _owner(i, argument)))
        for i, argument in enumerate(arguments)
    ]
    key = builder.lanes, builder.target, *(form.dtype if isinstance(form, Value) else form for form in forms)
    passed = [scalar for scalar, _ in numbers]
    if key not in known:
        known[key] = _written(
            Builder(builder.lanes, builder.target, builder.has_f16_instructions), body, arguments, parameter
        )
    name, ir, used = known[key]
    builder.subroutines[name] = ir
    scalars = [
        each.emit(builder) if isinstance(each, Affine) else each for each in map(passed.__getitem__, used)
    ]
    result, token = _result(builder)
    returned = builder.effect(builder.call(name, f"{_CONVENTION} {result}", token, *scalars), result)
    error = builder.pure(f"extractvalue {returned}, 0", "ptr")
    if may_fail:
        builder.return_unless(builder.pure(f"icmp eq {error}, null", "i1"), error)


def _owner(number: int, argument: Argument) -> int:
    """The owner of an argument's parameters. All refs have one, so that they share parameters and work."""
    return -1 if isinstance(argument, Ref) else number


def _result(builder: Builder) -> tuple[str, Vec]:
    """A subroutine's return type: an error message or null, and a dummy vector that also goes in.

    LLVM clears the upper halves of x86's registers at each call and return without one, which is slow.
    """
    token = Vec("zeroinitializer", "float", builder.target.device.vector_bytes // 4)
    return f"{{ ptr, {token.type} }}", token


def _written(
    builder: Builder,
    body: Callable[[Builder, list[Argument]], object],
    arguments: Sequence[Argument],
    parameter: Callable[[int, Passed], Vec],
) -> Subroutine:
    parameters: dict[str, Vec] = {}

    def inside(owner: int, scalar: Passed) -> Passed:
        vec = parameter(owner, scalar)
        parameters[vec.name] = vec
        return Affine.unknown(vec) if isinstance(scalar, Affine) else vec

    def received(number: int, argument: Argument) -> Argument:
        argument = _with_scalars(argument, functools.partial(inside, _owner(number, argument)))
        if not isinstance(argument, Value) or argument.affine is None:
            return argument
        index = builder.cast("trunc", argument.affine.emit(builder), "i32")
        return Value(values.I32, (), [index], affine=argument.affine)

    body(builder, [received(*each) for each in enumerate(arguments)])
    builder.do("ret ptr null")
    result, token = _result(builder)
    text = re.sub(r"ret (ptr \S+)", rf"ret {result} {{ \1, {token} }}", "\n".join(builder.lines))
    used = sorted(set(map(int, re.findall(r"%a(\d+)", text))))
    signature = ", ".join(
        [token.type, *(str(parameters[f"%a{i}"]).replace("ptr ", "ptr noalias ") for i in used)]
    )
    definition = f"({signature}) {ATTRIBUTES} {{\n{text}\n}}"
    name = f"subroutine_{hashlib.sha256(definition.encode()).hexdigest()[:_HASH_DIGITS]}"
    return Subroutine(
        name,
        "\n".join([*builder.globals.values(), f"define {_CONVENTION} {result} @{name}{definition}"]),
        used,
    )


def _with_scalars(argument: Argument, change: Callable[..., Passed]) -> Argument:
    """The argument with `change` applied to each of its run-time scalars, always in the same order."""
    if isinstance(argument, Vec):
        return change(argument)  # type: ignore[return-value]
    if isinstance(argument, Value):
        if argument.affine is None:
            return Value(argument.dtype, (), [change(argument.parts[0])])  # type: ignore[list-item]
        return Value(argument.dtype, (), [], affine=change(argument.affine))  # type: ignore[arg-type]
    extents = [
        Extent._make(change(each) if isinstance(each, Affine) and each.terms else each for each in extent)
        for extent in argument.extents
    ]
    return dataclasses.replace(argument, extents=tuple(extents), pointer=change(argument.pointer))  # type: ignore[arg-type]
