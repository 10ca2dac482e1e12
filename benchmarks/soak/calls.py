"""The kinds of call in the soak. Each checks its outcome; some say how many calls they made."""

import asyncio
import collections
import contextlib
import ctypes
import gc
import os
import signal
import threading
from pathlib import Path

import anyio
import numpy as np
import psutil

import repertory as rp
from repertory import errors

MODELS = Path(__file__).parents[2] / "tests" / "models" / "fixtures"
WORKERS = ("/job:worker/task:0", "/job:worker/task:1")
TABLE = np.arange(100.0) ** 2
MODEL_ROWS = np.random.default_rng(0).normal(size=(64, 1, 4)).astype(np.float32)


@rp.function
def affine(x, scale):
    return x * scale + 1


@rp.function
def look_up(ids):
    return np.take(TABLE, ids)


@rp.function
def count_to(n):
    return rp.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, np.cos(s[1])), (n * 0, 1.0))[0]


@rp.function
def there_and_back(x):
    return rp.remote_call(WORKERS[0], affine, rp.remote_call("/cpu:1", affine, x, 2.0), 3.0)


@rp.kernel
def picky(x):
    if x < 0:
        raise ValueError(f"{x} is negative")
    return x + 1


@rp.kernel
def megabytes_held():
    """Resident memory, less what glibc keeps for reuse, which grows in steps for a long while."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return psutil.Process().memory_info().rss / 2**20


class Soak:
    """What the callers share."""

    def __init__(self, runtime, batchers, random):
        self.runtime, self.batchers, self.random = runtime, batchers, random
        self.targets = [None, "/cpu:1", *WORKERS, runtime.pool("/job:worker"), runtime.pool()]
        self.tally = collections.Counter()
        self.unfinished = set()
        self.total, self.expected_total = rp.Variable(np.int64(0), "/cpu:0"), 0
        self.add = _adder(self.total)
        self.model = None
        self.reloading = anyio.Lock()
        self.serving = contextlib.AsyncExitStack()

    def target(self):
        return self.random.choice(self.targets)

    def vector(self, size=8):
        return np.full(size, float(self.random.randrange(10**6)))

    @contextlib.contextmanager
    def unless_killed(self, target):
        """Only a call that can reach the worker that gets killed may be lost."""
        try:
            yield
        except errors.UnavailableError:
            assert target not in (None, "/cpu:1", WORKERS[1]) and self.tally["kill"]
            self.tally["(unavailable)"] += 1

    @contextlib.contextmanager
    def failing(self, target, text):
        with self.unless_killed(target):
            try:
                yield
            except errors.InvalidArgumentError as error:
                assert text in str(error), error
                self.tally["(errors)"] += 1
            else:
                raise AssertionError(f"No error about {text}")

    async def start(self, *args, **options):
        """A second run of the callback raises, which is logged; none at all leaves the token."""
        token = object()
        self.unfinished.add(token)
        return await self.runtime.start(
            *args, done=lambda _: self.unfinished.remove(token), **options
        )

    async def outcome(self, call):
        """Its result, or None if it was cancelled."""
        try:
            return await call
        except errors.CancelledError:
            self.tally["(cancelled)"] += 1
            return None

    async def dawdle(self):
        for _ in range(self.random.randrange(4)):
            await anyio.sleep(self.random.choice([0, 0, 0, 0.001]))


def _adder(variable):
    @rp.function
    def add(n):
        variable.assign_add(n)
        return n

    return add


def require_equal(got, wanted):
    assert got.shape == np.shape(wanted) and (got == wanted).all(), (got, wanted)


async def plain(soak):
    x, target = soak.vector(soak.random.choice([1, 8, 300])), soak.target()
    with soak.unless_killed(target):
        require_equal(await soak.runtime.run(affine, x, 2.0, target=target), x * 2 + 1)


async def large(soak):
    x, target = soak.vector(2**18), soak.target()
    with soak.unless_killed(target), anyio.move_on_after(soak.random.choice([0.002, 60])):
        require_equal(await soak.runtime.run(affine, x, 2.0, target=target), x * 2 + 1)


async def racing_cancel(soak):
    x, target, manager = soak.vector(), soak.target(), rp.CancellationManager()
    call = await soak.start(affine, x, 3.0, target=target, cancellation_manager=manager)
    await soak.dawdle()
    soak.random.choice([call.cancel, manager.start_cancel])()
    with soak.unless_killed(target):
        if (result := await soak.outcome(call)) is not None:
            require_equal(result, x * 3 + 1)


async def endless(soak):
    target, manager = soak.target(), rp.CancellationManager()
    run = soak.runtime.run(count_to, np.int64(2**62), target=target, cancellation_manager=manager)
    how = soak.random.choice(["scope", "thread", "task"])
    with soak.unless_killed(target):
        if how == "thread":
            timer = threading.Timer(0.001, manager.start_cancel)
            timer.start()
            assert await soak.outcome(run) is None
        elif how == "task" and asyncio._get_running_loop():
            task = asyncio.create_task(run)
            await soak.dawdle()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() or task.result() is None
        else:
            with anyio.move_on_after(soak.random.random() / 500):
                raise AssertionError(f"An endless loop gave {await run}")


async def bad_call(soak):
    target = soak.target()
    function, x, text = soak.random.choice(
        [(look_up, np.array([3, 777]), "777"), (picky, np.array(-5), "-5 is negative")]
    )
    with soak.failing(target, text):
        await soak.runtime.run(function, x, target=target)


async def kernel(soak):
    x, target = soak.vector(()), soak.target()
    with soak.unless_killed(target):
        require_equal(await soak.runtime.run(picky, x, target=target), x + 1)


async def nested(soak):
    x = soak.vector()
    with soak.unless_killed(WORKERS[0]), anyio.move_on_after(soak.random.choice([0.001, 60])):
        require_equal(await soak.runtime.run(there_and_back, x), (x * 2 + 1) * 3 + 1)


async def release(soak):
    """The handle goes while its call is under way."""
    x, target = soak.vector(), soak.random.choice(soak.targets[:4])
    options = rp.InstantiateOptions(target=target, state_handle=str(soak.random.randrange(3)))
    with soak.unless_killed(target):
        handle = await soak.runtime.instantiate("XTimesFour", {"T": np.float64}, options)
        call = await soak.start(handle, x)
        await soak.runtime.release(handle)
        require_equal(await call, x * 4)


async def new_function(soak):
    x, offset, target = soak.vector(), soak.random.randrange(1000), soak.target()
    with soak.unless_killed(target), rp.run_options(compile_first=not offset % 20):
        result = await soak.runtime.run(rp.function(lambda x: x + offset), x, target=target)
        require_equal(result, x + offset)


async def write(soak):
    """A write counts if, and only if, its call succeeds."""
    amount = soak.random.randrange(1, 1000)
    call = await soak.start(soak.add, np.int64(amount))
    await soak.dawdle()
    if soak.random.random() < 0.5:
        call.cancel()
    if await soak.outcome(call) is not None:
        soak.expected_total += amount


async def batched(soak):
    target, batcher = soak.random.choice(soak.batchers)
    ids = np.array([soak.random.randrange(100) for _ in range(soak.random.randrange(1, 4))])
    if (luck := soak.random.random()) < 0.02:
        with soak.failing(target, "777"):
            await batcher.run(np.append(ids, 777))
    else:
        with soak.unless_killed(target), anyio.move_on_after(luck / 100 if luck < 0.1 else None):
            require_equal(await batcher.run(ids), TABLE[ids])


async def model(soak):
    (signature, batcher, answers), row = soak.model, soak.random.randrange(len(MODEL_ROWS))
    target = soak.target()
    with soak.unless_killed(target):
        x = {"x": MODEL_ROWS[row]}
        result = await (
            batcher.run(x) if row % 2 else soak.runtime.run(signature, x, target=target)
        )
        assert np.allclose(result["probabilities"], answers[row], atol=1e-5)


async def reload(soak):
    async with soak.reloading:
        path = MODELS / soak.random.choice(["dense", "dense_retrained"]) / "model"
        loaded = await anyio.to_thread.run_sync(rp.load_saved_model, path)
        signature, stack = loaded.signatures["serving_default"], contextlib.AsyncExitStack()
        batcher = await stack.enter_async_context(soak.runtime.batcher(signature, max_batch_size=8))
        answers = signature(MODEL_ROWS[:, 0])["probabilities"]
        soak.model, old, soak.serving = (signature, batcher, answers), soak.serving, stack
        await old.aclose()
    return 0


async def many(soak):
    xs, target = [soak.vector() for _ in range(6)], soak.target()
    with soak.unless_killed(target):
        if soak.random.random() < 0.5:
            results = await soak.runtime.map(affine, xs, [2.0] * len(xs), target=target)
        else:  # It is left with results still on their way.
            async with soak.runtime.prefetch(
                affine, [(x, 2.0) for x in xs], target=target
            ) as ahead:
                results = [await anext(ahead) for _ in range(4)]
        for x, result in zip(xs, results, strict=False):
            require_equal(result, x * 2 + 1)
    return len(xs)


async def kill(soak):
    """Always the first worker, so that a leak has time to show in the second."""
    (name,) = soak.runtime.pool(WORKERS[0]).devices
    worker = soak.runtime.statistics().devices[name]
    if worker.state == "live":
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)
    return 0


WEIGHTS = {
    plain: 300,
    batched: 250,
    model: 150,
    racing_cancel: 100,
    write: 50,
    bad_call: 40,
    kernel: 40,
    release: 20,
    nested: 20,
    many: 10,
    endless: 10,
    new_function: 2,
    large: 2,
}
ONCE_A_ROUND = (reload, kill, reload)
