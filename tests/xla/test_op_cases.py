"""The cases of every op through XLA. The interpreter's answers to them are TensorFlow's."""

import pytest

from repertory import errors
from repertory.executors.evaluate import DEVICE
from repertory.executors.interpreter import interpret
from tests.native.compiling import kinds, run
from tests.ops.case import assert_close, build_specialized, cases_by_op
from tests.ops.running import awkward

pytest.importorskip("jax", reason="needs the xla extra")
pytestmark = pytest.mark.slow


def check_case(case):
    from repertory.executors.xla.compiling import compile_graph

    try:
        graph, arrays = build_specialized(case)
    except errors.Error:
        return
    compiled = compile_graph(graph, DEVICE)
    if compiled.stateful or "_Xla" not in kinds(compiled):
        return
    try:
        expected = run(graph, *arrays, executor=interpret)
    except errors.Error as error:
        with pytest.raises(type(error)) as caught:
            run(compiled, *arrays)
        assert str(error) in str(caught.value)
    else:
        assert_close(case, run(compiled, *map(awkward, arrays)), expected)


@pytest.mark.parametrize("op", sorted(cases_by_op()))
def test_xla_agrees_with_the_interpreter(op):
    for _, case in cases_by_op()[op]:
        check_case(case)
