import numpy as np
import pytest

from repertory.errors import InvalidArgumentError, NotFoundError
from repertory.graph.function_def import FunctionDef, node
from repertory.graph.gradient import resolve_alias
from repertory.graph.instantiate import add_graph, instantiate
from repertory.graph.linking import link
from repertory.graph.op import Op, register
from repertory.graph.value import ops
from tests import functions
from tests.functions import const
from tests.graph.helpers import F32, X, build, kinds, ref, run


@register("TestWithoutGradient", "x: T -> y: T")
class WithoutGradient(Op):
    def kernel(self, xp, x):
        return x + 1


def gradient(name, **attrs):
    return ref("SymbolicGradient", f=ref(name, **attrs))


def gradient_of(function, *dtypes, library):
    return ref("SymbolicGradient", f=add_graph(library, build(function, *dtypes, library=library)))


def times(name, factor, signature="x: T, dy: T -> dx: T"):
    nodes = [const("factor", factor), node("dx", "Mul", "dy", "factor:output", T="$T")]
    return FunctionDef(name, signature, nodes, {"dx": "dx:z"})


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_functions(dtype):
    x = X.astype(dtype)
    for name, factor in [("XTimesTwo", 2), ("XTimes16", 16)]:
        assert run(functions.library(), gradient(name, T=dtype), x, -x) == [list(-factor * x)]


def test_primitives_sum_back_to_each_shape():
    library, x, y = functions.library(), X.reshape(2, 2), np.float32([10, 20])
    dz = np.float32([[1, 2], [3, 5]])
    assert run(library, gradient("Add", T=F32), x, y, dz) == [dz.tolist(), [4, 7]]
    assert run(library, gradient("Mul", T=F32), x, y, dz) == [(dz * y).tolist(), [10, 24]]


def test_add_sum():
    def add_sum(x, y):
        z = x + y
        return ops.Sum(z, ops.Range(0, ops.Rank(z), 1))

    library, x = functions.library(), X.reshape(2, 2)
    function = gradient_of(add_sum, F32, F32, library=library)
    assert run(library, function, x, x, np.float32(1)) == [[[1, 1], [1, 1]]] * 2


def test_a_bool_with_several_consumers_gets_zeros():
    def twice(cond, t, e):
        return [ops.Select(cond, t, e) + ops.Select(cond, t, e), cond, cond]

    library, yes = functions.library(), np.array([True])
    function = gradient_of(twice, bool, F32, F32, library=library)
    args = [~yes, np.float32([13]), np.float32([15]), np.float32([1]), yes, yes]
    assert run(library, function, *args) == [[False], [0], [2]]


def test_what_contributes_nothing_gets_zeros():
    library = functions.library()
    function = gradient_of(lambda x, y, unused: x * ops.Floor(y), F32, F32, F32, library=library)
    assert run(library, function, X, X, X[:2], X) == [list(X * X), [0] * 4, [0] * 2]


def test_the_gradient_in_the_library_comes_first():
    library = functions.library(times("Sevenfold", 7))
    assert resolve_alias(library, gradient("XTimesTwo", T=F32)) == gradient("XTimesTwo", T=F32)
    library.add_gradient("XTimesTwo", "Sevenfold")
    assert resolve_alias(library, gradient("XTimesTwo", T=F32)) == ref("Sevenfold", T=F32)
    assert run(library, gradient("XTimesTwo", T=F32), X, X) == [list(7 * X)]
    assert run(library, gradient("XTimesFour", T=F32), X, X) == [list(49 * X)]
    library.add_gradient("Sin", "Sevenfold")
    assert run(library, gradient_of(ops.Sin, F32, library=library), X, X) == [list(7 * X)]


def test_as_a_node_it_is_inlined_unless_its_function_forbids_that():
    def caller(dtypes):
        function = ref("XTimesTwo", T=F32)
        return build(lambda x: ops.SymbolicGradient([x, x], f=function, Tout=dtypes), F32)

    library = functions.library()
    assert "SymbolicGradient" not in kinds(link(caller([F32]), library))
    with pytest.raises(InvalidArgumentError, match="SymGrad expects to return"):
        run(library, caller([F32, F32]), X)
    library.replace(library["XTimesTwo"].replace(attrs={"_noinline": True}))
    assert kinds(link(caller([F32]), library)) == {"SymbolicGradient": 1}
    assert run(library, caller([F32]), X) == [list(2 * X)]
    assert run(library, gradient("XTimes16", T=F32), X, X) == [list(16 * X)]


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (ref("SymbolicGradient"), InvalidArgumentError, "SymbolicGradient is missing attr: f"),
        (ref("SymbolicGradient", f=3), InvalidArgumentError, "AttrValue had value with type"),
        (gradient("SymbolicGradient"), InvalidArgumentError, "Can't take gradient of Symbolic"),
        (gradient("Floor", T=F32), InvalidArgumentError, "No gradient is defined for Floor"),
        (gradient("TestWithoutGradient", T=F32), NotFoundError, "No gradient defined for op"),
        (gradient("Nonesuch"), NotFoundError, "No gradient defined for op: Nonesuch"),
    ],
)
def test_errors(function, kind, message):
    with pytest.raises(kind, match=message):
        instantiate(functions.library(), function)


def test_a_missing_gradient_fails_when_it_runs_and_not_if_it_is_pruned():
    library = functions.library()
    function = gradient_of(lambda x, y: x * ops.TestWithoutGradient(y), F32, F32, library=library)
    graph = instantiate(library, function)
    with pytest.raises(NotFoundError, match="No gradient defined for op: TestWithoutGradient"):
        run(library, graph, X, X, X)
    first_only = build(lambda x: x.builder.call(function, [x, x, x])[0], F32, library=library)
    assert run(library, first_only, X) == [list(X * (X + 1))]


def test_recursion_to_second_order():
    signature = "x: double, n: int32 -> y: double"
    types = {"Tcond": np.int32, "Tin": [np.float64, np.int32], "Tout": [np.float64]}
    choice = node("y", "If", "n", "x", "n", then_branch="Step", else_branch="One", **types)
    step = [
        const("one", 1, np.int32),
        node("fewer", "Sub", "n", "one:output", T=np.int32),
        node("rest", "Power", "x", "fewer:z"),
        node("y", "Mul", "x", "rest:y", T=np.float64),
    ]
    library = functions.library(
        FunctionDef("Power", signature, [choice], {"y": "y:output:0"}),
        FunctionDef("Step", signature, step, {"y": "y:z"}),
        FunctionDef("One", signature, [const("y", 1, np.float64)], {"y": "y:output"}),
    )

    def slope(x, n):
        one = x.builder.constant(1.0)
        return x.builder.call(gradient("Power"), [x, n, one])[0]

    args = [np.float64(2), np.int32(9), np.float64(1)]
    assert run(library, gradient("Power"), *args) == [9 * 2**8, 0]
    second = gradient_of(slope, np.float64, np.int32, library=library)
    assert run(library, second, *args) == [9 * 8 * 2**7, 0]
