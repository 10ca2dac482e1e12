"""Local workers, and every way in which they can go wrong."""

import functools
import gc
import importlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref

import anyio
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import repertory as rp
from repertory import errors
from repertory.actors.remote.child import Launch
from tests import functions
from tests.loops import on_both_loops, until
from tests.probes import FLOAT, X
from tests.workers import kernels
from tests.workers.kernels import MODULES, Gate
from tests.workers.leaks import is_gone, nothing_leaks, until_quiet
from tests.workers.remote import WORKER, instantiate, open_checked, quick_on, status
from tests.workers.servers import ROOT

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it rests on Linux's signals")


def open_worker(workers=1, **options):
    return open_checked(
        workers=workers, worker_options=rp.WorkerOptions(imports=MODULES, **options)
    )


async def kill(runtime):
    """Kill the worker, and wait until the runtime has noticed."""
    before = status(runtime)
    os.kill(before.pid, signal.SIGKILL)
    await until(lambda: status(runtime).state != "live" or status(runtime).pid != before.pid)


@quick_on("asyncio")
async def test_a_worker_killed_mid_kernel_fails_each_call_once_and_comes_back(tmp_path):
    async with open_worker(threads=3, environment={"COLOUR": "green"}) as runtime:
        first, gate, notified = status(runtime).pid, Gate(tmp_path), []
        assert await runtime.run(kernels.pid, target=WORKER) == first != os.getpid()
        assert not psutil.Process(first).net_connections("inet")
        for module in ("trio", "asyncio", "ssl", "repertory.actors.router"):
            assert not await runtime.run(kernels.has_imported, module, target=WORKER)
        for name, value in (
            ("OPENBLAS_NUM_THREADS", b"3"),
            ("REPERTORY_NUM_THREADS", b"3"),
            ("COLOUR", b"green"),
        ):
            assert await runtime.run(kernels.environment, name, target=WORKER) == value
        options = {"target": WORKER, "done": notified.append}
        calls = [await runtime.start(kernels.hold, gate.path, **options) for _ in range(5)]
        await gate.reach("entered")
        await kill(runtime)
        for call in calls:
            with pytest.raises(errors.UnavailableError, match=rf"pid {first}\).*9 \(SIGKILL"):
                await call
        assert await runtime.run(kernels.pid, target=WORKER) == status(runtime).pid != first
        assert status(runtime).restarts == 1
        assert sorted(map(id, notified)) == sorted(map(id, calls))
        assert kernels.times_entered(gate) == 1


@quick_on("trio")
async def test_after_an_idle_death_handles_keep_their_bodies_and_lost_state_is_an_error():
    kept, lost = rp.Variable(np.float32(1)), rp.Variable(np.float32(1))
    double_both = rp.function(lambda: (kept.assign(2 * kept.read()), lost.assign(2 * lost.read())))
    async with open_worker() as runtime:
        sixteen = await instantiate(runtime, "XTimes16", FLOAT)
        unused = await instantiate(runtime, "Count", state_handle="never run")
        count = await instantiate(runtime, "CallsCount")
        await runtime.run(sixteen, X)
        assert await runtime.run(count) == 0
        await runtime.run(double_both, target=WORKER)
        runtime.library.replace(functions.BAD_X_TIMES_TWO)
        await kill(runtime)
        abandoned = await runtime.start(sixteen, X)
        abandoned.cancel()
        assert_array_equal(await runtime.run(sixteen, X), 16 * X)
        with pytest.raises(errors.FailedPreconditionError, match=r"state .* was lost.*SIGKILL"):
            await runtime.run(count)
        assert await runtime.run(unused) == 0
        for use in (runtime.read(lost), runtime.run(double_both)):
            with pytest.raises(errors.FailedPreconditionError, match=r"was lost.*SIGKILL"):
                await use
        await runtime.assign(kept, np.float32(5))
        assert await runtime.read(kept) == 5
        for handle in (sixteen, unused, count):
            await runtime.release(handle)
        assert await runtime.run(await instantiate(runtime, "CallsCount")) == 0
    async with rp.open_runtime() as runtime:
        assert await runtime.read(kept) == 5  # It came home when the runtime closed.
        with pytest.raises(errors.FailedPreconditionError, match="lost"):
            await runtime.read(lost)


@pytest.mark.parametrize("shared", [True, False], ids=["memory", "socket"])
@quick_on("asyncio")
async def test_a_worker_killed_mid_message(monkeypatch, shared):
    monkeypatch.setattr("repertory.mailbox.wire_memory.MAX_SEGMENTS", 8 if shared else 0)
    large = np.ones(4 << 20, np.float32)
    async with open_worker() as runtime:
        handle = await instantiate(runtime, "XTimesTwo", FLOAT)
        os.kill(status(runtime).pid, signal.SIGSTOP)
        calls = [await runtime.start(handle, x) for x in (large, large, X)]
        await kill(runtime)
        for call in calls:
            with pytest.raises(errors.UnavailableError, match="SIGKILL"):
                await call
        assert (await runtime.run(handle, large) == 2).all()


@quick_on("trio")
async def test_a_crash_reports_the_end_of_stderr_and_spares_the_other_worker(capsys):
    async with open_worker(workers=2) as runtime:
        other = await runtime.run(kernels.pid, target="/job:worker/task:1")
        with pytest.raises(errors.UnavailableError, match=r"(?s)status 3.*stderr:\n.*farewell$"):
            await runtime.run(kernels.crash, "." * 100_000 + "farewell", target=WORKER)
        assert await runtime.run(kernels.pid, target=runtime.pool("/job:worker")) == other
    assert "." * 100_000 + "farewell" in capsys.readouterr().err


@quick_on("asyncio")
async def test_a_stopped_worker_is_replaced_and_never_delays_exit():
    async with open_worker(heartbeat_timeout=0.2) as runtime:
        handle = await instantiate(runtime, "XTimesTwo", FLOAT)
        os.kill(status(runtime).pid, signal.SIGSTOP)
        with pytest.raises(errors.UnavailableError, match="had been stopped"):
            await runtime.run(handle, X)
        assert_array_equal(await runtime.run(handle, X), 2 * X)
        os.kill(status(runtime).pid, signal.SIGSTOP)


@on_both_loops
async def test_only_an_opt_in_kills_a_kernel_that_never_polls(tmp_path, loop):
    kill_after, gate = {"trio": 0.05, "asyncio": None}[loop], Gate(tmp_path)
    options = rp.WorkerOptions(kill_after=kill_after, heartbeat_timeout=0.05)
    async with nothing_leaks(), rp.open_runtime(workers=1, worker_options=options, grace=0.05) as r:
        call = await r.start(kernels.hold_the_gil, gate.path, target=WORKER)
        await gate.reach("entered")
        call.cancel()
        assert call.cancelled()
        if kill_after is None:
            await anyio.sleep(0.3)
            assert r.statistics().calls_in_flight == 1 and status(r).state == "live"
        else:
            await until_quiet(r, handles=None)
            await until(lambda: status(r).restarts == 1)


NEW_KERNEL = """
import importlib, sys, repertory as rp

@rp.kernel
def answer(module):
    return importlib.import_module(module).ANSWER if module else 1

@rp.kernel
def prefer(folder):
    sys.path.insert(0, folder)
"""


@quick_on("asyncio")
async def test_a_worker_follows_changes_to_the_module_search_path(tmp_path, monkeypatch):
    def write(folder, module, source):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{module}.py").write_text(source)

    def kernel_of(module):
        monkeypatch.setitem(sys.modules, module, None)  # So that it is forgotten afterwards.
        del sys.modules[module]
        importlib.invalidate_caches()
        return importlib.import_module(module).answer

    monkeypatch.setattr(sys, "path", ["", str(ROOT), str(tmp_path / "late"), *sys.path])
    write("first", "in_first", NEW_KERNEL)
    monkeypatch.chdir(tmp_path / "first")
    left_behind = kernel_of("in_first")
    async with open_worker() as runtime:
        run = functools.partial(runtime.run, target=WORKER)
        for folder in ("added", "late", "current"):
            write(folder, f"in_{folder}", NEW_KERNEL)
        assert await run(kernel_of("in_late"), "") == 1
        monkeypatch.chdir(tmp_path / "current")
        assert await run(kernel_of("in_current"), "") == 1
        assert await run(left_behind, "") == 1
        sys.path.append(str(tmp_path / "added"))
        answer = kernel_of("in_added")
        assert await run(answer, "") == 1
        # It holds for what a kernel imports as it runs, too.
        write("helpers", "helper", "ANSWER = 2")
        write("dropped", "helper", "ANSWER = 3")
        sys.path.insert(0, str(tmp_path / "dropped"))
        assert await run(answer, "") == 1
        del sys.path[0]
        with pytest.raises(errors.Error, match="No module named 'helper'"):
            await run(answer, "helper")
        sys.path.append(str(tmp_path / "helpers"))
        assert await run(answer, "helper") == 2
        # What a kernel puts first stays first.
        write("vendored", "rival", "ANSWER = 4")
        write("installed", "rival", "ANSWER = 5")
        await run(sys.modules["in_added"].prefer, str(tmp_path / "vendored"))
        sys.path.insert(0, str(tmp_path / "installed"))
        assert await run(answer, "rival") == 4


@quick_on("trio")
async def test_a_worker_that_dies_at_start_fails_the_opening():
    options = rp.WorkerOptions(imports=["no_such_module"])
    async with nothing_leaks():
        with pytest.raises(errors.UnavailableError, match=r"(?s)status 1.*no_such_module"):
            async with rp.open_runtime(workers=1, worker_options=options):
                pytest.fail("It opened")


@quick_on("asyncio")
async def test_opening_can_time_out_be_cancelled_or_fail_after_the_launch():
    options = rp.WorkerOptions(imports=["tests.workers.never_ready"], start_timeout=0.001)
    async with nothing_leaks():
        with pytest.raises(errors.UnavailableError, match=r"No answer in 0\.001"):
            async with open_checked(workers=1, worker_options=options):
                pytest.fail("It opened")
        with anyio.move_on_after(0.01) as scope:
            async with open_worker(workers=2):
                await anyio.sleep_forever()
        assert scope.cancelled_caught
        with pytest.raises(errors.InvalidArgumentError, match="credentials"):
            async with open_checked(workers=2, cluster={"other": ["127.0.0.1:1"]}):
                pytest.fail("It opened")


async def test_ctrl_c_does_not_cut_short_a_blocking_runtimes_clearing_up(monkeypatch):
    async def interrupt_then_reap(launch):
        monkeypatch.undo()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await anyio.sleep(0.05)
        return await launch.reap()

    monkeypatch.setattr(Launch, "reap", interrupt_then_reap)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        async with nothing_leaks():
            with pytest.raises(KeyboardInterrupt):
                rp.open_blocking_runtime(workers=2, library="not a library")
    finally:
        signal.signal(signal.SIGINT, previous)


@linux_only
@on_both_loops
async def test_opening_with_too_few_descriptors_fails_and_gives_them_back():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    gc.collect()  # Or it might close some meanwhile.
    free = [os.open(os.devnull, os.O_RDONLY) for _ in range(11)]
    for descriptor in free:
        os.close(descriptor)
    for limit in free:
        async with nothing_leaks():
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
            try:
                with pytest.raises(errors.UnavailableError, match="Too many open files"):
                    async with rp.open_runtime(workers=8):
                        pytest.fail("It opened")
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@quick_on("trio")
async def test_restarts_that_fail_back_off_and_fail_the_calls_that_waited(monkeypatch):
    async with open_worker(max_backoff=0.05) as runtime:
        handle = await instantiate(runtime, "XTimesTwo", FLOAT)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", "false")
            await kill(runtime)
            for _ in range(3):
                with pytest.raises(errors.UnavailableError, match="status 1"):
                    await runtime.run(handle, X)
            assert status(runtime).state == "restarting"
        await until(lambda: status(runtime).state == "live")
        assert_array_equal(await runtime.run(handle, X), 2 * X)


def test_back_off_doubles_up_to_its_cap():
    options = rp.WorkerOptions(max_backoff=0.5)
    assert [options.backoff(n) for n in (1, 2, 3, 4, 5, 10**6)] == [0, 0.1, 0.2, 0.4, 0.5, 0.5]


@pytest.mark.parametrize(
    "options",
    [
        {"threads": 0},
        {"kill_after": -1},
        {"imports": "scipy"},
        {"imports": ["./ops.py"]},
        {"environment": {"A": 1}},
    ],
    ids=str,
)
def test_bad_options_are_refused(options):
    with pytest.raises(errors.InvalidArgumentError, match=next(iter(options))):
        rp.WorkerOptions(**options)


async def test_a_worker_frees_constants_and_variables_that_the_client_dropped():
    async with open_worker() as runtime:
        worker = psutil.Process(status(runtime).pid)
        await runtime.run(kernels.stop_collecting_garbage, target=WORKER)

        async def use_and_drop():
            constant, variable = rp.constant(np.ones(1 << 20)), rp.Variable(np.ones(1 << 20))
            function = rp.function(lambda i: constant[i] + variable.read()[i])
            assert await runtime.run(function, np.int64(5), target=WORKER) == 2

        def private_bytes():
            memory = worker.memory_info()
            return memory.rss - memory.shared

        sizes = []
        gc.disable()  # Neither side needs a collection.
        try:
            for _ in range(12):
                await use_and_drop()
                await until(lambda: runtime.statistics().live_handles == 1)  # The kernel's.
                await until_quiet(runtime, handles=1)
                sizes.append(private_bytes())
            # Keeping either kind would add 80 MB.
            await until(lambda: private_bytes() - sizes[1] < 40 << 20)
        finally:
            gc.enable()


@linux_only
async def test_a_failed_call_lets_go_of_its_arguments_without_a_garbage_collection():
    async with open_worker() as runtime:
        await runtime.run(kernels.stop_collecting_garbage, target=WORKER)
        lender = runtime._router.endpoint(WORKER).connection.channel._lender
        gc.disable()
        try:
            for function in (rp.function(lambda x, i: x[i]), kernels.element):
                for good_calls in (0, 30):  # These open the short cuts.
                    reference = weakref.ref(x := np.zeros(50_000))
                    for _ in range(good_calls):
                        await runtime.run(function, x, np.array(0), target=WORKER)
                    with pytest.raises(errors.Error):
                        await runtime.run(function, x, np.array(x.size), target=WORKER)
                    del x
                    await until(lambda x=reference: x() is None and not lender._lent)
        finally:
            gc.enable()
        assert lender.has_idle
        lender = None


SCRIPT = """
import numpy as np, repertory as rp

print("top level")
with rp.open_blocking_runtime(workers=2) as runtime:
    pool, x = runtime.pool("/job:worker"), np.arange(SIZE, dtype=np.float32)
    results = runtime.map(rp.function(lambda x: x + 1), [x, x], target=pool)
    assert all(np.array_equal(result, x + 1) for result in results)
    assert "memfd:repertory" in open("/proc/self/maps").read()

    @rp.kernel
    def here():
        return 1

    try:
        runtime.run(here, target=pool)
    except rp.errors.UnimplementedError as error:
        assert "other than __main__" in str(error)
        print("done")
"""


def run_script(size, *prefix):
    command = [*prefix, sys.executable, "-c", SCRIPT.replace("SIZE", str(size))]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert (ended.stdout, ended.stderr, ended.returncode) == ("top level\ndone\n", "", 0)


@linux_only
def test_a_script_needs_no_main_guard():
    run_script(1 << 18)


@pytest.mark.slow
def test_large_tensors_need_no_room_in_dev_shm():
    mount = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && "$@" && test -z "$(ls -A /dev/shm)"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("it needs a mount namespace, and so root")
    run_script(24 << 20, *prefix)


PARENT = """
import asyncio, sys, trio, repertory as rp
from tests.workers import kernels

async def main():
    async with rp.open_runtime(workers=1, grace=0.2) as runtime:
        await runtime.run(getattr(kernels, sys.argv[2]), sys.argv[3], target="/job:worker")

trio.run(main) if sys.argv[1] == "trio" else asyncio.run(main())
"""


@linux_only
@pytest.mark.parametrize(
    ("loop", "kernel", "number"),
    [
        ("asyncio", "hold_the_gil", signal.SIGKILL),
        ("asyncio", "hold", signal.SIGINT),
        ("trio", "hold", signal.SIGINT),
    ],
)
async def test_a_worker_ends_with_a_parent_that_is_killed_or_interrupted(
    tmp_path, loop, kernel, number
):
    gate = Gate(tmp_path)
    command = [sys.executable, "-c", PARENT, loop, kernel, gate.path]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        try:
            await gate.reach("entered")
            (worker,) = psutil.Process(parent.pid).children()
            os.killpg(parent.pid, number)  # As a terminal does.
            complaint = parent.communicate(timeout=60)[1]
            await until(lambda: is_gone(worker.pid))
        finally:
            parent.kill()
    assert parent.returncode == -number
    if number == signal.SIGINT:
        assert complaint.rstrip().endswith("KeyboardInterrupt") and "Group" not in complaint


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_neither_keeps_a_worker_alive_nor_harms_it():
    with rp.open_blocking_runtime(workers=1) as runtime:
        pid = runtime.run(kernels.pid, target=WORKER)
        if not (child := os.fork()):
            time.sleep(60)
            os._exit(0)
        try:
            assert runtime.run(kernels.pid, target=WORKER) == pid
            runtime.close()
            assert is_gone(int(pid))
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
