"""A model's variables and lookup tables."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import numpy as np

from repertory.formats.tf.body import RawNode
from repertory.graph.op import OPS
from repertory.graph.tensors import INT64, Tensor, string_array
from repertory.graph.variables import Cell
from repertory.kernels.variables import VarHandle

_ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # As a shared name, it means "not shared".


def is_handle(op: str) -> bool:
    return op in OPS and issubclass(OPS[op].kind, VarHandle)


class Resource:
    """`lacks` has the unsupported ops that would have given it its value."""

    def __init__(self, node: RawNode) -> None:
        # A dense table's handle has inputs, which matter only to `reserve`.
        self.node = node._replace(op="MutableHashTableOfTensorsV2") if node.inputs else node
        self.lacks: set[str] = set()
        self.fetch: Callable[[], Tensor] | None = None  # Its value is still in the checkpoint.
        self._cell = Cell(None, name=node.name)
        self._blank = None
        if node.op != "VarHandleOp":
            from repertory.kernels.tables import Table

            if node.op == "SentencepieceOp":
                self._cell.value = Table(np.zeros(1, INT64), string_array([node.attrs["model"]]))
                return
            dtypes = node.attrs["key_dtype"], node.attrs["value_dtype"]
            self._cell.value = Table.empty(*dtypes, node.attrs.get("value_shape", ()))
            self._blank = None if "Mutable" in node.op else self._cell.value

    @property
    def cell(self) -> Cell:
        if self.fetch is not None:
            self._cell.value, self.fetch = self.fetch(), None
        return self._cell

    @property
    def is_initialized(self) -> bool:
        return self.fetch is not None or self._cell.value is not self._blank

    def reserve(self, keys: Sequence[Tensor]) -> None:
        """Say which keys mark the free buckets in a dense table's checkpoint."""
        self._cell.value = self._cell.value.reserving(*keys)


class Resources:
    def __init__(self) -> None:
        self._by_name: dict[tuple[object, ...], Resource] = {}
        self._token = os.urandom(8).hex()

    def named_by(self, node: RawNode, function: str) -> Resource:
        """Handles that share a name share a resource. `function` is empty at the top level."""
        shared = node.attrs.get("shared_name", b"")
        if node.attrs.get("use_node_name_sharing") or (node.op == "VarHandleOp" and not function):
            shared = node.name.encode() if shared in (b"", _ANONYMOUS) else shared
        name = (function, node.name) if shared in (b"", _ANONYMOUS) else shared
        key = (node.op == "VarHandleOp", node.attrs.get("container", b""), name)
        if key not in self._by_name:
            self._by_name[key] = Resource(node)
        return self._by_name[key]

    def unowned_key(self, resource: Resource) -> str:
        """For a variable with no value yet. It springs up on the device that first assigns it."""
        return f"{self._token}/{resource.cell.key[1:]}"
