"""Ops that only rearrange elements, in ways that are known beforehand."""

from __future__ import annotations

from typing import Any

from repertory.executors.native.plan import (
    WORTH_JOINING,
    Plan,
    UnsupportedError,
    fitted,
    require_known,
    rule,
    shape_of,
)
from repertory.executors.native.views import View
from repertory.graph.graph import Node

_MAX_PIECES = 256
_MOST = 0.75  # When this much of a tensor changes, it is quicker to copy just the rest.


@rule("Reshape ExpandDims Squeeze Identity", is_view=True)
def _reshape(plan: Plan, node: Node, x: View, *sizes: View) -> View:
    for view in sizes:
        require_known(view)
    return plan.reshape(x, shape_of(node))


@rule("Transpose", is_view=True)
def _transpose(plan: Plan, node: Node, x: View, order: View) -> View:
    return x.transpose(require_known(order).tolist())


@rule("BroadcastTo", is_view=True)
def _broadcast(plan: Plan, node: Node, x: View, sizes: View) -> View:
    return x.broadcast(shape_of(node))


def _window(node: Node, x: View) -> Any:
    bounds = zip(node.attrs["start"], node.attrs["size"], node.attrs["step"], strict=True)
    for axis, (start, count, step) in enumerate(bounds):
        ends = (start, start + (count - 1) * step)
        if not count or min(ends) < 0 or max(ends) >= x.shape[axis]:
            raise UnsupportedError
        x = x.slice(axis, start, count, step)
    return x.reshape(node.attrs["shape"])


@rule("_Slice", is_view=True)
def _slice(plan: Plan, node: Node, x: View) -> Any:
    return _window(node, x)


@rule("_SlidingWindows", is_view=True)
def _sliding_windows(plan: Plan, node: Node, x: View) -> View:
    return x.restrided(shape_of(node), (*x.strides, x.strides[node.attrs["axis"]]))


@rule("_SliceUpdate", only_moves=True)
def _update_slice(plan: Plan, node: Node, x: View, value: View) -> View:
    window, sizes = _window(node, x), node.attrs["size"]
    is_most = window.size >= _MOST * x.size and x.size * x.dtype.itemsize >= WORTH_JOINING
    if is_most and set(node.attrs["step"]) == {1} and not plan.has_made(x.buffer):
        inner = plan.reshape(fitted(value, window.shape), sizes)
        return plan.overlay(x, node.attrs["start"], inner)
    result = plan.copy_of(x)
    plan.write(_window(node, result), value)
    return result


def _join(plan: Plan, pieces: list[View], axis: int) -> View:
    if len(pieces) > _MAX_PIECES:
        raise UnsupportedError
    return plan.concatenate(pieces, axis)


@rule("ConcatV2", only_moves=True)
def _concatenate(plan: Plan, node: Node, pieces: list[View], axis: View) -> View:
    return _join(plan, pieces, require_known(axis).item())


@rule("Pack", only_moves=True)
def _stack(plan: Plan, node: Node, pieces: list[View]) -> View:
    shape = list(shape_of(node))
    shape[node.attrs["axis"]] = 1
    return _join(plan, [plan.reshape(x, shape) for x in pieces], node.attrs["axis"])


@rule("PadV2", only_moves=True)
def _pad(plan: Plan, node: Node, x: View, paddings: View, value: View) -> View:
    return plan.pad(x, require_known(paddings).tolist(), value)


@rule("MirrorPad", only_moves=True)
def _mirror_pad(plan: Plan, node: Node, x: View, paddings: View) -> View:
    edge = int(node.attrs["mode"] == "REFLECT")
    for axis, (before, after) in enumerate(require_known(paddings).tolist()):
        if before or after:
            head = x.slice(axis, edge + before - 1, before, -1)
            tail = x.slice(axis, x.shape[axis] - 1 - edge, after, -1)
            x = plan.concatenate([head, x, tail], axis)
    return x
