"""Blueprints: the choices that shape a kernel, and nothing that follows from them."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np

from pallas_kernels.errors import require

Order = Literal["row_major", "column_major", "unpacked"]
Buffering = Literal["single", "double"]
Loading = Literal["cyclic", "tilewise"]


def _use_python_ints(frozen: object) -> None:
    """Makes NumPy integer fields ints. They would overflow, and Pallas takes them for run-time sizes."""
    for name, value in vars(frozen).items():
        if isinstance(value, np.integer):
            object.__setattr__(frozen, name, int(value))


@dataclasses.dataclass(frozen=True)
class Size:
    """A count along the rows (m), the columns (n) and the sum (k) of a matrix product."""

    m: int
    n: int
    k: int

    def __post_init__(self) -> None:
        _use_python_ints(self)

    def __mul__(self, other: "Size") -> "Size":
        return Size(self.m * other.m, self.n * other.n, self.k * other.k)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """How a product is cut into blocks of `tile * partition * stage`. docs/blueprints.md has the details.

    Attributes:
      tile: the elements of one instruction. On CPU `(1, lanes, 1)`, or `(1, 1, lanes)` for vectors along k.
        On Hopper one `wgmma` call, or `(1, lanes, 1)` for the unit routine.
      partition: the tiles that one worker holds in registers.
      stage: the partitions in one block.
      batch: the batch elements or groups in one block.
      split_k: the number of partial sums that run in parallel and are then added in a fixed order.
      across_groups: whether a vector runs across the groups or the batch, for very narrow products.
      lhs_order: the order of the tiles in the left stage, "unpacked" to read the operand where it lies, or
        None for the order that is cheapest to pack.
      rhs_order: the same for the right stage.
      shared_packing: on CPU, whether a kernel of its own packs the right operand once, for all threads.
      buffering: "double" loads the next right-hand tile along n before it multiplies the present one.
        On Hopper it keeps the `wgmma`s of two right-hand tiles in flight.
      unroll: whether the inner K loop is unrolled.
      bias_first: whether the bias is the first accumulator, rather than added to the finished sum.
      lhs_swizzle: on Hopper, the bytes (32, 64 or 128) over which the left stage is swizzled in shared
        memory; None for the other stage's, or the widest that fits. Only the unit routine takes 0, for none.
      rhs_swizzle: the same for the right stage.
      loading: on Hopper, "cyclic" for one copy per stage or "tilewise" for one per tile; None means "cyclic".
    """

    tile: Size
    partition: Size
    stage: Size
    _: dataclasses.KW_ONLY
    batch: int = 1
    split_k: int = 1
    across_groups: bool = False
    lhs_order: Order | None = None
    rhs_order: Order | None = None
    shared_packing: bool = False
    buffering: Buffering = "single"
    unroll: bool = False
    bias_first: bool = False
    lhs_swizzle: int | None = None
    rhs_swizzle: int | None = None
    loading: Loading | None = None

    def __post_init__(self) -> None:
        for level in ("tile", "partition", "stage"):
            if not isinstance(size := getattr(self, level), Size):
                if not isinstance(size, Sequence) or len(size) != 3:
                    raise TypeError(f"{level} must be a ck.Size(m, n, k), not {size!r}")
                object.__setattr__(self, level, Size(*size))
        _use_python_ints(self)

    @property
    def block(self) -> Size:
        return self.tile * self.partition * self.stage

    @staticmethod
    def tiling2d(
        block_m: int = 64, block_k: int = 32, block_n: int = 64, tile: int = 4, unroll: bool = False
    ) -> "Blueprint":
        """CubeK's 2-D tiling: each worker holds a `tile` x `tile` square of the block."""
        blocks = {"block_m": block_m, "block_k": block_k, "block_n": block_n}
        require(min(tile, *blocks.values()) > 0, "the sizes must be positive", tile=tile, **blocks)
        divides = all(block % tile == 0 for block in blocks.values())
        require(divides, "the tile must divide all three block sizes", tile=tile, **blocks)
        require(block_k <= min(block_m, block_n), "block_k may exceed neither block_m nor block_n", **blocks)
        lanes = math.gcd(tile, 8)
        stage = Size(block_m // tile, block_n // tile, block_k // tile)
        return Blueprint(Size(1, lanes, 1), Size(tile, tile // lanes, tile), stage, unroll=unroll)

    @staticmethod
    def unit() -> "Blueprint":
        """CubeK's unit routine: register tiles four wide and plain multiply-adds, from the bias onwards."""
        return Blueprint(
            Size(1, 4, 1),
            Size(4, 1, 4),
            Size(16, 16, 16),
            lhs_order="column_major",
            rhs_order="row_major",
            bias_first=True,
        )

    def check_fields(self) -> None:
        """Raises unless the fields have values that are valid on every backend."""
        counts = {name: dataclasses.astuple(getattr(self, name)) for name in ("tile", "partition", "stage")}
        for name, values in (counts | {"batch": (self.batch,), "split_k": (self.split_k,)}).items():
            whole = all(isinstance(value, numbers.Integral) and int(value) > 0 for value in values)
            require(whole, f"{name} must hold positive integers", **{name: getattr(self, name)})
        choices: dict[str, tuple[object, ...]] = {
            **dict.fromkeys(("lhs_order", "rhs_order"), (None, *get_args(Order))),
            **dict.fromkeys(("lhs_swizzle", "rhs_swizzle"), (None, 0, 32, 64, 128)),
            **dict.fromkeys(("across_groups", "shared_packing", "unroll", "bias_first"), (False, True)),
            "buffering": get_args(Buffering),
            "loading": (None, *get_args(Loading)),
        }
        for name, valid in choices.items():
            require(getattr(self, name) in valid, f"{name} must be in {valid}", **{name: getattr(self, name)})
        require(
            self.buffering == "single" or self.partition.n >= 2,
            "double buffering needs partition.n >= 2",
            partition=self.partition,
        )

    def require_defaults(self, why: str, *names: str) -> None:
        """Refuses these fields unless they are at their defaults, since a routine would ignore them."""
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        changed = {name: getattr(self, name) for name in names if getattr(self, name) != defaults[name]}
        require(not changed, why, **changed)

    def __str__(self) -> str:
        values = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return " ".join(f"{field.name}={value}" for field, value in values if value != field.default)
