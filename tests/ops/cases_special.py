import numpy as np

from tests.ops.case import Case
from tests.ops.samples import FLOATS, SPECIAL, draw


def cases(rng):
    for name, dtypes, low, high in [
        ("Erf", FLOATS, -3, 3),
        ("Erfc", FLOATS, -3, 5),
        ("Erfinv", FLOATS[1:], -0.95, 0.95),
        ("Ndtri", FLOATS[1:], 0.02, 0.98),
        ("Lgamma", FLOATS, 0.1, 9),
        ("Digamma", FLOATS, 0.1, 9),
    ]:
        for dtype, shape in zip(dtypes[::-1], [(3, 4), (9,), ()], strict=False):
            yield Case(name, [draw(rng, shape, dtype, low, high)])
        yield Case(name, [np.float32([*SPECIAL, -1, -7.25, 0.5, 30, 1e30])])
        yield Case(name, [np.zeros((0, 2), np.float32)])
    yield Case("Erf", [draw(rng, (3, 3001))], gradient=False)
    for dtype in FLOATS[1:]:
        positive = draw(rng, (5,), dtype, 0.2, 20)
        yield Case("Zeta", [dtype([[1.5], [2], [7]]), positive], gradient=(1,))
        yield Case("Polygamma", [dtype([[0], [1], [4]]), positive], gradient=(1,))
        yield Case("NextAfter", [draw(rng, (2, 3), dtype), dtype(0)], rtol=0, atol=0)
    yield Case("Zeta", [np.float64([[0.5], [1], [2], [3], [2.5]]), np.float64([-2, -2.25, 0, 3])])
    yield Case("Polygamma", [np.float64([[0], [1], [2], [1.5], [-1]]), np.float64([-2.25, 3])])
