import itertools

import anyio.from_thread
import pytest

import repertory as rp
from tests import probes
from tests.behaviour.devices import KINDS, Bench
from tests.loops import LOOPS

BENCHES = [
    pytest.param((name, loop), id=f"{name}-{loop}", marks=[pytest.mark.extra] * (name == "xla"))
    for name, loop in itertools.product(KINDS, LOOPS)
]


@pytest.fixture(scope="module", params=BENCHES)
def bench(request, tmp_path_factory):
    name, loop = request.param
    with (
        KINDS[name].options(tmp_path_factory.mktemp(name)) as options,
        anyio.from_thread.start_blocking_portal(loop) as portal,
    ):
        opening = rp.open_runtime(library=probes.library(), metadata={"name": "bench"}, **options)
        with portal.wrap_async_context_manager(opening) as runtime:
            yield Bench(runtime, portal, KINDS[name])
