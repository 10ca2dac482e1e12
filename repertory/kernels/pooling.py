"""Max and average pooling, for any rank."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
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
from repertory.kernels.shape_patterns import accepts
from repertory.kernels.window_maxima import (
    lowest,
    pick_at_winners,
    reduce_windows,
    route_to_winners,
)
from repertory.kernels.windows import Sizes, Window, Windowed, add_at, check_gradient_shape
from repertory.mailbox.breathing import breathe

_POOL = "input: T -> output: T"
_MAX_GRAD = "orig_input: T, orig_output: T, grad: T -> output: T"
_WINDOW_INPUTS = ", ksize: int32, strides: int32 ->"


@functools.lru_cache(maxsize=1024)
def _without_idle_taps(window: Window) -> Window:
    """Drop the taps that only ever read padding, so that a huge window costs no more."""
    if 0 in window.output or 0 in window.input:
        return window
    sizes, pads = [], []
    for axis, (before, after) in enumerate(window.pads):
        first = max(before - (window.output[axis] - 1) * window.strides[axis], 0)
        stop = min(window.sizes[axis], before + window.input[axis])
        sizes.append(stop - first)
        pads.append((before - first, after - (window.sizes[axis] - stop)))
    return window._replace(sizes=tuple(sizes), pads=tuple(pads))


class Pool(Windowed):
    ksize: tuple[int, ...] = ()
    static = ("ksize", "strides", "orig_input_shape")

    def window(self, shape: Sequence[int], *given: Array) -> Window:
        """`given` has the sizes and strides of the versions that take them as inputs."""
        ksize, strides = [tuple(a.ravel().tolist()) for a in given] or (self.ksize, self.strides)
        window = self.slide(shape, self.spatial("ksize", ksize, max(len(ksize), 3)), strides)
        if any(max(pad) >= size for pad, size in zip(window.pads, window.sizes, strict=True)):
            raise InvalidArgumentError("A pool's padding must be smaller than its window")
        return _without_idle_taps(window)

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
        return self.leave(reduce_windows(xp, xp.maximum, self.enter(x), window, lowest(x.dtype)))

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
        return self.leave(route_to_winners(xp, self.enter(x), self.enter(dy), window))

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
        return self.leave(
            pick_at_winners(xp, self.enter(x), self.enter(ddx), self.window(x.shape, *given))
        )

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
        best = reduce_windows(xp, xp.maximum, x, window, lowest(x.dtype))
        return [best, pick_at_winners(xp, x, positions, window)]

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


def tap_counts(window: Window, dtype: DType) -> Array:
    """How many of each window's taps are not padding."""
    return reduce_windows(np, np.add, np.ones((1, *window.input, 1), dtype), window, 0)


@register("AvgPool", "value: T -> output: T", T=FLOATING)
@register("AvgPool3D", _POOL, T=FLOATING, data_format="NDHWC")
class AvgPool(ForwardPool):
    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        window = self.window(x.shape)
        sums = reduce_windows(xp, xp.add, self.enter(x), window, 0)
        return self.leave(sums / tap_counts(window, sums.dtype))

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
    def _check(self, sizes: Array, dy: Any) -> Sizes:
        shape = tuple(sizes.ravel().tolist())
        check_gradient_shape(self, dy.shape, self.pooled_shape(shape))
        return shape

    def infer(self, sizes: Value, dy: Value) -> Sizes:
        return self._check(sizes.constant, dy)

    def kernel(self, xp: ArrayNamespace, sizes: Array, dy: Array) -> Array:
        window = self.window(self._check(sizes, dy))
        dy = self.enter(dy)
        share = dy / tap_counts(window, dy.dtype)
        total = xp.zeros((len(dy), *window.padded, dy.shape[-1]), dy.dtype)
        for _, index in window.taps():
            breathe()
            total = add_at(xp, total, index, share)
        return self.leave(total[window.interior])

    def gradient(self, ddx: Value, dx: Value, sizes: Value, dy: Value) -> Any:
        return None, self.relative("", ddx)
