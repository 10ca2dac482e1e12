"""Decides which nodes go into native regions, and which regions are worth compiling."""

from __future__ import annotations

import math
from typing import Any

from repertory.executors.native import dense, rules  # noqa: F401 (they register the rules)
from repertory.executors.native.plan import RULES, VIEW_OPS, Plan, UnsupportedError
from repertory.executors.native.programs import NativeProgram
from repertory.executors.native.target import find_target, thread_count
from repertory.executors.replacing import RegionCompiler
from repertory.graph.graph import Graph, Node
from repertory.graph.op import Op

_NUMPY_IS_AS_QUICK = 2**15  # Elements, for a lone ufunc.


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
        if not _is_worth_compiling(region):
            return None
        try:
            return NativeProgram(region, self._target, self._threads).as_op()
        except UnsupportedError:  # A rule may refuse a layout that its trial did not have.
            return None


def _is_worth_compiling(region: Graph) -> bool:
    work = [node for node in region.body if node.kind not in VIEW_OPS]
    if len(work) != 1 or getattr(work[0].op, "ufunc", None) is None:
        return bool(work)
    shape: Any = work[0].specs[0].shape
    has_views = any(node.inputs for node in region.body if node is not work[0])
    return has_views or math.prod(shape) >= _NUMPY_IS_AS_QUICK
