"""Cuts a multi-device function into one component a device, joined by `_Send` and `_Recv`.

Every component follows one order of the whole graph, sends a value as soon as it is made, and
receives it just before its first use. So no component waits for one that is waiting for it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import SYMBOLIC_GRADIENT, FunctionRef
from repertory.graph.builder import Builder
from repertory.graph.function_def import referenced_names
from repertory.graph.graph import Edge, Graph, Node
from repertory.graph.inlining import inline_calls
from repertory.graph.instantiate import add_graph, instantiate
from repertory.graph.library import FunctionLibrary
from repertory.graph.passes import MAX_ROUNDS, remove_identities
from repertory.graph.placement import DeviceSet, place
from repertory.graph.pruning import prune
from repertory.graph.tensors import BOOL, RESOURCE, TensorSpec
from repertory.graph.value import Value

_CONTROL = -1  # The slot that stands for a control edge.


class Component(NamedTuple):
    """It takes the function's arguments, and gives its results, in these positions."""

    device: str
    ref: FunctionRef
    argument_positions: tuple[int, ...]
    result_positions: tuple[int, ...]


class Partition(NamedTuple):
    library: FunctionLibrary
    components: tuple[Component, ...]
    input_specs: tuple[TensorSpec, ...]
    output_devices: tuple[str, ...]


def partition(
    library: FunctionLibrary,
    ref: FunctionRef,
    *,
    target: str,
    devices: Sequence[str],
    input_devices: Sequence[str] | None = None,
    output_devices: Sequence[str] | None = None,
) -> Partition:
    """`target` and `devices` are canonical names.

    Without `input_devices`, an argument goes straight to each component that reads it. Without
    `output_devices`, a result stays with its producer. The component on `target`, if any, is first.
    """
    if target not in devices:
        raise InvalidArgumentError(
            f"Cannot instantiate multi-device function with target device {target}; the devices "
            f"are {', '.join(devices)}"
        )
    _check_signature(library, ref, by_position=(input_devices, output_devices) != (None, None))
    graph = _with_resources_exposed(prune(instantiate(library, ref)), library)
    _check_lengths(graph, input_devices, output_devices)

    known = DeviceSet(target, devices)
    pairs = zip(graph.arguments, input_devices or (), strict=False)
    pinned = {node.name: known.resolve(spec, exactly=True) for node, spec in pairs}
    producers = set() if output_devices else {edge.node for edge in graph.outputs}
    placement = place(graph, known, pinned, exact=producers)
    result_devices = [known.resolve(spec, exactly=True) for spec in output_devices or ()]
    result_devices = result_devices or [placement.get(edge.node, target) for edge in graph.outputs]

    cutter = _Cutter(graph, placement, library)
    parts = cutter.cut(result_devices) or [cutter.part(target)]
    parts.sort(key=lambda part: part.device != target)
    called = referenced_names([f for node in graph.walk() for f in node.op.functions])
    functions = library.reachable(called)
    components = [
        Component(
            part.device,
            add_graph(functions, part.builder.finish(graph.name, part.results)),
            tuple(part.argument_positions),
            tuple(part.result_positions),
        )
        for part in parts
    ]
    return Partition(functions, tuple(components), graph.input_specs, tuple(result_devices))


def _check_signature(library: FunctionLibrary, ref: FunctionRef, *, by_position: bool) -> None:
    if ref.name == SYMBOLIC_GRADIENT:
        return
    if (function := library.find(ref.name)) is None:
        raise InvalidArgumentError(f"Failed to find function {ref.name!r} in {library!r}")
    for role, args in (
        ("input", function.signature.inputs),
        ("output", function.signature.outputs),
    ):
        for arg in args:
            if by_position and arg.is_list:
                raise InvalidArgumentError(
                    f"Function {ref.name!r} has an {role} named {arg.name!r} that is a list of "
                    "tensors, so input_devices and output_devices cannot describe it"
                )


def _check_lengths(
    graph: Graph, input_devices: Sequence[str] | None, output_devices: Sequence[str] | None
) -> None:
    if input_devices is not None and len(input_devices) != len(graph.arguments):
        raise InvalidArgumentError(
            f"input_devices must have the same length as the arguments of {graph.name!r}: "
            f"{len(graph.arguments)}, not {len(input_devices)}"
        )
    if output_devices and len(output_devices) != len(graph.outputs):
        raise InvalidArgumentError(
            "output_devices must either be empty or have the same length as the results of "
            f"{graph.name!r}: {len(graph.outputs)}, not {len(output_devices)}"
        )


def _with_resources_exposed(graph: Graph, library: FunctionLibrary) -> Graph:
    """Inline the calls that take resources, since those may be on different devices."""

    def takes_resources(node: Node) -> bool:
        return bool(node.op.functions) and RESOURCE in node.op.input_dtypes

    for _ in range(MAX_ROUNDS):
        if not any(map(takes_resources, graph.nodes)):
            break
        inlined = inline_calls(graph, library, takes_resources)
        if inlined.by_name.keys() == graph.by_name.keys():
            break
        graph = prune(remove_identities(inlined))
    return graph


def _needs(node: Node) -> list[Edge]:
    return [*node.inputs, *(Edge(name, _CONTROL) for name in node.control_inputs)]


def _schedule(graph: Graph, placement: Mapping[str, str]) -> list[Node]:
    """First what waits for the fewest crossings; among that, what other devices wait for."""
    nodes = [node for node in graph.nodes if node.name in placement]
    last_effects: dict[str, str] = {}
    before: dict[str, list[tuple[str, bool]]] = {}  # Each predecessor, and whether it is elsewhere.
    crossings_before: dict[str, int] = {}
    for node in nodes:
        device = placement[node.name]
        names = [edge.node for edge in _needs(node) if edge.node in placement]
        if node.stateful:
            names += [last_effects[device]] if device in last_effects else []
            last_effects[device] = node.name
        links = before[node.name] = [(name, placement[name] != device) for name in names]
        crossings_before[node.name] = max((crossings_before[n] + c for n, c in links), default=0)
    crossings_after: defaultdict[str, int] = defaultdict(int)
    for node in reversed(nodes):
        for name, crosses in before[node.name]:
            crossings_after[name] = max(crossings_after[name], crossings_after[node.name] + crosses)
    return sorted(nodes, key=lambda n: (crossings_before[n.name], -crossings_after[n.name]))


class _Part:
    """One component, while it is being built."""

    def __init__(self, device: str, library: FunctionLibrary) -> None:
        self.device = device
        self.builder = Builder(library, fold=False, ordered=True)
        self.values: dict[Edge, Value] = {}
        self.names: dict[str, str] = {}  # A node here that is done once the original node is.
        self.results: list[Value] = []
        self.argument_positions: list[int] = []
        self.result_positions: list[int] = []


class _Cutter:
    def __init__(
        self, graph: Graph, placement: Mapping[str, str], library: FunctionLibrary
    ) -> None:
        self._graph = graph
        self._placement = placement
        self._library = library
        self._parts: dict[str, _Part] = {}
        self._positions = {node.name: position for position, node in enumerate(graph.arguments)}
        self._numbers = {node.name: number for number, node in enumerate(graph.nodes)}

    def part(self, device: str) -> _Part:
        if device not in self._parts:
            self._parts[device] = _Part(device, self._library)
        return self._parts[device]

    def cut(self, result_devices: Sequence[str]) -> list[_Part]:
        graph, placement = self._graph, self._placement
        order = _schedule(graph, placement)
        uses = [(edge, placement[node.name]) for node in order for edge in _needs(node)]
        uses += zip(graph.outputs, result_devices, strict=True)
        sends: defaultdict[str, list[tuple[Edge, str]]] = defaultdict(list)
        for edge, device in dict.fromkeys(uses):
            if placement.get(edge.node, device) != device:
                sends[edge.node].append((edge, device))

        for node in order:
            part = self.part(placement[node.name])
            self._copy(part, node)
            for edge, device in sends[node.name]:
                self._send(part, edge, device)
        for position, (edge, device) in enumerate(zip(graph.outputs, result_devices, strict=True)):
            part = self.part(device)
            part.results.append(self._fetch(part, edge))
            part.result_positions.append(position)
        for name in graph.control_outputs:
            if name in placement:
                part = self.part(placement[name])
                part.builder.must_run.append(part.names[name])
        return list(self._parts.values())

    def _copy(self, part: _Part, node: Node) -> None:
        builder = part.builder
        if node.kind == "_Arg":
            outputs = [builder.argument(node.name, node.specs[0])]
            part.argument_positions.append(self._positions[node.name])
        else:
            inputs = [self._fetch(part, edge) for edge in node.inputs]
            waits = [self._await(part, n) for n in node.control_inputs if n in self._placement]
            with builder.scope(waits=tuple(waits), source=node.source):
                outputs = builder.apply(node.op, inputs, name=node.name, specs=node.specs)
        part.values.update(zip(node.outputs, outputs, strict=True))
        part.names[node.name] = next(reversed(builder.nodes))

    def _fetch(self, part: _Part, edge: Edge) -> Value:
        if edge not in part.values:
            if edge.node in self._placement:
                part.values[edge] = self._receive(part, edge, self._graph.spec(edge))
            else:
                self._copy(part, self._graph.by_name[edge.node])
        return part.values[edge]

    def _await(self, part: _Part, name: str) -> str:
        if name not in part.names:
            signal = self._receive(part, Edge(name, _CONTROL), TensorSpec(BOOL, ()))
            part.names[name] = signal.node.name
        return part.names[name]

    def _send(self, part: _Part, edge: Edge, device: str) -> None:
        builder = part.builder
        value = builder.constant(True) if edge.slot == _CONTROL else part.values[edge]
        if value.dtype == RESOURCE:
            raise InvalidArgumentError(
                f"Cannot place a result of {self._graph.name!r} on {device}: it is the resource "
                f"{edge.node!r}, which stays on {part.device}"
            )
        with builder.scope(waits=(part.names[edge.node],)):
            builder.add("_Send", value, key=self._key(edge, device), name=f"{edge.node}/send")

    def _receive(self, part: _Part, edge: Edge, spec: TensorSpec) -> Value:
        attrs = {
            "key": self._key(edge, part.device),
            "tensor_type": spec.dtype,
            "shape": spec.shape,
        }
        received: Value = part.builder.add("_Recv", name=f"{edge.node}/recv", **attrs)
        return received

    def _key(self, edge: Edge, device: str) -> str:
        """A node's name could hold the separator, so its position stands for it."""
        slot = "done" if edge.slot == _CONTROL else edge.slot
        return f"{self._placement[edge.node]};{device};edge_{self._numbers[edge.node]}_{slot}"
