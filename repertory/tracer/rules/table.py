"""The NumPy functions that can be traced, and how a call reaches its rule.

A rule has its function's signature, less what it does not support. It is mostly written in NumPy
itself, on traced arrays. It may ignore `out`, and need not mind whether its result is a view.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy

from repertory.errors import Error, InvalidArgumentError, UnimplementedError
from repertory.graph import trees
from repertory.graph.tensors import STRING
from repertory.tracer.array import (
    TracedArray,
    cast,
    fresh,
    is_traced,
    traced,
    with_sizes,
    wrap,
)
from repertory.tracer.given_dtypes import check_no_width_limit
from repertory.tracer.trace import active_trace, refuse

np: Any = numpy
"""NumPy without its annotations, which know nothing of traced arrays."""

Like: TypeAlias = Any  # A traced array, or anything that NumPy makes an array of.
Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    name: str
    apply: Callable[..., Any]
    out_position: int | None
    keeps_aliases: bool


RULES: dict[Callable[..., Any], Rule] = {}
OPEN_SIZE_RULES: dict[Callable[..., Any], Rule] = {}
"""These come first for an array whose size depends on values."""
NAMES: set[str] = set()
"""Of all that have a rule, in any version of NumPy."""
UFUNC_METHODS: dict[str, Callable[..., Any]] = {}


def rule(names: str, *, keeps_aliases: bool = False) -> Callable[[Function], Function]:
    """Register a rule for these functions of NumPy's, where this version of it has them.

    With `keeps_aliases` the result is passed on as it is. Otherwise it becomes a new array.
    """

    def decorate(apply: Function) -> Function:
        positional = apply.__code__.co_varnames[: apply.__code__.co_argcount]
        out_position = positional.index("out") if "out" in positional else None
        NAMES.update(names.split())
        for name in names.split():
            package, _, member = name.rpartition(".")
            if function := getattr(
                operator.attrgetter(package)(np) if package else np, member, None
            ):
                RULES[function] = Rule(name, apply, out_position, keeps_aliases)
        return apply

    return decorate


def unsupported(what: str, way_out: str = "") -> Error:
    way_out = f"{way_out}, or move" if way_out else "Move"
    return refuse(
        f"{what} cannot be traced. {way_out} this code into an @rp.kernel", UnimplementedError
    )


def call_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if (found := RULES.get(function)) is None:
        return _call_on_known_values(function, args, kwargs)
    if kwargs.get("device", "") in (None, "cpu"):  # NumPy has no other, and passes this on itself.
        kwargs = {name: value for name, value in kwargs.items() if name != "device"}
    if function in OPEN_SIZE_RULES and any(is_traced(x) and not x.is_static for x in args):
        found = OPEN_SIZE_RULES[function]
    try:
        result = found.apply(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(found.apply).bind(*args, **kwargs)
        except TypeError as misfit:
            return _call_on_known_values(
                function, args, kwargs, f" with these arguments ({misfit})"
            )
        raise
    except (InvalidArgumentError, UnimplementedError) as error:
        leaves = trees.flatten(list(args))[0]
        has_strings = any(is_traced(x) and x.as_value().dtype == STRING for x in leaves)
        if not has_strings or active_trace().attempt.refusal:
            raise
        raise unsupported(f"this np.{found.name} of strings") from error
    out = kwargs.get("out")
    if found.out_position is not None and found.out_position < len(args):
        out = args[found.out_position]
    if out is not None:
        return write_out(out, result, "same_kind", may_broadcast=False)
    return result if found.keeps_aliases else trees.map_leaves(renewed, result)


def renewed(result: Any) -> Any:
    if not is_traced(result):
        return result
    return wrap(result.as_value()) if result.is_scalar else fresh(result)


def _call_on_known_values(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], detail: str = ""
) -> Any:
    """NumPy can do the work itself if no value is still to come."""
    name = f"{getattr(function, '__module__', None) or 'the ufunc'}.{function.__name__}"
    trace, leaves = active_trace(), trees.flatten((args, kwargs))[0]
    values = [leaf.as_value() for leaf in leaves if is_traced(leaf)]
    unknown = [trace.scalars_behind(value) for value in values if value.constant is None]
    if unknown:
        if None not in unknown:
            trace.attempt.needed_values.update(*filter(None, unknown))
        raise unsupported(name.replace("numpy.", "np.").replace("ufunc.", "ufunc ") + detail)
    args, kwargs = trees.map_leaves(
        lambda leaf: leaf.known("") if is_traced(leaf) else leaf, (args, kwargs)
    )
    return function(*args, **kwargs)


def call_ufunc(ufunc: Any, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if (result := UFUNC_METHODS[method](ufunc, *inputs, **options)) is not NotImplemented:
        return result
    if method != "__call__":
        raise unsupported(f"np.{ufunc.__name__}.{method}")
    return _call_on_known_values(ufunc, inputs, options)


def writable(target: Any) -> TracedArray:
    if not is_traced(target):
        raise refuse(
            "a traced value cannot be written into a plain array. Write total = total + x in "
            "place of total += x, make the array with np.zeros(shape, like=x), or keep state in an "
            "rp.Variable"
        )
    if target.is_scalar:
        raise TypeError(f"a {target.dtype} scalar cannot be written to")
    target.check_writable()
    if target.dtype.kind == "O":
        check_no_width_limit()
    return target  # type: ignore[no-any-return]


def write_out(
    out: Any, result: Like, casting: str, where: Like = True, *, may_broadcast: bool = True
) -> TracedArray:
    target, result = writable(out), traced(result)
    if not np.can_cast(result.dtype, target.dtype, casting):
        raise TypeError(
            f"Cannot cast output from {result.dtype!r} to {target.dtype!r} with casting rule "
            f"{casting!r}"
        )
    result = cast(result, target.dtype)
    if where is not True:
        result = np.where(where, result, target)
    if result.sizes != target.sizes:
        if not may_broadcast:
            raise ValueError(f"out has shape {target.shape}, but the result has {result.shape}")
        result = np.broadcast_to(result, target.shape)
    target.write(result.as_value())
    return target


def broadcast_sizes(*shapes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Like `np.broadcast_shapes`, where a size may be None."""
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    ndim = max(map(len, shapes))
    known = np.broadcast_shapes(*([1 if n is None else n for n in shape] for shape in shapes))
    columns = zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(None if n == 1 and None in c else n for n, c in zip(known, columns, strict=True))


def spread_over(mask: Like, x: TracedArray) -> Any:
    """`mask`, in the shape of `x`."""
    if x.is_static:
        return np.broadcast_to(traced(mask), x.shape)
    return np.ones_like(x, bool) & mask


def one_axis(axis: Any, ndim: int) -> int:
    return int(np.lib.array_utils.normalize_axis_index(operator.index(axis), ndim))


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """None means them all."""
    if axis is None:
        return tuple(range(ndim))
    return tuple(np.lib.array_utils.normalize_axis_tuple(axis, ndim))


def reduction_axes(x: TracedArray, axis: Any) -> tuple[int, ...]:
    """NumPy lets a 0-d array be reduced along axis 0 or -1."""
    return () if not x.ndim and type(axis) is int and axis in (0, -1) else axes_of(axis, x.ndim)


def count_of(x: TracedArray, axis: Any) -> Any:
    """How many elements go into each result: an int, unless that depends on values."""
    axes = reduction_axes(x, axis)
    if all(x.sizes[i] is not None for i in axes):
        return math.prod(x.sizes[i] for i in axes)
    sizes = op_with_sizes((x.ndim,), "Shape", x, out_type=np.int64)
    return TracedArray(np.prod(sizes[list(axes)]).as_value(), is_weak=True)


def integers(value: Any) -> tuple[int, ...]:
    """Read a shape or the like, which may be a single number."""
    return tuple(map(operator.index, value)) if np.iterable(value) else (operator.index(value),)


def vector(numbers: Sequence[Any]) -> Any:
    return np.array(numbers, np.int64)


def op_with_sizes(sizes: Sequence[int | None], name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """`op`, for inputs whose sizes may depend on values."""
    from_graph = active_trace().add(
        name, *(x.as_value() if is_traced(x) else x for x in inputs), **attrs
    )
    return with_sizes(wrap(from_graph), sizes)


def require(array: TracedArray, condition: Like, message: str) -> TracedArray:
    """`array`, or an error when it runs unless the condition holds everywhere."""
    checked: TracedArray = op_with_sizes(
        array.sizes, "_Require", array, traced(condition), message=message
    )
    return checked


def inexact(value: Like) -> TracedArray:
    """Integers and booleans become float64."""
    array = traced(value)
    return array if array.dtype.kind in "fc" else cast(array, np.float64)


def promoted(*values: Like) -> list[TracedArray]:
    """Cast to a common dtype. Python numbers are weak."""
    # `np.result_type` would read a string as the name of a dtype.
    values = tuple(traced(np.asarray(x)) if type(x) in (str, bytes) else x for x in values)
    dtype = result_type(*values)
    return [cast(value, dtype) for value in values]


@rule("result_type")
def result_type(*values: Any) -> Any:
    def sample(value: Any) -> Any:
        if type(value) in (list, tuple):
            return traced(value).dtype
        if not is_traced(value):
            return value
        return value.__class__() if value.is_weak else value.dtype

    return np.result_type(*map(sample, values))
