"""Gradients through other devices, and training steps that use variables."""

import threading

import anyio
import numpy as np
import pytest

import repertory as rp
from repertory import errors
from tests.gradients.checking import along, assert_matches_differences, assert_trees_close
from tests.gradients.kernels import tangent
from tests.loops import on_both_loops, until

X = np.array([0.5, -0.25, 0.75])


def remote(where, x, y):
    def outer(pair):
        inner = rp.remote_call("/cpu:0", lambda a: np.sin(a * y), pair["x"])
        return {"z": tangent(inner) * y, "count": (inner > 0).sum(), "unused": np.exp(y)}

    results = rp.remote_call(where, outer, {"x": x})
    return results["z"].sum() * results["count"]


def placed(where, x, y):
    with rp.device(where):
        h = np.tanh(x * y)
    with rp.device("/cpu:0"):
        h = h * x
    with rp.device(where):
        return (tangent(h) @ y) ** 2


def remote_in_a_loop(where, x, y):
    def step(state):
        return state[0] + 1, rp.remote_call(where, lambda h: np.cos(h * y), state[1])

    return rp.while_loop(lambda state: state[0] < 3, step, (0, x))[1].sum()


def placed_in_a_branch(where, x, y):
    return rp.cond(x[0] > 0, lambda: placed(where, x, y), lambda: x @ y)


def loop_elsewhere(where, x, y):
    with rp.device(where):
        return rp.while_loop(lambda h: h.sum() < 9, lambda h: h * h * y + 1, x * x).sum()


SPREAD = [remote, placed, remote_in_a_loop, placed_in_a_branch, loop_elsewhere]


async def check(runtime, spread, where, order):
    function, args = (lambda x, y: spread(where, x, y)), (X, X + 1)
    local = lambda x, y: spread("/cpu:0", x, y)  # noqa: E731
    if order == 1:
        gradients = await runtime.run(rp.grad(function, (0, 1)), *args)
        assert_matches_differences(gradients, local, args)
        return
    curvature = await runtime.run(rp.grad(along(function, args), (0, 1)), *args)
    first = rp.function(along(function, args))
    step, direction = 1e-6, np.array([1.0, -2.0, 0.5])
    ahead, behind = [await runtime.run(first, X + s * step * direction, X + 1) for s in (1, -1)]
    np.testing.assert_allclose(curvature[0] @ direction, (ahead - behind) / (2 * step), rtol=1e-5)


@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("spread", SPREAD)
async def test_through_another_device(spread, order):
    async with rp.open_runtime(cpus=2) as runtime:
        await check(runtime, spread, "/cpu:1", order)


@pytest.mark.slow
async def test_through_a_worker():
    async with rp.open_runtime(workers=1) as runtime:
        for spread in SPREAD:
            await check(runtime, spread, "/job:worker/task:0", 1)


async def test_a_target_known_only_at_run_time():
    async with rp.open_runtime(cpus=3) as runtime:
        gradient = rp.grad(remote, 1)
        for where in (b"/cpu:1", b"/cpu:2"):
            found = await runtime.run(gradient, np.array(where, object), X, X + 1)
            assert_matches_differences((found,), lambda x: remote("/cpu:0", x, X + 1), (X,))


async def test_the_effects_of_a_remote_forward_pass_happen_once():
    scale, calls = rp.Variable(X, "/cpu:1"), rp.Variable(0, "/cpu:1")

    def counted(x):
        calls.assign_add(1)
        result = (x * x * scale.read()).sum()
        scale.assign(np.zeros(3))
        return result

    async with rp.open_runtime(cpus=2) as runtime:
        gradient = await runtime.run(rp.grad(lambda x: rp.remote_call("/cpu:1", counted, x)), X)
        assert_trees_close(gradient, 2 * X * X)
        assert await runtime.read(calls) == 1


async def test_independent_remote_calls_overlap_in_both_passes():
    both_here = threading.Barrier(2, timeout=30)

    @rp.kernel(outputs=lambda x: x, grad=lambda dy, y, x: meet(dy), pure=True)
    def meet(x):
        both_here.wait()
        return x

    def loss(x):
        return sum(rp.remote_call(f"/cpu:{i}", meet, x * i).sum() for i in (1, 2))

    async with rp.open_runtime(cpus=3) as runtime:
        assert (await runtime.run(rp.grad(loss), X)).tolist() == [3, 3, 3]


def descent(weights, steps):
    """Each step halves the weights. `trips` makes it slow, and a bad `index` makes it fail."""

    @rp.function
    def step(trips, index):
        weights.assign_sub(rp.grad(lambda w: w @ w / 4)(weights))
        rp.while_loop(lambda i: i != trips, lambda i: (steps.assign_add(1), i + 1)[1], np.int64(0))
        return weights.read()[index]

    return step


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@on_both_loops
async def test_steps_commit_whole_or_not_at_all(compiled):
    weights, steps = rp.Variable(X), rp.Variable(0)
    step, one = descent(weights, steps), np.array(1)
    async with rp.open_runtime() as runtime:
        with rp.run_options(compile_first=compiled):
            await runtime.run(step, one, one)
        endless = await runtime.start(step, -one, one)
        await anyio.sleep(0.01)
        endless.cancel()
        await until(lambda: not runtime.statistics().calls_in_flight)
        with pytest.raises(errors.Error, match="9"):
            await runtime.run(step, one, np.array(9))
        assert_trees_close(await runtime.read([weights, steps]), [X / 2, 1])
        async with anyio.create_task_group() as group:
            for trips in [1, 300] * 15:
                group.start_soon(runtime.run, step, np.array(trips), one)
        assert (await runtime.read(weights)).tolist() == (X / 2**31).tolist()
        assert await runtime.read(steps) == 1 + 301 * 15
