"""The loop of a worker process."""

import os
import socket
import threading

import pytest

from repertory.mailbox.loop import running_loop
from repertory.mailbox.wire_loop import BareLoop
from repertory.mailbox.wire_watch import Watch


@pytest.fixture
def loop(monkeypatch):
    monkeypatch.setattr("repertory.mailbox.loop._current.loop", None)
    loop = BareLoop()
    (bell,) = loop._readers
    yield loop
    loop._selector.close()
    os.close(bell)
    os.close(loop._bell_pull)


def test_no_post_from_another_thread_is_missed(loop):
    seen, taken = [], threading.Semaphore(0)

    def post_each():
        for number in range(500):
            loop.post(lambda n=number: (seen.append((n, running_loop())), taken.release()))
            taken.acquire()

    (poster := threading.Thread(target=post_each, daemon=True)).start()
    while len(seen) < 500:
        loop.turn()
    poster.join()
    assert seen == [(number, loop) for number in range(500)]


def test_timers_ring_in_order_unless_cancelled(loop):
    rung = []
    timers = [loop.call_later(delay, rung.append, delay) for delay in (0, 0.001, 0.002, 1000)]
    timers[1].cancel()
    while len(rung) < 2:
        loop.turn()
    assert rung == [0, 0.002]


def test_a_descriptor_is_watched_each_way_until_told_otherwise(loop):
    ours, theirs = socket.socketpair()
    events, watched = [], Watch(loop, ours.fileno())
    with ours, theirs:
        watched.when_readable(lambda: events.append(ours.recv(9)))
        watched.when_writable(lambda: events.append("room"))
        loop.turn()
        watched.when_writable(None)
        theirs.send(b"x")
        loop.turn()
        theirs.close()
        loop.turn()
        watched.close()
        loop.post(events.append, "posted")
        loop.turn()
    assert events == ["room", b"x", b"", "posted"]
