"""Max and average pooling, as elementwise statements and reductions over views of the windows."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

from repertory.executors.native.dense.windows import enter, leave, padded, patches
from repertory.executors.native.plan import Plan, UnsupportedError, rule, shape_of
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.kernels.pooling import tap_counts
from repertory.kernels.window_maxima import lowest
from repertory.kernels.windows import Window

_MAX_UNROLLED = 16


@rule("MaxPool MaxPool3D AvgPool AvgPool3D")
def _pool(plan: Plan, node: Node, x: View) -> View:
    op: Any = node.op
    if op.to_last(x.shape)[-1] != op.to_last(shape_of(node))[-1]:
        raise UnsupportedError  # It pools channels.
    window, x = op.window(x.shape), enter(op, x)
    if node.kind.startswith("Max"):
        x = padded(plan, x, window, lowest(x.dtype))
        return leave(op, _combine(plan, "Maximum", x, window))
    sums = _combine(plan, "AddV2", padded(plan, x, window), window)
    is_padded = window.padded != window.input
    counts = tap_counts(window, x.dtype) if is_padded else math.prod(window.sizes)
    return leave(op, plan.compute("RealDiv", sums, plan.constant(counts, x.dtype)))


def _combine(plan: Plan, primitive: str, x: View, window: Window) -> View:
    """A large window is done one axis at a time, which reads far less where windows overlap."""
    if math.prod(window.sizes) <= _MAX_UNROLLED:
        return _combine_taps(plan, primitive, patches(x, window))
    for axis, size in enumerate(window.sizes):
        if size > 1 or window.output[axis] != window.padded[axis]:
            x = _combine_taps(plan, primitive, patches(x, _along(window, axis, x)))
    return x


def _along(window: Window, axis: int, x: View) -> Window:
    def only(values: Any, others: Any) -> Any:
        return (*others[:axis], values[axis], *others[axis + 1 :])

    ones = (1,) * len(window.sizes)
    return window._replace(
        sizes=only(window.sizes, ones),
        strides=only(window.strides, ones),
        output=only(window.output, x.shape[1:-1]),
    )


def _combine_taps(plan: Plan, primitive: str, windows: View) -> View:
    axes = range(len(windows.shape) // 2, len(windows.shape) - 1)
    sizes, strides = windows.shape[axes.start : -1], windows.strides[axes.start : -1]
    others = [*range(axes.start), -1]
    if math.prod(sizes) > _MAX_UNROLLED:
        return plan.reduce(primitive, windows, axes).transpose(others)
    first = windows.transpose(others)
    offsets = itertools.product(
        *[[i * b for i in range(a)] for a, b in zip(sizes, strides, strict=True)]
    )
    taps = [first.restrided(first.shape, first.strides, sum(each)) for each in offsets]
    return functools.reduce(functools.partial(plan.compute, primitive), taps)
