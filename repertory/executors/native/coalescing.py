"""Removes moves by making their two buffers one. This is what lets a loop update in place."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from repertory.executors.native.steps import Compound, Move, Step
from repertory.executors.native.views import Buffer


def coalesce(block: list[Any], outside: Collection[Buffer]) -> None:
    """Set `Buffer.home`. The buffers in `outside` hold values before the block or after it."""
    for item in block:
        if isinstance(item, Compound):
            for inner in item.blocks:
                coalesce(inner, {item.test, *item.results})
    uses = _Uses(block, outside)
    for position, item in enumerate(block):
        if isinstance(item, Move):
            uses.remove_move(position, item.source.home, item.target.home)
    block[:] = [i for i in block if not isinstance(i, Move) or i.source.home is not i.target.home]


class _Uses:
    def __init__(self, block: list[Any], outside: Collection[Buffer]) -> None:
        self._block = block
        self._uses: defaultdict[Buffer, list[int]] = defaultdict(list)
        self._writes: defaultdict[Buffer, list[int]] = defaultdict(list)
        for position, item in enumerate(block):
            for buffer in {buffer.home for buffer in item.buffers()}:
                self._uses[buffer].append(position)
            for buffer in {buffer.home for buffer in item.writes()}:
                self._writes[buffer].append(position)
        self._local = {buffer for buffer, at in self._writes.items() if at}
        self._local -= {buffer.home for buffer in outside}

    def remove_move(self, position: int, source: Buffer, target: Buffer) -> None:
        if source is target:
            return
        if target in self._local and self._can_continue_in(source, target, position):
            self._merge(target, source, position)
        elif source in self._local and self._can_start_in(target, source, position):
            self._merge(source, target, position)

    def _can_continue_in(self, source: Buffer, target: Buffer, position: int) -> bool:
        """Whether the source's value is dead for as long as the target lives."""
        uses = self._uses[source]
        if (following := bisect.bisect_right(uses, position)) == len(uses):
            return source in self._local
        next_use = self._block[uses[following]]
        if following == len(uses) - 1 and source in self._local:  # As in `x[1:] += y`.
            is_untouched = not any(position < at < uses[-1] for at in self._writes[target])
            if is_untouched and uses[-1] in self._writes[target]:
                return self._is_in_place(uses[-1], source, target)
        if not isinstance(next_use, Move) or next_use.target.home is not source:
            return False
        is_moved_back = next_use.source.home is target and following == len(uses) - 1
        is_settled = self._writes[target][-1] < uses[following]
        return (is_moved_back and is_settled) or self._uses[target][-1] < uses[following]

    def _can_start_in(self, target: Buffer, source: Buffer, position: int) -> bool:
        """Whether the target's old value is dead once the source is first written."""
        first, last = self._uses[source][0], self._uses[source][-1]
        if self._writes[source][-1] > position:
            return False
        if any(position < write <= last for write in self._writes[target]):
            return False
        between = [use for use in self._uses[target] if first <= use < position]
        return not between or (between == [first] and self._is_in_place(first, target, source))

    def _is_in_place(self, position: int, old: Buffer, new: Buffer) -> bool:
        step = self._block[position]
        if not isinstance(step, Step) or position in self._writes[old]:
            return False
        sources = [buffer for buffer in step.reads() if buffer.home is old]
        targets = [buffer for buffer in step.writes() if buffer.home is new]
        return all(step.may_overwrite(source, target) for source in sources for target in targets)

    def _merge(self, lost: Buffer, kept: Buffer, move: int) -> None:
        lost.merge_into(kept)
        for table in (self._uses, self._writes):
            table[kept] = sorted({*table[kept], *table.pop(lost)})
        self._writes[kept].remove(move)
