"""What traced NumPy code needs and TensorFlow has no op for."""

from __future__ import annotations

import importlib
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from repertory.graph.op import Op, register
from repertory.graph.tensors import BOOL, FLOATING, NUMERIC, Array, ArrayNamespace, Shape
from repertory.graph.value import Value, ops
from repertory.kernels.broadcasting import unbroadcast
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
SMOOTH_UFUNCS = frozenset(_DERIVATIVES)
STEP_UFUNCS = frozenset({"floor_divide", "heaviside", "spacing", "rint"})
"""Their gradient is zero wherever it exists."""

_MODULES_OF_UFUNCS = ("numpy", "scipy.special")

_COPY_WHAT_IS_READ_ONLY = ("bincount", "interp")  # No argument can make these write.
_EXACT_UFUNCS = ("bitwise_and", "bitwise_or", "bitwise_xor", "logical_xor")
_OF_FIXED_SIZE = (
    "argsort digitize i0 interp isin lexsort linalg.cond linalg.eig linalg.eigh linalg.eigvals "
    "linalg.lstsq linalg.matrix_rank linalg.pinv linalg.svd linalg.tensorinv linalg.tensorsolve "
    "median nanmedian nanpercentile nanquantile packbits percentile polyadd polysub quantile "
    "searchsorted sort_complex unpackbits"
)
_SIZED_BY_VALUES = (
    "bincount convolve correlate intersect1d setdiff1d setxor1d union1d unique unique_all "
    "unique_counts unique_inverse unique_values"
)
_ONLY_FOR_OPEN_SIZES = (
    "cross delete einsum gradient inner insert linalg.multi_dot meshgrid polyval roll "
    "take_along_axis tensordot unwrap vecdot"
)
SIZED_BY_VALUES = frozenset([*_SIZED_BY_VALUES.split(), "delete", "repeat"])
NUMPY_FUNCTIONS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys([*_OF_FIXED_SIZE.split(), *SIZED_BY_VALUES], ()),
    **{f"{name}.reduceat": (2,) for name in ("add", "maximum", "minimum", "multiply")},
    **{f"{name}.reduce": (1,) for name in _EXACT_UFUNCS},
    **{f"{name}.accumulate": (1,) for name in (*_EXACT_UFUNCS, "fmax", "fmin", "logaddexp")},
    **dict.fromkeys(_ONLY_FOR_OPEN_SIZES.split(), ()),
    **{f"fft.{name}": (1, 2) for name in ("fft", "ifft", "irfft", "rfft")},
    "argpartition": (1, 2),
    "histogram": (1, 2),
    "histogram2d": (2, 3),
    "histogram_bin_edges": (1, 2),
    "pad": (1,),
    "partition": (1, 2),
    "polyder": (1,),
    "polyfit": (2,),
    "polyint": (1,),
    "ravel_multi_index": (1,),
    "repeat": (2,),
    "tile": (1,),
    "unravel_index": (1,),
}
"""The only functions that a graph can name, each with the positions that take no tensor."""
FOR_OPEN_SIZES = frozenset(
    [*_ONLY_FOR_OPEN_SIZES.split(), "convolve", "correlate", "repeat", "tile"]
    + [name for name in NUMPY_FUNCTIONS if name.startswith("fft.")]
)
"""NumPy runs these only when a size depends on values. Otherwise they become ops."""


class NumPyCall(NamedTuple):
    function: Callable[..., Any]

    def __call__(self, given: Mapping[int | str, Any]) -> Any:
        """`given` has the arguments by position or by keyword."""
        keywords = {place: value for place, value in given.items() if isinstance(place, str)}
        return self.function(*[given[i] for i in range(len(given) - len(keywords))], **keywords)


def numpy_function(name: str) -> NumPyCall:
    if name not in NUMPY_FUNCTIONS:
        raise UnimplementedError(f"A graph cannot call np.{name}")
    return NumPyCall(operator.attrgetter(name)(np))


class _CallsNumPy(Op):
    portable = False
    fresh = True
    function: str

    def gradient(self, dys: list[Value], ys: list[Value], xs: list[Value]) -> tuple[list[Any]]:
        raise NotFoundError(f"{self.function} has no gradient with these arguments")

    def results(self, returned: Any) -> list[Array]:
        arrays = returned if isinstance(returned, tuple) else (returned,)
        return [np.asarray(x, dtype) for x, dtype in zip(arrays, self.output_dtypes, strict=True)]


@register("_Ufunc", "inputs: *Tin -> outputs: *Tout")
class Ufunc(_CallsNumPy):
    """Any elementwise ufunc of NumPy's or SciPy's, by name."""

    module: str = "numpy"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        is_known = self.module in _MODULES_OF_UFUNCS
        self.call: Any = is_known and vars(importlib.import_module(self.module)).get(self.function)
        if not isinstance(self.call, np.ufunc) or self.call.nin != len(self.input_dtypes):
            raise InvalidArgumentError(f"{self.module} has no such ufunc as {self.function!r}")
        if any(dtype.kind not in "biufc" for dtype in self.input_dtypes):
            raise InvalidArgumentError(f"np.{self.function} is traced only for numbers")

    def infer(self, inputs: list[Value]) -> list[Shape]:
        return [broadcast_shapes(*(x.shape for x in inputs))] * len(self.output_dtypes)

    def kernel(self, xp: ArrayNamespace, inputs: list[Array]) -> list[Array]:
        return self.results(self.call(*inputs))


@register("_SmoothUfunc", "inputs: *Tin -> outputs: *Tout")
class SmoothUfunc(Ufunc):
    """A ufunc whose derivative is known."""

    def gradient(self, dys: list[Value], ys: list[Value], xs: list[Value]) -> tuple[list[Any]]:
        pairs = zip(_DERIVATIVES[self.function](ys[0], *xs), xs, strict=True)
        return ([slope and unbroadcast(dys[0] * conj(slope), x) for slope, x in pairs],)


@register("_NumPy", "inputs: *Tin -> outputs: *Tout")
class NumPyFunction(_CallsNumPy):
    """`places` are the inputs' positions or keywords, and `options` pair others with values."""

    places: Any
    options: Any = ()
    shapes: tuple[Shape, ...]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.call = numpy_function(self.function)

    def infer(self, inputs: list[Value]) -> tuple[Shape, ...]:
        return self.shapes

    def kernel(self, xp: ArrayNamespace, inputs: list[Array]) -> list[Array]:
        arrays = [np.asarray(x).view() for x in inputs]
        for array in () if self.function in _COPY_WHAT_IS_READ_ONLY else arrays:
            array.flags.writeable = False
        given = dict(self.options) | dict(zip(self.places, arrays, strict=True))
        # A few functions, such as `polyder` of order 0, give an input back.
        return [x if x.flags.writeable else x.copy() for x in self.results(self.call(given))]


@register("_Convolve", BINARY, T=NUMERIC | {BOOL})
class Convolve(Op):
    """Of two vectors. Unless it `is_full`, the first is at least as long as the second."""

    is_full: bool
    portable = False
    fresh = True

    def infer(self, x: Any, y: Any) -> tuple[int]:
        (long,), (short,) = x.shape, y.shape
        return (long + short - 1 if self.is_full else long - short + 1,)

    def kernel(self, xp: ArrayNamespace, x: Array, y: Array) -> Array:
        return np.convolve(x, y, "full" if self.is_full else "valid")

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> tuple[Value, Value]:
        x_back, y_back = (ops.ReverseV2(conj(vector), [0]) for vector in (x, y))
        longer_first = (dz, x_back) if self.is_full else (x_back, dz)
        dx = ops._Convolve(dz, y_back, is_full=not self.is_full)
        return dx, ops._Convolve(*longer_first, is_full=False)


@register("_LogAddExp", BINARY, T=FLOATING)
class LogAddExp(Elementwise):
    def expand(self, x: Value, y: Value) -> Any:
        gap = where(ops.Equal(x, y), 0, ops.Abs(x - y))  # Equal infinities have no difference.
        return ops.Maximum(x, y) + ops.Log1p(ops.Exp(-gap))

    def gradient(self, dz: Value, z: Value, x: Value, y: Value) -> tuple[Value, Value]:
        return unbroadcast(dz * ops.Sigmoid(x - y), x), unbroadcast(dz * ops.Sigmoid(y - x), y)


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
