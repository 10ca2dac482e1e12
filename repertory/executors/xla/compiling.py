"""Replaces what it can of a specialised graph with XLA executables."""

from __future__ import annotations

from typing import Any

import jax

from repertory.executors.replacing import RegionCompiler, unused_name
from repertory.executors.xla import lowering
from repertory.executors.xla.devices import jax_device
from repertory.executors.xla.memory import connect
from repertory.executors.xla.programs import compile_loop, compile_region
from repertory.graph.control_flow import loop_of
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.op import Op


def compile_graph(graph: Graph, device: str) -> Graph:
    target = jax_device(device)
    # By default, a GPU would multiply float32 matrices with ten bits of precision.
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        return _Compiler(target).compile_function(graph)


class _Compiler(RegionCompiler):
    def __init__(self, device: Any) -> None:
        self._device = device

    def can_lower(self, node: Node, graph: Graph) -> bool:
        return lowering.can_lower(node, graph)

    def compile_region(self, region: Graph) -> Op | None:
        return compile_region(region, self._device)

    def compile(self, graph: Graph) -> Graph:
        nodes = tuple([self._as_compiled_loop(node, graph) or node for node in graph.nodes])
        return connect(super().compile(graph.with_nodes(nodes)))

    def _as_compiled_loop(self, node: Node, graph: Graph) -> Node | None:
        """Only an innermost loop is compiled whole, so that the length of a trip is bounded."""
        if (loop := loop_of(node.op)) is None or not all(map(lowering.can_lower_all, loop)):
            return None
        cond, body = loop
        if [spec.shape for spec in cond.output_specs] != [()]:
            return None
        arguments = tuple([Edge(argument.name) for argument in body.arguments])
        alone = node._replace(name=unused_name(node.name, body), inputs=arguments)
        region = Graph(graph.name, (*body.arguments, alone), tuple(alone.outputs))
        return node._replace(op=compile_loop(region, cond, body, self._device))
