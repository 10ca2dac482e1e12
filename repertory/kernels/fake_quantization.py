"""The rounding that quantisation-aware training simulates in floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import Array
from repertory.graph.value import Value, ops
from repertory.kernels.shape_patterns import expect_shapes


class _FakeQuant(Op):
    num_bits: int = 8
    narrow_range: bool = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not 2 <= self.num_bits <= 16:
            raise InvalidArgumentError(f"num_bits must be between 2 and 16, not {self.num_bits}")

    def nudged(self, x: Value, low: Value, high: Value) -> tuple[Any, Any, Any]:
        """The range, shifted so that zero is one of its levels, and the step between levels."""
        per_channel = "PerChannel" in self.definition.name
        low = expect_shapes(self, "c,c" if per_channel else ",", low, high)
        first, last = int(self.narrow_range), 2**self.num_bits - 1
        step = (high - low) / (last - first)
        zero = ops.Floor(first - ops.DivNoNan(low, step) + 0.5)
        zero = ops.Minimum(ops.Maximum(zero, first), last)
        return (first - zero) * step, (last - zero) * step, step


@register(
    "FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel",
    "inputs: float, min: float, max: float -> outputs: float",
)
class FakeQuant(_FakeQuant):
    def expand(self, x: Value, low: Value, high: Value) -> Any:
        bottom, top, step = self.nudged(x, low, high)
        density = ops.DivNoNan(2**self.num_bits - 1 - int(self.narrow_range), high - low)
        clamped = ops.Minimum(ops.Maximum(x, bottom), top)
        return ops.Floor((clamped - bottom) * density + 0.5) * step + bottom

    def gradient(self, dy: Value, y: Value, *inputs: Value) -> Any:
        return dy.builder.add(f"{self.definition.name}Gradient", dy, *inputs, **self.attrs)


@register(
    "FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient",
    "gradients: float, inputs: float, min: float, max: float -> "
    "backprops_wrt_input: float, backprop_wrt_min: float, backprop_wrt_max: float",
)
class FakeQuantGradient(_FakeQuant):
    """The straight-through estimate: rounding is treated as if it were not there."""

    def expand(self, dy: Value, x: Value, low: Value, high: Value) -> Any:
        dy = expect_shapes(self, "*,*", dy, x)
        bottom, top, step = self.nudged(x, low, high)
        is_set = ops.NotEqual(step, 0)
        below = ops.LogicalAnd(ops.Less(x, bottom), is_set)
        above = ops.LogicalAnd(ops.Greater(x, top), is_set)
        axes = ops.Range(0, ops.Rank(x) - ops.Rank(low), 1)
        ends = [ops.Sum(ops.SelectV2(outside, dy, 0), axes) for outside in (below, above)]
        return [ops.SelectV2(ops.LogicalOr(below, above), 0, dy), *ends]


class _FixedFakeQuant(_FakeQuant):
    min: float = -6.0
    max: float = 6.0

    def bounds(self) -> tuple[Array, Array]:
        if not self.min < self.max:
            raise InvalidArgumentError(f"min has to be below max, but {self.min} >= {self.max}")
        return np.float32(self.min), np.float32(self.max)


@register("FakeQuantWithMinMaxArgs", "inputs: float -> outputs: float")
class FixedFakeQuant(_FixedFakeQuant):
    def expand(self, x: Value) -> Any:
        return ops.FakeQuantWithMinMaxVars(x, *self.bounds(), **self.attrs)


@register("FakeQuantWithMinMaxArgsGradient", "gradients: float, inputs: float -> backprops: float")
class FixedFakeQuantGradient(_FixedFakeQuant):
    def expand(self, dy: Value, x: Value) -> Any:
        return ops.FakeQuantWithMinMaxVarsGradient(dy, x, *self.bounds(), **self.attrs)[0]
