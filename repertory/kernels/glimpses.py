"""Cutting a window out of each image, around a point of its own."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import UnimplementedError
from repertory.graph.op import Op, register
from repertory.graph.tensors import Array, ArrayNamespace
from repertory.graph.value import Value
from repertory.kernels.layout import read_sizes
from repertory.kernels.shape_patterns import match_shapes


@register("ExtractGlimpseV2", "input: float, size: int32, offsets: float -> glimpse: float")
class ExtractGlimpse(Op):
    centered: bool = True
    normalized: bool = True
    uniform_noise: bool = True
    noise: str = "uniform"
    static = ("size",)
    portable = False
    fresh = True

    def _shape(self, images: Any, size: Array, offsets: Any) -> tuple[int, ...]:
        sizes = match_shapes("ExtractGlimpseV2", "nhwc,2,n2", images, size, offsets)
        return (sizes["n"], *read_sizes(size, "size"), sizes["c"])

    def infer(self, images: Value, size: Value, offsets: Value) -> tuple[int, ...]:
        return self._shape(images, size.constant, offsets)

    def _corners(self, sides: Array, size: Array, offsets: Array) -> Array:
        offsets = offsets * sides if self.normalized else offsets
        if self.centered and self.normalized:
            offsets = offsets / 2 + sides / 2 - size / 2
        elif self.centered:
            offsets = offsets + sides / 2
        return np.nan_to_num(offsets).clip(-size, sides).astype(np.intp)

    def kernel(self, xp: ArrayNamespace, images: Array, size: Array, offsets: Array) -> Array:
        glimpses = np.zeros(self._shape(images, size, offsets), images.dtype)
        sides = np.array(images.shape[1:3])
        corners = self._corners(sides.astype(np.float32), size.astype(np.float32), offsets)
        for glimpse, image, corner in zip(glimpses, images, corners, strict=True):
            start, stop = np.maximum(corner, 0), np.minimum(corner + size, sides)
            if self.noise != "zero" and (stop - start != size).any():
                raise UnimplementedError(
                    f"A glimpse leaves the image, where only noise='zero' is supported, not "
                    f"{self.noise!r}"
                )
            inside = tuple(map(slice, start - corner, stop - corner))
            glimpse[inside] = image[tuple(map(slice, start, stop))]
        return glimpses
