"""The benchmark binaries run, check their results and report. Their times are not judged here."""

import functools
import json
import statistics
import subprocess
import sys
import xml.etree.ElementTree as ET

import jax
import numpy as np
import pytest

import cubek_jax as ck
from benchmarks import chart, harness, inner_loops
from benchmarks.survey import layers


@pytest.mark.parametrize(
    ("binary", "shape", "flags"),
    [
        (
            "conv",
            {"x": [2, 8, 8, 8], "window": [3, 3], "out_channels": 8},
            [
                "--blueprint=tile=1x4x1 partition=2x2x1 stage=3x1x5 unroll=True rhs_order=row_major",
                "--explain",
                "--fused",
            ],
        ),
        (
            "pool",
            {"op": "adaptive_max_pool", "x": [2, 7, 7, 8], "output": 3},
            ["--dtype=bfloat16", "--pass=forward"],
        ),
        ("matmul", {"m": 2, "k": 64, "n": 32}, ["--pass=forward", "--quantize=int4"]),
    ],
)
def test_a_binary_reports_one_shape(tmp_path, binary, shape, flags):
    report = tmp_path / "report.json"
    command = [f"--shape={json.dumps(shape)}", f"--json={report}", "--seconds=0", "--peers=xla", *flags]
    output = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{binary}", *command],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    assert "of memory peak" in output or "of fma peak" in output
    assert ("stage=3x1x5 rhs_order=row_major unroll=True" in output) == (binary == "conv")
    (row,) = json.loads(report.read_text())["rows"]
    assert row["ratios"]["xla"] == pytest.approx(row["milliseconds"]["xla"] / row["milliseconds"]["ours"])
    picture = ET.fromstring(chart.draw([json.loads(report.read_text())]))
    assert len(picture.findall("{*}circle")) == 1


@pytest.mark.parametrize("wrong", [1.01, np.nan])
def test_a_wrong_result_is_not_timed(wrong):
    case = harness.Case(
        "case", "family", {harness.OURS: lambda: [np.full(3, wrong)], "xla": lambda: [np.ones(3)]}
    )
    with pytest.raises(SystemExit, match="from xla's"):
        harness.check(case)


@pytest.mark.parametrize("references", [{}, {"variant": lambda: [np.full(3, 3)]}])
def test_a_wrong_variant_is_not_timed(references):
    rivals = dict.fromkeys([harness.OURS, "xla"], lambda: [np.ones(3)]) | {"variant": lambda: [np.full(3, 2)]}
    with pytest.raises(SystemExit, match="of variant"):
        harness.check(harness.Case("case", "family", rivals, references=references))
    harness.check(harness.Case("case", "family", rivals, references={"variant": rivals["variant"]}))


def test_the_survey_keeps_a_layer_in_one_half_at_every_batch():
    single, eight = layers.workloads([1]), layers.workloads([8])
    assert [spec["half"] for spec in single] == [spec["half"] for spec in eight]
    assert len({spec["model"] for spec in single}) == 12
    for half in layers.HALVES:
        families = {spec["family"] for spec in single if spec["half"] == half}
        assert families == {"dense", "grouped", "transposed", "pool", "matmul"}


def test_the_survey_lists_what_a_layer_loses():
    name = "adaptive_avg_pool 1x7x7x288 to1"
    command = [sys.executable, "-m", "benchmarks.survey", f"--workloads={name}", "--seconds=0", "--peers=xla"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert name in output.partition("Time lost to the machine's limit")[2]


@pytest.mark.parametrize("target", inner_loops.TARGETS, ids=lambda target: target.cpu)
def test_the_inner_loop_of_a_dense_convolution_spills_nothing(target):
    arrays = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((8, 14, 14, 256), (3, 3, 256, 256)))
    (plan,) = ck.explain(functools.partial(ck.conv, padding=1), *arrays)
    assert inner_loops.spills(inner_loops.loop_of(plan.problem, target)) == 0


@pytest.mark.parametrize(("model", "regret"), [("main loop", 1.06), ("winograd", 1.2), ("xla", 1.1)])
def test_the_prices_are_those_that_the_measurements_give(model, regret):
    from benchmarks.costs import fit

    prices = {"main loop": fit.cost, "winograd": fit.winograd, "xla": fit.gains}[model].PRICES
    samples = fit.against_xla() if model == "xla" else fit.samples(of_winograd=model == "winograd")
    np.testing.assert_allclose(fit.fitted(samples, prices), [*prices.values()], rtol=0.1)
    assert statistics.geometric_mean(each.regret(np.array([*prices.values()])) for each in samples) < regret
