"""Resizing and cropping images."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError, OutOfRangeError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, FLOATING, REAL, Array, ArrayNamespace
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import cast
from repertory.kernels.resampling import Taps, filter_taps, resize_taps
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.windows import Sizes, check_gradient_shape

_MAX_SIDE = 2**24  # Beyond this, float32 cannot tell pixels apart.


def _resized_shape(op: Op, images: Any, size: Array) -> Sizes:
    match_shapes(op.definition.name, "nhwc,2", images, size)
    sides = [*images.shape[1:3], *size.tolist()]
    if min(*sides, images.shape[3]) < 1 or max(sides) > _MAX_SIDE:
        raise InvalidArgumentError(
            f"Cannot resize images of shape {list(images.shape)} to {size.tolist()}: each side "
            f"has to be from 1 to {_MAX_SIDE}"
        )
    return (images.shape[0], *size.tolist(), images.shape[3])


def _resample(xp: ArrayNamespace, images: Array, taps: Sequence[Taps]) -> Array:
    """Whole rows are quick to gather, so columns are gathered when there are the fewest rows."""
    for axis in (1, 2) if taps[0].sources.shape[1] < images.shape[1] else (2, 1):
        images = taps[axis - 1].resample(xp, images, axis)
    return images


def _scatter(dy: Array, taps: Sequence[Taps], shape: Sizes) -> Array:
    return taps[1].scatter(taps[0].scatter(dy, 1, shape[1]), 2, shape[2])


def _sides(images: Value) -> Any:
    return ops.Slice(ops.Shape(images), [1], [2])


class _Resize(Op):
    align_corners: bool = False
    half_pixel_centers: bool = False
    static = ("size",)
    fresh = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.align_corners and self.half_pixel_centers:
            raise InvalidArgumentError("If half_pixel_centers is True, align_corners must be False")
        self.method = self.definition.name.lstrip("_").removeprefix("Resize").removesuffix("Grad")
        self.modes = {name: self.attrs[name] for name in ("align_corners", "half_pixel_centers")}

    def taps(self, shape: Sizes, resized: Sizes) -> list[Taps]:
        modes = self.modes.values()
        return [resize_taps(self.method, shape[axis], resized[axis], *modes) for axis in (1, 2)]


@register(
    "ResizeBilinear ResizeBicubic ResizeArea",
    "images: T, size: int32 -> resized_images: float",
    T=REAL,
)
@register("ResizeNearestNeighbor", "images: T, size: int32 -> resized_images: T", T=REAL)
class Resize(_Resize):
    def infer(self, images: Value, size: Value) -> Sizes:
        return _resized_shape(self, images, size.constant)

    def kernel(self, xp: ArrayNamespace, images: Array, size: Array) -> Array:
        return _resample(xp, images, self.taps(images.shape, _resized_shape(self, images, size)))

    def gradient(self, dy: Value, y: Value, images: Value, size: Value) -> tuple[Value]:
        like = _sides(images) if self.method == "NearestNeighbor" else images
        name = "_ResizeAreaGrad" if self.method == "Area" else f"Resize{self.method}Grad"
        return (dy.builder.add(name, dy, like, **self.modes),)


@register(
    "ResizeBilinearGrad ResizeBicubicGrad _ResizeAreaGrad",
    "grads: float, original_image: T -> output: T",
    T=FLOATING,
)
class ResizeGrad(_Resize):
    portable = False

    def infer(self, dy: Any, images: Any) -> Any:
        match_shapes(self.definition.name, "nyxc,nhwc", dy, images)
        return _resized_shape(self, dy, np.array(images.shape[1:3]))

    def kernel(self, xp: ArrayNamespace, dy: Array, images: Array) -> Array:
        shape = self.infer(dy, images)
        return _scatter(dy, self.taps(shape, dy.shape), shape).astype(images.dtype, copy=False)

    def gradient(self, ddx: Value, dx: Value, dy: Value, like: Value) -> tuple[Value]:
        return (dy.builder.add(f"Resize{self.method}", ddx, _sides(dy), **self.modes),)


@register("ResizeNearestNeighborGrad", "grads: T, size: int32 -> output: T", T=REAL)
class ResizeNearestGrad(ResizeGrad):
    def infer(self, dy: Value, size: Value) -> Sizes:
        return _resized_shape(self, dy, size.constant)

    def kernel(self, xp: ArrayNamespace, dy: Array, size: Array) -> Array:
        shape = _resized_shape(self, dy, size)
        return _scatter(dy, self.taps(shape, dy.shape), shape)


class _Scaling(Op):
    kernel_type: str = "lanczos3"
    antialias: bool = True
    static = ("size",)
    fresh = True
    portable = False

    def taps(self, shape: Sizes, resized: Sizes, scale: Array, shift: Array) -> list[Taps]:
        match_shapes(self.definition.name, "2,2", scale, shift)
        axes = zip(shape[1:3], resized[1:3], scale, shift, strict=True)
        return [filter_taps(self.kernel_type, *axis, self.antialias) for axis in axes]

    @property
    def modes(self) -> dict[str, Any]:
        return {"kernel_type": self.kernel_type, "antialias": self.antialias}


@register(
    "ScaleAndTranslate",
    "images: T, size: int32, scale: float, translation: float -> resized_images: float",
    T=REAL,
)
class ScaleAndTranslate(_Scaling):
    def infer(self, images: Value, size: Value, *transform: Value) -> Sizes:
        return _resized_shape(self, images, size.constant)

    def kernel(self, xp: ArrayNamespace, images: Array, size: Array, *transform: Array) -> Array:
        resized = _resized_shape(self, images, size)
        return _resample(xp, images, self.taps(images.shape, resized, *transform))

    def gradient(self, dy: Value, y: Value, images: Value, size: Value, *transform: Value) -> Any:
        dx = ops.ScaleAndTranslateGrad(dy, cast(images, FLOAT32), *transform, **self.modes)
        return (cast(dx, images.dtype),)


@register(
    "ScaleAndTranslateGrad",
    "grads: T, original_image: T, scale: float, translation: float -> output: T",
    T={FLOAT32},
)
class ScaleAndTranslateGrad(_Scaling):
    def infer(self, dy: Any, images: Any, *transform: Any) -> Any:
        match_shapes(self.definition.name, "nyxc,nhwc", dy, images)
        return images.shape

    def kernel(self, xp: ArrayNamespace, dy: Array, images: Array, *transform: Array) -> Array:
        shape = self.infer(dy, images)
        return _scatter(dy, self.taps(shape, dy.shape, *transform), shape)

    def gradient(self, ddx: Value, dx: Value, dy: Value, images: Value, *transform: Value) -> Any:
        return (ops.ScaleAndTranslate(ddx, _sides(dy), *transform, **self.modes),)


class _Crop(Op):
    method: str = "bilinear"
    static = ("crop_size", "image_size")
    fresh = True
    portable = False

    def crops_shape(self, images: Sizes, boxes: Any, owners: Any, sides: Sequence[int]) -> Sizes:
        match_shapes(self.definition.name, "b4,b", boxes, owners)
        if len(images) != 4 or len(sides) != 2 or min(*images[1:3], *sides) < 1:
            raise InvalidArgumentError(
                f"Cannot take crops of {list(sides)} from images of shape {list(images)}"
            )
        if self.method not in ("bilinear", "nearest"):
            raise InvalidArgumentError(f"method is 'bilinear' or 'nearest', not {self.method!r}")
        return (boxes.shape[0], *sides, images[3])

    def by_boxes(self, *inputs: Value) -> Any:
        return ops.CropAndResizeGradBoxes(*inputs) if self.method == "bilinear" else None

    def corners(
        self, images: Sizes, boxes: Array, owners: Array, sides: Sequence[int]
    ) -> Iterator[tuple[Any, list[Array], list[int]]]:
        """For each neighbour of the samples: its index, and on each axis its weight and sign.

        The weights of a sample that is outside the image are zero.
        """
        if not np.isfinite(boxes).all():
            raise InvalidArgumentError("Boxes contains at least one element that is not finite")
        if ((owners < 0) | (owners >= images[0])).any():
            raise OutOfRangeError("box_index has values outside [0, batch_size)")
        choices = []
        for axis, side in enumerate(sides):
            last = images[axis + 1] - 1
            start, stop = boxes[:, axis, None], boxes[:, axis + 2, None]
            if side > 1:
                steps = np.arange(side, dtype=np.float32) * ((stop - start) * last / (side - 1))
                at = start * last + steps
            else:
                at = 0.5 * (start + stop) * last
            at = at[:, :, None] if axis == 0 else at[:, None, :]
            inside = (at >= 0) & (at <= last)
            at = np.where(inside, at, 0)
            if self.method == "nearest":
                choices.append([(np.floor(at + 0.5), inside.astype(np.float32), 0)])
            else:
                part = at - np.floor(at)
                choices.append([(np.floor(at), inside - part, -1), (np.ceil(at), part, 1)])
        for pair in itertools.product(*choices):
            index = (owners[:, None, None], *[source.astype(np.intp) for source, _, _ in pair])
            yield index, [weight[..., None] for _, weight, _ in pair], [sign for *_, sign in pair]


@register(
    "CropAndResize",
    "image: T, boxes: float, box_ind: int32, crop_size: int32 -> crops: float",
    T=REAL,
)
class CropAndResize(_Crop):
    extrapolation_value: float = 0.0

    def infer(self, image: Value, boxes: Value, owners: Value, size: Value) -> Sizes:
        return self.crops_shape(image.shape, boxes, owners, size.constant.ravel().tolist())

    def kernel(
        self, xp: ArrayNamespace, image: Array, boxes: Array, owners: Array, size: Array
    ) -> Array:
        shape = self.crops_shape(image.shape, boxes, owners, size.ravel().tolist())
        crops, covered = np.zeros(shape, np.float32), np.zeros((*shape[:3], 1), np.float32)
        for index, (down, across), _ in self.corners(image.shape, boxes, owners, shape[1:3]):
            crops += image[index] * (down * across)
            covered += down * across
        return np.where(covered > 0, crops, np.float32(self.extrapolation_value))

    def gradient(self, dy: Value, y: Value, image: Value, boxes: Value, *others: Value) -> Any:
        by_image = None
        if image.dtype in FLOATING:
            by_image = ops.CropAndResizeGradImage(
                dy, boxes, others[0], ops.Shape(image), T=image.dtype, method=self.method
            )
        return by_image, self.by_boxes(dy, image, boxes, others[0])


@register(
    "CropAndResizeGradImage",
    "grads: float, boxes: float, box_ind: int32, image_size: int32 -> output: T",
    T=FLOATING,
)
class CropAndResizeGradImage(_Crop):
    def infer(self, dy: Value, boxes: Value, owners: Value, size: Value) -> Sizes:
        return tuple(size.constant.ravel().tolist())

    def kernel(
        self, xp: ArrayNamespace, dy: Array, boxes: Array, owners: Array, size: Array
    ) -> Array:
        shape = tuple(size.ravel().tolist())
        check_gradient_shape(self, dy.shape, self.crops_shape(shape, boxes, owners, dy.shape[1:3]))
        total = np.zeros(shape, np.float32)
        for index, (down, across), _ in self.corners(shape, boxes, owners, dy.shape[1:3]):
            np.add.at(total, index, dy * (down * across))
        return total.astype(self.output_dtypes[0], copy=False)

    def gradient(self, ddx: Value, dx: Value, dy: Value, boxes: Value, *others: Value) -> Any:
        by_dy = ops.CropAndResize(ddx, boxes, others[0], _sides(dy), method=self.method)
        return by_dy, self.by_boxes(dy, ddx, boxes, others[0])


@register(
    "CropAndResizeGradBoxes",
    "grads: float, image: T, boxes: float, box_ind: int32 -> output: float",
    T=REAL,
)
class CropAndResizeGradBoxes(_Crop):
    def infer(self, dy: Value, image: Value, boxes: Value, owners: Value) -> Any:
        return boxes.shape

    def kernel(
        self, xp: ArrayNamespace, dy: Array, image: Array, boxes: Array, owners: Array
    ) -> Array:
        sides = dy.shape[1:3]
        check_gradient_shape(self, dy.shape, self.crops_shape(image.shape, boxes, owners, sides))
        total = np.zeros(boxes.shape, np.float32)
        # Outside the image an axis's two neighbours are one pixel, so their terms cancel.
        for index, weights, signs in self.corners(image.shape, boxes, owners, sides):
            product = dy * image[index]
            for axis, side in enumerate(sides):
                slope = (product * weights[1 - axis]).sum(axis=(2 - axis, 3))
                slope *= signs[axis] * (image.shape[axis + 1] - 1)
                along = np.linspace(0, 1, side) if side > 1 else np.full(1, 0.5)
                total[:, axis] += slope @ (1 - along)
                total[:, axis + 2] += slope @ along
        return total
