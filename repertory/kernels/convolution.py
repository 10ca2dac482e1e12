"""Convolutions: plain, grouped and depthwise, with their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import FLOATING, INDEX, INT32, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops
from repertory.kernels import convolving
from repertory.kernels.shape_patterns import accepts
from repertory.kernels.windows import Sizes, Window, Windowed, check_gradient_shape

_DTYPES = FLOATING | {INT32}
_IN_2D: dict[str, Any] = {"T": _DTYPES, "dilations": (1,) * 4}
_IN_3D: dict[str, Any] = {"T": _DTYPES, "dilations": (1,) * 5, "data_format": "NDHWC"}
_FORWARD = "input: T, filter: T -> output: T"
_TO_INPUT = "input_sizes: int32, filter: T, out_backprop: T -> output: T"
_TO_FILTER = "input: T, filter_sizes: int32, out_backprop: T -> output: T"
_FROM_TENSORS = "input: T, filter: T, out_backprop: T -> output: T"


class _Family(NamedTuple):
    forward: str
    to_input: str
    to_filter: str


_FAMILIES = [
    _Family(name, f"{prefix}{name}BackpropInput{version}", f"{prefix}{name}BackpropFilter{version}")
    for prefix, name, version in [
        ("", "Conv2D", ""),
        ("", "Conv3D", "V2"),
        ("", "DepthwiseConv2dNative", ""),
        ("_", "Conv", ""),
    ]
]


class Geometry(NamedTuple):
    window: Window
    channels: int
    filter: Sizes
    """[*window, channels in a group, outputs], to which a depthwise filter is reshaped too."""
    output: Sizes


class Convolution(Windowed):
    """The three ops of a family are one trilinear form, so each one's gradients are the others."""

    batch_dims: int = 1

    @functools.cached_property
    def family(self) -> _Family:
        name = self.definition.name.lstrip("_")
        return next(family for family in _FAMILIES if name.startswith(family.forward))

    def merged(self, shape: Sizes) -> Sizes:
        """The shape with just one batch axis."""
        return (math.prod(shape[: self.batch_dims]), *shape[self.batch_dims :])

    def enter(self, x: Array) -> Array:
        return super().enter(x if self.batch_dims == 1 else x.reshape(self.merged(x.shape)))

    def geometry(self, input: Sizes, filter: Sizes) -> Geometry:
        if len(filter) < 3 or min(filter) < 1 or min(input, default=-1) < 0 or self.batch_dims < 0:
            raise InvalidArgumentError(
                f"Cannot convolve an input of shape {list(input)} with a filter of shape "
                f"{list(filter)}"
            )
        merged = self.merged(input)
        window = self.slide(merged, filter[:-2])
        channels = self.to_last(merged)[-1]
        depth, outputs = filter[-2:]
        is_depthwise = self.family.forward == "DepthwiseConv2dNative"
        if channels != depth if is_depthwise else channels % depth or not channels:
            raise InvalidArgumentError(
                f"The input's depth of {channels} does not suit the filter's depth of {depth}"
            )
        if is_depthwise:
            depth, outputs = 1, depth * outputs
        if outputs % (groups := channels // depth):
            raise InvalidArgumentError(f"{outputs} filters cannot be split into {groups} groups")
        output = (*input[: self.batch_dims], *self.output_shape(merged, window, outputs)[1:])
        return Geometry(window, channels, (*window.sizes, depth, outputs), output)

    def weights(self, filter: Array, geometry: Geometry) -> Array:
        wide = np.float32 if filter.dtype == np.float16 else filter.dtype
        return filter.reshape(geometry.filter).astype(wide, copy=False)

    def forward(self, x: Value, filter: Value) -> Any:
        return x.builder.add(self.family.forward, x, filter, **self.attrs)

    def to_input(self, like: Value, filter: Value, dy: Value) -> Any:
        return dy.builder.add(self.family.to_input, ops.Shape(like), filter, dy, **self.attrs)

    def to_filter(self, x: Value, like: Value, dy: Value) -> Any:
        return dy.builder.add(self.family.to_filter, x, ops.Shape(like), dy, **self.attrs)


@register("Conv2D DepthwiseConv2dNative", _FORWARD, **_IN_2D)
@register("Conv3D", _FORWARD, **_IN_3D)
@register("Conv", _FORWARD, T=_DTYPES, data_format="CHANNELS_LAST")
class Conv(Convolution):
    def infer(self, x: Value, filter: Value) -> Sizes:
        return self.geometry(x.shape, filter.shape).output

    def kernel(self, xp: ArrayNamespace, x: Array, filter: Array) -> Array:
        geometry = self.geometry(x.shape, filter.shape)
        y = convolving.convolve(xp, self.enter(x), self.weights(filter, geometry), geometry.window)
        return self.leave(y).reshape(geometry.output)

    def simplify(self, x: Value, filter: Value) -> Value | None:
        if not accepts(self, x, filter):
            return None
        window, _, _, output = self.geometry(x.shape, filter.shape)
        name = self.definition.name
        if name == "Conv" and len(window.sizes) in (2, 3):
            merged = ops.Reshape(x, self.merged(x.shape))
            y = self.canonical(f"Conv{len(window.sizes)}D", window, merged, filter)
            reshaped: Value = ops.Reshape(y, output)
            return reshaped
        if name == "Conv":
            return None
        if (pads := self._zero_padding_of(x)) is not None:
            summed = tuple(map(tuple, (pads + window.pads).tolist()))
            return self.canonical(name, window._replace(pads=summed), x.operands[0], filter)
        return None if self.is_canonical else self.canonical(name, window, x, filter)

    def _zero_padding_of(self, x: Value) -> Array | None:
        """The spatial padding, if `x` is something else with zeros around it."""
        if x.node.kind != "PadV2" or x.node.control_inputs:
            return None
        inner, amounts, fill = x.operands
        if amounts.constant is None or fill.constant != 0 or not inner.spec.is_static:
            return None
        pads = np.array(self.to_last(amounts.constant))
        return None if pads[[0, -1]].any() else pads[1:-1]

    def gradient(self, dy: Value, y: Value, x: Value, filter: Value) -> tuple[Value, Value]:
        return self.to_input(x, filter, dy), self.to_filter(x, filter, dy)


def _sizes(given: Array) -> Sizes:
    if given.ndim != 1:
        raise InvalidArgumentError(f"Sizes must be a vector, not of shape {list(given.shape)}")
    return tuple(given.tolist())


@register("Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput", _TO_INPUT, **_IN_2D)
@register(
    "Conv3DBackpropInputV2",
    _TO_INPUT.replace("int32", "Tshape"),
    Tshape=INDEX,
    **_IN_3D,
)
@register("_ConvBackpropInput", _TO_INPUT, T=_DTYPES, data_format="CHANNELS_LAST")
class ConvBackpropInput(Convolution):
    """Also the transposed convolution."""

    Tshape: DType = INT32
    static = ("input_sizes",)

    def _resolve(self, sizes: Array, filter: Sizes, dy: Sizes) -> tuple[Sizes, Geometry]:
        shape = _sizes(sizes)
        if len(shape) == 2 and len(dy) == len(filter) == 4:  # Just the height and the width.
            shape = self.from_last((dy[0], *shape, filter[2]))
        geometry = self.geometry(shape, filter)
        check_gradient_shape(self, dy, geometry.output)
        return shape, geometry

    def infer(self, sizes: Value, filter: Value, dy: Value) -> Sizes:
        return self._resolve(sizes.constant, filter.shape, dy.shape)[0]

    def kernel(self, xp: ArrayNamespace, sizes: Array, filter: Array, dy: Array) -> Array:
        shape, geometry = self._resolve(sizes, filter.shape, dy.shape)
        weights = self.weights(filter, geometry)
        dx = convolving.input_gradient(
            xp, self.enter(dy), weights, geometry.window, geometry.channels
        )
        return self.leave(dx).reshape(shape)

    def gradient(self, ddx: Value, dx: Value, sizes: Value, filter: Value, dy: Value) -> Any:
        return None, self.to_filter(ddx, filter, dy), self.forward(ddx, filter)


@register("Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter", _TO_FILTER, **_IN_2D)
@register("Conv3DBackpropFilterV2", _TO_FILTER, **_IN_3D)
@register("_ConvBackpropFilter", _TO_FILTER, T=_DTYPES, data_format="CHANNELS_LAST")
class ConvBackpropFilter(Convolution):
    static = ("filter_sizes",)

    def _resolve(self, x: Sizes, sizes: Array, dy: Sequence[int]) -> Geometry:
        geometry = self.geometry(x, _sizes(sizes))
        check_gradient_shape(self, dy, geometry.output)
        return geometry

    def infer(self, x: Value, sizes: Value, dy: Value) -> Sizes:
        self._resolve(x.shape, sizes.constant, dy.shape)
        return _sizes(sizes.constant)

    def kernel(self, xp: ArrayNamespace, x: Array, sizes: Array, dy: Array) -> Array:
        window, _, filter, _ = self._resolve(x.shape, sizes, dy.shape)
        total = convolving.filter_gradient(xp, self.enter(x), self.enter(dy), window, filter[-2])
        return total.reshape(_sizes(sizes)).astype(x.dtype, copy=False)

    def gradient(self, ddw: Value, dw: Value, x: Value, sizes: Value, dy: Value) -> Any:
        return self.to_input(x, ddw, dy), None, self.forward(x, ddw)


@register("Conv2DBackpropInputV2", _FROM_TENSORS, **_IN_2D)
@register("Conv3DBackpropInput", _FROM_TENSORS, **_IN_3D)
class ConvBackpropInputLike(Convolution):
    def expand(self, x: Value, filter: Value, dy: Value) -> Any:
        return self.to_input(x, filter, dy)


@register("Conv2DBackpropFilterV2", _FROM_TENSORS, **_IN_2D)
@register("Conv3DBackpropFilter", _FROM_TENSORS, **_IN_3D)
class ConvBackpropFilterLike(Convolution):
    def expand(self, x: Value, filter: Value, dy: Value) -> Any:
        return self.to_filter(x, filter, dy)
