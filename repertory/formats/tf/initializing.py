"""Runs a model's restore and init ops, once, as it loads.

Only this module reads files on a model's behalf: no kernel can. Most of the work is passing saved
tensors to variables, which is done here directly. Any other node goes to the interpreter.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from repertory.errors import Error, InvalidArgumentError
from repertory.executors.evaluate import evaluate
from repertory.formats.tf.body import ARGUMENT, CALLS, Body, RawNode, Source, parse_edge
from repertory.formats.tf.checkpoint import Checkpoint
from repertory.formats.tf.converting import Converter
from repertory.formats.tf.folder import Folder
from repertory.formats.tf.functions import Functions
from repertory.formats.tf.resources import Resource, Resources, is_handle
from repertory.formats.tf.vocabulary import read_vocabulary
from repertory.graph.graph import Edge
from repertory.graph.tensors import (
    RESOURCE,
    STRING,
    DType,
    Tensor,
    TensorSpec,
    as_tensor,
    dtype_name,
    frozen,
)
from repertory.mailbox.breathing import breathe

FROM_TEXT_FILE = frozenset({"InitializeTableFromTextFile", "InitializeTableFromTextFileV2"})
MAX_STEPS = 2_000_000


class _Saved(NamedTuple):
    """A tensor that is read only if something needs it."""

    fetch: Callable[[], Tensor]


class _Lacking(NamedTuple):
    """Stands for a tensor that only unsupported ops could compute."""

    ops: set[str]


class Initializer:
    """`files` keeps checkpoints open until the values that signatures need have been read."""

    def __init__(
        self,
        functions: Functions,
        resources: Resources,
        folder: Folder,
        files: contextlib.ExitStack,
    ) -> None:
        self._functions = functions
        self._resources = resources
        self._folder = folder
        self._files = files
        self._converter = Converter(functions, resources, None)
        self._checkpoints: dict[str, Checkpoint] = {}
        self._steps = 0

    def run(self, name: str, targets: Iterable[str], paths: Mapping[str, str]) -> None:
        """Run nodes of the top-level graph. `paths` has a file's name for each tensor to feed."""
        feeds = [(parse_edge(tensor), TensorSpec(STRING, ())) for tensor in paths]
        body = self._functions.cut(name, feeds, (), [parse_edge(text).node for text in targets])
        args = [as_tensor(os.fsencode(self._folder.path / path)) for path in paths.values()]
        self._run(body, args, "")
        for node in body.nodes.values():
            if node.op in FROM_TEXT_FILE:  # A signature may wait for it, but it works only once.
                self._functions.retire(node.name)

    def restore_by_name(self, prefix: str, variables: Iterable[Any]) -> None:
        """Without a saver, a variable's key is its name, or that of what it is a part of."""
        for variable in variables:
            node = self._functions[parse_edge(variable.variable_name).node]
            resource = self._resources.named_by(node._replace(op="VarHandleOp"), "")
            key, part = node.name, ""
            if (whole := variable.save_slice_info_def).full_name:
                extents = ":".join(map("{},{}".format, whole.var_offset, whole.var_shape))
                key, part = whole.full_name, " ".join([*map(str, whole.full_shape), extents])
            saved = self._saved(prefix, key.encode(), part.encode(), node.attrs["dtype"])
            self._assign(node, resource, saved)

    def verify_checkpoints(self) -> None:
        for checkpoint in self._checkpoints.values():
            checkpoint.verify_the_rest()

    def _run(self, body: Body, args: Sequence[Any], scope: str) -> list[Any]:
        self._steps += len(body.nodes)
        if self._steps > MAX_STEPS:
            raise InvalidArgumentError(f"Initialising takes more than {MAX_STEPS} steps")
        values: dict[str, Sequence[Any] | _Lacking] = {
            name: [arg] for name, arg in zip(body.arguments, args, strict=True)
        }

        def value(edge: Edge) -> Any:
            outputs = values[edge.node]
            return outputs if isinstance(outputs, _Lacking) else outputs[edge.slot]

        for node in body.nodes.values():
            breathe()
            if node.op != ARGUMENT:
                try:
                    values[node.name] = self._step(node, list(map(value, node.inputs)), scope)
                except Error as error:
                    raise error.within(f"node {node.name!r} ({node.op}) of {body.name!r}") from None
        return list(map(value, body.outputs))

    def _step(self, node: RawNode, inputs: list[Any], scope: str) -> Sequence[Any] | _Lacking:
        if node.op in ("Identity", "IdentityN", "NoOp"):
            return inputs
        if node.op == "Const":
            return [node.attrs["value"]]
        if is_handle(node.op):
            resource = self._resources.named_by(node, scope)
            if inputs:
                resource.reserve([_tensor(item) for item in inputs])
            return [resource]
        if node.op in CALLS:
            return self._run(self._functions.body(node.attrs["f"]), inputs, node.attrs["f"].name)
        lacks = {op for item in inputs if isinstance(item, _Lacking) for op in item.ops}
        if not lacks and (handler := self._handler(node.op, inputs)):
            return handler(node, *inputs)
        if lacks := lacks or self._functions.unsupported([node]):
            for item in inputs:
                if isinstance(item, Resource):
                    item.lacks |= lacks
            return _Lacking(lacks)
        return self._evaluate(node, inputs)

    def _handler(self, op: str, inputs: list[Any]) -> Callable[..., Sequence[Any]] | None:
        if op == "AssignVariableOp" and isinstance(inputs[0], Resource):
            return self._assign
        if op in FROM_TEXT_FILE and isinstance(inputs[0], Resource):
            return self._fill_table
        return {"RestoreV2": self._restore, "ReadFile": self._read_file}.get(op)

    def _restore(self, node: RawNode, *inputs: Any) -> list[_Saved]:
        prefixes, keys, parts = (_tensor(item).ravel().tolist() for item in inputs)
        wanted = zip(keys, parts, node.attrs["dtypes"], strict=True)
        return [self._saved(os.fsdecode(prefixes[0]), *request) for request in wanted]

    def _saved(self, prefix: str, key: bytes, part: bytes, dtype: DType) -> _Saved:
        if prefix not in self._checkpoints:
            self._checkpoints[prefix] = Checkpoint(self._folder, prefix, self._files)
        checkpoint = self._checkpoints[prefix]
        checkpoint.require(key)

        def fetch() -> Tensor:
            if (tensor := checkpoint.read(key, part)).dtype != dtype:
                raise InvalidArgumentError(
                    f"The checkpoint has {key.decode(errors='replace')!r} as "
                    f"{dtype_name(tensor.dtype)}, but the graph expects {dtype_name(dtype)}"
                )
            return tensor

        return _Saved(fetch)

    def _assign(self, node: RawNode, resource: Resource, value: Any) -> tuple[()]:
        declared = TensorSpec(resource.node.attrs["dtype"], resource.node.attrs.get("shape"))

        def checked() -> Tensor:
            tensor = _tensor(value)
            if tensor.dtype != declared.dtype or not declared.admits(tensor.shape):
                raise InvalidArgumentError(
                    f"Variable {resource.node.name!r} is {declared}, but its saved value is "
                    f"{TensorSpec(tensor.dtype, tensor.shape)}. The checkpoint is another model's"
                )
            return tensor if tensor.dtype.names else frozen(tensor)

        resource.fetch = checked
        return ()

    def _read_file(self, node: RawNode, path: Any) -> list[Tensor]:
        with self._folder.open(os.fsdecode(_tensor(path).item())) as file:
            return [as_tensor(file.read())]

    def _fill_table(self, node: RawNode, table: Resource, path: Any) -> Sequence[Any]:
        dtypes = table.node.attrs["key_dtype"], table.node.attrs["value_dtype"]
        with self._folder.open(os.fsdecode(_tensor(path).item())) as file:
            columns = read_vocabulary(file, node.attrs, dtypes)
        attrs = {"Tkey": dtypes[0], "Tval": dtypes[1]}
        return self._evaluate(RawNode(node.name, "InitializeTableV2", (), attrs), [table, *columns])

    def _evaluate(self, node: RawNode, inputs: list[Any]) -> list[Tensor]:
        held = tuple(item if isinstance(item, Resource) else None for item in inputs)
        items = [item if isinstance(item, Resource) else _tensor(item) for item in inputs]
        edges = tuple(Edge(f"{node.name}#input", slot) for slot in range(len(items)))
        dtypes = [RESOURCE if isinstance(item, Resource) else item.dtype for item in items]
        body = Source({node.name: node._replace(inputs=edges, waits=())}).cut(
            "initializer",
            [(edge, TensorSpec(dtype)) for edge, dtype in zip(edges, dtypes, strict=True)],
            [Edge(node.name, slot) for slot in range(len(node.outputs()))],
            [node.name],
        )
        converted = self._converter.entry(body, held)
        args = [item for item in items if not isinstance(item, Resource)]
        cells = [resource.cell for resource in converted.resources]
        return evaluate(converted.ref, args, self._converter.library, cells=cells)


def _tensor(item: Any) -> Tensor:
    return item.fetch() if isinstance(item, _Saved) else item
