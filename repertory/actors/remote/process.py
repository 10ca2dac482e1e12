"""Watching a worker process on this machine, and saying what became of it."""

from __future__ import annotations

import functools
import signal
import socket

import anyio

from repertory.actors.remote.child import Child, Launch
from repertory.actors.remote.connection import Connection
from repertory.actors.remote.link import Connector
from repertory.actors.remote.options import WorkerOptions
from repertory.errors import Error
from repertory.mailbox.loop import Loop
from repertory.mailbox.wire_socket import HangUp

_SECONDS_TO_EXIT = 2.0  # From closing its socket. On a busy machine, dying takes a while.


class ProcessConnector(Connector):
    """Each connection is to a new process."""

    can_kill = True

    def __init__(
        self, loop: Loop, options: WorkerOptions, siblings: int, first: Launch | None = None
    ) -> None:
        self.timeout = options.start_timeout
        self._start = functools.partial(Launch, loop, options, siblings)
        self._options = options
        self._launch = first

    @property
    def _child(self) -> Child | None:
        return None if self._launch is None else self._launch.child

    async def open(self, *, is_first: bool) -> tuple[socket.socket, socket.socket | None]:
        self._launch = self._launch or self._start()
        self.path = self._launch.child.path
        sock, *others = self._launch.sockets
        return sock, others[0] if others else None

    async def watch(self, connection: Connection) -> None:
        """A worker that is only busy is left alone, even if its kernel never lets go of the GIL."""
        child, stopped = self._child, 0.0
        assert child is not None
        interval, timeout = self._options.heartbeat_interval, self._options.heartbeat_timeout
        while not connection.ended.done():
            with anyio.move_on_after(interval):
                await connection.ended
            stopped = stopped + interval if child.is_stopped() else 0.0
            if stopped >= timeout:
                connection.channel.fail(Error(f"It had been stopped for {timeout:g} seconds"))
            elif child.process.poll() is not None:  # Some child of its own has the socket.
                connection.channel.fail(HangUp("It ended"))

    async def finish(self, error: Error) -> str:
        child = self._child
        has_ended = child is not None and await child.wait(
            _SECONDS_TO_EXIT if isinstance(error, HangUp) else 0
        )
        tail = await self._reap()
        if child is None:
            return str(error)
        fate = _describe(child.process.returncode) if has_ended else f"was killed. {error}"
        story = f"the worker process (pid {child.process.pid}) {fate}."
        return f"{story}\nThe end of its stderr:\n{tail}" if tail else story

    async def close(self, grace: float) -> None:
        """A worker ends by itself when its socket closes, once its kernel has returned."""
        try:
            if self._child is not None:
                await self._child.wait(grace, unless_stopped=True)
        finally:
            await self._reap()

    async def _reap(self) -> str:
        """Return the end of its stderr."""
        tail = "" if self._launch is None else await self._launch.reap()
        self._launch = None
        return tail


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by signal {-status} ({names.get(-status, 'unnamed')})"
