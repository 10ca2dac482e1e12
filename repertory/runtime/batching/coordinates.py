"""Gathers and scatters in which each row picks from itself."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from repertory.graph.tensors import Array
from repertory.runtime.batching.axes import Axes, Labels
from repertory.runtime.batching.facts import Fact

TAKE_COORDINATES = frozenset(
    ["GatherNd", *(f"TensorScatter{how}" for how in ("Update", "Add", "Sub", "Min", "Max"))]
)


def by_coordinates(inputs: list[Fact]) -> tuple[list[Fact], Axes | None]:
    """In `x[np.arange(len(x)), picks]`, the first axis of `x` goes in step with that of `picks`.

    Returns the inputs, with the other coordinates in the place of their stack, and their axes.
    """
    x, points, *updates = inputs
    if x.shape is None or points.shape is None:
        return inputs, None
    picks = [("index", axis) for axis in range(points.rank - 1)]
    labels: list[Hashable] = []
    chosen = []
    for size, coordinate in zip(x.shape, points.coordinates, strict=False):
        axis = _counts_along(coordinate.constant, size)
        labels.append(None if axis is None or size == 1 or picks[axis] in labels else picks[axis])
        if labels[-1] is None and not (size == 1 and axis is not None):
            chosen.append(coordinate)
    rest = range(len(labels), x.rank)
    whole: Labels = [*labels, *rest]
    picked: Labels = [*picks, *rest]
    inputs_labels: list[Labels] = [whole, *[picks] * len(chosen), *[picked] * len(updates)]
    return [x, *chosen, *updates], Axes(inputs_labels, whole if updates else picked)


def _counts_along(array: Array, size: int | None) -> int | None:
    """The axis along which a constant is `np.arange(size)`."""
    for axis, count in enumerate(() if array is None else array.shape):
        if count == size and np.all(np.moveaxis(array, axis, -1) == np.arange(count)):
            return axis
    return None
