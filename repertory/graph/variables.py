"""Where a variable's one copy is kept."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from repertory.graph.tensors import Array, Tensor

_OWNED = "$"
_serials = itertools.count()


def is_owned(key: str) -> bool:
    """Whether a Python object stands behind this key. Other keys spring up when first assigned."""
    return key.startswith(_OWNED)


class Resident:
    """A variable's value in an accelerator's memory. It is copied out only if NumPy needs it."""

    __slots__ = ("_copy", "buffer")

    def __init__(self, buffer: Array) -> None:
        self.buffer = buffer
        self._copy: Array | None = None

    def on_host(self) -> Array:
        if self._copy is None:
            self._copy = np.array(self.buffer)
            self._copy.flags.writeable = False
        return self._copy


class Cell:
    """A variable. A graph names it by `key`, in the `shared_name` of a VarHandleOp.

    `value` is a read-only tensor that assignment swaps. A device in this process works on the
    cell itself. While a worker holds the variable, or once it has lost it, `value` is None.
    `home` is None until a runtime places the variable, and again after that runtime has closed.
    """

    __slots__ = ("__weakref__", "device", "home", "key", "stored")

    def __init__(self, value: Tensor, *, name: str = "variable", device: str = "") -> None:
        self.key = f"{_OWNED}{name}#{next(_serials)}"
        self.stored: Tensor | Resident = value
        self.device = device  # Where its owner asked for it to be, if anywhere.
        self.home: Any = None

    @property
    def value(self) -> Tensor:
        return self.stored.on_host() if type(self.stored) is Resident else self.stored

    @value.setter
    def value(self, value: Tensor) -> None:
        self.stored = value
