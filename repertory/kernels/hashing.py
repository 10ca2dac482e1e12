"""Hashing strings and tensors into buckets and fingerprints."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import register
from repertory.graph.tensors import STRING, Array, ArrayNamespace
from repertory.kernels.layout import check_rank, read_scalar
from repertory.kernels.strings import StringMap, StringOp, items_of

MASK = 2**64 - 1
_MULTIPLIER = 0xC6A4A7935BD1E995
_MURMUR_SEED = 0xDECAFCAFFE
_BUCKETS = AttrDef("num_buckets", "int", minimum=1)


def _scramble(number: Any) -> Any:
    product = number * _MULTIPLIER & MASK
    return product ^ (product >> 47)


def chain_fingerprints(first: Any, second: Any) -> Any:
    """TensorFlow's own way to combine two, which may be integers or arrays of uint64."""
    return _scramble(_scramble(first ^ _MULTIPLIER ^ (_scramble(second) * _MULTIPLIER)))


def _murmur(text: bytes) -> int:
    """MurmurHash64A, which the libraries of MurmurHash3 lack."""
    count, extra = divmod(len(text), 8)
    state = _MURMUR_SEED ^ len(text) * _MULTIPLIER
    for word in struct.unpack_from(f"<{count}Q", text):
        state = (state ^ _scramble(word) * _MULTIPLIER) * _MULTIPLIER & MASK
    if extra:
        state = (state ^ int.from_bytes(text[-extra:], "little")) * _MULTIPLIER
    state &= MASK
    return int(_scramble(state ^ state >> 47))


def fast_hash() -> Callable[[bytes], int]:
    from farmhash import fingerprint64

    return fingerprint64  # type: ignore[no-any-return]


def keyed_hash(key: Sequence[int]) -> Callable[[bytes], int]:
    from siphash24 import siphash24

    if len(key) != 2:
        raise InvalidArgumentError(f"The key of a strong hash is two numbers, not {len(key)}")
    secret = struct.pack("<2Q", *[half & MASK for half in key])
    return lambda text: int(siphash24(text, key=secret).intdigest() & MASK)


def hashes_of(texts: Array, function: Callable[[bytes], int]) -> Array:
    return np.fromiter(map(function, items_of(texts)), np.uint64, texts.size).reshape(texts.shape)


@register("StringToHashBucket", "string_tensor: string -> output: int64", num_buckets=_BUCKETS)
@register(
    "StringToHashBucketFast StringToHashBucketStrong",
    "input: string -> output: int64",
    num_buckets=_BUCKETS,
)
class HashBucket(StringMap):
    num_buckets: int
    key: tuple[int, ...] = ()

    def kernel(self, xp: ArrayNamespace, x: Array, *others: Array) -> Array:
        name = self.definition.name
        if name.endswith("Strong"):
            function = keyed_hash(self.key)
        else:
            function = fast_hash() if name.endswith("Fast") else _murmur
        return (hashes_of(x, function) % np.uint64(self.num_buckets)).astype(np.int64)


@register("Fingerprint", "data: T, method: string -> fingerprint: uint8")
class Fingerprint(StringOp):
    """Eight bytes for each row."""

    def infer(self, data: Any, method: Any) -> tuple[int, int]:
        check_rank(data.shape, 1, "data")
        return data.shape[0], 8

    def kernel(self, xp: ArrayNamespace, data: Array, method: Array) -> Array:
        shape = self.infer(data, method)
        if (name := read_scalar(method, "method")) != b"farmhash64":
            raise InvalidArgumentError(f"The only method is 'farmhash64', not {name!r:.60}")
        rows = data.reshape(len(data), math.prod(data.shape[1:]))
        if data.dtype == STRING:
            rows = hashes_of(rows, fast_hash())
        if data.dtype != STRING or rows.shape[1] != 1:
            rows = hashes_of(np.array([row.tobytes() for row in rows], STRING), fast_hash())
        return rows.astype("<u8").view(np.uint8).reshape(shape)
