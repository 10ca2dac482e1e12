"""Turns an instantiated graph into one that no longer needs its library, in a single sweep.

Calls are inlined, and branches and loop bodies become graphs held in attrs. Control edges go: in a
linked graph the node order is the only order, and stateful nodes must keep theirs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from repertory.errors import Error
from repertory.graph.attrs import FunctionRef
from repertory.graph.builder import Builder
from repertory.graph.graph import Function, Graph, Node, map_functions
from repertory.graph.inlining import callee_of, fits, inlinable_body
from repertory.graph.library import FunctionLibrary
from repertory.graph.overlap import overlap_remote_calls
from repertory.graph.passes import prune, tidy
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
        self._held: dict[tuple[Function, bool], Graph] = {}
        self._straightened: dict[Graph, Graph] = {}
        self._budget = MAX_INLINED_NODES

    def link(self, graph: Graph, *, lower: bool) -> Graph:
        builder = Builder(self._library, lower=lower)
        outputs = self.inline(builder, graph, builder.arguments_like(graph))
        builder.must_run = [n for n in builder.must_run if builder.nodes[n].kind not in _DO_NOTHING]
        return tidy(builder.finish(graph.name, outputs))

    def inline(self, builder: Builder, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        """Add the linked body of `graph` to `builder`, whose library has to be this one's."""
        self._budget -= len(graph.nodes)
        if graph not in self._straightened:
            self._straightened[graph] = _with_awaited_kept(graph)
        body = self._straightened[graph]
        outputs, must_run = splice(builder, body, inputs, self._visit, keep_waits=False)
        builder.must_run += must_run
        return outputs

    def _visit(self, builder: Builder, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if not node.op.functions or node.kind in ("RemoteCall", "_RemoteStart"):
            return None
        if callee := callee_of(node):
            if self._spans_devices(callee):
                return _call_through_router(builder, callee, inputs, node)
            body = self._body(builder, callee)
            if body is not None and fits(node, body):
                self._open.append(callee)
                source = _inlined_source(body.name, builder.source)
                with builder.scope(prefix=f"{builder.prefix}{node.name}/", source=source):
                    results = self.inline(builder, body, inputs)
                self._open.pop()
                return results
            if isinstance(callee, FunctionRef):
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
        key = (function, outer.lower)
        if key not in self._held:
            body = function if isinstance(function, Graph) else None
            if body is None and not self._spans_devices(function):
                body = self._body(outer, function)
            if body is None:
                builder = Builder(self._library, fold=False)
                inputs = builder.arguments_like(outer.graph_of(function))
                body = builder.finish(function.name, builder.call(function, inputs))
            self._open.append(function)
            self._held[key] = self.link(body, lower=outer.lower)
            self._open.pop()
        return self._held[key]

    def _spans_devices(self, function: Function) -> bool:
        return isinstance(function, FunctionRef) and self._library.spans_devices(function)


def _inlined_source(callee: str, caller_source: str) -> str:
    """Errors name the innermost function, and the user's line that led to it."""
    if caller_source.startswith("inlined from "):
        caller_source = caller_source.partition(", called at ")[2]
    return f"inlined from function {callee!r}{caller_source and ', called at '}{caller_source}"


def _call_through_router(
    builder: Builder, callee: Function, inputs: list[Value], node: Node
) -> list[Value]:
    """Only the router can cut a function into components. An empty target means this device."""
    results = node.op.output_dtypes
    return list(builder.add("RemoteCall", b"", inputs, f=callee, Tout=results, name=node.name))


def _with_awaited_kept(graph: Graph) -> Graph:
    """Prepare for losing the control edges: what was only ever waited for becomes a control output.

    A call whose results are read is left out, or its unread results would be computed too.
    """
    graph = prune(graph)
    awaited = [name for node in graph.nodes for name in node.control_inputs]
    if not awaited and not graph.control_outputs:
        return graph
    read = {edge[0] for node in graph.nodes for edge in node.inputs}
    read.update([edge[0] for edge in graph.outputs])
    by_name = graph.by_name
    names = [name for name in awaited if name not in read]
    names += [n for n in graph.control_outputs if n not in read or not by_name[n].op.functions]
    must_run = [
        name
        for name in dict.fromkeys(names)
        if not by_name[name].stateful and by_name[name].kind not in _DO_NOTHING
    ]
    return Graph(graph.name, graph.nodes, graph.outputs, tuple(must_run))
