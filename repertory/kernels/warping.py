"""Projective transforms of images, which Keras's random rotations, shifts and zooms use."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, INT64, REAL, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import cast
from repertory.kernels.layout import read_sizes, shape_of
from repertory.kernels.shape_patterns import match_shapes

_INPUTS = "images: dtype, transforms: float, output_shape: int32"
_CHOICES = {
    "interpolation": {"NEAREST", "BILINEAR"},
    "fill_mode": {"CONSTANT", "NEAREST", "REFLECT", "WRAP"},
}


def _brought_inside(at: Array, length: int, mode: str) -> Array:
    """Move coordinates that are outside an axis, in float32 and in TensorFlow's order."""
    if mode == "CONSTANT":
        return at
    below, above = at, at
    if mode == "REFLECT":
        folded = at - 2 * length * np.trunc(at / (2 * length))
        below = np.where(folded < -length, folded + 2 * length, -folded - 1)
        above = np.where(folded >= length, 2 * length - folded - 1, folded)
    elif mode == "WRAP" and length > 1:
        turns = np.trunc(at / (length - 1))
        below, above = at + length * (1 - turns), at - length * turns
    return np.where(at < 0, below, np.where(at > length - 1, above, at)).clip(0, length - 1)


class _Projective(Op):
    interpolation: str
    fill_mode: str = "CONSTANT"


@register(
    "_ProjectedPixels",
    "shape: int64, transforms: float, size: int32 -> sources: int64, fractions: float",
    **_CHOICES,
)
class ProjectedPixels(_Projective):
    """The neighbours that each new pixel mixes, and how far down and across them it lies.

    They are numbered through the whole batch. The number after the last stands for the outside.
    """

    static = ("shape", "size")
    differentiable = False
    portable = False

    def _sizes(self, shape: Array, transforms: Any, size: Array) -> tuple[int, ...]:
        match_shapes("ImageProjectiveTransform", "4,n8,2", shape, transforms, size)
        if transforms.shape[0] not in (1, shape[0]) or 0 in read_sizes(size, "output_shape"):
            raise InvalidArgumentError(
                "There must be one transform or one for each image, and a size that is positive"
            )
        return (int(shape[0]), *size.tolist())

    def infer(self, shape: Value, transforms: Value, size: Value) -> Any:
        sizes = self._sizes(shape.constant, transforms, size.constant)
        return [(1 if self.interpolation == "NEAREST" else 4, *sizes), (2, *sizes, 1)]

    def kernel(self, xp: ArrayNamespace, shape: Array, transforms: Array, size: Array) -> Any:
        sizes = self._sizes(shape, transforms, size)
        count, height, width = shape[:3].tolist()
        y, x = np.indices(sizes[1:], FLOAT32, sparse=True)
        t = transforms.T[..., None, None]
        depth = t[6] * x + t[7] * y + 1
        down = _brought_inside((t[3] * x + t[4] * y + t[5]) / depth, height, self.fill_mode)
        across = _brought_inside((t[0] * x + t[1] * y + t[2]) / depth, width, self.fill_mode)
        at = np.stack([np.broadcast_to(part, sizes) for part in (down, across)])
        at = np.where((depth != 0) & np.isfinite(at), at, np.float32(-2))
        corner, steps = np.floor(at), np.array([[0, 0, 1, 1], [0, 1, 0, 1]], FLOAT32)
        if self.interpolation == "NEAREST":
            corner, steps = np.trunc(at + np.copysign(0.5, at, dtype=np.float64)), steps[:, :1]
        rows, columns = corner[:, None] + steps[..., None, None, None]
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        images = np.arange(count)[:, None, None]
        sources = (images * height + rows.astype(INT64)) * width + columns.astype(INT64)
        fractions = (at - corner).astype(FLOAT32)[..., None]
        return [np.where(is_inside, sources, count * height * width), fractions]


@register(
    "ImageProjectiveTransformV2", f"{_INPUTS} -> transformed_images: dtype", dtype=REAL, **_CHOICES
)
@register(
    "ImageProjectiveTransformV3",
    f"{_INPUTS}, fill_value: float -> transformed_images: dtype",
    dtype=REAL,
    **_CHOICES,
)
class ProjectiveTransform(_Projective):
    static = ("output_shape",)

    def expand(self, images: Value, transforms: Value, size: Value, *fill: Value) -> Any:
        shape = shape_of(images)
        sources, fractions = ops._ProjectedPixels(shape, transforms, size, **self.attrs)
        count, height, width, depth = ops.Unpack(shape, num=4)
        pixels = ops.Reshape(images, ops.Pack([count * height * width, depth]))
        outside = cast(fill[0], images.dtype) if fill else 0
        found = ops.GatherV2(ops.PadV2(pixels, [[0, 1], [0, 0]], outside), sources, 0)
        if self.interpolation == "NEAREST":
            return ops.Squeeze(found, squeeze_dims=[0])
        down, across = ops.Unpack(fractions, num=2)
        corners = ops.Unpack(cast(found, FLOAT32), num=4)
        upper, lower = ((1 - across) * corners[i] + across * corners[i + 1] for i in (0, 2))
        return cast((1 - down) * upper + down * lower, images.dtype)
