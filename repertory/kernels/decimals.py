"""Reads many short decimals at once, in a fraction of the time that `float` takes on each."""

from __future__ import annotations

import numpy as np

from repertory.graph.tensors import Array

_MAX_WIDTH = 15  # A double holds this many digits exactly, so one division rounds correctly.
_POWERS_OF_TEN = np.array([10**exponent for exponent in range(_MAX_WIDTH)], np.float64)


def read_decimals(texts: list[bytes], *, has_points: bool) -> Array | None:
    """Doubles, or None unless each text is a few digits, with perhaps a minus and a point."""
    chars = np.frombuffer(b",".join([bytes(_MAX_WIDTH), *texts, b""]), np.uint8)
    commas = np.flatnonzero(chars == ord(","))
    lengths = np.diff(commas) - 1
    if len(lengths) != len(texts) or not 0 < (width := lengths.max(initial=0)) <= _MAX_WIDTH:
        return None
    # A row for each place, with the texts as columns that are aligned at their ends.
    places = np.arange(width, dtype=np.uint8)[::-1, None]
    windows = np.ndarray(len(chars) - width, f"V{width}", chars, strides=1)
    grid = windows[commas[1:] - width].view(np.uint8).reshape(len(texts), width).T.copy()
    grid *= places < lengths.astype(np.uint8)
    is_point, digits = grid == ord("."), grid - np.uint8(ord("0"))
    is_digit, is_negative = digits < 10, chars[commas[:-1] + 1] == ord("-")
    digit_counts, points = is_digit.sum(0, np.uint8), is_point.sum(0, np.uint8)
    is_plain = (digit_counts + points + is_negative == lengths) & (points <= has_points)
    if not (is_plain.all() and digit_counts.all()):
        return None
    numbers = np.zeros(len(texts))
    for shift, digit in zip(is_digit * np.uint8(9) + np.uint8(1), digits * is_digit, strict=True):
        numbers *= shift
        numbers += digit
    numbers /= _POWERS_OF_TEN.take((is_point * places).sum(0, np.uint8))
    return np.copysign(numbers, 0.5 - is_negative)
