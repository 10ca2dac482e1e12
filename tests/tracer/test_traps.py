"""What tracing could silently get wrong. Each is right, or an error with the line and a way out."""

import contextvars
import copy
import dataclasses
import datetime
import gc
import itertools
import math
import os
import random
import sys
import time
import types
import weakref

import numpy as np
import pytest

import repertory as rp
from repertory.tracer.function import MAX_TRACES
from tests.tracer.comparing import assert_same, check, refused

X = np.arange(4.0)
SCALE = 2.0
TABLE = np.arange(5.0)


def scaled(x):
    return x * SCALE


def follows(run, function, *changes, args=(X,)):
    """Each change makes a difference, and the traced function shows the same one."""
    traced, last = rp.function(function), function(*args)
    assert_same(run(traced, *args), last)
    for change in changes:
        change()
        before, last = last, function(*args)
        assert not np.array_equal(before, last)
        assert_same(run(traced, *args), last)


# What a function reads from outside.


def test_globals_of_a_helper_and_the_helper_itself(run, monkeypatch):
    this = sys.modules[__name__]
    follows(
        run,
        lambda x: scaled(x) + 1,
        lambda: monkeypatch.setattr(this, "SCALE", 3.0),
        lambda: monkeypatch.setattr(this, "SCALE", np.ones(4)),
        lambda: SCALE.fill(5),
        lambda: monkeypatch.setattr(this, "scaled", np.sqrt),
    )


def test_closures_and_containers(run):
    offset, config = 1, {"layers": [{"w": np.ones(4)}], "power": 1}

    def rebind():
        nonlocal offset
        offset = 2

    follows(
        run,
        lambda x: sum(x * layer["w"] for layer in config["layers"]) ** config["power"] + offset,
        rebind,
        lambda: config.update(power=2),
        lambda: config["layers"].append({"w": X}),
        lambda: config["layers"][0]["w"].__setitem__(3, 9),
    )


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("convert", [lambda x: x, lambda x: np.asarray(x)])
def test_attributes_methods_and_properties(run, as_argument, convert):
    class Base:
        gain = 1

        def shift(self):
            return self.inner.bias

    class Model(Base):
        @property
        def total(self):
            return self.w.sum()

        def __call__(self, x):
            return convert(x) * self.total * self.gain + self.shift()

    model = Model()
    model.w, model.inner = np.ones(2), types.SimpleNamespace(bias=0.0)
    follows(
        run,
        (lambda m, x: m(x)) if as_argument else model,
        lambda: model.w.fill(2),
        lambda: setattr(model.inner, "bias", 1.0),
        lambda: setattr(Base, "gain", 2),
        lambda: setattr(model, "gain", 3),
        lambda: setattr(Model, "shift", lambda self: 7),
        lambda: setattr(Model, "total", property(lambda self: 9)),
        lambda: setattr(Model, "__call__", lambda self, x: convert(x)),
        args=(model, X) if as_argument else (X,),
    )


def test_modules_defaults_environment_and_context(run, monkeypatch):
    settings, level = types.ModuleType("settings"), contextvars.ContextVar("level", default=0)
    settings.rate, weights = 1, np.ones(4)

    def function(x, w=weights):
        return x * settings.rate * w + int(os.environ.get("REPERTORY_TEST", "0")) + level.get()

    follows(
        run,
        function,
        lambda: setattr(settings, "rate", 2),
        lambda: weights.fill(3),
        lambda: monkeypatch.setenv("REPERTORY_TEST", "5"),
        lambda: level.set(1),
    )


def test_a_decorated_method_belongs_to_its_instance(run):
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        @rp.function
        def apply(self, x):
            return x * self.factor

    two, three = Scaler(2), Scaler(3)
    assert_same([run(two.apply, X), run(three.apply, X)], [2 * X, 3 * X])
    two.factor = 4
    assert_same([run(two.apply, X), run(Scaler.apply, two, X)], [two.apply(X)] * 2)


def test_a_helper_may_rebind_what_its_caller_reads(run):
    scale = 0

    def prepare(value):
        nonlocal scale
        scale = value

    def function(x):
        prepare(1)
        first = np.array([x[0], scale])
        prepare(2)
        return first * scale

    check(run, function, X)


def test_a_large_captured_array_has_to_be_constant(run):
    weights = np.ones((1000, 1000))
    function = rp.function(lambda x: x @ weights[:4])
    with refused("weights", "rp.constant", "rp.Variable"):
        run(function, X)
    weights = rp.constant(weights)
    assert_same(run(function, X), X @ weights[:4])
    with pytest.raises(ValueError, match="read-only"):
        weights[0] = 0


def test_a_dataclass_with_weights_as_self(run):
    @dataclasses.dataclass
    class Model:
        table: np.ndarray

        def embed(self, ids):
            return self.table[ids]

    model = Model(X.copy())
    follows(run, model.embed, lambda: model.table.fill(1), args=(np.array([3, 0]),))
    follows(run, Model.embed, lambda: model.table.fill(2), args=(model, np.array([3, 0])))


# Randomness, clocks and counters.

_generator, _counter, _log = np.random.default_rng(0), itertools.count(), []


def _count_in_a_list(x):
    _log.append(1)
    return x * len(_log)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.random.rand(4),
        lambda x: x + np.random.randint(2),
        lambda x: x * (np.random.rand() < 0.9999),
        lambda x: x + _generator.normal(),
        lambda x: x + np.random.default_rng().integers(2),
        lambda x: x + random.choice([0, 1]),
        lambda x: np.asarray(x) + np.random.normal(size=4),
        lambda x: x + time.time(),
        lambda x: x + int(time.time()),
        lambda x: x + int(time.monotonic()),
        lambda x: x + time.perf_counter(),
        lambda x: x + datetime.date.today().day,
        lambda x: x + next(_counter),
        lambda x: x + next(_counter) // 100,
        _count_in_a_list,
    ],
)
def test_what_differs_from_run_to_run_is_refused(run, function):
    with refused("rp.random", "test_traps.py"):
        run(rp.function(function), X)


def test_state_on_an_object_is_refused_and_left_as_it_was(run):
    class Average:
        mean = 0.0

        def update(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean()
            return self.mean

    average = Average()
    with refused("rp.Variable"):
        run(rp.function(average.update), X)
    assert type(average.mean) is float


@pytest.mark.parametrize("kind", ["list", "dict", "attribute"])
def test_a_result_stored_outside_cannot_be_used(run, kind):
    history, cache, holder = [], {}, types.SimpleNamespace()

    def function(x):
        y = x * 2
        if kind == "list":
            history.append(y)
        elif kind == "dict":
            cache["y"] = y
        else:
            holder.y = y
        return y

    assert_same(run(rp.function(function), X), 2 * X)
    stored = [*history, *cache.values(), *vars(holder).values()][0]
    for use in (np.asarray, np.sum, np.negative, lambda y: run(rp.function(np.sum), y)):
        with refused("rp.Variable"):
            use(stored)


def test_counting_calls_and_printing_are_harmless(run):
    calls = []

    def function(x):
        calls.append(1)
        y = x + 1
        print("now at", y)
        return y

    check(run, function, X)


# Writes and views.


def _adds_in_place(x):
    x += 1
    return x


def _writes_through_a_view(x):
    x.T[1:][0] = 1


def _writes_through_asarray(x):
    np.asarray(x)[0] = 1


def _writes_to_a_global(x):
    TABLE[:4] = x


def _writes_a_number_to_a_global(x):
    TABLE[0] += 1
    return x + TABLE[0]


@pytest.mark.parametrize(
    "function",
    [
        _adds_in_place,
        _writes_through_a_view,
        _writes_through_asarray,
        _writes_to_a_global,
        lambda x: np.exp(x, out=x),
        lambda x: x.sort(),
        lambda x: x.reshape(2, 2).fill(0),
        lambda x: np.add.at(x, [0], 1),
    ],
)
def test_writing_to_an_argument_or_a_global_is_refused(run, function):
    x = X.copy()
    with refused(".copy()", "test_traps.py"):
        run(rp.function(function), x)
    assert_same([x, TABLE], [X, np.arange(5.0)])


def test_updating_a_global_array_is_refused(run, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", np.zeros(1))
    with refused("TABLE", "rp.Variable"):
        run(rp.function(_writes_a_number_to_a_global), X)


def test_changing_a_container_argument_is_refused(run):
    with refused("dict(params)"):
        run(rp.function(lambda params: params.update(w=params["w"] + 1)), {"w": X})


def test_intermediates_alias_as_in_numpy(run):
    def function(x):
        h = np.outer(x, x)
        same, row, turned, own, picked, element = h, h[1], h.T, h.copy(), h[[1]], h[1, 1]
        h += 1
        row *= 2
        turned[0, 2:] = [7, 8]
        h[h > 9] = -1
        h[1:] = h[:-1]
        element += 1
        picked[0] = 0
        first, _ = np.split(h, 2)
        first[..., ::2] -= x[:2]
        np.multiply(own, 2, out=own, where=own > 3)
        np.put(own, [0, 5], [9, 8])
        np.putmask(picked, x > 1, x)
        np.put_along_axis(own, np.argmin(h, 1)[:, None], 5, 1)
        np.copyto(same[0], 4, where=x > 1)
        z = h * 1j
        z.real, z.imag[0] = x, 2
        return z, h, same, row, turned, own, picked, element, first, h.diagonal()

    check(run, function, X)


def test_a_slice_with_traced_bounds_is_a_view(run):
    def function(x):
        h, end = np.outer(x, x), x.argmax()
        part = h[1:end]
        h[:end, 1] += 1
        h[end - 1 :] = x
        part *= 2
        kept = x[x > 0]
        kept[0], kept[2:] = 7, 8
        kept[kept < 7] = x[:1]
        kept[kept.argsort()[1:]] += 1
        return h, part, kept

    check(run, function, X, compiled=True)


def test_complex_eigenvalues_of_a_real_matrix(run):
    rotation = np.array([[0.0, -1], [1, 0]])
    if np.iscomplexobj(np.linalg.eigvals(np.eye(2))):  # From NumPy 2.5, they always are.
        check(run, np.linalg.eig, rotation)
    else:
        with refused("astype(complex)"):
            run(rp.function(np.linalg.eig), rotation)


def test_functions_that_may_give_their_argument_back(run):
    def function(x):
        h = x + 1
        kept = np.nan_to_num(h, copy=False), np.ix_(h), np.nan_to_num(h), np.meshgrid(h, h)
        h += 1
        return kept

    def shared_grid(x):
        h = x + 1
        grids = np.meshgrid(h, h, copy=False)
        h += 1
        return grids

    check(run, function, X)
    with refused("share memory"):
        run(rp.function(shared_grid), X)


def test_a_write_through_reshape_or_ravel_is_right_or_refused(run):
    def function(x):
        h = x * 2
        flat = h.ravel()
        flat[1] = 9
        return h

    with refused(".copy()"):
        run(rp.function(function), np.ones((2, 2), order="F"))
    check(run, function, X)


def test_results_share_no_memory(run):
    results = run(rp.function(lambda x: (x, x, x[:], TABLE, y := x + 1, y)), X)
    assert not any(
        np.shares_memory(*pair) for pair in itertools.combinations([X, TABLE, *results], 2)
    )


# Scalars, settings and shapes.


def counting(function):
    traces = []

    def counted(*args, **kwargs):
        traces.append(1)
        return function(*args, **kwargs)

    return rp.function(counted), traces


@pytest.mark.parametrize("formula", [lambda x, t: x * t, lambda x, t: x * math.exp(-t) * float(t)])
def test_floats_are_dynamic_and_weak(run, formula):
    (function, traces), x = counting(formula), X.astype(np.float32)
    run(function, x, 0.1)
    traces.clear()
    for t in (0.5, -0.0, 2.0):
        assert_same(run(function, x, t), formula(x, t))
    assert not traces
    assert_same(run(function, x, np.float64(2)), formula(x, np.float64(2)))


def test_static_arguments_are_keyed_by_type_and_value(run):
    @dataclasses.dataclass(frozen=True)
    class Config:
        n: object

    def function(x, option):
        option = getattr(option, "n", option)
        return x + option if isinstance(option, int | float) else repr(option)

    traced, x = rp.function(function), np.array([True])
    for option in (1, True, 1.0, 2, "1", None, Config(1), Config(True), Config(1.0), Config("a")):
        assert_same(run(traced, x, option), function(x, option))
        assert_same(run(traced, x, option=option), function(x, option))


def test_python_may_branch_on_a_scalar_argument(run):
    def function(x, rate, count):
        return (x if rate > 0 else -x)[:count] * min(rate, 1)

    traced = rp.function(function)
    for rate, count in itertools.product((0.5, -1.0, 3.0, 0.5), np.arange(2)):
        assert_same(run(traced, X, rate, count), function(X, rate, count))


def test_python_errors_of_scalars_stay_errors(run):
    for formula in (lambda t: 1 / (t + 1), lambda t: math.log(t + 1), lambda t: math.sqrt(t)):
        function = rp.function(formula)
        assert run(function, 1.0) == formula(1.0)
        with refused("test_traps.py"):
            run(function, -1.0)


def test_old_shapes_are_evicted_with_their_handles_but_not_their_state(runtime):
    total = rp.Variable(0)
    function = rp.function(lambda x: total.assign_add(len(x)))
    before = runtime.statistics().live_handles
    for size in range(MAX_TRACES + 20):
        runtime.run(function, np.zeros(size))
    gc.collect()
    runtime.run(function, np.zeros(0))
    assert runtime.read(total) == sum(range(MAX_TRACES + 20))
    assert runtime.statistics().live_handles <= before + MAX_TRACES + 1


# What needs values.


def _branches(x):
    if x.sum() > 0:
        return x
    return -x


def _swallows_the_error(x):
    try:
        return x if x[0] else -x
    except Exception:
        return x * 0


@pytest.mark.parametrize(
    ("function", "phrases"),
    [
        (lambda x: max(x[0], 0), ["np.maximum"]),
        (lambda x: np.tile(x, 300).tolist(), ["@rp.kernel"]),
        (lambda x: [1, 2][x.argmax()], ["np.take"]),
        (lambda x: x[:: x.argmax()], ["@rp.kernel"]),
        (lambda x: np.tri(len(x[x > 0])), ["np.tri", "@rp.kernel"]),
        (lambda x: x[x > 0][x[x > 1] > 2], ["boolean index"]),
        (lambda x: list(x[x > 0]), ["np.where"]),
        (lambda x: print("%.2f" % x.sum()), ["f-string"]),  # noqa: UP031
        (lambda x: np.random.default_rng(0).choice(x), ["rp.random"]),
        (lambda x: np.polynomial.Polynomial(x).coef, ["of numpy", "@rp.kernel"]),
        (lambda x: np.roots(x), ["np.roots", "@rp.kernel"]),
        (lambda x: x.astype(np.float32) * max(x[0], 1e-8), ["np.maximum"]),
        (lambda x: [1, 2] * x.argmax(), ["traced integer"]),
        (lambda x: np.vectorize(abs)(x), ["@rp.kernel"]),
        (lambda x: f"{x.sum()}", ["format it outside"]),
        (lambda x: f"{x.sum():.2f}", ["@rp.kernel"]),
        (lambda x: x + np.ma.masked_less(X, 1), ["Masked"]),
        (lambda x: np.ma.masked_less(X, 1) + x, []),
        (lambda x: x @ np.ones(3), ["(4,)", "(3,)"]),
        (lambda x: x[7], ["out of bounds"]),
        (lambda x: x[x.argmax() + 1], ["4"]),
        (lambda x: x[x.argsort() - 5], ["-5"]),
        (lambda x: np.linalg.inv(np.outer(x, x)), ["singular"]),
        (lambda x: np.bincount(x.astype(int), minlength=2), ["minlength"]),
        (lambda x: np.random.default_rng(0).shuffle(np.outer(x, x)), ["rp.random.permutation"]),
        (lambda x: sys.exit(1), ["SystemExit"]),
        (lambda x: object(), ["Return arrays"]),
    ],
)
@pytest.mark.filterwarnings("ignore:you are shuffling")
def test_errors_name_the_line_and_the_way_out(run, function, phrases):
    with refused("test_traps.py", *phrases):
        run(rp.function(function), X)


def test_a_branch_on_a_value_is_refused_even_if_the_error_is_caught(run):
    for function, line in ((_branches, "if x.sum() > 0:"), (_swallows_the_error, "if x[0] else")):
        with refused("rp.cond", "np.where", line=line):
            run(rp.function(function), X)


VALIDATES = """
def validates(x, rate):
    assert np.isfinite(x).all(), f"{x} is not finite"
    if np.any(x < 0) or not 0 < rate < 1:
        raise ValueError(f"bad rate {rate}")
    return np.sqrt(x).sum() * rate
"""


def test_checks_that_only_raise_are_made_on_each_run(run):
    namespace = {"np": np}
    exec(VALIDATES, namespace)  # Out of reach of pytest, which rewrites assertions.
    function = rp.function(namespace["validates"])
    assert_same(run(function, X, 0.5), function(X, 0.5))
    assert_same(run(rp.grad(function, 1), X, 0.5), np.sqrt(X).sum())
    for x, rate, line in ((X * np.nan, 0.5, 3), (-X, 0.5, 4), (X, 2.0, 4), (X, 0.0, 4)):
        with refused("own check", f"<string>:{line}"):
            run(function, x, rate)


def test_shapes_that_depend_on_values_can_be_checked(run):
    def function(x, y):
        a, b = x[x > 0], y[y > 0]
        if a.shape != b.shape:
            raise ValueError("shapes differ")
        return a + b

    check(run, function, X, X)
    with refused("own check"):
        run(rp.function(function), X, X - 2)


def test_a_loop_that_only_a_raise_ends_is_refused(run, monkeypatch):
    def function(x):
        while True:
            if (x := x + 1).sum() > 99:
                raise StopIteration

    monkeypatch.setattr("repertory.tracer.array._MAX_CHECKS", 10)
    with refused("rp.while_loop"):
        run(rp.function(function), X)


def test_types_are_seen_as_they_would_be(run):
    def function(x, t):
        seen = [type(x) is np.ndarray, type(t) is float, type(x[0]) is np.float64]
        return [*seen, isinstance(t, float), np.isscalar(t), np.isscalar(x), np.iterable(t)]

    check(run, function, X, 0.5)


def test_python_integers_never_wrap_round(run):
    check(run, lambda x: int(x[3]) ** 39, X)
    for function in (lambda x: int(x[3]) ** 40 % 7, lambda x: int(x[3]) % 2**64):
        with refused("64 bits"):
            run(rp.function(function), X)


def test_reading_a_file_is_refused(run, tmp_path):
    np.save(path := str(tmp_path / "weights.npy"), X)
    with refused("reads a file", line="np.load(path)"):
        run(rp.function(lambda x: x * np.load(path)), X)


def test_arguments_that_mean_more_than_their_elements_are_refused(run):
    class Series:
        def __array__(self, dtype=None, copy=None):
            return X

    for odd in (np.ma.masked_less(X, 1), Series(), X.astype("datetime64[D]")):
        with refused("argument x"):
            run(rp.function(lambda x: x + 1), odd)


def test_a_redefined_function_is_a_new_one_and_the_old_one_goes(runtime):
    gone = []
    for factor in range(3):

        @rp.function
        def model(x, factor=factor):
            return x * factor

        assert_same(runtime.run(model, X), X * factor)
        gone.append(weakref.ref(model))
    gc.collect()
    assert [reference() for reference in gone] == [None, None, model]


class Layer:
    def __init__(self):
        self.w, self.forward = X.copy(), rp.function(self.plain)

    def plain(self, x):
        return x * self.w


def test_a_copy_of_a_model_uses_its_own_weights(run):
    layer = Layer()
    run(layer.forward, X)
    other = copy.deepcopy(layer)
    other.w[:] = 2
    assert_same([run(layer.forward, X), run(other.forward, X)], [X * X, 2 * X])


def test_a_long_chain_needs_no_recursion(run):
    def chain(x):
        x = x.copy()
        for _ in range(sys.getrecursionlimit() + 100):
            x = x[:]
        x[0] = 1
        for _ in range(sys.getrecursionlimit() + 100):
            x = np.sin(x)
        return x

    check(run, chain, X)


@pytest.mark.parametrize("make", [itertools.cycle, lambda xs: map(float, xs), itertools.chain])
async def test_an_iterator_is_refused_even_while_it_repeats_itself(make):
    rates = make([1.0] * 10 + [2.0])
    async with rp.open_runtime() as runtime:
        with pytest.raises(rp.errors.InvalidArgumentError, match="state of rates changes"):
            await runtime.run(rp.function(lambda x: x * next(rates)), np.ones(2))
