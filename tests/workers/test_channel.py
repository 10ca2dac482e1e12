"""Two channels in one process, joined by sockets, with and without shared memory."""

import contextlib
import os
import socket

import anyio
import numpy as np
import pytest

from repertory import errors
from repertory.mailbox import wire, wire_channel, wire_memory
from repertory.mailbox.loop import current_loop
from repertory.mailbox.wire_channel import Channel
from tests.loops import on_both_loops, until, until_collected
from tests.workers.leaks import descriptors, shared_segments

needs_memory = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs memfd_create")
both_ways = pytest.mark.parametrize("shared", [False, pytest.param(True, marks=needs_memory)])
BIG = np.random.default_rng(0).integers(0, 256, (9 << 20) + 3, np.uint8)


class Inbox:
    def __init__(self):
        self.names, self.bodies, self.errors = [], {}, []

    def receive(self, message, body):
        self.names.append(message[0])
        self.bodies[message[0]] = body

    def caught_up(self):
        return False

    def lost(self, error):
        self.errors.append(error)


@contextlib.asynccontextmanager
async def joined(shared):
    extra = socket.socketpair(type=socket.SOCK_SEQPACKET) if shared else (None, None)
    inbox = Inbox()
    ends = zip(socket.socketpair(), (Inbox(), inbox), extra, strict=True)
    sender, receiver = (Channel(current_loop(), *end) for end in ends)
    try:
        yield sender, receiver, inbox
    finally:
        for channel in (sender, receiver):
            channel.close()
            await channel.wait_for_threads()


def body_of(data):
    body = wire.Body()
    body.add(data)
    return body


@both_ways
@on_both_loops
async def test_small_messages_pass_a_large_one_unless_they_come_after_it(shared):
    async with joined(shared) as (sender, _, inbox):
        sender.send(("large",), body_of(BIG), holds=["run"])
        sender.send(("follower",), holds=["release"], after=["run"])
        sender.send(("follower's follower",), after=["release"])
        sender.send(("free",), after=["other"])
        await until(lambda: len(inbox.names) == 4)
        assert inbox.names == ["free", "large", "follower", "follower's follower"]
        assert np.array_equal(inbox.bodies["large"], BIG)


@on_both_loops
async def test_a_small_message_goes_between_chunks_and_the_rest_can_be_withdrawn():
    async with joined(shared=False) as (sender, receiver, inbox):
        sender.send(("large",), body_of(np.zeros(64 << 20, np.uint8)), holds=[1])
        while not receiver._stream._decoder._bulk_filled:
            await anyio.lowlevel.checkpoint()
        sender.send(("small",))
        while not inbox.names:
            await anyio.lowlevel.checkpoint()
        assert receiver._stream._decoder._bulk_filled < (64 << 20) / 20
        assert sender.withdraw(1)
        sender.send(("next",), body_of(BIG), holds=[2])
        await until(lambda: "next" in inbox.names)
        assert inbox.names == ["small", "next"]
        assert not sender.withdraw(2)


@both_ways
@on_both_loops
async def test_withdrawn_and_unmakeable_messages_never_arrive(shared):
    def refuse():
        raise errors.UnimplementedError("No.")

    async with joined(shared) as (sender, _, inbox):
        failures = []
        sender.send(("under way",), body_of(BIG), holds=[1])
        sender.send(("queued",), body_of(BIG), holds=[2])
        sender.send_slowly(refuse, failures.append)
        sender.send_slowly(lambda: wire.Bulk.of(("last", bytes(1 << 20))), failures.append, [3])
        sender.send(("after last",), after=[3])
        assert sender.withdraw(1) and sender.withdraw(2)
        await until(lambda: len(inbox.names) == 2)
        assert inbox.names == ["last", "after last"]
        assert [str(error) for error in failures] == ["No."]


@needs_memory
@on_both_loops
async def test_segments_are_reused_only_once_let_go_and_are_freed_when_idle(monkeypatch):
    monkeypatch.setattr(wire_channel, "_TRIM_INTERVAL", 0.2)
    before = shared_segments()
    async with joined(shared=True) as (sender, _, inbox):
        for number in range(30):
            sender.send((number,), body_of(np.full(100_000, number, np.uint8)))
            await until(lambda number=number: number in inbox.bodies)
            if number:
                del inbox.bodies[number]
        assert len(shared_segments() - before) < 10
        await until(lambda: len(shared_segments() - before) == 1)
    assert not inbox.bodies[0].any()  # It outlives its channel.
    inbox.bodies.clear()
    await until_collected(lambda: shared_segments() <= before)


@needs_memory
@on_both_loops
async def test_holding_many_bodies_takes_no_descriptors_and_boundedly_many_segments():
    before = shared_segments()
    async with joined(shared=True) as (sender, _, inbox):
        opened, count = descriptors(), 3 * wire_memory.MAX_SEGMENTS
        for number in range(count):
            sender.send((number,), body_of(np.full(70_000, number % 251, np.uint8)))
        await until(lambda: len(inbox.bodies) == count)
        assert descriptors() <= opened  # A collection may close those of other tests.
        assert len(shared_segments() - before) == wire_memory.MAX_SEGMENTS
        assert all((body == number % 251).all() for number, body in inbox.bodies.items())


@needs_memory
@pytest.mark.filterwarnings("ignore:.*fork")
@on_both_loops
async def test_a_forked_child_gets_a_copy_of_a_body():
    async with joined(shared=True) as (sender, _, inbox):
        sender.send(("first",), body_of(BIG))
        await until(lambda: inbox.names)
        proceed, signal = os.pipe()
        if not (child := os.fork()):
            os.read(proceed, 1)
            os._exit(not np.array_equal(inbox.bodies["first"], BIG))
        assert np.array_equal(inbox.bodies["first"], BIG)
        inbox.bodies.pop("first")[:5000] = 0
        await until(lambda: not sender._lender._lent)
        sender.send(("second",), body_of(np.zeros_like(BIG)))
        await until(lambda: "second" in inbox.names)
        os.write(signal, b"x")
        assert os.waitpid(child, 0)[1] == 0
        os.close(proceed)
        os.close(signal)


@on_both_loops
async def test_a_silent_peer_is_given_up_once():
    async with joined(shared=False) as (_, receiver, inbox):
        receiver.keep_alive(0.01, 0.03)
        await until(lambda: inbox.errors)
        await anyio.sleep(0.03)
        (error,) = inbox.errors
        assert isinstance(error, errors.UnavailableError) and "silent" in str(error)
