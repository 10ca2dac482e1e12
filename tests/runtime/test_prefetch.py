import anyio
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from tests import probes
from tests.loops import on_both_loops, until


class Producer:
    """Yields 1 to 9, and can be restarted."""

    def __init__(self):
        self.last = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.last == 9:
            raise StopIteration
        self.last += 1
        return self.last


def opened():
    return rp.open_runtime(cpus=2, library=probes.library())


async def take(results, count):
    return [int(await results.get()) // 2 for _ in range(count)]


@pytest.mark.parametrize("target", ["/cpu:0", "/cpu:1"])
@on_both_loops
async def test_it_fills_from_the_first_get_and_rests_when_full(target):
    producer = Producer()
    async with (
        opened() as runtime,
        runtime.prefetch("XTimesTwo", producer, target=target, buffer_size=3) as results,
    ):
        await anyio.sleep(0.005)
        assert producer.last == 0
        assert await take(results, 4) == [1, 2, 3, 4]
        await until(lambda: producer.last == 7)
        await anyio.sleep(0.01)
        assert producer.last == 7 and await take(results, 1) == [5]


@on_both_loops
async def test_the_end_and_a_reset():
    producer = Producer()
    async with opened() as runtime, runtime.prefetch("XTimesTwo", producer) as results:
        assert await take(results, 2) == [1, 2]
        for _ in range(2):
            await results.reset()
            producer.last = 0
            assert await take(results, 9) == list(range(1, 10))
            for _ in range(2):
                with pytest.raises(errors.OutOfRangeError, match="end_of_sequence"):
                    await results.get()


@on_both_loops
async def test_an_error_comes_once_after_the_good_results():
    async def source():
        for item in ((1.0, 2.0), (3.0, 4.0), (5.0,), (6.0, 7.0)):
            yield item

    async with opened() as runtime, runtime.prefetch("Swap", source(), buffer_size=9) as results:
        assert [await results.get() for _ in range(2)] == [(2, 1), (4, 3)]
        with pytest.raises(errors.InvalidArgumentError, match="Expects 2 arguments"):
            await results.get()
        assert [result async for result in results] == []


@on_both_loops
async def test_a_cancelled_get_loses_nothing():
    gate = probes.Gate()
    async with opened() as runtime, runtime.prefetch("Gated", [gate.key]) as results:
        with anyio.move_on_after(0.005):
            await results.get()
        gate.opened.set()
        assert [result async for result in results] == [gate.key]


@on_both_loops
async def test_closing_answers_every_waiter_and_stops_the_call():
    key, answers = probes.new_tick_key(), []

    async def get(results):
        with pytest.raises(errors.CancelledError) as caught:
            await results.get()
        answers.append(caught.value)

    async with opened() as runtime:
        async with (
            anyio.create_task_group() as group,
            runtime.prefetch("Endless", [np.int64(key)]) as results,
        ):
            for _ in range(3):
                group.start_soon(get, results)
            await until(lambda: probes.ticks[key])
        assert len(answers) == 3 and runtime.statistics().calls_in_flight == 0


async def test_with_no_iterable_the_function_is_called_again_and_again():
    async with opened() as runtime, runtime.prefetch("Count") as results:
        assert [int(await results.get()) for _ in range(4)] == [0, 1, 2, 3]
