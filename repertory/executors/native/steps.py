"""The parts of a native program: steps over buffers, and the loops and branches that hold them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from repertory.executors.native.ir import Code, Index, Register
from repertory.executors.native.views import Buffer, View, whole


class Access(NamedTuple):
    view: View
    writes: bool = False
    by_rows: bool = False
    """Row `i` of the step touches only the i-th of `extent` equal parts of the view's buffer."""


class Span(NamedTuple):
    """One call of a step: rows from `begin` up to `end`, which may be Python ints."""

    pointers: Sequence[Register]  # For each access, to the view's first element.
    begin: Index
    end: Index
    block: int  # `begin` is a multiple of this. The span has this many rows, unless it is the last.
    scratch: Register  # This thread's own, aligned to 64 bytes.
    fault: Register  # Store a true bool here to have the interpreter raise the error.
    upcoming: Sequence[tuple[Register, float]] = ()
    """Memory that it may prefetch for other steps as it goes: where, and the bytes for each row."""
    streamed: Collection[Buffer] = ()
    """The homes that it may write past the cache. They are aligned to 64 bytes."""


class Item:
    accesses: Sequence[Access]
    may_fail = False

    def reads(self) -> Iterator[Buffer]:
        for access in self.accesses:
            if not access.writes:
                yield access.view.buffer
            yield from (buffer for buffer, _ in access.view.shifts)

    def writes(self) -> Iterator[Buffer]:
        return (access.view.buffer for access in self.accesses if access.writes)

    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.reads(), *self.writes()]))


class Step(Item):
    """Work made of `extent` independent rows, which threads share out.

    Neighbouring steps that pass data by rows run a block at a time, so that it stays in the cache.
    """

    extent = 1
    grain = 1  # Blocks are multiples of this many rows.
    tile = 1  # A block with fewer rows than this leaves vectors partly empty.
    cost = 1.0  # Nanoseconds on one core, roughly.
    arithmetic = 0.0  # The part of that during which it could prefetch.
    scratch = 0  # Bytes.
    is_ordered = False  # Its rows are not independent after all, so one thread does them in turn.
    inline = False  # It is so small that a loop should hold a copy of its code.

    def emit(self, code: Code, span: Span) -> None:
        raise NotImplementedError

    def can_stream(self, view: View) -> bool:
        """Whether it can write this straight past the cache, which takes whole lines."""
        return False

    def may_overwrite(self, source: Buffer, target: Buffer) -> bool:
        """Whether a buffer that it reads and one that it writes may be the same memory."""
        return False


class Statement(Item):
    """Apply a primitive to views of one shape. Fusion turns statements into steps.

    If it `reduces`, the target has stride 0 along the axes that the primitive combines.
    """

    def __init__(
        self, primitive: str, operands: Sequence[View], target: View, *, reduces: bool = False
    ) -> None:
        self.primitive = primitive
        self.operands = operands
        self.target = target
        self.reduces = reduces
        self.may_fail = False
        self.accesses = [*map(Access, operands), Access(target, writes=True)]

    def with_views(self, operands: Sequence[View], target: View) -> Statement:
        changed = Statement(self.primitive, operands, target, reduces=self.reduces)
        changed.may_fail = self.may_fail
        return changed


class Join(Item):
    """Fill a whole buffer with pieces, each given with its corner. Fusion may find no need to."""

    def __init__(self, target: View, pieces: Sequence[tuple[Sequence[int], View]]) -> None:
        self.target = target
        self.pieces = pieces
        self.accesses = [*(Access(piece) for _, piece in pieces), Access(target, writes=True)]

    def copies(self) -> list[Statement]:
        return [Statement("Cast", [x], self.target.box(at, x.shape)) for at, x in self.pieces]


class Move(Item):
    """Copy a whole buffer. Most moves vanish when their two buffers are made one."""

    def __init__(self, source: Buffer, target: Buffer) -> None:
        self.source = source
        self.target = target
        self.accesses = [
            Access(whole(source, [source.size])),
            Access(whole(target, [target.size]), writes=True),
        ]


class Compound(Item):
    """`test` is a buffer of one element. Each pass replaces the items of `blocks` in place.

    The blocks end by moving into `results`, and write no other buffer that is used outside them.
    """

    def __init__(
        self, test: Buffer, blocks: Sequence[list[Any]], results: Sequence[Buffer]
    ) -> None:
        self.test = test
        self.results = results
        self.blocks = blocks
        self.may_fail = any(item.may_fail for block in blocks for item in block)

    def reads(self) -> Iterator[Buffer]:
        yield self.test
        yield from (buffer for block in self.blocks for item in block for buffer in item.reads())

    def writes(self) -> Iterator[Buffer]:
        return (buffer for block in self.blocks for item in block for buffer in item.writes())


class Exchange(NamedTuple):
    """On every second trip, the int32 `flag` is 1 and partners have each other's memory."""

    flag: Buffer
    partners: dict[Buffer, Buffer]


class Loop(Compound):
    """Run the first block, stop unless `test` is true, run the second, and repeat."""

    trips: int | None = None  # At most.
    exchange: Exchange | None = None


class Branch(Compound):
    """Run the block that the int32 `test` numbers, or the last if it is out of range."""


def cost_of(block: Sequence[Any]) -> float:
    """Of a block of steps or stages. It is infinite if a loop has no known bound."""
    total = 0.0
    for item in block:
        if isinstance(item, Loop):
            each = 1 + sum(map(cost_of, item.blocks))
            total += float("inf") if item.trips is None else each * max(item.trips, 1)
        else:
            total += max(map(cost_of, item.blocks)) if isinstance(item, Branch) else item.cost
    return total
