"""Decides on which device each node of a multi-device function runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from repertory import device_names
from repertory.errors import Error, InvalidArgumentError
from repertory.graph.graph import Graph, Node
from repertory.graph.tensors import RESOURCE
from repertory.graph.variables import is_owned


class DeviceSet:
    """Turns partial names into canonical ones, as seen from `target`."""

    def __init__(self, target: str, devices: Sequence[str]) -> None:
        self.target = target
        self._names = [device_names.parse(device) for device in devices]
        self._resolved = {"": [target]}

    def resolve(self, spec: str, *, exactly: bool) -> str:
        """Unless `exactly`, a pattern that fits several devices of one task picks one of them."""
        if spec not in self._resolved:
            self._resolved[spec] = self._candidates(spec)
        candidates = self._resolved[spec]
        tasks = {candidate.rpartition("/")[0] for candidate in candidates}
        if len(tasks) > 1 or (exactly and len(candidates) > 1):
            raise InvalidArgumentError(
                f"The device {spec!r} must match exactly one device, but it matches "
                f"{', '.join(candidates)}"
            )
        return self.target if self.target in candidates else candidates[0]

    def _candidates(self, spec: str) -> list[str]:
        pattern, base = device_names.parse(spec), device_names.parse(self.target)
        if pattern.job in (None, base.job):
            pattern = pattern.fill(base._replace(type=None, id=None))
        if pattern.type is None:
            pattern = pattern._replace(type=base.type, id=base.id if self._is_here(pattern) else 0)
        if not (matches := [str(name) for name in self._names if pattern.matches(name)]):
            raise InvalidArgumentError(
                f"Unable to find any devices for spec {spec!r}; the devices are "
                f"{', '.join(map(str, self._names))}"
            )
        return matches

    def _is_here(self, pattern: device_names.DeviceName) -> bool:
        return pattern.shares_address_space(device_names.parse(self.target))


def place(
    graph: Graph, devices: DeviceSet, pinned: Mapping[str, str], exact: set[str]
) -> dict[str, str]:
    """The device of each node, by name. `pinned` gives those of arguments.

    The nodes in `exact` may not have an ambiguous device. Constants and unpinned arguments are left
    out, unless they are resources: they can be wherever they are needed.
    """
    asked = dict(pinned)
    for node in graph.body:
        if node.device:
            try:
                asked[node.name] = devices.resolve(node.device, exactly=node.name in exact)
            except Error as error:
                raise error.within(node.describe(graph.name)) from None
    placement = {}
    for node in graph.nodes:
        is_constant = node.kind == "Const" and not node.control_inputs
        if not is_constant and (node.kind != "_Arg" or node.name in pinned):
            placement[node.name] = asked.get(node.name, devices.target)
    for group in _resource_groups(graph):
        device = _device_of_group(graph, group, asked) or devices.target
        placement |= {node.name: device for node in group}
    return placement


def _device_of_group(graph: Graph, group: list[Node], asked: Mapping[str, str]) -> str | None:
    """Where the resources are. If none of them says, the first of their users that does decides."""
    placed = [node for node in group if node.name in asked]
    holders = [node for node in placed if RESOURCE not in node.op.input_dtypes]
    for node in holders:
        if asked[node.name] != asked[holders[0].name]:
            raise InvalidArgumentError(
                f"Cannot place function {graph.name!r}: the resources {holders[0].name!r} on "
                f"{asked[holders[0].name]} and {node.name!r} on {asked[node.name]} are one "
                "variable, or are used by one node. A variable stays on one device: read it there, "
                "and pass the value."
            )
    return asked[(holders or placed)[0].name] if placed else None


def _resource_groups(graph: Graph) -> list[list[Node]]:
    """The sets of nodes that make or use the same resources, each in the graph's order."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while (above := leaders.setdefault(name, name)) != name:
            leaders[name] = leaders[above]
            name = above
        return name

    first_handles: dict[str, str] = {}
    members = [n for n in graph.nodes if RESOURCE in (*n.op.input_dtypes, *n.op.output_dtypes)]
    for node in members:
        pairs = zip(node.inputs, node.op.input_dtypes, strict=True)
        peers = [edge.node for edge, dtype in pairs if dtype == RESOURCE]
        if not node.inputs and is_owned(key := node.attrs.get("shared_name", "")):
            peers.append(first_handles.setdefault(key, node.name))
        for peer in peers:
            leaders[leader(node.name)] = leader(peer)
    groups: dict[str, list[Node]] = {}
    for node in members:
        groups.setdefault(leader(node.name), []).append(node)
    return list(groups.values())
