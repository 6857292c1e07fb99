"""Describes a product as rows of activations times codes of `[taps, depth, columns]`.

An int32 sum spans one *group* along the depth, whose codes share a scale, as its activations do. If the
weights' blocks lie across the columns instead, their scales are *folded* into the activations before those
are rounded, once for each block of columns. A *piece* of the depth and a *strip* of the columns make a stage.
A few rows need no stage: they *stream* the codes through registers.
"""

import math
from typing import NamedTuple

import numpy as np

from pallas_kernels.cpu.block_product import Partition
from pallas_kernels.cpu.matmul.constraints import most_accumulators
from pallas_kernels.planning import instructions
from pallas_kernels.planning.device import CACHE_LINE, Cpu
from pallas_kernels.planning.instructions import Instruction
from pallas_kernels.problems import Product, Quantized, dtypes
from pallas_kernels.problems.geometry import MAX_AXIS, cdiv
from pallas_kernels.problems.quantization import KINDS

WORD = 4  # The bytes in a lane, which one instruction multiplies and adds up.
_PIECE = 128  # A stage of so many terms stays in L1.
# The most activations that share a scale. A language model's channels differ far more than an image's.
_GROUP, _IMAGES_GROUP = 32, 128
_FEWEST_IN_GROUP = 8  # With fewer, scaling the sums would take as long as multiplying floats.
_STRIP_VECTORS = 4  # Interleaving four lines gives so many at once.
_MOST_ROWS, _UNROLL = 8, 8  # Of a partition. Each row has its address in a register.
_FEW_PARTITIONS = 6  # Under so many, it pays to even out their heights.
_THIN = 8  # Up to so many rows, a matmul waits for memory.


class Scaling(NamedTuple):
    """How the weights' scales lie.

    Attributes:
      folds: whether each term has a scale of its own, which the activations take.
      block: the terms that share a scale, or if it folds the columns. With 0 they all do.
      is_uniform: whether all the columns have the same scales.
    """

    folds: bool
    block: int
    is_uniform: bool


class Layout(NamedTuple):
    """What the kernels are compiled for.

    Attributes:
      offset: what is added to each code, so that the instruction can take it.
      scaling: None where bytes multiply bytes, exactly.
      sums_lines: whether the codes lie as `[depth, columns]`, and not as `[columns, depth]`.
      refines: whether a group with an outlier is rounded a second time.
      is_ragged: whether the last piece, and whether the last strip, overhangs the codes.
    """

    partition: Partition
    lanes: int
    bits: int
    offset: int
    scaling: Scaling | None
    sums_lines: bool
    streams: bool
    refines: bool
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
    def folds(self) -> bool:
        return bool(self.scaling and self.scaling.folds)

    @property
    def block(self) -> int:
        return self.scaling.block if self.scaling else 0

    @property
    def span(self) -> int:
        """The terms of a stage, or if it folds the columns, that are sure to share their scales."""
        return math.gcd(self.block, self.strip if self.folds else self.piece)

    @property
    def spans(self) -> int:
        return (self.strip if self.folds else self.piece) // self.span


def sizes_of(problem: Product) -> tuple[int, int, int, int]:
    """The rows, the taps, the depth and the columns."""
    taps = math.prod(window.taps for window in problem.form.windows)
    return math.prod(problem.y.shape[:-1]), taps, problem.x.shape[-1], problem.y.shape[-1]


def is_thin(problem: Product) -> bool:
    return problem.is_quantized and sizes_of(problem)[0] <= _THIN and not problem.form.windows


def layout_of(problem: Product, device: Cpu) -> Layout | None:
    """Lays a problem out, or gives None if the kernels cannot run it."""
    if not _is_rows_times_weights(problem):
        return None
    if isinstance(problem.w, Quantized):
        return _for_codes(problem, problem.w, device)
    instruction = instructions.for_bytes(device.dots, *(factor.dtype for factor in problem.factors))
    if not instruction or problem.accumulator != dtypes.INT32:
        return None
    # One side must be signed and the other not, and it is the weights that change.
    is_signed = problem.x.dtype == np.int8
    offset = 0 if problem.w.dtype != problem.x.dtype else 128 if is_signed else -128
    return _laid_out(problem, device, instruction, 8, offset, None)


def _is_rows_times_weights(problem: Product) -> bool:
    form, instances = problem.form, slice(-problem.form.rank)
    return (
        (problem.slot, form.groups, form.transpose_x) == ("y", 1, False)
        and not isinstance(problem.x, Quantized)
        and math.prod(problem.w.shape[instances]) == 1
        and problem.x.shape[instances] == problem.y.shape[instances]
        and (not problem.bias or problem.bias.size == problem.y.shape[-1])
        and max(problem.x.size, problem.result.size) <= MAX_AXIS
    )


def _for_codes(problem: Product, weights: Quantized, device: Cpu) -> Layout | None:
    kind, taps = KINDS[weights.quantization.kind], weights.scales.shape[:-2]
    instruction = instructions.for_codes(device.dots, kind.bits)
    terms, columns = list(weights.sharing)[problem.form.order("w")]
    block, others = (columns, terms) if terms == 1 else (terms, columns)
    if not (
        instruction
        and problem.form.activations == "int8"
        and kind.mantissa is None
        and dtypes.is_float(problem.x.dtype)
        and problem.accumulator == dtypes.FLOAT32
        and (taps == weights.shape[:-2] or math.prod(taps) == 1)
        and others <= 1
    ):
        return None
    scaling = Scaling(terms == 1, block, not others)
    return _laid_out(problem, device, instruction, kind.bits, instruction.offset(kind.bits), scaling)


def _laid_out(
    problem: Product, device: Cpu, instruction: Instruction, bits: int, offset: int, scaling: Scaling | None
) -> Layout | None:
    (rows, _, depth, columns), sums_lines = sizes_of(problem), not problem.form.transpose_w
    folds, block, _ = scaling or Scaling(False, 0, False)
    lanes, in_word = device.lanes(dtypes.INT32), WORD * 8 // bits
    read, usual = lanes * in_word, min(_PIECE, 1 << (depth - 1).bit_length())
    # Each instruction but the plain dot needs registers for its own steps.
    most_sums = most_accumulators(device) * (3 if instruction.slots == 1 else 2) // 3
    if sums_lines:
        streams = bool(scaling) and not folds and rows * in_word <= most_sums
        strip, piece = read, _GROUP if is_thin(problem) else max(usual, _GROUP)
    else:
        is_aligned = folds or block % read == 0 or read % block == 0
        streams = bool(scaling) and is_aligned and rows * _STRIP_VECTORS <= most_sums
        strip = _STRIP_VECTORS * lanes if not streams else math.gcd(block, _PIECE) if folds else lanes
        piece = read if streams else max(usual, read)
    longest = min(
        _IMAGES_GROUP if problem.form.windows or not scaling else _GROUP, instruction.longest_sum, piece
    )
    group = longest if folds else math.gcd(block, longest)
    if group < max(_FEWEST_IN_GROUP, 0 if sums_lines else in_word) or (folds and block % lanes):
        return None
    if streams:
        # Memory is fastest when it is read in order. So a step takes only the lines that fill a cache line.
        shape = (rows, 1, strip) if sums_lines else (rows, CACHE_LINE // device.vector_bytes, lanes)
    else:
        vectors = math.gcd(device.registers // 8, block // lanes if folds else 0)
        shape = _height(rows, min(most_sums // vectors, _MOST_ROWS)), vectors, lanes
    unroll, is_swapped = 1 if streams else min(group // WORD, _UNROLL), problem.x.dtype == np.uint8
    partition = Partition(*shape, dtypes.INT32, 1, unroll, on_words=instruction, is_swapped=is_swapped)
    refines = bool(scaling) and not problem.form.windows and (sums_lines or not streams)
    is_ragged = depth % piece != 0, columns % strip != 0
    return Layout(
        partition, lanes, bits, offset, scaling, sums_lines, streams, refines, group, piece, strip, is_ragged
    )


def _height(rows: int, tallest: int) -> int:
    return cdiv(rows, cdiv(rows, tallest)) if rows < _FEW_PARTITIONS * tallest else tallest
