"""The pass of matmul and the convolutions. Each of its adjoints is the same pass, for another slot."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from cubek_jax.primitives import elementwise
from cubek_jax.primitives.base import Arrays, Pass, Tangents, Type
from cubek_jax.primitives.liberties import Liberties
from cubek_jax.primitives.reduction import ReductionPass
from cubek_jax.primitives.sharding import AddUp, Cuts, Names
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.problems import Array, Operands, Product, Quantized, Results
from pallas_kernels.problems.arrays import described, plain
from pallas_kernels.problems.epilogue import Epilogue, Output
from pallas_kernels.problems.precision import Precision
from pallas_kernels.problems.product import SLOTS, Factor, Form, Slot, factor_slots
from pallas_kernels.support.compat import traces

# For each op, the role of the pass that gives each slot.
ROLES: dict[str, dict[Slot, str]] = {
    "matmul": {"x": "lhs_grad", "w": "rhs_grad", "y": "forward"},
    "conv": {"x": "input_grad", "w": "weight_grad", "y": "forward"},
    "conv_transpose": {"x": "forward", "w": "weight_grad", "y": "input_grad"},
}


@dataclasses.dataclass(frozen=True)
class ProductPass(Pass):
    """Computes `slot` from the other two slots and any "bias". `Product` explains the other fields.

    Attributes:
      summed: for each instance axis, whether the result adds it up.
      dtype: the result's.
      blueprints: the forced ones, by role.
    """

    op: str
    form: Form
    slot: Slot
    summed: tuple[bool, ...]
    dtype: np.dtype
    epilogue: Epilogue | None = None
    saved: tuple[Output, ...] = ()
    precision: Precision = None
    backend: str | None = None
    blueprints: tuple[tuple[str, Blueprint], ...] = ()

    @property
    def name(self) -> str:
        return f"{self.op}_{ROLES[self.op][self.slot]}".removesuffix("_forward")

    @property
    def blueprint(self) -> Blueprint | None:
        return dict(self.blueprints).get(ROLES[self.op][self.slot])

    def problem(self, operands: Operands[Array]) -> Product:
        sizes = jnp.broadcast_shapes(*(operand.shape[: len(self.summed)] for operand in operands.values()))
        instances = [1 if is_summed else size for is_summed, size in zip(self.summed, sizes, strict=True)]
        slots: dict[str, Factor] = {
            **operands,
            self.slot: Array((*instances, *self._core_shape(operands)), self.dtype),
        }
        bias = plain(operands["bias"]) if "bias" in operands else None
        x, w, y = (slots[slot] for slot in SLOTS)
        # Winograd transforms the weights, which would build their floats.
        form = dataclasses.replace(self.form, algorithm="direct") if isinstance(w, Quantized) else self.form
        if not any(isinstance(operand, Quantized) for operand in operands.values()):
            form = dataclasses.replace(form, activations=None)
        return Product(form, self.slot, x, w, y, bias, self.epilogue, self.saved, self.precision)

    def _core_shape(self, operands: Operands[Array]) -> tuple[int, ...]:
        """The result's shape, without the instance axes."""
        form = self.form
        x, w, y = (
            operands[slot].shape[-form.rank :][form.order(slot)] if slot in operands else () for slot in SLOTS
        )
        if self.slot == "x":
            shape = (y[0], *(window.size for window in form.windows), w[-2] * form.groups)
        elif self.slot == "w":
            shape = (*(window.taps for window in form.windows), x[-1] // form.groups, y[-1])
        else:
            shape = (x[0], *(window.outputs for window in form.windows), w[-1])
        return shape[form.order(self.slot)]

    def allowing(self, liberties: Liberties) -> "ProductPass":
        form, is_free = self.form, self.backend in (None, "cpu") and not self.blueprints
        if is_free and liberties.algorithm == "winograd" and form.suits_winograd and form.groups == 1:
            form = dataclasses.replace(form, algorithm=liberties.algorithm)
        return dataclasses.replace(
            self, form=dataclasses.replace(form, activations=form.activations or liberties.activations)
        )

    def for_accelerators(self, operands: Arrays) -> Arrays:
        """Rounds a bf16 layer's cotangent to bf16. After an epilogue it is f32, which slows gradients."""
        (cotangent,) = (slot for slot, role in ROLES[self.op].items() if role == "forward")
        others = {self.dtype, *(x.dtype for name, x in operands.items() if name != cotangent)}
        if cotangent not in operands or self.precision or others != {np.dtype(jnp.bfloat16)}:
            return operands
        return {**operands, cotangent: plain(operands[cotangent]).astype(jnp.bfloat16)}

    def linear(self, dtype: np.dtype) -> "ProductPass":
        """The pass that gives just the sums, as `dtype`."""
        return dataclasses.replace(self, dtype=dtype, epilogue=None, saved=())

    def derivative(self, dtype: np.dtype) -> "ProductPass":
        """`linear`, for a tangent or a cotangent, which is never rounded."""
        return dataclasses.replace(self.linear(dtype), form=dataclasses.replace(self.form, activations=None))

    def with_derivatives(self, problem: Product) -> "ProductPass":
        """The pass that also saves what the derivative of each of its epilogues needs."""
        needed = [elementwise.saved_for(output, problem) for output in problem.outputs if output.epilogue]
        saved = {output.name: output for output in (*self.saved, *needed)}
        form = dataclasses.replace(self.form, activations=None) if needed else self.form  # For exact slopes.
        return dataclasses.replace(self, form=form, saved=tuple(saved.values()))

    def jvp(self, operands: Arrays, tangents: Tangents) -> tuple[Results, Tangents]:
        problem = self.problem(described(operands))
        results = self.with_derivatives(problem).bind(operands)
        linear = self.derivative(problem.finishing if self.epilogue else self.dtype)
        factors: Arrays = {slot: operands[slot] for slot in factor_slots(self.slot)}
        terms = [{**factors, slot: tangents[slot]} for slot in factors if slot in tangents]
        # The bias rides on the first term, so that its adjoint too is one of the kernels.
        first, *others = terms or [jax.tree.map(jnp.zeros_like, factors)]
        change = linear.bind({**first, "bias": tangents["bias"]} if "bias" in tangents else first)["result"]
        for term in others:
            change = change + linear.bind(term)["result"]
        change = Type.of(results["result"]).conform(change)
        return results, {
            output.name: elementwise.tangent(output, problem, results, change, self.backend)
            for output in problem.outputs
        }

    def transpose(self, name: str, like: Type, cotangent: jax.Array, known: Arrays) -> jax.Array:
        """The gradient of a factor or the bias, summed over the instance axes that it was broadcast on."""
        summed = tuple(size == 1 for size in like.aval.shape[: len(self.summed)])
        if name == "bias":
            rows = range(len(summed), cotangent.ndim - 1)
            adding = ReductionPass(
                "bias_grad", (*summed, *(True for _ in rows), False), like.aval.dtype, self.backend
            )
            return adding.bind({"source": cotangent})["result"].squeeze(rows)
        (slot,) = (slot for slot in SLOTS if slot == name)
        adjoint = dataclasses.replace(self.derivative(like.aval.dtype), slot=slot, summed=summed)
        arrays = {**known, self.slot: cotangent}
        return adjoint.bind({factor: arrays[factor] for factor in factor_slots(slot)})["result"]

    def batched(self, operands: Arrays, size: int) -> tuple[Pass, Arrays]:
        def whole(operand: jax.Array | Quantized[jax.Array]) -> jax.Array | Quantized[jax.Array]:
            """Broadcasts shared codes whose scales are mapped, since the factor as a whole then varies."""
            if not isinstance(operand, Quantized) or operand.scales.shape[0] == 1:
                return operand
            return dataclasses.replace(
                operand, codes=jnp.broadcast_to(operand.codes, (size, *operand.codes.shape[1:]))
            )

        mapped = dataclasses.replace(self, summed=(False, *self.summed))
        return mapped, {name: whole(operand) for name, operand in operands.items()}

    def cuts(self, operands: Operands[Array]) -> Cuts:
        axes, limits = self._axes(), {"group": self.form.groups}
        for name, operand in operands.items():
            if isinstance(operand, Quantized):
                for axis, cut in enumerate(map(str, axes[name])):
                    if (pieces := operand.quantization.pieces(operand.shape, axis)) != operand.shape[axis]:
                        limits[cut] = math.gcd(limits.get(cut, 0), pieces)
        return Cuts.of(self.problem(operands), axes, axes[self.slot], **limits)

    def _axes(self) -> dict[str, Names]:
        """The name of each axis that can be cut, for the three slots and the bias."""
        form, spatial = self.form, (None,) * len(self.form.windows)
        instances = tuple(f"instance{i}" for i in range(len(self.summed)))
        inputs, depth, outputs = ("in", "in", "out") if form.groups == 1 else ("group", None, "group")
        core = {
            "x": ("batch", *spatial, inputs),
            "w": (*spatial, depth, outputs),
            "y": ("batch", *spatial, outputs),
        }
        axes: dict[str, Names] = {slot: (*instances, *core[slot][form.order(slot)]) for slot in SLOTS}
        return axes | {"bias": (*instances, axes[self.slot][-1])}

    def on_shard(self, operands: Arrays, counts: Mapping[str, int], add_up: AddUp | None) -> Results:
        def narrowed(name: str) -> jax.Array | Quantized[jax.Array]:
            if not isinstance(operand := operands[name], Quantized):
                return operand
            columns = operand.quantization.columns // counts.get(str(self._axes()[name][-1]), 1)
            return dataclasses.replace(
                operand, quantization=dataclasses.replace(operand.quantization, columns=columns)
            )

        form = dataclasses.replace(self.form, groups=self.form.groups // counts.get("group", 1))
        local, shard = dataclasses.replace(self, form=form), {name: narrowed(name) for name in operands}
        if add_up is None:
            return local.bind(shard)
        problem, bias = local.problem(described(shard)), shard.pop("bias", None)
        sums = add_up(local.linear(problem.accumulator).bind(shard)["result"])
        with traces.own_settings():
            return problem.finish_whole(sums, None if bias is None else plain(bias))

    def sums(self, operands: Arrays, results: Results) -> tuple[jax.Array, Epilogue | None]:
        if not self.epilogue:
            return results["result"], None
        finishing = self.problem(described(operands)).finishing
        saving = dataclasses.replace(self, saved=(Output("sums", finishing),))
        return saving.bind(operands)["sums"], self.epilogue
