"""`ck.jit` and `ck.accelerated` stand in for `jax.jit`, whatever the program holds."""

import copy
import functools
import gc
import inspect
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels.support import jaxprs
from tests.checks import random
from tests.fusion import layers
from tests.transforms.comparing import output, python

X, W = random((2, 16, 16, 16), (1, 1, 16, 16))
W /= 4


def layer(x, w):
    return jnp.tanh(layers.conv(x, w))


def loss(function):
    return jax.value_and_grad(lambda x, w: function(x, w).sum(), (0, 1))


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    assert layers.errors(actual, expected).max() < 1e-5


def is_fused(lowered):
    return "cubek_conv" in lowered.as_text() and "stablehlo.convolution" not in lowered.as_text()


@jax.custom_vjp
def reversing(x):
    return x


reversing.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


def with_a_ref(x, w):
    total = jax.new_ref(layer(x, w))
    total[...] += layer(total[...], w)
    return total[...]


PROGRAMS = {
    "scan": loss(lambda x, w: lax.scan(lambda x, w: (layer(x, w), None), x, jnp.stack([w, -w]))[0]),
    "cond": loss(lambda x, w: lax.cond(w.sum() < 100, layer, lambda x, w: x, x, w)),
    "while": lambda x, w: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(s[1], w)), (0, x)),
    "checkpoint": loss(lambda x, w: layer(jax.checkpoint(layer)(x, w), w)),
    "custom_vjp": loss(lambda x, w: layer(reversing(layer(x, w)), w)),
    "keys": loss(lambda x, w: layer(x, w) * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape)),
    "refs": with_a_ref,
    "complex": lambda x, w: abs(jnp.fft.fft(layer(x, w)) * 1j),
    "sort": lambda x, w: jnp.sort(layer(x, w))[..., ::2].cumsum(1),
    "integers": lambda x, w: ((layer(x, w) * 4).astype(np.int8) // 3, (layer(x, w) > 0).sum(0)),
    "empty": lambda x, w: (layer(x, w)[:0] + 1, jnp.concatenate([layer(x, w), x[:0]]), x, 1.0, w.sum()),
    "ours": loss(lambda x, w: ck.avg_pool(ck.conv(x, w, w[0, 0, 0], epilogue=jax.nn.gelu) * x, 2, 2) ** 2),
    "quantized": lambda x, w: jnp.tanh(ck.matmul(2 * layer(x, w), ck.quantize(w[0, 0], "int4"))),
    "named": lambda x, w: (
        ck.conv(layer(x, w), w, blueprint=ck.Blueprint.unit()) + ck.conv(x, w, backend="xla")
    ),
    "winograd": lambda x, w: ck.conv(2 * layer(x, w), jnp.tile(w, (3, 3, 1, 1)), algorithm="winograd") ** 2,
}


@pytest.mark.short
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    lowered = ck.jit(PROGRAMS[name]).lower(X, W)
    assert is_fused(lowered) or name == "named"
    actual, expected = lowered.compile()(X, W), jax.jit(PROGRAMS[name])(X, W)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)
    assert_close(actual, expected)


@pytest.mark.short
@pytest.mark.parametrize(
    "transform",
    [
        loss,
        lambda f: lambda x, w: jax.vmap(f, (0, None))(jnp.stack([x, -x]), w),
        lambda f: lambda x, w: jax.jvp(f, (x, w), (x, w)),
        lambda f: jax.grad(lambda x, w: jnp.square(loss(f)(x, w)[1][1]).sum()),
        lambda f: ck.jit(lambda x, w: f(f(x, w), w)),
    ],
    ids=["grad", "vmap", "jvp", "second order", "nested"],
)
def test_it_can_be_transformed(transform):
    assert is_fused(jax.jit(transform(ck.jit(layer))).lower(X, W))
    assert_close(transform(ck.jit(layer))(X, W), jax.jit(transform(layer))(X, W))


@pytest.mark.short
def test_effects_run_once_and_in_order():
    seen = []

    @ck.jit
    def function(x, w):
        for i in range(3):
            jax.debug.callback(lambda y, i=i: seen.append((i, y.shape)), layer(x, w)[: 2 - i], ordered=True)

    function(X, W)
    jax.effects_barrier()
    assert seen == [(i, (2 - i, 16, 16, 16)) for i in range(3)]


@pytest.mark.short
def test_it_takes_the_arguments_of_jax_jit():
    @ck.jit(static_argnums=[2], static_argnames="name", donate_argnames="x")
    def function(x, w, times, *, name):
        """Repeats."""
        return {name: functools.reduce(layer, [w] * times, x)}

    x = jnp.asarray(X)
    assert (function.__name__, function.__doc__) == ("function", "Repeats.")
    assert function.eval_shape(x, W, 1, name="y")["y"].shape == X.shape
    assert is_fused(function.trace(x, W, 1, name="y").lower())
    assert [plan.op for plan in ck.explain(function, x, W, 2, name="y")] == ["conv"] * 2
    assert_close(function(x, W, 2, name="y"), {"y": layer(layer(X, W), W)})
    assert x.is_deleted()
    with pytest.raises(TypeError, match="takes a function"):
        ck.jit(3)


def test_one_function_is_traced_once_and_then_let_go():
    traces = []

    def function(x):
        traces.append(x.shape)
        return x + 1

    assert [ck.jit(function)(np.ones(1)).item() for _ in range(2)] == [2, 2]
    kept, reference = ck.jit(function), weakref.ref(function)
    del function
    assert kept(np.ones(2)).shape == (2,) and traces == [(1,), (2,)]
    del kept
    gc.collect()
    assert reference() is None


@pytest.mark.short
@pytest.mark.parametrize("how", [ck.jit, lambda f: ck.accelerate(jax.jit(f)), lambda f: ck.jit(ck.jit(f))])
def test_closed_over_weights_are_freed(how):
    def built(w):
        return how(lambda x: layer(x, 2 * w) + layer(x, w))

    w = jnp.array(W)
    reference, function = weakref.ref(w), built(w)
    del w
    assert_close(function(X), layer(X, 2 * W) + layer(X, W))
    del function
    gc.collect()
    assert reference() is None


def pickled(function):
    import cloudpickle

    return cloudpickle.loads(cloudpickle.dumps(function))


@pytest.mark.short
@pytest.mark.parametrize(
    "changed", [functools.wraps(jnp.sin), functools.wraps(ck.jit(abs)), copy.copy, copy.deepcopy, pickled]
)
def test_a_wrapper_or_a_copy_keeps_the_function(changed):
    function = changed(ck.jit(lambda x, times: times * x if times else x, static_argnums=1))
    gc.collect()
    assert function(1, 2) == 2


@pytest.mark.short
@pytest.mark.parametrize("jit", [ck.jit, jax.jit])
def test_a_pickled_jit_is_what_it_was(jit):
    assert is_fused(jax.jit(pickled(jit(lambda x, w: layer(x, w)))).lower(X, W)) == (jit is ck.jit)


@pytest.mark.short
@pytest.mark.parametrize("kind", [lambda f: f, functools.partial, jax.jit, ck.jit])
def test_it_has_the_attributes_that_jax_jit_gives(kind):
    def function(x: float, scale=2) -> float:
        """Doubles."""
        return scale * x

    function = kind(function)
    function.inputs = ["x"]
    ours, theirs = ck.jit(function), jax.jit(function)
    assert ours.inputs is function.inputs and ours.__wrapped__ is function
    assert (ours.__name__, inspect.signature(ours)) == (theirs.__name__, inspect.signature(theirs))
    assert ours.__doc__ == theirs.__doc__ and ours.lower(1).compile()(1) == 2


@pytest.mark.short
def test_accelerated_holds_inside_and_in_its_own_thread(monkeypatch):
    from cubek_jax.programs.fusion import reading

    fusions, read = [], reading.read
    monkeypatch.setattr(reading, "read", lambda *program: fusions.append(1) or read(*program))
    function = jax.jit(lambda x, w: layer(x, w))
    expected = function(X, W)
    with ck.accelerated():
        thread = threading.Thread(target=function, args=(X, W))
        thread.start()
        thread.join()
        assert not fusions
        with ck.accelerated():
            assert_close(function(X, W), expected)
        assert_close(function(X, W), expected)
    assert fusions == [1]
    assert not is_fused(function.lower(X, W))


def test_explain_says_what_accelerated_does():
    function = jax.jit(layer)
    with ck.accelerated():
        assert ck.explain(function, X, W)[0].problem.tail
    assert not ck.explain(function, X, W)


@pytest.mark.short
def test_clearing_the_cache_traces_again():
    scale = [1]
    function = ck.jit(lambda x, times: x * times * scale[0], static_argnums=np.int64(1))
    assert function(1, 2) == 2
    scale[0] = 3
    function.clear_cache()
    assert function(1, 2) == 6


def test_jaxs_errors_name_the_users_function():
    def branching(x):
        return x if x else -x

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"branching at \S*test_jit.py"):
        ck.jit(branching)(1.0)


@pytest.mark.short
def test_f64_in_a_program_that_is_lowered_without_x64():
    def function(x, w):
        y = layer(x, w)
        with jax.enable_x64():
            return (3 * y.astype(np.float64)).sum(0).astype(np.float32)

    assert_close(ck.jit(function)(X, W), jax.jit(function)(X, W))
    with jax.enable_x64():
        traced = ck.jit(layer).trace(np.float64(X), np.float64(W))
    assert is_fused(traced.lower())


def test_a_checkpoint_still_saves_memory():
    def temporary_bytes(wrap):
        def four(x, w):
            return functools.reduce(layer, [w] * 4, x)

        function = loss(lambda x, w: lax.scan(lambda x, _: (wrap(four)(x, w), None), x, length=4)[0])
        return ck.jit(function).lower(X, W).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(jax.checkpoint) < 0.5 * temporary_bytes(lambda function: function)


@pytest.mark.short
def test_other_platforms_and_exports_get_the_program_as_it_was():
    for platform in ("cuda", "tpu"):
        assert (
            "stablehlo.convolution"
            in ck.jit(layer).trace(X, W).lower(lowering_platforms=(platform,)).as_text()
        )
    shape = jax.export.symbolic_shape("batch, 16, 16, 16")
    exported = jax.export.export(ck.jit(layer))(jax.ShapeDtypeStruct(shape, X.dtype), W)
    assert_close(exported.call(X, W), layer(X, W))


@pytest.mark.short
def test_sharded_inputs():
    script = """
import jax
from jax.sharding import AxisType, PartitionSpec as P
import cubek_jax as ck
from tests.fusion.test_jit import W, X, assert_close, layer, loss

expected = jax.jit(loss(layer))(X, W)
ours = lambda x, w: jax.numpy.tanh(ck.conv(x, w))
mapped = lambda function: jax.shard_map(function, in_specs=(P("data"), P()), out_specs=P("data"))
for kind, function in [("Auto", layer), ("Explicit", ours), ("Explicit", mapped(ck.jit(layer)))]:
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (AxisType[kind],))):
        x, w = jax.device_put(X, P("data")), jax.device_put(W, P())
        actual = ck.jit(loss(function))(x, w)
        assert actual[1][0].sharding.is_equivalent_to(x.sharding, 4)
        assert {plan.backend for plan in ck.explain(ck.jit(loss(function)), x, w)} == {"cpu"}
    assert_close(actual, expected)
with jax.set_mesh(jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])):
    assert_close(ck.jit(loss(ours))(jax.device_put(X, P("data")), W), expected)
print("done")
"""
    assert "done" in output(python("-c", script, JAX_NUM_CPU_DEVICES="2"))


def test_fusing_does_not_reorder_effects():
    """The second sum reads what the first does, but may not join its kernel, which the write waits for."""

    def function(x, w):
        y, ref = layer(x, w), jax.new_ref(jnp.zeros(16))
        ref[...] = y.sum((0, 1, 2))
        return (y * ref[...]).sum((0, 1, 2))

    assert_close(ck.jit(function)(X, W), jax.jit(function)(X, W))


@pytest.mark.parametrize("rows", [1, 40])
def test_a_matmul_reads_a_transposed_factor_in_place(rows):
    def product(x, w):
        return jax.nn.relu(x.T @ w.T)

    x, w = random((512, rows), (2048, 512))
    assert not [work for work in ck.explain(ck.jit(product), x, w).works if work.op == "transpose"]
    np.testing.assert_allclose(ck.jit(product)(x, w), np.maximum(x.T @ w.T, 0), atol=1e-3)


@pytest.mark.short
def test_a_walk_looks_once_at_a_function_that_many_calls_share():
    function = jnp.sin
    for _ in range(10):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    assert len(list(jaxprs.walk(function.trace(1.0).jaxpr))) == 2 * 10
