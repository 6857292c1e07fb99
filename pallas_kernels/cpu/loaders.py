"""How the main loop reads its operands: packed into a stage, or where they lie."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import scalars as s
from pallas_kernels.contraction import Terms
from pallas_kernels.cpu import grid
from pallas_kernels.cpu.sources import Plain, Source
from pallas_kernels.cpu.tiling import COLUMN, PANEL, PART, WORD, Run, Stage, Tiling
from pallas_kernels.scalars import Scalar, span

Position = Mapping[str, Scalar]  # Within the block, by axis.


def index(origin: Scalar, terms: Terms, position: Position) -> Scalar:
    return s.add(origin, *(s.mul(position[axis], factor) for axis, factor in terms))


@dataclasses.dataclass(frozen=True)
class Loader:
    """Reads tiles from `source`, whose dimensions are `origin + terms`."""

    t: Tiling
    source: Source
    dims: Sequence[tuple[Scalar, Terms]]
    dtype: np.dtype

    def tile(self, position: Position) -> jax.Array:
        """A scalar, with an axis of lanes if the operand has that, and then one of parts if there are any."""
        t = self.t
        starts = [index(origin, terms, position) for origin, terms in self.dims]
        lengths = {t.c.k[-1]: t.depth, PART: t.depth} if t.depth > 1 else {}
        lengths |= {t.lane_axis: t.lanes, COLUMN: t.lanes}
        along = {
            i: lengths[axis] for i, (_, terms) in enumerate(self.dims) for axis, _ in terms if axis in lengths
        }
        return self.source.read(starts, along).astype(self.dtype)


def loader(t: Tiling, stage: Stage, source: Source, stage_ref: Any, at: grid.Point) -> Loader:
    """Packs the block, if the stage is a packed one."""
    if not stage.is_packed:
        dims = [(s.sub(at.shift(dim), dim.reach(t.blocks)[0]), dim.terms) for dim in stage.dims]
        return Loader(t, source, dims, stage.dtype)
    s.when(at.has_terms, _Packer(t, stage, source, stage_ref, at).pack)
    return Loader(t, Plain(stage_ref), [(run.origin, run.terms) for run in stage.runs], stage.dtype)


@dataclasses.dataclass(frozen=True)
class _Packer:
    """Copies a block into its stage, in the operand's memory order, with zeros for padding."""

    t: Tiling
    stage: Stage
    source: Source
    stage_ref: Any
    at: grid.Point

    def pack(self, places: Mapping[Run, Scalar] | None = None) -> None:
        places = places or {}
        remaining = [run for run in self.stage.runs if run not in places]
        if not remaining:
            return self._copy(places)
        run = min(remaining, key=lambda run: (run.dim, -run.step))
        s.each(
            s.steps(self._needed(run), run.chunk), lambda i: self.pack({**places, run: s.mul(i, run.chunk)})
        )

    def _needed(self, run: Run) -> Scalar:
        """How much of the run this block uses."""
        (axis, factor), *others = run.terms
        if axis in (PANEL, WORD):
            return s.steps(self.at.extents[self.t.c.n if axis == PANEL else self.t.c.k[-1]], run.step)
        return run.extent if others or factor < 0 or axis in (COLUMN, PART) else self._whole_tiles(axis)

    def _whole_tiles(self, axis: str) -> Scalar:
        unit = self.t.unit(axis)
        return s.mul(s.steps(self.at.extents[axis], unit), unit)

    def _copy(self, places: Mapping[Run, Scalar]) -> None:
        runs, dims = self.stage.runs, self.stage.dims
        chunks = {run.dim: run.chunk for run in runs if run.chunk > 1}
        starts = [
            s.add(self.at.shift(dim), *(s.mul(places[run], run.step) for run in runs if run.dim == i))
            for i, dim in enumerate(dims)
        ]
        piece = self.source.read(starts, chunks).astype(self.stage.dtype)
        order = list(chunks)
        if order != sorted(order):
            piece = piece.T
        inside = []
        for i, dim in enumerate(dims):
            if needs_zeros(self.t, self.stage, i):
                place = s.int32(s.add(grid.block_start(self.t, dim, self.at.starts), starts[i]))
                if i in chunks:
                    place = place + lax.broadcasted_iota(np.int32, piece.shape, order.index(i))
                inside.append((place >= 0) & (place < dim.size))
        if inside:
            piece = jnp.where(functools.reduce(jnp.logical_and, inside), piece, jnp.zeros_like(piece))
        self.stage_ref[tuple(span(places[run], run.chunk if run.chunk > 1 else None) for run in runs)] = piece


def needs_zeros(t: Tiling, stage: Stage, i: int) -> bool:
    """Whether elements outside the operand's dimension `i` enter a sum: padding, or the last vector of k."""
    dim = stage.dims[i]
    if dim == t.c.plain(t.c.k[-1]):
        return dim.size % t.unit(t.c.k[-1]) != 0
    only_taps = bool(dim.terms) and all(axis in t.c.phases for axis, _ in dim.terms) and dim.terms[0][1] > 0
    return t.c.pads(dim) and not only_taps


def needs_packing(t: Tiling, stage: Stage) -> bool:
    return t.depth > 1 or any(needs_zeros(t, stage, i) for i in range(len(stage.dims)))
