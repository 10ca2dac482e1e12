"""What traced NumPy code needs and TensorFlow has no op for."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOATING, INDEX, Array, ArrayNamespace, Shape
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import shape_of, unbroadcast
from repertory.kernels.elementwise import BINARY, Elementwise, broadcast_shapes, conj, where

_LN2, _LN10 = math.log(2), math.log(10)

# The derivative by each input, given the result and the inputs. None stands for zero.
_DERIVATIVES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "log2": lambda y, x: (1 / (x * _LN2),),
    "log10": lambda y, x: (1 / (x * _LN10),),
    "exp2": lambda y, x: (y * _LN2,),
    "cbrt": lambda y, x: (1 / (3 * y * y),),
    "hypot": lambda z, x, y: (x / z, y / z),
    "copysign": lambda z, x, y: (ops.Sign(x) * ops.Sign(z), None),
    "logaddexp2": lambda z, x, y: (ops.Sigmoid((x - y) * _LN2), ops.Sigmoid((y - x) * _LN2)),
}
STEP_UFUNCS = frozenset({"floor_divide", "heaviside", "spacing", "rint"})
"""Their gradient is zero wherever it exists."""

NUMPY_FUNCTIONS = {
    "argpartition": 1,
    "bincount": 2,
    "convolve": 2,
    "cumsum": 1,
    "interp": 3,
    "isin": 2,
    "lexsort": 1,
    "linalg.eigh": 1,
    "linalg.lstsq": 2,
    "linalg.matrix_rank": 1,
    "linalg.pinv": 1,
    "partition": 1,
    "searchsorted": 2,
    "unique": 1,
}
"""The only functions that a graph can name, with the most arrays that each takes."""


class _CallsNumPy(Op):
    portable = False
    function: str

    def results(self, returned: Any) -> list[Array]:
        arrays = returned if isinstance(returned, tuple) else (returned,)
        return [np.asarray(x, dtype) for x, dtype in zip(arrays, self.output_dtypes, strict=True)]


@register("_Ufunc", "inputs: *Tin -> outputs: *Tout")
class Ufunc(_CallsNumPy):
    """Any of NumPy's elementwise ufuncs, by name."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.call: Any = vars(np).get(self.function)
        if not isinstance(self.call, np.ufunc) or self.call.nin != len(self.input_dtypes):
            raise InvalidArgumentError(f"NumPy has no ufunc {self.function!r} of these inputs")
        if any(dtype.kind not in "biufc" for dtype in self.input_dtypes):
            raise InvalidArgumentError(f"np.{self.function} is traced only for numbers")

    def infer(self, inputs: list[Value]) -> list[Shape]:
        return [broadcast_shapes(*(x.shape for x in inputs))] * len(self.output_dtypes)

    def kernel(self, xp: ArrayNamespace, inputs: list[Array]) -> list[Array]:
        return self.results(self.call(*inputs))


@register("_SmoothUfunc", "inputs: *Tin -> outputs: *Tout")
class SmoothUfunc(Ufunc):
    """A ufunc whose derivative is known."""

    functions = frozenset(_DERIVATIVES)

    def gradient(self, dys: list[Value], ys: list[Value], xs: list[Value]) -> tuple[list[Any]]:
        pairs = zip(_DERIVATIVES[self.function](ys[0], *xs), xs, strict=True)
        return ([slope and unbroadcast(dys[0] * conj(slope), x) for slope, x in pairs],)


@register("_NumPy", "inputs: *Tin -> outputs: *Tout")
class NumPyFunction(_CallsNumPy):
    """`options` are pairs of a keyword and its value, and `shapes` the results' where known."""

    options: Any = ()
    shapes: tuple[Shape, ...] = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not 0 < len(self.input_dtypes) <= NUMPY_FUNCTIONS.get(self.function, 0):
            raise UnimplementedError(f"A graph cannot call np.{self.function} with these inputs")

    @functools.cached_property
    def call(self) -> Callable[..., Any]:
        return functools.partial(operator.attrgetter(self.function)(np), **dict(self.options))

    def infer(self, inputs: list[Value]) -> tuple[Shape, ...]:
        return self.shapes

    def kernel(self, xp: ArrayNamespace, inputs: list[Array]) -> list[Array]:
        return self.results(self.call(*inputs))


@register("_LogAddExp", BINARY, T=FLOATING)
class LogAddExp(Elementwise):
    def expand(self, x: Value, y: Value) -> Any:
        gap = where(ops.Equal(x, y), 0, ops.Abs(x - y))  # Equal infinities have no difference.
        return ops.Maximum(x, y) + ops.Log1p(ops.Exp(-gap))

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> tuple[Value, Value]:
        return unbroadcast(dz * ops.Sigmoid(x - y), x), unbroadcast(dz * ops.Sigmoid(y - x), y)


@register("_Put", "tensor: T, indices: Tindices, updates: T -> output: T", Tindices=INDEX)
class Put(Op):
    """TensorScatterUpdate, where only the last write to a place has a gradient."""

    def infer(self, x: Value, indices: Value, updates: Value) -> Any:
        return x.shape

    def expand(self, x: Value, indices: Value, updates: Value) -> Any:
        return ops.TensorScatterUpdate(x, indices, updates)

    def gradient(self, dy: Value, y: Value, x: Value, indices: Value, updates: Value) -> Any:
        serials = ops.Reshape(ops.Range(0, ops.Size(updates), 1), shape_of(updates))
        nobody = ops.Fill(shape_of(x), np.array(-1, serials.dtype))
        writers = ops.TensorScatterUpdate(nobody, indices, serials)
        is_last = ops.Equal(ops.GatherNd(writers, indices), serials)
        return (
            where(ops.Less(writers, 0), dy, 0),
            None,
            where(is_last, ops.GatherNd(dy, indices), 0),
        )


@register("_Require", "input: T, condition: bool -> output: T")
class Require(Op):
    """Its input, or an error where Python or NumPy would raise one."""

    message: str
    portable = False

    def infer(self, x: Value, condition: Value) -> Any:
        return x.shape

    def simplify(self, x: Value, condition: Value) -> Value | None:
        return x if condition.constant is not None and condition.constant.all() else None

    def kernel(self, xp: ArrayNamespace, x: Array, condition: Array) -> Array:
        if not condition.all():
            raise InvalidArgumentError(self.message)
        return x

    def gradient(self, dy: Value, y: Value, x: Value, condition: Value) -> tuple[Value]:
        return (dy,)
