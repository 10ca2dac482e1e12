"""Replaces what it can of a specialised graph with vectorised machine code, through LLVM."""

from __future__ import annotations

from repertory.executors.native.preloading import preload_llvm

preload_llvm()

from repertory.executors.native import pool, recycling  # noqa: E402
from repertory.executors.native.replacing import compile_graph  # noqa: E402

__all__ = ["compile_graph", "rest"]


def rest() -> None:
    """End the idle native threads, and free recycled memory, now rather than in a second."""
    pool.dismiss_helpers()
    recycling.empty()
