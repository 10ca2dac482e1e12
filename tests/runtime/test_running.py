"""Ownership of arrays, inline runs, overload, pools and maps."""

import asyncio
import contextlib
import os
import subprocess
import sys
import threading
import time
import tracemalloc

import anyio
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from repertory.actors import item, plans
from repertory.mailbox import breathing
from tests import probes
from tests.loops import on_both_loops, until
from tests.probes import CPU, Gate, X, new_tick_key


def opened(**options):
    return rp.open_runtime(library=probes.library(), **options)


@pytest.fixture
def everything_is_quick(monkeypatch):
    """Makes the choice to run inline independent of the machine's load."""
    for name in ("HOP_SECONDS", "OVERRUN_SECONDS"):
        monkeypatch.setattr(plans, name, 60)
    monkeypatch.setattr("repertory.actors.device.OVERRUN_SECONDS", 60)


@pytest.mark.parametrize("executor", ["DEFAULT", "SINGLE_THREADED_EXECUTOR"])
@pytest.mark.parametrize("shape", [(), (4,), (300, 300)])
async def test_results_are_the_callers_own(executor, shape, everything_is_quick):
    constant = rp.constant(np.full(shape, 3.0))

    @rp.function
    def aliases(x):
        y = x + 1
        return x, constant, y, y, y.T, (x * 2).reshape(-1), np.broadcast_to(x - 1, (2, *shape))

    x = np.ones(shape)
    x.flags.writeable = False
    async with opened() as runtime:
        options = rp.InstantiateOptions(executor_type=executor)
        handle = await runtime.instantiate(aliases, options=options)
        kept = [x]
        for round_ in range(8):
            with rp.run_options(compile_first=True) if round_ == 2 else anyio.CancelScope():
                results = await runtime.run(handle, x)
            for result, expected in zip(results, (1, 3, 2, 2, 2, 2, 0), strict=True):
                assert type(result) is np.ndarray and (result == expected).all()
                assert not any(np.may_share_memory(result, other) for other in kept)
                result[...] = -1
                kept.append(result)


@on_both_loops
async def test_start_copies_its_arguments():
    async with opened() as runtime:
        gate = Gate()
        await runtime.start("Gated", gate.key)
        arrays = [np.ones(size, np.float32) for size in (4, 1_000_000)]
        calls = [await runtime.start("XTimesTwo", array) for array in arrays]
        for array in arrays:
            array[:] = 0
        gate.opened.set()
        assert [((await call) == 2).all() for call in calls] == [True, True]


@on_both_loops
async def test_only_a_signature_timed_as_quick_runs_on_the_loop(everything_is_quick, monkeypatch):
    async with opened() as runtime:

        async def where():
            return (await runtime.run("ThreadName")).item().decode()

        assert [await where() for _ in range(2)] == ["repertory-CPU:0"] * 2
        assert await where() == threading.current_thread().name
        monkeypatch.setattr(plans, "HOP_SECONDS", 0)
        monkeypatch.setattr(plans, "OVERRUN_SECONDS", 0)
        await where()
        assert await where() == "repertory-CPU:0"


@on_both_loops
async def test_inline_runs_let_other_tasks_have_their_turn(everything_is_quick):
    turns = 0

    async def count_turns():
        nonlocal turns
        while True:
            await anyio.lowlevel.checkpoint()
            turns += 1

    async with opened() as runtime, anyio.create_task_group() as group:
        with rp.run_options(compile_first=True):
            await runtime.run("XTimesTwo", X)
        group.start_soon(count_turns)
        for _ in range(3000):
            await runtime.run("XTimesTwo", X)
        group.cancel_scope.cancel()
    assert turns >= 15


async def test_varying_shapes_cause_no_storm_of_compiles():
    async with opened() as runtime:
        handle = await runtime.instantiate("XTimesTwo", probes.FLOAT)
        for size in range(2 * item.MAX_PLANS):
            assert (await runtime.run(handle, np.ones(size, np.float32))).sum() == 2 * size
        (made,) = runtime._router.endpoint("").items.values()
        assert len(made.plans) <= item.MAX_PLANS
        assert not any(plan.compiling for plan in made.plans.values())


async def test_a_chain_of_large_intermediates_reuses_one_buffer(monkeypatch):
    monkeypatch.setattr(item.Item, "_is_hot", lambda *args: False)  # The compiler allocates too.

    @rp.function
    def chain(x):
        for _ in range(150):
            x = np.sqrt(x + x)
        return x

    x = np.full(100_000, 2.0)
    async with opened() as runtime:
        await runtime.run(chain, x)
        tracemalloc.start()
        y = await runtime.run(chain, x)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (y == 2).all() and peak < 1.5 * x.nbytes


@on_both_loops
async def test_callers_wait_their_turn_in_order():
    served = {}
    async with opened(max_calls=1) as runtime, anyio.create_task_group() as group:
        handle = await runtime.instantiate("Count")
        gate = Gate()
        await runtime.start("Gated", gate.key)

        async def call(number):
            served[number] = int(await runtime.run(handle))

        for number in range(5):
            group.start_soon(call, number)
            await until(lambda n=number: runtime.statistics().devices[CPU[0]].queue_depth > n)
        await runtime.release(handle)
        gate.opened.set()
    assert served == {number: number for number in range(5)}


@on_both_loops
async def test_shedding_refuses_at_once_and_recovers():
    async with opened(max_calls=1, on_overload="shed") as runtime:
        gate = Gate()
        holder = await runtime.start("Gated", gate.key)
        with pytest.raises(errors.ResourceExhaustedError, match="overloaded"):
            await runtime.run("XTimesTwo", 1)
        gate.opened.set()
        await holder
        assert await runtime.run("XTimesTwo", 1) == 2
        figures = runtime.statistics().devices[CPU[0]]
        assert (figures.state, figures.pid, figures.completed) == ("live", os.getpid(), 2)
        assert 0 < figures.latency_p50 <= figures.latency_p99


@on_both_loops
async def test_a_pool_picks_the_least_loaded_device():
    async with opened(cpus=3) as runtime:
        pool, gates = runtime.pool("/job:localhost"), [Gate() for _ in range(3)]
        async with anyio.create_task_group() as group:
            for gate in gates:
                group.start_soon(lambda key=gate.key: runtime.run("Gated", key, target=pool))
            await until(lambda: all(gate.entered.is_set() for gate in gates))
            gates[1].opened.set()
            await until(lambda: runtime.statistics().calls_in_flight == 2)
            (free,) = [name for name, d in runtime.statistics().devices.items() if not d.calls]
            for _ in range(4):
                assert await runtime.run("FindDevice", target=pool) == free.encode()
            for gate in gates:
                gate.opened.set()
        with pytest.raises(errors.InvalidArgumentError, match="No device matches"):
            runtime.pool("/job:worker")


@on_both_loops
async def test_map_is_ordered_and_bounded():
    drawn, finished, buffer = [], [], np.zeros(2, np.float32)

    def items():
        for number in range(50):
            assert len(drawn) - len(finished) < 3
            drawn.append(number)
            buffer[:] = number  # A producer may reuse its buffer.
            yield buffer

    async with opened(cpus=2) as runtime:
        results = await runtime.map(
            "XTimesTwo",
            items(),
            target=runtime.pool(),
            limit=3,
            progress=lambda: finished.append(1),
        )
        assert [int(result[0]) for result in results] == list(range(0, 100, 2))
        assert await runtime.map("Swap", [1.0], [2.0]) == [(2, 1)]
        assert await runtime.map("XTimesTwo", []) == []


@on_both_loops
async def test_the_last_items_of_a_map_do_not_wait_behind_a_slow_one():
    finished, others_finished = [], threading.Event()

    @rp.kernel
    def work(number):
        finished.append(number)
        if len(finished) == 8:
            others_finished.set()
        return others_finished.wait(30) if number == 0 else True

    async with opened(cpus=2) as runtime:
        assert all(await runtime.map(work, range(8), target=runtime.pool()))


@on_both_loops
async def test_the_first_error_of_a_map_stops_the_rest():
    key = new_tick_key()
    async with opened() as runtime:
        with pytest.raises(errors.InvalidArgumentError):
            await runtime.map("Endless", [key, "not a number", key])
        await until(lambda: not runtime.statistics().calls_in_flight)
        assert runtime.statistics().devices[CPU[0]].calls == 0


async def test_a_progress_bar(capsys):
    pytest.importorskip("tqdm")
    async with opened() as runtime:
        await runtime.map("XTimesTwo", range(7), progress=True)
    assert "7/7" in capsys.readouterr().err


@on_both_loops
async def test_a_failure_that_nobody_awaits_is_logged(caplog):
    async with opened() as runtime:
        call = await runtime.start("Broken")
        await until(call.done)
    assert "nothing awaited it" in caplog.text and "cannot be constructed" in caplog.text


@on_both_loops
async def test_another_loop_is_refused():
    async with opened() as runtime:
        with pytest.raises(errors.FailedPreconditionError, match="event loop that opened it"):
            await anyio.to_thread.run_sync(lambda: asyncio.run(runtime.run("XTimesTwo", X)))


@pytest.mark.parametrize("options", [{"cpus": 0}, {"workers": 1.5}, {"on_overload": "drop"}])
async def test_bad_options_are_refused(options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
        async with rp.open_runtime(**options):
            pass


def test_importing_starts_no_thread_and_loads_nothing_heavy():
    script = (
        "import sys, threading, repertory\n"
        "heavy = {'llvmlite', 'trio', 'google.protobuf', 'jax', 'scipy'} & sys.modules.keys()\n"
        "print(threading.active_count(), sorted(heavy))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 []\n"


@on_both_loops
async def test_the_first_calls_keep_their_order_while_the_function_is_built():
    async with rp.open_runtime() as runtime:
        for compile_first in (False, True) * 5:
            count = rp.Variable(np.int64(0))

            @rp.function
            def bump(count=count):
                count.assign_add(1)
                return count.read()

            with rp.run_options(compile_first=compile_first):
                calls = []
                while len(calls) < 250 and not any(call.done() for call in calls[:1]):
                    calls.append(await runtime.start(bump))
                    time.sleep(0.0002)  # The other threads finish while the loop is not looking.
            assert [await call for call in calls] == list(range(1, len(calls) + 1))


@on_both_loops
async def test_a_loop_that_is_full_of_quick_calls_lets_other_threads_work(monkeypatch):
    quick, handovers = rp.function(lambda x: x + 1), []
    monkeypatch.setattr(breathing, "working", set())
    monkeypatch.setattr(breathing, "_hand_over", lambda: handovers.append(threading.get_ident()))
    async with rp.open_runtime() as runtime:
        with rp.run_options(compile_first=True):
            await runtime.run(quick, np.ones(1))
        for is_working in (False, True):
            with breathing.breathing_here() if is_working else contextlib.nullcontext():
                for _ in range(3000):
                    await runtime.run(quick, np.ones(1))
            assert (threading.get_ident() in handovers) == is_working
