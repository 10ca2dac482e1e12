"""What watches a run node by node, when its options ask for that."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from repertory.actors.invocation import Event, Invocation
from repertory.errors import InvalidArgumentError
from repertory.graph.graph import Graph, Node
from repertory.graph.running import Observer
from repertory.graph.tensors import INEXACT, Tensor


def observer_for(call: Invocation, device: str) -> Observer | None:
    events = call.events if call.options.collect_stats else None
    check_numerics = call.options.check_numerics
    if events is None and not check_numerics:
        return None

    def observe(
        graph: Graph, node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor], began: float
    ) -> None:
        if node.kind == "Const":  # An infinite constant, such as a mask's, is deliberate.
            return
        if events is not None:
            elapsed = perf_counter() - began
            events.append(Event("node", node.name, graph.name, device, began, elapsed, node.kind))
        if check_numerics:
            _check_numerics(graph, node, inputs, outputs, device)

    return observe


def _holds(tensors: Sequence[Tensor], test: np.ufunc) -> bool:
    return any(tensor.dtype in INEXACT and test(tensor).any() for tensor in tensors)


def _check_numerics(
    graph: Graph, node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor], device: str
) -> None:
    """A NaN is always reported; an infinity only where none went in, as masks pass them on."""
    if _holds(outputs, np.isnan):
        finding = "was given NaN" if _holds(inputs, np.isnan) else "produced NaN"
    elif _holds(outputs, np.isinf) and not _holds(inputs, np.isinf):
        finding = "produced an infinity"
    else:
        return
    raise InvalidArgumentError(f"On {device}, {node.describe(graph.name)} {finding}")
