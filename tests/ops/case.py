"""One test of an op, and the ways to turn it into a graph and to judge what comes out."""

import functools
import importlib
import pathlib
import zlib
from typing import Any, NamedTuple

import numpy as np

import repertory.formats  # noqa: F401 (it registers two ops)
from repertory.graph.builder import Builder, find_op
from repertory.graph.library import FunctionLibrary
from repertory.graph.linking import link
from repertory.graph.passes import specialize
from repertory.graph.tensors import TensorSpec, as_tensor, spec_of

FAMILIES = sorted(
    p.stem.removeprefix("cases_") for p in pathlib.Path(__file__).parent.glob("cases_*.py")
)
VARIANTS = "variants"
REFUSED = "refused"
_TOLERANCES = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-11}


class Case(NamedTuple):
    """`op_name` names an op, or is a function `(ops, *inputs)` that uses several.

    `inputs` has an array, or a list of arrays, for each input of the op. `gradient` is whether to
    check against finite differences, or else which entries of `inputs` to vary. `expected` (an
    array, a list of them, or `REFUSED`) takes the place of TensorFlow's answer.
    """

    op_name: Any
    inputs: Any
    attrs: Any = {}
    rtol: float | None = None
    atol: float | None = None
    gradient: Any = True
    tensorflow: bool = True
    expected: Any = None

    @property
    def name(self):
        return self.op_name if isinstance(self.op_name, str) else self.op_name.__name__

    @property
    def asks_tensorflow(self):
        return self.tensorflow and self.expected is None

    @property
    def groups(self):
        """The arrays of each input."""
        return [
            [as_tensor(item) for item in (entry if listed else [entry])]
            for entry, listed in zip(self.inputs, self._listed(), strict=True)
        ]

    @property
    def arrays(self):
        return [array for group in self.groups for array in group]

    def regroup(self, flat):
        """Arrange one item for each of `arrays` as `inputs` is arranged."""
        items = iter(flat)
        return [
            [next(items) for _ in entry] if listed else next(items)
            for entry, listed in zip(self.inputs, self._listed(), strict=True)
        ]

    def apply(self, ops, flat):
        """Run the case with this provider of ops, and return a flat list of results."""
        if isinstance(self.op_name, str):
            return flatten(getattr(ops, self.op_name)(*self.regroup(flat), **self.attrs))
        return flatten(self.op_name(ops, *self.regroup(flat), **self.attrs))

    def static_mask(self):
        """Which of `arrays` must be constants for shapes to be known."""
        if not isinstance(self.op_name, str):
            return [array.dtype.kind == "i" and array.size <= 8 for array in self.arrays]
        definition = find_op(self.op_name)
        pairs = zip(definition.signature.inputs, self.groups, strict=True)
        return [arg.name in definition.kind.static for arg, group in pairs for _ in group]

    def _listed(self):
        if isinstance(self.op_name, str):
            return [arg.is_list for arg in find_op(self.op_name).signature.inputs]
        return [isinstance(entry, list) for entry in self.inputs]

    def __str__(self):
        def show(array):
            return f"{spec_of(array)}{array.tolist() if array.size <= 6 else ''}"

        return f"{self.name}({', '.join(map(show, self.arrays))}) {self.attrs or ''}"


def flatten(nested):
    if isinstance(nested, list | tuple):
        return [leaf for item in nested for leaf in flatten(item)]
    return [] if nested is None else [nested]


@functools.cache
def cases_of(family):
    rng = np.random.default_rng(zlib.crc32(family.encode()))
    with np.errstate(all="ignore"):
        module = family if family == VARIANTS else f"cases_{family}"
        return list(importlib.import_module(f"tests.ops.{module}").cases(rng))


@functools.cache
def cases_by_op():
    """`{"family/Op": [(index in the family, case), ...]}`, to parametrise tests by."""
    grouped = {}
    for family in FAMILIES:
        for index, case in enumerate(cases_of(family)):
            grouped.setdefault(f"{family}/{case.name}", []).append((index, case))
    return grouped


class BuilderOps:
    """Like `ops`, but an op needs no input that is already in the graph."""

    def __init__(self, builder):
        self._builder = builder

    def __getattr__(self, name):
        return functools.partial(self._builder.add, name)


def add_arguments(builder, arrays, *, known, constant=None):
    """An argument for each array. Where `constant` says so, a constant is used in its place."""
    values = []
    for array, is_constant in zip(arrays, constant or [False] * len(arrays), strict=True):
        argument = builder.argument("x", spec_of(array) if known else TensorSpec(array.dtype))
        values.append(builder.constant(array) if is_constant else argument)
    return values


def build(case, *, known=False, constant=None):
    """The case as a graph of the very ops that it names, and the arguments for that graph."""
    builder = Builder(fold=False, ordered=True)
    arrays = case.arrays
    values = add_arguments(builder, arrays, known=known, constant=constant)
    return builder.finish(case.name, case.apply(BuilderOps(builder), values)), arrays


def build_specialized(case, constant=None):
    """The graph that an executor compiles once the case's shapes are hot, and its arguments."""
    graph, arrays = build(case)
    pairs = zip(arrays, case.static_mask() if constant is None else constant, strict=True)
    constants = [array if is_constant else None for array, is_constant in pairs]
    specs = [spec_of(array) for array in arrays]
    return specialize(link(graph, FunctionLibrary()), specs, constants, lower=True), arrays


def assert_close(case, actual, expected):
    """Compare lists of arrays: dtypes and shapes exactly, and floats within the tolerance."""
    assert len(actual) == len(expected), f"{len(actual)} results, not {len(expected)}: {case}"
    for got, wanted in zip(map(np.asarray, actual), map(as_tensor, expected), strict=True):
        assert spec_of(got) == spec_of(wanted), f"{spec_of(got)}, not {spec_of(wanted)}: {case}"
        if np.array_equal(got, wanted):
            continue
        if got.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, wanted, err_msg=str(case))
            continue
        default = _TOLERANCES[got.real.dtype.name]
        rtol = default if case.rtol is None else case.rtol
        atol = default if case.atol is None else case.atol
        with np.errstate(all="ignore"):
            if not np.allclose(got, wanted, rtol, atol, equal_nan=True):
                np.testing.assert_allclose(got, wanted, rtol, atol, err_msg=str(case))
