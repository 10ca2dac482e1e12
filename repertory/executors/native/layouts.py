"""How a large array that is not in C order is read where it lies, with no copy."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from repertory.executors.native.views import Buffer, View, whole
from repertory.graph.tensors import Array, DType, TensorSpec

NOT_WORTH_COPYING = 2**16  # Bytes. A smaller input is put in C order on its way in.
_MAX_COPIED = 2**22  # Elements.


class Layout(NamedTuple):
    """Strides count elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, array: Any) -> Layout | None:
        """None for an array that is better copied, or that needs neither."""
        if not is_awkward(array) or not array.flags.aligned or not array.dtype.isnative:
            return None
        if any(stride % array.itemsize for stride in array.strides):
            return None  # NumPy aligns a complex number only as it does its parts.
        return cls(array.dtype, array.shape, tuple([n // array.itemsize for n in array.strides]))

    def _reaches(self) -> list[int]:
        return [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]

    @property
    def span(self) -> TensorSpec:
        """The vector that runs from the array's lowest element to its highest."""
        return TensorSpec(self.dtype, (1 + sum(map(abs, self._reaches())),))

    @property
    def is_too_large_to_copy(self) -> bool:
        """Broadcasts and sliding windows can be far larger than their memory."""
        size = math.prod(self.shape)
        return size > max(_MAX_COPIED, 2 * sum(map(abs, self._reaches())))

    def span_of(self, array: Array) -> Array:
        lowest = array[tuple([slice(None, None, -1 if n < 0 else 1) for n in self.strides])]
        return as_strided(lowest, self.span.shape, (array.itemsize,), writeable=False)  # type: ignore[arg-type]

    def view(self, span: Buffer) -> View:
        first = -sum(reach for reach in self._reaches() if reach < 0)
        return whole(span, [span.size]).restrided(self.shape, self.strides, first)


def is_awkward(array: Any) -> bool:
    return (
        type(array) is np.ndarray
        and array.nbytes >= NOT_WORTH_COPYING
        and not array.flags.c_contiguous
    )
