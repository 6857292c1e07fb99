"""A blueprint laid over a Winograd convolution. Its `batch` is the points, which gives the size of a tile.

                      m           k           n
    forward           tiles       inputs      outputs
    input gradient    tiles       outputs     inputs
    weight gradient   inputs      tiles       outputs

The array that is read in overlapping patches is always the left operand, and its channels are called `depth`.
"""

import dataclasses
import functools
import math

from pallas_kernels.planning.blueprint import Blueprint
from pallas_kernels.planning.device import CACHE_LINE
from pallas_kernels.problems import Array, Product
from pallas_kernels.problems.geometry import cdiv, round_up
from pallas_kernels.problems.product import Slot


@dataclasses.dataclass(frozen=True)
class Layout:
    problem: Product
    blueprint: Blueprint

    @property
    def side(self) -> int:
        """The positions along each side of a tile."""
        return math.isqrt(self.blueprint.batch) - 2

    @property
    def sums_tiles(self) -> bool:
        return self.problem.slot == "w"

    @property
    def patched(self) -> Slot:
        """The array read in patches: x, or for an input gradient y, which meets the reversed window."""
        return "y" if self.problem.slot == "x" else "x"

    @property
    def tiled(self) -> Slot:
        return "x" if self.problem.slot == "x" else "y"

    @property
    def lows(self) -> list[int]:
        return [window.low if self.patched == "x" else 2 - window.low for window in self.problem.form.windows]

    @staticmethod
    def four_axes(array: Array) -> tuple[int, ...]:
        return math.prod(array.shape[:-3]), *array.shape[-3:]

    def shape(self, slot: Slot) -> tuple[int, ...]:
        return self.four_axes(self.problem.array(slot))

    # The blocks.

    @functools.cached_property
    def tiles(self) -> tuple[int, int, int]:
        images, rows, columns, _ = self.shape(self.tiled)
        return images, cdiv(rows, self.side), cdiv(columns, self.side)

    @functools.cached_property
    def box(self) -> tuple[int, ...]:
        """The tiles of one block, along the images, rows and columns."""
        budget, box = self.blueprint.block.k if self.sums_tiles else self.blueprint.block.m, []
        for size in reversed(self.tiles):
            box.append(cdiv(size, cdiv(size, budget)))
            budget //= box[-1]
        return tuple(reversed(box))

    @property
    def boxes(self) -> tuple[int, ...]:
        return tuple(map(cdiv, self.tiles, self.box))

    @property
    def depth(self) -> int:
        block = self.blueprint.block
        return min(block.m if self.sums_tiles else block.k, self.shape(self.patched)[-1])

    @property
    def depths(self) -> int:
        return cdiv(self.shape(self.patched)[-1], self.depth)

    @property
    def panel_width(self) -> int:
        return self.blueprint.tile.n * self.blueprint.partition.n

    @property
    def panels(self) -> int:
        return min(self.blueprint.stage.n, cdiv(self.shape(self.tiled)[-1], self.panel_width))

    @property
    def columns(self) -> int:
        return self.panels * self.panel_width

    @property
    def width(self) -> int:
        """The channels that are transformed together: a cache line, if the panels are whole lines."""
        return math.gcd(
            self.panel_width, max(CACHE_LINE // self.problem.accumulator.itemsize, self.blueprint.tile.n)
        )

    @property
    def rows(self) -> int:
        """The rows of the left stage, rounded up to whole partitions."""
        return round_up(self.depth if self.sums_tiles else math.prod(self.box), self.blueprint.partition.m)

    @property
    def terms(self) -> int:
        """The length of one block along k."""
        return math.prod(self.box) if self.sums_tiles else self.depth

    @property
    def steps(self) -> int:
        return cdiv(math.prod(self.boxes), self.blueprint.split_k) if self.sums_tiles else self.depths

    @property
    def grid(self) -> tuple[int, ...]:
        """The kernel's grid: m, n, and then the steps along k, which are sequential."""
        along_m = (self.blueprint.split_k, self.depths) if self.sums_tiles else self.boxes
        return *along_m, cdiv(self.shape(self.tiled)[-1], self.columns), self.steps

    @property
    def programs(self) -> int:
        return math.prod(self.grid[:-1])

    @property
    def bounds_checks(self) -> tuple[str, ...]:
        """The axes that are checked: both spatial ones always, and others that the blocks do not divide."""
        sizes = {
            "batch": (self.tiles[0], self.box[0]),
            "in" if self.patched == "x" else "out": (self.shape(self.patched)[-1], self.depth),
            "out" if self.patched == "x" else "in": (self.shape(self.tiled)[-1], self.columns),
        }
        return "position0", "position1", *(axis for axis, (size, block) in sizes.items() if size % block)

    @functools.cached_property
    def scratch(self) -> dict[str, Array]:
        """The stages and the sums at each point, a square between its two passes, and transposed weights."""
        points, square = self.blueprint.batch, self.side + 2
        depth = round_up(self.rows if self.sums_tiles else self.depth, self.width)
        depth += self.width * (depth // self.width % 2 == 0)  # An odd stride spreads the rows over L1's sets.
        shapes = {
            "lhs": (points, self.terms if self.sums_tiles else self.rows, depth),
            # One more row keeps the points in other cache sets.
            "rhs": (points, self.terms + 1, self.panel_width),
            "sums": (self.panels if self.steps > 1 else 1, points, self.rows + 1, self.panel_width),
            "square": (square, square, self.width),
        }
        shapes |= (
            {"transposed": (3, 3, self.blueprint.tile.n, self.width)} if self.problem.slot == "x" else {}
        )
        return {name: Array(shape, self.problem.accumulator) for name, shape in shapes.items()}

    @property
    def scratch_bytes(self) -> int:
        return sum(array.nbytes for array in self.scratch.values())
