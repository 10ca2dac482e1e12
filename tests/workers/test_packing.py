"""The msgpack form of tensors, functions and libraries."""

import random
import weakref

import numpy as np
import pytest

from repertory import errors
from repertory.formats import packing
from repertory.formats.packing import Packer, TooSlow, Unpacker
from repertory.formats.packing_functions import pack_function, unpack_function
from repertory.formats.packing_libraries import Exporter, Importer
from repertory.graph.attrs import FunctionRef, Placeholder, attr_key
from repertory.graph.function_def import FunctionDef, node
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import BOOL, NUMERIC, ResourceHandle, Variant, as_tensor, frozen
from repertory.mailbox import wire
from repertory.mailbox.wire import ProtocolError
from tests import probes
from tests.workers.fuzzing import mutate

WEIGHTS = frozen(np.arange(50_000, dtype=np.float32))
TENSORS = [
    *[np.arange(6).reshape(2, 3).astype(dtype) for dtype in sorted(NUMERIC | {BOOL}, key=str)],
    np.float32(2),
    np.array(True),
    np.zeros((0, 3)),
    np.arange(12).reshape(3, 4).T[::-1],
    np.broadcast_to(np.float64(1), (200, 200)),
    np.arange(100_000.0)[::2],
    np.arange(200_001, dtype=np.int16),
    as_tensor(b"one\0"),
    as_tensor([[b"", b"\xff"], [b"x" * 100_000, b"y"]]),
    np.empty((2, 0), object),
]
VALUES = [
    (None, True, 1, 1.0, -0.0, float("inf"), 2**64 - 1, 2**64, -(2**63) - 1, "é\udcff", b"\xff"),
    ((), ((),), np.dtype("f2"), np.dtype(object), Placeholder("T"), WEIGHTS),
    FunctionRef("F", {"g": FunctionRef("G", {"T": np.int32, "c": np.ones(2)})}),
]


def carry(packed, packer):
    """What the other side gets: the packed form, and the body."""
    bulk = wire.Bulk.of((packed,), packer.body)
    memory = np.zeros(bulk.size, np.uint8)
    bulk.copy_range(memory, 0, bulk.size)
    (packed,) = wire.unpack_envelope(memory[bulk.body_size :].data)
    return packed, memory[: bulk.body_size] if bulk.body_size else None


@pytest.mark.parametrize("is_owner", [False, True])
def test_tensors_of_every_dtype_and_layout_cross(is_owner):
    packer = Packer()
    packed, body = carry(packer.tensors([*TENSORS, ResourceHandle("v")]), packer)
    *arrays, handle = Unpacker(body, is_owner).tensors(packed)
    assert handle.key == "v"
    for got, sent in zip(arrays, TENSORS, strict=True):
        assert type(got) is np.ndarray and got.flags.aligned
        np.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable == is_owner or got.dtype == object


def test_a_small_result_does_not_keep_a_large_body_alive():
    packer = Packer()
    packed, body = carry(packer.tensors([np.ones(40_000), np.ones(1 << 20)]), packer)
    little, most = Unpacker(body, is_owner=True).tensors(packed)
    assert not np.shares_memory(little, body) and np.shares_memory(most, body)


@pytest.mark.parametrize("value", VALUES)
def test_values_cross_exactly(value):
    packer = Packer()
    packed, body = carry(packer.value(value), packer)
    assert attr_key(Unpacker(body).value(packed)) == attr_key(value)


def test_functions_cross_exactly():
    for function in probes.library():
        packer = Packer()
        packed, body = carry(pack_function(packer, function), packer)
        assert unpack_function(Unpacker(body), packed) == function


@pytest.mark.parametrize(
    "tensors",
    [[np.ones(4)] * 1000, [np.ones(1 << 19)[::2]], [as_tensor([b"a"] * 10_000)]],
    ids=["many", "strided", "strings"],
)
def test_slow_packing_is_kept_off_the_loop(tensors):
    with pytest.raises(TooSlow):
        Packer(is_patient=False).tensors(tensors)


def test_what_cannot_cross_is_refused_by_the_sender():
    class Homebody(Variant):
        pass

    with pytest.raises(errors.UnimplementedError, match="Homebody"):
        Packer().tensor(Homebody())
    with pytest.raises(errors.UnimplementedError, match="function"):
        Packer().value(lambda: None)
    with pytest.raises(errors.ResourceExhaustedError, match="limit is"):
        Packer().tensor(np.broadcast_to(0.0, (1 << 40,)))


def test_nesting_is_limited_alike_at_both_ends():
    value = ()
    for _ in range(packing.MAX_DEPTH):
        value = (value,)
    packer = Packer()
    packed, _ = carry(packer.value(value), packer)
    assert Unpacker(None).value(packed) == value
    with pytest.raises(errors.ResourceExhaustedError, match="nested over 100"):
        packer.value((value,))
    with pytest.raises(ProtocolError, match="nested over 100"):
        Unpacker(None).value((0, packed))


@pytest.mark.parametrize(
    "tensors",
    [
        [(10, (2,), bytes(4))],
        [(10, (2,), bytes(12))],
        [(10, (-1,), bytes(4))],
        [(10, (2**40,), None)],
        [(10, (2,), -8)],
        [(10, (2,), 60)],
        [(10, (2,), 1)],
        [(10, (16,), 0)] * 2,
        [(32, (2**30,), (b"", b""))],
        [(32, (1,), (np.int64(-1).tobytes(), b""))],
        [(33, (1,), bytes(8))],
        [(34, "os.system", None)],
    ],
)
def test_tensors_that_lie_are_refused(tensors):
    with pytest.raises(ProtocolError):
        Unpacker(np.zeros(64, np.uint8), is_owner=True).tensors(tensors)


def weighted(name, weights=WEIGHTS):
    constant = node("w", "Const", value=weights, dtype=np.float32)
    return FunctionDef(name, "-> y: float", [constant], {"y": "w:output"})


class Mirror:
    def __init__(self):
        self.exporter, self.importer = Exporter(), Importer()

    def export(self, user, library, *names):
        """Return the peer's copy, and how many bytes crossed."""
        packer = Packer()
        needed = library.reachable(names)
        update, body = self.exporter.export(
            user, library, needed, packer, lambda update: carry(update, packer)
        )
        return self.importer.apply(update, body), wire.Bulk.of(update, packer.body).size

    def release(self, user, library):
        if (update := self.exporter.release(user, library.token)) is not None:
            self.importer.apply(update, None)


def test_functions_and_constants_cross_once_and_go_when_unused():
    mirror, f = Mirror(), weighted("F")
    first, second = FunctionLibrary([f, weighted("G")]), FunctionLibrary([f])
    copy, size = mirror.export(0, first, "F")
    assert list(copy) == [f] and WEIGHTS.nbytes < size < WEIGHTS.nbytes + 500
    assert mirror.export(1, first, "G")[1] < 500
    other, size = mirror.export(2, second, "F")
    assert other["F"] is copy["F"] and size < 50
    constant = weakref.ref(copy["F"].nodes[0].attrs["value"])
    assert copy["G"].nodes[0].attrs["value"] is constant()
    del copy, other
    for user, library, left in [(0, first, 3), (1, first, 2), (2, second, 0)]:
        mirror.release(user, library)
        assert len(mirror.exporter) == len(mirror.importer) == left
    assert constant() is None and not mirror.importer.libraries


def test_edits_reach_the_peer():
    mirror, library = Mirror(), FunctionLibrary(map(weighted, "FGH"), {"F": "G"})
    copy, _ = mirror.export(0, library, "F", "H")
    assert len(copy) == 3 and copy.gradients == {"F": "G"}
    library.remove("H")
    library.replace(weighted("F", WEIGHTS[:2]))
    library.remove_gradient("F")
    assert mirror.export(0, library, "F")[0] is copy
    assert copy["F"] == library["F"] and "H" not in copy and not copy.gradients
    assert len(mirror.exporter) == len(mirror.importer) == 3


def test_a_failed_export_changes_nothing():
    class Stuck(Variant):
        pass

    mirror = Mirror()
    library = FunctionLibrary([weighted("F"), weighted("G").replace(attrs={"a": Stuck()})])
    with pytest.raises(errors.UnimplementedError):
        mirror.export(0, library, "G", "F")
    assert not len(mirror.exporter)
    assert mirror.export(0, library, "F")[0]["F"] == library["F"]


def test_fuzzed_tensors_and_libraries_raise_only_protocol_errors():
    rng, packer = random.Random(0), Packer()
    library = probes.library(weighted("F"))
    needed = library.reachable(["F", "RemoteTimesFour", "Endless"])
    update = Exporter().export(0, library, needed, packer, lambda update: update)
    samples = [update, packer.tensors(TENSORS[-9:]), packer.value(tuple(VALUES))]
    samples, body = carry(samples, packer)
    decoders = [
        lambda packed: Importer().apply(packed, body),
        lambda packed: Unpacker(body, is_owner=True).tensors(packed),
        lambda packed: Unpacker(body).value(packed),
    ]
    for sample, decode in zip(samples, decoders, strict=True):
        decode(sample)
        refusals = 0
        for _ in range(600):
            try:
                decode(mutate(sample, rng))
            except ProtocolError:
                refusals += 1
        assert 100 < refusals < 600


@pytest.mark.parametrize("name", sorted(Variant.kinds))
def test_every_variant_checks_its_parts(name):
    rng, packer = random.Random(0), Packer()
    parts = (None, 2, "a", (), (1, None), np.dtype("f4"), np.ones(2, "f4"), (np.ones(2, "f4"),))
    for _ in range(100):
        flat = tuple(rng.choices(parts, k=rng.randrange(5))) or rng.choice(parts)
        packed, _ = carry([(34, name, packer.value(flat))], packer)
        try:
            (variant,) = Unpacker(None).tensors(packed)
        except ProtocolError:
            continue
        assert isinstance(variant, Variant)
