"""Rewrites TensorFlow 1's conditionals as If nodes.

A Switch sends its value to one of two outputs. Whatever depends on the other is dead, up to a
Merge, which passes on its live input. So each tensor is live under a set of guards, and a branch is
what is left of the guarded nodes once one predicate's value is assumed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from repertory.formats.tf.body import CALLS, Body, CycleError, RawNode, Source, constant
from repertory.formats.tf.loops import Define
from repertory.graph.graph import Edge
from repertory.graph.op import OPS
from repertory.graph.tensors import BOOL, INT32, STRING, TensorSpec

Guards: TypeAlias = frozenset[tuple[Edge, int]]
"""Predicates, each with the value that it must have."""

_ALWAYS: Guards = frozenset()
_FREE_TO_REPEAT = frozenset({"Switch", "Identity", "Const", "NoOp"})


def rewrite_conditionals(body: Body, define: Define) -> Body:
    """Replace the outermost conditionals. The body has no loops left."""
    if not body.has({"Switch", "Merge"}):
        return body
    rewriter = _Rewriter(_with_merged_results(body), define)
    try:
        return rewriter.rewrite(lambda node: node.op not in _FREE_TO_REPEAT)
    except CycleError:
        # An optimiser has shared a node between conditionals that follow each other.
        return rewriter.rewrite(_has_effects)


def rewrite_many_way_switches(body: Body) -> Body:
    """Make each a chain of Switches. As in a Case, the last output takes any other index."""
    if not body.has({"_SwitchN"}):
        return body
    nodes: list[RawNode] = []
    moved: dict[Edge, Edge] = {}
    for old in body.nodes.values():
        node = old._replace(inputs=tuple(moved.get(edge, edge) for edge in old.inputs))
        if node.op != "_SwitchN":
            nodes.append(node)
            continue
        data, index = node.inputs
        last, attrs = len(node.outputs()) - 1, {"T": node.attrs["T"]}
        nodes.append(node._replace(op="Identity", inputs=(data,), attrs=attrs))
        rest = Edge(node.name)
        for slot in range(last):
            test = f"{index.node}#{index.slot}is{slot}"  # Switches on one index share their tests.
            nodes += [
                number := constant(f"{test}#number", slot, INT32),
                RawNode(test, "Equal", (index, Edge(number.name)), {"T": INT32}),
            ]
            moved[Edge(node.name, slot)] = Edge(name := f"{node.name}#switch{slot}", 1)
            nodes.append(RawNode(name, "Switch", (rest, Edge(test)), attrs))
            rest = Edge(name)
        moved[Edge(node.name, last)] = rest
    outputs = tuple(moved.get(edge, edge) for edge in body.outputs)
    return body._replace(outputs=outputs).with_nodes(nodes)


def _has_effects(node: RawNode) -> bool:
    return node.op in CALLS | {"While"} or (node.op in OPS and OPS[node.op].kind.stateful)


def _with_merged_results(body: Body) -> Body:
    """Give each result that may be dead a Merge of its own."""
    guards = _Guards(body)
    nodes = dict(body.nodes)

    def merged(edge: Edge) -> Edge:
        if not guards.of(edge):
            return edge
        name = f"{edge.node}#result{edge.slot}"
        nodes[name] = RawNode(name, "Merge", (edge,), {"T": body.dtype(edge), "final": True})
        return Edge(name)

    outputs = tuple(map(merged, body.outputs))
    return body._replace(nodes=nodes, outputs=outputs)


class _Guards:
    def __init__(self, body: Body) -> None:
        self._body = body
        self.of_node: dict[str, Guards] = {}
        for node in body.nodes.values():
            inputs = [self.of(edge) for edge in node.inputs]
            if node.op != "Merge":
                guards = _ALWAYS.union(*inputs, *(self.of_node[wait] for wait in node.waits))
            else:
                guards = _ALWAYS if node.attrs.get("final") else inputs[0].intersection(*inputs)
            self.of_node[node.name] = guards

    def predicate(self, switch: RawNode) -> Edge:
        edge = switch.inputs[1]
        while (node := self._body.nodes[edge.node]).op == "Identity" and not node.waits:
            edge = node.inputs[0]
        return edge

    def of(self, edge: Edge) -> Guards:
        guards = self.of_node[edge.node]
        node = self._body.nodes[edge.node]
        return guards | {(self.predicate(node), edge.slot)} if node.op == "Switch" else guards


class _Rewriter:
    def __init__(self, body: Body, define: Define) -> None:
        self._body = body
        self._define = define
        self._guards = _Guards(body)
        self._rank = {name: rank for rank, name in enumerate(body.nodes)}
        used = {*body.outputs, *(edge for node in body.nodes.values() for edge in node.inputs)}
        self._indexed = {edge.node for edge in used if edge.slot == 1}

    def rewrite(self, runs_once: Callable[[RawNode], bool]) -> Body:
        """Merges whose branches share a node that `runs_once` become one If."""
        nodes = dict(self._body.nodes)
        groups: dict[str, list[RawNode]] = {}  # By the name of each member.
        first_user: dict[tuple[Edge, str], str] = {}
        predicates: dict[str, Edge] = {}
        for merge in self._body.nodes.values():
            if merge.op != "Merge" or self._guards.of_node[merge.name]:
                continue
            if (predicate := self._deciding_predicate(merge)) is None:
                nodes |= {node.name: node for node in self._passing_on(merge)}
                continue
            predicates[merge.name], groups[merge.name] = predicate, [merge]
            for node in filter(runs_once, self._guarded_nodes([merge])):
                group = groups[first_user.setdefault((predicate, node.name), merge.name)]
                if group is not (joining := groups[merge.name]):
                    group += joining
                    groups |= {member.name: group for member in joining}
        for name, group in groups.items():
            if group[0].name == name:
                nodes |= {node.name: node for node in self._conditional(predicates[name], group)}
        return self._body.with_nodes(nodes.values())

    def _deciding_predicate(self, merge: RawNode) -> Edge | None:
        """The first one that is itself always live. None if the first input always is."""
        if not self._guards.of(merge.inputs[0]):
            return None
        guards = {predicate for edge in merge.inputs for predicate, _ in self._guards.of(edge)}
        free = [predicate for predicate in guards if not self._guards.of(predicate)]
        return min(free, key=lambda edge: (self._rank[edge.node], edge.slot))

    def _is_guarded(self, name: str) -> bool:
        return bool(self._guards.of_node[name]) or self._body.nodes[name].op == "Switch"

    def _guarded_nodes(self, merges: Sequence[RawNode]) -> list[RawNode]:
        """The merges, and the nodes between them and their Switches, in order."""
        found = {merge.name for merge in merges}
        pending = list(merges)
        for node in pending:
            for name in node.producers():
                if name not in found and self._is_guarded(name):
                    found.add(name)
                    pending.append(self._body.nodes[name])
        return sorted(pending, key=lambda node: self._rank[node.name])

    def _conditional(self, predicate: Edge, merges: list[RawNode]) -> Iterator[RawNode]:
        """The If node, and a stand-in for each Merge."""
        name = f"{merges[0].name}#if"
        members = self._guarded_nodes(merges)
        inside = {node.name for node in members}
        captured = dict.fromkeys(e for n in members for e in n.inputs if e.node not in inside)
        waits = dict.fromkeys(w for node in members for w in node.waits if w not in inside)
        feeds = [(edge, TensorSpec(self._body.dtype(edge))) for edge in captured]
        results = [Edge(m.name, slot) for m in merges for slot in range(len(self._dtypes(m)))]
        attrs: dict[str, object] = {
            "Tcond": BOOL,
            "Tin": tuple(spec.dtype for _, spec in feeds),
            "Tout": tuple(dtype for merge in merges for dtype in self._dtypes(merge)),
        }
        for value, label in enumerate(("else", "then")):
            nodes = self._assuming(predicate, value, members, {merge.name for merge in merges})
            source = Source({node.name: node for node in nodes})
            attrs[f"{label}_branch"] = self._define(source.cut(f"{name}/{label}", feeds, results))
        yield RawNode(name, "If", (predicate, *captured), attrs, tuple(waits))
        slots = iter(range(len(results)))
        for merge in merges:
            dtypes = self._dtypes(merge)
            edges = tuple(Edge(name, next(slots)) for _ in dtypes)
            yield RawNode(merge.name, "IdentityN", edges, {"T": dtypes})

    def _dtypes(self, merge: RawNode) -> tuple[object, ...]:
        return (merge.attrs["T"], INT32) if merge.name in self._indexed else (merge.attrs["T"],)

    def _assuming(
        self, predicate: Edge, value: int, members: list[RawNode], results: set[str]
    ) -> Iterator[RawNode]:
        """The members that can be live when the predicate has this value."""
        inside = {node.name for node in members}
        dead: set[Edge | str] = set()  # Nodes, and single outputs of Switches.
        for node in members:
            is_live = [edge not in dead and edge.node not in dead for edge in node.inputs]
            waits = tuple(wait for wait in node.waits if wait in inside and wait not in dead)
            alive = node._replace(waits=waits)
            if node.op == "Merge" and any(is_live):
                yield _narrowed(alive, is_live, node.name in results)
            elif node.name in results:
                yield from self._failing(node)
            elif not all(is_live) or not dead.isdisjoint(node.waits):
                dead.add(node.name)
            elif node.op == "Switch" and self._guards.predicate(node) == predicate:
                dead.add(Edge(node.name, 1 - value))
                both = (node.inputs[0],) * 2
                yield alive._replace(
                    op="IdentityN", inputs=both, attrs={"T": (node.attrs["T"],) * 2}
                )
            else:
                yield alive

    def _passing_on(self, merge: RawNode) -> Iterator[RawNode]:
        index = merge.attrs.get("positions", (0,))[0]
        yield (number := constant(f"{merge.name}#index", index, INT32))
        inputs = (merge.inputs[0], Edge(number.name))
        waits = tuple(wait for wait in merge.waits if not self._is_guarded(wait))
        yield RawNode(merge.name, "IdentityN", inputs, {"T": (merge.attrs["T"], INT32)}, waits)

    def _failing(self, merge: RawNode) -> Iterator[RawNode]:
        yield (never := constant(f"{merge.name}#never", False))
        text = f"{merge.name.partition('#')[0]} has no value: it is in a branch that was not taken"
        yield (message := constant(f"{merge.name}#message", text))
        inputs = (Edge(never.name), Edge(message.name))
        yield (check := RawNode(f"{merge.name}#check", "Assert", inputs, {"T": (STRING,)}))
        attrs = {"dtype": merge.attrs["T"]}
        yield (unset := RawNode(f"{merge.name}#unset", "Placeholder", (), attrs, (check.name,)))
        yield from self._passing_on(merge._replace(inputs=(Edge(unset.name),), waits=()))


def _narrowed(merge: RawNode, is_live: list[bool], is_result: bool) -> RawNode:
    """A Merge of the live inputs that remembers their `positions`. A `final` one is never dead."""
    positions = merge.attrs.get("positions", range(len(is_live)))
    kept = [i for i, live in enumerate(is_live) if live]
    attrs = {**merge.attrs, "positions": tuple(positions[i] for i in kept), "final": is_result}
    return merge._replace(inputs=tuple(merge.inputs[i] for i in kept), attrs=attrs)
