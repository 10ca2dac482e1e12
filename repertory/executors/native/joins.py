"""Lets a nest read the pieces of a join where they lie, so that pads and rolls need no copy.

The nest is cut into patches, within each of which every operand is one strided view.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from repertory.executors.native.ir import Code
from repertory.executors.native.nests import Nest
from repertory.executors.native.steps import Access, Join, Span, Statement, Step
from repertory.executors.native.target import Target
from repertory.executors.native.views import Buffer, View, whole


class Patch(NamedTuple):
    """A box within a nest."""

    corner: Sequence[int]
    shape: Sequence[int]
    stand_ins: dict[View, View]  # For the nest's views of joins, the parts of pieces to read here.

    def part_of(self, view: View) -> View:
        return self.stand_ins.get(view) or view.box(self.corner, self.shape)

    def restrict(self, statement: Statement) -> Statement:
        operands = [*map(self.part_of, statement.operands)]
        return statement.with_views(operands, self.part_of(statement.target))

    def narrowed(self, corner: Sequence[int], shape: Sequence[int]) -> Patch:
        stand_ins = {view: part.box(corner, shape) for view, part in self.stand_ins.items()}
        return Patch([*map(operator.add, self.corner, corner)], shape, stand_ins)


def cut(patches: list[Patch], sources: Iterable[View], join: Join, most: int) -> list[Patch] | None:
    """Patches that no longer read the join. None if there are too many, or they are not boxes."""
    for source in sources:
        finer = []
        for patch in patches:
            view = patch.part_of(source)
            if view.buffer is not join.target.buffer:
                finer.append(patch)
                continue
            if (place := _locate(view, join.target)) is None:
                return None
            for corner, part in _overlaps(view, *place, join):
                finer.append(patch.narrowed(corner, part.shape))
                finer[-1].stand_ins[source] = part
        if len(patches := finer) > most:
            return None
    return patches


def _locate(view: View, joined: View) -> tuple[list[int], list[int | None]] | None:
    """If the view is a box of the join: its corner, and the axis that each of its own follows."""
    walks = list(zip(joined.shape, joined.strides, strict=True))
    corner = [view.offset // stride % size if stride else 0 for size, stride in walks]
    axes: list[int | None] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        axis = joined.strides.index(stride) if stride and stride in joined.strides else None
        if size > 1 and (axis is None or axis in axes or corner[axis] + size > joined.shape[axis]):
            return None
        axes.append(axis)
    return None if view.shifts else (corner, axes)


def _overlaps(
    view: View, corner: Sequence[int], axes: Sequence[int | None], join: Join
) -> Iterator[tuple[list[int], View]]:
    """For each piece that the view meets: where in the view, and that part of the piece."""
    sizes = dict(zip(axes, view.shape, strict=True))
    ends = [start + sizes.get(axis, 1) for axis, start in enumerate(corner)]
    for start, piece in join.pieces:
        lows = [*map(max, corner, start)]
        highs = map(min, ends, map(operator.add, start, piece.shape))
        if min(shape := [*map(operator.sub, highs, lows)]) > 0:
            part = piece.box([*map(operator.sub, lows, start)], shape)
            walks = [
                (0, 1, 0) if a is None else (lows[a] - corner[a], shape[a], part.strides[a])
                for a in axes
            ]
            within, lengths, strides = zip(*walks, strict=True)
            yield list(within), part.restrided(lengths, strides)


def _origin(view: View) -> View:
    return whole(view.buffer, [view.buffer.size])._replace(shifts=view.shifts)


class Patchwork(Step):
    """A nest for each patch. They advance together, so that edges are done while still cached."""

    def __init__(
        self,
        statements: Sequence[Statement],
        patches: Sequence[Patch],
        stored: Collection[Buffer],
        target: Target,
    ) -> None:
        self._nests = [Nest([*map(p.restrict, statements)], stored, target) for p in patches]
        largest = max(self._nests, key=lambda nest: nest.size)
        self.extent, self.tile, self.may_fail = largest.extent, largest.tile, largest.may_fail
        self.cost = sum(nest.cost for nest in self._nests)
        accesses = [Access(_origin(a.view), a.writes) for n in self._nests for a in n.accesses]
        self.accesses = list(dict.fromkeys(accesses))

    def emit(self, code: Code, span: Span) -> None:
        origins = dict(zip([access.view for access in self.accesses], span.pointers, strict=True))
        for nest in self._nests:
            views = [access.view for access in nest.accesses]
            pointers = [code.offset(origins[_origin(v)], v.dtype, v.offset) for v in views]
            block = nest.extent if span.block >= self.extent else 1 << nest.tile.bit_length() - 1
            begin, end = (
                row.equals(self.extent).select(
                    nest.extent, row * (nest.extent // block) / self.extent * block
                )
                for row in map(code.index, (span.begin, span.end))
            )
            with code.when(begin < end):
                nest.emit(code, Span(pointers, begin, end, block, span.scratch, span.fault))
