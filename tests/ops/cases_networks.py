"""Fused layers, recurrent cells, quantisation and sequence decoders."""

import numpy as np

from tests.ops.case import REFUSED, Case
from tests.ops.samples import draw, flags


def fused(rng):
    a, b, bias = draw(rng, (3, 4)), draw(rng, (4, 5)), draw(rng, (5,))
    x, w = draw(rng, (2, 5, 4, 4)), draw(rng, (2, 3, 4, 5))
    statistics = [draw(rng, (5,), low=0.5) for _ in range(4)]
    window = {"strides": [1, 2, 2, 1], "padding": "SAME"}
    for last in ([], ["Relu"], ["Relu6"], ["Elu"], ["LeakyRelu"]):
        attrs = {"fused_ops": ["BiasAdd", *last], "leakyrelu_alpha": 0.3}
        yield Case("_FusedMatMul", [a, b, [bias]], attrs)
        yield Case("_FusedConv2D", [x, w, [bias], []], attrs | window | {"num_args": 1}, atol=1e-4)
        attrs = {"fused_ops": ["FusedBatchNorm", *last], "num_args": 4, "epsilon": 0.01}
        yield Case("_FusedConv2D", [x, w, statistics, []], attrs | window, atol=1e-4)
    yield Case("_FusedMatMul", [a, b, [bias, bias]], {"fused_ops": ["BiasAdd"]})
    yield Case("_FusedMatMul", [a, b, []], {"fused_ops": ["Unheard"]})

    # TensorFlow runs these only through oneDNN or on a GPU.
    y = a @ b + bias
    cubic = np.float32(np.sqrt(2 / np.pi)) * (y + 0.044715 * y**3)
    gelu = y / 2 * (1 + np.tanh(cubic))
    for last, expected, tolerance in (
        ("Tanh", np.tanh(y), None),
        ("GeluApproximate", gelu, None),
        ("GeluExact", gelu, 1e-3),
        ("_MklSwish", y / (1 + np.exp(-y)), None),
        ("_FusedHardSwish", y * np.clip(y + 3, 0, 6) / 6, None),
    ):
        attrs = {"fused_ops": ["BiasAdd", last], "transpose_b": True}
        yield Case("_FusedMatMul", [a, b.T, [bias]], attrs, atol=tolerance, expected=expected)
    gains, offsets = w[:1, :1, :, :1], bias[:4]
    attrs = window | {"fused_ops": ["BiasAdd", "Add", "Relu"]}
    expected = np.maximum(x[:, ::2, ::2] * gains.ravel() + offsets + x[:, :3, :2], 0)
    inputs = [x, gains, [offsets, x[:, :3, :2]]]
    yield Case("_FusedDepthwiseConv2dNative", inputs, attrs, expected=expected)
    scale, offset, mean, variance = vectors = [vector[:4] for vector in statistics]
    normal = (x - mean) / np.sqrt(variance + 0.01)
    expected = [np.maximum(normal * scale + offset + x, 0), *[mean, variance] * 2, np.float32(0)]
    attrs = {"epsilon": 0.01, "activation_mode": "Relu", "is_training": False}
    yield Case("_FusedBatchNormEx", [x, *vectors, [x]], attrs, expected=expected)
    for scales in (True, False):  # Only old graphs may hold this one.
        attrs = {"variance_epsilon": 0.01, "scale_after_normalization": scales}
        inputs, expected = [x, mean, variance, offset, scale], normal * scale**scales + offset
        yield Case("BatchNormWithGlobalNormalization", inputs, attrs, expected=expected)
    yield Case("BatchNormWithGlobalNormalization", [x, *statistics], attrs, expected=REFUSED)

    x = x[:1]  # For later images, TensorFlow's fused ops disagree with the ops that they fuse.
    paddings = np.int32([[0, 0], [1, 2], [2, 0], [0, 0]])
    for mode, corners in (("REFLECT", False), ("SYMMETRIC", True)):
        attrs = window | {"mode": mode}
        yield Case("FusedPadConv2D", [x, paddings, w], attrs, atol=1e-4)
        inputs = [x, np.int32([7, 6]), paddings, w]
        attrs = attrs | {"resize_align_corners": corners}
        yield Case("FusedResizeAndPadConv2D", inputs, attrs, atol=1e-4, gradient=(3,))


def recurrent(rng):
    x, cell, h = draw(rng, (4, 2, 5)), draw(rng, (2, 3)), draw(rng, (2, 3))
    weights = [draw(rng, shape, low=-1, high=1) for shape in [(8, 12), (3,), (3,), (3,), (12,)]]
    for attrs in ({}, {"use_peephole": True, "cell_clip": 0.7}, {"cell_clip": -1.0}):
        yield Case("LSTMBlockCell", [x[0], cell, h, *weights], attrs | {"forget_bias": 0.5})
        for name in ("BlockLSTM", "BlockLSTMV2"):
            yield Case(name, [np.int64(4), x, cell, h, *weights], attrs)
    for steps in (0, 2):
        yield Case(cut_short, [np.int64(steps), x, cell, h, *weights])
    yield Case("BlockLSTM", [np.int64(5), x, cell, h, *weights], expected=REFUSED)
    yield Case("LSTMBlockCell", [x[0], cell[:1], h, *weights])
    weights = [draw(rng, shape) for shape in [(8, 6), (8, 3), (6,), (3,)]]
    yield Case("GRUBlockCell", [x[0], h, *weights])
    yield Case("GRUBlockCell", [x[0, :1], h, *weights])


def cut_short(ops, *inputs):
    """TensorFlow sets only these two beyond the last step."""
    results = ops.BlockLSTM(*inputs)
    return results[1], results[6]


def rounding(rng):
    x, dy = draw(rng, (4, 3)), draw(rng, (4, 3))
    ranges = [(-1, [np.float32(-1.1), np.float32(0.7)]), (1, np.float32([[-1, 0, -3], [1, 2, -1]]))]
    for mode in flags("signed_input", "range_given", "narrow_range"):
        for axis, ends in ranges:
            attrs, inputs = mode | {"axis": axis}, [x, *ends]
            yield Case("QuantizeAndDequantizeV3", [*inputs, np.int32(5)], attrs, gradient=False)
            if axis < 0 or not mode["range_given"]:  # TensorFlow's others take one range only.
                yield Case("QuantizeAndDequantizeV2", inputs, attrs, gradient=False)
                yield Case("QuantizeAndDequantizeV4", inputs, attrs, gradient=False)
    halves = [np.arange(-5, 5, 0.5), np.float64(-4), np.float64(3)]
    for mode in ("HALF_UP", "HALF_TO_EVEN"):
        attrs = {"num_bits": 3, "range_given": True, "round_mode": mode}
        yield Case("QuantizeAndDequantizeV2", halves, attrs, gradient=False)
    yield Case("QuantizeAndDequantizeV2", [halves[0], *halves[:0:-1]], attrs, gradient=False)
    yield Case("QuantizeAndDequantizeV2", [halves[0] * 0, *halves[1:]], gradient=False)
    # With this many levels, the straight-through estimate is the true gradient.
    fine = [draw(rng, (9,), np.float64, -6, 6), np.float64(-4), np.float64(4)]
    yield Case("QuantizeAndDequantizeV4", fine, attrs | {"num_bits": 50}, gradient=(0,))
    for axis, ends in ranges:
        yield Case("QuantizeAndDequantizeV4Grad", [dy, x, *ends], {"axis": axis})
    attrs = {"num_bits": 3, "range_given": True, "input_min": -1.0, "input_max": 0.75}
    expected = np.rint(x.clip(-1, 0.75) * 4) / 4  # Only old graphs may hold this one.
    yield Case("QuantizeAndDequantize", [x], attrs, expected=expected, gradient=False)

    for dtype in (np.uint8, np.int8, np.uint16, np.int16):
        levels = draw(rng, (4, 3), dtype, -25, 25)
        for mode in ("MIN_COMBINED", "MIN_FIRST", "SCALED"):
            for axis, ends in ranges[: 1 if mode == "MIN_FIRST" else 2]:
                attrs = {"mode": mode, "axis": axis, "narrow_range": axis > 0}
                yield Case("Dequantize", [levels, *ends], attrs)
                yield Case("QuantizeV2", [x, *ends], attrs | {"T": dtype})
    yield Case("Dequantize", [np.int32([-(2**31), 5, 2**30]), *ranges[0][1]])
    yield Case("Dequantize", [levels, *ranges[1][1]], {"axis": 0})


def beams(rng):
    for steps, classes, width, paths in (
        (6, 3, 100, 3),
        (12, 6, 3, 2),
        (20, 9, 5, 1),
        (5, 4, 1, 1),
    ):
        inputs = [draw(rng, (steps, 3, classes)), np.int32([steps, 2, 4])]
        for mode in flags("merge_repeated"):
            attrs = mode | {"beam_width": width, "top_paths": paths}
            yield Case("CTCBeamSearchDecoder", inputs, attrs, rtol=1e-4)
    yield Case("CTCBeamSearchDecoder", [inputs[0], np.int32([0, 1, 5])], attrs)
    yield Case("CTCBeamSearchDecoder", [inputs[0], np.int32([0, 1, 6])], attrs)
    yield Case("CTCBeamSearchDecoder", inputs, attrs | {"top_paths": 2})


def aliases(rng):
    x = draw(rng, (4, 3))
    for given in (x, x[:0], np.float32(0), np.int32(2), np.array(b"", object), np.bool_(True)):
        yield Case("ToBool", [given], gradient=False)
    expected = np.zeros((0, 2), np.int64)
    yield Case("FakeParam", [], {"dtype": np.int64, "shape": [None, 2]}, expected=expected)
    yield Case("SparseMatMul", [x, x], {"transpose_a": True})
    yield Case("ScatterNdNonAliasingAdd", [x, np.int32([[1], [1]]), x[:2]])
    for name in ("InplaceUpdate", "InplaceAdd", "InplaceSub"):
        yield Case(name, [x, np.int32([3, -3]), x[:2]])
    for start, inside in (([1, 1], np.s_[1:3, 1:3]), ([9, -4], np.s_[2:4, 0:2])):
        yield Case("XlaDynamicSlice", [x, np.int32(start), np.int32([2, 2])], expected=x[inside])
        updated = x.copy()
        updated[inside] = patch = draw(rng, (2, 2))
        yield Case("XlaDynamicUpdateSlice", [x, patch, np.int64(start)], expected=updated)
    yield Case("ParallelConcat", [[x[:1], x[1:2]]], {"shape": [2, 3]}, expected=x[:2])
    for mode in flags("is_max_k"):
        order = np.argsort(-x if mode["is_max_k"] else x, axis=0)[:2].astype(np.int32)
        attrs = mode | {"k": 2, "reduction_dimension": 0}
        yield Case("ApproxTopK", [x], attrs, expected=[np.take_along_axis(x, order, 0), order])
    yield Case("AccumulateNV2", [[x, x, x]], expected=3 * x)
    for given in (x, x / 0):
        yield Case("CheckNumericsV2", [given], {"message": "x"})
    for name in (
        "GuaranteeConst",
        "Copy",
        "CopyHost",
        "DebugGradientIdentity",
        "DebugIdentity",
        "DebugIdentityV2",
    ):
        yield Case(name, [x], expected=x)
    for source, target in (("NHWC", "NCHW"), ("NCDHW", "NDHWC"), ("NHWC", "NHHC")):
        attrs = {"src_format": source, "dst_format": target}
        yield Case("DataFormatDimMap", [np.int32([0, 1, -1, 2, -3])], attrs)
        for shape in [(4,), (5,), (2,), (4, 2), (3, 2)]:
            yield Case("DataFormatVecPermute", [draw(rng, shape, np.int64)], attrs)


def cases(rng):
    for family in (fused, recurrent, rounding, beams, aliases):
        yield from family(rng)
