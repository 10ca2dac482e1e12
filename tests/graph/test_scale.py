"""Size and depth. Work is counted in function calls, which do not depend on the machine's load."""

import sys

import numpy as np
import pytest

from repertory.errors import InvalidArgumentError
from repertory.graph import passes
from repertory.graph.backprop import vjp
from repertory.graph.control_flow import MAX_NESTING
from repertory.graph.function_def import FunctionDef, node
from repertory.graph.instantiate import add_graph, instantiate
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import link
from repertory.graph.tensors import TensorSpec
from repertory.graph.value import ops
from tests.graph.helpers import F64, body, branch, build, loop, ref, run

SCALAR = TensorSpec(F64, ())
ONE = np.float64(1)


def work(function, *args):
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += 1

    previous = sys.getprofile()
    sys.setprofile(count)
    try:
        function(*args)
    finally:
        sys.setprofile(previous)
    return calls


def through_every_stage(function):
    """The value and the gradient at one."""
    library = FunctionLibrary()
    graph = instantiate(library, add_graph(library, build(function, F64, library=library)))
    linked = link(vjp(passes.optimize(graph, library), library), library)
    return run(library, passes.specialize(linked, [SCALAR, SCALAR], lower=True), ONE, ONE)


def deep(size):
    def function(x):
        y = x
        for _ in range(size):
            y = y + x
        return y

    assert through_every_stage(function) == [size + 1, size + 1]


def wide(size):
    total = size * (size - 1) / 2
    assert through_every_stage(lambda x: ops.AddN([x * i for i in range(size)])) == [total, total]


def nested(depth):
    def level(remaining, x):
        if not remaining:
            return x * 2.0
        if remaining % 2:
            options = [lambda x: level(remaining - 1, x), lambda x: -x]
            return branch(ops.Greater(x, 0.0), options, [x])[0]
        state = [x.builder.constant(0), x]
        return loop(
            lambda i, x: ops.Less(i, 1), lambda i, x: [i + 1, level(remaining - 1, x)], state
        )[1]

    assert through_every_stage(lambda x: level(depth, x)) == [2, 2]


@pytest.mark.parametrize("shape", [deep, wide])
def test_work_is_linear_in_the_number_of_nodes(shape):
    assert work(shape, 160) < 4.4 * work(shape, 40)


def test_no_depth_of_graph_reaches_the_recursion_limit():
    size = sys.getrecursionlimit() + 100
    nodes = [node(f"n{i}", "Neg", f"n{i + 1}:y", T=F64) for i in range(size)]
    nodes.append(node(f"n{size}", "Neg", "x", T=F64))
    library = FunctionLibrary(
        [FunctionDef("Backwards", "x: double -> y: double", nodes, {"y": "n0:y"})]
    )
    sign = (-1) ** (size + 1)
    assert run(library, vjp(body(library, "Backwards")), ONE, ONE) == [sign, sign]


def test_nesting_does_not_double_the_work_at_each_level():
    assert work(nested, 8) < 8 * work(nested, 4)


@pytest.mark.slow
def test_the_deepest_nesting_allowed_works():
    nested(MAX_NESTING)


def test_deeper_nesting_is_refused():
    with pytest.raises(InvalidArgumentError, match=f"nested more than {MAX_NESTING} deep"):
        nested(MAX_NESTING + 1)


def test_a_long_chain_of_calls_is_linked_a_part_at_a_time():
    def link_to(callee, name):
        return FunctionDef(name, "x: double -> y: double", [node("y", callee, "x")], {"y": "y:y"})

    last = FunctionDef("F2000", "x: double -> y: double", ret={"y": "x"})
    library = FunctionLibrary([last, *(link_to(f"F{i + 1}", f"F{i}") for i in range(2000))])
    assert [n.kind for n in link(body(library, "F0"), library).body] == ["_Call"]
    assert run(library, ref("F0"), ONE) == [1]


def test_a_tree_of_calls_cannot_blow_up(monkeypatch):
    def twice(callee, name):
        nodes = [node("a", callee, "x"), node("y", callee, "a:y")]
        return FunctionDef(name, "x: double -> y: double", nodes, {"y": "y:y"})

    monkeypatch.setattr("repertory.graph.linking.MAX_INLINED_NODES", 500)
    leaf = FunctionDef(
        "F20", "x: double -> y: double", [node("y", "Sin", "x", T=F64)], {"y": "y:y"}
    )
    library = FunctionLibrary([leaf, *(twice(f"F{i + 1}", f"F{i}") for i in range(20))])
    assert len(link(body(library, "F0"), library).nodes) < 500
