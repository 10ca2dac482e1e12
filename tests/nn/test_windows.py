"""What TensorFlow's CPU kernels cannot judge: other layouts, dilated gradients and large inputs."""

import tracemalloc

import numpy as np
import pytest

from tests.ops.case import Case, build, build_specialized
from tests.ops.running import run_checked


def run(name, inputs, attrs):
    return run_checked(*build(Case(name, inputs, attrs)))[0]


def convolve_by_definition(x, w, strides, dilations, pads):
    padded = np.pad(x, [(0, 0), *pads, (0, 0)])
    *window, depth, outputs = w.shape
    reach = (np.array(window) - 1) * dilations + 1
    sizes = (padded.shape[1:-1] - reach) // strides + 1
    y = np.zeros((len(x), *sizes, outputs))
    for tap in np.ndindex(*window):
        axes = zip(tap, dilations, sizes, strides, strict=True)
        seen = padded[np.ix_(range(len(x)), *[k * d + np.arange(n) * s for k, d, n, s in axes])]
        for output in range(outputs):
            start = output * (x.shape[-1] // depth) // outputs * depth
            y[..., output] += seen[..., start : start + depth] @ w[tap][:, output]
    return y


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "strides", "dilations"),
    [
        ((2, 70, 90, 1), (5, 4, 1, 3), (1, 1), (1, 1)),
        ((3, 50, 40, 12), (3, 3, 12, 2), (1, 2), (2, 1)),
        ((90, 9, 8, 12), (2, 3, 6, 4), (2, 1), (1, 3)),
        ((1, 2, 9000, 2), (1, 40, 2, 2), (1, 3), (1, 2)),
        ((2, 90, 80, 12), (3, 2, 1, 12), (1, 1), (2, 3)),
        ((2, 90, 80, 6), (3, 3, 1, 12), (2, 2), (1, 1)),
        ((2, 5, 6, 6), (1, 1, 3, 4), (2, 1), (1, 1)),
        ((2, 12, 20, 30, 4), (2, 3, 3, 2, 2), (1, 2, 1), (2, 1, 2)),
    ],
)
@pytest.mark.parametrize("channels_first", [False, True])
def test_convolutions_match_the_definition(x_shape, w_shape, strides, dilations, channels_first):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=x_shape), rng.normal(size=w_shape)
    rank = len(strides)
    pads = rng.integers(0, 3, (rank, 2)).tolist()
    expected = convolve_by_definition(x, w, strides, dilations, pads)
    dy = rng.normal(size=expected.shape)
    order = np.array([0, rank + 1, *range(1, rank + 1)] if channels_first else range(rank + 2))
    x, dy, expected = (array.transpose(order) for array in (x, dy, expected))
    attrs = {
        "data_format": "".join(np.array(list("NHWC" if rank == 2 else "NDHWC"))[order]),
        "strides": np.array([1, *strides, 1])[order].tolist(),
        "dilations": np.array([1, *dilations, 1])[order].tolist(),
        "padding": "EXPLICIT",
        "explicit_paddings": np.array([[0, 0], *pads, [0, 0]])[order].ravel().tolist(),
    }
    name, version = f"Conv{rank}D", "V2" * (rank == 3)
    np.testing.assert_allclose(run(name, [x, w], attrs), expected, atol=1e-10)
    [specialized] = run_checked(*build_specialized(Case(name, [x, w], attrs)))
    np.testing.assert_allclose(specialized, expected, atol=1e-10)
    dx = run(f"{name}BackpropInput{version}", [np.int32(x.shape), w, dy], attrs)
    dw = run(f"{name}BackpropFilter{version}", [x, np.int32(w.shape), dy], attrs)
    np.testing.assert_allclose([np.vdot(dx, x), np.vdot(dw, w)], np.vdot(dy, expected), rtol=1e-9)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3)])
def test_the_generic_convolution_takes_one_spatial_axis(batch):
    rng = np.random.default_rng(1)
    x, w = rng.normal(size=(*batch, 9, 4)), rng.normal(size=(3, 2, 6))
    attrs = {"strides": [1, 2, 1], "padding": "SAME", "batch_dims": len(batch), "groups": 2}
    expected = convolve_by_definition(x.reshape(-1, 9, 4), w, (2,), (1,), [(1, 1)])
    np.testing.assert_allclose(run("Conv", [x, w], attrs), expected.reshape(*batch, 5, 6))


@pytest.mark.parametrize("name", ["MaxPool", "AvgPool"])
@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_pools_take_channels_first(name, padding):
    x = np.random.default_rng(2).normal(size=(2, 7, 6, 3))
    last = {"ksize": [1, 3, 2, 1], "strides": [1, 2, 1, 1], "padding": padding}
    first = last | {"ksize": [1, 1, 3, 2], "strides": [1, 1, 2, 1], "data_format": "NCHW"}
    expected = run(name, [x], last).transpose(0, 3, 1, 2)
    case = Case(name, [x.transpose(0, 3, 1, 2)], first)
    for make in (build, build_specialized):
        np.testing.assert_allclose(run_checked(*make(case))[0], expected)


def test_known_shapes_make_padding_explicit():
    def padded(ops, x, w):
        wider = ops.Pad(x, np.int32([[0, 0], [0, 1], [2, 0], [0, 0]]))
        return ops.Conv2D(wider, w, strides=[1, 1, 1, 1], padding="SAME")

    graph, _ = build_specialized(Case(padded, [np.ones((1, 4, 4, 2)), np.ones((2, 3, 2, 1))]))
    [node] = graph.body
    assert node.attrs["explicit_paddings"] == (0, 0, 0, 2, 3, 1, 0, 0)


def test_a_large_window_needs_little_memory():
    x, w = np.ones((1, 100, 100, 8), np.float32), np.ones((15, 15, 8, 8), np.float32)
    graph, _ = build(Case("Conv2D", [x, w], {"strides": [1, 1, 1, 1], "padding": "SAME"}))
    tracemalloc.start()
    try:
        y = graph.body[0].op.kernel(np, x, w)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert y[0, 50, 50, 0] == 15 * 15 * 8
    assert peak < 10 * x.nbytes  # All the patches at once would be 225 times the input.
