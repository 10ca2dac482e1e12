"""Reads the text file that a lookup table starts from."""

from __future__ import annotations

import codecs
from typing import Any, BinaryIO

import numpy as np

from repertory.errors import DataLossError, InvalidArgumentError
from repertory.graph.attrs import Attrs
from repertory.graph.tensors import STRING, Array, DType, string_array
from repertory.mailbox.breathing import breathe

_WHOLE_LINE, _LINE_NUMBER = -2, -1


def read_vocabulary(file: BinaryIO, attrs: Attrs, dtypes: tuple[DType, DType]) -> list[Array]:
    """The keys and the values, as the attrs of an InitializeTableFromTextFile node select them."""
    lines = _lines(file)
    if (size := attrs.get("vocab_size", -1)) > len(lines):
        raise InvalidArgumentError(f"{file.name} has {len(lines)} lines, but should have {size}")
    lines = lines if size < 0 else lines[:size]
    if b"" in lines:
        raise InvalidArgumentError(f"Line {lines.index(b'') + 1} of {file.name} is empty")
    indices = attrs["key_index"], attrs["value_index"]
    return [
        _column(file.name, lines, index, dtype, attrs)
        for index, dtype in zip(indices, dtypes, strict=True)
    ]


def _lines(file: BinaryIO) -> list[bytes]:
    """Byte for byte as TensorFlow reads them, since the model was trained on that table."""
    data = file.read().rstrip(b"\r\n")
    if not data:
        raise DataLossError(f"{file.name} is empty. Copy or download it again")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidArgumentError(f"{file.name} is in UTF-16. Save it as UTF-8")
    if b"\r" in data and b"\n" not in data:
        raise InvalidArgumentError(f"{file.name} ends its lines in CR alone. Save it with LF")
    return data.replace(b"\r", b"").split(b"\n")


def _column(name: str, lines: list[bytes], index: int, dtype: DType, attrs: Attrs) -> Array:
    offset = attrs.get("offset", 0)
    if index == _LINE_NUMBER:
        return np.arange(offset, offset + len(lines), dtype=dtype)
    delimiter = attrs.get("delimiter", b"\t")
    parse = bytes if dtype == STRING else float if dtype.kind == "f" else lambda t: int(t) + offset
    items: list[Any] = []
    for number, line in enumerate(lines, 1):
        breathe()
        try:
            items.append(parse(line if index == _WHOLE_LINE else line.split(delimiter)[index]))
        except (IndexError, ValueError):
            raise InvalidArgumentError(
                f"Line {number} of {name} has no {dtype} in column {index}: {line!r:.80}"
            ) from None
    return string_array(items) if dtype == STRING else np.array(items, dtype)
