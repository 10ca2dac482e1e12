import numpy as np
import pytest

from repertory import testing
from repertory.errors import InvalidArgumentError
from repertory.graph.function_def import FunctionDef, node
from repertory.graph.library import FunctionLibrary
from tests.functions import BAD_X_TIMES_TWO, const
from tests.graph.helpers import F32, X, ref, run


def constant_function(name, value):
    return FunctionDef(name, "-> y: float", [const("y", value)], {"y": "y:output"})


def caller(name, *callees):
    return FunctionDef(name, "->", [node(f"call_{callee}", callee) for callee in callees])


def refused(message):
    return pytest.raises(InvalidArgumentError, match=message)


def test_adding():
    library = FunctionLibrary([constant_function("F", [1, 2])])
    library.add(constant_function("F", [1, 2]))
    assert len(library) == 1
    with refused("a different function with the same name"):
        library.add(constant_function("F", [1, 3]))
    with refused("an op with the same name"):
        library.add(constant_function("Add", 1))
    with refused("holds FunctionDefs"):
        library.add(lambda x: x)


def test_equality_covers_every_part():
    function = testing.library()["XTimesTwo"]
    assert function == testing.library()["XTimesTwo"]
    assert function == function.replace(nodes=reversed(function.nodes))
    for change in [
        {"signature": "x: T -> z: T"},
        {"attrs": {"_noinline": True}},
        {"nodes": function.nodes[1:]},
        {"ret": {"y": "x"}},
        {"control_ret": {"y": "y"}},
    ]:
        assert function != function.replace(**change)


def test_gradients():
    library = FunctionLibrary()
    library.add_gradient("F", "G")
    library.add_gradient("F", "G")
    with refused("already has gradient function"):
        library.add_gradient("F", "H")
    library.replace_gradient("F", "H")
    assert library.find_gradient("F") == "H"
    library.remove_gradient("F")
    assert library.find_gradient("F") is None
    for change in (
        lambda: library.remove_gradient("F"),
        lambda: library.replace_gradient("F", "G"),
    ):
        with refused("non-existent gradient"):
            change()


def test_replacing_and_removing():
    library = testing.library()
    library.replace(library["XTimesTwo"].replace(name="XTimesFour"))
    assert run(library, ref("XTimes16", T=F32), X) == [list(4 * X)]
    with refused("holds FunctionDefs"):
        library.replace("XTimesFour")
    library.remove("XTimesTwo")
    for change in (lambda: library.remove("XTimesTwo"), lambda: library.replace(BAD_X_TIMES_TWO)):
        with refused("non-existent function"):
            change()


def test_merging_is_all_or_nothing():
    library = FunctionLibrary([constant_function("F", 1)], {"F": "G"})
    new = constant_function("New", 1)
    for other in (
        FunctionLibrary([new, constant_function("F", 2)]),
        FunctionLibrary([new], {"F": "H"}),
    ):
        with refused("already"):
            library.merge(other)
        assert "New" not in library
    library.merge(FunctionLibrary([new, constant_function("F", 1)], {"New": "G"}))
    assert "New" in library
    assert library.gradients == {"F": "G", "New": "G"}


def test_is_stateful():
    library = FunctionLibrary([caller("A", "B"), caller("B", "A", "C"), caller("C")])
    found = [library.is_stateful(name) for name in ("Variable", "VariableV2", "Matmul", "A", "C")]
    assert found == [True, True, False, False, False]
    library.replace(FunctionDef("C", "->", [node("v", "VariableV2", dtype=np.float32)]))
    assert library.is_stateful("A")
    assert library.has_effects(ref("SymbolicGradient", f=ref("A")))


def test_the_reachable_part_includes_gradients():
    functions = [caller("A", "B"), caller("B"), caller("GradB", "C"), caller("C"), caller("Unused")]
    library = FunctionLibrary(functions, {"B": "GradB", "Unused": "C"})
    part = library.reachable_from(ref("SymbolicGradient", f=ref("A")))
    assert {function.name for function in part} == {"A", "B", "GradB", "C"}
    assert part.gradients == {"B": "GradB"}


def test_a_copy_is_separate():
    library = testing.library()
    copy = library.copy()
    library.remove("Swap")
    assert "Swap" in copy
    assert copy.token != library.token
