"""A two-way stream of messages, in which small ones may pass large ones.

A message that cannot leave at once joins a queue, and the queue is served in order. While there it
*holds* some keys. A later message passes the whole queue unless it comes *after* a held key.

It belongs to its loop. While that stands still, one other thread may send, `peek` and `skip`.
"""

from __future__ import annotations

import collections
import functools
import os
import socket
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

from repertory.errors import Error, UnavailableError, from_exception
from repertory.mailbox import wire
from repertory.mailbox.call import Call
from repertory.mailbox.lane import Lane
from repertory.mailbox.loop import Loop, Task
from repertory.mailbox.wire import HEADER, MAX_FRAME_BYTES, MESSAGE, Body, Bulk, Bytes
from repertory.mailbox.wire_memory import Borrower, Lender, Segment, split
from repertory.mailbox.wire_socket import Stream

_COPY_ON_LOOP_BYTES = 512 << 10
_WARM_COPY_ON_LOOP_BYTES = 5 << 19  # Into pages that exist already, which is five times as quick.
_COPY_THREADS = min(4, os.cpu_count() or 1)
_TRIM_INTERVAL = 5.0
_READS_PER_PEEK = 4
_PEEK_MILLISECONDS = 3

Message: TypeAlias = tuple[Any, ...]
Keys: TypeAlias = Sequence[Hashable]


class Receiver(Protocol):
    def receive(self, message: Message, body: Bytes | None) -> None:
        """An `Error` raised here ends the channel."""

    def caught_up(self) -> bool:
        """Called after each batch of messages. True means that another is expected at once."""

    def lost(self, error: Error) -> None:
        """Called once, unless the channel is closed first."""


class _Queued:
    __slots__ = ("bulk", "holds", "is_withdrawn", "make", "on_error")

    def __init__(self, bulk: Bulk | None, holds: Keys) -> None:
        self.bulk = bulk
        self.holds = holds
        self.is_withdrawn = False
        self.make: Callable[[], Bulk]
        self.on_error: Callable[[Error], object]


class Channel:
    """`descriptors` is a second Unix socket to the same peer. With it, shared memory is used."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        receiver: Receiver,
        descriptors: socket.socket | None = None,
    ) -> None:
        self._loop = loop
        self._receiver = receiver
        self._pack = wire.envelope_packer().pack
        self._queue: collections.deque[_Queued] = collections.deque()
        self._held: dict[Hashable, dict[_Queued, None]] = {}
        self._is_serving = False
        self._lanes = [Lane("repertory-wire") for _ in range(_COPY_THREADS)]
        self._backlog: collections.deque[tuple[Any, Bytes | None]] = collections.deque()
        self._is_paused = False
        self._heartbeat: Task | None = None
        self._trimmer: Task | None = None
        self._descriptors = descriptors
        self._lender = self._borrower = None
        self._returns: collections.deque[bytes] = collections.deque()
        if descriptors is not None:
            descriptors.setblocking(False)
            self._lender = Lender(descriptors, functools.partial(self._control, wire.FORGET))
            self._borrower = Borrower(descriptors, self._give_back)
        self._stream = Stream(loop, sock, wire.Decoder(self), receiver.caught_up, self._lost)
        self.spin = self._stream.spin

    # Sending.

    def send(
        self,
        message: Message,
        body: Body | None = None,
        holds: Keys = (),
        after: Keys = (),
        more_coming: bool = False,
    ) -> None:
        """It never waits. A message over the limits raises, and leaves the channel as it was."""
        envelope = self._pack(message)
        must_wait = bool(self._held) and any(key in self._held for key in after)
        if body is None and not must_wait and len(envelope) <= MAX_FRAME_BYTES:
            self._stream.write(HEADER.pack(MESSAGE, len(envelope)) + envelope, more_coming)
            return
        bulk = Bulk(envelope, body)
        if must_wait or not self._send_at_once(bulk):
            self._enqueue(_Queued(bulk, holds))

    def send_if_clear(self, message: Message, more_coming: bool = False) -> bool:
        """A quicker `send`, which declines a large message, or any while keys are held."""
        if self._held or (size := len(envelope := self._pack(message))) > MAX_FRAME_BYTES:
            return False
        self._stream.write(HEADER.pack(MESSAGE, size) + envelope, more_coming)
        return True

    def send_slowly(
        self,
        make: Callable[[], Bulk],
        on_error: Callable[[Error], object],
        holds: Keys = (),
    ) -> None:
        """Queue a message that is made when its turn comes, always on the same other thread."""
        queued = _Queued(None, holds)
        queued.make, queued.on_error = make, on_error
        self._enqueue(queued)

    def withdraw(self, key: Hashable) -> bool:
        """Drop the queued messages that hold `key`. True if any will now never arrive."""
        holders = list(self._held.get(key, ()))
        for queued in holders:
            queued.is_withdrawn = True
            self._let_go(queued)
        return bool(holders)

    def _send_at_once(self, bulk: Bulk) -> bool:
        if not bulk.body_size and bulk.size <= MAX_FRAME_BYTES:
            self._stream.write(HEADER.pack(MESSAGE, bulk.size) + bulk.parts[-1][1].tobytes())
            return True
        if bulk.size <= _WARM_COPY_ON_LOOP_BYTES and (
            segment := self._take_segment(bulk, only_warm=bulk.size > _COPY_ON_LOOP_BYTES)
        ):
            segment.fill(bulk, 0, bulk.size)
            self._lend(segment, bulk)
            return True
        return False

    def _enqueue(self, queued: _Queued) -> None:
        if not self._stream.is_closed:
            self._queue.append(queued)
            for key in queued.holds:
                self._held.setdefault(key, {})[queued] = None
            if not self._is_serving:
                self._serve()

    def _serve(self) -> None:
        """Send from the head of the queue until a message takes time; its end resumes this."""
        self._is_serving = True
        while self._queue:
            queued = self._queue[0]
            if not queued.is_withdrawn:
                if (bulk := queued.bulk) is None:
                    making = self._lanes[0].ask(self._loop, queued.make)
                    making.when_settled(functools.partial(self._made, queued))
                    return
                if not self._send_at_once(bulk):
                    self._start_transfer(queued, bulk)
                    return
            self._let_go(self._queue.popleft())
        self._is_serving = False

    def _served(self) -> None:
        if self._queue:  # Closing empties it.
            self._let_go(self._queue.popleft())
            self._serve()

    def _let_go(self, queued: _Queued) -> None:
        for key in queued.holds:
            del self._held[key][queued]
            if not self._held[key]:
                del self._held[key]
        queued.holds, queued.bulk = (), None

    def _made(self, queued: _Queued, making: Call[Bulk]) -> None:
        if (error := making.exception()) is None:
            queued.bulk = making.result()
        elif not queued.is_withdrawn and not self._stream.is_closed:
            queued.is_withdrawn = True
            self._let_go(queued)
            queued.on_error(from_exception(error))
        self._serve()

    def _start_transfer(self, queued: _Queued, bulk: Bulk) -> None:
        if (segment := self._take_segment(bulk)) is None:
            self._stream.refill = functools.partial(self._next_chunk, queued, bulk.frames())
            self._stream.flush()
            return
        ranges = split(bulk.size, len(self._lanes))
        unfinished = len(ranges)

        def copied(copy: Call[None]) -> None:
            nonlocal unfinished
            unfinished -= 1
            if (error := copy.exception()) is not None:
                self._stream.fail(from_exception(error))
            elif not unfinished and self._lender is not None:
                if queued.is_withdrawn:
                    self._lender.take_back(segment.number, True)
                    self._trim_later()
                else:
                    self._lend(segment, bulk)
                self._served()

        for lane, (start, stop) in zip(self._lanes, ranges, strict=False):
            lane.ask(self._loop, segment.fill, bulk, start, stop).when_settled(copied)

    def _next_chunk(self, queued: _Queued, frames: collections.deque[wire.Frame]) -> None:
        if queued.is_withdrawn:
            frames.clear()
            frames.append((wire.control_frame(wire.ABORT), b""))
        room = MAX_FRAME_BYTES
        while frames and room > 0:
            header, payload = frames.popleft()
            self._stream.append(header, payload)
            room -= len(payload)
        if not frames:
            self._stream.refill = None
            self._served()

    def _control(self, kind: int, *fields: int) -> None:
        self._stream.write(wire.control_frame(kind, *fields))

    # Shared memory.

    def _take_segment(self, bulk: Bulk, only_warm: bool = False) -> Segment | None:
        return None if self._lender is None else self._lender.take(bulk.size, only_warm)

    def _lend(self, segment: Segment, bulk: Bulk) -> None:
        segment.used = max(segment.used, bulk.size)
        self._send_returns(
            wire.control_frame(wire.SHARED, segment.number, bulk.body_size, bulk.envelope_size)
        )

    def _give_back(self, number: int, is_reusable: bool) -> None:
        """From any thread. The frame goes with the next message in shared memory, or soon."""
        self._returns.append(wire.control_frame(wire.RETURN, number, is_reusable))
        self._loop.post(self._send_returns)

    def _send_returns(self, frames: bytes = b"") -> None:
        while self._returns:
            frames = self._returns.popleft() + frames
        if frames:
            self._stream.write(frames)

    def _trim_later(self) -> None:
        if self._trimmer is None and not self._stream.is_closed:
            self._trimmer = self._loop.call_later(_TRIM_INTERVAL, self._trim)

    def _trim(self) -> None:
        self._trimmer = None
        if self._lender is not None:
            self._drop_elsewhere(self._lender.trim())
            if self._lender.has_idle:
                self._trim_later()

    def _drop_elsewhere(self, segments: list[Segment]) -> None:
        if segments:  # Freeing their pages takes milliseconds.
            self._lanes[0].submit(segments.clear)

    # Receiving.

    def on_message(self, envelope: Any, body: Bytes | None) -> None:
        if self._is_paused:
            self._backlog.append((bytes(envelope) if body is None else envelope, body))
        elif body is not None and len(envelope) > MAX_FRAME_BYTES:
            unpack = functools.partial(wire.unpack_envelope, envelope)
            self.digest(unpack, lambda message: self._receiver.receive(message, body))
        elif not self._stream.is_closed:
            self._receiver.receive(wire.unpack_envelope(envelope), body)

    def on_control(self, kind: int, fields: tuple[int, ...]) -> None:
        if kind == wire.PING or self._stream.is_closed:
            return
        if self._lender is None or self._borrower is None:
            raise wire.ProtocolError("The peer named shared memory on a link that has none")
        if kind == wire.SHARED:
            number, body_size, envelope_size = fields
            memory = self._borrower.borrow(number, body_size + envelope_size)
            self.on_message(memory[body_size:].data, memory[:body_size])
        elif kind == wire.RETURN:
            self._lender.take_back(fields[0], bool(fields[1]))
            if self._trimmer is None:
                self._loop.call(self._trim_later)
        else:
            self._drop_elsewhere([self._borrower.forget(fields[0])])

    def digest(self, slow: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """From `receive`: decode on another thread, and keep later messages until `then` ran."""
        self.pause()
        decoding = self._lanes[-1].ask(self._loop, slow)
        decoding.when_settled(lambda outcome: self.resume(lambda: then(outcome.result())))

    def pause(self) -> None:
        """Keep later messages unread, until `resume`."""
        self._is_paused = True

    @property
    def unread(self) -> int:
        return len(self._backlog)

    def peek(self) -> tuple[Message, Bytes | None] | None:
        """While paused: the next message, if it is small and comes before the loop is needed."""
        self._send_returns()
        for _ in range(_READS_PER_PEEK):
            if self._backlog:
                envelope, body = self._backlog[0]
                is_small = len(envelope) <= MAX_FRAME_BYTES
                return (wire.unpack_envelope(envelope), body) if is_small else None
            if self._queue or self._stream.is_full or not self._stream.wait(_PEEK_MILLISECONDS):
                break
        return None

    def skip(self) -> None:
        """Drop the message that `peek` gave."""
        self._backlog.popleft()

    def resume(self, first: Callable[[], object] | None = None) -> None:
        self._is_paused = False
        try:
            if first is not None and not self._stream.is_closed:
                first()
            while self._backlog and not self._is_paused:
                self.on_message(*self._backlog.popleft())
        except Exception as error:
            self._stream.fail(from_exception(error))

    # Living and ending.

    def keep_alive(
        self, interval: float, timeout: float, is_patient: bool = False, silent: float = 0.0
    ) -> None:
        """Ping the peer, and give it up after `timeout` seconds without a byte from it.

        Beats are counted, not the clock, so our own pauses are never blamed on the peer. With
        `is_patient`, nor are its own, for as long as its machine acknowledges the pings.
        """
        is_there = self._stream.has_heard or (is_patient and self._stream.is_acknowledged())
        silent = 0.0 if is_there else silent + interval
        self._stream.has_heard = False
        if silent >= timeout:
            self._stream.fail(UnavailableError(f"The peer was silent for {timeout:g} seconds"))
        elif not self._stream.is_closed:
            self._control(wire.PING)
            self._heartbeat = self._loop.call_later(
                interval, self.keep_alive, interval, timeout, is_patient, silent
            )

    def fail(self, error: Error) -> None:
        """End the channel as if the peer had."""
        self._stream.fail(error)

    def _lost(self, error: Error) -> None:
        self.close()
        self._receiver.lost(error)

    def close(self) -> None:
        self._stream.close()
        for timer in (self._heartbeat, self._trimmer):
            if timer is not None:
                timer.cancel()
        while self._queue:
            self._let_go(self._queue.popleft())
        self._backlog.clear()
        self._lender = self._borrower = None
        if self._descriptors is not None:
            self._descriptors.close()
        for lane in self._lanes:
            lane.rest()

    async def wait_for_threads(self) -> None:
        for lane in self._lanes:
            await lane.wait_until_ended()
