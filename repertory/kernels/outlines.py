"""Drawing boxes on images, as detectors do to show what they found."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.op import Op, register
from repertory.graph.tensors import FLOAT32, FLOATING, Array, ArrayNamespace, DType
from repertory.graph.value import Value
from repertory.kernels.shape_patterns import match_shapes

# Red, green, blue and alpha, in halves.
_PALETTE = "2202 0022 2002 0202 1012 1102 1002 0012 0222 2022"


@register("DrawBoundingBoxes", "images: T, boxes: float -> output: T", T=FLOATING)
@register("DrawBoundingBoxesV2", "images: T, boxes: float, colors: float -> output: T", T=FLOATING)
class DrawBoxes(Op):
    T: DType = FLOAT32
    portable = False
    differentiable = False
    fresh = True

    def infer(self, images: Value, *others: Value) -> Any:
        return images.shape

    def kernel(self, xp: ArrayNamespace, images: Array, boxes: Array, *given: Array) -> Array:
        depth = match_shapes(self.definition.name, "nhwc,nk4", images, boxes)["c"]
        colours = np.array([[int(half) / 2 for half in each] for each in _PALETTE.split()])
        colours = np.ones((1, 1)) if depth == 1 else colours
        colours = given[0] if given and given[0].size else colours
        if depth not in (1, 3, 4) or colours.ndim != 2 or colours.shape[1] < depth:
            raise InvalidArgumentError(
                f"Cannot draw colours of shape {list(colours.shape)} on {depth} channels"
            )
        drawn = np.array(images)
        last = np.array(images.shape[1:3] * 2, np.float32) - 1
        corners = (boxes.astype(images.dtype) * last).astype(np.int64)
        for image, own in zip(drawn, corners.tolist(), strict=True):
            for (top, left, bottom, right), colour in zip(own, itertools.cycle(colours[:, :depth])):
                if max(top, 0) <= bottom and max(left, 0) <= right:
                    rows, columns = slice(max(top, 0), bottom + 1), slice(max(left, 0), right + 1)
                    image[[y for y in (top, bottom) if 0 <= y <= last[0]], columns] = colour
                    image[rows, [x for x in (left, right) if 0 <= x <= last[1]]] = colour
        return drawn
