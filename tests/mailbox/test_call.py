import asyncio
import gc

import anyio
import pytest

from repertory import CancellationManager, errors
from repertory.mailbox.call import Call
from repertory.mailbox.loop import current_loop
from tests.loops import on_both_loops


@on_both_loops
async def test_the_first_outcome_wins():
    call = Call(current_loop())
    with pytest.raises(errors.FailedPreconditionError):
        call.result()
    assert call.settle(1)
    assert not call.settle(2) and not call.fail(errors.InternalError("late"))
    call.cancel()
    assert await call == 1 and not call.cancelled()


@on_both_loops
async def test_callbacks_run_in_order_before_the_await_ends(caplog):
    call, seen = Call(current_loop()), []

    async def slow(call):
        await anyio.sleep(0.002)
        seen.append(("slow", await call))

    async def broken(call):
        raise KeyError("async")

    for callback in (slow, lambda c: 1 / 0, broken, lambda c: seen.append(("sync", c.result()))):
        call.add_done_callback(callback)
    call.settle(7)
    assert seen == []
    assert await call == 7
    assert seen == [("slow", 7), ("sync", 7)]
    assert [type(record.exc_info[1]) for record in caplog.records] == [ZeroDivisionError, KeyError]
    call.add_done_callback(lambda c: seen.append("late"))
    await call
    assert seen[2:] == ["late"]


@on_both_loops
async def test_cancelling_a_wait_leaves_the_call_alone():
    call = Call(current_loop())
    with anyio.move_on_after(0.001):
        await call
    assert not call.done()
    call.settle(3)
    assert await call == 3


@on_both_loops
async def test_a_call_obeys_a_manager_and_never_cancels_it():
    manager, failed, cancelled = CancellationManager(), Call(current_loop()), Call(current_loop())
    failed.obey(manager)
    cancelled.obey(manager)
    failed.fail(errors.InternalError("own fault"))
    assert failed.exception() and failed.cancellation.is_cancelled and not manager.is_cancelled
    manager.start_cancel()
    with pytest.raises(errors.CancelledError):
        await cancelled


@on_both_loops
async def test_only_a_failure_that_nobody_sees_is_logged(caplog):
    seen, unseen, cancelled = (Call(current_loop()) for _ in range(3))
    seen.fail(errors.InternalError("seen"))
    unseen.fail(errors.InternalError("unseen"))
    cancelled.cancel()
    assert seen.exception()
    del seen, unseen, cancelled
    gc.collect()
    assert [str(record.exc_info[1]) for record in caplog.records] == ["unseen"]


def test_a_raw_task_cancel_does_not_take_another_waiters_wake_up():
    async def main():
        call = Call(current_loop())
        first, second = (asyncio.ensure_future(call) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        call.settle(5)
        assert await second == 5 and first.cancelled()

    asyncio.run(main())
