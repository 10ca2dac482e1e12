"""Lowers a contraction in its quickest form: which axis has the lanes, and what is packed.

The operands are views that broadcast together, and whose last `rank` axes are summed over.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from repertory.executors.native.dense.cells import CYCLES_PER_NANOSECOND, Contraction
from repertory.executors.native.dense.packing import is_constant, pack
from repertory.executors.native.dense.tiling import (
    L1_BYTES,
    LEFT,
    RESULT,
    RIGHT,
    Axis,
    Tiling,
    ceiling,
    choose_tiling,
)
from repertory.executors.native.plan import Plan, UnsupportedError
from repertory.executors.native.views import View, dense_strides, merge_axes

# For each element.
COPY_CYCLES = 0.15
TRANSPOSE_CYCLES = 0.6

_WORTH_PACKING = 6  # Times that each element is read.
_LONGEST_TILE = 200_000 * CYCLES_PER_NANOSECOND
_WORTH_SHARING = 100_000 * CYCLES_PER_NANOSECOND
_FEWEST_TILES = 8


class _Form(NamedTuple):
    cycles: float
    left: View
    right: View
    order: list[int]  # Of the output axes, in the loops and in the result's memory.
    tiling: Tiling
    packs: bool


def estimate(plan: Plan, left: View, right: View, rank: int) -> float:
    """The cycles that `contract` would take."""
    return _best_form(plan, *_merged(left, right, rank)).cycles


def contract(plan: Plan, left: View, right: View, rank: int) -> View:
    if left.dtype.itemsize < 4:
        raise UnsupportedError
    shape = np.broadcast_shapes(left.shape, right.shape)[:-rank]
    left, right, rank = _merged(left, right, rank)
    form = _best_form(plan, left, right, rank)
    tiles = form.tiling.tile_count
    parts = math.ceil(form.tiling.cycles / tiles / _LONGEST_TILE)
    if form.tiling.cycles > _WORTH_SHARING:
        parts = max(parts, _FEWEST_TILES // tiles)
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
    forms = [*_forms(plan, left, right, rank), *_forms(plan, right, left, rank, is_swapped=True)]
    return min(forms, key=lambda form: form.cycles)


def _forms(
    plan: Plan, left: View, right: View, rank: int, *, is_swapped: bool = False
) -> Iterator[_Form]:
    """Only the right operand is ever packed, and windows never are, as that would repeat them."""
    axes = [
        Axis(n, (a, b, 0)) for n, a, b in zip(left.shape, left.strides, right.strides, strict=True)
    ]
    count = len(axes) - rank
    elements = math.prod(axis.size for axis in axes if not axis.is_row)
    can_pack = elements <= right.buffer.size
    for lane in [*reversed(range(count)), len(axes) - 1, None]:
        if lane is None:
            is_possible, must_pack = not is_swapped, False
        else:
            strides = axes[lane].strides
            must_pack = strides[RIGHT] not in (0, 1)
            is_possible = strides[LEFT] in (0, 1) and any(strides) and (can_pack or not must_pack)
            is_possible &= lane < count or all(strides[:RESULT])
            is_possible &= not is_swapped or (can_pack and bool(strides[RIGHT]))
        if not is_possible:
            continue
        marked = [axis._replace(has_lanes=number == lane) for number, axis in enumerate(axes)]
        order = sorted(range(count), key=lambda number: number == lane)
        outputs = tuple(marked[number] for number in order)
        tiling = choose_tiling(outputs, tuple(marked[count:]), left.dtype.itemsize, plan.target)
        loads_vectors = lane is not None and not axes[lane].is_row
        packs = must_pack or (
            loads_vectors and can_pack and _is_worth_packing(right, tiling, elements)
        )
        cycles = tiling.cycles
        if packs and not is_constant(right):
            cycles += elements * (TRANSPOSE_CYCLES if must_pack else COPY_CYCLES)
        if order[-1] != count - 1:
            cycles += math.prod(left.shape[:count]) * TRANSPOSE_CYCLES
        yield _Form(cycles, left, right, order, tiling, packs)


def _is_worth_packing(right: View, tiling: Tiling, elements: int) -> bool:
    if is_constant(right):
        return True
    last = tiling.outputs[-1]
    reads = math.prod(ceiling(axis.size, axis.tile) for axis in tiling.outputs if axis.is_row)
    is_scattered = last.has_lanes and abs(tiling.depths[-1].strides[RIGHT]) > last.tile
    return is_scattered and reads >= _WORTH_PACKING and elements * right.dtype.itemsize > L1_BYTES


def _add_step(plan: Plan, form: _Form) -> View:
    _, left, right, order, tiling, packs = form
    result = plan.new(left.dtype, [axis.size for axis in tiling.outputs])
    pairs = zip(tiling.outputs, dense_strides(result.shape), strict=True)
    tiling = tiling._replace(outputs=tuple(axis.with_stride(RESULT, n) for axis, n in pairs))
    if packs:
        right, tiling = pack(plan, right, tiling)
    is_padded = packs and is_constant(right)
    plan.add(Contraction([left, right, result], tiling, plan.threads, is_padded=is_padded))
    return result.transpose(np.argsort(order).tolist())
