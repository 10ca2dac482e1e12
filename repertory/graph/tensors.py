"""What flows along an edge, and what is known about it beforehand.

A tensor is a NumPy array (strings: objects that are `bytes`), a NumPy scalar, a `ResourceHandle`
or a `Variant`. Each has a `dtype` and a `shape`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from repertory.errors import InvalidArgumentError

Array: TypeAlias = Any  # NumPy's or JAX's: kernels serve both.
ArrayNamespace: TypeAlias = Any  # `numpy` or `jax.numpy`.
Tensor: TypeAlias = Any
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int | None, ...] | None  # None: unknown rank, or an unknown size.

MAX_RANK = 64  # NumPy's.


def _dtypes(names: str) -> frozenset[DType]:
    return frozenset(np.dtype(name) for name in names.split())


BOOL = np.dtype("bool")
INT32 = np.dtype("int32")
INT64 = np.dtype("int64")
FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")
STRING = np.dtype(object)
RESOURCE = np.dtype([("resource", object)])
VARIANT = np.dtype([("variant", object)])

INDEX = _dtypes("int32 int64")
INTEGER = INDEX | _dtypes("int8 int16 uint8 uint16 uint32 uint64")
FLOATING = _dtypes("float16 float32 float64")
COMPLEX = _dtypes("complex64 complex128")
INEXACT = FLOATING | COMPLEX
REAL = INTEGER | FLOATING
NUMERIC = REAL | COMPLEX
PLAIN = NUMERIC | {BOOL, STRING}
ANY_DTYPE = PLAIN | {RESOURCE, VARIANT}

_NAMES: dict[DType, str] = {dtype: dtype.name for dtype in ANY_DTYPE} | {
    np.dtype("float16"): "half",
    FLOAT32: "float",
    FLOAT64: "double",
    STRING: "string",
    RESOURCE: "resource",
    VARIANT: "variant",
}
DTYPES_BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in NUMERIC}
DTYPES_BY_NAME |= {name: dtype for dtype, name in _NAMES.items()}


def dtype_name(dtype: DType) -> str:
    """TensorFlow's name for a dtype: float32 is `float`."""
    return _NAMES.get(dtype) or str(dtype)


def describe_dtype(dtype: DType) -> str:
    """TensorFlow's name, with NumPy's beside it where they differ."""
    name = dtype_name(dtype)
    return f"{name} ({dtype.name})" if dtype in FLOATING else name


def as_dtype(value: Any) -> DType:
    """Normalise a NumPy dtype or scalar type to one of ours."""
    try:
        dtype: DType = np.dtype(value)
    except TypeError:
        raise InvalidArgumentError(f"{value!r:.80} is not a dtype, such as np.float32") from None
    if dtype in ANY_DTYPE:
        return dtype
    if dtype.kind in "SUT":
        return STRING
    if (native := dtype.newbyteorder("=")) in ANY_DTYPE:
        return native
    raise InvalidArgumentError(f"dtype {dtype} is not supported")


class TensorSpec(NamedTuple):
    """A dtype and as much of a shape as is known.

    `content` describes what a resource or a variant holds: a variable's value, or a tensor list as
    if it were stacked.
    """

    dtype: DType
    shape: Shape = None
    content: TensorSpec | None = None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def is_dense(self) -> bool:
        """Whether it is a known number of numbers or booleans."""
        return self.is_static and not self.dtype.hasobject

    def admits(self, shape: tuple[int, ...]) -> bool:
        return self.shape is None or (
            len(self.shape) == len(shape)
            and all(mine in (None, size) for mine, size in zip(self.shape, shape, strict=True))
        )

    def join(self, other: TensorSpec) -> TensorSpec:
        """The most specific spec that covers both."""
        shape: Shape = None
        if self.shape is not None and other.shape is not None:
            pairs = zip(self.shape, other.shape, strict=False)
            if len(self.shape) == len(other.shape):
                shape = tuple(a if a == b else None for a, b in pairs)
        content = None
        if NOTHING in (self.content, other.content):
            content = other.content if self.content == NOTHING else self.content
        elif self.content and other.content and self.content.dtype == other.content.dtype:
            content = self.content.join(other.content)
        return TensorSpec(self.dtype, shape, content)

    def __str__(self) -> str:
        sizes = (
            ["..."] if self.shape is None else ["?" if n is None else str(n) for n in self.shape]
        )
        name = self.dtype.name if self.dtype in NUMERIC else dtype_name(self.dtype)
        return f"{name}[{','.join(sizes)}]"

    def __repr__(self) -> str:
        return str(self)


NOTHING = TensorSpec(RESOURCE, (0,))
"""The content of an empty tape. Joined with any other content, it gives that one."""


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tensor.dtype, tensor.shape)


class Variant:
    """An immutable value that is not an array, such as a tensor list. It may also be an attr.

    One that gradients pass through has `zeros_like()` and `+`.

    To cross to another process it is flattened, never pickled, and rebuilt by class name.
    """

    __slots__ = ()
    dtype: ClassVar[DType] = VARIANT
    shape: ClassVar[tuple[int, ...]] = ()
    kinds: ClassVar[dict[str, type[Variant]]] = {}
    is_handed_over: ClassVar[bool] = False
    """Whether, as a result from another process, it gets arrays that are writable and its own."""

    def __init_subclass__(cls) -> None:
        Variant.kinds[cls.__name__] = cls

    def flatten(self) -> Any:
        """Return nested tuples of None, bool, int, float, str, bytes, dtypes and tensors."""
        raise NotImplementedError(f"a {type(self).__name__} cannot leave its process")

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        """Invert `flatten`. The parts come from a peer, so check them."""
        raise NotImplementedError(f"a {cls.__name__} cannot come from another process")


class ResourceHandle(Variant):
    """Names a variable on the device that runs the graph."""

    __slots__ = ("key",)
    dtype = RESOURCE

    def __init__(self, key: str) -> None:
        self.key = key

    def __repr__(self) -> str:
        return f"ResourceHandle({self.key!r})"

    def flatten(self) -> str:
        return self.key

    @classmethod
    def unflatten(cls, parts: Any) -> Self:
        return cls(str(parts))


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """Turn what a caller has into a tensor, copying only if it must.

    Python numbers and lists take `dtype` if their values fit it. Arrays keep their own.
    """
    if isinstance(value, Variant):
        return value
    if type(value) is np.ndarray or isinstance(value, np.generic | np.memmap):
        dtype = None
    elif isinstance(value, np.ndarray):
        raise InvalidArgumentError(
            f"a {type(value).__name__} means more than its plain values, which are all that would "
            "be used; convert it yourself, for example with np.asarray or .filled()"
        )
    elif hasattr(value, "__array__"):
        dtype = None
    try:
        array = np.asarray(value, object if _starts_with_text(value) else None)
    except ValueError as error:
        raise InvalidArgumentError(f"cannot make an array of this value: {error}") from None
    if array.dtype.kind in "OSUT" or (dtype is not None and dtype == STRING and not array.size):
        # NumPy's fixed-width strings drop trailing NULs, so start again from the objects.
        return _as_strings(np.asarray(value, dtype=object))
    if dtype is not None and dtype != array.dtype and dtype in NUMERIC | {BOOL}:
        return _convert(array, dtype)
    return array.astype(as_dtype(array.dtype), copy=False)


def _starts_with_text(value: Any) -> bool:
    """NumPy would pad every string of such a list to the length of the longest."""
    for _ in range(MAX_RANK):
        if type(value) not in (list, tuple) or not value:
            break
        value = value[0]
    return isinstance(value, str | bytes)


def _as_strings(objects: Array) -> Array:
    items = objects.ravel().tolist()
    if list(map(type, items)).count(bytes) == len(items):
        return objects
    if all(isinstance(item, int | float | np.number) for item in items):
        raise InvalidArgumentError(
            "these numbers are too large for 64 bits, or are in an array of objects. Give them a "
            "numeric dtype, as with np.array(x, np.float32)"
        )
    for item in items:
        if not isinstance(item, str | bytes):
            raise InvalidArgumentError(
                f"a tensor holds numbers or strings, not a {type(item).__name__} such as "
                f"{item!r:.60}"
            )
    encoded = (item.encode() if isinstance(item, str) else bytes(item) for item in items)
    return string_array(encoded).reshape(objects.shape)


def _convert(array: Array, dtype: DType) -> Array:
    """Round to a float dtype; anything else has to be exact."""
    if array.dtype.kind != "c" or dtype.kind == "c":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype in INEXACT or np.array_equal(converted, array):
            return converted
    raise InvalidArgumentError(f"these {array.dtype} values do not fit {describe_dtype(dtype)}")


def string_array(items: Iterable[bytes]) -> Array:
    """A 1-d string tensor."""
    return np.fromiter(items, dtype=object)


def frozen(array: Array) -> Array:
    """A read-only array that nobody else can write to: `array` itself if it is one already."""
    flags = array.flags
    if type(array) is np.ndarray and not flags.writeable and flags.c_contiguous and flags.aligned:
        base: Any = array.base
        if base is None or type(base) is bytes:
            return array
    copy = np.array(array, order="C")
    copy.flags.writeable = False
    return copy
