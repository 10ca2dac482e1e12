"""Reaching a worker that listens on a port."""

from __future__ import annotations

import socket
import ssl

import anyio

from repertory.actors.remote.link import Connector
from repertory.actors.remote.options import WorkerOptions
from repertory.errors import Error
from repertory.mailbox import wire_tls

_SECONDS_BETWEEN_KNOCKS = 0.05


class TcpConnector(Connector):
    def __init__(self, address: str, context: ssl.SSLContext, options: WorkerOptions) -> None:
        self.address = address
        self.timeout = options.connect_timeout
        self.heartbeat = (options.heartbeat_interval, options.heartbeat_timeout)
        self._context = context
        self._was_refused = False

    async def open(self, *, is_first: bool) -> tuple[socket.socket, socket.socket | None]:
        while True:
            try:
                secured = await wire_tls.connect(self.address, self._context)
            except ConnectionRefusedError:
                if not is_first:
                    raise
                # The workers of a new cluster may be starting at the same time as its client.
                self._was_refused = True
                await anyio.sleep(_SECONDS_BETWEEN_KNOCKS)
            else:
                self._was_refused = False
                return secured, None

    async def finish(self, error: Error) -> str:
        hint = " It refuses connections: is `repertory worker` running there?" * self._was_refused
        return f"the worker at {self.address}. {error}.{hint}"
