"""`repertory worker`: serve a device to the clients that hold a cluster's credentials."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "worker",
        help="run functions for clients on other machines",
        description="Listen for runtimes that were opened with cluster=. Every connection is "
        "mutual TLS. Each client gets a device of its own, which is freed when it goes.",
    )
    parser.add_argument(
        "--listen", required=True, metavar="HOST:PORT", help="port 0 picks a free one"
    )
    parser.add_argument(
        "--credentials", required=True, metavar="FILE", help="from `repertory keygen`"
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module to import, whose @kernel functions clients may call; may be repeated",
    )
    parser.set_defaults(handler=_serve)


def _serve(args: argparse.Namespace) -> None:
    from repertory.actors.remote.options import require_modules
    from repertory.actors.remote.server import listen
    from repertory.mailbox.wire_tls import format_address, load_credentials
    from repertory.worker import import_modules, serve_clients

    require_modules("--allow", args.allow)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("repertory").setLevel(logging.INFO)
    context = load_credentials(args.credentials, server=True)
    if args.allow:
        sys.path.append(os.getcwd())  # Last, so that no file here can stand in for a library.
    import_modules(args.allow)
    with listen(args.listen) as listener:
        print(f"Listening on {format_address(*listener.getsockname()[:2])}", flush=True)
        serve_clients(listener, context, args.allow)
