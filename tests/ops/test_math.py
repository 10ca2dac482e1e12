"""What the table of cases cannot say: last bits, simplified forms, state, and ties."""

import math

import numpy as np
import pytest
import scipy.special

from repertory import errors
from repertory.executors.evaluate import DEVICE, evaluate
from repertory.graph.backprop import vjp
from repertory.graph.op import OPS
from repertory.graph.running import BuildContext
from repertory.kernels.philox import Stream
from tests.ops.case import Case, build, build_specialized
from tests.ops.samples import SPECIAL


def run(name, *inputs, **attrs):
    return evaluate(*build(Case(name, inputs, attrs)))[0]


def gradient(name, *inputs, **attrs):
    graph, arrays = build(Case(name, inputs, attrs))
    ones = [np.ones_like(result) for result in evaluate(graph, arrays)]
    return evaluate(vjp(graph, wrt=[0]), [*arrays, *ones])[-1]


def kinds(case, constant=None):
    graph, _ = build_specialized(case, constant)
    return [node.kind for node in graph.body if node.kind != "Const"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("name", "exact"), [("Erf", math.erf), ("Erfc", math.erfc)])
def test_error_functions_are_within_four_units_in_the_last_place(name, exact, dtype):
    rng = np.random.default_rng(0)
    tiny = 10.0 ** rng.uniform(-30, 0, 2000)
    x = np.concatenate([rng.uniform(-7, 30, 20_000), tiny, -tiny, [np.inf, -np.inf]]).astype(dtype)
    wanted = np.array([exact(number) for number in x.tolist()])
    unit = np.maximum(np.spacing(np.abs(wanted).astype(dtype)), np.finfo(dtype).tiny)
    assert (np.abs(run(name, x) - wanted) / unit).max() <= 4


@pytest.mark.parametrize(
    ("name", "exact", "low", "high"),
    [
        ("Lgamma", scipy.special.gammaln, -20, 200),
        ("Digamma", scipy.special.digamma, -20, 200),
        ("Erfinv", scipy.special.erfinv, -1, 1),
        ("Erfinv", scipy.special.erfinv, -1e-12, 1e-12),
        ("Ndtri", scipy.special.ndtri, 0, 1e-100),
    ],
)
def test_special_functions_match_scipy(name, exact, low, high):
    x = np.random.default_rng(0).uniform(low, high, 500)
    np.testing.assert_allclose(run(name, x), exact(x), rtol=1e-12)


@pytest.mark.parametrize("name", ["AddV2", "Sub", "Mul", "RealDiv", "Pow"])
@pytest.mark.parametrize("number", [0.0, -0.0, 1, -1, 2, 0.25, 3, 2.0**-140])
@pytest.mark.parametrize("side", [0, 1])
def test_simplifying_keeps_every_bit(name, number, side):
    inputs = [np.float32([*SPECIAL, 1e-45, 3e38, 0.1])]
    inputs.insert(side, np.float32(number))
    case = Case(name, inputs)
    (plain,) = evaluate(*build(case))
    (simplified,) = evaluate(*build_specialized(case, [side == 0, side == 1]))
    assert list(map(repr, simplified)) == list(map(repr, plain))


def test_what_changes_nothing_is_dropped():
    x = np.ones((2, 3), np.float32)
    for name, number in [("Mul", 1), ("RealDiv", 1), ("Sub", 0), ("AddV2", -0.0), ("Pow", 1)]:
        assert kinds(Case(name, [x, np.full(3, number, np.float32)]), [False, True]) == []
    assert kinds(Case("Cast", [x], {"DstT": np.float32})) == []
    assert kinds(Case("_SumToShape", [x, np.int64([2, 3])])) == []
    assert kinds(Case("_SumToShape", [x, np.int64([3])])) == ["Sum"]


def test_a_product_reads_its_operands_as_they_lie():
    a, b = np.ones((3, 2), np.float32), np.ones((4, 3), np.float32)
    assert kinds(Case("Einsum", [[a, b]], {"equation": "ji,kj->ik"})) == ["MatMul"]
    stack = np.ones((5, 2, 3), np.float32)
    assert kinds(Case("BatchMatMulV2", [stack, a])) == ["Reshape", "MatMul", "Reshape"]


def test_the_gradient_of_a_sum_of_known_shapes_is_one_sum():
    graph, arrays = build(Case("AddV2", [np.ones((2, 3)), np.ones(3)]), known=True)
    backward = vjp(graph)
    assert {node.kind for node in backward.body} <= {"AddV2", "Const", "Sum"}
    assert evaluate(backward, [*arrays, arrays[0]])[-1].tolist() == [2, 2, 2]


def test_gradients_at_ties_and_zeros():
    assert gradient("Max", np.float64([3, 1, 3]), np.int32(0)).tolist() == [0.5, 0, 0.5]
    assert gradient("Maximum", np.float64([1, 2]), np.float64(2)).tolist() == [0, 1]
    assert gradient("Abs", np.float64([0, -2])).tolist() == [0, -1]
    assert gradient("Pow", np.float64([0, 0, 0]), np.float64([0, 1, 2])).tolist() == [0, 1, 0]
    assert gradient("Prod", np.float64([2, 0, 3]), np.int32(0)).tolist() == [0, 6, 0]
    assert gradient("DivNoNan", np.float64([1, 1]), np.float64([0, 2])).tolist() == [0, 0.5]
    clipped = gradient("ClipByValue", np.float64([-1, 0, 1, 2]), np.float64(0), np.float64(1))
    assert clipped.tolist() == [0, 1, 1, 0]


@pytest.mark.parametrize("name", ["Qr", "Svd"])
def test_extra_vectors_have_no_gradient(name):
    with pytest.raises(errors.InvalidArgumentError, match="full_matrices=False"):
        gradient(name, np.random.default_rng(0).normal(size=(3, 2)), full_matrices=True)


def test_philox_gives_the_published_answers():
    assert Stream(0, 0).words(4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    ones = Stream(2**64 - 1, 2**128 - 1).words(100)
    assert ones[:4].tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


def uniform_kernel(states, **seeds):
    op = OPS["RandomUniform"].bind({"dtype": np.dtype("float64"), **seeds})
    kernel = op.prepare(BuildContext(DEVICE, {}, None, states))
    return lambda: kernel(np.int32([3])).tolist()


def test_a_seeded_stream_repeats_and_survives_a_rebuilt_kernel():
    draw = uniform_kernel({}, seed=7)
    first, second = draw(), draw()
    assert first != second
    states = {}
    assert uniform_kernel(states, seed=7)() == first
    assert uniform_kernel(states, seed=7)() == second


def test_unseeded_streams_differ():
    assert uniform_kernel({})() != uniform_kernel({})()


@pytest.mark.parametrize("count", [5, 700, 1025, 40_000])
def test_a_stream_is_the_same_however_much_is_asked_for(count):
    stream = Stream(3, 2**64 - 2)
    last = (count - 1) // 4
    words = stream.words(count)
    assert words[:4].tolist() == stream.words(4).tolist()
    assert words[4 * last] == stream.skip(last).words(1)[0]
