"""A formula's constant factors as run-time sizes. The divisor of a mean changes with the image."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.cpu.dynamic import Dynamic
from pallas_kernels.language.indices import Index, int32
from pallas_kernels.problems import dtypes
from pallas_kernels.problems.formula import Formula, Scalar, Source

_CHEAP = (0.5, 1, 2)  # LLVM turns a division by one of these into a quicker instruction.


class _Bits(NamedTuple):
    """Stands for a `Scalar`, as int32 words given at run time. One of a half type travels as an f32."""

    words: Sequence[Index]
    dtype: np.dtype

    @property
    def value(self) -> jax.Array:
        words = jnp.stack(list(map(int32, self.words))).squeeze()
        return lax.bitcast_convert_type(words, dtypes.accumulator(self.dtype)).astype(self.dtype)


def dynamic(formula: Formula) -> Formula:
    """The formula with the constants of its products and quotients as `Dynamic`s."""

    def given(source: Source) -> Source:
        if isinstance(source, int) or not dtypes.is_float(source.dtype) or abs(source.value) in _CHEAP:
            return source
        words = np.array([source.value], dtypes.accumulator(source.dtype)).view(np.int32)
        return cast(Scalar, _Bits(list(map(Dynamic, words.tolist())), source.dtype))

    steps = (
        step._replace(sources=tuple(map(given, step.sources)))
        if step.operation.name in ("mul", "div")
        else step
        for step in formula.steps
    )
    return formula._replace(steps=tuple(steps))
