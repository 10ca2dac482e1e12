"""Calls that skip the router's mailbox are still bounded, counted and settled once."""

import asyncio
import contextlib
import os
import signal
import threading
import time

import anyio
import numpy as np
import pytest
import trio

import repertory as rp
from repertory import errors
from repertory.actors.remote.express import Ticket
from repertory.mailbox.wire_spin import Spinner
from tests.loops import on_both_loops, until
from tests.probes import FLOAT, X
from tests.workers.leaks import nothing_leaks, until_quiet
from tests.workers.remote import WORKER, instantiate, open_checked, quick_on, status


async def warm_handle(runtime):
    handle = await instantiate(runtime, "XTimesTwo", FLOAT)
    for _ in range(10):
        assert np.array_equal(await runtime.run(handle, X), 2 * X)
    return handle


def tickets(runtime):
    return sum(type(call) is Ticket for call in runtime._in_flight)


async def note_outcome(outcomes, awaitable):
    try:
        outcomes.append((await awaitable)[0])
    except errors.Error as error:
        outcomes.append(error.code.name)


async def pause(runtime):
    """Calls then stay in flight for as long as the test likes."""
    pid = status(runtime).pid
    os.kill(pid, signal.SIGSTOP)
    await until(lambda: os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
    return pid


@on_both_loops
async def test_they_take_permits_outlive_their_handle_and_end_with_their_worker():
    async with open_checked(workers=1, max_calls=3) as runtime:
        for number, expected in (signal.SIGCONT, [2] * 5), (signal.SIGKILL, ["UNAVAILABLE"] * 3):
            handle, outcomes = await warm_handle(runtime), []
            pid = await pause(runtime)
            async with anyio.create_task_group() as tasks:
                for _ in range(5):
                    tasks.start_soon(note_outcome, outcomes, runtime.run(handle, X))
                await until(lambda: status(runtime).calls == 5)
                assert (tickets(runtime), status(runtime).waiting_for_permit) == (3, 2)
                await runtime.release(handle)
                os.kill(pid, number)
            # Those that waited for a permit were never sent, so the next worker serves them.
            assert sorted(outcomes, key=str) == [2] * (5 - len(expected)) + expected
            await until_quiet(runtime)


@on_both_loops
async def test_closing_cancels_them():
    outcomes = []
    async with nothing_leaks(), anyio.create_task_group() as tasks:
        async with rp.open_runtime(workers=1, library=rp.testing.library(), grace=0.05) as runtime:
            handle = await warm_handle(runtime)
            await pause(runtime)
            tasks.start_soon(note_outcome, outcomes, runtime.run(handle, X))
            await until(lambda: tickets(runtime))
        assert outcomes == ["CANCELLED"] and not runtime.statistics().calls_in_flight


@on_both_loops
async def test_a_crowd_that_follows_a_lone_caller_is_pipelined(monkeypatch):
    monkeypatch.setattr("repertory.mailbox.wire_spin.SPIN_SECONDS", 30)  # Every spin succeeds.
    async with open_checked(workers=1) as runtime:
        handle, company = await warm_handle(runtime), []

        async def keep_calling():
            for _ in range(100):
                company.append(tickets(runtime))
                await runtime.run(handle, X)

        async with anyio.create_task_group() as tasks:
            for _ in range(8):
                tasks.start_soon(keep_calling)
        assert max(company) >= 4


@quick_on("trio")
async def test_lone_calls_to_a_pool_stay_with_one_worker_for_a_turn(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("repertory.actors.directory.perf_counter", lambda: clock[0])
    async with open_checked(workers=2) as runtime:
        pool, turns = runtime.pool("/job:worker"), []
        for clock[0] in range(3):
            turns.append({(await runtime.run("FindDevice", target=pool)).item() for _ in range(5)})
    assert [len(turn) for turn in turns] == [1, 1, 1] and turns[0] == turns[2] != turns[1]


def test_a_raw_cancel_at_any_moment_loses_nothing():
    async def main():
        async with open_checked(workers=1) as runtime:
            handle = await warm_handle(runtime)
            for number in range(300):
                tasks = [asyncio.create_task(runtime.run(handle, X + n)) for n in range(3)]
                for _ in range(number % 12):
                    await asyncio.sleep(0)
                tasks[1].cancel()
                outcomes = await asyncio.gather(*tasks, return_exceptions=True)
                for n, outcome in enumerate(outcomes):
                    assert tasks[n].cancelled() or np.array_equal(outcome, 2 * (X + n))

    asyncio.run(main())


@on_both_loops
async def test_a_manager_cancels_them_from_any_thread_and_keeps_none():
    async with open_checked(workers=1) as runtime:
        handle, manager, outcomes = await warm_handle(runtime), rp.CancellationManager(), []
        assert np.array_equal(await runtime.run(handle, X, cancellation_manager=manager), 2 * X)
        assert not manager._callbacks
        pid = await pause(runtime)
        async with anyio.create_task_group() as tasks:
            call = runtime.run(handle, X, cancellation_manager=manager)
            tasks.start_soon(note_outcome, outcomes, call)
            await until(lambda: tickets(runtime))
            threading.Thread(target=manager.start_cancel).start()
        assert outcomes == ["CANCELLED"] and runtime.statistics().calls_in_flight == 1
        os.kill(pid, signal.SIGCONT)


@on_both_loops
async def test_a_write_counts_only_if_its_await_returns():
    count, returned = rp.Variable(0), []
    step = rp.function(lambda: count.assign_add(1))

    async def attempt(runtime):
        returned.append(await runtime.run(step, target=WORKER))

    async with open_checked(workers=1) as runtime:
        await attempt(runtime)
        for number in range(64):
            # A profiled call goes through the router.
            with runtime.profile() if number % 16 < 8 else contextlib.nullcontext():
                async with anyio.create_task_group() as group:
                    if is_asyncio := anyio.get_cancelled_exc_class() is asyncio.CancelledError:
                        task = asyncio.create_task(attempt(runtime))
                    else:
                        group.start_soon(attempt, runtime)
                    for _ in range(number % 8):
                        time.sleep(0.001)  # So that the result and the cancel arrive together.
                        await anyio.lowlevel.checkpoint()
                    task.cancel() if is_asyncio else group.cancel_scope.cancel()
            if is_asyncio:
                await asyncio.wait([task])
            await until_quiet(runtime, handles=None)
        assert await runtime.read(count) == len(returned)


def test_an_interrupt_in_the_middle_of_a_reply_leaves_the_worker_whole(monkeypatch):
    monkeypatch.setattr("repertory.mailbox.wire_spin.SPIN_SECONDS", 30)
    count, offer = rp.Variable(0), Ticket.offer
    step = rp.function(lambda: count.assign_add(1))

    def interrupted(*args):
        if trio.lowlevel.current_task().name.endswith("main"):
            monkeypatch.setattr(Ticket, "offer", offer)
            signal.raise_signal(signal.SIGINT)
        offer(*args)

    async def main():
        async with open_checked(workers=1) as runtime:
            await runtime.run(step, target=WORKER)
            handle = await warm_handle(runtime)
            monkeypatch.setattr(Ticket, "offer", interrupted)
            with pytest.raises(KeyboardInterrupt):
                for _ in range(1000):
                    await runtime.run(handle, X)
            assert await runtime.read(count) == 1 and status(runtime).restarts == 0

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trio.run(main)
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(("answer", "spins"), [(True, 1000), (False, 10)])
def test_spinning_goes_on_only_while_it_pays(answer, spins):
    spinner, polled = Spinner(), set()
    for chance in range(1000):
        assert spinner.wait(lambda _, chance=chance: polled.add(chance) or answer) == answer
    assert len(polled) == spins
