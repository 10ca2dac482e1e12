"""Reducing each window of a channels-last array, and tracing its maximum back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from repertory.graph.tensors import (
    FLOATING,
    Array,
    ArrayNamespace,
    DType,
)
from repertory.kernels.windows import Sizes, Window, add_at
from repertory.mailbox.breathing import breathe


def lowest(dtype: DType) -> Any:
    return -np.inf if dtype in FLOATING else np.iinfo(dtype).min


def reduce_windows(xp: ArrayNamespace, combine: Any, x: Array, window: Window, fill: Any) -> Array:
    """Combine each window one axis at a time, which takes fewer passes than tap by tap."""
    x = window.pad(xp, x, fill)
    for axis, size in enumerate(window.sizes):
        before = (slice(None),) * (axis + 1)
        taps = [x[(*before, window.along(axis, tap))] for tap in range(size)]
        x = taps[0].copy() if size == 1 else combine(taps[0], taps[1])
        for tap in taps[2:]:
            breathe()
            x = combine(x, tap, out=x) if xp is np else combine(x, tap)
    return x


def find_winners(
    xp: ArrayNamespace, x: Array, window: Window, offsets: Array | None = None
) -> Iterator[tuple[Sizes, Any, Array]]:
    """Each tap and its index, with a mask of the windows whose first maximum is there."""
    padded = window.pad(xp, x, lowest(x.dtype))
    inside = window.pad(xp, xp.ones((1, *window.input, 1), bool), False)
    if offsets is None:
        best = reduce_windows(xp, xp.maximum, x, window, lowest(x.dtype))
    else:
        best = dilate(xp, x, offsets, window)
    undecided = xp.ones(best.shape, bool)
    for tap, index in window.taps():
        breathe()
        values = padded[index] if offsets is None else padded[index] + offsets[tap]
        wins = ((values == best) | (values != values)) & inside[index] & undecided
        undecided = undecided ^ wins
        yield tap, index, wins


def route_to_winners(
    xp: ArrayNamespace, x: Array, dy: Array, window: Window, offsets: Array | None = None
) -> Array:
    """Send each window's gradient to its maximum."""
    total = xp.zeros((len(x), *window.padded, x.shape[-1]), dy.dtype)
    for _, index, wins in find_winners(xp, x, window, offsets):
        total = add_at(xp, total, index, xp.where(wins, dy, 0))
    return total[window.interior]


def pick_at_winners(xp: ArrayNamespace, x: Array, values: Array, window: Window) -> Array:
    """The entry of `values` at each window's maximum of `x`."""
    padded = window.pad(xp, values)
    picked = xp.zeros((), values.dtype)
    for _, index, wins in find_winners(xp, x, window):
        picked = xp.where(wins, padded[index], picked)
    return picked


def dilate(xp: ArrayNamespace, x: Array, offsets: Array, window: Window) -> Array:
    least = xp.asarray((np.finfo if x.dtype in FLOATING else np.iinfo)(x.dtype).min, x.dtype)
    padded = window.pad(xp, x)
    inside = window.pad(xp, xp.ones((1, *window.input, 1), bool), False)
    best = least
    for tap, index in window.taps():
        breathe()
        best = xp.maximum(best, xp.where(inside[index], padded[index] + offsets[tap], least))
    return best
