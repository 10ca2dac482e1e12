"""Moves bytes between a non-blocking socket, plain or TLS, and the frame decoder."""

from __future__ import annotations

import select
import socket
import struct
import sys
from collections.abc import Callable
from time import perf_counter

from repertory.errors import Error, InternalError, UnavailableError
from repertory.mailbox.loop import Loop, logger
from repertory.mailbox.wire import MAX_FRAME_BYTES, PREAMBLE, Decoder
from repertory.mailbox.wire_spin import Spinner
from repertory.mailbox.wire_watch import Watch, close_in_forks

_TLS_RECORD_BYTES = 16 << 10
_BATCH = 12  # Small enough that the peer works on one batch while we make the next.
_LINGER_SECONDS = 0.001
_TCP_INFO = struct.Struct("3xB20xI")  # Linux's count of unanswered probes, and of such segments.


class HangUp(UnavailableError):
    """The connection was ended from the other side."""


class Stream:
    """The one reader and the one writer of a socket. No callback does more than a frame's work."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        decoder: Decoder,
        expects_more: Callable[[], bool],
        on_lost: Callable[[Error], None],
    ) -> None:
        sock.setblocking(False)
        self.is_closed = False
        self.has_heard = False
        """Set whenever bytes arrive."""
        self.refill: Callable[[], None] | None = None
        """While set, it is called to `append` more whenever all else has been written."""
        self._loop = loop
        self._socket = close_in_forks(sock)
        self._is_tls = hasattr(sock, "do_handshake")
        self._would_block: tuple[type[OSError], ...] = (BlockingIOError,)
        if self._is_tls:
            import ssl  # A local worker never pays for this import.

            self._would_block += (ssl.SSLWantReadError, ssl.SSLWantWriteError)
        self._decoder = decoder
        self._expects_more = expects_more
        self._on_lost = on_lost
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        self._poll = poller.poll
        self._spinner = Spinner()
        self._unsent = bytearray(PREAMBLE)
        self._batched = 0
        self._is_reading = False
        self._is_flush_posted = False
        self.is_full = False
        """Whether writing waits for room."""
        self._will_linger = False
        self._has_failed = False
        self._watch = Watch(loop, sock.fileno())
        self._watch.when_readable(self._readable)
        self._flush_soon()

    def append(self, header: bytes, payload: bytes | memoryview = b"") -> None:
        self._unsent += header
        self._unsent += payload

    def write(self, frames: bytes, more_coming: bool = False) -> None:
        """Write at once, unless there is reason to think that other frames can go along."""
        self._unsent += frames
        self._batched += 1
        if self._batched >= _BATCH or not (more_coming or self._is_reading):
            self.flush()
        elif not (self._is_flush_posted or self._is_reading):
            self._flush_soon()

    def _flush_soon(self) -> None:
        self._is_flush_posted = True
        self._loop.post(self._flush_posted)

    def _flush_posted(self) -> None:
        self._is_flush_posted = False
        self.flush()

    def flush(self) -> None:
        self._batched = 0
        if self.is_closed:
            self._unsent.clear()
        elif not self.is_full:
            self._send()
            if self._unsent or self.refill is not None:
                self.is_full = True
                self._loop.call(self._wait_for_room)

    def _wait_for_room(self) -> None:
        if not self.is_closed:
            self._watch.when_writable(self._writable)

    def _writable(self) -> None:
        if not self._unsent and self.refill is not None:
            self.refill()
        self._send()
        if not self._unsent and self.refill is None:
            self.is_full = False
            self._watch.when_writable(None)

    def _send(self) -> None:
        unsent = self._unsent
        try:
            while unsent:
                del unsent[: self._socket.send(unsent)]
        except self._would_block:
            pass
        except OSError:
            # The reader reports it, after whatever the peer said last. No sender is re-entered.
            unsent.clear()
            self.refill = None

    def is_acknowledged(self) -> bool:
        """Whether the peer's machine is known to have answered all that TCP has sent it."""
        if self.is_closed or not self._is_tls or sys.platform != "linux":
            return False
        facts = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        return not any(_TCP_INFO.unpack(facts))

    def spin(self, spinner: Spinner) -> bool:
        """Read, if something comes within a moment. It is not for use inside an actor's turn."""
        if self.is_closed or self._is_reading or not spinner.wait(self._poll):
            return False
        self._read()
        return True

    def wait(self, milliseconds: int) -> bool:
        """Spin, then sleep, until there is something to read, and read it."""
        if self._has_failed or self.is_closed:
            return False
        if not (self._spinner.wait(self._poll) or self._poll(milliseconds)):
            return False
        self._read()
        return True

    def _readable(self) -> None:
        self._read()
        if self._expects_more() and not self._will_linger:
            self._linger()

    def _linger(self) -> None:
        self._will_linger = False
        deadline = perf_counter() + _LINGER_SECONDS
        while self.spin(self._spinner) and self._expects_more():
            if perf_counter() > deadline:
                self._will_linger = True
                self._loop.post(self._linger)
                return

    def _read(self) -> None:
        self._is_reading = True
        try:
            count = self._receive()
            if count:
                self.has_heard = True
                self._decoder.advance(count)
            elif count == 0:
                where = " in the middle of a message" if self._decoder.is_mid_message else ""
                raise HangUp(f"The connection was closed{where}")
        except Error as error:
            self.fail(error)
        except OSError as error:
            self.fail(HangUp(f"The connection failed: {error}"))
        except Exception as error:
            logger.exception("A message from a peer could not be handled")
            self.fail(InternalError(f"A message could not be handled: {error!r}"))
        except BaseException:
            self.fail(InternalError("A message was interrupted while it was being handled"))
            raise
        finally:
            self._is_reading = False
        if self._batched:
            self.flush()

    def _receive(self) -> int | None:
        space = self._decoder.space()
        count = None
        try:
            count = last = self._socket.recv_into(space)
            # TLS gives a record at a time. Each fits, so none is left where epoll cannot see it.
            while self._is_tls and last == _TLS_RECORD_BYTES and count + last <= MAX_FRAME_BYTES:
                last = self._socket.recv_into(space[count:])
                count += last
        except self._would_block:
            pass
        return count

    def fail(self, error: Error) -> None:
        self._has_failed = True
        self._loop.call(self._fail, error)

    def _fail(self, error: Error) -> None:
        if not self.is_closed:
            self.close()
            self._on_lost(error)

    def close(self) -> None:
        """What the socket will not take at once is dropped."""
        if not self.is_closed:
            self._send()
            self.is_closed = True
            self.refill = None
            self._unsent.clear()
            self._watch.close()
            self._socket.close()
