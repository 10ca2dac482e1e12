"""The router's handles: who holds each, and which items stand behind it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from repertory.actors.directory import Member
from repertory.actors.handles import Handle, Key
from repertory.actors.messages import FreeItem
from repertory.errors import NotFoundError
from repertory.graph.library import FunctionLibrary
from repertory.mailbox.call import Call


class Part(NamedTuple):
    """An item on one device. A multi-device function has several, each with its own positions."""

    member: Member
    item: int
    library: FunctionLibrary
    argument_positions: Sequence[int] = ()
    result_positions: Sequence[int] = ()


class Entry:
    """Callers count it. Functions that call it from afar hold it, for as long as they are counted.

    A hold is charged to the root of the whole call, which makes cycles of holds impossible.
    """

    def __init__(self, handle: Handle, created: Call[None]) -> None:
        self.handle = handle
        self.created = created
        self.parts: list[Part] = []
        self.is_multi_device = False
        self.count = 0
        self.holders = 0
        self.root_runs = 0
        self.holds: dict[Key, Entry] = {}


class HandleTable:
    def __init__(self) -> None:
        self.numbers = itertools.count()
        self.by_key: dict[Key, Entry] = {}
        self._counted: dict[Handle, Entry] = {}

    def __len__(self) -> int:
        return len(self.by_key)

    def add(self, key: Key, created: Call[None]) -> Entry:
        entry = self.by_key[key] = Entry(Handle(next(self.numbers), key), created)
        return entry

    def find(self, handle: Handle) -> Entry:
        if (entry := self._counted.get(handle)) is None:
            raise handle_not_found(handle)
        return entry

    def count_up(self, entry: Entry) -> None:
        entry.count += 1
        self._counted[entry.handle] = entry

    def count_down(self, entry: Entry) -> None:
        entry.count -= 1
        if not entry.count:
            del self._counted[entry.handle]
            self.collect(entry)

    def hold(self, root: Entry, entry: Entry) -> None:
        if entry is not root and root.holds.get(entry.handle.key) is not entry:
            root.holds[entry.handle.key] = entry
            entry.holders += 1

    def forget_key(self, entry: Entry) -> None:
        if self.by_key.get(entry.handle.key) is entry:
            del self.by_key[entry.handle.key]

    def collect(self, entry: Entry) -> None:
        """Free whatever is no longer needed. Runs that were accepted keep their items."""
        if entry.count:
            return
        if not entry.holders:
            self.forget_key(entry)
        if entry.root_runs:
            return
        holds, entry.holds = entry.holds, {}
        for held in holds.values():
            held.holders -= 1
            self.collect(held)
        if not entry.holders and entry.created.done():
            parts, entry.parts = entry.parts, []
            for part in parts:
                part.member.endpoint.tell(FreeItem(part.item))

    def clear(self) -> None:
        self.by_key.clear()
        self._counted.clear()


def handle_not_found(handle: Handle) -> NotFoundError:
    return NotFoundError(
        f"Handle: {handle.id} not found. It was for {handle.key.function!r}, and has been released "
        "or belongs to another runtime."
    )
