"""Compiled code as a user meets it: traced functions, run by a runtime."""

import threading
import time
import tracemalloc

import anyio
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import repertory as rp
from repertory.executors.compiler_thread import compiler

RNG = np.random.default_rng(0)


@pytest.fixture
def runtime():
    with rp.open_blocking_runtime() as runtime:
        yield runtime


def run_compiled(runtime, function, *args):
    """The result, and the ops that gave it."""
    with rp.run_options(compile_first=True), runtime.profile() as profile:
        result = runtime.run(function, *args)
    return result, [event.op for event in profile.events if event.category == "node"]


def repeat(count, step, state):
    def body(pair):
        return pair[0] + 1, step(*pair)

    return rp.while_loop(lambda pair: pair[0] < count, body, (np.int64(0), state))[1]


def diffusion(u):
    def step(i, u):
        new = u.copy()
        new[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
        return new

    return repeat(5, step, u)


def random_walk(x):
    key = rp.random.key((x[0, 0] > 0).astype(np.int64))
    return repeat(5, lambda i, y: y + rp.random.normal(rp.random.fold_in(key, i), y.shape), x)


def cross_entropy_gradient(x):
    def loss(x):
        shifted = x - x.max(1, keepdims=True)
        picked = shifted[np.arange(len(x)), (x > 0).sum(1) % x.shape[1]]
        return (np.log(np.exp(shifted).sum(1)) - picked).mean()

    return rp.grad(loss)(x)


@pytest.mark.parametrize(
    "function",
    [
        diffusion,
        random_walk,
        cross_entropy_gradient,
        lambda x: (x - x.mean(0)) / x.std(0),
        lambda x: sliding_window_view(x, (40, 3))[::2].max((2, 3)),
        rp.grad(lambda x: np.sin(sliding_window_view(x, (100, 3))).sum()),
        lambda x: np.hypot(np.arctan2(x, 2), x // 0.3).cumsum(1).T,
        lambda x: ((x[:, None] - x[:4]) ** 2).sum(-1).argmin(1),
    ],
)
def test_a_whole_function_is_one_native_call(runtime, function):
    x = RNG.standard_normal((131, 67))
    result, ops = run_compiled(runtime, rp.function(function), x)
    np.testing.assert_allclose(result, function(x), rtol=1e-12, atol=1e-12, strict=True)
    assert [op.endswith("Native") for op in ops] == [True]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("count", [1, 2, 8, 37])
def test_searching_a_table(runtime, count, side):
    function = rp.function(lambda table, keys: np.searchsorted(table, keys, side=side))
    keys = np.array([*range(-1, 11), np.nan, np.inf]).reshape(2, 7)
    for table in (
        RNG.integers(0, 9, count) * 1.0,
        RNG.choice(keys.ravel(), count) + [np.nan, 0][count > 2],
    ):
        for given in np.sort(table), table:
            result, ops = run_compiled(runtime, function, given, keys)
            np.testing.assert_array_equal(result, np.searchsorted(given, keys, side), strict=True)
            assert ops[-1] == "_Native"


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers_may_lie_half_an_element_apart(runtime, dtype):
    x = RNG.standard_normal((10_000, 3)).astype(np.finfo(dtype).dtype)[:, 1:].view(dtype)
    function = rp.function(lambda x: x + x + x)
    for _ in range(2):  # The second call would find a version for this layout.
        np.testing.assert_array_equal(run_compiled(runtime, function, x)[0], x + x + x)
        compiler.join()


def test_sliding_windows_take_no_memory_before_they_are_compiled(runtime):
    x, function = np.arange(20_000.0), rp.function(lambda x: sliding_window_view(x, 500).max(1))
    tracemalloc.start()
    try:
        np.testing.assert_array_equal(runtime.run(function, x), x[499:])
        assert tracemalloc.get_traced_memory()[1] < 250 * x.nbytes
    finally:
        tracemalloc.stop()


def test_no_call_waits_for_the_compiler(runtime):
    function, x = rp.function(lambda x: x * x + 1), np.arange(100.0)
    may_go_on = threading.Event()
    compiler.submit(may_go_on.wait, 60)
    try:
        results = [runtime.run(function, x) for _ in range(30)]
        assert not may_go_on.is_set()
    finally:
        may_go_on.set()
    np.testing.assert_array_equal(results, [x * x + 1] * 30)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_an_endless_loop_shares_its_device_and_stops_when_cancelled(backend):
    @rp.function
    def settle(x, limit):
        return rp.while_loop(lambda x: x.max() < limit, lambda x: np.sin(x) + 0.5, x)

    async def main():
        x, double = np.zeros(200_000), rp.function(lambda x: x * 2)
        async with rp.open_runtime() as runtime:
            with rp.run_options(compile_first=True):
                await runtime.run(settle, x, 1.0)
            call = await runtime.start(settle, x, 2.0)
            for number in range(5):
                assert await runtime.run(double, np.int32(number)) == 2 * number
            assert not call.done()
            call.cancel()
            deadline = time.monotonic() + 30
            while runtime.statistics().calls_in_flight:
                assert time.monotonic() < deadline
                await anyio.sleep(0.001)

    anyio.run(main, backend=backend)
