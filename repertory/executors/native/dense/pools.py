"""Max and average pooling and their gradients, mostly as statements over views of the windows."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from repertory.executors.native.dense.transposed import convolve_transposed
from repertory.executors.native.dense.windows import enter, leave, padded, patches, taps
from repertory.executors.native.plan import Plan, UnsupportedError, require_known, rule, shape_of
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.graph.tensors import BOOL
from repertory.kernels.pooling import tap_counts
from repertory.kernels.window_maxima import lowest
from repertory.kernels.windows import Sizes, Window

_MAX_UNROLLED = 16  # Taps.


@rule("MaxPool MaxPool3D")
def _max_pool(plan: Plan, node: Node, x: View) -> View:
    op: Any = node.op
    if op.to_last(x.shape)[-1] != op.to_last(shape_of(node))[-1]:
        raise UnsupportedError  # It pools channels.
    window = op.window(x.shape)
    x = padded(plan, enter(op, x), window, lowest(x.dtype))
    return leave(op, _combine(plan, "Maximum", x, window))


@rule("AvgPool AvgPool3D")
def _average_pool(plan: Plan, node: Node, x: View) -> View:
    op: Any = node.op
    window = op.window(x.shape)
    sums = _combine(plan, "AddV2", padded(plan, enter(op, x), window), window)
    return leave(op, _per_tap(plan, sums, window))


def _per_tap(plan: Plan, x: View, window: Window) -> View:
    if window.padded == window.input:
        return plan.compute("RealDiv", x, math.prod(window.sizes))
    counts = plan.derived(x.dtype, (1, *window.output, 1), lambda: tap_counts(window, x.dtype))
    return plan.compute("RealDiv", x, counts)


def _combine(plan: Plan, primitive: str, x: View, window: Window) -> View:
    """A large window is done one axis at a time, which reads far less where windows overlap."""
    rank = len(window.sizes)
    if math.prod(window.sizes) <= _MAX_UNROLLED:
        return functools.reduce(
            functools.partial(plan.compute, primitive), taps(x, window).values()
        )
    if math.prod(window.sizes) == max(window.sizes):
        total = plan.reduce(primitive, patches(x, window), range(rank + 1, 2 * rank + 1))
        return plan.reshape(total, (x.shape[0], *window.output, x.shape[-1]))
    for axis in range(rank):
        x = _combine(plan, primitive, x, _along(window, axis, x))
    return x


def _along(window: Window, axis: int, x: View) -> Window:
    def only(values: Sizes, others: Sizes) -> Sizes:
        return (*others[:axis], values[axis], *others[axis + 1 :])

    ones = (1,) * len(window.sizes)
    return window._replace(
        sizes=only(window.sizes, ones),
        strides=only(window.strides, ones),
        output=only(window.output, x.shape[1:-1]),
    )


@rule("AvgPoolGrad AvgPool3DGrad")
def _spread_average(plan: Plan, node: Node, sizes: View, dy: View) -> View:
    op: Any = node.op
    require_known(sizes)
    window = op.window(shape_of(node))
    shares = _per_tap(plan, enter(op, dy), window)
    channels = shares.shape[-1]
    ones = plan.constant(np.ones((*window.sizes, 1, channels), dy.dtype))
    return leave(op, convolve_transposed(plan, shares, ones, window, channels))


@rule("MaxPoolGrad MaxPool3DGrad")
def _route_to_maxima(plan: Plan, node: Node, x: View, y: View, dy: View) -> View:
    """Each window's gradient goes to its first maximum or NaN, and never to the padding."""
    op: Any = node.op
    window = op.window(x.shape)
    if math.prod(window.sizes) > _MAX_UNROLLED:
        raise UnsupportedError
    x, dy = padded(plan, enter(op, x), window, lowest(x.dtype)), enter(op, dy)
    best = _combine(plan, "Maximum", x, window)
    image = plan.constant(True).broadcast((1, *window.input, 1))
    inside = taps(padded(plan, image, window, False), window)
    undecided = plan.constant(True)
    layers: dict[Sizes, dict[Sizes, View]] = {}  # The taps of a layer never reach the same place.
    for tap, values in taps(x, window).items():
        wins = plan.compute("IsNan", values, dtype=BOOL)
        wins = plan.compute("LogicalOr", wins, plan.compute("Equal", values, best, dtype=BOOL))
        wins = plan.compute("LogicalAnd", plan.compute("LogicalAnd", wins, inside[tap]), undecided)
        undecided = plan.compute("NotEqual", undecided, wins)
        layer = tuple(at // stride for at, stride in zip(tap, window.strides, strict=True))
        layers.setdefault(layer, {})[tap] = plan.compute("SelectV2", wins, dy, 0)
    spread = [_scattered(plan, shares, x.shape, window) for shares in layers.values()]
    for axis, (size, (before, _)) in enumerate(zip(window.input, window.pads, strict=True)):
        spread = [view.slice(axis + 1, before, size) for view in spread]
    return leave(op, functools.reduce(functools.partial(plan.compute, "AddV2"), spread))


def _scattered(plan: Plan, shares: dict[Sizes, View], shape: Sizes, window: Window) -> View:
    """Zeros, but for each tap's share at the places that the tap reads."""
    some = next(iter(shares.values()))
    total = plan.new(some.dtype, shape)
    if len(shares) * some.size < total.size:
        plan.write(total, plan.constant(0, total.dtype))
    targets = taps(total, window)
    for tap, share in shares.items():
        plan.write(targets[tap], share)
    return total
