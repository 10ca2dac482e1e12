"""Turns an instantiated graph into one that no longer needs its library, in a single sweep.

Calls are inlined, and branches and loop bodies become graphs held in attrs. Control edges go: in a
linked graph the node order is the only order, and stateful nodes must keep theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from repertory.errors import Error
from repertory.graph.attrs import FunctionRef
from repertory.graph.builder import Builder
from repertory.graph.graph import Function, Graph, Node, functions_in, map_functions
from repertory.graph.inlining import callee_of, fits, inlinable_body
from repertory.graph.library import FunctionLibrary
from repertory.graph.overlap import overlap_remote_calls
from repertory.graph.passes import eliminate_common_subexpressions, prune
from repertory.graph.rewrite import splice
from repertory.graph.value import Value

MAX_INLINE_DEPTH = 24
MAX_INLINED_NODES = 500_000  # Past this, calls stay calls, so nesting cannot blow up.
_DO_NOTHING = frozenset({"NoOp", "Identity", "IdentityN", "Const", "_Arg"})


def link(graph: Graph, library: FunctionLibrary) -> Graph:
    """What executors run. It has no composite ops."""
    return overlap_remote_calls(Linker(library).link(graph, lower=True), library)


class Linker:
    """`keep` picks out further callees that must stay calls."""

    def __init__(
        self, library: FunctionLibrary, keep: Callable[[FunctionRef], bool] = lambda ref: False
    ) -> None:
        self._library = library
        self._keep = keep
        self._open: list[Function] = []
        self._bodies: dict[Function, Graph | None] = {}
        self._budget = MAX_INLINED_NODES

    def link(self, graph: Graph, *, lower: bool) -> Graph:
        builder = Builder(self._library, lower=lower)
        inputs = [builder.argument(node.name, node.specs[0]) for node in graph.arguments]
        linked = builder.finish(graph.name, self.inline(builder, graph, inputs))
        return prune(eliminate_common_subexpressions(linked))

    def inline(self, builder: Builder, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Add the linked body of `graph` to `builder`, whose library has to be this one's."""
        self._budget -= len(graph.nodes)
        outputs, must_run = splice(builder, _without_control_edges(graph), inputs, self._visit)
        builder.must_run += must_run
        return outputs

    def _visit(self, builder: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if callee := callee_of(node):
            if self._spans_devices(callee):
                return _call_through_router(builder, callee, inputs, node.op.output_dtypes)
            body = self._body(builder, callee)
            if body is None or not fits(node, body):
                return None
            self._open.append(callee)
            with builder.scope(prefix=f"{builder.prefix}{node.name}/"):
                results = self.inline(builder, body, inputs)
            self._open.pop()
            return results
        if node.kind == "RemoteCall" or not any(functions_in(node.attrs)):
            return None
        try:
            attrs = map_functions(node.attrs, lambda f: self._held_graph(builder, f))
        except Error as error:
            raise error.within(f"node {node.name!r} ({node.kind})") from None
        return builder.apply(node.op.definition.bind(attrs), inputs, name=node.name)

    def _body(self, builder: Builder, callee: Function) -> Graph | None:
        if callee in self._open or len(self._open) >= MAX_INLINE_DEPTH or self._budget < 0:
            return None
        if callee not in self._bodies:
            is_kept = isinstance(callee, FunctionRef) and self._keep(callee)
            body = None if is_kept else inlinable_body(builder, callee)
            shares_state = body is not None and any(node.op.keeps_state for node in body.nodes)
            self._bodies[callee] = None if shares_state else body
        return self._bodies[callee]

    def _held_graph(self, outer: Builder, function: Function) -> Graph:
        """A branch or a loop body: its own linked graph, or else one that calls it."""
        body = None if self._spans_devices(function) else self._body(outer, function)
        if body is None:
            builder = Builder(self._library, fold=False)
            arguments = builder.graph_of(function).arguments
            inputs = [builder.argument(node.name, node.specs[0]) for node in arguments]
            body = builder.finish(function.name, builder.call(function, inputs))
        self._open.append(function)
        linked = self.link(body, lower=outer.lower)
        self._open.pop()
        return linked

    def _spans_devices(self, function: Function) -> bool:
        return isinstance(function, FunctionRef) and self._library.spans_devices(function)


def _call_through_router(
    builder: Builder, callee: Function, inputs: list[Value], results: Sequence[object]
) -> list[Value]:
    """Only the router can cut a function into components. An empty target means this device."""
    return list(builder.add("RemoteCall", b"", inputs, f=callee, Tout=results))


def _without_control_edges(graph: Graph) -> Graph:
    """What was waited for still runs, unless all that it does is pass a value on."""
    graph = prune(graph)
    awaited = dict.fromkeys(graph.control_outputs)
    for node in graph.nodes:
        awaited.update(dict.fromkeys(node.control_inputs))
    must_run = [
        node.name
        for node in map(graph.by_name.__getitem__, awaited)
        if not node.stateful and node.kind not in _DO_NOTHING
    ]
    nodes = [n._replace(control_inputs=()) if n.control_inputs else n for n in graph.nodes]
    return Graph(graph.name, tuple(nodes), graph.outputs, tuple(must_run))
