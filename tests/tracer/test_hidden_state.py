"""State that a function reads from where no plain attribute or item shows it."""

import argparse
import collections
import ctypes
import functools
import itertools
import operator
import os
import weakref
from collections.abc import Iterable

import numpy as np
import pytest

import repertory as rp
from tests.tracer.comparing import assert_same, check, refused
from tests.tracer.test_traps import X, follows


class Box:
    def __init__(self):
        self.gain = 1.0


@pytest.mark.parametrize(
    "reader",
    [
        lambda box: (lambda ref: lambda: ref().gain)(weakref.ref(box)),
        lambda box: (lambda d: lambda: d[0].gain)(weakref.WeakValueDictionary({0: box})),
        lambda box: (lambda view: lambda: sum(view))(vars(box).values()),
        lambda box: (lambda array: lambda: array[0].gain)(np.array([box])),
        lambda box: (lambda d: lambda: sum(key.gain for key in d))({box: 0}),
        lambda box: (lambda get: lambda: get(box))(operator.attrgetter("gain")),
        lambda box: (lambda f: lambda: f(0))(np.frompyfunc(lambda _: box.gain, 1, 1)),
        lambda box: (lambda d: lambda: d.default_factory())(
            collections.defaultdict(lambda: box.gain)
        ),
    ],
)
def test_an_object_behind_another(run, reader):
    read = reader(box := Box())
    follows(run, lambda x: x * read(), lambda: setattr(box, "gain", 2.0))


def test_buffers(run):
    number, records, raw = ctypes.c_double(1), np.ones(1, [("a", float)]), bytearray(1)
    record = records[0]
    follows(
        run,
        lambda x: x * number.value + record["a"] + raw[0],
        lambda: setattr(number, "value", 2),
        lambda: records["a"].fill(3),
        lambda: raw.__setitem__(0, 4),
    )


def test_classes_metaclasses_and_dispatch(run):
    class Meta(type):
        shift = 0

    class Old(metaclass=Meta):
        gain = 1

    class New(Old):
        gain = 2

    @functools.singledispatch
    def power(value):
        return 1

    instance = Old()
    follows(
        run,
        lambda x: x ** power(0) * instance.gain + Old.shift,
        lambda: setattr(instance, "__class__", New),
        lambda: setattr(Meta, "shift", 1),
        lambda: power.register(int, lambda value: 2),
    )


def test_attributes_that_were_absent(run):
    class Slotted:
        __slots__ = ("gain",)

    def function(x):
        return x * getattr(slotted, "gain", 1) + getattr(function, "shift", 0)

    slotted, options = Slotted(), argparse.Namespace()
    follows(
        run, function, lambda: setattr(slotted, "gain", 2), lambda: setattr(function, "shift", 1)
    )
    follows(run, lambda x: x + ("shift" in options), lambda: setattr(options, "shift", 1))


@pytest.mark.extra
def test_a_series_and_a_table(run):
    pandas = pytest.importorskip("pandas")
    series, table = pandas.Series(X.copy()), pandas.DataFrame({"a": X, "b": -X, "c": list("wxyz")})
    follows(
        run,
        lambda x: x * series.values + table["a"].to_numpy(),
        lambda: series.__setitem__(1, 7.0),
        lambda: table.loc.__setitem__((0, "a"), 5.0),
        lambda: setattr(table, "columns", ["b", "a", "c"]),
    )


def test_a_generator_and_a_look_at_a_file_are_refused(run, tmp_path):
    epochs, path = (step // 100 for step in itertools.count()), tmp_path / "flag"
    with refused("epochs", "changes each time"):
        run(rp.function(lambda x: x * next(epochs)), X)
    for looks in (lambda: path.exists(), lambda: os.listdir(tmp_path)):
        with refused("reads a file"):
            run(rp.function(lambda x, f=looks: x + bool(f())), X)


def test_a_float_is_not_taken_for_a_collection(run):
    check(run, lambda x, scale: x * (scale[0] if isinstance(scale, Iterable) else scale), X, 0.5)


def test_a_float_has_no_shape(run):
    def function(x, scale):
        try:
            return x * scale.ndim
        except AttributeError:
            return x * scale

    check(run, function, X, 0.5)


def test_one_array_passed_twice(run):
    function = rp.function(lambda x, y: x + 1 if y is x else y)
    for y in (X, X.copy(), X):
        assert_same(run(function, X, y), function(X, y))


def test_what_python_cannot_be_told(run):
    def strict(x):
        with np.errstate(divide="raise"):
            return 1 / x

    with refused("np.errstate", line="1 / x"):
        run(rp.function(strict), X)
    with refused("is True"):
        run(rp.function(lambda x: x if np.allclose(x, x) is True else -x), X)


def test_where_a_temporary_array_lies_in_memory_makes_no_difference():
    kept = []

    def function(x):
        for _ in range(20):
            temporary = np.arange(40.0).reshape(10, 4)
            x = x + temporary
            kept.append(temporary)
        return x

    concrete, _ = rp.function(function).resolve((X,), {})
    assert [node.op for f in concrete.library for node in f.nodes].count("Const") == 1


def test_large_arrays_whose_values_are_not_read_need_no_check(run):
    box, sets = Box(), [np.zeros(10**6)]
    box.data = sets[0]

    def function(x):
        return x * getattr(box, "shift", 2) * hasattr(box, "gain") / len(sets[0])

    follows(
        run,
        function,
        lambda: setattr(box, "shift", 3),
        lambda: sets.insert(0, box.data[1:]),
        lambda: delattr(box, "gain"),
    )


@pytest.mark.parametrize(
    "read",
    [
        lambda box, end: getattr(box, f"ga{end}"),
        lambda box, end: getattr(box, "ga" + end),
        lambda box, end: getattr(box, "GAIN".lower()),
        lambda box, end: getattr({"a": box}.get("a"), "gain" if end else ""),
    ],
)
def test_an_attribute_whose_name_is_worked_out(run, read):
    box = Box()
    follows(run, lambda x: x * read(box, "in"), lambda: setattr(box, "gain", 2.0))


class Pairs:
    @staticmethod
    def make(x):
        return np.array([x[0], 1.0])

    @classmethod
    def twice(cls, x):
        return np.array([x[1], x[1]])

    def __call__(self, x):
        return np.array([x[2], 2.0])


class MorePairs(Pairs):
    def __call__(self, x):
        return super().__call__(x) + Pairs.make(x) + Pairs.twice(x) + Pairs.__call__(self, x)


def test_helpers_called_through_a_class_or_super(run):
    check(run, MorePairs(), X)


class Dense:
    def __init__(self, size):
        self.bias, self.steps = np.zeros(size), [np.tanh]

    def learn(self, x):
        self.steps.append(np.exp)
        self.bias -= np.array([x[0], x[1]])

    def __call__(self, x):
        return self.steps[-1](x[:2] + self.bias)


class Denser(Dense):
    def __init__(self):
        super().__init__(2)


def test_objects_made_inside_the_function(run):
    def function(x):
        layers = [Dense(2), Denser()]
        for layer in layers:
            layer.learn(x)
        return [(f(x), type(f) is Dense, isinstance(f, Denser), f == layers[0]) for f in layers]

    check(run, function, X)
