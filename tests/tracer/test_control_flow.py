import numpy as np
import pytest

import repertory as rp
from tests.tracer.comparing import assert_same, check, refused

X = np.array([0.5, -1.5, 2.0], np.float32)
TABLE = np.arange(12.0).reshape(4, 3)


def branches(x):
    y = rp.cond(x.sum() > 0, lambda a: {"v": a * 2, "n": 1}, lambda a: {"n": 2.5, "v": -a}, x)
    z = rp.cond(x[0] > 0, lambda: rp.cond(x[1] > 0, np.sin, np.cos, x), lambda: y["v"])
    return y["v"], y["n"] * x, z


def only_the_branch_taken_runs(x):
    return rp.cond(x[0] > 0, lambda: x[0], lambda: x[(x[0] * 5).astype(int)])


def newton(x):
    target = abs(x)
    return rp.while_loop(
        lambda s: np.max(abs(s[0] ** 2 - target)) > 1e-5,
        lambda s: ((s[0] + target / s[0]) / 2, s[1] + 1),
        (np.ones_like(x), 0),
    )


def collatz(x):
    def body(state):
        n = state["n"]
        return {"steps": state["steps"] + 1, "n": rp.cond(n % 2, lambda: 3 * n + 1, lambda: n // 2)}

    return rp.while_loop(lambda s: s["n"] != 1, body, {"n": int(abs(x[2]) * 3), "steps": 0})


def fills_rows(x):
    def body(state):
        i, rows = state
        rows[i] = rows[i - 1] + TABLE[i] * x
        rows[i, i % 3] += 1
        return i + 1, rows

    return rp.while_loop(lambda s: s[0] < 4, body, (1, np.zeros((4, 3))))[1]


def nests_loops_over_a_table(x):
    def body(outer):
        start = (np.int64(0), outer[1])
        inner = rp.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 1, s[1] + TABLE[s[0]]), start)
        return outer[0] + 1, inner[1]

    return rp.while_loop(lambda s: s[0] < 2, body, (0, x.astype(float)))[1]


def moves_a_window(x):
    series = np.tile(x, 4)

    def body(state):
        i, total, marks = state
        marks[..., i * 2 : (i + 1) * 2] += series[i : i + 2]
        return i + 1, total + series[i + 1 : i + 4].sum(), marks

    return rp.while_loop(lambda s: s[0] < 5, body, (0, 0.0, np.zeros((2, 10))))


def nests_loops(x):
    def outer(state):
        i, y = state
        return i + 1, rp.while_loop(lambda t: t[0] < i, lambda t: (t[0] + 1, t[1] + x), (0, y))[1]

    return rp.while_loop(lambda s: s[0] < 4, outer, (0, x))


def walks_randomly(x):
    def body(state):
        key, position = rp.random.split(state[0])[0], state[1]
        return key, position + rp.random.normal(key, 3, np.float32)

    return rp.while_loop(lambda s: abs(s[1]).max() < 4, body, (rp.random.key(1), x))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "function",
    [
        branches,
        newton,
        collatz,
        fills_rows,
        nests_loops_over_a_table,
        moves_a_window,
        nests_loops,
        walks_randomly,
    ],
)
def test_it_does_what_python_does(run, function, compiled):
    for x in (X, -X):
        check(run, function, x, compiled=compiled)


def test_only_the_branch_taken_runs(run):
    check(run, only_the_branch_taken_runs, X + 9)
    with refused("test_control_flow.py"):
        run(rp.function(only_the_branch_taken_runs), X - 9)


def _writes_outside(x):
    y = x * 2
    rp.cond(x[0] > 0, lambda: y.fill(0), lambda: None)
    return y


def _leaks(x):
    kept = []
    rp.cond(x[0] > 0, lambda: kept.append(x * 2), lambda: None)
    return kept[0]


@pytest.mark.parametrize(
    ("function", "phrase"),
    [
        (lambda x: rp.cond(x > 0, np.sin, np.cos, x), ".any()"),
        (lambda x: rp.cond(x[0] > 0, lambda: x, lambda: x[1:]), "same shapes"),
        (lambda x: rp.cond(x[0] > 0, lambda: x, lambda: (x, x)), "same structure"),
        (lambda x: rp.while_loop(lambda y: y[0] < 9, lambda y: y + TABLE[0], x), ".astype()"),
        (lambda x: rp.while_loop(lambda s: s[0] < 9, lambda s: s[0], (0, x)), "what it is given"),
        (lambda x: x[: x.sum()], "integer"),
        (lambda x: x[(i := x.argmax()) : i + 2], "inside the array"),
        (_writes_outside, ".copy()"),
        (_leaks, "Return it"),
    ],
)
def test_misuse(run, function, phrase):
    with refused(phrase, "test_control_flow.py"):
        run(rp.function(function), X)


def test_variables_in_loops_and_branches(runtime):
    total, count = rp.Variable(np.zeros(3, np.float32)), rp.Variable(0)

    @rp.function
    def accumulate(x):
        before = total.read()

        def body(i):
            rp.cond(i % 2 == 0, lambda: total.assign_add(x), lambda: count.assign_sub(1))
            return i + 1

        rp.while_loop(lambda i: i < 5, body, 0)
        return before, total.read()

    assert_same(runtime.run(accumulate, X), (0 * X, 3 * X))
    runtime.assign(total, X)
    assert_same(runtime.run(accumulate, X), (X, 4 * X))
    assert runtime.read(count) == -4


@pytest.mark.parametrize(
    ("use", "phrase"),
    [
        (lambda v, x: x + v, ".read()"),
        (lambda v, x: v * x, ".read()"),
        (lambda v, x: v * 2, ".read()"),
        (lambda v, x: v.assign(x[1:]), "keeps its shape"),
        (lambda v, x: v.assign(x * 1j), "kind of dtype"),
        (lambda v, x: v.read().fill(0), ".assign()"),
        (lambda v, x: rp.Variable(x), "outside the function"),
        (lambda v, x: rp.Variable(1.0).read(), "outside the function"),
    ],
)
def test_misuse_of_a_variable(run, use, phrase):
    with refused(phrase, "test_control_flow.py"):
        run(rp.function(use), rp.Variable(X), X)


def test_devices_and_remote_calls(run):
    def function(x, where):
        with rp.device("/cpu:1"):
            y = np.sin(x)
        parts = rp.remote_call(where, lambda tree, k: {"a": tree[0] * k + y, "b": None}, [x], k=2)
        return parts, rp.remote_call("/cpu:1", newton, x)

    check(run, function, X, "/cpu:1")
    check(run, function, X, np.array("/cpu:0"))
    with refused("CPU:0"):
        run(rp.function(function), X, "/cpu:9")
    with refused("examples are", "test_control_flow.py"):
        run(rp.function(function), X, "second")


@pytest.mark.parametrize(
    "branch",
    [
        lambda x: (x + 1, x * 2),
        lambda x: (x, x * 2),
        lambda x: (y := x + 1, y),
        lambda x: (y := x + 1, y[::-1]),
    ],
)
def test_what_a_branch_gives_shares_no_memory(run, branch):
    def function(x):
        first, second = rp.cond(x[0] == 0, branch, lambda x: (-x, x * x), x)
        return first * 3, second

    x = np.arange(4.0)
    check(run, function, x, compiled=True)
    assert x.tolist() == [0, 1, 2, 3]
    assert not np.shares_memory(run(rp.function(function), x)[1], x)
