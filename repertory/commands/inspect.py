"""`repertory inspect`: a model's signatures, and whatever keeps one from running."""

from __future__ import annotations

import argparse
from typing import Any

from repertory.commands._models import add_model_arguments, load_signatures


def add_parser(subparsers: Any) -> None:
    summary = "print a TensorFlow model's signatures, dtypes, shapes and unsupported ops"
    parser = subparsers.add_parser("inspect", help=summary, description=summary)
    add_model_arguments(parser)
    parser.set_defaults(handler=inspect)


def inspect(arguments: argparse.Namespace) -> None:
    sections = []
    for name, signature in load_signatures(arguments).items():
        lines = [f"signature {_printable(name)}"]
        width = max(map(len, [*signature.inputs, *signature.outputs]), default=0)
        for role, tensors in (("input ", signature.inputs), ("output", signature.outputs)):
            for key, spec in tensors.items():
                is_optional = tensors is signature.inputs and key in signature.defaults
                lines.append(
                    f"  {role}  {_printable(key):{width}}  {spec}" + " optional" * is_optional
                )
        if signature.unsupported_ops:
            lines.append(f"  unsupported ops: {_printable(', '.join(signature.unsupported_ops))}")
        elif signature.problem:
            lines.append(f"  {_printable(signature.problem.message)}")
        sections.append("\n".join(lines))
    print("\n\n".join(sections) or "The model has no signatures. Export it with signatures=.")


def _printable(text: str) -> str:
    """Names come from the file, and must not steer the terminal."""
    return text if text.isprintable() else repr(text)
