"""Where a variable's one copy is kept."""

from __future__ import annotations

import itertools
from typing import Any

from repertory.graph.tensors import Tensor

_OWNED = "$"
_serials = itertools.count()


def is_owned(key: str) -> bool:
    """Whether a Python object stands behind this key. Other keys spring up when first assigned."""
    return key.startswith(_OWNED)


class Cell:
    """A variable. A graph names it by `key`, in the `shared_name` of a VarHandleOp.

    `value` is a read-only tensor that assignment swaps. A device in this process works on the
    cell itself. While a worker holds the variable, or once it has lost it, `value` is None.
    `home` is None until a runtime places the variable, and again after that runtime has closed.
    """

    __slots__ = ("__weakref__", "device", "home", "key", "value")

    def __init__(self, value: Tensor, *, name: str = "variable", device: str = "") -> None:
        self.key = f"{_OWNED}{name}#{next(_serials)}"
        self.value = value
        self.device = device  # Where its owner asked for it to be, if anywhere.
        self.home: Any = None
