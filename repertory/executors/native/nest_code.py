"""Writes the loops of a nest. Each trip of the innermost one computes a tile as one vector."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from repertory.executors.native import tiles
from repertory.executors.native.ir import BYTE, LINE_BYTES, Code, Index, Register, Variable
from repertory.executors.native.primitives import PRIMITIVES, cast
from repertory.executors.native.steps import Statement
from repertory.executors.native.totals import Total
from repertory.executors.native.views import View
from repertory.graph.tensors import BOOL

_MAX_PREFETCH_RATE = 8


class Axis(NamedTuple):
    size: int
    strides: list[int]  # For each view.
    is_reduced: bool
    tile: int


class _Place(NamedTuple):
    """Where the loops so far have got to."""

    pointers: Sequence[Register]
    tile: tuple[int, ...]
    is_first: Register | None  # Whether no total here has been started. None means certainly.


class NestWriter:
    """`views` are those in memory: first `source_count` that are read, then those written."""

    def __init__(
        self,
        code: Code,
        statements: Sequence[Statement],
        views: Sequence[View],
        source_count: int,
        axes: Sequence[Axis],
        fault: Register,
    ) -> None:
        self.streamed: Collection[View] = ()
        self._code = code
        self._statements = statements
        self._views = views
        self._numbers = {view: number for number, view in enumerate(views)}
        self._stored = set(views[source_count:])
        self._axes = axes
        self._fault = fault
        self._bounds: list[tuple[Index, Index]] = [(0, axis.size) for axis in axes]
        self._totals: dict[Statement, Total] = {}
        self._streams: list[tuple[Variable, float]] = []
        self._total_tile: list[int] = []
        self._total_depth = len(axes)  # Inside this many loops, totals stay in registers.

    def prefetch(self, start: Register, rate: float) -> None:
        """Have the loops fetch `rate` more bytes from here for each element that they compute."""
        self._streams.append((Variable(start), min(rate, _MAX_PREFETCH_RATE)))

    def write(self, pointers: Sequence[Register], split: int, begin: Index, end: Index) -> None:
        """Only a range of the axis `split`. It starts at a multiple of that axis's tile."""
        self._bounds[split] = (begin, end)
        for axis in reversed(self._axes):
            if not axis.is_reduced and axis.tile < axis.size:
                break
            self._total_depth -= 1
        self._enter(_Place(pointers, (), None))

    def _enter(self, place: _Place) -> None:
        depth = len(place.tile)
        if depth == self._total_depth:
            self._start_totals(place)
        if depth == len(self._axes):
            self._compute(place)
        else:
            self._loop(place)
        if depth == self._total_depth:
            self._store_totals(place)

    def _loop(self, place: _Place) -> None:
        code, axis = self._code, self._axes[len(place.tile)]
        begin, end = self._bounds[len(place.tile)]
        left_over = axis.size % axis.tile
        with code.loop(begin, end - (axis.tile - 1), axis.tile) as position:
            self._enter(self._advanced(place, position, axis.tile))
        if left_over:
            with code.when(code.index(end).equals(axis.size)):
                self._enter(self._advanced(place, code.index(axis.size - left_over), left_over))

    def _advanced(self, place: _Place, position: Register, count: int) -> _Place:
        depth = len(place.tile)
        axis, is_first = self._axes[depth], place.is_first
        pointers = [
            self._code.offset(pointer, view.dtype, position * stride) if stride else pointer
            for pointer, view, stride in zip(place.pointers, self._views, axis.strides, strict=True)
        ]
        if axis.is_reduced and depth < self._total_depth:
            at_start = position.equals(self._bounds[depth][0])
            is_first = at_start if is_first is None else is_first & at_start
        return _Place(pointers, (*place.tile, count), is_first)

    def _offsets(self, view: View, tile: Sequence[int]) -> list[int]:
        number = self._numbers[view]
        return tiles.lane_offsets(tile, [axis.strides[number] for axis in self._axes])

    def _compute(self, place: _Place) -> None:
        """Stores come last, so that a target may share memory with a source."""
        values: dict[View, Register] = {}

        def value_of(view: View) -> Register:
            if view not in values:
                values[view] = self._load(view, place)
            return values[view]

        for cursor, rate in self._streams:
            start, size = cursor.get(), round(rate * math.prod(place.tile))
            for line in range(0, size, LINE_BYTES):
                self._code.prefetch(self._code.offset(start, BYTE, line))
            cursor.set(self._code.offset(start, BYTE, size))
        for statement in self._statements:
            if statement.reduces:
                self._accumulate(statement, value_of(statement.operands[0]), place.tile)
            elif statement.primitive == "gather":
                positions = value_of(statement.operands[1])
                values[statement.target] = self._gather(statement, positions, place)
            else:
                operands = [value_of(view) for view in statement.operands]
                values[statement.target] = self._apply(statement, operands)
        together: dict[View, list[View]] = {}
        for view in filter(self._stored.__contains__, values):
            together.setdefault(view._replace(offset=0), []).append(view)
        for views in together.values():
            self._store(views, tiles.concatenate([values[view] for view in views]), place)

    def _store(self, views: Sequence[View], value: Register, place: _Place) -> None:
        """The views differ only in offset. Columns side by side are stored as whole vectors."""
        view, pointer = views[0], place.pointers[self._numbers[views[0]]]
        if (
            view in self.streamed
            and len(views) == 1
            and value.lanes * view.dtype.itemsize % LINE_BYTES == 0
        ):
            self._code.stream(value, pointer)
        else:
            offsets = self._offsets(view, place.tile)
            moved = [other.offset - view.offset + at for other in views for at in offsets]
            tiles.store_tile(value, pointer, moved)

    def _load(self, view: View, place: _Place) -> Register:
        if view.is_number:
            constant: Any = view.known()
            return self._code.constant(constant.flat[0].item(), view.dtype, math.prod(place.tile))
        pointer = place.pointers[self._numbers[view]]
        return tiles.load_tile(pointer, view.dtype, self._offsets(view, place.tile))

    def _apply(self, statement: Statement, operands: list[Register]) -> Any:
        code, primitive = self._code, PRIMITIVES[statement.primitive]
        if statement.may_fail and primitive.fails is not None:
            with code.when(primitive.fails(*operands).any(), rarely=True):
                code.store(code.constant(True, BOOL), self._fault)
        if statement.primitive == "Bitcast":
            return operands[0].reinterpret(statement.target.dtype)
        return cast(primitive.apply(*operands), statement.target.dtype)

    def _gather(self, statement: Statement, positions: Register, place: _Place) -> Register:
        table, source = statement.operands
        if table.is_number:
            return self._load(table, place)
        sharing = self._offsets(source, place.tile) if source in self._numbers else None
        groups = tiles.lane_groups(sharing or range(positions.lanes))
        pointer, offsets = place.pointers[self._numbers[table]], self._offsets(table, place.tile)
        return tiles.gather_tile(pointer, table.dtype, offsets, positions, [*groups.values()])

    def _start_totals(self, place: _Place) -> None:
        inner = self._axes[len(place.tile) :]
        self._total_tile = [*place.tile, *(axis.tile for axis in inner)]
        lanes, terms = math.prod(self._total_tile), math.prod(a.size // a.tile for a in inner)
        for statement in self._statements:
            if statement.reduces:
                dtype = statement.target.dtype
                self._totals[statement] = Total(
                    self._code, statement.primitive, dtype, lanes, terms
                )

    def _accumulate(self, statement: Statement, value: Register, tile: Sequence[int]) -> None:
        total = self._totals[statement]
        if value.lanes < total.lanes:
            strides = [math.prod(self._total_tile[i + 1 :]) for i in range(len(tile))]
            picks = [value.lanes] * total.lanes
            for lane, offset in enumerate(tiles.lane_offsets(tile, strides)):
                picks[offset] = lane
            value = value.shuffle(picks, value.like(total.identity))
        total.add(value)

    def _store_totals(self, place: _Place) -> None:
        for statement, variable in self._totals.items():
            target, combine = statement.target, PRIMITIVES[statement.primitive].apply
            pointer = place.pointers[self._numbers[target]]
            groups = tiles.lane_groups(self._offsets(target, self._total_tile))
            total = tiles.fold_groups(variable.get(), [*groups.values()], combine)
            if place.is_first is not None:
                earlier = tiles.load_tile(pointer, target.dtype, [*groups])
                total = place.is_first.select(total, combine(total, earlier))
            tiles.store_tile(total, pointer, [*groups])
