import math

import numpy as np

from tests.ops.case import Case
from tests.ops.samples import draw, flags


def geometry(rng, rank, paddings=("SAME", "VALID", "EXPLICIT"), dilated=False):
    """Random attrs, with the spatial sizes of an input, a window and the output."""
    padding = str(rng.choice(paddings))
    window, strides = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
    dilations = rng.integers(1, 3 if dilated else 2, rank)
    reach = (window - 1) * dilations + 1
    sizes = rng.integers(1 if padding == "SAME" else reach, reach + 5)
    pads = rng.integers(0, window[:, None], (rank, 2)) * (padding == "EXPLICIT")
    room = sizes if padding == "SAME" else sizes + pads.sum(axis=1) - reach + 1
    attrs = {"strides": [1, *strides.tolist(), 1], "padding": padding}
    if dilated:
        attrs["dilations"] = [1, *dilations.tolist(), 1]
    if padding == "EXPLICIT":
        attrs["explicit_paddings"] = [0, 0, *pads.ravel().tolist(), 0, 0]
    return attrs, sizes.tolist(), window.tolist(), (-(-room // strides)).tolist()


def convolutions(rng):
    for name, rank, count in (("Conv2D", 2, 14), ("DepthwiseConv2dNative", 2, 8), ("Conv3D", 3, 5)):
        version = "V2" if rank == 3 else ""
        for _ in range(count):
            paddings = ("SAME", "VALID", "EXPLICIT")[: 5 - rank]
            attrs, sizes, window, output = geometry(rng, rank, paddings)
            depth, filters = rng.choice([1, 2, 3, 9], 2).tolist()
            outputs = filters
            if name == "DepthwiseConv2dNative":  # TensorFlow wants equal strides here.
                outputs, stride = depth * filters, attrs["strides"][1]
                attrs = {"strides": [1, stride, stride, 1], "padding": "SAME"}
                output = [-(-size // stride) for size in sizes]
            x, w = draw(rng, (2, *sizes, depth)), draw(rng, (*window, depth, filters))
            dy = draw(rng, (2, *output, outputs))
            yield Case(name, [x, w], attrs, atol=1e-4)
            to_input, to_filter = [np.int32(x.shape), w, dy], [x, np.int32(w.shape), dy]
            yield Case(f"{name}BackpropInput{version}", to_input, attrs, atol=1e-4)
            yield Case(f"{name}BackpropFilter{version}", to_filter, attrs, atol=1e-4)
    for groups in (1, 1, 1, 2, 3, 2):
        attrs, sizes, window, _ = geometry(rng, 2, dilated=True)
        depth = int(rng.integers(1, 4))
        x, w = draw(rng, (2, *sizes, depth * groups)), draw(rng, (*window, depth, 2 * groups))
        yield Case("Conv2D", [x, w], attrs, atol=1e-4)
    for rank, batch in ((2, (2,)), (2, (2, 3)), (3, (2,))):
        attrs, sizes, window, _ = geometry(rng, rank, ("SAME", "VALID"))
        inputs = [draw(rng, (*batch, *sizes, 2)), draw(rng, (*window, 2, 3))]
        attrs |= {"batch_dims": len(batch), "dilations": [1] * (rank + 2)}
        yield Case("Conv", inputs, attrs, atol=1e-4)
    plain = {"strides": [1, 1, 1, 1], "padding": "VALID"}
    x, w, dy = draw(rng, (1, 4, 4, 2)), draw(rng, (2, 2, 2, 3)), draw(rng, (1, 3, 3, 3))
    for dtype in (np.float16, np.float64, np.int32):
        yield Case("Conv2D", [x.astype(dtype), w.astype(dtype)], plain, atol=1e-2)
    for odd in (x[:0], x[:, :1], x[0], x[..., :1], draw(rng, (1, 4, 4, 3))):
        yield Case("Conv2D", [odd, w], plain)
    yield Case("Conv2D", [x, draw(rng, (7, 7, 2, 1))], plain)
    for strides in ([2, 1, 1, 1], [1, 1, 1], [1, 0, 1, 1]):
        yield Case("Conv2D", [x, w], plain | {"strides": strides})
    yield Case("Conv2DBackpropInput", [np.int32([4, 4]), w, dy], plain)
    yield Case("Conv2DBackpropInput", [np.int32([1, 5, 4, 2]), w, dy], plain)
    volume, in_3d = [x[:, None], w[None], dy[:, None]], plain | {"strides": [1] * 5}
    for side in ("Input", "Filter"):  # TensorFlow no longer runs these on a CPU.
        yield Case(f"Conv2DBackprop{side}V2", [x, w, dy], plain, atol=1e-4, tensorflow=False)
        yield Case(f"Conv3DBackprop{side}", volume, in_3d, atol=1e-4, tensorflow=False)
    yield Case(padded_convolution, [x, w])


def padded_convolution(ops, x, w):
    padded = ops.Pad(x, np.int32([[0, 0], [0, 1], [2, 1], [0, 0]]))
    return ops.Conv2D(padded, w, strides=[1, 2, 2, 1], padding="SAME")


def pools(rng):
    for suffix, rank, count in (("", 2, 8), ("3D", 3, 3)):
        for _ in range(count):
            attrs, sizes, window, output = geometry(rng, rank, ("SAME", "VALID"))
            attrs["ksize"] = [1, *window, 1]
            x, ddx = draw(rng, (2, *sizes, 2)), draw(rng, (2, *sizes, 2))
            dy = draw(rng, (2, *output, 2))
            yield Case(f"MaxPool{suffix}", [x], attrs)
            yield Case(f"AvgPool{suffix}", [x], attrs)
            yield Case(f"AvgPool{suffix}Grad", [np.int32(x.shape), dy], attrs)
            yield Case(max_pool_gradients, [x, dy, ddx], attrs | {"suffix": suffix})
            if rank == 2:
                given = [np.int32(attrs["ksize"]), np.int32(attrs["strides"])]
                yield Case("MaxPoolV2", [x, *given], {"padding": attrs["padding"]})
                attrs_v2 = {"padding": attrs["padding"], "suffix": "", "version": "V2"}
                yield Case(max_pool_gradients, [x, dy, ddx, *given], attrs_v2)
                yield Case("MaxPoolGrad", [np.round(x), dy, dy], attrs, gradient=(2,))
    for _ in range(3):
        attrs, sizes, window, _ = geometry(rng, 2, ("EXPLICIT",))
        yield Case(
            "MaxPool", [draw(rng, (1, *sizes, 2), high=0)], attrs | {"ksize": [1, *window, 1]}
        )
    attrs = {"ksize": [1, 2, 3, 1], "strides": [1, 2, 1, 1], "padding": "SAME"}
    x = draw(rng, (2, 3, 4, 4))
    for mode in flags("include_batch_in_index"):
        yield Case("MaxPoolWithArgmax", [np.round(x)], attrs | mode, gradient=False)
        yield Case(unpooled, [x], attrs | mode)
    for dtype in (np.float16, np.float64, np.int32, np.uint8):
        yield Case("MaxPool", [draw(rng, x.shape, dtype)], attrs)
    yield Case("AvgPool", [x.astype(np.float16)], attrs)
    for name in ("MaxPool", "AvgPool"):
        yield Case(name, [x[:0]], attrs)
        for side in (4, 7, 50):
            yield Case(name, [x], attrs | {"ksize": [1, side, side, 1]})
        yield Case(name, [x], attrs | {"ksize": [2, 1, 1, 1]})
        yield Case(
            name, [x], attrs | {"ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2]}, gradient=False
        )


def max_pool_gradients(ops, x, dy, ddx, *window, suffix, version="", **attrs):
    forward, first, second = (
        getattr(ops, f"MaxPool{suffix}{kind}{version}") for kind in ("", "Grad", "GradGrad")
    )
    y = forward(x, *window, **attrs)
    return first(x, y, dy, *window, **attrs), second(x, y, ddx, *window, **attrs)


def unpooled(ops, x, **attrs):
    y, argmax = ops.MaxPoolWithArgmax(x, **attrs)
    return ops.MaxPoolGradWithArgmax(x, y, argmax, **attrs)


def patches(rng):
    for _ in range(5):
        attrs, sizes, window, output = geometry(rng, 2, ("SAME", "VALID"), dilated=True)
        attrs["rates"] = attrs.pop("dilations")
        x, offsets = draw(rng, (2, *sizes, 2)), draw(rng, (*window, 2))
        yield Case("ExtractImagePatches", [x], attrs | {"ksizes": [1, *window, 1]})
        yield Case("Dilation2D", [x, offsets], attrs)
        for name in ("Dilation2DBackpropInput", "Dilation2DBackpropFilter"):
            yield Case(name, [x, offsets, draw(rng, (2, *output, 2))], attrs)
    attrs, sizes, window, _ = geometry(rng, 3, ("SAME",))
    volume = np.arange(math.prod(sizes), dtype=np.float32).reshape(1, *sizes, 1)
    yield Case("ExtractVolumePatches", [volume], attrs | {"ksizes": [1, *window, 1]})


def cases(rng):
    for family in (convolutions, pools, patches):
        yield from family(rng)
