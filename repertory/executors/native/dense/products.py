"""Matrix products. Einsum has become these by the time that a graph is compiled."""

from __future__ import annotations

from repertory.executors.native.dense.forms import contract
from repertory.executors.native.plan import Plan, UnsupportedError, rule
from repertory.executors.native.views import View
from repertory.graph.graph import Node

_SYMMETRIC_ROWS = 512


@rule("MatMul")
def _matmul(plan: Plan, node: Node, a: View, b: View) -> View:
    flip_a, flip_b = node.attrs["transpose_a"], node.attrs["transpose_b"]
    is_symmetric = node.inputs[0] == node.inputs[1] and flip_a != flip_b
    if is_symmetric and a.dtype.kind == "f" and a.shape[flip_a] >= _SYMMETRIC_ROWS:
        raise UnsupportedError  # BLAS computes only one triangle.
    return _multiply(plan, _flipped(a, flip_a), _flipped(b, not flip_b))


@rule("BatchMatMul BatchMatMulV2")
def _batch_matmul(plan: Plan, node: Node, x: View, y: View) -> View:
    return _multiply(plan, _flipped(x, node.attrs["adj_x"]), _flipped(y, not node.attrs["adj_y"]))


def _flipped(view: View, flips: bool) -> View:
    *batch, rows, columns = range(len(view.shape))
    return view.transpose([*batch, columns, rows]) if flips else view


def _multiply(plan: Plan, rows: View, columns: View) -> View:
    """Both have the axis that is summed over last."""
    left = plan.reshape(rows, [*rows.shape[:-1], 1, rows.shape[-1]])
    right = plan.reshape(columns, [*columns.shape[:-2], 1, *columns.shape[-2:]])
    return contract(plan, left, right, 1)
