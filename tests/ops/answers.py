"""TensorFlow's recorded answers, and checking a way of running a case against them."""

import functools
import lzma
import pathlib
import zlib
from typing import Any, NamedTuple

import msgpack
import numpy as np

from repertory import errors
from repertory.graph.tensors import STRING, as_tensor, spec_of, string_array
from tests.ops.case import REFUSED, assert_close, cases_of, flatten

RECORDINGS = pathlib.Path(__file__).parent / "recordings"
SAMPLE_SIZE = 32
REFUSALS = (
    errors.InvalidArgumentError,
    errors.FailedPreconditionError,
    errors.NotFoundError,
    errors.OutOfRangeError,
    errors.UnimplementedError,
)


class Sample(NamedTuple):
    """Some elements of a result, spread evenly over it."""

    shape: tuple
    elements: Any


def sample_of(array, size):
    flat = array.reshape(-1)
    if flat.size > size:
        flat = flat[np.arange(size) * (flat.size - 1) // (size - 1)]
    return Sample(array.shape, flat)


def fingerprint(family):
    """Changes when cases are added, removed or reshaped. Floats' last bits do not count."""
    parts = [(case.name, *map(str, map(spec_of, case.arrays))) for case in cases_of(family)]
    return zlib.crc32(repr(parts).encode())


def save(family, answers, folder, size):
    """An answer is a list of arrays, the text of a refusal, or None if nobody asked."""

    def pack(array):
        shape, elements = sample_of(array, size)
        content = elements.tolist() if array.dtype == STRING else elements.tobytes()
        return [array.dtype.name, shape, content]

    entries = [list(map(pack, a)) if isinstance(a, list) else a for a in answers]
    content = msgpack.packb([fingerprint(family), entries])
    (folder / f"{family}.msgpack.xz").write_bytes(lzma.compress(content))


@functools.cache
def load(family, folder=RECORDINGS):
    def unpack(dtype, shape, content):
        elements = string_array(content) if dtype == "object" else np.frombuffer(content, dtype)
        return Sample(tuple(shape), elements)

    path = folder / f"{family}.msgpack.xz"
    advice = f"run `python -m tests.ops.record {family}`"
    assert path.exists(), f"There is no recording: {advice}"
    recorded, entries = msgpack.unpackb(lzma.decompress(path.read_bytes()))
    assert recorded == fingerprint(family), f"The cases have changed: {advice}"
    return [[unpack(*item) for item in e] if isinstance(e, list) else e for e in entries]


def answer_for(label, index, case, folder=RECORDINGS):
    """The samples to expect, the text of a refusal, or None. `label` is from `cases_by_op`."""
    if case.asks_tensorflow:
        return load(label.partition("/")[0], folder)[index]
    if case.expected is None or case.expected is REFUSED:
        return case.expected
    return [sample_of(as_tensor(a), np.size(a)) for a in flatten(case.expected)]


def check(case, answer, run):
    """Assert that `run(case)` gives this answer. Return its results, or None if it refused."""
    try:
        results = run(case)
    except errors.Error as error:
        if isinstance(answer, str) and isinstance(error, REFUSALS):
            return None
        raise AssertionError(f"{case} raised {error!r}") from error
    assert not isinstance(answer, str), f"{case} should be refused: {answer}"
    if answer is not None:
        shapes, wanted = [np.shape(result) for result in results], [s.shape for s in answer]
        assert shapes == wanted, f"shapes {shapes}, not {wanted}: {case}"
        pairs = zip(results, answer, strict=True)
        samples = [sample_of(np.asarray(result), sample.elements.size) for result, sample in pairs]
        assert_close(case, [s.elements for s in samples], [s.elements for s in answer])
    return results
