"""Ops that turn each string into one other value, or numbers into strings."""

from __future__ import annotations

import base64
import binascii
import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import (
    BOOL,
    COMPLEX,
    FLOAT32,
    INDEX,
    INEXACT,
    NUMERIC,
    REAL,
    STRING,
    Array,
    ArrayNamespace,
    DType,
)
from repertory.graph.value import Value
from repertory.kernels.decimals import read_decimals
from repertory.kernels.elementwise import broadcast_shapes
from repertory.kernels.layout import check_indices, index_types, read_scalar
from repertory.kernels.reductions import reduced_shape, reduction_axes
from repertory.kernels.shape_patterns import match_shapes
from repertory.mailbox.breathing import breathe

_STRING_TO_STRING = "input: string -> output: string"
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_BREATH_ITEMS = 128
_RUN_ITEMS = 4096
_DECIMALS_AT_ONCE = 2**14
_MANY_NUMBERS = 512


def items_of(tensor: Array) -> Iterable[Any]:
    """Each element as a Python object, letting other threads in from time to time."""
    items = tensor.ravel().tolist()
    return items if len(items) <= _BREATH_ITEMS else itertools.chain.from_iterable(_runs(items))


def _runs(items: list[Any]) -> Iterator[list[Any]]:
    for start in range(0, len(items), _BREATH_ITEMS):
        breathe()
        yield items[start : start + _BREATH_ITEMS]


class StringOp(Op):
    portable = False
    differentiable = False


class StringMap(StringOp):
    """It applies `convert` to each element of its first input."""

    convert: ClassVar[Callable[..., Any]]

    def infer(self, x: Value, *others: Value) -> Any:
        return x.shape

    def map(self, convert: Callable[..., Any], *tensors: Array) -> Array:
        results = map(convert, *map(items_of, tensors))
        first = tensors[0]
        return np.fromiter(results, self.output_dtypes[0], first.size).reshape(first.shape)

    def map_runs(self, convert: Callable[[Array], Any], x: Array, step: int = _RUN_ITEMS) -> Array:
        """For a conversion that is quicker on a whole vector than on each of its elements."""
        flat, results = x.ravel(), np.empty(x.size, self.output_dtypes[0])
        for start in range(0, x.size, step):
            breathe()
            results[start : start + step] = convert(flat[start : start + step])
        return results.reshape(x.shape)

    def kernel(self, xp: ArrayNamespace, x: Array, *others: Array) -> Array:
        return self.map(self.convert, x)


@register("StringLower StringUpper", _STRING_TO_STRING, encoding={"", "utf-8"})
class ChangeCase(StringMap):
    encoding: str = ""

    def kernel(self, xp: ArrayNamespace, x: Array, *others: Array) -> Array:
        method = "lower" if self.definition.name == "StringLower" else "upper"
        if not self.encoding:
            return self.map(getattr(bytes, method), x)
        change = getattr(str, method)
        return self.map(lambda text: change(text.decode(errors="replace")).encode(), x)


@register("StringStrip", _STRING_TO_STRING)
class Strip(StringMap):
    convert = staticmethod(bytes.strip)


@register("StringLength", "input: string -> output: int32", unit={"BYTE", "UTF8_CHAR"})
class Length(StringMap):
    unit: str = "BYTE"

    def kernel(self, xp: ArrayNamespace, x: Array, *others: Array) -> Array:
        if self.unit == "BYTE":
            return self.map(len, x)
        return self.map(lambda text: len(text.translate(None, _CONTINUATION_BYTES)), x)


@register(
    "Substr",
    "input: string, pos: T, len: T -> output: string",
    T=INDEX,
    unit={"BYTE", "UTF8_CHAR"},
)
class Substr(StringMap):
    unit: str = "BYTE"

    def infer(self, x: Any, *span: Any) -> Any:
        match_shapes("Substr", "*,*", *span)
        return broadcast_shapes(x.shape, span[0].shape)

    def convert(self, text: bytes, start: int, length: int) -> bytes:
        is_plain = self.unit == "BYTE" or text.isascii()
        units: Any = text if is_plain else re.findall(rb"(?s).[\x80-\xbf]*", text)
        if abs(start) > len(units):
            raise InvalidArgumentError(f"pos {start} out of range for string {text!r:.60}")
        start += len(units) if start < 0 else 0
        if length < 0:  # TensorFlow reads it as a huge count of bytes, but as no characters.
            length = len(units) if self.unit == "BYTE" else 0
        part = units[start : start + length]
        return bytes(part) if is_plain else b"".join(part)

    def kernel(self, xp: ArrayNamespace, x: Array, *span: Array) -> Array:
        self.infer(x, *span)
        return self.map(self.convert, *np.broadcast_arrays(x, *span))


@register("StringJoin", "inputs: N * string -> output: string")
class Join(StringMap):
    separator: bytes = b""

    def infer(self, x: Any, *others: Any) -> Any:
        shapes = {part.shape for part in x} - {()}
        if len(shapes) > 1 or not x:
            raise InvalidArgumentError(f"Input shapes do not match: {[part.shape for part in x]}")
        return shapes.pop() if shapes else ()

    def kernel(self, xp: ArrayNamespace, x: Any, *others: Array) -> Array:
        self.infer(x)
        parts = np.broadcast_arrays(*x)
        joined = map(self.separator.join, zip(*map(items_of, parts), strict=True))
        return np.fromiter(joined, STRING, parts[0].size).reshape(parts[0].shape)


@register("ReduceJoin", "inputs: string, reduction_indices: int32 -> output: string")
class ReduceJoin(StringOp):
    keep_dims: bool = False
    separator: bytes = b""
    static = ("reduction_indices",)

    def infer(self, x: Value, indices: Value) -> Any:
        return reduced_shape(
            x.shape, reduction_axes(indices.constant, len(x.shape)), self.keep_dims
        )

    def kernel(self, xp: ArrayNamespace, x: Array, indices: Array) -> Array:
        axes = np.lib.array_utils.normalize_axis_tuple(indices.ravel().tolist(), x.ndim)
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        shape = [x.shape[axis] for axis in kept]
        moved = x.transpose([*kept, *reversed(axes)])  # The first axis given varies the fastest.
        rows = moved.reshape(math.prod(shape), math.prod(moved.shape[len(kept) :])).tolist()
        joined = np.fromiter(map(self.separator.join, rows), STRING).reshape(shape)
        return np.expand_dims(joined, axes) if self.keep_dims else joined


@register(
    "UnsortedSegmentJoin",
    "inputs: string, segment_ids: Tindices, num_segments: Tnumsegments -> output: string",
    Tindices=INDEX,
    **index_types("Tnumsegments"),
)
class SegmentJoin(StringOp):
    separator: bytes = b""
    static = ("num_segments",)

    def infer(self, x: Value, ids: Value, count: Value) -> Any:
        return (count.constant, *x.shape[len(ids.shape) :])

    def kernel(self, xp: ArrayNamespace, x: Array, ids: Array, count: Array) -> Array:
        size, inner = read_scalar(count, "num_segments"), x.shape[ids.ndim :]
        if size < 0 or x.shape[: ids.ndim] != ids.shape:
            raise InvalidArgumentError(
                f"Cannot join shape {list(x.shape)} into {size} segments by ids of shape "
                f"{list(ids.shape)}"
            )
        check_indices(ids, size, "segment_ids")
        width = math.prod(inner)
        places = ids.reshape(-1, 1).astype(np.intp) * width + np.arange(width)
        groups: list[list[bytes]] = [[] for _ in range(size * width)]
        for place, text in zip(items_of(places), items_of(x), strict=True):
            if text or groups[place]:  # TensorFlow puts no separator after nothing.
                groups[place].append(text)
        return np.fromiter(map(self.separator.join, groups), STRING).reshape(size, *inner)


@register("AsString", "input: T -> output: string", T=NUMERIC | {BOOL, STRING})
class AsString(StringMap):
    precision: int = -1
    scientific: bool = False
    shortest: bool = False
    width: int = -1
    fill: str = ""

    @functools.cached_property
    def _format(self) -> bytes:
        dtype = self.input_dtypes[0]
        if dtype not in INEXACT and (self.scientific or self.shortest or self.precision >= 0):
            raise InvalidArgumentError("precision, scientific and shortest are only for floats")
        if (self.scientific and self.shortest) or self.fill not in ("", *" +-0#"):
            raise InvalidArgumentError(
                "Choose scientific or shortest, not both, and a fill from ' +-0#'"
            )
        kind = "g" if self.shortest else "e" if self.scientific else "f"
        kind = kind if dtype in INEXACT else "s" if dtype == STRING else "d"
        width = self.width if self.width > 0 else ""
        precision = f".{self.precision}" if self.precision >= 0 else ""
        fill = "" if dtype.kind == "u" and self.fill in "+ " else self.fill  # C gives them no sign.
        text = f"%{fill}{width}{precision}{kind}"
        return (f"({text},{text})" if dtype in COMPLEX else text).encode()

    def kernel(self, xp: ArrayNamespace, x: Array, *others: Array) -> Array:
        form = self._format
        if x.dtype == BOOL:
            return self.map((b"false", b"true").__getitem__, x)
        if x.dtype in COMPLEX:
            return self.map(lambda number: form % (number.real, number.imag), x)
        return self.map(form.__mod__, x) if x.dtype == STRING else self.map_runs(self._written, x)

    def _written(self, numbers: Array) -> Array:
        text = (self._format + b",") * len(numbers) % tuple(numbers.tolist())
        if self.fill == "0":  # C pads what is not finite with spaces.
            text = re.sub(rb"(-?)(0+)(?=inf|nan)", lambda m: b" " * len(m[2]) + m[1], text)
        return np.fromiter(text.split(b","), STRING, len(numbers))


def parse_number(text: bytes, dtype: DType) -> float:
    try:
        if b"_" not in text:  # Python would take it for a separator of digits.
            if dtype.kind == "f":
                return float.fromhex(text.decode()) if b"x" in text.lower() else float(text)
            return int(dtype.type(int(text)))
    except (ValueError, OverflowError):
        pass
    raise InvalidArgumentError(f"Could not convert {text!r:.60} to {dtype}")


@register("StringToNumber", "string_tensor: string -> output: out_type", out_type=REAL)
class ToNumber(StringMap):
    out_type: DType = FLOAT32

    def kernel(self, xp: ArrayNamespace, x: Array, *others: Array) -> Array:
        return self.map_runs(self._read_short, x, _DECIMALS_AT_ONCE)

    def _read_short(self, texts: Array) -> Array:
        if len(texts) < _MANY_NUMBERS:
            return self._read_any(texts)
        is_float = self.out_type.kind == "f"
        numbers = read_decimals(texts.tolist(), has_points=is_float)
        if numbers is not None and (is_float or (numbers.astype(self.out_type) == numbers).all()):
            return numbers
        return self.map_runs(self._read_any, texts)

    def _read_any(self, texts: Array) -> Array:
        if b"_" not in b"".join(texts.tolist()):
            with contextlib.suppress(ValueError, OverflowError):
                return texts.astype(self.out_type)
        return self.map(functools.partial(parse_number, dtype=self.out_type), texts)


@register("EncodeBase64", _STRING_TO_STRING)
class EncodeBase64(StringMap):
    pad: bool = False

    def convert(self, text: bytes) -> bytes:
        encoded = base64.urlsafe_b64encode(text)
        return encoded if self.pad else encoded.rstrip(b"=")


@register("DecodeBase64", _STRING_TO_STRING)
class DecodeBase64(StringMap):
    def convert(self, text: bytes) -> bytes:
        standard = text.translate(bytes.maketrans(b"-_+/", b"+/-_"))
        try:
            return base64.b64decode(standard + b"=" * (-len(text) % 4), validate=True)
        except binascii.Error as error:
            raise InvalidArgumentError(f"{text!r:.60} is not web-safe base64: {error}") from None


@register("DecodeRaw", "bytes: string -> output: out_type", out_type=NUMERIC | {BOOL})
@register(
    "DecodePaddedRaw",
    "input_bytes: string, fixed_length: int32 -> output: out_type",
    out_type=NUMERIC,
)
class DecodeRaw(StringOp):
    out_type: DType
    little_endian: bool = True
    data_dependent = True
    infers_partially = True

    def infer(self, x: Value, *fixed: Value) -> Any:
        return None if x.shape is None else (*x.shape, None)

    def kernel(self, xp: ArrayNamespace, x: Array, *fixed: Array) -> Array:
        texts = x.ravel().tolist()
        size = fixed[0].item() if fixed else len(texts[0]) if texts else 0
        if fixed:
            texts = [text[:size].ljust(size, b"\0") for text in texts]
        if size % self.out_type.itemsize or size < len(fixed) or {*map(len, texts)} - {size}:
            raise InvalidArgumentError(
                f"To be read as {self.out_type}, the strings must all have one length, which is a "
                f"multiple of {self.out_type.itemsize}"
            )
        stored = np.uint8 if self.out_type == BOOL else self.out_type
        order: Any = "<" if self.little_endian else ">"
        numbers = np.frombuffer(b"".join(texts), np.dtype(stored).newbyteorder(order))
        return numbers.astype(self.out_type).reshape(*x.shape, size // self.out_type.itemsize)
