from typing import NamedTuple

import pytest
import trio

from repertory import errors
from repertory.mailbox.actor import Actor, handles
from repertory.mailbox.admission import Admission
from repertory.mailbox.call import Call
from repertory.mailbox.loop import current_loop


class Note(NamedTuple):
    text: str
    then: tuple = ()


class Divide(NamedTuple):
    divisor: int
    reply: Call


class Diary(Actor):
    def __init__(self):
        super().__init__(current_loop())
        self.lines = []

    @handles(Note)
    def _note(self, message):
        for later in message.then:
            self.tell(later)
        self.lines.append(message.text)

    @handles(Divide)
    def _divide(self, message):
        message.reply.settle(12 // message.divisor)


async def test_the_sender_takes_the_turn_of_an_idle_actor():
    diary = Diary()
    diary.tell(Note("a"))
    assert diary.lines == ["a"]


async def test_handlers_never_reenter_and_the_mailbox_is_fifo():
    diary = Diary()
    diary.tell(Note("a", (Note("b", (Note("d"),)), Note("c"))))
    assert diary.lines == ["a", "b", "c", "d"]


async def test_a_failing_handler_fails_its_reply_and_the_actor_carries_on():
    diary, bad, good = Diary(), Call(current_loop()), Call(current_loop())
    diary.tell(Divide(0, bad))
    diary.tell(Divide(4, good))
    with pytest.raises(ZeroDivisionError):
        await bad
    assert await good == 3


async def test_an_unknown_message_is_logged(caplog):
    Diary().tell("hello")
    assert isinstance(caplog.records[0].exc_info[1], errors.InternalError)


async def test_messages_from_another_thread_arrive_in_order():
    diary, last = Diary(), Call(current_loop())

    def send():
        for number in range(500):
            diary.post(Note(str(number)))
        diary.post(Divide(1, last))

    await trio.to_thread.run_sync(send)
    await last
    assert diary.lines == [str(number) for number in range(500)]


def test_permits_are_fifo_and_an_oversize_request_goes_alone():
    admission, admitted = Admission(max_calls=2, max_bytes=100), []
    assert admission.try_acquire(60)
    for name, size in (("huge", 500), ("small", 1), ("gone", 1), ("last", 1)):
        assert not admission.try_acquire(size)
        admission.enqueue(name, size, lambda name=name: admitted.append(name))
    admission.withdraw("gone")
    admission.release(60)
    assert admitted == ["huge"]
    admission.release(500)
    assert admitted == ["huge", "small", "last"]
    assert not admission.try_acquire(0)


def test_withdrawing_the_head_of_the_line_lets_the_next_in():
    admission, admitted = Admission(max_calls=9, max_bytes=100), []
    admission.try_acquire(60)
    admission.enqueue("large", 60, lambda: admitted.append("large"))
    admission.enqueue("small", 1, lambda: admitted.append("small"))
    admission.withdraw("large")
    assert admitted == ["small"]
