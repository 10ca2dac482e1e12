import numpy as np
import pytest

from repertory.errors import InvalidArgumentError
from repertory.executors.dense_lists import densify_lists
from repertory.executors.evaluate import evaluate
from repertory.graph.backprop import vjp
from repertory.graph.tensors import FLOAT32, INT64, VARIANT
from repertory.graph.value import ops
from repertory.kernels.containers import Optional, TensorList
from repertory.kernels.slicing import strided_slice
from tests.arrays.graphs import graph_of, narrowed, repeat

FLOATS = {"element_dtype": np.float32}
STEPS = np.random.default_rng(0).uniform(-1, 1, (5, 2, 3)).astype(np.float32)


def test_every_old_version_of_a_list_stays_as_it_was():
    rng = np.random.default_rng(0)
    versions = [(TensorList(INT64, ()), [])]
    for number in range(1, 400):
        items, model = versions[rng.integers(len(versions))]
        action, index = rng.integers(4), int(rng.choice([3, 40, 1500]) * rng.random())
        if action == 0:
            items, model = items.push(np.int64(number)), [*model, number]
        elif action == 1:
            items, model = items.resized(index), (model + [0] * index)[:index]
        elif action == 2:
            other, theirs = versions[rng.integers(len(versions))]
            items += other.resized(len(model))
            model = [a + b for a, b in zip(model, theirs + [0] * len(model), strict=False)]
        else:
            items = items.set(index, np.int64(number), grow=True)
            model = model + [0] * (index + 1 - len(model))
            model[index] = number
        versions.append((items, model))
    for items, model in versions:
        assert items.stack(None).tolist() == model


def test_a_huge_list_takes_room_only_for_what_is_set():
    last = 2**31 - 2
    items = TensorList(FLOAT32, None, last + 1).set(last, np.float32(2))
    total = TensorList.unflatten((items + items.zeros_like() + items).flatten())
    assert total.entries() == [(last, 4)]


def test_zeros_keep_the_shapes_of_ragged_items():
    items = TensorList.of(FLOAT32, None, [STEPS[0], STEPS[0, 0]])
    assert [item.tolist() for _, item in items.zeros_like().entries()] == [[[0] * 3] * 2, [0] * 3]


def test_flattening_keeps_the_item_shape_and_checks_what_comes_back():
    zeros = TensorList.from_tensor(STEPS, None).zeros_like()
    assert TensorList.unflatten(zeros.flatten()).stack(None).shape == STEPS.shape
    header = (FLOAT32, (2,), 1, -1)
    for entry in [(1, STEPS[0, :, 0]), (0, STEPS), (0, np.zeros(2)), (0, "text")]:
        with pytest.raises(InvalidArgumentError):
            TensorList.unflatten((header, None, (entry,)))
    assert Optional.unflatten(Optional().flatten()).values is None
    with pytest.raises(InvalidArgumentError):
        Optional.unflatten(("text",))


def first_size(x):
    return strided_slice(ops.Shape(x), [0])


def scan(xs, declared=(-1, 3), count=None):
    """A recurrent layer as Keras writes it: the batch size shows only when an item is set."""

    def step(index, state, inputs, outputs):
        state = ops.Tanh(state + ops.TensorListGetItem(inputs, index, [-1, 3], **FLOATS))
        return state, inputs, ops.TensorListSetItem(outputs, index, state)

    inputs = ops.TensorListFromTensor(xs, [-1, 3])
    outputs = ops.TensorListReserve(declared, first_size(xs), **FLOATS)
    state = strided_slice(xs, [0])
    outputs = repeat(first_size(xs) if count is None else count, step, state, inputs, outputs)[2]
    return ops.TensorListStack(outputs, [-1, 3], **FLOATS)


def scan_with_unknown_rank(xs):
    return scan(xs, -1)


def reverse_through_a_stack(xs):
    def push(index, xs, items):
        return xs, ops.TensorListPushBack(items, strided_slice(xs, [index]))

    def pop(index, total, items):
        items, item = ops.TensorListPopBack(items, -1, **FLOATS)
        return total * 0.5 + item, items

    empty = xs.builder.add("EmptyTensorList", -1, -1, **FLOATS)
    full = repeat(first_size(xs), push, xs, empty)[1]
    return repeat(ops.TensorListLength(full), pop, strided_slice(xs, [0]), full)[0]


def set_in_a_branch(xs):
    def change(items, item):
        return ops.TensorListSetItem(items, 1, item)

    old, item = ops.TensorListScatter(xs, [4, 0, 1, 2, 5], -1), strided_slice(xs, [3])
    branches = {
        "then_branch": graph_of(change, old, item),
        "else_branch": graph_of(lambda items, item: items, old, item),
    }
    is_positive = ops.Greater(strided_slice(xs, [0, 0, 0]), 0)
    (new,) = ops.If(is_positive, [old, item], Tout=[VARIANT], **branches)
    both = ops.ConcatV2(
        [ops.TensorListGather(items, [1, 3], -1, **FLOATS) for items in (new, old)], 0
    )
    return both * both


def has_lists(graph):
    return any(VARIANT in node.op.output_dtypes for node in graph.walk())


def check_dense(graph, *args):
    tight = narrowed(graph, *args)
    dense = densify_lists(tight)
    assert all(spec.is_static for spec in tight.output_specs)
    assert all(spec.is_static for node in dense.walk() for spec in node.specs)
    assert not has_lists(dense)
    for got, expected in zip(evaluate(dense, args), evaluate(graph, args), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-6, strict=True)


LOOPS = [scan, scan_with_unknown_rank, reverse_through_a_stack, set_in_a_branch]


@pytest.mark.parametrize("function", LOOPS)
def test_lists_of_known_shape_become_tensors(function):
    check_dense(graph_of(function, STEPS), STEPS)


@pytest.mark.parametrize("function", [scan, set_in_a_branch])
def test_the_lists_and_tapes_of_a_gradient_become_tensors(function):
    graph = graph_of(function, STEPS)
    check_dense(vjp(graph), STEPS, *evaluate(graph, [STEPS]))


@pytest.mark.parametrize("function", LOOPS)
def test_gradients_through_lists_in_loops(function):
    graph = graph_of(function, STEPS)
    (y,) = evaluate(graph, [STEPS])
    direction = np.cos(7 * STEPS)
    above, below = (evaluate(graph, [STEPS + step * direction])[0] for step in (4e-3, -4e-3))
    gradient = evaluate(vjp(graph), [STEPS, np.ones_like(y)])[1]
    assert np.vdot(gradient, direction) == pytest.approx((above - below).sum() / 8e-3, abs=5e-3)


def test_a_dense_list_still_checks_its_indices():
    args = STEPS, np.int32(6)
    dense = densify_lists(narrowed(graph_of(lambda xs, n: scan(xs, count=n), *args), *args))
    assert not has_lists(dense)
    with pytest.raises(InvalidArgumentError, match=r"5 is not in \[0, 5\)"):
        evaluate(dense, args)


def returned(xs):
    return ops.TensorListFromTensor(xs, -1)


def ragged(xs):
    items = ops.TensorListSetItem(returned(xs), 0, xs)
    return ops.TensorListGetItem(items, 1, -1, **FLOATS)


def misdeclared(xs):
    return ops.TensorListGetItem(ops.TensorListFromTensor(xs, [7]), 1, -1, **FLOATS)


def unbounded(xs):
    def push(index, items):
        return [ops.TensorListPushBack(items, index)]

    count = ops.Cast(strided_slice(xs, [0, 0, 0]), DstT=np.int32)
    (items,) = repeat(
        count, push, xs.builder.add("EmptyTensorList", -1, -1, element_dtype=np.int32)
    )
    return ops.TensorListLength(items)


@pytest.mark.parametrize("function", [returned, ragged, misdeclared, unbounded])
def test_other_lists_stay_lists(function):
    graph = narrowed(graph_of(function, STEPS), STEPS)
    assert densify_lists(graph) is graph


def test_an_item_shape_is_not_assumed_from_a_loop_that_may_not_run():
    def fill(xs, count):
        def step(index, xs, items):
            return xs, ops.TensorListSetItem(items, index, xs)

        items = repeat(count, step, xs, ops.TensorListReserve(-1, first_size(xs), **FLOATS))[1]
        return ops.Shape(ops.TensorListStack(items, [4], **FLOATS))

    args = STEPS, np.int32(0)
    assert evaluate(narrowed(graph_of(fill, *args), *args), args)[0].tolist() == [5, 4]
