import itertools

import pytest

from repertory.device_names import DeviceName, canonicalize, parse, parse_full
from repertory.errors import InvalidArgumentError

P = "/job:foo/replica:10/task:0"
BASE = f"{P}/device:CPU:0"

NAMES = [
    (["/job:foo/task:0/replica:10/cpu:1"], f"{P}/device:CPU:1", f"{P}/device:CPU:1"),
    (
        ["/cpu:1", "/CPU:1", "/device:CPU:1", "/device:CPU:01", "CPU:1"],
        "/device:CPU:1",
        f"{P}/device:CPU:1",
    ),
    (["cpu:1", "/device:cpu:1"], "/device:cpu:1", f"{P}/device:cpu:1"),
    (["/gpu:*", "/device:GPU", "/device:GPU:*"], "/device:GPU:*", f"{P}/device:GPU:0"),
    (
        ["/gpu:5/job:*/replica:4"],
        "/replica:4/device:GPU:5",
        "/job:foo/replica:4/task:0/device:GPU:5",
    ),
    (["/job:foo_bar"], "/job:foo_bar", "/job:foo_bar/replica:10/task:0/device:CPU:0"),
    (
        ["/task:1/task:2/device:myspecialdevice:13"],
        "/task:2/device:myspecialdevice:13",
        "/job:foo/replica:10/task:2/device:myspecialdevice:13",
    ),
    (["", "/", "/job:*"], "", BASE),
]
INVALID = (
    "foobar CPU:* cpu:abc /job:123 /job:my-job /job:a/ /replica:-1 /replica/cpu:1 /cpu /gpu: "
    "/device:GPU: /tpu:0 /Cpu:0 /gpu:3/extra /task:\u0661"
)


@pytest.mark.parametrize(("spellings", "printed", "canonical"), NAMES)
def test_names_print_and_canonicalise(spellings, printed, canonical):
    for spelling in spellings:
        assert str(parse(spelling)) == printed
        assert canonicalize(spelling, BASE) == canonical


def test_malformed_names_are_refused():
    for name in [*INVALID.split(), "/cpu:0\n"]:
        with pytest.raises(InvalidArgumentError, match="Could not parse"):
            canonicalize(name, BASE)
    with pytest.raises(InvalidArgumentError, match="Could not parse"):
        parse_full("CPU:1")


def test_the_base_must_be_whole():
    with pytest.raises(InvalidArgumentError, match="should be fully specified"):
        canonicalize("/cpu:0", "/device:CPU:0")
    with pytest.raises(InvalidArgumentError, match="Could not parse basename"):
        canonicalize("/cpu:0", "foobar")


def test_every_subset_of_components_round_trips():
    parts = ["/job:foo", "/replica:1", "/task:2", "/device:GPU:3"]
    for chosen in itertools.product([False, True], repeat=4):
        name = "".join(itertools.compress(parts, chosen))
        assert str(parse(name)) == name
    assert str(DeviceName(id=3)) == ""


def test_merging():
    assert str(parse("/job:foo").merge(parse("/task:7"))) == "/job:foo/task:7"
    first, second = parse("/gpu:1"), parse("/gpu:2")
    with pytest.raises(InvalidArgumentError, match="incompatible ids"):
        first.merge(second)
    assert str(first.merge(second, "soften")) == "/device:GPU:*"
    assert str(first.merge(parse("/cpu:1"), "soften")) == ""
    assert str(first.merge(second, "override")) == "/device:GPU:2"
    assert str(first.fill(parse("/job:a/gpu:2"))) == "/job:a/device:GPU:1"
    with pytest.raises(InvalidArgumentError, match="incompatible jobs"):
        parse("/job:a").merge(parse("/job:b"), "soften")


def test_matching_and_splitting():
    name = parse(BASE)
    assert parse("/job:foo/cpu:*").matches(name)
    assert not parse("/job:foo/task:0").matches(parse("/job:foo"))
    assert name.shares_address_space(parse(f"{P}/gpu:1"))
    assert not parse("/job:foo").shares_address_space(parse("/job:foo"))
    assert name.split() == (P, "CPU:0")
    with pytest.raises(InvalidArgumentError, match="needs a type and an id"):
        parse(P).split()
