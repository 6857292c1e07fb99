"""A product or a pool with the elementwise work round it: CubeK's virtual tensors."""

import dataclasses
import functools

from pallas_kernels.problems import dtypes
from pallas_kernels.problems.arrays import Array, Operands, Quantized
from pallas_kernels.problems.pool import Pool
from pallas_kernels.problems.product import FusedWork, Product
from pallas_kernels.problems.sweep import Sweep, offset_of


@dataclasses.dataclass(frozen=True)
class Fused:
    """A product or a pool, with its prologues and its epilogue.

    The operands of the prologue of "x" are "x.term0" and so on. The epilogue's start at "epilogue.term1".

    Attributes:
      core: the problem, as if all its operands and results were stored.
      heads: the prologues, by the operand that each computes as it is loaded.
      tail: the epilogue. The core's result is its first term, and is stored only if it says so.
      constants: the factors whose values are known while compiling.
      steady: those that are the same in every turn of a loop. The kernel that packs one may run before it.
      stacks: the quantized factors that lie somewhere in larger, flat codes and scales, with those. The
        offsets of "w" are the last operands, "w.codes.offset" and "w.scales.offset".
    """

    core: Product | Pool
    heads: tuple[tuple[str, Sweep], ...] = ()
    tail: Sweep | None = None
    constants: tuple[str, ...] = ()
    steady: tuple[str, ...] = ()
    stacks: tuple[tuple[str, Quantized[Array]], ...] = ()

    @property
    def operands(self) -> Operands[Array]:
        prologues = dict(self.heads)
        operands = {name: operand for name, operand in self.core.operands.items() if name not in prologues}
        for owner, sweep in (prologues | {"epilogue": self.tail} if self.tail else prologues).items():
            operands |= {f"{owner}.{name}": array for name, array in sweep.operands.items()}
        operands.pop("epilogue.term0", None)
        offsets = (offset_of(f"{name}.{part}") for name, _ in self.stacks for part in ("codes", "scales"))
        return operands | dict(self.stacks) | dict.fromkeys(offsets, Array((), dtypes.INT32))

    @property
    def results(self) -> dict[str, Array]:
        if not self.tail:
            return self.core.results
        others = {name: array for name, array in self.core.results.items() if name != "result"}
        return self.tail.results | others

    @functools.cached_property
    def as_planned(self) -> Product | Pool:
        """The core as it is planned: a product also gets a summary of its fused work, and its constants."""
        if not isinstance(self.core, Product):
            return self.core
        sweeps = [*self.heads, *([(self.core.slot, self.tail)] if self.tail else [])]
        fused_work = tuple(_work_on(*pair) for pair in sweeps)
        return dataclasses.replace(self.core, fused_work=fused_work, constants=self.constants + self.steady)


def _work_on(slot: str, sweep: Sweep) -> FusedWork:
    """Summarises a sweep. Its work is rounded down to a power of two, so that like layers share a search."""
    arrays, is_copy = sum(term.view.is_whole for term in sweep.terms), sweep.work == 1
    return FusedWork(
        slot, tuple(sorted(sweep.cuts)), arrays, 0 if is_copy else 1 << sweep.work.bit_length() - 1
    )
