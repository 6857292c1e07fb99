import dataclasses
import gc
import os

import jax
import pytest
from jax._src import compiler

from pallas_kernels import native
from pallas_kernels.native import targets
from pallas_kernels.planning import device

# Tracing makes millions of short-lived objects. At Python's 700, collecting them is much of its time.
gc.set_threshold(200_000)
# On these tiny arrays XLA's LLVM passes take longer than all else. Our kernels compile as always.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True, scope="session")
def own_files(tmp_path_factory):
    """Keeps the tests away from the user's cache and tuning file. A run's workers share their kernels."""
    folder = tmp_path_factory.mktemp("home")
    shared = folder.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ.update(CUBEK_CACHE_DIR=str(shared), CUBEK_TUNING_FILE=str(folder / "tuning.json"))


@pytest.fixture(autouse=True)
def quick_xla(request, monkeypatch):
    """XLA's older emitters compile tiny loops sooner. Tests that depend on XLA's digits keep the default."""

    def options(*args, env_options_overrides=None, **kwargs):
        own = {"xla_cpu_use_fusion_emitters": False, **(env_options_overrides or {})}
        return default(*args, env_options_overrides=own, **kwargs)

    default = compiler.get_compile_options
    looks_at_xla = (
        request.path.parent.name in ("fusion", "native") or "optimizing_xla" in request.fixturenames
    )
    if jax.__version_info__ < (0, 11) and not looks_at_xla:
        monkeypatch.setattr(compiler, "get_compile_options", options)


@pytest.fixture
def optimizing_xla():
    """For tests that look at XLA's code, or at its last digits."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def two_avx2_cores():
    """Plans as for that CPU on any host, for tests of choices that depend on the CPU."""
    planned_for = dataclasses.replace(device.AVX2, name="other")
    with native.configure(target=dataclasses.replace(native.settings().target, device=planned_for)):
        yield


@pytest.fixture
def matrix_unit():
    """Lets plans use tiles: AMX's where this host has them, whatever `CUBEK_AMX` says, or else software."""
    host = native.settings().target
    with native.configure(target=host.with_tiles(targets.offers_amx(host))):
        yield


@pytest.fixture
def always_chained(monkeypatch):
    """Makes fusion put a chain wherever it can, even one that is too small to repay it."""
    from cubek_jax.programs import gains

    monkeypatch.setattr(gains, "saved_by_chains", lambda chains, apart: 1 / len(chains))


@pytest.fixture
def prefer(monkeypatch):
    """Makes the CPU's routine of a name run wherever it accepts a problem, even one too small to repay it."""
    from pallas_kernels.cpu.routines import BACKEND, UNFUSED

    def prefer(name):
        for backend in (BACKEND, UNFUSED):
            table = [
                dataclasses.replace(routine, cost=lambda *_: 0) if routine.name == name else routine
                for routine in backend.routines
            ]
            monkeypatch.setitem(vars(backend), "routines", table)

    return prefer
