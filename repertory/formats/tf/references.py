"""Rewrites TensorFlow 1's reference variables as resource variables."""

from __future__ import annotations

from repertory.formats.tf.body import Body, RawNode
from repertory.graph.graph import Edge
from repertory.graph.op import OPS
from repertory.graph.tensors import RESOURCE, DType

_VARIABLES = frozenset({"Variable", "VariableV2"})
_TABLES = frozenset({"HashTable", "MutableHashTable", "MutableHashTableOfTensors"})
_FORWARDING = {
    f"Ref{op}": op for op in ("Identity", "Switch", "Merge", "Enter", "Exit", "NextIteration")
}
_RESOURCE_FORMS = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
}


def rewrite_references(body: Body) -> Body:
    """A reference becomes a handle, which each consumer reads just before it runs."""
    if not body.has(_VARIABLES | _TABLES | _FORWARDING.keys()):
        return body
    rewriter = _Rewriter(body)
    for node in body.nodes.values():
        rewriter.add(node)
    outputs = [rewriter.read(edge, f"output#{i}", ()) for i, edge in enumerate(body.outputs)]
    return body._replace(outputs=tuple(outputs)).with_nodes(rewriter.nodes)


class _Rewriter:
    def __init__(self, body: Body) -> None:
        self.nodes: list[RawNode] = []
        self._references: dict[Edge, DType | None] = {}  # None is for a table.
        self._awaited = {wait for node in body.nodes.values() for wait in node.waits}

    def add(self, node: RawNode) -> None:
        first = node.inputs[0] if node.inputs else None
        if node.op in _VARIABLES:
            self._references[Edge(node.name)] = node.attrs["dtype"]
            self.nodes.append(node._replace(op="VarHandleOp"))
        elif node.op in _TABLES:
            self._references[Edge(node.name)] = None
            self.nodes.append(node)
        elif first in self._references and self._keeps_reference(node):
            self._forward(node, _FORWARDING.get(node.op, node.op))
        elif first in self._references and (op := _resource_form(node.op)):
            self._update(node, op)
        elif node.op in _FORWARDING:  # What it would have passed on has been fed.
            self.nodes.append(node._replace(op=_FORWARDING[node.op]))
        else:
            self.nodes.append(node._replace(inputs=self._read_inputs(node, set())))

    def _keeps_reference(self, node: RawNode) -> bool:
        """A variable's snapshot shares its buffer, so whoever uses that sees later updates."""
        if node.op == "Identity":
            return not node.waits and node.name not in self._awaited
        if node.op == "Enter":
            return bool(node.attrs.get("is_constant"))
        return node.op in _FORWARDING or node.op == "Switch"

    def _forward(self, node: RawNode, op: str) -> None:
        inputs = self._read_inputs(node, {0}) if op == "Switch" else node.inputs
        for slot in range(2 if op == "Switch" else 1):
            self._references[Edge(node.name, slot)] = self._references[node.inputs[0]]
        self.nodes.append(node._replace(op=op, inputs=inputs, attrs={**node.attrs, "T": RESOURCE}))

    def _update(self, node: RawNode, op: str) -> None:
        signature = OPS[op].signature
        handles = {i for i, arg in enumerate(signature.inputs) if arg.dtype == RESOURCE}
        dtype = self._references[node.inputs[0]]
        attrs = {"dtype": dtype, "validate_shape": True, **node.attrs}
        update = RawNode(node.name, op, self._read_inputs(node, handles), attrs, node.waits)
        if signature.outputs:
            self.nodes.append(update)
            return
        self.nodes.append(update := update._replace(name=f"{node.name}#update"))
        self._forward(RawNode(node.name, "", node.inputs[:1], {}, (update.name,)), "Identity")

    def _read_inputs(self, node: RawNode, handles: set[int]) -> tuple[Edge, ...]:
        return tuple(
            edge if i in handles else self.read(edge, f"{node.name}#read{i}", node.waits)
            for i, edge in enumerate(node.inputs)
        )

    def read(self, edge: Edge, name: str, waits: tuple[str, ...]) -> Edge:
        if (dtype := self._references.get(edge)) is None:
            return edge
        self.nodes.append(RawNode(name, "ReadVariableOp", (edge,), {"dtype": dtype}, waits))
        return Edge(name)


def _resource_form(op: str) -> str | None:
    is_update = op.startswith(("Scatter", "Apply", "SparseApply", "StridedSliceAssign"))
    form = _RESOURCE_FORMS.get(op) or (f"Resource{op}" if is_update else None)
    return form if form in OPS else None
