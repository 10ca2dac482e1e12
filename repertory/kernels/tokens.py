"""Splitting strings into tokens, n-grams and Unicode characters."""

from __future__ import annotations

import codecs
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import INDEX, INT64, STRING, Array, ArrayNamespace, DType, string_array
from repertory.kernels.ragged import check_splits, sparse_rows, splits_of
from repertory.kernels.shape_patterns import match_shapes
from repertory.kernels.strings import StringOp, items_of
from repertory.mailbox.breathing import breathe

_SPARSE = "indices: int64, values: string, shape: int64"
_CHARACTERS = "input: string -> row_splits: Tsplits, char_values: int32"
_REPLACEMENT = 0xFFFD
_BYTE_ORDER_MARKS = {
    "utf-16": (codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE),
    "utf-32": (codecs.BOM_UTF32_BE, codecs.BOM_UTF32_LE),
}


class _Split(StringOp):
    data_dependent = True
    infers_partially = True

    def infer(self, x: Any, separator: Any) -> Any:
        return [(None, 2), (None,), (2,)]

    def split(self, text: bytes, separator: bytes) -> list[bytes]:
        raise NotImplementedError

    def split_all(self, texts: Iterable[bytes], separator: bytes) -> Iterable[list[bytes]]:
        return map(self.split, texts, itertools.repeat(separator))

    def kernel(self, xp: ArrayNamespace, x: Array, separator: Array) -> list[Array]:
        match_shapes(self.definition.name, "n,", x, separator)
        mark = separator.item()
        rows = list(self.split_all(items_of(x), mark))
        indices, shape = sparse_rows(np.fromiter(map(len, rows), INT64, len(rows)))
        tokens = np.fromiter(itertools.chain.from_iterable(rows), STRING, len(indices))
        return [indices, tokens, shape]


@register("StringSplit", f"input: string, delimiter: string -> {_SPARSE}")
class SplitOnAny(_Split):
    """Each byte of the delimiter splits. With none, each byte of the text is a token."""

    skip_empty: bool = True

    def split(self, text: bytes, separator: bytes) -> list[bytes]:
        if not (separator and text):
            return [text[i : i + 1] for i in range(len(text))]
        if len(separator) > 1:
            text = text.translate(bytes.maketrans(separator, separator[:1] * len(separator)))
        tokens = text.split(separator[:1])
        return [token for token in tokens if token] if self.skip_empty else tokens


@register("StringSplitV2", f"input: string, sep: string -> {_SPARSE}")
class Split(_Split):
    maxsplit: int = -1

    def split_all(self, texts: Iterable[bytes], separator: bytes) -> Iterable[list[bytes]]:
        if self.maxsplit >= 0:
            return super().split_all(texts, separator)
        return map(bytes.split, texts, itertools.repeat(separator or None))

    def split(self, text: bytes, separator: bytes) -> list[bytes]:
        if not self.maxsplit:
            return [text]
        tokens = text.split(separator or None, self.maxsplit)
        if not separator and self.maxsplit == len(tokens):
            tokens.append(b"")  # TensorFlow keeps what is left, even if that is nothing.
        return tokens


@register(
    "StringNGrams",
    "data: string, data_splits: Tsplits -> ngrams: string, ngrams_splits: Tsplits",
    Tsplits=INDEX,
)
class NGrams(StringOp):
    separator: bytes
    ngram_widths: tuple[int, ...]
    left_pad: bytes
    right_pad: bytes
    pad_width: int
    preserve_short_sequences: bool
    Tsplits: DType = INT64
    data_dependent = True

    def _ngrams(self, tokens: list[bytes]) -> list[bytes]:
        join = self.separator.join
        found: list[bytes] = []
        for width in self.ngram_widths:
            pad = width - 1 if self.pad_width < 0 else min(self.pad_width, width - 1)
            padded = [self.left_pad] * pad + tokens + [self.right_pad] * pad
            if width <= len(padded):
                found += map(join, zip(*[padded[i:] for i in range(width)], strict=False))
        if self.preserve_short_sequences and tokens and not found:
            pad = self.pad_width
            return [join([self.left_pad] * pad + tokens + [self.right_pad] * pad)]
        return found

    def kernel(self, xp: ArrayNamespace, data: Array, splits: Array) -> list[Array]:
        if min(self.ngram_widths, default=1) < 1:
            raise InvalidArgumentError("ngram_widths must contain positive values")
        tokens = data.ravel().tolist()
        if not (tokens and splits.size):
            return [string_array([]), np.zeros_like(splits)]
        check_splits(splits, len(tokens))
        rows = [self._ngrams(tokens[a:b]) for a, b in itertools.pairwise(items_of(splits))]
        ngrams = string_array(itertools.chain.from_iterable(rows))
        return [ngrams, splits_of([len(row) for row in rows], self.Tsplits)]


class _Unicode(StringOp):
    input_encoding: str = "UTF-8"
    output_encoding: str = "UTF-8"
    errors: str = "replace"
    replacement_char: int = _REPLACEMENT
    replace_control_characters: bool = False
    Tsplits: DType = INT64

    def _substitute(self, what: str) -> list[int]:
        if self.errors == "strict":
            raise InvalidArgumentError(f"Invalid {what}, and errors='strict'")
        return [] if self.errors == "ignore" else [self.replacement_char]

    def codec(self, name: str) -> str:
        try:
            "".encode(name)  # It refuses codecs that are not for text, such as zlib.
            return codecs.lookup(name).name
        except LookupError:
            raise InvalidArgumentError(f"Unknown text encoding {name!r}") from None

    def decode(self, text: bytes) -> Iterator[tuple[int, int]]:
        """Each character's code, and the offset of its first byte."""
        codec = self.codec(self.input_encoding)
        if codec in _BYTE_ORDER_MARKS and not text.startswith(_BYTE_ORDER_MARKS[codec]):
            codec += "-be"  # As Unicode has it. Python would assume this machine's order.
        decoder = codecs.getincrementaldecoder(codec)()
        start = position = 0
        while position < len(text):
            breathe()
            position += 1
            try:
                codes = [
                    *map(ord, decoder.decode(text[position - 1 : position], position == len(text)))
                ]
            except UnicodeDecodeError as error:
                decoder.reset()
                position = start + error.end
                codes = [-1]
            for code in codes:
                is_bad = code < 0 or (self.replace_control_characters and code < 0x20)
                for kept in self._substitute("formatting in the input") if is_bad else [code]:
                    yield kept, start
                start = position

    def decode_valid(self, x: Array) -> list[Array] | None:
        """The splits, codes and offsets of all the strings at once, if they are just UTF-8."""
        if self.replace_control_characters or self.codec(self.input_encoding) != "utf-8":
            return None
        texts = x.ravel().tolist()
        joined, edges = b"".join(texts), splits_of([*map(len, texts)])
        try:
            codes = np.frombuffer(joined.decode().encode("utf-32-le"), "<i4")
        except UnicodeDecodeError:
            return None
        starts = np.flatnonzero(np.frombuffer(joined + b" ", np.uint8) & 0xC0 != 0x80)
        splits = starts.searchsorted(edges)
        if (starts[splits] != edges).any():  # A character runs from one string into the next.
            return None
        return [splits, codes, starts[:-1] - np.repeat(edges[:-1], np.diff(splits))]

    def encode_rows(self, codes: Array, splits: Array) -> Array:
        spans = itertools.pairwise(items_of(splits))
        try:
            text, codec = (
                codes.astype("<i4").tobytes().decode("utf-32-le"),
                self.codec(self.output_encoding),
            )
        except UnicodeDecodeError:
            return string_array(self.encode(codes[a:b].tolist()) for a, b in spans)
        return string_array(text[a:b].encode(codec) for a, b in spans)

    def decode_rows(self, x: Array) -> list[Array]:
        if (decoded := self.decode_valid(x)) is not None:
            return decoded
        rows = [list(self.decode(text)) for text in items_of(x)]
        codes, starts = np.array([*itertools.chain.from_iterable(rows)], INT64).reshape(-1, 2).T
        return [splits_of([len(row) for row in rows]), codes, starts]

    def encode(self, codes: list[int]) -> bytes:
        valid: list[int] = []
        for code in codes:
            is_character = 0 <= code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF
            valid += [code] if is_character else self._substitute(f"code point {code}")
        return "".join(map(chr, valid)).encode(self.codec(self.output_encoding))


_POLICIES = {"strict", "replace", "ignore"}


@register("UnicodeDecode", _CHARACTERS, Tsplits=INDEX, errors=_POLICIES)
@register(
    "UnicodeDecodeWithOffsets",
    f"{_CHARACTERS}, char_to_byte_starts: int64",
    Tsplits=INDEX,
    errors=_POLICIES,
)
class UnicodeDecode(_Unicode):
    data_dependent = True

    def kernel(self, xp: ArrayNamespace, x: Array) -> list[Array]:
        pairs = zip(self.decode_rows(x), self.output_dtypes, strict=False)
        return [part.astype(dtype) for part, dtype in pairs]


@register(
    "UnicodeEncode",
    "input_values: int32, input_splits: Tsplits -> output: string",
    Tsplits=INDEX,
    errors=_POLICIES,
)
class UnicodeEncode(_Unicode):
    def infer(self, codes: Any, splits: Any) -> Any:
        return (max(match_shapes("UnicodeEncode", "n,s", codes, splits)["s"] - 1, 0),)

    def kernel(self, xp: ArrayNamespace, codes: Array, splits: Array) -> Array:
        self.infer(codes, splits)
        check_splits(splits, len(codes))
        return self.encode_rows(codes, splits)


@register("UnicodeTranscode", "input: string -> output: string", errors=_POLICIES)
class UnicodeTranscode(_Unicode):
    def infer(self, x: Any) -> Any:
        return x.shape

    def kernel(self, xp: ArrayNamespace, x: Array) -> Array:
        splits, codes, _ = self.decode_rows(x)
        return self.encode_rows(codes, splits).reshape(x.shape)
