import pytest

import repertory as rp


@pytest.fixture(scope="module")
def runtime():
    with rp.open_blocking_runtime(cpus=2) as opened:
        yield opened


@pytest.fixture
def run(runtime):
    return runtime.run
