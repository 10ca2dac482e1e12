"""Models that prepare their own text with TensorFlow Text, as those of TensorFlow Hub do."""

import io
from pathlib import Path

import numpy as np
import sentencepiece
import tensorflow as tf
import tensorflow_text as text

from tests.models.recipes.recording import record_function, strings

TEXTS = strings(
    "The cats, sat!",
    "",
    " Ünï\xadcode\u3000the 漢字 ﬁx STRAẞE ΐ İ\u0345\u0301 ",
    "unsat catsx catscatscatscats\tcats",
    b"the \xff\xc3 cat",
)


def write_pieces():
    pieces = "[PAD] [UNK] [CLS] [SEP] the cat ##s sat , un ##i ##sat ##cats 漢 ##字 Ü"
    Path("pieces.txt").write_text(pieces.replace(" ", "\n"))
    return "pieces.txt"


def text_bert(case):
    root = tf.Module()
    root.bert = text.BertTokenizer(write_pieces(), lower_case=True)

    def prepare(texts):
        ids = root.bert.tokenize(texts).merge_dims(-2, -1)
        segments = text.RoundRobinTrimmer(8).trim([ids, ids[:, :1]])
        return text.pad_model_inputs(text.combine_segments(segments, 2, 3)[0], 14)

    record_function(case, root, prepare, {"texts": TEXTS}, {"texts": strings("")})


def text_wordpiece(case):
    root = tf.Module()
    root.tokenizers = [
        text.WordpieceTokenizer(write_pieces(), token_out_type=tf.string, **options)
        for options in (
            {"max_bytes_per_word": 12},
            {"split_unknown_characters": True, "max_chars_per_token": 3},
            {"split_unknown_characters": True, "unknown_token": None},
        )
    ]

    def prepare(texts):
        words, *offsets = text.WhitespaceTokenizer().tokenize_with_offsets(texts)
        parts = text.regex_split_with_offsets(texts, r"^s|at|\pP|\s+", r"\pP")
        return [
            (words, offsets, parts, text.RoundRobinTrimmer(7).trim([words, parts[0]])),
            [tokenizer.tokenize_with_offsets(words.values) for tokenizer in root.tokenizers],
            (text.case_fold_utf8(texts), text.normalize_utf8(texts, "nfkd")),
        ]

    record_function(case, root, prepare, {"texts": TEXTS}, {"texts": strings("")})


def text_sentencepiece(case):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "a dog barks at cats"] * 9),
        model_writer=model,
        vocab_size=22,
        normalization_rule_name="identity",  # The usual rules take 240 kB.
    )
    root = tf.Module()
    root.ids = text.SentencepieceTokenizer(model.getvalue())
    root.pieces = text.SentencepieceTokenizer(
        model.getvalue(), tf.string, add_bos=True, add_eos=True, reverse=True
    )

    def prepare(texts):
        ids, pieces = root.ids.tokenize(texts), root.pieces.tokenize(texts)
        return [
            (ids, pieces, root.ids.detokenize(ids), root.pieces.detokenize(pieces)),
            (root.ids.vocab_size(), root.ids.id_to_string(np.arange(5, dtype=np.int32))),
            root.ids.string_to_id(pieces),
        ]

    record_function(case, root, prepare, {"texts": TEXTS})
