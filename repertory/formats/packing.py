"""The msgpack form of tensors and attr values: nested tuples, with large buffers in a body.

A tensor is `(dtype, shape, data)`, where `data` is bytes or an offset into the message's body. In
a value, whatever msgpack has no type for is a tuple that starts with a tag. Unpacking builds only
the types listed here, and trusts nothing that it is given.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from repertory.errors import InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from repertory.graph.attrs import Attrs, FunctionRef, Placeholder, Required
from repertory.graph.tensors import (
    INT64,
    RESOURCE,
    STRING,
    VARIANT,
    Array,
    DType,
    Tensor,
    Variant,
    frozen,
    string_array,
)
from repertory.kernels import find_variant
from repertory.mailbox.breathing import breathe
from repertory.mailbox.wire import Body, Bytes, ProtocolError

MAX_DEPTH = 100
INLINE_BYTES = 160 << 10

# Work is counted in bytes copied.
PATIENCE = 1 << 20
_WORK_PER_ITEM = 4096
_WORK_PER_STRING = 512
_FEW_TENSORS = PATIENCE // _WORK_PER_ITEM
_ALWAYS_INLINE_BYTES = 256
_ALWAYS_COPIED_BYTES = 256 << 10

_NUMBERS = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16"
_PLAIN_DTYPES = {code: np.dtype(name) for code, name in enumerate(_NUMBERS.split())}
_PLAIN_CODES = {dtype: code for code, dtype in _PLAIN_DTYPES.items()}
_STRING, _RESOURCE, _VARIANT = 32, 33, 34
_DTYPES = _PLAIN_DTYPES | {_STRING: STRING, _RESOURCE: RESOURCE, _VARIANT: VARIANT}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}

_TUPLE, _DTYPE, _TENSOR, _CONSTANT, _FUNCTION, _PLACEHOLDER, _REQUIRED, _BIG_INT = range(8)
_ATOMS = frozenset([type(None), bool, float, str, bytes])
_PLAIN_VALUES = _ATOMS | {int}

Packed: TypeAlias = Any
T = TypeVar("T")


class TooSlow(Exception):
    """The work is more than the event loop should do. Start again on a thread, with no limit."""


def pack_small(tensors: Sequence[Tensor]) -> Packed | None:
    """What a `Packer` would give, if they are all numbers and fit in an envelope."""
    packed, size = [], 0
    for tensor in tensors:
        if (code := _PLAIN_CODES.get(tensor.dtype)) is None:
            return None
        size += tensor.nbytes
        if size > INLINE_BYTES:
            return None
        packed.append((code, tensor.shape, tensor.tobytes()))
    return packed if len(packed) <= _FEW_TENSORS else None


def unpack_small(packed: Packed, is_owner: bool) -> list[Tensor] | None:
    """What an `Unpacker` would give, if `pack_small` made it. Bad input raises a MALFORMED."""
    if len(packed) > _FEW_TENSORS:
        return None
    tensors = []
    for code, shape, data in packed:
        if (dtype := _PLAIN_DTYPES.get(code)) is None or type(data) is not bytes:
            return None
        array = _inline_array(dtype, shape, data)
        tensors.append(array.copy() if is_owner else array)
    return tensors


def _inline_array(dtype: DType, shape: Any, data: bytes) -> Array:
    array = np.ndarray(shape, dtype, data)
    if not array.nbytes == len(data) <= INLINE_BYTES or array.shape != shape:
        raise ValueError("its shape does not match its data")
    return array


class _Metered:
    __slots__ = ("_is_patient", "_work")

    _is_patient: bool
    _work: int

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > PATIENCE:
            if not self._is_patient:
                raise TooSlow
            breathe()


class Packer(_Metered):
    """Packs the parts of one message. Large arrays are borrowed until that has been sent."""

    __slots__ = ("body", "name_constant")

    def __init__(self, is_patient: bool = True) -> None:
        self.body: Body | None = None
        self.name_constant: Callable[[Array], int | None] | None = None
        """It may give a number for an array in a value, by which the peer knows it."""
        self._is_patient = is_patient
        self._work = 0

    def tensors(self, tensors: Sequence[Tensor]) -> Packed:
        return [self.tensor(tensor) for tensor in tensors]

    def tensor(self, tensor: Tensor, depth: int = 0) -> Packed:
        if (code := _PLAIN_CODES.get(tensor.dtype)) is not None:
            return code, tensor.shape, self._data(tensor)
        if isinstance(tensor, Variant):
            try:
                parts = tensor.flatten()
            except NotImplementedError as error:
                raise UnimplementedError(str(error)) from None
            return _VARIANT, type(tensor).__name__, self.value(parts, depth + 1)
        if tensor.dtype != STRING:
            raise InvalidArgumentError(f"dtype {tensor.dtype} is not supported")
        self._spend(tensor.size * _WORK_PER_STRING)
        strings = tensor.ravel().tolist()
        lengths = np.fromiter(map(len, strings), INT64, len(strings))
        self._spend(int(lengths.sum()))
        text = np.frombuffer(b"".join(strings), np.uint8)
        return _STRING, tensor.shape, (self._data(lengths), self._data(text))

    def _data(self, array: Array) -> bytes | int:
        size = array.nbytes
        if size <= (INLINE_BYTES if self._work <= PATIENCE else _ALWAYS_INLINE_BYTES):
            self._spend(size + _WORK_PER_ITEM)
            data: bytes = array.tobytes()
            return data
        self._spend(_WORK_PER_ITEM + (0 if array.flags.c_contiguous else 8 * size))
        self.body = self.body or Body()
        self.body.check_room(size)  # A broadcast array may stand for far more than it holds.
        return self.body.add(np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def value(self, value: Any, depth: int = 0) -> Packed:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if kind is int:
            if -(2**63) <= value < 2**64:
                return value
            return _BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, signed=True)
        if depth > MAX_DEPTH:
            raise ResourceExhaustedError(f"Cannot send a value nested over {MAX_DEPTH} deep")
        if kind is tuple or kind is list:
            self._spend(len(value) * _WORK_PER_STRING)
            packed = [_TUPLE]
            for item in value:
                is_plain = type(item) in _ATOMS or (type(item) is int and 0 <= item < 2**64)
                packed.append(item if is_plain else self.value(item, depth + 1))
            return packed
        if isinstance(value, np.dtype):
            return _DTYPE, _CODES[value]
        if kind is FunctionRef:
            return _FUNCTION, value.name, self.attrs(value.attrs, depth + 1)
        if kind is Placeholder:
            return _PLACEHOLDER, value.name
        if value is Required:
            return (_REQUIRED,)
        name = self.name_constant if kind is np.ndarray else None
        if name is not None and (number := name(value)) is not None:
            return _CONSTANT, number
        if isinstance(value, np.ndarray | np.generic | Variant):
            return _TENSOR, self.tensor(value, depth)
        raise UnimplementedError(f"A {kind.__name__} cannot be sent to another process")

    def attrs(self, attrs: Attrs, depth: int = 0) -> Packed:
        return list(attrs), [self.value(value, depth) for value in attrs.values()]


class Unpacker(_Metered):
    """With `is_owner`, tensors are writable and the caller's to keep. Otherwise they are read-only
    views of the message. Arrays inside values are frozen, but see `Variant.is_handed_over`."""

    __slots__ = ("_body", "_hands_over", "_is_owner", "_unclaimed", "constants")

    def __init__(self, body: Bytes | None, is_owner: bool = False, is_patient: bool = True) -> None:
        self.constants: Mapping[int, Any] | None = None
        self._body = body
        self._unclaimed = 0 if body is None else body.size
        self._is_owner = is_owner
        self._hands_over = False
        self._is_patient = is_patient
        self._work = 0

    def tensors(self, packed: Packed) -> list[Tensor]:
        try:
            return [self._tensor(item, 0) for item in packed]
        except MALFORMED as error:
            raise malformed("tensor", error) from None

    def frozen_tensors(self, packed: Packed) -> list[Tensor]:
        """Tensors that do not depend on the message, and that nobody can write to."""
        return [self.value((_TENSOR, item)) for item in packed]

    def value(self, packed: Packed) -> Any:
        try:
            return self._value(packed, 0)
        except MALFORMED as error:
            raise malformed("value", error) from None

    def attrs(self, packed: Packed) -> dict[str, Any]:
        try:
            return self._attrs(packed, 0)
        except MALFORMED as error:
            raise malformed("set of attrs", error) from None

    def _tensor(self, packed: Packed, depth: int) -> Tensor:
        code, shape, data = packed
        if (dtype := _PLAIN_DTYPES.get(code)) is not None:
            array = self._array(dtype, shape, data)
            if not self._is_owner or (depth and not self._hands_over):
                array.flags.writeable = False
            elif self._must_copy(array):
                self._spend(array.nbytes)
                return array.copy()
            return array
        if code == _STRING:
            return self._strings(shape, *data)
        if code != _VARIANT or (kind := find_variant(shape)) is None:
            raise ValueError(f"its type, {(code, shape)!r:.80}, is not known here")
        outer, self._hands_over = (
            self._hands_over,
            self._is_owner and not depth and kind.is_handed_over,
        )
        parts = self._value(data, depth + 1)
        self._hands_over = outer
        return kind.unflatten(parts)

    def _must_copy(self, array: Array) -> bool:
        """Whether it is read-only, or would keep far more than itself alive."""
        size: int = array.nbytes
        return self._body is None or size <= max(_ALWAYS_COPIED_BYTES, self._body.size // 8)

    def _array(self, dtype: DType, shape: Any, data: Any) -> Array:
        self._spend(_WORK_PER_ITEM)
        if type(data) is bytes:
            return _inline_array(dtype, shape, data)
        if type(data) is not int or self._body is None or data < 0:
            raise ValueError("it has no data")
        array = np.ndarray(shape, dtype, self._body.data, data)
        self._unclaimed -= array.nbytes  # Or a small body could be named many times over.
        if self._unclaimed < 0 or not array.flags.aligned or array.shape != shape:
            raise ValueError("its shape does not match its data")
        return array

    def _strings(self, shape: Any, lengths_data: Any, text_data: Any) -> Array:
        count = math.prod(np.broadcast_shapes(shape))
        lengths = self._array(INT64, (count,), lengths_data)
        self._spend(count * _WORK_PER_STRING)
        if count and lengths.min() < 0:
            raise ValueError("a string has a negative length")
        ends = list(itertools.accumulate(lengths.tolist(), initial=0))
        self._spend(ends[-1])
        text = self._array(np.dtype(np.uint8), (ends[-1],), text_data).tobytes()
        strings = string_array(text[start:stop] for start, stop in itertools.pairwise(ends))
        return strings.reshape(shape)

    def _value(self, packed: Packed, depth: int) -> Any:
        if type(packed) is not tuple:
            if type(packed) not in _PLAIN_VALUES:
                raise TypeError(f"it holds a {type(packed).__name__}")
            return packed
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep")
        tag, *fields = packed
        if tag == _TUPLE:
            self._spend(len(fields) * _WORK_PER_STRING)
            for position, field in enumerate(fields):
                if type(field) not in _PLAIN_VALUES:
                    fields[position] = self._value(field, depth + 1)
            return tuple(fields)
        if tag == _FUNCTION:
            name, attrs = fields
            return FunctionRef(expect(str, name), self._attrs(attrs, depth + 1))
        if tag == _REQUIRED:
            return Required
        (field,) = fields
        if tag == _DTYPE:
            return _DTYPES[field]
        if tag == _PLACEHOLDER:
            return Placeholder(expect(str, field))
        if tag == _BIG_INT:
            return int.from_bytes(expect(bytes, field), signed=True)
        if tag == _CONSTANT and self.constants is not None:
            return expect(np.ndarray, self.constants[field])
        if tag != _TENSOR:
            raise ValueError("its tag is not known here")
        tensor = self._tensor(field, depth or 1)
        if self._hands_over or isinstance(tensor, Variant):
            return tensor
        self._spend(tensor.nbytes)
        return frozen(tensor)

    def _attrs(self, packed: Packed, depth: int) -> dict[str, Any]:
        names, values = packed
        pairs = zip(expect(tuple, names), values, strict=True)
        return {expect(str, name): self._value(value, depth) for name, value in pairs}


MALFORMED = (
    ArithmeticError,
    AttributeError,
    InvalidArgumentError,
    LookupError,
    NotImplementedError,
    TypeError,
    UnimplementedError,
    ValueError,
)


def expect(kind: type[T], value: Any) -> T:
    if type(value) is not kind:
        raise ProtocolError(f"The peer sent a {type(value).__name__} in place of a {kind.__name__}")
    return value


def malformed(what: str, error: Exception) -> ProtocolError:
    return ProtocolError(f"The peer sent a malformed {what}: {error!s:.200}")
