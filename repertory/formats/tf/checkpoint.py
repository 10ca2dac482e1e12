"""Reads tensors from a checkpoint: an index, and shards of raw values."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from repertory.errors import DataLossError, InvalidArgumentError, NotFoundError, UnimplementedError
from repertory.formats.tf.decoding import (
    Unsupported,
    decode_dtype,
    decode_sizes,
    from_bytes,
    read_varints,
    split_strings,
)
from repertory.formats.tf.folder import Folder
from repertory.formats.tf.schema import DATA_TYPES, messages
from repertory.formats.tf.sorted_table import extend_checksum, masked, read_table
from repertory.graph.tensors import STRING, Array, frozen

_CHUNK_BYTES = 2**20
_STRING, _VARIANT = DATA_TYPES.index("string"), DATA_TYPES.index("variant")

Region = tuple[slice, ...]


class Checkpoint:
    """Every size in the index is checked against the shards when it is opened."""

    def __init__(self, folder: Folder, prefix: str, files: contextlib.ExitStack) -> None:
        self._index = folder.path / f"{prefix}.index"
        if not self._index.exists() and self._index.with_suffix("").is_file():
            raise UnimplementedError(
                f"{folder.path / prefix} is in the V1 checkpoint format, which is not supported. "
                "Export the model again with TensorFlow's default Saver"
            )
        with folder.open(self._index) as file, _blaming(self._index):
            table = read_table(file.read())
            header = messages().CheckpointHeader.FromString(table.pop(b"", b""))
            parse = messages().CheckpointEntry.FromString
            self._entries = {key: parse(value) for key, value in table.items()}
        if header.endianness:
            raise UnimplementedError(f"{self._index} is big-endian. Export it on another machine")
        self._unverified = {key for key, entry in self._entries.items() if not entry.slices}
        self._shards: dict[int, BinaryIO] = {}
        self._whole: tuple[bytes, Array] | None = None  # Slices of one tensor are read in a row.
        stored = sorted((e.shard_id, e.offset, e.size) for e in self._entries.values() if e.size)
        for shard, places in itertools.groupby(stored, key=lambda place: place[0]):
            name = f"{prefix}.data-{shard:05}-of-{header.num_shards:05}"
            self._shards[shard] = files.enter_context(folder.open(name))
            self._check_places(self._shards[shard], list(places))

    def _check_places(self, shard: BinaryIO, places: Sequence[tuple[int, int, int]]) -> None:
        end = 0
        with _blaming(self._index):
            for _, offset, size in places:
                if offset < end or size < 0:
                    raise DataLossError("Its tensors overlap")
                end = offset + size
        with _blaming(shard.name):
            if end > (length := os.fstat(shard.fileno()).st_size):
                raise DataLossError(f"It is truncated: it has {length} bytes, but needs {end}")

    def require(self, key: bytes) -> None:
        if key not in self._entries:
            raise NotFoundError(
                f"Key {_show(key)} is not found in {self._index}. The checkpoint belongs to "
                "another model, or to another export of this one"
            )

    def read(self, key: bytes, part: bytes = b"") -> Array:
        """A read-only tensor. `part` is RestoreV2's text for a slice, as in `8 3 0,4:-`."""
        self.require(key)
        entry = self._entries[key]
        with _blaming(self._index):
            shape = decode_sizes(entry.shape)
        if not part:
            return self._assemble(key, entry, shape) if entry.slices else self._read_stored(key)
        region = _parse_region(part, shape)
        for piece in entry.slices:
            if _region(piece, shape) == region:
                return self._read_piece(key, piece, shape)
        if self._whole is None or self._whole[0] != key:
            self._whole = (key, self.read(key))
        return frozen(self._whole[1][(*region, ...)])

    def verify_the_rest(self) -> None:
        """Check what nobody has read, such as an optimiser's state, without keeping it."""
        for key in sorted(self._unverified):
            entry = self._entries[key]
            if entry.dtype == _STRING:
                self._read_stored(key)
            elif entry.dtype != _VARIANT:  # Its checksum is of a form that we do not parse.
                checksum = 0
                for start in range(0, entry.size, _CHUNK_BYTES):
                    chunk = self._bytes(entry, start, min(_CHUNK_BYTES, entry.size - start))
                    checksum = extend_checksum(checksum, chunk)
                with self._blaming_shard(entry):
                    _compare(key, entry, checksum)

    def _bytes(self, entry: Any, start: int, size: int) -> bytes:
        if not size:
            return b""
        shard = self._shards[entry.shard_id]
        shard.seek(entry.offset + start)
        return shard.read(size)

    def _blaming_shard(self, entry: Any) -> contextlib.AbstractContextManager[None]:
        shard = self._shards.get(entry.shard_id)
        return _blaming(self._index if shard is None else shard.name)

    def _read_stored(self, key: bytes) -> Array:
        entry = self._entries[key]
        self._unverified.discard(key)
        try:
            dtype = decode_dtype(entry.dtype)
            if dtype.names:
                raise Unsupported(dtype.names[0])
        except Unsupported as what:
            raise UnimplementedError(f"Tensor {_show(key)} is {what}: not supported") from None
        data = self._bytes(entry, 0, entry.size)
        with self._blaming_shard(entry):
            shape = decode_sizes(entry.shape)
            if dtype != STRING:
                _compare(key, entry, extend_checksum(0, data))
                return from_bytes(data, entry.dtype, shape)
            # The lengths are stored as varints, but their checksum is taken at a fixed width.
            lengths, start = read_varints(data, math.prod(shape))
            widths = b"".join(n.to_bytes(4 if n < 2**32 else 9, "little")[:8] for n in lengths)
            _compare(key, entry, extend_checksum(extend_checksum(0, widths), data[start:]))
            return split_strings(data[start + 4 :], lengths, shape)

    def _read_piece(self, key: bytes, piece: Any, shape: tuple[int, ...]) -> Array:
        piece_key = _piece_key(key, piece)
        is_stored = piece_key in self._unverified or (
            piece_key in self._entries and not self._entries[piece_key].slices
        )
        array = self._read_stored(piece_key) if is_stored else None
        with _blaming(self._index):
            sizes = tuple(part.stop - part.start for part in _region(piece, shape))
            if array is None or array.shape != sizes:
                raise DataLossError(f"A slice of {_show(key)} is missing, or has the wrong shape")
        return array

    def _assemble(self, key: bytes, entry: Any, shape: tuple[int, ...]) -> Array:
        regions = [_region(piece, shape) for piece in entry.slices]
        distinct = {_piece_key(key, piece): piece for piece in entry.slices}
        pieces = [self._read_piece(key, piece, shape) for piece in distinct.values()]
        misfit = DataLossError(f"The slices of {_show(key)} do not make up one tensor")
        with _blaming(self._index):
            if len(pieces) != len(regions) or sum(p.size for p in pieces) != math.prod(shape):
                raise misfit
            whole: Array = np.empty(shape, pieces[0].dtype)
            covered = np.zeros(shape, bool)
            for region, piece in zip(regions, pieces, strict=True):
                if piece.dtype != whole.dtype or covered[region].shape != piece.shape:
                    raise misfit
                whole[(*region, ...)], covered[region] = piece, True
            if not covered.all():
                raise misfit
        whole.flags.writeable = False
        return whole


@contextlib.contextmanager
def _blaming(path: Path | str) -> Iterator[None]:
    try:
        yield
    except (DataLossError, DecodeError) as error:
        raise DataLossError(f"{path} is corrupt. {error}. Copy or download it again") from None


def _show(key: bytes) -> str:
    return repr(key.decode(errors="replace"))


def _compare(key: bytes, entry: Any, checksum: int) -> None:
    if masked(checksum) != entry.crc32c:
        raise DataLossError(f"Tensor {_show(key)} does not match its checksum")


def _region(piece: Any, shape: tuple[int, ...]) -> Region:
    if len(piece.extent) != len(shape) or any(e.start < 0 or e.length < 0 for e in piece.extent):
        raise DataLossError(f"A slice in the checkpoint does not fit the shape {list(shape)}")
    return tuple(
        slice(extent.start, extent.start + extent.length if extent.HasField("length") else size)
        for extent, size in zip(piece.extent, shape, strict=True)
    )


def _parse_region(text: bytes, shape: tuple[int, ...]) -> Region:
    try:
        *sizes, extents = text.split()
        region = []
        for extent, size in zip(extents.split(b":"), shape, strict=True):
            start, length = (0, size) if extent == b"-" else map(int, extent.split(b","))
            region.append(slice(start, start + length))
        if tuple(map(int, sizes)) == shape and all(
            0 <= part.start <= part.stop <= size for part, size in zip(region, shape, strict=True)
        ):
            return tuple(region)
    except ValueError:
        pass
    raise InvalidArgumentError(f"Slice {_show(text)} does not fit the saved shape {list(shape)}")


def _piece_key(key: bytes, piece: Any) -> bytes:
    """Where the index has a slice: its tensor's name and its extents, in an ordered code."""
    name = b"".join({0: b"\0\xff", 255: b"\xff\0"}.get(byte, bytes([byte])) for byte in key)
    code = b"\0" + name + b"\0\1" + (bytes([1, len(piece.extent)]) if piece.extent else b"\0")
    for extent in piece.extent:
        code += _ordered(extent.start)
        code += _ordered(extent.length) if extent.HasField("length") else b"\x7f"  # That is -1.
    return code


def _ordered(number: int) -> bytes:
    """As many leading 1 bits as bytes, then a 0 bit, then the number."""
    size = number.bit_length() // 7 + 1
    return (((1 << size) - 1) << 7 * size | number).to_bytes(size, "big")
