"""How far backpropagation can see into the functions that a graph calls."""

from __future__ import annotations

from repertory.errors import Error
from repertory.graph.attrs import FunctionRef
from repertory.graph.control_flow import has_dtypes
from repertory.graph.graph import Function, Graph, Node
from repertory.graph.instantiate import instantiate
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import Linker

_REMOTE_DEPTH = 4


class Callees:
    def __init__(self, library: FunctionLibrary) -> None:
        self._library = library
        self._remote_bodies: dict[Function, Graph | None] = {}

    def has_own_gradient(self, function: FunctionRef) -> bool:
        return self._library.find_gradient(function.name) is not None

    def link(self, graph: Graph) -> Graph:
        """The form that backpropagation takes: calls with no gradient of their own are inlined."""
        return Linker(self._library, self.has_own_gradient).link(graph, lower=False)

    def remote_body(self, node: Node) -> Graph | None:
        """What a RemoteCall runs, linked. None if it recurses, lies too deep or is faulty."""
        self._look_into(node.attrs["f"], _REMOTE_DEPTH)
        body, op = self._remote_bodies[node.attrs["f"]], node.op
        return body if body and has_dtypes(body, op.input_dtypes[1:], op.output_dtypes) else None

    def _look_into(self, function: Function, depth: int) -> None:
        if function in self._remote_bodies:
            return
        if isinstance(function, Graph):
            self._remote_bodies[function] = self.link(function)
            return
        self._remote_bodies[function] = None
        if not depth or function.name not in self._library or self.has_own_gradient(function):
            return
        try:
            body = self.link(instantiate(self._library, function))
        except Error:
            return  # Running it reports that.
        callees = [node.attrs["f"] for node in body.walk() if node.kind == "RemoteCall"]
        for callee in callees:
            self._look_into(callee, depth - 1)
        if all(self._remote_bodies[callee] for callee in callees):
            self._remote_bodies[function] = body
