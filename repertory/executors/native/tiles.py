"""Moves vectors to and from memory, where each lane has its own fixed offset."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from repertory.executors.native.ir import Register
from repertory.graph.tensors import DType


def lane_offsets(tile: Sequence[int], strides: Sequence[int]) -> list[int]:
    offsets = [0]
    for size, stride in zip(tile, strides, strict=True):
        offsets = [offset + i * stride for offset in offsets for i in range(size)]
    return offsets


def lane_groups(offsets: Sequence[int]) -> dict[int, list[int]]:
    """The lanes that have each offset."""
    groups: dict[int, list[int]] = {}
    for lane, offset in enumerate(offsets):
        groups.setdefault(offset, []).append(lane)
    return groups


def _runs(offsets: Sequence[int], gap: int) -> list[range]:
    runs: list[range] = []
    for offset in sorted(set(offsets)):
        start = runs.pop().start if runs and offset - runs[-1].stop <= gap else offset
        runs.append(range(start, offset + 1))
    return runs


def concatenate(parts: Sequence[Register]) -> Register:
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    first, second = concatenate(parts[:half]), concatenate(parts[half:])
    width = max(first.lanes, second.lanes)
    picks = [*range(first.lanes), *range(width, width + second.lanes)]
    return first.widened(width).shuffle(picks, second.widened(width))


def load_tile(pointer: Register, dtype: DType, offsets: Sequence[int]) -> Register:
    """It reads over short gaps, but nothing outside the span of the offsets."""
    runs = _runs(offsets, gap=3)
    parts = [pointer.code.load(pointer, dtype, run.start, lanes=len(run)) for run in runs]
    places = {offset: lane for lane, offset in enumerate(o for run in runs for o in run)}
    return concatenate(parts).shuffle([places[offset] for offset in offsets])


def store_tile(vector: Register, pointer: Register, offsets: Sequence[int]) -> None:
    lanes = {offset: lane for lane, offset in enumerate(offsets)}
    for run in _runs(offsets, gap=0):
        pointer.code.store(vector.shuffle([lanes[offset] for offset in run]), pointer, run.start)


def gather_tile(
    pointer: Register,
    dtype: DType,
    offsets: Sequence[int],
    positions: Register,
    groups: Sequence[Sequence[int]],
) -> Register:
    """Each lane is further on by its position, which the lanes of a group share."""
    parts = []
    for group in groups:
        start = pointer.code.offset(pointer, dtype, positions.shuffle(group[:1]))
        parts.append(load_tile(start, dtype, [offsets[lane] for lane in group]))
    order = [lane for group in groups for lane in group]
    return concatenate(parts).shuffle(sorted(range(len(order)), key=order.__getitem__))


def fold_groups(
    vector: Register,
    groups: Sequence[Sequence[int]],
    combine: Callable[[Register, Register], Register],
) -> Register:
    """Combine each group's lanes in pairs, to one lane a group. The groups are of one size."""
    count, left_over = len(groups), []
    while (size := len(groups[0])) > 1:
        half = size // 2
        if size % 2:
            left_over.append(vector.shuffle([group[-1] for group in groups]))
        first, second = (
            vector.shuffle([group[start + i] for i in range(half) for group in groups])
            for start in (0, half)
        )
        vector = combine(first, second)
        groups = [range(group, count * half, count) for group in range(count)]
    vector = vector.shuffle([group[0] for group in groups])
    for other in left_over:
        vector = combine(vector, other)
    return vector
