import dataclasses
import os

import pytest

from pallas_kernels import native


@pytest.fixture(autouse=True, scope="session")
def own_files(tmp_path_factory):
    """Keeps the tests away from the user's cache and tuning file."""
    folder = tmp_path_factory.mktemp("home")
    os.environ.update(CUBEK_CACHE_DIR=str(folder), CUBEK_TUNING_FILE=str(folder / "tuning.json"))


@pytest.fixture
def two_cores():
    """Plans as for two cores, for tests of choices that depend on their number."""
    target = native.settings().target
    with native.configure(
        target=dataclasses.replace(target, device=dataclasses.replace(target.device, cores=2))
    ):
        yield
