"""Arrays for cases to draw on."""

import itertools

import numpy as np

FLOATS = (np.float16, np.float32, np.float64)
COMPLEXES = (np.complex64, np.complex128)
INTEGERS = (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64)
SPECIAL = (0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan)


def draw(rng, shape, dtype=np.float32, low=-2, high=2):
    """Floats lie between the bounds, and integers between five times the bounds."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        least = max(int(5 * low), np.iinfo(dtype).min)
        return np.asarray(rng.integers(least, int(5 * high), shape), dtype)
    parts = rng.uniform(low, high, (2, *shape))
    return np.asarray(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0], dtype)


def special_pairs(dtype=np.float32, values=SPECIAL):
    """Every pair of the values, in operands small enough to be recorded whole."""
    for start in range(0, len(values), 4):
        yield [np.array(values[start : start + 4], dtype)[:, None], np.array(values, dtype)]


def flags(*names):
    """Every setting of these boolean attrs."""
    for values in itertools.product((False, True), repeat=len(names)):
        yield dict(zip(names, values, strict=True))
