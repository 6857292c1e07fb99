"""Direct convolution: the matmul's main loop, with a map from its axes to the windows.

`problems/contraction.py` writes that map, and the loop in `cpu/matmul/kernel.py` follows it:

    pass              m                      n                k
    forward           batch, positions       output channels  taps, input channels
    input gradient    batch, one phase       input channels   that phase's taps, output channels
    weight gradient   taps, input channels   output channels  batch, positions

- The left stage is a patch of the padded input, in which windows overlap. There is no im2col matrix.
- A strided input gradient is one dense sum for each stride phase, so no stuffed zero is multiplied.
- In a depthwise convolution n is the groups, so the left operand gives vectors too, where otherwise it gives
  scalars. Neighbouring taps share those vectors in registers.
"""

from pallas_kernels.cpu.matmul import routine as matmul
from pallas_kernels.cpu.matmul.blocking import contraction
from pallas_kernels.planning import tuning
from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import Cpu
from pallas_kernels.planning.plan import Plan
from pallas_kernels.problems import Product

# Where another algorithm was asked for, this one must save enough to be measured: 5 microseconds.
_CYCLES_WORTH_OVERRULING = 15_000


def _is_allowed(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    """Whether a convolution may run directly. A forced or tuned blueprint is for the named algorithm."""
    is_open = problem.form.algorithm == "direct" or not (blueprint or tuning.lookup(problem, device))
    return bool(problem.form.windows) and is_open


def is_dense(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    return _is_allowed(problem, blueprint, device) and not contraction(problem).shares_columns


def is_depthwise(problem: Product, blueprint: Blueprint | None, device: Cpu) -> bool:
    return _is_allowed(problem, blueprint, device) and contraction(problem).shares_columns


def plan(problem: Product, blueprint: Blueprint | None, device: Cpu) -> Plan:
    return matmul.plan(problem.by("direct"), blueprint, device)


def cost(problem: Product, plan: Plan, device: Cpu) -> float:
    margin = 0 if problem.form.algorithm == "direct" else _CYCLES_WORTH_OVERRULING
    return matmul.cost(problem, plan, device) + margin
