"""A GraphDef's nodes and functions, decoded and rewritten only when something reaches them."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError, NotFoundError
from repertory.formats.tf import bfloat16, custom_gradients
from repertory.formats.tf.body import (
    ARGUMENT,
    CALLS,
    Body,
    RawNode,
    Source,
    constant,
    parse_edge,
    signature_of,
)
from repertory.formats.tf.conditionals import rewrite_conditionals, rewrite_many_way_switches
from repertory.formats.tf.decoding import Decoder, Unsupported, decode_dtype, decode_shape
from repertory.formats.tf.loops import rewrite_loops
from repertory.formats.tf.references import rewrite_references
from repertory.formats.tf.schema import messages
from repertory.formats.tf.tensor_arrays import rewrite_tensor_arrays
from repertory.graph.attrs import Attrs, FunctionRef
from repertory.graph.graph import Edge, functions_in
from repertory.graph.op import OPS
from repertory.graph.signature import ArgDef
from repertory.graph.tensors import INT32, Array, DType, Shape, TensorSpec
from repertory.mailbox.breathing import breathe

BRANCHING = frozenset({"If", "StatelessIf", "Case", "StatelessCase"})
_SWITCHES = frozenset({"Switch", "RefSwitch", "_SwitchN"})
_SCALARS_WERE_UNKNOWN = 21  # Up to this version of the format, or with none, [] meant any shape.
_ONCE_BATCHED = """
    Cholesky FFT FFT2D FFT3D IFFT IFFT2D IFFT3D MatrixBandPart MatrixDeterminant MatrixDiag
    MatrixDiagPart MatrixInverse MatrixSetDiag MatrixSolve MatrixSolveLs MatrixTriangularSolve
    SelfAdjointEigV2 Svd
"""
_RENAMED = {
    "PlaceholderV2": "Placeholder",
    "ControlTrigger": "NoOp",
    "PrintV2": "NoOp",  # It can write to a file.
    "DisableCopyOnRead": "NoOp",
    "Print": "Identity",
    "PlaceholderWithDefault": "Identity",
    "GuaranteeConst": "Identity",
    "DebugGradientIdentity": "Identity",
    "BatchFunction": "StatefulPartitionedCall",  # Joining calls is for `runtime.batcher`.
} | {f"Batch{op}": op for op in _ONCE_BATCHED.split()}


def is_supported(op: str) -> bool:
    return op in OPS and op not in ("Variable", "VariableV2")


class Functions(Mapping[str, RawNode]):
    """As a mapping, it has the nodes of the top-level graph, not yet rewritten."""

    def __init__(self, graph: Any, decoder: Decoder, objects: Any = None) -> None:
        self.decoder = decoder
        self._gradients = custom_gradients.CustomGradients(graph.library, objects)
        self._version = graph.versions.producer
        self._protos = _by_name(graph.node)
        self._nodes: dict[str, RawNode] = {}
        self._source = Source(weakref.proxy(self))  # A cycle would keep the whole file in memory.
        self._definitions = {f.signature.name: f for f in graph.library.function}
        self._bodies: dict[FunctionRef, Body] = {}
        self._serials = itertools.count()

    def __iter__(self) -> Iterator[str]:
        return iter(self._protos)

    def __len__(self) -> int:
        return len(self._protos)

    def __contains__(self, name: object) -> bool:
        return name in self._protos

    def __getitem__(self, name: str) -> RawNode:
        if name not in self._nodes:
            proto = self._protos[name]
            inputs = [parse_edge(text) for text in proto.input if text[:1] != "^"]
            self._nodes[name] = _connected(self._decode(proto, {}), inputs, proto.input)
        return self._nodes[name]

    def retire(self, name: str) -> None:
        """From now on, this node does nothing."""
        self._nodes[name] = RawNode(name, "NoOp")

    def outline(self) -> Iterator[tuple[str, str, list[str]]]:
        """Each top-level node's name, op and producers, without the cost of decoding it."""
        for name, proto in self._protos.items():
            yield name, proto.op, [parse_edge(text.lstrip("^")).node for text in proto.input]

    def op_in_file(self, name: str) -> str:
        return str(self._protos[name].op)

    def calls_of(self, function: str) -> list[str]:
        """The top-level nodes that call it."""
        calls = (self[name] for name, op, _ in self.outline() if op in CALLS)
        return [
            node.name for node in calls if node.op in CALLS and node.attrs["f"].name == function
        ]

    def noted_shape(self, edge: Edge) -> Shape:
        for attr in self._protos[edge.node].attr:
            if attr.key == "_output_shapes" and edge.slot < len(attr.value.list.shape):
                return decode_shape(attr.value.list.shape[edge.slot])
        return None

    def placeholder_defaults(self, inputs: Mapping[str, Edge]) -> dict[str, Array]:
        """The value of each input that is a placeholder with a constant default."""
        defaults = {}
        for key, edge in inputs.items():
            if edge.node in self and self.op_in_file(edge.node) == "PlaceholderWithDefault":
                sources = [self[source.node] for source in self[edge.node].inputs]
                if [source.op for source in sources] == ["Const"]:
                    defaults[key] = sources[0].attrs["value"]
        return defaults

    def cut(
        self,
        name: str,
        feeds: Sequence[tuple[Edge, TensorSpec]],
        outputs: Iterable[Edge],
        targets: Iterable[str] = (),
    ) -> Body:
        """A part of the top-level graph."""
        body = self._source.cut(name, feeds, outputs, targets)
        return self._rewritten(self._gradients.attach(body))

    def body(self, function: FunctionRef) -> Body:
        if function not in self._bodies:
            self._bodies[function] = self._rewritten(self._decode_function(function))
        return self._bodies[function]

    def define(self, body: Body) -> FunctionRef:
        function = FunctionRef(f"{body.name}#{next(self._serials)}")
        self._bodies[function] = self._rewritten(body)
        return function

    def unsupported(self, nodes: Iterable[RawNode]) -> set[str]:
        """The ops that we lack, among these nodes and in all that they call."""
        ops, seen = set(), set()
        pending = [nodes]
        for group in pending:
            for node in group:
                ops.add(node.op)
                for function in functions_in(node.attrs) if is_supported(node.op) else ():
                    if isinstance(function, FunctionRef) and function not in seen:
                        seen.add(function)
                        pending.append(self.body(function).nodes.values())
        return {op for op in ops if not is_supported(op)}

    def _rewritten(self, body: Body) -> Body:
        body = rewrite_references(rewrite_many_way_switches(body))
        body = bfloat16.round_results(rewrite_tensor_arrays(body))
        body = rewrite_conditionals(rewrite_loops(body, self.define), self.define)
        if body.has(BRANCHING):
            body = body.with_nodes([_decided(node, body) for node in body.nodes.values()])
        return body

    def _decode(self, proto: Any, bindings: Attrs) -> RawNode:
        """A node without its inputs. If we cannot run it, its op is one that is not registered."""
        name, op = proto.name, proto.op
        try:
            attrs = self.decoder.attrs(proto.attr, bindings)
            if op in self._definitions:
                function = FunctionRef(op, attrs)
                inputs, outputs = self._arguments(function)
                attrs = {"f": function, "Tin": _dtypes(inputs), "Tout": _dtypes(outputs)}
                return RawNode(name, "StatefulPartitionedCall", (), attrs)
            if self.decoder.has_met_bfloat16:
                attrs |= bfloat16.marks(proto)
        except Unsupported as what:
            return RawNode(name, f"{op} ({what})")
        if op == "PlaceholderWithDefault":
            attrs["T"] = attrs["dtype"]
        if op == "BatchFunction":
            attrs = {
                "f": attrs["f"],
                "Tin": attrs["Tin"] + attrs["Tcaptured"],
                "Tout": attrs["Tout"],
            }
        if op == "XlaCallModule":  # As bytes, it would stay in the cache of ops after its model.
            attrs["module"] = np.frombuffer(attrs["module"], np.uint8)
        if op == "IdentityN":
            attrs |= custom_gradients.marks(proto)
        if op in ("Placeholder", "Variable") and self._version <= _SCALARS_WERE_UNKNOWN:
            attrs["shape"] = attrs.get("shape") or None
        op = _RENAMED.get(op, op)
        if _is_forbidden(op):
            return RawNode(name, f"{op} (not allowed in a model)")
        if op == "DeviceIndex":
            devices = [*attrs.get("device_names", ()), b"CPU"]
            return constant(name, devices.index(b"CPU"), INT32)
        return RawNode(name, op, (), attrs)

    def _definition(self, name: str) -> Any:
        """Keras writes a layer once for each kind of device. Whichever is named, take the CPU's."""
        if name not in self._definitions:
            raise NotFoundError(f"Function {name} is not defined in the model's file")
        definition = self._definitions[name]
        interface, device = _implements(definition)
        if interface and device != b"CPU":
            twins = (f for f in self._definitions.values() if _implements(f) == (interface, b"CPU"))
            return next(twins, definition)
        return definition

    def _bindings(self, function: FunctionRef) -> Attrs:
        declared = self._definition(function.name).signature.attr
        defaults = [attr for attr in declared if attr.HasField("default_value")]
        return {a.name: self.decoder.attr(a.default_value, {}) for a in defaults} | {
            **function.attrs
        }

    def _arguments(self, function: FunctionRef) -> list[dict[str, tuple[DType, ...]]]:
        """The dtypes of a function's inputs and of its outputs, by name."""
        signature, bindings = self._definition(function.name).signature, self._bindings(function)
        return [
            {
                arg.name: (decode_dtype(arg.type),)
                if arg.type and not arg.number_attr
                else _declared(arg).dtypes(bindings)
                for arg in args
            }
            for args in (signature.input_arg, signature.output_arg)
        ]

    def _decode_function(self, function: FunctionRef) -> Body:
        definition, bindings = self._definition(function.name), self._bindings(function)
        inputs, outputs = self._arguments(function)
        tensors: dict[str, list[Edge]] = {}
        nodes: dict[str, RawNode] = {}
        for name, dtypes in inputs.items():
            labels = [name] if len(dtypes) == 1 else [f"{name}#{i}" for i in range(len(dtypes))]
            tensors[name] = [Edge(label) for label in labels]
            for label, dtype in zip(labels, dtypes, strict=True):
                nodes[label] = RawNode(label, ARGUMENT, (), {"T": dtype, "shape": None})
        arguments = tuple(nodes)
        protos = _by_name(list(map(_parse_node, definition.node_def)))
        nodes |= {name: self._decode(proto, bindings) for name, proto in protos.items()}

        def edges(text: str) -> list[Edge]:
            name, *path = text.split(":")
            if name in tensors:
                return [tensors[name][int(path[0])]] if path else tensors[name]
            if name not in nodes or not path:
                raise InvalidArgumentError(f"Tensor {text!r} is not found in {function.name}")
            if (signature := signature_of(nodes[name].op)) is None:
                return [Edge(name)]  # Either it has one output, or it is unsupported.
            is_plain = len(signature.outputs) == 1 and protos[name].op not in self._definitions
            if is_plain and len(path) == 2:
                return [Edge(name, int(path[1]))]
            names = self._output_names(protos[name], nodes[name])
            found = [Edge(name, slot) for slot, output in names if output == path[0]]
            return [found[int(path[1])]] if path[1:] else found

        for name, proto in protos.items():
            data = [edge for text in proto.input if text[:1] != "^" for edge in edges(text)]
            nodes[name] = _connected(nodes[name], data, proto.input)
        returned = {pair.key: pair.value for pair in definition.ret}
        results = tuple(edge for name in outputs for edge in edges(returned[name]))
        body = self._gradients.attach(Body(function.name, arguments, nodes, results))
        targets = [pair.value for pair in definition.control_ret]
        if not body.has(_SWITCHES):  # Older functions do not list their effects.
            targets += [name for name in protos if _writes_or_checks(nodes[name].op)]
        return body._replace(targets=tuple(targets)).with_nodes(body.nodes.values())

    def _output_names(self, proto: Any, node: RawNode) -> Iterable[tuple[int, str]]:
        if proto.op in self._definitions and "f" in node.attrs:
            outputs = self._arguments(node.attrs["f"])[1]
            return enumerate(name for name, dtypes in outputs.items() for _ in dtypes)
        return enumerate(arg.name for arg, _, _ in node.outputs())


def _is_forbidden(op: str) -> bool:
    """Our own ops, which can run Python or reach other devices."""
    is_ours = op[:1] == "_" and not op.startswith(("_Fused", "_SwitchN"))
    return is_ours or op == "RemoteCall" or (op in OPS and OPS[op].kind.blocking)


def _parse_node(data: bytes) -> Any:
    breathe()
    return messages().Node.FromString(data)


def _by_name(protos: Any) -> dict[str, Any]:
    by_name = {proto.name: proto for proto in protos}
    if len(by_name) != len(protos):
        raise InvalidArgumentError("Two nodes of the graph have the same name")
    return by_name


def _connected(node: RawNode, inputs: list[Edge], texts: Iterable[str]) -> RawNode:
    if node.op in ("Identity", "NoOp"):  # It may stand for an op that took more.
        inputs = inputs[: node.op == "Identity"]
    waits = tuple([text[1:] for text in texts if text[:1] == "^"])
    return RawNode(node.name, node.op, tuple(inputs), node.attrs, waits)


def _declared(arg: Any) -> ArgDef:
    dtype = decode_dtype(arg.type) if arg.type else None
    return ArgDef(arg.name, dtype, arg.type_attr, arg.number_attr, arg.type_list_attr)


def _dtypes(arguments: Mapping[str, tuple[DType, ...]]) -> tuple[DType, ...]:
    return tuple(dtype for dtypes in arguments.values() for dtype in dtypes)


def _implements(definition: Any) -> tuple[bytes, bytes]:
    attrs = {attr.key: attr.value.s for attr in definition.attr}
    return attrs.get("api_implements", b""), attrs.get("api_preferred_device", b"")


def _writes_or_checks(op: str) -> bool:
    return op == "Assert" or (op in OPS and OPS[op].kind.writes_variables)


def _decided(node: RawNode, body: Body) -> RawNode:
    """A branch on a constant is a call, and the other branches need not be supported."""
    selector = body.constant(node.inputs[0]) if node.op in BRANCHING else None
    if selector is None or selector.shape != ():
        return node
    if "branches" in node.attrs:
        branches = node.attrs["branches"]
        taken = branches[int(selector) if 0 <= selector < len(branches) else -1]
    else:
        taken = node.attrs["then_branch" if selector else "else_branch"]
    attrs = {"f": taken, "Tin": node.attrs["Tin"], "Tout": node.attrs["Tout"]}
    waits = (*node.waits, node.inputs[0].node)
    return RawNode(node.name, "StatefulPartitionedCall", node.inputs[1:], attrs, waits)
