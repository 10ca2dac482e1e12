"""Convolutions and their two adjoints, as contractions over a view of the input's windows.

Filters are [*window, channels in a group, outputs].
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from repertory.executors.native.dense import forms
from repertory.executors.native.dense.packing import is_constant, reshaped
from repertory.executors.native.dense.tiling import ceiling
from repertory.executors.native.dense.windows import enter, leave, padded, patches
from repertory.executors.native.plan import Plan, UnsupportedError, require_known, rule, shape_of
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.graph.tensors import BOOL
from repertory.kernels.windows import Window


def _entered(plan: Plan, op: Any, x: View) -> View:
    return enter(op, plan.reshape(x, op.merged(x.shape)))


@rule("Conv Conv2D Conv3D DepthwiseConv2dNative")
def _forward(plan: Plan, node: Node, x: View, filter: View) -> View:
    op: Any = node.op
    geometry = op.geometry(x.shape, filter.shape)
    filters = reshaped(plan, filter, geometry.filter)
    y = _convolve(plan, _entered(plan, op, x), filters, geometry.window)
    return plan.reshape(leave(op, y), geometry.output)


def _convolve(plan: Plan, x: View, filters: View, window: Window) -> View:
    *pixels, channels = x.shape
    depth, outputs = filters.shape[-2:]
    if depth == 1 and 1 < channels < outputs:  # Repeating channels lets lanes run across groups.
        repeated = x.restrided((*x.shape, outputs // channels), (*x.strides, 0))
        x, channels = plan.reshape(repeated, (*pixels, outputs)), outputs
    rank, groups = len(window.sizes), channels // depth
    weights = reshaped(plan, filters, (*window.sizes, depth, groups, outputs // groups))
    weights = weights.transpose([rank + 1, rank + 2, *range(rank + 1)])

    def by_groups(source: View) -> View:
        view = _grouped(plan, patches(source, window), groups)
        taps = range(rank + 1, 2 * rank + 2)
        return view.transpose([*range(rank + 1), 2 * rank + 2, 2 * rank + 3, *taps])

    def cycles(arrange: Any) -> float:
        trial = Plan(plan.target, plan.threads)
        source = arrange(trial, x, window)
        each = forms.TRANSPOSE_CYCLES if arrange is _in_planes else forms.COPY_CYCLES
        copying = source.size * each if trial.items else 0
        return forms.estimate(trial, by_groups(source), weights, rank + 1) + copying

    arrangements = [padded, _in_pixels]
    if channels > 1 and window.strides[-1] == 1:
        arrangements.append(_in_planes)
    source = min(arrangements, key=cycles)(plan, x, window)
    y = forms.contract(plan, by_groups(source), weights, rank + 1)
    return plan.reshape(y, (pixels[0], *window.output, outputs))


def _grouped(plan: Plan, view: View, groups: int) -> View:
    """Replace the last axis with [channels in a group, groups, 1]."""
    *others, channels = view.shape
    split = plan.reshape(view, (*others, groups, channels // groups, 1))
    return split.transpose([*range(len(others)), len(others) + 1, len(others), len(others) + 2])


def _in_pixels(plan: Plan, x: View, window: Window) -> View:
    return plan.contiguous(padded(plan, x, window))


def _in_planes(plan: Plan, x: View, window: Window) -> View:
    """Store each row channel by channel, so that lanes can run along it if outputs are few."""
    *outer, width, channels = range(len(x.shape))
    swapped = [*outer, channels, width]
    pads = [(0, 0), *window.pads[:-1], (0, 0), window.pads[-1]]
    return plan.pad(x.transpose(swapped), pads, plan.constant(0, x.dtype)).transpose(swapped)


@rule(
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter "
    "_ConvBackpropFilter"
)
def _to_filter(plan: Plan, node: Node, x: View, sizes: View, dy: View) -> View:
    op: Any = node.op
    require_known(sizes)
    window, channels, (*_, depth, outputs), _ = op.geometry(x.shape, shape_of(node))
    rank, groups = len(window.sizes), channels // depth
    source = _grouped(
        plan, patches(_in_pixels(plan, _entered(plan, op, x), window), window), groups
    )
    dy = plan.contiguous(_entered(plan, op, dy))
    dy = plan.reshape(dy, (*dy.shape[:-1], groups, outputs // groups))
    pixels = range(rank + 1)
    left = source.transpose([*range(rank + 1, len(source.shape)), *pixels])
    right = dy.transpose([rank + 1, rank + 2, *pixels])
    return plan.reshape(forms.contract(plan, left, right, rank + 1), shape_of(node))


class _Phases(NamedTuple):
    """Along one axis, the positions `i * stride + phase` that the same number of taps reach."""

    first: int
    count: int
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
    """Each phase of the stride is a plain convolution of `dy` with some of the taps, reversed."""
    op: Any = node.op
    require_known(sizes)
    window, channels, filter_shape, _ = op.geometry(shape_of(node), filter.shape)
    if any(min(pair) > 1 for pair in zip(window.strides, window.dilations, strict=True)):
        raise UnsupportedError
    _require_finite(plan, filter)
    filters, dy = reshaped(plan, filter, filter_shape), _entered(plan, op, dy)
    steps = [  # The values of `i` that the input covers, once it is padded.
        range(before // stride, ceiling(before + size, stride))
        for size, stride, (before, _) in zip(window.input, window.strides, window.pads, strict=True)
    ]
    cut = itertools.chain(*zip(map(len, steps), window.strides, strict=True))
    total = plan.new(dy.dtype, (dy.shape[0], *cut, channels))
    for phases in itertools.product(*map(_phases, window.sizes, window.strides)):
        target = total
        for axis, phase in enumerate(phases):
            target = target.slice(2 * axis + 2, phase.first, phase.count)
        if all(phase.taps for phase in phases):
            share = _convolve_phases(plan, dy, filters, window, steps, phases, channels)
        else:
            share = plan.constant(0, dy.dtype)
        plan.write(target, share)
    lengths = [len(each) * stride for each, stride in zip(steps, window.strides, strict=True)]
    dx = plan.reshape(total, (dy.shape[0], *lengths, channels))
    for axis, (size, stride) in enumerate(zip(window.input, window.strides, strict=True)):
        dx = dx.slice(axis + 1, window.pads[axis][0] % stride, size)
    return plan.reshape(leave(op, dx), shape_of(node))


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
    taps, counts = [phase.taps for phase in phases], [phase.count for phase in phases]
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
    y = _convolve(plan, dy, reshaped(plan, flipped, shape), plain)
    y = plan.reshape(y, (*y.shape[:-1], groups, *counts, depth))
    paired = itertools.chain(*[(axis + 1, rank + 2 + axis) for axis in range(rank)])
    y = y.transpose([0, *paired, rank + 1, 2 * rank + 2])
    return plan.reshape(y, (*y.shape[:-2], channels))
