"""Where a tensor's elements are: a buffer, and strides into it. Sizes count elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from numpy.lib.stride_tricks import as_strided

from repertory.graph.tensors import Array, DType


class Buffer:
    """Memory that is yet to be placed. A constant has `contents`, which is asked for lazily."""

    __slots__ = ("_merged", "contents", "dtype", "size")

    def __init__(
        self, dtype: DType, size: int, contents: Callable[[], Array] | None = None
    ) -> None:
        self.dtype = dtype
        self.size = size
        self.contents = contents
        self._merged: Buffer | None = None

    @property
    def home(self) -> Buffer:
        """The buffer whose memory this one uses."""
        home = self
        while home._merged is not None:
            home = home._merged
        return home

    def merge_into(self, other: Buffer) -> None:
        self._merged = other

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class View(NamedTuple):
    """An axis of size 1 always has stride 0, so that equal views compare equal.

    Each of `shifts` is a buffer that holds one checked int64, and the stride that it moves by.
    """

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    shifts: tuple[tuple[Buffer, int], ...] = ()

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == dense_strides(self.shape)

    @property
    def is_whole(self) -> bool:
        return self.size == self.buffer.size and self.is_contiguous and not self.shifts

    @property
    def is_number(self) -> bool:
        """Whether it repeats one constant, which then goes into the code."""
        return self.buffer.contents is not None and self.buffer.size == 1 and not self.shifts

    @property
    def memory_order(self) -> list[int]:
        """Its axes, from the longest stride to the shortest. Repeated ones keep their places."""
        moving = sorted((-abs(stride), axis) for axis, stride in enumerate(self.strides) if stride)
        ranked = (axis for _, axis in moving)
        return [next(ranked) if stride else axis for axis, stride in enumerate(self.strides)]

    def known(self) -> Array | None:
        """The elements, if they are constant."""
        if self.buffer.contents is None or self.shifts:
            return None
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        flat = self.buffer.contents().reshape(-1)
        return as_strided(flat[self.offset :], self.shape, strides, writeable=False)

    def restrided(self, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
        steps = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
        return View(self.buffer, tuple(shape), tuple(steps), self.offset + offset, self.shifts)

    def broadcast(self, shape: Sequence[int]) -> View:
        if self.shape == shape:
            return self
        return self.restrided(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def transpose(self, axes: Sequence[int]) -> View:
        return self.restrided([self.shape[a] for a in axes], [self.strides[a] for a in axes])

    def untranspose(self, axes: Sequence[int]) -> View:
        return self.transpose(sorted(range(len(axes)), key=axes.__getitem__))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.restrided(shape, strides, start * self.strides[axis])

    def box(self, corner: Sequence[int], shape: Sequence[int]) -> View:
        return self.restrided(shape, self.strides, sum(map(operator.mul, corner, self.strides)))

    def without(self, axis: int) -> View:
        """The view at position 0 of this axis."""
        return self.transpose([a for a in range(len(self.shape)) if a != axis])

    def shifted(self, axis: int, index: View) -> View:
        """Move along an axis by an index from `Plan.checked_index`."""
        return self._replace(shifts=(*self.shifts, (index.buffer, self.strides[axis])))

    def reshape(self, shape: Sequence[int]) -> View | None:
        """None if strides cannot express it."""
        if self.shape == shape:
            return self
        runs = merge_axes(self.shape, [self.strides])
        strides = []
        left, stride = 1, 0
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, (stride,) = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.restrided(shape, strides[::-1])


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(0 if size == 1 else stride)
        stride *= size
    return tuple(strides[::-1])


def whole(buffer: Buffer, shape: Sequence[int]) -> View:
    return View(buffer, tuple(shape), dense_strides(shape))


def merge_axes(
    shape: Sequence[int], all_strides: Sequence[Sequence[int]]
) -> list[tuple[int, list[int]]]:
    """The fewest axes that walk every view in the same order: each one's size and strides."""
    runs: list[tuple[int, list[int]]] = []
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        strides = [of_view[axis] for of_view in all_strides]
        if runs and runs[-1][1] == [stride * size for stride in strides]:
            size *= runs.pop()[0]
        runs.append((size, strides))
    return runs
