"""How a batcher treats its callers: joining, cancelling, failing, closing and overload."""

import asyncio
import concurrent.futures
import threading

import anyio
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from tests.loops import on_both_loops, until

TABLE = np.arange(10.0) * 10
WEIGHTS = np.random.default_rng(0).normal(size=(3, 2))


@rp.function
def affine(x):
    return x @ WEIGHTS + 1


@rp.function
def look_up(ids):
    return np.take(TABLE, ids)


class Probe:
    """A kernel that notes each batch, and holds it until the gate is open."""

    def __init__(self, *, held=False):
        self.batches = []
        self.gate = threading.Event()
        self.stopped = threading.Event()
        if not held:
            self.gate.set()

        @rp.kernel
        def double(x):
            self.batches.append(x.ravel().tolist())
            try:
                while not self.gate.wait(0.001):
                    rp.check_cancelled()
            finally:
                self.stopped.set()
            if (x < 0).any():
                raise ValueError("negative")
            return x * 2

        self.kernel = double

    def batcher(self, runtime, **options):
        return runtime.batcher(self.kernel, assume_independent=True, **options)


class Callers:
    """Each call is a task that can be cancelled, and leaves its result or its error."""

    def __init__(self, group, batcher):
        self._group, self._batcher = group, batcher
        self.outcomes, self.scopes = {}, {}

    def start(self, name, *args, **kwargs):
        async def call():
            with self.scopes[name]:
                try:
                    self.outcomes[name] = await self._batcher.run(*args, **kwargs)
                except errors.Error as error:
                    self.outcomes[name] = error

        self.scopes[name] = anyio.CancelScope()
        self._group.start_soon(call)


async def together(batcher, calls):
    async with anyio.create_task_group() as group:
        callers = Callers(group, batcher)
        for position, args in enumerate(calls):
            callers.start(position, *args)
    return [callers.outcomes[position] for position in range(len(calls))]


def row(value):
    return np.array([value], np.float64)


@on_both_loops
async def test_concurrent_calls_run_as_one_and_each_owns_its_result():
    rows = [np.full((1, 3), float(i)) for i in range(16)]
    async with rp.open_runtime() as runtime, runtime.batcher(affine) as batcher:
        results = await together(batcher, [(x,) for x in rows])
        assert batcher.statistics() == (0, 0, 1, 16)
    for x, result in zip(rows, results, strict=True):
        np.testing.assert_allclose(result, affine(x))
        assert result.flags.writeable and result.flags.owndata


@on_both_loops
async def test_calls_are_grouped_by_trailing_shape_dtype_and_settings():
    scaled = rp.function(lambda x, power: (x**power).sum(-1))
    calls = [
        (np.full((1, width), i, dtype), power)
        for i in range(4)
        for width in (2, 5)
        for dtype in (np.float32, np.int64)
        for power in (2, 3)
    ]
    async with rp.open_runtime() as runtime, runtime.batcher(scaled) as batcher:
        results = await together(batcher, calls)
        assert batcher.statistics()[2:] == (8, 32)
    for args, result in zip(calls, results, strict=True):
        np.testing.assert_array_equal(result, scaled(*args), strict=True)


async def test_calls_with_different_weights_are_not_joined():
    product = rp.function(lambda x, w: x @ w)
    calls = [(np.full((1, 3), float(i)), w) for w in (WEIGHTS, -WEIGHTS) for i in range(2)]
    async with rp.open_runtime() as runtime, runtime.batcher(product) as batcher:
        results = await together(batcher, calls)
        assert batcher.statistics().batches == 2
    for args, result in zip(calls, results, strict=True):
        np.testing.assert_allclose(result, product(*args))


async def test_any_mix_of_sizes_runs_in_a_few_sizes_and_is_never_padded():
    sizes = []

    class Watching(rp.debug.DebugWrapper):
        def on_run_start(self, request):
            sizes.append(len(request.args[0]))
            return rp.debug.RunAction.PLAIN

    random, total = np.random.default_rng(0), 0
    async with (
        rp.open_runtime() as runtime,
        Watching(runtime).batcher(affine, max_batch_size=24) as batcher,
    ):
        for callers in range(1, 30):
            calls = [(random.normal(size=(random.integers(1, 8), 3)),) for _ in range(callers)]
            for (x,), result in zip(calls, await together(batcher, calls), strict=True):
                np.testing.assert_allclose(result, affine(x))
                total += len(x)
    assert set(sizes) <= {1, 2, 4, 8, 16, 24}
    assert sum(sizes) == total


async def test_a_call_with_no_rows_or_too_many_goes_alone():
    calls = [(np.ones((rows, 3)),) for rows in (1, 0, 9, 1)]
    async with rp.open_runtime() as runtime, runtime.batcher(affine, max_batch_size=4) as batcher:
        for (x,), result in zip(calls, await together(batcher, calls), strict=True):
            np.testing.assert_allclose(result, affine(x), strict=True)


async def test_large_arguments_and_results_are_joined_and_cut():
    calls = [(np.full((rows, 2**16), float(rows)),) for rows in (1, 2, 4)]
    async with rp.open_runtime() as runtime, runtime.batcher(rp.function(np.negative)) as batcher:
        for (x,), result in zip(calls, await together(batcher, calls), strict=True):
            np.testing.assert_array_equal(result, -x)


async def test_keywords_and_library_functions():
    async with rp.open_runtime(library=rp.testing.library()) as runtime:
        handle = await runtime.instantiate("XTimesFour", {"T": np.float32})
        for fn in ("XTimesFour", handle):
            async with runtime.batcher(fn) as batcher:
                results = await together(batcher, [(np.float32([i]),) for i in range(4)])
                assert np.concatenate(results).tolist() == [0, 4, 8, 12]
                assert (await batcher.run(x=np.float32([5]))).tolist() == [20]
                assert batcher.statistics().batches == 2
                with pytest.raises(errors.InvalidArgumentError, match="not to each call"):
                    await batcher.run(np.float32([5]), target="/cpu:0")


@on_both_loops
async def test_a_lone_call_does_not_wait_for_an_idle_device():
    async with rp.open_runtime() as runtime, runtime.batcher(affine, max_delay=1000) as batcher:
        with anyio.fail_after(60):
            assert (await batcher.run(np.zeros((1, 3)))).tolist() == [[1, 1]]


@on_both_loops
async def test_calls_gather_while_the_device_is_busy_and_a_cancelled_one_is_dropped():
    probe, manager = Probe(held=True), rp.CancellationManager()
    async with (
        rp.open_runtime() as runtime,
        probe.batcher(runtime, max_delay=1000) as batcher,
        anyio.create_task_group() as group,
    ):
        callers = Callers(group, batcher)
        callers.start(0, row(0))
        await until(lambda: probe.batches)
        for i in (1, 2, 3, 4):
            callers.start(i, row(i), cancellation_manager=manager if i == 3 else None)
            await until(lambda i=i: batcher.statistics().waiting == i)
        callers.scopes[2].cancel()
        manager.start_cancel()
        await until(lambda: batcher.statistics().waiting == 2)
        probe.gate.set()
    assert probe.batches == [[0], [1, 4]]
    assert isinstance(callers.outcomes.pop(3), errors.CancelledError)
    assert callers.outcomes == {0: [0], 1: [2], 4: [8]}


@on_both_loops
async def test_after_max_delay_a_batch_is_queued_behind_the_running_one():
    probe = Probe(held=True)
    async with (
        rp.open_runtime() as runtime,
        probe.batcher(runtime, max_delay=0.005) as batcher,
        anyio.create_task_group() as group,
    ):
        callers = Callers(group, batcher)
        for i in (1, 2):
            callers.start(i, row(i))
            await until(lambda i=i: runtime.statistics().calls_in_flight == i)
        probe.gate.set()
    assert callers.outcomes == {1: [2], 2: [4]}


@on_both_loops
async def test_a_batch_stops_only_when_every_member_has_left():
    probe = Probe(held=True)
    async with rp.open_runtime() as runtime, probe.batcher(runtime) as batcher:
        for survivors in ([], [2]):
            probe.stopped.clear()
            probe.batches.clear()
            async with anyio.create_task_group() as group:
                callers = Callers(group, batcher)
                for i in range(3):
                    callers.start(i, row(i))
                await until(lambda: probe.batches)
                callers.scopes[0].cancel()
                callers.scopes[1].cancel()
                await until(lambda: batcher.statistics().calls_in_flight == 1)
                await anyio.sleep(0.01)
                assert not probe.stopped.is_set()
                probe.gate.set() if survivors else callers.scopes[2].cancel()
            await until(lambda: not runtime.statistics().calls_in_flight)
            assert callers.outcomes == {i: [2 * i] for i in survivors}


def test_raw_task_cancels_at_every_step_lose_nobody():
    async def main():
        async with rp.open_runtime() as runtime, runtime.batcher(look_up) as batcher:
            for steps in list(range(6)) * 3:
                tasks = [asyncio.create_task(batcher.run(np.array([i]))) for i in range(7)]
                for _ in range(steps):
                    await asyncio.sleep(0)
                for task in tasks[::2]:
                    task.cancel()
                results = await asyncio.gather(*tasks, return_exceptions=True)
                assert [r.tolist() for r in results[1::2]] == [[10], [30], [50]]
            assert batcher.statistics().calls_in_flight == 0

    asyncio.run(main())


@on_both_loops
async def test_a_bad_member_fails_alone_with_the_error_that_it_would_get_alone():
    calls = [(np.array([1, 2, 99] if i in (3, 9) else [i % 10]),) for i in range(12)]
    async with rp.open_runtime() as runtime, runtime.batcher(look_up) as batcher:
        results = await together(batcher, [*calls, (np.array([0.5]),), (np.int64(3),)])
        with pytest.raises(errors.InvalidArgumentError) as alone:
            await runtime.run(look_up, *calls[3])
    for i, result in enumerate(results[:12]):
        if i in (3, 9):
            assert str(result) == str(alone.value)
        else:
            assert result.tolist() == [i % 10 * 10]
    assert all(isinstance(error, errors.Error) for error in results[12:])
    assert "batch axis" in str(results[-1])


async def test_a_kernel_needs_the_callers_word_and_a_row_for_each_row():
    async with rp.open_runtime() as runtime:
        async with runtime.batcher(Probe().kernel) as batcher:
            with pytest.raises(errors.InvalidArgumentError, match="assume_independent=True"):
                await batcher.run(row(1))
        async with Probe().batcher(runtime) as batcher:
            good, bad = await together(batcher, [(row(1),), (row(-1),)])
            assert good == [2] and "negative" in str(bad)
        for wrong in (np.sum, lambda x: x[:1], lambda x: [str(item) for item in x]):
            async with runtime.batcher(rp.kernel(wrong), assume_independent=True) as batcher:
                for error in await together(batcher, [(row(1),), (row(2),)]):
                    assert "one row for each row" in str(error)


async def test_a_changed_global_is_seen_and_checked_again():
    settings = {"scale": 2.0, "centre": False}

    @rp.function
    def scaled(x):
        return (x - x.mean(0) if settings["centre"] else x) * settings["scale"]

    calls = [(row(1),), (row(3),)]
    async with rp.open_runtime() as runtime, runtime.batcher(scaled) as batcher:
        assert await together(batcher, calls) == [2, 6]
        settings["scale"] = 10.0
        assert await together(batcher, calls) == [10, 30]
        settings["centre"] = True
        assert await together(batcher, calls) == [0, 0]
        with pytest.raises(errors.InvalidArgumentError, match="mixes rows"):
            await batcher.run(row(1))


async def test_run_options_reach_the_batch():
    async with rp.open_runtime() as runtime, runtime.batcher(rp.function(np.log)) as batcher:
        assert np.isnan(await batcher.run(row(-1)))
        with rp.run_options(check_numerics=True):
            good, bad = await together(batcher, [(row(1),), (row(-1),)])
        assert good == [0] and isinstance(bad, errors.InvalidArgumentError)
        assert np.isnan(await batcher.run(row(-1)))


async def test_after_a_warm_up_nothing_is_traced():
    traced = rp.function(lambda x: np.tanh(x).reshape(len(x), -1))
    async with rp.open_runtime() as runtime, runtime.batcher(traced, max_batch_size=4) as batcher:
        await batcher.warm_up(np.ones((1, 2, 2)))
        before = repr(traced)
        for callers in range(1, 8):
            await together(batcher, [(np.ones((1, 2, 2)),)] * callers)
        assert repr(traced) == before


@on_both_loops
async def test_leaving_waits_for_accepted_calls_unless_the_block_raised():
    async with rp.open_runtime() as runtime, anyio.create_task_group() as group:
        probe = Probe(held=True)
        with pytest.raises(KeyError):
            async with probe.batcher(runtime) as batcher:
                cancelled = Callers(group, batcher)
                cancelled.start(0, row(1))
                await until(lambda: probe.batches)
                raise KeyError
        await until(lambda: not runtime.statistics().calls_in_flight)
        assert isinstance(cancelled.outcomes[0], errors.CancelledError)

        async with probe.batcher(runtime) as batcher:
            finished = Callers(group, batcher)
            finished.start(0, row(1))
            await until(lambda: batcher.statistics().calls_in_flight)
            probe.gate.set()
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            await batcher.run(row(1))
    assert finished.outcomes == {0: [2]}


@on_both_loops
async def test_a_runtime_that_sheds_load_bounds_the_batcher_too():
    async with (
        rp.open_runtime(max_calls=4, on_overload="shed") as runtime,
        Probe().batcher(runtime) as batcher,
    ):
        results = await together(batcher, [(row(1),)] * 7)
    assert sum(isinstance(r, errors.ResourceExhaustedError) for r in results) == 3
    assert sum(r.sum() for r in results if isinstance(r, np.ndarray)) == 8


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_batch_size": 2.5},
        {"max_delay": -1},
        {"max_delay": float("nan")},
        {"max_delay": "soon"},
        {"target": "/cpu:7"},
    ],
)
async def test_bad_options_are_refused_at_once(options):
    async with rp.open_runtime() as runtime:
        with pytest.raises(errors.InvalidArgumentError, match=r"max_|cpu:7"):
            runtime.batcher(affine, **options)


async def test_a_pool_of_workers_shares_the_batches():
    calls = [(np.full((1, 3), float(i)),) for i in range(16)]
    async with rp.open_runtime(workers=2) as runtime:
        pool = runtime.pool("/job:worker")
        async with runtime.batcher(affine, max_batch_size=4, target=pool) as batcher:
            results = await together(batcher, calls)
        devices = runtime.statistics().devices
        assert all(devices[name].completed for name in pool.devices)
    np.testing.assert_allclose(results, [affine(x) for (x,) in calls])


def test_threads_share_a_blocking_batcher():
    with (
        rp.open_blocking_runtime() as runtime,
        runtime.batcher(look_up) as batcher,
        concurrent.futures.ThreadPoolExecutor(8) as threads,
    ):
        results = list(threads.map(batcher.run, np.arange(40).reshape(40, 1) % 10))
        assert batcher.statistics().rows == 40
    assert np.concatenate(results).tolist() == [*TABLE] * 4
