"""Writes the text of one LLVM function: SSA names, shared subexpressions, branches and loops."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from pallas_kernels.native.targets import Target

# Of a function with vectors. Without them LLVM would halve those of AVX-512.
ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'
_NAME = re.compile(r"%v\d+")


class Vec(NamedTuple):
    """An LLVM operand: a vector of `width` elements, or a scalar when `width` is 1."""

    name: str
    element: str
    width: int = 1

    @property
    def type(self) -> str:
        return vector_type(self.element, self.width)

    @property
    def is_constant(self) -> bool:
        return not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def vector_type(element: str, width: int) -> str:
    return element if width == 1 else f"<{width} x {element}>"


def mangled(vec: Vec) -> str:
    """The suffix that selects the overload of an intrinsic for the type of `vec`."""
    element = {"float": "f32", "double": "f64"}.get(vec.element, vec.element)
    return element if vec.width == 1 else f"v{vec.width}{element}"


def splat_constant(text: object, element: str, width: int = 1) -> Vec:
    return Vec(str(text) if width == 1 else f"splat ({element} {text})", element, width)


def vector_constant(texts: Sequence[object], element: str) -> Vec:
    if len(texts) == 1:
        return Vec(str(texts[0]), element)
    return Vec("<" + ", ".join(f"{element} {text}" for text in texts) + ">", element, len(texts))


Arm = Callable[[], Sequence[Vec]]


class _Loop(NamedTuple):
    """An open loop: the line after which its invariants go, and the scope that they then belong to."""

    line: int
    scope: list[Hashable]


class Builder:
    """The body of a function.

    `lanes` is the number of elements in each full vector. `has_f16_instructions` is whether `target` converts
    f16 by itself. `factors` has those of each product of floats, `widened` the f32s that some bf16s were cut
    from, and `subroutines` the module of each function that it calls. The f32s in `flushed` are no
    subnormals, or may be taken for zeros if they are.
    """

    def __init__(self, lanes: int, target: Target, has_f16_instructions: bool) -> None:
        self.lanes, self.target, self.has_f16_instructions = lanes, target, has_f16_instructions
        self.lines: list[str] = ["entry:"]
        self.globals: dict[str, str] = {}
        self.factors: dict[Vec, tuple[Vec, Vec]] = {}
        self.widened: dict[Vec, Vec] = {}
        self.flushed: set[Vec] = set()
        self.subroutines: dict[str, str] = {}
        self._block = "entry"
        self._ids = itertools.count()
        self._known: dict[Hashable, Vec] = {}
        self._scopes: list[list[Hashable]] = [[]]  # The keys that each has added to those known.
        self._loops: list[_Loop] = []
        self._depths: dict[str, int] = {}  # For each value, the loops round it.

    def fresh(self) -> int:
        return next(self._ids)

    def depth(self, vec: Vec) -> int:
        """The number of loops round the place where `vec` is computed."""
        return self._depths.get(vec.name, 0)

    def do(self, instruction: str) -> None:
        self.lines.append("  " + instruction)

    def effect(self, instruction: str, element: str, width: int = 1) -> Vec:
        """Emits an instruction whose result depends on memory."""
        result = self._value(element, width, len(self._loops))
        self.do(f"{result.name} = {instruction}")
        return result

    def at_entry(self, instruction: str, element: str) -> Vec:
        """Emits an instruction at the start of the function, where it dominates all."""
        name = f"%v{self.fresh()}"
        self.lines[0] += f"\n  {name} = {instruction}"
        return Vec(name, element)

    def pure(self, instruction: str, element: str, width: int = 1) -> Vec:
        """Emits an instruction, unless the same one already dominates this point. It must be safe anywhere.

        It goes before the outermost loop in which none of its operands changes. That spares LLVM its loop
        passes, which would take as long as all the rest.
        """
        if (known := self._known.get(instruction)) is not None:
            return known
        depth = max([self._depths.get(name, 0) for name in _NAME.findall(instruction)], default=0)
        if depth >= len(self._loops):
            result, scope = self.effect(instruction, element, width), self._scopes[-1]
        else:
            result, (line, scope) = self._value(element, width, depth), self._loops[depth]
            self.lines[line] += f"\n  {result.name} = {instruction}"
        self._known[instruction] = result
        scope.append(instruction)
        return result

    def once(self, key: Hashable, emit: Callable[[], Vec]) -> Vec:
        """What `emit` gives, unless that already dominates this point."""
        if (known := self._known.get(key)) is None:
            known = self._known[key] = emit()
            self._scopes[-1].append(key)
        return known

    def binary(self, opcode: str, x: Vec, y: Vec | int) -> Vec:
        other = splat_constant(y, x.element, x.width) if isinstance(y, int) else y
        element = "i1" if "cmp" in opcode else x.element
        return self.pure(f"{opcode} {x}, {other.name}", element, x.width)

    def cast(self, opcode: str, x: Vec, element: str) -> Vec:
        return self.pure(f"{opcode} {x} to {vector_type(element, x.width)}", element, x.width)

    def select(self, condition: Vec, yes: Vec, no: Vec) -> Vec:
        return self.pure(f"select {condition}, {yes}, {no}", yes.element, yes.width)

    def splat(self, scalar: Vec, width: int) -> Vec:
        if width == 1 or scalar.is_constant:
            return splat_constant(scalar.name, scalar.element, width)
        kind = vector_type(scalar.element, width)
        first = self.pure(f"insertelement {kind} poison, {scalar}, i32 0", scalar.element, width)
        return self.shuffle(first, None, [0] * width)

    def shuffle(self, x: Vec, y: Vec | None, lanes: Sequence[int]) -> Vec:
        """The given lanes of `x` followed by `y`. Lane -1 is left unspecified."""
        if x.width == 1:
            x = self.pure(f"bitcast {x} to <1 x {x.element}>", x.element)
            operands = f"<1 x {x.element}> {x.name}, <1 x {x.element}> poison"
        elif len(lanes) == 1:
            source = x if y is None or lanes[0] < x.width else y
            return self.pure(f"extractelement {source}, i32 {lanes[0] % x.width}", x.element)
        else:
            operands = f"{x}, {x.type} {y.name if y else 'poison'}"
        mask = vector_constant(["poison" if lane < 0 else lane for lane in lanes], "i32")
        return self.pure(f"shufflevector {operands}, {mask}", x.element, len(lanes))

    def call(self, function: str, result: str, *arguments: Vec) -> str:
        """Declares `function`, and returns the text of a call to it. `result` may start with a convention."""
        self.globals[function] = (
            f"declare {result} @{function}({', '.join(argument.type for argument in arguments)})"
        )
        return f"call {result} @{function}({', '.join(map(str, arguments))})"

    def intrinsic(self, name: str, *arguments: Vec) -> Vec:
        """Calls an intrinsic whose result has the type of its first argument."""
        x = arguments[0]
        return self.pure(self.call(f"llvm.{name}.{mangled(x)}", x.type, *arguments), x.element, x.width)

    def opaque(self, scalar: Vec) -> Vec:
        """The same value, which LLVM cannot fold. It takes no instruction."""
        return self.pure(f'call {scalar.type} asm "", "=r,0"({scalar}) nounwind memory(none)', scalar.element)

    def fence(self) -> None:
        """Emits a fence that no load or store crosses. It takes no instruction, and hides no value."""
        self.do('call void asm sideeffect "", ""() nounwind willreturn memory(inaccessiblemem: readwrite)')

    def fail_unless(self, condition: Vec, message: Callable[[], str]) -> None:
        """Returns the message from the function where `condition` is false, unless it was checked before."""
        if condition.name == "true" or (check := f"checked {condition}") in self._known:
            return
        self.once(check, lambda: condition)
        data = message().encode() + b"\0"
        name = f"message{hashlib.sha256(data).hexdigest()}"
        text = "\\" + data.hex("\\")
        self.globals[name] = f'@{name} = private constant [{len(data)} x i8] c"{text}"'
        self.return_unless(condition, Vec(f"@{name}", "ptr"))

    def return_unless(self, condition: Vec, error: Vec) -> None:
        good, bad = self._label(), self._label()
        self.do(f"br {condition}, label %{good}, label %{bad}")
        self._start(bad)
        self.do(f"ret {error}")
        self._start(good)

    def branch(self, condition: Vec, yes: Arm, no: Arm, *, likely: bool = False) -> list[Vec]:
        """Runs one of two arms, and returns what it gives."""
        labels, join = (self._label(), self._label()), self._label()
        weights = ', !prof !{!"branch_weights", i32 30, i32 1}' if likely else ""
        self.do(f"br {condition}, label %{labels[0]}, label %{labels[1]}{weights}")
        ends = []
        for label, arm in zip(labels, (yes, no), strict=True):
            self._start(label)
            with self._scope():
                ends.append((arm(), self._block))
            self.do(f"br label %{join}")
        self._start(join)
        (firsts, first_block), (seconds, second_block) = ends
        return [
            self.effect(
                f"phi {x.type} [{x.name}, %{first_block}], [{y.name}, %{second_block}]", x.element, x.width
            )
            for x, y in zip(firsts, seconds, strict=True)
        ]

    def loop(
        self,
        initial: Sequence[Vec],
        condition: Callable[[list[Vec]], Vec],
        body: Callable[[list[Vec]], Sequence[Vec]],
    ) -> list[Vec]:
        """A while loop whose state lives in phi nodes, and so in registers."""
        before, head, inside, after = self._block, self._label(), self._label(), self._label()
        self._loops.append(_Loop(len(self.lines) - 1, self._scopes[-1]))
        self.do(f"br label %{head}")
        self._start(head)
        state = [self._value(x.element, x.width, len(self._loops)) for x in initial]
        phis_at = len(self.lines) - 1
        self.do(f"br {condition(state)}, label %{inside}, label %{after}")
        self._start(inside)
        with self._scope():
            following = body(state)
        self.do(f"br label %{head}")
        self._loops.pop()
        phis = (
            f"\n  {phi.name} = phi {phi.type} [{first.name}, %{before}], [{then.name}, %{self._block}]"
            for phi, first, then in zip(state, initial, following, strict=True)
        )
        self.lines[phis_at] = self.lines[phis_at].replace(":", ":" + "".join(phis), 1)
        self._depths |= {phi.name: len(self._loops) for phi in state}
        self._start(after)
        return state

    def repeat(
        self, count: Vec | int, initial: Sequence[Vec], body: Callable[[Vec, list[Vec]], Sequence[Vec]]
    ) -> list[Vec]:
        """Runs `body(index, state)` `count` times, with a 64-bit index."""
        return self.loop(
            [Vec("0", "i64"), *initial],
            lambda state: self.binary("icmp slt", state[0], count),
            lambda state: [self.binary("add nsw", state[0], 1), *body(state[0], state[1:])],
        )[1:]

    def _value(self, element: str, width: int, depth: int) -> Vec:
        name = f"%v{self.fresh()}"
        self._depths[name] = depth
        return Vec(name, element, width)

    def _label(self) -> str:
        return f"b{self.fresh()}"

    def _start(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    @contextlib.contextmanager
    def _scope(self) -> Iterator[None]:
        """Forgets on exit what was computed inside, since it does not dominate what follows."""
        self._scopes.append([])
        yield
        for key in self._scopes.pop():
            del self._known[key]
