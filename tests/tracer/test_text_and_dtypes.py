"""What a stand-in cannot show as the real array would: its text, and a dtype that graphs lack."""

import dataclasses
import io
import logging
import pprint
import types

import numpy as np
import pytest

import repertory as rp
from tests.tracer.comparing import assert_same, check, refused
from tests.tracer.test_traps import X, counting, follows

BIG = X.astype(">f8")
WORDS = np.array(["ab", "cde"])


def _describe(x):
    return f"mean {x.mean():.2f}"


def _through_a_variable(x):
    text = f"value {x}"
    print(text)
    return x * ("nan" in text)


def _through_a_list(x):
    parts = []
    parts.append(str(x))
    return x * len(parts[0])


def _through_a_buffer(x):
    print(x, file=(buffer := io.StringIO()))
    return x * len(buffer.getvalue())


def _through_a_buffers_size(x):
    print(x, file=(buffer := io.StringIO()))
    return x * buffer.tell()


class _Notes:
    def catalog(self, text):
        self.size = len(text)

    def note(self, level, *parts):
        if level > 1:
            print(*parts)


def _through_a_helper(x):
    notes = _Notes()
    notes.catalog(str(x))
    return x * notes.size


def _through_an_earlier_turn(x):
    text = ""
    for _ in range(2):
        x = x * len(text)
        text = str(x)
    return x


def _in_a_branch(x):
    if "nan" in str(x):
        print("bad")
        return -x
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * len(str(x)),
        lambda x: x * len(repr([x])),
        lambda x: str(x).upper(),
        lambda x: x * {"0.0": 2}.get("%s" % x[0], 1),  # noqa: UP031
        lambda x: x * ("{}".format(x[0]) == "0.0"),  # noqa: UP032
        lambda x: x * len({f"{v}" for v in x}),
        lambda x: x * len(set(map(str, x))),
        lambda x: x * len("".join(str(v) for v in x)),
        lambda x: x * len(_describe(x)),
        lambda x: x * len(pprint.pformat(x)),
        lambda x: x * np.log(len(str(x))),
        _through_a_variable,
        _through_a_list,
        _through_a_buffer,
        _through_a_buffers_size,
        _through_a_helper,
        _through_an_earlier_turn,
        lambda x: (_Notes().note(len(str(x))), x),
        _in_a_branch,
    ],
)
def test_text_that_is_used_as_data_is_refused(run, function):
    with refused("format it outside", "test_text_and_dtypes.py"):
        run(rp.function(function), X)


def test_text_that_is_only_shown_is_harmless(run, capsys):
    def talkative(x, rate):
        print(x, f"{x.sum():.3f} at {rate:g}", [x], {"x": x}, "big" if len(x) > 9 else "small")
        message = "now " + _describe(x)
        message += f" and {x!r}"
        print(message.upper(), sep="")
        logging.getLogger("talk").warning("%s %r", message, x)
        print(", ".join(f"{v:.1f}" for v in x), [str(v) for v in x])
        pprint.pprint({"x": x})
        return x * rate

    function, traces = counting(talkative)
    assert_same(run(function, X, 0.5), X / 2)
    assert "<traced float64[4]>" in capsys.readouterr().out
    traces.clear()
    assert_same(run(function, X, 2.0), X * 2)
    assert not traces


def _say(text):
    print("[model]", text)


def test_text_may_be_shown_by_a_helper_and_its_variable_used_again(run):
    def function(x):
        _say(f"total {x.sum():.2f}")
        notes = _Notes()
        notes.note(2, "now", str(x))
        result = f"{x}"
        print(result)
        result = x * 2
        return result

    check(run, function, X)


def test_text_of_known_values_is_the_real_text(run):
    def function(x, rate):
        return np.array([x[0], x[1]]), repr(rate), f"{rate:.2f}", str(np.arange(3))

    for rate in (0.5, np.float32(2)):
        check(run, function, X, rate)


@dataclasses.dataclass
class Settings:
    rate: float


TEMPLATE = "{box.rate:>5}"


@pytest.mark.parametrize("make", [Settings, lambda rate: types.SimpleNamespace(rate=rate)])
@pytest.mark.parametrize(
    "read",
    [
        lambda box: float("{0.rate}".format(box)),  # noqa: UP030, UP032
        lambda box: float(TEMPLATE.format(box=box)),
        lambda box: len(repr(box)),
        lambda box: len(f"{box}"),
        lambda box: len("is %s" % box),  # noqa: UP031
    ],
)
def test_attributes_that_are_read_by_way_of_text(run, make, read):
    box = make(1.0)
    follows(run, lambda x: x * read(box), lambda: setattr(box, "rate", 2.25))


def test_a_key_made_of_text_does_not_open_other_attributes(run):
    box = types.SimpleNamespace(weights={"w0": 2.0}, data=np.zeros(10**6))
    holder = [box]
    check(run, lambda x: sum(x * b.weights[f"w{i}"] for i, b in enumerate(holder)), X)


@pytest.mark.parametrize(
    "moment",
    [
        lambda word: np.datetime64("now"),
        lambda word: np.datetime64(word),
        lambda word: np.array("Today", "datetime64[D]"),
        lambda word: np.busday_offset(word, 0, "forward"),
    ],
)
def test_the_present_as_a_date_is_refused(run, moment):
    function = rp.function(lambda x, word: x + moment(word).astype(int))
    with refused("reads the clock", line="lambda word: np."):
        run(function, X, "today")


def test_a_fixed_date_is_fine(run):
    check(run, lambda x: x + np.datetime64("2020-01-01").astype(int), X)


def test_an_argument_and_its_views_show_their_own_dtype(run):
    def function(x):
        seen = [x.dtype == np.float64, x.dtype.isnative, x.itemsize, x.nbytes, x[::-1].dtype.str]
        return seen, x.dtype.kind, np.can_cast(x, "U2"), np.can_cast(x, float, "no")

    for x in (X, BIG, WORDS, WORDS.astype("S"), WORDS.astype(object)):
        check(run, function, x)


def test_byte_order_of_what_comes_from_an_argument(run):
    def function(x):
        copy = x.copy()
        seen = [(x + 1).dtype.str, x[0].dtype.str, x.astype(">f4").dtype.str, copy.dtype.kind]
        return seen, np.zeros(2, copy.dtype) + x.astype(float).dtype.isnative

    check(run, function, BIG)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: x * (x.copy().dtype == np.float64), BIG),
        (lambda x: np.sort(x).dtype.str, BIG),
        (lambda x: x.view(np.int64), BIG),
        (lambda x: x.astype(">f8").view(np.int64), X),
        (lambda x: x.view(x.dtype.newbyteorder()), X),
    ],
)
def test_what_depends_on_an_open_byte_order_is_refused(run, function, x):
    with refused("newbyteorder", line="lambda x: "):
        run(rp.function(function), x)


def test_strings_are_seen_as_they_would_be_or_refused(run):
    check(run, lambda x: (isinstance(x[0], str), isinstance(x[0], bytes), x == "ab"), WORDS)
    for function, phrase in (
        (lambda x: np.concatenate([x, x]).dtype.itemsize, "width"),
        (lambda x: x.copy().fill("longer"), "width"),
        (lambda x: np.insert(x, 0, "longer"), "width"),
        (lambda x: x == b"ab", "bytes with str"),
        (lambda x: x.astype("U1") == "a", "@rp.kernel"),
    ):
        with refused(phrase):
            run(rp.function(function), WORDS)


@pytest.mark.parametrize("dtype", [str, object])
def test_strings_are_sorted_and_looked_up(run, dtype):
    def function(x):
        found = np.isin(x, ["ab", "é"]), np.isin(x, []), np.isin("z", x)
        sizes = np.setdiff1d(x, ("ab",)).size, np.union1d(["z"], x).size
        ordered = np.sort(x)
        return found, sizes, ordered == "ab", np.searchsorted(ordered, "b"), x.argsort(stable=True)

    check(run, function, np.array(["é", "ab", "z", "", "ab", "B"], dtype))


@pytest.mark.parametrize(
    "function",
    [
        np.argmax,
        np.nonzero,
        lambda x: np.pad(x, 1),
        lambda x: np.concatenate([x, [1]]),
        lambda x: np.isin(x, [b"ab"]),
        lambda x: np.array_equal(x, [b"ab", b"cde"]),
        lambda x: np.where(x == "ab", b"x", x) == "x",
    ],
)
def test_what_strings_cannot_do_names_a_way_out(run, function):
    with refused("@rp.kernel"):
        run(rp.function(function), WORDS)


def test_a_choice_between_strings(run):
    labels = run(rp.function(lambda x: np.where(x > 0, "up", "d")), np.array([1.0, -1.0]))
    assert labels.tolist() == [b"up", b"d"]


def test_objects_that_are_str_differ_from_those_that_are_bytes(run):
    function = rp.function(lambda x: (x == "ab", isinstance(x[0], str)))
    assert_same(run(function, WORDS.astype(object)), (np.array([True, False]), True))
    with refused("bytes with str"):
        run(function, WORDS.astype("S").astype(object))
