"""Rewrites TensorFlow 1's loops as While nodes.

A loop is a frame of nodes. Values come in by Enter; a variable then goes round through Merge,
Switch, the body and NextIteration, and leaves by Exit.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from repertory.errors import InvalidArgumentError
from repertory.formats.tf.body import Body, RawNode, Source
from repertory.graph.attrs import FunctionRef
from repertory.graph.graph import Edge
from repertory.graph.tensors import TensorSpec

Define = Callable[[Body], FunctionRef]
"""Makes a function of a body, rewriting in turn whatever is nested in it."""


def rewrite_loops(body: Body, define: Define) -> Body:
    """Replace the outermost loops."""
    if not body.has({"Enter"}):
        return body
    inside: dict[str, tuple[bytes, int]] = {}  # The outermost frame of a node's outputs, and depth.
    own_nodes: dict[bytes, list[RawNode]] = defaultdict(list)  # Without those of inner loops.
    outside = []
    for node in body.nodes.values():
        frames = [inside[name] for name in node.producers() if name in inside]
        _check_frames(node, body, inside)
        frame, depth = max(frames, key=lambda found: found[1], default=(b"", 0))
        if node.op == "Enter":
            frame, depth = frame if depth else node.attrs["frame_name"], depth + 1
        if depth == 1:
            own_nodes[frame].append(node)
        if node.op == "Exit" and depth:
            depth -= 1
        if depth:
            inside[node.name] = (frame, depth)
        else:
            outside.append(node)
    source = Source(body.nodes)
    nodes: dict[str, RawNode] = {node.name: node for node in outside}
    for frame, members in own_nodes.items():
        name = frame.decode(errors="replace").replace(":", "_") + "#loop"
        nodes |= {node.name: node for node in _loop(name, members, body, source, define)}
    if stranded := inside.keys() & {*(edge.node for edge in body.outputs), *body.targets}:
        raise InvalidArgumentError(f"{min(stranded)!r} is inside a loop, so it has no one value")
    return body.with_nodes(nodes.values())


def _check_frames(node: RawNode, body: Body, inside: Mapping[str, tuple[bytes, int]]) -> None:
    """The constants that our own rewriting adds belong to no frame."""
    sources = [
        e.node for e in node.inputs if body.nodes[e.node].op not in ("NextIteration", "Const")
    ]
    if len({inside.get(name) for name in sources}) > 1:
        raise InvalidArgumentError(f"Node {node.name!r} has inputs from different frames")


def _loop(
    name: str, members: list[RawNode], body: Body, source: Source, define: Define
) -> Iterator[RawNode]:
    """The While node, and a stand-in for each Exit."""
    by_op: dict[str, list[RawNode]] = defaultdict(list)
    for node in members:
        by_op[node.op].append(node)
    if len(by_op["LoopCond"]) != 1:
        raise InvalidArgumentError(f"Loop {name!r} has {len(by_op['LoopCond'])} conditions")
    (condition,) = by_op["LoopCond"]
    state, initial, following = [], [], []
    for merge in by_op["Merge"]:
        sources = {body.nodes[edge.node].op: body.nodes[edge.node] for edge in merge.inputs}
        if sources.keys() == {"Enter", "NextIteration"}:
            state.append(Edge(merge.name))
            initial.append(sources["Enter"])
            following.append(sources["NextIteration"])
    invariants = [enter for enter in by_op["Enter"] if enter.attrs.get("is_constant")]
    passed_on = [Edge(enter.name) for enter in invariants]
    state += passed_on
    initial += invariants
    slots = {edge: slot for slot, edge in enumerate(state)}
    switches = {
        switch.name: body.origin(switch.inputs[0])
        for switch in by_op["Switch"]
        if body.origin(switch.inputs[1]) == Edge(condition.name)
    }
    exits = {node.name: switches.get(body.origin(node.inputs[0]).node) for node in by_op["Exit"]}
    if not all(edge in slots for edge in (*switches.values(), *exits.values())):
        raise InvalidArgumentError(f"Loop {name!r} switches on, or returns, no variable of its own")
    dtypes = tuple(enter.attrs["T"] for enter in initial)
    feeds = [(edge, TensorSpec(dtype)) for edge, dtype in zip(state, dtypes, strict=True)]
    aliases = {Edge(switch, 1): edge for switch, edge in switches.items()}
    results = [*(node.inputs[0] for node in following), *passed_on]
    effects = [wait for node in following for wait in node.waits]
    attrs = {
        "T": dtypes,
        "cond": define(source.cut(f"{name}/cond", feeds, condition.inputs, condition.waits)),
        "body": define(source.cut(f"{name}/body", feeds, results, effects, aliases)),
    }
    waits = tuple(dict.fromkeys(wait for enter in initial for wait in enter.waits))
    yield RawNode(name, "While", tuple(enter.inputs[0] for enter in initial), attrs, waits)
    for exit_name, edge in exits.items():
        assert edge is not None
        yield RawNode(exit_name, "Identity", (Edge(name, slots[edge]),), {"T": dtypes[slots[edge]]})
