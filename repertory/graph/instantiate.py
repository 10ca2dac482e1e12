"""Between the two forms of a function: FunctionDef to Graph, and back."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from repertory.errors import Error, InvalidArgumentError
from repertory.graph.attrs import (
    SYMBOLIC_GRADIENT,
    AttrDef,
    Attrs,
    FunctionRef,
    Placeholder,
    substitute,
)
from repertory.graph.builder import Builder, find_op
from repertory.graph.function_def import FunctionDef, NodeDef
from repertory.graph.graph import Edge, Function, Graph, map_functions
from repertory.graph.library import FunctionLibrary
from repertory.graph.op import OPS, OpDef
from repertory.graph.signature import ArgDef, Signature, flat_specs
from repertory.graph.tensors import TensorSpec, as_tensor, describe_dtype, frozen
from repertory.graph.value import Value

__all__ = ["SYMBOLIC_GRADIENT", "add_graph", "instantiate"]

_MAY_HOLD_PLACEHOLDERS = frozenset({Placeholder, FunctionRef, tuple})


def instantiate(library: FunctionLibrary, ref: FunctionRef) -> Graph:
    """Bind a function's attrs and check its body. Only its callees' signatures are read."""
    if ref.name == SYMBOLIC_GRADIENT:
        from repertory.graph.gradient import instantiate_gradient  # It instantiates in turn.

        if ref not in (derived := library.derived):
            derived[ref] = instantiate_gradient(library, ref.attrs)
        return derived[ref]
    function = library[ref.name]
    try:
        return _Instantiation(library, function, ref.attrs).build()
    except Error as error:
        raise error.within(f"function {ref.name!r}") from None


class _Instantiation:
    def __init__(self, library: FunctionLibrary, function: FunctionDef, attrs: Attrs) -> None:
        self._library = library
        self._function = function
        self._attrs = function.signature.bind(attrs)
        self._builder = Builder(library, fold=False)
        self._tensors: dict[str, list[Value]] = {}  # By `arg` or `node:out`.
        self._node_names: dict[str, tuple[str, ...]] = {}  # Where `^name` means other names.

    def build(self) -> Graph:
        function = self._function
        for arg in function.signature.inputs:
            self._add_argument(arg)
        for node in _in_dependency_order(function, set(self._tensors)):
            try:
                self._add_node(node)
            except Error as error:
                raise error.within(f"node {node.name!r} ({node.op})") from None
        names = [arg.name for arg in function.signature.outputs]
        if len(set(names)) != len(names):
            raise InvalidArgumentError(f"Duplicated ret name among {names}")
        outputs = [value for arg in function.signature.outputs for value in self._result(arg)]
        must_run = [name for node in function.control_ret.values() for name in self._waits(node)]
        return self._builder.finish(function.name, outputs, must_run)

    def _add_argument(self, arg: ArgDef) -> None:
        if arg.name in self._tensors:
            raise InvalidArgumentError(f"Duplicated arg name {arg.name!r}")
        values = self._tensors[arg.name] = [
            self._builder.argument(f"{arg.name}_{position}" if arg.is_list else arg.name, spec)
            for position, spec in enumerate(flat_specs([arg], self._attrs))
        ]
        self._node_names[arg.name] = tuple(value.node.name for value in values)

    def _add_node(self, node: NodeDef) -> None:
        attrs = node.attrs
        if not _MAY_HOLD_PLACEHOLDERS.isdisjoint(map(type, attrs.values())):
            attrs = {name: substitute(value, self._attrs) for name, value in attrs.items()}
        if callee := self._library.find(node.op):
            signature = callee.signature
            ref = FunctionRef(node.op, attrs)
            attrs = signature.bind(attrs)
            op = OPS["_Call"].bind(
                {
                    "f": ref,
                    "Tin": tuple(spec.dtype for spec in flat_specs(signature.inputs, attrs)),
                    "Tout": tuple(spec.dtype for spec in flat_specs(signature.outputs, attrs)),
                }
            )
        else:
            definition = find_op(node.op)
            if not node.inputs or node.inputs[0].startswith("^"):
                attrs = self._with_shared_name(definition, node, attrs)
            op = definition.bind(_with_tensor_value(attrs) if node.op == "Const" else attrs)
            signature, attrs = definition.signature, op.attrs
        inputs, waits = self._inputs(node, len(op.input_dtypes))
        builder = self._builder
        builder.waits, builder.device, builder.source = waits, node.device, node.source
        outputs = builder.apply(op, inputs, name=node.name)
        if (given := next(reversed(builder.nodes))) != node.name:
            self._node_names[node.name] = (given,)
        if len(signature.outputs) == 1:
            self._tensors[f"{node.name}:{signature.outputs[0].name}"] = outputs
            return
        remaining = iter(outputs)
        for arg in signature.outputs:
            count = len(arg.dtypes(attrs))
            self._tensors[f"{node.name}:{arg.name}"] = list(itertools.islice(remaining, count))

    def _with_shared_name(self, definition: OpDef, node: NodeDef, attrs: Attrs) -> Attrs:
        """A resource with no name of its own takes its node's."""
        if attrs.get("shared_name") or not hasattr(definition.kind, "shared_name"):
            return attrs
        return {**attrs, "shared_name": f"{self._function.name}/{node.name}"}

    def _inputs(self, node: NodeDef, count: int) -> tuple[list[Value], tuple[str, ...]]:
        values: list[Value] = []
        remaining = iter(node.inputs)
        while len(values) < count:
            text = next(remaining, "^")
            if text.startswith("^"):
                raise InvalidArgumentError(
                    f"Attempt to access beyond input size: {count} inputs are needed, and "
                    f"{len(values)} were given"
                )
            values += self._find(text)
            if len(values) > count:
                raise InvalidArgumentError(f"Input {text!r} is too long for {count} inputs")
        waits: list[str] = []
        for text in remaining:
            if text.startswith("^"):
                waits += self._waits(text[1:])
            elif self._tensors.get(text) != []:
                raise InvalidArgumentError(
                    f"Expected input {text!r} to be a control input, as {count} inputs are needed"
                )
        return values, tuple(dict.fromkeys(waits)) if waits else ()

    def _find(self, text: str) -> list[Value]:
        if text in self._tensors:
            return self._tensors[text]
        whole, _, position = text.rpartition(":")
        values = self._tensors.get(whole, [])
        if position.isdecimal() and int(position) < len(values):
            return [values[int(position)]]
        node = text.partition(":")[0]
        known = [name for name in self._tensors if name.startswith(f"{node}:")]
        hint = f"; that node has {', '.join(known)}" if known else ""
        raise InvalidArgumentError(f"Tensor {text!r} is not found{hint}")

    def _waits(self, name: str) -> tuple[str, ...]:
        if name not in self._node_names and name not in self._builder.nodes:
            raise InvalidArgumentError(f"Control input '^{name}' is not found")
        return self._node_names.get(name, (name,))

    def _result(self, arg: ArgDef) -> list[Value]:
        if arg.name not in self._function.ret:
            raise InvalidArgumentError(f"Return {arg.name} missing")
        values = self._find(self._function.ret[arg.name])
        found, wanted = tuple(value.dtype for value in values), arg.dtypes(self._attrs)
        if found != wanted:
            raise InvalidArgumentError(
                f"Invalid ret types for {arg.name!r}: declared "
                f"{', '.join(map(describe_dtype, wanted))}, but found "
                f"{', '.join(map(describe_dtype, found))}"
            )
        return values


def _with_tensor_value(attrs: Attrs) -> Attrs:
    """A Const that is written by hand may hold Python numbers, which take its dtype."""
    if type(value := attrs.get("value")) not in (bool, int, float, str, bytes, tuple):
        return attrs
    dtype = AttrDef("dtype", "type").check(attrs["dtype"]) if "dtype" in attrs else None
    return {**attrs, "value": frozen(as_tensor(value, dtype))}


def _in_dependency_order(function: FunctionDef, arguments: set[str]) -> Iterator[NodeDef]:
    """Keep the written order, except that a node's inputs move ahead of it."""
    pending: dict[str, NodeDef] = {}
    for node in function.nodes:
        if node.name in pending or node.name in arguments:
            raise InvalidArgumentError(f"Duplicated arg name or node name {node.name!r}")
        pending[node.name] = node
    for root in function.nodes:
        if root.name not in pending:
            continue
        if not root.inputs:
            yield pending.pop(root.name)
            continue
        path = {root.name: iter(root.inputs)}
        while path:
            name = next(reversed(path))
            for text in path[name]:
                producer = text.removeprefix("^").partition(":")[0]
                if producer in path:
                    raise InvalidArgumentError(f"Node {producer!r} depends on itself")
                if producer in pending:
                    path[producer] = iter(pending[producer].inputs)
                    break
            else:
                path.popitem()
                yield pending.pop(name)


def add_graph(library: FunctionLibrary, graph: Graph, attrs: Attrs | None = None) -> FunctionRef:
    """Store a graph, and those that it holds, as functions. Names get a suffix if taken."""
    return _store(library, {}, graph, attrs)


def _store(
    library: FunctionLibrary,
    refs: dict[Graph, FunctionRef],
    graph: Function,
    attrs: Attrs | None = None,
) -> FunctionRef:
    if isinstance(graph, FunctionRef):
        return graph
    if graph not in refs:
        nodes = _node_defs(graph, functools.partial(_store, library, refs))
        name = library.unused_name(graph.name)
        inputs = _arg_defs([node.name for node in graph.arguments], graph.input_specs)
        outputs = _arg_defs([f"y{i}" for i in range(len(graph.outputs))], graph.output_specs)
        pairs = zip(outputs, graph.outputs, strict=True)
        ret = {arg.name: _tensor_name(graph, edge) for arg, edge in pairs}
        control_ret = {node: node for node in graph.control_outputs}
        signature = Signature(inputs, outputs)
        library.add(FunctionDef(name, signature, nodes, ret, control_ret=control_ret, attrs=attrs))
        refs[graph] = FunctionRef(name)
    return refs[graph]


def _arg_defs(names: Sequence[str], specs: Sequence[TensorSpec]) -> tuple[ArgDef, ...]:
    return tuple(
        ArgDef(name, spec.dtype, shape=spec.shape, content=spec.content)
        for name, spec in zip(names, specs, strict=True)
    )


def _node_defs(graph: Graph, store: Any) -> list[NodeDef]:
    return [
        NodeDef(
            node.name,
            node.kind,
            (
                *[_tensor_name(graph, edge) for edge in node.inputs],
                *[f"^{name}" for name in node.control_inputs],
            ),
            map_functions(node.attrs, store) if node.op.functions else node.attrs,
            node.device,
            node.source,
        )
        for node in graph.body
    ]


def _tensor_name(graph: Graph, edge: Edge) -> str:
    node, position = graph.by_name[edge.node], edge.slot
    if node.kind == "_Arg":
        return node.name
    outputs = node.op.definition.signature.outputs
    if len(outputs) == 1:
        return f"{node.name}:{outputs[0].name}:{position}"
    for arg in outputs:
        count = len(arg.dtypes(node.attrs))
        if position < count:
            break
        position -= count
    return f"{node.name}:{arg.name}:{position}"
