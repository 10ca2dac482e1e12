"""The base of every op that works element by element, with broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op
from repertory.graph.tensors import FLOAT32, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops

UNARY = "x: T -> y: T"
BINARY = "x: T, y: T -> z: T"


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " vs. ".join(str(list(shape)) for shape in shapes)
        raise InvalidArgumentError(f"Incompatible shapes: {listed}") from None


def accumulator_dtype(dtype: DType) -> DType:
    """A running total in half precision stops growing at 2048."""
    return FLOAT32 if dtype == np.float16 else dtype


def add_up(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axes, accumulator_dtype(x.dtype)).astype(x.dtype, copy=False)


class Elementwise(Op):
    """Executors may fuse these, and may run a `ufunc` in place over an input that is dead."""

    fresh = True
    ufunc: ClassVar[str | None] = None
    """The name of the NumPy ufunc that is exactly this op. Without one, override `kernel`."""

    def override(self, **traits: Any) -> None:
        """Set traits such as `ufunc` or `portable` for this op alone, where its attrs matter."""
        self.__dict__.update(traits)

    def infer(self, *inputs: Value) -> tuple[int, ...]:
        return broadcast_shapes(*(value.shape for value in inputs))

    def kernel(self, xp: ArrayNamespace, *inputs: Array) -> Array:
        return getattr(xp, str(self.ufunc))(*inputs)

    def prepare(self, context: Any) -> Callable[..., Any]:
        return getattr(np, self.ufunc) if self.ufunc else super().prepare(context)


def conj(x: Value) -> Value:
    """As in TensorFlow, a complex gradient is multiplied by the conjugate of the derivative."""
    return ops.Conj(x) if x.dtype.kind == "c" else x


def where(condition: Value, if_true: Any, if_false: Any) -> Value:
    """One of the choices may be a Python number."""
    chosen: Value = ops.SelectV2(condition, if_true, if_false)
    return chosen


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else ops.Cast(x, DstT=dtype)
