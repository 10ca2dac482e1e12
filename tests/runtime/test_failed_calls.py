"""A failed call lets go of its tensors at once, and not at some later garbage collection."""

import gc
import traceback
import weakref

import anyio
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from tests.loops import on_both_loops, until

PAST_THE_END = np.array(10**9)


def pick():
    return rp.function(lambda x, i: 2 * x[i])


async def on_a_first_call(runtime, x):
    await runtime.run(pick(), x, PAST_THE_END)


async def once_compiled(runtime, x):
    function = pick()
    with rp.run_options(compile_first=True):
        await runtime.run(function, x, np.array(0))
    await runtime.run(function, x, PAST_THE_END)


async def in_the_interpreter(runtime, x):
    options = rp.InstantiateOptions(executor_type="SINGLE_THREADED_EXECUTOR")
    await runtime.run(await runtime.instantiate(pick(), options=options), x, PAST_THE_END)


async def for_want_of_an_executor(runtime, x):
    options = rp.InstantiateOptions(executor_type="UNKNOWN")
    await runtime.run(await runtime.instantiate(pick(), options=options), x, np.array(0))


async def in_a_kernel(runtime, x):
    await runtime.run(rp.kernel(lambda x: x[len(x)]), x)


async def in_a_nested_call(runtime, x):
    inner = pick()

    @rp.function
    def outer(x, i):
        return rp.while_loop(lambda y: y < 1, lambda y: inner(x, i), 0.0)

    await runtime.run(outer, x, PAST_THE_END)


async def on_another_device(runtime, x):
    @rp.function
    def spread(x, i):
        with rp.device("/cpu:1"):
            y = x[i]
        return y + 1

    await runtime.run(spread, x, PAST_THE_END)


async def while_tracing(runtime, x):
    await runtime.run(rp.function(lambda x: x if x.sum() else -x), x)


async def for_want_of_a_device(runtime, x):
    await runtime.run(pick(), x, PAST_THE_END, target="/cpu:9")


async def when_cancelled(runtime, x):
    manager = rp.CancellationManager()
    await runtime.run(rp.kernel(lambda x: manager.start_cancel()), x, cancellation_manager=manager)


async def in_a_map(runtime, x):
    await runtime.map(pick(), [x] * 3, np.array([0, PAST_THE_END, PAST_THE_END]))


async def in_a_prefetcher(runtime, x):
    async with runtime.prefetch(pick(), [(x, PAST_THE_END)]) as results:
        await results.get()


async def in_a_batcher(runtime, x):
    async with runtime.batcher(rp.function(lambda x: np.arange(3)[x.astype(int) + 3])) as batcher:
        await batcher.run(x)


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


FAILURES = {
    on_a_first_call: "1000000000",
    once_compiled: "1000000000",
    in_the_interpreter: "1000000000",
    for_want_of_an_executor: "UNKNOWN",
    in_a_kernel: "IndexError",
    in_a_nested_call: "1000000000",
    on_another_device: "1000000000",
    while_tracing: "Cannot trace",
    for_want_of_a_device: "(?i)cpu:9",
    when_cancelled: "cancelled",
    in_a_map: "1000000000",
    in_a_prefetcher: "1000000000",
    in_a_batcher: "(?i)ind(ex|ices)",
}


@pytest.mark.parametrize("fail", FAILURES)
@on_both_loops
async def test_a_failed_call_frees_its_argument(fail, no_collections):
    async with rp.open_runtime(cpus=2) as runtime:
        x = np.zeros(4)
        argument = weakref.ref(x)
        with pytest.raises(errors.Error, match=FAILURES[fail]):
            await fail(runtime, x)
        del x
        await until(lambda: argument() is None, timeout=10)


async def test_a_failed_blocking_call_frees_its_argument(no_collections):
    with rp.open_blocking_runtime() as runtime:
        x = np.zeros(4)
        argument = weakref.ref(x)
        with pytest.raises(errors.Error, match="1000000000"):
            runtime.run(pick(), x, PAST_THE_END)
        del x
        await until(lambda: argument() is None, timeout=10)


class BadRow(errors.InvalidArgumentError):
    def __init__(self, row, reason):
        super().__init__(f"Row {row} {reason}")
        self.row = row


async def test_a_program_may_raise_its_own_kind_of_error():
    def check(x):
        raise BadRow(3, "is empty")

    async def expect_it(run, *args):
        with pytest.raises(BadRow, match=r"Row 3 is empty\n  in ") as caught:
            await run(*args, np.zeros(1))
        assert caught.value.row == 3

    async with rp.open_runtime() as runtime:
        await expect_it(runtime.run, rp.function(check))
        await expect_it(runtime.run, rp.kernel(check))
        batching = runtime.batcher(rp.kernel(check), assume_independent=True)
        async with batching as batcher, anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(expect_it, batcher.run)


@on_both_loops
async def test_the_error_keeps_its_cause_and_the_kernels_frame():
    def divide(x):
        return 1 // int(x)

    async with rp.open_runtime() as runtime:
        with pytest.raises(errors.InvalidArgumentError) as caught:
            await runtime.run(rp.kernel(divide), np.zeros(()))
    cause = caught.value.__cause__
    assert type(cause) is ZeroDivisionError
    assert "divide" in [frame.name for frame in traceback.extract_tb(cause.__traceback__)]
