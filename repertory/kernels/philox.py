"""The Philox 4x32-10 generator, and TensorFlow's ways of turning its words into samples."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from repertory.graph.tensors import FLOAT32, FLOAT64, Array, DType

_MASK32 = 2**32 - 1
_MASK64 = 2**64 - 1
_SEEDING_KEY = 0x02461E29_3EC8F720
_LANE = (1).to_bytes(8, "little")
_FEW_BLOCKS = 192  # Up to here, Python's long integers beat the overhead of NumPy's calls.
_BLOCKS_IN_CACHE = 8192
WORDS_RESERVED_PER_SAMPLE = 256


def _encrypt(key: int, low: Any, high: Any, lanes: int = 1) -> tuple[Any, Any, Any, Any]:
    """The four words for a counter whose halves are integers, or arrays of uint64.

    One long integer can hold many counters, 64 bits apart. `lanes` has a one where each begins.
    """
    mask = _MASK32 * lanes
    k0, k1 = key & _MASK32, key >> 32
    c0, c1, c2, c3 = low & mask, low >> 32, high & mask, high >> 32
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0 = (second >> 32 ^ c1 ^ k0 * lanes) & mask
        c2 = (first >> 32 ^ c3 ^ k1 * lanes) & mask
        c1, c3 = second, first  # Their upper halves are masked off when they are used.
        k0, k1 = (k0 + 0x9E3779B9) & _MASK32, (k1 + 0xBB67AE85) & _MASK32
    return c0, c1 & mask, c2, c3 & mask


def _encrypt_all(key: int, lows: Array, highs: Array) -> Any:
    if len(lows) > _FEW_BLOCKS:
        return _encrypt(key, lows, highs)
    packed = [half.astype("<u8", copy=False).tobytes() for half in (lows, highs)]
    lanes = int.from_bytes(_LANE * len(lows), "little")
    low, high = (int.from_bytes(half, "little") for half in packed)
    words = [word.to_bytes(lows.nbytes, "little") for word in _encrypt(key, low, high, lanes)]
    return np.frombuffer(b"".join(words), "<u8").reshape(4, -1)


class Stream(NamedTuple):
    """A 64-bit key and a 128-bit counter. Each step of the counter gives a block of four words."""

    key: int
    counter: int

    @classmethod
    def from_seeds(cls, first: int, second: int) -> Stream:
        """Where a stateful op starts."""
        return cls(first & _MASK64, (second & _MASK64) << 64)

    @classmethod
    def from_scrambled_seeds(cls, first: int, second: int) -> Stream:
        """Where a stateless op starts: nearby seeds give unrelated streams."""
        a, b, c, d = _encrypt(_SEEDING_KEY, first & _MASK64, second & _MASK64)
        return cls.from_seeds(a | b << 32, c | d << 32)

    @property
    def halves(self) -> tuple[int, int]:
        return self.counter & _MASK64, self.counter >> 64 & _MASK64

    def skip(self, blocks: int) -> Stream:
        return Stream(self.key, self.counter + blocks)

    def blocks(self, offsets: Array) -> Array:
        """One row of four words for each of these distances from the counter."""
        low, high = map(np.uint64, self.halves)
        words = np.empty((len(offsets), 4), np.uint32)
        for start in range(0, len(offsets), _BLOCKS_IN_CACHE):
            part = slice(start, start + _BLOCKS_IN_CACHE)
            lows = offsets[part].astype(np.uint64) + low
            for column, word in enumerate(_encrypt_all(self.key, lows, high + (lows < low))):
                words[part, column] = word
        return words

    def words(self, count: int) -> Array:
        return self.blocks(np.arange(-(-count // 4))).reshape(-1)[:count]


def _words_per_sample(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 1


def _unit_interval(words: Array, dtype: DType) -> Array:
    """Fill the mantissa of a number in [1, 2), and subtract one."""
    bits: Array = words.astype(f"u{dtype.itemsize}", copy=False)
    if dtype == FLOAT64:
        bits = bits[..., 0::2] << 32 | bits[..., 1::2]
    one = np.ones((), dtype).view(bits.dtype)
    return (bits & (2 ** np.finfo(dtype).nmant - 1) | one).view(dtype) - 1


def _box_muller(words: Array, dtype: DType) -> Array:
    uniforms = _unit_interval(words, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    radii = np.sqrt(-2 * np.log(np.maximum(uniforms[..., 0::2], 1e-7)))
    angles = (2 * math.pi * uniforms[..., 1::2].astype(FLOAT64)).astype(uniforms.dtype)
    uniforms[..., 0::2], uniforms[..., 1::2] = radii * np.sin(angles), radii * np.cos(angles)
    return uniforms


def uniform(stream: Stream, count: int, dtype: DType) -> Array:
    return _unit_interval(stream.words(count * _words_per_sample(dtype)), dtype)


def normal(stream: Stream, count: int, dtype: DType) -> Array:
    words = stream.words((count + count % 2) * _words_per_sample(dtype))
    return _box_muller(words, dtype)[:count].astype(dtype, copy=False)


def truncated_normal(stream: Stream, count: int, dtype: DType) -> Array:
    """Each group of samples takes the first values inside (-2, 2) from a stretch of its own."""
    width = 4 // _words_per_sample(dtype)
    samples = np.empty((-(-count // width), width), dtype)
    pending, depth = np.arange(len(samples)), 2
    while pending.size:
        starts = pending * (width * WORDS_RESERVED_PER_SAMPLE // 4)
        words = stream.blocks((starts[:, None] + np.arange(depth)).ravel())
        draws = _box_muller(words.reshape(len(pending), -1), dtype)
        accepted = np.abs(draws) < 2
        ranks = accepted.cumsum(axis=1)
        is_full = ranks[:, -1] >= width
        taken = accepted & (ranks <= width) & is_full[:, None]
        samples[pending[is_full]] = draws[taken].reshape(-1, width)
        pending, depth = pending[~is_full], 2 * depth
    return samples.reshape(-1)[:count]


def full_integers(stream: Stream, count: int, dtype: DType) -> Array:
    words = stream.words(count * _words_per_sample(dtype))
    if dtype.itemsize == 8:
        words = words[0::2] | words[1::2].astype(np.uint64) << 32
    return words.astype(dtype, copy=False)


def integers(stream: Stream, count: int, dtype: DType, low: int, high: int) -> Array:
    unsigned = np.dtype(f"u{max(dtype.itemsize, 4)}")
    offsets = full_integers(stream, count, unsigned) % (high - low)
    return offsets.astype(dtype) + dtype.type(low)


def permutation(stream: Stream, size: int) -> Array:
    """A Fisher-Yates shuffle."""
    order = list(range(size))
    places = np.arange(max(size - 1, 0))
    partners = places + stream.words(len(places)) % (size - places)
    for place, partner in enumerate(partners.tolist()):
        order[place], order[partner] = order[partner], order[place]
    return np.array(order, np.intp)


def categorical(stream: Stream, logits: Array, count: int) -> Array:
    """`count` classes for each row. A class whose logit is not finite is never drawn."""
    logits = np.where(np.isfinite(logits), logits.astype(FLOAT64), -np.inf)
    largest = logits.max(axis=1, keepdims=True, initial=np.finfo(FLOAT64).min)
    totals = np.exp(logits - largest).cumsum(axis=1)
    draws = uniform(stream, len(logits) * count, FLOAT64).reshape(len(logits), count)
    classes = np.empty(draws.shape, np.intp)
    for row, total in enumerate(totals):
        classes[row] = total.searchsorted(draws[row] * total[-1], side="right")
    return classes
