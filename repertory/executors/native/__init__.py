"""Replaces what it can of a specialised graph with vectorised machine code, through LLVM."""

from __future__ import annotations

from repertory.executors.native.replacing import compile_graph

__all__ = ["compile_graph"]
