"""Keeps variables in plain tensors for as long as nothing else can look at them.

Each stretch of a graph reads its variables first and assigns them last, and branches and loops
pass the values along. What lies between has no effects, so it can be compiled as one piece.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from repertory.graph.builder import Builder
from repertory.graph.control_flow import branches_of, invariants, loop_of, with_branches, with_loop
from repertory.graph.graph import Edge, Graph, Node, map_functions
from repertory.graph.op import Op
from repertory.graph.rewrite import place_copy, splice
from repertory.graph.tensors import TensorSpec
from repertory.graph.value import Value
from repertory.graph.variables import is_owned

_Accesses: TypeAlias = dict[str, bool]
"""The keys of some variables, and whether each is written."""
_Values: TypeAlias = dict[str, Value]

_READ = "ReadVariableOp"
_UPDATES: dict[str, Callable[[Value, Value], Value]] = {
    "AssignVariableOp": lambda old, new: new,
    "AssignAddVariableOp": operator.add,
    "AssignSubVariableOp": operator.sub,
}


def promote_variables(graph: Graph) -> Graph:
    """`graph` is linked, and its shapes are known."""
    handles = {n.attrs["shared_name"]: n.op for n in graph.walk() if _is_plain_variable(n)}
    if not handles:
        return graph
    whole = _Analysis(graph, handles, ())
    builder = Builder(fold=False)
    inputs = builder.arguments_like(graph)
    stretches = iter(whole.stretches)
    stretch = _Stretch(builder, handles, next(stretches))

    def visit(builder: Builder, node: Node, operands: list[Value]) -> Sequence[Value]:
        nonlocal stretch
        if node.name not in whole.barriers:
            return whole.rewrite(stretch.values, builder, node, operands)
        stretch.assign()
        if any(isinstance(function, Graph) for function in node.op.functions):
            attrs = map_functions(
                node.attrs, lambda f: promote_variables(f) if isinstance(f, Graph) else f
            )
            node = node._replace(op=node.op.definition.bind(attrs))
        results = place_copy(builder, node, operands, node.specs)
        stretch = _Stretch(builder, handles, next(stretches))
        return results

    outputs, must_run = splice(builder, graph, inputs, visit)
    stretch.assign()
    return _without_idle_reads(builder.finish(graph.name, outputs, must_run))


def _without_idle_reads(graph: Graph) -> Graph:
    """A variable that is assigned before it is read need not have a value yet."""
    used = {edge.node for node in graph.nodes for edge in node.inputs}
    used.update([edge.node for edge in graph.outputs], graph.control_outputs)
    return graph.with_nodes(tuple([n for n in graph.nodes if n.kind != _READ or n.name in used]))


def _is_plain_variable(node: Node) -> bool:
    """Whether it names an array of a fixed shape, with a Python object behind it."""
    if node.kind != "VarHandleOp" or not is_owned(node.attrs["shared_name"]):
        return False
    return _content(node.op).is_dense


def _content(handle: Op) -> TensorSpec:
    return TensorSpec(handle.attrs["dtype"], handle.attrs["shape"])


def _note(accesses: _Accesses, more: _Accesses) -> None:
    for key, is_written in more.items():
        accesses[key] = is_written or accesses.get(key, False)


class _Stretch:
    """The values of the variables that are used between two barriers."""

    def __init__(self, builder: Builder, handles: Mapping[str, Op], accesses: _Accesses) -> None:
        self._builder = builder
        self._handles = {key: builder.apply(handles[key], [])[0] for key in accesses}
        self._written = [key for key, is_written in accesses.items() if is_written]
        self.values: _Values = {
            key: builder.add(_READ, handle, dtype=handles[key].attrs["dtype"])
            for key, handle in self._handles.items()
        }

    def assign(self) -> None:
        for key in self._written:
            self._builder.add("AssignVariableOp", self._handles[key], self.values[key])


class _Analysis:
    """How one graph uses variables. `given` has the key behind each argument that has one.

    A *barrier* is a node that may use a variable in some way that is not followed here.
    """

    def __init__(
        self, graph: Graph, handles: Mapping[str, Op], given: Sequence[str | None]
    ) -> None:
        self._graph = graph
        self._handles = handles
        pairs = zip(graph.arguments, given, strict=False)
        self._keys = {Edge(node.name): key for node, key in pairs if key}
        self._held: dict[str, tuple[list[_Analysis], _Accesses]] = {}
        self.barriers: set[str] = set()
        self.stretches: list[_Accesses] = [{}]
        for node in graph.body:
            if _is_plain_variable(node):
                self._keys[Edge(node.name)] = node.attrs["shared_name"]
            elif node.stateful and (node.op.contextual or node.op.resumable):
                if (accesses := self._accesses(node)) is None:
                    self.barriers.add(node.name)
                    self.stretches.append({})
                else:
                    _note(self.stretches[-1], accesses)

    def _accesses(self, node: Node) -> _Accesses | None:
        keys = [self._keys.get(edge) for edge in node.inputs]
        if node.kind == _READ or node.kind in _UPDATES:
            spec = node.specs[0] if node.kind == _READ else self._graph.spec(node.inputs[1])
            if keys[0] is None or spec != _content(self._handles[keys[0]]):
                return None
            return {keys[0]: node.kind != _READ}
        if loop := loop_of(node.op):
            unchanged = invariants(loop[1])
            keys = [key if position in unchanged else None for position, key in enumerate(keys)]
            held = [_Analysis(graph, self._handles, keys) for graph in loop]
            if any(held[0].stretches[0].values()):  # A condition has no way to pass a value on.
                return None
        else:
            held = [_Analysis(graph, self._handles, keys[1:]) for graph in branches_of(node.op)]
        if not held or any(analysis.barriers for analysis in held):
            return None
        accesses: _Accesses = {}
        for analysis in held:
            _note(accesses, analysis.stretches[0])
        self._held[node.name] = (held, accesses)
        return accesses

    def rewrite(
        self, values: _Values, builder: Builder, node: Node, operands: list[Value]
    ) -> Sequence[Value]:
        """A visitor for nodes other than barriers. It keeps `values` up to date."""
        if node.kind == _READ:
            return [values[self._keys[node.inputs[0]]]]
        if update := _UPDATES.get(node.kind):
            key = self._keys[node.inputs[0]]
            values[key] = update(values[key], operands[1])
            return []
        if node.name not in self._held:
            return place_copy(builder, node, operands, node.specs)
        held, accesses = self._held[node.name]
        taken = list(accesses)
        if loop_of(node.op):
            given = taken
            op = with_loop(node.op, held[0]._passing(taken, []), held[1]._passing(taken, given))
        else:
            given = [key for key in taken if accesses[key]]
            op = with_branches(node.op, [analysis._passing(taken, given) for analysis in held])
        specs = (*node.specs, *(values[key].spec for key in given))
        operands = [*operands, *(values[key] for key in taken)]
        results = builder.apply(op, operands, name=node.name, specs=specs)
        news = zip(given, results[len(node.specs) :], strict=True)
        values.update({key: value for key, value in news if accesses[key]})
        return results[: len(node.specs)]

    def _passing(self, taken: Sequence[str], given: Sequence[str]) -> Graph:
        """The graph, with the values of some variables as further arguments and results."""
        builder = Builder(fold=False)
        inputs = builder.arguments_like(self._graph)
        values = {key: builder.argument("variable", _content(self._handles[key])) for key in taken}
        outputs, must_run = splice(
            builder, self._graph, inputs, lambda *visited: self.rewrite(values, *visited)
        )
        return builder.finish(
            self._graph.name, [*outputs, *map(values.__getitem__, given)], must_run
        )
