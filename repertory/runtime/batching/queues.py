"""The calls that wait to be joined, and the few sizes in which batches are run."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from time import perf_counter
from typing import Any

from repertory.mailbox.call import Call
from repertory.mailbox.cancellation import CancellationManager
from repertory.mailbox.loop import Task
from repertory.runtime.batching.forms import Form
from repertory.runtime.settings import Settings


class Sizes:
    """The powers of two below `most`, and `most`. Each is traced and compiled once.

    A kernel is neither traced nor compiled, so its size `is_free`.
    """

    def __init__(self, most: int, *, is_free: bool) -> None:
        self.most = most
        self._is_free = is_free
        powers = [1 << power for power in range((most - 1).bit_length())]
        self.all = [1] if is_free else [*powers, most]

    def split(self, rows: int) -> list[int]:
        if self.runs_for(rows) == 1:
            return [rows]
        return [size for size in reversed(self.all[:-1]) if rows & size]

    def runs_for(self, rows: int) -> int:
        return rows.bit_count() if 0 < rows < self.most and not self._is_free else 1


class Attempt:
    """Some members being run together. It is cancelled when the last of them leaves."""

    __slots__ = ("cancellation", "remaining")

    def __init__(self, members: Sequence[Member]) -> None:
        self.cancellation = CancellationManager()
        self.remaining = len(members)
        for member in members:
            member.attempt = self

    def leave(self) -> None:
        self.remaining -= 1
        if not self.remaining:
            self.cancellation.start_cancel()


class Member(Call[Any]):
    """One caller's call. It is in a `queue`, or in an `attempt`, or is yet to be admitted."""

    __slots__ = ("arrived", "attempt", "leaves", "queue", "rows")
    arrived: float
    attempt: Attempt | None
    leaves: Sequence[Any]
    queue: Queue | None
    rows: int


class Queue:
    """Members that can be joined, oldest first."""

    __slots__ = ("form", "is_summoned", "key", "rows", "runners", "settings", "timer", "waiting")

    def __init__(self, key: Hashable, form: Form, settings: Settings | None) -> None:
        self.key = key
        self.form = form
        self.settings = settings
        self.waiting: dict[Member, None] = {}
        self.rows = 0
        self.runners = 0
        """The batches that are running, or about to."""
        self.is_summoned = False
        """A runner is on its way. It will take whoever has come by then."""
        self.timer: Task | None = None

    def remove(self, member: Member) -> None:
        del self.waiting[member]
        self.rows -= member.rows
        member.queue = None

    def longest_wait(self) -> float:
        return perf_counter() - next(iter(self.waiting)).arrived

    def take(self, sizes: Sizes) -> list[Member]:
        """The next batch. It leaves a few members for the one after, if that saves runs.

        A member with no rows, or too many, goes alone.
        """
        members: list[Member] = []
        total, most = 0, sizes.most
        for member in self.waiting:
            if members and (total + member.rows > most or not member.rows or not total):
                break
            members.append(member)
            total += member.rows
        if (fewest := sizes.runs_for(total)) > 1:
            count, rows = len(members), total
            for shorter in range(len(members) - 1, 0, -1):
                rows -= members[shorter].rows
                if 2 * rows < total:
                    break
                if (runs := sizes.runs_for(rows)) < fewest:
                    count, fewest = shorter, runs
            del members[count:]
        for member in members:
            self.remove(member)
        return members
