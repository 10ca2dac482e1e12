"""Functions that NumPy itself runs, as one node with no gradient.

NumPy also says what their results are like, when it is given made-up arrays.
"""

from __future__ import annotations

import contextlib
from typing import Any, TypeAlias

from repertory.graph import trees
from repertory.graph.attrs import normalize_attr
from repertory.graph.tensors import STRING, as_dtype
from repertory.kernels.numpy_calls import (
    FOR_OPEN_SIZES,
    NUMPY_FUNCTIONS,
    SIZED_BY_VALUES,
    numpy_function,
)
from repertory.tracer.array import TracedArray, holds_traced, op, traced, with_sizes
from repertory.tracer.given_dtypes import mixes_bytes_and_text
from repertory.tracer.rules.table import (
    OPEN_SIZE_RULES,
    RULES,
    UFUNC_METHODS,
    Rule,
    np,
    unsupported,
)

_NEEDS_ITS_VALUE = (
    "bins",
    "range",
    "axis",
    "deg",
    "kth",
    "minlength",
    "shape",
    "dims",
    "count",
    "n",
    "reps",
)
_COMPARE_TWO = ("intersect1d", "isin", "searchsorted", "setdiff1d", "setxor1d", "union1d")
_OPERANDS = (0, 1, "a", "v", "ar1", "ar2", "element", "test_elements")
_SIZED_BY_THE_LONGER = ("polyadd", "polysub", "polyder")  # No small sample shows their size.
_SMALL = 16
_GENEROUS_SIZE = 200
_WORTH_SHRINKING = 2**14  # Elements.

_Results: TypeAlias = tuple[list[Any], trees.Structure, list[Any]]
"""Made-up results, their structure, and the real ones' shapes."""


def delegate(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Arrays, and lists that hold traced ones, are the node's inputs. The rest are its attrs."""
    if kwargs.get("out") is not None or kwargs.get("overwrite_input"):
        raise unsupported(f"np.{name} with out= or overwrite_input=", "Use its result")
    inputs: dict[int | str, TracedArray] = {}
    options: dict[int | str, Any] = {}
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    are_strings = _has_strings(name, args, kwargs)
    for place, given in arguments:
        if _is_input(name, place, given) or (are_strings and _is_operand(name, place)):
            is_empty_list = type(given) in (list, tuple) and not given
            inputs[place] = traced(np.empty(0, STRING) if is_empty_list else given)
        else:
            options[place] = normalize_attr(trees.map_leaves(_known, given))
    leaves, structure, shapes = _results(name, inputs, options)
    if name in ("linalg.eig", "linalg.eigvals"):  # Other values may give complex results.
        leaves = [leaf + 0j for leaf in leaves]
    results = op(
        "_NumPy",
        list(inputs.values()),
        function=name,
        places=tuple(inputs),
        options=tuple(options.items()),
        Tout=tuple(as_dtype(np.asarray(leaf).dtype) for leaf in leaves),
        shapes=tuple(shapes),
    )
    for result, shape, leaf in zip(results, shapes, leaves, strict=True):
        with_sizes(result, shape).is_scalar = not isinstance(leaf, np.ndarray)
    return trees.unflatten(structure, results)


def _has_strings(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """If so, every operand has to be a tensor: a graph's strings are bytes, and equal no str."""
    given: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    operands = [x for place, x in given if _is_operand(name, place)]
    if not any(map(_is_of_strings, operands)):
        return False
    is_mixed = any(traced(x).dtype != STRING and traced(x).sizes != (0,) for x in operands)
    if is_mixed or mixes_bytes_and_text(operands):
        raise unsupported(f"np.{name} of a mix of str, bytes and numbers", "Make them the same")
    return True


def _is_of_strings(x: Any) -> bool:
    return traced(x).dtype == STRING if holds_traced(x) else np.asarray(x).dtype.kind in "SU"


def _is_operand(name: str, place: int | str) -> bool:
    """Of the functions that compare the elements of two arrays."""
    return name in _COMPARE_TWO and place in _OPERANDS


def _is_input(name: str, place: int | str, given: Any) -> bool:
    if not (holds_traced(given) or isinstance(given, np.ndarray)):
        return False
    if place not in _NEEDS_ITS_VALUE and place not in NUMPY_FUNCTIONS[name]:
        return True
    is_bins = name.startswith("histogram") and place in ("bins", NUMPY_FUNCTIONS[name][0])
    return is_bins and type(given) not in (list, tuple) and given.ndim == 1


def _known(leaf: Any) -> Any:
    if type(leaf) is not TracedArray:
        return leaf
    return leaf.known("this argument decides the result's shape, so it cannot be traced")


def _results(name: str, inputs: dict[Any, TracedArray], options: Any) -> _Results:
    """Large sizes, and those that depend on values, are tried at two small ones."""
    if name.startswith("histogram") and str in map(type, options.values()):
        raise unsupported(f"np.{name} that chooses its bins", "Give their number")
    if not all(x.is_static for x in inputs.values()):
        return _for_open_sizes(name, inputs, options)
    if sum(x.size for x in inputs.values()) > _WORTH_SHRINKING and not name.startswith("poly"):
        large = sorted({size for x in inputs.values() for size in x.shape if size > _SMALL})
        smaller = {size: (n, 2 * n + 3) for n, size in enumerate(large, _SMALL + 1)}
        with contextlib.suppress(ValueError, IndexError, KeyError):  # The real sizes will tell.
            return _compare_runs(name, inputs, options, smaller)
    return _run_on_samples(name, inputs, options, {})


def _for_open_sizes(name: str, inputs: dict[Any, TracedArray], options: Any) -> _Results:
    """An open size may have to equal a known one, as a matrix's may have to be square."""
    with contextlib.suppress(ValueError, IndexError):
        leaves, structure, shapes = _compare_runs(name, inputs, options, {None: (5, 7)})
        if name in _SIZED_BY_THE_LONGER:
            return leaves, structure, [(None,)]
        # A result's size may be the lesser of two, or rounded up. A fit to one point would warn.
        for size in () if name == "polyfit" else (1, _SMALL + 1):
            with contextlib.suppress(ValueError, IndexError):
                others = _run_on_samples(name, inputs, options, {None: size})[2]
                shapes = [
                    tuple(a if a == b else None for a, b in zip(shape, other, strict=True))
                    for shape, other in zip(shapes, others, strict=True)
                ]
        return leaves, structure, shapes
    for size in [*{size for x in inputs.values() for size in x.sizes} - {None}, _GENEROUS_SIZE]:
        with contextlib.suppress(ValueError, IndexError):
            leaves, structure, shapes = _run_on_samples(name, inputs, options, {None: size})
            return leaves, structure, [(None,) * len(shape) for shape in shapes]
    raise unsupported(
        f"np.{name} with these arguments, one of whose sizes depends on values,",
        "Check them, keep the shape fixed with np.where",
    )


def _compare_runs(
    name: str, inputs: dict[Any, TracedArray], options: Any, stand_ins: dict[Any, tuple[int, int]]
) -> _Results:
    (leaves, structure, shapes), (_, _, others) = (
        _run_on_samples(name, inputs, options, {size: pair[i] for size, pair in stand_ins.items()})
        for i in range(2)
    )
    real: dict[Any, Any] = {pair: size for size, pair in stand_ins.items()}
    meant = real.get if None in stand_ins else real.__getitem__
    shapes = [
        tuple(a if a == b else meant((a, b)) for a, b in zip(shape, other, strict=True))
        for shape, other in zip(shapes, others, strict=True)
    ]
    return leaves, structure, shapes


def _run_on_samples(
    name: str, inputs: dict[Any, TracedArray], options: Any, sizes: dict[Any, int]
) -> _Results:
    given = options | {place: _sample(name, x, sizes) for place, x in inputs.items()}
    leaves, structure = trees.flatten(numpy_function(name)(given))
    shapes: list[Any] = [np.shape(leaf) for leaf in leaves]
    if name in SIZED_BY_VALUES:
        is_along = name in ("delete", "repeat")
        shapes = _sized_by_values(shapes, options.get("axis", options.get(2) if is_along else None))
    elif name == "linalg.lstsq" or (name == "polyfit" and len(shapes) > 2):
        shapes[1] = (None,)  # There are no residuals if the rank is too low.
    return leaves, structure, shapes


def _sample(name: str, x: TracedArray, sizes: dict[Any, int]) -> Any:
    """Integers may be indices, and floats may be probabilities or have to increase."""
    shape = tuple(sizes.get(size, size) for size in x.sizes)
    if (constant := x.as_value().constant) is not None and shape == x.sizes:
        return constant
    if x.dtype == STRING:
        return np.full(shape, b"", STRING)
    if x.dtype.kind not in "fc" and not name.startswith(("poly", "linalg")):
        return np.zeros(shape, x.dtype)
    ramp = np.linspace(0.25, 0.75, np.prod(shape, dtype=int)).reshape(shape)
    return (ramp if x.dtype.kind in "fc" else ramp * 100).astype(x.dtype)


def _sized_by_values(shapes: list[Any], axis: Any) -> list[Any]:
    """Further results are vectors, or else have the input's shape."""
    first, *others = shapes
    along = (axis or 0) % len(first)
    first = tuple(None if position == along else size for position, size in enumerate(first))
    return [first, *[(None,) if len(shape) == 1 else shape for shape in others]]


def _register(name: str) -> None:
    def apply(*args: Any, **kwargs: Any) -> Any:
        if name == "unique" and len(args) > 4:
            args, kwargs = args[:4], {"axis": args[4], **kwargs}
        return delegate(name, *args, **kwargs)

    # Another rule takes its place where there is a way with a gradient, or more to do.
    rules = OPEN_SIZE_RULES if name in FOR_OPEN_SIZES else RULES
    rules.setdefault(numpy_function(name).function, Rule(name, apply, None, False))


def _reduceat(ufunc: Any, array: Any, indices: Any, axis: int = 0, **options: Any) -> Any:
    name = f"{ufunc.__name__}.reduceat"
    if options or name not in NUMPY_FUNCTIONS:
        return NotImplemented
    return delegate(name, array, indices, axis)


UFUNC_METHODS["reduceat"] = _reduceat
for _name in NUMPY_FUNCTIONS:
    if not _name.endswith((".reduce", ".accumulate")):  # `reductions` calls for those.
        _register(_name)
