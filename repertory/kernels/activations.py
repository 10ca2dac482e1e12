"""Biases, activation functions, softmax and cross-entropy."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    FLOAT32,
    FLOATING,
    INDEX,
    INT64,
    NUMERIC,
    REAL,
    Array,
    ArrayNamespace,
    DType,
)
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import accumulator_dtype, add_up, cast
from repertory.kernels.shape_patterns import accepts, expect_shapes, match_shapes

_SELU_SCALE = 1.0507009873554805
_SELU_SCALED_ALPHA = 1.7580993408473768
_FLOAT_BY_DEFAULT = AttrDef("T", "type", FLOAT32, FLOATING)
_ACTIVATION = "features: T -> activations: T"
_FROM_FEATURES = "gradients: T, features: T -> backprops: T"
_FROM_OUTPUTS = "gradients: T, outputs: T -> backprops: T"


class _Bias(Op):
    data_format: str = "NHWC"
    fresh = True

    def channel_axis(self, shape: tuple[int, ...]) -> int:
        if len(shape) < 2:
            raise InvalidArgumentError(f"Input tensor must be at least 2D: {list(shape)}")
        return 1 if self.data_format.startswith("NC") else len(shape) - 1


@register("BiasAdd BiasAddV1", "value: T, bias: T -> output: T", T=NUMERIC)
class BiasAdd(_Bias):
    def _aligned(self, x: Any, bias: Any) -> tuple[int, ...]:
        """The shape in which the bias broadcasts along the channels."""
        axis = self.channel_axis(x.shape)
        if bias.shape != (x.shape[axis],):
            raise InvalidArgumentError(
                "Must provide as many biases as the input has channels: "
                f"{list(bias.shape)} vs. {list(x.shape)}"
            )
        return (x.shape[axis],) + (1,) * (len(x.shape) - 1 - axis)

    def infer(self, x: Value, bias: Value) -> Any:
        self._aligned(x, bias)
        return x.shape

    def simplify(self, x: Value, bias: Value) -> Value | None:
        if not accepts(self, x, bias):
            return None
        shape = self._aligned(x, bias)
        return x + (bias if len(shape) == 1 else ops.Reshape(bias, shape))

    def kernel(self, xp: ArrayNamespace, x: Array, bias: Array) -> Array:
        return x + bias.reshape(self._aligned(x, bias))

    def gradient(self, dy: Value, y: Value, x: Value, bias: Value) -> tuple[Value, Value]:
        return dy, ops.BiasAddGrad(dy, data_format=self.data_format)


@register("BiasAddGrad", "out_backprop: T -> output: T", T=NUMERIC)
class BiasAddGrad(_Bias):
    def _other_axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        channels = self.channel_axis(shape)
        return tuple([axis for axis in range(len(shape)) if axis != channels])

    def infer(self, dy: Value) -> Any:
        return (dy.shape[self.channel_axis(dy.shape)],)

    def simplify(self, dy: Value) -> Value | None:
        return ops.Sum(dy, self._other_axes(dy.shape)) if accepts(self, dy) else None

    def kernel(self, xp: ArrayNamespace, dy: Array) -> Array:
        return add_up(dy, self._other_axes(dy.shape))

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops.BiasAdd(ops.ZerosLike(x), dy, data_format=self.data_format),)


class _Activation(Op):
    """Its gradient is the op of the same name plus `Grad`."""

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        name = f"{self.definition.name}Grad"
        return (
            dy.builder.add(name, dy, y if name in ("EluGrad", "SeluGrad") else x, **self.attrs),
        )


class _ActivationGrad(Op):
    """Linear in the incoming gradient. `curvature` is the slope's own derivative, if not zero."""

    def backprop(self, dy: Value, at: Value) -> Any:
        raise NotImplementedError

    def curvature(self, scale: Value, at: Value) -> Any:
        return None

    def expand(self, dy: Value, at: Value) -> Any:
        return self.backprop(expect_shapes(self, "*,*", dy, at), at)

    def gradient(self, ddx: Value, dx: Value, dy: Value, at: Value) -> tuple[Value, Any]:
        return ddx.builder.apply(self, [ddx, at])[0], self.curvature(ddx * dy, at)


@register("Relu", _ACTIVATION, T=REAL)
class Relu(_Activation):
    def expand(self, x: Value) -> Any:
        return ops.Maximum(x, 0)


@register("ReluGrad", _FROM_FEATURES, T=REAL)
class ReluGrad(_ActivationGrad):
    def backprop(self, dy: Value, at: Value) -> Any:
        return dy * cast(ops.Greater(at, 0), dy.dtype)


@register("Relu6", _ACTIVATION, T=REAL)
class Relu6(_Activation):
    def expand(self, x: Value) -> Any:
        return ops.Minimum(ops.Maximum(x, 0), 6)


@register("Relu6Grad", _FROM_FEATURES, T=REAL)
class Relu6Grad(_ActivationGrad):
    def backprop(self, dy: Value, at: Value) -> Any:
        return dy * cast(ops.LogicalAnd(ops.Greater(at, 0), ops.Less(at, 6)), dy.dtype)


class _Leaky(Op):
    alpha: float = 0.2

    @property
    def slope(self) -> float:
        """TensorFlow's float attrs are single precision, whatever the tensor's dtype."""
        return float(np.float32(self.alpha))


@register("LeakyRelu", _ACTIVATION, T=_FLOAT_BY_DEFAULT)
class LeakyRelu(_Activation, _Leaky):
    def expand(self, x: Value) -> Any:
        if 0 < self.slope <= 1:  # NumPy's maximum is several times quicker than its where.
            return ops.Maximum(x, x * self.slope)
        return ops.SelectV2(ops.Greater(x, 0), x, x * self.slope)


@register("LeakyReluGrad", _FROM_FEATURES, T=_FLOAT_BY_DEFAULT)
class LeakyReluGrad(_ActivationGrad, _Leaky):
    def backprop(self, dy: Value, at: Value) -> Any:
        return ops.SelectV2(ops.Greater(at, 0), dy, dy * self.slope)


@register("Elu", _ACTIVATION, T=FLOATING)
class Elu(_Activation):
    def expand(self, x: Value) -> Any:
        return ops.Maximum(x, 0) + ops.Expm1(ops.Minimum(x, 0))


@register("EluGrad", _FROM_OUTPUTS, T=FLOATING)
class EluGrad(_ActivationGrad):
    def backprop(self, dy: Value, at: Value) -> Any:
        return ops.SelectV2(ops.Less(at, 0), dy * (at + 1), dy)

    def curvature(self, scale: Value, at: Value) -> Any:
        return ops.SelectV2(ops.Less(at, 0), scale, 0)


@register("Selu", _ACTIVATION, T=FLOATING)
class Selu(_Activation):
    def expand(self, x: Value) -> Any:
        return ops.Maximum(x, 0) * _SELU_SCALE + ops.Expm1(ops.Minimum(x, 0)) * _SELU_SCALED_ALPHA


@register("SeluGrad", _FROM_OUTPUTS, T=FLOATING)
class SeluGrad(EluGrad):
    def backprop(self, dy: Value, at: Value) -> Any:
        return dy * ops.SelectV2(ops.Less(at, 0), at + _SELU_SCALED_ALPHA, _SELU_SCALE)


@register("Softplus", _ACTIVATION, T=FLOATING)
class Softplus(_Activation):
    def expand(self, x: Value) -> Any:
        return ops.Maximum(x, 0) + ops.Log1p(ops.Exp(-ops.Abs(x)))  # exp(x) would overflow.


@register("SoftplusGrad", _FROM_FEATURES, T=FLOATING)
class SoftplusGrad(_ActivationGrad):
    def backprop(self, dy: Value, at: Value) -> Any:
        return dy * ops.Sigmoid(at)

    def curvature(self, scale: Value, at: Value) -> Any:
        return scale * ops.Sigmoid(at) * ops.Sigmoid(-at)


@register("Softsign", _ACTIVATION, T=FLOATING)
class Softsign(_Activation):
    def expand(self, x: Value) -> Any:
        return x / (ops.Abs(x) + 1)


@register("SoftsignGrad", _FROM_FEATURES, T=FLOATING)
class SoftsignGrad(_ActivationGrad):
    def backprop(self, dy: Value, at: Value) -> Any:
        size = ops.Abs(at) + 1
        return dy / (size * size)

    def curvature(self, scale: Value, at: Value) -> Any:
        size = ops.Abs(at) + 1
        return scale * ops.Sign(at) * -2 / (size * size * size)


def _row_sums(x: Value) -> Any:
    return ops.Sum(x, -1, keep_dims=True)


def _shifted(logits: Value) -> Any:
    """The largest of each row becomes zero, so that no exponential overflows."""
    logits = cast(logits, accumulator_dtype(logits.dtype))
    return logits - ops.Max(logits, -1, keep_dims=True)


def _softmax_backprop(dy: Value, y: Value) -> Any:
    return (dy - _row_sums(dy * y)) * y


@register("Softmax", "logits: T -> softmax: T", T=FLOATING)
class Softmax(Op):
    def expand(self, logits: Value) -> Value:
        powers = ops.Exp(_shifted(logits))
        return cast(powers / _row_sums(powers), logits.dtype)

    def gradient(self, dy: Value, y: Value, logits: Value) -> tuple[Value]:
        return (_softmax_backprop(dy, y),)


@register("LogSoftmax", "logits: T -> logsoftmax: T", T=FLOATING)
class LogSoftmax(Op):
    def expand(self, logits: Value) -> Value:
        shifted = _shifted(logits)
        return cast(shifted - ops.Log(_row_sums(ops.Exp(shifted))), logits.dtype)

    def gradient(self, dy: Value, y: Value, logits: Value) -> tuple[Value]:
        return (dy - _row_sums(dy) * ops.Exp(y),)


def _logits_gradient(dys: list[Value], ys: list[Value], logits: Value) -> Any:
    return ops.ExpandDims(dys[0], -1) * ys[1] + _softmax_backprop(dys[1], ops.Softmax(logits))


@register(
    "SoftmaxCrossEntropyWithLogits", "features: T, labels: T -> loss: T, backprop: T", T=FLOATING
)
class SoftmaxCrossEntropy(Op):
    def expand(self, logits: Value, labels: Value) -> list[Value]:
        shape = ops.BroadcastArgs(ops.Shape(logits), ops.Shape(labels))
        logits = expect_shapes(self, "nc", ops.BroadcastTo(logits, shape))
        logs = ops.LogSoftmax(logits)
        return [-ops.Sum(labels * logs, -1), ops.Exp(logs) - labels]

    def gradient(self, dys: list[Value], ys: list[Value], logits: Value, labels: Value) -> Any:
        full = ops.BroadcastTo(logits, ops.Shape(ys[1]))
        by_labels = -ops.ExpandDims(dys[0], -1) * ops.LogSoftmax(full) - dys[1]
        return unbroadcast(_logits_gradient(dys, ys, full), logits), unbroadcast(by_labels, labels)


@register("_LabelMask", "features: T, labels: Tlabels -> mask: bool")
class LabelMask(Op):
    """True at each row's label."""

    fresh = True
    portable = False
    differentiable = False

    def infer(self, logits: Any, labels: Any) -> Any:
        sizes = match_shapes("SparseSoftmaxCrossEntropyWithLogits", "nc,n", logits, labels)
        if not sizes["c"]:
            raise InvalidArgumentError("Must have at least one class, but the logits have none")
        return logits.shape

    def kernel(self, xp: ArrayNamespace, logits: Array, labels: Array) -> Array:
        classes = self.infer(logits, labels)[1]
        if (outside := labels[(labels < 0) | (labels >= classes)]).size:
            raise InvalidArgumentError(
                f"Received a label value of {outside[0]} which is outside the valid range of "
                f"[0, {classes})"
            )
        return labels[:, None] == np.arange(classes)


@register(
    "SparseSoftmaxCrossEntropyWithLogits",
    "features: T, labels: Tlabels -> loss: T, backprop: T",
    T=FLOATING,
    Tlabels=INDEX,
)
class SparseSoftmaxCrossEntropy(Op):
    Tlabels: DType = INT64

    def expand(self, logits: Value, labels: Value) -> list[Value]:
        mask = ops._LabelMask(logits, labels)
        logs = ops.LogSoftmax(logits)
        loss = -ops.Sum(ops.SelectV2(mask, logs, 0), -1)  # A product would make -inf a NaN.
        return [loss, ops.Exp(logs) - cast(mask, logs.dtype)]

    def gradient(self, dys: list[Value], ys: list[Value], logits: Value, labels: Value) -> Any:
        return (_logits_gradient(dys, ys, logits),)
