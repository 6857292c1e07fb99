"""The tests that need four devices. test_processes.py runs them in a process that has four."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cubek_jax as ck
from tests.transforms.comparing import assert_same, whole_numbers

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
AB = ("a", "b")
both_kinds = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
short = functools.partial(pytest.param, marks=pytest.mark.short)

CONV = [(8, 6, 5, 4), (3, 2, 4, 8), (8,)]
MATMUL = [(8, 16), (16, 12), (12,)]


def mesh_of(first, second=None):
    return jax.make_mesh((2, 2), AB, (first, second or first))


def put(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(arrays, specs, strict=True)]


def conv(x, w, bias, **options):
    return ck.conv(x, w, bias, padding="SAME", epilogue=jax.nn.relu, **options)


def matmul(a, b, bias, **options):
    return ck.matmul(a, b, bias, epilogue=jax.nn.relu, **options)


def pools(x, **options):
    y, indices = ck.max_pool(x, (2, 2), 2, return_indices=True, **options)
    return ck.avg_pool(ck.max_unpool(y, indices, (6, 4), **options), (2, 2), 2, **options)


def with_gradients(function):
    def loss(*args):
        y = function(*args)
        return (y * y).sum() / 2, y

    return lambda *args: jax.grad(loss, range(len(args)), has_aux=True)(*args)


def collectives(compiled):
    pattern = r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    return set(re.findall(pattern, compiled.as_text()))


def run(function, reference, mesh, arrays, specs):
    """Checks `function` on sharded arrays against `reference` on whole ones, and returns it compiled."""
    expected = jax.jit(reference)(*arrays)
    with jax.set_mesh(mesh):
        sharded = put(mesh, arrays, specs)
        compiled = jax.jit(function).lower(*sharded).compile()
        assert "cubek_" in compiled.as_text()
        assert_same(compiled(*sharded), expected)
    return compiled


@functools.cache
def on_xla(op):
    """One function for each op, so that it is compiled once."""
    return with_gradients(functools.partial(op, backend="xla"))


def run_op(op, mesh, shapes, specs):
    return run(with_gradients(op), on_xla(op), mesh, whole_numbers(*shapes, largest=2), specs)


@both_kinds
@pytest.mark.parametrize(
    ("op", "shapes", "specs", "local"),
    [
        short(conv, CONV, [P(AB), P(), P()], "f32[2,", id="conv"),
        pytest.param(pools, [(8, 6, 4, 4)], [P("b", None, None, "a")], "f32[4,6,4,2]", id="pools"),
        pytest.param(matmul, MATMUL, [P("a"), P(None, "b"), P("b")], "f32[4,6]", id="m-and-n"),
        short(matmul, MATMUL, [P("b", "a"), P("a"), P()], "f32[8,12]", id="m-and-k"),
        pytest.param(matmul, [(4, 8, 16), (4, 16, 12), (12,)], [P(AB), P(AB), P()], "f32[8,12]", id="batch"),
    ],
)
def test_nothing_is_gathered(op, shapes, specs, local, kind):
    compiled = run_op(op, mesh_of(kind), shapes, specs)
    assert collectives(compiled) == (set() if op is pools else {"all-reduce"})
    assert local in compiled.as_text()


def unpool(y, **options):
    return ck.max_unpool(y, 5 * y.astype(np.int32), (4, 3), **options)


def grouped(x, w, **options):
    return ck.conv_transpose(x, w, strides=(2, 1), groups=2, **options)


GROUPED = [(2, 3, 3, 8), (2, 2, 2, 8)]


@pytest.mark.parametrize(
    ("op", "shapes", "specs", "kind"),
    [
        pytest.param(conv, CONV, [P("a", "b"), P(None, "a", "b"), P(AB)], EXPLICIT, id="spatial"),
        pytest.param(matmul, MATMUL, [P(AB), P(("b", "a")), P()], AUTO, id="one-axis-twice"),
        pytest.param(grouped, GROUPED, [P(None, None, None, AB), P()], EXPLICIT, id="half-groups"),
        pytest.param(grouped, GROUPED, [P("b", None, None, "a"), P()], AUTO, id="groups"),
        pytest.param(pools, [(8, 6, 4, 4)], [P(None, "a", "b")], AUTO, id="pool-windows"),
        pytest.param(unpool, [(2, 4, 4, 2)], [P(None, "a", "b")], EXPLICIT, id="unpool"),
    ],
)
def test_any_other_sharding_is_right(op, shapes, specs, kind):
    run_op(op, mesh_of(kind), shapes, specs)


@pytest.mark.parametrize(("dtype", "kind"), [(jnp.bfloat16, AUTO), (np.int8, EXPLICIT)])
def test_shards_are_summed_before_the_result_is_rounded(dtype, kind):
    arrays, reference = (
        whole_numbers(*MATMUL[:2], dtype=dtype, largest=100),
        functools.partial(ck.matmul, backend="xla"),
    )
    run(ck.matmul, reference, mesh_of(kind), arrays, [P(None, AB), P(AB)])


def test_the_older_partitioner():
    uses_shardy = jax.config.jax_use_shardy_partitioner
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        assert collectives(run_op(matmul, mesh_of(AUTO), MATMUL, [P("b", "a"), P("a"), P()])) == {
            "all-reduce"
        }
    finally:
        jax.config.update("jax_use_shardy_partitioner", uses_shardy)


def test_a_mesh_with_both_kinds_of_axis():
    compiled = run_op(matmul, mesh_of(EXPLICIT, AUTO), MATMUL, [P("a", "b"), P("b"), P()])
    assert collectives(compiled) == {"all-reduce"}


@pytest.mark.short
def test_explicit_types_follow_the_operands_even_eagerly():
    mesh, arrays = mesh_of(EXPLICIT), whole_numbers(*MATMUL)
    result = matmul(*put(mesh, arrays, [P("a"), P(None, "b"), P()]))
    assert jax.typeof(result).sharding.spec == P("a", "b")
    assert_same(result, matmul(*arrays, backend="xla"))


def test_shardings_that_no_partition_spec_can_say():
    def split(a, b, **options):
        uneven = lax.with_sharding_constraint(a[:6, :10], NamedSharding(mesh, P(None, "all")))
        halves = ck.matmul(a.reshape(2, 4, 16), b, **options)
        return halves.reshape(8, 12), ck.matmul(uneven, b[:10], **options)

    mesh, arrays = jax.make_mesh((4,), ("all",), (AUTO,)), whole_numbers(*MATMUL[:2])
    a, b = put(mesh, arrays[:1], [P("all")]) + put(mesh_of(AUTO), arrays[1:], [P()])
    assert_same(jax.jit(split)(a, b), jax.jit(functools.partial(split, backend="xla"))(a, b))


@pytest.mark.parametrize("check_vma", [short(True), False])
def test_shard_map_sums_the_weight_gradients(check_vma):
    def model(x, w, bias, **options):
        return ck.max_pool(conv(x, w, bias, **options), (2, 2), 2, **options)

    mesh, specs = mesh_of(AUTO), (P(AB), P(), P())
    mapped = jax.shard_map(model, mesh=mesh, in_specs=specs, out_specs=P(AB), check_vma=check_vma)
    reference = with_gradients(functools.partial(model, backend="xla"))
    compiled = run(with_gradients(mapped), reference, mesh, whole_numbers(*CONV, largest=2), specs)
    assert collectives(compiled) == {"all-reduce"}


@both_kinds
def test_shard_map_over_some_axes(kind):
    mesh = mesh_of(kind)
    mapped = jax.shard_map(matmul, mesh=mesh, in_specs=(P("a"), P(), P()), out_specs=P("a"), axis_names={"a"})
    reference = with_gradients(functools.partial(matmul, backend="xla"))
    run(with_gradients(mapped), reference, mesh, whole_numbers(*MATMUL), [P("a"), P(None, "b"), P("b")])


@both_kinds
def test_vmap_over_a_sharded_axis(kind):
    def per_example(**options):
        return jax.vmap(with_gradients(functools.partial(conv, **options)), (0, None, None))

    arrays = whole_numbers(*CONV, largest=2)
    compiled = run(per_example(), per_example(backend="xla"), mesh_of(kind), arrays, [P(AB), P(), P()])
    assert not collectives(compiled)


@both_kinds
@pytest.mark.parametrize("spec", [P("a", "b"), P(AB)], ids=["whole-blocks", "half-blocks"])
def test_quantized_weights(spec, kind):
    def product(a, values, scales, **options):
        return ck.matmul(a, ck.QuantizedArray(values, scales, w.quantization), **options)

    a, b = whole_numbers(*MATMUL[:2])
    w = ck.quantize(b.at[::8].set(7), "int4", block_size=8, axis=0)
    reference = functools.partial(product, backend="xla")
    compiled = run(product, reference, mesh_of(kind), [a, w.values, w.scales], [P(None, spec[0]), spec, P()])
    assert collectives(compiled) == {"all-reduce"} or spec == P(AB)


def lax_model(x, w):
    y = lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=2)
    y = lax.reduce_window(y, 0.0, lax.add, (1, 1, 2, 1), (1, 1, 2, 1), "VALID")
    return lax.reduce_window(y, -np.inf, lax.max, (1, 1, 1, 2), (1, 1, 1, 2), "VALID")


@pytest.mark.parametrize("how", ["auto", short("explicit"), short("shard_map")])
def test_accelerate(how):
    mesh, specs = mesh_of(EXPLICIT if how == "explicit" else AUTO), (P(AB), P())
    model = jax.shard_map(lax_model, in_specs=specs, out_specs=P(AB)) if how == "shard_map" else lax_model
    arrays = whole_numbers((8, 4, 4, 4), (4, 2, 2, 2))
    compiled = run(with_gradients(ck.accelerate(model)), with_gradients(lax_model), mesh, arrays, specs)
    assert collectives(compiled) == {"all-reduce"}


def test_dot_general_takes_out_sharding():
    def product(module, **options):
        return lambda a, b: module.dot_general(a, b, (((2,), (0,)), ((), ())), **options)

    arrays = whole_numbers((2, 4, 16), (16, 12))
    ours = with_gradients(product(ck.lax, out_sharding=P(None, "b")))
    compiled = run(ours, with_gradients(product(lax)), mesh_of(EXPLICIT), arrays, [P(None, "b", "a"), P("a")])
    assert collectives(compiled) == {"all-reduce"}
    assert compiled.output_shardings[1].spec == P(None, "b", None)


@pytest.mark.parametrize(("op", "shapes", "kind"), [(conv, CONV, EXPLICIT), (pools, [(8, 6, 4, 4)], AUTO)])
def test_the_xla_backend_gathers_nothing(op, shapes, kind):
    function, arrays = on_xla(op), whole_numbers(*shapes, largest=2)
    expected, mesh = jax.jit(function)(*arrays), mesh_of(kind)
    with jax.set_mesh(mesh):
        sharded = put(mesh, arrays, [P(AB), P(), P()][: len(arrays)])
        compiled = jax.jit(function).lower(*sharded).compile()
        assert_same(compiled(*sharded), expected)
    assert collectives(compiled) <= {"all-reduce"}
