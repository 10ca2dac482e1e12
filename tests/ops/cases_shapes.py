import numpy as np

from tests.ops.array_samples import MOVABLE, any_shape, filled, i32, i64
from tests.ops.case import REFUSED, Case
from tests.ops.samples import draw


def chained_views(ops, x):
    moved = ops.Transpose(ops.Transpose(x, i32([1, 2, 0])), i32([1, 0, 2]))
    flat = ops.Reshape(ops.Reshape(moved, i32([4, -1])), i32([2, 1, 12]))
    wide = ops.BroadcastTo(ops.BroadcastTo(flat, i32([2, 3, 12])), i32([2, 2, 3, 12]))
    return wide, ops.Transpose(flat, i32([1, 0, 2]))


def _reshapes(rng):
    for dtype in MOVABLE:
        for shape in [(), (0, 2), (2, 1, 3)]:
            x = filled(rng, shape, dtype)
            yield from (
                Case(name, [x]) for name in ("Shape", "Size", "Rank", "Squeeze", "ZerosLike")
            )
            yield Case("Reshape", [x, i64([1, -1])])
            yield Case("ExpandDims", [x, i32(-1)])
    x = draw(rng, (2, 1, 3, 1))
    yield Case("ShapeN", [[x, x[0, 0, 0, 0]]], {"out_type": np.int64})
    for target in ([6], [3, -1], 6, [-1, -1], [-2, 3], [-2, -3], [4, -1], [], [[6]], [0, -1]):
        yield Case("Reshape", [x, i32(target)])
    for target in ([0, -1], [-1, 0, 3], [-1], [5, 0], [0, 4, -1], [3]):
        yield Case("Reshape", [draw(rng, (0, 6)), i32(target)])
    for axis in (0, 4, 5, -5, -6, [2], [1, 2]):
        yield Case("ExpandDims", [x, i64(axis)])
    for axes in ([1], [-1, 1], [1, 1], [0], [4]):
        yield Case("Squeeze", [x], {"squeeze_dims": axes})
    for shape in [(2, None, 3, 1), (2, 1, 3), (2, 2, None, 1)]:
        yield Case("EnsureShape", [x], {"shape": shape})
    yield Case("PlaceholderWithDefault", [x], {"shape": x.shape})
    yield Case("PreventGradient", [x], gradient=False)
    yield Case("DeepCopy", [x])


def _transposes(rng):
    for dtype in MOVABLE * 2:
        x = filled(rng, any_shape(rng), dtype)
        yield Case("Transpose", [x, i32(rng.permutation(x.ndim))])
    x = draw(rng, (2, 3, 4))
    for perm in ([-1, 0, 1], [0, 0, 1], [0, 1], [0, 1, 3]):
        yield Case("Transpose", [x, i64(perm)])
    yield Case(chained_views, [x])
    yield Case("ConjugateTranspose", [draw(rng, (2, 3), np.complex64), i32([1, 0])])
    for perm in ([2, 0, 1], [], [0, 0], [-1, 0], [[0]]):
        yield Case("InvertPermutation", [i32(perm)])
    for shape, target in [((), [2]), ((3, 1), [2, 3, 4]), ((1,), [0]), ((3,), [1, 3]), ((3,), [1])]:
        yield Case("BroadcastTo", [draw(rng, shape), i32(target)])
    yield Case("BroadcastTo", [draw(rng, (1, 3)), i32([3])])
    for pair in [([2, 1], [3]), ([], [0]), ([1], [0]), ([2], [3])]:
        yield Case("BroadcastArgs", list(map(i32, pair)))


def _fillings(rng):
    for dtype in MOVABLE:
        yield Case("Fill", [i32([2, 3]), filled(rng, (), dtype)])
        yield Case("OneHot", [i32([0, 2, -1, 3]), i32(3), *(filled(rng, (), dtype) for _ in "ab")])
    for dims in ([], [0], [-1], [[2]], 3):
        yield Case("Fill", [i64(dims), np.float32(2)])
    yield Case("Fill", [i64([2]), draw(rng, (2,))])
    yield Case("OnesLike", [draw(rng, (2, 3), np.int8)])
    yield Case("Empty", [i32([2, 1])], {"dtype": np.float32, "init": True})
    for bounds in [(0, 7, 2), (5, -3, -3), (2, 2, 1), (0, 1, 0), (3, 1, 1), (1, 3, -1)]:
        yield Case("Range", list(map(np.int32, bounds)))
    yield Case("Range", list(map(np.int32, (-(2**31), 2**31 - 1, 2**30))))
    for dtype in (np.float32, np.float64):
        yield Case("Range", list(map(dtype, (0.3, 2.0, 0.4))))
        for bounds in [(0, 1, 0.1), (1, 1.3, 0.1), (0, 0.9, 0.3), (1, -1, -0.25)]:
            yield Case("Range", list(map(dtype, bounds)), gradient=False)
    yield Case("Range", list(map(np.float32, (0, np.inf, 1))), expected=REFUSED)
    for count in (0, 1, 2, 7):
        yield Case("LinSpace", [np.float32(-1), np.float32(2.5), i32(count)])
    on, off = np.float32(2), np.float32(-1)
    for axis in (-2, -1, 0, 1, 2, 3):
        yield Case("OneHot", [draw(rng, (2, 3), np.uint8, 0, 1), i32(4), on, off], {"axis": axis})
    for depth in (0, -1, 300):
        yield Case("OneHot", [np.uint8(43), i32(depth), on, off])


def _joins(rng):
    for dtype in MOVABLE:
        parts = [filled(rng, (2, size), dtype) for size in (1, 0, 3)]
        yield Case("ConcatV2", [parts, i64(-1)])
        for shape in [(), (2, 3)]:
            items = [filled(rng, shape, dtype) for _ in range(3)]
            yield from (Case("Pack", [items], {"axis": axis}) for axis in (0, -1, 2))
            yield Case("Unpack", [filled(rng, (*shape, 2), dtype)], {"num": 2, "axis": -1})
        yield Case("Tile", [parts[2], i32([2, 3])])
    x, y = draw(rng, (2, 6)), draw(rng, (3, 6))
    for axis in (0, 1, 2, -2):
        yield Case("ConcatV2", [[x, y], i32(axis)])
    yield Case("ConcatV2", [[x, y[0]], i32(0)])
    yield Case("Concat", [i32(0), [x, y]])
    yield Case("Pack", [[x, y]])
    yield Case("Pack", [[x]], {"axis": 1})
    yield Case("Unpack", [x], {"num": 3})
    for axis in (0, 1):
        yield Case("ConcatOffset", [i32(axis), [i32([2, 6]), i32([3, 6]), i32([1, 6])]])
    for axis, count in [(1, 3), (-2, 2), (0, 1), (1, 4), (2, 2)]:
        yield Case("Split", [i32(axis), x], {"num_split": count})
    for sizes in ([1, 0, 5], [2, -1, 1], [-1, -1, 1], [1, 2, 2], [7, -1, 0], [8, -2, 0], [3, 3]):
        yield Case("SplitV", [x, i64(sizes), i32(-1)], {"num_split": 3})
    for multiples in ([1, 1], [0, 2], [3, 1], [2], [-1, 1]):
        yield Case("Tile", [x[:1], i64(multiples)])


def _paddings(rng):
    for dtype in MOVABLE:
        x = filled(rng, any_shape(rng, 2, least=0), dtype)
        paddings = i32(rng.integers(0, 3, (2, 2)))
        yield Case("Pad", [x, paddings])
        yield Case("PadV2", [x, paddings, filled(rng, (), dtype)])
    x = draw(rng, (2, 3))
    yield Case("Pad", [x[0, 0], np.zeros((0, 2), np.int32)])
    for paddings in ([[1, 1], [2, 0]], [[2, 0], [3, 3]], [[0, 0]] * 2, [[0, -1], [0, 0]], [[1, 1]]):
        yield Case("Pad", [x, i64(paddings)])
        for mode in ("REFLECT", "SYMMETRIC"):
            yield Case("MirrorPad", [x, i64(paddings)], {"mode": mode})
            yield Case("MirrorPadGrad", [draw(rng, (4, 9)), i32(paddings)], {"mode": mode})


def _reorderings(rng):
    x = draw(rng, (3, 4, 2))
    for axes in ([], [1], [-1, 0], [0, -3], [3], 0):
        yield Case("ReverseV2", [x, i32(axes)])
    yield Case("ReverseV2", [filled(rng, (3,), object), i64([0])])
    yield Case("Reverse", [x, np.array([True, False, True])])
    yield Case("Reverse", [x, np.array([True])])
    for lengths, seq, batch in [
        ([4, 0, 2], 1, 0),
        ([1, 3], 0, 2),
        ([5, 0, 2], 1, 0),
        ([-1, 0, 2], 1, 0),
        ([1, 1], 1, 0),
        ([1, 1, 1], 0, 0),
    ]:
        yield Case("ReverseSequence", [x, i64(lengths)], {"seq_dim": seq, "batch_dim": batch})
    for shift, axes in [
        (1, 0),
        (-9, -2),
        ([1, 2, 1], [1, 0, 1]),
        (3, 0),
        ([1], [3]),
        ([1, 1], [0]),
    ]:
        yield Case("Roll", [x, i32(shift), i64(axes)])
    for name in ("DepthToSpace", "SpaceToDepth"):
        for block in (2, 3, 4):
            yield Case(name, [draw(rng, (2, 6, 6, 36))], {"block_size": block})
        yield Case(name, [x], {"block_size": 2})
    packed = np.arange(8, dtype=np.float32).reshape(1, 8, 1, 1)
    spread = packed.reshape(2, 2, 2).transpose(2, 0, 1)[None]
    first = {"block_size": 2, "data_format": "NCHW"}
    yield Case("DepthToSpace", [packed], first, expected=spread)
    yield Case("SpaceToDepth", [spread], first, expected=packed)
    images = draw(rng, (6, 3, 4, 2))
    for blocks, margins in [
        ([2, 3], [[1, 0], [0, 2]]),
        ([3], [[0, 0]]),
        ([1, 1, 2], [[0, 1], [0, 0], [1, 1]]),
        ([2], [[0, 0]]),
        ([4], [[5, 8]]),
        ([0], [[0, 0]]),
        ([2], [[-1, 0]]),
    ]:
        yield Case("SpaceToBatchND", [images, i32(blocks), i64(margins)])
        yield Case("BatchToSpaceND", [images, i64(blocks), i32(margins)])
    for name in ("SpaceToBatch", "BatchToSpace"):
        yield Case(name, [images[:4], i32([[1, 0], [1, 1]])], {"block_size": 2})


def cases(rng):
    for family in (_reshapes, _transposes, _fillings, _joins, _paddings, _reorderings):
        yield from family(rng)
