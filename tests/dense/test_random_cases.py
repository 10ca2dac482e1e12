"""Each dense op against its NumPy kernel, over seeded shapes, attrs and processors."""

import pytest

from repertory.executors.native import replacing
from repertory.executors.native.dense import cells, forms
from repertory.executors.native.target import find_target
from tests.dense.random_cases import Case
from tests.native.compiling import on_each_cpu

on_each_kind = pytest.mark.parametrize(
    "kind",
    [
        "product",
        "convolution",
        "transposed_convolution",
        "filter_gradient",
        "pool",
        "pool_gradient",
    ],
)


@pytest.fixture(params=["real caches", "tiny caches"])
def caches(request, monkeypatch):
    """With tiny caches, small cases are blocked, packed, streamed and split as large ones are."""
    if request.param == "tiny caches":
        for module in (cells, forms):
            monkeypatch.setattr(module, "L1_BYTES", 256)
            monkeypatch.setattr(module, "L2_BYTES", 1024)
        for module, name, value in [
            (cells, "_PANEL_BYTES", 1024),
            (cells, "_LONGEST_SUM", 16),
            (cells, "_LEAST_CELL_COST", 10),
            (cells, "_MOST_CELL_COST", 300),
            (forms, "_FAR_BYTES", 32),
            (forms, "_PART_COST", 200),
            (forms, "_READS_PER_PARTIAL", 2),
            (forms, "_WORTH_PACKING", 2),
        ]:
            monkeypatch.setattr(module, name, value)
    return 1000 * (request.param == "tiny caches")


def check_seeds(kind, seeds, cpu=None):
    for seed in seeds:
        try:
            getattr(Case(seed, cpu), kind)()
        except AssertionError as error:
            raise AssertionError(f"{kind} differs with seed {seed}") from error


@on_each_kind
@on_each_cpu
def test_matches_numpy(kind, cpu, caches):
    check_seeds(kind, range(caches, caches + 12), cpu)


@pytest.mark.slow
@on_each_kind
def test_matches_numpy_on_more_seeds(kind, caches):
    check_seeds(kind, range(caches + 100, caches + 160))


@pytest.mark.slow
@on_each_kind
def test_matches_numpy_with_the_registers_of_neon_and_many_threads(kind, caches, monkeypatch):
    narrow = find_target()._replace(vector_bytes=16, registers=32)
    monkeypatch.setattr(replacing, "find_target", lambda cpu: narrow)
    monkeypatch.setattr(replacing, "thread_count", lambda: 5)
    check_seeds(kind, range(caches + 200, caches + 215))
