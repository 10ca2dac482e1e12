"""Keeps constants and variables in a device's memory, and copies results out of it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from repertory.executors.replacing import unused_name
from repertory.executors.xla.devices import jax_device
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.op import OPS, Op, register
from repertory.graph.running import BuildContext, RunContext
from repertory.graph.tensors import Array, ResourceHandle
from repertory.graph.variables import Resident
from repertory.kernels.variables import AssignVariable, ReadVariable

COMPILED = ("_Xla", "_XlaLoop")

_copies: dict[tuple[int, Any], Array] = {}


def on_device(array: Array, device: Any) -> Array:
    """The device's one copy of an array that never changes. It goes when the array does."""
    key = (id(array), device)
    if (copy := _copies.get(key)) is None:
        with jax.enable_x64(True):
            # On the CPU JAX may borrow what it is given, and so would keep the array alive.
            copy = _copies[key] = jax.device_put(np.array(array), device)
        weakref.finalize(array, _copies.pop, key, None)
    return copy


@register("_ToHost", "input: T -> output: T")
class ToHost(Op):
    fresh = True
    foldable = False
    portable = False

    def prepare(self, context: BuildContext) -> Callable[[Array], Array]:
        return np.array


@register("_ReadOnDevice", "resource: resource -> value: dtype")
class ReadOnDevice(ReadVariable):
    def prepare(self, context: BuildContext) -> Callable[..., Array]:
        device = jax_device(context.device)

        def read(run: RunContext, handle: ResourceHandle) -> Array:
            value = run.variables.get(handle.key)
            if type(value) is Resident and value.buffer.device == device:
                return value.buffer
            return on_device(self.read(run, handle), device)

        return read


@register("_AssignOnDevice", "resource: resource, value: dtype ->")
class AssignOnDevice(AssignVariable):
    def prepare(self, context: BuildContext) -> Callable[..., None]:
        return lambda run, handle, value: run.write(handle, Resident(value))


def connect(graph: Graph) -> Graph:
    """Compiled nodes give device buffers. Copy out only those that NumPy or the caller needs."""
    compiled = {node.name for node in graph.body if node.kind in COMPILED}
    on_host = {e.node for node in graph.body if node.name not in compiled for e in node.inputs}
    on_host.update(edge.node for edge in graph.outputs)
    nodes: list[Node] = []
    copies: dict[Edge, Edge] = {}

    def to_host(edge: Edge) -> Edge:
        if edge.node in compiled and edge not in copies:
            name, spec = unused_name(f"{edge.node}/host{edge.slot}", graph), graph.spec(edge)
            nodes.append(Node(name, OPS["_ToHost"].bind({"T": spec.dtype}), (edge,), (spec,)))
            copies[edge] = Edge(name)
        return copies.get(edge, edge)

    for node in graph.nodes:
        if node.kind == "ReadVariableOp" and node.name not in on_host:
            node = node._replace(op=OPS["_ReadOnDevice"].bind(node.attrs))
        elif node.kind == "AssignVariableOp" and node.inputs[1].node in compiled:
            node = node._replace(op=OPS["_AssignOnDevice"].bind(node.attrs))
        elif node.name not in compiled:
            node = node._replace(inputs=tuple(map(to_host, node.inputs)))
        nodes.append(node)
    outputs = tuple(map(to_host, graph.outputs))
    return Graph(graph.name, tuple(nodes), outputs, graph.control_outputs)
