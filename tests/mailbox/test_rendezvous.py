import random

import pytest

from repertory import CancellationManager, errors
from repertory.mailbox.call import Call
from repertory.mailbox.loop import current_loop
from repertory.mailbox.rendezvous import Key, Rendezvous

SOURCE = "/job:mnist/replica:1/task:2/device:CPU:0"
DESTINATION = "/job:mnist/replica:1/task:2/device:GPU:0"


def key(name="edge"):
    return Key(SOURCE, 7890, DESTINATION, name)


def receive(rendezvous, name="edge", manager=None):
    reply = Call(current_loop(), quiet=True)
    rendezvous.receive(key(name), reply, manager)
    return reply


def test_keys_print_and_parse():
    text = f"{SOURCE};0000000000001ed2;{DESTINATION};edge;0:0"
    assert str(key()) == text and Key.parse(text) == key()
    for bad in ("foo;bar;baz", f"{text};{text}", text.replace("edge", ""), text[1:]):
        with pytest.raises(errors.InvalidArgumentError, match="Invalid rendezvous key"):
            Key.parse(bad)


async def test_either_side_may_come_first_and_values_arrive_once_in_order():
    rendezvous = Rendezvous()
    actions = [(side, str(name)) for side in "sr" for name in range(100) for _ in range(3)]
    actions += [(side, "0") for side in "sr" for _ in range(100)]
    random.Random(0).shuffle(actions)
    sent, received = {}, {}
    for number, (side, name) in enumerate(actions):
        if side == "s":
            rendezvous.send(key(name), number)
            sent.setdefault(name, []).append(number)
        else:
            received.setdefault(name, []).append(receive(rendezvous, name))
    assert {name: [reply.result() for reply in got] for name, got in received.items()} == sent
    assert rendezvous.is_empty


async def test_ping_pong():
    rendezvous = Rendezvous()
    pong = receive(rendezvous, "pong")
    receive(rendezvous, "ping").when_settled(lambda c: rendezvous.send(key("pong"), c.result() + 1))
    rendezvous.send(key("ping"), 1)
    assert await pong == 2


async def test_a_cancelled_receive_consumes_nothing():
    rendezvous, manager = Rendezvous(), CancellationManager()
    replies = [receive(rendezvous, manager=manager if i % 2 else None) for i in range(4)]
    manager.start_cancel()
    replies.append(receive(rendezvous, manager=manager))
    for value in "abc":
        rendezvous.send(key(), value)
    assert [replies[0].result(), replies[2].result()] == ["a", "b"]
    for cancelled in (replies[1], replies[3], replies[4]):
        with pytest.raises(errors.CancelledError, match="RecvAsync is cancelled"):
            await cancelled
    assert await receive(rendezvous, manager=manager) == "c"


async def test_an_abort_fails_everything_with_its_first_error():
    rendezvous = Rendezvous()
    waiting = receive(rendezvous)
    rendezvous.send(key("queued"), 1)
    rendezvous.abort(errors.AbortedError("first"))
    rendezvous.abort(errors.InternalError("second"))
    for reply in (waiting, receive(rendezvous, "queued")):
        with pytest.raises(errors.AbortedError, match="first"):
            await reply
    with pytest.raises(errors.AbortedError, match="first"):
        rendezvous.send(key(), 1)
