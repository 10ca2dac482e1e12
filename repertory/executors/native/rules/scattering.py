"""Ops that write at many positions known only at run time, in order. Every position is checked."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.executors.native.plan import Plan, UnsupportedError, require_known, rule, shape_of
from repertory.executors.native.rules.indexing import positions_of
from repertory.executors.native.sequences import Scatter
from repertory.executors.native.views import View, dense_strides
from repertory.graph.graph import Node
from repertory.graph.tensors import BOOL, INT64

_COMBINERS = {
    "Update": None,
    "Add": "AddV2",
    "Sum": "AddV2",
    "Sub": "Sub",
    "Prod": "Mul",
    "Min": "Minimum",
    "Max": "Maximum",
}


def _scatter(plan: Plan, action: str, start: View, rows: View, updates: View) -> View:
    """A copy of `start`, whose rows are as long as those of `updates`, with them combined in."""
    if start.dtype == BOOL and action == "Sub":
        raise UnsupportedError
    width, result = updates.size // rows.size, plan.copy_of(start)
    if not any(updates.strides):
        updates = updates.restrided((), ())
    target = plan.reshape(result, (result.size // width, width))
    plan.add(Scatter(_COMBINERS[action], target, plan.contiguous(rows), plan.contiguous(updates)))
    return result


def _filled(plan: Plan, node: Node, value: Any) -> View:
    return plan.constant(value, node.specs[0].dtype).broadcast(shape_of(node))


def _by_vectors(
    plan: Plan, node: Node, action: str, start: View, indices: View, updates: View
) -> View:
    outer = start.shape[: indices.shape[-1]]
    rows = positions_of(plan, node, indices, outer, dense_strides(outer))
    return _scatter(plan, action, start, rows, updates)


@rule(" ".join(f"TensorScatter{action}" for action in ("Update", "Add", "Sub", "Min", "Max")))
def _scatter_into(plan: Plan, node: Node, x: View, indices: View, updates: View) -> View:
    return _by_vectors(plan, node, node.kind.removeprefix("TensorScatter"), x, indices, updates)


@rule("ScatterNd")
def _scatter_into_zeros(plan: Plan, node: Node, indices: View, updates: View, shape: View) -> View:
    return _by_vectors(plan, node, "Add", _filled(plan, node, 0), indices, updates)


@rule("_GatherGrad")
def _gather_gradient(plan: Plan, node: Node, dy: View, indices: View, axis: View, _: View) -> View:
    shape = shape_of(node)
    position = require_known(axis).item() % len(shape)
    batch = node.attrs["batch_dims"] + len(indices.shape) * (node.attrs["batch_dims"] < 0)
    count, outer = math.prod(shape[:batch]), math.prod(shape[batch:position])
    starts = plan.derived(
        INT64, (count, outer, 1), lambda: np.arange(count * outer) * shape[position]
    )
    rows = plan.checked_index(indices, shape[position])
    rows = plan.compute("AddV2", starts, plan.reshape(rows, (count, 1, rows.size // count)))
    return _scatter(plan, "Add", _filled(plan, node, 0), rows, dy)


@rule("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")
def _segments(plan: Plan, node: Node, data: View, ids: View, _: View) -> View:
    """Rows with a negative id go to an extra segment, which is then dropped."""
    op: Any = node.op
    count, *inner = shape_of(node)
    if data.shape[: len(ids.shape)] != ids.shape or ids.dtype.kind != "i":
        raise UnsupportedError
    rows = plan.compute("Maximum", plan.compute("Cast", ids, dtype=INT64), -1)
    rows = plan.checked_index(plan.compute("AddV2", rows, 1), count + 1)
    start = plan.constant(op.start(op.output_dtypes[0]), data.dtype).broadcast((count + 1, *inner))
    return _scatter(plan, op.reduction, start, rows, data).slice(0, 1, count)
