"""Finding a model's files, keeping it within them, and saying what a wrong file is."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

from repertory.errors import (
    DataLossError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
)
from repertory.formats.tf.decoding import Decoder
from repertory.formats.tf.parsing import merge_gently
from repertory.formats.tf.schema import messages
from repertory.graph.tensors import Array
from repertory.mailbox.breathing import breathe

PathLike: TypeAlias = str | os.PathLike[str]

MAX_MESSAGE_BYTES = 2**31 - 1  # Protobuf's own limit.
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")

_SAVED_MODEL_START = b"\x08\x01\x12"  # Schema version 1, and then a graph.
_GRAPH_START = b"\n"  # A node.
_SPELT_OUT_ASSET = r"\{\s*\[type\.googleapis\.com/tensorflow\.AssetFileDef\]"
_LFS_POINTER = b"version https://git-lfs"
_EXPORT = "Load it in Keras and write a SavedModel with model.export('folder')"
_HDF5 = f"a Keras HDF5 file. {_EXPORT}"
_KERAS = f"a Keras archive. {_EXPORT}"
_WRAP = "Load the SavedModel that it was converted from, or wrap its own runtime in @rp.kernel"
_TFLITE = f"a TensorFlow Lite model. {_WRAP}"
_ONNX = f"an ONNX model. {_WRAP}"
_CHECKPOINT = "part of a checkpoint, which has no signatures. Export the model as a SavedModel"
_ARCHIVE = "an archive. Unpack it, and load the folder that holds saved_model.pb"
_BY_SUFFIX = {
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".keras": _KERAS,
    ".tflite": _TFLITE,
    ".onnx": _ONNX,
    ".index": _CHECKPOINT,
    ".meta": _CHECKPOINT,
    ".ckpt": _CHECKPOINT,
}
_BY_CONTENT = {
    rb"\x89HDF": _HDF5,
    rb"....TFL3": _TFLITE,
    rb"PK\x03\x04.*(metadata|config)\.json": _KERAS,
    rb"PK\x03\x04|\x1f\x8b": _ARCHIVE,
    rb"\x08[\x03-\x20][\x12\x3a]": _ONNX,  # An IR version, where a SavedModel has a 1.
    rb"(?i:\s*<(!doctype|html))": "a web page. Download the model's raw file instead",
}


class Folder:
    """A model's folder. Whatever it names has to lie in there, once links are followed."""

    def __init__(self, path: Path, allow_links_to: PathLike | None = None) -> None:
        self.path = path.absolute()
        self._allowed = [real := path.resolve(), *_hub_blobs(real)]
        if allow_links_to:
            self._allowed.append(as_path(allow_links_to).resolve())

    def open(self, name: PathLike) -> BinaryIO:
        return open_file(self.locate(name))

    def locate(self, name: PathLike) -> Path:
        if "\0" in os.fspath(name):
            raise InvalidArgumentError(f"The model names the impossible file {name!r}")
        path = self.path / name
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(root) for root in self._allowed):
            raise PermissionDeniedError(
                f"{path} leads to {real}, outside the model's folder. If you trust the model with "
                "the folder that it leads to, name that in allow_links_to= (--allow-links-to)"
            )
        return path


def _hub_blobs(folder: Path) -> list[Path]:
    """In a Hugging Face cache, a repository's files are links into its own `blobs` folder."""
    return [
        parent.parent / "blobs"
        for parent in folder.parents
        if parent.name == "snapshots" and parent.parent.name.startswith("models--")
    ]


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise InvalidArgumentError(f"Expected the path of a model, but got {path!r:.80}")
    if not os.path.exists(found := Path(os.path.expanduser(path))):
        hint = ". Download the model first, and give its local path" * ("://" in os.fspath(path))
        raise NotFoundError(f"{path} does not exist{hint}")
    return found


@contextlib.contextmanager
def reporting_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kinds: dict[type, type[Error]] = {
            FileNotFoundError: NotFoundError,
            PermissionError: PermissionDeniedError,
        }
        kind = kinds.get(type(error), InvalidArgumentError)
        raise kind(f"Cannot read {error.filename or path}: {error.strerror}") from None


def open_file(path: Path) -> BinaryIO:
    with reporting_os_errors(path):
        if not path.exists():
            raise NotFoundError(f"{path} is missing. Copy or download the whole model again")
        if not path.is_file():  # A pipe or a device might never end.
            raise InvalidArgumentError(f"{path} is not a regular file")
        file = path.open("rb")
    # With anything buffered, reading the whole file would copy it again, and hold the GIL.
    if file.raw.read(len(_LFS_POINTER)) == _LFS_POINTER:
        file.close()
        raise DataLossError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its checkout"
        )
    file.raw.seek(0, os.SEEK_SET)
    return file


def is_saved_model(path: Path) -> bool:
    """As opposed to a frozen graph, which is often named saved_model.pb too."""
    if path.is_dir() or path.name == "saved_model.pbtxt":
        return True
    with open_file(path) as file:
        head = file.read(len(_SAVED_MODEL_START))
    is_named_so = path.name == "saved_model.pb" and not head.startswith(_GRAPH_START)
    return is_named_so or head == _SAVED_MODEL_START


def _refuse_part_of_model(path: Path) -> None:
    """For the files and folders that TensorFlow writes beside saved_model.pb."""
    model = path.absolute().parent
    model = model.parent if model.name == "variables" else model
    is_part = path.stem in ("variables", "assets", "fingerprint", "keras_metadata")
    if is_part and any((model / name).exists() for name in SAVED_MODEL_FILES):
        raise InvalidArgumentError(f"{path} is only a part of a SavedModel. Load {model}")


def refuse_other_formats(path: Path) -> None:
    _refuse_part_of_model(path)
    with open_file(path) as file:
        head = file.read(64)
    matches = (what for magic, what in _BY_CONTENT.items() if re.match(magic, head, re.DOTALL))
    if what := _BY_SUFFIX.get(path.suffix.lower()) or next(matches, None):
        raise InvalidArgumentError(f"{path} is not a SavedModel or a GraphDef, but {what}.")


def refuse_other_contents(folder: Path) -> None:
    _refuse_part_of_model(folder)
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in _BY_SUFFIX and path.is_file():
            refuse_other_formats(path)


def read_message(path: Path, kind: str) -> tuple[Any, Decoder]:
    """Parse a file as a `kind`. A name that ends in `txt` says that it is in the text format."""
    from google.protobuf.message import DecodeError

    refuse_other_formats(path)
    with open_file(path) as file:
        if (size := path.stat().st_size) > MAX_MESSAGE_BYTES:
            raise ResourceExhaustedError(f"{path} has {size} bytes, but a graph is under 2 GiB")
        data = file.read()
    is_text = path.suffix.lower().endswith(("txt", "textproto"))
    parsed, contents = getattr(messages(), kind)(), list[Array]()
    try:
        merge_gently(parsed, memoryview(_as_binary(data, kind) if is_text else data), contents)
        return parsed, Decoder(contents)
    except (DecodeError, UnicodeError, RecursionError) as error:
        form = "UTF-8 text" if is_text else "binary (the text form's name ends in .pbtxt)"
        raise DataLossError(
            f"{path} is truncated or corrupt, or is not a {kind} in {form}. "
            f"Copy or export it again. ({error!s:.200})"
        ) from None


def _as_binary(data: bytes, kind: str) -> bytes:
    from google.protobuf import message, text_format

    # Some versions of protobuf spell out a packed message, under the URL of its type.
    text = re.sub(_SPELT_OUT_ASSET, "{ asset", data.decode("utf-8-sig"))
    parsed = getattr(messages(for_text=True), kind)()
    try:
        text_format.MergeLines(_lines(text), parsed, allow_unknown_field=True)
    except text_format.ParseError as error:
        raise message.DecodeError(error) from None
    return bytes(parsed.SerializeToString())


def _lines(text: str) -> Iterator[str]:
    for line in text.split("\n"):
        breathe()
        yield line
