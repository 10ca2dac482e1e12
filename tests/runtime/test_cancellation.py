"""Cancelling before start, while queued, while running, at completion and at exit."""

import asyncio
import collections
import contextlib
import random
import threading
import time

import anyio
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from tests import probes
from tests.loops import on_both_loops, until
from tests.probes import CPU, Gate, X, new_tick_key, ticks


def opened(**options):
    return rp.open_runtime(cpus=2, library=probes.library(), **options)


async def until_idle(runtime):
    await until(lambda: not runtime.statistics().calls_in_flight)


async def assert_stopped(runtime, key):
    await until_idle(runtime)
    count = ticks[key]
    await anyio.sleep(0.01)
    assert ticks[key] == count


@contextlib.asynccontextmanager
async def device_held(runtime):
    gate = Gate()
    call = await runtime.start("Gated", gate.key)
    await until(gate.entered.is_set)
    try:
        yield call
    finally:
        gate.opened.set()


@on_both_loops
async def test_before_start():
    manager, key, ended = rp.CancellationManager(), new_tick_key(), []
    manager.start_cancel()
    async with opened() as runtime:
        with rp.run_options(compile_first=True):
            for _ in range(20):  # Makes it quick enough to be run inline.
                await runtime.run("XTimesTwo", X)
        with pytest.raises(errors.CancelledError, match="cancelled before it was started"):
            await runtime.run("NoSuchFunction", cancellation_manager=manager)
        call = await runtime.start("Tick", key, cancellation_manager=manager, done=ended.append)
        with pytest.raises(errors.CancelledError):
            await call
        with anyio.CancelScope() as scope:
            scope.cancel()
            await runtime.run("XTimesTwo", X)
        assert scope.cancelled_caught and ended == [call] and ticks[key] == 0


@on_both_loops
async def test_while_queued_behind_a_kernel():
    async with opened() as runtime:
        key = new_tick_key()
        await runtime.run("Tick", key)
        async with device_held(runtime) as holder:
            queued = await runtime.start("Tick", key)
            queued.cancel()
            with anyio.move_on_after(0.002) as scope:
                await runtime.run("Tick", key)
            assert scope.cancelled_caught and queued.cancelled()
            assert runtime.statistics().calls_in_flight == 1
        await holder
        await runtime.run("Tick", key)
        assert ticks[key] == 2


@on_both_loops
async def test_while_waiting_for_a_permit():
    async with opened(max_calls=1) as runtime:
        key, manager = new_tick_key(), rp.CancellationManager()
        await runtime.run("Tick", key)
        async with device_held(runtime), anyio.create_task_group() as group:

            async def wait_in_line():
                call = await runtime.start("Tick", key, cancellation_manager=manager)
                assert call.cancelled()

            group.start_soon(wait_in_line)
            await until(lambda: runtime.statistics().devices[CPU[0]].waiting_for_permit)
            with anyio.move_on_after(0.002):
                await runtime.start("Tick", key)
            manager.start_cancel()
        await until_idle(runtime)
        assert ticks[key] == 1 and runtime.statistics().devices[CPU[0]].calls == 0


@pytest.mark.parametrize("how", ["scope", "call", "manager", "thread"])
@pytest.mark.parametrize("function", [("Endless",), ("CallsEndless",), ("RemoteEndless", "/cpu:1")])
@on_both_loops
async def test_while_running(how, function):
    key, manager = new_tick_key(), rp.CancellationManager()
    async with opened() as runtime:
        if how == "scope":
            async with anyio.create_task_group() as group:
                group.start_soon(runtime.run, *function, key)
                await until(lambda: ticks[key])
                group.cancel_scope.cancel()
        else:
            call = await runtime.start(*function, key, cancellation_manager=manager)
            await until(lambda: ticks[key])
            if how == "thread":
                await anyio.to_thread.run_sync(manager.start_cancel)
            else:
                (call.cancel if how == "call" else manager.start_cancel)()
            with pytest.raises(errors.CancelledError):
                await call
            assert manager.is_cancelled == (how != "call")
        await assert_stopped(runtime, key)


@on_both_loops
async def test_the_await_ends_at_once_and_the_call_is_in_flight_until_its_kernel_ends():
    async with opened() as runtime:
        async with device_held(runtime) as call:
            call.cancel()
            with pytest.raises(errors.CancelledError):
                await call
            assert runtime.statistics().calls_in_flight == 1
        await until_idle(runtime)


@on_both_loops
async def test_long_runs_share_a_device_with_short_ones_and_each_other():
    async with opened() as runtime:
        keys = [new_tick_key() for _ in range(3)]
        for key in keys:
            await runtime.start("Endless", key)
        await until(lambda: all(ticks[key] > 1000 for key in keys))
        for number in range(30):
            assert await runtime.run("XTimesTwo", number) == 2 * number


@on_both_loops
async def test_racing_completion_ends_each_call_once():
    rng, ends = random.Random(0), collections.Counter()
    x = np.ones(30_000, np.float32)
    async with opened(max_calls=4) as runtime:

        async def race(delay):
            call = await runtime.start("XTimes16", x, done=lambda c: ends.update([c]))
            for _ in range(delay):
                await anyio.lowlevel.checkpoint()
            call.cancel()
            with contextlib.suppress(errors.CancelledError):
                assert (await call)[-1] == 16

        async with anyio.create_task_group() as group:
            for _ in range(200):
                group.start_soon(race, rng.randrange(20))
        await until_idle(runtime)
        assert len(ends) == 200 and set(ends.values()) == {1}
        assert runtime.statistics().devices[CPU[0]].calls == 0


def test_raw_task_cancels_at_any_moment_leak_nothing():
    async def use(runtime):
        handle = await runtime.instantiate("RemoteTimesFour")
        try:
            assert await runtime.run(handle, "/cpu:1", 1) == 4
        finally:
            await runtime.release(handle)

    async def main():
        rng = random.Random(0)
        async with opened(max_calls=2) as runtime:
            for _ in range(60):
                tasks = [asyncio.create_task(use(runtime)) for _ in range(4)]
                for task in tasks:
                    await asyncio.sleep(rng.choice([0, 0, 0.0003, 0.001]))
                    task.cancel()
                for outcome in await asyncio.gather(*tasks, return_exceptions=True):
                    assert outcome is None or isinstance(outcome, asyncio.CancelledError)
            await until_idle(runtime)
            assert runtime.statistics().live_handles == 0
            await use(runtime)

    asyncio.run(main())


@on_both_loops
async def test_exit_cancels_and_settles_every_call_and_ends_its_threads():
    before, key, ended = set(threading.enumerate()), new_tick_key(), []

    async def note(call):
        await anyio.sleep(0.002)
        ended.append(call)

    with pytest.raises(KeyError):  # As itself, not in a group.
        async with opened() as runtime:
            calls = [await runtime.start("RemoteEndless", "/cpu:1", key, done=note) for _ in "ab"]
            await until(lambda: ticks[key])
            raise KeyError
    assert all(call.cancelled() for call in calls) and set(ended) == set(calls)
    assert runtime.statistics()[:2] == (0, 0)
    assert {thread.name for thread in set(threading.enumerate()) - before} <= {"repertory-compiler"}


@on_both_loops
async def test_exit_under_an_outer_cancel_is_bounded_by_the_grace():
    gate = Gate()
    with anyio.CancelScope() as scope:
        async with opened(grace=0.02) as runtime:
            call = await runtime.start("Gated", gate.key, done=lambda _: anyio.sleep_forever())
            await until(gate.entered.is_set)
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught and call.cancelled()
    gate.opened.set()


def test_exit_survives_repeated_raw_cancels():
    async def body(key, seen):
        async with opened() as runtime:
            seen.append(runtime)
            await runtime.run("Endless", key)

    async def main():
        key, seen = new_tick_key(), []
        task = asyncio.create_task(body(key, seen))
        await until(lambda: ticks[key])
        while not task.done():
            task.cancel()
            await asyncio.sleep(0)
        assert task.cancelled() and seen[0].statistics()[:2] == (0, 0)

    asyncio.run(main())


@on_both_loops
async def test_a_write_counts_only_if_its_await_returns():
    count, returned = rp.Variable(0), []
    double = rp.kernel(outputs=lambda x: x)(lambda x: 2 * x)  # It keeps the call off the loop.

    @rp.function
    def step(x):
        count.assign_add(1)
        return double(x)

    async def attempt(runtime):
        returned.append(await runtime.run(step, X))

    async with opened() as runtime:
        await attempt(runtime)
        for turns in list(range(8)) * 5:
            async with anyio.create_task_group() as group:
                if is_asyncio := anyio.get_cancelled_exc_class() is asyncio.CancelledError:
                    task = asyncio.create_task(attempt(runtime))
                else:
                    group.start_soon(attempt, runtime)
                for _ in range(turns):
                    time.sleep(0.001)  # So that the result and the cancel arrive together.
                    await anyio.lowlevel.checkpoint()
                task.cancel() if is_asyncio else group.cancel_scope.cancel()
            if is_asyncio:
                await asyncio.wait([task])
            await until_idle(runtime)
        assert await runtime.read(count) == len(returned)
