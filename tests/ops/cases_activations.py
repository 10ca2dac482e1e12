import numpy as np

from tests.ops.case import Case
from tests.ops.samples import FLOATS, SPECIAL, draw, flags


def activations(rng):
    extremes = np.array([*SPECIAL, 6, 7, 100, -100, 1e-6, -1e-6], np.float32)
    for name in ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus", "Softsign"):
        for dtype in FLOATS:
            x, dy = draw(rng, (3, 4), dtype, -8, 8), draw(rng, (3, 4), dtype)
            tolerance = 1e-7 if dtype == np.float64 else None
            yield Case(name, [x], rtol=tolerance)
            yield Case(f"{name}Grad", [dy, x], rtol=tolerance)
        yield Case(name, [extremes])
        yield Case(name, [draw(rng, (0, 2))])
        yield Case(f"{name}Grad", [draw(rng, (2, 3)), draw(rng, (3,))])
    for name in ("Relu", "Relu6"):
        yield Case(name, [draw(rng, (9,), np.int32)])
    for alpha in (0.0, 0.3, -1.0, 2.5):
        yield Case("LeakyRelu", [extremes], {"alpha": alpha})
        yield Case("LeakyReluGrad", [draw(rng, (13,)), extremes], {"alpha": alpha})


def biases(rng):
    for shape in ((2, 3), (2, 3, 4), (2, 3, 2, 4), (1, 2, 3, 2, 4), (0, 3), (3,)):
        for layout, axis in (("NHWC", -1), ("NCHW", min(1, len(shape) - 1))):
            attrs = {"data_format": layout}
            yield Case("BiasAdd", [draw(rng, shape), draw(rng, (shape[axis],))], attrs)
            yield Case("BiasAddGrad", [draw(rng, shape)], attrs)
    yield Case("BiasAddV1", [draw(rng, (2, 3), np.int32), draw(rng, (3,), np.int32)])
    yield Case("BiasAdd", [draw(rng, (2, 3)), draw(rng, (1,))])


def losses(rng):
    for name in ("Softmax", "LogSoftmax"):
        for dtype in FLOATS:
            yield Case(name, [draw(rng, (2, 3, 5), dtype)])
        for logits in ([1000, 1001, -1000], [-np.inf, 0, 1], [np.nan, 0], [[]], 1):
            yield Case(name, [np.array(logits, np.float32)])
    dense, sparse = "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"
    for dtype in FLOATS:
        logits, labels = draw(rng, (3, 4), dtype), rng.dirichlet(np.ones(4), 3).astype(dtype)
        yield Case(dense, [logits, labels], gradient=(1,))
        yield Case(sparse, [logits, np.array([3, 0, 1])])
    logits = draw(rng, (3, 4))
    yield Case(dense, [logits, np.eye(4, dtype=np.float32)[:1]], gradient=(0,))
    yield Case(dense, [logits[0], logits[0]])
    yield Case(sparse, [np.float32([[-np.inf, 1, 200]]), np.int32([1])])
    for labels in ([0, 4, 1], [0, -1, 1], [0]):
        yield Case(sparse, [logits, np.int32(labels)])


def defined_outputs(ops, *inputs, version, **attrs):
    """TensorFlow leaves the reserved outputs unset."""
    return getattr(ops, f"FusedBatchNorm{version}")(*inputs, **attrs)[:3]


def normalization(rng):
    for layout in ("NHWC", "NCHW", "NDHWC", "NCDHW"):
        shape = [3 if letter == "C" else 2 for letter in layout]
        vectors = [draw(rng, (3,), low=0.5) for _ in range(4)]
        x, dy = draw(rng, shape), draw(rng, shape)
        for mode in flags("is_training"):
            attrs = mode | {"data_format": layout, "epsilon": 0.01}
            yield Case(defined_outputs, [x, *vectors], attrs | {"version": "V3"})
            on_cpu = mode["is_training"] or layout.endswith("C")
            attrs["version"] = "GradV3"
            yield Case(defined_outputs, [dy, x, *vectors], attrs, tensorflow=on_cpu)
    x, dy, empty = draw(rng, (2, 3, 2, 3)), draw(rng, (2, 3, 2, 3)), np.float32([])
    for version in ("", "V2"):
        yield Case(defined_outputs, [x, *vectors[:2], empty, empty], {"version": version})
        yield Case(defined_outputs, [dy, x, *vectors[:3]], {"version": f"Grad{version}"})
    yield Case(defined_outputs, [x, *vectors], {"version": "V3", "exponential_avg_factor": 0.1})
    yield Case(defined_outputs, [x.astype(np.float16), *vectors], {"version": "V3"})
    yield Case(defined_outputs, [x[:1, :1, :1], *vectors], {"version": "V3"}, atol=1e-4)
    yield Case(defined_outputs, [x, vectors[0][:1], *vectors[1:]], {"version": "V3"})
    for attrs in ({}, {"depth_radius": 1, "bias": 2.0, "alpha": 0.1, "beta": 0.75}):
        yield Case("LRN", [draw(rng, (2, 2, 1, 7))], attrs)
        yield Case("LRNGrad", [draw(rng, (2, 2, 1, 7)) for _ in range(3)], attrs)


def quantization(rng):
    x, dy = draw(rng, (4, 3)), draw(rng, (4, 3))
    for attrs in ({}, {"num_bits": 3, "narrow_range": True}):
        for low, high in ((-1.0, 1.3), (0.2, 1.0), (-1.5, -0.1), (0.0, 0.0)):
            ends = [np.float32(low), np.float32(high)]
            fixed = attrs | {"min": low, "max": high}
            yield Case("FakeQuantWithMinMaxArgs", [x], fixed, gradient=False)
            yield Case("FakeQuantWithMinMaxArgsGradient", [dy, x], fixed, gradient=False)
            yield Case("FakeQuantWithMinMaxVars", [x, *ends], attrs, gradient=False)
            yield Case("FakeQuantWithMinMaxVarsGradient", [dy, x, *ends], attrs, gradient=False)
        ends = [np.float32([-1, 0, -0.3]), np.float32([1.1, 0, 2])]
        name = "FakeQuantWithMinMaxVarsPerChannel"
        yield Case(name, [x, *ends], attrs, gradient=False)
        yield Case(f"{name}Gradient", [dy, x, *ends], attrs, gradient=False)
    # Only where it clamps is the straight-through estimate the true gradient.
    clamped = [np.float32([-9, 7, 8]), np.float32(-1), np.float32(2)]
    yield Case("FakeQuantWithMinMaxVars", clamped, gradient=(0,))


def cases(rng):
    for family in (activations, biases, losses, normalization, quantization):
        yield from family(rng)
