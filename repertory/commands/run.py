"""`repertory run`: one call of a model, from files to JSON or to an `.npz` file."""

from __future__ import annotations

import argparse
import base64
import json
import os
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from repertory.commands._models import add_model_arguments, load_signatures
from repertory.errors import InvalidArgumentError
from repertory.graph.tensors import STRING, Array, DType

if TYPE_CHECKING:
    from repertory.formats.tf.signature import ModelSignature

_FILE_SUFFIXES = (".npy", ".npz", ".json")


def add_parser(subparsers: Any) -> None:
    summary = "run a TensorFlow model on inputs from .npy, .npz or JSON"
    parser = subparsers.add_parser("run", help=summary, description=summary)
    add_model_arguments(parser)
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="[NAME=]INPUT",
        help="a .npy, .npz or .json file, JSON text, or - for JSON on standard input. A .npz file "
        "or a JSON object gives inputs by name; a signature with one input needs no name",
    )
    parser.add_argument("-s", "--signature", help="default: serving_default, or the only one")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="a .npz, .npy or .json file (default: print JSON)"
    )
    parser.set_defaults(handler=run)


def run(arguments: argparse.Namespace) -> None:
    from repertory.runtime.blocking import open_blocking_runtime

    signature = _choose(load_signatures(arguments), arguments.signature)
    signature.only_concrete()  # Unsupported ops come before any fault in the inputs.
    output = Path(os.path.expanduser(arguments.output)) if arguments.output else None
    if output and not output.parent.is_dir():
        raise InvalidArgumentError(f"There is no folder {output.parent} to write {output.name} in")
    if output and output.suffix not in _FILE_SUFFIXES:
        raise InvalidArgumentError(f"The name of {output} has to end in .npz, .npy or .json")
    if output and output.suffix == ".npy" and len(signature.outputs) != 1:
        raise InvalidArgumentError(f"A .npy file holds one array. Use a .npz for {signature}")
    inputs: dict[str, Any] = {}
    for text in arguments.inputs:
        for name, value in _named_inputs(text, signature).items():
            if name in inputs:
                raise InvalidArgumentError(f"Input {name!r} is given twice")
            spec = signature.inputs.get(name)
            inputs[name] = value if spec is None else _in_dtype(value, spec.dtype)
    with open_blocking_runtime() as runtime:
        _write(runtime.run(signature, inputs), output)


def _choose(signatures: Mapping[str, ModelSignature], name: str | None) -> ModelSignature:
    if name is None and len(signatures) == 1:
        (name,) = signatures
    if name is None and signatures and "serving_default" not in signatures:
        raise InvalidArgumentError(f"Choose a signature with -s: {', '.join(signatures)}")
    return signatures[name or "serving_default"]


def _named_inputs(text: str, signature: ModelSignature) -> Mapping[str, Any]:
    name, equals, source = text.partition("=")
    is_named = equals and not os.path.exists(text) and not text.lstrip().startswith(("{", "[", '"'))
    value = _read(os.path.expanduser(source if is_named else text))
    if not isinstance(value, dict):
        return {name if is_named else signature.lone_input(): value}
    if not is_named:
        return value
    if len(value) != 1:
        raise InvalidArgumentError(f"{source} names its own inputs, so leave out {name}=")
    return dict.fromkeys([name], *value.values())


def _read(source: str) -> Any:
    is_file = source.lower().endswith(_FILE_SUFFIXES) or os.path.exists(source)
    try:
        if source.lower().endswith((".npy", ".npz")):
            return _read_arrays(Path(source))
        if source == "-":
            return json.loads(sys.stdin.buffer.read(), object_pairs_hook=_json_object)
        data = Path(source).read_bytes() if is_file else source
        return json.loads(data, object_pairs_hook=_json_object)
    except (ValueError, EOFError, RecursionError, MemoryError, zipfile.BadZipFile) as error:
        raise InvalidArgumentError(
            f"Cannot read {source!r:.200} as .npy, .npz or JSON: {error}"
        ) from None


def _read_arrays(path: Path) -> Array | dict[str, Array]:
    from repertory.formats.tf.folder import as_path, open_file

    try:
        with open_file(as_path(path)) as file:
            if isinstance(loaded := np.load(file, allow_pickle=False), np.ndarray):
                return loaded
            # That is what np.savez calls an array that was given no name.
            return loaded["arr_0"] if list(loaded) == ["arr_0"] else dict(loaded)
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            "it is not a file of NumPy's, or holds Python objects. Save strings with .astype(bytes)"
        ) from None


def _json_object(pairs: list[tuple[str, Any]]) -> Any:
    """`{"b64": "..."}` stands for bytes that are not text."""
    if len(members := dict(pairs)) != len(pairs):
        raise ValueError("an object has the same key twice")
    if members.keys() == {"b64"} and isinstance(members["b64"], str):
        return base64.b64decode(members["b64"], validate=True)
    return members


def _in_dtype(value: Any, dtype: DType) -> Any:
    """A file's numbers take the input's dtype, if that at most rounds a float."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or dtype == STRING:
        return value
    with np.errstate(all="ignore"):
        converted = value.astype(dtype, copy=False)
    return converted if dtype.kind in "fc" or np.array_equal(converted, value) else value


def _write(outputs: Mapping[str, Array], path: Path | None) -> None:
    if path is None or path.suffix == ".json":
        text = json.dumps({k: v.tolist() for k, v in outputs.items()}, default=_as_json)
        if path is None:
            print(text)
        else:
            path.write_text(text + "\n", encoding="utf-8")
        return
    arrays = {name: _without_objects(name, array) for name, array in outputs.items()}
    if path.suffix == ".npy":
        np.save(path, *arrays.values())
        return
    with zipfile.ZipFile(path, "w") as archive:  # np.savez would misread an output named `file`.
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _as_json(item: bytes | complex) -> Any:
    if isinstance(item, complex):
        return [item.real, item.imag]
    assert isinstance(item, bytes)
    try:
        return item.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(item).decode()}


def _without_objects(name: str, array: Array) -> Array:
    if array.dtype != STRING:
        return array
    if any(item.endswith(b"\0") for item in array.flat):
        raise InvalidArgumentError(
            f"NumPy's files would drop the NULs that end {name!r}: use .json"
        )
    return array.astype(np.bytes_)
