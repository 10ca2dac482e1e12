"""Rewrites TensorArrays as tensor lists.

Each TensorArray op takes a handle and a float, the flow, that only puts the ops in order. We drop
the handle, and let the list itself travel where the flow did.
"""

from __future__ import annotations

from collections.abc import Iterator

from repertory.formats.tf.body import Body, RawNode, constant
from repertory.graph.graph import Edge
from repertory.graph.tensors import INT32, INT64, VARIANT, Shape

_FORWARDING = frozenset({"Identity", "Switch", "Merge", "Enter", "Exit", "NextIteration"})
_WRITES = frozenset({"TensorArrayWriteV3", "TensorArrayScatterV3", "TensorArraySplitV3"})


def rewrite_tensor_arrays(body: Body) -> Body:
    if not body.has({"TensorArrayV3"}):
        return body
    arrays: dict[Edge, RawNode] = {}  # By handle.
    flows: set[Edge] = set()
    nodes: list[RawNode] = []
    for node in body.nodes.values():
        first = node.inputs[0] if node.inputs else None
        passed = [Edge(node.name, slot) for slot in range(2 if node.op == "Switch" else 1)]
        if node.op == "TensorArrayV3":
            arrays[Edge(node.name)] = node
            flows.add(Edge(node.name, 1))
            nodes += _create(node)
        elif node.op in _FORWARDING and not flows.isdisjoint(node.inputs):
            flows.update(passed)
            nodes.append(node._replace(attrs={**node.attrs, "T": VARIANT}))
        elif first in arrays and node.op in _FORWARDING:
            arrays |= dict.fromkeys(passed, arrays[first])
            nodes.append(node._replace(attrs={**node.attrs, "T": INT32}))
        elif first in arrays:
            flows.update(passed if node.op in _WRITES else ())
            nodes += _operate(node, arrays[first])
        else:
            nodes.append(node)
    return body.with_nodes(nodes)


def _shape_constant(name: str, shape: Shape) -> RawNode:
    sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
    return constant(f"{name}#shape", sizes, INT32)


def _create(node: RawNode) -> Iterator[RawNode]:
    """The size stands in for the handle."""
    (size,) = node.inputs
    yield (shape := _shape_constant(node.name, node.attrs.get("element_shape")))
    attrs = {"element_dtype": node.attrs["dtype"], "shape_type": INT32}
    reserve = RawNode(f"{node.name}#list", "TensorListReserve", (Edge(shape.name), size), attrs)
    yield reserve._replace(waits=node.waits)
    yield RawNode(node.name, "IdentityN", (size, Edge(reserve.name)), {"T": (INT32, VARIANT)})


def _operate(node: RawNode, array: RawNode) -> Iterator[RawNode]:
    known = node.attrs.get("element_shape")
    shape = _shape_constant(node.name, array.attrs.get("element_shape") if known is None else known)
    element, flow, operands = Edge(shape.name), node.inputs[-1], node.inputs[1:-1]
    attrs = {"element_dtype": array.attrs["dtype"], "shape_type": INT32}
    match node.op:
        case "TensorArrayWriteV3":
            op, inputs = "TensorListSetItem", (flow, *operands)
            attrs["resize_if_index_out_of_bounds"] = array.attrs.get("dynamic_size", False)
        case "TensorArrayReadV3":
            op, inputs = "TensorListGetItem", (flow, *operands, element)
        case "TensorArrayGatherV3":
            op, inputs = "TensorListGather", (flow, *operands, element)
        case "TensorArrayScatterV3":
            op, inputs = "TensorListScatterIntoExistingList", (flow, *reversed(operands))
        case "TensorArraySizeV3":
            op, inputs = "TensorListLength", (flow,)
        case "TensorArraySplitV3":
            shape = _shape_constant(node.name, None)
            op, inputs = "TensorListSplit", (operands[0], element, operands[1])
        case "TensorArrayConcatV3":
            rest = node.attrs.get("element_shape_except0")
            shape = _shape_constant(node.name, None if rest is None else (None, *rest))
            yield (leading := constant(f"{node.name}#leading", [], INT64))
            op, inputs = "TensorListConcatV2", (flow, element, Edge(leading.name))
        case "TensorArrayCloseV3":
            op, inputs = "NoOp", ()
        case _:
            op, inputs = node.op, node.inputs
    yield shape
    yield RawNode(node.name, op, inputs, attrs, node.waits)
