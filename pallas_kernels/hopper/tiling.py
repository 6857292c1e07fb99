"""What follows from a tensor-core blueprint: the shape of a block, its buffers, and whether they fit."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np

from pallas_kernels.blueprint import Blueprint
from pallas_kernels.contraction import Contraction, Dim, axes_of, contraction
from pallas_kernels.device import Gpu
from pallas_kernels.errors import require
from pallas_kernels.geometry import round_up
from pallas_kernels.hopper import boxes, operands
from pallas_kernels.hopper.boxes import Side
from pallas_kernels.hopper.ending import Ending
from pallas_kernels.hopper.lanes import VECTOR_BYTES, WARPGROUP
from pallas_kernels.hopper.operands import Operand
from pallas_kernels.hopper.stages import SWIZZLES, Stage
from pallas_kernels.problems import Product

WGMMA_ROWS = 64
# More stages than this hide no more latency.
_MOST_SLOTS = 8
# Barriers and alignment.
_RESERVED_BYTES = 2048
# What a consumer needs beside its sums, and a producer that only starts copies or that gathers.
_SPARE_REGISTERS, _COPYING_REGISTERS, _GATHERING_REGISTERS = 40, 40, 120


def compute_dtype(problem: Product) -> np.dtype:
    """The dtype in shared memory. Tensor cores read f32 as tf32."""
    return jnp.promote_types(*(factor.dtype for factor in problem.factors))


@functools.lru_cache(maxsize=1024)
def matrices(problem: Product) -> Contraction:
    """The contraction with an axis of rows even if it has only one, and with n last in the result."""
    c = contraction(problem)
    out = (*(dim for dim in c.out if dim != c.plain(c.n)), c.plain(c.n))
    if c.m:
        return dataclasses.replace(c, out=out)
    row = Dim(1, (("row", 1),))
    return dataclasses.replace(c, sizes={"row": 1, **c.sizes}, lhs=(row, *c.lhs), out=(row, *out))


@dataclasses.dataclass(frozen=True)
class Tiling:
    problem: Product
    blueprint: Blueprint
    device: Gpu

    @property
    def c(self) -> Contraction:
        return matrices(self.problem)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return compute_dtype(self.problem)

    @functools.cached_property
    def ending(self) -> Ending:
        return Ending(self.problem, self.c, self.blueprint.split_k)

    @functools.cached_property
    def factors(self) -> tuple[Operand, Operand]:
        return operands.factors(self.problem, self.c)

    @functools.cached_property
    def k_major(self) -> tuple[bool, ...]:
        """Whether a row of each stage runs along K: as in the operand, but always for tf32."""
        owns = (self.c.m[-1], self.c.n)
        return tuple(
            self.dtype.itemsize > 2 or not x.ends_with(own) for x, own in zip(self.factors, owns, strict=True)
        )

    @functools.cached_property
    def swizzles(self) -> tuple[int, int]:
        """`wgmma` reads two stages with one swizzle, so one that is not given follows the other."""
        b = self.blueprint
        widths = [b.tile.k] + [b.tile.n] * (not self.k_major[1])
        fitting = [x for x in SWIZZLES if math.gcd(*widths) * self.dtype.itemsize % x == 0]
        require(
            bool(fitting), "a tile's k, and its n along a row, must span a swizzle of 32 bytes", tile=b.tile
        )
        rhs = b.rhs_swizzle or (b.lhs_swizzle if b.lhs_swizzle in fitting else fitting[0])
        lhs = b.lhs_swizzle or rhs
        require(
            rhs in fitting and (b.tile.k * self.dtype.itemsize % lhs == 0 or not self.k_major[0]),
            f"the rows of a {self.dtype} tile must be whole swizzles",
            tile=b.tile,
            lhs_swizzle=lhs,
            rhs_swizzle=rhs,
        )
        return lhs, rhs

    @functools.cached_property
    def n(self) -> Side:
        return Side((self.c.n,), (self.c.sizes[self.c.n],), (1,), 0, self.blueprint.block.n)

    @functools.cached_property
    def k(self) -> Side:
        """A phase has its own number of taps, so a block holds one."""

        def penalty(k: Side) -> float | None:
            if any(k.extents()[axis] > 1 for axis in self.c.phases):
                return None
            return max(self._stage(0, None, k).penalty, self._stage(1, self.n, k).penalty)

        tile = self.blueprint.tile.k
        return self._best(self.c.k, tile & -tile, self.blueprint.block.k, penalty)

    @functools.cached_property
    def m(self) -> Side:
        def penalty(m: Side) -> float | None:
            return self._stage(0, m, self.k).penalty if self._results(m)[0].box else None

        return self._best(self.c.m, WGMMA_ROWS, self.blueprint.block.m, penalty)

    def _best(
        self, axes: tuple[str, ...], atom: int, length: int, penalty: Callable[[Side], float | None]
    ) -> Side:
        """The box that wastes least, where a penalty of at least 1 weighs one that is slow to load."""
        best, least = None, math.inf
        for side in boxes.sides(axes, tuple(self.c.sizes[axis] for axis in axes), atom, length):
            if side.blocks < least and (weight := penalty(side)) and side.blocks * weight < least:
                best, least = side, side.blocks * weight
        require(best is not None, "no box of these axes suits TMA", axes=axes, elements=length)
        assert best
        return best

    def _padded(self, *sides: Side | None) -> dict[str, int]:
        sizes = {**self.c.sizes, "split": self.blueprint.split_k}
        return sizes | {axis: size for side in sides if side for axis, size in side.padded.items()}

    def _aligned(self, i: int) -> Operand:
        """A plain matrix whose rows TMA cannot address is padded first: a copy beats gathering it."""
        x = self.factors[i]
        *outer, last = x.dims
        is_plain = all(len(dim.terms) == 1 and dim == self.c.plain(dim.terms[0][0]) for dim in x.dims)
        if not is_plain or x.stored or x.dtype != self.dtype or x.ends_with(self.c.k[-1]) != self.k_major[i]:
            return x
        size = round_up(last.size, VECTOR_BYTES // x.dtype.itemsize)
        return dataclasses.replace(x, dims=(*outer, dataclasses.replace(last, size=size)))

    def _stage(self, i: int, own: Side | None, k: Side) -> Stage:
        """Before M is chosen, the stage is judged as if its rows were one."""
        b, operand, panel = self.blueprint, self._aligned(i), self.swizzles[i] // self.dtype.itemsize
        tile = (b.tile.m, b.tile.n)[i]
        if own is None:
            tile = 1 if self.k_major[i] else panel
            own = Side(self.c.m[-1:], (self.c.sizes[self.c.m[-1]],), (1,), 0, tile)
        rows, columns = (own, k) if self.k_major[i] else (k, own)
        # wgmma takes 64 rows of the left operand as one matrix, and two panels are not one.
        in_panels = i == 1 or self.k_major[i] or panel == WGMMA_ROWS
        limits = {axis: size for axis, size in zip(k.axes, k.sizes, strict=True) if k.padded[axis] > size}
        stage = Stage(
            operand,
            self.dtype,
            self.swizzles[i],
            rows,
            columns,
            self._padded(own, k),
            self.k_major[i],
            limits,
        )
        if operand.dtype != self.dtype or not boxes.ends_in_zeros(self.factors[i], k):
            return stage
        tile_rows = tile if self.k_major[i] else b.tile.k
        return stage.copied(tile_rows, tilewise=b.loading == "tilewise", in_panels=in_panels)

    @functools.cached_property
    def stages(self) -> tuple[Stage, Stage]:
        return self._stage(0, self.m, self.k), self._stage(1, self.n, self.k)

    @property
    def piece(self) -> int:
        """The columns of one `wgmma` call: the tile's, unless they lie in separate panels."""
        rhs = self.stages[1]
        return self.blueprint.tile.n if rhs.k_major or rhs.is_matrix else rhs.panel

    @functools.cached_property
    def stored(self) -> tuple[Dim, ...]:
        """The kernel's output. TMA needs whole vectors and strides, so it may be larger than the result."""
        unit = VECTOR_BYTES // min(dtype.itemsize for dtype in self.ending.dtypes)
        *outer, last = self.c.out
        dims = [dataclasses.replace(dim, size=round_up(dim.size, dim.slack + 1)) for dim in outer]
        splits = Dim(self.blueprint.split_k, (("split", 1),))
        return (splits, *dims, dataclasses.replace(last, size=round_up(last.size, unit)))

    def _results(self, m: Side, width: int = 16) -> list[Stage]:
        rows, columns = dataclasses.replace(m, length=WGMMA_ROWS), dataclasses.replace(self.n, length=width)
        return [
            Stage(
                Operand(self.stored, x), x, width * x.itemsize, rows, columns, self._padded(m, self.n)
            ).copied(WGMMA_ROWS)
            for x in self.ending.dtypes
        ]

    @functools.cached_property
    def results(self) -> list[Stage]:
        """The slabs of 64 rows through which each output leaves."""
        widest = SWIZZLES[0] // max(dtype.itemsize for dtype in self.ending.dtypes)
        return self._results(self.m, math.gcd(self.piece, widest))

    @property
    def consumers(self) -> int:
        return self.blueprint.stage.m * self.blueprint.stage.n

    @property
    def grid(self) -> tuple[int, ...]:
        """Splits, the axes of the batch, blocks along M, and blocks along N in every phase."""
        batch = [self.c.sizes[axis] for axis in self.c.batch]
        phases = math.prod(window.stride for window in self.c.phases.values())
        return self.blueprint.split_k, *batch, self.m.blocks, self.n.blocks * phases

    def shared_bytes(self, slots: int) -> int:
        leaving = 2 * self.consumers * sum(stage.nbytes for stage in self.results)
        return slots * sum(stage.nbytes for stage in self.stages) + leaving + _RESERVED_BYTES

    @functools.cached_property
    def slots(self) -> int:
        fitting = [n for n in range(2, _MOST_SLOTS + 1) if self.shared_bytes(n) <= self.device.shared_bytes]
        require(
            bool(fitting),
            "two stages of this blueprint exceed the shared memory of a block",
            bytes=self.shared_bytes(2),
            budget=self.device.shared_bytes,
            block=self.blueprint.block,
        )
        return fitting[-1]

    @functools.cached_property
    def registers(self) -> Mapping[str, int] | None:
        """What each role asks for, or None if the equal shares that the kernel starts with suffice."""
        own, warpgroups = self.blueprint.tile * self.blueprint.partition, self.consumers + 1
        needed = own.m * own.n // WARPGROUP + _SPARE_REGISTERS
        if self.swizzles[0] != self.swizzles[1]:
            needed += own.m * self.blueprint.tile.k // (2 * WARPGROUP)
        share = min(self.device.registers // WARPGROUP // warpgroups // 8 * 8, 248)
        producer = _COPYING_REGISTERS if all(stage.box for stage in self.stages) else _GATHERING_REGISTERS
        most = min(max((share * warpgroups - producer) // self.consumers // 8 * 8, share), 248)
        require(
            needed <= most,
            "the sums of this blueprint exceed the registers of a thread",
            registers=needed,
            budget=most,
            warpgroups=warpgroups,
        )
        return {"producer": producer, "consumer": most} if needed + 16 > share < most else None


def unsuited(problem: Product) -> str | None:
    """Why tensor cores cannot run the product, if they cannot."""
    c, dtype = matrices(problem), compute_dtype(problem)
    if not jnp.issubdtype(dtype, jnp.floating) or min(r.dtype.itemsize for r in problem.results) < 2:
        return "tensor cores are used for floats only"
    if dtype == np.float32 and "HIGHEST" in [precision.name for precision in problem.precision or ()]:
        return "tensor cores have no full f32"
    return "both operands vary along the result's channels" if c.n in axes_of(c.lhs) else None


def validated(problem: Product, b: Blueprint, device: Gpu) -> Tiling:
    require(not (why := unsuited(problem)), f"{why}; use Blueprint.unit()", tile=b.tile)
    require(
        b.tile.m % WGMMA_ROWS == 0
        and b.tile.n % 16 == 0
        and max(dataclasses.astuple(b.tile)) <= boxes.LONGEST,
        "a tile's m must be 1 (the unit routine) or a multiple of 64, its n one of 16, and no side above 256",
        tile=b.tile,
    )
    require(b.stage.k == 1, "warpgroups do not share a sum: use partition.k or split_k", stage=b.stage)
    require(b.stage.m * b.stage.n <= 7, "a block holds 8 warpgroups, and one of them loads", stage=b.stage)
    knobs = {name: getattr(b, name) for name in ("lhs_order", "rhs_order", "unroll", "bias_first")}
    require(not any(knobs.values()), "these belong to the unit routine and to the CPU", **knobs)
    swizzles = {"lhs_swizzle": b.lhs_swizzle, "rhs_swizzle": b.rhs_swizzle}
    require(0 not in swizzles.values(), "Mosaic GPU has no wgmma without a swizzle", **swizzles)
    t = Tiling(problem, b, device)
    require(
        t.swizzles[0] == t.swizzles[1] or t.dtype.itemsize == 2,
        "two swizzles need the left operand in registers, which Mosaic GPU has for 16-bit types only",
        **swizzles,
    )
    require(
        b.loading != "tilewise" or any(stage.box for stage in t.stages),
        "tilewise loading needs an operand that TMA can copy, but both are gathered",
        loading=b.loading,
    )
    require(math.prod(t.grid) < 2**30, "the grid is counted in int32", grid=t.grid)
    _ = t.registers, t.slots
    return t
