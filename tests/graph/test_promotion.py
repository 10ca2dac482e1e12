"""Variables in plain tensors: the same results and final values, from fewer effects."""

import random

import numpy as np
import pytest

from repertory.executors.evaluate import evaluate
from repertory.graph.halves import pop, push
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import link
from repertory.graph.passes import specialize
from repertory.graph.tensors import RESOURCE, TensorSpec
from repertory.graph.value import ops
from repertory.graph.variables import Cell
from tests.graph.helpers import F64, branch, build, kinds, loop

PAIR = TensorSpec(F64, (2,))
X = np.array([0.5, -2.0])


def handle(x, cell):
    return x.builder.add("VarHandleOp", dtype=F64, shape=(2,), shared_name=cell.key)


def read(resource):
    return ops.ReadVariableOp(resource, dtype=F64)


def promoted(function, cells):
    """Check that promotion changes nothing that can be seen, and return the promoted graph."""
    linked = link(build(function, PAIR), FunctionLibrary())
    graphs, outcomes = [linked, specialize(linked, [PAIR], lower=True)], []
    starts = [cell.value for cell in cells]
    for graph in graphs:
        for cell, start in zip(cells, starts, strict=True):
            cell.value = start
        outcomes.append([*evaluate(graph, [X], cells=cells), *(cell.value for cell in cells)])
    np.testing.assert_array_equal(*outcomes)
    return graphs[1]


def effects(graph):
    return [node.kind.removesuffix("VariableOp") for node in graph.walk() if node.stateful]


def test_reads_come_first_and_assignments_last():
    cells = [Cell(X), Cell(-X)]

    def function(x):
        for cell in cells * 2:
            ops.AssignSubVariableOp(handle(x, cell), read(handle(x, cell)) * x)
        return read(handle(x, cells[0]))

    graph = promoted(function, cells)
    order = [n.kind for n in graph.body if n.kind != "VarHandleOp"]
    assert order == [*["ReadVariableOp"] * 2, *["Mul", "Sub"] * 4, *["AssignVariableOp"] * 2]


def test_a_variable_that_has_no_value_yet_is_not_read():
    cell = Cell(None)

    def function(x):
        ops.AssignVariableOp(handle(x, cell), x)
        return read(handle(x, cell))

    assert effects(promoted(function, [cell])) == ["Assign"]


def test_a_loop_carries_its_variables_and_loses_its_effects():
    total, step = Cell(X), Cell(X * 3)

    def body(i, resource):
        ops.AssignAddVariableOp(resource, read(handle(i, step)))
        return [i + 1, resource]

    def function(x):
        loop(lambda i, _: ops.Less(i, 3), body, [x.builder.constant(0), handle(x, total)])
        return x

    graph = promoted(function, [total, step])
    assert effects(graph) == ["Read", "Read", "Assign"]
    assert RESOURCE not in next(n for n in graph.body if n.kind == "While").op.input_dtypes


def test_what_is_known_of_a_tape_is_kept():
    cell = Cell(X)

    def function(x):
        state = [x.builder.constant(0), x.builder.add("_EmptyTape"), read(handle(x, cell))]
        _, tape, _ = loop(
            lambda i, *_: ops.Less(i, 2), lambda i, t, y: [i + 1, push(t, y), y], state
        )
        return pop(tape, PAIR)[1]

    assert promoted(function, [cell]).output_specs == (PAIR,)


def test_handles_that_change_places_are_left_alone():
    cells = [Cell(X), Cell(-X)]

    def body(i, first, second):
        ops.AssignVariableOp(first, read(first) * 3.0)
        return [i + 1, second, first]

    def function(x):
        state = [x.builder.constant(0), *(handle(x, cell) for cell in cells)]
        return read(loop(lambda i, *_: ops.Less(i, 3), body, state)[1])

    assert "While" in effects(promoted(function, cells))


def test_a_condition_may_write():
    cell = Cell(X)

    def count_down(i):
        ops.AssignVariableOp(handle(i, cell), read(handle(i, cell)) - 1.0)
        return ops.Less(i, 2)

    graph = promoted(
        lambda x: (
            x
            + 0 * read(handle(loop(count_down, lambda i: i + 1, [x.builder.constant(0)])[0], cell))
        ),
        [cell],
    )
    assert kinds(graph)["While"] == 1 and cell.value.tolist() == (X - 3).tolist()


def random_program(seed, cells, depth):
    def function(x):
        rng = random.Random(seed)
        for _ in range(5):
            resource, choice = handle(x, rng.choice(cells)), rng.randrange(7 if depth else 5)
            inner = [random_program(rng.random(), cells, depth - 1) for _ in range(2)]
            if choice < 2:
                x = ops.Sin(x + read(resource))
            elif choice < 4:
                rng.choice([ops.AssignVariableOp, ops.AssignAddVariableOp])(resource, x)
            elif choice == 4 and rng.random() < 0.4:
                ops.ResourceScatterAdd(resource, [1, 1], x)
            elif choice == 5:
                (x,) = branch(ops.Greater(ops.Sum(x, 0), 0.0), inner, [x])
            elif choice == 6:
                state = [x.builder.constant(rng.randrange(3)), x]
                _, x = loop(
                    lambda i, x: ops.Less(i, 2), lambda i, x, f=inner[0]: [i + 1, f(x)], state
                )
        return x

    return function


@pytest.mark.parametrize("seed", range(25))
def test_random_programs(seed):
    cells = [Cell(X * i) for i in range(3)]
    promoted(random_program(seed, cells, 2), cells)
