"""The blocks of a chain: their sizes, the scratch that they need, and their time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from pallas_kernels.cpu import speeds, tile_product
from pallas_kernels.cpu.block_product import Partition
from pallas_kernels.cpu.chain.schedule import Schedule, schedule_of
from pallas_kernels.cpu.matmul.constraints import most_accumulators
from pallas_kernels.language import summation
from pallas_kernels.native import tiles
from pallas_kernels.planning import instructions
from pallas_kernels.planning.device import CACHE_LINE, MEMORY_BYTES_PER_CYCLE, Cpu
from pallas_kernels.planning.instructions import Instruction
from pallas_kernels.problems import Array, Chain, dtypes
from pallas_kernels.problems.chain import COLUMNS, DEPTH, ROWS, Apply, Contract, Expand, Reduce
from pallas_kernels.problems.geometry import cdiv, round_up

_UNROLL = 4
_CHUNK = 72  # So many columns of one panel share L1 with those of a factor of the usual depth.
_CHUNKS_ON_TILES = (64, 128, 256)  # Longer ones repay storing the sums, and shorter ones skip more of a mask.
_BLOCKS = (32, 64, 128, 256)
_MOST_KEPT = 8 << 20  # Bytes that each thread keeps between passes, unless the smallest block needs more.
_MOST_LINES = 8  # Of a partition. Each takes a pointer.
_FEWER_LINES = 4  # These divide more depths, and do as well if the panel is wide.

# In cycles, set by hand from attention and MLPs on Zen 5.
_OPERATION = 0.5  # On a vector, in a sweep.
_STAGING = 3  # For a vector of a factor, which is loaded again for each block.
_BLOCK = 1000
_PAIRING = 2  # For a vector of each plane.


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A chain in blocks of `block` rows, which `splits` programs share, and in chunks of `chunk` columns.

    A block is whole panels of `vectors`. The products that may run `on_tiles` do.
    """

    problem: Chain
    device: Cpu
    vectors: int
    on_tiles: Instruction | None = None
    block: int = 0
    chunk: int = 0
    splits: int = 0

    @functools.cached_property
    def schedule(self) -> Schedule:
        return schedule_of(self.problem.steps, tuple(output.step for output in self.problem.outputs))

    @property
    def sums_rows(self) -> bool:
        return any(isinstance(step, Contract) and step.axis == ROWS for step in self.problem.steps)

    @property
    def lanes(self) -> int:
        return tiles.WORDS if self.on_tiles else self.device.lanes(self.problem.accumulator)

    @property
    def width(self) -> int:
        """The rows in a panel."""
        return self.lanes * self.vectors

    @property
    def widest(self) -> int:
        """The elements in the widest panel. No load or store runs further past an array's end."""
        return self.lanes * _most_vectors(self.device)

    @property
    def turns(self) -> int:
        return cdiv(cdiv(self.problem.shape[-2], self.block), self.splits)

    @property
    def chunks(self) -> int:
        return cdiv(self.problem.shape[-1], self.chunk)

    @property
    def lines(self) -> int:
        """The lines that a chunk takes in scratch."""
        return round_up(self.chunk, self.lanes)

    @property
    def all_lines(self) -> int:
        return round_up(self.chunks * self.chunk, self.lanes)

    def partition(self, product: int) -> Partition:
        """A product's register tile. Where it sums the rows, its vectors run along the depth."""
        step, depth = self.problem.steps[product], self.problem.depths[product]
        assert isinstance(step, Expand | Contract)
        if self.on_tiles and step.parts:
            return tile_product.partition_of(self.on_tiles, step.parts, 2, self.vectors)
        axis = step.axis if isinstance(step, Contract) else DEPTH
        vectors = _vectors_for(depth, self.lanes, self.device) if axis == ROWS else self.vectors
        lines, most = (
            depth if axis == COLUMNS else self.problem.shape[-1],
            most_accumulators(self.device) // vectors,
        )
        heights = [min(most, _MOST_LINES)]
        heights += [_FEWER_LINES] * (_FEWER_LINES * vectors >= speeds.FMA_LATENCY * self.device.multipliers)
        height = min(
            heights,
            key=lambda height: (
                round_up(lines, height) * speeds.step_cycles(height, vectors, self.device) / height
            ),
        )
        return Partition(height, vectors, self.lanes, step.dtype, 1, _UNROLL)

    def depth_lines(self, product: int) -> int:
        """The lines that a product's depth takes in scratch: whole partitions, and whole squares."""
        return round_up(round_up(self.problem.depths[product], self.partition(product).rows), self.lanes)

    def staged(self, product: int) -> int | None:
        """A product's term that has columns, and so is loaded a chunk at a time."""
        step = self.problem.steps[product]
        assert isinstance(step, Expand | Contract)
        return step.columns if isinstance(step, Expand) else step.term if step.axis == COLUMNS else None

    @property
    def stage_dtype(self) -> np.dtype:
        """bf16, if that is all that the products take of their staged factors."""
        partitions = [self.partition(n) for n in self.problem.depths if self.staged(n) is not None]
        is_narrow = all(each.on_tiles and each.parts == 1 for each in partitions)
        return dtypes.BFLOAT16 if partitions and is_narrow else self.problem.accumulator

    def _shape(self, product: int) -> tuple[int, int, int]:
        """Of one chunk's product: the lines of its result, the length of its sum, and its panels."""
        step, depth = self.problem.steps[product], self.problem.depths[product]
        if isinstance(step, Contract) and step.axis == ROWS:
            return self.chunk, self.block, cdiv(depth, self.partition(product).row_length)
        lines, length = (self.chunk, depth) if isinstance(step, Expand) else (depth, self.chunk)
        return lines, length, self.block // self.width

    def paired(self, product: int) -> tuple[int, int]:
        """The elements in a panel of a matrix unit's right factor, and in a plane."""
        _, length, panels = self._shape(product)
        panel = round_up(length, 2) * self.width
        return panel, panel * panels

    def pitch(self, term: int, minor: int) -> int:
        """The stride of a staged factor's lines. An odd number of cache lines spreads them over the sets."""
        length = self.chunk if minor == COLUMNS else self.problem.terms[term].view.shape[DEPTH]
        unit = CACHE_LINE // self.stage_dtype.itemsize
        return (cdiv(round_up(length, self.width), unit) | 1) * unit

    @functools.cached_property
    def scratch(self) -> dict[str, Array]:
        problem, sizes = self.problem, {}
        for number, depth in problem.depths.items():
            step, by_depth = problem.steps[number], self.depth_lines(number) * self.block
            if isinstance(step, Expand):
                sizes[f"factor{number}"] = by_depth
            elif isinstance(step, Contract) and step.axis == COLUMNS:
                sizes[f"sums{number}"] = by_depth
            else:
                padded = round_up(depth, self.partition(number).row_length)
                sizes[f"factor{number}"], sizes[f"sums{number}"] = (
                    padded * self.block,
                    padded * self.all_lines,
                )
        arrays = {name: Array((size,), problem.accumulator) for name, size in sizes.items()}
        staged = (self._stage(term) for term in map(self.staged, problem.depths) if term is not None)
        arrays["stage"] = Array((max(staged, default=1),), self.stage_dtype)
        on_tiles = {number: own for number in problem.depths if (own := self.partition(number)).on_tiles}
        arrays |= tile_product.scratch(*on_tiles.values())
        for number, partition in on_tiles.items():
            size = self.paired(number)[1] * tile_product.planes(partition.parts)
            arrays[f"paired{number}"] = Array((size,), dtypes.BFLOAT16)
        for name, dtype, is_kept in self.schedule.distinct_buffers:
            arrays[name] = Array(((self.chunks if is_kept else 1) * self.lines * self.block,), dtype)
        for number, step in enumerate(problem.steps):
            if isinstance(step, Reduce):
                arrays[f"reduced{number}"] = Array((self.block,), step.dtype)
        if self.schedule.skipping:
            arrays |= {
                "chunks": Array((self.chunks,), dtypes.INT32),
                "seen": Array((self.block,), dtypes.BOOL),
            }
        return arrays

    def _stage(self, term: int) -> int:
        """Room for a factor's chunk in either order, and for what a last partition reads past it."""
        depth = self.problem.terms[term].view.shape[DEPTH]
        return max(
            self.chunk * self.pitch(term, DEPTH),
            (depth + max(_MOST_LINES, self.lanes)) * self.pitch(term, COLUMNS),
        ) + most_accumulators(self.device)

    @functools.cached_property
    def work(self) -> float:
        """The cycles of all the programs together."""
        problem, device, steps, itemsize = (
            self.problem,
            self.device,
            self.schedule.steps,
            self.problem.accumulator.itemsize,
        )
        *outer, rows, columns = problem.shape
        blocks = math.prod(outer) * cdiv(rows, self.block)
        # A mask is taken to be causal: it hides half of the columns, less those beside the diagonal.
        visited = min((columns + self.block + self.chunk) / 2, columns) if self.schedule.skipping else columns
        elements = math.prod(outer) * round_up(rows, self.width) * visited
        swept = [
            steps[number] for each in self.schedule.passes for number in (*each.evaluated, *each.reduced)
        ]
        operations = sum(step.operation.work if isinstance(step, Apply) else 1 for step in swept)
        cycles = elements / self.lanes * operations * _OPERATION
        # The bytes that a block goes through for each column. They are in L2 only if all its scratch fits.
        moved = sum(
            2 * self.block * buffer.dtype.itemsize
            for buffer in self.schedule.distinct_buffers
            if buffer.is_kept
        )
        for number, depth in problem.depths.items():
            step, partition = steps[number], self.partition(number)
            if isinstance(step, Contract) and step.axis == ROWS:
                depth = round_up(depth, partition.row_length)
                moved += 2 * depth * itemsize
            else:
                cycles += blocks * visited * depth / self.lanes * _STAGING
                moved += depth * itemsize
            if partition.on_tiles:
                cycles += blocks * visited / self.chunk * self._chunk_on_tiles(number)
                continue
            steps_taken = elements * depth / (partition.rows * partition.row_length)
            cycles += steps_taken * speeds.step_cycles(partition.rows, partition.columns, device)
        held = (
            sum(array.nbytes for array in self.scratch.values())
            + columns * sum(problem.depths.values()) * itemsize / 2
        )
        beyond = speeds.share_beyond(held, speeds.USABLE_SHARE_OF_L2 * device.l2)
        cycles += blocks * visited * moved * beyond / device.l3_bytes_per_cycle
        terms = ((problem.terms[number], axes) for number, axes in problem.term_axes.items())
        read = sum(
            x.view.count * x.array.dtype.itemsize * (visited / columns if COLUMNS in axes else 1)
            for x, axes in terms
        )
        return cycles + blocks * _BLOCK + (read + self.written) / MEMORY_BYTES_PER_CYCLE

    def _chunk_on_tiles(self, product: int) -> float:
        """A product's cycles in one chunk of one block. Only a chunk's own values are paired each time."""
        partition, (lines, length, panels) = self.partition(product), self._shape(product)
        pairing = length * panels * self.vectors * tile_product.planes(partition.parts) * _PAIRING
        sharing = 1 if self.problem.axes_of(product) == (ROWS, DEPTH) else self.chunks
        return pairing / sharing + cdiv(lines, partition.rows) * tile_product.cycles(
            partition, length, 1, panels, length
        )

    @property
    def written(self) -> int:
        """The bytes of its outputs. Partial sums are written and read again."""
        problem, total = self.problem, 0
        for output in problem.outputs:
            axes = problem.axes_of(output.step)
            count = math.prod([*problem.shape[:-2], *(output.view.shape[axis] for axis in axes)])
            count *= 1 if ROWS in axes else self.splits
            total += output.view.count * output.dtype.itemsize
            total += 2 * count * problem.accumulator.itemsize * (count > output.view.count)
        return total

    @property
    def cycles(self) -> float:
        programs = math.prod(self.problem.shape[:-2]) * self.splits
        return float(speeds.parallel(self.work, programs, self.device.cores))


def _most_vectors(device: Cpu) -> int:
    """The vectors in the widest panel. Six lines of them fill the accumulators."""
    return most_accumulators(device) // 6


def _vectors_for(length: int, lanes: int, device: Cpu) -> int:
    """The vectors in a panel. Few waste less of the last panel, but need more loads."""

    def cycles(vectors: int) -> float:
        lines = min(most_accumulators(device) // vectors, _MOST_LINES)
        return cdiv(length, vectors * lanes) * speeds.step_cycles(lines, vectors, device) / lines

    return min(range(_most_vectors(device), 0, -1), key=cycles)


@functools.lru_cache(maxsize=256)  # Like layers share theirs.
def blocking_of(problem: Chain, device: Cpu) -> Blocking:
    """The fastest of a few blockings."""
    vectors = _vectors_for(problem.shape[-2], device.lanes(problem.accumulator), device)
    found = list(_candidates(Blocking(problem, device, vectors), _CHUNK))
    if _may_use_tiles(problem) and (instruction := instructions.for_parts(device.dots)):
        base = Blocking(problem, device, 2, instruction)
        found += itertools.chain(*(_candidates(base, chunk) for chunk in _CHUNKS_ON_TILES))
    return min(found, key=lambda blocking: blocking.cycles)


def _may_use_tiles(problem: Chain) -> bool:
    return any(isinstance(step, Expand | Contract) and step.parts for step in problem.steps)


def _candidates(base: Blocking, longest: int) -> Iterator[Blocking]:
    """Blockings whose blocks, and chunks of about `longest` columns, are evened out."""
    problem, device = base.problem, base.device
    *outer, rows, columns = problem.shape
    heights = [base.partition(n).rows for n in problem.depths if problem.axes_of(n) != (ROWS, DEPTH)]
    places, unit = math.prod(outer), math.lcm(*heights, base.width if base.on_tiles else 1)
    # A chunk's sums are added one by one, so very many columns take longer chunks.
    chunk = round_up(cdiv(columns, min(cdiv(columns, longest), summation.LONG_RUN)), unit)
    kept = columns * sum(buffer.dtype.itemsize for buffer in base.schedule.distinct_buffers if buffer.is_kept)
    blocks = [most for most in _BLOCKS if most * kept <= _MOST_KEPT] or _BLOCKS[:1]
    for block in dict.fromkeys(round_up(cdiv(rows, cdiv(rows, most)), base.width) for most in blocks):
        splits = [count := cdiv(rows, block)]
        if base.sums_rows:  # Each split has partial sums of its own, and adds only so many blocks to them.
            wanted = 1, cdiv(device.cores, places), device.cores // math.gcd(device.cores, places)
            splits = [min(max(each, cdiv(count, summation.LONG_RUN)), count) for each in wanted]
        yield from (
            dataclasses.replace(base, block=block, chunk=chunk, splits=each) for each in dict.fromkeys(splits)
        )
