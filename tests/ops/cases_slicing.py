import numpy as np

from tests.ops.array_samples import MOVABLE, any_shape, filled, i32, i64
from tests.ops.case import REFUSED, Case
from tests.ops.samples import draw


def _bounds(rng, count):
    """Bounds and masks, some of which overlap or are out of range."""
    begin, end = i32(rng.integers(-3, 3, count)), i32(rng.integers(-6, 7, count))
    strides = i32(rng.choice([1, 1, 1, 2, -1, -2], count))
    odds = {"begin": 0.4, "end": 0.4, "ellipsis": 0.15, "new_axis": 0.2, "shrink_axis": 0.2}
    masks = {
        f"{name}_mask": sum(1 << bit for bit in range(count) if rng.random() < chance)
        for name, chance in odds.items()
    }
    return [begin, end, strides], masks


def _strided(rng):
    for number in range(70):
        dtype = MOVABLE[number] if number < len(MOVABLE) else np.float32
        x = filled(rng, any_shape(rng, 3, least=int(number % 8 != 0)), dtype)
        bounds, masks = _bounds(rng, int(rng.integers(1, 5)))
        yield Case("StridedSlice", [x, *bounds], masks)
    x = draw(rng, (4, 5))
    yield Case("StridedSlice", [x, i32([0]), i32([1]), i32([0])])
    yield Case("StridedSlice", [x, i32([0]), i32([1, 1]), i32([1])])
    yield Case("StridedSlice", [x, i64([-1]), i64([-(2**62)]), i64([-3])])
    for dtype in (np.float32, object):
        vector = filled(rng, (3,), dtype)
        bounds, shrink = [i32([-1]), i32([0]), i32([1])], {"shrink_axis_mask": 1}
        yield Case("StridedSlice", [vector, *bounds], shrink)
        yield Case("TensorStridedSliceUpdate", [vector, *bounds, filled(rng, (), dtype)], shrink)
    for bounds, masks, shape in [
        (([1, 0], [3, 4], [1, 1]), {}, (2, 4)),
        (([3, 0], [0, 0], [-2, 2]), {"end_mask": 2}, (2, 3)),
        (([0, -2], [0, 0], [1, 1]), {"ellipsis_mask": 1, "shrink_axis_mask": 2}, (4,)),
        (([0, 0], [0, 9], [1, 1]), {"new_axis_mask": 1}, (1, 4, 5)),
        (([2], [2], [1]), {}, (0, 5)),
        (([1], [3], [1]), {}, (1, 5)),
        (([1], [3], [1]), {}, (3, 5)),
    ]:
        bounds, part = list(map(i32, bounds)), draw(rng, shape)
        yield Case("StridedSliceGrad", [i32(x.shape), *bounds, part], masks)
        yield Case("TensorStridedSliceUpdate", [x, *bounds, part], masks)


def _canonical(rng):
    x, row = draw(rng, (4, 5)), draw(rng, (4,))
    window = {"start": (3, 1), "step": (-2, 1), "size": (2, 1), "shape": (1, 2)}
    yield Case("_Slice", [x], window, expected=x[None, 3::-2, 1])
    changed = x.copy()
    changed[3::-2, 1] = row[:2]
    yield Case("_SliceUpdate", [x, row[:2]], window, expected=changed)
    changed = x.copy()
    changed[:, -2] = row
    yield Case("_Index", [x, i32(-2)], {"axis": 1}, expected=x[:, -2])
    yield Case("_Index", [x, i32(5)], {"axis": 1}, expected=REFUSED)
    yield Case("_IndexUpdate", [x, i64(-2), row], {"axis": 1}, expected=changed)
    yield Case("_Row", [x, i32(3)], expected=x[3])
    yield Case("_SetRow", [x.T, i32(3), row], expected=changed.T)
    yield Case("_Row", [x, i32(-1)], expected=REFUSED)
    yield Case("_SetRow", [x, i32(-1), x[0]], expected=REFUSED)
    yield Case("_DynamicSlice", [x, i32([1, 2])], {"size": (2, 3)}, expected=x[1:3, 2:])
    yield Case("_DynamicSlice", [x, i32([1, 3])], {"size": (2, 3)}, expected=REFUSED)
    for axis, size in (0, 2), (1, 4):
        runs = [x.take(range(i, i + x.shape[axis] - size + 1), axis) for i in range(size)]
        attrs = {"axis": axis, "size": size}
        yield Case("_SlidingWindows", [x], attrs, expected=np.stack(runs, -1))
    pairs = np.arange(6.0).reshape(3, 2)
    yield Case("_OverlapAdd", [pairs], {"axis": 0, "size": 2}, expected=np.array([0.0, 3, 7, 5]))
    yield Case("_OverlapAdd", [pairs.T], {"axis": 0, "size": 3}, expected=np.array([0.0, 3, 7, 5]))
    for begin, size in [
        ([1, 2], [2, -1]),
        ([0, 0], [4, 5]),
        ([4, 0], [-1, 0]),
        ([-1, 0], [1, 1]),
        ([3, 0], [2, 1]),
        ([5, 0], [-1, 1]),
        ([0, 0], [-2, 1]),
        ([0], [1]),
    ]:
        yield Case("Slice", [x, i64(begin), i64(size)])


def _gathers(rng):
    for dtype in MOVABLE:
        yield Case("GatherV2", [filled(rng, (4,), dtype), i32(2), i32(0)])
        yield Case("GatherV2", [filled(rng, (2, 4), dtype), i64([[3, 0, 3]]), i64(-1)])
        yield Case("GatherNd", [filled(rng, (2, 4), dtype), i64([1, 3])])
    x = draw(rng, (2, 3, 4, 2))
    for axis, batch in [(1, 0), (1, 1), (2, 1), (2, 2), (3, 2), (-1, -1), (0, 1), (1, 2), (4, 0)]:
        indices = i32(rng.integers(0, 2, (2, 3, 3)))
        yield Case("GatherV2", [x, indices, i32(axis)], {"batch_dims": batch})
    yield Case("GatherV2", [x, i32([[0]] * 3), i32(1)], {"batch_dims": 1})
    for indices in ([1, 2], [], [-1], [3], [2, 3], [0] * 40 + [-1]):
        yield Case("GatherV2", [x, i32(indices), i32(1)])
    yield Case("GatherV2", [draw(rng, (3, 600)), i32([2, 0, 2]), i32(0)])
    yield Case("Gather", [x, i32([1, 1, 0])])
    for indices in ([[1, 2], [0, 0], [1, 2]], [[[1]]], [[], []], [[0, 3]], [[-1]], [0] * 5, 0):
        yield Case("GatherNd", [x, i32(indices)])
    yield Case("GatherNd", [x, np.zeros((0, 2), np.int32)])
    yield Case("GatherNd", [x, i32([[0, 3], [1, 1], [-1, 0]])], {"bad_indices_policy": "IGNORE"})


def _scatters(rng):
    x = draw(rng, (3, 4, 2))
    names = [f"TensorScatter{action}" for action in ("Update", "Add", "Sub", "Min", "Max")]
    for indices, shape in [
        ([[2], [0], [2]], (3, 4, 2)),
        ([[[1, 3], [0, 0]], [[1, 3], [2, 1]]], (2, 2, 2)),
        ([[0, 1, 1]], (1,)),
        ([2, 0], (2, 4, 2)),
        (np.zeros((0, 1)), (0, 4, 2)),
        ([[3]], (1, 4, 2)),
        ([[-1]], (1, 4, 2)),
        ([[1]], (1, 4)),
    ]:
        updates = draw(rng, shape)
        yield Case("ScatterNd", [i32(indices), updates, i32(x.shape)])
        yield from (Case(name, [x, i64(indices), updates]) for name in names)
    ignoring = {"bad_indices_policy": "IGNORE"}
    yield Case("TensorScatterAdd", [x, i32([[3, 0], [1, 1]]), draw(rng, (2, 2))], ignoring)
    for dtype in MOVABLE:
        inputs = [filled(rng, (4,), dtype), i32([[3], [1]]), filled(rng, (2,), dtype)]
        yield Case("TensorScatterUpdate", inputs)
    yield Case("ScatterNd", [i32([[2], [0]]), np.array([b"a", b"b"], object), i32([4])])
    for name in ("DynamicStitch", "ParallelDynamicStitch"):
        indices = [i32(3), i32([[0, 2]]), i32([1])]
        yield Case(name, [indices, [draw(rng, (*part.shape, 2)) for part in indices]])
    for indices in ([[0, 1], [1, 2]], [[0, 1], [-1, 2]], [[0, 1], [2]]):
        yield Case("DynamicStitch", [list(map(i32, indices)), [draw(rng, (2,)), draw(rng, (2,))]])
    for partitions in (1, [2, 0, 2], rng.integers(0, 3, (3, 4)), [0, 3, 0], [0, 1]):
        yield Case("DynamicPartition", [x, i32(partitions)], {"num_partitions": 3})


def _sets(rng):
    special = np.array([np.nan, 0.0, 1, -0.0, np.nan, 1], np.float32)
    for x in (
        i32([]),
        i64([4, 1, 4, 2]),
        filled(rng, (12,), object),
        special,
        np.tile(special, 50),
    ):
        yield Case("Unique", [x], gradient=False)
        yield Case("UniqueWithCounts", [x], {"out_idx": np.int64}, gradient=False)
        yield Case("ListDiff", [x, x[:2]], gradient=False)
    yield Case("Unique", [draw(rng, (400,), np.int64)])
    yield Case("Unique", [draw(rng, (4,))])
    yield Case("ListDiff", [draw(rng, (4,)), draw(rng, (2,))])
    table = i32(rng.integers(0, 2, (7, 2, 1)))
    yield Case("Unique", [table])
    for axis in ([0], [-2], [], [3]):
        yield Case("UniqueWithCountsV2", [table, i64(axis)])
    yield Case("UniqueV2", [draw(rng, (2, 3)), i64([1])])
    for shape in [(), (5,), (2, 0), (2, 3, 2)]:
        yield Case("Where", [draw(rng, shape, np.bool_)])
    yield Case("Where", [special])
    for indices in (7, [0, 11, 5], [12], [-1], [[1]]):
        yield Case("UnravelIndex", [i32(indices), i32([3, 4])])


def _segments(rng):
    for dtype, shape in [(np.float32, (5, 2)), (np.int32, (5,))]:
        data = draw(rng, shape, dtype)
        for ids in ([1, 1, 1, 3, 3], [0, 2, 1, 2, 2], [-1, 0, 0, 1, 4], [0, 1]):
            for reduction in ("Sum", "Prod", "Max", "Min"):
                yield Case(f"Segment{reduction}", [data, i32(ids)])
                yield Case(f"UnsortedSegment{reduction}", [data, i64(ids), i32(5)], gradient=False)
            yield Case("SegmentMean", [data, i64(ids)])
    data = draw(rng, (4, 3))
    for reduction in ("Sum", "Prod", "Max", "Min"):
        yield Case(f"UnsortedSegment{reduction}", [data, i32([1, -1, 0, 1]), i32(2)])
    yield Case("SegmentSum", [data[:0], i32([])])
    yield Case(
        "SegmentSum", [np.ones(3000, np.float16), i32([0] * 3000)], expected=np.float16([3000])
    )
    sums = np.stack([data.sum(0), np.zeros(3, np.float32)])
    for name, whole in (("Max", data.max(0)), ("Min", data.min(0)), ("Prod", data.prod(0))):
        yield Case(f"Segment{name}V2", [data, i32([0] * 4), i32(1)], expected=whole[None])
    yield Case("SegmentSumV2", [data, i32([0] * 4), i32(2)], expected=sums)
    for ids, count in [(1, 2), (rng.integers(0, 3, (4, 3)), 3), ([0, 1, 2, 3], 3), ([0] * 4, -1)]:
        yield Case("UnsortedSegmentSum", [data, i32(ids), i64(count)])
    with_zeros = np.float32([0, 2, 0, 0, 3, -1])
    yield Case("UnsortedSegmentProd", [with_zeros, i32([0, 0, 1, 1, 1, 2]), i32(3)], gradient=False)
    for reduction in ("Sum", "Mean", "SqrtN"):
        name = f"SparseSegment{reduction}"
        for indices, ids in [([3, 0, 3], [0, 0, 2]), ([], []), ([4], [0]), ([0, 1], [1, 0])]:
            yield Case(name, [data, i32(indices), i64(ids)])
            yield Case(f"{name}WithNumSegments", [data, i64(indices), i32(ids), i32(4)])
        yield Case(f"{name}WithNumSegments", [data, i32([0]), i32([2]), i32(2)])
        for version in ("", "V2"):
            yield Case(f"{name}Grad{version}", [data, i32([4, 0, 4]), i32([0, 0, 3]), i32(6)])


def _diagonals(rng):
    padding = np.float32(9)
    for shape in [(3, 4), (2, 4, 3)]:
        x = draw(rng, shape)
        rows, columns = shape[-2:]
        for k in (0, [1], -2, [-1, 2], [1, 2], [-2, -1], [1, 0], 4):
            low, high = np.ravel(k)[[0, -1]]
            band = (high - low + 1,) * int(high > low)
            length = max(min(rows + min(high, 0), columns - max(low, 0)), 0)
            diagonals = draw(rng, (*shape[:-2], *band, length))
            aligns = ("LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT") if band else ()
            for version, attrs in [("V2", {}), *(("V3", {"align": align}) for align in aligns)]:
                yield Case(f"MatrixDiagPart{version}", [x, i32(k), padding], attrs)
                yield Case(f"MatrixSetDiag{version}", [x, diagonals, i32(k)], attrs)
                sizes = [(rows, columns), (-1, -1), (-1, 6), (9, 9)][rng.integers(4)]
                inputs = [diagonals, i32(k), *map(i32, sizes), padding]
                yield Case(f"MatrixDiag{version}", inputs, attrs, gradient=bool(length))
        for counts in [(0, 0), (-1, 0), (1, -1), (1, 2), (-1, -1), (5, 0)]:
            yield Case("MatrixBandPart", [x, *map(i64, counts)])
        yield from (
            Case(name, [x]) for name in ("MatrixDiag", "MatrixDiagPart", "Diag", "DiagPart")
        )
        yield Case("MatrixSetDiag", [x, draw(rng, (*shape[:-2], 3))])
    yield Case("DiagPart", [draw(rng, (2, 3, 2, 3))])
    yield Case("MatrixDiagPart", [draw(rng, (0, 3))])
    yield Case("MatrixDiag", [np.float32(1)])


def cases(rng):
    for family in (_strided, _canonical, _gathers, _scatters, _sets, _segments, _diagonals):
        yield from family(rng)
