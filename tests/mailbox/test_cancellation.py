import random
import threading

import anyio
import pytest

from repertory import CancellationManager
from tests.loops import on_both_loops, until


def registered(manager, calls, label="called"):
    token = manager.get_cancellation_token()
    assert manager.register(token, lambda: calls.append(label))
    return token


def test_a_deregistered_callback_never_runs():
    manager, calls = CancellationManager(), []
    assert manager.deregister(registered(manager, calls))
    assert manager.deregister(99)
    manager.start_cancel()
    assert calls == []


def test_each_callback_runs_once():
    manager, calls = CancellationManager(), []
    assert [registered(manager, calls, label) for label in "abc"] == [0, 1, 2]
    manager.start_cancel()
    manager.start_cancel()
    assert sorted(calls) == ["a", "b", "c"]
    assert manager.is_cancelled and not manager.is_cancelling


@pytest.mark.parametrize("method", ["deregister", "try_deregister"])
def test_after_a_cancel_it_is_too_late(method):
    manager, calls = CancellationManager(), []
    token = registered(manager, calls)
    manager.start_cancel()
    assert not getattr(manager, method)(token)
    assert not manager.register(manager.get_cancellation_token(), lambda: calls.append("late"))
    assert calls == ["called"]


def test_the_state_while_a_callback_is_running():
    manager, seen = CancellationManager(), []

    def look():
        manager.start_cancel()
        seen.extend([manager.is_cancelling, manager.is_cancelled, manager.try_deregister(0)])
        seen.extend([manager.register(5, look), manager.child().is_cancelled])

    manager.register(manager.get_cancellation_token(), look)
    manager.start_cancel()
    assert seen == [True, False, False, False, True]


def test_cancellation_flows_to_children_only():
    parent = CancellationManager()
    children = [parent.child() for _ in range(5)]
    children[0].start_cancel()
    assert not parent.is_cancelled and not children[1].is_cancelled
    parent.start_cancel()
    assert all(child.is_cancelled for child in children)
    assert parent.child().is_cancelled


def test_children_close_in_any_order():
    parent = CancellationManager()
    children = [parent.child() for _ in range(20)]
    random.Random(0).shuffle(children)
    for child in children:
        child.close()
    assert not parent.is_cancelled
    parent.start_cancel()
    assert not any(child.is_cancelled for child in children)


def test_closing_fires_what_is_left():
    calls = []
    with CancellationManager() as manager:
        registered(manager, calls)
        child = manager.child()
    assert calls == ["called"] and child.is_cancelled


def test_a_deep_tree_does_not_recurse():
    root = leaf = CancellationManager()
    for _ in range(5000):
        leaf = leaf.child()
    root.start_cancel()
    assert leaf.is_cancelled


def test_a_failing_callback_does_not_stop_the_others(caplog):
    manager, calls = CancellationManager(), []
    manager.register(manager.get_cancellation_token(), lambda: 1 / 0)
    registered(manager, calls)
    manager.start_cancel()
    assert calls == ["called"] and "ZeroDivisionError" in caplog.text


@on_both_loops
async def test_a_cancel_from_another_thread_runs_callbacks_on_the_loop():
    manager, threads = CancellationManager(), []
    manager.register(0, lambda: threads.append(threading.current_thread()))
    await anyio.to_thread.run_sync(manager.start_cancel)
    await until(lambda: threads)
    assert threads == [threading.current_thread()]
