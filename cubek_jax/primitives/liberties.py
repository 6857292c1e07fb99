"""What the user allows a whole program: another algorithm for convolutions, and rounded activations.

Gradients are those of the unrounded products. So a program that has been differentiated rounds nothing. JAX's
name stack tells of a derivative taken inside the program, and `witness` of one taken from outside.
"""

from typing import Literal, NamedTuple, TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from pallas_kernels.support import jaxprs
from pallas_kernels.support.compat import traces
from pallas_kernels.support.jaxprs import Jaxpr

Tree = TypeVar("Tree")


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

# An identity on a program's arguments and results. Its derivative is marked, on the values and the tangents.
witness = core.Primitive("witness")
witness.def_impl(lambda x, role: x)
witness.def_abstract_eval(lambda x, role: x)
mlir.register_lowering(witness, lambda _, x, role: [x])
batching.defvectorized(witness)
ad.primitive_jvps[witness] = lambda primals, tangents, role: tuple(
    witness.bind(*own, role="derivative") for own in (primals, tangents)
)
ad.primitive_transposes[witness] = lambda cotangent, _, role: [
    witness.bind(ad.instantiate_zeros(cotangent), role=role)
]


def witnessed(tree: Tree, role: Literal["argument", "result"]) -> Tree:
    def marked(x: object) -> object:
        is_array = isinstance(x, jax.core.Tracer) and isinstance(x.aval, jaxprs.Aval)
        return witness.bind(x, role=role) if is_array else x

    return jax.tree.map(marked, tree)


def may_round(jaxpr: Jaxpr) -> bool:
    """Whether a program is sure not to be differentiated. A forward pass may give nothing but residuals."""
    equations = list(jaxprs.walk(jaxpr))
    roles = {equation.params["role"] for equation in equations if equation.primitive is witness}
    return "result" in roles and "derivative" not in roles and not any(map(traces.is_derivative, equations))
