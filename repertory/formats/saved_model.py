"""Loads a TensorFlow SavedModel."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from repertory.errors import DataLossError, InvalidArgumentError, NotFoundError
from repertory.formats.tf.assembling import Request, assemble, loading
from repertory.formats.tf.body import parse_edge
from repertory.formats.tf.decoding import Unsupported, decode_dtype, decode_shape
from repertory.formats.tf.folder import (
    SAVED_MODEL_FILES,
    Folder,
    PathLike,
    as_path,
    is_saved_model,
    read_message,
    refuse_other_contents,
    refuse_other_formats,
)
from repertory.formats.tf.functions import Functions
from repertory.formats.tf.initializing import Initializer
from repertory.formats.tf.resources import Resources
from repertory.formats.tf.schema import messages
from repertory.formats.tf.signature import ModelSignature
from repertory.graph.graph import Edge
from repertory.graph.tensors import INT64, TensorSpec

_INIT_SIGNATURE = "__saved_model_init_op"
_TRAIN_SIGNATURE = "__saved_model_train_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
_CHECKPOINT = "variables/variables"


class _Signatures(dict[str, ModelSignature]):
    def __missing__(self, name: str) -> ModelSignature:
        raise _NoSuchSignature(
            f"The model has no signature {name!r}. It has: {', '.join(self) or 'none'}"
        )


class _NoSuchSignature(NotFoundError, KeyError):
    __str__ = Exception.__str__


class SavedModel:
    """`signatures` maps names to function objects, which share this load's variables."""

    def __init__(
        self, path: Path, meta_graph: Any, signatures: Mapping[str, ModelSignature]
    ) -> None:
        self.path = path
        self.tags = tuple(meta_graph.meta_info_def.tags)
        self.tensorflow_version = str(meta_graph.meta_info_def.tensorflow_version)
        self.signatures = types.MappingProxyType(_Signatures(signatures))

    def __repr__(self) -> str:
        return f"<SavedModel {str(self.path)!r} with signatures {', '.join(self.signatures)}>"


def load_saved_model(
    path: PathLike,
    tags: str | Iterable[str] | None = None,
    *,
    allow_links_to: PathLike | None = None,
) -> SavedModel:
    """Read a model, restore its variables and run its init op.

    `path` is the model's folder, its `saved_model.pb`, or the folder above its one numbered
    version. `tags` picks one of several graphs. The model's files may be symbolic links only to
    places in its own folder, or in `allow_links_to`.
    """
    given = as_path(path)
    with loading(given), contextlib.ExitStack() as files:
        folder, file = _find_model(given, allow_links_to)
        model, decoder = read_message(file, "SavedModel")
        meta_graph = _choose(model, tags, file)
        functions = Functions(meta_graph.graph_def, decoder, meta_graph.object_graph_def)
        resources = Resources()
        initializer = Initializer(functions, resources, folder, files)
        assets = _assets(meta_graph)
        for name in assets.values():
            folder.locate(name)
        saver = meta_graph.saver_def
        if not saver.restore_op_name:
            initializer.restore_by_name(_CHECKPOINT, _variables(meta_graph, "variables"))
        elif _has_checkpoint(folder, functions):
            paths = {**assets, saver.filename_tensor_name: _CHECKPOINT}
            initializer.run("restore", [saver.restore_op_name], paths)
        initializer.run("init", _init_ops(meta_graph), assets)
        requests = {
            name: _request(meta_graph, name, functions)
            for name in sorted(meta_graph.signature_def)
            if name not in (_INIT_SIGNATURE, _TRAIN_SIGNATURE)
        }
        signatures = assemble(functions, resources, requests)
        initializer.verify_checkpoints()
        return SavedModel(folder.path, meta_graph, signatures)


def _find_model(path: Path, allowed: PathLike | None) -> tuple[Folder, Path]:
    if not path.is_dir():
        refuse_other_formats(path)
        folder = Folder(path.parent, allowed)
        return folder, folder.locate(path.name)
    folder = Folder(path, allowed)
    for name in SAVED_MODEL_FILES:
        if (path / name).is_symlink() or (path / name).exists():
            return folder, folder.locate(name)
    models = sorted({file.parent for name in SAVED_MODEL_FILES for file in path.glob(f"*/{name}")})
    if len(versions := [model.name for model in models if model.name.isdecimal()]) == 1:
        return _find_model(folder.locate(versions[0]), allowed)
    if models:
        names = ", ".join(str(model) for model in models)
        raise InvalidArgumentError(f"{path} is not itself a model. Choose among {names}")
    refuse_other_contents(path)
    graphs = sorted(path.glob("*.pb"))
    hint = f". If {graphs[0].name} is a frozen graph, use load_graph_def" if graphs else ""
    raise NotFoundError(f"{path} has no saved_model.pb, so it is not a SavedModel{hint}")


def _choose(model: Any, tags: str | Iterable[str] | None, file: Path) -> Any:
    graphs = [graph for graph in model.meta_graphs if graph.graph_def.node]
    if not graphs:
        if is_saved_model(file):
            raise DataLossError(f"{file} is truncated or empty. Copy or export it again")
        raise InvalidArgumentError(
            f"{file} is not a SavedModel. If it is a frozen graph, use load_graph_def"
        )
    if tags is None and len(graphs) == 1:
        return graphs[0]
    wanted = _tag_set("serve" if tags is None else tags)
    by_tags = {frozenset(graph.meta_info_def.tags): graph for graph in reversed(graphs)}
    untagged = by_tags.get(frozenset()) if tags is None else None  # As in a TensorFlow Hub module.
    if (graph := by_tags.get(wanted, untagged)) is None:
        choices = " or ".join(f"tags={sorted(found)}" for found in reversed(by_tags))
        raise NotFoundError(f"{file} has no graph tagged {sorted(wanted)}. Pass {choices}")
    return graph


def _tag_set(tags: str | Iterable[str]) -> frozenset[str]:
    given = tags.split(",") if isinstance(tags, str) else tags
    items = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(tag, str) for tag in items):
        raise InvalidArgumentError(f"tags should be a str or a list of them, not {tags!r:.60}")
    return frozenset(tag.strip() for tag in items) - {""}


def _has_checkpoint(folder: Folder, functions: Functions) -> bool:
    """A model with nothing to restore may name a saver, and yet come without the files."""
    index = folder.locate(f"{_CHECKPOINT}.index")
    return index.exists() or any("Var" in op or "Mutable" in op for _, op, _ in functions.outline())


def _assets(meta_graph: Any) -> dict[str, str]:
    """The file that each of these tensors names."""
    assets = list(meta_graph.asset_file_def)
    if not assets and "saved_model_assets" in meta_graph.collection_def:
        packed = meta_graph.collection_def["saved_model_assets"].any_list.value
        assets = [messages().Asset.FromString(p.value) if p.value else p.asset for p in packed]
    return {asset.tensor_info.name: str(Path("assets", asset.filename)) for asset in assets}


def _init_ops(meta_graph: Any) -> list[str]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return [info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values()]
    for name in _INIT_COLLECTIONS:
        if name in meta_graph.collection_def:
            return list(meta_graph.collection_def[name].node_list.value)
    own = [variable.initializer_name for variable in _variables(meta_graph, "local_variables")]
    return [*own, *meta_graph.collection_def["table_initializer"].node_list.value]


def _variables(meta_graph: Any, collection: str) -> list[Any]:
    packed = meta_graph.collection_def[collection].bytes_list.value
    return [messages().Variable.FromString(item) for item in packed]


def _request(meta_graph: Any, name: str, functions: Functions) -> Request:
    signature = meta_graph.signature_def[name]
    sides: list[dict[str, tuple[Edge, TensorSpec]]] = [{}, {}]
    lacks = set()
    for side, infos in zip(sides, (signature.inputs, signature.outputs), strict=True):
        for key in sorted(infos):
            try:
                side.update(_tensors(key, infos[key]))
            except Unsupported as what:
                lacks.add(f"tensor {key} ({what})")
    inputs, outputs = sides
    defaults = functions.placeholder_defaults({key: edge for key, (edge, _) in inputs.items()})
    for key in inputs.keys() & signature.defaults.keys():
        defaults[key] = functions.decoder.tensor(signature.defaults[key])
    calls = [] if signature.outputs else functions.calls_of(_function_of(meta_graph, name))
    return Request(inputs, outputs, defaults, frozenset(lacks), calls[:1])


def _function_of(meta_graph: Any, signature: str) -> str:
    """A signature with no outputs names no node to run. Only the object graph knows its work."""
    objects = meta_graph.object_graph_def.nodes
    found = objects[:1]
    for name in ("signatures", signature):
        found = [objects[c.node_id] for f in found for c in f.children if c.local_name == name]
    return str(found[0].bare_concrete_function.concrete_function_name) if found else ""


def _tensors(key: str, info: Any) -> Iterator[tuple[str, tuple[Edge, TensorSpec]]]:
    """A sparse or ragged tensor is given as its parts."""
    if info.HasField("composite_tensor"):
        for position, component in enumerate(info.composite_tensor.components):
            yield from _tensors(f"{key}.{position}", component)
        return
    dtype = decode_dtype(info.dtype)
    if dtype.names:
        raise Unsupported(dtype.names[0])
    if info.HasField("coo_sparse"):
        sparse = info.coo_sparse
        for part, name, spec in (
            ("indices", sparse.indices_tensor_name, TensorSpec(INT64, (None, None))),
            ("values", sparse.values_tensor_name, TensorSpec(dtype, (None,))),
            ("dense_shape", sparse.dense_shape_tensor_name, TensorSpec(INT64, (None,))),
        ):
            yield f"{key}.{part}", (parse_edge(name), spec)
    else:
        shape = decode_shape(info.tensor_shape) if info.HasField("tensor_shape") else None
        yield key, (parse_edge(info.name), TensorSpec(dtype, shape))
