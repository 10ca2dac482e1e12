"""Lowers a contraction in its quickest form: which axis has the lanes, and what is packed.

The operands are views that broadcast together, and whose last `rank` axes are summed over.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from repertory.executors.native.dense.cells import Contraction
from repertory.executors.native.dense.packing import in_order, is_constant, pack
from repertory.executors.native.dense.tiling import (
    L1_BYTES,
    L2_BYTES,
    LEFT,
    RESULT,
    RIGHT,
    Axis,
    Tiling,
    ceiling,
    choose_tiling,
)
from repertory.executors.native.plan import Plan, UnsupportedError
from repertory.executors.native.views import View, merge_axes

# Cycles for each byte.
_COPYING = 0.04
_TRANSPOSING = 0.15
_FETCHING = 0.2  # From beyond a core's own caches, and back.

_STREAMING_BOTH = 1.6  # As measured. An argument's vectors seldom start on a line of the cache.
_WORTH_PACKING = 6  # Times that each element is read.
_FAR_BYTES = 2**10  # Rows this far apart fall in few of the cache's sets.
_SLAB_BYTES = 2**22
_MAX_SLABS = 16

# When a long sum is split into parts.
_PART_COST = 500_000  # The most nanoseconds that one tile may take.
_WORTH_SHARING = 100_000  # Work that takes longer gets at least `_FEWEST_CELLS`.
_FEWEST_CELLS = 8
_STREAMED_BYTES = 2**21
_READS_PER_PARTIAL = 32  # This keeps the partial results small beside the operands.


class _Form(NamedTuple):
    cycles: float
    left: View
    right: View
    order: list[int]  # Of the output axes, in the loops and in the result's memory.
    tiling: Tiling
    packs: bool


def copy_cycles(size: int, *, transposes: bool) -> float:
    """`size` is in bytes."""
    return size * ((_TRANSPOSING if transposes else _COPYING) + _FETCHING * (size > 2 * L2_BYTES))


def estimate(plan: Plan, left: View, right: View, rank: int) -> float:
    """The cycles that `contract` would take."""
    return _best_form(plan, *_merged(left, right, rank)).cycles


def contract(plan: Plan, left: View, right: View, rank: int) -> View:
    if left.dtype.itemsize < 4:
        raise UnsupportedError
    shape = np.broadcast_shapes(left.shape, right.shape)[:-rank]
    left, right, rank = _merged(left, right, rank)
    form = _best_form(plan, left, right, rank)
    parts = _count_parts(form)
    if parts > 1 and left.shape[-rank] > 1:
        return plan.reshape(_in_parts(plan, left, right, rank, parts), shape)
    return plan.reshape(_add_step(plan, form), shape)


def _merged(left: View, right: View, rank: int) -> tuple[View, View, int]:
    """The same views with one shape and the fewest axes, of which each kind has at least one."""
    shape = np.broadcast_shapes(left.shape, right.shape)
    strides = [view.broadcast(shape).strides for view in (left, right)]
    outputs, depths = (
        merge_axes(shape[part], [each[part] for each in strides]) or [(1, [0, 0])]
        for part in (slice(-rank), slice(-rank, None))
    )
    sizes, steps = zip(*outputs, *depths, strict=True)
    of_left, of_right = zip(*steps, strict=True)
    return left.restrided(sizes, of_left), right.restrided(sizes, of_right), len(depths)


def _count_parts(form: _Form) -> int:
    """It does not depend on the number of threads, so that results do not either."""
    tiling = form.tiling
    cost, tiles = tiling.nanoseconds, tiling.tile_count
    parts = math.ceil(cost / tiles / _PART_COST)
    if cost > _WORTH_SHARING:
        parts = max(parts, _FEWEST_CELLS // tiles)
    if tiling.outputs[-1].has_lanes and not is_constant(form.right):
        # The depth is the slow axis in memory, so each part reads one run of it.
        reads = tiling.bytes_of(LEFT) + tiling.bytes_of(RIGHT)
        is_reread = _is_reread(tiling, LEFT) or _is_reread(tiling, RIGHT)
        batch = math.prod(axis.size for axis in tiling.outputs[:-1] if axis.is_batch)
        run = batch * (L2_BYTES if is_reread else _STREAMED_BYTES)
        parts = max(parts, reads // max(run, _READS_PER_PARTIAL * tiling.result_bytes))
    return parts


def _in_parts(plan: Plan, left: View, right: View, rank: int, parts: int) -> View:
    """A long sum with few results is done in parts, so that it can be shared out and paused."""
    axis = len(left.shape) - rank
    length = ceiling(left.shape[axis], parts)
    count, rest = divmod(left.shape[axis], length)

    def stacked(view: View) -> View:
        part = view.slice(axis, 0, length)
        return view.restrided((count, *part.shape), (length * view.strides[axis], *part.strides))

    total = plan.reduce("AddV2", contract(plan, stacked(left), stacked(right), rank), [0])
    if not rest:
        return total
    ends = [view.slice(axis, count * length, rest) for view in (left, right)]
    return plan.compute("AddV2", total, contract(plan, ends[0], ends[1], rank))


def _best_form(plan: Plan, left: View, right: View, rank: int) -> _Form:
    """The lanes run along an output axis, along the last depth, or at worst along nothing."""
    axes = range(len(left.shape))
    forms = [
        _form(plan, first, second, lane, rank)
        for first, second in ((left, right), (right, left))
        if second is right or _can_pack(second)  # Swapping is for the sake of packing.
        for lane in [*reversed(axes[:-rank]), axes[-1]]
        if _can_have_lanes(first, second, lane)
    ]
    return min([*forms, _form(plan, left, right, None, rank)], key=lambda form: form.cycles)


def _can_have_lanes(left: View, right: View, lane: int) -> bool:
    """Each operand has to be contiguous or constant along them, but the right one can be packed."""
    of_left, of_right = left.strides[lane], right.strides[lane]
    is_depth = lane == len(left.shape) - 1
    if not of_right:  # If the left can be packed, it is better off on the right.
        return of_left == 1 and not is_depth and not _can_pack(left)
    return (of_left == 1 or not (of_left or is_depth)) and (of_right == 1 or _can_pack(right))


def _distinct(view: View) -> View:
    """Without the repeats that broadcasting made."""
    shape = [size if stride else 1 for size, stride in zip(view.shape, view.strides, strict=True)]
    return view.restrided(shape, view.strides)


def _can_pack(view: View) -> bool:
    """Windows overlap, so a copy of them could be many times as large as their image."""
    return _distinct(view).size <= view.buffer.size


def _form(plan: Plan, left: View, right: View, lane: int | None, rank: int) -> _Form:
    walks = enumerate(zip(left.shape, left.strides, right.strides, strict=True))
    axes = [Axis(size, (a, b, 0), number == lane) for number, (size, a, b) in walks]
    order = sorted(range(len(axes) - rank), key=lambda number: number == lane)
    outputs = tuple(axes[number] for number in order)
    tiling = choose_tiling(outputs, tuple(axes[-rank:]), left.dtype.itemsize, plan.target)
    stride = 0 if lane is None else right.strides[lane]
    packs = _can_pack(right) and _is_worth_packing(right, tiling) if stride == 1 else bool(stride)
    cycles = tiling.cycles * (_STREAMING_BOTH if _streams_both(tiling) else 1)
    if packs and not is_constant(right):
        cycles += copy_cycles(tiling.bytes_of(RIGHT), transposes=stride != 1)
    if _is_far(tiling, LEFT, L2_BYTES):
        cycles += copy_cycles(tiling.bytes_of(LEFT), transposes=True)
    if order != sorted(order):
        cycles += copy_cycles(tiling.result_bytes, transposes=True)
    return _Form(cycles, left, right, order, tiling, packs)


def _streams_both(tiling: Tiling) -> bool:
    """Whether two large matrices are multiplied as dot products, with whole vectors from each."""
    rows = math.prod(axis.size for axis in tiling.outputs if axis.is_row)
    columns = math.prod(axis.size for axis in tiling.outputs if axis.is_column)
    depth = tiling.depths[-1]
    is_large = max(rows, columns) * depth.size * tiling.itemsize > L1_BYTES
    return len(tiling.depths) == 1 and depth.has_lanes and is_large and min(rows, columns) >= 16


def _is_worth_packing(right: View, tiling: Tiling) -> bool:
    return is_constant(right) or (_is_far(tiling, RIGHT, L1_BYTES) and _is_reread(tiling, RIGHT))


def _is_far(tiling: Tiling, operand: int, room: int) -> bool:
    """Whether each term of a sum is in another row of an operand that outgrows a cache."""
    depth = tiling.depths[-1]
    stride = abs(depth.strides[operand]) * tiling.itemsize
    is_long = depth.size * stride > L1_BYTES
    return stride >= _FAR_BYTES and is_long and tiling.bytes_of(operand) > room


def _is_reread(tiling: Tiling, operand: int) -> bool:
    others = [axis for axis in tiling.outputs if not axis.strides[operand]]
    return math.prod(ceiling(axis.size, axis.tile) for axis in others) >= _WORTH_PACKING


def _add_step(plan: Plan, form: _Form) -> View:
    """A large operand that has to be copied is copied, and then used, a slab at a time."""
    _, left, right, order, tiling, packs = form
    is_reread = _is_far(tiling, LEFT, L2_BYTES) and _is_reread(tiling, LEFT)
    copies = [is_reread and _can_pack(left) and tiling.outputs[-1].is_column, packs]
    is_padded = packs and is_constant(right)
    result = plan.new(left.dtype, [axis.size for axis in tiling.outputs])
    tiling = tiling.with_strides(RESULT, result.strides, [0] * len(tiling.depths))

    def copied(operand: int, view: View, tiling: Tiling) -> tuple[View, Tiling]:
        if not copies[operand]:
            return view, tiling
        if operand == RIGHT:
            return pack(plan, view, tiling)
        view = in_order(plan, _distinct(view)).broadcast(view.shape)
        walks = [view.strides[number] for number in order], view.strides[len(order) :]
        return view, tiling.with_strides(LEFT, *walks)

    views = [left, right]
    number, slabs = _slabs(
        tiling, [i for i in (LEFT, RIGHT) if copies[i] and not is_constant(views[i])]
    )
    moving = [i for i in (LEFT, RIGHT) if tiling.outputs[number].strides[i]]
    for i in sorted({LEFT, RIGHT}.difference(moving)):
        views[i], tiling = copied(i, views[i], tiling)
    for start, size in slabs:
        parts, part = [*views, result.slice(number, start, size)], tiling.with_size(number, size)
        for i in moving:
            parts[i], part = copied(i, views[i].slice(order[number], start, size), part)
        plan.add(Contraction(parts, part, plan.threads, is_padded=is_padded))
    return result.untranspose(order)


def _slabs(tiling: Tiling, copied: list[int]) -> tuple[int, list[tuple[int, int]]]:
    """The output axis that cuts up the largest of these, and each slab's start and size."""
    operand = max(copied, key=tiling.bytes_of, default=RIGHT)
    tiles = [axis.size // axis.tile if axis.strides[operand] else 0 for axis in tiling.outputs]
    number = tiles.index(most := max(tiles))
    axis, count = tiling.outputs[number], tiling.bytes_of(operand) // _SLAB_BYTES
    if not copied or (count := min(count, most, _MAX_SLABS)) < 2:
        return number, [(0, axis.size)]
    starts = range(0, most * axis.tile, ceiling(most, count) * axis.tile)
    return number, [(start, end - start) for start, end in itertools.pairwise([*starts, axis.size])]
