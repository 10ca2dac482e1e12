"""Copies an operand into the order in which the kernel reads it. A constant is copied just once."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from repertory.executors.native.dense.tiling import RIGHT, Axis, Tiling, ceiling
from repertory.executors.native.plan import Plan, require_known
from repertory.executors.native.stages import ALIGNMENT
from repertory.executors.native.views import View
from repertory.graph.tensors import Array, DType

# By their contents, so that the programs for a model's several shapes hold one copy.
_packed: weakref.WeakValueDictionary[tuple[DType, bytes], Array] = weakref.WeakValueDictionary()


class _Walk(NamedTuple):
    size: int
    source_stride: int
    target_stride: int


class _Piece(NamedTuple):
    walks: Sequence[_Walk]  # The innermost comes first.
    source_start: int = 0
    target_start: int = 0

    def views(self, target: View, source: View) -> tuple[View, View]:
        shape, source_strides, target_strides = zip(*reversed(self.walks), strict=True)
        return (
            target.restrided(shape, target_strides, self.target_start),
            source.restrided(shape, source_strides, self.source_start),
        )


def is_constant(view: View) -> bool:
    return view.buffer.contents is not None and not view.shifts


def in_order(plan: Plan, view: View) -> View:
    """As `Plan.contiguous`, but a constant stays one."""
    if view.is_contiguous or not is_constant(view):
        return plan.contiguous(view)
    return plan.derived(view.dtype, view.shape, lambda: require_known(view))


def reshaped(plan: Plan, view: View, shape: Sequence[int]) -> View:
    return view.reshape(shape) or plan.reshape(in_order(plan, view), shape)


def pack(plan: Plan, right: View, tiling: Tiling) -> tuple[View, Tiling]:
    """Lay it out as [other outputs, panels, depths, a tile's lanes], in whole vectors."""
    outputs, depths = list(tiling.outputs), list(tiling.depths)
    last = outputs[-1]
    size = panel = _rounded(last.tile, tiling.lanes) if last.has_lanes else 1
    walks = []
    for axes in (depths, outputs):
        for number, axis in reversed(list(enumerate(axes))):
            if axes is outputs and axis.has_lanes:  # Positions on it are multiples of the tile.
                axes[number], panel = axis.with_stride(RIGHT, size // axis.tile), size
                size *= ceiling(axis.size, axis.tile)
            elif not axis.is_row:
                walks.append(_Walk(axis.size, axis.strides[RIGHT], size))
                axes[number] = axis.with_stride(RIGHT, size)
                size *= _rounded(axis.size, tiling.lanes if axis.has_lanes else 1)
    pieces = _panels(last, panel, walks) if last.has_lanes else [_Piece(walks)]
    packed = _copy(plan, right, size, pieces)
    return packed, tiling._replace(outputs=tuple(outputs), depths=tuple(depths))


def _panels(axis: Axis, panel: int, walks: Sequence[_Walk]) -> list[_Piece]:
    stride, (count, rest) = axis.strides[RIGHT], divmod(axis.size, axis.tile)
    across = _Walk(count, axis.tile * stride, panel)
    pieces = [_Piece([_Walk(axis.tile, stride, 1), *walks, across])]
    if rest:
        starts = count * across.source_stride, count * panel
        pieces.append(_Piece([_Walk(rest, stride, 1), *walks], *starts))
    return pieces


def _copy(plan: Plan, source: View, size: int, pieces: Sequence[_Piece]) -> View:
    def make() -> Array:
        array = _aligned_zeros(size, source.dtype)
        for target, values in (piece.views(copy, source) for piece in pieces):
            strides = [stride * array.itemsize for stride in target.strides]
            as_strided(array[target.offset :], target.shape, strides)[...] = values.known()
        return _packed.setdefault((array.dtype, hashlib.sha256(array.data).digest()), array)

    if is_constant(source):
        copy = plan.derived(source.dtype, [size], make)
    else:
        copy = plan.new(source.dtype, [size])
        for piece in pieces:
            plan.write(*piece.views(copy, source))
    return copy


def _rounded(size: int, unit: int) -> int:
    return ceiling(size, unit) * unit


def _aligned_zeros(size: int, dtype: DType) -> Array:
    room = np.zeros(size + ALIGNMENT, dtype)
    start = -room.ctypes.data % ALIGNMENT // dtype.itemsize
    return room[start : start + size]
