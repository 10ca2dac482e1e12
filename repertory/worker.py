"""The entry point of a worker that a runtime starts, on this machine or through Ray.

Its arguments are one of:

    SOCKET[,DESCRIPTOR_SOCKET] parent [MODULE ...]
    SOCKET,CREDENTIALS listener [MODULE ...]

Each socket, and the credentials file, is an inherited descriptor. People run `repertory worker`.
"""

from __future__ import annotations

import gc
import importlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from repertory.actors.remote.session import Session
from repertory.errors import Error, NotFoundError, UnavailableError
from repertory.mailbox.call import Call
from repertory.mailbox.wire_loop import BareLoop

if TYPE_CHECKING:
    import ssl


def import_modules(names: Sequence[str]) -> None:
    gc.freeze()  # Collections, which stall every call, then skip all that was imported.
    gc.enable()
    for name in names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise NotFoundError(f"Cannot import {name!r}: {error}") from error
    gc.freeze()


def serve_clients(listener: socket.socket, context: ssl.SSLContext, modules: Sequence[str]) -> None:
    """Serve until a signal ends the process."""
    import asyncio

    from repertory.actors.remote.server import serve
    from repertory.kernels.python_call import allow_modules

    allow_modules(modules)
    asyncio.run(serve(listener, context))


def _serve_parent(sock: socket.socket, descriptors: socket.socket | None = None) -> None:
    loop = BareLoop()
    Session(loop, sock, descriptors, is_for_parent=True).ended.when_settled(_exit)
    loop.run_forever()


def _exit(ended: Call[Error]) -> None:
    reason = ended.result()
    is_clean = isinstance(reason, UnavailableError)
    if not is_clean:
        print(f"repertory worker: {reason}", file=sys.stderr)
    os._exit(0 if is_clean else 1)  # A kernel may still be running, in code that exit would unload.


def main() -> None:
    _, inherited, role, *modules = sys.argv
    # A handler, unlike SIG_IGN, is not handed down to the programs that kernels start.
    signal.signal(signal.SIGINT, lambda *_: None)
    descriptors = [int(descriptor) for descriptor in inherited.split(",")]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    import_modules(modules)
    if role == "parent":
        _serve_parent(*[socket.socket(fileno=number) for number in descriptors])
    else:
        from repertory.mailbox.wire_tls import load_credentials

        listener, credentials = descriptors
        context = load_credentials(f"/dev/fd/{credentials}", server=True)
        os.close(credentials)
        serve_clients(socket.socket(fileno=listener), context, modules)
