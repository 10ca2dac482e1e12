"""Copies an operand into the order in which the kernel reads it. A constant is copied just once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from repertory.executors.native.dense.tiling import RIGHT, Axis, Tiling, ceiling
from repertory.executors.native.plan import Plan
from repertory.executors.native.stages import ALIGNMENT
from repertory.executors.native.views import View
from repertory.graph.tensors import Array, DType


def is_constant(view: View) -> bool:
    return view.buffer.contents is not None and not view.shifts


def reshaped(plan: Plan, view: View, shape: Sequence[int]) -> View:
    """As `Plan.reshape`, but a constant stays one."""
    if not is_constant(view):
        return plan.reshape(view, shape)
    return view.reshape(shape) or plan.derived(view.dtype, shape, lambda: np.array(view.known()))


def pack(plan: Plan, right: View, tiling: Tiling) -> tuple[View, Tiling]:
    """Lay it out as [other outputs, panels, depths, a panel's lanes], in whole vectors."""
    outputs, depths = list(tiling.outputs), list(tiling.depths)
    last = outputs[-1]
    has_panels = last.has_lanes and not last.is_row
    # The tile's last vector may be only partly used, and a panel starts at a multiple of the tile.
    size = _rounded(last.tile, tiling.lanes) if has_panels else 1
    walk: list[
        tuple[int, int, int]
    ] = []  # The size and both strides of each axis, innermost first.
    for axes in (depths, outputs):
        for number, axis in reversed(list(enumerate(axes))):
            if has_panels and axis.has_lanes:
                panel = size
                axes[number] = axis.with_stride(RIGHT, max(1, size // axis.tile))
                size *= ceiling(axis.size, axis.tile)
            elif not axis.is_row:
                walk.append((axis.size, axis.strides[RIGHT], size))
                axes[number] = axis.with_stride(RIGHT, size)
                size *= _rounded(axis.size, tiling.lanes if axis.has_lanes else 1)
    pieces = _panels(last, panel, walk) if has_panels else [(walk, 0, 0)]
    packed = _copy(plan, right, size, pieces)
    return packed, tiling._replace(outputs=tuple(outputs), depths=tuple(depths))


Walk = list[tuple[int, int, int]]
Piece = tuple[Walk, int, int]  # And where it starts in the source and in the copy.


def _panels(axis: Axis, panel: int, walk: Walk) -> list[Piece]:
    stride, (count, rest) = axis.strides[RIGHT], divmod(axis.size, axis.tile)
    pieces = [([(axis.tile, stride, 1), *walk, (count, axis.tile * stride, panel)], 0, 0)]
    if rest:
        pieces.append(([(rest, stride, 1), *walk], count * axis.tile * stride, count * panel))
    return pieces


def _copy(plan: Plan, source: View, size: int, pieces: Sequence[Piece]) -> View:
    def sides(copy: View) -> list[tuple[View, View]]:
        pairs = []
        for walk, start, target_start in pieces:
            shape, strides, target_strides = zip(*(walk[::-1] or [(1, 0, 0)]), strict=True)
            target = copy.restrided(shape, target_strides, target_start)
            pairs.append((target, source.restrided(shape, strides, start)))
        return pairs

    def make() -> Array:
        array = _aligned_zeros(size, source.dtype)
        for target, piece in sides(copy):
            strides = [stride * array.itemsize for stride in target.strides]
            as_strided(array[target.offset :], target.shape, strides)[...] = piece.known()
        return array

    if is_constant(source):
        copy = plan.derived(source.dtype, [size], make)
    else:
        copy = plan.new(source.dtype, [size])
        for target, piece in sides(copy):
            plan.write(target, piece)
    return copy


def _rounded(size: int, unit: int) -> int:
    return ceiling(size, unit) * unit


def _aligned_zeros(size: int, dtype: DType) -> Array:
    room = np.zeros(size + ALIGNMENT, dtype)
    start = -room.ctypes.data % ALIGNMENT // dtype.itemsize
    return room[start : start + size]
