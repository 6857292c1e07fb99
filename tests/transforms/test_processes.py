"""What needs several devices or several processes. JAX fixes both when it starts, so each is a subprocess."""

import re
import socket

import pytest

from tests.transforms.comparing import output, python

PROGRAMS = ("-m", "tests.transforms.programs")


@pytest.mark.parametrize("part", [pytest.param("short", marks=pytest.mark.short), "not short"])
@pytest.mark.parametrize("file", ["sharded", "divided"])
def test_four_devices(file, part):
    pytest_ = ("-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/transforms/{file}.py", "-m", part)
    assert " passed" in output(python(*pytest_, JAX_NUM_CPU_DEVICES="4"))


@pytest.mark.short
def test_a_second_process_hits_the_persistent_cache(tmp_path):
    first, second = (output(python(*PROGRAMS, "cached", tmp_path, JAX_NUM_CPU_DEVICES="2")) for _ in range(2))
    assert "hit" not in first
    assert "Auto hit\nWhole hit\nExplicit hit" in second


@pytest.mark.short
def test_a_saved_executable_needs_nothing_else_in_another_process(tmp_path):
    for state in ("save", "load"):
        output(python(*PROGRAMS, "saved", tmp_path / "step.pickle", state, CUBEK_CACHE="0"))


def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    processes = [python(*PROGRAMS, "distributed", port, index, JAX_NUM_CPU_DEVICES="2") for index in range(2)]
    try:
        for process in processes:
            assert "Explicit compiled\nAuto compiled" in output(process)
    finally:
        for process in processes:
            process.kill()


def test_the_example_on_two_processes_has_the_losses_of_one(tmp_path):
    """The two start from one empty kernel cache, and so write the same entries at once."""

    def losses(processes):
        flags = f"--processes={processes}", "--steps=8"
        printed = output(python("examples/distributed.py", *flags, CUBEK_CACHE_DIR=str(tmp_path)))
        return list(map(float, re.findall(r"loss (\S+)", printed)))

    two, one = losses(2), losses(1)
    assert len(one) == 8 and one[-1] < 0.75 * one[0]
    assert two == pytest.approx(one, rel=1e-4)
