"""The layers of graphs that TensorFlow 1's tools converted to eight bits.

Each tensor of levels comes with the two floats that its lowest and highest levels stand for.
"""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, FLOAT64, INDEX, INT32, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import broadcast_shapes, cast
from repertory.kernels.layout import read_scalar
from repertory.kernels.quantization import round_away

_BYTE = np.dtype("uint8")
_RANGE = "input_min: float, input_max: float"
_RESULT = "output: out_type, output_min: float, output_max: float"
_PAIR = "x: T1, y: T2, min_x: float, max_x: float, min_y: float, max_y: float"
_PAIR_TYPES = {"T1": {_BYTE}, "T2": {_BYTE}}


class _Scale(NamedTuple):
    """The range moves a little, so that zero is one of the levels."""

    dtype: DType
    low: Any
    high: Any

    @classmethod
    def of(cls, dtype: DType, *ends: Array) -> _Scale:
        return cls(dtype, *(np.float32(read_scalar(end.reshape(()), "A range")) for end in ends))

    @property
    def step(self) -> Any:
        """A symmetric range puts zero on a tie, so the order of these roundings matters."""
        count = 256**self.dtype.itemsize
        return np.float64(self.high - self.low) * (count / (count - 1)) / count

    @property
    def rate(self) -> Any:
        return 1 / self.step if self.step else 0.0

    @property
    def zero(self) -> Any:
        """The level for 0.0, which may lie outside the dtype."""
        return np.iinfo(self.dtype).min - round_away(np.float64(self.low) * self.rate)

    def floats(self, levels: Array) -> Array:
        if not self.step:
            return np.full(np.shape(levels), self.low)
        short = np.float32(self.step)
        start = round_away(self.low / short) * short
        return (start + (levels - np.float64(np.iinfo(self.dtype).min)) * self.step).astype(FLOAT32)

    def levels(self, floats: Any) -> Array:
        return self._fitted(round_away(np.asarray(floats, FLOAT64) * self.rate) + self.zero)

    def rough_levels(self, floats: Array) -> Array:
        """Some kernels work in float32, which can put a 32-bit zero hundreds of levels out."""
        rate = np.float32(self.rate)
        zero = np.iinfo(self.dtype).min - round_away(self.low * rate)
        return self._fitted((round_away(floats * rate) + zero).astype(FLOAT64))

    def _fitted(self, whole: Array) -> Array:
        limits = np.iinfo(self.dtype)
        return np.clip(whole, limits.min, limits.max).astype(self.dtype)


class _Layer(Op):
    portable = False
    differentiable = False

    def infer(self, x: Value, *ends: Value) -> Any:
        return [x.shape, (), ()]


@register("_FromZero", "x: T, low: float, high: float -> counts: double, step: float", T={_BYTE})
class FromZero(_Layer):
    """Doubles hold sums of products of these exactly, and have a fast matrix product."""

    def infer(self, x: Value, *ends: Value) -> Any:
        return [x.shape, ()]

    def kernel(self, xp: ArrayNamespace, x: Array, *ends: Array) -> Any:
        scale = _Scale.of(x.dtype, *ends)
        return x - np.float64(scale.zero), np.float32(scale.step)


@register(
    "QuantizedConv2D",
    "input: Tinput, filter: Tfilter, min_input: float, max_input: float, min_filter: float, "
    "max_filter: float -> output: out_type, min_output: float, max_output: float",
    Tinput={_BYTE},
    Tfilter={_BYTE},
    out_type=INT32,
)
class Convolution(Op):
    strides: tuple[int, ...]
    padding: str
    dilations: tuple[int, ...] = (1, 1, 1, 1)

    def expand(self, x: Value, w: Value, *ends: Value) -> Any:
        attrs = {"strides": self.strides, "padding": self.padding, "dilations": self.dilations}
        return _product("Conv2D", attrs, x, w, *ends)


@register(
    "QuantizedMatMul",
    "a: T1, b: T2, min_a: float, max_a: float, min_b: float, max_b: float -> "
    "out: Toutput, min_out: float, max_out: float",
    **_PAIR_TYPES,
    Toutput=INT32,
)
class MatrixProduct(Op):
    transpose_a: bool = False
    transpose_b: bool = False

    def expand(self, *inputs: Value) -> Any:
        attrs = {"transpose_a": self.transpose_a, "transpose_b": self.transpose_b}
        return _product("MatMul", attrs, *inputs)


@register(
    "QuantizedMul",
    f"{_PAIR} -> z: Toutput, min_z: float, max_z: float",
    **_PAIR_TYPES,
    Toutput=INT32,
)
class Product(Op):
    def expand(self, *inputs: Value) -> Any:
        return _product("Mul", {}, *inputs)


def _product(name: str, attrs: dict[str, Any], x: Value, y: Value, *ends: Value) -> list[Value]:
    (left, x_step), (right, y_step) = ops._FromZero(x, *ends[:2]), ops._FromZero(y, *ends[2:])
    high = x_step * y_step * 2.0**31
    return [cast(x.builder.add(name, left, right, **attrs), INT32), -high, high]


@register(
    "QuantizedAdd",
    f"{_PAIR} -> z: Toutput, min_z: float, max_z: float",
    **_PAIR_TYPES,
    Toutput=INT32,
)
class Sum(_Layer):
    headroom: ClassVar[int] = 2**14

    def infer(self, x: Value, *others: Value) -> Any:
        return [broadcast_shapes(x.shape, others[0].shape), (), ()]

    def kernel(self, xp: ArrayNamespace, x: Array, y: Array, *ends: Array) -> Any:
        left, right = _Scale.of(x.dtype, *ends[:2]), _Scale.of(y.dtype, *ends[2:])
        high = np.abs([*left[1:], *right[1:]]).max() * self.headroom
        return self.add(_Scale(INT32, -high, high), (x, left), (y, right)), -high, high

    def add(self, wide: _Scale, *terms: tuple[Array, _Scale]) -> Any:
        """TensorFlow rounds the step between levels, unless there is only one element."""
        total = np.int32(0)
        for x, narrow in terms:
            first, second = wide.levels(narrow.floats(np.arange(2)))
            total = total + (
                wide.levels(narrow.floats(x)) if x.size == 1 else first + x * (second - first)
            )
        return total


@register(
    "QuantizedBiasAdd",
    "input: T1, bias: T2, min_input: float, max_input: float, min_bias: float, max_bias: float -> "
    "output: out_type, min_out: float, max_out: float",
    **_PAIR_TYPES,
    out_type={INT32},
)
class BiasSum(Sum):
    headroom = 2**17

    def add(self, wide: _Scale, *terms: tuple[Array, _Scale]) -> Any:
        widened = (wide.rough_levels(own.floats(np.arange(256))).take(x) for x, own in terms)
        return sum(widened, wide.levels(0.0))


@register(
    "RequantizationRange",
    f"input: Tinput, {_RANGE} -> output_min: float, output_max: float",
    Tinput={INT32},
)
class UsedRange(_Layer):
    def infer(self, x: Value, *ends: Value) -> Any:
        return [(), ()]

    def kernel(self, xp: ArrayNamespace, x: Array, *ends: Array) -> Any:
        extremes = np.array([x.min(initial=2**31 - 1), x.max(initial=-(2**31))], FLOAT64)
        low, high = _Scale.of(x.dtype, *ends).floats(extremes)
        return np.minimum(low, 0), high


@register(
    "Requantize",
    f"input: Tinput, {_RANGE}, requested_output_min: float, requested_output_max: float -> "
    + _RESULT,
    Tinput={INT32},
    out_type={_BYTE},
)
class Requantize(_Layer):
    """It works in fixed point, with 16 bits of fraction."""

    def kernel(self, xp: ArrayNamespace, x: Array, *ends: Array) -> Any:
        old, new = _Scale.of(x.dtype, *ends[:2]), _Scale.of(_BYTE, *ends[2:])
        if x.size and not new.low <= min(0, new.high):
            raise InvalidArgumentError(f"Cannot requantize to the range {new.low} to {new.high}")
        unit = 2**16 * np.float64(new.rate)
        slope = np.int64(unit * (old.high - old.low))
        offset = (
            np.int64(unit * (old.low + old.high) / 2) - np.int64(round_away(unit * new.low)) + 2**15
        )
        return (((x * slope >> 32) + offset) >> 16).clip(0, 255).astype(_BYTE), new.low, new.high


@register(
    "QuantizeDownAndShrinkRange",
    f"input: Tinput, {_RANGE} -> {_RESULT}",
    Tinput={INT32},
    out_type={_BYTE},
)
class Shrink(Op):
    def expand(self, *inputs: Value) -> Any:
        return ops.Requantize(*inputs, *ops.RequantizationRange(*inputs), out_type=_BYTE)


@register(
    "QuantizedRelu QuantizedRelu6",
    "features: Tinput, min_features: float, max_features: float -> "
    "activations: out_type, min_activations: float, max_activations: float",
    Tinput={_BYTE},
    out_type=_BYTE,
)
class Rectify(_Layer):
    def kernel(self, xp: ArrayNamespace, x: Array, *ends: Array) -> Any:
        scale = _Scale.of(x.dtype, *ends)
        top = scale.levels(6.0) if self.definition.name.endswith("6") else None
        return np.clip(x, scale.levels(0.0), top), scale.low, scale.high


@register(
    "QuantizedMaxPool QuantizedAvgPool",
    "input: T, min_input: float, max_input: float -> "
    "output: T, min_output: float, max_output: float",
    T={_BYTE},
)
class Pool(Op):
    ksize: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str

    def expand(self, x: Value, *ends: Value) -> Any:
        name = self.definition.name.removeprefix("Quantized")
        attrs: dict[str, Any] = {
            "ksize": self.ksize,
            "strides": self.strides,
            "padding": self.padding,
        }
        pooled = x.builder.add(name, cast(x, FLOAT64), **attrs)
        return [cast(pooled + 1e-9, x.dtype), *ends]  # A mean is rounded down, if it is not whole.


@register(
    "QuantizedReshape",
    f"tensor: T, shape: Tshape, {_RANGE} -> output: T, output_min: float, output_max: float",
    Tshape=INDEX,
)
class Reshape(Op):
    Tshape: DType = INT32

    def expand(self, x: Value, shape: Value, *ends: Value) -> Any:
        return [ops.Reshape(x, shape), *ends]


@register("_Rescale", f"input: T, {_RANGE}, low: float, high: float -> output: T", T={_BYTE})
class Rescale(_Layer):
    def infer(self, x: Value, *ends: Value) -> Any:
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array, *ends: Array) -> Array:
        old, new = _Scale.of(x.dtype, *ends[:2]), _Scale.of(x.dtype, *ends[2:])
        return x if old == new else new.rough_levels(old.floats(np.arange(256))).take(x)


@register(
    "QuantizedConcat",
    "concat_dim: int32, values: N * T, input_mins: N * float, input_maxes: N * float -> "
    "output: T, output_min: float, output_max: float",
    T={_BYTE},
)
class Concat(Op):
    def expand(self, axis: Value, parts: Any, lows: Any, highs: Any) -> Any:
        low, high = ops.Minimum(ops.Min(ops.Pack(lows), 0), 0), ops.Max(ops.Pack(highs), 0)
        alike = [ops._Rescale(*part, low, high) for part in zip(parts, lows, highs, strict=True)]
        return [ops.ConcatV2(alike, axis), low, high]
