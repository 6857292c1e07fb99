"""What the user allows a whole program: another algorithm for convolutions, and rounded activations.

Gradients are those of the unrounded products. So a program that has been differentiated rounds nothing. JAX's
name stack tells of a derivative taken inside the program, and `witness` of one taken from outside.
"""

from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Jaxpr


class Liberties(NamedTuple):
    algorithm: str = "direct"
    activations: str | None = None

    @staticmethod
    def named(name: str) -> "Liberties":
        algorithm, _, activations = name.partition("_")
        return Liberties(algorithm, activations or None)

    @property
    def name(self) -> str:
        return "_".join(filter(None, self))

    @property
    def unrounded(self) -> "Liberties":
        return self._replace(activations=None)

    def within(self, outer: "Liberties") -> "Liberties":
        """These, and those of the program round them."""
        algorithm = outer.algorithm if self.algorithm == NONE.algorithm else self.algorithm
        return Liberties(algorithm, self.activations or outer.activations)


NONE = Liberties()

# An identity on a program's results. Its derivative is marked, on the results and on their tangents.
witness = core.Primitive("witness")
witness.def_impl(lambda x, is_differentiated: x)
witness.def_abstract_eval(lambda x, is_differentiated: x)
mlir.register_lowering(witness, lambda _, x, is_differentiated: [x])
batching.defvectorized(witness)
ad.primitive_jvps[witness] = lambda primals, tangents, **_: tuple(
    witness.bind(*own, is_differentiated=True) for own in (primals, tangents)
)
ad.primitive_transposes[witness] = lambda cotangent, _, **__: [
    witness.bind(ad.instantiate_zeros(cotangent), is_differentiated=True)
]


def witnessed(results: object) -> object:
    def marked(x: object) -> object:
        is_float = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, np.inexact)
        return witness.bind(x, is_differentiated=False) if is_float else x

    return jax.tree.map(marked, results)


def is_differentiated(jaxpr: Jaxpr) -> bool:
    return any(
        equation.params.get("is_differentiated") or traces.is_derivative(equation)
        for equation in jaxprs.walk(jaxpr)
    )
