"""The messages of `tf.train.Example`, and reading one feature out of many of them at once.

A Python object for each feature would cost far more than parsing does. So features stay as bytes,
until protobuf merges a whole column of them into one list, with a marker after each.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.tensors import STRING, Array, DType, dtype_name, string_array
from repertory.kernels._schema import message_classes
from repertory.kernels.strings import items_of
from repertory.mailbox.breathing import breathe

_SCHEMA = """
message BytesList { repeated bytes value = 1; }
message FloatList { repeated float value = 1; }
message Int64List { repeated int64 value = 1; }
message Feature { BytesList string = 1; FloatList float = 2; Int64List int64 = 3; }
message Merged { Feature feature = 1; }
message Features { map<string, FEATURE> feature = 1; }
message Example { Features features = 1; }
message Steps { repeated FEATURE feature = 1; }
message FeatureLists { map<string, Steps> entry = 1; }
message SequenceExample { Features context = 1; FeatureLists lists = 2; }
"""
_FEATURES_AT_ONCE = 2048


@functools.cache
def messages(feature: str = "Feature") -> Any:
    """With "bytes", the messages leave each feature unparsed."""
    return message_classes("repertory.examples", _SCHEMA.replace("FEATURE", feature))


def parse_messages(serialized: Array, kind: str) -> list[Any]:
    from google.protobuf.message import DecodeError

    if serialized.ndim > 1:
        raise InvalidArgumentError(
            f"Expected serialized to be a scalar or a vector, got shape {serialized.shape}"
        )
    parse, parsed = getattr(messages("bytes"), kind).FromString, []
    for text in items_of(serialized):
        try:
            parsed.append(parse(text))
        except DecodeError:
            raise InvalidArgumentError(
                f"Could not parse example input, value: {text!r:.60}. Pass the bytes of a "
                f"serialised tf.train.{kind}."
            ) from None
    return parsed


def name_of(key: bytes) -> str:
    return key.decode(errors="replace")


class Column(NamedTuple):
    """One key of each example. A feature is false where an example lacks it."""

    features: list[bytes | None]
    values: Array
    lengths: list[int]


def read_columns(examples: list[Any], keys: Sequence[bytes], dtype: DType) -> Iterator[Column]:
    """Each example maps names to serialised features."""
    count = len(examples)
    step = max(1, _FEATURES_AT_ONCE // max(count, 1))
    for start in range(0, len(keys), step):
        breathe()
        group = keys[start : start + step]
        columns = [list(map(operator.methodcaller("get", name_of(k)), examples)) for k in group]
        try:
            values, lengths = _values(list(itertools.chain.from_iterable(columns)), dtype)
        except InvalidArgumentError as error:
            culprits = (key for key, c in zip(group, columns, strict=True) if _is_bad(c, dtype))
            raise InvalidArgumentError(f"Feature {next(culprits)!r} {error.message}") from None
        end = 0
        for place, features in enumerate(columns):
            own = lengths[place * count : (place + 1) * count]
            yield Column(features, values[end : (end := end + sum(own))].copy(), own)


def _is_bad(features: list[bytes | None], dtype: DType) -> bool:
    try:
        _values(features, dtype)
    except InvalidArgumentError:
        return True
    return False


def _values(features: list[bytes | None], dtype: DType) -> tuple[Array, list[int]]:
    """All the values in a row, and how many each feature has."""
    from google.protobuf.message import DecodeError

    schema, wanted = messages("bytes"), dtype_name(dtype)
    marker, marked = _usual_marker(dtype)
    while True:
        parts = [marked] * (2 * len(features))
        parts[::2] = [feature or b"" for feature in features]
        try:
            merged = schema.Merged.FromString(schema.Steps(feature=parts).SerializeToString())
        except DecodeError:
            raise InvalidArgumentError("is not a serialised tf.train.Feature") from None
        for field, _ in merged.feature.ListFields():
            if field.name != wanted:
                raise InvalidArgumentError(f"holds {field.name}, but {wanted} is expected")
        held = getattr(merged.feature, wanted).value
        values = string_array(held[:]) if dtype == STRING else np.asarray(held, dtype)
        is_marker = values == marker
        if len(ends := np.flatnonzero(is_marker)) == len(features):
            ends[1:] -= ends[:-1] + 1
            return values[~is_marker], ends.tolist()
        marker, marked = _new_marker(dtype)  # Some feature holds the marker itself.


def _new_marker(dtype: DType) -> tuple[Array, bytes]:
    """A value that no feature is likely to hold, and a feature that holds it."""
    noise = os.urandom(8)
    marker = (
        string_array([noise]) if dtype == STRING else np.nan_to_num(np.frombuffer(noise, dtype, 1))
    )
    feature = messages("bytes").Feature(**{dtype_name(dtype): {"value": marker.tolist()}})
    return marker, feature.SerializeToString()


_usual_marker = functools.cache(_new_marker)
