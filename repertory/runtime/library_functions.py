"""Function objects for library functions, so that callers reach every function in one way."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from repertory.errors import Error, InvalidArgumentError
from repertory.graph.attrs import FunctionRef
from repertory.graph.function_def import FunctionDef
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import BOOL, NUMERIC, DType, Tensor, as_tensor
from repertory.tracer.function_object import (
    Bound,
    ConcreteFunction,
    FunctionObject,
    is_quick_to_convert,
)

_READY = NUMERIC | {BOOL}
_MAX_REMEMBERED = 256


def pack_flat(results: Sequence[Tensor]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


def _convert(function: str, args: Sequence[Any], dtypes: Sequence[DType | None]) -> list[Tensor]:
    """Python values take the declared dtypes. The device checks the count, and arrays' dtypes."""
    tensors = []
    for position, arg in enumerate(args):
        try:
            tensors.append(as_tensor(arg, dtypes[position] if position < len(dtypes) else None))
        except Error as error:
            raise error.within(f"arg[{position}] of function {function!r}") from None
    return tensors


def _are_ready(args: tuple[Any, ...]) -> bool:
    for arg in args:  # noqa: SIM110 (twice as quick as `all`)
        if type(arg) is not np.ndarray or arg.dtype not in _READY:
            return False
    return True


def _resolved_if_quick(
    function: FunctionObject, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Bound | None:
    is_quick = all(map(is_quick_to_convert, (*args, *kwargs.values())))
    return function.resolve(args, kwargs) if is_quick else None


def _in_order(
    name: str, parameters: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    wanted = parameters[len(args) : len(args) + len(kwargs)]
    if kwargs.keys() != set(wanted):
        raise InvalidArgumentError(
            f"{name}({', '.join(parameters)}) cannot take {len(args)} positional arguments and "
            f"the keywords {', '.join(kwargs)}"
        )
    return (*args, *(kwargs[parameter] for parameter in wanted))


def _parameter_names(definition: FunctionDef | None) -> list[str]:
    inputs = definition.signature.inputs if definition else ()
    return [] if any(arg.is_list for arg in inputs) else [arg.name for arg in inputs]


class InstantiatedFunction(FunctionObject):
    """What a handle to a library function binds its arguments with."""

    def __init__(self, library: FunctionLibrary, ref: FunctionRef, dtypes: Sequence[DType]) -> None:
        self.name = ref.name
        self._names = _parameter_names(library.find(ref.name))
        self.parameters = frozenset(self._names)
        self._concrete = ConcreteFunction(library, ref, pack_flat)
        self._dtypes = dtypes

    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound | None:
        if not kwargs and _are_ready(args):
            return self._concrete, args
        return _resolved_if_quick(self, args, kwargs)

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        args = _in_order(self.name, self._names, args, kwargs)
        return self._concrete, _convert(self.name, args, self._dtypes)

    def only_concrete(self) -> ConcreteFunction:
        return self._concrete


class NamedFunction(FunctionObject):
    """A library function that is run by name. Its type attrs follow from the arguments."""

    def __init__(self, library: FunctionLibrary, name: str) -> None:
        self.name = name
        self._library = library
        self._definition = library[name]
        self._names = _parameter_names(self._definition)
        self.parameters = frozenset(self._names)
        self._by_dtypes: dict[Hashable, ConcreteFunction] = {}

    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound | None:
        if kwargs or not _are_ready(args):
            return _resolved_if_quick(self, args, kwargs)
        concrete = self._by_dtypes.get(tuple([arg.dtype for arg in args]))
        return None if concrete is None else (concrete, args)

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        args = _in_order(self.name, self._names, args, kwargs)
        signature = self._definition.signature
        groups = self._group(args)
        typed = [[as_tensor(a).dtype if hasattr(a, "dtype") else None for a in g] for g in groups]
        attrs = signature.infer_attrs(typed, {})
        wanted = [
            attrs.get(arg.type_attr) if arg.dtype is None else arg.dtype
            for arg, group in zip(signature.inputs, groups, strict=True)
            for _ in group
        ]
        tensors = _convert(self.name, args, wanted)
        dtypes = tuple(tensor.dtype for tensor in tensors)
        if (concrete := self._by_dtypes.get(dtypes)) is None:
            ref = FunctionRef(self.name, signature.infer_attrs(self._group(dtypes), attrs))
            concrete = self._by_dtypes[dtypes] = ConcreteFunction(self._library, ref, pack_flat)
        return concrete, tensors

    def _group(self, flat: Sequence[Any]) -> list[Sequence[Any]]:
        inputs = self._definition.signature.inputs
        lists = sum(arg.is_list for arg in inputs)
        if lists > 1:
            raise InvalidArgumentError(
                f"{self.name} takes several lists, so instantiate it with their attrs first"
            )
        spare = len(flat) - len(inputs) + lists
        if spare < 0 or (spare and not lists):
            raise InvalidArgumentError(
                f"Expects {len(inputs)} arguments, but {len(flat)} were provided, in a call of "
                f"{self.name}{self._definition.signature}"
            )
        groups, start = [], 0
        for arg in inputs:
            count = spare if arg.is_list else 1
            groups.append(flat[start : start + count])
            start += count
        return groups


class NamedFunctions:
    """Running by name always runs what the library holds now."""

    def __init__(self, library: FunctionLibrary) -> None:
        self._library = library
        self._version = library.version
        self._functions: dict[str, tuple[NamedFunction, Any]] = {}
        self._libraries: dict[FunctionDef, FunctionLibrary] = {}
        self._loose: dict[FunctionDef, NamedFunction] = {}

    def forget_edited(self) -> None:
        if self._version != self._library.version:
            self._version = self._library.version
            self._functions = {
                name: known
                for name, known in self._functions.items()
                if known[1] == self._contents(name)
            }
            self._libraries.clear()
            self._loose.clear()

    def find(self, function: str | FunctionDef) -> NamedFunction:
        self.forget_edited()
        if isinstance(function, FunctionDef):
            if function not in self._loose:
                self._loose[function] = NamedFunction(self.library_with(function), function.name)
            return self._loose[function]
        if function not in self._functions:
            named = NamedFunction(self._library, function)
            self._functions[function] = (named, self._contents(function))
        return self._functions[function][0]

    def library_with(self, definition: FunctionDef) -> FunctionLibrary:
        """The runtime's library if it holds `definition`, and otherwise a copy that does."""
        if self._library.find(definition.name) == definition:
            return self._library
        if definition not in self._libraries:
            if len(self._libraries) >= _MAX_REMEMBERED:
                oldest = next(iter(self._libraries))
                del self._libraries[oldest]
                self._loose.pop(oldest, None)
            library = self._libraries[definition] = self._library.copy()
            (library.replace if definition.name in library else library.add)(definition)
        return self._libraries[definition]

    def _contents(self, name: str) -> Any:
        reachable = self._library.reachable([name])
        return list(reachable), reachable.gradients
