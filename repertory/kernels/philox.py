"""The Philox 4x32-10 generator, and TensorFlow's ways of turning its words into samples."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from repertory.graph.tensors import FLOAT32, FLOAT64, Array, DType

_MASK32 = 2**32 - 1
_MASK64 = 2**64 - 1
SEEDING_KEY = 0x02461E29_3EC8F720
_LANE = (1).to_bytes(8, "little")
_FEW_BLOCKS = 192  # Up to here, Python's long integers beat the overhead of NumPy's calls.
_BLOCKS_IN_CACHE = 8192
_QUARTER_TURN = (1.5703125, 4.8382679489661923e-4)  # Small multiples of the first are exact.
LEAST_UNIFORM = 1e-7
WORDS_RESERVED_PER_SAMPLE = 256


def encrypt(key: Any, low: Any, high: Any, lanes: int = 1) -> tuple[Any, Any, Any, Any]:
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
        return encrypt(key, lows, highs)
    packed = [half.astype("<u8", copy=False).tobytes() for half in (lows, highs)]
    lanes = int.from_bytes(_LANE * len(lows), "little")
    low, high = (int.from_bytes(half, "little") for half in packed)
    words = [word.to_bytes(lows.nbytes, "little") for word in encrypt(key, low, high, lanes)]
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
        a, b, c, d = encrypt(SEEDING_KEY, first & _MASK64, second & _MASK64)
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


def unit_interval(words: Array, dtype: DType) -> Array:
    """Fill the mantissa of a number in [1, 2), and subtract one."""
    bits: Array = words.astype(f"u{dtype.itemsize}", copy=False)
    if dtype == FLOAT64:
        bits = bits[..., 0::2] << 32 | bits[..., 1::2]
    one = np.ones((), dtype).view(bits.dtype)
    return (bits & (2 ** np.finfo(dtype).nmant - 1) | one).view(dtype) - 1


def _series(z: Any, coefficient: Callable[[int], float], single: int, double: int) -> Any:
    """With that many terms. Plain arithmetic gives the same bits on every machine, and compiled."""
    terms = double if z.dtype == FLOAT64 else single
    total = z * coefficient(terms - 1)
    for i in range(terms - 2, 0, -1):
        total += coefficient(i)
        total *= z
    return total + coefficient(0)


def squared_radius(mantissa: Any, exponent: Any) -> Any:
    """-2 log(u), from the `frexp` of a u below 1."""
    s = (1 - mantissa) / (1 + mantissa)
    return s * _series(s * s, lambda i: 4 / (2 * i + 1), 7, 16) - exponent * math.log(4)


def sine_and_cosine(angle: Any) -> tuple[Any, Any]:
    """Of an angle from 0 to a full turn."""
    rounder = 1.5 * 2.0 ** np.finfo(angle.dtype).nmant
    quarters = angle * (2 / math.pi) + rounder - rounder
    r = angle - quarters * _QUARTER_TURN[0] - quarters * _QUARTER_TURN[1]
    z = r * r
    sine = r * _series(z, lambda i: (-1) ** i / math.factorial(2 * i + 1), 5, 9)
    cosine = _series(z, lambda i: (-1) ** i / math.factorial(2 * i), 5, 9)
    turn_cosine = abs(quarters - 2) - 1
    turn_sine = (2 - quarters) * (1 - abs(turn_cosine))
    return sine * turn_cosine + cosine * turn_sine, cosine * turn_cosine - sine * turn_sine


def box_muller(words: Array, dtype: DType) -> Array:
    uniforms = unit_interval(words, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    pairs = uniforms.reshape(-1, 2)
    for start in range(0, len(pairs), _BLOCKS_IN_CACHE):
        first, second = pairs[start : start + _BLOCKS_IN_CACHE].T
        mantissas, exponents = np.frexp(np.maximum(first, LEAST_UNIFORM))
        radii = np.sqrt(squared_radius(mantissas, exponents.astype(pairs.dtype)))
        sines, cosines = sine_and_cosine((2 * math.pi * second.astype(FLOAT64)).astype(pairs.dtype))
        first[:], second[:] = radii * sines, radii * cosines
    return pairs.reshape(uniforms.shape)


def uniform(stream: Stream, count: int, dtype: DType) -> Array:
    return unit_interval(stream.words(count * _words_per_sample(dtype)), dtype)


def normal(stream: Stream, count: int, dtype: DType) -> Array:
    words = stream.words((count + count % 2) * _words_per_sample(dtype))
    return box_muller(words, dtype)[:count].astype(dtype, copy=False)


def truncated_normal(stream: Stream, count: int, dtype: DType) -> Array:
    """Each group of samples takes the first values inside (-2, 2) from a stretch of its own."""
    width = 4 // _words_per_sample(dtype)
    samples = np.empty((-(-count // width), width), dtype)
    pending, depth = np.arange(len(samples)), 2
    while pending.size:
        starts = pending * (width * WORDS_RESERVED_PER_SAMPLE // 4)
        words = stream.blocks((starts[:, None] + np.arange(depth)).ravel())
        draws = box_muller(words.reshape(len(pending), -1), dtype)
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
