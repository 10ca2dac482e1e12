"""`repertory keygen`: write the credentials file of a cluster."""

from __future__ import annotations

import argparse
from typing import Any


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "keygen",
        help="write a credentials file for a cluster",
        description="Write a new credentials file, with mode 0600. Whoever holds a copy can run "
        "functions on the workers that were started with it.",
    )
    parser.add_argument("file", help="where to write it; an existing file is never overwritten")
    parser.set_defaults(handler=_keygen)


def _keygen(args: argparse.Namespace) -> None:
    from repertory.mailbox.wire_tls import generate_credentials, write_credentials

    write_credentials(args.file, generate_credentials())
    print(
        f"Wrote {args.file}. Give it to each worker (--credentials) and each client "
        "(open_runtime's credentials=), and to nobody else."
    )
