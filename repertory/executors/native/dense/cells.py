"""A contraction as a step. Its result is cut into cells, which suit the caches and the threads."""

from __future__ import annotations

import math
from collections.abc import Sequence

from repertory.executors.native.dense.kernel import KernelWriter, Range
from repertory.executors.native.dense.tiling import (
    L1_BYTES,
    L2_BYTES,
    LEFT,
    RESULT,
    RIGHT,
    Axis,
    Tiling,
    ceiling,
    footprint,
)
from repertory.executors.native.ir import Code, Index
from repertory.executors.native.steps import Access, Span, Step
from repertory.executors.native.views import View

_PANEL_BYTES = 2**17
_LONGEST_SUM = 2**10  # Terms in one lane of one register, which bounds the rounding error.
_STREAMED_ROWS = 8
_SHORT_ROW_BYTES = 2**12
_REUSING_ROWS = 24  # So many rows pay for fetching the right operand again.
_PANEL_ROWS = 256
_CELLS_PER_THREAD = 4
_INLINE_CYCLES = 400
# In nanoseconds.
_LEAST_CELL_COST = 2_000
_MOST_CELL_COST = 200_000  # Unless one tile takes longer.


class Contraction(Step):
    """`views` are the two operands and the result, whose strides are those of the tiling's axes."""

    def __init__(
        self, views: Sequence[View], tiling: Tiling, threads: int, *, is_padded: bool
    ) -> None:
        self._tiling = tiling
        self._dtype = views[RESULT].dtype
        self._is_padded = is_padded
        self.cost = tiling.nanoseconds
        self.inline = tiling.cycles <= _INLINE_CYCLES
        self._weight_bytes = self._matrix_bytes(RIGHT)
        self._blocks = self._best_blocks()
        wanted = min(_CELLS_PER_THREAD * (threads - 1), self.cost // _LEAST_CELL_COST)
        self._divide(max(wanted, self.cost / _MOST_CELL_COST))
        split = self._even_split()
        if split is None:
            self.extent = self._cell_count()
        else:
            self.extent = math.prod(axis.size for axis in tiling.outputs[: split + 1])
            self.grain = self._blocks[split]
        self._cell_order = self._loop_order() if split is None else range(len(self._blocks))
        if not views[RESULT].is_whole:  # In a chain, all the slabs would be alive together.
            split = None
        self.accesses = [
            Access(view, i == RESULT, split is not None and self._is_by_rows(view, i, split))
            for i, view in enumerate(views)
        ]

    def _cell_count(self) -> int:
        pairs = zip(self._tiling.outputs, self._blocks, strict=True)
        return math.prod(ceiling(axis.size, block) for axis, block in pairs)

    def _matrix_bytes(self, operand: int) -> int:
        """Of one matrix of a batch."""
        axes = [axis for axis in self._tiling.outputs if not axis.is_batch]
        return footprint([*axes, *self._tiling.depths], operand) * self._dtype.itemsize

    def _streams(self) -> bool:
        """Whether the right operand is large, unpacked and seldom reused, so best read by rows."""
        (*others, last), depth = self._tiling.outputs, self._tiling.depths[-1]
        return (
            last.is_column
            and last.has_lanes
            and abs(depth.strides[RIGHT]) >= last.size > 2 * last.tile
            and self._tiling.bytes_of(RIGHT) > 2 * L2_BYTES
            and math.prod(axis.size for axis in others if axis.is_row) < 2 * _REUSING_ROWS
        )

    def _lookahead(self, operand: int) -> int:
        """The processor's own prefetching loses track of short rows that are read together."""
        tiling, depth = self._tiling, self._tiling.depths[-1]
        if operand == RIGHT and self._streams():
            return 2 * tiling.outputs[-1].tile
        moves = [
            axis.tile * axis.strides[operand] for axis in tiling.outputs if axis.strides[operand]
        ]
        is_large = tiling.bytes_of(operand) > 2 * L2_BYTES > 16 * tiling.bytes_of(1 - operand)
        is_short = depth.size * tiling.itemsize <= _SHORT_ROW_BYTES and len(tiling.depths) == 1
        return moves[-1] if moves and depth.has_lanes and is_large and is_short else 0

    def _best_blocks(self) -> list[int]:
        """Whole rows let later steps follow in the cache. Large weights are shared out instead."""
        axes, weights = self._tiling.outputs, self._weight_bytes
        outweighs = weights > min(self._matrix_bytes(LEFT), 4 * L2_BYTES)
        by_panels = weights > L2_BYTES and outweighs and not self._streams()
        rows = _PANEL_ROWS if by_panels else _REUSING_ROWS if weights > L1_BYTES else 1
        if axes[-1].is_row and axes[-1].has_lanes:
            rows = 8 * axes[-1].tile
        batch_rank = next((n for n, axis in enumerate(axes) if axis.is_row), len(axes) - 1)
        blocks = []
        for number, axis in reversed(list(enumerate(axes))):
            if axis.is_row:
                blocks.append(_block_of(axis, rows))
                rows = ceiling(rows, axis.size)
            else:
                blocks.append(axis.tile if by_panels or number < batch_rank else axis.size)
        return blocks[::-1]

    def _divide(self, wanted: float) -> None:
        """Halve blocks until there are enough cells. Large weights need their rows the longest."""
        axes, blocks = self._tiling.outputs, self._blocks
        rows_first = self._weight_bytes <= L1_BYTES
        for number in sorted(range(len(axes)), key=lambda n: axes[n].is_row != rows_first):
            axis = axes[number]
            while self._cell_count() < wanted and blocks[number] > axis.tile:
                blocks[number] = axis.tile * ceiling(blocks[number], 2 * axis.tile)

    def _even_split(self) -> int | None:
        """The last axis that is cut, if each cell is a run of the result's rows, all one size."""
        axes, blocks = self._tiling.outputs, self._blocks
        split = max((n for n, axis in enumerate(axes) if blocks[n] < axis.size), default=0)
        is_even = not split or not axes[split].size % blocks[split]
        return split if is_even and all(block == 1 for block in blocks[:split]) else None

    def _is_by_rows(self, view: View, operand: int, split: int) -> bool:
        axes = self._tiling.outputs
        part, rest = divmod(view.buffer.size, self.extent)
        if rest or view.shifts or operand == RIGHT:
            return False
        stride = part
        for axis in reversed(axes[: split + 1]):
            if axis.strides[operand] != stride:
                return False
            stride *= axis.size
        inner = [*axes[split + 1 :], *self._tiling.depths]
        reaches = [(axis.size - 1) * axis.strides[operand] for axis in inner]
        return min(reaches) >= 0 and view.offset + sum(reaches) < part

    def _loop_order(self) -> Sequence[int]:
        """Columns go outside rows if a panel of the right operand is worth keeping in the cache."""
        axes = self._tiling.outputs
        if self._weight_bytes <= L1_BYTES:
            return range(len(axes))
        return sorted(range(len(axes)), key=lambda n: (axes[n].is_row, axes[n].is_column))

    def _depth_block(self) -> int:
        """How much of the outermost depth to sum before going on to the next tile."""
        tiling, (outer, *inner) = self._tiling, self._tiling.depths
        rows = [axis for axis in tiling.outputs if axis.is_row]
        width = math.prod(axis.tile for axis in tiling.outputs if not axis.is_row)
        terms = _LONGEST_SUM * tiling.chains * (tiling.lanes if tiling.depths[-1].has_lanes else 1)
        if self._streams():
            terms = _STREAMED_ROWS * (2 if any(axis.tile > 1 for axis in rows) else 1)
        elif any(axis.size > axis.tile for axis in rows):
            terms = min(terms, _PANEL_BYTES // (width * self._dtype.itemsize))
        count = max(1, round(outer.size * math.prod(axis.size for axis in inner) / terms))
        return outer.tile * ceiling(ceiling(outer.size, count), outer.tile)

    def emit(self, code: Code, span: Span) -> None:
        axes, ranges = self._tiling.outputs, {}
        is_one_call = isinstance(span.end, int)
        if is_one_call and self._weight_bytes <= L1_BYTES:  # Cells would serve no purpose.
            self._write_box(code, span, [*map(Range.whole, axes)])
            return
        with code.loop(span.begin, span.end, self.grain) as row:
            cell = row / self.grain
            for number in reversed(self._cell_order):
                axis, block = axes[number], self._blocks[number]
                count = ceiling(axis.size, block)
                ranges[number] = _part(axis, block, cell % count * block)
                cell /= count
            self._write_box(code, span, [ranges[number] for number in range(len(axes))])

    def _write_box(self, code: Code, span: Span, ranges: Sequence[Range]) -> None:
        lookaheads = [self._lookahead(operand) for operand in (LEFT, RIGHT)]
        pairs = zip(self._tiling.outputs, self._blocks, strict=True)
        reuses = math.prod(ceiling(block, axis.tile) for axis, block in pairs if axis.is_row)
        writer = KernelWriter(
            code, self._tiling, self._dtype, lookaheads, is_padded=self._is_padded, reuses=reuses
        )
        (outer, *inner), block = self._tiling.depths, self._depth_block()
        outputs = [ranges[number] for number in self._loop_order()]
        with code.loop(0, outer.size, block) as begin:
            depths = [_part(outer, block, begin), *map(Range.whole, inner)]
            writer.write(span.pointers, outputs, depths, begin > 0 if block < outer.size else None)


def _block_of(axis: Axis, wanted: int) -> int:
    """A size that divides the axis keeps every cell alike; otherwise it has to be whole tiles."""
    least = axis.tile * ceiling(wanted, axis.tile)
    for block in range(max(wanted, axis.tile), min(axis.size, 3 * max(least, 4 * axis.tile)) + 1):
        rest = block % axis.tile
        wastes_little = not rest or (not axis.has_lanes and rest + block // 8 >= axis.tile / 2)
        if block == axis.size or (not axis.size % block and wastes_little):
            return block
    return min(least, axis.size)


def _part(axis: Axis, block: int, begin: Index) -> Range:
    if block >= axis.size:
        return Range.whole(axis)
    if axis.size % block:
        return Range(axis, begin, (begin + block).at_most(axis.size), axis.size % axis.tile)
    return Range(axis, begin, begin + block, block % axis.tile)
