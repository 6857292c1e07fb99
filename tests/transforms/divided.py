"""Fused programs on four devices, beside `jax.jit`. test_processes.py gives them a process."""

import collections
import dataclasses
import functools
import math
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.native import targets
from pallas_kernels.planning.device import Cpu
from pallas_kernels.problems import Fused, Quantized, Sweep, leaves
from tests.checks import random
from tests.fusion import layers
from tests.fusion.test_loops import gru, gru_arguments

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
BOTH = ("data", "model")
short = functools.partial(pytest.param, marks=pytest.mark.short)
_COLLECTIVE = r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\((.*)"


def mesh_of(kind=AUTO):
    return jax.make_mesh((2, 2), BOTH, (kind, kind))


def put(mesh, arrays, specs):
    """One spec may stand for a whole subtree."""
    return jax.device_put(list(arrays), jax.tree.map(lambda spec: NamedSharding(mesh, spec), list(specs)))


def group_size(attributes):
    """XLA writes a collective's groups as lists, by their count and size, or by a mesh's axes."""
    if listed := re.search(r"groups=\{\{([\d,]+)\}", attributes):
        return listed[1].count(",") + 1
    if counted := re.search(r"groups=\[\d+,(\d+)\]", attributes):
        return int(counted[1])
    mesh, axes = re.search(r"groups=mesh\[(.*?)\].*? \{(.*?)\}", attributes).groups()
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
    return math.prod(
        int(part or sizes[axis]) for axis, part in re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", axes)
    )


def sent(compiled):
    """By kind, the bytes that a device receives for each array of a compiled program's collectives."""
    found = collections.defaultdict(list)
    for types, kind, rest in re.findall(_COLLECTIVE, compiled.as_text()):
        share = (
            1 if kind == "collective-permute" else (1 - 1 / group_size(rest)) * (1 + (kind == "all-reduce"))
        )
        for bits, sizes in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types):
            found[kind].append(
                share * math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) / 8
            )
    return found


def run(function, mesh, arrays, specs, tolerance=2e-5, unfused=(), more_arrays=0, exact=None, **options):
    """Checks values, shardings and collectives against `jax.jit`'s. Gives the plans and what ours sends."""
    arrays = put(mesh, arrays, specs)
    with jax.set_mesh(mesh), native.configure(checked=True):
        ours, theirs = (jit(function, **options).lower(*arrays).compile() for jit in (ck.jit, jax.jit))
        plans = ck.explain(ck.jit(function, **options), *arrays)
    actual, expected = ours(*arrays), theirs(*arrays)
    assert layers.errors(actual, exact or expected).max() <= tolerance
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype and x.sharding.is_equivalent_to(y.sharding, x.ndim)
    assert unfused is None or set(plans.unfused) == set(unfused)
    own, plain = ([size for sizes in sent(each).values() for size in sizes] for each in (ours, theirs))
    assert len(own) <= len(plain) + more_arrays and sum(own) <= sum(plain), (sent(ours), sent(theirs))
    return plans, sent(ours)


def ops(plans):
    return [plan.op for plan in plans if not isinstance(plan.problem, Sweep)]


def fuses(plans):
    return any(isinstance(plan.problem, Fused) and plan.problem.tail for plan in plans)


# A convolutional network.


def network(norm, weights, x):
    up, depthwise, down, scale = weights
    y = jax.nn.silu(norm(layers.conv(x, up / 4), scale, scale))
    y = jax.nn.relu(layers.conv(y, depthwise / 3))
    y = lax.reduce_window(y, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return jnp.square(layers.conv(y, down / 6)).mean()


def network_arguments(dtype=np.float32):
    *weights, x = random((1, 1, 16, 32), (3, 3, 1, 32), (1, 1, 32, 24), (32,), (8, 12, 12, 16), dtype=dtype)
    return weights, x


group_norm = functools.partial(layers.group_norm, layers.one_pass, groups=4)
batch_norm = functools.partial(layers.two_pass, axes=(0, 1, 2))


@pytest.mark.parametrize("spelling", [short("auto"), short("explicit"), short("shard_map"), "around"])
def test_each_device_runs_the_kernels_of_one_device(spelling):
    def mean_of(function):
        return jax.shard_map(lambda *both: lax.pmean(function(*both), BOTH), in_specs=specs, out_specs=P())

    loss, specs = functools.partial(network, group_norm), (P(), P(BOTH))
    step, (weights, x) = jax.value_and_grad(loss), network_arguments()
    mesh, alone = (
        mesh_of(EXPLICIT if spelling == "explicit" else AUTO),
        ck.explain(ck.jit(step), weights, x[:2]),
    )
    if spelling == "around":
        mapped = jax.jit(
            jax.shard_map(ck.jit(step), mesh=mesh, in_specs=specs, out_specs=P(), check_vma=False)
        )
        same = put(mesh, [weights, np.concatenate([x[:2]] * 4)], specs)
        plans = ck.explain(mapped, *same)
        assert layers.errors(mapped(*same), jax.jit(step)(weights, x[:2])).max() < 2e-5
    else:
        step = jax.value_and_grad(mean_of(loss)) if spelling == "shard_map" else step
        plans, collectives = run(step, mesh, [weights, x], specs)
        assert list(collectives) == ["all-reduce"]
    assert sorted(ops(plans)) == sorted(ops(alone)) and fuses(plans)


@pytest.mark.parametrize("norm", [layers.two_pass, layers.one_pass])
def test_batch_statistics_are_those_of_the_whole_batch(norm):
    """Each device's images have another mean, and that is large beside their spread."""
    weights, x = network_arguments()
    x = x + np.arange(8, dtype=np.float32)[:, None, None, None]
    step = jax.value_and_grad(functools.partial(network, functools.partial(norm, axes=(0, 1, 2))))
    assert fuses(run(step, mesh_of(), [weights, x], [P(), P(BOTH)], tolerance=1e-4)[0])


def test_channels_and_batch_in_bf16():
    specs = [[P(None, None, None, "model")] * 2 + [P(None, None, "model"), P("model")], P("data")]
    step = jax.value_and_grad(functools.partial(network, group_norm))
    assert fuses(run(step, mesh_of(), network_arguments(jnp.bfloat16), specs, tolerance=0.1)[0])


# A transformer.

WIDTH, HEADS, WORDS = 32, 4, 96
LAYER = {"qkv": (3, WIDTH, HEADS, 16), "out": (HEADS, 16, WIDTH), "up": (WIDTH, 128), "down": (128, WIDTH)}


def sharded_by(width, features):
    """The specs of a stack of layers, from the mesh axes of its width and of its heads and features."""
    return {
        "qkv": P(None, None, width, features),
        "out": P(None, features, None, width),
        "up": P(None, width, features),
        "down": P(None, features, width),
    }


SHARDINGS = {
    "data": (sharded_by(None, None), P(BOTH)),
    "fsdp": (sharded_by(BOTH, None), P(BOTH)),
    "tensor": (sharded_by(None, "model"), P("data")),
    "both": (sharded_by("data", "model"), P("data")),
}


def transformer(stack, table, tokens, key, *, scans=False, rows=None):
    """With explicit axes, `rows` is the sharding of the results that JAX cannot infer."""

    def layer(x, own):
        q, k, v = jnp.einsum("btd,cdhe->cbthe", layers.rms(x, 1, 0, -1), own["qkv"] / 6)
        attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += jnp.einsum("bthe,hed->btd", attended, own["out"] / 8, out_sharding=rows)
        hidden = jax.nn.gelu(layers.centred(x, 1, 0, -1) @ own["up"] / 6)
        return x + jnp.dot(hidden, own["down"] / 11, out_sharding=rows), None

    x = table.at[tokens].get(out_sharding=rows)
    x = jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x, 0)
    if scans:
        x = lax.scan(jax.checkpoint(layer), x, stack)[0]
    else:
        for number in range(2):
            x = layer(x, {name: weights[number] for name, weights in stack.items()})[0]
    shares = jax.nn.log_softmax(x @ table.T / 6)
    return -jnp.take_along_axis(shares, jnp.roll(tokens, -1, 1)[..., None], -1).mean()


def transformer_arguments():
    *stack, table = random(*((2, *shape) for shape in LAYER.values()), (WORDS, WIDTH))
    tokens = np.random.default_rng(0).integers(WORDS, size=(8, 64), dtype=np.int32)
    return dict(zip(LAYER, stack, strict=True)), table, tokens, jax.random.key(0)


@pytest.mark.parametrize(
    ("sharding", "kind", "scans"),
    [("data", AUTO, False), short("fsdp", AUTO, True), ("tensor", EXPLICIT, False), ("both", AUTO, True)],
)
def test_a_transformer(sharding, kind, scans, always_chained):
    weights, batch = SHARDINGS[sharding]
    loss = functools.partial(transformer, scans=scans, rows=batch if kind == EXPLICIT else None)
    plans, _ = run(
        jax.value_and_grad(loss, (0, 1)), mesh_of(kind), transformer_arguments(), [weights, P(), batch, P()]
    )
    assert ops(plans).count("chain") >= 3


def test_attention_as_an_op_under_plain_jit():
    arrays, mesh = random(*[(4, 128, 4, 16)] * 3), mesh_of()
    step, sharded = layers.training(ck.attention), put(mesh, arrays, [P("data", None, "model")] * 3)
    compiled = jax.jit(step).lower(*sharded).compile()
    assert ops(ck.explain(step, *sharded)) == ["chain"] * 2 and not sent(compiled)
    assert (
        layers.errors(compiled(*sharded), layers.training(jax.nn.dot_product_attention)(*arrays)).max() < 2e-5
    )


@pytest.mark.parametrize(
    ("spec", "mode"), [(P("data"), "fill"), (P("model"), "clip"), (P(None, "data"), "fill")]
)
def test_a_sharded_table_stays_where_it_is(spec, mode):
    def loss(table, w, tokens):
        return jnp.square(jnp.tanh(jnp.take(table, tokens, 0, mode=mode, fill_value=2.0) @ w)).mean()

    tokens = np.random.default_rng(0).integers(-99, 1100, size=(8, 32))
    step = jax.value_and_grad(loss, (0, 1))
    arrays = *random((1024, 64), (64, 96)), tokens
    _, collectives = run(step, mesh_of(), arrays, [spec, P(), P("data")])
    assert sum(collectives["all-gather"]) < arrays[0].nbytes / 2


def test_the_gradient_of_a_table_whose_optimizer_state_is_sharded():
    def step(table, momentum, w, tokens):
        return momentum + jax.grad(lambda table: jnp.square(jnp.tanh(table[tokens] @ w)).mean())(table)

    arrays = *random((4096, 64), (4096, 64), (64, 64)), np.random.default_rng(0).integers(4096, size=(8, 32))
    _, collectives = run(step, mesh_of(), arrays, [P(), P(BOTH), P(), P(BOTH)])
    assert sum(map(sum, collectives.values())) < arrays[0].nbytes / 4


@pytest.mark.parametrize("scans", [False, True])
def test_sharded_weights_are_sent_and_the_batch_stays(scans):
    """Nothing but the indices, or the forward pass, says how these activations lie."""

    def loss(stack, table, tokens):
        def layer(x, w):
            return x + jnp.tanh(x @ w / 8), None

        x = table[tokens]
        return (lax.scan(layer, x, stack)[0] if scans else layer(x, stack[0].T)[0] ** 2).mean()

    arrays = *random((2, 64, 64), (96, 64)), np.random.default_rng(0).integers(96, size=(16, 64))
    run(jax.grad(loss), mesh_of(), arrays, [P(None, BOTH), P(), P(BOTH)])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_pointwise_convolutions_on_sharded_rows(dtype):
    step = jax.grad(lambda x, w: jnp.square(jnp.tanh(layers.conv(x, w / 4))).sum(), (0, 1))
    arrays = random((4, 16, 16, 16), (1, 1, 16, 32), dtype=dtype)
    plans, _ = run(step, mesh_of(), arrays, [P("data", "model"), P()], tolerance=20 * np.finfo(dtype).eps)
    assert fuses(plans)


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg", "unsafe_rbg", "legacy"])
def test_a_key_for_each_example(generator):
    def model(x, key, keys):
        def noise(key, number):
            return jax.random.normal(jax.random.split(jax.random.fold_in(key, number))[1], (64,))

        numbers = jnp.arange(len(x))
        each = jax.vmap(noise)(jax.random.split(key, len(x)), numbers) + jax.vmap(noise)(keys, numbers)
        return jnp.tanh(x @ x[:64].T) + each + jax.vmap(noise, (None, 0))(key, numbers)

    key = jax.random.PRNGKey(0) if generator == "legacy" else jax.random.key(0, impl=generator)
    arrays = *random((128, 64)), key, jax.random.split(key, 128)
    actual = ck.jit(model)(*put(mesh_of(), arrays, [P(BOTH), P(), P(BOTH)]))
    assert layers.errors(actual, jax.jit(model)(*arrays)) < 1e-5


def test_booleans_and_bits_across_devices():
    def model(x, octets):
        return jnp.tanh(x.T @ x), (x > 2).T @ (x > 2), lax.bitcast_convert_type(octets, np.int32)

    def bitwise(x, octets):
        return jnp.tanh(x.T @ x), jnp.bitwise_or.reduce(octets)

    arrays = [*random((256, 64)), np.uint8([1, 2, 4, 8])]
    sharded = put(mesh_of(), arrays, [P(BOTH), P(BOTH)])
    jax.tree.map(np.testing.assert_array_equal, ck.jit(model)(*sharded)[1:], jax.jit(model)(*arrays)[1:])
    assert ck.explain(ck.jit(bitwise), *sharded).unfused == ["reduce_or works across an axis that is sharded"]


# Loops.


def test_a_recurrence_sums_its_gradients_once_after_the_loop():
    arrays = gru_arguments(rows=32)
    specs = [P(None, BOTH) if x.ndim == 3 else P(BOTH) if x.shape[0] == 32 else P() for x in arrays]
    plans, _ = run(layers.training(gru), mesh_of(), arrays, specs)
    assert ops(plans).count("recurrence") == 2


def test_gradients_that_a_loop_adds_up_are_summed_once():
    def step(w, batches):
        def add(total, x):
            return total + jax.grad(lambda w: jnp.square(jnp.tanh(x @ w)).mean())(w) / 3, None

        return lax.scan(add, w / 100, batches)[0]

    arrays, specs, mesh = random((64, 96), (3, 256, 64)), [P(), P(None, BOTH)], mesh_of()
    run(step, mesh, arrays, specs)
    text = ck.jit(step).lower(*put(mesh, arrays, specs)).compile().as_text()
    assert text.count(" all-reduce(") == text.partition("\nENTRY")[2].count(" all-reduce(") == 1


def test_a_while_loop_and_a_branch():
    def settle(x, w):
        def turn(state):
            x = lax.cond(state[0].max() > 0.99, lambda x: x @ w / 16, lambda x: x @ w.T / 8, state[0])
            return jnp.tanh(x), state[1] + 1

        return lax.while_loop(lambda state: (state[0] > 0).any() & (state[1] < 3), turn, (x, 0))

    plans, _ = run(settle, mesh_of(), random((256, 64), (64, 64)), [P("data"), P(None, "model")])
    assert ops(plans) == ["matmul"] * 2


# Quantized weights.


@pytest.mark.parametrize("spec", [P(None, "model"), P(None, None, "data")], ids=["tensor", "fsdp"])
@pytest.mark.parametrize("scans", [False, True])
def test_codes_stay_codes(spec, scans):
    def model(small, x):
        def layer(x, w):
            return jnp.tanh(x @ w / 12), None

        stack = ck.dequantize(small)
        return lax.scan(layer, x, stack)[0] if scans else layer(layer(x, stack[0])[0], stack[1])[0]

    w, x = random((2, 128, 128), (256, 128))
    small = ck.quantize(w, "int4", block_size=32, axis=-2)
    # The codes and the scales are two arrays, where `jax.jit` sends the floats.
    plans, collectives = run(model, mesh_of(), [small, x], [spec, P("data")], more_arrays=1)
    products = [(plan.core or plan).problem for plan in plans if plan.op == "matmul"]
    assert products and all(isinstance(product.w, Quantized) for product in products)
    assert spec[1] or sum(collectives["all-gather"]) <= sum(leaf.nbytes for leaf in jax.tree.leaves(small))


# What is left to XLA.


def test_work_across_a_sharded_axis_is_left_between_two_fused_parts():
    def model(x, w):
        return jax.nn.relu(jnp.cumsum(jnp.tanh(x @ w), 0) @ w.T)

    arrays, reason = random((256, 64), (64, 96)), "cumsum works across an axis that is sharded"
    plans, _ = run(model, mesh_of(), arrays, [P(BOTH), P()], unfused=[reason])
    assert [leaves((plan.core or plan).problem.operands)[0].shape[-2] for plan in plans] == [64, 64]
    assert reason in repr(plans)


def test_a_callback_runs_once_and_sees_the_whole_array():
    def model(x, w):
        jax.debug.callback(lambda y: seen.append(y.shape), y := jnp.tanh(x @ w))
        return y @ w.T

    seen, arrays = [], put(mesh_of(), random((256, 64), (64, 96)), [P(BOTH), P()])
    assert ck.explain(ck.jit(model), *arrays).unfused == ["debug_callback runs once for all the devices"]
    jax.block_until_ready(ck.jit(model)(*arrays))
    jax.effects_barrier()
    assert seen == [(256, 96)]


def test_a_shard_map_over_one_axis_with_captured_weights():
    def model(x):
        def inner(x):
            return lax.ppermute(jnp.tanh(x @ w), "data", [(0, 1), (1, 0)]) * lax.axis_index("data")

        return jax.shard_map(inner, in_specs=P("data"), out_specs=P("data"), axis_names={"data"})(x)

    x, w = random((256, 64), (64, 96))
    assert fuses(run(model, mesh_of(), [x], [P(BOTH)])[0])


@pytest.mark.parametrize(("kind", "check_vma"), [short(EXPLICIT, True), (AUTO, False)])
def test_the_collectives_of_a_shard_map(kind, check_vma):
    def model(x, w):
        y = jnp.tanh(x @ lax.all_gather(w, "model", axis=1, tiled=True))
        y = lax.all_to_all(
            lax.psum_scatter(y, "model", scatter_dimension=1, tiled=True), "data", 1, 0, tiled=True
        )
        return y * lax.pmax(lax.stop_gradient(y).max(), BOTH)

    specs = P("data"), P(None, "model")
    mapped = jax.shard_map(model, in_specs=specs, out_specs=P(None, BOTH[::-1]), check_vma=check_vma)
    assert fuses(run(layers.training(mapped), mesh_of(kind), random((256, 64), (64, 96)), specs)[0])


def test_an_unreduced_array_is_left_to_xla():
    def model(x, w):
        return jax.sharding.reshard(jnp.dot(jnp.tanh(x @ w).T, x, out_sharding=P(unreduced={"data"})), P())

    plans, _ = run(model, mesh_of(EXPLICIT), random((256, 64), (64, 96)), [P("data"), P()], unfused=None)
    assert fuses(plans) and "it has an array of the type" in plans.unfused[0]


def test_a_mesh_that_only_the_program_names_and_a_saved_executable():
    def model(x, w):
        return jnp.tanh(lax.with_sharding_constraint(x, rows) @ w)

    arrays, rows = random((256, 64), (64, 96)), NamedSharding(mesh_of(), P("data"))
    compiled = ck.jit(model).lower(*arrays).compile()
    result = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled))(*arrays)
    assert result.sharding.is_equivalent_to(rows, 2) and fuses(ck.explain(ck.jit(model), *arrays))
    assert layers.errors(result, np.tanh(np.matmul(*arrays))) < 1e-5


def test_a_profile_counts_the_work_of_all_the_devices():
    arrays = put(mesh_of(), random((256, 64), (64, 96)), [P(BOTH), P()])
    timings = {
        timing.op: timing for timing in ck.profile(ck.jit(lambda x, w: jnp.tanh(x @ w).sum()), *arrays)
    }
    assert (timings["matmul"].calls, timings["matmul"].flops) == (1, 2 * 256 * 64 * 96)
    assert any("psum" in op or "all-reduce" in op for op in timings)


def test_a_constant_that_takes_very_many_steps():
    def model(x):
        return x * functools.reduce(lambda y, _: jnp.cos(y), range(600), jnp.arange(64.0))

    run(model, mesh_of(), random((512, 64)), [P(None, "model")])


def test_a_mesh_of_one_device():
    mesh = jax.make_mesh((1,), ("data",), (EXPLICIT,))
    step = jax.value_and_grad(functools.partial(network, group_norm))
    assert fuses(run(step, mesh, network_arguments(), [P(), P("data")])[0])


@pytest.mark.parametrize("function", [ck.jit(jnp.dot), ck.matmul], ids=["fused", "pass"])
def test_the_devices_of_a_process_divide_its_cores(function, monkeypatch):
    def counted(device, *work):
        woken.append(workers(device, *work))
        return woken[-1]

    woken, workers, host = [], Cpu.workers, targets.host()
    monkeypatch.setattr(Cpu, "workers", counted)
    many = dataclasses.replace(host, device=dataclasses.replace(host.device, cores=12))
    monkeypatch.setattr(targets, "host", lambda: many)
    arrays = put(mesh_of(), random((4096, 512), (512, 512)), [P(BOTH), P()])
    jax.jit(function).lower(*arrays).compile()
    assert woken[-1] == 3


# Random programs. Their values are checked on one device, since XLA gets some sharded windows wrong.

STEPS = {
    "product": lambda x, y, axis: jnp.moveaxis(jnp.tensordot(x, y[0], (axis, 0)), -1, axis) / 4,
    "batched": lambda x, y, axis: (
        jnp.einsum(["abc,adc->abd", "abc,dbc->adb", "abc,abd->cad"][axis], x, y) / 4
    ),
    "conv": lambda x, y, axis: lax.conv_general_dilated(
        x, y[:, :1, :3], [1], "SAME", feature_group_count=SIDE
    ),
    "dense conv": lambda x, y, axis: lax.conv(x, y[..., :3] / 8, [1], "SAME"),
    "pass": lambda x, y, axis: ck.matmul(x, y[axis] / 4, y[0, 0], epilogue=jnp.tanh),
    "pool": lambda x, y, axis: lax.reduce_window(
        x, -np.inf, lax.max, np.roll([3, 1, 1], axis), [1] * 3, "SAME"
    ),
    "gate": lambda x, y, axis: x * jax.nn.sigmoid(y),
    "bias": lambda x, y, axis: jax.nn.gelu(x + y.mean(axis, keepdims=True), approximate=False),
    "softmax": lambda x, y, axis: 8 * jax.nn.softmax(x, axis),
    "norm": lambda x, y, axis: layers.two_pass(x, 1, y, axis),
    "transpose": lambda x, y, axis: jnp.moveaxis(x, axis, 1) - y,
    "reshape": lambda x, y, axis: jnp.tanh(x.reshape([(-1, SIDE), (SIDE, -1), (2, 4, -1)][axis])).reshape(
        x.shape
    ),
    "halves": lambda x, y, axis: jnp.concatenate(jnp.split(x, 2, axis)[::-1], axis),
    "stack": lambda x, y, axis: jnp.stack([x, y], axis).max(axis),
    "shift": lambda x, y, axis: lax.pad(
        jnp.flip(x, axis), 0.0, [(int(i == axis), -(i == axis), 0) for i in range(3)]
    ),
    "cumsum": lambda x, y, axis: jnp.cumsum(x, axis) / 4,
    "lookup": lambda x, y, axis: jnp.take(x, jnp.argmax(y[0], 0), axis),
    "pick": lambda x, y, axis: jnp.take_along_axis(x, jnp.argsort(y, axis), axis),
    "update": lambda x, y, axis: lax.dynamic_update_index_in_dim(x, jnp.take(y, 1, axis), y.size % 5, axis),
    "mask": lambda x, y, axis: jnp.where(lax.broadcasted_iota(np.int32, x.shape, axis) % 3 > 0, x, y),
    "noise": lambda x, y, axis: x + jax.random.normal(jax.random.key(axis), x.shape),
    "scan": lambda x, y, axis: lax.scan(lambda h, row: (h := jnp.tanh(h @ y[0] / 4 + row), h), x[0], x)[1],
}
SIDE, SEEDS = 16, int(os.environ.get("CUBEK_SEEDS", "3"))


def random_spec(rng):
    places, names = rng.integers(4, size=2), rng.permutation(BOTH).tolist()
    return P(
        *(
            tuple(name for name, own in zip(names, places, strict=True) if own == axis) or None
            for axis in range(3)
        )
    )


def composed(steps, x, y, constrains=True):
    for name, axis, spec in steps:
        x = STEPS[name](x, y, axis)
        x = lax.with_sharding_constraint(x, spec) if constrains and spec is not None else x
    return x


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_on_a_sharded_batch_sends_no_more_than_jax(seed):
    rng = np.random.default_rng([seed, 1])
    names = rng.choice([name for name in STEPS if name not in ("conv", "scan")], 4).tolist()
    steps, spec = [(name, 2, None) for name in names], P(["data", BOTH][seed % 2])
    program = layers.training(functools.partial(composed, steps))
    arrays = random(*[(SIDE,) * 3] * 2)
    run(
        program, mesh_of(), arrays, [spec, P()], tolerance=1e-4, unfused=None, exact=jax.jit(program)(*arrays)
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_program_is_right_under_any_shardings(seed):
    rng, arrays = np.random.default_rng([seed, 2]), random(*[(SIDE,) * 3] * 2)
    names = rng.choice(list(STEPS), 4).tolist()
    steps = [(name, int(rng.integers(3)), random_spec(rng) if rng.random() < 0.2 else None) for name in names]
    expected = jax.jit(layers.training(functools.partial(composed, steps, constrains=False)))(*arrays)
    with jax.set_mesh(mesh := mesh_of()):
        sharded = put(mesh, arrays, [random_spec(rng), random_spec(rng)])
        actual = layers.fused(layers.training(functools.partial(composed, steps)), *sharded)
    assert layers.errors(actual, expected).max() < 1e-4
