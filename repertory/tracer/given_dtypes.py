"""The dtypes that NumPy has and a graph has not: big-endian ones, and strings of a fixed width.

The graph's own dtype holds the same values. Only code that looks at a dtype can tell them apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from repertory.graph import trees
from repertory.graph.tensors import STRING, Array, DType, as_dtype
from repertory.tracer.trace import active_trace, refuse
from repertory.tracer.user_code import user_line

if TYPE_CHECKING:
    from repertory.tracer.array import TracedArray

_PLAIN_STRINGS = (str, bytes, np.str_, np.bytes_, np.ndarray)
USE_NATIVE_ORDER = (
    "it depends on the byte order of an array that may be big-endian. Convert the arrays that it "
    'is given, as with x.astype(x.dtype.newbyteorder("="))'
)


def note_dtype(dtype: DType) -> DType:
    """The graph's dtype for this one."""
    own = as_dtype(dtype)
    if own != dtype or own == STRING:
        active_trace().attempt.foreign_dtypes.add(dtype)
    return own


def note_array(array: Array) -> None:
    if note_dtype(array.dtype) == STRING:
        note_string_type(array)


def note_string_type(array: Array) -> None:
    if array.size:
        active_trace().attempt.string_types.add(element_type(array))


def element_type(array: Array) -> type:
    """An array of objects is taken to hold one sort of them."""
    return type(array.flat[0]) if array.size else bytes


def possible_dtypes(array: TracedArray) -> set[DType]:
    """What the array's dtype may be in NumPy, where some functions keep a dtype and some do not."""
    if array.given_dtype is not None:
        return {array.given_dtype}
    own = array.as_value().dtype
    found = {dtype for dtype in active_trace().attempt.foreign_dtypes if as_dtype(dtype) == own}
    if own == STRING:
        return found or {own}
    return {own} if array.is_scalar else found | {own}


def seen_dtype(array: TracedArray) -> DType:
    """An open byte order is guessed, and the function is later traced with the other guess."""
    dtypes, own = possible_dtypes(array), array.as_value().dtype
    if own == STRING and array.given_dtype is None and dtypes != {STRING}:
        raise refuse(
            "the width of these strings is not known while tracing. Read the dtype of the argument "
            "that they come from, or move this code into an @rp.kernel"
        )
    if len(dtypes) == 1:
        return dtypes.pop()
    attempt = active_trace().attempt
    attempt.open_order = attempt.open_order or user_line()
    return own.newbyteorder() if attempt.tries_other_order else own


def string_type() -> type:
    """The class of one traced string."""
    types = active_trace().attempt.string_types or {bytes}
    if len(types) > 1:
        raise refuse(
            "these strings may be of several types. Test that outside, or in an @rp.kernel"
        )
    return next(iter(types))


def mixes_bytes_and_text(operands: Iterable[Any]) -> bool:
    """In a graph "a" equals b"a", and in NumPy it does not."""
    plain = [np.asarray(x) for x in trees.flatten(list(operands))[0] if type(x) in _PLAIN_STRINGS]
    types = active_trace().attempt.string_types | {element_type(x) for x in plain if x.size}
    return len({issubclass(kind, str) for kind in types}) > 1


def check_no_width_limit() -> None:
    if any(dtype.kind in "SU" for dtype in active_trace().attempt.foreign_dtypes):
        raise refuse(
            "NumPy cuts a string to the width of the array that it is put in, which a trace does "
            "not know. Pass the strings with .astype(object), or move this code into an @rp.kernel"
        )
