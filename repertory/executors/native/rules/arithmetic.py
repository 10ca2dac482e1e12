"""Elementwise ops and reductions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from repertory.executors.native.ir import BYTE
from repertory.executors.native.plan import (
    COMPLEX_OPS,
    Plan,
    UnsupportedError,
    require_known,
    rule,
    shape_of,
)
from repertory.executors.native.primitives import COMPLEX_PRIMITIVES, PRIMITIVES, UFUNCS
from repertory.executors.native.sequences import Scan
from repertory.executors.native.views import View
from repertory.graph.graph import Node
from repertory.graph.op import OPS
from repertory.graph.tensors import BOOL, COMPLEX, INT32, INT64
from repertory.kernels.layout import read_axis
from repertory.kernels.reductions import reduction_axes

_LONG_ROW = 2**11
_LONG_COLUMN = 2**16
_COMBINERS = {
    "Sum": "AddV2",
    "Mean": "AddV2",
    "Prod": "Mul",
    "Max": "Maximum",
    "Min": "Minimum",
}


COMPLEX_OPS.update(COMPLEX_PRIMITIVES, ["Sum", "Mean", "Cumsum"])


@rule(" ".join({*PRIMITIVES, *COMPLEX_PRIMITIVES} & OPS.keys()))
def _elementwise(plan: Plan, node: Node, *operands: View) -> View:
    dtype = node.specs[0].dtype
    if node.attrs.get("Truncate") or not node.attrs.get("incompatible_shape_error", True):
        raise UnsupportedError
    source = operands[0].dtype
    if node.kind == "Bitcast" and (source == BOOL or source.itemsize != dtype.itemsize):
        raise UnsupportedError
    if not COMPLEX.isdisjoint([dtype, operands[-1].dtype]):
        return plan.compute(COMPLEX_PRIMITIVES[node.kind], *operands, dtype=dtype)
    if node.kind not in PRIMITIVES:
        raise UnsupportedError
    return plan.compute(node.kind, *operands, dtype=dtype)


@rule("_Ufunc _SmoothUfunc")
def _ufunc(plan: Plan, node: Node, operands: list[View]) -> list[View]:
    name, (dtype, *others) = node.attrs["function"], {view.dtype for view in operands}
    if node.attrs["module"] != "numpy" or name not in UFUNCS or others or dtype.kind != "f":
        raise UnsupportedError
    return [plan.compute(name, *operands, dtype=node.specs[0].dtype)]


@rule("_RoundToBfloat16")
def _round_to_bfloat16(plan: Plan, node: Node, x: View) -> View:
    bits = plan.compute("Bitcast", x, dtype=INT32)
    is_odd = plan.compute("BitwiseAnd", plan.compute("RightShift", bits, 16), 1)
    raised = plan.compute("AddV2", bits, plan.compute("AddV2", is_odd, 0x7FFF))
    rounded = plan.compute("Bitcast", plan.compute("BitwiseAnd", raised, -(2**16)), dtype=x.dtype)
    return plan.compute("SelectV2", plan.compute("IsNan", x, dtype=BOOL), x, rounded)


_SCANS = {"Cumsum": "AddV2", "Cumprod": "Mul", "_Cummax": "Maximum", "_Cummin": "Minimum"}


@rule(" ".join(_SCANS))
def _scan(plan: Plan, node: Node, x: View, axis_view: View) -> View:
    axis = read_axis(require_known(axis_view), len(x.shape))
    shape = (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    terms, totals = plan.reshape(plan.contiguous(x), shape), plan.new(x.dtype, shape)
    options = {name: node.attrs[name] for name in ("exclusive", "reverse")}
    plan.add(Scan(_SCANS[node.kind], terms, totals, **options))
    return plan.reshape(totals, x.shape)


@rule(" ".join([*_COMBINERS, "All", "Any"]))
def _reduce(plan: Plan, node: Node, x: View, indices: View) -> View:
    axes = reduction_axes(require_known(indices), len(x.shape))
    if x.dtype == BOOL:  # Vectors of bytes are much quicker to shuffle than masks are.
        combiner = "Minimum" if node.kind in ("All", "Min") else "Maximum"
        flags = plan.reduce(combiner, plan.compute("Cast", x, dtype=BYTE), axes)
        return plan.reshape(plan.compute("Cast", flags, dtype=BOOL), shape_of(node))
    total = plan.reduce(_COMBINERS[node.kind], x, axes)
    if node.kind == "Mean":
        if x.dtype.kind not in "fc":
            raise UnsupportedError
        divide = COMPLEX_PRIMITIVES["RealDiv"] if x.dtype in COMPLEX else "RealDiv"
        total = plan.compute(divide, total, x.size // total.size)
    return plan.reshape(total, shape_of(node))


@rule("ArgMax ArgMin _ArgMax _ArgMin")
def _position_of_extreme(plan: Plan, node: Node, x: View, dimension: View) -> View:
    op: Any = node.op
    axis = read_axis(require_known(dimension), len(x.shape))
    is_long = x.shape[axis] > (_LONG_ROW if x.strides[axis] == 1 else _LONG_COLUMN)
    first = (_search_by_blocks if is_long else _search)(plan, op, x, axis)
    return plan.compute("Cast", plan.reshape(first, shape_of(node)), dtype=node.specs[0].dtype)


def _with_extreme(plan: Plan, op: Any, x: View, axis: int) -> tuple[View, View]:
    """The elements as they are compared, and the best of them."""
    if op.skips_nan:
        worst = -math.inf if op.is_max else math.inf
        x = plan.compute("SelectV2", plan.compute("IsNan", x, dtype=BOOL), worst, x)
    return x, plan.reduce("Maximum" if op.is_max else "Minimum", x, [axis])


def _search(plan: Plan, op: Any, x: View, axis: int) -> View:
    """The result keeps the axis, with size 1."""
    (x, best), count = _with_extreme(plan, op, x, axis), x.shape[axis]
    is_best = plan.compute("Equal", x, best, dtype=BOOL)
    is_best = plan.compute("LogicalOr", is_best, plan.compute("IsNan", x, dtype=BOOL))
    positions = np.arange(count).reshape(-1, *[1] * (len(x.shape) - axis - 1))
    candidates = plan.compute("SelectV2", is_best, plan.constant(positions, INT32), count)
    return plan.reduce("Minimum", candidates, [axis])


def _search_by_blocks(plan: Plan, op: Any, x: View, axis: int) -> View:
    """One pass finds each block's best, and only the winning block is read again."""
    count, stride = x.shape[axis], x.strides[axis]
    length = min(count, 4 << count.bit_length() // 2)

    def best_of_blocks(start: int, number: int) -> View:
        shape = (*x.shape[:axis], number, length, *x.shape[axis + 1 :])
        strides = (*x.strides[:axis], length * stride, *x.strides[axis:])
        blocks = x.restrided(shape, strides, start * stride)
        return _with_extreme(plan, op, blocks, axis + 1)[1].without(axis + 1)

    bests = best_of_blocks(0, count // length)
    if count % length:  # The last block overlaps the one before it.
        bests = plan.concatenate([bests, best_of_blocks(count - length, 1)], axis)
    winner = plan.compute("Cast", _search(plan, op, bests, axis), dtype=INT64)
    start = plan.compute("Minimum", plan.compute("Mul", winner, length), count - length)
    places = plan.compute("Mul", start, stride)
    block = plan.compute("gather", x.slice(axis, 0, length), places, dtype=x.dtype)
    return plan.compute(
        "AddV2", start, plan.compute("Cast", _search(plan, op, block, axis), dtype=INT64)
    )
