"""Function objects as methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from repertory.graph import trees
from repertory.tracer.function_object import Bound, FunctionObject


def bound_to(
    instance: Any, function: FunctionObject, make: Callable[[Any], FunctionObject]
) -> FunctionObject:
    """What `make(instance)` gives, kept on the instance so that it goes when that does."""
    if not isinstance(getattr(instance, "__dict__", None), dict):
        return Method(function, instance)
    methods: _Methods | None = vars(instance).get(trees.BOUND_METHODS)
    if methods is None or methods.instance is not instance:  # It may have been copied.
        methods = vars(instance)[trees.BOUND_METHODS] = _Methods(instance)
    if function not in methods.bound:
        methods.bound[function] = make(instance)
    return methods.bound[function]


class _Methods:
    """An instance's function objects. A copy or a pickle of the instance starts afresh."""

    def __init__(self, instance: Any = None) -> None:
        self.instance = instance
        self.bound: dict[FunctionObject, FunctionObject] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(None), ())


class Method(FunctionObject):
    """A method whose instance is just its first argument, for want of a `__dict__`."""

    def __init__(self, function: Any, instance: Any) -> None:
        self.name = function.name
        self.parameters = function.parameters
        self.traced_parts = (function, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function, instance = self.traced_parts
        return function(instance, *args, **kwargs)

    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound | None:
        function, instance = self.traced_parts
        bound: Bound | None = function.lookup((instance, *args), kwargs)
        return bound

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        function, instance = self.traced_parts
        bound: Bound = function.resolve((instance, *args), kwargs)
        return bound
