"""The table in docs/tracing.md. `python -m tests.tracer.test_supported` writes it."""

import pathlib

import numpy as np

from repertory.kernels.numpy_calls import NUMPY_FUNCTIONS
from repertory.tracer.rules import borrowed, indexing, methods, reductions, table, ufuncs

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "tracing.md"
START, END = "<!-- generated: start -->\n", "<!-- generated: end -->\n"


def _under(prefix, names):
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def generated():
    smooth, without = table.NAMES, NUMPY_FUNCTIONS.keys() - table.NAMES
    without = {name for name in without if not name.endswith((".reduce", ".accumulate"))}
    no_gradient = [f for f in ufuncs.numpy_ufuncs() if not ufuncs.has_gradient(f)]
    combining = [f.__name__ for f in reductions.ACCUMULATORS]
    rows = {
        "`np`": [name for name in smooth if "." not in name] + ["c_", "r_"],
        "Scalar types of `np`": _under("numpy.", borrowed.STAND_INS),
        "`np.linalg`": _under("linalg.", smooth),
        "`np.fft`": _under("fft.", smooth),
        "`np.lib.stride_tricks`": _under("lib.stride_tricks.", smooth),
        "`np`, with no gradient": without,
        "Ufuncs with no gradient": [f.__name__ for f in no_gradient],
        "`ufunc.reduce`, `ufunc.accumulate`": combining,
        "`ufunc.at`": [f.__name__ for f in indexing.SCATTERS],
        "Array methods": [name for name in methods.METHODS if hasattr(np.ndarray, name)],
        "Array attributes": [*methods.PROPERTIES, "dtype", "ndim", "shape", "size"],
        "Python": _under("builtins.", borrowed.STAND_INS),
        "`math`": _under("math.", borrowed.STAND_INS),
        "`scipy.special`": [*ufuncs.SCIPY_WAYS, *_under("scipy.special.", borrowed.STAND_INS)],
        "`scipy.stats`": _under("scipy.stats.", borrowed.STAND_INS),
    }
    lines = [
        f"| {title} | {', '.join(f'`{n}`' for n in sorted(names))} |\n"
        for title, names in rows.items()
    ]
    return "".join(["| Where | What |\n", "|---|---|\n", *lines])


def current_page():
    before, rest = PAGE.read_text().split(START)
    return before + START + generated() + END + rest.split(END)[1]


def test_the_table_of_what_is_supported_is_current():
    assert PAGE.read_text() == current_page(), "Run python -m tests.tracer.test_supported"


if __name__ == "__main__":
    PAGE.write_text(current_page())
