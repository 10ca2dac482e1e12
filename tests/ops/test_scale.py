"""What shows only at size: long sums of halves, and memory or time beyond what the job needs."""

import gzip
import tracemalloc

import numpy as np
import pytest

from repertory.executors.evaluate import evaluate
from repertory.graph.builder import Builder
from repertory.graph.tensors import FLOAT32, STRING, TensorSpec, as_tensor
from tests.ops.array_samples import i32, i64
from tests.ops.case import Case, build

LITTLE = 2**22
SIDE = 2**13


def run(name, *inputs, **attrs):
    return evaluate(*build(Case(name, inputs, attrs)))


def with_peak(function):
    function()  # What it imports does not count.
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def first_row(count):
    return np.stack([np.zeros(count, np.int64), np.arange(count)], axis=1)


def test_long_sums_of_halves_keep_growing():
    ones = np.ones((3000, 2), np.float16)
    sparse = first_row(3000), ones[:, 0], i64([1, 3000])
    for (total,) in (
        run("_SumToShape", ones, i64([2])),
        run("Einsum", [ones], equation="ij->j"),
        run("SparseTensorDenseMatMul", *sparse, ones),
    ):
        assert total.dtype == np.float16
        assert total.ravel().tolist() == [3000, 3000]


IMAGE = TensorSpec(FLOAT32, (1, SIDE, SIDE, 1))
MARGINS = i32([[0, 0], [1, 1], [1, 1], [0, 0]])


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "shape"),
    [
        ("MirrorPad", [IMAGE, MARGINS], {"mode": "REFLECT"}, (1, SIDE + 2, SIDE + 2, 1)),
        ("MirrorPadGrad", [IMAGE, MARGINS], {"mode": "REFLECT"}, (1, SIDE - 2, SIDE - 2, 1)),
        ("SpaceToBatchND", [IMAGE, i32([2]), i32([[1, 1]])], {}, (2, SIDE // 2 + 1, SIDE, 1)),
        ("BatchToSpaceND", [IMAGE, i32([1]), i32([[1, 1]])], {}, (1, SIDE - 2, SIDE, 1)),
        ("SpaceToDepth", [IMAGE], {"block_size": 2}, (1, SIDE // 2, SIDE // 2, 4)),
        ("DynamicPartition", [IMAGE, i32([0])], {"num_partitions": 1}, IMAGE.shape),
        ("DynamicStitch", [[i32([1])], [IMAGE]], {}, (2, SIDE, SIDE, 1)),
        ("LinSpace", [np.float32(0), np.float32(1), i32(SIDE**2)], {}, (SIDE**2,)),
        ("OneHot", [i64([1]), i32(SIDE**2), np.float32(1), np.float32(0)], {}, (1, SIDE**2)),
        ("ReduceJoin", [TensorSpec(STRING, (SIDE, SIDE)), i32([-1])], {}, (SIDE,)),
    ],
)
def test_a_shape_is_worked_out_without_making_the_tensor(name, inputs, attrs, shape):
    def add():
        builder = Builder(fold=False)

        def value(given):
            if type(given) is list:
                return [value(item) for item in given]
            return builder.argument("x", given) if type(given) is TensorSpec else given

        return builder.add(name, *value(inputs), **attrs)

    result, peak = with_peak(add)
    assert (result[0] if type(result) is list else result).shape == shape
    assert peak < LITTLE


@pytest.mark.parametrize(("name", "wanted"), [("MaxPool", 8), ("AvgPool", 4)])
def test_a_pool_pays_only_for_the_part_of_its_window_that_meets_the_input(name, wanted):
    x = np.arange(9, dtype=np.float32).reshape(1, 3, 3, 1)
    attrs = {"ksize": [1, 10**9, 10**9, 1], "strides": [1, 1, 1, 1], "padding": "SAME"}
    np.testing.assert_array_equal(run(name, x, **attrs)[0], np.full_like(x, wanted))


@pytest.mark.parametrize("width", [200, 600])
def test_a_sparse_product_holds_few_of_its_terms_at_once(width):
    count, dense = 10_000, np.ones((4, width), np.float32)
    sparse = first_row(count) % 4, np.ones(count, np.float32), i64([2, 4])
    (product,), peak = with_peak(lambda: run("SparseTensorDenseMatMul", *sparse, dense))
    assert product.tolist() == [[count] * width, [0] * width]
    assert peak < LITTLE


def test_segment_sums_need_no_index_for_each_element():
    rows, ids = np.ones((20_000, 64), np.float32), np.arange(20_000) % 2
    graph, arrays = build(Case("UnsortedSegmentSum", [rows, ids, i32(2)]))
    (sums,), peak = with_peak(lambda: evaluate(graph, arrays))
    assert sums.tolist() == [[10_000] * 64] * 2
    assert peak < LITTLE


def test_many_partitions_keep_their_rows_in_order():
    numbers = np.random.default_rng(0).integers(0, 300, 2000, np.int32)
    parts = run("DynamicPartition", np.arange(2000), numbers, num_partitions=300)
    assert [p.tolist() for p in parts] == [
        np.flatnonzero(numbers == n).tolist() for n in range(300)
    ]


def test_gzip_members_of_any_length_follow_one_another():
    noise = np.random.default_rng(0).bytes(50_000)
    members = [b"a"] * 2000 + [noise, b"", noise]
    packed = as_tensor(b"".join(map(gzip.compress, members)))
    assert run("DecodeCompressed", packed, compression_type="GZIP")[0].item() == b"".join(members)
