"""`quantize_tree`, `dequantize`, `save` and `load`, and checkpoints by Orbax."""

import collections
import dataclasses
import functools
import json
import os
import pathlib
import stat
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import cubek_jax as ck
from tests.checks import random

Pair = collections.namedtuple("Pair", ["first", "second"])


def is_quantized(node):
    return isinstance(node, ck.QuantizedArray)


def choices(shapes, *arguments, **options):
    """For each array that is quantized: its kind, block size and axis."""
    tree = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    small = jax.eval_shape(lambda tree: ck.quantize_tree(tree, *arguments, **options), tree)
    return {name: (q.kind, q.block_size, q.quantization.axis) for name, q in small.items() if is_quantized(q)}


def test_what_the_defaults_choose():
    quantized = {
        "table_w": ((9000, 256), ("int8", 128, -2)),
        "position_embeddings": ((512, 256), ("int8", 64, -2)),
        "narrow_w": ((256, 1024), ("int4", 16, -2)),
        "wide_w": ((2048, 8192), ("int4", 32, -2)),
        "stack_w": ((4, 256, 256), ("int4", 16, -2)),
        "heads_w": ((2048, 16, 80), ("int4", 16, -1)),
        "grouped_w": ((3, 3, 16, 512), ("int4", 16, -2)),
        "channels_first_w": ((64, 72, 3, 3), ("int4", 12, -3)),
    }
    others = {
        "vector_w": (50_000,),
        "small_w": (64, 64),
        "depthwise_w": (7, 7, 1, 1024),
        "layers.attn_bias": (80, 1024),
    }
    shapes = {name: shape for name, (shape, _) in quantized.items()} | others
    assert choices(shapes, "int4") == {name: chosen for name, (_, chosen) in quantized.items()}
    assert {kind for kind, *_ in choices(shapes).values()} == {"int8"}
    assert {size for _, size, _ in choices(shapes, block_size=None).values()} == {None}


def test_only_what_is_named_like_a_weight_is_taken_for_one():
    weights = [
        *("kernel", "Dense_0/kernel", "model.layers.3.mlp.up_proj.weight", "mlp/~/linear_0/w", "embeddings"),
        *("wq", "W_O", "w1", "w_gate", "wte", "k_proj", "fc1", "up", "lm_head", "weight_ih_l0", "layers.0"),
        *("recurrent_kernel", "token_embedding", "opt.decoder.fc1.weight", "norm.linear.kernel"),
        *("fc_mu.kernel", "ln_proj/w", "c_attn", "embed_tokens", "w_query", "W_in"),
    ]
    others = [
        *("b_up", "up_b", "cached_key", "cache.0.1", "k", "value", "rope_freqs", "table", "covariance"),
        *("layers.input_layernorm.weight", "ln_1.weight", "ln1_w", "attn_bias", "weight_scale"),
        *("opt_state.0.trace.kernel", "nu.kernel", "batch_stats.conv", "out_buffer", "weights.b", "таблица"),
        *(
            "w_bias",
            "W_cos_table",
            "rms_att_weight",
            "bn1.weight",
            "layer_scale.weight",
            "rotary_emb",
            "hidden",
        ),
    ]
    assert set(choices(dict.fromkeys(weights + others, (80, 1024)))) == set(weights)


def test_a_flax_cache_and_an_optimizers_moments_stay():
    import optax
    from flax import linen

    layer = linen.MultiHeadDotProductAttention(8, decode=True)

    def small():
        variables = layer.init(jax.random.key(0), jnp.ones((1, 256, 512)))
        return ck.quantize_tree([variables, optax.adam(0.1).init(variables["params"])])

    pairs, _ = jax.tree.flatten_with_path(jax.eval_shape(small), is_quantized)
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, q in pairs if is_quantized(q)]
    assert paths == [f"0.params.{name}.kernel" for name in ("key", "out", "query", "value")]


def test_a_stack_of_vectors_and_flaxs_state_stay_whatever_their_names():
    from flax import nnx

    def small():
        stacks = [(jnp.ones((80, 256, 256)), jnp.ones((80, 256))), {"weight": jnp.ones((80, 256))}]
        boxes = [{"weight": box(jnp.ones((256, 256)))} for box in (nnx.Param, nnx.Cache, nnx.BatchStat)]
        return ck.quantize_tree([stacks, boxes])

    leaves = jax.tree.leaves(jax.eval_shape(small), is_quantized)
    assert list(map(is_quantized, leaves)) == [True, False, False, True, False, False]


def test_the_user_sees_what_was_chosen(capsys):
    shapes = {"embed": (128, 128), "w": (256, 256), "b": (128,), "table": (128, 128)}
    choices(shapes, "int4", verbose=True)
    assert capsys.readouterr().out.splitlines() == [
        "b: float32[128] stays, since it is small or narrow",
        "embed: float32[128, 128] becomes int8 with blocks of 64 along axis -2, "
        "since it is an embedding or an output layer",
        "table: float32[128, 128] stays, since its path is not a weight's",
        "w: float32[256, 256] becomes int4 with blocks of 16 along axis -2, since it is a weight",
    ]
    with pytest.warns(UserWarning, match="no weight's name"):
        assert not choices({"table": (128, 128)})


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_where_may_pick_any_float_array(kind):
    arrays = random((70,), (3, 200), (2, 3), (1, 9, 2, 4))
    tree = dict(zip(["bias", "b_up", "tiny", "cached_key"], arrays, strict=True))
    others = [np.float32(1), jnp.ones(()), jnp.ones((0, 4)), jnp.ones(4, int), jnp.full(4, -np.inf)]
    small, same = ck.quantize_tree([tree, others], kind, where=lambda *_: True)
    assert all(before is after for before, after in zip(others, same, strict=True))
    for name, q in small.items():
        assert q.kind == kind and abs(q.dequantize() - tree[name]).max() < 0.15 * abs(tree[name]).max()


def test_where_picks_leaves_and_kinds():
    answers = {"embedding": True, "b": False, "c": "float8_e4m3fn", "d": jnp.int8, "e": ..., "w": ...}
    chosen = choices(
        dict.fromkeys(answers, (128, 128)), "int4", block_size=64, where=lambda path, _: answers[path[0].key]
    )
    assert chosen.pop("w") == ("int4", 64, -2)
    assert chosen == {"embedding": ("int4", 64, -2), "c": ("float8_e4m3fn", 64, -2), "d": ("int8", 64, -2)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "int3"}, "kind must be"),
        ({"block_size": 0}, "at least 1"),
        ({"where": lambda *_: None}, r"for \['w'\] gave None"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        choices({"w": (128, 128)}, **options)


def test_either_layout_gets_the_axis_that_loses_less_and_other_leaves_stay():
    w, sizes = random((128, 128), (128,))
    w = w * np.exp(sizes)
    others = [
        np.ones((128, 128), np.int32),
        np.where(w > 0, w, -np.inf),
        "text",
        None,
        1.5,
        jax.nn.relu,
        ck.quantize(w, "int8"),
    ]
    small = ck.quantize_tree([w, w.T, *others], "int4")
    assert [q.quantization.axis for q in small[:2]] == [-2, -1]
    assert all(before is after for before, after in zip(others, small[2:], strict=True))
    first, second, *_, last = ck.dequantize(small)
    assert max(np.linalg.norm(back - w) for back in (first, second.T, last)) < 0.08 * np.linalg.norm(w)


def test_tied_weights_stay_tied():
    (w,) = random((128, 128))
    small = ck.quantize_tree({"embed": w, "out": w}, "int4")
    assert small["embed"] is small["out"] and small["out"].kind == "int8"


def sample():
    """What the file of format 1 holds. Each number is exact in its kind."""
    steps = np.float32(np.arange(60).reshape(6, 10) % 3 - 1)
    return {
        "z": [
            ck.quantize(7 * steps, "int4", block_size=4, axis=0, scale_dtype=jnp.bfloat16),
            ck.quantize(127 * steps, "int8").T,
        ],
        "a": (ck.quantize(jnp.bfloat16(6 * steps), "float4_e2m1fn", block_size=5), None, [], {}),
        "a/0": {1: np.arange(3), "1": jnp.bfloat16(steps), ("x", 2): steps.T, "é\n": np.zeros((0, 2), bool)},
        "__metadata__": np.float32(0.5),
        "others": [3, 2.5, float("inf"), True, "text", jax.random.key(7)],
    }


def assert_same(actual, expected):
    assert type(actual) is type(expected) or isinstance(expected, np.ndarray | np.generic)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif is_quantized(expected):
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        assert_same(jax.tree.leaves(actual), jax.tree.leaves(expected))
    elif hasattr(expected, "dtype"):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype) and (actual == expected).all()
    else:
        assert actual == expected


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.short
def test_a_tree_comes_back_as_it_was_saved(file):
    ck.save(str(file), sample())
    assert_same(ck.load(file), sample())


def test_a_file_of_format_1_opens_whole():
    """The stored file stands for what users hold. It is never regenerated."""
    assert_same(ck.load(pathlib.Path(__file__).with_name("weights_format_1.safetensors")), sample())


def test_a_template_gives_the_classes_and_the_file_gives_the_kinds(file):
    w, bias = random((8, 6), (6,))
    saved = Pair(ck.quantize(w, "int4"), {"bias": jnp.asarray(bias), "activation": jax.nn.relu})
    ck.save(file, saved)
    assert list(ck.load(file)) == ["first", "second"]
    for leaf in (w, jax.ShapeDtypeStruct(w.shape, jnp.bfloat16), w.shape, ck.quantize(w, "float4_e2m1fn")):
        opened = ck.load(file, like=Pair(leaf, {"activation": jax.nn.relu, "bias": 0 * bias}))
        assert type(opened) is Pair and opened.second["activation"] is jax.nn.relu
        assert_same([opened.first, opened.second["bias"]], [saved.first, saved.second["bias"]])


def test_a_model_that_is_no_pytree_is_refused(file):
    class Model:
        def __call__(self): ...

    with pytest.raises(TypeError, match="the root is a Model"):
        ck.save(file, Model())
    ck.save(file, {np.int64(1): jax.nn.relu})
    with pytest.raises(ValueError, match="at 1 the file has None, but like has a Model"):
        ck.load(file, like={1: Model()})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layer:
    bias: object
    apply: object = dataclasses.field(metadata={"static": True})


HOLDERS = {
    "partial": lambda w: functools.partial(jnp.multiply, w),
    "keyword": lambda w: functools.partial(jnp.where, y=[{"w": np.asarray(w)}]),
    "closure": lambda w: lambda x: x * w,
    "default": lambda w: lambda x, w=w: x * w,
    "method": lambda w: np.asarray(w).dot,
    "jit": lambda w: jax.jit(lambda x: x * w),
    "ck.jit": lambda w: ck.jit(lambda x: x * w),
    "custom_jvp": lambda w: jax.custom_jvp(lambda x: x * w),
    "quantized": lambda w: functools.partial(ck.matmul, ck.quantize(w, "int8")),
    "static": lambda w: Layer(None, lambda x: x * w),
    "Partial": lambda w: jax.tree_util.Partial(lambda x: x * w),
}


@pytest.mark.short
@pytest.mark.parametrize("name", HOLDERS)
def test_an_array_that_is_no_leaf_is_refused_by_its_path(file, name):
    tree = {"model": {"layer": HOLDERS[name](jnp.ones(3))}}
    with pytest.raises(TypeError, match=r"model/layer\S* holds an array"):
        ck.save(file, tree)
    assert not file.exists()
    without = {"static": Layer(None, abs), "Partial": jax.tree_util.Partial(abs)}.get(name, abs)
    ck.save(file, {"model": {"layer": without}})
    with pytest.raises(TypeError, match=r"in like, model/layer\S* holds an array"):
        ck.load(file, like=tree)


@pytest.mark.short
def test_functions_without_arrays_are_the_templates_and_a_partial_of_jax_is_filled(file):
    functions = [jax.nn.gelu, jax.nn.relu, jnp.add, jnp.matmul, np.tanh, jnp.float32, ck.jit(jnp.tanh), Layer]
    functions += [functools.partial(jax.nn.gelu, approximate=False), jax.nn.initializers.lecun_normal()]
    ck.save(file, [jax.tree_util.Partial(jnp.multiply, jnp.arange(3)), *functions])
    scale, *opened = ck.load(file, like=[jax.tree_util.Partial(jnp.multiply, jnp.zeros(3, int)), *functions])
    assert scale(2).tolist() == [0, 2, 4] and opened == functions


def test_a_train_state_may_hold_scalars_and_any_other_static_array_is_named(file):
    import optax
    from flax.training.train_state import TrainState

    def state(rate):
        return TrainState.create(apply_fn=abs, params={"w": jnp.ones(3)}, tx=optax.adam(rate))

    ck.save(file, state(jnp.sqrt(4.0)))
    assert ck.load(file, like=state(jnp.sqrt(4.0))).params["w"].tolist() == [1, 1, 1]
    with pytest.raises(TypeError, match=r"tx holds an array, float32\[3\], in a static field"):
        ck.save(file, state(jnp.ones(3)))


def test_a_template_that_shares_loses_no_bit_and_one_that_does_not_gets_its_own_dicts(file):
    layer = {"w": jnp.zeros(2)}
    ck.save(file, [layer, {"w": -layer["w"]}])
    assert np.signbit(ck.load(file, like=[layer, layer])[1]["w"]).all()
    ck.save(file, [layer, layer])
    first, second = ck.load(file, like=[layer, dict(layer)])
    assert first is not second


def test_a_layer_that_stands_twice_stays_one(file):
    from flax import nnx

    def model(seed, is_shared=True):
        first, second = (nnx.Linear(128, 128, rngs=nnx.Rngs(seed + i)) for i in range(2))
        return nnx.Sequential(first, nnx.relu, first if is_shared else second)

    def shares(model):
        return model.layers[0] is model.layers[2] and len(jax.tree.leaves(nnx.state(model))) <= 3

    small = ck.quantize_tree(model(0))
    assert shares(small) and shares(ck.dequantize(small))
    for saved in (model(0), small):
        ck.save(file, saved)
        assert shares(ck.load(file, like=model(5))) and shares(ck.load(file, like=model(5, False)))
        ck.save(file, jax.tree.map(jnp.copy, saved))  # The file does not say so, but the template does.
        assert shares(ck.load(file, like=model(5)))
    ck.save(file, apart := model(0, False))
    assert_same(jax.tree.leaves(ck.load(file, like=model(5))), jax.tree.leaves(apart))


@pytest.mark.short
def test_tied_arrays_come_back_tied(file):
    w, q = jnp.ones(3), ck.quantize(jnp.ones((2, 4)), "int8")
    ck.save(file, saved := [w, w, q, q, w + 0, q.T])
    for like in (None, saved):
        assert_same(opened := ck.load(file, like), saved)
        assert opened[0] is opened[1] is not opened[4] and opened[2] is opened[3]


def test_models_of_flax_and_equinox_are_filled(file):
    import equinox as eqx
    from flax import nnx

    (x,) = random((128,))
    for build in (
        lambda seed: eqx.nn.MLP(128, 4, 128, 1, key=jax.random.key(seed)),
        lambda seed: nnx.Sequential(nnx.Linear(128, 128, rngs=nnx.Rngs(seed)), nnx.relu),
    ):
        ck.save(file, small := ck.quantize_tree(build(0)))
        np.testing.assert_array_equal(ck.dequantize(ck.load(file, like=build(1)))(x), ck.dequantize(small)(x))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"layer": {"w": (4, 6), "b": (6,), "more": (1,)}}, "like has layer/more, but the file does not"),
        ({"layer": {"w": (4, 6)}}, "the file has layer/b, but like does not"),
        (
            {"layer": {"w": np.ones((6, 4)), "b": (6,)}},
            r"at layer/w the file has float32\[4, 6\], but .*\[6, 4\]",
        ),
        ({"layer": {"w": np.ones((4, 6), int), "b": (6,)}}, "at layer/w .* like has int64"),
        ({"layer": {"w": (4, 6), "b": None}}, "at layer/b .* like has None"),
        ({"layer": np.ones(3)}, "at layer the file has a dict"),
    ],
)
def test_a_template_that_does_not_fit_is_named(file, like, message):
    ck.save(file, {"layer": {"w": ck.quantize(np.ones((4, 6), np.float32), "int8"), "b": np.ones(6)}})
    with pytest.raises(ValueError, match=message):
        ck.load(file, like=like)


def test_no_cut_and_no_changed_byte_gives_wrong_weights(file):
    ck.save(file, saved := {"w": ck.quantize(*random((2, 4)), "int4"), "b": jnp.ones(2)})
    content = file.read_bytes()
    for i in range(len(content)):
        for damaged in (content[:i], content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :]):
            file.write_bytes(damaged)
            with pytest.raises(ValueError, match=str(file)):
                ck.load(file)
    file.write_bytes(content)
    assert_same(ck.load(file), saved)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [(None, "not written by ck.save"), ({"cubek_jax.format": "2"}, "has format 2.* upgrade")],
)
def test_a_foreign_or_newer_file_is_refused(file, metadata, message):
    safetensors.numpy.save_file({"w": np.ones(2)}, file, metadata)
    with pytest.raises(ValueError, match=message):
        ck.load(file)


def test_other_readers_find_the_tensors_and_what_they_are(file):
    ck.save(file, {"layer": [q := ck.quantize(*random((4, 6)), "int4")]})
    with safetensors.safe_open(file, "numpy") as opened:
        np.testing.assert_array_equal(opened.get_tensor("layer/0/values"), q.values)
        assert '"kind": "int4"' in json.dumps(json.loads(opened.metadata()["cubek_jax.tree"]))


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    ck.save(file, [1])
    for tree, message in (({"w": object()}, "w is a object"), ([np.ones(1, np.complex128)], "0 has dtype")):
        with pytest.raises(TypeError, match=message):
            ck.save(file, tree)
    monkeypatch.setattr(safetensors.numpy, "save_file", half_written)
    with pytest.raises(OSError, match=f"cannot write {file}: No space"):
        ck.save(file, [2])
    assert ck.load(file) == [1] and list(file.parent.iterdir()) == [file]


def test_a_file_follows_the_umask_and_then_keeps_its_mode_and_its_link(file):
    (link := file.with_name("link")).symlink_to(file)
    before = os.umask(0o022)
    try:
        ck.save(link, [1])
    finally:
        os.umask(before)
    assert stat.S_IMODE(file.stat().st_mode) == 0o644
    file.chmod(0o640)
    ck.save(link, [2])
    assert stat.S_IMODE(file.stat().st_mode) == 0o640 and ck.load(file) == [2]


def test_the_extra_is_named_where_it_is_missing(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(ImportError, match=r"cubek-jax\[safetensors\]"):
        ck.save(file, [])


def test_orbax_restores_the_same_kind_and_refuses_another(tmp_path):
    import orbax.checkpoint as ocp

    (w,) = random((8, 8))
    kinds = {kind: ck.quantize(w, kind, block_size=4) for kind in ("int4", "float4_e2m1fn", "int8")}
    kinds["transposed"] = kinds["int4"].T
    with ocp.StandardCheckpointer() as checkpointer:
        for name in ("int4", "float4_e2m1fn"):
            checkpointer.save(tmp_path / name, {"w": kinds[name]})
            checkpointer.wait_until_finished()
            for other, q in kinds.items():
                template = {"w": jax.tree.map(jnp.zeros_like, q)}
                if other == name:
                    assert_same(checkpointer.restore(tmp_path / name, template)["w"], q)
                else:
                    with pytest.raises(Exception, match=r"do not match|not compatible"):
                        checkpointer.restore(tmp_path / name, template)


def test_orbax_checkpoints_of_format_1_open(tmp_path):
    """They hold the two leaves under their names. For a kind of floats, a dict is the template."""
    import orbax.checkpoint as ocp

    integers, floats = (ck.quantize(*random((8, 8)), kind, block_size=4) for kind in ("int4", "float8_e5m2"))
    stored = [{"values": q.values, "scales": q.scales} for q in (integers, floats)]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", stored)
        checkpointer.wait_until_finished()
        first, second = checkpointer.restore(
            tmp_path / "old", jax.tree.map(jnp.zeros_like, [integers, stored[1]])
        )
    assert_same([first, dataclasses.replace(floats, **second)], [integers, floats])


@pytest.mark.parametrize(
    ("name", "biases", "axis"), [("kernel", 512, -2), ("weight", 256, -1), ("weight", 512, -2)]
)
def test_blocks_lie_along_the_sum_as_far_as_names_and_biases_tell(name, biases, axis):
    pointwise = {"weight": jnp.ones((8, 8, 1)), "bias": jnp.ones((8, 1))}
    tree = {"up": {name: jnp.ones((256, 512)), "bias": jnp.ones(biases)}, "conv": pointwise}
    assert ck.quantize_tree(tree)["up"][name].quantization.axis == axis


def test_values_that_heads_share_stay_bytes():
    grouped, full = ({"weight": jnp.ones((rows, 256))} for rows in (64, 256))
    tree = {"v_proj": grouped, "full": {"v_proj": full}, "mlp": {"value": jax.tree.map(jnp.copy, grouped)}}
    small = jax.tree.leaves(ck.quantize_tree(tree, "int4"), lambda x: isinstance(x, ck.QuantizedArray))
    assert [leaf.kind for leaf in small] == ["int4", "int4", "int8"]
