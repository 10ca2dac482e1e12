"""The kinds of device on which the tests here run. To add one, add an entry to `KINDS`."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple

import anyio

import repertory as rp
from tests.loops import until_collected
from tests.workers.kernels import MODULES
from tests.workers.leaks import until_quiet
from tests.workers.servers import new_credentials, serving
from tests.xla.gpus import GPUS, two_gpus

LOCAL = [f"/job:localhost/replica:0/task:0/device:CPU:{i}" for i in range(3)]
WORKERS = [f"/job:worker/replica:0/task:{i}/device:CPU:0" for i in range(2)]


class Kind(NamedTuple):
    options: Callable
    """From a scratch directory to a context manager that gives the runtime's options."""
    devices: list[str]
    """The device under test, and another like it. Neither is the default device."""
    compile_first: bool = False


def _threads(directory):
    return contextlib.nullcontext({"cpus": 3})


def _processes(directory):
    options = rp.WorkerOptions(imports=MODULES)
    return contextlib.nullcontext({"workers": 2, "worker_options": options})


@contextlib.contextmanager
def _listener(directory):
    with serving(new_credentials(directory)) as server:
        yield server.options(tasks=2)


@contextlib.contextmanager
def _gpus(directory):
    with two_gpus():
        yield {"gpus": 2}


KINDS = {
    "local": Kind(_threads, LOCAL[1:]),
    "process": Kind(_processes, WORKERS),
    "tls": Kind(_listener, WORKERS),
    "xla": Kind(_gpus, GPUS, compile_first=True),
}


class Bench:
    """A runtime that many tests share, since workers take a while to start."""

    def __init__(self, runtime, portal, kind):
        self.runtime = runtime
        self.portal = portal
        self.device, self.other = kind.devices
        self._compile_first = kind.compile_first
        self._handles = []

    async def instantiate(self, fn, attrs=None, **options):
        """The handle is released when the test ends."""
        options = {"target": self.device, **options}
        handle = await self.runtime.instantiate(fn, attrs, rp.InstantiateOptions(**options))
        self._handles.append(handle)
        return handle

    async def release(self, handle):
        self._handles.remove(handle)
        await self.runtime.release(handle)

    async def run(self, fn, *args, **kwargs):
        return await self.runtime.run(await self.instantiate(fn), *args, **kwargs)

    async def start(self, fn, *args, **kwargs):
        return await self.runtime.start(await self.instantiate(fn), *args, **kwargs)

    async def quiet(self):
        await until_quiet(self.runtime, handles=None)

    async def check(self, test):
        try:
            # With no limit, a test that hangs would hold the shared runtime.
            with (
                anyio.fail_after(100),
                (
                    rp.run_options(compile_first=True)
                    if self._compile_first
                    else contextlib.nullcontext()
                ),
            ):
                await test()
        finally:
            while self._handles:
                await self.runtime.release(self._handles.pop())
        await self.quiet()
        # The handles that `run` made go with their functions.
        await until_collected(lambda: not self.runtime.statistics().live_handles, timeout=10)
        assert not any(device.restarts for device in self.runtime.statistics().devices.values())


def on_every_device(test):
    """Run an async test that takes `bench` on that bench's loop. It must leave nothing behind."""

    def run(**fixtures):
        bench = fixtures["bench"]
        bench.portal.call(bench.check, functools.partial(test, **fixtures))

    functools.update_wrapper(run, test)
    del run.__wrapped__
    run.__signature__ = inspect.signature(test)
    return run
