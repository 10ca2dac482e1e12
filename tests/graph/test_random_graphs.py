import numpy as np
import pytest

from repertory.executors.evaluate import evaluate
from repertory.graph import passes
from repertory.graph.backprop import vjp
from repertory.graph.linking import link
from repertory.graph.tensors import spec_of
from tests.graph.helpers import slope
from tests.graph.random_graphs import Program, plainly


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, slow))]


def outcome(program, graph, args):
    """The results, then the count that one run leaves in the variable."""
    program.cell.value = np.array(0.0)
    return [*evaluate(graph, args, program.library, cells=[program.cell]), program.cell.value]


def assert_same(found, wanted):
    for mine, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=1e-12, atol=1e-12, strict=True)


@pytest.mark.parametrize("seed", seeds(20, 200))
def test_every_form_of_a_graph_gives_the_same_results(seed):
    program = Program(seed)
    graph, library, args = program.graph, program.library, program.args
    state = {program.cell.key: np.array(0.0)}
    wanted = [*plainly(graph, args, library, state), *state.values()]
    linked, specs = link(graph, library), [spec_of(x) for x in args]
    special = passes.specialize(linked, specs, lower=True)
    for form in (
        graph,
        passes.optimize(graph, library),
        special,
        passes.specialize(linked, specs, [args[0], None, args[2]], lower=True),
    ):
        assert_same(outcome(program, form, args), wanted)
    assert all(s.admits(np.shape(y)) for s, y in zip(special.output_specs, wanted, strict=False))


def check_gradient(program, graph, args, rng):
    """Returns the graph that `vjp` makes, and arguments for it."""
    *ys, count = outcome(program, graph, args)
    dys = [rng.normal(size=y.shape) for y in ys]
    whole = vjp(graph, program.library)
    *results, count_after = outcome(program, whole, [*args, *dys])
    assert_same([*results[: len(ys)], count_after], [*ys, count])
    dxs = results[len(ys) :]
    assert [dx.shape for dx in dxs] == [x.shape for x in args]

    def weighted(*xs):
        return sum(map(np.vdot, outcome(program, graph, xs), dys))

    directions = [rng.normal(size=x.shape) for x in args]
    wanted = slope(weighted, args, directions)
    assert sum(map(np.vdot, dxs, directions)) == pytest.approx(wanted, rel=1e-5, abs=1e-6)
    return whole, [*args, *dys]


@pytest.mark.parametrize("seed", seeds(6, 50))
def test_gradients_match_finite_differences_to_second_order(seed):
    program, rng = Program(seed), np.random.default_rng(seed)
    graph, args = program.graph, program.args
    if seed % 2:
        graph = passes.specialize(graph, [spec_of(x) for x in args])
    for _ in range(2):
        graph, args = check_gradient(program, graph, args, rng)
    special = passes.specialize(
        link(graph, program.library), [spec_of(x) for x in args], lower=True
    )
    assert_same(outcome(program, special, args), outcome(program, graph, args))
