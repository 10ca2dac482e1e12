"""Calling a signature: the forms that inputs take, refusals, state, tracing and gradients."""

import numpy as np
import pytest

import repertory as rp
from tests.models.cases import FIXTURES, Case
from tests.models.files import copy_of, editing, signatures

X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(scope="module")
def runtime():
    with rp.open_blocking_runtime(cpus=2) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def dense():
    return signatures("dense")["serving_default"]


def test_a_signature_describes_itself(dense):
    assert dense.inputs["x"].dtype == np.float32
    assert dense.outputs["probabilities"].shape == (None, 3)
    assert str(dense) == "serving_default(x: float32[?,4]) -> (probabilities: float32[?,3])"


@pytest.mark.parametrize(
    "given",
    [X, X.tolist(), {"x": X.tolist()}, list(X), np.asfortranarray(X), X.astype(">f4")],
    ids=["lone", "list", "named list", "list of rows", "fortran", "big-endian"],
)
def test_forms_of_one_input(runtime, dense, given):
    expected = runtime.run(dense, x=X)["probabilities"]
    for _ in range(2):  # The second call takes the quick path.
        np.testing.assert_allclose(runtime.run(dense, given)["probabilities"], expected, 1e-6)


def test_a_long_list_is_converted_too(runtime, dense):
    assert runtime.run(dense, [[1, 2, 3, 4]] * 5000)["probabilities"].shape == (5000, 3)


def test_python_values_take_the_declared_dtypes(runtime):
    mixed = signatures("tf2_signatures")["mixed"]
    outputs = runtime.run(mixed, {"count": [1, 255]}, text="é\0", weight=2)
    assert outputs["scaled"].tolist() == [2, 510]
    assert outputs["text"].item() == "é\0".encode()
    assert runtime.run(mixed, count=[], text=b"", weight=np.float64(2))["scaled"].shape == (0,)


@pytest.mark.parametrize("text", [["cat"], [b"cat"], np.array(["cat"]), np.array([b"cat"])])
def test_forms_of_strings(runtime, text):
    assert runtime.run(signatures("tf1_text")["serving_default"], text)["ids"].tolist() == [1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"cuont": [1]}, "Unknown input 'cuont'"),
        ({"count": [256]}, "do not fit uint8"),
        ({"count": [1.5]}, "do not fit uint8"),
        ({"count": [2**70]}, "too large for 64 bits"),
        ({"count": np.array([1], object)}, "array of objects"),
        ({"count": [[1], [2, 3]]}, "'count' should be uint8"),
        ({"count": ["1"]}, r"but is string\[1\]"),
        ({"count": 1}, "Add a batch axis"),
        ({"count": np.int64([1])}, r"astype\(np.uint8\)"),
        ({"count": np.ma.masked_array(np.uint8([1]))}, "MaskedArray"),
        ({"text": 3}, "'text' should be string"),
        ({"text": "\ud800"}, "'text' should be string"),
        ({"weight": None}, "NoneType"),
        ({"weight": [1.0]}, r"but is float32\[1\]"),
    ],
)
def test_a_wrong_input_is_refused_with_the_signature(runtime, change, reason):
    mixed = signatures("tf2_signatures")["mixed"]
    with pytest.raises(rp.errors.InvalidArgumentError, match=reason) as caught:
        runtime.run(mixed, {"count": [1], "text": "a", "weight": 1.0, **change})
    assert str(mixed) in str(caught.value)


async def test_a_refusal_comes_before_the_call_is_queued(dense):
    async with rp.open_runtime() as runtime:
        for args, reason in [((), "Missing"), ((X, X), "by name"), ((X[:, :3],), r"\[2,3\]")]:
            with pytest.raises(rp.errors.InvalidArgumentError, match=reason):
                await runtime.run(dense, *args)
        with pytest.raises(rp.errors.InvalidArgumentError, match="twice"):
            await runtime.run(dense, X, x=X)
        assert runtime.statistics().live_handles == 0


def test_an_unknown_signature_lists_the_others():
    loaded = signatures("tf2_state")
    with pytest.raises(rp.errors.NotFoundError, match="accumulate, either, power, remember"):
        loaded["serving_default"]
    assert loaded.get("serving_default") is None


def test_unsupported_ops_are_listed_at_once_and_nothing_runs(runtime, tmp_path):
    loaded = signatures("tf2_signatures")
    assert loaded["unsupported"].unsupported_ops == ("PyFunc", "ReadFile", "WriteFile")
    with pytest.raises(rp.errors.UnimplementedError, match="PyFunc, ReadFile, WriteFile"):
        runtime.run(loaded["unsupported"], str(tmp_path / "file"))
    with pytest.raises(rp.errors.UnimplementedError, match="float8_e5m2"):
        runtime.instantiate(loaded["tiny_float"])


def test_a_handle_takes_the_same_inputs(runtime, dense):
    handle = runtime.instantiate(dense, options=rp.InstantiateOptions(target="/cpu:1"))
    outputs = runtime.run(handle, X.tolist())
    runtime.release(handle)
    np.testing.assert_allclose(outputs["probabilities"], dense(X)["probabilities"], 1e-6)


def test_each_load_has_its_own_variables(runtime):
    first, second = (signatures("tf2_state")["accumulate"] for _ in range(2))
    totals = [runtime.run(function, 1)["total"] for function in (first, first, second)]
    assert totals == [4, 7, 4]


def test_a_signature_without_outputs_still_does_its_work(runtime):
    model = signatures("tf2_state")
    assert runtime.run(model["reset"]) == {}
    assert runtime.run(model["accumulate"], 1)["total"] == 3


def test_a_failed_call_changes_no_variable(runtime):
    accumulate = signatures("tf2_state")["accumulate"]
    with pytest.raises(rp.errors.InvalidArgumentError):
        runtime.run(accumulate, 50)
    assert runtime.run(accumulate, 0)["total"] == 1


def test_only_written_variables_tie_a_signature_to_a_device(runtime):
    loaded = signatures("tf2_state")
    runtime.run(loaded["accumulate"], 1, target="/cpu:1")
    assert runtime.run(loaded["either"], 0)["y"] == 4
    with pytest.raises(rp.errors.FailedPreconditionError):
        runtime.run(loaded["either"], 0, target="/cpu:0")
    for target in ("/cpu:0", "/cpu:1"):
        assert runtime.run(loaded["power"], 2, target=target)["y"] == 9


def test_a_result_is_not_the_variable(runtime):
    read = signatures("tf1_state")["read"]
    runtime.run(read)["table"][:] = 99
    assert (runtime.run(read)["table"] != 99).all()


def test_two_models_with_the_same_function_names_in_one_trace(runtime, dense):
    other = signatures("dense_retrained")["serving_default"]

    def difference(x):
        return dense(x * 2)["probabilities"] - other(x=x)["probabilities"]

    expected = runtime.run(dense, X * 2)["probabilities"] - runtime.run(other, X)["probabilities"]
    np.testing.assert_allclose(difference(X), expected, atol=1e-6)
    np.testing.assert_allclose(runtime.run(rp.function(difference), X), expected, atol=1e-6)


def test_a_trace_shares_the_models_variables(runtime):
    accumulate = signatures("tf2_state")["accumulate"]

    @rp.function
    def twice(n):
        return accumulate(n)["total"] + accumulate(1)["total"]

    assert runtime.run(twice, np.int32(2)) == 7 + 10
    assert runtime.run(accumulate, 0)["total"] == 10


def test_a_wrong_shape_in_a_trace_is_refused(runtime, dense):
    with pytest.raises(rp.errors.InvalidArgumentError, match=r"should be float32\[\?,4\]"):
        runtime.run(rp.function(lambda x: dense(x.T)), X)


def gradient_of(forward):
    return rp.grad(lambda x: forward(x)["y"].sum())


def test_gradients_match_tensorflows_through_loops_branches_and_custom_rules(runtime):
    case = Case(FIXTURES / "tf2_gradients")
    gradient = gradient_of(signatures("tf2_gradients")["forward"])
    calls = [call for call in case.calls if call["signature"] == "gradient"]
    assert calls
    for call in calls:
        case.check(call, {"dx": runtime.run(gradient, case.arrays(call["inputs"])["x"])})


def test_a_custom_gradient_that_was_not_saved_is_not_guessed(runtime, tmp_path):
    with editing(model := copy_of("tf2_gradients", tmp_path)) as graph:
        graph.graph_def.library.ClearField("registered_gradients")
    forward, x = rp.load_saved_model(model).signatures["forward"], np.ones((1, 5, 2), np.float32)
    assert runtime.run(forward, x)["y"].shape == (1, 4)
    with pytest.raises(rp.errors.UnimplementedError, match="custom gradient"):
        runtime.run(gradient_of(forward), x)


def test_gradients_pass_through_switch_and_merge(runtime):
    loops = signatures("tf1_control_flow")["loops"]
    gradient = rp.grad(lambda x: loops(x=x, n=3)["nested"].sum())
    slope = loops(x=[1.0], n=3)["nested"]  # The function is linear in x.
    np.testing.assert_allclose(runtime.run(gradient, X[0]), np.repeat(slope, 4), 1e-6)
