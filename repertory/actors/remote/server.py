"""A worker that listens on a port. Each client gets a device of its own."""

from __future__ import annotations

import functools
import socket
import ssl

import anyio

from repertory.actors.remote.session import Session
from repertory.errors import Error, UnavailableError
from repertory.mailbox import wire_tls
from repertory.mailbox.call import Call
from repertory.mailbox.loop import Task, current_loop, logger
from repertory.mailbox.wire_watch import close_in_forks

GREETING_SECONDS = 10.0
MAX_STRANGERS = 256


def listen(address: str) -> socket.socket:
    host, port = wire_tls.parse_address(address)
    try:
        family, _, _, _, local = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(local, family=family, backlog=MAX_STRANGERS)
    except OSError as error:
        raise UnavailableError(f"Cannot listen on {address}: {error.strerror}") from None


async def serve(listener: socket.socket, context: ssl.SSLContext) -> None:
    """Serve until cancelled.

    A *stranger* has yet to prove its credentials. The oldest makes way for a new one, so those that
    never speak cannot keep a client out.
    """
    loop = current_loop()
    strangers: dict[socket.socket, Task] = {}
    sessions: set[Session] = set()

    def forget(session: Session, peer: str, ended: Call[Error]) -> None:
        sessions.discard(session)
        logger.info("The client at %s has gone: %s", peer, ended.result())

    async def greet(plain: socket.socket, peer: str) -> None:
        try:
            with anyio.fail_after(GREETING_SECONDS):
                secured = await wire_tls.secure(plain, context)
        except (Error, OSError) as error:
            logger.info("Refused a connection from %s: %s", peer, str(error) or "it said nothing")
            return
        finally:
            strangers.pop(plain, None)
        session = Session(loop, secured, None, lambda: len(sessions) == 1)
        sessions.add(session)
        session.ended.when_settled(functools.partial(forget, session, peer))
        logger.info("Serving a client at %s", peer)
        with anyio.move_on_after(GREETING_SECONDS):
            await session.ended
        if not session.is_greeted:
            session.channel.fail(UnavailableError("It never said hello"))

    close_in_forks(listener).setblocking(False)
    try:
        while True:
            await anyio.wait_readable(listener)
            try:
                plain, (host, port, *_) = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:  # Out of descriptors, until some connection ends.
                logger.warning("Cannot accept a connection: %s", error)
                await anyio.sleep(0.1)
                continue
            if len(strangers) >= MAX_STRANGERS:
                strangers.pop(next(iter(strangers))).cancel()
            strangers[plain] = loop.spawn(greet, plain, wire_tls.format_address(host, port))
    finally:
        for task in strangers.values():
            task.cancel()
        for session in list(sessions):
            session.channel.fail(UnavailableError("The worker is stopping"))
