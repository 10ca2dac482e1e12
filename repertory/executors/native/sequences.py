"""Steps in which each element waits for the one before. They keep NumPy's order, and its bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from repertory.executors.native.ir import Code, Index, Register, Variable
from repertory.executors.native.primitives import PRIMITIVES
from repertory.executors.native.steps import Access, Span, Step
from repertory.executors.native.totals import identity_of
from repertory.executors.native.views import Buffer, View, whole

_TILE_BYTES = 256
_LONG = 2**16


class Scan(Step):
    """Running totals along the middle axis of three. A row is one tile of columns.

    If there is only one tile, a row is one position along it, so that a long scan can pause.
    """

    def __init__(
        self, primitive: str, x: View, totals: View, *, exclusive: bool, reverse: bool
    ) -> None:
        self._primitive = primitive
        self._exclusive = exclusive
        self._reverse = reverse
        self._x = x
        outer, count, inner = x.shape
        self._width = min(inner, _TILE_BYTES // x.dtype.itemsize, 64)
        self._tiles = -(-inner // self._width)
        self.extent = outer * self._tiles
        self.cost = self.extent * count * (1 + self._width / 8)
        self.inline = x.size <= 16
        self.is_ordered = self.extent == 1 and count > _LONG
        by_rows = self._tiles == 1 and not (self.is_ordered and reverse)
        self.accesses = [
            Access(x, by_rows=by_rows and x.is_whole),
            Access(totals, writes=True, by_rows=by_rows),
        ]
        if self.is_ordered:
            self.extent = count
            self.accesses.append(Access(whole(Buffer(x.dtype, inner), [inner]), writes=True))

    def emit(self, code: Code, span: Span) -> None:
        _, count, inner = self._x.shape
        if self.is_ordered:
            begin, carry = code.index(span.begin), span.pointers[2]
            so_far = code.load(carry, self._x.dtype, lanes=inner)
            total = Variable(begin.equals(0).select(self._identity(code, inner), so_far))
            self._emit_steps(span, total, 0, begin, span.end)
            code.store(total.get(), carry)
            return
        last_width = inner - (self._tiles - 1) * self._width
        with code.loop(span.begin, span.end) as row:
            tile, done = row % self._tiles, code.label()
            start = row / self._tiles * (count * inner) + tile * self._width
            if last_width < self._width:
                with code.when(tile.equals(self._tiles - 1)):
                    self._emit_tile(code, span, start, last_width)
                    code.jump(done)
            self._emit_tile(code, span, start, self._width)
            code.place(done)

    def _emit_tile(self, code: Code, span: Span, start: Index, lanes: int) -> None:
        self._emit_steps(span, Variable(self._identity(code, lanes)), start, 0, self._x.shape[1])

    def _identity(self, code: Code, lanes: int) -> Register:
        dtype = self._x.dtype
        first = identity_of(self._primitive, dtype)
        if not first and dtype.kind == "f" and not self._exclusive:
            first = -0.0  # It alone leaves either zero as it is.
        return code.constant(first, dtype, lanes)

    def _emit_steps(
        self, span: Span, total: Variable, start: Index, begin: Index, end: Index
    ) -> None:
        code, (_, count, inner) = span.scratch.code, self._x.shape
        with code.loop(begin, end) as step:
            at = start + (count - 1 - step if self._reverse else step) * inner
            before = total.get()
            term = code.load(span.pointers[0], before.dtype, at, lanes=before.lanes)
            total.set(PRIMITIVES[self._primitive].apply(before, term))
            code.store(before if self._exclusive else total.get(), span.pointers[1], at)


class Scatter(Step):
    """Combine each row of `updates` with the row of `target` that a checked int64 numbers.

    All three are contiguous, though `updates` may be one element. No primitive means to replace.
    """

    is_ordered = True

    def __init__(self, primitive: str | None, target: View, rows: View, updates: View) -> None:
        self._combine: Callable[..., Any] = lambda old, new: new
        if primitive is not None:
            self._combine = PRIMITIVES[primitive].apply
        self._width = math.prod(target.shape[1:])
        self._updates = updates
        self.extent = rows.size
        self.cost = rows.size * (2 + self._width * target.dtype.itemsize / 20)
        self.inline = rows.size * self._width <= 16
        self.accesses = [
            Access(rows, by_rows=rows.is_whole),
            Access(updates, by_rows=updates.is_whole and updates.size > 1),
            Access(target, writes=True),
        ]

    def emit(self, code: Code, span: Span) -> None:
        (rows, updates, target), dtype = span.pointers, self._updates.dtype
        lanes = code.target.vector_bytes // dtype.itemsize

        with code.loop(span.begin, span.end) as row:
            source = row * self._width
            place = code.load(rows, self.accesses[0].view.dtype, row) * self._width

            def combine(column: Index, count: int) -> None:
                if self._updates.size == 1:
                    new = code.load(updates, dtype).splat(count)
                else:
                    new = code.load(updates, dtype, source + column, lanes=count)
                old = code.load(target, dtype, place + column, lanes=count)
                code.store(self._combine(old, new), target, place + column)

            code.by_vectors(self._width, lanes, combine)
