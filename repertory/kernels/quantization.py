"""Rounding floats to evenly spaced levels, and back. A quantised dtype is its plain integer one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, FLOATING, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops
from repertory.kernels.layout import read_scalar, wrap_axis

_LEVELS = {np.dtype(name) for name in ("int8", "uint8", "int16", "uint16", "int32")}
_MODES = {"MIN_COMBINED", "MIN_FIRST", "SCALED"}
_RANGED = "input: T, input_min: T, input_max: T"


def round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return whole + np.sign(x) * (np.abs(x - whole) >= 0.5)


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "HALF_TO_EVEN": np.rint,
    "HALF_UP": lambda x: np.floor(x + 0.5),
    "HALF_AWAY_FROM_ZERO": round_away,
}


def _scales(first: Any, last: Any, low: Array, high: Array) -> tuple[Array, Array]:
    """The levels per unit that would put each end of the range on the outermost level."""
    most = np.finfo(low.dtype).max
    return np.where(first * low > 0, first / low, most), np.where(
        last * high > 0, last / high, most
    )


class _Ranged(Op):
    """It has one range, or one for each position along `axis`."""

    axis: int = -1
    narrow_range: bool = False
    portable = False

    def infer(self, x: Value, *others: Value) -> Any:
        return x.shape

    def spread(self, x: Array, *ends: Array) -> list[Array]:
        shape = [1] * x.ndim
        if self.axis != -1:
            shape[self.axis] = x.shape[wrap_axis(self.axis, x.ndim)]
        count = 1 if self.axis == -1 else shape[self.axis]
        if any(end.size != count or end.ndim > 1 for end in ends):
            raise InvalidArgumentError(
                f"With axis={self.axis}, an input of shape {list(x.shape)} needs {count} ranges"
            )
        return [end.reshape(shape) for end in ends]

    def check_order(self, low: Array, high: Array) -> None:
        if (low > high).any():
            raise InvalidArgumentError(f"Invalid range: {low.ravel()} is above {high.ravel()}")


@register("QuantizeAndDequantize", "input: T -> output: T", T=FLOATING)
@register(
    "QuantizeAndDequantizeV2 QuantizeAndDequantizeV4",
    f"{_RANGED} -> output: T",
    T=FLOATING,
    round_mode={"HALF_TO_EVEN", "HALF_UP"},
)
@register(
    "QuantizeAndDequantizeV3",
    f"{_RANGED}, num_bits: int32 -> output: T",
    T=FLOATING,
    range_given=True,
)
class RoundToLevels(_Ranged):
    """The gradient is the straight-through estimate. From V4 on, it is zero outside the range."""

    signed_input: bool = True
    num_bits: int = 8
    range_given: bool = False
    round_mode: str = "HALF_TO_EVEN"
    input_min: float = 0.0
    input_max: float = 0.0

    def _range(self, x: Array, given: tuple[Array, ...]) -> Any:
        if self.range_given:
            fixed = np.array([self.input_min, self.input_max], x.dtype)
            low, high = self.spread(x, *(given or fixed))
            self.check_order(low, high)
            return low, high
        kept = -1 if self.axis == -1 else wrap_axis(self.axis, x.ndim)
        axes = tuple([axis for axis in range(x.ndim) if axis != kept])
        return x.min(axes, keepdims=True, initial=np.inf), x.max(axes, None, True, -np.inf)

    def kernel(self, xp: ArrayNamespace, x: Array, *others: Array) -> Array:
        bits = read_scalar(others[2], "num_bits") if len(others) == 3 else self.num_bits
        if not 0 < bits < 63 - self.signed_input:
            raise InvalidArgumentError(f"num_bits is out of range: {bits}")
        last = 2 ** (bits - self.signed_input) - 1
        first = self.narrow_range - last - 1 if self.signed_input else 0
        low, high = self._range(x, others[:2])
        scales = _scales(first, last, low, high)
        step = np.where(scales[0] < scales[1], low / first, high / last)
        if self.range_given:
            x = np.maximum(np.minimum(x, last * step), first * step)
        return _ROUNDINGS[self.round_mode](x * np.minimum(*scales)) * step

    def gradient(self, dy: Value, y: Value, *inputs: Value) -> Any:
        if self.definition.name.endswith("V4") and self.range_given:
            return ops.QuantizeAndDequantizeV4Grad(dy, *inputs, axis=self.axis)[:1]
        return (dy,)


@register(
    "QuantizeAndDequantizeV4Grad",
    f"gradients: T, {_RANGED} -> input_backprop: T, input_min_backprop: T, input_max_backprop: T",
    T=FLOATING,
)
class RoundToLevelsGrad(_Ranged):
    def infer(self, *inputs: Any) -> Any:
        return [value.shape for value in inputs[1:]]

    def kernel(self, xp: ArrayNamespace, dy: Array, x: Array, *ends: Array) -> list[Array]:
        if dy.shape != x.shape:
            raise InvalidArgumentError(f"A gradient of shape {dy.shape} does not fit {x.shape}")
        low, high = self.spread(x, *ends)
        return [np.where((x >= low) & (x <= high), dy, 0), *map(np.zeros_like, ends)]

    def gradient(self, dys: list[Value], ys: list[Value], dy: Value, *inputs: Value) -> Any:
        return ops.QuantizeAndDequantizeV4Grad(dys[0], *inputs, axis=self.axis)[:1]


@register(
    "QuantizeV2",
    "input: float, min_range: float, max_range: float -> "
    "output: T, output_min: float, output_max: float",
    T=_LEVELS,
    mode=_MODES,
    round_mode={"HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"},
)
class Quantize(_Ranged):
    mode: str = "MIN_COMBINED"
    round_mode: str = "HALF_AWAY_FROM_ZERO"
    ensure_minimum_range: float = 0.01
    differentiable = False

    def infer(self, x: Value, *ends: Value) -> Any:
        return [x.shape, *[() if self.axis == -1 else (x.shape[self.axis],)] * 2]

    def kernel(self, xp: ArrayNamespace, x: Array, *ends: Array) -> list[Array]:
        low, high = self.spread(x, *ends)
        self.check_order(low, high)
        least_span = np.maximum(np.maximum(abs(low), abs(high)), 1) * self.ensure_minimum_range
        low = np.minimum(low, 0)
        high = np.maximum(np.maximum(high, low + least_span), 0)
        limits, rounded = np.iinfo(self.output_dtypes[0]), _ROUNDINGS[self.round_mode]
        scale = (limits.max - limits.min) / (high - low)
        if self.mode == "SCALED":
            first = limits.min + self.narrow_range
            scale = np.minimum(*_scales(first, limits.max, low, high))
            low, high = first / scale, limits.max / scale
            levels = rounded(np.clip(x, low, high) * scale)
        elif self.mode == "MIN_FIRST":
            levels = rounded(x * scale) - (rounded(low * scale) - limits.min)
        else:
            levels = rounded((np.clip(x, low, high) - low) * scale + limits.min)
        whole = np.clip(levels.astype(np.float64), limits.min, limits.max).astype(limits.dtype)
        return [whole, *[end.reshape(() if self.axis == -1 else -1) for end in (low, high)]]


@register(
    "Dequantize",
    "input: T, min_range: float, max_range: float -> output: dtype",
    T=_LEVELS,
    dtype={FLOAT32},
    mode=_MODES,
)
class Dequantize(_Ranged):
    mode: str = "MIN_COMBINED"
    dtype: DType = FLOAT32
    differentiable = False
    fresh = True

    def kernel(self, xp: ArrayNamespace, x: Array, *ends: Array) -> Array:
        low, high = self.spread(x, *ends)
        limits, levels = np.iinfo(x.dtype), x.astype(FLOAT32)
        if self.mode == "SCALED":
            step = high / limits.max
            if limits.min:
                step = np.maximum(step, low / (limits.min + self.narrow_range))
            return levels * step
        step = (high - low) / (limits.max - limits.min)
        if self.mode == "MIN_FIRST":  # The range moves so that zero is one of its levels.
            low = np.where(step == 0, low, round_away(low / step) * step)
        return (levels - limits.min) * step + low
