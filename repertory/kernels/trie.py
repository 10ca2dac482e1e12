"""A sparse array that is never changed: setting a slot copies only the path to it.

A node is a list of `WIDTH` children, or None if nothing below it is set. Old versions stay valid
and share their nodes with new ones, so threads need no lock.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

BITS = 5
WIDTH = 1 << BITS
_MASK = WIDTH - 1


class Trie(NamedTuple):
    root: Any = None
    shift: int = 0  # How far to shift an index right to get its slot in the root.

    @classmethod
    def of(cls, items: Sequence[Any]) -> Trie:
        nodes, shift = list(items), -BITS
        while shift < 0 or len(nodes) > 1:
            nodes += [None] * (-len(nodes) % WIDTH)
            nodes = [nodes[start : start + WIDTH] for start in range(0, len(nodes), WIDTH)]
            shift += BITS
        return cls(nodes[0] if nodes else None, shift)

    def get(self, index: int) -> Any:
        node, shift = self
        if index >> shift > _MASK:
            return None
        while shift >= 0 and node is not None:
            node = node[index >> shift & _MASK]
            shift -= BITS
        return node

    def set(self, index: int, item: Any) -> Trie:
        root, shift = self
        while index >> shift > _MASK:
            root, shift = _parent(root), shift + BITS
        root = node = root[:] if root else [None] * WIDTH
        for level in range(shift, 0, -BITS):
            slot = index >> level & _MASK
            child = node[slot]
            node[slot] = child = child[:] if child else [None] * WIDTH
            node = child
        node[index & _MASK] = item
        return Trie(root, shift)

    def entries(self) -> Iterator[tuple[int, Any]]:
        """Each index that is set, with its item, in order."""
        return _entries(self.root, self.shift, 0) if self.root else iter(())

    def merge(self, other: Trie, combine: Callable[[Any, Any], Any]) -> Trie:
        """`combine` decides where both are set. It takes time only for the nodes that both have."""
        first, second = self.root, other.root
        for _ in range(self.shift, other.shift, BITS):
            first = _parent(first)
        for _ in range(other.shift, self.shift, BITS):
            second = _parent(second)
        shift = max(self.shift, other.shift)
        return Trie(_merge([first], [second], shift + BITS, combine)[0], shift)


def _parent(node: Any) -> Any:
    return node and [node, *[None] * _MASK]


def _entries(node: list[Any], shift: int, start: int) -> Iterator[tuple[int, Any]]:
    for slot, child in enumerate(node):
        if child is None:
            continue
        if shift:
            yield from _entries(child, shift - BITS, start + (slot << shift))
        else:
            yield start + slot, child


def _merge(first: Any, second: Any, shift: int, combine: Callable[[Any, Any], Any]) -> list[Any]:
    merged: list[Any] = first[:]
    for slot, theirs in enumerate(second):
        if theirs is None:
            continue
        if (mine := merged[slot]) is None:
            merged[slot] = theirs
        elif shift:
            merged[slot] = _merge(mine, theirs, shift - BITS, combine)
        else:
            merged[slot] = combine(mine, theirs)
    return merged
