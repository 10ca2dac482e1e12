"""Batch and local response normalisation."""

from __future__ import annotations

from typing import Any

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, FLOATING, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops
from repertory.kernels.elementwise import cast
from repertory.kernels.shape_patterns import expect_shapes, match_shapes

_FORWARD = (
    "x: T, scale: U, offset: U, mean: U, variance: U -> "
    "y: T, batch_mean: U, batch_variance: U, reserve_space_1: U, reserve_space_2: U"
)
_BACKWARD = (
    "y_backprop: T, x: T, scale: U, reserve_space_1: U, reserve_space_2: U{} -> "
    "x_backprop: T, scale_backprop: U, offset_backprop: U, reserve_space_{}: U, reserve_space_{}: U"
)


class _BatchNorm(Op):
    epsilon: float = 0.0001
    data_format: str = "NHWC"
    is_training: bool = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if self.data_format not in ("NHWC", "NCHW", "NDHWC", "NCDHW"):
            raise InvalidArgumentError(f"data_format {self.data_format!r} is not supported")
        self.axes = [axis for axis, letter in enumerate(self.data_format) if letter != "C"]

    def spread(self, vector: Value) -> Any:
        """Make one value a channel broadcast along the other axes."""
        trailing = len(self.data_format.partition("C")[2])
        return ops.Reshape(vector, (-1,) + (1,) * trailing) if trailing else vector


@register("FusedBatchNorm", _FORWARD.replace("U", "T"), T=FLOATING)
@register("FusedBatchNormV2", _FORWARD, T=FLOATING, U=FLOATING)
@register("FusedBatchNormV3", f"{_FORWARD}, reserve_space_3: U", T=FLOATING, U=FLOATING)
class FusedBatchNorm(_BatchNorm):
    exponential_avg_factor: float = 1.0

    def expand(self, x: Value, scale: Value, offset: Value, mean: Value, variance: Value) -> Any:
        factor = self.exponential_avg_factor
        used = [scale, offset] + ([] if self.is_training and factor == 1 else [mean, variance])
        wide = cast(expect_shapes(self, self.data_format + ",C" * len(used), x, *used), scale.dtype)
        if self.is_training:
            batch_mean = ops.Mean(wide, self.axes)
            centred = wide - self.spread(batch_mean)
            batch_variance = ops.Mean(centred * centred, self.axes)
            gain = scale * ops.Rsqrt(batch_variance + self.epsilon)
            y = centred * self.spread(gain) + self.spread(offset)
            count = cast(ops.Prod(ops.GatherV2(ops.Shape(x), self.axes, 0), 0), scale.dtype)
            running = [batch_mean, batch_variance * (count / ops.Maximum(count - 1, 1))]
            if factor != 1:
                pairs = zip((mean, variance), running, strict=True)
                running = [old * (1 - factor) + new * factor for old, new in pairs]
            statistics = [*running, batch_mean, batch_variance]
        else:
            gain = scale * ops.Rsqrt(variance + self.epsilon)
            y = wide * self.spread(gain) + self.spread(offset - mean * gain)
            statistics = [mean, variance] * 2
        unused = x.builder.constant(0, scale.dtype)
        return [cast(y, x.dtype), *statistics, unused][: len(self.output_dtypes)]


@register("FusedBatchNormGrad", _BACKWARD.format("", 3, 4).replace("U", "T"), T=FLOATING)
@register("FusedBatchNormGradV2", _BACKWARD.format("", 3, 4), T=FLOATING, U=FLOATING)
@register(
    "FusedBatchNormGradV3", _BACKWARD.format(", reserve_space_3: U", 4, 5), T=FLOATING, U=FLOATING
)
class FusedBatchNormGrad(_BatchNorm):
    def expand(self, dy: Value, x: Value, scale: Value, *reserved: Value) -> Any:
        mean, variance = reserved[:2]
        patterns = f"{self.data_format},{self.data_format},C,C,C"
        dy = cast(expect_shapes(self, patterns, dy, x, scale, mean, variance), scale.dtype)
        inverse = ops.Rsqrt(variance + self.epsilon)
        normal = (cast(x, scale.dtype) - self.spread(mean)) * self.spread(inverse)
        dx, weighted = dy, dy * normal
        if self.is_training:  # Each element also moves the batch's mean and variance.
            dx = dy - ops.Mean(dy, self.axes, keep_dims=True)
            dx = dx - normal * ops.Mean(weighted, self.axes, keep_dims=True)
        dx = cast(dx * self.spread(scale * inverse), x.dtype)
        unused = x.builder.constant([], scale.dtype)
        return [dx, ops.Sum(weighted, self.axes), ops.Sum(dy, self.axes), unused, unused]


@register("_NeighbourSum", "input: T -> output: T", T=FLOATING)
class NeighbourSum(Op):
    """Sums the channels within `radius` of each one. It is its own adjoint."""

    radius: int
    fresh = True

    def infer(self, x: Any) -> Any:
        match_shapes("LRN", "nhwc", x)
        if self.radius < 0:
            raise InvalidArgumentError(f"depth_radius cannot be negative, but is {self.radius}")
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        depth = self.infer(x)[-1]
        radius = min(self.radius, depth)
        padded = xp.pad(x, [(0, 0)] * 3 + [(radius, radius)])
        return sum(padded[..., start : start + depth] for start in range(2 * radius + 1))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops._NeighbourSum(dy, radius=self.radius),)


class _LocalResponse(Op):
    depth_radius: int = 5
    bias: float = 1.0
    alpha: float = 1.0
    beta: float = 0.5
    T: DType = FLOAT32

    def norm(self, x: Value) -> Any:
        return ops._NeighbourSum(x * x, radius=self.depth_radius) * self.alpha + self.bias


@register("LRN", "input: T -> output: T", T=FLOATING)
class LocalResponseNorm(_LocalResponse):
    def expand(self, x: Value) -> Any:
        return x * ops.Pow(self.norm(x), -self.beta)


@register("LRNGrad", "input_grads: T, input_image: T, output_image: T -> output: T", T=FLOATING)
class LocalResponseNormGrad(_LocalResponse):
    def expand(self, dy: Value, x: Value, y: Value) -> Any:
        dy = expect_shapes(self, "*,*,*", dy, x, y)
        norm = self.norm(x)
        shared = ops._NeighbourSum(dy * y / norm, radius=self.depth_radius)
        return dy * ops.Pow(norm, -self.beta) - x * shared * (2 * self.alpha * self.beta)
