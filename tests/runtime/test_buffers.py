"""Generated code overwrites a buffer only once nothing can look at it any more."""

import numpy as np

from repertory.executors.buffers import reusable_inputs
from repertory.executors.interpreter import interpret
from repertory.graph.value import ops
from repertory.kernels.subarrays import Window
from tests.native.compiling import assert_same, build, run, specialized

X = np.arange(12.0).reshape(4, 3)


def row(index):
    return Window.of((index,), X.shape)


def in_place(function):
    """The ops that reuse an input, once the results have been checked."""
    graph = specialized(build(function, X))
    assert_same(run(graph, X.copy()), run(graph, X, executor=interpret))
    return [graph.by_name[name].kind for name in reusable_inputs(graph)]


def test_rows_that_are_written_one_after_another_share_one_buffer():
    def fill(x):
        for t in range(1, 4):
            x = row(t).write(x, ops.Sin(row(t - 1).read(x)))
        return x

    assert in_place(fill) == ["_SliceUpdate"] * 2  # The first has to copy the argument.


def test_a_view_that_is_read_later_or_returned_protects_its_buffer():
    def update(x, then):
        private = ops.Sin(x)
        before = row(0).read(private)
        return row(0).write(private, row(1).read(x)), then(before)

    assert in_place(lambda x: update(x, ops.Cos)) == []
    assert in_place(lambda x: update(x, lambda before: before)) == []


def test_an_operand_may_be_another_view_of_the_buffer_that_is_overwritten():
    def shift(x):
        private = ops.Sin(x)
        moved = Window.of((slice(1, 4),), X.shape).write(
            private, Window.of((slice(0, 3),), X.shape).read(private)
        )
        return moved + row(1).read(moved)

    assert in_place(shift) == ["_SliceUpdate", "AddV2"]
