"""Convolutions and their filters' gradients, as contractions over a view of the input's windows.

Filters are [*window, channels in a group, outputs].
"""

from __future__ import annotations

from typing import Any

from repertory.executors.native.dense import forms, winograd
from repertory.executors.native.dense.packing import reshaped
from repertory.executors.native.dense.windows import enter, leave, padded, patches
from repertory.executors.native.plan import Plan, require_known, rule, shape_of
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.kernels.windows import Window


def entered(plan: Plan, op: Any, x: View) -> View:
    return enter(op, plan.reshape(x, op.merged(x.shape)))


@rule("Conv Conv2D Conv3D DepthwiseConv2dNative")
def _forward(plan: Plan, node: Node, x: View, filter: View) -> View:
    op: Any = node.op
    geometry = op.geometry(x.shape, filter.shape)
    filters = reshaped(plan, filter, geometry.filter)
    y = convolve(plan, entered(plan, op, x), filters, geometry.window)
    return plan.reshape(leave(op, y), geometry.output)


def convolve(plan: Plan, x: View, filters: View, window: Window) -> View:
    if winograd.suits(x, filters, window):
        return winograd.convolve(plan, x, filters, window)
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
        copied = source.buffer.nbytes if trial.items else 0
        copying = forms.copy_cycles(copied, transposes=arrange is _in_planes)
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
    source = _grouped(plan, patches(_in_pixels(plan, entered(plan, op, x), window), window), groups)
    dy = plan.contiguous(entered(plan, op, dy))
    dy = plan.reshape(dy, (*dy.shape[:-1], groups, outputs // groups))
    pixels = range(rank + 1)
    left = source.transpose([*range(rank + 1, len(source.shape)), *pixels])
    right = dy.transpose([rank + 1, rank + 2, *pixels])
    return plan.reshape(forms.contract(plan, left, right, rank + 1), shape_of(node))
