"""Ops whose results are weighted sums of neighbours: resized images, and filtered vectors."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from repertory.executors.native.plan import Plan, UnsupportedError, rule, shape_of
from repertory.executors.native.rules.indexing import take
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.graph.tensors import BOOL, FLOAT32, INT64
from repertory.kernels.resampling import Taps

_MAX_TAPS = 32  # Each has code of its own.


def _weighted_sum(plan: Plan, pairs: Iterable[tuple[View, View]]) -> View:
    terms = (plan.compute("Mul", x, weight) for x, weight in pairs)
    return functools.reduce(functools.partial(plan.compute, "AddV2"), terms)


def _resample(plan: Plan, x: View, axis: int, taps: Taps) -> View:
    if len(taps.sources) > _MAX_TAPS:
        raise UnsupportedError
    taken = (take(plan, x, axis, plan.constant(sources, INT64)) for sources in taps.sources)
    if taps.weights is None:
        return next(taken)
    weights = taps.weights.reshape(*taps.weights.shape, *[1] * (len(x.shape) - 1 - axis))
    floats = (plan.compute("Cast", pixels, dtype=FLOAT32) for pixels in taken)
    return _weighted_sum(plan, zip(floats, map(plan.constant, weights), strict=True))


@rule("ResizeBilinear ResizeBicubic ResizeArea ResizeNearestNeighbor")
def _resize(plan: Plan, node: Node, x: View, size: View) -> View:
    op: Any = node.op
    taps = op.taps(x.shape, shape := shape_of(node))
    for axis in (1, 2) if shape[1] < x.shape[1] else (2, 1):
        x = _resample(plan, x, axis, taps[axis - 1])
    return x


@rule("_Convolve")
def _convolve(plan: Plan, node: Node, x: View, y: View) -> View:
    if x.size < y.size:
        x, y = y, x
    (count,), taps = shape_of(node), y.size
    if x.dtype.kind == "b":
        raise UnsupportedError
    if node.attrs["is_full"]:  # Padding would turn an infinite weight into NaN.
        if x.dtype.kind == "f":
            plan.compute("require", plan.compute("IsFinite", y, dtype=BOOL))
        x = plan.pad(x, [(taps - 1, taps - 1)], plan.constant(0, x.dtype))
    weights = y.slice(0, taps - 1, taps, -1)
    if taps <= _MAX_TAPS:
        pairs = ((x.slice(0, tap, count), weights.slice(0, tap, 1)) for tap in range(taps))
        return _weighted_sum(plan, pairs)
    x = plan.contiguous(x)
    products = plan.compute("Mul", x.restrided((count, taps), (1, 1)), plan.contiguous(weights))
    return plan.reduce("AddV2", products, [1]).without(1)
