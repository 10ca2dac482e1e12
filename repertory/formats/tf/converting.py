"""Writes rewritten bodies as FunctionDefs.

Handles are followed through calls, branches and loops here, once, and are not passed at run time.
Where a function reads a resource that nothing writes, it gets the value as a constant.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

from repertory.errors import Error, InvalidArgumentError, ResourceExhaustedError, UnimplementedError
from repertory.formats.tf.body import ARGUMENT, CALLS, Body, RawNode, constant
from repertory.formats.tf.custom_gradients import with_rule
from repertory.formats.tf.functions import BRANCHING, Functions
from repertory.formats.tf.resources import Resource, Resources, is_handle
from repertory.graph.attrs import FunctionRef
from repertory.graph.function_def import FunctionDef, NodeDef
from repertory.graph.graph import Edge, functions_in, map_functions
from repertory.graph.instantiate import instantiate
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import Linker
from repertory.graph.op import OPS
from repertory.graph.signature import ArgDef, Signature
from repertory.graph.tensors import INT32, DType
from repertory.graph.value import Value
from repertory.mailbox.breathing import breathe

MAX_NODES = 5_000_000
"""A function is written once for each set of resources that it is called with."""

Held = tuple[Resource | None, ...]
"""For each of some tensors, the resource that it is known to be the handle of."""


class Converted(NamedTuple):
    """A function without the arguments and results that are known handles."""

    ref: FunctionRef
    results: Held
    resources: set[Resource]


class Converter:
    """Resources in `mutable` stay variables. `needs_handles` collects those that have to."""

    def __init__(
        self, functions: Functions, resources: Resources, mutable: Container[Resource] | None
    ) -> None:
        """With None for `mutable`, all are, and each is named by its cell."""
        self.functions = functions
        self.resources = resources
        self.mutable = mutable
        self.library = FunctionLibrary()
        self.needs_handles: set[Resource] = set()
        self._converted: dict[tuple[FunctionRef, Held, tuple[int, ...] | None], Converted] = {}
        self._names: dict[str, int] = {}
        self._node_count = 0

    def entry(self, body: Body, held: Held | None = None) -> Converted:
        """Convert a part of the top-level graph."""
        writer = _Writer(self, body, held or (None,) * len(body.arguments), "")
        return self._write(writer, self._unique(body.name), ())

    def function(self, ref: FunctionRef, held: Held, dropped: tuple[int, ...] | None) -> Converted:
        """`dropped` has the results to leave out. None leaves out all that are known handles."""
        key = (ref, held, dropped)
        if key not in self._converted:
            body = self.functions.body(ref)
            if len(held) != len(body.arguments):
                raise InvalidArgumentError(
                    f"Function {ref.name} takes {len(body.arguments)} inputs, not {len(held)}"
                )
            name = self._unique(ref.name)
            # A recursive call finds this entry, and shares the set that is about to be filled.
            writer = _Writer(self, body, held, ref.name)
            self._converted[key] = Converted(
                FunctionRef(name), (None,) * len(body.outputs), writer.resources
            )
            self._converted[key] = self._write(writer, name, dropped)
        return self._converted[key]

    def _write(self, writer: _Writer, name: str, dropped: tuple[int, ...] | None) -> Converted:
        self._node_count += len(writer.body.nodes)
        if self._node_count > MAX_NODES:
            raise ResourceExhaustedError(f"The model comes to more than {MAX_NODES} nodes")
        definition, results = writer.write(name, dropped)
        self.library.add(definition)
        return Converted(FunctionRef(name), results, writer.resources)

    def _unique(self, name: str) -> str:
        name = name.partition("@")[0]
        count = self._names[name] = self._names.get(name, name in OPS) + 1
        return name if count == 1 else f"{name}@{count}"


class _Writer:
    """Nodes are written in an order that honours their control inputs, which then can go."""

    def __init__(self, converter: Converter, body: Body, held: Held, scope: str) -> None:
        self.body = body
        self.resources: set[Resource] = set()
        self._converter = converter
        self._scope = scope
        self._nodes: dict[str, NodeDef] = {}
        self._tensors: dict[Edge, str] = {}
        self._held: dict[Edge, Resource] = {}
        self._stand_ins: dict[tuple[Resource, str], str] = {}
        self._arguments: list[ArgDef] = []
        for name, resource in zip(body.arguments, held, strict=True):
            if resource is None:
                attrs = body.nodes[name].attrs
                self._arguments.append(ArgDef(name, attrs["T"], shape=attrs["shape"]))
                self._tensors[Edge(name)] = name
            else:
                self._held[Edge(name)] = resource

    def write(self, name: str, dropped: tuple[int, ...] | None) -> tuple[FunctionDef, Held]:
        for node in self.body.nodes.values():
            try:
                self._visit(node)
            except Error as error:
                raise error.within(f"node {node.name!r} ({node.op}) of {name!r}") from None
        outputs = self.body.outputs
        results = tuple(
            self._held.get(edge) if dropped is None or position in dropped else None
            for position, edge in enumerate(outputs)
        )
        kept = _without_known(outputs, results)
        ret = {f"y{position}": self._tensor(edge) for position, edge in enumerate(kept)}
        declared = [ArgDef(y, self.body.dtype(edge)) for y, edge in zip(ret, kept, strict=True)]
        signature = Signature(tuple(self._arguments), tuple(declared))
        return FunctionDef(name, signature, self._nodes.values(), ret), results

    def _visit(self, node: RawNode) -> None:
        breathe()
        op = node.op
        if op in ("Identity", "IdentityN"):
            for slot, edge in enumerate(node.inputs):
                if edge in self._held:
                    self._held[Edge(node.name, slot)] = self._held[edge]
                else:
                    self._tensors[Edge(node.name, slot)] = self._tensor(edge)
        elif op in (ARGUMENT, "NoOp"):
            return
        elif op in CALLS:
            self._call(node)
        elif op in BRANCHING:
            self._branch(node)
        elif op in ("While", "StatelessWhile"):
            self._loop(node)
        elif op == "_CustomGradient":
            node = with_rule(node, functools.partial(_call_in_trace, self._converter.functions))
            self._add(node, [self._tensor(edge) for edge in node.inputs])
        elif is_handle(op):
            self._held[Edge(node.name)] = self._converter.resources.named_by(node, self._scope)
        elif not self._read_constant(node):
            if any(functions_in(node.attrs)):
                node = node._replace(attrs=map_functions(node.attrs, self._plain_function))
            self._add(node, [self._tensor(edge) for edge in node.inputs])

    def _add(self, node: RawNode, inputs: Sequence[str], slots: Sequence[int] | None = None) -> str:
        """Return the name of the first output. `slots` says which the outputs used to be."""
        self._nodes[node.name] = NodeDef(node.name, node.op, tuple(inputs), node.attrs)
        outputs = OPS[node.op].signature.outputs
        if len(outputs) == 1 and not outputs[0].is_list:
            names = [f"{node.name}:{outputs[0].name}"]
        else:
            names = [f"{node.name}:{arg.name}:{index}" for arg, index, _ in node.outputs()]
        for slot, name in zip(range(len(names)) if slots is None else slots, names, strict=True):
            self._tensors[Edge(node.name, slot)] = name
        return names[0] if names else ""

    def _tensor(self, edge: Edge) -> str:
        if (name := self._tensors.get(edge)) is not None:
            return name
        if edge not in self._held:
            raise InvalidArgumentError(f"Node {edge.node!r} has no output {edge.slot}")
        return self._handle(self._held[edge])

    def _handle(self, resource: Resource) -> str:
        converter = self._converter
        converter.needs_handles.add(resource)
        self.resources.add(resource)
        if (resource, "handle") not in self._stand_ins:
            is_owned = converter.mutable is None or resource.is_initialized
            key = resource.cell.key if is_owned else converter.resources.unowned_key(resource)
            node = resource.node._replace(
                name=f"{resource.node.name}#handle{len(self._nodes)}",
                attrs={**resource.node.attrs, "shared_name": key},
            )
            self._stand_ins[resource, "handle"] = self._add(node, ())
        return self._stand_ins[resource, "handle"]

    def _constant(self, name: str, value: Any, dtype: DType | None = None) -> str:
        return self._add(constant(f"{name}#{len(self._nodes)}", value, dtype), ())

    def _value(self, resource: Resource) -> str:
        if (resource, "value") not in self._stand_ins:
            value = self._constant(resource.node.name, resource.cell.value)
            self._stand_ins[resource, "value"] = value
        return self._stand_ins[resource, "value"]

    def _read_constant(self, node: RawNode) -> bool:
        """If this node only reads a resource that never changes, write it without the handle."""
        if (handle := next(filter(self._held.__contains__, node.inputs), None)) is None:
            return False
        resource, mutable = self._held[handle], self._converter.mutable
        if mutable is None or resource in mutable or not resource.is_initialized:
            return False
        if resource.node.op != "VarHandleOp":
            return self._read_table(node, resource)
        if node.op not in _READERS:
            return False
        self.resources.add(resource)
        dtype = resource.cell.value.dtype
        if node.attrs.get("dtype", dtype) != dtype:
            raise InvalidArgumentError(f"Variable {resource.node.name!r} holds {dtype}")
        attrs = {**node.attrs, "T": dtype, "Tparams": dtype, "Taxis": INT32}
        if node.op == "VarIsInitializedOp":
            self._tensors[Edge(node.name)] = self._constant(node.name, True)
        elif node.op == "ReadVariableOp":
            self._tensors[Edge(node.name)] = self._value(resource)
        else:
            inputs = [self._value(resource), *map(self._tensor, node.inputs[1:])]
            if node.op == "ResourceGather":
                inputs.append(self._constant(node.name, attrs.get("batch_dims", 0), INT32))
            self._add(node._replace(op=_READERS[node.op], attrs=attrs), inputs)
        return True

    def _read_table(self, node: RawNode, resource: Resource) -> bool:
        from repertory.kernels.tables import frozen_op

        if (op := frozen_op(node.op)) is None:
            return False
        self.resources.add(resource)
        attrs = {**node.attrs, "table": resource.cell.value}
        inputs = [self._tensor(edge) for edge in node.inputs if edge not in self._held]
        self._add(node._replace(op=op, attrs=attrs), inputs)
        return True

    def _callee(self, ref: FunctionRef, held: Held, dropped: tuple[int, ...] | None) -> Converted:
        converted = self._converter.function(ref, held, dropped)
        self.resources |= converted.resources
        return converted

    def _plain_function(self, ref: FunctionRef) -> FunctionRef:
        return self._callee(
            ref, (None,) * len(self._converter.functions.body(ref).arguments), ()
        ).ref

    def _known(self, edges: Sequence[Edge]) -> Held:
        return tuple([self._held.get(edge) for edge in edges])

    def _add_holder(
        self, node: RawNode, inputs: Sequence[Edge], results: Held, attrs: Mapping[str, Any]
    ) -> None:
        """Add a call, a branch or a loop, of whose results some are known handles."""
        for slot, resource in enumerate(results):
            if resource is not None:
                self._held[Edge(node.name, slot)] = resource
        slots = _without_known(range(len(results)), results)
        self._add(node._replace(attrs=attrs), [self._tensor(edge) for edge in inputs], slots)

    def _call(self, node: RawNode) -> None:
        held = self._known(node.inputs)
        callee = self._callee(node.attrs["f"], held, None)
        attrs = {
            "f": callee.ref,
            "Tin": _without_known(node.attrs["Tin"], held),
            "Tout": _without_known(node.attrs["Tout"], callee.results),
        }
        self._add_holder(node, _without_known(node.inputs, held), callee.results, attrs)

    def _branch(self, node: RawNode) -> None:
        selector, *operands = node.inputs
        held = self._known(operands)
        attrs = map_functions(node.attrs, lambda ref: self._callee(ref, held, ()).ref)
        attrs["Tin"] = _without_known(attrs["Tin"], held)
        attrs.pop("output_shapes", None)
        inputs = [selector, *_without_known(operands, held)]
        self._add_holder(node, inputs, (None,) * len(attrs["Tout"]), attrs)

    def _loop(self, node: RawNode) -> None:
        body = self._converter.functions.body(node.attrs["body"])
        if not len(body.arguments) == len(body.outputs) == len(node.inputs):
            raise InvalidArgumentError("The loop's body does not take and return its state")
        held = tuple(
            resource if resource and body.origin(result) == Edge(argument) else None
            for resource, argument, result in zip(
                self._known(node.inputs), body.arguments, body.outputs, strict=True
            )
        )
        dropped = tuple(position for position, resource in enumerate(held) if resource)
        attrs = {
            "T": _without_known(node.attrs["T"], held),
            "cond": self._callee(node.attrs["cond"], held, ()).ref,
            "body": self._callee(node.attrs["body"], held, dropped).ref,
        }
        self._add_holder(node, _without_known(node.inputs, held), held, attrs)


_READERS = {
    "ReadVariableOp": "Identity",
    "ResourceGather": "GatherV2",
    "ResourceGatherNd": "GatherNd",
    "VariableShape": "Shape",
    "VarIsInitializedOp": "Const",
}


def _call_in_trace(functions: Functions, name: str, args: list[Value]) -> list[Value]:
    """Add the body of a function that uses no resources to the graph that `args` are in."""
    ref, builder = FunctionRef(name), args[0].builder
    if lacks := functions.unsupported(functions.body(ref).nodes.values()):
        raise UnimplementedError(f"{name} needs unsupported ops: {', '.join(sorted(lacks))}")
    converter = Converter(functions, Resources(), ())
    graph = instantiate(converter.library, converter.function(ref, (None,) * len(args), ()).ref)
    linked = Linker(converter.library).link(graph, lower=False)
    return Linker(builder.library).inline(builder, linked, args)


def _without_known(items: Sequence[Any], held: Held) -> tuple[Any, ...]:
    return tuple([item for item, resource in zip(items, held, strict=True) if resource is None])
