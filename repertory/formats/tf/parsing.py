"""Parses a large file in small steps, since protobuf holds the GIL for as long as it works."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.errors import DataLossError
from repertory.formats.tf.decoding import read_varints
from repertory.graph.tensors import Array

LARGE_BYTES = 2**18
_VARINT, _DELIMITED = 0, 2  # Of the wire types, those that our messages' own fields have.
_TENSOR_CONTENT = 4


def merge_gently(message: Any, data: memoryview, contents: list[Array]) -> None:
    """As `MergeFromString`, but a tensor's large content goes to `contents`, which it refers to."""
    descriptor = message.DESCRIPTOR
    is_tensor = descriptor.name == "Tensor"
    merged = position = 0
    while len(data) - position > LARGE_BYTES and (span := _field_at(data, position)):
        number, start, end = span
        if is_tensor and number > _TENSOR_CONTENT:
            break  # Listed values are too many to step through.
        field = descriptor.fields_by_number.get(number) if end - start > LARGE_BYTES else None
        is_content = field is not None and is_tensor and number == _TENSOR_CONTENT
        is_part = field and field.message_type and not field.message_type.GetOptions().map_entry
        if is_content or is_part or position - merged > LARGE_BYTES:
            message.MergeFromString(data[merged:position])
            merged = end if is_content or is_part else position
        if is_content:
            contents.append(np.array(data[start:end]))  # NumPy aligns it, and lets go of the GIL.
            contents[-1].flags.writeable = False
            message.content_number = len(contents)
        elif field and is_part:
            held = getattr(message, field.name)
            merge_gently(held.add() if hasattr(held, "add") else held, data[start:end], contents)
        position = end
    message.MergeFromString(data[merged:])


def _field_at(data: memoryview, position: int) -> tuple[int, int, int] | None:
    """Its number, and where its bytes start and end. None leaves the rest for protobuf to judge."""
    try:
        (tag, size), start = read_varints(data, 2, position)
    except DataLossError:
        return None
    end = {_VARINT: start, _DELIMITED: start + size}.get(tag & 7)
    return None if end is None or end > len(data) else (tag >> 3, start, end)
