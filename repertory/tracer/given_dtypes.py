"""The dtypes that NumPy has and a graph has not: big-endian ones, and strings of a fixed width.

The graph's own dtype holds the same values. Only code that looks at a dtype can tell them apart.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from repertory.graph.tensors import STRING, DType, as_dtype
from repertory.tracer.trace import active_trace, refuse
from repertory.tracer.user_code import user_line

if TYPE_CHECKING:
    from repertory.tracer.array import TracedArray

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


def string_type(array: TracedArray) -> Any:
    """The class of one element."""
    types = {dtype.type for dtype in possible_dtypes(array)}
    if len(types) > 1 or np.object_ in types:
        raise refuse(
            "a traced string may be a str or bytes. Test its type outside, or in an @rp.kernel"
        )
    return types.pop()
