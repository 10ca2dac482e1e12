"""Fused statements as one nest of loops: its axes, its vector tile, and how it is shared out."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from repertory.executors.native.ir import LINE_BYTES, Code
from repertory.executors.native.nest_code import Axis, NestWriter
from repertory.executors.native.primitives import PRIMITIVES
from repertory.executors.native.steps import Access, Span, Statement, Step
from repertory.executors.native.target import Target
from repertory.executors.native.views import Buffer, View, merge_axes, whole
from repertory.graph.tensors import BOOL

_REGISTERS_PER_TILE = 4  # Independent chains, which hide each instruction's latency.
_PART_ELEMENTS = 2**15
_ENOUGH_ROWS = 8  # To share out, even if each is as long as so many parts:
_LONG_ROWS = 5
_PATCH = 32
_CYCLES_PER_NANOSECOND = 3
_BYTES_PER_NANOSECOND = 40
_CACHE_BYTES = 2**19


def make_nests(
    statements: Sequence[Statement], stored: Collection[Buffer], target: Target
) -> list[Nest]:
    """One nest; or, for a long reduction, one that reduces parts of it and those that finish."""
    nest = Nest(statements, stored, target)
    if not nest.axes[nest.split].is_reduced or nest.size < 2 * _PART_ELEMENTS:
        return [nest]
    length = nest.axes[nest.split].size
    part = max(64, 1 << (_PART_ELEMENTS * length // nest.size).bit_length())
    if part >= length:
        return [nest]
    parts = -(-length // part)
    first, finishing, partials = [], [], set()
    for statement in statements:
        if statement.reduces:
            total = statement.target.buffer
            partial = whole(Buffer(total.dtype, parts * total.size), [parts, total.size])
            partials.add(partial.buffer)
            target_view = whole(total, [total.size]).broadcast(partial.shape)
            last = Statement(statement.primitive, [partial], target_view, reduces=True)
            finishing += make_nests([last], {total}, target)
            moved = statement.target._replace(buffer=partial.buffer)
            statement = statement.with_views(statement.operands, moved)
        first.append(statement)
    return [Nest(first, {*stored, *partials}, target, part), *finishing]


def _collides(*axes: Axis) -> bool:
    """Whether a transpose's rows would share a few sets of the cache, unless it goes by patches."""
    is_round = any(stride and stride % 256 == 0 for axis in axes for stride in axis.strides)
    return is_round and all(a.size % _PATCH == 0 and not a.is_reduced for a in axes)


def _split(axis: Axis) -> tuple[Axis, Axis]:
    strides = [stride * _PATCH for stride in axis.strides]
    return axis._replace(size=axis.size // _PATCH, strides=strides), axis._replace(size=_PATCH)


class Nest(Step):
    """`stored` holds the targets that are needed elsewhere; the others stay in registers.

    Rows are positions along the `split` axis, or parts of it if `part` gives their length.
    """

    def __init__(
        self,
        statements: Sequence[Statement],
        stored: Collection[Buffer],
        target: Target,
        part: int = 0,
    ) -> None:
        self.statements = statements
        self.part = part
        self.size = statements[0].target.size
        self.may_fail = any(statement.may_fail for statement in statements)
        computed = {statement.target for statement in statements}
        operands = [view for statement in statements for view in statement.operands]
        self.sources = [v for v in dict.fromkeys(operands) if v not in computed and not v.is_number]
        self.targets = [s.target for s in statements if s.reduces or s.target.buffer in stored]
        self._tables = {s.operands[0] for s in statements if s.primitive == "gather"}
        widest = max(view.dtype.itemsize for view in (*computed, *operands))
        self.axes = self._tiled(self._ordered_axes(), target.vector_bytes // widest)
        self.split = self._choose_split()
        axis = self.axes[self.split]
        self.extent = -(-axis.size // part) if part else 1 if axis.is_reduced else axis.size
        self.tile = 1 if part else min(axis.tile, self.extent)
        self.accesses = [
            Access(view, number >= len(self.sources), self._is_by_rows(view, number))
            for number, view in enumerate([*self.sources, *self.targets])
        ]
        self.arithmetic = self._estimate_arithmetic(target.vector_bytes // widest)
        self.cost = self.arithmetic + self._estimate_traffic()
        self.inline = self.size <= 64

    def _ordered_axes(self) -> list[Axis]:
        views = [*self.sources, *self.targets]
        runs = merge_axes(self.statements[0].target.shape, [view.strides for view in views])
        total = next((views.index(s.target) for s in self.statements if s.reduces), None)
        axes = [
            Axis(size, strides, total is not None and not strides[total], 1)
            for size, strides in runs or [(1, [1] * len(views))]
        ]
        if total is not None and all(0 in view.strides for view in self.targets):
            # Follow the memory of a source that is not broadcast, as it may be transposed.
            for number in range(len(self.sources)):
                if all(axis.strides[number] for axis in axes):
                    return sorted(axes, key=lambda axis: -abs(axis.strides[number]))
        return axes

    def _tiled(self, axes: list[Axis], lanes: int) -> list[Axis]:
        *outer, inner = axes
        width = min(lanes * _REGISTERS_PER_TILE, 64)
        columns, rows = inner.size if inner.size < width + lanes else width, 1
        entire: list[Axis] = []  # Short axes that lie wholly within a tile.
        far_apart = [number for number, stride in enumerate(inner.strides) if abs(stride) > 4]
        across = [a for a in outer if any(a.strides[number] == 1 for number in far_apart)]
        if across and inner.size >= 4:  # A square tile uses whole vectors of a transposed view.
            outer = [*(axis for axis in outer if axis is not across[0]), across[0]]
            columns, rows = min(inner.size, lanes, 8), min(lanes, 8)
            if _collides(outer[-1], inner):
                (down, patch_rows), (along, inner) = _split(outer.pop()), _split(inner)
                outer += [down, along, patch_rows]
        elif 2 * len(far_apart) > len(inner.strides):  # Each lane is moved apart anyway.
            columns = min(inner.size, lanes, 8)
        elif inner.size % width and inner.size < 8 * width and self._branches():
            # Across a branch, LLVM breaks up a vector of odd length that fills several registers.
            columns = min(inner.size, lanes)
            rows = min(lanes // columns, 16) if outer else 1
        elif outer and inner.size < lanes:
            rows, short = min(lanes, 16), inner.size
            reduces = any(axis.is_reduced for axis in axes)  # Folding such tiles is slow.
            while len(outer) > 1 and not reduces and (short := short * outer[-1].size) <= rows:
                entire.insert(0, outer[-1]._replace(tile=outer.pop().size))
        elif outer and outer[-1].is_reduced and not inner.is_reduced and columns < inner.size:
            columns, rows = (
                max(width // 2, lanes),
                4,
            )  # The totals go to memory once for these rows.
        if rows > 1:
            outer[-1] = outer[-1]._replace(tile=min(rows, outer[-1].size))
        return [*outer, *entire, inner._replace(tile=columns)]

    def _branches(self) -> bool:
        primitives = [PRIMITIVES.get(statement.primitive) for statement in self.statements]
        return self.may_fail or any(primitive and primitive.branches for primitive in primitives)

    def _choose_split(self) -> int:
        first = self.axes[0]
        longest = _PART_ELEMENTS * (_LONG_ROWS if first.size >= _ENOUGH_ROWS else 1)
        if not first.is_reduced and self.size // first.size <= longest:
            return 0
        for number, axis in enumerate(self.axes):
            if axis.size >= (512 if axis.is_reduced else 16 * axis.tile):
                return number
        return max(range(len(self.axes)), key=lambda number: self.axes[number].size)

    def _is_by_rows(self, view: View, number: int) -> bool:
        split = self.axes[self.split]
        if split.is_reduced or view.shifts or view in self._tables:
            return False
        reaches = [(a.size - 1) * a.strides[number] for a in self.axes if a is not split]
        lowest = view.offset + sum(reach for reach in reaches if reach < 0)
        highest = view.offset + sum(reach for reach in reaches if reach > 0)
        stride = split.strides[number]
        return stride * split.size == view.buffer.size and lowest >= 0 and highest < stride

    def _estimate_arithmetic(self, lanes: int) -> float:
        cycles = sum(
            PRIMITIVES[s.primitive].cycles if s.primitive in PRIMITIVES else 2
            for s in self.statements
        )
        inner = self.axes[-1]
        cycles += sum(0.5 if abs(stride) <= 1 else lanes / 2 for stride in inner.strides)
        vectors = max(self.size / lanes, 3)  # One vector waits for each result in turn.
        rows = self.size / math.prod(a.size for a in self.axes if a.is_reduced)
        folding = rows if inner.is_reduced else 0
        return vectors * cycles / _CYCLES_PER_NANOSECOND + folding

    def _estimate_traffic(self) -> float:
        traffic = 0.0
        for view in (access.view for access in self.accesses):
            touched = min(view.buffer.size, self.size) * view.dtype.itemsize
            traffic += touched / _BYTES_PER_NANOSECOND if touched > _CACHE_BYTES else 0
            if view in self._tables and view.buffer.nbytes > _CACHE_BYTES:  # Each read may miss.
                traffic += 3 * self.size / math.prod(n for n in view.shape[-1:] if view.strides[-1])
        return traffic

    def can_stream(self, view: View) -> bool:
        number = len(self.sources) + self.targets.index(view)
        *outer, inner = self.axes
        counts = [view.offset, inner.tile, *(axis.strides[number] for axis in outer)]
        is_aligned = not view.shifts and all(
            n * view.dtype.itemsize % LINE_BYTES == 0 for n in counts
        )
        is_plain = inner.strides[number] == 1 and all(axis.tile == 1 for axis in outer)
        return is_aligned and is_plain and view.dtype != BOOL

    def may_overwrite(self, source: Buffer, target: Buffer) -> bool:
        views = [a.view for a in self.accesses if a.view.buffer in (source, target)]
        is_shift = any(buffer is source for a in self.accesses for buffer, _ in a.view.shifts)
        is_alike = len({view._replace(buffer=source) for view in views}) == 1
        is_one_to_one = views[0].strides.count(0) == views[0].shape.count(1)
        return is_alike and is_one_to_one and not is_shift and self._tables.isdisjoint(views)

    def emit(self, code: Code, span: Span) -> None:
        axes, axis = list(self.axes), self.axes[self.split]
        block = self.part or span.block
        if block < axis.size and self.extent > 1:
            axes[self.split] = axis._replace(tile=math.gcd(1 << axis.tile.bit_length() - 1, block))
        views = [access.view for access in self.accesses]
        writer = NestWriter(code, self.statements, views, len(self.sources), axes, span.fault)
        writer.streamed = {
            view
            for view in self.targets
            if view.buffer.home in span.streamed and self.can_stream(view)
        }
        for pointer, row_bytes in span.upcoming:
            writer.prefetch(pointer, row_bytes * self.extent / self.size)
        if not self.part:
            bounds = (span.begin, span.end) if self.extent > 1 else (0, axis.size)
            writer.write(span.pointers, self.split, *bounds)
            return
        totals = {statement.target for statement in self.statements if statement.reduces}
        with code.loop(span.begin, span.end) as part:
            pointers = [
                code.offset(pointer, view.dtype, part * (view.buffer.size // self.extent))
                if view in totals
                else pointer
                for view, pointer in zip(views, span.pointers, strict=True)
            ]
            begin = part * self.part
            writer.write(pointers, self.split, begin, (begin + self.part).at_most(axis.size))
