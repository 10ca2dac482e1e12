"""TensorFlow's dtypes, shapes, tensors and attrs, as ours."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from repertory.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError
from repertory.formats.tf.schema import BFLOAT16, DATA_TYPES, REFERENCE_OFFSET
from repertory.graph.attrs import Attrs, FunctionRef
from repertory.graph.tensors import (
    DTYPES_BY_NAME,
    MAX_RANK,
    STRING,
    Array,
    DType,
    Shape,
    frozen,
    string_array,
)
from repertory.mailbox.breathing import breathe

MAX_REPEATED_BYTES = 2**31
"""A constant may give one value and a shape to fill with it. This bounds a file's total."""

_HELD_AS = {"bfloat16": "float"} | {name: name[1:] for name in DATA_TYPES if name[0] == "q"}
_DTYPES = {
    number + offset: DTYPES_BY_NAME[name]
    for number, name in enumerate(_HELD_AS.get(name, name) for name in DATA_TYPES)
    for offset in (0, REFERENCE_OFFSET)
    if name in DTYPES_BY_NAME
}
# Where a tensor of each dtype keeps its values, and what they are stored as.
_VALUE_FIELDS = {
    "float32": ("float_val", "float32"),
    "float64": ("double_val", "float64"),
    "float16": ("half_val", "uint16"),
    "complex64": ("scomplex_val", "float32"),
    "complex128": ("dcomplex_val", "float64"),
    "int64": ("int64_val", "int64"),
    "uint32": ("uint32_val", "uint32"),
    "uint64": ("uint64_val", "uint64"),
    "bool": ("bool_val", "bool"),
} | {name: ("int_val", name) for name in ("int8", "int16", "int32", "uint8", "uint16")}
_LIST_FIELDS = ("i", "type", "s", "f", "b", "shape", "tensor", "func")


class Unsupported(Exception):
    """A well-formed value that we have no form for, such as a float8."""


def decode_dtype(number: int) -> DType:
    if (dtype := _DTYPES.get(number)) is None:
        number %= REFERENCE_OFFSET
        raise Unsupported(DATA_TYPES[number] if number < len(DATA_TYPES) else f"dtype {number}")
    return dtype


def decode_shape(shape: Any) -> Shape:
    if shape.unknown_rank:
        return None
    return tuple([None if (size := dim.size) < 0 else size for dim in shape.dim])


def decode_sizes(shape: Any) -> tuple[int, ...]:
    """The shape of a tensor that exists. NumPy can address it, even if it has no elements."""
    sizes = tuple([dim.size for dim in shape.dim])
    if len(sizes) > MAX_RANK or min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) > 2**56:
        raise DataLossError(f"A tensor claims the impossible shape {list(sizes[:MAX_RANK])}")
    return sizes


def from_bytes(content: bytes | Array, dtype_number: int, shape: tuple[int, ...]) -> Array:
    """A read-only array over `content`, which is not copied."""
    if dtype_number == BFLOAT16:
        return frozen(_widened(from_bytes(content, DATA_TYPES.index("uint16"), shape)))
    dtype = decode_dtype(dtype_number)
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise DataLossError(
            f"A {dtype} tensor of shape {list(shape)} cannot be held in {len(content)} bytes"
        )
    if dtype.kind == "b" and bytes(content).strip(b"\0\1"):
        content = (np.frombuffer(content, np.uint8) != 0).tobytes()
    return np.ndarray(shape, dtype, content)


def _widened(bits: Array) -> Array:
    """A bfloat16 is the upper half of a float32."""
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


class Decoder:
    """Decodes one file's values."""

    def __init__(self, contents: Sequence[Array] = ()) -> None:
        self._contents = dict(enumerate(contents, 1))
        self.has_met_bfloat16 = False
        self._repeated_bytes = 0

    def attrs(self, entries: Iterable[Any], bindings: Attrs) -> dict[str, Any]:
        """Annotations, whose names start with `_`, are left out."""
        breathe()
        return {
            key: self.attr(entry.value, bindings)
            for entry in entries
            if (key := entry.key)[:1] != "_"
        }

    def attr(self, value: Any, bindings: Attrs) -> Any:
        kind = value.WhichOneof("value")
        if kind == "type":
            self.has_met_bfloat16 |= (number := value.type) == BFLOAT16
            return decode_dtype(number)
        if kind == "list" or kind is None:
            for field in _LIST_FIELDS:
                if items := getattr(value.list, field):
                    return tuple([self._item(field, item, bindings) for item in items])
            return ()
        return self._item(kind, getattr(value, kind), bindings)

    def _item(self, kind: str, item: Any, bindings: Attrs) -> Any:
        match kind:
            case "type":
                return decode_dtype(item)
            case "shape":
                return decode_shape(item)
            case "tensor":
                return self.tensor(item)
            case "func":
                return FunctionRef(item.name, self.attrs(item.attr, bindings))
            case "placeholder":
                if item not in bindings:
                    raise InvalidArgumentError(f"Failed to bind all placeholders: ${item}")
                return bindings[item]
        return item

    def tensor(self, tensor: Any) -> Array:
        dtype, shape = decode_dtype(tensor.dtype), decode_sizes(tensor.tensor_shape)
        if dtype.names:
            raise Unsupported(dtype.names[0])
        size = math.prod(shape)
        if len(content := self._contents.get(tensor.content_number, tensor.tensor_content)):
            if dtype != STRING:
                return from_bytes(content, tensor.dtype, shape)
            lengths, start = read_varints(content := bytes(content), size)
            return split_strings(content[start:], lengths, shape)
        values = _listed_values(tensor, dtype)
        self._count_repeats(max(size - len(values), 0) * dtype.itemsize, shape)
        array = np.empty(shape, dtype)
        flat = array.reshape(-1)
        flat[: len(values)] = values[:size]
        # The last value stands for all that follow it.
        flat[len(values) :] = values[-1] if len(values) else b"" if dtype == STRING else 0
        array.flags.writeable = False
        return array

    def _count_repeats(self, size: int, shape: tuple[int, ...]) -> None:
        self._repeated_bytes += size
        if self._repeated_bytes > MAX_REPEATED_BYTES:
            raise ResourceExhaustedError(
                f"With a constant of shape {list(shape)}, the graph claims over "
                f"{MAX_REPEATED_BYTES >> 30} GiB of values that are not in its file"
            )


def _listed_values(tensor: Any, dtype: DType) -> Array:
    if dtype == STRING:
        return string_array(tensor.string_val)
    if tensor.dtype == BFLOAT16:
        return _widened(np.array(tensor.half_val))
    field, stored = _VALUE_FIELDS[dtype.name]
    exact = np.uint64 if field == "uint64_val" else None  # Left to guess, NumPy may use floats.
    return np.array(getattr(tensor, field), exact).astype(stored).view(dtype)


def read_varints(data: bytes | memoryview, count: int, position: int = 0) -> tuple[list[int], int]:
    """Return `count` numbers, and the position after them."""
    numbers = []
    try:
        for _ in range(count):
            breathe()
            number = shift = 0
            while (byte := data[position]) & 0x80 and shift < 63:
                number |= (byte & 0x7F) << shift
                shift += 7
                position += 1
            numbers.append(number | byte << shift)
            position += 1
    except IndexError:
        raise DataLossError("The data ends in the middle of a number") from None
    return numbers, position


def split_strings(data: bytes, lengths: list[int], shape: tuple[int, ...]) -> Array:
    if sum(lengths) != len(data):
        raise DataLossError(f"Strings of {sum(lengths)} bytes in all are held in {len(data)}")
    array = np.empty(shape, STRING)
    flat, start = array.reshape(-1), 0
    for index, length in enumerate(lengths):
        flat[index] = data[start : start + length]
        start += length
        breathe()
    array.flags.writeable = False
    return array
