"""TensorFlow Text's ops that normalise text, split it into words, and trim it to fit a model."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import register
from repertory.graph.tensors import INDEX, INT64, Array, ArrayNamespace, string_array
from repertory.kernels.layout import read_scalar
from repertory.kernels.ragged import IrregularOp, check_splits, positions_in_rows, splits_of
from repertory.kernels.regexes import compile_regex
from repertory.kernels.strings import StringMap, StringOp, items_of
from repertory.mailbox.breathing import breathe

Token = tuple[bytes, int, int]
"""Its text, and the bytes of its source that it starts at and ends before."""

# Unicode's Default_Ignorable_Code_Point, which `unicodedata` lacks.
_IGNORABLE = re.compile(
    "[\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e\u2060-\u206f"
    "\u3164\ufe00-\ufe0f\ufeff\uffa0\ufff0-\ufff8\U0001bca0-\U0001bca3\U0001d173-\U0001d17a"
    "\U000e0000-\U000e0fff]"
)


def _to_text(data: bytes) -> str:
    """Bytes that are not UTF-8 are carried along, one to a character."""
    return data.decode(errors="surrogateescape")


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def token_tensors(rows: Iterable[Iterable[Token]]) -> tuple[Array, Array, Array, Array]:
    """The texts, starts and ends of all the tokens, and the splits between the rows."""
    listed = list(map(list, rows))
    texts, starts, ends = [*zip(*itertools.chain.from_iterable(listed), strict=True)] or [()] * 3
    splits = splits_of([len(row) for row in listed])
    return string_array(texts), np.array(starts, INT64), np.array(ends, INT64), splits


@functools.lru_cache(maxsize=2**14)
def _folded(character: str) -> str:
    """Unicode's NFKC_Casefold, which repeats its steps until they change nothing."""
    last, text = "", character
    while text != last:
        last, text = text, _IGNORABLE.sub("", unicodedata.normalize("NFKC", text).casefold())
        text = unicodedata.normalize("NFKC", text)
    return text


@register("CaseFoldUTF8", "input: string -> output: string")
class CaseFold(StringMap):
    def convert(self, data: bytes) -> bytes:
        if data.isascii():
            return data.lower()
        return _to_bytes(unicodedata.normalize("NFC", "".join(map(_folded, _to_text(data)))))


@register("NormalizeUTF8", "input: string -> output: string")
class Normalize(StringMap):
    normalization_form: str

    def convert(self, data: bytes) -> bytes:
        form: Any = self.normalization_form.upper()
        return _to_bytes(unicodedata.normalize(form, _to_text(data)))


@register(
    "RegexSplitWithOffsets",
    "input: string, delim_regex_pattern: string, keep_delim_regex_pattern: string -> "
    "tokens: string, begin_offsets: int64, end_offsets: int64, row_splits: int64",
)
class RegexSplit(StringOp):
    data_dependent = True

    def kernel(self, xp: ArrayNamespace, x: Array, delimiter: Array, kept: Array) -> Any:
        find = compile_regex(read_scalar(delimiter, "delim_regex_pattern")).search
        keeper = compile_regex(read_scalar(kept, "keep_delim_regex_pattern"))
        is_kept = functools.cache(lambda text: bool(keeper.pattern and keeper.fullmatch(text)))

        def split(text: bytes) -> Iterator[Token]:
            """Each search sees only what is left, so `^` matches after every delimiter."""
            done, view = 0, memoryview(text)
            while (match := find(view[done:])) and match.end():
                breathe()
                start, end = (done + place for place in match.span())
                if start > done:
                    yield text[done:start], done, start
                if is_kept(text[start:end]):
                    yield text[start:end], start, end
                done = end
            if done < len(text):
                yield text[done:], done, len(text)

        return token_tensors(map(split, items_of(x)))


@functools.lru_cache(maxsize=8)
def _words_between(bitmap: bytes) -> re.Pattern[str]:
    codes = np.flatnonzero(np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little"))
    spaces = re.escape("".join(map(chr, codes.tolist())))
    return re.compile(f"([^{spaces}]+)([{spaces}]?)" if spaces else "(?s)(.+)()")


@register(
    "TFText>WhitespaceTokenizeWithOffsetsV2",
    "input_values: string, input_config: string -> output_tokens: string, "
    "output_row_splits: int64, output_start_offsets: int32, output_end_offsets: int32",
)
class WhitespaceSplit(StringOp):
    """The config has a bit for each code point, which is set for spaces."""

    data_dependent = True

    def kernel(self, xp: ArrayNamespace, x: Array, config: Array) -> Any:
        words = _words_between(read_scalar(config, "input_config"))

        def split(data: bytes) -> Iterator[Token]:
            end = 0
            for letters, space in words.findall(_to_text(data)):
                # Models were trained on what TensorFlow gives: it drops one byte of a wide space.
                word = _to_bytes(letters) + _to_bytes(space)[:-1]
                start = data.index(word, end)
                yield word, start, (end := start + len(word))

        tokens, starts, ends, splits = token_tensors(map(split, items_of(x)))
        return tokens, splits, starts.astype(np.int32), ends.astype(np.int32)


@register(
    "TFText>RoundRobinTrim",
    "max_sequence_length: int32, input_values: N * T, input_row_splits: N * Tsplits -> "
    "values: N * T, row_splits: N * Tsplits",
    Tsplits=INDEX,
)
class RoundRobinTrim(IrregularOp):
    """The segments of each row take turns to keep one more value, until there is no room."""

    differentiable = False

    def kernel(self, xp: ArrayNamespace, room: Array, segments: Any, splits: Any) -> list[Array]:
        for values, own in zip(segments, splits, strict=True):
            check_splits(own, len(values))
        if len({len(own) for own in splits}) != 1:
            raise InvalidArgumentError("The segments to trim must have the same number of rows")
        lengths = np.diff(splits)
        kept, left = np.zeros_like(lengths), np.full(lengths.shape[1], room.item())
        while (wanting := (kept < lengths) & (left > 0)).any():
            share, spare = np.divmod(left, np.maximum(wanting.sum(axis=0), 1))
            turns = np.where(share, share, wanting.cumsum(axis=0) <= spare)
            taken = wanting * np.minimum(turns, lengths - kept)
            kept, left = kept + taken, left - taken.sum(axis=0)
        trimmed = []
        for values, own, counts in zip(segments, splits, kept, strict=True):
            rows, columns = positions_in_rows(counts)
            trimmed.append(values[own[rows] + columns])
        return [*trimmed, *(splits_of(counts, splits[0].dtype) for counts in kept)]
