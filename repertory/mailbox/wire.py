"""The frames that carry messages between processes. There is no I/O here.

Each side opens with `PREAMBLE`. Then come frames: a kind, a length, and that many bytes.

A message is an *envelope* (one msgpack array) and a *body* (the bytes of its large tensors, which
the envelope refers to by offset). A small message is one MESSAGE frame. A large one is announced
by BEGIN and follows in CHUNKs, with any other frames between them, or lies in shared memory and
is named by SHARED. Either way its body comes first and its envelope last.

Every limit is checked on what the peer announces, before anything is allocated for it.
"""

from __future__ import annotations

import bisect
import collections
import operator
import struct
from typing import Any, Protocol, TypeAlias

import msgpack
import numpy as np

from repertory.errors import DataLossError, FailedPreconditionError, ResourceExhaustedError

VERSION = 1
MAX_FRAME_BYTES = 256 << 10
MAX_ENVELOPE_BYTES = 256 << 20
MAX_BODY_BYTES = 16 << 30

_MAGIC = b"repertory\0"
_PREAMBLE = struct.Struct(f"<{len(_MAGIC)}sH")
PREAMBLE = _PREAMBLE.pack(_MAGIC, VERSION)

HEADER = struct.Struct("<BI")
MESSAGE, BEGIN, CHUNK, ABORT, SHARED, RETURN, FORGET, PING = range(1, 9)
_FIELDS = {
    BEGIN: struct.Struct("<QQ"),  # The sizes of the body and the envelope.
    ABORT: struct.Struct(""),  # The message that was begun is withdrawn.
    SHARED: struct.Struct("<QQQ"),  # A segment, then as BEGIN.
    RETURN: struct.Struct("<Q?"),  # A segment that has been read, and whether it may be reused.
    FORGET: struct.Struct("<Q"),  # A segment that its owner will not use again.
    PING: struct.Struct(""),
}
_ALIGNMENT = 64
_TRUSTED_ENVELOPE_BYTES = 512  # Too short to announce arrays that are worth refusing.

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]
Frame: TypeAlias = tuple[bytes, bytes | memoryview]  # In two pieces, so that no tensor is copied.


class ProtocolError(DataLossError):
    """The peer sent something that this protocol does not allow. The link is finished."""


class Body:
    """The large buffers of an outgoing message. They are borrowed, not copied."""

    __slots__ = ("parts", "size")

    def __init__(self) -> None:
        self.parts: list[tuple[int, Bytes]] = []
        self.size = 0

    def check_room(self, size: int) -> None:
        _check_sendable(self.size + size, 0)

    def add(self, buffer: Bytes) -> int:
        """Return where the buffer will be found."""
        offset = -(-self.size // _ALIGNMENT) * _ALIGNMENT
        self.parts.append((offset, buffer))
        self.size = offset + buffer.size
        return offset


class Bulk:
    """A body and an envelope, laid end to end."""

    __slots__ = ("body_size", "envelope_size", "parts", "size")

    def __init__(self, envelope: bytes, body: Body | None) -> None:
        self.body_size = 0 if body is None else body.size
        self.envelope_size = len(envelope)
        _check_sendable(self.body_size, self.envelope_size)
        self.parts = [] if body is None else body.parts[:]
        self.parts.append((self.body_size, np.frombuffer(envelope, np.uint8)))
        self.size = self.body_size + self.envelope_size

    @classmethod
    def of(cls, message: tuple[Any, ...], body: Body | None = None) -> Bulk:
        return cls(envelope_packer().pack(message), body)

    def copy_range(self, destination: Bytes, start: int, stop: int) -> None:
        """Fill `destination[start:stop]`, but for the padding."""
        first = bisect.bisect_right(self.parts, start, key=operator.itemgetter(0)) - 1
        for position in range(first, len(self.parts)):
            offset, part = self.parts[position]
            if offset >= stop:
                break
            low, high = max(start, offset), min(stop, offset + part.size)
            if low < high:
                destination[low:high] = part[low - offset : high - offset]

    def frames(self) -> collections.deque[Frame]:
        """BEGIN and the CHUNKs."""
        frames: collections.deque[Frame] = collections.deque()
        frames.append((control_frame(BEGIN, self.body_size, self.envelope_size), b""))
        position = 0
        for offset, part in self.parts:
            if padding := offset - position:
                frames.append((HEADER.pack(CHUNK, padding), bytes(padding)))
            data = part.data
            for start in range(0, part.size, MAX_FRAME_BYTES):
                piece = data[start : start + MAX_FRAME_BYTES]
                frames.append((HEADER.pack(CHUNK, len(piece)), piece))
            position = offset + part.size
        return frames


def _check_sendable(body_size: int, envelope_size: int) -> None:
    if complaint := _oversize(body_size, envelope_size):
        raise ResourceExhaustedError(f"Cannot send {complaint}; split the work up")


def _oversize(body_size: int, envelope_size: int) -> str | None:
    if body_size > MAX_BODY_BYTES:
        return f"{body_size} bytes of tensors in one message (the limit is {MAX_BODY_BYTES})"
    if envelope_size > MAX_ENVELOPE_BYTES:
        return f"an envelope of {envelope_size} bytes (the limit is {MAX_ENVELOPE_BYTES})"
    return None


def control_frame(kind: int, *fields: int) -> bytes:
    layout = _FIELDS[kind]
    return HEADER.pack(kind, layout.size) + layout.pack(*fields)


def envelope_packer() -> Any:
    """Its `pack(message)` gives an envelope. Each thread needs its own."""
    return msgpack.Packer(unicode_errors="surrogatepass")


def unpack_envelope(envelope: Any) -> tuple[Any, ...]:
    """Arrays become tuples. The protocol has no maps and no extension types."""
    try:
        if len(envelope) > _TRUSTED_ENVELOPE_BYTES:
            # msgpack allocates an array on reading its length, so first see that it is all there.
            scanner = msgpack.Unpacker(max_buffer_size=len(envelope))
            scanner.feed(envelope)
            scanner.skip()
        message = msgpack.unpackb(
            envelope, use_list=False, unicode_errors="surrogatepass", max_map_len=0, max_ext_len=0
        )
    except msgpack.StackError:
        raise ProtocolError("The peer sent a message that is nested too deeply") from None
    except (ValueError, msgpack.UnpackException) as error:
        raise ProtocolError(f"The peer sent malformed msgpack: {error!r:.200}") from None
    if type(message) is not tuple or not message:
        raise ProtocolError("The peer sent an envelope that is not a message")
    return message


class Listener(Protocol):
    def on_message(self, envelope: Any, body: Bytes | None) -> None:
        """Without a body, the envelope's bytes are valid only until this returns."""

    def on_control(self, kind: int, fields: tuple[int, ...]) -> None:
        """SHARED, RETURN, FORGET or PING."""


class Decoder:
    """Bytes in, messages out. Write into `space()`, then say how much with `advance`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        # Until glibc has seen a large block freed, it hands the pages of each medium message back
        # to the kernel, and faulting them in again takes longer than the journey.
        np.empty(8 * MAX_FRAME_BYTES, np.uint8)
        # Twice the largest frame, so that an unfinished one always leaves room to read into.
        self._buffer = np.empty(2 * (HEADER.size + MAX_FRAME_BYTES), np.uint8).data
        self._filled = 0
        self._greeted = False
        self._bulk: Bytes | None = None
        self._bulk_filled = 0
        self._body_size = 0

    def space(self) -> memoryview:
        return self._buffer[self._filled :] if self._filled else self._buffer

    def feed(self, data: bytes) -> None:
        for start in range(0, len(data), MAX_FRAME_BYTES):
            piece = data[start : start + MAX_FRAME_BYTES]
            self.space()[: len(piece)] = piece
            self.advance(len(piece))

    def advance(self, count: int) -> None:
        buffer = self._buffer
        end = self._filled + count
        position = 0
        if not self._greeted:
            if end < _PREAMBLE.size:
                self._filled = end
                return
            self._check_preamble()
            position = _PREAMBLE.size
        while (start := position + HEADER.size) <= end:
            kind, size = HEADER.unpack_from(buffer, position)
            if size > MAX_FRAME_BYTES or not MESSAGE <= kind <= PING:
                raise ProtocolError(
                    f"The peer announced a frame of kind {kind} and {size} bytes; "
                    f"kinds go from {MESSAGE} to {PING}, and the limit is {MAX_FRAME_BYTES} bytes"
                )
            if start + size > end:
                break
            position = start + size
            if kind == MESSAGE:
                self._listener.on_message(buffer[start:position], None)
            elif kind == CHUNK:
                self._chunk(buffer[start:position])
            else:
                self._control(kind, buffer[start:position])
        self._filled = end - position
        if self._filled and position:
            buffer[: self._filled] = buffer[position:end]

    @property
    def is_mid_message(self) -> bool:
        """Whether the stream would be truncated if it ended here."""
        return self._filled > 0 or self._bulk is not None

    def _check_preamble(self) -> None:
        magic, version = _PREAMBLE.unpack_from(self._buffer)
        if magic != _MAGIC:
            raise ProtocolError("The peer does not speak repertory's protocol")
        if version != VERSION:
            raise FailedPreconditionError(
                f"The peer speaks version {version} of the protocol, and this side version "
                f"{VERSION}; install the same release of repertory on both"
            )
        self._greeted = True

    def _control(self, kind: int, payload: memoryview) -> None:
        if len(payload) != _FIELDS[kind].size:
            raise ProtocolError(f"The peer sent a frame of kind {kind} with the wrong length")
        fields = _FIELDS[kind].unpack(payload)
        if kind in (BEGIN, SHARED) and (complaint := _oversize(*fields[-2:])):
            raise ProtocolError(f"The peer announced {complaint}")
        if kind == BEGIN:
            self._begin(*fields)
        elif kind == ABORT:
            self._bulk = None
        else:
            self._listener.on_control(kind, fields)

    def _begin(self, body_size: int, envelope_size: int) -> None:
        if self._bulk is not None or not envelope_size:
            raise ProtocolError("The peer began a message that is empty, or inside another")
        try:
            self._bulk = np.empty(body_size + envelope_size, np.uint8)
        except MemoryError:
            raise ResourceExhaustedError(f"No memory for a message of {body_size} bytes") from None
        self._body_size = body_size
        self._bulk_filled = 0

    def _chunk(self, payload: memoryview) -> None:
        bulk, end = self._bulk, self._bulk_filled + len(payload)
        if bulk is None or end > bulk.size:
            raise ProtocolError("The peer sent more bytes than it announced")
        bulk.data[self._bulk_filled : end] = payload
        self._bulk_filled = end
        if end == bulk.size:
            self._bulk = None
            self._listener.on_message(bulk[self._body_size :].data, bulk[: self._body_size])
