"""Decides which nodes go into native regions, and which regions are worth compiling."""

from __future__ import annotations

import math

from repertory.executors.native import dense, rules  # noqa: F401 (they register the rules)
from repertory.executors.native.plan import RULES, VIEW_OPS, Plan, UnsupportedError, shape_of
from repertory.executors.native.programs import NativeProgram
from repertory.executors.native.target import find_target, thread_count
from repertory.executors.regions import copied_views
from repertory.executors.replacing import RegionCompiler
from repertory.graph.graph import Graph, Node
from repertory.graph.op import Op

_NUMPY_IS_AS_QUICK = 2**15  # Elements, for a lone ufunc.
_TUNED_IN_NUMPY = {"Pow", "log10"}  # With AVX-512, one thread of its equals two of ours.


def compile_graph(graph: Graph, cpu: str | None = None) -> Graph:
    """`graph` is linked and specialised. `cpu` names a lesser processor than this one."""
    return _Compiler(cpu).compile_function(graph)


class _Compiler(RegionCompiler):
    view_ops = VIEW_OPS

    def __init__(self, cpu: str | None) -> None:
        self._target = find_target(cpu)
        self._threads = thread_count()

    def can_lower(self, node: Node, graph: Graph) -> bool:
        if node.kind not in RULES:
            return node.kind == "Const"
        plan, inputs = Plan(self._target, self._threads), []
        try:
            for edge in node.inputs:
                producer = graph.by_name[edge.node]
                if producer.kind == "Const":
                    inputs.append(plan.constant(producer.attrs["value"]))
                else:
                    inputs.append(plan.new_like(graph.spec(edge)))
            plan.lower_node(node, inputs)
        except UnsupportedError:
            return False
        return True

    def compile_region(self, region: Graph) -> Op | None:
        if not self._is_worth_compiling(region):
            return None
        try:
            return NativeProgram(region, self._target, self._threads).as_op()
        except UnsupportedError:  # A rule may refuse a layout that its trial did not have.
            return None

    def _is_worth_compiling(self, region: Graph) -> bool:
        work = [node for node in region.body if node.kind not in VIEW_OPS]
        if len(work) != 1:
            return bool(work or copied_views(region, VIEW_OPS))
        has_views = any(node.inputs for node in region.body if node is not work[0])
        return has_views or not self._is_as_quick_in_numpy(work[0], region)

    def _is_as_quick_in_numpy(self, node: Node, region: Graph) -> bool:
        """For a node that has nothing to fuse with."""
        if node.kind in ("Any", "All"):  # NumPy stops at the first element that settles it.
            return math.prod(shape_of(node)) == 1
        if node.kind in ("_ArgMax", "_ArgMin"):  # NumPy searches a row in one pass.
            *rows, length = shape_of(region.arguments[0])
            axis = region.by_name[node.inputs[1].node].attrs["value"].item()
            return axis in (-1, len(rows)) and length >= 256 and self._threads == 1
        if getattr(node.op, "ufunc", None) is None and not node.kind.endswith("Ufunc"):
            return False
        has_svml = self._target.vector_bytes == 64 and self._threads <= 2
        is_tuned = has_svml and node.attrs.get("function", node.kind) in _TUNED_IN_NUMPY
        return is_tuned or math.prod(shape_of(node)) < _NUMPY_IS_AS_QUICK
