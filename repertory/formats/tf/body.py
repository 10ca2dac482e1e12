"""A file's graph while it is being rewritten: it may hold ops, and cycles, that ours cannot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import Attrs, Required
from repertory.graph.graph import Edge
from repertory.graph.op import OPS
from repertory.graph.signature import ArgDef, Signature, parse_signature
from repertory.graph.tensors import FLOAT32, Array, DType, TensorSpec, as_tensor, frozen
from repertory.mailbox.breathing import breathe

MAX_TENSORS = 100_000
ARGUMENT = "_Arg"
CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})

# The outputs of the ops that loading deals with itself.
_OWN_OUTPUTS = {
    "Switch RefSwitch": "output_false: T, output_true: T",
    "Merge RefMerge": "output: T, value_index: int32",
    "Enter RefEnter Exit RefExit NextIteration RefNextIteration": "output: T",
    "_SwitchN": "outputs: num_outs*T",
    "LoopCond": "output: bool",
    "RestoreV2": "tensors: *dtypes",
    "TensorArrayV3": "handle: resource, flow: float",
    "TensorArrayConcatV3": "value: dtype, lengths: int64",
}
_OWN_SIGNATURES = {
    name: parse_signature(f"-> {outputs}", {})
    for names, outputs in _OWN_OUTPUTS.items()
    for name in names.split()
}


class CycleError(InvalidArgumentError):
    pass


class RawNode(NamedTuple):
    """Names that we make up contain `#`, which TensorFlow's never do."""

    name: str
    op: str
    inputs: tuple[Edge, ...] = ()
    attrs: Attrs = {}
    waits: tuple[str, ...] = ()

    def producers(self) -> list[str]:
        return [*(edge.node for edge in self.inputs), *self.waits]

    def outputs(self) -> list[tuple[ArgDef, int, DType]]:
        """For each slot, its named output, its place in that, and its dtype."""
        if (signature := signature_of(self.op)) is None:
            return []
        attrs = self._attrs_with_defaults(signature)
        return [
            (arg, index, dtype)
            for arg in signature.outputs
            for index, dtype in enumerate(arg.dtypes(attrs))
        ]

    def input_dtype(self, edge: Edge) -> DType | None:
        if self.op not in OPS or edge not in self.inputs:
            return None
        signature = OPS[self.op].signature
        attrs = self._attrs_with_defaults(signature)
        return [d for arg in signature.inputs for d in arg.dtypes(attrs)][self.inputs.index(edge)]

    def _attrs_with_defaults(self, signature: Signature) -> Attrs:
        attrs = {a.name: a.default for a in signature.attrs if a.default is not Required}
        attrs.update(self.attrs)
        for arg in signature.outputs:
            if (name := arg.type_attr or arg.type_list_attr) and name not in attrs:
                raise InvalidArgumentError(f"Node {self.name!r} ({self.op}) lacks the attr {name}")
        for arg in signature.inputs + signature.outputs:
            if arg.number_attr and attrs.get(arg.number_attr, 0) > MAX_TENSORS:
                raise InvalidArgumentError(f"Node {self.name!r} has over {MAX_TENSORS} tensors")
        return attrs


def parse_edge(text: str) -> Edge:
    """`node` or `node:1`."""
    name, colon, slot = text.rpartition(":")
    return Edge(name, int(slot)) if colon and slot.isdecimal() and len(slot) < 10 else Edge(text)


def signature_of(op: str) -> Signature | None:
    return _OWN_SIGNATURES.get(op) or (OPS[op].signature if op in OPS else None)


def constant(name: str, value: Any, dtype: DType | None = None, waits: Any = ()) -> RawNode:
    array = frozen(as_tensor(value, dtype))
    return RawNode(name, "Const", (), {"value": array, "dtype": array.dtype}, tuple(waits))


class Body(NamedTuple):
    """`nodes` has the arguments too. It is in order, but for the edges that close a loop.

    `targets` run for their effects.
    """

    name: str
    arguments: tuple[str, ...]
    nodes: dict[str, RawNode]
    outputs: tuple[Edge, ...]
    targets: tuple[str, ...] = ()

    def with_nodes(self, nodes: Iterable[RawNode]) -> Body:
        """Put these nodes in order, and drop those that are not needed."""
        by_name = {node.name: node for node in nodes}
        roots = [*self.arguments, *(edge.node for edge in self.outputs), *self.targets]
        return self._replace(nodes=Source(by_name).closure(roots, {}))

    def has(self, ops: Iterable[str]) -> bool:
        return not {node.op for node in self.nodes.values()}.isdisjoint(ops)

    def origin(self, edge: Edge) -> Edge:
        """Look through the nodes that only pass a value on."""
        while (node := self.nodes[edge.node]).op in ("Identity", "IdentityN"):
            edge = node.inputs[edge.slot]
        return edge

    def constant(self, edge: Edge) -> Array | None:
        node = self.nodes[self.origin(edge).node]
        return node.attrs["value"] if node.op == "Const" else None

    def dtype(self, edge: Edge) -> DType:
        """For an unsupported op this is a guess, but then nothing will run."""
        outputs = self.nodes[edge.node].outputs()
        return outputs[edge.slot][2] if edge.slot < len(outputs) else FLOAT32


class Source:
    """Nodes to cut bodies from. A body keeps their order, where dependencies allow."""

    def __init__(self, nodes: Mapping[str, RawNode]) -> None:
        self._nodes = nodes
        self._rank = {name: rank for rank, name in enumerate(nodes)}

    def cut(
        self,
        name: str,
        feeds: Sequence[tuple[Edge, TensorSpec]],
        outputs: Iterable[Edge],
        targets: Iterable[str] = (),
        aliases: Mapping[Edge, Edge] | None = None,
    ) -> Body:
        """What `outputs` and `targets` need, with an argument in the place of each feed.

        Each key of `aliases` reads as the feed that it maps to.
        """
        arguments = {}
        fed: dict[Edge, Edge] = {}
        for position, (edge, spec) in enumerate(feeds):
            label = f"{edge.node}#{position}"
            while label in self._rank:
                label += "#"
            arguments[label] = RawNode(label, ARGUMENT, (), {"T": spec.dtype, "shape": spec.shape})
            fed[edge] = Edge(label)
        fed |= {alias: fed[edge] for alias, edge in (aliases or {}).items()}
        fed_nodes = {edge.node for edge in fed}
        targets = tuple(target for target in targets if target not in fed_nodes)
        outputs = tuple(outputs)
        roots = [*(edge.node for edge in outputs if edge not in fed), *targets]
        nodes = arguments | self.closure(roots, fed)
        return Body(name, tuple(arguments), nodes, tuple(fed.get(e, e) for e in outputs), targets)

    def closure(self, roots: Iterable[str], fed: Mapping[Edge, Edge]) -> dict[str, RawNode]:
        fed_nodes = {edge.node for edge in fed}
        found: dict[str, RawNode] = {}
        needs: dict[str, list[str]] = {}
        pending = list(roots)
        while pending:
            if (name := pending.pop()) in found:
                continue
            breathe()
            if name not in self._rank:
                raise InvalidArgumentError(f"The graph has no node named {name!r}")
            node = self._nodes[name]
            producers = node.producers()
            if not fed_nodes.isdisjoint(producers):
                waits = tuple([wait for wait in node.waits if wait not in fed_nodes])
                producers = [*(edge.node for edge in node.inputs if edge not in fed), *waits]
                inputs = tuple([fed.get(edge, edge) for edge in node.inputs])
                node = node._replace(inputs=inputs, waits=waits)
            found[name], needs[name] = node, producers
            pending += producers
        for name, node in found.items():
            if node.op in ("Merge", "RefMerge"):  # The edge that closes a loop sets no order.
                needs[name] = [n for n in needs[name] if not found[n].op.endswith("NextIteration")]
        return {name: found[name] for name in self._in_order(needs)}

    def _in_order(self, pending: dict[str, list[str]]) -> Iterator[str]:
        """`pending` has each node's producers."""
        unplaced = pending.keys()
        for root in sorted(pending, key=self._rank.__getitem__):
            breathe()
            if root in pending and unplaced.isdisjoint(pending[root]):  # Most files are in order.
                del pending[root]
                yield root
                continue
            path = {root: iter(pending[root])} if root in pending else {}
            while path:
                name = next(reversed(path))
                for producer in path[name]:
                    if producer in path:
                        raise CycleError(f"Node {producer!r} depends on itself")
                    if producer in pending:
                        path[producer] = iter(pending[producer])
                        break
                else:
                    del path[name], pending[name]
                    yield name
