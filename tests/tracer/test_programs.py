import numpy as np
import pytest

from tests.tracer.comparing import check
from tests.tracer.programs import PROGRAMS


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("make", PROGRAMS)
def test_programs(run, make, compiled):
    check(run, *make(np.random.default_rng(0)), compiled=compiled)
