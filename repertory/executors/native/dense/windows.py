"""Sliding windows as strided views. Views here are channels-last: [batch, *spatial, channels]."""

from __future__ import annotations

import operator
from typing import Any

from repertory.executors.native.plan import Plan
from repertory.executors.native.views import View
from repertory.kernels.windows import Sizes, Window, Windowed


def enter(op: Windowed, x: View) -> View:
    return x.transpose(op.to_last(range(len(x.shape))))


def leave(op: Windowed, y: View) -> View:
    return y.transpose(op.from_last(range(len(y.shape))))


def padded(plan: Plan, x: View, window: Window, fill: Any = 0) -> View:
    if window.padded == window.input:
        return x
    return plan.pad(x, [(0, 0), *window.pads, (0, 0)], plan.constant(fill, x.dtype))


def patches(x: View, window: Window) -> View:
    """Every window of a padded input: [batch, *output, *window, channels]."""
    batch, *spatial, channel = x.strides
    moves = [size * step for size, step in zip(spatial, window.strides, strict=True)]
    taps = [size * step for size, step in zip(spatial, window.dilations, strict=True)]
    shape = (x.shape[0], *window.output, *window.sizes, x.shape[-1])
    return x.restrided(shape, (batch, *moves, *taps, channel))


def taps(x: View, window: Window) -> dict[Sizes, View]:
    """What each position in the window reads of a padded input: [batch, *output, channels]."""
    every, rank = patches(x, window), len(window.sizes)
    first = every.transpose([*range(rank + 1), 2 * rank + 1])
    steps = every.strides[rank + 1 : -1]
    return {
        tap: first.restrided(first.shape, first.strides, sum(map(operator.mul, tap, steps)))
        for tap, _ in window.taps()
    }
