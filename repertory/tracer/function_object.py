"""The bridge between Python values and flat graph functions: what `runtime.run` accepts."""

from __future__ import annotations

import abc
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from repertory.graph.attrs import FunctionRef
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import MAX_RANK, Tensor
from repertory.graph.variables import Cell

QUICK_ELEMENTS = 4096  # Up to this many Python objects are converted on the event loop.
SLOW = object()
"""What `match` gives for arguments that fit, but take too long to convert on the event loop."""
_SEQUENCES = frozenset({list, tuple})
_SCALARS = frozenset({bool, int, float, complex, str, bytes})


class ConcreteFunction:
    """One function of a library, with how its flat results become what the caller gets.

    A runtime instantiates it on first use, and releases those handles when this object goes. So
    its owner evicts it just by dropping it. `pack` runs on the event loop and has to be quick.

    `variables` maps each variable that it can touch to the device where its nodes ask for it, or
    to "" for wherever the function runs. A remote call with a fixed target counts as asking.
    """

    __slots__ = ("__weakref__", "context_vars", "library", "pack", "ref", "routes", "variables")

    def __init__(
        self,
        library: FunctionLibrary,
        ref: FunctionRef,
        pack: Callable[[Sequence[Tensor]], Any],
        variables: Mapping[Cell, str] | None = None,
    ) -> None:
        self.library = library
        self.ref = ref
        self.pack = pack
        self.variables: Mapping[Cell, str] = variables or {}
        self.context_vars: tuple[str, ...] = ()  # The user's names for those that it reads.
        self.routes: dict[Any, Any] = {}  # The runtimes' own: where it is instantiated.


Bound: TypeAlias = tuple[ConcreteFunction, Sequence[Tensor]]
"""A function, and flat arguments for it: arrays of its exact dtypes, not copied."""


class FunctionObject(abc.ABC):
    """A traced function, a `@kernel`, or a loaded model's signature."""

    name: str
    parameters: frozenset[str] = frozenset()
    """The names that it accepts by keyword."""

    @abc.abstractmethod
    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound | None:
        """Bind a call, or return None if that needs slow work, such as tracing.

        This runs on the event loop for every call, so it has about a microsecond.
        """

    @abc.abstractmethod
    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        """Bind a call whatever it takes. This runs on another thread, beside `lookup`."""

    def only_concrete(self) -> ConcreteFunction | None:
        """The concrete function that serves every call, if one does."""
        return None


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # Some built-in functions have no signature.
        return []


def is_quick_to_convert(value: Any) -> bool:
    """Whether `lookup` may make a tensor of this."""
    if isinstance(value, np.ndarray):
        return (
            value.dtype.kind in "biufc" and value.dtype.isnative
        ) or value.size <= QUICK_ELEMENTS
    count = 1  # The first item stands for the rest, as converting refuses a ragged list.
    for _ in range(MAX_RANK):
        if type(value) not in _SEQUENCES or not value:
            break
        count, value = count * len(value), value[0]
    is_plain = type(value) in _SCALARS or isinstance(value, np.generic)
    return count <= QUICK_ELEMENTS and (is_plain or (type(value) in _SEQUENCES and not value))
