import collections
import dataclasses
import pathlib
import sys

import numpy as np
import pytest

import repertory as rp
from repertory.formats.packing import Packer, Unpacker
from repertory.graph import trees
from repertory.graph.running import RunContext
from repertory.kernels.python_call import PythonCallee, allow_modules
from repertory.kernels.python_values import PythonTree
from tests.tracer.comparing import assert_same, check, refused

X = np.array([0.5, -1.5, 2.0])
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Options:
    tolerance: float


@rp.kernel(outputs=lambda x, scale=1: x, grad=lambda dy, y, x, scale=1: dy * scale * cosine(x))
def sine(x, scale=1):
    return np.array([scale * np.sin(item) for item in x.tolist()])


@rp.kernel(outputs=lambda x: (x.shape, x.dtype), grad=lambda dy, y, x: -dy * sine(x), pure=True)
def cosine(x):
    return np.cos(x)


def test_a_kernel_takes_and_returns_anything_and_its_arrays_are_the_callers(run):
    kept, path = np.zeros(2), pathlib.Path("a")
    echo = rp.kernel(lambda *args, **kwargs: (args, kwargs, kept))
    masked = np.ma.masked_less(X, 0)
    args, kwargs, result = run(echo, X, 2, "text", path, masked, options=Options(0.5))
    assert_same(args[:3], (X, 2, "text"))
    assert args[3] is path and args[4].mask.any() and kwargs == {"options": Options(0.5)}
    assert not np.shares_memory(result, kept) and not np.shares_memory(args[0], X)


def test_a_kernel_runs_on_every_call_unless_it_is_pure(run):
    calls = []

    def note(x):
        calls.append(type(x))
        return x

    for pure, expected in ((False, [np.ndarray, np.float64, float] * 2), (True, [])):
        noting = rp.kernel(note, outputs=lambda x: x, pure=pure)
        function = rp.function(lambda x, t, k=noting: [k(x), k(x[0]), k(t), x][-1])
        calls.clear()
        run(function, X, 1.0), run(function, X, 1.0)
        assert calls == expected


def test_the_ways_to_declare_results(run):
    @rp.kernel(outputs={"ends": Pair(float, np.float64(0)), "kept": ((None,), float), "no": None})
    def describe(x, limit):
        return {"no": None, "kept": x[x > limit], "ends": Pair(x.min(), x.max())}

    def function(x):
        described = describe(x * 2, limit=0)
        return described["ends"].high, described["kept"].sum(), sine(x, scale=2)

    check(run, function, X)


def test_a_kernel_as_a_method(run):
    class Model:
        calls = 0

        @rp.kernel(outputs=lambda self, x: x)
        def predict(self, x):
            self.calls += 1
            return x * self.calls

    model = Model()
    assert_same(run(model.predict, X), X)
    function = rp.function(lambda x: model.predict(np.asarray(x)) + 1)
    assert_same([run(function, X), run(function, X)], [2 * X + 1, 3 * X + 1])


def test_gradients_of_kernels_to_second_order(run):
    first = rp.grad(lambda x: sine(x, scale=2).sum())
    assert_same(run(first, X), 2 * np.cos(X))
    assert_same(run(rp.grad(lambda x: first(x).sum()), X), -2 * np.sin(X))


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({}, "needs outputs="),
        ({"outputs": object()}, "(shape, dtype)"),
        ({"outputs": np.zeros(2)}, "declares float64[2]"),
        ({"outputs": (3, np.float32)}, "declares float32[3]"),
        ({"outputs": (X, X)}, "structure"),
        ({"outputs": X}, "grad="),
        ({"outputs": X, "grad": lambda dy, y, x: dy[1:]}, "shape (2,)"),
    ],
)
def test_wrong_declarations(run, options, phrase):
    kernel = rp.kernel(**options)(lambda x: x * 2)

    def function(x):
        return trees.flatten(kernel(x))[0][0].sum()

    with refused(phrase, "test_kernels.py"):
        run(rp.function(function), X)
        run(rp.grad(function), X)


def test_failures_leave_the_runtime_serving(run):
    for function, phrase in (
        (lambda x: x.fill(0), ".copy()"),
        (sys.exit, "exit"),
        ({}.pop, "KeyError"),
    ):
        with refused(phrase):
            run(rp.kernel(function), X)
    rp.check_cancelled()
    assert_same(run(cosine, X), np.cos(X))


def sent(value):
    msgpack = pytest.importorskip("msgpack")
    return Unpacker(None).value(
        msgpack.unpackb(msgpack.packb(Packer().value(value)), use_list=False)
    )


def test_values_travel_as_data():
    value = {
        (1, "a"): Pair(1j, [None, b"x", 10**30, np.float32, np.dtype("i2"), np.int8(3)]),
        2: Options(0.5),
        "when": [np.array(["2020-02-29", "NaT"], "M8[D]"), np.timedelta64(3, "ms")],
        "where": (range(1, 9, 2), slice(None, np.int8(-1))),
        "text": [np.array(["é", "bc"]), np.array(["x"], object), np.arange(2.0)],
    }
    leaves, structure = trees.flatten(value)
    arrived = sent(PythonTree(structure, leaves)).filled()
    assert repr(arrived) == repr(value) and arrived["text"][2].flags.writeable
    with refused("PosixPath", "pickled"):
        sent(PythonTree(None, [pathlib.Path()]))


def test_a_kernel_travels_by_name_and_only_allowed_names_resolve():
    def call(callee):
        return callee.call(RunContext(), PythonTree(*trees.flatten(((0.0,), {}))[::-1]), [])

    assert call(sent(cosine.callee)) == call(sent(rp.kernel(np.exp).callee)) == 1
    with refused("top level"):
        sent(rp.kernel(lambda: 1).callee)
    with refused("PYTHONPATH"):
        call(PythonCallee.unflatten("no_such_module:f"))
    allow_modules([__name__])
    try:
        assert call(sent(cosine.callee)) == 1
        for address in ("numpy:exp", f"{__name__}:np.exp", f"{__name__}:sent", f"{__name__}.x:f"):
            with refused("--allow"):
                call(PythonCallee.unflatten(address))
    finally:
        allow_modules(None)
