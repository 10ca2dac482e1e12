import numpy as np
import pytest

from repertory.errors import InvalidArgumentError
from repertory.graph import passes
from repertory.graph.function_def import FunctionDef, node
from repertory.graph.graph import Edge
from repertory.graph.inlining import inline_calls
from repertory.graph.linking import link
from repertory.graph.tensors import TensorSpec
from repertory.graph.value import ops
from tests import functions
from tests.functions import const
from tests.graph.helpers import F32, X, ancestors, body, branch, build, kinds, loop, ref, run

LIBRARY = functions.library()


def written(signature, nodes, library=LIBRARY, **ret):
    library = library.copy()
    library.add(FunctionDef("F", signature, nodes, ret))
    return body(library, "F")


def op(name, kind, *inputs, **attrs):
    return node(name, kind, *inputs, T=F32, **attrs)


def random_node(*waits):
    draw = node("random", "RandomUniform", "shape:output", *waits, T=np.int32, dtype=F32)
    return [const("shape", [1], np.int32), draw]


def test_pruning_keeps_results_effects_and_arguments():
    nodes = [
        op("square", "Square", "x"),
        const("one", 1),
        op("unused", "Add", "y", "one:output"),
        op("z", "Add", "square:y", "one:output"),
        *random_node(),
    ]
    graph = written("x: float, y: float -> z: float", nodes, z="z:z")
    for pruned in (passes.prune(graph), link(graph, LIBRARY)):
        assert {"random", "x", "y"} <= pruned.by_name.keys()
        assert "unused" not in pruned.by_name
        assert run(LIBRARY, pruned, X, X) == [[2, 5, 10, 17]]


def test_control_outputs_are_not_pruned_even_once_inlined():
    caller = written("x: float -> y: float", [node("call", "AddAndMul", "x")], y="call:o")
    for graph in (body(LIBRARY, "AddAndMul"), caller):
        for done in (passes.optimize(graph, LIBRARY), link(graph, LIBRARY)):
            assert kinds(done)["Add"] == 1
            assert run(LIBRARY, done, np.float32([1.25])) == [[1.5625]]


def test_inlining_goes_one_level_a_round():
    once = inline_calls(body(LIBRARY, "XTimes16", T=F32), LIBRARY)
    assert kinds(once) == {"XTimesTwo": 4, "Identity": 4}
    twice = inline_calls(once, LIBRARY)
    assert kinds(twice) == {"Const": 4, "Cast": 4, "Mul": 4, "Identity": 12}
    assert "x4/x2/scale" in twice.by_name
    assert str(inline_calls(twice, LIBRARY)) == str(twice)
    assert kinds(passes.remove_identities(twice)) == {"Const": 4, "Cast": 4, "Mul": 4}


def test_an_inlined_body_waits_for_the_control_inputs_of_its_call():
    nodes = [node("c", "NoOp"), op("b", "XTimesFour", "a", "^c")]
    once = inline_calls(written("a: float -> y: float", nodes, y="b:y"), LIBRARY)
    for name in ("b/x2", "b/y"):
        (wait,) = once.by_name[name].control_inputs
        assert once.by_name[wait].control_inputs == ("c",)
    twice = inline_calls(once, LIBRARY)
    for name in ("b/x2/two", "b/y/two"):
        assert "c" in ancestors(twice, name)
        assert {twice.by_name[wait].kind for wait in ancestors(twice, name)} == {"NoOp"}


def test_what_waits_for_a_call_waits_for_its_results_and_control_outputs():
    nodes = [node("b", "AddAndMul", "a"), node("c", "NoOp", "^b"), op("y", "Identity", "a", "^c")]
    graph = inline_calls(written("a: float -> y: float", nodes, y="y:output"), LIBRARY)
    (wait,) = graph.by_name["c"].control_inputs
    assert set(graph.by_name[wait].control_inputs) == {"b/output", "b/add"}


def test_noinline_and_faulty_callees_stay_calls():
    for replacement in (
        LIBRARY["XTimesTwo"].replace(attrs={"_noinline": True}),
        functions.BAD_X_TIMES_TWO,
    ):
        library = functions.library()
        library.replace(replacement)
        graph = body(library, "XTimes16", T=F32)
        assert kinds(passes.optimize(graph, library)) == {"XTimesTwo": 4}
        assert kinds(link(graph, library)) == {"XTimesTwo": 4}


def test_the_inlining_of_recursion_ends():
    endless = FunctionDef("Endless", "x: T -> y: T", [op("y", "Endless", "x")], {"y": "y:y"})
    library = functions.library(endless)
    graph = body(library, "Endless", T=F32)
    assert kinds(passes.optimize(graph, library))["Endless"] == 1
    assert kinds(link(graph, library)) == {"Endless": 1}


def test_all_passes_leave_one_constant_and_four_products():
    original = body(LIBRARY, "XTimes16", T=F32)
    before = str(original)
    graph = passes.optimize(original, LIBRARY)
    assert kinds(graph) == {"Const": 1, "Mul": 4}
    assert graph.body[0].attrs["value"] == 2
    assert graph.body[0].specs[0].dtype == F32
    assert str(original) == before
    assert kinds(passes.optimize(original, LIBRARY, inline=False)) == {"XTimesFour": 2}


def test_many_swaps_vanish():
    nodes = [op("a0", "Swap", "x", "y")]
    nodes += [op(f"a{i + 1}", "Swap", f"a{i}:o0", f"a{i}:o1") for i in range(5)]
    graph = written("x: float, y: float -> o: float", nodes, o="a5:o0")
    graph = passes.optimize(graph, LIBRARY)
    assert (graph.body, graph.outputs) == ((), (Edge("x"),))


def test_control_dependencies_outlive_the_calls_that_carried_them():
    nodes = [
        op("x2", "Mul", "x", "x"),
        op("a0", "Swap", "x", "y", "^x2"),
        op("a1", "Swap", "a0:o0", "a0:o1"),
        op("y2", "Mul", "y", "y", "^a1"),
        op("o", "Add", "x2:z", "y2:z"),
    ]
    graph = passes.optimize(written("x: float, y: float -> o: float", nodes, o="o:z"), LIBRARY)
    assert "Swap" not in kinds(graph)
    assert "x2" in ancestors(graph, "y2")


def test_identities_go_and_their_control_consumers_move():
    nodes = [op("a", "Square", "x"), op("i1", "Identity", "a:y"), op("i2", "Identity", "i1:output")]
    nodes += [op("i3", "Identity", "i2:output"), *random_node("^i3")]
    graph = passes.remove_identities(written("x: float -> y: float", nodes, y="a:y"))
    assert "Identity" not in kinds(graph)
    assert graph.by_name["random"].control_inputs == ("a",)


def test_the_identity_that_reads_a_reference_stays():
    nodes = [node("v", "VariableV2", dtype=F32), op("read", "Identity", "v:ref")]
    nodes.append(op("y", "Add", "read:output", "read:output"))
    assert "read" in passes.remove_identities(written("-> y: float", nodes, y="y:z")).by_name


def test_converters_become_identities():
    nodes = [
        const("zero", 0, np.int32),
        op("s", "Split", "zero:output", "i", num_split=4),
        op("a", "_ArrayToList", "s:output", N=4, out_types=[F32] * 4),
        op("l", "Mul", "a:output:0", "a:output:1"),
        op("r", "Mul", "a:output:2", "a:output:3"),
        op("x", "_ListToArray", "l:z", "r:z", N=2, Tin=[F32] * 2),
        op("o", "AddN", "x:output", N=2),
    ]
    graph = passes.remove_list_array_converters(written("i: float -> o: float", nodes, o="o:sum"))
    rest = {"Const": 1, "Split": 1, "Mul": 2, "AddN": 1}
    assert kinds(graph) == rest | {"Identity": 6}
    assert kinds(passes.remove_identities(graph)) == rest
    assert run(LIBRARY, graph, X) == [[14]]


def test_a_converter_passes_its_control_edges_through_no_ops():
    nodes = [
        const("dummy", 0),
        op("x", "_ListToArray", "i", "i", "^dummy", N=2, Tin=[F32] * 2),
        op("o", "AddN", "x:output", "^x", N=2),
    ]
    graph = passes.remove_list_array_converters(written("i: float -> o: float", nodes, o="o:sum"))
    assert kinds(graph) == {"Const": 1, "AddN": 1, "Identity": 2, "NoOp": 2}
    assert kinds(passes.remove_identities(graph)) == kinds(graph)
    assert "dummy" in ancestors(graph, "o")


def test_a_folded_constant_inherits_control_inputs():
    nodes = [*random_node(), const("two", 2, F32, "^random"), op("y", "Neg", "two:output")]
    graph = passes.fold_constants(written("-> y: float", nodes, y="y:y"))
    assert (graph.by_name["y"].kind, graph.by_name["y"].control_inputs) == ("Const", ("random",))
    assert kinds(graph)["RandomUniform"] == 1


def test_large_results_and_errors_are_not_folded():
    bounds = [const(name, value, np.int32) for name, value in [("a", 0), ("b", 3e6), ("c", 1)]]
    numbers = node("y", "Range", "a:output", "b:output", "c:output", Tidx=np.int32)
    assert "Range" in kinds(
        passes.fold_constants(written("-> y: int32", [*bounds, numbers], y="y:output"))
    )
    nodes = [const("a", [1, 2]), const("b", [1, 2, 3]), op("y", "Add", "a:output", "b:output")]
    graph = passes.fold_constants(written("-> y: float", nodes, y="y:z"))
    with pytest.raises(InvalidArgumentError, match="node 'y'"):
        run(LIBRARY, graph)


def test_common_subexpressions():
    def twins(x, y):
        shape = x.builder.constant([1], np.dtype("int32"))
        draws = [ops.RandomUniform(shape, dtype=F32) for _ in range(2)]
        return [x * y, y * x, x - y, y - x, x * 0.0, x * -0.0, *draws]

    graph = passes.eliminate_common_subexpressions(build(twins, F32, F32))
    assert kinds(graph) == {"Const": 3, "Mul": 3, "Sub": 2, "RandomUniform": 2}


def test_unused_loop_variables_and_branch_results_go():
    def step(i, total, unused, feeder):
        return [i + 1, total + feeder, ops.Exp(unused), feeder * 2.0]

    def function(x, y):
        state = [x.builder.constant(0), x, y, x]
        total = loop(lambda i, *rest: ops.Less(i, 3), step, state)[1]
        options = [lambda a, b: [ops.Sin(b), a + 1.0], lambda a, b: [b, a]]
        return branch(ops.Greater(total, 0.0), options, [total, y])[1]

    graph = passes.prune(build(function, F32, F32))
    assert not {"Exp", "Sin"} & {n.kind for n in graph.walk()}
    assert run(LIBRARY, graph, np.float32(1), np.float32(5)) == [9]


def test_specialising_finds_the_shapes_that_a_loop_keeps():
    def step(i, same, growing):
        return [i + 1, same * 2.0, ops.ConcatV2([growing, same], 0)]

    def function(x):
        return loop(lambda i, *rest: ops.Less(i, 2), step, [x.builder.constant(0), x, x])[1:]

    graph = passes.specialize(link(build(function, F32), LIBRARY), [TensorSpec(F32, (1,))])
    assert [spec.is_static for spec in graph.output_specs] == [True, False]
    assert run(LIBRARY, graph, np.float32([1])) == [[4], [1, 1, 2]]


def test_errors_name_the_node_and_function_after_inlining_and_expansion():
    inner = FunctionDef("Inner", "x: T -> y: T", [op("y", "WXPlusB", "x", "x", "x")], {"y": "y:y"})
    library = functions.library(inner)
    with pytest.raises(InvalidArgumentError, match="must be matrices") as caught:
        run(library, ref("Inner", T=F32), X)
    assert "'y/mm' (MatMul) of function 'Inner', inlined from function 'WXPlusB'" in str(
        caught.value
    )
    nodes = [op("gap", "SquaredDifference", "x", "y")]
    with pytest.raises(InvalidArgumentError, match=r"'gap/.*'F', part of SquaredDifference"):
        run(library, written("x: float, y: float -> z: float", nodes, z="gap:z"), X, X[:3])
