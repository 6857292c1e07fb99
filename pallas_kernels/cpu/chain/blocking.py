"""The blocks of a chain: their sizes, the scratch that they need, and their time."""

import dataclasses
import functools
import math
from collections.abc import Iterator

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.block_product import Partition
from pallas_kernels.cpu.chain.schedule import Schedule, schedule_of
from pallas_kernels.cpu.matmul.constraints import most_accumulators
from pallas_kernels.language import summation
from pallas_kernels.planning.device import CACHE_LINE, MEMORY_BYTES_PER_CYCLE, Cpu
from pallas_kernels.problems import Array, Chain, dtypes
from pallas_kernels.problems.chain import COLUMNS, DEPTH, ROWS, Apply, Contract, Expand, Reduce
from pallas_kernels.problems.geometry import cdiv, round_up

_UNROLL = 4
_CHUNK = 72  # So many columns of one panel share L1 with those of a factor of the usual depth.
_BLOCKS = (32, 64, 128, 256)
_MOST_KEPT = 8 << 20  # Bytes that each thread keeps between passes, unless the smallest block needs more.
_MOST_LINES = 8  # Of a partition. Each takes a pointer.
_FEWER_LINES = 4  # These divide more depths, and do as well if the panel is wide.

# In cycles, set by hand from attention and MLPs on Zen 5.
_OPERATION = 0.5  # On a vector, in a sweep.
_STAGING = 3  # For a vector of a factor, which is loaded again for each block.
_BLOCK = 1000


@dataclasses.dataclass(frozen=True)
class Blocking:
    """A chain in blocks of `block` rows, which `splits` programs share, and in chunks of `chunk` columns.

    A block is whole panels of `vectors`.
    """

    problem: Chain
    device: Cpu
    vectors: int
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
        return self.device.lanes(self.problem.accumulator)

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

    def pitch(self, term: int, minor: int) -> int:
        """The stride of a staged factor's lines. An odd number of cache lines spreads them over the sets."""
        length = self.chunk if minor == COLUMNS else self.problem.terms[term].view.shape[DEPTH]
        unit = CACHE_LINE // self.problem.accumulator.itemsize
        return (cdiv(round_up(length, self.width), unit) | 1) * unit

    @functools.cached_property
    def scratch(self) -> dict[str, Array]:
        problem, sizes, staged = self.problem, {}, []
        for number, depth in problem.depths.items():
            step, by_depth = problem.steps[number], self.depth_lines(number) * self.block
            if isinstance(step, Expand):
                sizes[f"factor{number}"] = by_depth
                staged.append(step.columns)
            elif isinstance(step, Contract) and step.axis == COLUMNS:
                sizes[f"sums{number}"] = by_depth
                staged.append(step.term)
            else:
                padded = round_up(depth, self.partition(number).row_length)
                sizes[f"factor{number}"], sizes[f"sums{number}"] = (
                    padded * self.block,
                    padded * self.all_lines,
                )
        sizes["stage"] = max(map(self._stage, staged), default=1)
        arrays = {name: Array((size,), problem.accumulator) for name, size in sizes.items()}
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
            self.chunk * self.pitch(term, DEPTH), (depth + _MOST_LINES) * self.pitch(term, COLUMNS)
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
    return min(_candidates(problem, device), key=lambda blocking: blocking.cycles)


def _candidates(problem: Chain, device: Cpu) -> Iterator[Blocking]:
    """Blockings whose blocks and chunks are evened out, in the panels that waste least on the last rows."""
    *outer, rows, columns = problem.shape
    places, lanes = math.prod(outer), device.lanes(problem.accumulator)
    vectors = _vectors_for(rows, lanes, device)
    base = Blocking(problem, device, vectors)
    unit = math.lcm(*(base.partition(n).rows for n in problem.depths if problem.axes_of(n) != (ROWS, DEPTH)))
    # A chunk's sums are added one by one, so very many columns take longer chunks.
    chunk = round_up(cdiv(columns, min(cdiv(columns, _CHUNK), summation.LONG_RUN)), unit)
    kept = columns * sum(buffer.dtype.itemsize for buffer in base.schedule.distinct_buffers if buffer.is_kept)
    blocks = [most for most in _BLOCKS if most * kept <= _MOST_KEPT] or _BLOCKS[:1]
    for block in dict.fromkeys(round_up(cdiv(rows, cdiv(rows, most)), base.width) for most in blocks):
        splits = [count := cdiv(rows, block)]
        if base.sums_rows:  # Each split has partial sums of its own, and adds only so many blocks to them.
            wanted = 1, cdiv(device.cores, places), device.cores // math.gcd(device.cores, places)
            splits = [min(max(each, cdiv(count, summation.LONG_RUN)), count) for each in wanted]
        yield from (Blocking(problem, device, vectors, block, chunk, each) for each in dict.fromkeys(splits))
