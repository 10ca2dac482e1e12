import functools

import numpy as np
import pytest

from repertory import testing
from repertory.errors import InvalidArgumentError, NotFoundError
from repertory.executors.evaluate import DEVICE
from repertory.graph.attrs import AttrDef, FunctionRef
from repertory.graph.function_def import FunctionDef, node
from repertory.graph.instantiate import add_graph
from repertory.graph.library import FunctionLibrary
from tests import functions
from tests.functions import const
from tests.graph.helpers import F32, X, body, ref, run


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_x_times_n(dtype):
    for name, factor in [("XTimesTwo", 2), ("XTimesFour", 4), ("XTimes16", 16)]:
        assert run(testing.library(), ref(name, T=dtype), X.astype(dtype)) == [list(factor * X)]


def test_the_other_testing_functions():
    library = functions.library()
    w, x, b = (np.array(v, F32) for v in ([[1, 2], [3, 4]], [[1, 3], [2, 4]], [0.5, 2.5]))
    assert run(library, ref("WXPlusB", T=F32), w, x, b) == [[[5.5, 13.5], [11.5, 27.5]]]
    for name in ("Swap", "EmptyBodySwap"):
        assert run(library, ref(name, T=F32), X, -X) == [list(-X), list(X)]
    assert run(library, ref("FindDevice")) == [DEVICE.encode()]


def test_lists_are_flattened_and_nodes_come_in_any_order():
    function = FunctionDef(
        "Lists",
        "x: N * T, extra: *Ts -> total: T, second: T, copies: *Ts",
        [
            node("total", "AddN", "x", "again:output:0", N=4, T="$T"),
            node("again", "IdentityN", "x:2", "^copies", T=["$T"]),
            node("copies", "IdentityN", "extra", T="$Ts"),
        ],
        ret={"total": "total:sum", "second": "x:1", "copies": "copies:output"},
    )
    library, attrs = FunctionLibrary([function]), {"N": 3, "T": F32, "Ts": [np.int32, bool]}
    graph = body(library, "Lists", **attrs)
    assert [n.name for n in graph.arguments] == ["x_0", "x_1", "x_2", "extra_0", "extra_1"]
    assert [n.name for n in graph.body] == ["copies", "again", "total"]
    args = [np.float32(1), np.float32(2), np.float32(4), np.int32(7), np.True_]
    assert run(library, ref("Lists", **attrs), *args) == [11, 2, 7, True]


def test_placeholders_reach_into_function_references_and_defaults_fill_in():
    call = node("y", "PartitionedCall", "x", f=ref("XTimesTwo", T="$T"), Tin=["$T"], Tout=["$T"])
    function = FunctionDef("Outer", "x: T -> y: T", [call], {"y": "y:output"}, declare={"T": F32})
    library = functions.library(function)
    assert body(library, "Outer", unheard_of=1).body[0].attrs["f"] == ref("XTimesTwo", T=F32)
    assert run(library, ref("Outer", T=np.int32), np.int32(4)) == [8]


def negation(*inputs, **attrs):
    return node("y", "Neg", *inputs, **{"T": F32} | attrs)


IA = InvalidArgumentError
FAULTS = [
    ({"signature": "x: T -> y: T"}, NotFoundError, "Attr T is not found"),
    ({"nodes": [negation("x", T=3)]}, IA, "AttrValue had value with type"),
    ({"nodes": [negation("x", T="$X")]}, IA, "Failed to bind all placeholders"),
    ({"nodes": [node("y", "Neg", "x")]}, NotFoundError, "type attr not found"),
    ({"nodes": [node("y", "Nonesuch", "x")]}, NotFoundError, "Op type not registered"),
    ({"nodes": [node("y", "Matmul", "x", "x")]}, NotFoundError, "did you mean 'MatMul'"),
    ({"nodes": [negation("z")]}, IA, "'z' is not found"),
    ({"nodes": [const("c", 1), negation("c")]}, IA, "'c' is not found; that node has c:output"),
    ({"nodes": [negation("x:1")]}, IA, "is not found"),
    ({"nodes": [negation("x", "^z")]}, IA, r"'\^z' is not found"),
    ({"nodes": [negation()]}, IA, "beyond input size"),
    ({"nodes": [negation("x", "x")]}, IA, "to be a control input"),
    ({"nodes": [negation("x", T=np.int32)]}, IA, "expected type int32"),
    (
        {"nodes": [node("n", "IdentityN", "x", "x", T=[F32, F32]), negation("n:output")]},
        IA,
        "too long for",
    ),
    ({"signature": "x: float, x: float -> y: float"}, IA, "Duplicated arg name"),
    ({"signature": "x: float -> y: float, y: float"}, IA, "Duplicated ret name"),
    ({"nodes": [negation("x"), negation("x")]}, IA, "Duplicated"),
    ({"nodes": [negation("y:y")]}, IA, "depends on itself"),
    ({"ret": {}}, IA, "Return y missing"),
    ({"ret": {"y": "z:y"}}, IA, "is not found"),
    ({"signature": "x: float -> y: double"}, IA, "Invalid ret types"),
    ({"control_ret": {"done": "z"}}, IA, "is not found"),
]


@pytest.mark.parametrize(("changes", "kind", "message"), FAULTS)
def test_faults(changes, kind, message):
    sound = FunctionDef("Faulty", "x: float -> y: float", [negation("x")], {"y": "y:y"})
    with pytest.raises(kind, match=message) as caught:
        body(FunctionLibrary([sound.replace(**changes)]), "Faulty")
    assert "function 'Faulty'" in str(caught.value)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: node("y", "Mul", "x", 2), "each input must be a string, not 2"),
        (lambda: node("y", "Neg", "x", device=1), "must be a string, not 1"),
        (lambda: node("y", "Sum", "x", "i", keepdims=True), "did you mean 'keep_dims'"),
        (lambda: node("y", "Neg", "x", T=np.floating), "is not a dtype"),
        (lambda: node("y", "If", then_branch=functions.ADD_AND_MUL), "rp.FunctionRef"),
        (lambda: ref("F", a=functools.reduce(lambda a, _: [a], range(5000))), "nested more"),
        (lambda: FunctionRef("F", [F32]), "attrs must be a dict"),
        (lambda: FunctionRef("F", {1: 2}), "name of an attr"),
        (lambda: FunctionDef("F", None), "A signature must be a string"),
        (lambda: FunctionDef("F", "->", negation("x")), "a list of rp.node"),
        (lambda: FunctionDef("F", "->", ret=["y:y"]), "ret must be a dict"),
        (lambda: FunctionDef("F", "->", ret={"y": negation("x")}), "value of ret"),
        (lambda: FunctionLibrary().merge([]), "Only a FunctionLibrary"),
        (lambda: FunctionLibrary([], {"F": functions.ADD_AND_MUL}), "must be a string"),
    ],
)
def test_slips_of_the_pen_are_caught_at_once(attempt, message):
    with pytest.raises(IA, match=message):
        attempt()


def test_a_constant_may_be_python_numbers():
    pair = node("y", "Const", value=[1, 2.5], dtype="$T")
    library = FunctionLibrary([FunctionDef("Pair", "-> y: T", [pair], {"y": "y:output"})])
    assert run(library, ref("Pair", T=F32)) == [[1, 2.5]]
    with pytest.raises(IA, match="do not fit int32"):
        body(library, "Pair", T=np.int32)


def test_declared_attrs_are_checked_against_their_limits():
    with pytest.raises(IA, match="not in the list of allowed values: double, float"):
        body(testing.library(), "Swap", T=np.int32)
    declare = {"N": AttrDef("N", "int", minimum=2)}
    library = FunctionLibrary([FunctionDef("Many", "x: N * float ->", declare=declare)])
    with pytest.raises(IA, match="at least minimum 2"):
        body(library, "Many", N=1)
    with pytest.raises(IA, match="at most"):
        body(library, "Many", N=10**12)


def test_an_unknown_function():
    with pytest.raises(NotFoundError, match=r"Function Foo is not defined\."):
        body(testing.library(), "Foo")


def test_a_fault_in_a_callee_shows_only_when_it_runs():
    library = testing.library()
    library.replace(functions.BAD_X_TIMES_TWO)
    with pytest.raises(NotFoundError, match="type attr not found"):
        body(library, "XTimesTwo", T=F32)
    body(library, "XTimesFour", T=F32)
    graph = body(library, "XTimes16", T=F32)
    with pytest.raises(NotFoundError, match="type attr not found"):
        run(library, graph, X)


def test_unnamed_variables_are_distinct():
    nodes = [const("one", 1), const("two", 2)]
    for name, value in [("a", "one"), ("b", "two")]:
        nodes += [
            node(name, "VarHandleOp", dtype=F32),
            node(
                f"set_{name}", "AssignVariableOp", f"{name}:resource", f"{value}:output", dtype=F32
            ),
        ]
    nodes.append(node("y", "ReadVariableOp", "a:resource", "^set_a", "^set_b", dtype=F32))
    library = FunctionLibrary([FunctionDef("Two", "-> y: float", nodes, {"y": "y:value"})])
    assert run(library, ref("Two")) == [1]


def test_a_stored_graph_comes_back_the_same():
    library = functions.library()
    graph = body(library, "AddAndMul")
    stored = add_graph(library, graph)
    assert stored.name != "AddAndMul"
    assert str(body(library, stored.name)) == str(graph).replace("AddAndMul", stored.name)


def test_keys_are_sorted_and_exact():
    first = ref("MatMul", T=np.float32, transpose_a=False, transpose_b=False)
    second = ref("MatMul", transpose_b=False, transpose_a=False, T=F32)
    assert first == second
    assert repr(first) == repr(second) == "MatMul[T=float,transpose_a=false,transpose_b=false]"
    nested = ref("F", Ts=[np.float32, np.int32], f=ref("Mul", T=F32))
    assert repr(nested) == "F[Ts={float, int32},f=Mul[T=float]]"
    large = np.zeros(100_000)
    nearly = large.copy()
    nearly[12_345] = 1
    long = "x" * 1000
    values = [1, 1.0, True, 0.0, -0.0, "1", b"1", long, f"{long}y", large, nearly, large.view("i8")]
    assert len({ref("F", a=value) for value in values}) == len(values)
    assert ref("F", a=large) == ref("F", a=large.copy())
