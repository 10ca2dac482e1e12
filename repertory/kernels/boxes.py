"""Non-maximum suppression of overlapping boxes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, FLOATING, INT32, Array, ArrayNamespace, DType
from repertory.kernels.shape_patterns import match_shapes
from repertory.mailbox.breathing import breathe

_Overlaps = Callable[[Array, Any], Array]
_BLOCK = 128
_BOXES = "boxes: T, scores: T, max_output_size: int32"
_THRESHOLDS = "iou_threshold: T_threshold, score_threshold: T_threshold"
_INDICES = "selected_indices: int32"


def _intersections_over_unions(boxes: Array) -> _Overlaps:
    y0, x0, y1, x1 = boxes.astype(np.float32, copy=False).T
    top, left = np.minimum(y0, y1), np.minimum(x0, x1)
    bottom, right = np.maximum(y0, y1), np.maximum(x0, x1)
    areas = (bottom - top) * (right - left)

    def overlaps(others: Array, box: Any) -> Array:
        height = np.minimum(bottom[others], bottom[box]) - np.maximum(top[others], top[box])
        width = np.minimum(right[others], right[box]) - np.maximum(left[others], left[box])
        shared = np.maximum(height, 0) * np.maximum(width, 0)
        return np.fmax(shared / (areas[others] + areas[box] - shared), 0)

    return overlaps


def _suppress(overlaps: _Overlaps, scores: Array, limit: int, most: Any, floor: Any) -> Array:
    """Pick boxes greedily. Candidates come a block at a time, so most are never looked at."""
    candidates = np.flatnonzero(scores > floor)
    candidates = candidates[(-scores[candidates]).argsort(stable=True)]
    picked: list[int] = []
    for start in range(0, len(candidates), _BLOCK):
        if len(picked) >= limit:
            break
        breathe()
        block = candidates[start : start + _BLOCK]
        if picked:
            block = block[~(overlaps(block, np.array(picked)[:, None]) > most).any(axis=0)]
        hides = np.packbits(overlaps(block, block[:, None]) > most, axis=1, bitorder="little")
        hidden = 0  # A bit for each box of the block.
        for place, box in enumerate(block.tolist()):
            if not hidden >> place & 1:
                picked.append(box)
                hidden |= int.from_bytes(hides[place].tobytes(), "little")
    return np.array(picked[: max(limit, 0)], INT32)


def _suppress_softly(
    overlaps: _Overlaps, scores: Array, limit: int, floor: Any, sigma: Any
) -> list[Array]:
    """An overlap lowers a score and does not end it. Return the picks and their scores."""
    candidates = np.flatnonzero(scores > floor)
    current = scores[candidates]
    picked: list[int] = []
    picked_scores = []
    while len(picked) < limit and len(candidates):
        breathe()
        # TensorFlow ranks a negative score as it first was, though overlaps raise it towards zero.
        best = np.minimum(current, scores[candidates]).argmax()
        picked.append(candidates[best])
        picked_scores.append(current[best])
        overlap = overlaps(candidates, candidates[best])
        current = current * np.exp(-0.5 / sigma * overlap * overlap)
        kept = current > floor
        kept[best] = False
        candidates, current = candidates[kept], current[kept]
    return [np.array(picked, INT32), np.array(picked_scores, scores.dtype)]


def _check_overlap(threshold: Any) -> None:
    if not 0 <= threshold <= 1:
        raise InvalidArgumentError(f"iou_threshold must be in [0, 1], but is {threshold}")


def _padded(rows: Array, length: int) -> Array:
    return np.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1))


class _Suppression(Op):
    data_dependent = True
    portable = False
    differentiable = False
    infers_partially = True

    def infer(self, *inputs: Any) -> Any:
        """Vectors of picks, and then their count if there are several results."""
        count = len(self.output_dtypes)
        return (None,) if count == 1 else [(None,)] * (count - 1) + [()]


@register(
    "NonMaxSuppression",
    f"boxes: float, scores: float, max_output_size: int32 -> {_INDICES}",
    iou_threshold=0.5,
)
@register("NonMaxSuppressionV2", f"{_BOXES}, iou_threshold: T_threshold -> {_INDICES}")
@register("NonMaxSuppressionV3", f"{_BOXES}, {_THRESHOLDS} -> {_INDICES}")
@register("NonMaxSuppressionV4", f"{_BOXES}, {_THRESHOLDS} -> {_INDICES}, valid_outputs: int32")
@register(
    "NonMaxSuppressionV5",
    f"{_BOXES}, iou_threshold: T, score_threshold: T, soft_nms_sigma: T -> "
    f"{_INDICES}, selected_scores: T, valid_outputs: int32",
)
class NonMaxSuppression(_Suppression):
    T: DType = FLOAT32
    T_threshold: DType = FLOAT32
    pad_to_max_output_size: bool = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not FLOATING.issuperset((self.T, self.T_threshold)):
            raise InvalidArgumentError("Boxes, scores and thresholds must be floats")

    def kernel(self, xp: ArrayNamespace, boxes: Array, scores: Array, *scalars: Array) -> Any:
        match_shapes(self.definition.name, "n4,n" + "," * len(scalars), boxes, scores, *scalars)
        defaults: Any = (0, self.attrs.get("iou_threshold"), -np.inf, 0)
        limit, most, floor, sigma = scalars + defaults[len(scalars) :]
        _check_overlap(most)
        if limit < 0 or sigma < 0:
            raise InvalidArgumentError("max_output_size and soft_nms_sigma cannot be negative")
        overlaps = _intersections_over_unions(boxes)
        if sigma > 0:
            results = _suppress_softly(overlaps, scores, limit, floor, sigma)
        else:
            picked = _suppress(overlaps, scores, int(limit), most, floor)
            results = [picked, scores[picked]]
        count = np.array(len(results[0]), INT32)
        padded = [_padded(r, limit) if self.pad_to_max_output_size else r for r in results]
        wanted = len(self.output_dtypes)
        return padded[0] if wanted == 1 else [*padded[: wanted - 1], count]


@register(
    "NonMaxSuppressionWithOverlaps",
    "overlaps: float, scores: float, max_output_size: int32, overlap_threshold: float, "
    f"score_threshold: float -> {_INDICES}",
)
class NonMaxSuppressionWithOverlaps(_Suppression):
    def kernel(self, xp: ArrayNamespace, overlaps: Array, scores: Array, *scalars: Array) -> Array:
        match_shapes(self.definition.name, "nn,n,,,", overlaps, scores, *scalars)
        return _suppress(lambda others, box: overlaps[others, box], scores, *scalars)


@register(
    "CombinedNonMaxSuppression",
    "boxes: float, scores: float, max_output_size_per_class: int32, max_total_size: int32, "
    "iou_threshold: float, score_threshold: float -> "
    "nmsed_boxes: float, nmsed_scores: float, nmsed_classes: float, valid_detections: int32",
)
class CombinedNonMaxSuppression(_Suppression):
    pad_per_class: bool = False
    clip_boxes: bool = True

    def infer(self, *inputs: Any) -> Any:
        batch = inputs[0].shape[0] if inputs[0].shape else None
        return [(batch, None, 4), (batch, None), (batch, None), (batch,)]

    def kernel(self, xp: ArrayNamespace, boxes: Array, scores: Array, *scalars: Array) -> Any:
        sizes = match_shapes(self.definition.name, "bnq4,bnc,,,,", boxes, scores, *scalars)
        batch, classes = sizes["b"], sizes["c"]
        per_class, total, most, floor = (scalar.item() for scalar in scalars)
        _check_overlap(most)
        if sizes["q"] not in (1, classes) or min(per_class, total) < 1:
            raise InvalidArgumentError(
                "There must be one box or one for each class, and both limits must be positive"
            )
        total = min(total, per_class * classes) if self.pad_per_class else total
        found = np.zeros((batch, total, 6), np.float32)  # A box, its score and its class.
        counts = np.zeros(batch, INT32)
        for image in range(batch):
            rows = [np.zeros((0, 6), np.float32)]
            for label in np.flatnonzero((scores[image] > floor).any(axis=0)):
                own = boxes[image, :, label % sizes["q"]]
                overlaps = _intersections_over_unions(own)
                picked = _suppress(overlaps, scores[image, :, label], per_class, most, floor)
                best = scores[image, picked, label]
                rows.append(np.column_stack([own[picked], best, np.full_like(best, label)]))
            merged = np.concatenate(rows)
            merged = merged[np.argsort(-merged[:, 4], kind="stable")[:total]]
            found[image, : len(merged)], counts[image] = merged, len(merged)
        corners = np.clip(found[..., :4], 0, 1) if self.clip_boxes else found[..., :4]
        return [corners, found[..., 4], found[..., 5], counts]
