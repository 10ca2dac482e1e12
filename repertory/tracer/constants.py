"""Arrays that cannot change, so that a function may close over them whatever their size."""

from __future__ import annotations

from typing import Any

import numpy as np

from repertory.graph import trees
from repertory.graph.tensors import STRING, Array, as_tensor, frozen


def constant(value: Any) -> Any:
    """Return a copy of an array that nothing can ever write to.

    It is a plain NumPy array. A traced function that reads it, or a view of it, never has to check
    its contents again. In a tuple, list, dict or dataclass that holds arrays, such as a model's
    weights, each array is replaced; anything else is made into one array.
    """
    leaves, structure = trees.flatten(value)
    if structure is None or not any(isinstance(leaf, np.ndarray) for leaf in leaves):
        return _immutable(value)
    copies = [_immutable(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    return trees.unflatten(structure, copies)


def _immutable(value: Any) -> Array:
    array = as_tensor(value)
    if array.dtype == STRING:
        return frozen(array)
    # NumPy refuses to make an array writable again if its memory belongs to a `bytes`.
    return np.ndarray(array.shape, array.dtype, buffer=array.tobytes())


def is_immutable(array: Array) -> bool:
    base = array.base
    while type(base) is np.ndarray:
        base = base.base
    # An unpickled array is backed by a `bytes` too, yet is writable.
    return type(base) is bytes and not _any_writable(array)


def _any_writable(array: Any) -> bool:
    while type(array) is not bytes:
        if array.flags.writeable:
            return True
        array = array.base
    return False
