"""Reorders reads so that a tensor with one part changed need not be copied.

An update is a move to a new buffer, and a write to part of that. The move vanishes only if nothing
reads the old buffer after it, as `a[j]` is read in `a[i], a[j] = a[j], a[i]`.
"""

from __future__ import annotations

from typing import Any

from repertory.executors.native.steps import Compound, Move, Statement
from repertory.executors.native.views import Buffer, View, whole

WORTH_SAVING = 256  # Bytes.


def read_before_updates(block: list[Any]) -> None:
    """Copy out the small parts of a buffer that are read after it has moved, before it moves."""
    moved_at: dict[Buffer, int] = {}
    written_at: dict[Buffer, int] = {}
    copies: dict[int, list[Statement]] = {}

    def saved(view: View) -> View:
        position = moved_at.get(view.buffer)
        part = _without_repeats(view)
        if position is None or 2 * part.size > view.buffer.size:
            return view
        if any(written_at.get(index, -1) > position for index, _ in view.shifts):
            return view
        copy = whole(Buffer(view.dtype, part.size), part.shape)
        copies.setdefault(position, []).append(Statement("Cast", [part], copy))
        return copy.broadcast(view.shape)

    for position, item in enumerate(block):
        if isinstance(item, Compound):
            for inner in item.blocks:
                read_before_updates(inner)
        elif isinstance(item, Move) and item.source.nbytes >= WORTH_SAVING:
            moved_at.setdefault(item.source, position)
        elif isinstance(item, Statement) and moved_at and item.primitive != "gather":
            block[position] = item.with_views([*map(saved, item.operands)], item.target)
        for buffer in item.writes():
            written_at[buffer] = position
            moved_at.pop(buffer, None)
    block[:] = [each for at, item in enumerate(block) for each in (*copies.get(at, ()), item)]


def _without_repeats(view: View) -> View:
    shape = [size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)]
    return view.restrided(shape, view.strides)
