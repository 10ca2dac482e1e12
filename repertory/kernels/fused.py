"""The ops that TensorFlow's graph optimisers make by merging others. We take them apart again."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOATING
from repertory.graph.value import Value, ops
from repertory.kernels.shape_patterns import expect_shapes

_ACTIVATIONS: dict[str, Callable[[Value], Any]] = {
    "Identity": lambda x: x,
    "GeluExact": lambda x: x * 0.5 * (1 + ops.Erf(x * math.sqrt(0.5))),
    "GeluApproximate": lambda x: (
        x * 0.5 * (1 + ops.Tanh((x + 0.044715 * x * x * x) * math.sqrt(2 / math.pi)))
    ),
    "_FusedHardSwish": lambda x: x * ops.Relu6(x + 3) / 6,
    "_MklSwish": lambda x: x * ops.Sigmoid(x),
} | {name: getattr(ops, name) for name in ("Relu", "Relu6", "Elu", "Tanh", "Sigmoid", "Softplus")}
_ARGUMENT_COUNTS = {"BiasAdd": 1, "Add": 1, "Mul": 1, "FusedBatchNorm": 4, "LeakyRelu": 0}
_ARGUMENT_COUNTS |= dict.fromkeys(_ACTIVATIONS, 0)
_CONVOLUTION = "input: T, filter: T, args: num_args * T"
_MIRRORS = {"REFLECT", "SYMMETRIC"}


def _check_known(steps: tuple[str, ...], known: Any) -> None:
    if unknown := [step for step in steps if step not in known]:
        raise UnimplementedError(
            f"Cannot fuse {unknown}; export the model without TensorFlow's remapping optimiser"
        )


class _Fused(Op):
    fused_ops: tuple[str, ...] = ()
    epsilon: float = 0.0001
    leakyrelu_alpha: float = 0.2

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        _check_known(self.fused_ops, _ARGUMENT_COUNTS)
        wanted = sum(_ARGUMENT_COUNTS[step] for step in self.fused_ops)
        if wanted != self.attrs["num_args"]:
            raise InvalidArgumentError(
                f"{list(self.fused_ops)} take {wanted} arguments, not {self.attrs['num_args']}"
            )

    def finish(self, y: Value, arguments: list[Value], data_format: str = "NHWC") -> Value:
        remaining = iter(arguments)
        for step in self.fused_ops:
            given = [next(remaining) for _ in range(_ARGUMENT_COUNTS[step])]
            if step in _ACTIVATIONS:
                y = _ACTIVATIONS[step](y)
            elif step == "LeakyRelu":
                y = ops.LeakyRelu(y, alpha=self.leakyrelu_alpha)
            elif step == "FusedBatchNorm":
                y = ops.FusedBatchNorm(
                    y, *given, epsilon=self.epsilon, data_format=data_format, is_training=False
                )[0]
            else:
                y = y.builder.add(step, y, *given, data_format=data_format)
        return y


@register("_FusedMatMul", "a: T, b: T, args: num_args * T -> product: T", T=FLOATING)
class FusedMatMul(_Fused):
    transpose_a: bool = False
    transpose_b: bool = False

    def expand(self, a: Value, b: Value, arguments: list[Value]) -> Value:
        return self.finish(ops.MatMul(a, b, **self.attrs), arguments)


@register(
    "_FusedConv2D",
    f"{_CONVOLUTION}, host_args: num_host_args * float -> output: T",
    T=FLOATING,
    num_host_args=0,
    filter_format={"HWIO"},
)
@register("_FusedDepthwiseConv2dNative", f"{_CONVOLUTION} -> output: T", T=FLOATING)
class FusedConv(_Fused):
    strides: tuple[int, ...]
    padding: str
    explicit_paddings: tuple[int, ...] = ()
    dilations: tuple[int, ...] = (1, 1, 1, 1)
    data_format: str = "NHWC"
    filter_format: str = "HWIO"

    def expand(self, x: Value, filter: Value, arguments: list[Value], *host: Any) -> Value:
        y = x.builder.add(self.definition.name.removeprefix("_Fused"), x, filter, **self.attrs)
        return self.finish(y, arguments, self.data_format)


@register(
    "_FusedBatchNormEx",
    "x: T, scale: U, offset: U, mean: U, variance: U, side_input: num_side_inputs * T -> y: T, "
    "batch_mean: U, batch_variance: U, reserve_space_1: U, reserve_space_2: U, reserve_space_3: U",
    T=FLOATING,
    U=FLOATING,
    num_side_inputs=0,
)
class FusedBatchNormEx(Op):
    epsilon: float = 0.0001
    exponential_avg_factor: float = 1.0
    activation_mode: str = "Identity"
    data_format: str = "NHWC"
    is_training: bool = True

    def expand(self, *inputs: Any) -> list[Value]:
        _check_known((self.activation_mode,), _ACTIVATIONS)
        y, *statistics = ops.FusedBatchNormV3(*inputs[:5], **self.attrs)
        return [_ACTIVATIONS[self.activation_mode](sum(inputs[5], y)), *statistics]


@register(
    "FusedPadConv2D", "input: T, paddings: int32, filter: T -> output: T", T=FLOATING, mode=_MIRRORS
)
@register(
    "FusedResizeAndPadConv2D",
    "input: T, size: int32, paddings: int32, filter: T -> output: T",
    T=FLOATING,
    mode=_MIRRORS,
)
class PaddedConv(Op):
    mode: str
    strides: tuple[int, ...]
    padding: str
    resize_align_corners: bool = False
    static = ("size", "paddings")

    def expand(self, x: Value, *others: Value) -> Any:
        *size, paddings, filter = others
        if size:
            resized = ops.ResizeBilinear(x, *size, align_corners=self.resize_align_corners)
            x = ops.Cast(resized, DstT=x.dtype)
        return ops.Conv2D(ops.MirrorPad(x, paddings, mode=self.mode), filter, **self.attrs)


@register(
    "BatchNormWithGlobalNormalization",
    "t: T, m: T, v: T, beta: T, gamma: T -> result: T",
    T=FLOATING,
)
class GlobalBatchNorm(Op):
    """The first form of batch normalisation, which frozen Inception graphs still hold."""

    variance_epsilon: float
    scale_after_normalization: bool

    def expand(self, x: Value, mean: Value, variance: Value, offset: Value, scale: Value) -> Any:
        x = expect_shapes(self, "nhwc,c,c,c,c", x, mean, variance, offset, scale)
        gain = ops.Rsqrt(variance + self.variance_epsilon)
        gain = gain * scale if self.scale_after_normalization else gain
        return x * gain + (offset - mean * gain)
