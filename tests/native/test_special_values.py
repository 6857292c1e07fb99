"""Each elementwise rule gives what XLA gives at signed zeros, halves, subnormals, infinities and NaN."""

import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_kernels.problems.formula import IDENTITIES, PRIMITIVES
from tests.native.kernels import like, run

pytestmark = pytest.mark.short


def widened(x):
    return x.astype(jnp.promote_types(x.dtype, np.float32))


TYPES = [np.float32, np.float64, jnp.bfloat16, np.float16]
ON_INTEGERS = {"and", "or", "xor", "not", "clz", "population_count"}
# Those that take parameters, or that lax has under another name.
SPELLED = {
    "add_any": [],
    "bitcast_convert_type": [lambda x: lax.bitcast_convert_type(x, f"i{x.dtype.itemsize}")],
    "convert_element_type": [lambda x, to=to: x.astype(to) for to in (*TYPES, np.int32, np.uint8)],
    "fma": [lambda x, y, z: lax.fma(*map(widened, (x, y, z)))] * hasattr(lax, "fma"),
    # Neither side has relative accuracy near their roots, and each JAX has another `digamma(0)`.
    "digamma": [lambda x: lax.digamma(jnp.where(abs(x) < jnp.finfo(x.dtype).tiny, 1, x)) + 16],
    "lgamma": [lambda x: lax.lgamma(x) + 4],
    "integer_pow": [lambda x, y=y: x**y for y in (-3, -2, -1, 0, 1, 2, 3, 6)],
    "max": [lax.max, jax.nn.relu, lambda x: jnp.maximum(0, x), lambda x: jnp.maximum(x, -0.0)],
    "min": [lax.min, lambda x: jnp.minimum(x, 0), lambda x: jnp.minimum(-0.0, x)],
    "polynomial": [lambda x: lax.polynomial(x, [x * 0 + 1, x * 0 + 2])] * hasattr(lax, "polynomial"),
    "pow": [lax.pow, *(lambda x, y=y: x**y for y in (-2.0, 0.0, 0.5, 5.0))],
    "reduce_precision": [lambda x: lax.reduce_precision(x, 4, 3), lambda x: lax.reduce_precision(x, 8, 5)],
    "round": [jnp.round, lax.round],
    "select_n": [lambda x, y: lax.select(x < y, x, y)],
}
FUNCTIONS = {
    f"{name} {i}": function
    for name, backends in PRIMITIVES.items()
    if "cpu" in backends and name not in IDENTITIES | ON_INTEGERS and not name.startswith("shift")
    for i, function in enumerate(SPELLED.get(name, [getattr(lax, name, None)]))
    if function
}


def special_values(dtype):
    info = jnp.finfo(dtype)
    eps, tiny = float(info.eps), float(info.tiny)
    sizes = [
        0,
        tiny / 4,
        tiny,
        eps**2,
        0.25,
        0.5 - eps / 4,
        0.5,
        1,
        1.5,
        2,
        2.5,
        30,
        1 / eps + 1,
        info.max,
        np.inf,
    ]
    return np.array([*(sign * float(size) for size in sizes for sign in (1, -1)), np.nan]).astype(dtype)


def without_subnormals(x):
    return np.where(abs(x) < jnp.finfo(x.dtype).tiny, np.copysign(np.zeros_like(x), x), x)


def arity(function):
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters)


def disagreements(ours, theirs):
    """Where they differ in kind, in a zero's sign, or by more than a few last places."""
    if not jnp.issubdtype(theirs.dtype, jnp.floating):
        return ours != theirs
    info, (ours, theirs) = jnp.finfo(theirs.dtype), np.float64([ours, theirs])
    is_close = np.isclose(ours, theirs, 16 * float(info.eps), 2 * float(info.tiny), equal_nan=True)
    return ~is_close | ((ours == 0) & (theirs == 0) & (np.signbit(ours) != np.signbit(theirs)))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("dtype", TYPES)
def test_every_rule(dtype, count):
    functions = {name: function for name, function in FUNCTIONS.items() if arity(function) == count}
    operands = np.array(list(itertools.product(special_values(dtype), repeat=count))).T
    operands = np.pad(operands, [(0, 0), (0, -operands.shape[1] % 8)]).reshape(count, -1, 8)

    def kernel(*refs):
        def row(i, _):
            i = i.astype(np.int32)
            for ref, function in zip(refs[count:], functions.values(), strict=True):
                ref[i] = function(*(operand[i] for operand in refs[:count]))

        lax.fori_loop(0, operands.shape[1], row, None)

    in_xla = jax.jit(lambda *operands: [function(*operands) for function in functions.values()])
    with jax.enable_x64():
        expected = jax.device_get(in_xla(*operands))
        flushed = jax.device_get(in_xla(*without_subnormals(operands)))  # As most of XLA's rules take them.
        actual = run(kernel, *operands, out_shape=[like(x.shape, x.dtype) for x in expected])
    wrong = {
        name: [(*operands[:, i, j].tolist(), ours[i, j].item(), theirs[i, j].item()) for i, j in places[:6]]
        for name, ours, theirs, other in zip(functions, actual, expected, flushed, strict=True)
        if len(places := np.argwhere(disagreements(ours, theirs) & disagreements(ours, other)))
    }
    assert not wrong, "\n".join(f"{name}: {cases}" for name, cases in wrong.items())
