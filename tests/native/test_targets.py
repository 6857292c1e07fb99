"""Machines described as plain data, and the code that LLVM makes for them."""

import dataclasses
import platform
import re

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest
from jax import lax

import cubek_jax as ck
from pallas_kernels import native
from pallas_kernels.native import machine_code, system, targets
from pallas_kernels.planning import device, instructions, tuning
from tests import checks
from tests.native.assembly import called, matmul_assembly
from tests.native.kernels import elementwise, like, lower, random, run

X86, ARM, MAC = targets.SSE.triple, targets.NEON.triple, "arm64-apple-darwin24.1.0"
SSE4 = "64bit sse sse2 sse3 ssse3 sse4.1 sse4.2"
AVX2 = f"{SSE4} avx avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512bw avx512vl avx512dq avx512vnni avx512bf16"
# All that LLVM finds on a Neoverse N1, and part of what Linux lists there.
N1_FOUND = dict.fromkeys(["aes", "crc", "fp-armv8", "lse", "neon", "sha2"], True)
N1_LISTED = {"fp", "asimd", "atomics", "fphp", "asimdhp", "asimdrdm", "lrcpc", "asimddp"}
BYTE_DOTS = tuple(row for row in instructions.DOTS if row.depth == 4 and row.family == "neon")


def x86(cpu, names, hidden=""):
    """Like LLVM, states every feature as present or missing."""
    present = set(names.split()) - set(hidden.split())
    return targets.detect(X86, cpu, {name: name in present for name in f"{AVX512} {names} sse4a".split()})


def code_for(target, dtype, **options):
    with native.configure(target=target):
        return matmul_assembly(like((64, 128), dtype), like((128, 64), dtype), **options)


@pytest.mark.parametrize(
    ("machine", "dtype", "instruction"),
    [
        ((ARM, "neoverse-n1", N1_FOUND, N1_LISTED), np.int8, "sdot"),
        ((ARM, "generic", N1_FOUND, N1_LISTED), np.uint8, "udot"),
        ((MAC, "apple-m1", {}), np.int8, "sdot"),
        ((MAC, "generic", {}), np.uint8, "udot"),
    ],
)
def test_arms_dot_products_are_found_and_selected(machine, dtype, instruction):
    target = targets.detect(*machine)
    assert target.device.dots == BYTE_DOTS
    assert instruction in code_for(target, dtype)


@pytest.mark.parametrize("listed", [{"fp", "asimd"}, set()])
def test_what_linux_does_not_list_is_not_used_whatever_the_name_implies(listed):
    target = targets.detect(ARM, "neoverse-v2", {"neon": True}, listed)
    assert target.device.dots == ()
    assert not re.search(r"sdot|\bz\d+\.", code_for(target, np.int8))
    assert not re.search("ldadd|ldapr", machine_code.assembly(machine_code.source("runtime.ll"), target))


def test_sve2_does_not_bring_back_a_missing_sve():
    """Linux in a virtual machine on Apple's M4 lists just that."""
    target = targets.detect(ARM, "generic", N1_FOUND | {"sve2": True}, N1_LISTED | {"sve2"})
    kernel, call = elementwise(lax.div, *[like((9,), np.int32)] * 2, block=4)
    with native.configure(target=target):
        assert not re.search(r"\bz\d+\.", lower(kernel, *[like((9,), np.int32)] * 2, **call).assembly())


@pytest.mark.parametrize("failure", [RuntimeError("failed to get host cpu features"), None])
def test_a_mac_on_which_llvm_finds_nothing(monkeypatch, failure):
    def features():
        if failure:
            raise failure
        return {}

    monkeypatch.setattr(llvm, "get_process_triple", lambda: MAC)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: "apple-m2")
    monkeypatch.setattr(llvm, "get_host_cpu_features", features)
    found = targets.host.__wrapped__().device
    assert (found.dots, tuning.device_key(found)) == (
        BYTE_DOTS,
        f"apple-m2 neon {len(system.affinity())} cores",
    )


def test_arm_features_are_those_of_every_core(tmp_path):
    cpuinfo = tmp_path / "cpuinfo"
    cpuinfo.write_text(
        "processor\t: 0\nFeatures\t: fp asimd asimddp\n\nprocessor\t: 1\nFeatures\t: fp asimd\n"
    )
    assert system.arm_features(cpuinfo) == {"fp", "asimd"}
    assert system.arm_features(tmp_path / "missing") == set()


@pytest.mark.parametrize(("size", "expected"), [("1024K\n", 1 << 20), ("0K", None), ("", None), (None, None)])
def test_cache_sizes(tmp_path, size, expected):
    caches = [
        ("Data", "1", "48K"),
        ("Instruction", "1", "32K"),
        ("Unified", "2", size),
        (None, None, "8192K"),
    ]
    for index, texts in enumerate(caches):
        (folder := tmp_path / f"cpu0/cache/index{index}").mkdir(parents=True)
        (folder / "shared_cpu_map").write_text("1")
        for name, text in zip(("type", "level", "size"), texts, strict=True):
            if text is not None:
                (folder / name).write_text(text)
    assert system.data_caches({0}, 1, tmp_path) == {1: 48 << 10} | ({2: expected} if expected else {})
    assert system.data_caches({0}, 1, tmp_path / "missing") == {}


@pytest.mark.parametrize(
    ("target", "key", "widest"),
    [
        (x86("haswell", AVX2, hidden="fma"), "haswell avx2", "ymm"),
        (x86("znver3", f"{AVX2} vaes avxvnni", hidden="avx2"), "znver3 sse", "xmm"),
        (x86("znver4", AVX512, hidden="f16c"), "znver4 avx512", "ymm"),
        (x86("sapphirerapids", AVX512, hidden="avx512f"), "sapphirerapids avx512", "ymm"),
        (x86("skylake-avx512", AVX2), "skylake-avx512 avx2", "ymm"),
        (x86("sapphirerapids", AVX512), "sapphirerapids avx512", "zmm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_features_that_a_virtual_machine_hides(target, key, widest):
    assert tuning.device_key(target.device) == f"{key} 2 cores"
    assert target.device.vector_bytes == {"xmm": 16, "ymm": 32, "zmm": 64}[widest]
    products = re.findall(r"(?:pmadd|pmul|pdp).*%([xyz]mm)", code_for(target, np.int8))
    assert max(products) == widest


@pytest.mark.parametrize(
    "triple",
    [
        "riscv64-unknown-linux-gnu",
        "i686-pc-linux-gnu",
        "aarch64_be-unknown-linux-gnu",
        "x86_64-pc-windows-msvc",
    ],
)
def test_an_unsupported_machine_is_named_and_has_the_other_backends(triple):
    arrays = checks.random((3, 4), (4, 5))
    with native.configure(target=targets.detect(triple, "generic", {})):
        with pytest.raises(ck.SetupError, match=f"x86-64 and aarch64.*{triple}.*backend='xla'"):
            ck.matmul(*arrays, backend="cpu")
        for backend in ("xla", "interpret"):
            checks.check("matmul", *arrays, backend=backend, gradients=False)


@pytest.mark.parametrize(
    ("target", "gains"),
    [
        (x86("znver5", f"{AVX512} sse4a"), True),
        (x86("generic", f"{AVX512} sse4a"), True),
        (x86("sapphirerapids", AVX512), False),
        (x86("cooperlake", AVX512), False),
    ],
    ids=lambda value: getattr(value, "cpu", ""),
)
def test_vdpbf16ps_is_for_amd(target, gains):
    assert any(row.operands == "bfloat16" for row in target.device.dots) == gains
    assert ("vdpbf16ps" in code_for(target, jnp.bfloat16)) == gains


def test_a_products_sums_are_rounded_to_bf16_by_one_instruction():
    assert "vcvtneps2bf16" in code_for(x86("sapphirerapids", AVX512), jnp.bfloat16)


def test_a_forced_tile_of_bf16_pairs_takes_whole_fmas_on_intel():
    forced = ck.Blueprint((1, 16, 2), (4, 2, 1), (2, 2, 8))
    code = code_for(x86("sapphirerapids", AVX512), jnp.bfloat16, blueprint=forced)
    assert set(re.findall(r"(?:vfmadd|vdpbf16).*%([xyz]mm)", code)) == {"zmm"} and "vdpbf16ps" not in code


@pytest.fixture(params=["host", "sse2"] if platform.machine() == "x86_64" else ["host"])
def with_and_without_f16c(request):
    baseline = dataclasses.replace(targets.SSE, triple=targets.host().triple)
    with native.configure(target=baseline if request.param == "sse2" else targets.host()):
        yield


def assert_converts(x, dtype):
    kernel, call = elementwise(lambda x: x.astype(dtype), x, block=13)
    (result,) = run(kernel, x, **call)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = x.astype(dtype)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(expected))
    assert result[~np.isnan(result)].tobytes() == expected[~np.isnan(expected)].tobytes()


def test_every_f16_widens_exactly(with_and_without_f16c):
    assert_converts(np.arange(2**16, dtype=np.uint16).view(np.float16), np.float32)


@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_rounding_to_f16_at_every_value_and_on_both_sides_of_every_tie(with_and_without_f16c, source):
    exact = np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(source), source(2**16))
    ties = (exact[:-1] + exact[1:]) / 2
    nans = np.uint32([0x7F800001, 0x7FC00000, 0x7FFFFFFF]).view(np.float32)
    with np.errstate(invalid="ignore"):
        others = np.array([1e-40, 1e-30, 1e5, 3e38, np.inf], source), nans.astype(source)
    x = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), *others])
    with checks.x64_for(source):
        assert_converts(np.concatenate([x, -x]), np.float16)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (targets.AVX2, "vcvtph2ps"),
        (targets.target(device.SSE, X86, "ivybridge"), "vcvtph2ps"),
        (targets.NEON, "fcvtl"),
    ],
)
def test_f16_takes_the_instruction_where_there_is_one(target, instruction):
    kernel, call = elementwise(lambda x: x.astype(np.float32), like((16,), np.float16), block=8)
    with native.configure(target=target):
        assert instruction in lower(kernel, like((16,), np.float16), **call).assembly()


DTYPES = [np.float16, jnp.bfloat16, np.float32, np.float64, np.int8, np.uint32, np.int64, np.uint64, bool]
LIBRARY = {"launch", "memcpy", "memset"} | {
    name + suffix for name in ("floor", "ceil", "fmod") for suffix in ("", "f")
}


def everything(*arrays):
    results = [x.astype(dtype) for x in arrays for dtype in DTYPES]
    for x in arrays[:4]:
        results += [
            jnp.floor(x),
            jnp.ceil(x),
            jnp.sqrt(x),
            lax.rem(x, x + 1),
            jnp.where(x > 1, x * x + x, -x),
        ]
    return results + [lax.div(x, x + 1) for x in arrays[4:-1]]


@pytest.mark.parametrize(
    "target",
    [
        targets.SSE,
        x86("haswell", AVX2, hidden="f16c"),
        targets.NEON,
        *(
            pytest.param(target, marks=pytest.mark.slow)
            for target in [
                *(targets.target(device.SSE, X86, cpu) for cpu in ("x86-64-v2", "sandybridge", "ivybridge")),
                targets.AVX2,
                targets.AVX512,
                targets.target(device.AVX512, X86, "sapphirerapids"),
                targets.detect(ARM, "neoverse-n1", N1_FOUND, N1_LISTED),
            ]
        ),
    ],
    ids=lambda target: target.cpu,
)
def test_only_the_c_library_is_called(target):
    arrays = [random((5,), dtype) for dtype in DTYPES]
    with jax.enable_x64(), native.configure(target=target):
        kernel, call = elementwise(everything, *arrays, block=5)
        functions = called(lower(kernel, *arrays, lanes=4, **call).assembly())
    assert {"launch", "fmodf"} <= functions <= LIBRARY
