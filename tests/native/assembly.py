"""Reads the code that is generated for the current target."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.cpu.call import Launcher
from pallas_kernels.cpu.routines import BACKEND


@dataclasses.dataclass(frozen=True)
class _Recorder(Launcher):
    calls: list = dataclasses.field(default_factory=list)

    def __call__(self, call, inputs):
        self.calls.append(call)
        kernel = call.kernel
        shapes = {name: kernel.outputs[name].shape for name in kernel.results}
        shapes |= {placed.result: placed.size.value for placed in kernel.placed.values()}
        return {name: jnp.zeros(shape, kernel.outputs[name].dtype) for name, shape in shapes.items()}


def calls(plan):
    """The Pallas calls that a plan makes, in order."""
    recorder = _Recorder(native.settings())
    operands = jax.tree.map(lambda array: array.struct, plan.problem.operands)
    jax.eval_shape(lambda operands: BACKEND.launch(plan, operands, recorder), operands)
    return recorder.calls


def kernels(plan):
    return [call.compiled(native.settings()) for call in calls(plan)]


def whole_ir(kernel):
    return "\n".join([kernel.ir, *kernel.subroutines.values()])


def matmul_assembly(a, b, **options):
    (plan,) = ck.explain(functools.partial(ck.matmul, **options), a, b)
    return "\n".join(kernel.assembly() for kernel in kernels(plan))


def called(assembly):
    """The functions that x86-64 or aarch64 ELF code calls and does not define."""
    direct = re.findall(r"^\s+(?:callq|jmp|bl|b)\s+([A-Za-z_]\w*)", assembly, re.MULTILINE)
    indirect = re.findall(r"(\w+)@GOTPCREL", assembly)
    return {*direct, *indirect} - set(re.findall(r"^(\w+):", assembly, re.MULTILINE))
