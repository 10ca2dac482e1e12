"""Changing dtype: by value, by bits, and between complex numbers and their parts."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    BOOL,
    COMPLEX,
    FLOAT32,
    FLOAT64,
    FLOATING,
    INEXACT,
    NUMERIC,
    STRING,
    Array,
    ArrayNamespace,
    DType,
)
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
from repertory.kernels.elementwise import Elementwise, cast, where

_CASTABLE = NUMERIC | {BOOL, STRING}
_COMPLEX64 = np.dtype("complex64")
_PARTS = frozenset({FLOAT32, FLOAT64})
_TO_PART = {
    "T": AttrDef("T", "type", _COMPLEX64, COMPLEX),
    "Tout": AttrDef("Tout", "type", FLOAT32, _PARTS),
}


def real_dtype(dtype: DType) -> DType:
    """The dtype of each part of a complex number. Any other dtype is its own."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype in COMPLEX else dtype


def real_part(x: Value) -> Value:
    return ops.Real(x, Tout=real_dtype(x.dtype)) if x.dtype in COMPLEX else x


def imaginary_part(x: Value) -> Value:
    part: Value = ops.Imag(x, Tout=real_dtype(x.dtype))
    return part


@register("Cast", "x: SrcT -> y: DstT", SrcT=_CASTABLE, DstT=_CASTABLE)
class Cast(Elementwise):
    """With `Truncate`, a float narrows towards zero and not to the nearest."""

    Truncate: bool = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.source, self.target = source, target = self.input_dtypes[0], self.output_dtypes[0]
        if source != target and STRING in (source, target):
            raise UnimplementedError(
                "Cast does not convert strings; use AsString or StringToNumber"
            )
        self.drops_imaginary = source in COMPLEX and target not in COMPLEX | {BOOL}
        self.dropped_bits = 0
        if self.Truncate and source in INEXACT and target in INEXACT:
            self.dropped_bits = max(np.finfo(source).nmant - np.finfo(target).nmant, 0)
            self.override(portable=not self.dropped_bits)

    def simplify(self, x: Value) -> Value | None:
        return x if self.source == self.target else None

    def prepare(self, context: Any) -> Callable[..., Any]:
        if self.drops_imaginary or self.dropped_bits:
            return super().prepare(context)
        return operator.methodcaller("astype", self.target)

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        if self.dropped_bits:
            x = np.array(x, order="C")
            parts = x.reshape(-1).view(real_dtype(self.source))
            bits = parts.view(f"i{parts.itemsize}")
            bits[~np.isnan(parts)] &= -1 << self.dropped_bits
        return (x.real if self.drops_imaginary else x).astype(self.target)

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value | None]:
        return (cast(dy, x.dtype) if {x.dtype, y.dtype} <= INEXACT else None,)


@register("Bitcast", "input: T -> output: type", T=NUMERIC | {BOOL}, type=NUMERIC)
class Bitcast(Op):
    """Narrowing adds a last axis, and widening takes one away."""

    differentiable = False
    portable = False

    def infer(self, x: Any) -> tuple[int, ...]:
        source, target = x.dtype.itemsize, self.output_dtypes[0].itemsize
        if source >= target:
            return (*x.shape, source // target) if source > target else tuple(x.shape)
        if x.shape[-1:] != (target // source,):
            raise InvalidArgumentError(
                f"Cannot bitcast shape {x.shape} from {x.dtype} to {self.output_dtypes[0]}: "
                f"the last axis must have size {target // source}"
            )
        return tuple(x.shape[:-1])

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        shape = self.infer(x)
        return np.ravel(x).view(self.output_dtypes[0]).reshape(shape)


class ComplexOp(Elementwise):
    """An op between a complex dtype and that of its parts."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        source, target = self.input_dtypes[0], self.output_dtypes[0]
        if real_dtype(source) != real_dtype(target):
            raise InvalidArgumentError(f"{self.definition.name} cannot turn {source} into {target}")


@register(
    "Complex",
    "real: T, imag: T -> out: Tout",
    T=AttrDef("T", "type", FLOAT32, _PARTS),
    Tout=AttrDef("Tout", "type", _COMPLEX64, COMPLEX),
)
class Complex(ComplexOp):
    portable = False

    def kernel(self, xp: ArrayNamespace, real: Array, imag: Array) -> Array:
        # real + 1j * imag would turn an infinite part into a NaN.
        result = np.empty(np.broadcast(real, imag).shape, self.output_dtypes[0])
        result.real, result.imag = real, imag
        return result

    def gradient(self, dz: Value, z: Value, real: Value, imag: Value) -> tuple[Value, Value]:
        return unbroadcast(real_part(dz), real), unbroadcast(imaginary_part(dz), imag)


@register("Real", "input: T -> output: Tout", **_TO_PART)
class Real(ComplexOp):
    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return x.real.copy()

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (cast(dy, x.dtype),)


@register("Imag", "input: T -> output: Tout", **_TO_PART)
class Imag(ComplexOp):
    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        return x.imag.copy()

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops.Complex(0, dy, Tout=x.dtype),)


@register("ComplexAbs", "x: T -> y: Tout", **_TO_PART)
class ComplexAbs(ComplexOp):
    ufunc = "absolute"

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (x * cast(dy / where(ops.Equal(y, 0), 1, y), x.dtype),)


@register("Angle", "input: T -> output: Tout", **_TO_PART)
class Angle(ComplexOp):
    def expand(self, x: Value) -> Any:
        return ops.Atan2(imaginary_part(x), real_part(x))


@register("Conj", "input: T -> output: T", T=AttrDef("T", "type", _COMPLEX64, NUMERIC))
class Conj(Elementwise):
    ufunc = "conjugate"

    def simplify(self, x: Value) -> Value | None:
        return None if x.dtype in COMPLEX else x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops.Conj(dy),)


@register("CheckNumerics CheckNumericsV2", "tensor: T -> output: T", T=FLOATING)
class CheckNumerics(Op):
    message: str
    portable = False

    def infer(self, x: Value) -> Any:
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        if not np.isfinite(x).all():
            found = [name for name, test in (("Inf", np.isinf), ("NaN", np.isnan)) if test(x).any()]
            raise InvalidArgumentError(f"{self.message} : Tensor had {' and '.join(found)} values")
        return x

    def gradient(self, dy: Value, y: Value, x: Value) -> tuple[Value]:
        return (ops.CheckNumerics(dy, message=f"The gradient of: {self.message}"),)
