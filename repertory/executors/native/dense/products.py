"""Matrix products. Einsum has become these by the time that a graph is compiled."""

from __future__ import annotations

from repertory.executors.native.dense.forms import contract
from repertory.executors.native.dense.tiling import ceiling
from repertory.executors.native.plan import Plan, rule
from repertory.executors.native.views import View
from repertory.graph.graph import Node

_STRIP = 64  # Columns.
_MAX_STRIPS = 8
_WORTH_MIRRORING = 128  # Terms in each sum.


@rule("MatMul")
def _matmul(plan: Plan, node: Node, a: View, b: View) -> View:
    flip_a, flip_b = node.attrs["transpose_a"], node.attrs["transpose_b"]
    rows, columns = _flipped(a, flip_a), _flipped(b, not flip_b)
    if rows == columns and rows.shape[0] >= 2 * _STRIP and rows.shape[1] >= _WORTH_MIRRORING:
        return _multiply_by_itself(plan, rows)
    return _multiply(plan, rows, columns)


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


def _multiply_by_itself(plan: Plan, rows: View) -> View:
    """The result is symmetric, so each strip of columns is computed from the diagonal down."""
    count = rows.shape[0]
    result, width = (
        plan.new(rows.dtype, [count, count]),
        _STRIP * ceiling(count, _STRIP * _MAX_STRIPS),
    )
    for start in range(0, count, width):
        size, height = min(width, count - start), count - start
        strip = _multiply(plan, rows.slice(0, start, height), rows.slice(0, start, size))
        plan.write(result.slice(0, start, height).slice(1, start, size), strip)
        if below := height - size:
            mirror = result.slice(0, start, size).slice(1, start + size, below)
            plan.write(mirror, strip.slice(0, size, below).transpose([1, 0]))
    return result
