"""3 x 3 convolutions by Winograd's F(2 x 2, 3 x 3), which takes 16 products where others take 36.

A 4 x 4 square of the input becomes 16 sums and differences. Each is multiplied by its own matrix,
and sums of those products are 2 x 2 outputs. Larger squares would save more, but lose accuracy.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from repertory.executors.native.dense.kernel import KernelWriter, Range
from repertory.executors.native.dense.packing import is_constant, pack
from repertory.executors.native.dense.tiling import (
    LEFT,
    RESULT,
    Axis,
    Tiling,
    ceiling,
    choose_tiling,
)
from repertory.executors.native.ir import BYTE, LINE_BYTES, Code, Index, Register
from repertory.executors.native.plan import Plan, require_known
from repertory.executors.native.stages import aligned
from repertory.executors.native.steps import Access, Span, Step
from repertory.executors.native.views import View
from repertory.graph.tensors import BOOL, Array
from repertory.kernels.windows import Window

# With less than these, the sums or the larger weights cost more than the products save.
_FEWEST_PIXELS = 48
_FEWEST_CHANNELS = 32
_MOST_CHANNELS = 2**10  # A longer sum would have to be done in parts.

_FAINT = 2**-8  # A tap, against the strongest of its nine.
_MOST_FAINT = 1 / 3

_SQUARES_PER_CELL = 28
_OUTPUTS_PER_CELL = 64  # At least, as each cell transforms its squares afresh.
_FEWEST_CELLS = 16
_CELL_PRODUCTS = 2**19  # For each of the 16 matrices. It bounds the time between pauses.
_NANOSECONDS_PER_TRANSFORM = 10  # Of one vector of squares.


def suits(x: View, filters: View, window: Window) -> bool:
    is_plain = window.sizes == (3, 3) and {*window.strides, *window.dilations} == {1}
    channels, outputs = filters.shape[-2:]
    return (
        is_plain
        and x.dtype.kind == "f"
        and is_constant(filters)
        and _FEWEST_CHANNELS <= channels == x.shape[-1] <= _MOST_CHANNELS
        and outputs >= _FEWEST_CHANNELS
        and _widths(outputs)[0] * channels <= _OUTPUTS_PER_CELL * _MOST_CHANNELS
        and min(window.output) > 1
        and x.shape[0] * math.prod(window.output) >= _FEWEST_PIXELS
        and _keeps_accuracy(require_known(filters))
    )


def _keeps_accuracy(taps: Array) -> bool:
    """Each input is rounded as if it had met the strongest of its nine taps.

    So what a mask, a shift or pruning leaves out would leak in. And the larger sums would round
    whole numbers that are otherwise exact.
    """
    sizes = np.abs(taps)
    strongest = sizes.max(axis=(0, 1))
    if not np.isfinite(strongest).all() or np.array_equal(taps, np.rint(taps)):
        return False
    is_faint = sizes < _FAINT * strongest
    return all(
        (is_faint.sum(axis) <= _MOST_FAINT * np.count_nonzero(strongest, axis)).all()
        for axis in (-2, -1)
    )


def convolve(plan: Plan, x: View, filters: View, window: Window) -> View:
    """An odd size is rounded up, and the surplus left out of the view."""
    (height, width), outputs = window.output, filters.shape[-1]
    pads = [(a, b + size % 2) for (a, b), size in zip(window.pads, window.output, strict=True)]
    if any(map(any, pads)):
        x = plan.pad(x, [(0, 0), *pads, (0, 0)], plan.constant(0, x.dtype))
    y = plan.new(x.dtype, (x.shape[0], height + height % 2, width + width % 2, outputs))
    tiling = _tiling(plan, math.prod(y.shape[:-1]) // 4, filters)
    matrices = plan.derived(x.dtype, (16, *filters.shape[2:]), lambda: _matrices(filters))
    weights, tiling = pack(plan, matrices, tiling)
    plan.add(_Convolution(x if x.strides[-1] == 1 else plan.contiguous(x), weights, y, tiling))
    return y.slice(1, 0, height).slice(2, 0, width)


def _matrices(filters: View) -> Array:
    taps = require_known(filters).astype(np.float64)
    with np.errstate(all="ignore"):
        for _ in range(2):
            a, b, c = taps
            taps = np.stack([a, (a + b + c) / 2, (a - b + c) / 2, c], 1)
        return taps.astype(filters.dtype)


def _widths(outputs: int) -> list[int]:
    """The ways to cut the output channels into equal parts."""
    return [*(n for n in range(_OUTPUTS_PER_CELL, outputs, 16) if outputs % n == 0), outputs]


def _tiling(plan: Plan, squares: int, filters: View) -> Tiling:
    """Its outputs are: the part of the channels that a cell does, matrix, square and channel."""
    (channels, outputs), itemsize = filters.shape[2:], filters.dtype.itemsize
    blocks = ceiling(squares, _SQUARES_PER_CELL)
    rows = ceiling(squares, blocks)
    wanted = min(outputs * blocks // _FEWEST_CELLS, _CELL_PRODUCTS // (rows * channels))
    widths = _widths(outputs)
    width = max(n for n in widths if n <= max(wanted, widths[0]))
    # An odd number of lines keeps rows and matrices out of each other's sets of the cache.
    spacing = (ceiling(channels * itemsize, LINE_BYTES) | 1) * LINE_BYTES // itemsize
    axes = (
        Axis(16, ((rows | 1) * spacing, channels * outputs, rows * width + 16)),
        Axis(rows, (spacing, 0, width)),
        Axis(width, (0, 1, 1), has_lanes=True),
    )
    tiling = choose_tiling(axes, (Axis(channels, (1, outputs, 0)),), itemsize, plan.target)
    return tiling._replace(outputs=(Axis(outputs // width, (0, width, 0)), *tiling.outputs))


def _both_ways(transform: Callable[..., list[Any]], square: Sequence[Register]) -> list[Register]:
    rows = [transform(*square[start : start + 4]) for start in range(0, 16, 4)]
    columns = [transform(*column) for column in zip(*rows, strict=True)]
    return [*itertools.chain(*zip(*columns, strict=True))]


class _Convolution(Step):
    """A row is a cell: some squares, and a part of the output channels.

    Differences would turn an infinity into NaN, so it fails unless every result is finite.
    """

    may_fail = True

    def __init__(self, x: View, weights: View, y: View, tiling: Tiling) -> None:
        self._x, self._y, self._tiling = x, y, tiling
        self._squares = math.prod(y.shape[:-1]) // 4
        parts, matrices, rows, columns = tiling.outputs
        self._blocks = ceiling(self._squares, rows.size)
        self.accesses = [Access(x), Access(weights), Access(y, writes=True)]
        self.extent = self._blocks * parts.size
        vectors = rows.size * (x.shape[-1] + columns.size) / tiling.lanes
        self.cost = self.extent * (tiling.computing + vectors * _NANOSECONDS_PER_TRANSFORM)
        self._sums_bytes = aligned(16 * matrices.strides[LEFT] * tiling.itemsize)
        self.scratch = self._sums_bytes + 16 * matrices.strides[RESULT] * tiling.itemsize

    def emit(self, code: Code, span: Span) -> None:
        (x, weights, y), tiling = span.pointers, self._tiling
        parts, matrices, rows, columns = tiling.outputs
        sums, products = span.scratch, code.offset(span.scratch, BYTE, self._sums_bytes)
        writer = KernelWriter(
            code,
            tiling,
            self._x.dtype,
            (0, 0),
            is_padded=True,
            reuses=ceiling(rows.size, rows.tile),
        )
        with code.loop(span.begin, span.end) as cell:
            first, part = cell / parts.size * rows.size, cell % parts.size
            with code.loop(0, rows.size) as row:
                scratch = code.offset(sums, self._x.dtype, row * rows.strides[LEFT])
                self._transform_inputs(self._corner(x, self._x, first + row), scratch)
            ranges = [Range(parts, part, part + 1, 0), *map(Range.whole, (matrices, columns, rows))]
            writer.write(
                [sums, weights, products], ranges, [*map(Range.whole, tiling.depths)], None
            )
            results = code.offset(y, self._y.dtype, part * columns.size)
            with code.loop(0, rows.size) as row:
                scratch = code.offset(products, self._y.dtype, row * rows.strides[RESULT])
                corner = self._corner(results, self._y, first + row)
                self._transform_products(scratch, corner, span.fault)

    def _corner(self, pointer: Register, view: View, square: Register) -> Register:
        """The last cell repeats the last square, to be as large as the others."""
        down, across = (size // 2 for size in self._y.shape[1:3])
        square, (image, row, column, _) = square.at_most(self._squares - 1), view.strides
        at = square % across * (2 * column) + square / across % down * (2 * row)
        return pointer.code.offset(pointer, view.dtype, at + square / (down * across) * image)

    def _transform_inputs(self, corner: Register, sums: Register) -> None:
        code, (_, row, column, _) = corner.code, self._x.strides
        places = [i * row + j * column for i in range(4) for j in range(4)]

        def transform(at: Index, lanes: int) -> None:
            square = [code.load(corner, self._x.dtype, at + n, lanes=lanes) for n in places]
            values = _both_ways(lambda a, b, c, d: [a - c, b + c, c - b, b - d], square)
            for number, value in enumerate(values):
                code.store(value, sums, at + number * self._tiling.outputs[1].strides[LEFT])

        code.by_vectors(self._x.shape[-1], self._tiling.lanes, transform)

    def _transform_products(self, products: Register, corner: Register, fault: Register) -> None:
        code, (_, row, column, _) = corner.code, self._y.strides
        _, matrices, _, columns = self._tiling.outputs
        places = [number * matrices.strides[RESULT] for number in range(16)]

        def transform(at: Index, lanes: int) -> None:
            square = [code.load(products, self._y.dtype, at + n, lanes=lanes) for n in places]
            a, b, c, d = _both_ways(lambda a, b, c, d: [a + b + c, b - c - d], square)
            for value, place in (a, 0), (b, column), (c, row), (d, row + column):
                code.store(value, corner, at + place)
            with code.when((~(abs(a + b + (c + d)) < math.inf)).any(), rarely=True):
                code.store(code.constant(True, BOOL), fault)

        code.by_vectors(columns.size, self._tiling.lanes, transform)
