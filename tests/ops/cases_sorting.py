import itertools

import numpy as np

from tests.ops.case import REFUSED, Case
from tests.ops.samples import draw, flags


def cases(rng):
    yield from sorts(rng)
    yield from scans(rng)
    yield from counts(rng)
    x, places = draw(rng, (2, 3)), np.int64([[2, 0], [1, 2]])
    yield Case("_Pick", [x, places], expected=np.take_along_axis(x, places, -1))


def sorts(rng):
    unusual = np.float32([[2, np.nan, -np.inf, 2, 0], [1, 1, 1, np.inf, 1]])
    arrays = [draw(rng, (3, 4)), draw(rng, (2, 40), np.int8), draw(rng, (0, 2)), unusual]
    for x, axis in itertools.product(arrays, (0, -1)):
        yield Case("_Sort", [x], {"axis": axis}, expected=np.sort(x, axis))
        yield Case("_ArgSort", [x], {"axis": axis}, expected=np.argsort(x, axis, stable=True))
    for name, x in itertools.product(("_Sort", "_ArgSort"), (np.float32(1), unusual)):
        yield Case(name, [x], {"axis": 0 if x.ndim == 0 else 2}, expected=REFUSED)
    for dtype in (np.float32, np.float64, np.int8, np.uint8, np.int64):
        for shape, k in [
            ((6,), 1),
            ((2, 3, 5), 3),
            ((2, 300), 7),
            ((2, 4), 4),
            ((2, 4), 0),
            ((0, 4), 2),
        ]:
            yield Case("TopKV2", [draw(rng, shape, dtype), np.int32(k)])
    yield Case("TopKV2", [np.round(draw(rng, (2, 2, 300))), np.int32(7)])
    yield Case("TopKV2", [np.int8([-128, 127, 0]), np.int64(3)], {"index_type": np.int64})
    yield Case("TopKV2", [np.float32([0, -np.inf, np.inf, 0]), np.int32(3)])
    for shape, k in [((3,), 4), ((3,), -1), ((), 1), ((3,), [1])]:
        yield Case("TopKV2", [draw(rng, shape), np.int32(k)])
    yield Case(
        "TopK", [np.float32([1, 3, 2])], {"k": 2}, expected=[np.float32([3, 2]), np.int32([1, 2])]
    )
    for n, attrs in itertools.product((-1, 0, 3, 5), flags("reverse")):
        yield Case("NthElement", [draw(rng, (2, 5)), np.int32(n)], attrs)
    scores = np.float32(
        [[1, 2, 2, 0], [3, 2, 1, 0], [1, np.nan, 0, 0], [9, 1, np.inf, 0], [1, 2, 3, 4]]
    )
    for k, targets in itertools.product((0, 1, 2, 9), ([2, 1, 0, 0, 4], [0, 0, 1, 2, -1])):
        yield Case("InTopKV2", [scores, np.int64(targets), np.int64(k)])
    yield Case("InTopK", [scores, np.int32([2, 1, 0, 0, 3])], {"k": 1})
    yield Case("InTopKV2", [scores, np.int32([1]), np.int32(1)])


def scans(rng):
    floats = (np.float64, np.float32, np.float16)
    for name, dtypes in [
        ("Cumsum", (*floats, np.int8, np.complex64)),
        ("Cumprod", (*floats, np.int32, np.complex128)),
        ("CumulativeLogsumexp", floats),
    ]:
        kinds = itertools.cycle(dtypes)
        for attrs in flags("exclusive", "reverse"):
            for shape, axis in [((7,), 0), ((2, 3, 4), -2), ((3, 1), 1), ((0, 2), 0)]:
                yield Case(name, [draw(rng, shape, next(kinds)), np.int32(axis)], attrs)
        for shape, axis in [((), 0), ((2,), 1), ((2,), [0])]:
            yield Case(name, [draw(rng, shape), np.int64(axis)])
    for attrs in flags("exclusive", "reverse"):
        yield Case("Cumprod", [np.float64([2, 3, 0, 5, 0, 7]), np.int32(0)], attrs)
        yield Case(
            "CumulativeLogsumexp", [np.float32([-np.inf, -np.inf, 900, 901]), np.int32(0)], attrs
        )


def counts(rng):
    for shape, dtype in zip(
        [(20,), (3, 6), (0,), (2, 0)], (np.float32, np.int64, np.int32, np.float64), strict=True
    ):
        values = draw(rng, shape, np.int32, 0, 1.5)
        for weights, size in itertools.product((draw(rng, shape, dtype), dtype([])), (0, 5, 9)):
            yield Case("Bincount", [values, np.int32(size), weights])
            yield Case("DenseBincount", [values.astype(np.int64), np.int64(size), weights])
        yield Case("DenseBincount", [values, np.int32(5), dtype([])], {"binary_output": True})
    for name in ("Bincount", "DenseBincount"):
        yield Case(name, [np.int32([1, -1]), np.int32(3), np.float32([])])
        yield Case(name, [np.int32([1, 1]), np.int32(-3), np.float32([])])
        yield Case(name, [np.int32([1, 1]), np.int32(3), np.float32([1, 2, 3])])
    for dtype in (np.float32, np.float64, np.int32, np.int64):
        values = draw(rng, (3, 7), dtype)
        yield Case("HistogramFixedWidth", [values, dtype([-1, 2]), np.int32(6)])
        yield Case("Bucketize", [values], {"boundaries": [-1.0, 0.0, 0.0, 1.5]})
        rows = np.sort(draw(rng, (3, 9), dtype))
        for name in ("UpperBound", "LowerBound"):
            yield Case(name, [rows, np.hstack([values, rows[:, :2]])])
    yield Case("HistogramFixedWidth", [np.float32([1]), np.float32([2, 2]), np.int32(6)])
    for dtype in (np.float32, np.float64):
        yield Case("Bucketize", [dtype([0.1, np.nan, -np.inf])], {"boundaries": [0.1, 2.0]})
    yield Case("Bucketize", [np.float32(1)], {"boundaries": []})
    yield Case("Bucketize", [np.float32(1)], {"boundaries": [2.0, 1.0]})
    yield Case("UpperBound", [np.zeros((2, 0)), np.ones((2, 1))], {"out_type": np.int64})
    yield Case("LowerBound", [np.zeros((2, 2)), np.ones((3, 1))])
    for name in ("UpperBound", "LowerBound"):
        yield Case(name, [np.float32([[1, 2]]), np.float32([[np.nan, 2]])])
    wide = np.int32([-2e9, 2e9])
    yield Case("HistogramFixedWidth", [np.int32([2e9, -2e9, 0]), wide, np.int32(4)])
