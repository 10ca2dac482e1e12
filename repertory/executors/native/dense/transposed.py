"""Transposed convolution, which is also the gradient of a convolution's input."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from repertory.executors.native.dense.convolutions import convolve, entered
from repertory.executors.native.dense.packing import is_constant, reshaped
from repertory.executors.native.dense.tiling import ceiling
from repertory.executors.native.dense.windows import leave
from repertory.executors.native.plan import Plan, UnsupportedError, require_known, rule, shape_of
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.graph.tensors import BOOL
from repertory.kernels.windows import Window


class _Phases(NamedTuple):
    """Along one axis, the positions `i * stride + phase` that the same number of taps reach."""

    first: int
    width: int
    taps: int


def _phases(size: int, stride: int) -> Iterator[_Phases]:
    taps, longer = divmod(size, stride)
    if longer:
        yield _Phases(0, longer, taps + 1)
    yield _Phases(longer, stride - longer, taps)


@rule(
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput "
    "_ConvBackpropInput"
)
def _to_input(plan: Plan, node: Node, sizes: View, filter: View, dy: View) -> View:
    op: Any = node.op
    require_known(sizes)
    window, channels, filter_shape, _ = op.geometry(shape_of(node), filter.shape)
    _require_finite(plan, filter)
    filters = reshaped(plan, filter, filter_shape)
    dx = convolve_transposed(plan, entered(plan, op, dy), filters, window, channels)
    return plan.reshape(leave(op, dx), shape_of(node))


def convolve_transposed(plan: Plan, dy: View, filters: View, window: Window, channels: int) -> View:
    """Each phase of the stride is a plain convolution of `dy` with some of the taps, reversed."""
    if any(min(pair) > 1 for pair in zip(window.strides, window.dilations, strict=True)):
        raise UnsupportedError
    steps = [  # The values of `i` that the input covers, once it is padded.
        range(before // stride, ceiling(before + size, stride))
        for size, stride, (before, _) in zip(window.input, window.strides, window.pads, strict=True)
    ]
    cut = itertools.chain(*zip(map(len, steps), window.strides, strict=True))
    total = plan.new(dy.dtype, (dy.shape[0], *cut, channels))
    for phases in itertools.product(*map(_phases, window.sizes, window.strides)):
        target = total
        for axis, phase in enumerate(phases):
            target = target.slice(2 * axis + 2, phase.first, phase.width)
        if all(phase.taps for phase in phases):
            share = _convolve_phases(plan, dy, filters, window, steps, phases, channels)
        else:
            share = plan.constant(0, dy.dtype)
        plan.write(target, share)
    lengths = [len(each) * stride for each, stride in zip(steps, window.strides, strict=True)]
    dx = plan.reshape(total, (dy.shape[0], *lengths, channels))
    for axis, (size, stride) in enumerate(zip(window.input, window.strides, strict=True)):
        dx = dx.slice(axis + 1, window.pads[axis][0] % stride, size)
    return dx


def _require_finite(plan: Plan, filter: View) -> None:
    """Here taps meet padding that the NumPy kernel does not have, and 0 times infinity is NaN."""
    if not is_constant(filter):
        finite = plan.compute("IsFinite", filter, dtype=BOOL)
        plan.compute("require", plan.reduce("LogicalAnd", finite, range(len(filter.shape))))
    elif not np.isfinite(require_known(filter)).all():
        raise UnsupportedError


def _convolve_phases(
    plan: Plan,
    dy: View,
    filters: View,
    window: Window,
    steps: list[range],
    phases: tuple[_Phases, ...],
    channels: int,
) -> View:
    """Gives [batch, step, phase, step, phase, ..., channels]."""
    rank, (depth, outputs) = len(phases), filters.shape[-2:]
    groups = channels // depth
    taps, counts = [phase.taps for phase in phases], [phase.width for phase in phases]
    *tap_strides, depth_stride, output_stride = filters.strides
    backwards = [-a * b for a, b in zip(tap_strides, window.strides, strict=True)]
    start = sum(
        phase.first * forth - (phase.taps - 1) * back
        for phase, forth, back in zip(phases, tap_strides, backwards, strict=True)
    )
    flipped = filters.restrided(
        (*taps, outputs // groups, groups, *counts, depth),
        (*backwards, output_stride, output_stride * outputs // groups, *tap_strides, depth_stride),
        start,
    )
    pads = []
    for axis, (each, count) in enumerate(zip(steps, taps, strict=True)):
        first = each.start - (count - 1) * window.dilations[axis]
        begin, end = max(first, 0), min(each.stop, window.output[axis])
        if begin >= end:
            return plan.constant(0, dy.dtype)
        dy = dy.slice(axis + 1, begin, end - begin)
        pads.append((begin - first, each.stop - end))
    lengths = tuple(map(len, steps))
    plain = Window(dy.shape[1:-1], tuple(taps), (1,) * rank, window.dilations, tuple(pads), lengths)
    shape = (*taps, outputs // groups, math.prod(counts) * channels)
    y = convolve(plan, dy, reshaped(plan, flipped, shape), plain)
    y = plan.reshape(y, (*y.shape[:-1], groups, *counts, depth))
    paired = itertools.chain(*[(axis + 1, rank + 2 + axis) for axis in range(rank)])
    y = y.transpose([0, *paired, rank + 1, 2 * rank + 2])
    return plan.reshape(y, (*y.shape[:-2], channels))
