"""What a product's `precision` asks for. Sums in f32 of the whole factors meet each of these algorithms."""

from collections.abc import Iterable

import numpy as np
from jax import lax

from pallas_kernels.problems import dtypes

Precision = tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset | None

_PARTS: dict[Precision, int] = {
    lax.DotAlgorithmPreset.F32_F32_F32: 0,
    lax.DotAlgorithmPreset.BF16_BF16_F32: 1,
    lax.DotAlgorithmPreset.BF16_BF16_F32_X3: 2,
    lax.DotAlgorithmPreset.BF16_BF16_F32_X6: 3,
}


def is_algorithm(precision: Precision) -> bool:
    return not isinstance(precision, tuple | None)


def is_met(precision: Precision, arrays: Iterable[np.dtype]) -> bool:
    """Whether the CPU's kernels are as precise as is asked, for factors and a result of these dtypes."""
    own = set(arrays)
    are_narrow, are_exact = own <= {dtypes.FLOAT32, dtypes.BFLOAT16}, all(x.kind in "iu" for x in own)
    return not is_algorithm(precision) or are_exact or (precision in _PARTS and are_narrow)


def parts(precision: Precision, factors: Iterable[np.dtype], sums: np.dtype) -> int:
    """The bf16s whose sum may stand for each element of the factors, or 0 if none may."""
    if sums != dtypes.FLOAT32:
        return 0
    return 1 if set(factors) == {dtypes.BFLOAT16} else _PARTS.get(precision, 0)
