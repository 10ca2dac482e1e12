import numpy as np
import pytest

import repertory as rp
from repertory import errors, extend
from tests.graph.helpers import X, kinds
from tests.models.cases import FIXTURES


@extend.register_op("TestHalves", "x: T -> low: T, high: T", T=extend.FLOATING)
class Halves(extend.Op):
    def kernel(self, xp, x):
        return xp.split(x, 2)

    def gradient(self, dys, ys, x):
        return (extend.ops.ConcatV2(dys, 0),)


async def test_an_op_is_a_function_anywhere():
    halves = extend.op_function("TestHalves")
    np.testing.assert_equal(halves(X), [X[:2], X[2:]])
    assert rp.grad(lambda x: halves(x)[1] @ X[:2])(X).tolist() == [0, 0, 1, 2]
    async with rp.open_runtime() as runtime:
        low, _ = await runtime.run(halves, X)
        assert low.tolist() == [1, 2] and not np.shares_memory(low, X)
        joined = await runtime.run(extend.op_function("ConcatV2"), [X, X], 0)
        assert joined.tolist() == [*X, *X]
        with pytest.raises(errors.InvalidArgumentError, match="allowed values"):
            await runtime.run(halves, np.arange(4))


def test_unknown_and_taken_names():
    with pytest.raises(errors.NotFoundError, match="Op type not registered"):
        extend.op_function("Nonesuch")
    with pytest.raises(errors.AlreadyExistsError):
        extend.register_op("Mul", "x: T -> y: T")(Halves)


def test_the_graph_of_a_traced_function_prints():
    assert str(extend.graph_of(rp.function(lambda x: np.tanh(x) * x), np.ones(3))) == (
        "lambda(x: float64[3]) -> (float64[3]) {\n"
        "  Tanh: float64[3] = Tanh[T=double](x)\n"
        "  Mul: float64[3] = Mul[T=double](Tanh, x)\n"
        "  return Mul\n"
        "}"
    )
    with pytest.raises(errors.InvalidArgumentError, match=r"takes an rp\.function"):
        extend.graph_of(np.tanh, X)


def test_the_graph_of_a_model_takes_the_shapes_of_examples():
    model = rp.load_saved_model(FIXTURES / "dense" / "model").signatures["serving_default"]
    assert kinds(extend.graph_of(model))["MatMul"]
    assert extend.graph_of(model, x=X[None]).output_specs[0].shape == (1, 3)
