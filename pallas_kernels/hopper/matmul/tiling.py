"""What follows from a tensor-core blueprint: the shape of a block, its buffers, and whether they fit."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.errors import SetupError, require
from pallas_kernels.hopper.lanes import VECTOR_BYTES, WARPGROUP
from pallas_kernels.hopper.matmul import boxes
from pallas_kernels.hopper.matmul.boxes import Arrangement, Side
from pallas_kernels.hopper.matmul.codes import Codes
from pallas_kernels.hopper.matmul.ending import Ending
from pallas_kernels.hopper.matmul.operands import is_plain
from pallas_kernels.hopper.matmul.stages import SWIZZLES, TILE_ROWS, Stage, as_stored
from pallas_kernels.hopper.pipeline import PRODUCER_REGISTERS
from pallas_kernels.planning.blueprint import Blueprint, Size
from pallas_kernels.planning.device import Gpu
from pallas_kernels.problems import Product, dtypes
from pallas_kernels.problems.contraction import Access, Contraction, Dim, contract
from pallas_kernels.problems.geometry import round_up

# A `wgmma` has this many rows, and the kernel gives it columns in multiples of the second.
WGMMA_ROWS, WGMMA_COLUMNS = 64, 16
# With a shorter sum or side than these, a tile would be almost all padding.
_SHORTEST_SUM, _SHORTEST_SIDE = 8, 16
# A block has 8 warpgroups at most, and one of them loads.
_MOST_CONSUMERS = 7
# `setmaxnreg` gives registers out in eights, up to this many.
_REGISTER_UNIT, _MOST_REGISTERS = 8, 248
# More stages than this hide no more latency.
_MOST_SLOTS = 8
# Mosaic GPU rounds each buffer in shared memory up to this many bytes, and puts the barriers after them.
_BUFFER_UNIT, _BARRIER_BYTES = 1024, 8
_SPARE_REGISTERS = 40  # What a consumer needs beside its sums.
_OPERAND_REGISTERS = 26  # What ptxas wants beside the sums of one `wgmma`.
# A guess at how much slower a box is that needs a copy by XLA, or a `wgmma` for each panel.
_PENALTY = 1.25


class _NoBox(SetupError):
    pass


def compute_dtype(problem: Product) -> np.dtype:
    """The dtype in shared memory. Tensor cores read f32 as tf32."""
    return jnp.promote_types(*(factor.dtype for factor in problem.factors))


@functools.lru_cache(maxsize=1024)
def matrices(problem: Product, pads_sum: bool = False) -> Contraction:
    """The contraction with an axis of rows even if it has only one, and with n last in the result."""
    axes = contract(problem)
    # Each phase takes only its own taps, so its shift never leaves the weights.
    taps = (dim._replace(slack=0) if dim.axis in axes.phases else dim for dim in axes.rhs.dims)
    axes = dataclasses.replace(axes, rhs=dataclasses.replace(axes.rhs, dims=tuple(taps)))
    if pads_sum:
        lhs, rhs = (
            dataclasses.replace(view, dims=(*view.dims, Dim(1, (("pad", 1),))))
            for view in (axes.lhs, axes.rhs)
        )
        axes = dataclasses.replace(axes, sizes={**axes.sizes, "pad": 1}, lhs=lhs, rhs=rhs)
    columns = axes.plain(axes.n)
    out = dataclasses.replace(axes.out, dims=(*(dim for dim in axes.out.dims if dim != columns), columns))
    if axes.m:
        return dataclasses.replace(axes, out=out)
    row = Dim(1, (("row", 1),))
    return dataclasses.replace(
        axes, sizes={"row": 1, **axes.sizes}, lhs=axes.lhs.led_by(row), out=out.led_by(row)
    )


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A blueprint laid over a product. `pads_sum` adds a K axis of size 1, where no other box suits TMA."""

    problem: Product
    blueprint: Blueprint
    device: Gpu
    pads_sum: bool = False

    @property
    def contraction(self) -> Contraction:
        return matrices(self.problem, self.pads_sum)

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return compute_dtype(self.problem)

    @functools.cached_property
    def ending(self) -> Ending:
        return Ending(self.problem, self.contraction, self.blueprint.split_k)

    @property
    def factors(self) -> tuple[Access, Access]:
        return self.contraction.lhs, self.contraction.rhs

    @functools.cached_property
    def k_major(self) -> tuple[bool, ...]:
        """Whether a row of each stage runs along K: as in the operand, but always for tf32."""
        pairs = zip(self.factors, (self.contraction.m[-1], self.contraction.n), strict=True)
        return tuple(self.dtype.itemsize > 2 or not is_plain(view.dims[-1], own) for view, own in pairs)

    @functools.cached_property
    def swizzles(self) -> tuple[int, int]:
        """The left and right swizzles. An unset one follows the other, as `wgmma` reads both with one."""
        blueprint = self.blueprint
        width = blueprint.tile.k if self.k_major[1] else math.gcd(blueprint.tile.k, blueprint.tile.n)
        fitting = [swizzle for swizzle in SWIZZLES if width * self.dtype.itemsize % swizzle == 0]
        require(
            bool(fitting),
            "a tile's k, and its n along a row, must span a swizzle of 32 bytes",
            tile=blueprint.tile,
        )
        rhs = blueprint.rhs_swizzle or (
            blueprint.lhs_swizzle if blueprint.lhs_swizzle in fitting else fitting[0]
        )
        lhs = blueprint.lhs_swizzle or rhs
        require(
            rhs in fitting and (blueprint.tile.k * self.dtype.itemsize % lhs == 0 or not self.k_major[0]),
            f"the rows of a {self.dtype} tile must be whole swizzles",
            tile=blueprint.tile,
            lhs_swizzle=lhs,
            rhs_swizzle=rhs,
        )
        return lhs, rhs

    @functools.cached_property
    def n(self) -> Side:
        n, blueprint = self.contraction.n, self.blueprint
        return Side((n,), (self.contraction.sizes[n],), (1,), 0, blueprint.block.n, blueprint.tile.n)

    @functools.cached_property
    def k(self) -> Side:
        """The best box along K, judged by M's last axis alone.

        Each stride phase has its own number of taps, so a block holds one tap.
        """
        axes, tile, length = self.contraction, self.blueprint.tile.k, 1 if self.k_major[0] else WGMMA_ROWS
        m = Side(axes.m[-1:], (axes.sizes[axes.m[-1]],), (1,), 0, length, length)

        def penalty(k: Side) -> float:
            if any(k.extents()[axis] > 1 for axis in axes.phases):
                return math.inf
            return max(self._penalty(0, m, k), self._penalty(1, self.n, k))

        atom = TILE_ROWS if self._is_left_in_tiles else tile & -tile
        return self._best(axes.k, atom, self.blueprint.block.k, tile, penalty)

    @functools.cached_property
    def m(self) -> Side:
        def penalty(m: Side) -> float:
            return self._penalty(0, m, self.k) if all(self._results(m).values()) else math.inf

        return self._best(
            self.contraction.m, WGMMA_ROWS, self.blueprint.block.m, self.blueprint.tile.m, penalty
        )

    def _best(
        self, axes: tuple[str, ...], atom: int, length: int, tile: int, penalty: Callable[[Side], float]
    ) -> Side:
        """The box that wastes least, where a penalty of at least 1 weighs one that is slow to load."""
        best, least = None, math.inf
        for side in boxes.sides(
            axes, tuple(self.contraction.sizes[axis] for axis in axes), atom, length, tile
        ):
            if side.blocks < least and (weighed := side.blocks * penalty(side)) < least:
                best, least = side, weighed
        if best is None:
            raise _NoBox(f"no box of {length} elements along {axes} suits TMA")
        return best

    def padded(self, *sides: Side) -> dict[str, int]:
        """How far each axis runs, with the overhang of these sides."""
        sizes = {**self.contraction.sizes, "split": self.blueprint.split_k}
        return sizes | {axis: size for side in sides for axis, size in side.padded.items()}

    @property
    def _is_left_in_tiles(self) -> bool:
        """Whether the left stage is copied by tiles: `wgmma` needs 64 rows as one matrix, not two panels."""
        return not self.k_major[0] and self.swizzles[0] < WGMMA_ROWS * self.dtype.itemsize

    def _penalty(self, i: int, own: Side, k: Side) -> float:
        if not isinstance(stage := self._stage(i, own, k), Stage):
            return 1 if stage else math.inf
        in_pieces = stage.in_panels and not self.k_major[i] and stage.columns.length > stage.panel
        return _PENALTY if in_pieces or stage.array.view != stage.array.source else 1

    def _stage(self, i: int, own: Side, k: Side) -> Stage | Codes | None:
        view, swizzle, padded = self.factors[i], self.swizzles[i], self.padded(own, k)
        if view.stored:
            operand = getattr(self.problem, view.name)
            length = own.length // (self.blueprint.stage.m, self.blueprint.stage.n)[i]
            kinds = operand.codes.dtype, operand.scales.dtype
            return Codes(view, kinds, self.dtype, swizzle, own, k, self.k_major[i], length)
        rows, columns = as_stored(self.k_major[i], own, k)
        # Only its last axis is wide in a copy of the columns.
        array = Arrangement.of(view, self.dtype, rows.extents() | {columns.axes[-1]: columns.length}, padded)
        if not (array and boxes.ends_in_zeros(view, k)):
            return None
        if not self.problem.form.windows:
            array = array.in_whole_tiles((TILE_ROWS, swizzle // self.dtype.itemsize))
        height = rows.tile if self.blueprint.loading == "tilewise" else None
        return Stage.of(
            array, swizzle, rows, columns, padded, TILE_ROWS if not i and self._is_left_in_tiles else height
        )

    @functools.cached_property
    def stages(self) -> tuple[Stage | Codes, Stage | Codes]:
        lhs, rhs = self._stage(0, self.m, self.k), self._stage(1, self.n, self.k)
        assert lhs and rhs
        return lhs, rhs

    @property
    def copied_bytes(self) -> int:
        """The bytes that XLA moves to arrange the operands, before the kernel."""
        return sum(stage.array.copied_bytes for stage in self.stages if isinstance(stage, Stage))

    @property
    def piece(self) -> Size:
        """What one `wgmma` call multiplies: a tile, unless it lies in separate panels."""
        lhs, rhs = self.stages
        (m, n, k), in_registers = dataclasses.astuple(self.blueprint.tile), self.is_left_in_registers
        if lhs.in_panels:
            m, k = (m, k if in_registers else lhs.panel) if self.k_major[0] else (lhs.panel, k)
        if rhs.in_panels:
            n, k = (n, rhs.panel) if self.k_major[1] else (rhs.panel, k)
        return Size(m, n, k)

    @property
    def is_left_in_registers(self) -> bool:
        """Whether the left operand goes through registers, as `wgmma` cannot read two different swizzles."""
        return self.swizzles[0] != self.swizzles[1]

    @functools.cached_property
    def stored(self) -> tuple[Dim, ...]:
        """The output's dimensions. TMA needs whole vectors and strides, so they may exceed the result's."""
        unit = VECTOR_BYTES // min(dtype.itemsize for dtype in self.ending.dtypes.values())
        *outer, last = self.contraction.out.dims
        dims = [dim._replace(size=round_up(dim.size, dim.slack + 1)) for dim in outer]
        splits = Dim(self.blueprint.split_k, (("split", 1),))
        return (splits, *dims, last._replace(size=round_up(last.size, unit)))

    def _results(self, m: Side, width: int = WGMMA_COLUMNS) -> dict[str, Stage | None]:
        rows, columns = dataclasses.replace(m, length=WGMMA_ROWS), dataclasses.replace(self.n, length=width)

        def slab(view: Access) -> Stage | None:
            array = Arrangement(view, tuple(range(len(view.dims))), view)
            return Stage.of(array, width * view.dtype.itemsize, rows, columns, self.padded(m, self.n), None)

        return {name: slab(Access(name, self.stored, dtype)) for name, dtype in self.ending.dtypes.items()}

    @functools.cached_property
    def results(self) -> dict[str, Stage]:
        """For each output, the slab of 64 rows in shared memory through which it is stored."""
        widest = SWIZZLES[0] // max(dtype.itemsize for dtype in self.ending.dtypes.values())
        return {
            name: slab for name, slab in self._results(self.m, math.gcd(self.piece.n, widest)).items() if slab
        }

    @property
    def consumers(self) -> int:
        return self.blueprint.stage.m * self.blueprint.stage.n

    @property
    def registers(self) -> int:
        """The number of registers with which each thread starts."""
        return _grantable(self.device.registers // WARPGROUP // (self.consumers + 1))

    @property
    def grid(self) -> tuple[int, ...]:
        """The grid: splits, the axes of the batch, blocks along M, and blocks along N in every phase."""
        batch = [self.contraction.sizes[axis] for axis in self.contraction.batch]
        phases = math.prod(window.stride for window in self.contraction.phases.values())
        return self.blueprint.split_k, *batch, self.m.blocks, self.n.blocks * phases

    @property
    def unpacked_bytes(self) -> list[int]:
        """The bytes of each matrix that one consumer unpacks codes into."""
        shapes = (stage.unpacked_shape for stage in self.stages if isinstance(stage, Codes))
        return [math.prod(shape) * self.dtype.itemsize for shape in shapes]

    def shared_bytes(self, slots: int) -> int:
        """The kernel's shared memory: the rings, the consumers' own matrices, and two barriers to a slot."""
        rings = [slots * nbytes for stage in self.stages for nbytes in stage.slot_bytes]
        own = [*self.unpacked_bytes, *(2 * stage.nbytes for stage in self.results.values())]
        buffers = [*rings, *(self.consumers * nbytes for nbytes in own)]
        return sum(round_up(nbytes, _BUFFER_UNIT) for nbytes in buffers) + 2 * slots * _BARRIER_BYTES

    @functools.cached_property
    def slots(self) -> int:
        """The most slots that fit: at least two, or one for codes, whose unpacked copy is a second stage."""
        counts = range(1 if self.problem.is_quantized else 2, _MOST_SLOTS + 1)
        fitting = [slots for slots in counts if self.shared_bytes(slots) <= self.device.shared_bytes]
        require(
            bool(fitting),
            "two stages of this blueprint exceed the shared memory of a block",
            bytes=self.shared_bytes(counts[0]),
            budget=self.device.shared_bytes,
            block=self.blueprint.block,
        )
        return fitting[-1]

    def check_registers(self) -> None:
        own, warpgroups = self.blueprint.tile * self.blueprint.partition, self.consumers + 1
        needed = own.m * own.n // WARPGROUP + _SPARE_REGISTERS
        if self.is_left_in_registers:
            needed += own.m * self.blueprint.tile.k // (2 * WARPGROUP)
        most = _grantable((self.registers * warpgroups - PRODUCER_REGISTERS) // self.consumers)
        require(
            needed <= most,
            "the sums of this blueprint exceed the registers of a thread",
            registers=needed,
            budget=most,
            warpgroups=warpgroups,
        )
        require(
            (least := self.piece.n // 2 + _OPERAND_REGISTERS) <= self.registers,
            "one wgmma must fit the registers with which a thread starts",
            registers=least,
            budget=self.registers,
            tile=self.blueprint.tile,
        )


def _grantable(registers: int) -> int:
    return min(registers // _REGISTER_UNIT * _REGISTER_UNIT, _MOST_REGISTERS)


def _unsuited(problem: Product) -> str | None:
    """Why tensor cores cannot run the product, if they cannot."""
    dtype = compute_dtype(problem)
    if not dtypes.is_float(dtype) or min(output.dtype.itemsize for output in problem.outputs) < 2:
        return "tensor cores are used for floats only"
    if (
        dtype == np.float32
        and isinstance(problem.precision, tuple)
        and lax.Precision.HIGHEST in problem.precision
    ):
        return "tensor cores have no full f32"
    return "both operands vary along the result's channels" if matrices(problem).shares_columns else None


def wants_tensor_cores(problem: Product, blueprint: Blueprint | None) -> bool:
    """Whether to use tensor cores. A blueprint asks for them unless its tile has one row, as unit's has."""
    if blueprint:
        return blueprint.tile.m != 1
    axes, groups = matrices(problem), problem.form.groups
    m, k = (math.prod(axes.sizes[axis] for axis in side) for side in (axes.m, axes.k))
    has_thin_groups = groups > 1 and min(problem.w.shape[-2], problem.w.shape[-1] // groups) < _SHORTEST_SIDE
    is_narrow = has_thin_groups or k < _SHORTEST_SUM or max(m, axes.sizes[axes.n]) < _SHORTEST_SIDE
    is_constant_along_k = min(factor.size for factor in problem.factors) < k
    return not (_unsuited(problem) or is_narrow or is_constant_along_k)


def validated(problem: Product, blueprint: Blueprint, device: Gpu) -> Tiling:
    tile, stage = blueprint.tile, blueprint.stage
    blueprint.require_defaults("these belong to the CPU", "batch", "across_groups", "shared_packing")
    require(not (why := _unsuited(problem)), f"{why}; use Blueprint.unit()", tile=tile)
    require(
        tile.m % WGMMA_ROWS == 0
        and tile.n % WGMMA_COLUMNS == 0
        and max(dataclasses.astuple(tile)) <= boxes.LONGEST,
        "a tile's m must be 1 (the unit routine) or a multiple of 64, its n one of 16, and no side above 256",
        tile=tile,
    )
    require(stage.k == 1, "warpgroups do not share a sum: use partition.k or split_k", stage=stage)
    require(
        stage.m * stage.n <= _MOST_CONSUMERS, "a block holds 8 warpgroups, and one of them loads", stage=stage
    )
    blueprint.require_defaults(
        "tensor cores would ignore these", "lhs_order", "rhs_order", "unroll", "bias_first"
    )
    swizzles = {"lhs_swizzle": blueprint.lhs_swizzle, "rhs_swizzle": blueprint.rhs_swizzle}
    require(0 not in swizzles.values(), "Mosaic GPU has no wgmma without a swizzle", **swizzles)
    tiling = Tiling(problem, blueprint, device)
    tiling.ending.check()
    require(
        not tiling.is_left_in_registers or tiling.dtype.itemsize == 2,
        "two swizzles need the left operand in registers, which Mosaic GPU has for 16-bit types only",
        **swizzles,
    )
    try:
        _ = tiling.stages
    except _NoBox:
        tiling = Tiling(problem, blueprint, device, pads_sum=True)
    require(math.prod(tiling.grid) < 2**30, "the grid is counted in int32", grid=tiling.grid)
    tiling.check_registers()
    is_full = problem.is_quantized and tiling.shared_bytes(1) > device.shared_bytes
    if is_full and tile.k * tiling.dtype.itemsize % (2 * max(tiling.swizzles)) == 0:
        # The same stage and instructions, from codes that are unpacked half a tile at a time.
        half, twice = Size(tile.m, tile.n, tile.k // 2), blueprint.partition * Size(1, 1, 2)
        return validated(problem, dataclasses.replace(blueprint, tile=half, partition=twice), device)
    _ = tiling.slots  # It raises if two do not fit.
    return tiling
