"""The LevelDB table in which a checkpoint keeps its index, and the checksums that both use."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import google_crc32c

from repertory.errors import DataLossError
from repertory.formats.tf.decoding import read_varints
from repertory.mailbox.breathing import breathe

MAX_KEY_BYTES = 4096  # Keys share prefixes, so without a limit a small file could spell huge ones.
_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_TRAILER_BYTES = 5  # A compression type and a checksum follow each block.
_UNCOMPRESSED, _SNAPPY = 0, 1
_MAX_SNAPPY_RATIO = 22  # At best, three bytes stand for 64.
_CHUNK_BYTES = 2**20
_extend: Callable[[int, bytes], int] = google_crc32c.extend


def extend_checksum(checksum: int, data: bytes) -> int:
    for start in range(0, len(data), _CHUNK_BYTES):  # The library holds the GIL.
        breathe()
        checksum = _extend(checksum, data[start : start + _CHUNK_BYTES])
    return checksum


def masked(checksum: int) -> int:
    """A CRC32C as it is stored."""
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_table(data: bytes) -> dict[bytes, bytes]:
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise DataLossError("It is truncated, or is not a checkpoint's index")
    (_, _, index_start, index_size), _ = read_varints(data[-_FOOTER_BYTES:], 4)
    table: dict[bytes, bytes] = {}
    end = 0
    for _, location in _entries(_block(data, index_start, index_size)):
        (start, size), _ = read_varints(location, 2)
        if start < end:
            raise DataLossError("Its blocks overlap")
        table.update(_entries(_block(data, start, size)))
        end = start + size + _TRAILER_BYTES
    return table


def _block(data: bytes, start: int, size: int) -> bytes:
    end = start + size
    if end + _TRAILER_BYTES > len(data):
        raise DataLossError("A block lies outside the file")
    stored = int.from_bytes(data[end + 1 : end + _TRAILER_BYTES], "little")
    if masked(extend_checksum(0, data[start : end + 1])) != stored:
        raise DataLossError("A block does not match its checksum")
    if data[end] == _UNCOMPRESSED:
        return data[start:end]
    import cramjam

    (claimed,), _ = read_varints(data, 1, start)
    if data[end] != _SNAPPY or claimed > size * _MAX_SNAPPY_RATIO:
        raise DataLossError("A block is compressed in an unknown way")
    try:
        return bytes(cramjam.snappy.decompress_raw(data[start:end]))
    except cramjam.DecompressionError:
        raise DataLossError("A block does not decompress") from None


def _entries(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    restarts = int.from_bytes(data[-4:], "little")
    if (end := len(data) - 4 * (restarts + 1)) < 0:
        raise DataLossError("A block is shorter than its own footer")
    key, position = b"", 0
    while position < end:
        (shared, fresh, length), position = read_varints(data, 3, position)
        if shared > len(key) or shared + fresh > MAX_KEY_BYTES or position + fresh + length > end:
            raise DataLossError("An entry does not fit its block")
        key = key[:shared] + data[position : position + fresh]
        position += fresh + length
        yield key, data[position - length : position]
