"""Groups statements into nests, last first, so that each joins the first nest that reads it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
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
_NEIGHBOURS = 4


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
                self.statements = members
                self._sources = {view for member in members for view in member.operands}
                self._sources -= {member.target for member in members}
            statement = fitted
        self.statements.append(statement)
        self._sources.discard(statement.target)
        self._sources.update(view for view in statement.operands if not view.is_number)
        primitive = PRIMITIVES.get(statement.primitive)
        self._weight += max(1, min(primitive.cycles if primitive else 8, 20))
        return True

    def _is_full(self) -> bool:
        return self._weight >= _MAX_WEIGHT or len(self._sources) >= _MAX_VIEWS

    def patches_without(self, join: Join) -> list[Patch] | None:
        shape = self.statements[0].target.shape
        patches = self._patches or [Patch([0] * len(shape), shape, {})]
        for statement in self.statements:
            tables = statement.operands[: statement.primitive == "gather"]
            if statement.reduces or any(table.buffer is join.target.buffer for table in tables):
                return None
        sources = dict.fromkeys(view for s in self.statements for view in s.operands)
        return cut(
            patches, sources, join, min(_MAX_PATCHES, int(_MAX_PATCHED_WEIGHT / self._weight))
        )

    def read_pieces(self, join: Join, patches: list[Patch]) -> None:
        self._patches = patches
        self._pieces.update(join.reads())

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
    return not is_shift and second.target.buffer is not target.buffer


def fuse(block: list[Any], needed: Collection[Buffer], target: Target) -> None:
    """`needed` holds the buffers that are read after the block. Unread results are dropped."""
    slots: list[_Group | Item] = []  # The last comes first.
    users: defaultdict[Buffer, list[int]] = defaultdict(list)
    read: set[Buffer] = set(needed)
    moves: dict[Buffer, int] = {}  # A read that sank below its buffer's move would force a copy.
    made = {buffer for item in block for buffer in item.writes()}
    while block:
        breathe()
        item = block.pop()
        if not isinstance(item, Compound) and not item.may_fail and read.isdisjoint(item.writes()):
            continue
        if isinstance(item, Join):
            readers = set(users[item.target.buffer])
            floor = max(moves.get(buffer, -1) for buffer in item.reads())
            is_needed = item.target.buffer in needed or min(readers) <= floor
            if (
                is_needed
                or _pins_memory(item, made)
                or not _dissolve(item, [slots[number] for number in readers])
            ):
                block += item.copies()
                continue
            read.update(item.reads())
            for buffer in item.reads():
                users[buffer] = sorted({*users[buffer], *readers})
            continue
        if isinstance(item, Compound):
            _fuse_inside(item, target)
        if isinstance(item, Statement):
            floor = max(moves.get(buffer, -1) for buffer in item.reads())
            number = _place(item, slots, max([floor, *users[item.target.buffer][-1:]]))
        else:
            number = len(slots)
            slots.append(item)
        if isinstance(item, Move) and item.source.nbytes >= WORTH_SAVING:
            moves[item.source] = number
        read.update(item.reads())
        for buffer in item.buffers():
            bisect.insort(users[buffer], number)
    for number, slot in reversed(list(enumerate(slots))):
        if not isinstance(slot, _Group):
            block.append(slot)
            continue
        written = [statement.target.buffer for statement in slot.statements]
        stored = {b for b in written if b in needed or any(user != number for user in users[b])}
        block += slot.steps(stored, target)


def _fuse_inside(compound: Compound, target: Target) -> None:
    for block in compound.blocks:
        fuse(block, {compound.test, *compound.results}, target)


def _pins_memory(join: Join, made: Collection[Buffer]) -> bool:
    """Whether its pieces are parts of temporaries that are much larger than it is."""
    kept = {buffer for buffer in join.reads() if buffer in made}
    return sum(buffer.nbytes for buffer in kept) > 1.25 * join.target.buffer.nbytes


def _dissolve(join: Join, readers: Sequence[Any]) -> bool:
    """Have the groups read a join's pieces instead, if all of them can."""
    cuts = [slot.patches_without(join) if isinstance(slot, _Group) else None for slot in readers]
    if None in cuts:
        return False
    for group, patches in zip(readers, cuts, strict=True):
        group.read_pieces(join, patches)
    return True


def _place(statement: Statement, slots: list[Any], first_user: int) -> int:
    nearby = range(max(first_user + 1, len(slots) - _NEIGHBOURS), len(slots))
    for number in [first_user, *nearby] if first_user >= 0 else nearby:
        if isinstance(slots[number], _Group) and slots[number].admit(statement):
            return number
    slots.append(_Group())
    slots[-1].admit(statement)
    return len(slots) - 1
