"""What TensorFlow cannot be the judge of: limits, missing extras, and where we depart from it."""

import importlib.util
import io
import logging
import struct
import time
import zlib

import numpy as np
import pytest
from PIL import Image

from repertory import errors
from repertory.executors.evaluate import evaluate
from repertory.graph.backprop import vjp
from repertory.graph.builder import Builder, find_op
from repertory.graph.tensors import FLOAT32, INT64, STRING, TensorSpec, as_tensor
from repertory.graph.value import ops
from repertory.kernels import example_columns, text_formats
from tests.ops.case import Case, build
from tests.ops.cases_irregular import example
from tests.ops.cases_media import saved
from tests.ops.running import run_checked


def run(name, *inputs, **attrs):
    return run_checked(*build(Case(name, inputs, attrs)))


def gradient(name, *inputs, wrt, dy, **attrs):
    graph, arrays = build(Case(name, inputs, attrs))
    return evaluate(vjp(graph, wrt=[wrt], seeded=[0]), [*arrays, dy])[-1]


def png_claiming(width, height):
    data = bytearray(saved(Image.new("RGBA", (1, 1)), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return as_tensor(bytes(data))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_000, 2**30])
def test_an_image_that_claims_a_huge_size_is_refused(side):
    with pytest.raises(errors.InvalidArgumentError, match=r"values|exceeds limit"):
        run("DecodePng", png_claiming(side, side))


def test_a_format_that_tensorflow_lacks_is_never_opened():
    with pytest.raises(errors.InvalidArgumentError, match="not a JPEG, PNG"):
        run("DecodeImage", as_tensor(saved(Image.new("L", (2, 2)), "TIFF")))


def test_a_cameras_jpeg_with_several_pictures_gives_the_first():
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("white", "black"))
    data = saved(first, "MPO", save_all=True, append_images=[second])
    assert Image.open(io.BytesIO(data)).format == "MPO"
    (pixels,) = run("DecodeImage", as_tensor(data))
    np.testing.assert_array_equal(pixels, np.full((8, 8, 3), 255))


def test_decompression_is_bounded_over_the_whole_tensor(monkeypatch):
    monkeypatch.setattr(text_formats, "MAX_DECOMPRESSED_BYTES", 1500)
    packed = as_tensor([zlib.compress(bytes(1000))] * 2)
    assert run("DecodeCompressed", packed[:1], compression_type="ZLIB")[0][0] == bytes(1000)
    with pytest.raises(errors.InvalidArgumentError, match="over 1500 bytes"):
        run("DecodeCompressed", packed, compression_type="ZLIB")


def test_too_many_crosses_are_refused_before_they_are_made():
    with pytest.raises(errors.InvalidArgumentError, match="crosses"):
        run("SparseCrossV2", [], [], [], [np.zeros((1, 2000), np.int64)] * 3, as_tensor("x"))


def test_a_missing_extra_is_named_before_anything_runs(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(errors.UnimplementedError, match=r"repertory\[images\]"):
        find_op("DecodeJpeg").bind({"acceptable_fraction": 0.125})


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_matrix_that_is_not_finite_gives_nan_and_spares_its_batch(bad):
    x = np.stack([np.eye(6, 3), np.arange(18.0).reshape(6, 3)])
    x[1, 3, 1] = bad
    solved = run("MatrixSolveLs", x, np.ones((2, 6, 1)), np.float64(0), fast=False)
    for result in run("Svd", x) + solved:
        assert np.isfinite(result[0]).all() and np.isnan(result[1]).all()


@pytest.mark.parametrize("name", ["Sqrt", "Rsqrt", "Reciprocal"])
def test_no_gradient_through_an_infinite_slope_is_zero(name):
    assert gradient(name, np.zeros(1), wrt=0, dy=np.zeros(1)).tolist() == [0]


def test_the_mean_of_a_gamma_sample_rises_with_its_shape():
    shape, alpha = np.int32([2000, 2]), np.float64([0.5, 7])
    dy = np.full((2000, 2), 1 / 2000)
    slope = gradient("StatelessRandomGammaV2", shape, np.int64([1, 2]), alpha, wrt=2, dy=dy)
    np.testing.assert_allclose(slope, 1, atol=0.05)


def test_the_time_is_read_at_each_run():
    before = time.time()
    assert before <= run("Timestamp")[0] <= time.time()


def test_printing_goes_to_the_log(caplog):
    with caplog.at_level(logging.INFO, "repertory"):
        run("PrintV2", as_tensor("%s\xe9"))
    assert caplog.messages == ["%s\xe9"]


@pytest.mark.parametrize("size", [65, 300, 1001])
@pytest.mark.parametrize("k", [1, 15, 70])
def test_top_k_is_the_start_of_a_stable_sort(size, k):
    rng = np.random.default_rng(size)
    x = rng.standard_normal((5, size))
    x[1], x[2], x[3] = np.round(x[1]), np.sort(x[2]), 0
    for spoilt in (None, -1, 3):
        if spoilt is not None:
            x[4, spoilt] = np.nan
        wanted = np.argsort(-x, stable=True)[:, : min(k, size)]
        np.testing.assert_array_equal(run("TopKV2", x, np.int32(min(k, size)))[1], wanted)


def test_ranks_are_known_where_sizes_depend_on_the_data():
    builder = Builder()
    boxes = builder.argument("boxes", TensorSpec(FLOAT32, (None, 4)))
    scores = builder.argument("scores", TensorSpec(FLOAT32))
    text = builder.argument("text", TensorSpec(STRING))
    assert ops.Where(boxes).shape == (None, 2)
    assert ops.NonMaxSuppressionV2(boxes, scores, 5, 0.5).shape == (None,)
    assert ops.DecodeJpeg(text, channels=3).shape == (None, None, 3)
    assert [part.shape for part in ops.StringSplitV2(text, b" ")] == [(None, 2), (None,), (2,)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.uint32, np.int64])
def test_many_numbers_are_read_as_a_few_are(dtype):
    def outcome(texts):
        try:
            (numbers,) = run("StringToNumber", as_tensor(texts), out_type=dtype)
        except errors.InvalidArgumentError:
            return None
        return numbers[-1:].tobytes()

    odd = (
        "-0 -.5 5. . - 1.2.3 1-2 --1 +1 1,2 1_0 1e3 0x1f nan 007 -1 3000000000 0.1 123456.12345678"
    )
    for text in [*odd.split(), "", " 1", "1\0", "999999999999999", "9007199254740993"]:
        assert outcome(["12"] * 600 + [text]) == outcome([text]), text


def test_many_decimals_are_rounded_correctly():
    rng = np.random.default_rng(0)
    pairs = zip(rng.integers(0, 9, 9000).tolist(), rng.normal(0, 999, 9000), strict=True)
    texts = [b"%.*f" % pair for pair in pairs]
    (numbers,) = run("StringToNumber", as_tensor(texts), out_type=np.float64)
    assert numbers.tolist() == list(map(float, texts))
    (written,) = run("AsString", numbers, precision=3, width=9, fill="0")
    assert written.tolist() == [b"%09.3f" % number for number in numbers]


def parse_ragged(texts, key, dtype):
    none, attrs = as_tensor([], STRING), {"num_sparse": 0, "sparse_types": [], "dense_shapes": []}
    attrs |= {"ragged_value_types": [dtype], "ragged_split_types": [np.int64]}
    return run("ParseExampleV2", as_tensor(texts), none, none, none, as_tensor([key]), [], **attrs)


@pytest.mark.parametrize(("key", "dtype"), [("f", FLOAT32), ("i", INT64), ("s", STRING)])
def test_a_feature_may_hold_the_marker_that_divides_examples(key, dtype):
    marker = example_columns._usual_marker(dtype)[0].tolist()
    texts = [example(**{key: marker * 2}), example(), example(**{key: marker})]
    values, splits = parse_ragged(texts, key, dtype)
    assert (values.tolist(), splits.tolist()) == (marker * 3, [0, 2, 2, 3])


def test_a_truncated_feature_does_not_run_into_the_next():
    message = example_columns.messages("bytes").Example.FromString(example(f=[1, 2, 3]))
    message.features.feature["f"] = message.features.feature["f"][:-8]
    with pytest.raises(errors.InvalidArgumentError, match="Feature b'f' is not a serialised"):
        parse_ragged([message.SerializeToString(), example(f=[4])], "f", FLOAT32)


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint64])
def test_the_greatest_of_long_rows_with_ties(dtype):
    x = np.random.default_rng(0).integers(0, 100, (3, 100, 1003)).astype(dtype)
    x[0, 0] = 7
    if dtype == np.float32:
        x[0, 1, ::3], x[2, 99, 2:] = np.nan, np.nan
    _, places = run("TopKV2", x, np.int32(5))
    np.testing.assert_array_equal(places, (-x.astype(float)).argsort(stable=True)[..., :5])


@pytest.mark.parametrize("shape", [(30, 250), (5000,), (3, 40, 50)])
def test_large_single_precision_transforms(shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    rank = min(len(shape), 2)
    axes, suffix = range(-rank, 0), "2D" * (rank - 1)
    (half,) = run("RFFT" + suffix, x, np.int32(shape[-rank:]))
    np.testing.assert_allclose(half, np.fft.rfftn(x.astype(float), axes=axes), atol=1e-4)
    (whole,) = run("FFT", np.asfortranarray(x + 1j))
    np.testing.assert_allclose(whole, np.fft.fft(x.astype(float) + 1j), rtol=1e-6, atol=1e-4)
