import numpy as np
import pytest

from tests.tracer.comparing import check
from tests.tracer.programs import PROGRAMS


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", PROGRAMS)
def test_programs(run, make, compiled):
    check(run, *make(np.random.default_rng(0)), compiled=compiled)


@pytest.mark.parametrize("ends", [(3, 1000), (-1, -8), (1e-200, 1e200), (1, -2)])
def test_a_geometric_sequence_has_exact_ends(run, ends):
    def function(x):
        points = np.geomspace(x[0], x[1], 4)
        return points, points[::3] == x, np.geomspace(x, x[0], 2, False)

    check(run, function, np.array(ends, float))


def test_a_table_of_knots_that_falls(run):
    check(run, np.interp, np.array([-1, 0.5, 4]), np.array([3.0, 2, 0]), np.array([1.0, 2, 4]))


class _Doubler:
    @staticmethod
    def __call__(x):
        return x * 2


def test_a_static_operator_of_an_object_made_inside(run):
    check(run, lambda x: _Doubler()(np.array([x[0], x[1]])), np.arange(3.0))
