"""The messages between a client and a worker, and what both ends do with them alike.

A message is a tuple that starts with a tag. The client numbers its requests, and each gets exactly
one of DONE, RESULTS and FAILED. The worker numbers its own (CALL and RECEIVE), and each of those
gets one of RESULTS and FAILED.
"""

from __future__ import annotations

import socket
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from repertory import errors
from repertory.errors import Error
from repertory.formats.packing import (
    MALFORMED,
    Packed,
    Packer,
    TooSlow,
    Unpacker,
    malformed,
    pack_small,
    unpack_small,
)
from repertory.graph.tensors import Tensor, Variant
from repertory.mailbox.loop import Loop
from repertory.mailbox.wire import Bulk, Bytes
from repertory.mailbox.wire_channel import Channel, Keys, Message

# From the client.
HELLO = 0  # request, device name, metadata, heartbeat or None
CREATE = 1  # request, item, library update, function, executor type, state handle
UPDATE = 2  # library update
BUILD = 3  # request, item
RUN = 4  # request, item, options or None, tensors
CANCEL = 5  # request
VERDICT = 6  # request, whether to commit
FREE = 7  # item, library update or None
PLACE = 8  # variable, tensors
DROP = 9  # variable
PATH = 17  # the module search path as it was, and as it is; only from a worker's parent
# From the worker.
DONE = 10  # request, value
BUILT = 11  # item, then its Traits
CALL = 12  # request, parent request, target, tensors (a Parcel of the function, then its arguments)
SEND = 13  # parent request, key, tensors
RECEIVE = 14  # request, parent request, key
# From either.
RESULTS = 15  # request, whether a verdict is awaited, events or None, tensors
FAILED = 16  # request, code, message, traceback

Handler: TypeAlias = Callable[[Message, Bytes | None], None]

_MAX_ERROR_CHARACTERS = 1 << 20


class Traits(NamedTuple):
    """What a built item does, through its callees too."""

    is_ordered: bool
    """The order of its runs matters."""
    keeps_state: bool
    """A restart would lose something."""
    calls_out: bool
    """It may ask something of another device."""


class RemoteTraceback(Exception):
    """Stands as the cause of an error that was raised in another process."""


class Parcel(Variant):
    """Lets an attr value travel among tensors."""

    __slots__ = ("content",)

    def __init__(self, content: Any) -> None:
        self.content = content

    def flatten(self) -> Any:
        return self.content

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        return cls(parts)


class Conversation:
    """One end of one connection."""

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        descriptors: socket.socket | None,
        handlers: dict[int, Handler],
    ) -> None:
        self.loop = loop
        self._handlers = handlers
        self.channel = Channel(loop, sock, self, descriptors)

    def receive(self, message: Message, body: Bytes | None) -> None:
        try:
            self._handlers[message[0]](message, body)
        except MALFORMED as error:
            raise malformed("message", error) from error

    def caught_up(self) -> bool:
        return False

    def lost(self, error: Error) -> None:
        raise NotImplementedError

    def send_tensors(
        self,
        head: Message,
        tensors: Sequence[Tensor],
        on_error: Callable[[Error], object],
        holds: Keys = (),
        after: Keys = (),
        more_coming: bool = False,
    ) -> None:
        """Send `(*head, tensors)`. If that proves impossible, now or later, tell `on_error`."""
        if (small := pack_small(tensors)) is not None:
            self.channel.send((*head, small), None, holds, after, more_coming)
            return
        packer = Packer(False)
        try:
            message = (*head, packer.tensors(tensors))
            self.channel.send(message, packer.body, holds, after, more_coming)
        except TooSlow:
            self.channel.send_slowly(lambda: _pack_patiently(head, tensors), on_error, holds)
        except Exception as error:
            on_error(errors.from_exception(error))

    def with_tensors(
        self,
        packed: Packed,
        body: Bytes | None,
        is_owner: bool,
        then: Callable[..., object],
        *context: Any,
    ) -> None:
        """Call `then(tensors, *context)`, before any later message is handled."""
        try:
            if (tensors := unpack_small(packed, is_owner)) is None:
                tensors = Unpacker(body, is_owner, False).tensors(packed)
        except TooSlow:
            unpacker = Unpacker(body, is_owner)
            self.digest(lambda: unpacker.tensors(packed), lambda t: then(t, *context))
        else:
            then(tensors, *context)

    def digest(self, slow: Callable[[], Any], then: Callable[[Any], object]) -> None:
        """The rest of a handler: `slow` on another thread, then `then` with what it returned."""

        def checked(step: Callable[..., Any], *args: Any) -> Any:
            try:
                return step(*args)
            except MALFORMED as error:
                raise malformed("message", error) from error

        self.channel.digest(lambda: checked(slow), lambda value: checked(then, value))

    def send_failure(self, request: int, exception: BaseException, after: Keys = ()) -> None:
        error = errors.from_exception(exception)
        if (cause := error.__cause__) is None or type(cause) is RemoteTraceback:
            story = str(cause or "")
        else:
            story = "".join(traceback.format_exception(cause)).rstrip()
        texts = [text[:_MAX_ERROR_CHARACTERS] for text in (str(error), story)]
        self.channel.send((FAILED, request, int(error.code), *texts), after=after)


def unpack_failure(message: Message) -> tuple[int, Error]:
    _, request, code, text, story = message
    error = errors.from_code(code, str(text))
    if story:
        error.__cause__ = RemoteTraceback(str(story))
    return request, error


def _pack_patiently(head: Message, tensors: Sequence[Tensor]) -> Bulk:
    packer = Packer()
    return Bulk.of((*head, packer.tensors(tensors)), packer.body)
