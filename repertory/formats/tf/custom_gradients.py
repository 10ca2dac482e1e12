"""Keeps the gradients that a model defined with `tf.custom_gradient`.

Such a function ends in an IdentityN of its results and arguments, which names a saved function.
That takes a gradient for each of those tensors, and then what it captured from the forward pass.
It is converted only if somebody takes the gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from repertory.errors import UnimplementedError
from repertory.formats.tf.body import Body, RawNode, parse_edge
from repertory.graph.graph import Edge
from repertory.graph.value import Value

LABEL = "#gradient"
"""An attr of ours, with the name under which an IdentityN's gradient is registered."""

Call = Callable[[str, list[Value]], list[Value]]
"""Adds one of the file's functions to the graph of its arguments."""


def marks(proto: Any) -> dict[str, str]:
    label = next((attr.value.s for attr in proto.attr if attr.key == "_gradient_op_type"), b"")
    return {LABEL: label.decode()} if label.startswith(b"CustomGradient") else {}


class CustomGradients:
    def __init__(self, library: Any, objects: Any) -> None:
        """`objects` is a SavedModel's object graph, which says what each function captured."""
        self._functions = {
            g.registered_op_type: g.gradient_func for g in library.registered_gradients
        }
        self._objects = objects

    def attach(self, body: Body) -> Body:
        """Add the captured tensors to each marked node's inputs. Call this before any pruning."""
        marked = [node for node in body.nodes.values() if LABEL in node.attrs]
        return body._replace(nodes=body.nodes | {n.name: self._attached(n, body) for n in marked})

    def _attached(self, node: RawNode, body: Body) -> RawNode:
        label = node.attrs[LABEL]
        function = self._functions.get(label, "")
        saved = self._objects.concrete_functions.get(function) if self._objects else None
        captured = None if saved is None else self._captured(saved, body)
        attrs = {"T": node.attrs["T"], "label": label, "function": "", "given": ()}
        if saved is not None and captured is not None:
            returned = saved.output_signature
            items = [*returned.list_value.values, *returned.tuple_value.values]
            attrs["function"] = function
            attrs["given"] = tuple(not item.HasField("none_value") for item in items)
            attrs["T"] += tuple(map(body.dtype, captured))
        return node._replace(
            op="_CustomGradient", inputs=(*node.inputs, *(captured or ())), attrs=attrs
        )

    def _captured(self, saved: Any, body: Body) -> list[Edge] | None:
        """None unless all are plain tensors of this body."""
        tensors = [self._objects.nodes[number].captured_tensor for number in saved.bound_inputs]
        edges = [parse_edge(tensor.name) for tensor in tensors]
        is_local = all(tensor.concrete_function == body.name for tensor in tensors)
        if is_local and all(e.node in body.nodes and not body.dtype(e).names for e in edges):
            return edges
        return None


def with_rule(node: RawNode, call: Call) -> RawNode:
    from repertory.kernels.python_call import GradientRule

    name, function, given = node.name, node.attrs["function"], node.attrs["given"]

    def apply(dys: list[Value], ys: list[Value], xs: list[Value]) -> list[Value | None]:
        count = len(given)
        results = call(function, [*dys[:count], *xs[count:]]) if function else []
        if not function or len(results) != sum(given):
            raise UnimplementedError(
                f"Node {name!r} has a custom gradient that was not saved with the model, or that "
                "reads tensors outside its own function. Export the model without it"
            )
        remaining = iter(results)
        return [next(remaining) if has else None for has in given] + [None] * (len(xs) - count)

    attrs = {"T": node.attrs["T"], "label": node.attrs["label"], "rule": GradientRule(apply)}
    return node._replace(attrs=attrs)
