"""Groups statements into nests, last first, so that each joins the first nest that reads it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from repertory.executors.native.joins import Patch, Patchwork, cut
from repertory.executors.native.nests import make_nests
from repertory.executors.native.primitives import PRIMITIVES
from repertory.executors.native.steps import Compound, Item, Join, Move, Statement, Step
from repertory.executors.native.target import Target
from repertory.executors.native.updates import WORTH_SAVING
from repertory.executors.native.views import Buffer, View
from repertory.mailbox.breathing import breathe

# LLVM's time grows faster than a function's length, and each view takes a register.
_MAX_WEIGHT = 160
_MAX_VIEWS = 24
_MAX_PATCHES = 27
_MAX_PATCHED_WEIGHT = 4 * _MAX_WEIGHT
_MAX_KEPT = 1.25  # The temporaries that a join's pieces may keep alive, against its own size.
_NEIGHBOURS = 4
_NARROW = 16  # Elements.
_WIDE = 40  # A row with fewer is quicker to copy than to cut.


def _reshaped(statement: Statement, shape: Sequence[int]) -> Statement | None:
    if statement.target.shape == shape:
        return statement
    views: list[Any] = [view.reshape(shape) for view in (*statement.operands, statement.target)]
    return None if None in views else statement.with_views(views[:-1], views[-1])


def _transposed_for(statement: Statement, sources: Collection[View]) -> Statement:
    """With its axes in the order of a view that reads its whole result transposed, if any does."""
    target = statement.target
    for view in () if statement.reduces or target in sources else sources:
        if view.buffer is target.buffer and view.transpose(order := view.memory_order) == target:
            operands = [operand.untranspose(order) for operand in statement.operands]
            return statement.with_views(operands, view)
    return statement


def _reduced_axes(statement: Statement) -> list[bool]:
    return [stride == 0 for stride in statement.target.strides]


class _Group:
    def __init__(self) -> None:
        self.statements: list[Statement] = []  # The last comes first.
        self._sources: set[View] = set()
        self._weight = 0.0
        self._patches: list[Patch] = []
        self._pieces: set[Buffer] = set()  # What the patches read in place of joins.

    def admit(self, statement: Statement) -> bool:
        """Put a statement in front, if each of its results is used only where it is computed."""
        if self.statements:
            shape = self.statements[0].target.shape
            if statement.target.size != self.statements[0].target.size or self._is_full():
                return False
            if self._patches and (statement.reduces or statement.target.buffer in self._pieces):
                return False
            members: list[Any] = self.statements
            statement = _transposed_for(statement, self._sources)
            if (fitted := _reshaped(statement, shape)) is None:
                if self._patches:
                    return False
                fitted = statement
                members = [_reshaped(member, statement.target.shape) for member in members]
            if None in members or not all(_can_precede(fitted, member) for member in members):
                return False
            if members is not self.statements:
                self._replace_statements(members)
            statement = fitted
        self.statements.append(statement)
        self._sources.discard(statement.target)
        self._sources.update(view for view in statement.operands if not view.is_number)
        primitive = PRIMITIVES.get(statement.primitive)
        self._weight += max(1, min(primitive.cycles if primitive else 8, 20))
        return True

    def _is_full(self) -> bool:
        return self._weight >= _MAX_WEIGHT or len(self._sources) >= _MAX_VIEWS

    def patches_without(self, join: Join, most: int) -> list[Patch] | None:
        shape = self.statements[0].target.shape
        if not shape:
            return None
        patches = self._patches or [Patch([0] * len(shape), shape, {})]
        for statement in self.statements:
            tables = statement.operands[: statement.primitive == "gather"]
            if statement.reduces or any(table.buffer is join.target.buffer for table in tables):
                return None
        sources = dict.fromkeys(view for s in self.statements for view in s.operands)
        most = min(most, int(_MAX_PATCHED_WEIGHT / self._weight))
        finer = cut(patches, sources, join, most)
        widest = max((patch.shape[-1] for patch in finer or ()), default=0)
        return finer if widest >= min(shape[-1], _WIDE) else None

    def read_pieces(self, join: Join, patches: list[Patch]) -> None:
        if len(patches) > 1:
            self._patches = patches
            self._pieces.update(join.reads())
        else:
            self._replace_statements([*map(patches[0].restrict, self.statements)])

    def _replace_statements(self, statements: list[Statement]) -> None:
        self.statements = statements
        self._sources = {view for statement in statements for view in statement.operands}
        self._sources -= {statement.target for statement in statements}

    def steps(self, stored: Collection[Buffer], target: Target) -> Sequence[Step]:
        if self._patches:
            return [Patchwork(self.statements[::-1], self._patches, stored, target)]
        return make_nests(self.statements[::-1], stored, target)


def _can_precede(first: Statement, second: Statement) -> bool:
    target = first.target
    if first.reduces and second.reduces and _reduced_axes(first) != _reduced_axes(second):
        return False
    for position, view in enumerate(second.operands):
        is_table = position == 0 and second.primitive == "gather"
        if view.buffer is target.buffer and (view != target or first.reduces or is_table):
            return False
    is_shift = any(b is target.buffer for a in second.accesses for b, _ in a.view.shifts)
    return not is_shift and (
        second.target.buffer is not target.buffer or _are_beside(first, second)
    )


def _are_beside(first: Statement, second: Statement) -> bool:
    """Whether they write neighbouring columns of one buffer, as the pieces of a narrow join do."""
    one, other = first.target, second.target
    distance = abs(one.offset - other.offset)
    is_near = 0 < distance < min(max(one.strides, default=0), _NARROW)
    return is_near and one._replace(offset=other.offset) == other


def fuse(block: list[Any], needed: Collection[Buffer], target: Target) -> None:
    """`needed` holds the buffers that are read after the block. Unread results are dropped."""
    slots = _Slots(block, needed)
    while block:
        breathe()
        item = block.pop()
        if isinstance(item, Compound):
            for inner in item.blocks:
                fuse(inner, {item.test, *item.results}, target)
        elif not item.may_fail and slots.read.isdisjoint(item.writes()):
            continue
        if not isinstance(item, Join):
            slots.add(item)
        elif not slots.dissolve(item):
            block += item.copies()
    block += slots.in_order(target)


class _Slots:
    """Groups and other items, numbered from the last."""

    def __init__(self, block: Sequence[Item], needed: Collection[Buffer]) -> None:
        self.read = set(needed)
        self._needed = needed
        self._makers = {buffer: item for item in block for buffer in item.writes()}
        self._slots: list[Any] = []
        self._users: defaultdict[Buffer, list[int]] = defaultdict(list)
        self._moves: dict[Buffer, int] = {}  # A read that sank below one would force a copy.

    def add(self, item: Item) -> None:
        number = self._place(item) if isinstance(item, Statement) else self._append(item)
        if isinstance(item, Move) and item.source.nbytes >= WORTH_SAVING:
            self._moves[item.source] = number
        self.read.update(item.reads())
        for buffer in item.buffers():
            bisect.insort(self._users[buffer], number)

    def _append(self, slot: _Group | Item) -> int:
        self._slots.append(slot)
        return len(self._slots) - 1

    def _floor(self, item: Item) -> int:
        return max(self._moves.get(buffer, -1) for buffer in item.reads())

    def _place(self, statement: Statement) -> int:
        first = max([-1, *self._users[statement.target.buffer][-1:]])
        if first < (floor := self._floor(statement)) and not self._updates(statement, first):
            first = floor
        nearby = range(max(first + 1, len(self._slots) - _NEIGHBOURS), len(self._slots))
        for number in [first, *nearby] if first >= 0 else nearby:
            if isinstance(slot := self._slots[number], _Group) and slot.admit(statement):
                return number
        group = _Group()
        group.admit(statement)
        return self._append(group)

    def _updates(self, statement: Statement, user: int) -> bool:
        """Whether it reads of moved buffers just what the user overwrites, as in `x[1:] += y`."""
        if user < 0 or not isinstance(group := self._slots[user], _Group):
            return False
        written = {member.target for member in group.statements}
        return all(
            view._replace(buffer=self._slots[self._moves[view.buffer]].target) in written
            for view in statement.operands
            if view.buffer in self._moves
        )

    def dissolve(self, join: Join) -> bool:
        """Have a join's readers read its pieces instead, if all of them can and it pays."""
        joined, readers = join.target.buffer, set(self._users[join.target.buffer])
        groups = [self._slots[number] for number in readers]
        if joined in self._needed or not all(isinstance(group, _Group) for group in groups):
            return False
        kept = sum(buffer.nbytes for buffer in set(join.reads()) if buffer in self._makers)
        if kept > _MAX_KEPT * joined.nbytes or min(readers) <= self._floor(join):
            return False
        # A piece that is computed just for this join costs nothing to write in its place.
        own = [x.buffer for _, x in join.pieces if x.is_whole and not self._users[x.buffer]]
        most = 1 if any(isinstance(self._makers.get(b), Statement) for b in own) else _MAX_PATCHES
        cuts = [group.patches_without(join, most) for group in groups]
        if None in cuts:
            return False
        for group, patches in zip(groups, cuts, strict=True):
            group.read_pieces(join, patches)
        self.read.update(join.reads())
        for buffer in join.reads():
            self._users[buffer] = sorted({*self._users[buffer], *readers})
        return True

    def in_order(self, target: Target) -> Iterator[Item]:
        for number, slot in reversed(list(enumerate(self._slots))):
            if not isinstance(slot, _Group):
                yield slot
                continue
            written = [statement.target.buffer for statement in slot.statements]
            stored = {b for b in written if b in self._needed or {*self._users[b]} != {number}}
            yield from slot.steps(stored, target)
