import concurrent.futures
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
import warnings

import numpy as np
import pytest

import repertory as rp
from repertory import errors
from tests import probes
from tests.probes import Gate


@pytest.fixture
def runtime():
    with rp.open_blocking_runtime(cpus=2, library=probes.library()) as runtime:
        yield runtime


def test_every_method_blocks_for_its_result(runtime):
    handle = runtime.instantiate("XTimesTwo", probes.FLOAT)
    assert runtime.run(handle, 2) == 4 and runtime.start(handle, 3).result() == 6
    runtime.release(handle)
    assert runtime.map("XTimesTwo", range(3), target=runtime.pool()) == [0, 2, 4]
    with runtime.prefetch("XTimesTwo", range(3)) as results:
        assert list(results) == [0, 2, 4]
    variable = rp.Variable(1.0)
    runtime.assign(variable, 5.0)
    assert runtime.read({"v": variable}) == {"v": 5}
    with runtime.clone() as clone, clone.profile() as profile:
        assert clone.run("XTimesTwo", 1) == 2
    assert profile.rows() and runtime.statistics().calls_in_flight == 0
    with pytest.raises(errors.NotFoundError):
        runtime.run(handle, 1)


def test_many_threads_may_share_it(runtime):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: runtime.run("XTimesTwo", n), range(100)))
    assert results == list(range(0, 200, 2))


async def test_it_works_inside_a_running_loop_as_in_a_notebook():
    with rp.open_blocking_runtime(library=probes.library()) as runtime:
        assert runtime.run("XTimesTwo", 1) == 2


def test_a_timeout_leaves_a_started_call_running(runtime):
    gate = Gate()
    call = runtime.start("Gated", gate.key)
    with pytest.raises(TimeoutError):
        call.result(timeout=0.005)
    gate.opened.set()
    assert call.result() == gate.key


def test_ctrl_c_cancels_the_call_and_keeps_the_runtime(runtime):
    key = probes.new_tick_key()

    def interrupt():
        while not probes.ticks[key]:
            time.sleep(0.001)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        runtime.run("Endless", key)
    signal.signal(signal.SIGINT, previous)
    while runtime.statistics().calls_in_flight:
        time.sleep(0.001)
    assert runtime.run("XTimesTwo", 1) == 2


def test_closing_twice_and_use_after_it():
    runtime = rp.open_blocking_runtime(library=probes.library())
    call = runtime.start("Endless", probes.new_tick_key())
    runtime.close()
    runtime.close()
    assert call.cancelled() and "repertory-loop" not in {t.name for t in threading.enumerate()}
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        runtime.run("XTimesTwo", 1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_use_after_a_fork_is_refused_and_an_open_runtime_closes_at_exit():
    script = """
        import asyncio, os, sys, repertory as rp

        def in_child(attempt):
            if pid := os.fork():
                return os.waitpid(pid, 0)
            try:
                attempt()
            except rp.errors.FailedPreconditionError as error:
                print(error, flush=True)
            os._exit(0)

        async def main():
            async with rp.open_runtime(library=rp.testing.library()) as runtime:
                in_child(lambda: runtime.run("XTimesTwo", 1).send(None))

        asyncio.run(main())
        blocking = rp.open_blocking_runtime(library=rp.testing.library())
        in_child(lambda: blocking.run("XTimesTwo", 1))
        print(blocking.run("XTimesTwo", 1))
    """
    lines = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    assert lines.count("after a fork") == 2 and lines.endswith("2\n")


def test_a_quick_function_is_run_by_its_callers_themselves(monkeypatch):
    shift = rp.function(lambda x: np.log(x) + 1)
    with rp.open_blocking_runtime() as runtime:
        with rp.run_options(compile_first=True):
            handle = runtime.instantiate(shift)
            runtime.run(handle, np.ones(3))
        hops, hop = [], runtime._loop.call
        monkeypatch.setattr(runtime._loop, "call", lambda *args: hops.append(1) or hop(*args))
        with concurrent.futures.ThreadPoolExecutor(4) as pool, warnings.catch_warnings():
            warnings.simplefilter("error")
            results = list(pool.map(lambda n: runtime.run(handle, np.full(3, n / 1)), range(1000)))
        assert results[0][0] == -np.inf and len(hops) < 500
        np.testing.assert_allclose([y[0] for y in results[1:]], np.log(np.arange(1, 1000)) + 1)
        runtime.release(handle)
        with pytest.raises(rp.errors.NotFoundError):
            runtime.run(handle, np.ones(3))
