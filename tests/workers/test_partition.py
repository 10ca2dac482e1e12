"""A cut between two network namespaces of the test's own, and its healing.

The client's half runs as a script inside the first namespace, and makes the second.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import repertory as rp
from repertory import errors
from tests.loops import LOOPS, run_on, until
from tests.probes import FLOAT, X
from tests.workers import kernels
from tests.workers.kernels import Gate
from tests.workers.remote import WORKER, instantiate, open_checked, status
from tests.workers.servers import ROOT, new_credentials, serving


def can_make_namespaces():
    if os.geteuid() or not all(map(shutil.which, ("ip", "unshare", "nsenter"))):
        return False
    return not subprocess.run(["unshare", "-n", "ip", "link", "add", "type", "veth"]).returncode


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_a_partition_and_its_healing(loop, tmp_path):
    if not can_make_namespaces():
        pytest.skip("it needs root, iproute2, util-linux and veth")
    command = [
        "unshare",
        "-n",
        sys.executable,
        "-m",
        "tests.workers.test_partition",
        loop,
        tmp_path,
    ]
    subprocess.run(command, cwd=ROOT, check=True, timeout=100)


def run(command):
    subprocess.run(command.split(), check=True)


async def survive_a_partition(directory):
    # The worker's namespace is born with it, and listens on whatever interfaces it comes to have.
    with serving(new_credentials(directory), "0.0.0.0:7000", ["unshare", "-n"]) as worker:
        there = f"nsenter -n -t {worker.pid}"
        run(f"ip link add near type veth peer name far netns {worker.pid}")
        for prefix, name, number in (("", "near", 1), (there, "far", 2)):
            run(f"{prefix} ip address add 192.0.2.{number}/24 dev {name}")
            run(f"{prefix} ip link set {name} up")
        worker.address = "192.0.2.2:7000"
        options = rp.WorkerOptions(heartbeat_timeout=2, connect_timeout=3, max_backoff=0.1)
        process, gate, variable = psutil.Process(worker.pid), Gate(directory), rp.Variable(X)
        async with open_checked(**worker.options(), worker_options=options) as runtime:
            idle_descriptors = process.num_fds() - 1
            handle = await instantiate(runtime, "XTimesTwo", FLOAT)
            await runtime.run(rp.function(variable.read), target=WORKER)
            notified = []
            held = await runtime.start(kernels.hold, gate.path, target=WORKER, done=notified.append)
            await gate.reach("entered")
            run(f"{there} ip link set far down")
            large = await runtime.start(handle, np.ones(1 << 22, "f4"), done=notified.append)
            for call in (held, large):
                with pytest.raises(errors.UnavailableError, match="silent"):
                    await call
            assert notified == [held, large] and status(runtime).state == "restarting"
            await gate.reach("left")  # The worker has given the client up too.
            await until(lambda: process.num_fds() == idle_descriptors)
            with pytest.raises(errors.UnavailableError, match=r"192\.0\.2\.2:7000"):
                await runtime.run(handle, X)
            run(f"{there} ip link set far up")
            await until(lambda: status(runtime).state == "live")
            assert np.array_equal(await runtime.run(handle, X), 2 * X)
            with pytest.raises(errors.FailedPreconditionError, match="was lost"):
                await runtime.read(variable)
        await until(lambda: process.num_fds() == idle_descriptors)


if __name__ == "__main__":
    run_on(sys.argv[1], lambda: survive_a_partition(Path(sys.argv[2])))
