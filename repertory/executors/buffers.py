"""Who else can see a buffer: that decides what may be overwritten, and what must be copied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.tensors import Tensor, Variant


def _escapes(graph: Graph) -> Counter[Edge]:
    """How many results and kernels may keep each tensor, or a view of it."""
    escapes = Counter(graph.outputs)
    for node in graph.body:
        if not node.op.fresh and not node.op.writes_variables:  # Assignment takes a copy.
            escapes.update(node.inputs)
    return escapes


def reusable_inputs(graph: Graph, dead_after: Mapping[str, Sequence[Edge]]) -> dict[str, Edge]:
    """For each ufunc or assignment that has one, a dead input that can hold its result."""
    escapes = _escapes(graph)
    reusable = {}
    for node in graph.body:
        if node.kind == "AssignVariableOp":
            spec = graph.spec(node.inputs[1])
        elif getattr(node.op, "ufunc", None) is not None and len(node.specs) == 1:
            spec = node.specs[0]
        else:
            continue
        if not spec.is_static or spec.shape == () or spec.dtype.hasobject:
            continue
        for edge in dead_after.get(node.name, ()):
            is_private = graph.by_name[edge.node].op.fresh and not escapes[edge]
            if is_private and edge.node != node.name and graph.spec(edge) == spec:
                reusable[node.name] = edge
    return reusable


def _copy(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Variant) else np.array(tensor, order="C")


def _copy_if_awkward(tensor: Tensor) -> Tensor:
    """Keep a view of a private buffer, unless it is strided or pins far more than itself."""
    if type(tensor) is np.ndarray and tensor.flags.writeable and tensor.flags.c_contiguous:
        base: Any = tensor.base
        if type(base) is not np.ndarray or base.nbytes <= 2 * tensor.nbytes:
            return tensor
    return _copy(tensor)


def _as_array(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Variant) else np.asarray(tensor)


def _viewed_input(node: Node) -> Edge | None:
    """The only input that this node's only result can be a view of."""
    op = node.op
    if len(node.specs) != 1 or node.stateful or op.resumable or op.contextual or not op.portable:
        return None
    static = op.static_positions()
    data = [edge for position, edge in enumerate(node.inputs) if position not in static]
    return data[0] if len(data) == 1 else None


def result_fixer(
    graph: Graph, *, trusted: bool
) -> Callable[[Sequence[Tensor]], Sequence[Tensor]] | None:
    """What makes a graph's results arrays that the caller owns, or None if they already are.

    `trusted` says that the results really come from the nodes' own kernels.
    """
    escapes = _escapes(graph)

    def fix_for(result: Edge) -> Callable[[Tensor], Tensor] | None:
        edge: Edge | None = result
        while trusted and edge is not None and escapes[edge] == 1:
            node = graph.by_name[edge.node]
            if node.op.fresh:
                if edge != result:
                    return _copy_if_awkward
                return None if graph.spec(edge).shape else _as_array
            edge = _viewed_input(node)
        return _copy

    fixes = [(i, fix) for i, fix in enumerate(map(fix_for, graph.outputs)) if fix is not None]

    def fix_results(results: Sequence[Tensor]) -> Sequence[Tensor]:
        owned = list(results)
        for position, fix in fixes:
            owned[position] = fix(owned[position])
        return owned

    return fix_results if fixes else None
