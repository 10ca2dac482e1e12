"""Decoding sequences of class scores that were trained by connectionist temporal classification."""

from __future__ import annotations

import heapq
import itertools
import math
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import AttrDef
from repertory.graph.op import register
from repertory.graph.tensors import FLOAT32, FLOATING, INT64, Array, ArrayNamespace, DType
from repertory.kernels.ragged import IrregularOp, by_part, sparse_rows
from repertory.kernels.shape_patterns import match_shapes
from repertory.mailbox.breathing import breathe

_SIGNATURE = (
    "inputs: T, sequence_length: int32 -> decoded_indices: {0}int64, decoded_values: {0}int64, "
    "decoded_shape: {0}int64, log_probability: T"
)
_IMPOSSIBLE = -math.inf


class _Decoder(IrregularOp):
    T: DType = FLOAT32
    differentiable = False

    def check(self, logits: Array, lengths: Array) -> None:
        sizes = match_shapes(self.definition.name, "tnc,n", logits, lengths)
        if not (sizes["t"] and sizes["c"]) or (lengths > sizes["t"]).any():
            raise InvalidArgumentError(
                f"Sequences of lengths {lengths} do not fit logits of shape {list(logits.shape)}"
            )


@register("CTCGreedyDecoder", _SIGNATURE.format(""), T=FLOATING)
class GreedyDecoder(_Decoder):
    merge_repeated: bool = False
    blank_index: int = -1

    def kernel(self, xp: ArrayNamespace, logits: Array, lengths: Array) -> list[Array]:
        self.check(logits, lengths)
        steps, _, classes = logits.shape
        if not -classes <= self.blank_index < classes:
            raise InvalidArgumentError(f"There is no blank {self.blank_index} in {classes} classes")
        best = logits.argmax(axis=2).T.astype(INT64)
        within = np.arange(steps) < lengths[:, None]
        kept = within & (best != self.blank_index % classes)
        if self.merge_repeated:
            kept &= np.diff(best, prepend=-1) != 0
        indices, shape = sparse_rows(kept.sum(axis=1))
        scores = -logits.max(axis=2).T.sum(axis=1, where=within, keepdims=True)
        return [indices, best[kept], shape, scores]


def _log_sum(first: float, second: float) -> float:
    low, high = sorted((first, second))
    return high if low == _IMPOSSIBLE else high + math.log1p(math.exp(low - high))


class _Prefix:
    """Some labels, with the log probabilities of ending them in a blank and in the last label."""

    def __init__(self, parent: _Prefix | None, label: int) -> None:
        self.parent, self.label = parent, label
        self.children: dict[int, _Prefix] = {}
        self.score(_IMPOSSIBLE, _IMPOSSIBLE)
        self.remember()

    def score(self, in_blank: float, in_label: float) -> None:
        self.in_blank, self.in_label = in_blank, in_label
        self.total = _log_sum(in_blank, in_label)

    def remember(self) -> None:
        self.last_in_blank, self.last_total = self.in_blank, self.total

    def before(self, label: int) -> float:
        """The paths of the last step that `label` extends. A repeat needs a blank between."""
        return self.last_in_blank if label == self.label else self.last_total

    def labels(self) -> list[int]:
        labels, prefix = [], self
        while prefix.parent is not None:
            labels.append(prefix.label)
            prefix = prefix.parent
        return labels[::-1]

    def __lt__(self, other: _Prefix) -> bool:
        return self.total < other.total


def _advance(beam: list[_Prefix], scores: Array, width: int) -> list[_Prefix]:
    """One step of the search. What is pruned depends on the order, which is TensorFlow's."""
    listed = scores.tolist()
    for prefix in beam:
        prefix.remember()
    for prefix in beam:
        in_label = prefix.in_label
        if prefix.parent is not None:
            if prefix.parent.total > _IMPOSSIBLE:
                in_label = _log_sum(in_label, prefix.parent.before(prefix.label))
            in_label += listed[prefix.label]
        prefix.score(prefix.last_total + listed[-1], in_label)
    kept = sorted(beam)  # A heap, with the worst first.

    def bar() -> float:
        return kept[0].total if len(kept) == width else _IMPOSSIBLE

    for prefix in beam:
        breathe()
        if prefix.last_total <= bar():
            continue
        hopeful = np.flatnonzero(scores[:-1] + prefix.last_total > bar()).tolist()
        for label in sorted({*hopeful, *prefix.children}):
            child = prefix.children.get(label)
            if child is not None and child.total > _IMPOSSIBLE:
                continue
            if (total := listed[label] + prefix.before(label)) > bar():
                child = prefix.children[label] = child or _Prefix(prefix, label)
                child.score(_IMPOSSIBLE, total)
                if len(kept) == width:
                    heapq.heapreplace(kept, child).score(_IMPOSSIBLE, _IMPOSSIBLE)
                else:
                    heapq.heappush(kept, child)
            elif child is not None:
                child.remember()
    return sorted(kept, reverse=True)


@register(
    "CTCBeamSearchDecoder",
    _SIGNATURE.format("top_paths * "),
    T=FLOATING,
    beam_width=AttrDef("beam_width", "int", minimum=1),
    top_paths=AttrDef("top_paths", "int", minimum=1),
)
class BeamSearchDecoder(_Decoder):
    """The last class is the blank."""

    beam_width: int
    top_paths: int
    merge_repeated: bool = True

    def _search(self, logits: Array) -> list[_Prefix]:
        beam = [_Prefix(None, -1)]
        beam[0].score(0, _IMPOSSIBLE)
        for scores in logits - np.logaddexp.reduce(logits, axis=1, keepdims=True):
            beam = _advance(beam, scores, self.beam_width)
        if len(beam) < self.top_paths:
            raise InvalidArgumentError(f"The beam has {len(beam)} paths, not {self.top_paths}")
        return beam[: self.top_paths]

    def kernel(self, xp: ArrayNamespace, logits: Array, lengths: Array) -> list[Array]:
        self.check(logits, lengths)
        wide = logits.astype(np.float64)
        beams = [self._search(wide[: max(n, 0), row]) for row, n in enumerate(lengths.tolist())]
        paths: list[Any] = []
        for rank in range(self.top_paths):
            rows = [beam[rank].labels() for beam in beams]
            if self.merge_repeated:
                rows = [[label for label, _ in itertools.groupby(row)] for row in rows]
            indices, shape = sparse_rows([len(row) for row in rows])
            paths.append((indices, np.fromiter(itertools.chain(*rows), INT64), shape))
        totals = np.array([[prefix.total for prefix in beam] for beam in beams], self.T)
        return [*by_part(paths), totals.reshape(-1, self.top_paths)]
