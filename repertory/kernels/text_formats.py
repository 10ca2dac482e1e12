"""Formatting tensors as text, and reading CSV records and compressed strings."""

from __future__ import annotations

import re
import zlib
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import (
    FLOAT32,
    FLOAT64,
    INDEX,
    STRING,
    Array,
    ArrayNamespace,
    Tensor,
    Variant,
)
from repertory.kernels.strings import StringMap, StringOp, items_of, parse_number
from repertory.mailbox.breathing import breathe

MAX_DECOMPRESSED_BYTES = 2**30
_CHUNK_BYTES = 2**14  # zlib copies all that follows the end of a member.

_ESCAPES = {b"\n": rb"\n", b"\r": rb"\r", b"\t": rb"\t", b'"': rb"\"", b"'": rb"\'", b"\\": rb"\\"}
_WINDOW_BITS = {"ZLIB": zlib.MAX_WBITS, "GZIP": zlib.MAX_WBITS + 16}


def _escaped(text: bytes) -> bytes:
    def escape(match: re.Match[bytes]) -> bytes:
        return _ESCAPES.get(match[0]) or b"\\%03o" % match[0][0]

    return re.sub(rb"""[\x00-\x1f\x7f"'\\]""", escape, text)


def _shown(item: Any) -> bytes:
    """A float has as many digits as it always keeps, or else as many as pin it down."""
    if isinstance(item, bytes):
        return b'"%s"' % _escaped(item)
    if isinstance(item, np.complexfloating):
        return b"(%g,%g)" % (item.real, item.imag)
    if not isinstance(item, np.floating):
        return b"%d" % item
    number, few, many = (item, 15, 17) if item.dtype == FLOAT64 else (np.float32(item), 6, 9)
    short = b"%.*g" % (few, number)
    return short if type(number)(float(short)) == number else b"%.*g" % (many, number)


@register("StringFormat", "inputs: *T -> output: string")
class Format(StringOp):
    """Each axis shows `summarize` entries at either end, or all of them if that is negative."""

    template: bytes = b"%s"
    placeholder: bytes = b"%s"
    summarize: int = 3

    def infer(self, tensors: list[Any]) -> tuple[()]:
        if not self.placeholder or self.template.count(self.placeholder) != len(tensors):
            raise InvalidArgumentError(
                f"The template {self.template!r:.200} needs {len(tensors)} of {self.placeholder!r}"
            )
        return ()

    def _summary(self, tensor: Tensor) -> bytes:
        if isinstance(tensor, Variant):
            return repr(tensor).encode()
        if not tensor.ndim:
            return _shown(tensor[()])
        return self._nested(tensor, 1) if tensor.size else b"[]"

    def _nested(self, x: Array, depth: int) -> bytes:
        def shown(rows: Array) -> list[bytes]:
            return [self._nested(row, depth + 1) if x.ndim > 1 else _shown(row) for row in rows]

        ends = len(x) if self.summarize < 0 else self.summarize
        middle = [b"..."] if len(x) > 2 * ends else []
        parts = shown(x[:ends]) + middle + shown(x[max(ends, len(x) - ends) :])
        return b"[%s]" % (b"\n" * (x.ndim - 1) + b" " * (depth if x.ndim > 1 else 1)).join(parts)

    def kernel(self, xp: ArrayNamespace, tensors: list[Tensor]) -> Array:
        self.infer(tensors)
        first, *rest = self.template.split(self.placeholder)
        parts = [self._summary(x) + text for x, text in zip(tensors, rest, strict=True)]
        return np.array(first + b"".join(parts), STRING)


@register(
    "DecodeCSV",
    "records: string, record_defaults: *OUT_TYPE -> output: *OUT_TYPE",
    OUT_TYPE=INDEX | {FLOAT32, FLOAT64, STRING},
)
class DecodeCsv(StringOp):
    """A field that is empty, or is `na_value`, takes its default. An empty default refuses that."""

    field_delim: bytes = b","
    use_quote_delim: bool = True
    na_value: bytes = b""
    select_cols: tuple[int, ...] = ()

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if len(self.field_delim) != 1:
            raise InvalidArgumentError(f"field_delim must be one byte, not {self.field_delim!r}")
        if list(self.select_cols) != sorted({n for n in self.select_cols if n >= 0}):
            raise InvalidArgumentError("select_cols must strictly ascend, from zero or more")
        mark = re.escape(self.field_delim)
        quoted, quote = (rb'"((?:[^"]|"")*+)"', b'"') if self.use_quote_delim else (b"(?!)()", b"")
        self._field = re.compile(rb"(?:%s|([^%s%s\r\n]*+))(%s|\Z)" % (quoted, mark, quote, mark))
        self._special = re.compile(rb"[%s\r\n]" % quote)

    def infer(self, records: Any, defaults: list[Any]) -> Any:
        return [records.shape] * len(defaults)

    def _split(self, record: bytes) -> list[bytes]:
        if not self._special.search(record):
            return record.split(self.field_delim) if record else []
        fields: list[bytes] = []
        position = 0
        while match := self._field.match(record, position):
            quoted, plain, delimiter = match.groups()
            fields.append(plain if quoted is None else quoted.replace(b'""', b'"'))
            position = match.end()
            if not delimiter or (self.select_cols and len(fields) > self.select_cols[-1]):
                return fields
        raise InvalidArgumentError(
            f"Field {len(fields)} of {record!r:.200} has a stray quote or line break"
        )

    def _row(self, record: bytes) -> list[bytes]:
        fields = self._split(record)
        if self.select_cols:
            fields = [fields[column] for column in self.select_cols if column < len(fields)]
        if len(fields) != len(self.output_dtypes):
            raise InvalidArgumentError(
                f"Expected {len(self.output_dtypes)} fields, but {record!r:.200} has {len(fields)}"
            )
        return fields

    def _value(self, field: bytes, column: int, default: Array) -> Any:
        if field and field != self.na_value:
            return field if default.dtype == STRING else parse_number(field, default.dtype)
        if not default.size:
            raise InvalidArgumentError(f"Field {column} is required, but a record lacks it")
        return default.item()

    def kernel(self, xp: ArrayNamespace, records: Array, defaults: list[Array]) -> list[Array]:
        if any(default.size > 1 or default.ndim > 1 for default in defaults):
            raise InvalidArgumentError("Each default must be one value, or empty")
        rows = [
            [self._value(field, n, defaults[n]) for n, field in enumerate(self._row(record))]
            for record in items_of(records)
        ]
        return [
            np.fromiter((row[n] for row in rows), default.dtype).reshape(records.shape)
            for n, default in enumerate(defaults)
        ]


@register(
    "DecodeCompressed", "bytes: string -> output: string", compression_type={"", *_WINDOW_BITS}
)
class Decompress(StringMap):
    compression_type: str = ""

    def kernel(self, xp: ArrayNamespace, x: Array, *others: Array) -> Array:
        room = MAX_DECOMPRESSED_BYTES

        def inflate(data: bytes) -> bytes:
            nonlocal room
            parts, done, stream = [], 0, None
            while chunk := data[done : done + _CHUNK_BYTES]:
                breathe()
                if stream is None or stream.eof:  # A gzip file may have several members.
                    stream = zlib.decompressobj(_WINDOW_BITS[self.compression_type])
                try:
                    parts.append(stream.decompress(chunk, room + 1))
                except zlib.error as error:
                    raise InvalidArgumentError(f"Not {self.compression_type}: {error}") from None
                if (room := room - len(parts[-1])) < 0:
                    raise InvalidArgumentError(
                        f"The strings decompress to over {MAX_DECOMPRESSED_BYTES} bytes"
                    )
                done += len(chunk) - len(stream.unused_data)
            if stream is not None and not stream.eof:
                raise InvalidArgumentError("The compressed data is cut short")
            return b"".join(parts)

        return self.map(inflate, x) if self.compression_type else x
