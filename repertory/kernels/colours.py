"""Converting and adjusting the colours of images."""

from __future__ import annotations

from typing import Any

from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, FLOATING, DType
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import cast
from repertory.kernels.shape_patterns import expect_shapes


class _Colour(Op):
    T: DType = FLOAT32


def _to_hsv(images: Value) -> list[Any]:
    red, green, blue = ops.Unpack(images, num=3, axis=-1)
    value = ops.Maximum(ops.Maximum(red, green), blue)
    spread = value - ops.Minimum(ops.Minimum(red, green), blue)
    sixths = ops.SelectV2(
        ops.Equal(green, value),
        ops.DivNoNan(blue - red, spread) + 2,
        ops.DivNoNan(red - green, spread) + 4,
    )
    hue = ops.SelectV2(ops.Equal(red, value), ops.DivNoNan(green - blue, spread), sixths) / 6
    saturation = ops.DivNoNan(spread, ops.Maximum(value, 0))
    return [ops.SelectV2(ops.Less(hue, 0), hue + 1, hue), saturation, value, spread]


def _to_rgb(hue: Value, spread: Value, value: Value) -> Any:
    sixths = hue * 6
    shares = [ops.Abs(sixths - 3) - 1, 2 - ops.Abs(sixths - 2), 2 - ops.Abs(sixths - 4)]
    channels = [value - spread * (1 - ops.Minimum(ops.Maximum(s, 0), 1)) for s in shares]
    return ops.Pack(channels, axis=-1)


@register("RGBToHSV", "images: T -> output: T", T=FLOATING)
class RgbToHsv(_Colour):
    def expand(self, images: Value) -> Any:
        return ops.Pack(_to_hsv(images)[:3], axis=-1)


@register("HSVToRGB", "images: T -> output: T", T=FLOATING)
class HsvToRgb(_Colour):
    def expand(self, images: Value) -> Any:
        hue, saturation, value = ops.Unpack(images, num=3, axis=-1)
        return _to_rgb(hue, saturation * value, value)


@register("AdjustHue", "images: T, delta: float -> output: T", T=FLOATING)
class AdjustHue(_Colour):
    def expand(self, images: Value, delta: Value) -> Any:
        hue, _, value, spread = _to_hsv(images)
        hue += cast(expect_shapes(self, "", delta), self.T)
        return _to_rgb(hue - ops.Floor(hue), spread, value)


@register("AdjustSaturation", "images: T, scale: float -> output: T", T=FLOATING)
class AdjustSaturation(_Colour):
    def expand(self, images: Value, scale: Value) -> Any:
        hue, saturation, value, _ = _to_hsv(images)
        saturation *= cast(expect_shapes(self, "", scale), self.T)
        return _to_rgb(hue, ops.Minimum(ops.Maximum(saturation, 0), 1) * value, value)


@register("AdjustContrastv2", "images: T, contrast_factor: float -> output: T", T=FLOATING)
class AdjustContrast(_Colour):
    def expand(self, images: Value, factor: Value) -> Any:
        mean = ops.Mean(images, (-3, -2), keep_dims=True)
        return (images - mean) * cast(expect_shapes(self, "", factor), self.T) + mean
