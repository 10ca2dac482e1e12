"""Max and average pooling, patches and greyscale dilation, for any rank."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    FLOAT32,
    FLOATING,
    INDEX,
    INT64,
    REAL,
    Array,
    ArrayNamespace,
    DType,
)
from repertory.graph.value import Value, ops
from repertory.kernels.shape_patterns import accepts, match_shapes
from repertory.kernels.windows import Sizes, Window, Windowed, add_at, check_gradient_shape
from repertory.mailbox.breathing import breathe

_POOL = "input: T -> output: T"
_MAX_GRAD = "orig_input: T, orig_output: T, grad: T -> output: T"
_WINDOW_INPUTS = ", ksize: int32, strides: int32 ->"


def _lowest(dtype: DType) -> Any:
    return -np.inf if dtype in FLOATING else np.iinfo(dtype).min


def _reduce(xp: ArrayNamespace, combine: Any, x: Array, window: Window, fill: Any) -> Array:
    """Combine each window one axis at a time, which takes fewer passes than tap by tap."""
    x = window.pad(xp, x, fill)
    for axis, size in enumerate(window.sizes):
        before = (slice(None),) * (axis + 1)
        taps = [x[(*before, window.along(axis, tap))] for tap in range(size)]
        x = taps[0].copy() if size == 1 else combine(taps[0], taps[1])
        for tap in taps[2:]:
            breathe()
            x = combine(x, tap, out=x) if xp is np else combine(x, tap)
    return x


def _winners(
    xp: ArrayNamespace, x: Array, window: Window, offsets: Array | None = None
) -> Iterator[tuple[Sizes, Any, Array]]:
    """Each tap and its index, with a mask of the windows whose first maximum is there."""
    padded = window.pad(xp, x, _lowest(x.dtype))
    inside = window.pad(xp, xp.ones((1, *window.input, 1), bool), False)
    if offsets is None:
        best = _reduce(xp, xp.maximum, x, window, _lowest(x.dtype))
    else:
        best = _dilate(xp, x, offsets, window)
    undecided = xp.ones(best.shape, bool)
    for tap, index in window.taps():
        breathe()
        values = padded[index] if offsets is None else padded[index] + offsets[tap]
        wins = ((values == best) | (values != values)) & inside[index] & undecided
        undecided = undecided ^ wins
        yield tap, index, wins


def _route(
    xp: ArrayNamespace, x: Array, dy: Array, window: Window, offsets: Array | None = None
) -> Array:
    """Send each window's gradient to its maximum."""
    total = xp.zeros((len(x), *window.padded, x.shape[-1]), dy.dtype)
    for _, index, wins in _winners(xp, x, window, offsets):
        total = add_at(xp, total, index, xp.where(wins, dy, 0))
    return total[window.interior]


def _pick(xp: ArrayNamespace, x: Array, values: Array, window: Window) -> Array:
    """The entry of `values` at each window's maximum of `x`."""
    padded = window.pad(xp, values)
    picked = xp.zeros((), values.dtype)
    for _, index, wins in _winners(xp, x, window):
        picked = xp.where(wins, padded[index], picked)
    return picked


class Pool(Windowed):
    ksize: tuple[int, ...] = ()
    static = ("ksize", "strides")

    def window(self, shape: Sequence[int], *given: Array) -> Window:
        """`given` has the sizes and strides of the versions that take them as inputs."""
        ksize, strides = [tuple(a.ravel().tolist()) for a in given] or (self.ksize, self.strides)
        window = self.slide(shape, self.spatial("ksize", ksize, max(len(ksize), 3)), strides)
        if any(max(pad) >= size for pad, size in zip(window.pads, window.sizes, strict=True)):
            raise InvalidArgumentError("A pool's padding must be smaller than its window")
        return window

    def pooled_shape(self, shape: Sequence[int], *given: Array) -> Sizes:
        window = self.window(shape, *given)
        return self.output_shape(shape, window, self.to_last(shape)[-1])

    def relative(self, kind: str, *inputs: Any) -> Any:
        """Add another op of this one's family. `kind` is "", "Grad" or "GradGrad"."""
        name = self.definition.name.replace("Grad", "")
        name = name.replace("V2", f"{kind}V2") if name.endswith("V2") else name + kind
        return getattr(ops, name)(*inputs, **self.attrs)


class ForwardPool(Pool):
    def infer(self, x: Value, *given: Value) -> Any:
        return self.pooled_shape(x.shape, *[value.constant for value in given])

    def simplify(self, x: Value, *given: Value) -> Value | None:
        if (self.is_canonical and not given) or not accepts(self, x, *given):
            return None
        window = self.window(x.shape, *[value.constant for value in given])
        name = self.definition.name.removesuffix("V2")
        return self.canonical(name, window, x, ksize=(1, *window.sizes, 1))


@register("MaxPool", _POOL, T=REAL)
@register("MaxPoolV2", _POOL.replace(" ->", _WINDOW_INPUTS), T=REAL)
@register("MaxPool3D", _POOL, T=REAL, data_format="NDHWC")
class MaxPool(ForwardPool):
    T: DType = FLOAT32

    def _depth_window(self, shape: Sizes, given: Sequence[Array]) -> int:
        """TensorFlow can also pool runs of channels, if it pools nothing else."""
        ksize, strides = [tuple(a.ravel().tolist()) for a in given] or (self.ksize, self.strides)
        is_depthwise = ksize == strides and ksize[:-1] == (1, 1, 1) and not self.channels_first
        if is_depthwise and len(shape) == 4 and ksize[3] > 1 and not shape[3] % ksize[3]:
            return int(ksize[3])
        return 0

    def pooled_shape(self, shape: Any, *given: Array) -> Sizes:
        if depth := self._depth_window(shape, given):
            return (*shape[:3], shape[3] // depth)
        return super().pooled_shape(shape, *given)

    def simplify(self, x: Value, *given: Value) -> Value | None:
        if accepts(self, x, *given) and self._depth_window(x.shape, [v.constant for v in given]):
            return None
        return super().simplify(x, *given)

    def kernel(self, xp: ArrayNamespace, x: Array, *given: Array) -> Array:
        if depth := self._depth_window(x.shape, given):
            return x.reshape(*self.pooled_shape(x.shape, *given), depth).max(axis=-1)
        window = self.window(x.shape, *given)
        return self.leave(_reduce(xp, xp.maximum, self.enter(x), window, _lowest(x.dtype)))

    def gradient(self, dy: Value, y: Value, x: Value, *given: Value) -> tuple[Value]:
        return (self.relative("Grad", x, y, dy, *given),)


@register("MaxPoolGrad", _MAX_GRAD, T=REAL)
@register("MaxPoolGradV2", _MAX_GRAD.replace(" ->", _WINDOW_INPUTS), T=REAL)
@register(
    "MaxPool3DGrad",
    "orig_input: TInput, orig_output: TInput, grad: T -> output: T",
    TInput=FLOAT32,
    data_format="NDHWC",
)
class MaxPoolGrad(Pool):
    T: DType = FLOAT32

    def _check(self, x: Any, y: Any, dy: Any, given: Sequence[Array]) -> Any:
        for tensor in (y, dy):
            check_gradient_shape(self, tensor.shape, self.pooled_shape(x.shape, *given))
        return x.shape

    def infer(self, x: Value, y: Value, dy: Value, *given: Value) -> Any:
        return self._check(x, y, dy, [value.constant for value in given])

    def kernel(self, xp: ArrayNamespace, x: Array, y: Array, dy: Array, *given: Array) -> Array:
        window = self.window(self._check(x, y, dy, given), *given)
        return self.leave(_route(xp, self.enter(x), self.enter(dy), window))

    def gradient(self, ddx: Value, dx: Value, x: Value, y: Value, dy: Value, *given: Value) -> Any:
        return None, None, self.relative("GradGrad", x, y, ddx, *given)


@register("MaxPoolGradGrad", _MAX_GRAD, T=REAL)
@register("MaxPoolGradGradV2", _MAX_GRAD.replace(" ->", _WINDOW_INPUTS), T=REAL)
@register("MaxPool3DGradGrad", _MAX_GRAD, T=REAL, data_format="NDHWC")
class MaxPoolGradGrad(Pool):
    def _check(self, x: Any, y: Any, ddx: Any, given: Sequence[Array]) -> Any:
        check_gradient_shape(self, ddx.shape, x.shape)
        check_gradient_shape(self, y.shape, self.pooled_shape(x.shape, *given))
        return y.shape

    def infer(self, x: Value, y: Value, ddx: Value, *given: Value) -> Any:
        return self._check(x, y, ddx, [value.constant for value in given])

    def kernel(self, xp: ArrayNamespace, x: Array, y: Array, ddx: Array, *given: Array) -> Array:
        self._check(x, y, ddx, given)
        return self.leave(_pick(xp, self.enter(x), self.enter(ddx), self.window(x.shape, *given)))

    def gradient(self, dz: Value, z: Value, x: Value, y: Value, ddx: Value, *given: Value) -> Any:
        return None, None, self.relative("Grad", x, y, dz, *given)


@register("MaxPoolWithArgmax", "input: T -> output: T, argmax: Targmax", T=REAL, Targmax=INDEX)
class MaxPoolWithArgmax(Pool):
    Targmax: DType = INT64
    include_batch_in_index: bool = False

    def infer(self, x: Value) -> list[Sizes]:
        return [self.pooled_shape(x.shape)] * 2

    def kernel(self, xp: ArrayNamespace, x: Array) -> list[Array]:
        window = self.window(x.shape)
        counted = x.shape if self.include_batch_in_index else (1, *x.shape[1:])
        positions = xp.arange(math.prod(counted), dtype=self.Targmax).reshape(counted)
        best = _reduce(xp, xp.maximum, x, window, _lowest(x.dtype))
        return [best, _pick(xp, x, positions, window)]

    def gradient(self, dys: list[Value], ys: list[Value], x: Value) -> tuple[Value]:
        return (ops.MaxPoolGrad(x, ys[0], dys[0], **self.attrs),)


@register("MaxPoolGradWithArgmax", "input: T, grad: T, argmax: Targmax -> output: T", Targmax=INDEX)
class MaxPoolGradWithArgmax(Op):
    include_batch_in_index: bool = False

    def expand(self, x: Value, dy: Value, argmax: Value) -> Any:
        shape = ops.Shape(x, out_type=argmax.dtype)
        if not self.include_batch_in_index:
            batch, *others = ops.Unpack(shape, num=4)
            starts = ops.Range(0, batch, 1) * (others[0] * others[1] * others[2])
            argmax = argmax + ops.Reshape(starts, (-1, 1, 1, 1))
        return ops.Reshape(ops.UnsortedSegmentSum(dy, argmax, ops.Size(x)), shape)


def _counts(window: Window, dtype: DType) -> Array:
    """How many of each window's taps are not padding."""
    return _reduce(np, np.add, np.ones((1, *window.input, 1), dtype), window, 0)


@register("AvgPool", "value: T -> output: T", T=FLOATING)
@register("AvgPool3D", _POOL, T=FLOATING, data_format="NDHWC")
class AvgPool(ForwardPool):
    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        window = self.window(x.shape)
        sums = _reduce(xp, xp.add, self.enter(x), window, 0)
        return self.leave(sums / _counts(window, sums.dtype))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (self.relative("Grad", ops.Shape(x), dy),)


@register("AvgPoolGrad", "orig_input_shape: int32, grad: T -> output: T", T=FLOATING)
@register(
    "AvgPool3DGrad",
    "orig_input_shape: int32, grad: T -> output: T",
    T=FLOATING,
    data_format="NDHWC",
)
class AvgPoolGrad(Pool):
    static = ("orig_input_shape",)

    def _check(self, sizes: Array, dy: Any) -> Sizes:
        shape = tuple(sizes.ravel().tolist())
        check_gradient_shape(self, dy.shape, self.pooled_shape(shape))
        return shape

    def infer(self, sizes: Value, dy: Value) -> Sizes:
        return self._check(sizes.constant, dy)

    def kernel(self, xp: ArrayNamespace, sizes: Array, dy: Array) -> Array:
        window = self.window(self._check(sizes, dy))
        dy = self.enter(dy)
        share = dy / _counts(window, dy.dtype)
        total = xp.zeros((len(dy), *window.padded, dy.shape[-1]), dy.dtype)
        for _, index in window.taps():
            breathe()
            total = add_at(xp, total, index, share)
        return self.leave(total[window.interior])

    def gradient(self, ddx: Value, dx: Value, sizes: Value, dy: Value) -> Any:
        return None, self.relative("", ddx)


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


def _dilate(xp: ArrayNamespace, x: Array, offsets: Array, window: Window) -> Array:
    lowest = xp.asarray((np.finfo if x.dtype in FLOATING else np.iinfo)(x.dtype).min, x.dtype)
    padded = window.pad(xp, x)
    inside = window.pad(xp, xp.ones((1, *window.input, 1), bool), False)
    best = lowest
    for tap, index in window.taps():
        breathe()
        best = xp.maximum(best, xp.where(inside[index], padded[index] + offsets[tap], lowest))
    return best


class _Dilation(_Rated):
    def window(self, x: Any, offsets: Any, *dy: Any) -> Window:
        match_shapes(self.definition.name, "nhwc,ijc", x, offsets)
        window = self.slide(x.shape, offsets.shape[:2])
        for given in dy:
            check_gradient_shape(self, given.shape, self.output_shape(x.shape, window, x.shape[3]))
        return window


@register("Dilation2D", "input: T, filter: T -> output: T", T=REAL)
class Dilation(_Dilation):
    def infer(self, x: Value, offsets: Value) -> Sizes:
        return self.output_shape(x.shape, self.window(x, offsets), x.shape[-1])

    def kernel(self, xp: ArrayNamespace, x: Array, offsets: Array) -> Array:
        return _dilate(xp, x, offsets, self.window(x, offsets))

    def gradient(self, dy: Value, y: Value, x: Value, offsets: Value) -> tuple[Value, Value]:
        return (
            ops.Dilation2DBackpropInput(x, offsets, dy, **self.attrs),
            ops.Dilation2DBackpropFilter(x, offsets, dy, **self.attrs),
        )


@register("Dilation2DBackpropInput", "input: T, filter: T, out_backprop: T -> in_backprop: T")
class DilationBackpropInput(_Dilation):
    def infer(self, x: Value, offsets: Value, dy: Value) -> Any:
        self.window(x, offsets, dy)
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array, offsets: Array, dy: Array) -> Array:
        return _route(xp, x, dy, self.window(x, offsets, dy), offsets)


@register("Dilation2DBackpropFilter", "input: T, filter: T, out_backprop: T -> filter_backprop: T")
class DilationBackpropFilter(_Dilation):
    def infer(self, x: Value, offsets: Value, dy: Value) -> Any:
        self.window(x, offsets, dy)
        return offsets.shape

    def kernel(self, xp: ArrayNamespace, x: Array, offsets: Array, dy: Array) -> Array:
        winners = _winners(xp, x, self.window(x, offsets, dy), offsets)
        sums = [xp.where(wins, dy, 0).sum((0, 1, 2), dy.dtype) for _, _, wins in winners]
        return xp.stack(sums).reshape(offsets.shape)
