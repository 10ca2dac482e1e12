"""Where a batch's rows lie in a tensor, and whether a constant is the same for each of them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from repertory.graph.tensors import Array, Shape
from repertory.kernels.layout import along


class Place(NamedTuple):
    """Position `i` along `axis` belongs to row `i // inner % rows`.

    So the rows can be followed into an axis that a reshape has merged with its neighbours.
    """

    axis: int
    inner: int = 1

    def reshaped(self, old: Shape, new: Shape, rows: int) -> Place | None:
        """None if the reshape spreads the rows over several axes."""
        if not (sizes := _known(new)) or not (before := _known(old)):
            return None
        stride = math.prod(before[self.axis + 1 :]) * self.inner
        if not all(sizes):  # An empty tensor has no strides to go by.
            return self if before[: self.axis + 1] == sizes[: self.axis + 1] else None
        for axis, size in enumerate(sizes):
            step = math.prod(sizes[axis + 1 :])
            if stride % step == 0 and step * size % (stride * rows) == 0:
                return Place(axis, stride // step)
        return None

    def is_alike_in(self, array: Array, rows: int) -> bool:
        """Whether every row would meet the same values there."""
        shape = array.shape
        if not array.size or not array.strides[self.axis]:
            return True
        split = (*shape[: self.axis], -1, rows, self.inner, *shape[self.axis + 1 :])
        return _repeats(array.reshape(split), self.axis + 1)


def _repeats(array: Array, axis: int) -> bool:
    """Whether all the slices along `axis` are equal."""
    if not array.size or not array.strides[axis]:
        return True
    slices = np.moveaxis(array, axis, 0)
    corner = slices[(slice(None), *[slice(2)] * (array.ndim - 1))]  # It nearly always settles it.
    return all(
        np.array_equal(part, np.broadcast_to(part[:1], part.shape), array.dtype.kind in "fc")
        for part in (corner, slices)
    )


def essence(array: Array) -> Array:
    """A constant with each axis cut to its shortest period: the same at every batch size."""
    if not array.size:
        return array.reshape(0)
    for axis, size in enumerate(array.shape):
        small = [n for n in range(1, math.isqrt(size) + 1) if not size % n]
        for period in [*small, *(size // n for n in reversed(small))]:
            if period == size or _differ(array.flat[0], array[(*along(axis, period), ...)].flat[0]):
                continue
            if Place(axis, period).is_alike_in(array, size // period):
                array = array[along(axis, slice(period))]
                break
    return array.squeeze()


def _differ(a: Array, b: Array) -> bool:
    return bool(a != b and a == a)  # NaN repeats too.


def _known(shape: Shape) -> tuple[int, ...]:
    return () if shape is None or None in shape else shape  # type: ignore[return-value]
