import itertools

import numpy as np

from tests.ops.case import REFUSED, Case
from tests.ops.samples import COMPLEXES, FLOATS, INTEGERS, SPECIAL, draw, special_pairs

INEXACT = FLOATS + COMPLEXES
WIDE = (np.float32, np.float64, *COMPLEXES)
SIGNED = (np.int8, np.int32, np.int64)
BROADCASTS = [
    ((2, 3), (2, 3)),
    ((2, 1, 3), (4, 1)),
    ((), (3,)),
    ((2, 3), ()),
    ((), ()),
    ((0, 3), (1,)),
]
# Each op's dtypes, and where it is defined.
UNARY = [
    ("Neg Square Sign", INEXACT + SIGNED, -2, 2),
    ("Abs", FLOATS + SIGNED, -2, 2),
    ("Round", (*FLOATS, np.int32, np.int64), -9, 9),
    ("Floor Ceil IsNan IsInf IsFinite", FLOATS, -9, 9),
    ("Rint", FLOATS[1:], -9, 9),
    ("Exp Expm1 Sigmoid Tanh Sin Cos Sinh Cosh Asinh Atan", INEXACT, -3, 3),
    ("Sqrt Rsqrt Log Log1p Reciprocal Inv", INEXACT, 0.2, 5),
    ("Tan Asin Acos Atanh", WIDE, -0.9, 0.9),
    ("Acosh", WIDE, 1.2, 4),
    ("Invert PopulationCount", INTEGERS, -9, 9),
]
BINARY = [
    ("Add AddV2 Sub Mul", (*INEXACT, np.uint8, *SIGNED), -2, 2),
    ("SquaredDifference", (*INEXACT, np.int32), -2, 2),
    ("Maximum Minimum Less LessEqual Greater GreaterEqual", (*FLOATS, np.uint8, *SIGNED), -2, 2),
    ("Equal NotEqual", (*INEXACT, np.bool_, np.int8), -1, 1),
    ("RealDiv DivNoNan MulNoNan Xdivy Xlogy Xlog1py", INEXACT, 0.3, 3),
    ("Div Pow", (*INEXACT, np.int32, np.int64), 0.3, 2),
    ("FloorDiv FloorMod TruncateDiv", (np.float32, np.float64, np.uint8, *SIGNED), 0.3, 4),
    ("TruncateMod Mod", (np.float32, np.float64, np.int32, np.int64), 0.3, 4),
    ("Atan2", (np.float32, np.float64), -2, 2),
    ("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", INTEGERS, -2, 14),
    ("LogicalAnd LogicalOr", (np.bool_,), 0, 1),
]


def cases(rng):
    yield from unary(rng)
    yield from binary(rng)
    yield from integer_edges()
    yield from selections(rng)
    yield from casts(rng)
    yield from complex_parts(rng)
    yield from others(rng)


def unary(rng):
    shapes = itertools.cycle([(2, 3), (), (5,), (2, 2), (0, 2), (4,), (3, 1)])
    for names, dtypes, low, high in UNARY:
        for name in names.split():
            for dtype in dtypes:
                yield Case(name, [draw(rng, next(shapes), dtype, low, high)])
            if np.float32 in dtypes:
                yield Case(name, [np.float32([*SPECIAL, 0.5, 1.5, -0.5, 1e-20, 80, -80])])
    yield Case("LogicalNot", [draw(rng, (2, 3), bool)])


def binary(rng):
    shapes = itertools.cycle(BROADCASTS)
    for names, dtypes, low, high in BINARY:
        for name in names.split():
            for dtype in dtypes:
                yield Case(name, [draw(rng, shape, dtype, low, high) for shape in next(shapes)])
            yield Case(name, [draw(rng, (n,), dtypes[-1], low, high) for n in (2, 3)])
            if np.float32 in dtypes:
                for x, y in special_pairs():
                    yield Case(name, [np.array(a) for a in np.broadcast_arrays(x, y)])
    for name, number in itertools.product(
        ["AddV2", "Sub", "Mul", "RealDiv", "Pow"], (0, -0.0, 1, 2, 0.25)
    ):
        yield Case(name, [np.float32(SPECIAL), np.float32(number)])
        yield Case(name, [np.float32([0.5, 3]), np.full((2, 2), number, np.float32)])
    yield Case("Pow", [np.float64([-1.5, 0, 2]), np.float64(3)], gradient=(0,))
    yield Case("Pow", [np.float64([-1.5, 0, 2]), np.float64(0)], gradient=(0,))
    for name, dtype in itertools.product(
        ("Sqrt", "Rsqrt", "Reciprocal", "Inv", "Sigmoid", "Tanh"), WIDE[::2]
    ):
        yield Case(f"{name}Grad", [draw(rng, (2, 3), dtype, 0.2, 1), draw(rng, (2, 3), dtype)])
    yield Case("ApproximateEqual", [np.float32(1), np.float32(2)], {"tolerance": 1.0})
    yield Case(
        "ApproximateEqual",
        [np.float32([1, 1, np.nan]), np.float32([1.05, 2, np.nan])],
        {"tolerance": 0.1},
    )
    words = np.array([b"a", b"", b"b\0"], object)
    for name in ("Add", "Equal", "NotEqual"):
        yield Case(name, [words, words[:, None]])
        yield Case(name, [np.array(b"x", object), np.array(b"y", object)])
    for name, size in itertools.product(("Equal", "NotEqual"), (1, 2, 3)):
        yield Case(name, [np.arange(3), np.arange(size)], {"incompatible_shape_error": False})


def integer_edges():
    for name in ("Div", "FloorDiv", "FloorMod", "TruncateDiv", "TruncateMod", "Mod"):
        for dtype in (np.int32, np.int64):
            limits = np.iinfo(dtype)
            dividends = dtype([7, -7, 0, 6, limits.max, limits.min])[:, None]
            yield Case(name, [dividends, dtype([2, -2, 1, 9, limits.min])])
        yield Case(name, [np.int32([1, 2]), np.int32([1, 0])])
        yield Case(
            name, [np.float64([[7.5], [-7.5], [1]]), np.float64([2, -2, 0.1])], gradient=False
        )
    # This overflow stops a C program, so TensorFlow is not asked.
    least = np.int32(-(2**31))
    for name, result in (
        ("FloorDiv", least),
        ("TruncateDiv", least),
        ("FloorMod", 0),
        ("TruncateMod", 0),
    ):
        yield Case(name, [least, np.int32(-1)], expected=np.int32(result))
    yield Case("Pow", [np.int32([[-3], [0], [7]]), np.int32([0, 1, 5, 30])])
    yield Case("Pow", [np.int32([2, 3]), np.int32([1, -1])])
    yield Case("Abs", [np.int8([-128, 127])])
    yield Case("Mul", [np.int8([100, -128]), np.int8([3, -1])])


def selections(rng):
    for shapes in [
        ((2, 3),) * 3,
        ((3,), (2, 1), ()),
        ((), (2,), (2,)),
        ((), (), (3,)),
        ((2,), (3,), (3,)),
    ]:
        yield Case("SelectV2", [draw(rng, shapes[0], bool), *(draw(rng, s) for s in shapes[1:])])
    for picks in [(), (2,), (2, 3), (3,), (2, 1)]:
        yield Case("Select", [draw(rng, picks, bool), draw(rng, (2, 3)), draw(rng, (2, 3))])
    yield Case("Select", [draw(rng, (2,), bool), draw(rng, (2,)), draw(rng, ())])
    for name in ("Select", "SelectV2"):
        words = np.array([b"a", b"b\0"], object)
        yield Case(name, [np.array([True, False]), words, words[::-1]])
    for low, high in [((), ()), ((2, 3), ()), ((), (2, 3)), ((2, 3), (2, 3))]:
        for dtype in (np.float32, np.int32):
            bounds = [draw(rng, low, dtype, -1, 0), draw(rng, high, dtype, 0.2, 1)]
            yield Case("ClipByValue", [draw(rng, (2, 3), dtype), *bounds])
    yield Case("ClipByValue", [np.float32(SPECIAL), np.float32(-1), np.float32(2)])
    yield Case("ClipByValue", [np.float32([0, 5]), np.float32(3), np.float32(2)])


def casts(rng):
    dtypes = (np.bool_, np.uint8, np.int32, np.int64, *INEXACT)
    for source, target in itertools.product(dtypes, repeat=2):
        if source in COMPLEXES and target is np.bool_:
            continue
        low = 0 if target is np.uint8 else -9
        yield Case("Cast", [draw(rng, (4,), source, low, 9)], {"DstT": target})
    yield Case("Cast", [np.float32(SPECIAL)], {"DstT": np.bool_})
    yield Case("Cast", [np.int64([2**40 + 5, -129, 300])], {"DstT": np.int8})
    for source, target in [(np.float32, np.float16), (np.float64, np.float32), COMPLEXES[::-1]]:
        x = np.append(draw(rng, (12,), source), source(SPECIAL))
        yield Case("Cast", [x], {"DstT": target, "Truncate": True}, 0, 0, gradient=False)
    yield Case("Cast", [np.array(b"1", object)], {"DstT": np.float32})
    for shape, source, target in [
        ((2, 3), np.float32, np.int32),
        ((), np.float64, np.uint8),
        ((3, 2), np.int32, np.int64),
        ((3, 3), np.int32, np.int64),
        ((2,), np.complex64, np.float32),
        ((0, 4), np.uint8, np.float32),
    ]:
        yield Case("Bitcast", [draw(rng, shape, source)], {"type": target})


def complex_parts(rng):
    for part, whole in zip((np.float32, np.float64), COMPLEXES, strict=True):
        yield Case("Complex", [draw(rng, (2, 1), part), draw(rng, (3,), part)], {"Tout": whole})
        for shape in ((), (2, 3)):
            yield Case("Conj", [draw(rng, shape, whole)])
            for name in ("Real", "Imag", "Angle", "ComplexAbs"):
                yield Case(name, [draw(rng, shape, whole)], {"Tout": part})
    for pair in special_pairs():
        yield Case("Complex", pair)


def others(rng):
    for count, dtype in [(1, np.float32), (2, np.int32), (5, np.float64), (3, np.complex64)]:
        yield Case("AddN", [[draw(rng, (2, 3), dtype) for _ in range(count)]])
    yield Case("AddN", [[draw(rng, (3,)), draw(rng, (1,))]])
    for x in (draw(rng, (2, 3)), np.float32([1, np.nan]), np.float32([np.inf])):
        yield Case("CheckNumerics", [x], {"message": "here"})
    shapes = [[], [1], [3], [2, 1, 3], [2, 4, 1], [1, 1, 3], [0, 1]]
    for first, second in itertools.combinations_with_replacement(shapes, 2):
        yield Case("BroadcastGradientArgs", [np.int32(first), np.int32(second)])
    x = draw(rng, (2, 3, 4), np.float64)
    yield Case("_SumToShape", [x, np.int64([3, 1])], expected=x.sum((0, 2))[:, None])
    yield Case("_SumToShape", [x, np.int64([2])], expected=REFUSED)
    for name in ("Identity", "Snapshot"):
        yield Case(name, [x])
    yield Case("IdentityN", [[x, np.int32(3), draw(rng, (2,))]])
