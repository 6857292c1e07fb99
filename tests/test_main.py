"""`python -m cubek_jax`."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from cubek_jax.tools.trainer import main as trainer


def run(*flags):
    command = [sys.executable, "-m", "cubek_jax", *flags]
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_it_trains_on_the_users_data(tmp_path):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (4, 20, 24), np.uint8)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=[[0], [1], [2], [1]], x_test=images)
    done = run(f"--data={tmp_path / 'data.npz'}", "--batch=4", "--size=64", "--steps=3")
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"step \d/3: loss ([\d.]+)", done.stdout)]
    assert len(losses) == 3 and losses[0] > losses[1] > losses[2]
    assert (
        "(4, 64, 64, 1)" in done.stdout
        and "matches plain JAX" in done.stdout
        and "median step: ck.jit" in done.stdout
    )


def test_bad_data_gets_a_message(tmp_path):
    np.savez(tmp_path / "data.npz", images=np.ones((2, 8, 8, 8)), labels=[0, 1])
    done = run(f"--data={tmp_path / 'data.npz'}")
    assert done.returncode == 1 and "--layout=NCHW" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(("loss", "gradient"), [(1.001, 1.0), (1.0, 1.05), (1.0, np.nan), (np.nan, 1.0)])
def test_a_mismatch_ends_the_run(loss, gradient):
    with pytest.raises(SystemExit, match="MISMATCH"):
        trainer.compare(
            (loss, {"a": np.ones(2), "b": np.full(2, gradient)}), (1.0, dict.fromkeys("ab", np.ones(2)))
        )
