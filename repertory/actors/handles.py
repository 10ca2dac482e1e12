"""How a function is asked for, and what stands for it afterwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import FunctionRef, format_attr
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import DType


@dataclasses.dataclass(frozen=True, kw_only=True)
class InstantiateOptions:
    target: str = ""
    """The device that will own the function. Fields that it leaves out are the first device's."""
    executor_type: str = ""
    """It overrides the `_executor` attr."""
    overlay: FunctionLibrary | None = None
    """It replaces the runtime's library for this function, its callees and their gradients."""
    state_handle: str = ""
    """Different strings get different handles, and so separate kernel state."""
    create_kernels_eagerly: bool = False
    input_devices: Sequence[str] | None = None
    output_devices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.target is None:
            object.__setattr__(self, "target", "")
        for name in ("target", "executor_type", "state_handle"):
            if not isinstance(getattr(self, name), str):
                raise InvalidArgumentError(f"{name} must be a string, not {getattr(self, name)!r}")
        if not isinstance(self.overlay, FunctionLibrary | None):
            raise InvalidArgumentError(f"overlay must be a FunctionLibrary, not {self.overlay!r}")
        for name in ("input_devices", "output_devices"):
            if isinstance(devices := getattr(self, name), str):
                raise InvalidArgumentError(f"{name} is a list, with one device for each tensor")
            if devices is not None:
                object.__setattr__(self, name, tuple(devices))

    def replace(self, **changes: Any) -> InstantiateOptions:
        return dataclasses.replace(self, **changes)


class Key(NamedTuple):
    """Instantiations with equal keys share a handle. Device names in it are canonical."""

    function: FunctionRef
    target: str
    overlay: int | None = None  # The library's token.
    executor_type: str = ""
    state_handle: str = ""
    input_devices: tuple[str, ...] | None = None
    output_devices: tuple[str, ...] | None = None

    def __str__(self) -> str:
        entries = {name: format_attr(value) for name, value in self.function.attrs.items()}
        entries |= {
            "_target": self.target,
            "_lib_def": "" if self.overlay is None else str(self.overlay),
            "_executor": self.executor_type,
            "_state_handle": self.state_handle,
        }
        entries |= {f"_input_dev{i}": name for i, name in enumerate(self.input_devices or ())}
        entries |= {f"_output_dev{i}": name for i, name in enumerate(self.output_devices or ())}
        listed = ",".join(f"{name}={value}" for name, value in sorted(entries.items()) if value)
        return f"{self.function.name}[{listed}]"


class Handle:
    """An instantiated function. It is counted: release it as often as you instantiated it."""

    __slots__ = ("device", "function", "id", "input_dtypes", "key", "output_devices")

    def __init__(self, number: int, key: Key) -> None:
        self.id = number
        self.key = key
        self.device = key.target
        """The canonical name of its owner."""
        self.input_dtypes: tuple[DType, ...] = ()
        self.output_devices: tuple[str, ...] | None = None
        """For a multi-device function, where each result is made."""
        self.function: Any = None  # What binds a caller's arguments, while a caller holds it.

    def __repr__(self) -> str:
        return f"<Handle {self.id}: {self.key}>"
