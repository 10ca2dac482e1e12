"""Ops that read or write at positions known only at run time. Every position is checked."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from repertory.executors.native.plan import Plan, UnsupportedError, require_known, rule, shape_of
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.graph.tensors import BOOL, INT64
from repertory.kernels.gathering import gather_plan


def _at(plan: Plan, x: View, axis: int, index: View, *, wraps: bool = False) -> View:
    if index.size != 1:
        raise UnsupportedError
    return x.shifted(axis, plan.checked_index(index, x.shape[axis], wraps=wraps)).without(axis)


@rule("_Index", is_view=True)
def _index(plan: Plan, node: Node, x: View, index: View) -> View:
    return _at(plan, x, node.attrs["axis"] % len(x.shape), index, wraps=True)


@rule("_Row", is_view=True)
def _row(plan: Plan, node: Node, x: View, index: View) -> View:
    return _at(plan, x, 0, index)


@rule("_SetRow", only_moves=True)
def _set_row(plan: Plan, node: Node, x: View, index: View, item: View) -> View:
    if item.shape != x.shape[1:]:
        raise UnsupportedError
    result = plan.copy_of(x)
    plan.write(_at(plan, result, 0, index), item)
    return result


@rule("_IndexUpdate", only_moves=True)
def _update_at_index(plan: Plan, node: Node, x: View, index: View, value: View) -> View:
    result = plan.copy_of(x)
    plan.write(_at(plan, result, node.attrs["axis"] % len(x.shape), index, wraps=True), value)
    return result


@rule("_DynamicSlice", is_view=True)
def _dynamic_slice(plan: Plan, node: Node, x: View, begin: View) -> View:
    if begin.shape != (len(x.shape),):
        raise UnsupportedError
    for axis, count in enumerate(shape_of(node)):
        if count > x.shape[axis]:
            raise UnsupportedError
        start = plan.checked_index(begin.slice(0, axis, 1), x.shape[axis] - count + 1)
        x = x.shifted(axis, start).slice(axis, 0, count)
    return x


@rule("GatherV2", only_moves=True)
def _gather(plan: Plan, node: Node, x: View, indices: View, axis_view: View) -> View:
    axis = require_known(axis_view).item() % len(x.shape)
    batch, shape = gather_plan(x.shape, indices.shape, axis, node.attrs["batch_dims"])
    if indices.size == 1:
        return plan.reshape(_at(plan, x, axis, indices), shape)
    return take(plan, x, axis, indices, batch)


def take(plan: Plan, x: View, axis: int, indices: View, batch: int = 0) -> View:
    positions = plan.compute("Mul", plan.checked_index(indices, x.shape[axis]), x.strides[axis])
    added, after = indices.shape[batch:], len(x.shape) - axis - 1
    shape = (*x.shape[:axis], *added, *x.shape[axis + 1 :])
    table = x.restrided(shape, (*x.strides[:axis], *[0] * len(added), *x.strides[axis + 1 :]))
    spread = (*indices.shape[:batch], *[1] * (axis - batch), *added, *[1] * after)
    return plan.compute("gather", table, plan.reshape(positions, spread), dtype=x.dtype)


@rule("ReverseSequence", only_moves=True)
def _reverse_sequence(plan: Plan, node: Node, x: View, lengths: View) -> View:
    ahead = [node.attrs["batch_dim"], node.attrs["seq_dim"]]
    order = [*ahead, *(axis for axis in range(len(x.shape)) if axis not in ahead)]
    count = x.shape[ahead[1]]
    steps = plan.constant(np.arange(count), INT64)
    ends = plan.reshape(plan.checked_index(lengths, count + 1), (lengths.size, 1))
    mirrored = plan.compute("Sub", plan.compute("Sub", ends, 1), steps)
    sources = plan.compute(
        "SelectV2", plan.compute("Less", steps, ends, dtype=BOOL), mirrored, steps
    )
    return take(plan, x.transpose(order), 1, sources, batch=1).untranspose(order)


def positions_of(
    plan: Plan, node: Node, indices: View, sizes: Sequence[int], strides: Sequence[int]
) -> View:
    """Where each index vector along the last axis points."""
    if node.attrs.get("bad_indices_policy") == "IGNORE":
        raise UnsupportedError
    last, positions = len(indices.shape) - 1, plan.constant(0, INT64)
    for axis in range(indices.shape[-1]):
        index = plan.checked_index(indices.slice(last, axis, 1).without(last), sizes[axis])
        positions = plan.compute("AddV2", positions, plan.compute("Mul", index, strides[axis]))
    return positions


@rule("GatherNd", only_moves=True)
def _gather_by_vectors(plan: Plan, node: Node, x: View, indices: View) -> View:
    positions = positions_of(plan, node, indices, x.shape, x.strides)
    kept = x.strides[indices.shape[-1] :]
    table = x.restrided(shape_of(node), (*[0] * len(positions.shape), *kept))
    positions = plan.reshape(positions, (*positions.shape, *[1] * len(kept)))
    return plan.compute("gather", table, positions, dtype=x.dtype)


def _precedes(plan: Plan, x: View, y: View) -> View:
    """In sorted order, where NaN is last."""
    is_less = plan.compute("Less", x, y, dtype=BOOL)
    nans = [plan.compute("IsNan", each, dtype=BOOL) for each in (x, y)]
    return plan.compute("LogicalOr", is_less, plan.compute("Less", *nans))


@rule("_NumPy")
def _search_sorted(plan: Plan, node: Node, inputs: list[View]) -> list[View]:
    """Every key takes the same halvings. NumPy gets a table that turns out not to be sorted."""
    options = dict(node.attrs["options"])
    side = options.pop("side", None) or options.pop(2, "left")
    if node.attrs["function"] != "searchsorted" or node.attrs["places"] != (0, 1) or options:
        raise UnsupportedError
    table, keys = plan.contiguous(inputs[0]), inputs[1]
    count = table.size
    if table.dtype != keys.dtype or table.shape != (count,) or side not in ("left", "right"):
        raise UnsupportedError
    if count > max(16 * keys.size, 1024):  # Checking the order would take longer than searching.
        raise UnsupportedError
    if count > 1:
        descends = _precedes(plan, table.slice(0, 1, count - 1), table.slice(0, 0, count - 1))
        plan.compute("require", plan.compute("LogicalNot", descends))
    places = plan.constant(0, INT64).broadcast(keys.shape)
    while count:
        step = max(count // 2, 1)
        ahead = table.slice(0, step - 1, 1).restrided(keys.shape, [0] * len(keys.shape))
        entry = plan.compute("gather", ahead, places, dtype=table.dtype)
        if side == "left":
            is_passed = _precedes(plan, entry, keys)
        else:
            is_passed = plan.compute("LogicalNot", _precedes(plan, keys, entry))
        places = plan.compute("SelectV2", is_passed, plan.compute("AddV2", places, step), places)
        count -= step
    return [places]


@rule("_LabelMask")
def _label_mask(plan: Plan, node: Node, logits: View, labels: View) -> View:
    rows, classes = logits.shape
    column = plan.reshape(plan.checked_index(labels, classes), (rows, 1))
    return plan.compute("Equal", column, plan.constant(np.arange(classes), INT64), dtype=BOOL)
