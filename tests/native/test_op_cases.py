"""The cases of every op through native code. The interpreter's answers to them are TensorFlow's."""

import pytest

from repertory import errors
from repertory.executors.interpreter import interpret
from tests.native.compiling import compiled, kinds, on_each_cpu, run
from tests.ops.case import assert_close, build_specialized, cases_by_op
from tests.ops.running import awkward


def check_case(case, cpu):
    """Return whether it had native code."""
    try:
        graph, arrays = build_specialized(case)
    except errors.Error:
        return False
    native = compiled(graph, cpu)
    if native.stateful or not any(kind.endswith("Native") for kind in kinds(native)):
        return False
    try:
        expected = run(graph, *arrays, executor=interpret)
    except errors.Error as error:
        with pytest.raises(type(error)) as caught:
            run(native, *arrays)
        assert str(error) in str(caught.value)
    else:
        assert_close(case, run(native, *map(awkward, arrays)), expected)
    return True


def every_case():
    return [case for items in cases_by_op().values() for _, case in items]


def test_a_sample_of_the_cases():
    assert sum(check_case(case, None) for case in every_case()[::23]) > 10


@pytest.mark.slow
@pytest.mark.timeout(600)
@on_each_cpu
def test_every_case(cpu):
    cases = every_case()[:: 1 if cpu is None else 3]
    assert sum(check_case(case, cpu) for case in cases) > 300
