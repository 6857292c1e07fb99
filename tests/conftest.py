import dataclasses

import pytest

from pallas_kernels import native


@pytest.fixture
def two_cores():
    """Plans as for two cores, for tests of choices that depend on their number."""
    target = native.settings().target
    with native.configure(
        target=dataclasses.replace(target, device=dataclasses.replace(target.device, cores=2))
    ):
        yield
