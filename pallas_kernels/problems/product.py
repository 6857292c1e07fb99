"""Matmul, and every pass of a convolution, as one product."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.arrays import Array, Operands, Quantized, Results, Shaped
from pallas_kernels.problems.epilogue import Epilogue, Output
from pallas_kernels.problems.geometry import Window
from pallas_kernels.problems.precision import Precision, parts
from pallas_kernels.problems.quantization import KINDS

Slot = Literal["x", "w", "y"]
SLOTS: tuple[Slot, ...] = ("x", "w", "y")
Factor = Array | Quantized[Array]


def factor_slots(slot: Slot) -> list[Slot]:
    """The two slots that `slot` is computed from."""
    return [other for other in SLOTS if other != slot]


@dataclasses.dataclass(frozen=True)
class Form:
    """How `y` follows from `x` and `w`. A matmul is a convolution with no spatial axis.

    After any number of instance axes, on which a size of 1 broadcasts:
      x is `[batch, *inputs, in]`, w is `[*taps, in / groups, out]` and y is `[batch, *outputs, out]`.
    A matmul may store `x` or `w` with these two axes exchanged. `algorithm` is one that the user allows,
    and `activations` the dtype to which floats may be rounded where they meet integer codes.
    """

    windows: tuple[Window, ...] = ()
    groups: int = 1
    transpose_x: bool = False
    transpose_w: bool = False
    algorithm: str = "direct"
    activations: str | None = None

    @property
    def rank(self) -> int:
        """The number of axes after the instance axes."""
        return len(self.windows) + 2

    @property
    def suits_winograd(self) -> bool:
        return [(window.taps, window.stride, window.dilation) for window in self.windows] == [(3, 1, 1)] * 2

    def takes_quantized(self, slot: str, operand: Quantized[Shaped]) -> bool:
        """Whether the operand may be quantized.

        In a convolution only the weights may, unless a byte or a block would lie across two taps or groups.
        """
        if not self.windows:
            return True
        stored, counts, outputs = operand.quantization, operand.scales.shape, operand.shape[-1] // self.groups
        block = stored.block_size if stored.block_size and counts[stored.axis] > 1 else 1
        units = stored.per_byte, block if stored.axis == -1 else 1
        has_whole_groups = self.groups == 1 or outputs == 1 or not any(outputs % unit for unit in units)
        return slot == "w" and has_whole_groups and (block == 1 or not -self.rank <= stored.axis < -2)

    def transposed(self, slot: str) -> "Form":
        """The same form with `slot`, which is `x` or `w`, stored transposed."""
        x, w = self.transpose_x != (slot == "x"), self.transpose_w != (slot == "w")
        return dataclasses.replace(self, transpose_x=x, transpose_w=w)

    def order(self, slot: Slot) -> slice:
        """The slice that puts the axes of `slot` from the order above into the stored one, and back."""
        is_transposed = {"x": self.transpose_x, "w": self.transpose_w, "y": False}[slot]
        return slice(None, None, -1 if is_transposed else 1)


class FusedWork(NamedTuple):
    """What a plan must know of the elementwise work that is fused to the array in one slot.

    Attributes:
      cuts: those of the work's views. The axes on either side of one stay apart.
      arrays: how many arrays of the slot's size it reads.
      work: its vector instructions, which are none if it only reads a view.
    """

    slot: str
    cuts: tuple[int, ...]
    arrays: int
    work: int


@dataclasses.dataclass(frozen=True)
class Product:
    """One of `x`, `w` and `y` from the other two: the forward pass of a form, or one of its two adjoints.

    Attributes:
      slot: the one that is computed. An instance axis on which it has size 1 is summed.
      bias: `[*instances, channels]`, added to the sums.
      epilogue: applied after the bias.
      saved: further results of the same sums, for derivatives.
      multiplies_padding: whether no tap may be skipped for reading padding, since a zero times an infinity
        is a NaN.
      fused_work, constants: what a `Fused` problem adds to it.
    """

    form: Form
    slot: Slot
    x: Factor
    w: Factor
    y: Factor
    bias: Array | None = None
    epilogue: Epilogue | None = None
    saved: tuple[Output, ...] = ()
    precision: Precision = None
    multiplies_padding: bool = False
    fused_work: tuple[FusedWork, ...] = ()
    constants: tuple[str, ...] = ()

    def work_on(self, name: str) -> FusedWork | None:
        return next((work for work in self.fused_work if work.slot == name), None)

    def by(self, algorithm: str) -> "Product":
        return dataclasses.replace(self, form=dataclasses.replace(self.form, algorithm=algorithm))

    def array(self, slot: Slot) -> Array:
        """The array in `slot`, or the one that its codes stand for."""
        return Array.like(getattr(self, slot))

    @property
    def factors(self) -> list[Array]:
        return list(map(self.array, factor_slots(self.slot)))

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(operand, Quantized) for operand in self.operands.values())

    @property
    def operands(self) -> Operands[Array]:
        factors: dict[str, Factor] = {slot: getattr(self, slot) for slot in factor_slots(self.slot)}
        return factors | {"bias": self.bias} if self.bias else factors

    @property
    def result(self) -> Array:
        return self.array(self.slot)

    @property
    def outputs(self) -> tuple[Output, ...]:
        return Output("result", self.result.dtype, self.epilogue), *self.saved

    @property
    def results(self) -> dict[str, Array]:
        return {output.name: Array(self.result.shape, output.dtype) for output in self.outputs}

    @property
    def products(self) -> int:
        """The number of multiplications, including those by padding."""
        shapes = [self.array(slot).shape for slot in SLOTS]
        instances = math.prod(map(max, *(shape[: -self.form.rank] for shape in shapes)))
        _, w, y = (shape[-self.form.rank :] for shape in shapes)
        return instances * math.prod(w) * math.prod(y[:-1])

    @property
    def is_weight_gradient(self) -> bool:
        """Whether it computes `w`, or is lax's form of that: one matrix, summed along both first axes."""
        is_one_matrix = not self.form.windows and math.prod(self.y.shape[:-2]) == 1
        sums_rows = self.slot == "y" and self.form.transpose_x and not self.form.transpose_w
        return self.slot == "w" or (is_one_matrix and sums_rows)

    @functools.cached_property
    def accumulator(self) -> np.dtype:
        """The dtype of the sums. Integer factors are summed as integers, whatever the bias and the result."""
        summed = dtypes.accumulator(*(factor.dtype for factor in self.factors))
        return self.finishing if dtypes.is_inexact(summed) else summed

    @functools.cached_property
    def parts(self) -> int:
        """The bf16s that a matrix unit may take for each element of the factors, or 0 if it may not.

        One errs less than the byte that an activation may be rounded to.
        """
        kinds = [KINDS[x.quantization.kind] for x in self.operands.values() if isinstance(x, Quantized)]
        factors = [factor.dtype for factor in self.factors]
        has_integers = [kind.mantissa for kind in kinds] == [None] and all(map(dtypes.is_float, factors))
        may_round = self.form.activations and has_integers
        return parts(self.precision, [dtypes.BFLOAT16] if may_round else factors, self.accumulator)

    @functools.cached_property
    def finishing(self) -> np.dtype:
        """The dtype that the bias is added in, and that the epilogue sees."""
        dtype = dtypes.accumulator(*(array.dtype for array in (*self.factors, self.bias) if array))
        widens = self.result.dtype.itemsize > dtype.itemsize and self.result.dtype.kind == dtype.kind
        return self.result.dtype if widens else dtype

    def unfinished(self) -> "Product":
        """The product whose one result is this one's sums, with the bias."""
        sums: dict[str, Array] = {self.slot: Array(self.result.shape, self.finishing)}
        return dataclasses.replace(self, epilogue=None, saved=(), **sums)  # type: ignore[arg-type]

    def finish(
        self,
        sums: jax.Array,
        bias: jax.Array | None = None,
        apply: Callable[[Output, jax.Array], jax.Array] = Output.of,
    ) -> Results:
        """The results from a tile of sums, and any bias that they do not hold yet."""
        sums = sums.astype(self.finishing)
        if bias is not None:
            sums += bias.astype(self.finishing)
        return {output.name: apply(output, sums) for output in self.outputs}

    def finish_whole(self, sums: jax.Array, bias: jax.Array | None = None) -> Results:
        """`finish`, on whole arrays."""
        by_channel = None if bias is None else jnp.expand_dims(bias, range(-self.form.rank, -1))
        return self.finish(jnp.broadcast_to(sums, self.result.shape), by_channel)
