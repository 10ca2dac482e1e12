"""Following paths through time: the likelihood of a labelling, and the beams of a search."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, FLOATING, INT32, Array, ArrayNamespace, DType
from repertory.graph.value import Value, ops
from repertory.kernels.layout import check_indices
from repertory.kernels.shape_patterns import match_shapes
from repertory.mailbox.breathing import breathe

_LOSS = (
    "inputs: T, labels_indices: int64, labels_values: int32, sequence_length: int32 -> "
    "loss: T, gradient: T"
)


def _arrivals(scores: Array, states: Array, *, merges: bool) -> Array:
    """For each step and state, the log probability of the paths that lead there.

    The states are the labels, with a blank before, between and after them.
    """
    is_label = np.arange(len(states)) % 2 == 1
    may_skip = is_label[2:] & ((states[2:] != states[:-2]) | (not merges))
    stay, skip = np.where(is_label & (not merges), -np.inf, 0), np.where(may_skip, 0, -np.inf)
    arrivals = np.full(scores.shape, -np.inf)
    arrivals[0, :2] = 0
    for step, (now, following) in enumerate(itertools.pairwise(arrivals)):
        breathe()
        here = now + scores[step]
        following[:] = here + stay
        following[1:] = np.logaddexp(following[1:], here[:-1])
        following[2:] = np.logaddexp(following[2:], here[:-2] + skip)
    return arrivals


@register("_CTCLoss", _LOSS, T=FLOATING)
class CtcLoss(Op):
    """The last class is the blank. A labelling that no path spells has an infinite loss."""

    T: DType = FLOAT32
    preprocess_collapse_repeated: bool = False
    ctc_merge_repeated: bool = True
    ignore_longer_outputs_than_inputs: bool = False
    portable = False
    fresh = True

    def infer(self, logits: Value, *others: Value) -> Any:
        return [logits.shape[1:2], logits.shape]

    def kernel(
        self, xp: ArrayNamespace, logits: Array, indices: Array, labels: Array, lengths: Array
    ) -> Any:
        sizes = match_shapes("CTCLoss", "tnc,k2,k,n", logits, indices, labels, lengths)
        check_indices(indices[:, 0], sizes["n"], "labels_indices")
        check_indices(lengths, sizes["t"] + 1, "sequence_length")
        losses, slopes = np.zeros(sizes["n"], logits.dtype), np.zeros_like(logits)
        for row, steps in enumerate(lengths.tolist()):
            own = self._labels(labels[indices[:, 0] == row], sizes["c"] - 1)
            if len(own) > steps and not self.ignore_longer_outputs_than_inputs:
                raise InvalidArgumentError(f"{steps} steps are not enough for {len(own)} labels")
            if steps and len(own) <= steps:
                losses[row], slopes[:steps, row] = self._loss(logits[:steps, row], own)
        return losses, slopes

    def _labels(self, given: Array, blank: int) -> Array:
        """Blanks may pad them."""
        if not given.size:
            raise InvalidArgumentError("Each sequence of the batch needs at least one label")
        if self.preprocess_collapse_repeated:
            given = given[np.diff(given, prepend=given[:1] - 1) != 0]
        labels = given[: np.count_nonzero(given < blank)]
        check_indices(labels, blank, "labels")
        return labels

    def _loss(self, logits: Array, labels: Array) -> tuple[float, Array]:
        logs = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
        states = np.full(2 * len(labels) + 1, logits.shape[1] - 1)
        states[1::2] = labels
        scores, merges = logs[:, states], self.ctc_merge_repeated
        onward = _arrivals(scores[::-1, ::-1], states[::-1], merges=merges)[::-1, ::-1]
        through = _arrivals(scores, states, merges=merges) + scores + onward
        total, slopes = np.logaddexp.reduce(through[0]), np.exp(logs)
        if total > -np.inf:
            np.subtract.at(slopes.T, states, np.exp(through - total).T)
        return -total, slopes


@register("CTCLoss", _LOSS, T=FLOATING)
class DifferentiableCtcLoss(CtcLoss):
    """The slopes come from the twin that has no gradient, so a second derivative raises."""

    def gradient(self, dys: list[Value], ys: list[Value], *inputs: Value) -> tuple[Value]:
        return (ops.ExpandDims(dys[0], -1) * ops._CTCLoss(*inputs, **self.attrs)[1],)


@register(
    "GatherTree Addons>GatherTree",
    "step_ids: T, parent_ids: T, max_sequence_lengths: int32, end_token: T -> beams: T",
    T={INT32},
)
class GatherTree(Op):
    """Each beam's tokens, traced back through its parents. All after an end token are that too."""

    portable = False
    differentiable = False
    fresh = True

    def infer(self, tokens: Value, *others: Value) -> Any:
        return tokens.shape

    def kernel(
        self, xp: ArrayNamespace, tokens: Array, parents: Array, lengths: Array, end: Array
    ) -> Array:
        sizes = match_shapes("GatherTree", "tnk,tnk,n,", tokens, parents, lengths, end)
        beams, places = np.full_like(tokens, end), np.indices(tokens.shape[1:])[1]
        for step in reversed(range(sizes["t"])):
            rows = np.flatnonzero(step < lengths)
            check_indices(chosen := places[rows], sizes["k"], "parent_ids")
            beams[step, rows] = tokens[step, rows[:, None], chosen]
            places[rows] = parents[step, rows[:, None], chosen]
        return np.where(np.logical_or.accumulate(beams == end), end, beams)
