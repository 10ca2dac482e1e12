"""Workers that a real, local Ray places."""

import os
import signal

import numpy as np
import psutil
import pytest

import repertory as rp
from repertory import errors
from tests import probes
from tests.loops import on_both_loops, until
from tests.probes import FLOAT, X
from tests.workers import kernels
from tests.workers.kernels import MODULES, Gate
from tests.workers.leaks import is_gone, until_quiet
from tests.workers.remote import WORKER, instantiate, status
from tests.workers.servers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ray():
    if any(name != "lo" and facts.isup for name, facts in psutil.net_if_stats().items()):
        pytest.skip("Ray probes outside addresses, so it runs only where there is just loopback")
    ray = pytest.importorskip("ray")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT))
        ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=80 << 20)
    yield ray
    ray.shutdown()


@pytest.mark.timeout(300)
@on_both_loops
async def test_ray_places_restarts_and_ends_the_workers(ray, tmp_path, loop):
    cluster, gate = rp.RayCluster(2, allow=MODULES), Gate(tmp_path)
    async with rp.open_runtime(cluster=cluster, library=probes.library()) as runtime:
        second = "/job:worker/task:1"
        assert np.array_equal(await runtime.run("RemoteTimesFour", second, X, target=WORKER), 4 * X)
        handle, worker = await instantiate(runtime, "XTimesTwo", FLOAT), status(runtime).pid
        call = await runtime.start(kernels.hold, gate.path, target=WORKER)
        await gate.reach("entered")
        # One loop loses the worker, and the other loses the actor that is its parent.
        os.kill(worker if loop == "trio" else psutil.Process(worker).ppid(), signal.SIGKILL)
        with pytest.raises(errors.UnavailableError):
            await call
        await until(lambda: status(runtime).restarts, timeout=120)
        assert np.array_equal(await runtime.run(handle, X), 2 * X)
        await until_quiet(runtime, handles=None)
        pids = [worker, *[runtime.statistics().devices[name].pid for name in runtime.devices[1:]]]
    await until(lambda: all(map(is_gone, pids)) and ray.available_resources().get("CPU") == 2)


async def test_a_worker_that_ray_cannot_place_times_out(ray):
    cluster = rp.RayCluster(1, actor_options={"num_cpus": 99})
    with pytest.raises(errors.UnavailableError, match="room for it"):
        async with rp.open_runtime(
            cluster=cluster, worker_options=rp.WorkerOptions(start_timeout=1)
        ):
            pytest.fail("It opened")
