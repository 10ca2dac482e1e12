"""One worker process that adds 1 to an array, in each system, at the best settings that we found.

Each is an async context manager that gives a `Worker`. It imports its system on entry, so the time
to enter it, in a new process, is the time to start.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

CALLERS = 64
TARGET = "/job:worker/task:0"


class Worker(NamedTuple):
    """A peer may block the loop for a lone call, where that is faster than being awaited."""

    call: Callable
    call_among_many: Callable | None = None
    map: Callable | None = None


def add_one(x):
    return x + 1


class Adder:
    def add_one(self, x):
        return x + 1


@contextlib.contextmanager
def listening(*arguments):
    """Run a Python program whose first line ends with its address. Give what waits for that."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, *arguments], text=True, **streams) as child:
        try:
            yield lambda: child.stdout.readline().split()[-1]
        finally:
            child.kill()


@contextlib.asynccontextmanager
async def repertory(target=TARGET, way="run", **options):
    import repertory as rp

    function = rp.kernel(add_one) if way == "kernel" else rp.function(add_one)
    async with rp.open_runtime(**options or {"workers": 1}) as runtime:
        where = target if "task" in target else runtime.pool(target)
        manager = rp.CancellationManager() if way == "manager" else None

        def run(x):
            return runtime.run(function, x, target=where, cancellation_manager=manager)

        async def start(x):
            return await (await runtime.start(function, x, target=where))

        yield Worker(
            start if way == "start" else run, map=lambda xs: runtime.map(function, xs, target=where)
        )


@contextlib.asynccontextmanager
async def repertory_over_tls():
    from repertory.mailbox.wire_tls import generate_credentials, write_credentials

    with tempfile.TemporaryDirectory() as directory:
        key = Path(directory, "cluster.pem")
        write_credentials(key, generate_credentials())
        command = ["-m", "repertory", "worker", "--listen=127.0.0.1:0", "--credentials", key]
        with listening(*command) as address:
            async with repertory(cluster={"worker": [address()]}, credentials=key) as worker:
                yield worker


@contextlib.asynccontextmanager
async def process_pool():
    run_in_executor = asyncio.get_running_loop().run_in_executor
    with concurrent.futures.ProcessPoolExecutor(1) as pool:

        async def call(x):
            return pool.submit(add_one, x).result()

        async def map_all(xs):
            return list(pool.map(add_one, xs))

        yield Worker(call, lambda x: run_in_executor(pool, add_one, x), map_all)


@contextlib.asynccontextmanager
async def xoscar_actor():
    import xoscar
    from xoscar.backends.allocate_strategy import ProcessIndex

    class XoscarAdder(xoscar.StatelessActor, Adder):
        pass

    async with await xoscar.create_actor_pool("127.0.0.1", n_process=1) as pool:
        where = {"address": pool.external_address, "allocate_strategy": ProcessIndex(1)}
        yield Worker((await xoscar.create_actor(XoscarAdder, **where)).add_one)


@contextlib.contextmanager
def _ray_adder():
    import ray

    ray.init(address="local", num_cpus=1, include_dashboard=False, logging_level=logging.ERROR)
    try:
        yield ray, ray.remote(Adder).remote()
    finally:
        ray.shutdown()


@contextlib.asynccontextmanager
async def ray_actor():
    with _ray_adder() as (ray, actor):

        async def call(x):
            return ray.get(actor.add_one.remote(x))

        yield Worker(call, actor.add_one.remote)


@contextlib.asynccontextmanager
async def ray_compiled_graph():
    with _ray_adder() as (ray, actor):
        from ray.dag import InputNode

        with InputNode() as argument:
            graph = actor.add_one.bind(argument).experimental_compile(
                _max_inflight_executions=2 * CALLERS
            )

        async def call(x):
            return ray.get(graph.execute(x))

        async def call_among_many(x):
            reference = graph.execute(x)
            await asyncio.sleep(0)  # The other callers submit theirs, so the calls are pipelined.
            return ray.get(reference)

        yield Worker(call, call_among_many)
        graph.teardown()


@contextlib.asynccontextmanager
async def dask_actor():
    import distributed

    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    async with distributed.Client(asynchronous=True, silence_logs=50, **options) as client:
        yield Worker((await client.submit(Adder, actor=True)).add_one)


_TENSORFLOW_SERVER = """
import tensorflow as tf
server = tf.distribute.Server.create_local_server()
print(server.target, flush=True)
server.join()
"""


@contextlib.asynccontextmanager
async def tensorflow_grpc():
    """A session's callable, which is faster than a `tf.function` on a remote device."""
    run_in_executor = asyncio.get_running_loop().run_in_executor
    with listening("-c", _TENSORFLOW_SERVER) as address:
        import tensorflow as tf

        with tf.Graph().as_default() as graph:
            argument = tf.compat.v1.placeholder(tf.float32, [None])
            result = argument + 1
        with (
            tf.compat.v1.Session(address(), graph) as session,
            concurrent.futures.ThreadPoolExecutor(8) as threads,
        ):
            run = session.make_callable(result, [argument])

            async def call(x):
                return run(x)

            yield Worker(call, lambda x: run_in_executor(threads, run, x))


PEERS = {
    "xoscar": xoscar_actor,
    "ProcessPoolExecutor": process_pool,
    "Ray actor": ray_actor,
    "Ray compiled graph": ray_compiled_graph,
    "Dask actor": dask_actor,
    "TensorFlow gRPC": tensorflow_grpc,
}
