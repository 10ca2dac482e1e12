"""TensorFlow Text's ops that cut text into the pieces of a vocabulary: WordPiece, SentencePiece."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.graph.op import register
from repertory.graph.tensors import INDEX, INT32, INT64, STRING, Array, DType, string_array
from repertory.kernels.extras import NeedsExtra
from repertory.kernels.ragged import check_splits, splits_of
from repertory.kernels.strings import items_of
from repertory.kernels.tables import Table, TableHandle, TableReader, register_reader
from repertory.kernels.text_splitting import Token, token_tensors
from repertory.mailbox.breathing import breathe

_CHARACTER = re.compile(  # One that is cut short still counts as one.
    rb"(?s)[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{1,2}|[\xf0-\xf4][\x80-\xbf]{1,3}|."
)
_OPTIONS = "add_bos: bool, add_eos: bool, reverse: bool"


@register_reader(
    "WordpieceTokenizeWithOffsets",
    "input_values: string, vocab_lookup_table: resource -> output_values: string, "
    "output_row_lengths: int64, start_values: int64, limit_values: int64",
    output_row_partition_type={"row_lengths", "row_splits"},
)
class Wordpiece(TableReader):
    suffix_indicator: bytes
    max_bytes_per_word: int
    max_chars_per_token: int = 0
    use_unknown_token: bool
    unknown_token: bytes
    split_unknown_characters: bool = False
    output_row_partition_type: str = "row_lengths"

    def consult(self, table: Table, words: Array) -> Any:
        pieces_of = functools.cache(functools.partial(self._pieces, table.check(STRING, INT64)))
        pieces, starts, ends, splits = token_tensors(map(pieces_of, items_of(words)))
        has_splits = self.output_row_partition_type == "row_splits"
        return pieces, splits if has_splits else np.diff(splits), starts, ends

    def _unknown(self, text: bytes) -> bytes:
        return self.unknown_token if self.use_unknown_token else text

    def _pieces(self, table: Table, word: bytes) -> list[Token]:
        """Each is the longest that the vocabulary has at its place."""
        if len(word) > self.max_bytes_per_word:  # TensorFlow gives it its stand-in's length.
            return [(self._unknown(word), 0, len(self._unknown(word)))]
        bounds = [0, *itertools.accumulate(map(len, _CHARACTER.findall(word)))]
        reach = self.max_chars_per_token if self.max_chars_per_token > 0 else len(word)
        pieces, first = [], 0
        while (start := bounds[first]) < len(word):
            breathe()
            prefix = self.suffix_indicator if start else b""
            for last in range(min(first + reach, len(bounds) - 1), first, -1):
                if table.holds(piece := prefix + word[start : bounds[last]]):
                    break
            else:
                if not self.split_unknown_characters:
                    return [(self._unknown(word), 0, len(word))]
                piece = prefix + self._unknown(word[start : bounds[last]])
            pieces.append((piece, start, bounds[first := last]))
        return pieces


@register("SentencepieceOp", "-> handle: resource")
class SentencepieceHandle(TableHandle):
    """A loaded model keeps the serialised SentencePiece model as the one value of a table."""

    model: bytes = b""
    key_dtype: DType = INT64
    value_dtype: DType = STRING


@functools.lru_cache(maxsize=8)
def _processor(model: bytes) -> Any:
    import sentencepiece

    try:
        processor = sentencepiece.SentencePieceProcessor()
        processor.LoadFromSerializedProto(model)
    except RuntimeError as error:
        raise InvalidArgumentError(f"The SentencePiece model is not valid: {error}") from None
    return processor


class _Sentencepiece(TableReader, NeedsExtra):
    extra = "text"

    def consult(self, table: Table, *inputs: Array) -> Any:
        try:
            return self.process(_processor(table.check(INT64, STRING).values.item()), *inputs)
        except IndexError:
            raise InvalidArgumentError("An id is outside the SentencePiece vocabulary") from None

    def process(self, processor: Any, *inputs: Array) -> Any:
        raise NotImplementedError


def _each(function: Callable[[Any], Any], x: Array, dtype: DType) -> Array:
    return np.fromiter(map(function, items_of(x)), dtype, x.size).reshape(x.shape)


@register_reader(
    "SentencepieceTokenizeOp",
    f"sp_handle: resource, input: string, nbest_size: int32, alpha: float, {_OPTIONS} -> "
    "output_values: out_type, output_splits: Tsplits",
    out_type={INT32, STRING},
    Tsplits=INDEX,
)
class Tokenize(_Sentencepiece):
    out_type: DType = INT32
    Tsplits: DType = INT64
    return_nbest: bool = False

    def process(self, processor: Any, *inputs: Array) -> Any:
        texts, choices, _, add_bos, add_eos, reverse = inputs
        if self.return_nbest or not np.isin(choices, (0, 1)).all():
            raise UnimplementedError("SentencePiece gives only its best split: use nbest_size=0")
        head, tail = [processor.bos_id()] * bool(add_bos), [processor.eos_id()] * bool(add_eos)
        if -1 in head + tail:
            raise InvalidArgumentError("The SentencePiece model has no piece to start or end with")
        encode = processor.encode_as_ids
        if self.out_type == STRING:
            encode = processor.encode_as_pieces
            head, tail = processor.id_to_piece(head), processor.id_to_piece(tail)
        rows = [[*head, *encode(text), *tail][:: -1 if reverse else 1] for text in items_of(texts)]
        flat = itertools.chain.from_iterable(rows)
        values = _as_strings(flat) if self.out_type == STRING else np.fromiter(flat, INT32)
        return values, splits_of([len(row) for row in rows], self.Tsplits)


def _as_strings(texts: Any) -> Array:
    """The library answers in `str` or in `bytes`, as it was asked."""
    return string_array(text if type(text) is bytes else text.encode() for text in texts)


@register_reader(
    "SentencepieceDetokenizeOp",
    f"sp_handle: resource, input_values: T, input_splits: Tsplits, {_OPTIONS} -> output: string",
    T={INT32, STRING},
    Tsplits=INDEX,
)
class Detokenize(_Sentencepiece):
    T: DType = INT32
    Tsplits: DType = INT64

    def process(self, processor: Any, *inputs: Array) -> Array:
        values, splits, _, _, reverse = inputs
        check_splits(splits, len(values))
        rows = (values[start:end] for start, end in itertools.pairwise(items_of(splits)))
        return _as_strings(processor.decode(row[:: -1 if reverse else 1].tolist()) for row in rows)


@register_reader("SentencepieceVocabSizeOp", "sp_handle: resource -> vocab_size: int32")
class VocabularySize(_Sentencepiece):
    def process(self, processor: Any, *inputs: Array) -> Array:
        return np.array(processor.vocab_size(), INT32)


@register_reader("SentencepieceIdToStringOp", "sp_handle: resource, input: int32 -> values: string")
class IdToPiece(_Sentencepiece):
    def process(self, processor: Any, *inputs: Array) -> Array:
        return _each(lambda number: processor.id_to_piece(number).encode(), inputs[0], STRING)


@register_reader("SentencepieceStringToIdOp", "sp_handle: resource, input: string -> values: int32")
class PieceToId(_Sentencepiece):
    def process(self, processor: Any, *inputs: Array) -> Array:
        return _each(processor.piece_to_id, inputs[0], INT32)
