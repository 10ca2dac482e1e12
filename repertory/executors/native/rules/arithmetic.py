"""Elementwise ops and reductions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.executors.native.plan import Plan, UnsupportedError, require_known, rule, shape_of
from repertory.executors.native.primitives import PRIMITIVES
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.graph.op import OPS
from repertory.graph.tensors import BOOL, INT32
from repertory.kernels.reductions import reduction_axes, single_axis

_MAX_SCALAR_CALLS = 256
_MAX_SEARCHED = 2**16
_COMBINERS = {
    "Sum": "AddV2",
    "Mean": "AddV2",
    "Prod": "Mul",
    "Max": "Maximum",
    "Min": "Minimum",
    "All": "LogicalAnd",
    "Any": "LogicalOr",
}


@rule(" ".join(PRIMITIVES.keys() & OPS.keys()))
def _elementwise(plan: Plan, node: Node, *operands: View) -> View:
    is_slow = PRIMITIVES[node.kind].is_scalar and math.prod(shape_of(node)) > _MAX_SCALAR_CALLS
    if (
        is_slow
        or node.attrs.get("Truncate")
        or not node.attrs.get("incompatible_shape_error", True)
    ):
        raise UnsupportedError
    return plan.compute(node.kind, *operands, dtype=node.specs[0].dtype)


@rule(" ".join(_COMBINERS))
def _reduce(plan: Plan, node: Node, x: View, indices: View) -> View:
    axes = reduction_axes(require_known(indices), len(x.shape))
    total = plan.reduce(_COMBINERS[node.kind], x, axes)
    if node.kind == "Mean":
        if x.dtype.kind != "f":
            raise UnsupportedError
        total = plan.compute("RealDiv", total, x.size // total.size)
    return plan.reshape(total, shape_of(node))


@rule("ArgMax ArgMin _ArgMax _ArgMin")
def _position_of_extreme(plan: Plan, node: Node, x: View, dimension: View) -> View:
    op: Any = node.op
    axis = single_axis(require_known(dimension), len(x.shape))
    if (count := x.shape[axis]) > _MAX_SEARCHED:
        raise UnsupportedError
    if op.skips_nan:
        worst = -math.inf if op.is_max else math.inf
        x = plan.compute("SelectV2", plan.compute("IsNan", x, dtype=BOOL), worst, x)
    best = plan.reduce("Maximum" if op.is_max else "Minimum", x, [axis])
    is_best = plan.compute("Equal", x, best, dtype=BOOL)
    is_best = plan.compute("LogicalOr", is_best, plan.compute("IsNan", x, dtype=BOOL))
    positions = np.arange(count).reshape(-1, *[1] * (len(x.shape) - axis - 1))
    candidates = plan.compute("SelectV2", is_best, plan.constant(positions, INT32), count)
    first = plan.reshape(plan.reduce("Minimum", candidates, [axis]), shape_of(node))
    return plan.compute("Cast", first, dtype=node.specs[0].dtype)
