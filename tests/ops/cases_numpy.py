import numpy as np

from repertory.kernels.numpy_calls import SMOOTH_UFUNCS
from tests.ops.case import REFUSED, Case
from tests.ops.samples import draw


def cases(rng):
    x, y = rng.uniform(0.5, 2, (2, 3)), rng.uniform(-2, -0.5, 3)
    for name in sorted(SMOOTH_UFUNCS):
        ufunc = getattr(np, name)
        inputs = [x, y][: ufunc.nin]
        attrs = {"function": name, "Tout": [np.float64]}
        yield Case("_SmoothUfunc", [inputs], attrs, expected=ufunc(*inputs))
    attrs = {"function": "gcd", "Tout": [np.int64]}
    yield Case("_Ufunc", [[np.int64([4, 9]), np.int64(6)]], attrs, expected=np.int64([2, 3]))
    yield Case("_Ufunc", [[x]], {"function": "save", "Tout": [np.float64]}, expected=REFUSED)

    unusual = np.array([np.inf, -np.inf, 1e3])
    for a, b in ((x, y), (unusual, unusual)):
        yield Case("_LogAddExp", [a, b], expected=np.logaddexp(a, b))

    yield Case("_Require", [x, x > 0], {"message": "no"}, expected=x)
    yield Case("_Require", [x, x < 0], {"message": "no"}, expected=REFUSED)

    for dtype in (np.float64, np.complex128):
        a, b = draw(rng, (5,), dtype), draw(rng, (3,), dtype)
        yield Case("_Convolve", [a, b], {"is_full": True}, expected=np.convolve(a, b))
        yield Case("_Convolve", [a, b], {"is_full": False}, expected=np.convolve(a, b, "valid"))
    for name, ufunc in (("_Cummax", np.maximum), ("_Cummin", np.minimum)):
        for dtype, shape, axis in [("f8", (9,), 0), ("f4", (2, 5, 3), 1), ("i2", (3, 70), -1)]:
            x = rng.permutation(np.prod(shape)).reshape(shape).astype(dtype) - 4
            yield Case(name, [x, np.int64(axis)], expected=ufunc.accumulate(x, axis))
        x = np.array([1, np.inf, -np.inf, np.nan, 2])
        yield Case(name, [x, np.int64(0)], gradient=False, expected=ufunc.accumulate(x))
