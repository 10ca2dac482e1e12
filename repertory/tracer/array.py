"""What a traced function gets in place of an array or a float, and how rules make new ones."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from repertory.errors import UnimplementedError
from repertory.graph.tensors import STRING, Array, DType, TensorSpec, as_dtype, as_tensor
from repertory.graph.value import Value, ops
from repertory.tracer import advice
from repertory.tracer.aliasing import Aliased, View
from repertory.tracer.bytecode import answer_that_goes_on, is_in_a_call
from repertory.tracer.given_dtypes import (
    note_array,
    note_dtype,
    note_string_type,
    seen_dtype,
    string_type,
)
from repertory.tracer.operands import Operand, rules
from repertory.tracer.text_flow import is_only_shown
from repertory.tracer.trace import active_trace, current_trace, refuse
from repertory.tracer.user_code import is_library

PYTHON_NUMBERS = (bool, int, float, complex)
_PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}
_MAX_CHECKS = 5000  # A loop that only a raise can end would be traced for ever.


def _part(name: str) -> Any:
    return property(lambda z: z.__getattr__(name), lambda z, value: z.__getattr__(name).fill(value))


class TracedArray(Aliased, Operand):
    """`is_scalar` marks what NumPy would give as an immutable scalar, not as a 0-d array, and
    `is_weak` what would be a Python number, which takes the dtype of the array that it meets.
    `given_dtype` is the dtype that NumPy would show, where that is certain."""

    __slots__ = ("given_dtype", "is_scalar", "is_weak")

    def __init__(self, value: Value, *, is_scalar: bool = False, is_weak: bool = False) -> None:
        super().__init__(value)
        self.is_scalar = is_scalar or is_weak
        self.is_weak = is_weak
        self.given_dtype: DType | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Makes `isinstance` answer as it would for the real thing."""
        if self.is_weak:
            return _PYTHON_TYPES[self.dtype.kind]
        if not self.is_scalar:
            return np.ndarray
        return string_type() if self.dtype == STRING and _is_for_user() else self.dtype.type

    @property
    def dtype(self) -> DType:
        if self.is_weak:
            _only_for_rules()
        if self._trace.attempt.foreign_dtypes and self._trace.is_open and _is_for_user():
            return seen_dtype(self)
        return self._value.spec.dtype

    @property
    def sizes(self) -> tuple[Any, ...]:
        """The shape, with None for a size that depends on values."""
        sizes = self._value.spec.shape
        if sizes is None:
            raise _unknown_size()
        return sizes

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_weak:
            _only_for_rules()
        if None not in (sizes := self.sizes):
            return sizes
        if not _is_for_user():
            raise _unknown_size()
        return tuple([rules().table.count_of(self, axis) for axis in range(len(sizes))])

    @shape.setter
    def shape(self, shape: Any) -> None:
        raise refuse("a traced array's shape cannot be set. Write x = x.reshape(shape)")

    @property
    def is_static(self) -> bool:
        return self._value.spec.is_static

    @property
    def ndim(self) -> int:
        if self.is_weak:
            _only_for_rules()
        return len(self.sizes)

    @property
    def size(self) -> int:
        if self.is_weak:
            _only_for_rules()
        if not self.is_static and _is_for_user():
            return rules().table.count_of(self, None)  # type: ignore[no-any-return]
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return (seen_dtype(self) if self.dtype == STRING else self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.itemsize * rules().table.count_of(self, None)  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        return self._as_text(repr)

    def __str__(self) -> str:
        return self._as_text(str)

    def __format__(self, format_spec: str) -> str:
        return self._as_text(lambda value: format(value, format_spec))

    def _as_text(self, write: Callable[[Any], str]) -> str:
        is_live = self._trace.is_open and current_trace() is not None
        if is_live and (
            self.as_value().constant is not None or not is_only_shown(sys._getframe(2))
        ):
            return write(self.known(advice.USE_PRINT))
        return f"<traced {self._value.spec}>"

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if not self.ndim:
            raise TypeError("iteration over a 0-d array")
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return rules().indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        frame = sys._getframe(1)
        if "shuffle" in frame.f_code.co_names and is_in_a_call(frame):  # It would swap views.
            raise refuse("a traced array cannot be shuffled in place. Use rp.random.permutation")
        rules().indexing.set_item(self, key, value)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return rules().table.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return rules().table.call_function(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return rules().methods.attribute(self, name)

    real, imag = _part("real"), _part("imag")

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np

    def __copy__(self) -> Any:
        return self if self.is_scalar else TracedArray(self.as_value())

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def known(self, otherwise: str) -> Any:
        """The real thing, if it is known now or can be by tracing again for this call's scalars."""
        value = self.as_value()
        if (array := value.constant) is not None:
            return array.item() if self.is_weak else array[()] if self.is_scalar else array
        trace = active_trace()
        trace.attempt.needed_values |= trace.scalars_behind(value) or set()
        raise refuse(otherwise)

    def __bool__(self) -> bool:
        """A check whose failure only raises is left for the run to make."""
        frame = sys._getframe(1)
        may_check = self.as_value().constant is None and not is_library(frame.f_globals)
        if (
            may_check
            and set(self.sizes) <= {1}
            and (answer := answer_that_goes_on(frame, self._value.node.kind == "Equal")) is not None
        ):
            attempt = active_trace().attempt
            attempt.checks += 1
            if attempt.checks > _MAX_CHECKS:
                raise refuse(advice.USE_CONTROL_FLOW)
            holds = cast(self, bool).reshape(()) == answer
            op("Assert", holds, [as_tensor("the function's own check on this line")])
            return answer
        return bool(self.known(advice.USE_CONTROL_FLOW))

    def __contains__(self, item: Any) -> bool:
        return bool(np.any(self == item))

    def __float__(self) -> float:
        return float(self.known(advice.for_a_number(sys._getframe(1))))

    def __int__(self) -> int:
        return int(self.known(advice.for_a_number(sys._getframe(1))))

    def __complex__(self) -> complex:
        return complex(self.known(advice.USE_ARRAYS))

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None and not self.is_weak:
            return np.round(self, digits)
        return round(self.known(advice.USE_ARRAYS), digits)

    def __trunc__(self) -> int:
        return int(self)

    def __index__(self) -> int:
        if self.dtype.kind not in "iub" or self.ndim:
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self.known(advice.USE_AN_INDEX_ARRAY))

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.known(advice.USE_ARRAYS))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.array(self.known(advice.for_a_plain_array(sys._getframe(1))), dtype, copy=copy)
        if not (array.flags.writeable or self.memory.read_only):
            self.memory.read_only = "a plain array shares this one's memory. Write to a .copy()"
        return array


def _is_for_user() -> bool:
    return not is_library(sys._getframe(2).f_globals)


def _only_for_rules() -> None:
    """To the user's code, a Python number has none of an array's attributes."""
    if not is_library(sys._getframe(2).f_globals):
        raise AttributeError  # `__getattr__` comes next, and words it.


def _unknown_size() -> Exception:
    return refuse(advice.USE_A_FIXED_SIZE, UnimplementedError)


def is_traced(value: Any) -> bool:
    return type(value) is TracedArray


def is_open(value: Any) -> bool:
    """Whether it is traced, and has a value that not even tracing again could tell."""
    if type(value) is not TracedArray or value.as_value().constant is not None:
        return False
    return active_trace().scalars_behind(value.as_value()) is None


def is_weak(value: Any) -> bool:
    return value.is_weak if type(value) is TracedArray else type(value) in PYTHON_NUMBERS


def is_numeric(value: Any) -> bool:
    """Whether this leaf of a tree can be an edge of a graph."""
    return isinstance(value, (TracedArray, np.ndarray, np.number, np.bool_, *PYTHON_NUMBERS))


def holds_traced(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(holds_traced, value))
    return type(value) is TracedArray


def wrap(value: Value) -> TracedArray:
    """A new array, or a scalar if it has no axes."""
    return TracedArray(value, is_scalar=value.shape == ())


def unwrap(value: Any) -> Value:
    """The graph's value for a traced array, or for anything that NumPy makes an array of."""
    if type(value) is TracedArray:
        return value.as_value()
    if holds_traced(value):
        return rules().joining.stack(value).as_value()  # type: ignore[no-any-return]
    if type(value) is not np.ndarray or value.dtype.kind not in "biufc" or not value.dtype.isnative:
        given, value = value, plain(value)
        if type(given) is np.ndarray:
            note_array(given)
        elif value.dtype == STRING and type(given) in (list, tuple):
            note_string_type(np.array(given, object))
    return active_trace().constant(value)


def plain(value: Any) -> Array:
    """Like `np.asarray`, but it refuses what means more than its elements."""
    if not isinstance(value, np.ndarray | np.generic) and hasattr(value, "__array__"):
        if hasattr(value, "cell"):
            np.asarray(value)  # A Variable says how to use it.
        raise refuse(
            f"a {type(value).__name__} has its own rules, which tracing would lose. Convert it "
            "with np.asarray, or use it inside an @rp.kernel"
        )
    return as_tensor(value)


def traced(value: Any, dtype: Any = None) -> TracedArray:
    """Like `np.asarray`. The result is not weak."""
    if dtype is not None:
        return cast(value, dtype)
    return value if type(value) is TracedArray and not value.is_weak else wrap(unwrap(value))


def cast(value: Any, dtype: Any) -> TracedArray:
    """It may return `value` itself."""
    if (own := as_dtype(dtype)) is not dtype:
        if own == STRING and np.dtype(dtype).kind != "O":
            raise refuse(
                "traced values cannot be converted to NumPy's strings. Do that outside, or in an "
                "@rp.kernel"
            )
        note_dtype(np.dtype(dtype))
    dtype = own
    if type(value) in PYTHON_NUMBERS:
        with np.errstate(over="ignore"):
            return wrap(active_trace().constant(np.asarray(value, dtype)))
    array = traced(value)
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c" and dtype.kind == "b":
        return traced(array != 0)
    return with_sizes(op("Cast", array, DstT=dtype), array.sizes)


def op(name: str, /, *inputs: Any, **attrs: Any) -> Any:
    """Add one of TensorFlow's ops. Traced arrays go in, alone or in lists, and come out."""
    results = active_trace().add(name, *map(_operand, inputs), **attrs)
    return wrap(results) if type(results) is Value else [wrap(value) for value in results]


def _operand(given: Any) -> Any:
    if type(given) is list:
        return [_operand(item) for item in given]
    return given.as_value() if type(given) is TracedArray else given


def with_sizes(array: TracedArray, sizes: Sequence[int | None]) -> TracedArray:
    """Say what is known of a new array's shape, which the graph loses after an unknown size."""
    if not array.is_static:
        spec = TensorSpec(array.dtype, tuple(sizes))
        if spec.is_static:  # A node says so, and then the compiler knows it too.
            array._value = ops.EnsureShape(array._value, shape=spec.shape)
        array._value.spec = spec
        array.is_scalar = not sizes
    return array


def fresh(array: TracedArray, *, in_c_order: bool = False) -> TracedArray:
    """A new, writable array with these values, even if it has no axes."""
    result = TracedArray(array.as_value())
    result.memory.in_c_order = in_c_order
    return result


def view_of(
    parent: TracedArray,
    take: Callable[[TracedArray], TracedArray],
    put: Callable[[TracedArray, TracedArray], TracedArray] | None,
) -> TracedArray:
    """The alias of `parent` that `take` gives. See `View`."""
    view = View(
        lambda whole: take(wrap(whole)).as_value(),
        put and (lambda whole, part: put(wrap(whole), wrap(part)).as_value()),
    )
    result = TracedArray(view.take(parent.as_value()))
    if result.dtype == parent.dtype:
        result.given_dtype = parent.given_dtype
    return result if parent.is_scalar else result.make_view_of(parent, view)


def perhaps_view_of(parent: TracedArray, result: TracedArray) -> TracedArray:
    """For what NumPy gives as a view or as a copy, depending on the layout."""
    return fresh(result) if parent.is_scalar else fresh(result).make_view_of(parent, None)


def read_only(array: TracedArray, why: str) -> TracedArray:
    array.memory.read_only = why
    return array


def stand_in(value: Value, like: Any) -> TracedArray:
    """A traced array that is the same sort of thing as `like`: array, scalar or Python number."""
    is_scalar = like.is_scalar if is_traced(like) else not isinstance(like, np.ndarray)
    return TracedArray(value, is_scalar=is_scalar, is_weak=is_weak(like))
