"""Where the tensors that cross devices in one call meet their receivers."""

from __future__ import annotations

import collections
import re
from typing import Any, NamedTuple

from repertory import device_names
from repertory.errors import CancelledError, Error, InvalidArgumentError
from repertory.mailbox.call import Call
from repertory.mailbox.cancellation import CancellationManager


class Key(NamedTuple):
    """An incarnation is a random number that is new each time a device is created."""

    source: str
    incarnation: int
    destination: str
    name: str
    frame: str = "0:0"

    def __str__(self) -> str:
        return f"{self.source};{self.incarnation:016x};{self.destination};{self.name};{self.frame}"

    @classmethod
    def parse(cls, text: str) -> Key:
        parts = text.split(";")
        try:
            if len(parts) != 5 or not all(parts) or not re.fullmatch("[0-9a-f]{1,16}", parts[1]):
                raise InvalidArgumentError("it needs five parts")
            device_names.parse_full(parts[0])
            device_names.parse_full(parts[2])
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"Invalid rendezvous key {text!r}: {error}") from None
        return cls(parts[0], int(parts[1], 16), parts[2], parts[3], parts[4])


class Rendezvous:
    """Each key is a FIFO queue, of values or of receivers. Sending never waits."""

    def __init__(self) -> None:
        self._values: dict[Key, collections.deque[Any]] = {}
        self._receivers: dict[Key, collections.deque[Call[Any]]] = {}
        self._error: Error | None = None

    @property
    def is_empty(self) -> bool:
        return not self._values and not self._receivers

    def send(self, key: Key, value: Any) -> None:
        if self._error is not None:
            raise self._error
        while key in self._receivers:
            if _pop(self._receivers, key).settle(value):
                return
        self._values.setdefault(key, collections.deque()).append(value)

    def receive(
        self, key: Key, reply: Call[Any], cancellation: CancellationManager | None = None
    ) -> None:
        """Settle `reply` with the next value. A receive that is cancelled consumes nothing."""
        if self._error is not None:
            reply.fail(self._error)
        elif key in self._values:
            if reply.settle(self._values[key][0]):
                _pop(self._values, key)
        else:
            self._receivers.setdefault(key, collections.deque()).append(reply)
            if cancellation is not None:
                token = cancellation.get_cancellation_token()
                reply.when_settled(lambda _: cancellation.deregister(token))
                if not cancellation.register(token, lambda: _give_up(reply)):
                    _give_up(reply)

    def abort(self, error: Error) -> None:
        """Fail every receiver, now and later, with the first such error."""
        self._error = self._error or error
        waiting = [reply for queue in self._receivers.values() for reply in queue]
        self._values.clear()
        self._receivers.clear()
        for reply in waiting:
            reply.fail(self._error)


def _give_up(reply: Call[Any]) -> None:
    reply.fail(CancelledError("RecvAsync is cancelled."))


def _pop(queues: dict[Key, collections.deque[Any]], key: Key) -> Any:
    first = queues[key].popleft()
    if not queues[key]:
        del queues[key]
    return first
