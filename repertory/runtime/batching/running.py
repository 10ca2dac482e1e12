"""Runs one batch, and gives each member its own outcome."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from repertory import errors
from repertory.graph import trees
from repertory.mailbox.lane import Lane
from repertory.runtime.batching.arguments import Widths, cut, join
from repertory.runtime.batching.forms import Form
from repertory.runtime.batching.proof import NotBatchable, refusal
from repertory.runtime.batching.queues import Attempt, Member, Sizes
from repertory.runtime.dispatch import MAX_BYTES_COPIED_ON_LOOP, Runnable, Target

T = TypeVar("T")

# These say nothing about any member's values, so smaller batches would fare no better.
_NO_MEMBERS_FAULT = (
    errors.CancelledError,
    errors.FailedPreconditionError,
    errors.PermissionDeniedError,
    errors.ResourceExhaustedError,
    errors.UnavailableError,
)


class BatchRunner:
    def __init__(
        self,
        runtime: Any,
        fn: Runnable,
        target: Target,
        sizes: Sizes,
        is_trusted: bool,
        prove: Callable[[Form, Sequence[Any], int], Awaitable[Widths]],
    ) -> None:
        self._runtime = runtime
        self._fn = fn
        self._target = target
        self._sizes = sizes
        self._is_trusted = is_trusted
        self._prove = prove
        self._name: str = runtime._dispatcher.function_of(fn).name
        self._loop = runtime._router.loop
        self._copier: Lane = runtime._dispatcher.copier
        self.runs = 0
        self.rows = 0

    async def run(self, form: Form, members: list[Member]) -> None:
        """A batch that fails is halved until the members at fault are alone."""
        pending = [members]
        while pending:
            if not (members := [member for member in pending.pop() if not member.done()]):
                continue
            try:
                results = await self._attempt(form, members)
            except Exception as error:
                if len(members) == 1 or isinstance(error, (*_NO_MEMBERS_FAULT, WrongRows)):
                    fail_all(members, error)
                else:
                    half = 1 << (len(members) - 1).bit_length() - 1
                    pending += [members[half:], members[:half]]
            else:
                for member, result in zip(members, results, strict=True):
                    member.settle(result)

    async def warm_up(
        self, form: Form, leaves: Sequence[Any], rows: int, targets: Sequence[Target]
    ) -> None:
        if not self._is_trusted:
            await self._prove(form, leaves, rows)
        args, kwargs = form.call_from(form.with_rows(leaves, rows))
        for target in targets:
            await self._runtime.run(self._fn, *args, target=target, **kwargs)

    async def _attempt(self, form: Form, members: list[Member]) -> Sequence[Any]:
        attempt = Attempt(members)
        counts = [member.rows for member in members]
        total = sum(counts)
        pieces = self._sizes.split(total)
        if len(members) > 1:
            return await self._together(form, members, counts, pieces, attempt)
        if len(pieces) > 1:
            try:
                return await self._together(form, members, counts, pieces, attempt)
            except _NO_MEMBERS_FAULT:
                raise
            except Exception:
                pass  # Run it as it came, so that its error speaks of its own rows.
        result = await self._run(*form.call_from(members[0].leaves), total, attempt)
        if self._is_trusted:
            self._checked_widths(result, total)
        return [result]

    async def _together(
        self,
        form: Form,
        members: list[Member],
        counts: list[int],
        pieces: list[int],
        attempt: Attempt,
    ) -> Sequence[Any]:
        first = members[0]
        size = sum([first.leaves[i].nbytes for i in form.batched]) * sum(counts) // first.rows
        leaves = await self._copying(size, join, [m.leaves for m in members], form.batched)
        results, start = [], 0
        widths: Widths | None = None
        for rows in pieces:
            piece = list(leaves)
            if len(pieces) > 1:
                for position in form.batched:
                    piece[position] = leaves[position][start : start + rows]
                start += rows
            args, kwargs = form.call_from(piece)
            if (
                not self._is_trusted
                and (widths := form.widths_if_proved(args, kwargs, rows)) is None
            ):
                widths = await self._prove(form, piece, rows)
            results.append(await self._run(args, kwargs, rows, attempt))
            if self._is_trusted:
                widths = self._checked_widths(results[-1], rows)
        size = sum([getattr(leaf, "nbytes", 0) for leaf in trees.flatten(results)[0]])
        return await self._copying(size, cut, results, widths, counts)

    def _run(self, args: Any, kwargs: Any, rows: int, attempt: Attempt) -> Any:
        self.runs += 1
        self.rows += rows
        manager = attempt.cancellation
        return self._runtime.run(
            self._fn, *args, target=self._target, cancellation_manager=manager, **kwargs
        )

    async def _copying(self, size: int, function: Callable[..., T], *args: Any) -> T:
        if size <= MAX_BYTES_COPIED_ON_LOOP:
            return function(*args)
        return await self._copier.ask(self._loop, function, *args).wait_or_cancel()

    def _checked_widths(self, result: Any, rows: int) -> Widths:
        """With no proof to go by, each part of the result must have a row for each row given."""
        leaves = [leaf for leaf in trees.flatten(result)[0] if leaf is not None]
        for leaf in leaves:
            if not isinstance(leaf, np.ndarray) or leaf.shape[:1] != (rows,):
                found = f"shape {leaf.shape}" if hasattr(leaf, "shape") else type(leaf).__name__
                reason = f"given {rows} row{'s' * (rows != 1)}, it returned a result of {found}"
                advice = "Return only arrays, each with one row for each row of the arguments"
                raise WrongRows(refusal(self._name, reason, advice).message)
        return [1] * len(leaves)


class WrongRows(NotBatchable):
    pass


def fail_all(members: Sequence[Member], error: BaseException) -> None:
    for member in members[1:]:
        member.fail(errors.twin_of(error))
    members[0].fail(error)
