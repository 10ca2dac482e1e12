"""Pads, rolls and concatenations that are read where they lie, and loops over them."""

import numpy as np
import pytest

from repertory.executors.generated import generate
from repertory.executors.native import driver
from repertory.graph.running import PAUSE
from repertory.graph.value import ops
from repertory.kernels.slicing import strided_slice, strided_slice_update
from tests.native.compiling import (
    assert_same,
    build,
    check,
    compiled,
    finish,
    on_each_cpu,
    peak_bytes,
    program_of,
    run,
    specialized,
)
from tests.native.test_loops import impatient, repeat

GRID = np.random.default_rng(0).integers(-9, 9, (301, 203), np.int32)


def roll(x, shift, axis):
    keys = [(*[slice(None)] * axis, key) for key in np.s_[-shift:, :-shift]]
    return ops.ConcatV2([strided_slice(x, key) for key in keys], axis)


def wrapped(u):
    return roll(u, 1, 0) + roll(u, -1, 0) - roll(roll(u, 1, 1), 2, 0) - roll(u, -1, 1)


def neighbours(u):
    return strided_slice(u, np.s_[2:, 1:-1]) - strided_slice(u, np.s_[1:-1, :-2])


def padded(u):
    return neighbours(ops.PadV2(u, [[1, 1], [1, 1]], 5))


def mirrored(u):
    return neighbours(ops.MirrorPad(u, [[1, 1], [1, 1]], mode="REFLECT"))


def with_fixed_edges(u):
    return strided_slice_update(u, np.s_[1:-1, 1:-1], neighbours(u))


@on_each_cpu
@pytest.mark.parametrize("stencil", [wrapped, padded, mirrored, with_fixed_edges])
def test_a_stencil_needs_no_memory_but_its_result(stencil, cpu):
    assert peak_bytes(check(stencil, GRID, cpu=cpu), GRID, generate) < 1.2 * GRID.nbytes


def test_part_of_a_temporary_is_updated_in_place():
    def function(u):
        v, inner = u * 2, np.s_[1:, :]
        return strided_slice_update(v, inner, strided_slice(v, inner) + strided_slice(u, inner))

    assert peak_bytes(check(function, GRID), GRID, generate) < 1.2 * GRID.nbytes


def test_index_vectors_are_not_stacked_to_be_used():
    def function(u):
        return ops.GatherNd(u, ops.Pack([ops.Abs(u), u * u], axis=-1))

    assert peak_bytes(check(function, GRID), GRID, generate) < 1.5 * GRID.nbytes


@on_each_cpu
@pytest.mark.parametrize("dtype", ["uint8", "float64", "complex64"])
def test_narrow_columns_are_interleaved(dtype, cpu):
    def function(x):
        stacked = ops.Pack([x + 1, x, x + x], axis=-1)
        twice = ops.BroadcastTo(ops.ExpandDims(stacked, 2), [*x.shape, 2, 3])
        return [ops.ConcatV2([stacked, stacked + 2], 2), twice + 1]

    check(function, abs(GRID[:41]).astype(dtype), cpu=cpu)


def test_a_loop_takes_turns_with_two_buffers():
    def function(count, u):
        return repeat(count, lambda i, u, v: [padded(u) + v, roll(v, 1, 1)], u, u * 2)

    graph = specialized(build(function, np.int32(0), GRID))
    native = compiled(graph)
    for count in np.arange(4, dtype=np.int32):
        assert_same(run(native, count, GRID), run(graph, count, GRID))


def test_nested_loops_keep_their_turns_across_pauses(monkeypatch):
    for name in ("BRIEF", "SLICE", "_BETWEEN_CLOCK_READS"):
        monkeypatch.setattr(driver, name, 0)

    def body(i, u, v):
        return [*repeat(i, lambda j, u: [roll(u, 1, 0) - u], u), roll(v, 3, 0) + u]

    graph = specialized(build(lambda u: repeat(5, body, u, u + 1), GRID))
    steps = program_of(compiled(graph)).steps(impatient(), GRID)
    assert next(steps) is PAUSE
    assert_same(finish(steps), run(graph, GRID))


@pytest.mark.parametrize(
    ("grow", "grids"),
    [
        (lambda y, x: [y * 2, x], 9 + 8),
        (lambda y, x: [y, x * 2], 9 + 8),
        (lambda y, x: [strided_slice(y, np.s_[:1, :]), strided_slice(y, np.s_[:-1, :]) * 2], 3),
    ],
)
def test_a_chain_of_joins_holds_only_its_last_links(grow, grids):
    def function(x):
        y = x
        for _ in range(8):
            y = ops.ConcatV2(grow(y, x), 0)
        return y

    assert peak_bytes(check(function, GRID), GRID, generate) < 1.05 * grids * GRID.nbytes
