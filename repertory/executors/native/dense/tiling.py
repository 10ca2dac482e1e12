"""Chooses how much of a contraction's result to hold in registers, by a model of its cycles."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from repertory.executors.native.target import Target

LEFT, RIGHT, RESULT = range(3)
L1_BYTES = 2**15
L2_BYTES = 2**19

_CYCLES_PER_NANOSECOND = 3
_BYTES_PER_NANOSECOND = 25  # From beyond a core's own caches.
_PAGE_BYTES = 2**12  # Addresses this far apart share a set of the cache,
_WAYS = 8  # which holds so many of them.
_PER_CYCLE = 2  # Multiply-adds, and also loads.
_LATENCY = 4  # Of a multiply-add.
_MAX_VECTORS = 16  # Along the axis that has the lanes.
_MAX_UNROLLED = 72  # Multiply-adds.
_CYCLES_PER_TILE = 8
_VARIANT_PENALTY = 0.01  # Each size of tile is compiled apart.


class Axis(NamedTuple):
    """One loop. Lanes are next to each other in memory, in any operand whose stride is not 0."""

    size: int
    strides: tuple[int, ...]  # In the left operand, the right one, and the result.
    has_lanes: bool = False
    tile: int = 1

    @property
    def is_row(self) -> bool:
        return not self.strides[RIGHT]

    @property
    def is_column(self) -> bool:
        return not self.strides[LEFT] and not self.is_row

    @property
    def is_batch(self) -> bool:
        return not self.is_row and not self.is_column

    def with_stride(self, operand: int, stride: int) -> Axis:
        return self._replace(
            strides=(*self.strides[:operand], stride, *self.strides[operand + 1 :])
        )


class Tiling(NamedTuple):
    """At most one axis has the lanes: the last of `outputs`, or the last of `depths`."""

    outputs: tuple[Axis, ...]
    depths: tuple[Axis, ...]  # The axes that are summed over.
    lanes: int
    chains: int  # Separate sums for each output, which hide latency when the tile is small.
    itemsize: int
    cycles: float

    @property
    def computing(self) -> float:
        """Nanoseconds, with everything in the cache."""
        return self.cycles / _CYCLES_PER_NANOSECOND

    @property
    def nanoseconds(self) -> float:
        sizes = [self.bytes_of(LEFT), self.bytes_of(RIGHT), self.result_bytes]
        traffic = sum(size for size in sizes if size > 2 * L2_BYTES)
        return self.computing + traffic / _BYTES_PER_NANOSECOND

    @property
    def result_bytes(self) -> int:
        return math.prod(axis.size for axis in self.outputs) * self.itemsize

    def bytes_of(self, operand: int) -> int:
        return footprint([*self.outputs, *self.depths], operand) * self.itemsize

    def with_strides(self, operand: int, outputs: Sequence[int], depths: Sequence[int]) -> Tiling:
        def moved(axes: Sequence[Axis], strides: Sequence[int]) -> tuple[Axis, ...]:
            return tuple(a.with_stride(operand, n) for a, n in zip(axes, strides, strict=True))

        return self._replace(
            outputs=moved(self.outputs, outputs), depths=moved(self.depths, depths)
        )

    def with_size(self, number: int, size: int) -> Tiling:
        """For a part of one output axis."""
        outputs, axis = list(self.outputs), self.outputs[number]
        outputs[number] = axis._replace(size=size)
        return self._replace(outputs=tuple(outputs), cycles=self.cycles * size / axis.size)

    @property
    def tile_count(self) -> int:
        return math.prod(ceiling(axis.size, axis.tile) for axis in self.outputs)


def ceiling(size: int, part: int) -> int:
    return -(-size // part)


def footprint(axes: Sequence[Axis], operand: int) -> int:
    """How many elements of an operand these axes touch, at most."""
    moving = [axis for axis in axes if axis.strides[operand]]
    reach = 1 + sum((axis.size - 1) * abs(axis.strides[operand]) for axis in moving)
    return min(reach, math.prod(axis.size for axis in moving))


@functools.lru_cache(maxsize=1024)
def choose_tiling(
    outputs: tuple[Axis, ...], depths: tuple[Axis, ...], itemsize: int, target: Target
) -> Tiling:
    model = _Model(outputs, depths, itemsize, target)
    cycles, tiles = min((model.cycles(tiles), tiles) for tiles in model.candidates())
    tiled = [
        axis._replace(tile=min(axis.size, tile * model.width(axis)))
        for axis, tile in zip(outputs, tiles, strict=True)
    ]
    inner, totals = depths[-1], math.prod(tiles)
    chains, steps = model.chains(totals), model.count(inner)
    unrolled = steps if steps * totals <= _MAX_UNROLLED else chains
    inner = inner._replace(tile=min(inner.size, unrolled * model.width(inner)))
    return Tiling(tuple(tiled), (*depths[:-1], inner), model.lanes, chains, itemsize, cycles)


class _Model:
    """Here a tile counts registers along each output axis."""

    def __init__(
        self, outputs: Sequence[Axis], depths: Sequence[Axis], itemsize: int, target: Target
    ) -> None:
        self._outputs = outputs
        self._inner = depths[-1]
        self._itemsize = itemsize
        self._registers = target.registers - (not target.has_fma)
        axes = [*outputs, *depths]
        vectorised = next((axis for axis in axes if axis.has_lanes), Axis(1, (0, 0)))
        self.lanes = min(target.vector_bytes // itemsize, 1 << (vectorised.size - 1).bit_length())
        self._steps = math.prod(map(self.count, depths))
        self._load_cycles = [1 / _PER_CYCLE] * 2
        for operand in (LEFT, RIGHT):
            if vectorised.strides[operand]:
                others = [axis.strides[operand] for axis in axes if not axis.has_lanes]
                straddles = operand == LEFT and any(stride % self.lanes for stride in others)
                is_far = operand == RIGHT and footprint(axes, operand) * itemsize > L1_BYTES
                self._load_cycles[operand] *= 3 if is_far else 2 if straddles else 1

    def width(self, axis: Axis) -> int:
        return self.lanes if axis.has_lanes else 1

    def count(self, axis: Axis) -> int:
        return ceiling(axis.size, self.width(axis))

    def chains(self, totals: int) -> int:
        return max(1, min(_PER_CYCLE * _LATENCY // totals, self.count(self._inner) // 2))

    def candidates(self) -> Iterator[tuple[int, ...]]:
        """Besides the lanes, tile the innermost two axes along which an operand stays the same."""
        axes, ones = self._outputs, (1,) * len(self._outputs)
        plain = [number for number, axis in enumerate(axes) if not axis.has_lanes]
        chosen = sorted(plain, key=lambda number: (axes[number].is_batch, -number))[:2]
        most_vectors = min(self.count(axes[-1]), _MAX_VECTORS) if axes[-1].has_lanes else 1
        for vectors in range(1, most_vectors + 1):
            yield from self._grown((*ones[1:], vectors), chosen)

    def _grown(self, tiles: tuple[int, ...], numbers: Sequence[int]) -> Iterator[tuple[int, ...]]:
        totals, held = math.prod(tiles), min(self._loads(tiles))  # The other operand streams by.
        if totals + (1 if held == totals else held) >= self._registers:
            return
        if not numbers:
            yield tiles
            return
        number, axis = numbers[0], self._outputs[numbers[0]]
        # Nothing is reused across a batch, so a tile spans one only to hide latency.
        room = _PER_CYCLE * _LATENCY if axis.is_batch else self._registers
        for size in range(1, max(1, min(self._longest_tile(axis), room // totals)) + 1):
            goes_on = self._inner.has_lanes or size == axis.size
            grown = (*tiles[:number], size, *tiles[number + 1 :])
            yield from self._grown(grown, numbers[1:] if goes_on else ())

    def _longest_tile(self, axis: Axis) -> int:
        """Each row of a tile is a stream through the cache, and too many evict each other."""
        if self._inner.has_lanes:
            return min(axis.size, _WAYS)
        spacing = math.gcd(axis.strides[LEFT] * self._itemsize or 1, _PAGE_BYTES)
        return min(axis.size, _WAYS * _PAGE_BYTES // spacing)

    def _loads(self, tiles: Sequence[int]) -> list[int]:
        pairs = list(zip(self._outputs, tiles, strict=True))
        return [math.prod([n for axis, n in pairs if axis.strides[i]]) for i in (LEFT, RIGHT)]

    def cycles(self, tiles: Sequence[int]) -> float:
        kinds = []  # For each axis: the sizes that its tiles have, and how many have each.
        for axis, tile in zip(self._outputs, tiles, strict=True):
            whole, rest = divmod(self.count(axis), tile)
            kinds.append([(tile, whole), (rest, 1)] if rest else [(tile, whole)])
        chains, total = self.chains(math.prod(tiles)), 0.0
        variants = list(itertools.product(*kinds))
        for variant in variants:
            sizes, repeats = zip(*variant, strict=True)
            total += math.prod(repeats) * self._tile_cycles(sizes, chains)
        return total * (1 + _VARIANT_PENALTY * len(variants))

    def _tile_cycles(self, tiles: Sequence[int], chains: int) -> float:
        totals, (left, right) = math.prod(tiles), self._loads(tiles)
        loading = left * self._load_cycles[LEFT] + right * self._load_cycles[RIGHT]
        step = max(totals / _PER_CYCLE, loading, _LATENCY / chains) + loading / 8
        folding = 2 if self._inner.has_lanes else 0
        return self._steps * step + totals * (chains + folding) + _CYCLES_PER_TILE
