"""Extracting patches, and greyscale dilation."""

from __future__ import annotations

import math
from typing import Any

from repertory.graph.op import register
from repertory.graph.tensors import (
    REAL,
    Array,
    ArrayNamespace,
)
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import add_up
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.window_maxima import (
    dilate,
    find_winners,
    route_to_winners,
)
from repertory.kernels.windows import Sizes, Window, Windowed, add_at, check_gradient_shape


class _Rated(Windowed):
    """These ops call their dilations rates."""

    rates: tuple[int, ...] = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.dilations = self.rates


class _Patches(_Rated):
    ksizes: tuple[int, ...]

    def window(self, shape: Sizes) -> Window:
        return self.slide(shape, self.spatial("ksizes", self.ksizes, len(self.data_format)))


@register("ExtractImagePatches", "images: T -> patches: T")
@register("ExtractVolumePatches", "input: T -> patches: T", data_format="NDHWC")
class ExtractPatches(_Patches):
    def infer(self, x: Value) -> Sizes:
        window = self.window(x.shape)
        return self.output_shape(x.shape, window, math.prod(window.sizes) * x.shape[-1])

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        window = self.window(x.shape)
        padded = window.pad(xp, x)
        return xp.concatenate([padded[index] for _, index in window.taps()], axis=-1)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops._SumPatches(x, dy, **self.attrs),)


@register("_SumPatches", "like: T, patches: T -> output: T")
class SumPatches(_Patches):
    """The adjoint of extracting patches."""

    def infer(self, like: Value, patches: Value) -> Any:
        return like.shape

    def kernel(self, xp: ArrayNamespace, like: Array, patches: Array) -> Array:
        window, depth = self.window(like.shape), like.shape[-1]
        total = xp.zeros((len(like), *window.padded, depth), patches.dtype)
        for number, (_, index) in enumerate(window.taps()):
            total = add_at(xp, total, index, patches[..., number * depth : (number + 1) * depth])
        return total[window.interior]

    def gradient(self, dy: Value, y: Value, like: Value, patches: Value) -> Any:
        return None, ops.ExtractImagePatches(dy, **self.attrs)


class _Dilation(_Rated):
    def window(self, x: Any, offsets: Any, *dy: Any) -> Window:
        match_shapes(self.definition.name, "nhwc,ijc", x, offsets)
        window = self.slide(x.shape, offsets.shape[:2])
        for given in dy:
            check_gradient_shape(self, given.shape, self.output_shape(x.shape, window, x.shape[3]))
        return window


@register("Dilation2D", "input: T, filter: T -> output: T", T=REAL)
class Dilation(_Dilation):
    def infer(self, x: Value, offsets: Value, *changes: Value) -> Sizes:
        return self.output_shape(x.shape, self.window(x, offsets), x.shape[-1])

    def kernel(self, xp: ArrayNamespace, x: Array, offsets: Array, *changes: Array) -> Array:
        return dilate(xp, x, offsets, self.window(x, offsets))

    def gradient(self, dy: Value, y: Value, x: Value, offsets: Value, *changes: Value) -> Any:
        by_input = ops.Dilation2DBackpropInput(x, offsets, dy, **self.attrs)
        by_filter = ops.Dilation2DBackpropFilter(x, offsets, dy, **self.attrs)
        return *[None for _ in changes], by_input, by_filter


@register("Dilation2DBackpropInput", "input: T, filter: T, out_backprop: T -> in_backprop: T")
class DilationBackpropInput(_Dilation):
    def infer(self, x: Value, offsets: Value, dy: Value) -> Any:
        self.window(x, offsets, dy)
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array, offsets: Array, dy: Array) -> Array:
        return route_to_winners(xp, x, dy, self.window(x, offsets, dy), offsets)

    def gradient(self, ddx: Value, dx: Value, x: Value, offsets: Value, dy: Value) -> Any:
        return (
            None,
            None,
            ops._DilationChange(x, offsets, ddx, ops.ZerosLike(offsets), **self.attrs),
        )


@register("Dilation2DBackpropFilter", "input: T, filter: T, out_backprop: T -> filter_backprop: T")
class DilationBackpropFilter(_Dilation):
    def infer(self, x: Value, offsets: Value, dy: Value) -> Any:
        self.window(x, offsets, dy)
        return offsets.shape

    def kernel(self, xp: ArrayNamespace, x: Array, offsets: Array, dy: Array) -> Array:
        winners = find_winners(xp, x, self.window(x, offsets, dy), offsets)
        sums = [add_up(xp.where(wins, dy, 0), (0, 1, 2)) for _, _, wins in winners]
        return xp.stack(sums).reshape(offsets.shape)

    def gradient(self, ddw: Value, dw: Value, x: Value, offsets: Value, dy: Value) -> Any:
        return None, None, ops._DilationChange(x, offsets, ops.ZerosLike(x), ddw, **self.attrs)


@register("_DilationChange", "input: T, filter: T, input_change: T, filter_change: T -> output: T")
class DilationChange(Dilation):
    """How a dilation moves when its inputs do: the adjoint of the two ops above."""

    def kernel(self, xp: ArrayNamespace, x: Array, offsets: Array, *changes: Array) -> Array:
        window = self.window(x, offsets)
        padded = window.pad(xp, changes[0])
        winners = find_winners(xp, x, window, offsets)
        return sum(xp.where(wins, padded[at] + changes[1][tap], 0) for tap, at, wins in winners)
