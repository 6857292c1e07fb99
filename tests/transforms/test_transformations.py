"""Every op under vmap, higher derivatives, control flow, checkpoint, donation and export."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from tests.transforms.comparing import (
    assert_same,
    left_to_xla,
    like,
    on_kernels,
    ops,
    whole_numbers,
    with_vjp,
)

IMAGE, WEIGHTS = (6, 4, 4), (3, 2, 2, 6)
CONV = {"strides": (2, 1), "padding": [(1, 0), (0, 1)], "groups": 2}


def square(y):
    return y * y / 8


def unpool(y, **options):
    return ck.max_unpool(y, 5 * lax.stop_gradient(y).astype(np.int32), (4, 3), **options)


OPS = {
    "matmul": (functools.partial(ck.matmul, transpose_b=True, epilogue=square), [(5, 4), (3, 4), (3,)]),
    "conv": (functools.partial(ck.conv, epilogue=square, **CONV), [IMAGE, WEIGHTS, (6,)]),
    "conv_transpose": (functools.partial(ck.conv_transpose, **CONV), [(3, 4, 6), WEIGHTS, (4,)]),
    "max_pool": (functools.partial(ck.max_pool, window_shape=(3, 2), strides=2, padding=1), [IMAGE]),
    "avg_pool": (functools.partial(ck.avg_pool, window_shape=(2, 2), strides=1), [IMAGE]),
    "adaptive_avg_pool": (functools.partial(ck.adaptive_avg_pool, output_shape=(4, 3)), [IMAGE]),
    "adaptive_max_pool": (functools.partial(ck.adaptive_max_pool, output_shape=(4, 3)), [IMAGE]),
    "max_unpool": (unpool, [IMAGE]),
}
every_op = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.short] * (name in ("matmul", "max_pool"))) for name in OPS]
)


def looped(function, axes):
    """`vmap`, by a loop."""

    def mapped(*args):
        pairs = list(zip(args, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        results = [function(*(x if a is None else x.take(i, a) for x, a in pairs)) for i in range(size)]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *results)

    return mapped


def stacked(shapes, axes, size):
    return [s if axis is None else (*s[:axis], size, *s[axis:]) for s, axis in zip(shapes, axes, strict=True)]


def on_xla(op):
    return functools.partial(op, backend="xla")


@every_op
def test_nested_vmap_is_one_pass(name):
    op, shapes = OPS[name]
    inner, outer = (1, None, 1)[: len(shapes)], (None, 2, 0) if len(shapes) > 1 else (3,)
    args = whole_numbers(*stacked(stacked(shapes, inner, 2), outer, 3))
    mapped = jax.vmap(jax.vmap(op, inner), outer)
    expected = jax.jit(with_vjp(looped(looped(on_xla(op), inner), outer)))(*args)
    assert_same(on_kernels(with_vjp(mapped), *args), expected)
    assert ops(mapped, *args) == [name]
    assert "while" not in jax.jit(mapped).lower(*args).as_text()


@pytest.mark.parametrize("axes", [(-1, None, None), (None, -1, None), (None, None, -1), (-1, -1, -1)])
def test_vmap_over_any_operands(axes):
    op, shapes = OPS["matmul"]
    args = whole_numbers(*(s + (2,) * bool(axis) for s, axis in zip(shapes, axes, strict=True)))
    expected = jax.jit(with_vjp(looped(on_xla(op), axes)))(*args)
    assert_same(on_kernels(with_vjp(jax.vmap(op, axes)), *args), expected)
    assert_same(jax.jit(with_vjp(jax.vmap(on_xla(op), axes)))(*args), expected)


@pytest.mark.parametrize("name", ["conv", "conv_transpose", "max_pool"])
def test_per_example_gradients(name):
    op, shapes = OPS[name]
    axes = (0, None, None)[: len(shapes)]
    args = whole_numbers(*stacked(shapes, axes, 3))
    expected = jax.jit(looped(with_vjp(on_xla(op)), axes))(*args)
    assert_same(on_kernels(jax.vmap(with_vjp(op), axes), *args), expected)


@pytest.mark.parametrize("name", ["conv", "max_pool"])
def test_a_jacobian_maps_the_cotangent_alone(name):
    op, shapes = OPS[name]
    args = whole_numbers(*shapes)
    rows = functools.partial(jax.jacrev, argnums=len(args) // 2)
    expected = jax.jit(jax.jacfwd(ck.accelerate(on_xla(op)), len(args) // 2))(*args)
    assert_same(on_kernels(rows(op), *args), expected)


@pytest.mark.short
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_shared_weights_get_one_gradient(wrap):
    op, shapes = OPS["conv"]
    args = whole_numbers(*stacked(shapes, (0, None, None), 7))
    gradient = jax.grad(lambda *args: jax.vmap(wrap(op), (0, None, None))(*args).sum(), 1)
    (plan,) = (plan for plan in ck.explain(gradient, *args) if plan.op == "conv_weight_grad")
    assert plan.problem.result.size == args[1].size
    assert "conv_input_grad" not in ops(gradient, *args)


@pytest.mark.parametrize("name", ["conv", "max_pool"])
@pytest.mark.parametrize("size", [0, 1])
def test_vmap_over_no_element_or_one(name, size):
    op, shapes = OPS[name]
    axes = (0, None, None)[: len(shapes)]
    args = whole_numbers(*stacked(shapes, axes, size))
    one = jax.jit(with_vjp(on_xla(op)))(*whole_numbers(*shapes))
    y, (dx, *others) = on_kernels(with_vjp(jax.vmap(op, axes)), *args)
    assert_same((y, dx), (one[0][None][:size], one[1][0][None][:size]))
    assert_same(others, [size * gradient for gradient in one[1][1:]])


@pytest.mark.parametrize("mapped", ["stack", "scales", "floats"])
def test_quantized_operands_under_vmap(mapped):
    a, b = whole_numbers((2, 5, 8), (2, 8, 6))
    stack = jax.vmap(lambda w: ck.quantize(w.at[::4].set(7), "int4", block_size=4, axis=0))(b)
    first = jax.tree.map(lambda leaf: leaf[0], stack)
    w, axis = {
        "stack": (stack, 0),
        "floats": (first, None),
        "scales": (
            ck.QuantizedArray(
                first.values, stack.scales * jnp.array([1, 2])[:, None, None], first.quantization
            ),
            ck.QuantizedArray(None, 0, first.quantization),
        ),
    }[mapped]
    expected = with_vjp(lambda a: jax.vmap(lambda a, w: a @ w.dequantize(), (0, axis))(a, w))(a)
    assert_same(on_kernels(with_vjp(lambda a: jax.vmap(ck.matmul, (0, axis))(a, w)), a), expected)


def test_a_scan_over_quantized_layers():
    x, layers = whole_numbers((5, 8), (2, 8, 8))
    layers = jax.vmap(lambda w: ck.quantize(w.at[0, 0].set(127), "int8"))(layers)

    def model(product, x):
        return lax.scan(lambda x, w: (product(x, w), None), x, layers)[0]

    expected = with_vjp(functools.partial(model, lambda x, w: x @ w.dequantize()))(x)
    assert_same(on_kernels(with_vjp(functools.partial(model, ck.matmul)), x), expected)


def from_lax(name, *args):
    """The ops again, with derivatives that owe nothing to ours."""
    x = args[0][None]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=CONV["strides"],
        padding=CONV["padding"],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=2,
    )
    if name == "matmul":
        return square(args[0] @ args[1].T + args[2])
    if name == "conv":
        return square(convolve(x, args[1])[0] + args[2])
    if name == "conv_transpose":
        image = jax.ShapeDtypeStruct((1, 6, 4, 4), np.float32)
        return jax.linear_transpose(lambda x: convolve(x, args[1]), image)(x)[0][0] + args[2]
    # Near its input a pool is a matrix.
    matrix = jax.jacrev(on_xla(OPS[name][0]))(lax.stop_gradient(args[0]))
    return jnp.tensordot(matrix, args[0], 3)


@every_op
def test_second_derivatives(name):
    op, shapes = OPS[name]
    args = tuple(whole_numbers(*shapes, largest=2))
    directions = like(args)

    def derivatives(op, *args):
        gradient = jax.grad(lambda args: (op(*args) ** 3).sum())
        penalty = jax.grad(lambda args: sum((g * g).sum() for g in gradient(args)))
        return penalty(args), jax.jvp(gradient, (args,), (directions,))[1]

    expected = jax.jit(functools.partial(derivatives, functools.partial(from_lax, name)))(*args)
    assert_same(on_kernels(functools.partial(derivatives, op), *args), expected, 1e-5)


@jax.custom_vjp
def clipping(y):
    return jnp.sin(y)


clipping.defvjp(lambda y: (jnp.sin(y), y), lambda y, g: (jnp.clip(g * jnp.cos(y), -0.5, 0.5),))


@pytest.mark.parametrize("epilogue", [jax.nn.relu, jax.nn.gelu, clipping])
@pytest.mark.parametrize("argument", [0, 2])
def test_third_derivatives_through_an_epilogue(epilogue, argument):
    args = [x / 4 for x in whole_numbers((5, 4), (4, 3), (3,))]

    def derivative(function, *args):
        for _ in range(3):
            function = jax.grad(lambda *args, f=function: jnp.sin(f(*args)).sum(), argument)
        return function(*args)

    ours = functools.partial(derivative, functools.partial(ck.matmul, epilogue=epilogue, backend="xla"))
    expected = jax.jit(functools.partial(derivative, lambda a, b, bias: epilogue(a @ b + bias)))(*args)
    assert_same(jax.jit(ours)(*args), expected, 1e-4)


def test_forward_mode_needs_accelerate():
    op, shapes = OPS["matmul"]
    args = tuple(whole_numbers(*shapes))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(op, args, args)
    expected = jax.jvp(functools.partial(from_lax, "matmul"), args, args)
    assert_same(jax.jvp(ck.accelerate(op), args, args), expected)


def test_integer_operands_have_no_gradient_but_their_bias_has():
    a, b = whole_numbers((5, 4), (4, 3), dtype=np.int8)
    gradients = jax.grad(lambda *args: ck.matmul(*args).sum(), (0, 2), allow_int=True)(a, b, jnp.zeros(3))
    assert gradients[0].dtype == jax.dtypes.float0
    assert_same(gradients[1], jnp.full(3, 5.0))
    zeros = np.zeros(a.shape, jax.dtypes.float0)
    _, tangent = jax.jvp(ck.accelerate(lambda a: ck.matmul(a, b, out_dtype=np.float32)), (a,), (zeros,))
    assert_same(tangent, jnp.zeros((5, 3)))


def test_only_the_indices_of_a_pool_are_used():
    (x,) = whole_numbers(IMAGE)
    indices = OPS["max_pool"][0](x, return_indices=True)[1]
    gradient = jax.grad(lambda x: OPS["max_pool"][0](x, return_indices=True)[1].sum() * x.sum())(x)
    assert_same(gradient, jnp.full(IMAGE, indices.sum(), np.float32))


def block(x, w, **options):
    y = ck.conv(x, w, padding="SAME", epilogue=jax.nn.relu, **options)
    return ck.max_pool(y, (2, 2), 1, "SAME", **options)


BLOCK = [IMAGE, (2, 2, 4, 4)]


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(
            lambda f: lambda x, w: lax.scan(lambda x, _: (f(x, w), None), x, length=2)[0], id="scan"
        ),
        pytest.param(lambda f: lambda x, w: lax.cond(x[0, 0, 0] < 9, f, lambda x, _: x, x, w), id="cond"),
        pytest.param(functools.partial(jax.checkpoint, policy=ck.dots_saveable), id="checkpoint"),
    ],
)
def test_control_flow_and_checkpoint(wrap):
    args = whole_numbers(*BLOCK)
    assert_same(on_kernels(with_vjp(wrap(block)), *args), jax.jit(with_vjp(wrap(on_xla(block))))(*args))


@pytest.mark.short
@pytest.mark.parametrize(
    ("policy", "convolutions", "matmuls"),
    [
        (jax.checkpoint_policies.dots_saveable, 2, 4),
        (ck.dots_with_no_batch_dims_saveable, 2, 3),
        (ck.dots_saveable, 1, 2),
    ],
)
def test_checkpoint_policies(policy, convolutions, matmuls):
    @functools.partial(jax.checkpoint, policy=policy)
    def loss(x, w):
        y = ck.matmul(jnp.sin(block(x, w)), w[0, 0])
        return jnp.sin(jnp.sin(ck.matmul(y, y)) @ w[0, 0]).sum()

    args = whole_numbers(*BLOCK)
    passes = ops(jax.value_and_grad(loss, (0, 1)), *args)
    assert (passes.count("conv"), passes.count("matmul")) == (convolutions, matmuls)


def test_donation():
    x, w = whole_numbers(*BLOCK)
    expected = jax.jit(on_xla(block))(x, w)
    donated = x + 0
    assert_same(jax.jit(block, donate_argnums=0)(donated, w), expected)
    assert donated.is_deleted()


@every_op
def test_eval_shape(name):
    op, shapes = OPS[name]
    args = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    y, gradients = jax.eval_shape(with_vjp(op), *args)
    assert (y.shape, y.dtype) == (
        jax.eval_shape(functools.partial(from_lax, name), *whole_numbers(*shapes)).shape,
        jnp.bfloat16,
    )
    assert list(gradients) == args


@pytest.mark.short
@pytest.mark.parametrize("backend", [None, "xla"])
def test_export_gives_portable_code(backend):
    args, function = whole_numbers(*BLOCK), functools.partial(block, backend=backend)
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "tpu"])(*args)
    assert "custom_call" not in exported.mlir_module()
    assert_same(with_vjp(exported.call)(*args), jax.jit(with_vjp(block))(*args))
    assert not left_to_xla(jax.jit(function).lower(*args)) or backend == "xla"


def test_export_refuses_a_kernel_that_was_asked_for():
    with pytest.raises(ck.SetupError, match='backend="xla"'):
        jax.export.export(jax.jit(functools.partial(block, backend="cpu")))(*whole_numbers(*BLOCK))


def test_symbolic_shapes_stay_on_lax():
    x, w = whole_numbers((3, 4, 6), (5, 4, 2))
    function = functools.partial(ck.lax.conv_general_dilated, rhs=w, window_strides=[1], padding="SAME")
    exported = jax.export.export(jax.jit(function))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4, 6"), x.dtype)
    )
    assert_same(exported.call(x), lax.conv(x, w, [1], "SAME"))
