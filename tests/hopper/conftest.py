"""The Hopper tests need jax 0.11.2. CUBEK_REQUIRE_HOPPER=1 makes an older one fail them rather than skip."""

import faulthandler
import os
import sys

import jax
import pytest

from cubek_jax.primitives import dispatch
from pallas_kernels.planning.device import Gpu


@pytest.fixture(autouse=True)
def _recent_jax(optimizing_xla):
    if jax.__version_info__ < (0, 11, 2):
        stop = pytest.fail if os.environ.get("CUBEK_REQUIRE_HOPPER") else pytest.skip
        stop(f"the Hopper kernels need jax 0.11.2, not {jax.__version__}")


@pytest.fixture
def interpreter(monkeypatch):
    """Interprets the kernels, on a GPU so small that each persistent block takes several turns."""
    from benchmarks.hopper.interpreter import interpreted

    monkeypatch.setattr(dispatch, "_gpu", lambda: Gpu("small", multiprocessors=2))
    # A wrong barrier count hangs the interpreter.
    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)
    with interpreted():
        yield
    faulthandler.cancel_dump_traceback_later()
