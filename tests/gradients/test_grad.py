"""What `rp.grad` takes, gives and refuses."""

import dataclasses
import math

import numpy as np
import pytest

import repertory as rp
from repertory.errors import InvalidArgumentError, NotFoundError
from tests.gradients.checking import assert_trees_close
from tests.gradients.kernels import tangent

X = np.array([0.5, -1.25, 2.0])


@dataclasses.dataclass
class Model:
    weights: np.ndarray
    bias: object = None


def test_a_gradient_has_the_structure_shapes_and_dtypes_of_its_argument():
    def loss(tree):
        return (tree["model"].weights * tree["rest"][0][0]).sum() + tree["rest"][1] ** 2

    tree = {"model": Model(X.astype("f4")), "rest": [(np.float16(2), np.ones((2, 0))), 3.0]}
    gradient = rp.grad(loss)(tree)
    np.testing.assert_array_equal(gradient["model"].weights, np.float32([2, 2, 2]), strict=True)
    assert gradient["model"].bias is None
    (scale, unused), number = gradient["rest"]
    assert (scale, scale.dtype, unused.shape, number) == (1.25, np.float16, (2, 0), 6)


def test_argnums_keywords_and_static_arguments():
    def power(x, y, *, times=1):
        return np.sum(x * y**times)

    assert rp.grad(power, 1)(X, 2.0, times=3) == 12 * X.sum()
    assert_trees_close(rp.grad(power, (-1, 0))(X, X), (X, X))
    assert_trees_close(rp.value_and_grad(power, [0])(X, 2), (2.5, (np.full(3, 2),)))


def test_auxiliary_results_come_along():
    def loss(x):
        return (x * x).sum(), {"best": x.argmax(), "doubled": 2 * x, "unit": "m"}

    gradient, extra = rp.grad(loss, has_aux=True)(X)
    assert_trees_close([gradient, extra["doubled"]], [2 * X, 2 * X])
    assert (extra["best"], extra["unit"]) == (2, "m")
    (value, _), gradient = rp.value_and_grad(loss, has_aux=True)(X)
    assert_trees_close([value, gradient], [X @ X, 2 * X])


def test_stop_gradient():
    def straight_through(x):
        held = rp.stop_gradient({"gap": np.round(x) - x})
        return ((x + held["gap"]) ** 2).sum()

    assert straight_through(X) == 5
    assert rp.grad(straight_through)(X).tolist() == [0, -2, 4]
    assert rp.grad(lambda x: rp.stop_gradient(x).astype(int).sum() * 1.0)(X).tolist() == [0] * 3


def test_any_order_and_no_confusion_between_levels():
    derivative = np.sin
    for expected in (np.cos(1), -np.sin(1), -np.cos(1), np.sin(1)):
        derivative = rp.grad(derivative)
        assert derivative(1.0) == pytest.approx(expected)
    assert rp.grad(lambda x: x * rp.grad(lambda y: x + y)(x))(3.0) == 1
    assert rp.grad(lambda x: x * rp.grad(lambda y: x * y)(2.0))(3.0) == 6


def test_through_nested_functions_and_writes_in_place():
    @rp.function
    def rectified(x):
        h = x * 2
        h[h < 0] = 0
        h[0] += x[2] ** 2
        return h

    assert rp.grad(rp.function(lambda x: rectified(x).sum()))(X).tolist() == [2, 0, 6]


def test_a_gradient_inside_a_loop_and_through_that():
    def descend(rate):
        slope = rp.grad(lambda x: x * x / 2)
        step = lambda state: (state[0] + 1, state[1] - rate * slope(state[1]))  # noqa: E731
        return rp.while_loop(lambda state: state[0] < 5, step, (0, 1.0))[1]

    assert_trees_close(rp.value_and_grad(descend)(0.1), (0.9**5, -5 * 0.9**4))


def test_a_long_loop_and_one_with_no_trips():
    def power(x, n):
        return rp.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * x), (0, 1.0))[1]

    assert [rp.grad(power)(1.0, np.int64(n)) for n in (0, 1500)] == [0, 1500]


def test_it_follows_what_the_function_reads_from_outside():
    settings = {"scale": 2.0}
    gradient = rp.grad(lambda x: settings["scale"] * x)
    assert gradient(1.0) == 2
    settings["scale"] = 5.0
    assert gradient(1.0) == 5


def test_a_detour_through_python_numbers_loses_no_gradient():
    assert rp.grad(lambda x: float(x) * x + math.exp(x))(3.0) == pytest.approx(6 + math.exp(3))


def test_a_complex_gradient_points_uphill():
    assert rp.grad(lambda z: np.abs(z) ** 2)(np.complex128(3 + 4j)) == pytest.approx(6 + 8j)


def test_a_kernel_with_a_gradient_runs_once_and_goes_to_second_order():
    calls = []

    @rp.kernel(outputs=lambda x, y: (x, x), grad=lambda ds, _, x, y: (ds[0] * y + ds[1], ds[0] * x))
    def product_and_copy(x, y):
        calls.append(x)
        return x * y, x

    gradients = rp.grad(lambda x, y: product_and_copy(x, y)[0].sum(), (0, 1))(X, 2 * X)
    assert_trees_close(gradients, (2 * X, X))
    assert len(calls) == 1
    assert rp.grad(rp.grad(tangent))(0.5) == pytest.approx(2 * np.tan(0.5) / np.cos(0.5) ** 2)


@rp.kernel(outputs=lambda x: x, pure=True)
def opaque(x):
    return x + 1


def in_a_loop(f):
    return lambda x: rp.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]


def in_a_branch(f):
    return lambda x: rp.cond(x[0] > 0, f, f, x)


def elsewhere(f):
    return lambda x: rp.remote_call("/cpu:1", f, x)


each_place = pytest.mark.parametrize("place", [lambda f: f, in_a_loop, in_a_branch, elsewhere])


@each_place
def test_a_kernel_without_a_gradient_is_refused(place):
    with pytest.raises(NotFoundError, match=r"(?s)opaque.*grad=.*test_grad\.py.*stop_gradient"):
        rp.grad(lambda x: place(lambda y: opaque(y) * y)(x).sum())(X)


def test_such_a_kernel_is_fine_off_the_path():
    gradient = rp.grad(lambda x, y: (x * opaque(y) + rp.stop_gradient(opaque(x))).sum())
    assert gradient(X, X).tolist() == (X + 1).tolist()


@pytest.mark.parametrize("place", [lambda f: f, in_a_branch, elsewhere])
@pytest.mark.parametrize(
    "stepped", [lambda x: x.astype(int) * 1.0, lambda x: (x.argmax() == np.arange(3)) * 1.0]
)
def test_a_path_only_through_integers_is_refused(place, stepped):
    with pytest.raises(InvalidArgumentError, match="argument 0 only through an integer"):
        rp.grad(lambda x: place(stepped)(x).sum())(X)


@each_place
def test_a_path_through_a_variable_is_refused(place):
    cache = rp.Variable(X)

    def cached(x):
        cache.assign(x)
        return cache.read() + x

    with pytest.raises(InvalidArgumentError, match="do not pass through variables"):
        rp.grad(lambda x: place(cached)(x).sum())(X)


def test_variables_as_arguments():
    weights = rp.Variable(X)
    assert_trees_close(rp.grad(lambda ws: ws[0] @ ws[0])([weights]), [2 * X])
    with pytest.raises(InvalidArgumentError, match=r"argument 0\[0\] is a Variable that"):
        rp.grad(lambda ws: weights.read().sum())([weights])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: rp.grad(np.sin)(X), r"one real floating-point scalar, not float64\[3\]"),
        (lambda: rp.grad(np.argmax)(X), "one real floating-point scalar, not int64"),
        (lambda: rp.grad(lambda x: x * 1j)(1.0), "one real floating-point scalar"),
        (lambda: rp.grad(lambda x: None)(1.0), "not a NoneType"),
        (lambda: rp.grad(lambda x: (x, x))(1.0), "pass has_aux=True"),
        (lambda: rp.grad(np.sum, has_aux=True)(X), r"has to return \(scalar, anything\)"),
        (lambda: rp.grad(np.sin)(2), "argument 0 is int64"),
        (lambda: rp.grad(np.sum)(np.arange(3)), "argument 0 is int64"),
        (lambda: rp.grad(np.sum)({"a": X, "b": "text"}), r"argument 0\['b'\] is a str"),
        (lambda: rp.grad(lambda x: x, 1)(1.0), "the call has 1 positional"),
        (lambda: rp.grad(lambda x: x)(x=1.0), "Pass that argument by position"),
        (lambda: rp.grad(lambda x: x, (0, -1))(1.0), "twice"),
        (lambda: rp.grad(lambda x: x if x > 0 else -x)(1.0), "Use rp.cond"),
        (lambda: rp.grad(np.sin, "x"), "argnums must be"),
        (lambda: rp.grad(X), "takes a function"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(InvalidArgumentError, match=message):
        attempt()
