"""Writes the loops of a contraction: for each tile of the result, sum products in registers."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from repertory.executors.native import tiles
from repertory.executors.native.dense.tiling import (
    L2_BYTES,
    LEFT,
    RESULT,
    RIGHT,
    Axis,
    Tiling,
    ceiling,
)
from repertory.executors.native.ir import BYTE, LINE_BYTES, Code, Index, Register, Variable
from repertory.graph.tensors import BOOL, INT32, DType

Pointers = Sequence[Register]


class Range(NamedTuple):
    """Part of an axis. It holds whole tiles, and then either nothing or `left_over` positions."""

    axis: Axis
    begin: Index
    end: Index
    left_over: int

    @classmethod
    def whole(cls, axis: Axis) -> Range:
        return cls(axis, 0, axis.size, axis.size % axis.tile)


class _Place(NamedTuple):
    """Where a vector or a number is in each of the three views, and how many lanes are in use."""

    offsets: tuple[int, ...] = (0, 0, 0)
    used: int = 1

    def moved(self, other: _Place) -> _Place:
        offsets = tuple(map(operator.add, self.offsets, other.offsets))
        return _Place(offsets, max(self.used, other.used))


class KernelWriter:
    """With `is_padded`, the right operand has zeros up to a whole vector.

    Each operand is prefetched as far ahead as its entry in `lookaheads`, unless that is 0.
    `reuses` counts the tiles that read one panel of the right operand, one after another.
    """

    def __init__(
        self,
        code: Code,
        tiling: Tiling,
        dtype: DType,
        lookaheads: Sequence[int],
        *,
        is_padded: bool,
        reuses: int,
    ) -> None:
        self._reuses = reuses
        self._upcoming: Variable | None = None
        self._lookaheads = lookaheads
        self._code = code
        self._tiling = tiling
        self._dtype = dtype
        self._is_padded = is_padded
        lasts = (tiling.outputs[-1], tiling.depths[-1])
        strides = next((axis.strides for axis in lasts if axis.has_lanes), (0, 0))
        self._is_vector = [bool(stride) for stride in strides]

    def write(
        self,
        pointers: Pointers,
        outputs: Sequence[Range],
        depths: Sequence[Range],
        continues: Register | None,
    ) -> None:
        """The ranges are in the order of the loops. If it `continues`, it adds to the result."""
        self._find_next_panel(pointers[RIGHT], [*outputs, *depths])

        def write_tile(pointers: Pointers, places: list[_Place]) -> None:
            totals = self._sum(pointers, places, depths)
            self._store(totals, pointers[RESULT], places, continues)

        self._loops(outputs, pointers, [_Place()], write_tile)

    def _find_next_panel(self, right: Register, ranges: Sequence[Range]) -> None:
        """Large weights come from far away, so each tile of a panel prefetches part of the next."""
        tiling, code = self._tiling, self._code
        has_panels = self._is_padded and tiling.outputs[-1].has_lanes
        if not has_panels or tiling.bytes_of(RIGHT) <= L2_BYTES or self._reuses < 2:
            return
        start = sum(code.index(part.begin) * part.axis.strides[RIGHT] for part in ranges)
        outer = ranges[len(tiling.outputs)]
        panel = code.index(outer.end - outer.begin) * outer.axis.strides[RIGHT]
        self._upcoming = Variable(code.offset(right, self._dtype, start + panel))

    def _prefetch_weights(self, steps: int) -> None:
        if self._upcoming is not None:
            start, tiling = self._upcoming.get(), self._tiling
            size = ceiling(steps * tiling.depths[-1].strides[RIGHT] * tiling.itemsize, self._reuses)
            for line in range(0, size, LINE_BYTES):
                self._code.prefetch(self._code.offset(start, BYTE, line))
            self._upcoming.set(self._code.offset(start, BYTE, size))

    def _loops(
        self,
        ranges: Sequence[Range],
        pointers: Pointers,
        places: list[_Place],
        body: Callable[[Pointers, list[_Place]], None],
    ) -> None:
        """Call `body` once for each size of tile, inside the loops, with that tile's places."""
        if not ranges:
            body(pointers, places)
            return
        code, (axis, begin, end, left_over) = self._code, ranges[0]

        def enter(position: Index, count: int) -> None:
            moved = [
                code.offset(pointer, self._dtype, position * stride) if stride else pointer
                for pointer, stride in zip(pointers, axis.strides, strict=True)
            ]
            pairs = itertools.product(places, self._places_along(axis, count))
            self._loops(ranges[1:], moved, [a.moved(b) for a, b in pairs], body)

        with code.loop(begin, end - (axis.tile - 1), axis.tile) as position:
            enter(position, axis.tile)
        if left_over:
            with code.when((code.index(end - begin) % axis.tile).differs(0)):
                enter(end - left_over, left_over)

    def _places_along(self, axis: Axis, count: int) -> list[_Place]:
        if not axis.has_lanes:
            return [_Place(tuple(i * stride for stride in axis.strides)) for i in range(count)]
        lanes = self._tiling.lanes
        return [
            _Place(tuple(i * bool(stride) for stride in axis.strides), min(lanes, count - i))
            for i in range(0, count, lanes)
        ]

    def _sum(
        self, pointers: Pointers, places: list[_Place], depths: Sequence[Range]
    ) -> list[Register]:
        zero = self._code.constant(0, self._dtype, self._tiling.lanes)
        chains = [[Variable(zero) for _ in places] for _ in range(self._tiling.chains)]
        distinct = [len({place.offsets[i] for place in places}) for i in (LEFT, RIGHT)]
        streamed = LEFT if distinct[LEFT] >= distinct[RIGHT] else RIGHT
        order = sorted(range(len(places)), key=lambda n: places[n].offsets[streamed])

        def accumulate(pointers: Pointers, steps: list[_Place]) -> None:
            self._prefetch_weights(len(steps))
            for step, totals in zip(steps, itertools.cycle(chains)):
                load = functools.cache(lambda i, at, used: self._load(i, pointers[i], at, used))
                for number in order:
                    offsets, used = places[number].moved(step)
                    left, right = (
                        load(i, offsets[i], used if self._is_vector[i] else 1)
                        for i in (LEFT, RIGHT)
                    )
                    totals[number].set(left.multiply_add(right, totals[number].get()))

        self._loops(depths, pointers, [_Place()], accumulate)
        return [_total([each.get() for each in sums]) for sums in zip(*chains, strict=True)]

    def _load(self, operand: int, pointer: Register, at: int, used: int) -> Register:
        code, lanes = self._code, self._tiling.lanes
        if not self._is_vector[operand]:
            return code.load(pointer, self._dtype, at).splat(lanes)
        if ahead := self._lookaheads[operand]:
            code.prefetch(code.offset(pointer, self._dtype, at + ahead))
        if used == lanes or (operand == RIGHT and self._is_padded):
            return code.load(pointer, self._dtype, at, lanes=lanes)
        if code.target.vector_bytes < 32:  # It has no masked loads.
            part = code.load(pointer, self._dtype, at, lanes=used)
            return part.shuffle([min(lane, used) for lane in range(lanes)], part.like(0))
        zero = code.constant(0, self._dtype, lanes)
        mask = code.vector([lane < used for lane in range(lanes)], BOOL)
        operands = [code.offset(pointer, self._dtype, at), code.constant(1, INT32), mask, zero]
        loaded: Register = code.call(
            f"llvm.masked.load.{zero.suffix}.p0", operands, self._dtype, lanes
        )
        return loaded

    def _store(
        self,
        totals: list[Register],
        pointer: Register,
        places: list[_Place],
        continues: Register | None,
    ) -> None:
        starts = [place.offsets[RESULT] for place in places]
        pieces: list[tuple[Register, Sequence[int]]]
        if self._tiling.depths[-1].has_lanes:
            pieces = [(_lane_sums(totals), starts)]
        else:
            pieces = [
                (total.shuffle(range(place.used)), range(start, start + place.used))
                for total, place, start in zip(totals, places, starts, strict=True)
            ]
        code, done = self._code, self._code.label()
        if continues is not None:
            with code.when(continues):
                for value, offsets in pieces:
                    earlier = tiles.load_tile(pointer, self._dtype, offsets)
                    tiles.store_tile(value + earlier, pointer, offsets)
                code.jump(done)
        for value, offsets in pieces:
            tiles.store_tile(value, pointer, offsets)
        code.place(done)


def _total(parts: Sequence[Register]) -> Register:
    half = len(parts) // 2
    return _total(parts[:half]) + _total(parts[half:]) if half else parts[0]


def _lane_sums(vectors: Sequence[Register]) -> Register:
    """One lane for each vector. Folding two vectors into one at a time keeps every lane busy."""
    count, lanes = len(vectors), vectors[0].lanes
    halves = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = itertools.zip_longest(vectors[::2], vectors[1::2], fillvalue=vectors[0].like(0))
        vectors = [_total([first.shuffle(h, second) for h in halves]) for first, second in pairs]
    return tiles.concatenate(vectors).shuffle(range(count))
