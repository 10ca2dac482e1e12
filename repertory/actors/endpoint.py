"""What the router needs of a device, wherever it is."""

from __future__ import annotations

import collections
import os
from typing import Any

from repertory.actors import messages
from repertory.graph.variables import Cell
from repertory.mailbox.actor import Actor
from repertory.mailbox.loop import Loop

LIVE = "live"
CLOSED = "closed"


def new_incarnation() -> int:
    return int.from_bytes(os.urandom(8)) or 1


class Endpoint(Actor):
    """It handles CreateItem, BuildItem, RunItem, FreeItem and PlaceVariable."""

    def __init__(self, loop: Loop, name: str) -> None:
        super().__init__(loop)
        self.name = name
        self.state = LIVE
        """Pools pass over an endpoint in any other state, such as "restarting"."""
        self.pid: int | None = os.getpid()
        self.restarts = 0
        self.incarnation = new_incarnation()
        self.completed = 0
        self.latencies: collections.deque[float] = collections.deque(maxlen=1024)

    def express(self, router: Any, entry: Any) -> Any:
        """What takes small calls of a handle past the router's mailbox, if anything does."""
        return None

    def holds(self, cell: Cell) -> bool:
        """False if a variable that was placed here has been lost."""
        return True

    async def close(self, grace: float) -> None:
        """Let go of everything, in about `grace` seconds at most. Every call is already settled."""
        self.state = CLOSED

    def on_failure(self, message: Any, error: Exception) -> None:
        if hasattr(message, "reply"):
            messages.fail(message, error)
        else:
            super().on_failure(message, error)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} {self.state}>"
