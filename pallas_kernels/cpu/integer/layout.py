"""Describes a product as rows of floats times codes of `[taps, depth, columns]`, and cuts it into blocks.

An int32 sum spans one *group* along the depth, whose codes share a scale, as its activations do. If the
weights' blocks lie across the columns instead, their scales are *folded* into the activations before those
are rounded, once for each block of columns. A *piece* of the depth and a *strip* of the columns make a stage.
A few rows need no stage: they *stream* the codes through registers.
"""

import math
from typing import NamedTuple

from pallas_kernels.cpu import speeds
from pallas_kernels.cpu.block_product import Partition
from pallas_kernels.cpu.matmul.constraints import most_accumulators
from pallas_kernels.planning import instructions
from pallas_kernels.planning.device import CACHE_LINE, Cpu
from pallas_kernels.planning.instructions import Instruction
from pallas_kernels.problems import Product, Quantized, dtypes
from pallas_kernels.problems.geometry import MAX_AXIS, cdiv, round_up
from pallas_kernels.problems.quantization import KINDS

WORD = 4  # The bytes in a lane, which one instruction multiplies and adds up.
_PIECE = 128  # A stage of so many terms stays in L1.
# The most activations that share a scale. Language models have channels a thousand times the others, and each
# costs its group their digits. Images have none such.
_GROUP, _IMAGES_GROUP = 32, 128
_FEWEST_IN_GROUP = 8  # With fewer, scaling the sums would take as long as multiplying floats.
_STRIP_VECTORS = 4  # Interleaving four lines gives so many at once.
_MOST_PARTITION_ROWS, _UNROLL = 8, 8  # Each row has its address in a register.
_FEW_PARTITIONS = 6  # Under so many, it pays to even out their heights.
_MOST_ROWS = 256  # In a block. Staging then takes under 2% of the time.
_BLOCK_BYTES = 128 << 10  # Of codes, or of sums. This block and the next stay in L2.
_THIN = 8  # In rows.
_STREAMED_BYTES = 32 << 10  # In a block of a thin product. Fewer would not hide its start.
_BYTES_PER_SPLIT = 512 << 10
# Of each line, in a block. Memory serves a shorter one far below its speed, and longer ones would crowd L2.
_SHORTEST_STRETCH, _LONGEST_STRETCH = 1 << 10, 6 << 10


class Layout(NamedTuple):
    """What the kernels are compiled for.

    Attributes:
      sums_lines: whether the codes lie as `[depth, columns]`, and not as `[columns, depth]`.
      folds: whether each term has a scale of its own, which the activations take.
      block: the terms that share a scale, or if it folds the columns. With 0 they all do.
      has_one_scale: whether all that lie side by side share theirs too.
      is_ragged: whether the last piece, and whether the last strip, overhangs the codes.
    """

    partition: Partition
    lanes: int
    bits: int
    sums_lines: bool
    streams: bool
    folds: bool
    block: int
    has_one_scale: bool
    group: int
    piece: int
    strip: int
    is_ragged: tuple[bool, bool]

    @property
    def instruction(self) -> Instruction:
        assert self.partition.on_words
        return self.partition.on_words

    @property
    def sums_lanes(self) -> bool:
        """Whether the lanes run along the depth. A piece is then one vector of words."""
        return self.streams and not self.sums_lines

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def span(self) -> int:
        """The terms of a stage, or if it folds the columns, that are sure to share their scales."""
        return math.gcd(self.block, self.strip if self.folds else self.piece)

    @property
    def spans(self) -> int:
        return (self.strip if self.folds else self.piece) // self.span


class Blocks(NamedTuple):
    """A problem's sizes, each with that of a block.

    `sources` are the rows of the activations, and a program adds up `steps` blocks along the depth.
    """

    sources: int
    taps: int
    rows: tuple[int, int]
    columns: tuple[int, int]
    depth: tuple[int, int]
    steps: int

    @property
    def splits(self) -> int:
        return cdiv(cdiv(*self.depth), self.steps)

    @property
    def grid(self) -> tuple[int, int, int, int, int]:
        return self.splits, cdiv(*self.rows), cdiv(*self.columns), self.taps, self.steps


def sizes_of(problem: Product) -> tuple[int, int, int, int]:
    """The rows, the taps, the depth and the columns."""
    taps = math.prod(window.taps for window in problem.form.windows)
    return math.prod(problem.y.shape[:-1]), taps, problem.x.shape[-1], problem.y.shape[-1]


def layout_of(problem: Product, device: Cpu) -> Layout | None:
    """Lays a problem out, or gives None if the kernels cannot run it."""
    form, weights = problem.form, problem.w
    if not (isinstance(weights, Quantized) and _is_covered(problem, weights)):
        return None
    quantization, lanes = weights.quantization, device.lanes(dtypes.FLOAT32)
    if not (instruction := instructions.for_codes(device.dots, quantization.bits)):
        return None
    (rows, _, depth, columns), sums_lines = sizes_of(problem), not form.transpose_w
    terms, outputs = list(weights.sharing)[form.order("w")]
    folds = terms == 1
    block, others = (outputs, terms) if folds else (terms, outputs)
    per_byte, sums = quantization.per_byte, _most_sums(instruction, device)
    read = lanes * WORD * per_byte  # The codes in a vector of words.
    usual = min(_PIECE, 1 << (depth - 1).bit_length())
    if sums_lines:
        streams = rows * WORD * per_byte <= sums and not folds
        strip, piece = read, _GROUP if _is_thin(problem) else max(usual, _GROUP)
    else:
        streams = rows * _STRIP_VECTORS <= sums and (folds or block % read == 0 or read % block == 0)
        strip = math.gcd(block * folds, _PIECE if folds else lanes) if streams else _STRIP_VECTORS * lanes
        piece = read if streams else max(usual, read)
    longest = min(_IMAGES_GROUP if form.windows else _GROUP, instruction.longest_sum, piece)
    group = longest if folds else math.gcd(block, longest)
    if (
        others > 1
        or group < max(_FEWEST_IN_GROUP, WORD * per_byte * (not sums_lines))
        or (folds and block % lanes)
    ):
        return None
    if streams:
        # Memory is fastest when it is read in order. So a step takes only the lines that fill a cache line.
        shape = (rows, 1, strip) if sums_lines else (rows, CACHE_LINE // device.vector_bytes, lanes)
    else:
        vectors = math.gcd(device.registers // 8, block // lanes * folds)
        shape = _height(rows, min(sums // vectors, _MOST_PARTITION_ROWS)), vectors, lanes
    unroll = 1 if streams else min(group // WORD, _UNROLL)
    partition = Partition(*shape, dtypes.INT32, 1, unroll, on_words=instruction)
    is_ragged = depth % piece != 0, columns % strip != 0
    return Layout(
        partition,
        lanes,
        quantization.bits,
        sums_lines,
        streams,
        folds,
        block,
        not others,
        group,
        piece,
        strip,
        is_ragged,
    )


def _is_thin(problem: Product) -> bool:
    """Whether it is a matmul that waits for memory."""
    return sizes_of(problem)[0] <= _THIN and not problem.form.windows


def _is_covered(problem: Product, weights: Quantized) -> bool:
    form, rank, counts = problem.form, problem.form.rank, weights.scales.shape
    is_forward = problem.slot == "y" and form.groups == 1 and not form.transpose_x
    has_one_matrix = (
        math.prod(weights.shape[:-rank]) == 1 and problem.x.shape[:-rank] == problem.y.shape[:-rank]
    )
    are_integers = KINDS[weights.quantization.kind].mantissa is None
    return (
        form.activations == "int8"
        and is_forward
        and has_one_matrix
        and are_integers
        and not isinstance(problem.x, Quantized)
        and dtypes.is_float(problem.x.dtype)
        and problem.accumulator == dtypes.FLOAT32
        and (counts[:-2] == weights.shape[:-2] or math.prod(counts[:-2]) == 1)
        and (not problem.bias or problem.bias.size == problem.y.shape[-1])
        and max(problem.array("x").size, problem.result.size) <= MAX_AXIS
    )


def _most_sums(instruction: Instruction, device: Cpu) -> int:
    """The vectors of sums in registers. Each instruction but the plain dot needs some for its own steps."""
    return most_accumulators(device) * (3 if instruction.slots == 1 else 2) // 3


def _height(rows: int, tallest: int) -> int:
    return cdiv(rows, cdiv(rows, tallest)) if rows < _FEW_PARTITIONS * tallest else tallest


def blocks_of(problem: Product, layout: Layout, device: Cpu) -> Blocks:
    rows, taps, depth, columns = sizes_of(problem)
    cores, height, strips = (
        speeds.workers(problem, device),
        layout.partition.rows,
        cdiv(columns, layout.strip),
    )
    strip_bytes, downs, splits = layout.strip // layout.per_byte, cdiv(rows, _MOST_ROWS), 1
    if layout.sums_lanes:
        across, pieces = cdiv(strips, cdiv(_BLOCK_BYTES // 2, strip_bytes * depth)), cdiv(depth, layout.piece)
    elif layout.sums_lines and _is_thin(problem):
        # Memory is far faster in one stretch than in a part of each line. So the cores split the depth.
        across = cdiv(strips * strip_bytes, _LONGEST_STRETCH)
        pieces = cdiv(_STREAMED_BYTES * across, strips * strip_bytes * layout.piece)
        programs = (
            min(cdiv(strips * strip_bytes * depth, _BYTES_PER_SPLIT * cores), speeds.PROGRAMS_PER_CORE)
            * cores
        )
        splits = cdiv(programs, across) if cores > 1 else 1
    else:
        if downs > 1 or strips < cores:
            downs = min(round_up(downs, cores), cdiv(rows, height))
        most = max(_BLOCK_BYTES // (cdiv(rows, downs) * layout.strip * dtypes.FLOAT32.itemsize), 1)
        across = _balanced(
            strips, min(most, cdiv(_SHORTEST_STRETCH, strip_bytes)) if layout.sums_lines else 1, downs, cores
        )
        pieces = max(_BLOCK_BYTES // (cdiv(strips, across) * strip_bytes * layout.piece), 1)
    block_depth = round_up(cdiv(depth, cdiv(depth, pieces * layout.piece)), layout.piece)
    steps = cdiv(cdiv(depth, block_depth), splits)
    along = (rows, round_up(cdiv(rows, downs), height)), (columns, cdiv(strips, across) * layout.strip)
    return Blocks(problem.array("x").size // depth, taps, *along, (depth, block_depth), steps)


def _balanced(strips: int, most: int, downs: int, cores: int) -> int:
    """The number of blocks, of up to `most` strips, with which the busiest core has the least to do."""

    def busiest(count: int) -> int:
        return cdiv(count * downs, cores) * cdiv(strips, count)

    return min(range(cdiv(strips, most), cdiv(strips, most) + 2 * cores), key=busiest)
