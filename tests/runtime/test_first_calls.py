"""Calls that race their function's instantiation."""

import anyio
import numpy as np
import pytest

import repertory as rp
from tests.loops import on_both_loops, until_collected


@on_both_loops
async def test_writers_keep_their_order_while_items_are_built():
    last = rp.Variable(np.int64(0))

    def swap(number, padding):
        previous = last.read()
        last.assign(number)
        return previous, padding + 1

    async with rp.open_runtime() as runtime:
        function = rp.function(swap)
        sizes = [size for new in range(1, 30) for size in (new, 0)]
        calls = [
            await runtime.start(function, np.int64(number), np.ones(size))
            for number, size in enumerate(sizes, 1)
        ]
        await runtime.assign(last, -1)
        assert [(await call)[0] for call in calls] == list(range(len(calls)))
        assert await runtime.read(last) == -1


@on_both_loops
async def test_a_first_call_may_be_abandoned_along_with_its_function_or_its_runtime():
    x = np.ones(2)
    async with rp.open_runtime() as runtime:
        for number in range(60):
            function = rp.function(lambda x: x + 1)
            function.resolve((x,), {})
            async with runtime.clone() as clone, anyio.create_task_group() as group:
                group.start_soon((clone if number % 2 else runtime).run, function, x)
                await anyio.lowlevel.checkpoint()
                del function
                group.cancel_scope.cancel()
        await runtime.run(rp.function(np.sum), x)
        await until_collected(lambda: not runtime.statistics().live_handles, timeout=10)


@on_both_loops
async def test_options_of_the_wrong_type():
    async with rp.open_runtime(library=rp.testing.library()) as runtime:
        for misplaced in ({"T": float}, "/cpu:0"), (rp.InstantiateOptions(),):
            with pytest.raises(rp.errors.InvalidArgumentError, match="then options"):
                await runtime.instantiate("XTimesTwo", *misplaced)
    with pytest.raises(rp.errors.InvalidArgumentError, match="overlay"):
        rp.InstantiateOptions(overlay={})
    with pytest.raises(rp.errors.InvalidArgumentError, match="grace"):
        async with rp.open_runtime(grace="2"):
            pass


@on_both_loops
async def test_a_cancel_stops_an_endless_trace():
    began = []

    def endless(x):
        began.append(True)
        while True:
            x = x + 1

    async with rp.open_runtime() as runtime, anyio.create_task_group() as group:
        group.start_soon(runtime.run, rp.function(endless), np.ones(2))
        while not began:
            await anyio.sleep(0.001)
        group.cancel_scope.cancel()
        with anyio.fail_after(20, shield=True):
            assert await runtime.run(rp.function(np.sum), np.ones(2)) == 2
