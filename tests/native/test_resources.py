"""Threads, memory and machine code: how much is used, and that it is given back."""

import gc
import os
import platform
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from repertory.errors import InvalidArgumentError, ResourceExhaustedError
from repertory.executors.compiler_thread import compiler
from repertory.executors.interpreter import interpret
from repertory.executors.native import driver, jit, pool, recycling, replacing, rest
from repertory.executors.native.programs import write_program
from repertory.executors.native.target import (
    THREADS_VARIABLE,
    cgroup_quotas,
    find_target,
    thread_count,
)
from repertory.graph.running import PAUSE, RunContext
from repertory.graph.value import ops
from tests.native.compiling import (
    assert_same,
    build,
    check,
    compiled,
    finish,
    peak_bytes,
    program_of,
    run,
    specialized,
)
from tests.native.test_loops import impatient

LARGE = np.arange(1_000_003, dtype=np.float32)


@pytest.fixture
def threaded(monkeypatch):
    monkeypatch.setattr(replacing, "thread_count", lambda: 3)
    return check(lambda x: x * x - x, LARGE)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_helpers_and_recycled_memory_go_when_idle(threaded):
    for end in rest, lambda: None:
        assert_same(run(threaded, LARGE), [LARGE * LARGE - LARGE])
        assert pool.helper_count() >= 2
        assert recycling.kept_bytes() >= LARGE.nbytes
        end()
        eventually(lambda: pool.helper_count() == recycling.kept_bytes() == 0)


def test_idle_helpers_use_no_processor_time(threaded):
    def are_there_but_idle():
        run(threaded, LARGE)
        began = time.process_time()
        time.sleep(0.05)
        return time.process_time() - began < 0.005 and pool.helper_count() >= 2

    eventually(are_there_but_idle)


def test_memory_is_recycled_only_once_no_view_of_it_is_left(threaded):
    expected = (LARGE * LARGE - LARGE)[5:]
    view = run(threaded, LARGE)[0][5:]
    assert not np.shares_memory(run(threaded, -LARGE)[0], view)
    assert_same([view], [expected])
    address = view.base.ctypes.data
    del view
    assert run(threaded, LARGE)[0].ctypes.data == address


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_calls_with_rests_between_them_do_not_grow_the_process():
    """In a new process, as a used heap has holes that hide it."""
    script = """
        import asyncio, mmap, pathlib, numpy as np, repertory as rp
        from repertory.executors.native import recycling

        async def main():
            x, add, pages = np.ones(10**6, "f4"), rp.function(lambda x: x + x), []
            async with rp.open_runtime() as runtime:
                for _ in range(14):
                    with rp.run_options(compile_first=True):
                        await runtime.run(add, x)
                    await asyncio.sleep(0.005)
                    recycling.empty()
                    pages.append(int(pathlib.Path("/proc/self/statm").read_text().split()[1]))
            assert (pages[-1] - pages[2]) * mmap.PAGESIZE < 4 * x.nbytes

        asyncio.run(main())
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_a_recycled_result_is_an_ordinary_array(threaded):
    usual = np._core.multiarray.get_handler_name()
    (result,) = run(threaded, LARGE)
    assert result.flags.owndata
    assert np._core.multiarray.get_handler_name() == usual
    result.resize(2 * LARGE.size, refcheck=False)
    assert_same([result], [np.pad(LARGE * LARGE - LARGE, (0, LARGE.size))])
    result.resize(3, refcheck=False)
    assert result.tolist() == [0, 0, 2]


def test_a_result_too_large_for_memory_is_an_error():
    x = np.ones(2**23, np.float32)
    graph = compiled(specialized(build(lambda x: ops.Reshape(x, [-1, 1]) * x + 1, x)))
    usual = np._core.multiarray.get_handler_name()
    with pytest.raises(ResourceExhaustedError):
        run(graph, x)
    assert np._core.multiarray.get_handler_name() == usual


def test_the_process_can_end_while_helpers_work():
    script = """
        import threading, time
        import numpy as np
        from tests.native.compiling import build, compiled, run, specialized
        x = np.ones(2**20)
        graph = compiled(specialized(build(lambda x: x * x - x, x)))
        kept = run(graph, x)
        def work():
            while True:
                run(graph, x)
        threading.Thread(target=work, daemon=True).start()
        time.sleep(0.02)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    ended = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=False)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_one_kernel_serves_many_threads(threaded):
    program = program_of(threaded)

    def compute(shift):
        x = LARGE + shift
        assert_same(finish(program.steps(RunContext(), x)), [x * x - x])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(compute, range(12)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_child_of_a_fork_has_its_own_helpers(threaded):
    run(threaded, LARGE)
    if not (child := os.fork()):
        try:
            had = pool.helper_count() + recycling.kept_bytes()
            is_right = np.array_equal(run(threaded, LARGE)[0], LARGE * LARGE - LARGE)
            os._exit(0 if is_right and (had, pool.helper_count()) == (0, 2) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_child_of_a_fork_in_mid_compile_can_compile():
    is_inside = threading.Event()

    def call_llvm_slowly():
        with llvm.ffi.lib._lock:
            is_inside.set()
            time.sleep(0.1)

    compiler.submit(call_llvm_slowly)
    assert is_inside.wait(60)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            compiler.submit(lambda: os._exit(llvm.create_context().close() or 0))
            compiler.join()
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_a_large_region_pauses(monkeypatch):
    monkeypatch.setattr(driver, "SLICE", 0)
    monkeypatch.setattr(driver, "BRIEF", 0)
    monkeypatch.setattr(driver, "_WORTH_PAUSING", 0)
    graph = compiled(specialized(build(lambda x: ops.Sin(ops.Sqrt(x)), LARGE)))
    steps = program_of(graph).steps(impatient(), LARGE)
    assert [next(steps) for _ in range(3)] == [PAUSE] * 3
    assert_same(finish(steps), [np.sin(np.sqrt(LARGE))], atol=1e-6)


def test_sums_do_not_depend_on_the_number_of_threads(monkeypatch):
    totals = []
    for count in (1, 3):
        monkeypatch.setattr(replacing, "thread_count", lambda count=count: count)
        totals.append(run(compiled(specialized(build(lambda x: ops.Sum(x * x, 0), LARGE))), LARGE))
    assert_same(*totals)


def test_thread_limits(tmp_path, monkeypatch):
    files = {
        "a/cpu.max": "250000 100000\n",
        "a/b/cpu.max": "max 100000\n",
        "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
        "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_quotas(tmp_path, "0::/a/b\n") == [3]
    assert cgroup_quotas(tmp_path, "5:memory:/a\n4:cpu,cpuacct:/elsewhere\n") == [1]
    monkeypatch.setenv(THREADS_VARIABLE, "1")
    assert thread_count() == 1


def test_equal_code_is_shared_and_freed_with_its_last_graph(monkeypatch):
    freed_on = []
    free = jit._free
    monkeypatch.setattr(
        jit, "_free", lambda *parts: (freed_on.append(threading.current_thread()), free(*parts))
    )
    before = set(jit.live_libraries.values())
    graphs = [check(lambda x: x * 1234.5 + x, np.ones(n)) for n in (11, 11)]
    (library,) = map(weakref.ref, set(jit.live_libraries.values()) - before)
    program = program_of(graphs[0])
    del graphs
    gc.collect()
    assert_same(finish(program.steps(RunContext(), np.ones(11))), [np.full(11, 1235.5)])
    del program
    gc.collect()
    assert library() is None
    compiler.join(30)
    assert [thread.name for thread in freed_on] == ["repertory-compiler"]


def test_calls_leak_no_references():
    x, bad = np.ones((2, 8), np.int32)[:, ::2]
    bad[0] = 0
    program = program_of(check(lambda x: ops.FloorDiv(x * 2, x), x))
    gc.collect()
    before = [sys.getrefcount(item) for item in (x, bad, x.dtype)]
    for _ in range(50):
        program.direct(RunContext(), x)
        with pytest.raises(InvalidArgumentError):
            program.direct(RunContext(), bad)
    gc.collect()
    after = [sys.getrefcount(item) for item in (x, bad, x.dtype)]
    assert all(abs(now - then) < 10 for now, then in zip(after, before, strict=True))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x + 1,
        lambda x: x - ops.Mean(x, [0, 1]),
        lambda x: ops.Transpose(x, [1, 0]) * x,
        lambda x: ops.Softmax(x),
        lambda x: ops.Cumsum(x * 0.5, 0),
        lambda x: ops._Sort(x * 0.5),
    ],
)
def test_a_chain_peaks_no_higher_than_numpy(step):
    def function(x):
        for _ in range(6):
            x = step(x)
        return x

    x = np.zeros((1024, 1024), np.float32)
    graph = specialized(build(function, x))
    assert peak_bytes(compiled(graph), x, interpret) <= peak_bytes(graph, x, interpret) * 1.05


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it names an x86 processor")
def test_code_for_avx512_compiles():
    def function(x):
        return ops.Softmax(ops.Transpose(ops.Pow(ops.Sin(x), ops.Erf(x)), [1, 0]))

    target = find_target("skylake-avx512")
    module, *_ = write_program(specialized(build(function, np.ones((300, 200), "f4"))), target, 2)
    machine = jit.target_machine(target)
    assert "zmm" in machine.emit_assembly(jit.optimized(module, machine, None))
