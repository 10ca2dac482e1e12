"""An actor: private state, a FIFO mailbox, and handlers that never wait and never re-enter."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, TypeVar

from repertory.errors import InternalError
from repertory.mailbox.loop import Loop, logger

Handler = TypeVar("Handler", bound=Callable[[Any, Any], None])


class Recipient(Protocol):
    def tell(self, message: Any) -> None: ...


def handles(kind: type) -> Callable[[Handler], Handler]:
    """Mark a method as the handler of one type of message."""

    def mark(handler: Handler) -> Handler:
        handler.handles = kind  # type: ignore[attr-defined]
        return handler

    return mark


class Actor:
    """An actor has no task. Whoever finds it idle takes the turn, and empties the mailbox.

    If a handler raises, the message's `reply` fails with that error, and the actor carries on.
    """

    _handlers: ClassVar[dict[type, Callable[[Any, Any], None]]] = {}

    def __init_subclass__(cls) -> None:
        own = {m.handles: m for m in vars(cls).values() if callable(m) and hasattr(m, "handles")}
        cls._handlers = cls._handlers | own

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self._mailbox: collections.deque[Any] = collections.deque()
        self._in_turn = False

    def tell(self, message: Any) -> None:
        """Send from the loop's thread. This cannot be cancelled halfway, as it never awaits."""
        mailbox = self._mailbox
        mailbox.append(message)
        if self._in_turn:
            return
        try:
            self._in_turn = True
            while mailbox:
                message = mailbox.popleft()
                try:
                    handler: Callable[[Any, Any], None] = self._handlers.get(type(message), _refuse)
                    handler(self, message)
                except Exception as error:
                    self.on_failure(message, error)
        finally:
            self._in_turn = False
            if mailbox:  # Ctrl-C ended the turn early.
                self.loop.post(self._carry_on)

    def post(self, message: Any) -> None:
        """Send from any thread."""
        self.loop.post(self.tell, message)

    def on_failure(self, message: Any, error: Exception) -> None:
        if (reply := getattr(message, "reply", None)) is not None:
            reply.fail(error)
        else:
            logger.error("%r failed on a %s", self, type(message).__name__, exc_info=error)

    def _carry_on(self) -> None:
        if self._mailbox:
            self.tell(self._mailbox.pop())


def _refuse(actor: Actor, message: Any) -> None:
    raise InternalError(f"{type(actor).__name__} does not handle {type(message).__name__}")
