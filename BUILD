# Third-party packages come from the python3 on PATH; pyproject.toml lists them.

load("@rules_python//python:defs.bzl", "py_binary", "py_library", "py_test")

py_library(
    name = "pallas_kernels",
    srcs = glob(["pallas_kernels/**/*.py"]),
    data = glob(["pallas_kernels/native/*.ll"]),
    imports = ["."],
)

py_library(
    name = "cubek_jax",
    srcs = glob(["cubek_jax/**/*.py"]),
    visibility = ["//visibility:public"],
    deps = [":pallas_kernels"],
)

py_binary(
    name = "train",
    srcs = ["cubek_jax/__main__.py"],
    main = "cubek_jax/__main__.py",
    deps = [":cubek_jax"],
)

py_library(
    name = "benchmarks",
    srcs = glob(["benchmarks/**/*.py"]) + [
        "examples/gpt2.py",
        "examples/llama.py",
    ],
    data = glob(["benchmarks/**/*.json*"]),
    deps = [":cubek_jax"],
)

[
    py_binary(
        name = path.replace("/", "_") + "_benchmark",
        srcs = ["benchmarks/%s.py" % path],
        main = "benchmarks/%s.py" % path,
        deps = [":benchmarks"],
    )
    for path in [
        "accelerate",
        "algorithms",
        "awkward",
        "bfloat16",
        "chart",
        "conv",
        "costs/fit",
        "costs/lax_ops",
        "costs/measure",
        "degenerate",
        "first_call",
        "hopper/defaults",
        "hopper/on_gpu",
        "hopper/sass",
        "inner_loops",
        "knobs",
        "loops",
        "many_cores",
        "many_sizes",
        "matmul",
        "models",
        "pool",
        "published",
        "quantized/llamas",
        "quantized/matmul",
        "quantized/models",
        "quantized/perplexity",
        "quantized/resnet",
        "quantized/spellings",
        "scaling",
        "sharded",
        "stacked",
        "transformer",
        "waiting",
        "whole_models",
        "winograd",
    ]
]

py_binary(
    name = "survey_benchmark",
    srcs = ["benchmarks/survey/__main__.py"],
    main = "benchmarks/survey/__main__.py",
    deps = [":benchmarks"],
)

py_library(
    name = "testing",
    testonly = True,
    srcs = glob(["tests/**/*.py"]),
    data = glob([
        "docs/*.md",
        "examples/*.py",
        "tests/*.json",
        "tests/*.pickle",
        "tests/*.safetensors",
    ]) + [
        "README.md",
        "pyproject.toml",
    ],
    deps = [":benchmarks"],
)

[
    py_test(
        name = path[len("tests/"):-len(".py")].replace("/", "_"),
        size = "large",
        srcs = [
            path,
            "tests/bazel_main.py",
        ],
        args = [path],
        main = "tests/bazel_main.py",
        deps = [":testing"],
    )
    for path in glob(["tests/**/test_*.py"])
]
