"""The reference interpreter: one kernel after another, and no tricks."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from repertory.executors.kernel_calls import node_error, prepare_kernel
from repertory.graph.graph import Edge, Graph
from repertory.graph.running import PAUSE, BuildContext, Program, RunContext, Steps
from repertory.graph.tensors import Tensor


def interpret(graph: Graph, context: BuildContext) -> Program:
    context = context._replace(compile=interpret)
    kernels = [prepare_kernel(node, graph, context) for node in graph.body]
    dead_after = last_uses(graph)

    def steps(run: RunContext, *args: Tensor) -> Steps:
        values = {Edge(node.name): arg for node, arg in zip(graph.arguments, args, strict=True)}
        for node, kernel in zip(graph.body, kernels, strict=True):
            op, began = node.op, perf_counter()
            if began > run.deadline:
                yield PAUSE
                began = perf_counter()
            inputs = [values[edge] for edge in node.inputs]
            try:
                leading = (run,) if op.contextual or op.resumable else ()
                result: Any = kernel(*leading, *op.group(inputs))
                outputs = op.flatten((yield from result) if op.resumable else result)
                values.update(zip(node.outputs, outputs, strict=True))
            except Exception as exception:
                # Python unbinds this name on the way out. Any other would pin the frame's tensors.
                exception = node_error(exception, node, graph)
                raise exception from exception.__cause__
            if run.observer is not None:
                run.observer(graph, node, inputs, outputs, began)
            for edge in dead_after.get(node.name, ()):
                del values[edge]
        return [values[edge] for edge in graph.outputs]

    return Program(steps)


def last_uses(graph: Graph) -> dict[str, list[Edge]]:
    """For each node, the tensors that nothing needs once it has run."""
    last_user = {edge: node.name for node in graph.body for edge in (*node.outputs, *node.inputs)}
    results = set(graph.outputs)
    dead_after: dict[str, list[Edge]] = {}
    for edge, name in last_user.items():
        if edge not in results:
            dead_after.setdefault(name, []).append(edge)
    return dead_after
