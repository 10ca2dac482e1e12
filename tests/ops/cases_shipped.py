"""What only older deployed models hold: eight-bit layers, CTC losses, beams and drawn boxes."""

import numpy as np

from repertory.graph.tensors import STRING, as_tensor
from tests.ops.case import REFUSED, Case
from tests.ops.samples import draw, flags


def eight_bit(rng):
    def levels(*shape):
        return rng.integers(0, 256, shape).astype(np.uint8)

    ranges = [list(np.float32(ends)) for ends in ((-1.3, 2.9), (0, 9.7), (-0.41, 0.33))]
    ranges += [list(np.float32([-end, end])) for end in (1, 0.7, 6, 0.3)]
    image = levels(2, 5, 6, 3)
    for first, second in zip(ranges, ranges[::-1], strict=True):
        for padding, stride in (("SAME", 1), ("SAME", 2), ("VALID", 2)):
            attrs = {"strides": [1, stride, stride, 1], "padding": padding}
            yield Case("QuantizedConv2D", [image, levels(3, 3, 3, 4), *first, *second], attrs)
            for name in ("QuantizedMaxPool", "QuantizedAvgPool"):
                yield Case(name, [image, *first], attrs | {"ksize": [1, 3, 3, 1]})
        for attrs in flags("transpose_a", "transpose_b"):
            yield Case("QuantizedMatMul", [levels(4, 4), levels(4, 4), *first, *second], attrs)
        pair = [levels(4, 3), levels(3), *first, *second]
        yield Case("QuantizedMul", pair)
        for name in ("QuantizedAdd", "QuantizedBiasAdd"):
            yield Case(added, pair, {"name": name}, atol=5e-4)
            yield Case(added, [levels(4, 1), levels(1), *pair[2:]], {"name": name}, atol=5e-4)
        for name in ("QuantizedRelu", "QuantizedRelu6"):
            yield Case(name, [image, *first])
        yield Case("QuantizedReshape", [image, np.int32([6, -1]), *first])
        lows, highs = map(list, zip(first, second, strict=True))
        yield Case("QuantizedConcat", [np.int32(1), [levels(9, 2), levels(9, 5)], lows, highs])
        sums = [rng.integers(-40_000, 90_000, 200).astype(np.int32), *np.float32([-7e4, 7e4])]
        yield Case("RequantizationRange", sums)
        yield Case("QuantizeDownAndShrinkRange", sums, {"out_type": np.uint8})
        yield Case("Requantize", [*sums, *first], {"out_type": np.uint8})
    yield Case("Requantize", [*sums, *np.float32([1, 2])], {"out_type": np.uint8})


def added(ops, *inputs, name):
    """TensorFlow's 32-bit levels carry float32's rounding, so compare what they stand for."""
    attrs = {"out_type": np.int32} if name == "QuantizedBiasAdd" else {}
    total, low, high = getattr(ops, name)(*inputs, **attrs)
    return ops.RequantizationRange(total, low, high), low, high


def losses(rng):
    logits, lengths = draw(rng, (6, 4, 4)), np.int32([6, 3, 1, 4])
    for rows in (
        [[0, 1, 1], [2], [1], [3]],
        [[0, 1, 1], [2], [1], []],
        [[2, 2, 3, 3], [1, 1, 1], [2], [0]],
        [[0], [0, 1, 2, 0], [2], [1]],
        [[0, 3, 1], [0], [2], [1]],
    ):
        indices = np.int64([(n, k) for n, row in enumerate(rows) for k in range(len(row))])
        inputs = [logits, indices, np.int32([label for row in rows for label in row]), lengths]
        for attrs in flags("preprocess_collapse_repeated", "ctc_merge_repeated"):
            yield Case("CTCLoss", inputs, attrs, gradient=False)
        yield Case("CTCLoss", inputs, {"ignore_longer_outputs_than_inputs": True}, gradient=False)
    indices = np.int64([[0, 0], [0, 1], [1, 0]])
    yield Case(loss_alone, [logits[:, :2], indices, np.int32([1, 1, 0]), lengths[:2]])


def loss_alone(ops, *inputs):
    return ops.CTCLoss(*inputs)[0]


def beams(rng):
    """TensorFlow itself no longer has this op."""
    tokens = np.int32([[[1, 2, 3]], [[4, 5, 6]], [[7, 8, 9]]])
    parents = np.int32([[[0, 0, 0]], [[0, 1, 1]], [[2, 1, 0]]])
    for length, end, expected in (
        (3, 0, [[2, 2, 1], [6, 5, 4], [7, 8, 9]]),
        (2, 0, [[1, 2, 2], [4, 5, 6], [0, 0, 0]]),
        (9, 5, [[2, 2, 1], [6, 5, 4], [7, 5, 9]]),
    ):
        inputs = [tokens, parents, np.int32([length]), np.int32(end)]
        for name in ("GatherTree", "Addons>GatherTree"):
            yield Case(name, inputs, expected=np.int32(expected)[:, None])
    yield Case("GatherTree", [tokens, parents - 1, *inputs[2:]], expected=REFUSED)


def outlines(rng):
    boxes = rng.uniform(-0.3, 1.3, (2, 14, 2, 2)).astype(np.float32)
    boxes[:, :12].sort(axis=2)
    boxes = boxes.reshape(2, 14, 4)
    for depth in (1, 2, 3, 4):
        images = np.zeros((2, 9, 7, depth), np.float32)
        yield Case("DrawBoundingBoxes", [images, boxes], gradient=False)
        yield Case("DrawBoundingBoxesV2", [images, boxes, draw(rng, (3, 4))], gradient=False)


def pieces_by_a_new_table(ops, pieces, words):
    table = ops.MutableHashTableV2(key_dtype=STRING, value_dtype=np.int64, shared_name="pieces")
    ops.LookupTableInsertV2(table, pieces, np.int64([0, 1]))
    attrs = {"suffix_indicator": "#", "max_bytes_per_word": 9, "use_unknown_token": True}
    return ops.WordpieceTokenizeWithOffsets(words, table, unknown_token="?", **attrs)[:2]


def cases(rng):
    texts = [as_tensor(["a", "#bc"]), as_tensor(["abc", "ab"])]
    yield Case(
        pieces_by_a_new_table, texts, expected=[as_tensor(["a", "#bc", "?"]), np.int64([2, 1])]
    )
    yield from (case._replace(gradient=False) for case in eight_bit(rng))
    for family in (losses, beams, outlines):
        yield from family(rng)
