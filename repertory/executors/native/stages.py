"""Chains steps that pass data by rows, so that each block of rows goes through all while cached.

This makes softmax one pass over memory, and gives a matrix product its bias and activation.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from repertory.executors.native.steps import Access, Compound, Item, Step
from repertory.executors.native.views import Buffer

ALIGNMENT = 64
_WORTH_CHAINING = 2**15  # Bytes that a step touches.
_BLOCK_BYTES = 2**14
_MAX_BLOCK_BYTES = 2**20
_WORTH_PREFETCHING = 2**20
_WORTH_STREAMING = 12 * 2**20
_LEAST_OUTBOX_BYTES = 2**11
_MAX_STEPS = 64
_MAX_GRAIN_COST = 500_000  # Nanoseconds. A run cannot pause within a grain.
_UNEVENNESS = 1.1  # What staying in the cache is worth, against leaving threads idle.
_BLOCK_COST = 2_000  # A block is worth at least this many nanoseconds, unless the cache is full.


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Stage(Item):
    """Its `extent` divides that of each step. `private` buffers hold one block for each thread."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.accesses = [access for step in steps for access in step.accesses]
        self.extent = math.gcd(*(step.extent for step in steps))
        self.cost = sum(step.cost for step in steps)
        self.may_fail = any(step.may_fail for step in steps)
        self.grain = math.lcm(*(s.grain // math.gcd(s.grain, self.ratio(s)) for s in steps))
        self.block = self.extent
        self.private: dict[Buffer, int] = {}  # Each one's offset in the thread's scratch memory.
        self.streamed: set[Buffer] = set()  # Results so large that they would only flush the cache.
        self.outboxes: dict[Buffer, int] = {}  # As `private`, for those streamed from a copy.
        self.scratch = aligned(max(step.scratch for step in steps))

    def ratio(self, step: Step) -> int:
        return step.extent // self.extent

    def duration(self, threads: int) -> float:
        """Threads wait for the one that has the last grain, and they seldom start level."""
        grain_cost = self.cost * min(1, self.grain / self.extent)
        return min(self.cost, (self.cost + grain_cost * (threads - 1)) / threads)

    def is_chain(self) -> bool:
        written = {buffer.home for buffer in self.writes()}
        uses = Counter(access.view.buffer.home for access in self.accesses)
        passed_on = {home for home in written if uses[home] > 1}
        return all(
            (access.by_rows or access.view.buffer.home not in passed_on)
            and not any(buffer.home in written for buffer, _ in access.view.shifts)
            for access in self.accesses
        )

    def row_bytes(self) -> float:
        """The most that one step touches in one of this stage's rows."""
        return max(_bytes_by_rows(step.accesses) for step in self.steps) / self.extent

    def streams(self) -> tuple[Step, list[tuple[int, bool]]]:
        """The slowest step, and the large accesses that it could prefetch for the others.

        Each has its number, and whether the block to prefetch is the next one.
        """
        # Memory is idle while a step works in the cache, but not while one streams a result.
        idle = [s for s in self.steps if self.streamed.isdisjoint(b.home for b in s.writes())]
        slowest = max(idle or self.steps, key=lambda step: step.arithmetic)
        if not slowest.arithmetic or self.row_bytes() * self.block > _MAX_BLOCK_BYTES // 4:
            return slowest, []
        before = sum(len(step.accesses) for step in self.steps[: self.steps.index(slowest)])
        first_uses = {a.view.buffer.home: n for n, a in reversed([*enumerate(self.accesses)])}
        return slowest, [
            (number, number < before)
            for home, number in first_uses.items()
            if home not in self.private
            and home not in self.streamed
            and home.nbytes >= _WORTH_PREFETCHING
            and self.accesses[number].by_rows
            and not before <= number < before + len(slowest.accesses)
        ]

    def choose_block(self, private: Collection[Buffer]) -> None:
        block, row_bytes = self.grain, max(self.row_bytes(), 1)
        while block < self.extent and 2 * block * row_bytes <= _BLOCK_BYTES:
            fills_tiles = all(block * self.ratio(step) >= step.tile for step in self.steps)
            if fills_tiles and block * self.cost >= _BLOCK_COST * self.extent:
                break
            block *= 2
        self.block = min(block, self.extent)
        self._place(private)
        for step in self.steps:
            for access in step.accesses:
                home = access.view.buffer.home
                if home in self.streamed and access.by_rows and not step.can_stream(access.view):
                    self._add_outbox(home)

    def _add_outbox(self, home: Buffer) -> None:
        if _LEAST_OUTBOX_BYTES <= (size := self._block_bytes(home)) <= _MAX_BLOCK_BYTES // 4:
            self.outboxes[home] = self.scratch
            self.scratch += size

    def _block_bytes(self, home: Buffer) -> int:
        return aligned(home.nbytes // self.extent * self.block)

    def _place(self, private: Collection[Buffer]) -> None:
        last_use = {b.home: step for step in self.steps for b in step.buffers()}
        vacant: dict[int, list[int]] = {}
        for step in self.steps:
            sizes = {
                home: self._block_bytes(home)
                for home in (buffer.home for buffer in step.buffers())
                if home in private
            }
            for buffer, size in sizes.items():
                if buffer not in self.private and vacant.get(size):
                    self.private[buffer] = vacant[size].pop()
                elif buffer not in self.private:
                    self.private[buffer] = self.scratch
                    self.scratch += size
            for buffer, size in sizes.items():
                if last_use[buffer] is step:
                    vacant.setdefault(size, []).append(self.private[buffer])


def _bytes_by_rows(accesses: Sequence[Access]) -> int:
    return sum(buffer.nbytes for buffer in {a.view.buffer.home for a in accesses if a.by_rows})


def stages_in(block: Sequence[Any]) -> Iterator[Stage]:
    for item in block:
        if isinstance(item, Compound):
            yield from (stage for inner in item.blocks for stage in stages_in(inner))
        else:
            yield item


def form_stages(block: list[Any], outside: Collection[Buffer], threads: int) -> None:
    """Replace each step with a stage. `outside` holds the program's outputs."""
    pinned = {buffer.home for buffer in outside}
    _chain(block, threads, pinned)
    stages = list(stages_in(block))
    users = Counter(home for stage in stages for home in {b.home for b in stage.buffers()})
    uses = Counter(access.view.buffer.home for stage in stages for access in stage.accesses)
    results = {b.home for b in outside if b.nbytes >= _WORTH_STREAMING and uses[b.home] == 1}
    for stage in (item for item in block if isinstance(item, Stage)):
        stage.streamed = results.intersection(buffer.home for buffer in stage.writes())
    for stage in stages:
        own = {home for b in stage.writes() if users[home := b.home] == 1} - pinned
        own -= {access.view.buffer.home for access in stage.accesses if not access.by_rows}
        stage.choose_block(own if len(stage.steps) > 1 else ())


def _chain(block: list[Any], threads: int, pinned: set[Buffer]) -> None:
    items, block[:] = list(block), []
    for item in items:
        if isinstance(item, Compound):
            pinned.update(buffer.home for buffer in (item.test, *item.results))
            for inner in item.blocks:
                _chain(inner, threads, pinned)
            block.append(item)
            continue
        last = block[-1] if block else None
        if not isinstance(last, Stage) or last.row_bytes() * last.extent < _WORTH_CHAINING:
            block.append(Stage([item]))
        elif not _conflicts(last, item) and _bytes_by_rows(item.accesses) < _WORTH_CHAINING:
            block.insert(-1, Stage([item]))  # Keep small work from breaking a chain.
        elif _is_worthwhile(longer := Stage([*last.steps, item]), last, threads):
            block[-1] = longer
        else:
            block.append(Stage([item]))


def _conflicts(first: Item, second: Item) -> bool:
    return any(
        not {b.home for b in one.writes()}.isdisjoint(b.home for b in other.buffers())
        for one, other in ((first, second), (second, first))
    )


def _is_worthwhile(longer: Stage, shorter: Stage, threads: int) -> bool:
    apart = shorter.duration(threads) + Stage(longer.steps[-1:]).duration(threads)
    grain_cost = longer.cost * longer.grain / longer.extent
    return (
        len(longer.steps) <= _MAX_STEPS
        and not (longer.steps[-1].is_ordered and threads > 1 and shorter.cost > longer.cost * 0.75)
        and longer.duration(threads) <= _UNEVENNESS * apart + _BLOCK_COST
        and grain_cost <= _MAX_GRAIN_COST
        and longer.row_bytes() * longer.grain <= _MAX_BLOCK_BYTES
        and longer.is_chain()
    )
