import contextlib
import gc
import os
import subprocess
import sys
import threading

import anyio
import numpy as np
import pytest

import repertory as rp
from repertory.executors.xla import devices
from repertory.graph.variables import Resident
from tests.loops import on_both_loops, until
from tests.models.cases import FIXTURES, SHARED, Case, cases_in
from tests.xla.gpus import GPUS, two_gpus

pytestmark = pytest.mark.extra
GPU = GPUS[0]


@contextlib.asynccontextmanager
async def opened():
    with two_gpus(), rp.run_options(compile_first=True):
        async with rp.open_runtime(gpus=2) as runtime:
            yield runtime


async def run_and_list_ops(runtime, fn, *args, **options):
    with runtime.profile() as profile:
        result = await runtime.run(fn, *args, **options)
    return result, [e.op for e in profile.events if e.category == "node" and e.op != "Const"]


async def test_a_cpu_device_can_ask_for_xla_and_keeps_64_bits():
    jax = pytest.importorskip("jax", reason="needs the xla extra")
    weights = rp.constant(np.random.default_rng(0).normal(size=(40, 40)))
    layer = rp.function(lambda x, n: (np.tanh(x @ weights).sum(axis=1), n * 2**40))
    args = np.ones((3, 40)), np.arange(3)
    async with opened() as runtime:
        handle = await runtime.instantiate(
            layer, options=rp.InstantiateOptions(executor_type="XLA")
        )
        results, ops = await run_and_list_ops(runtime, handle, *args)
    assert ops == ["_Xla", "_ToHost", "_ToHost"]
    for result, expected in zip(results, layer(*args), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-13, strict=True)
        assert type(result) is np.ndarray and result.flags.writeable
    assert not jax.config.jax_enable_x64 and "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ


async def test_what_xla_cannot_do_runs_between_its_regions():
    double = rp.kernel(lambda x: 2 * x, outputs=lambda x: x)
    mixed = rp.function(lambda x: np.sin(double(np.cos(x) + 1)) + x)
    x = np.linspace(0, 1, 5)
    async with opened() as runtime:
        result, ops = await run_and_list_ops(runtime, mixed, x, target=GPU)
    assert ops == ["_Xla", "_ToHost", "_Kernel", "_Xla", "_ToHost"]
    np.testing.assert_allclose(result, mixed(x), rtol=1e-13)


def recurrence(squash):
    @rp.function
    def recur(w, xs):
        def step(state):
            i, h = state
            return i + 1, squash(i, h * w + xs[i])

        return rp.while_loop(lambda s: s[0] < len(xs), step, (np.int64(0), xs[0]))[1].sum()

    return recur


@pytest.mark.parametrize(
    "function",
    [
        recurrence(lambda i, h: rp.cond(i % 2 == 0, np.tanh, np.sin, h)),
        rp.grad(recurrence(lambda i, h: np.tanh(h))),
    ],
    ids=["with a branch", "a gradient"],
)
async def test_a_loop_is_compiled_whole(function):
    args = np.full(3, 0.7), np.random.default_rng(0).normal(size=(50, 3))
    async with opened() as runtime:
        result, ops = await run_and_list_ops(runtime, function, *args, target=GPU)
    assert "_XlaLoop" in ops and not any("While" in op for op in ops)
    np.testing.assert_allclose(result, function(*args), rtol=1e-11)


async def test_a_bad_index_is_an_error_even_deep_in_a_loop():
    @rp.function
    def total(xs, count):
        start = (np.int64(0), np.float64(0))
        return rp.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, s[1] + xs[s[0]]), start)[
            1
        ]

    pick = rp.function(lambda xs, at: xs[at] + 1)
    xs = np.arange(100.0)
    async with opened() as runtime:
        assert await runtime.run(total, xs, np.int64(100), target=GPU) == 4950
        assert (await runtime.run(pick, xs, np.array([-1, 3]), target=GPU)).tolist() == [100, 4]
        for function, bad in ((total, np.int64(101)), (pick, np.array([0, 100]))):
            with pytest.raises(rp.errors.InvalidArgumentError, match="100"):
                await runtime.run(function, xs, bad, target=GPU)


@on_both_loops
async def test_an_endless_loop_can_be_cancelled():
    below = rp.function(lambda x, limit: rp.while_loop(lambda x: x < limit, np.cos, x))
    async with opened() as runtime:
        assert await runtime.run(below, np.float64(0), np.float64(1), target=GPU) == 1
        with anyio.move_on_after(0.05) as scope:
            await runtime.run(below, np.float64(0), np.float64(2), target=GPU)
        assert scope.cancelled_caught
        await until(lambda: not runtime.statistics().calls_in_flight)


async def test_a_variable_stays_on_the_device_between_steps():
    total = rp.Variable(np.zeros(1000), device=GPU)

    @rp.function
    def step(x):
        total.assign_add(x)
        return total.read().sum()

    x = np.ones(1000)
    async with opened() as runtime:
        assert [await runtime.run(step, x) for _ in range(3)] == [1000, 2000, 3000]
        assert type(total.cell.stored) is Resident and total.cell.stored._copy is None
        x[:] = 7
        assert (await runtime.read(total) == 3).all()
        await runtime.assign(total, np.zeros(1000))
        assert await runtime.run(step, x) == 7000
    assert (total.read() == 7).all()


async def test_weights_are_copied_once_for_all_shapes_and_freed_with_their_function():
    async with opened() as runtime:
        from repertory.executors.xla.memory import _copies

        def copies():
            gc.collect()
            return sum(copy.shape == (31, 37) for copy in list(_copies.values()))

        function = (lambda w: rp.function(lambda x: x @ w))(rp.constant(np.ones((31, 37))))
        for rows in (1, 2, 3):
            assert (await runtime.run(function, np.ones((rows, 31)), target=GPU) == 31).all()
        assert copies() == 1
        del function
        await until(lambda: not copies())


async def test_the_loop_never_waits_for_the_device(monkeypatch):
    async with opened() as runtime:
        from repertory.executors.xla.programs import XlaProgram

        threads, call = set(), XlaProgram.__call__
        spy = lambda *args: threads.add(threading.get_ident()) or call(*args)  # noqa: E731
        monkeypatch.setattr(XlaProgram, "__call__", spy)
        tiny = rp.function(lambda x: x + 1)
        for _ in range(50):
            assert await runtime.run(tiny, np.float32(1), target=GPU) == 2
    assert threads and threading.get_ident() not in threads


async def test_each_gpu_that_jax_sees_is_a_device(monkeypatch):
    monkeypatch.setattr(devices, "may_have_gpus", lambda: True)
    with two_gpus():
        async with rp.open_runtime() as every, rp.open_runtime(gpus=0) as none:
            assert every.devices[1:] == GPUS and len(none.devices) == 1
        with pytest.raises(rp.errors.InvalidArgumentError, match="gpus=3, but JAX sees 2"):
            async with rp.open_runtime(gpus=3):
                pass


async def test_without_jax_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(devices, "find_spec", lambda name: None)
    options = rp.InstantiateOptions(executor_type="XLA")
    async with rp.open_runtime(library=rp.testing.library()) as runtime:
        handle = await runtime.instantiate("XTimesTwo", {"T": np.float32}, options)
        with pytest.raises(rp.errors.FailedPreconditionError, match="`xla` extra"):
            await runtime.run(handle, [1])


def test_a_runtime_without_gpus_never_imports_jax():
    if devices.may_have_gpus():
        pytest.skip("a GPU plugin is installed")
    script = (
        "import sys, repertory; repertory.open_blocking_runtime(); sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("folder", cases_in(FIXTURES) + cases_in(SHARED))
async def test_models_give_their_recorded_answers(folder):
    async with opened() as runtime:
        await Case(folder).run(runtime, GPU)
