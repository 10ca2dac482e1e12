import itertools

import numpy as np

from tests.ops.case import Case

FLOATS = (np.float16, np.float32, np.float64)


def cases(rng):
    seeds = itertools.count(1)  # TensorFlow continues the stream of an op with the same attrs.
    shapes = [np.int32([]), np.int32([0, 2]), np.int32([3]), np.int64([41, 7])]
    pairs = itertools.cycle([np.int32([1, -2]), np.int64([2**40, 7]), np.int64([0, 0])])
    # The low half of this counter wraps around.
    keyed = [np.uint64([2**63 + 5]), np.uint64([2**64 - 20, 9]), np.int32(1)]

    def seeded(**attrs):
        return {"seed": next(seeds), "seed2": -3, **attrs}

    for shape, dtype in itertools.product(shapes, FLOATS):
        for name in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal"):
            yield Case(name, [shape], seeded(dtype=dtype))
        for name in ("RandomUniform", "RandomNormal", "TruncatedNormal"):
            yield Case(f"Stateless{name}", [shape, next(pairs)], {"dtype": dtype})
            yield Case(f"Stateless{name}V2", [shape, *keyed], {"dtype": dtype})
    for shape, dtype in itertools.product(shapes, (np.int32, np.int64)):
        for low, high in ((-3, 10), (np.iinfo(dtype).min, np.iinfo(dtype).max)):
            bounds = [dtype(low), dtype(high)]
            yield Case("RandomUniformInt", [shape, *bounds], seeded())
            yield Case("StatelessRandomUniformInt", [shape, next(pairs), *bounds])
            yield Case("StatelessRandomUniformIntV2", [shape, *keyed, *bounds])
    for dtype in (np.int32, np.int64, np.uint32, np.uint64):
        yield Case("StatelessRandomUniformFullInt", [shapes[2], next(pairs)], {"dtype": dtype})
        yield Case("StatelessRandomUniformFullIntV2", [shapes[3], *keyed], {"dtype": dtype})
    for dtype in FLOATS:
        logits = rng.normal(size=(3, 6)).astype(dtype)
        logits[0, :2] = -np.inf, np.nan
        yield Case("Multinomial", [logits, np.int32(7)], seeded())
        yield Case(
            "StatelessMultinomial", [logits, np.int32(5), next(pairs)], {"output_dtype": np.int32}
        )
    for value in (np.float32(1), np.arange(30), rng.normal(size=(5, 2)), np.zeros((0, 2))):
        yield Case("RandomShuffle", [value], seeded())
        yield Case("StatelessShuffle", [value, *keyed])
    for _ in range(3):
        yield Case("StatelessRandomGetKeyCounter", [next(pairs)])
        yield Case("StatelessRandomGetKeyCounterAlg", [next(pairs)])
    yield Case("StatelessRandomGetAlg", [])

    yield Case("StatelessRandomUniform", [np.int32([2]), np.int32([1, 2, 3])])
    yield Case("StatelessRandomUniform", [np.int32([-2]), np.int32([1, 2])])
    yield Case("StatelessRandomUniformV2", [np.int32([2]), *keyed[:2], np.int32(3)])
    yield Case("StatelessRandomUniformV2", [np.int32([2]), *keyed[:2], np.int32(2)])
    yield Case("RandomUniformInt", [np.int32([2]), np.int32(3), np.int32(3)], seeded())
    yield Case("Multinomial", [np.zeros((2, 0)), np.int32(3)], seeded())
    yield Case("Multinomial", [np.zeros((2, 2)), np.int32(-1)], seeded())
