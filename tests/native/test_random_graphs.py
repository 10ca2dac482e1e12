"""Native code against the interpreter, on seeded graphs."""

import numpy as np
import pytest

from repertory.executors import regions
from repertory.executors.native import (
    driver,
    entry,
    fusion,
    layouts,
    moves,
    nests,
    plan,
    programs,
    recycling,
    replacing,
    sequences,
    stages,
    storage,
    updates,
)
from repertory.executors.native.rules import arithmetic, layout
from tests.native.compiling import check, on_each_cpu
from tests.native.random_graphs import random_arguments, random_function

# These make small arrays take the paths of large ones: blocks, threads, partial sums and pauses.
AS_IF_LARGE = {
    driver: {"BRIEF": 0, "SLICE": 0, "_BETWEEN_CLOCK_READS": 0, "_WORTH_WAKING_THREADS": 1}
    | {"_WORTH_SHARING": 1, "_LONGEST_CHUNK": 1, "_WORTH_PAUSING": 20},
    **{module: {"NOT_WORTH_COPYING": 64} for module in (entry, layouts, programs)},
    **{module: {"WORTH_SAVING": 1} for module in (fusion, updates)},
    nests: {"_PART_ELEMENTS": 64},
    plan: {"_WORTH_KEEPING_ORDER": 1, "WORTH_JOINING": 1},
    layout: {"WORTH_JOINING": 1, "_MOST": 0},
    arithmetic: {"_LONG_ROW": 4, "_LONG_COLUMN": 4},
    moves: {"_WORTH_EXCHANGING": 1},
    regions: {"_SMALL_BYTES": 64, "_LARGE_BYTES": 1024},
    replacing: {"thread_count": lambda: 3},
    sequences: {"_LONG": 2},
    stages: {
        "_WORTH_CHAINING": 1,
        "_BLOCK_BYTES": 256,
        "_WORTH_PREFETCHING": 1,
        "_WORTH_STREAMING": 64,
        "_LEAST_OUTBOX_BYTES": 1,
    },
    recycling: {"WORTH_RECYCLING": 64},
    storage: {"_WORTH_LODGING": 1},
}


def check_seed(seed, cpu):
    rng = np.random.default_rng(seed)
    with pytest.MonkeyPatch.context() as patch:
        for module, settings in AS_IF_LARGE.items() if seed % 2 else ():
            for name, value in settings.items():
                patch.setattr(module, name, value)
        args = random_arguments(rng)
        check(random_function(rng), *args, cpu=cpu, whole=False)


@pytest.mark.parametrize("seed", range(24))
def test_some_graphs(seed):
    check_seed(seed, None)


@pytest.mark.slow
@on_each_cpu
@pytest.mark.parametrize("seed", range(100, 170))
def test_many_graphs(seed, cpu):
    check_seed(seed, cpu)
