import logging
import tracemalloc

import numpy as np
import pytest

from repertory.errors import InvalidArgumentError, UnimplementedError
from repertory.executors.evaluate import evaluate
from repertory.graph.backprop import vjp
from repertory.graph.value import ops
from repertory.graph.variables import Cell
from repertory.kernels.slicing import strided_slice, strided_slice_update
from tests.arrays.graphs import graph_of, kinds, narrowed

X = np.arange(120, dtype=np.float32).reshape(4, 5, 6)


def random_key(rng, shape):
    key = []
    for size in shape:
        key += [None] * int(rng.random() < 0.2)
        bounds = [None if rng.random() < 0.5 else int(rng.integers(-7, 8)) for _ in "ab"]
        is_single = size and rng.random() < 0.25
        span = slice(*bounds, int(rng.choice([1, 1, 2, -1, -2])))
        key.append(int(rng.integers(-size, size)) if is_single else span)
    if key and rng.random() < 0.3:
        key[rng.integers(len(key))] = ...
    return tuple(key)


def test_slices_of_slices_match_numpy_and_merge():
    rng = np.random.default_rng(0)
    for _ in range(150):
        first = random_key(rng, X.shape)
        second = random_key(rng, X[first].shape)
        expected = X[first][second]
        graph = graph_of(lambda x, a=first, b=second: strided_slice(strided_slice(x, a), b), X)
        tight = narrowed(graph, X)
        for version in (graph, tight):
            np.testing.assert_array_equal(evaluate(version, [X])[0], expected, strict=True)
        assert not expected.size or kinds(tight) in (
            [],
            ["_Slice"],
            ["Reshape"],
            ["Reshape", "_Slice"],
        )


def test_slice_updates_match_numpy():
    rng = np.random.default_rng(1)
    for _ in range(60):
        key = random_key(rng, X.shape)
        value, expected = np.asarray(-X[key]), X.copy()
        expected[key] = value
        graph = graph_of(lambda x, v, key=key: strided_slice_update(x, key, v), X, value)
        np.testing.assert_array_equal(evaluate(narrowed(graph, X, value), [X, value])[0], expected)


@pytest.mark.parametrize("index", [2, -1])
def test_an_index_known_only_at_run_time_keeps_shapes_static(index):
    def move(x, i):
        row = strided_slice(x, (slice(None, None, -1), None, i))
        return row, strided_slice_update(x, (slice(None), i), ops.Squeeze(row))

    args, expected = (X, np.array(index)), X.copy()
    expected[:, index] = X[::-1, index]
    graph = narrowed(graph_of(move, *args), *args)
    assert kinds(graph) == ["_Slice", "_Index", "Reshape", "_IndexUpdate"]
    row, updated = evaluate(graph, args)
    np.testing.assert_array_equal(row, X[::-1, None, index], strict=True)
    np.testing.assert_array_equal(updated, expected)
    with pytest.raises(InvalidArgumentError, match="out of bounds"):
        evaluate(graph, (X, np.array(5)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.Squeeze(ops.ExpandDims(x, 1)), []),
        (lambda x: ops.Reshape(ops.Reshape(x, [-1]), ops.Shape(x)), []),
        (lambda x: ops.Transpose(ops.Transpose(x, [1, 2, 0]), [2, 0, 1]), []),
        (lambda x: ops.Transpose(ops.ExpandDims(x, 0), [1, 0, 2, 3]), ["Reshape"]),
        (lambda x: ops.Pad(ops.Tile(x, [1, 1, 1]), [[0, 0]] * 3), []),
        (lambda x: ops.ConcatV2([x, ops.Slice(x, [0, 0, 0], [0, -1, -1])], 0), []),
        (lambda x: ops.Split(2, x, num_split=2), ["_Slice", "_Slice"]),
        (lambda x: ops.GatherV2(ops.ReverseV2(x, [1]), 3, 1), ["_Slice"]),
        (lambda x: [ops.Assert(ops.Equal(ops.Rank(x), 3), [x]), x][1], []),
    ],
)
def test_what_is_left_once_shapes_are_known(function, expected):
    graph = graph_of(function, X)
    tight = narrowed(graph, X)
    assert kinds(tight) == expected
    np.testing.assert_array_equal(evaluate(tight, [X]), evaluate(graph, [X]), strict=True)


@pytest.mark.parametrize("order", "CF")
def test_an_embedding_lookup_does_not_copy_the_table(order):
    cell = Cell(np.ones((50_000, 32), np.float32, order=order))

    def look_up(ids):
        table = ids.builder.add("VarHandleOp", dtype=np.float32, shared_name=cell.key)
        return ops.ResourceGather(table, ids, dtype=np.float32)

    ids = np.array([7, 49_999])
    graph = graph_of(look_up, ids)
    tracemalloc.start()
    try:
        (rows,) = evaluate(graph, [ids], cells=[cell])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows.shape == (2, 32)
    assert peak < cell.value.nbytes / 4


def test_a_forbidden_gradient_is_an_error():
    graph = graph_of(lambda x: ops.PreventGradient(x, message="not here"), X)
    with pytest.raises(UnimplementedError, match="not here"):
        evaluate(vjp(graph), [X, X])


def test_a_failed_assertion_shows_its_data():
    graph = graph_of(lambda x: [ops.Assert(False, [b"too big:", x], summarize=2), x][1], X)
    with pytest.raises(InvalidArgumentError, match=r"failed: \[too big:\] \[0.0 1.0...\]"):
        evaluate(graph, [X])


def test_printing_goes_to_the_logger_and_never_to_a_file(caplog, tmp_path):
    def say(x):
        x.builder.add("PrintV2", b"hello", output_stream=f"file://{tmp_path}/out")
        return ops.Print(x, [x], message="x: ", summarize=1)

    with caplog.at_level(logging.INFO, "repertory"):
        evaluate(graph_of(say, X), [X])
    assert caplog.messages == ["hello", "x: [0.0...]"]
    assert not list(tmp_path.iterdir())
