"""Loads a frozen TensorFlow graph."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from repertory.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)
from repertory.formats.tf.assembling import Request, assemble, loading
from repertory.formats.tf.body import RawNode, Source, parse_edge
from repertory.formats.tf.folder import Folder, PathLike, as_path, is_saved_model, read_message
from repertory.formats.tf.functions import Functions
from repertory.formats.tf.initializing import FROM_TEXT_FILE, Initializer
from repertory.formats.tf.resources import Resources, is_handle
from repertory.formats.tf.signature import ModelSignature
from repertory.graph.graph import Edge
from repertory.graph.tensors import FLOAT32, TensorSpec

Names = str | Iterable[str] | Mapping[str, str] | None

_TABLE_INITIALIZERS = FROM_TEXT_FILE | {
    "InitializeTable",
    "InitializeTableV2",
    "LookupTableImport",
    "LookupTableImportV2",
}
_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_NEVER_RESULTS = frozenset(
    {"Const", "Placeholder", "NoOp", "Assert", "Switch", "Exit", *_TABLE_INITIALIZERS}
)


def load_graph_def(
    path: PathLike,
    inputs: Names = None,
    outputs: Names = None,
    *,
    allow_links_to: PathLike | None = None,
) -> ModelSignature:
    """Read a `.pb` or `.pbtxt` graph as a function from `inputs` to `outputs`.

    Both are tensor names such as `"x:0"`, which become the keys of each call, or dicts from keys
    of your choice to tensor names. Any tensor can be an input. By default the outputs are the nodes
    that nothing uses, and the inputs are the placeholders without a default that they need.
    """
    file = as_path(path)
    with loading(file), contextlib.ExitStack() as files:
        if is_saved_model(file):
            raise InvalidArgumentError(
                f"{file} is not a frozen graph's file. For a SavedModel, use load_saved_model"
            )
        graph, decoder = read_message(file, "GraphDef")
        if not graph.node or not all(node.op for node in graph.node):
            raise DataLossError(f"{file} is empty, or is not a GraphDef. Copy or export it again")
        functions, resources = Functions(graph, decoder), Resources()
        fetched = _edges(_ends(functions) if outputs is None else outputs, functions)
        fed = _edges(() if inputs is None else inputs, functions)
        if not fetched:
            raise InvalidArgumentError(f"Name at least one tensor of {file} in outputs=")
        if len(set(fed.values())) != len(fed):
            raise InvalidArgumentError(f"A tensor is named twice among the inputs {list(fed)}")
        roots = [edge.node for edge in fetched.values() if edge not in fed.values()]
        needed = Source(functions).closure(roots, dict.fromkeys(fed.values(), Edge("#fed")))
        if inputs is None:
            fed = _placeholders(functions, needed)
        _refuse_variables(file, [name for name, node in needed.items() if node.op in _VARIABLES])
        folder = Folder(file.parent, allow_links_to)
        if fills := _table_initializers(functions, needed):
            Initializer(functions, resources, folder, files).run("init", fills, {})
        request = Request(
            {key: (edge, _spec(functions, edge, is_input=True)) for key, edge in fed.items()},
            {key: (edge, _spec(functions, edge, is_input=False)) for key, edge in fetched.items()},
            functions.placeholder_defaults(fed),
        )
        signature = assemble(functions, resources, {file.stem: request})[file.stem]
        if signature.problem and not signature.unsupported_ops:
            raise signature.problem
        return signature


def _table_initializers(functions: Functions, needed: Mapping[str, RawNode]) -> list[str]:
    """Those to run while loading. One that the outputs need runs in each call, if it can."""
    tables = {name for name, node in needed.items() if is_handle(node.op)}
    return [
        name
        for name, op, producers in (functions.outline() if tables else ())
        if op in _TABLE_INITIALIZERS and producers[0] in tables
        if op in FROM_TEXT_FILE or name not in needed
    ]


def _placeholders(functions: Functions, needed: Iterable[str]) -> dict[str, Edge]:
    """Beside real inputs, one with a default is a switch such as `is_training`, best left alone."""
    edges = {f"{n}:0": Edge(n) for n in needed if "Placeholder" in functions.op_in_file(n)}
    required = {key: edge for key, edge in edges.items() if not functions[edge.node].inputs}
    return required or {key: edges[key] for key in functions.placeholder_defaults(edges)}


def _ends(functions: Functions) -> list[str]:
    outline = list(functions.outline())
    used = {name for _, _, producers in outline for name in producers}
    return [
        f"{name}:0"
        for name, op, _ in outline
        if name not in used and op not in _NEVER_RESULTS and not _is_pivot(functions, name)
    ]


def _is_pivot(functions: Functions, name: str) -> bool:
    """A conditional leaves an unused Identity behind for a branch that has no constants."""
    return any(functions.op_in_file(edge.node) == "Switch" for edge in functions[name].inputs)


def _edges(names: Any, functions: Functions) -> dict[str, Edge]:
    names = [names] if isinstance(names, str | bytes) or not isinstance(names, Iterable) else names
    by_key = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
    edges = {}
    for key, name in by_key.items():
        if not isinstance(name, str):
            raise InvalidArgumentError(f"A tensor's name is a str such as 'x:0', not {name!r:.60}")
        edge = edges[key] = parse_edge(name)
        if edge.node not in functions:
            similar = difflib.get_close_matches(edge.node, functions)
            hint = f"Did you mean {' or '.join(map(repr, similar))}? " if similar else ""
            raise NotFoundError(
                f"The graph has no tensor {name!r}. {hint}`repertory inspect` lists its inputs "
                "and outputs"
            )
    return edges


def _refuse_variables(file: Path, names: list[str]) -> None:
    if names:
        raise FailedPreconditionError(
            f"{file} is not frozen: it has no values for its {len(names)} variables, such as "
            f"{names[0]!r}. Freeze the graph, or load it as a SavedModel"
        )


def _spec(functions: Functions, edge: Edge, *, is_input: bool) -> TensorSpec:
    """Only a placeholder's shape binds. Others are as the graph notes them, if it does."""
    node = functions[edge.node]
    if "Placeholder" in functions.op_in_file(edge.node) and "dtype" in node.attrs:
        dtypes, shape = [node.attrs["dtype"]], node.attrs.get("shape")
    else:
        dtypes, shape = [dtype for _, _, dtype in node.outputs()], None
        shape = None if is_input else functions.noted_shape(edge)
        if not dtypes:  # An op that we lack, such as an iterator, can still be fed.
            dtypes = _guessed_dtypes(functions, edge)
    if edge.slot >= len(dtypes):
        raise NotFoundError(f"Node {edge.node!r} ({node.op}) has no output {edge.slot}")
    if dtypes[edge.slot].names:
        raise UnimplementedError(f"Tensor {edge} is a handle, which no caller can give or take")
    return TensorSpec(dtypes[edge.slot], shape)


def _guessed_dtypes(functions: Functions, edge: Edge) -> list[Any]:
    """From the first node that uses the tensor, or else from the usual names of attrs."""
    for name, _, producers in functions.outline():
        if edge.node in producers and (dtype := functions[name].input_dtype(edge)) is not None:
            return [dtype] * (edge.slot + 1)
    attrs = functions[edge.node].attrs
    return [attrs.get("dtype", attrs.get("T", FLOAT32))] * (edge.slot + 1)
