"""NumPy has no bfloat16. We hold it as float32, and round each op's results as TensorFlow does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from repertory.formats.tf.body import Body, RawNode
from repertory.formats.tf.decoding import Unsupported
from repertory.formats.tf.schema import BFLOAT16
from repertory.graph.graph import Edge
from repertory.graph.op import OPS

NARROW = "#bfloat16"
"""An attr of ours, with the names of a node's type attrs that were bfloat16."""

_SEE_BYTES = frozenset(
    {"Bitcast", "DecodeRaw", "DecodePaddedRaw", "ParseTensor", "SerializeTensor"}
)
_COMPUTE_NOTHING = frozenset({"Const", "Identity", "Placeholder", "ReadVariableOp", "Reshape"})


def marks(proto: Any) -> dict[str, tuple[str, ...]]:
    narrow = tuple(attr.key for attr in proto.attr if attr.value.type == BFLOAT16)
    if narrow and proto.op in _SEE_BYTES:
        raise Unsupported("bfloat16")
    return {NARROW: narrow} if narrow and proto.op not in _COMPUTE_NOTHING else {}


def round_results(body: Body) -> Body:
    if not any(NARROW in node.attrs for node in body.nodes.values()):
        return body
    return body.with_nodes(part for node in body.nodes.values() for part in _rounded(node))


def _rounded(node: RawNode) -> Iterator[RawNode]:
    attrs = dict(node.attrs)
    narrow = attrs.pop(NARROW, ())
    outputs = node.outputs() if narrow and node.op in OPS else []
    slots = [slot for slot, (arg, _, _) in enumerate(outputs) if arg.type_attr in narrow]
    if not slots:
        yield node._replace(attrs=attrs)
        return
    yield (wide := node._replace(name=f"{node.name}#wide", attrs=attrs))
    edges = [Edge(wide.name, slot) for slot in range(len(outputs))]
    for slot in slots:
        yield (rounding := RawNode(f"{node.name}#round{slot}", "_RoundToBfloat16", (edges[slot],)))
        edges[slot] = Edge(rounding.name)
    yield RawNode(node.name, "IdentityN", tuple(edges), {"T": tuple(d for _, _, d in outputs)})
