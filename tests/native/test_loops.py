"""Whole loops and branches in native code."""

import numpy as np
import pytest

from repertory.errors import InvalidArgumentError
from repertory.executors.trip_counts import trip_bound
from repertory.graph.running import PAUSE, RunContext
from repertory.graph.value import ops
from repertory.kernels.slicing import strided_slice, strided_slice_update
from tests.native.compiling import (
    assert_same,
    build,
    check,
    compiled,
    finish,
    kinds,
    on_each_cpu,
    program_of,
    run,
    specialized,
)


def loop(cond, body, *state):
    return ops.While(list(state), cond=build(cond, *state), body=build(body, *state))


def repeat(count, body, *state):
    """`body(i, *state)` gives the next state. `count` is a number or a value."""
    builder = state[0].builder
    limit = builder.constant(np.int32(count)) if isinstance(count, int) else count
    return loop(
        lambda i, n, *xs: ops.Less(i, n),
        lambda i, n, *xs: [i + 1, n, *body(i, *xs)],
        builder.constant(np.int32(0)),
        limit,
        *state,
    )[2:]


def branch(test, if_true, if_false, *inputs):
    graphs = {"then_branch": build(if_true, *inputs), "else_branch": build(if_false, *inputs)}
    return ops.If(test, list(inputs), Tout=graphs["then_branch"].output_dtypes, **graphs)


@on_each_cpu
def test_a_short_loop_is_a_plain_kernel(cpu):
    def function(x, v):
        return repeat(1000, lambda i, x, v: [x + v * 0.01, v - x * 0.01], x, v)

    state = np.random.default_rng(0).standard_normal((2, 19)).astype(np.float32)
    assert kinds(check(function, *state, cpu=cpu)) == ["_Native"]


@pytest.mark.parametrize("size", [1, 500])
def test_variables_change_all_at_once(size):
    state = np.arange(3 * size).reshape(3, size)
    check(lambda *xs: repeat(7, lambda i, a, b, c: [b, c, a + b], *xs), *state)
    check(lambda a: repeat(5, lambda i, a: [ops.ReverseV2(a, [0]) * 2 + a], a), state[1])


def test_no_trips_leave_the_state_as_it_was():
    check(lambda n, x: repeat(n, lambda i, x: [x * 2], x), np.int32(0), np.ones(3))


@on_each_cpu
def test_branches_and_loops_inside_a_loop(cpu):
    def collatz(n, steps):
        is_even = ops.Equal(ops.FloorMod(n, 2), 0)
        return [*branch(is_even, lambda n: ops.FloorDiv(n, 2), lambda n: n * 3 + 1, n), steps + 1]

    def body(i, lengths):
        _, steps = loop(lambda n, steps: ops.Greater(n, 1), collatz, i + 1, i * 0)
        return [strided_slice_update(lengths, (i,), steps)]

    check(lambda lengths: repeat(30, body, lengths), np.zeros(30, np.int32), cpu=cpu)


def running_total(count, xs):
    def body(i, totals):
        total = strided_slice(totals, (i,)) + strided_slice(totals, (i - 1,))
        return [strided_slice_update(totals, (i,), total)]

    return repeat(count, body, xs)


def test_rows_are_updated_in_place():
    xs = np.ones((400_000, 4), np.int64)  # A copy on each trip would take hours.
    xs[-1] = 0
    graph = compiled(specialized(build(running_total, np.int32(0), xs)))
    assert_same(run(graph, np.int32(len(xs)), xs), [xs.cumsum(0)])


def test_rows_are_swapped_in_place():
    def body(i, xs):
        first, second = strided_slice(xs, (i,)), strided_slice(xs, (-1 - i,))
        return [strided_slice_update(strided_slice_update(xs, (i,), second), (-1 - i,), first)]

    xs = np.arange(1_000_000)
    graph = compiled(specialized(build(lambda xs: repeat(500_000, body, xs), xs)))
    assert_same(run(graph, xs), [xs[::-1]])


def test_a_bad_index_is_an_error():
    graph = check(running_total, np.int32(5), np.ones((5, 2)))
    with pytest.raises(InvalidArgumentError, match=r"(?i)index 5 is out of bounds"):
        run(graph, np.int32(2**31 - 1), np.ones((5, 2)))


def test_an_assertion_stops_a_loop():
    def body(i, x):
        ops.Assert(ops.Less(x, 100), [x.builder.constant(b"too large"), x])
        return [x * 2]

    graph = check(lambda n, x: repeat(n, body, x), np.int32(3), np.float32(1))
    with pytest.raises(InvalidArgumentError, match=r"too large.*128"):
        run(graph, np.int32(2**31 - 1), np.float32(1))


def impatient():
    context = RunContext()
    context.deadline = 0
    return context


@pytest.mark.parametrize("size", [1, 100_000])
def test_an_endless_loop_pauses(size):
    def function(x):
        return loop(lambda x: ops.Less(ops.Max(x, 0), 2), lambda x: [x * 0.5 + 0.25], x)

    x = np.zeros(size, np.float32)
    steps = program_of(compiled(specialized(build(function, x)))).steps(impatient(), x)
    assert [next(steps) for _ in range(3)] == [PAUSE] * 3


def test_interleaved_runs_keep_their_own_state():
    def function(n, x):
        return repeat(n, lambda i, x: [x * 3 + ops.Cast(i, DstT=x.dtype)], x)

    count, starts = np.int32(20_000_000), [np.arange(4, dtype=np.uint32) + k for k in (0, 9)]
    graph = check(function, np.int32(3), starts[0])
    program = program_of(graph)
    runs = [program.steps(impatient(), count, start) for start in starts]
    assert [next(steps) for steps in runs * 2] == [PAUSE] * 4
    first, second = (finish(steps)[0] for steps in runs)
    assert (second - first).tolist() == [9 * pow(3, int(count), 2**32) % 2**32] * 4


@pytest.mark.parametrize(
    ("start", "test", "limit", "step", "bound"),
    [
        (0, "Less", 10, 3, 4),
        (0, "LessEqual", 9, 3, 4),
        (10, "Greater", 0, -5, 2),
        (5, "Less", 0, 1, 0),
        (0, "Less", 10, -1, None),
        (0, "LessEqual", 127, 1, None),  # It wraps round.
        (0, "NotEqual", 10, 3, None),
    ],
)
def test_trip_bounds(start, test, limit, step, bound):
    def function(x):
        counter = x.builder.constant(np.int8(start))
        cond, body = lambda i, x: getattr(ops, test)(i, limit), lambda i, x: [i + step, x * x]
        return loop(cond, body, counter, x)

    graph = specialized(build(function, np.ones(2)))
    assert [trip_bound(node, graph) for node in graph.body if node.kind == "While"] == [bound]
