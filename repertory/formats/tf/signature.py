"""A loaded model's entry point: a dict of tensors in, and a dict out."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from repertory import errors
from repertory.errors import InvalidArgumentError
from repertory.graph.attrs import FunctionRef
from repertory.graph.library import FunctionLibrary
from repertory.graph.tensors import (
    STRING,
    Array,
    DType,
    Shape,
    TensorSpec,
    Variant,
    as_tensor,
    spec_of,
)
from repertory.graph.value import ops
from repertory.graph.variables import Cell
from repertory.tracer.function_object import (
    Bound,
    ConcreteFunction,
    FunctionObject,
    is_quick_to_convert,
)

_MAX_REMEMBERED_SHAPES = 64


class ModelSignature(FunctionObject):
    """`inputs` and `outputs` give the dtype and shape of each tensor, by name.

    A call takes a dict, keywords or, for a single input, the value alone. If `unsupported_ops` is
    not empty, the signature cannot run.
    """

    def __init__(
        self,
        name: str,
        inputs: Mapping[str, TensorSpec],
        outputs: Mapping[str, TensorSpec],
        defaults: Mapping[str, Array],
    ) -> None:
        self.name = name
        self.inputs = types.MappingProxyType(inputs)
        self.outputs = types.MappingProxyType(outputs)
        self.defaults = types.MappingProxyType(defaults)
        self.parameters = frozenset(inputs)
        self.unsupported_ops: tuple[str, ...] = ()
        self.problem: errors.Error | None = None
        """Why it cannot run, if it cannot."""
        self._concrete: ConcreteFunction | None = None
        # Each input's name, dtype, and the shapes that it has been seen to admit.
        self._checks: list[tuple[str, Any, set[Shape]]] = [
            (key, spec.dtype, set()) for key, spec in inputs.items()
        ]
        required = [key for key in inputs if key not in defaults] or list(inputs)
        self._lone = required[0] if len(required) == 1 else None

    def complete(self, library: FunctionLibrary, ref: FunctionRef, cells: Iterable[Cell]) -> None:
        names = tuple(self.outputs)

        def pack(results: Sequence[Array]) -> dict[str, Array]:
            return dict(zip(names, results, strict=False))

        def pack_one(results: Sequence[Array]) -> dict[str, Array]:
            return {names[0]: results[0]}

        packer = pack_one if len(names) == 1 else pack
        self._concrete = ConcreteFunction(library, ref, packer, dict.fromkeys(cells, ""))

    def fail(self, error: errors.Error) -> None:
        self.problem = type(error)(f"Signature {self.name!r} cannot run. {error}")

    def lack(self, ops: Iterable[str]) -> None:
        self.unsupported_ops = tuple(sorted(ops))
        message = f"It needs ops that are not supported: {', '.join(self.unsupported_ops)}"
        self.fail(errors.UnimplementedError(f"{message}. Export the model without them"))

    def only_concrete(self) -> ConcreteFunction:
        if self._concrete is None:
            assert self.problem is not None
            raise type(self.problem)(self.problem.message)
        return self._concrete

    def lone_input(self) -> str:
        """The input that a value with no name is for."""
        if self._lone is None:
            raise self._refusal("Give each input by name, unless there is exactly one")
        return self._lone

    def lookup(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound | None:
        given = args[0] if len(args) == 1 and not kwargs else None if args else kwargs
        if type(given) is np.ndarray:
            given = {self._lone: given}
        if type(given) is dict and len(given) == len(self._checks) and self._concrete is not None:
            tensors = []
            for key, dtype, shapes in self._checks:
                value = given.get(key)
                if type(value) is not np.ndarray or value.dtype is not dtype:
                    break
                if value.shape not in shapes:
                    break
                tensors.append(value)
            else:
                return self._concrete, tensors
        named = self._by_name(args, kwargs)
        return (
            self._bind(named, _as_input) if all(map(is_quick_to_convert, named.values())) else None
        )

    def resolve(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Bound:
        return self._bind(self._by_name(args, kwargs), _as_input)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Run on this thread or, inside `rp.function` and `rp.grad`, join the trace."""
        from repertory.tracer.calling import call_concrete

        bound = self._bind(self._by_name(args, kwargs), _as_traced_input)
        return {key: _ranked(y, self.outputs[key]) for key, y in call_concrete(*bound).items()}

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{key}: {spec}" for key, spec in tensors.items())
            for tensors in (self.inputs, self.outputs)
        )
        return f"{self.name}({inputs}) -> ({outputs})"

    def __repr__(self) -> str:
        return f"<ModelSignature {self}>"

    def _refusal(self, reason: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{reason}. The signature is {self}")

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Mapping[str, Any]:
        self.only_concrete()
        named: dict[Any, Any] = {}
        if len(args) == 1 and isinstance(args[0], Mapping):
            named.update(args[0])
        elif len(args) == 1:
            named[self.lone_input()] = args[0]
        elif args:
            raise self._refusal("Pass the inputs by name, in one dict or as keywords")
        if not kwargs and named.keys() == self.parameters:
            return named
        if twice := named.keys() & kwargs.keys():
            raise self._refusal(f"Input {min(twice)!r} is given twice")
        named |= kwargs
        if unknown := [key for key in named if key not in self.inputs]:
            raise self._refusal(f"Unknown input {', '.join(map(repr, unknown))}")
        named = {**self.defaults, **named}
        if missing := [key for key in self.inputs if key not in named]:
            raise self._refusal(f"Missing input {', '.join(map(repr, missing))}")
        return named

    def _bind(self, named: Mapping[str, Any], convert: Callable[[Any, DType], Any]) -> Bound:
        tensors = []
        for key, dtype, shapes in self._checks:
            try:
                tensor = convert(named[key], dtype)
            except (InvalidArgumentError, OverflowError, UnicodeError) as error:
                raise self._refusal(
                    f"Input {key!r} should be {self.inputs[key]}: {error}"
                ) from None
            if tensor.dtype != dtype:
                hint = f". Convert it with .astype(np.{dtype})"
                raise self._mismatch(key, tensor, "" if STRING in (dtype, tensor.dtype) else hint)
            shape = tensor.shape if type(tensor) is np.ndarray else _spec_of(tensor).shape
            if shape not in shapes and not _agree(self.inputs[key], shape):
                lacks_batch = _agree(self.inputs[key], (1, *(shape or ())))
                raise self._mismatch(key, tensor, ". Add a batch axis, as in x[None]" * lacks_batch)
            if dtype != STRING:  # An array of objects has to be looked into every time.
                if len(shapes) >= _MAX_REMEMBERED_SHAPES:
                    shapes.clear()
                shapes.add(shape)
            tensors.append(tensor)
        return self.only_concrete(), tensors

    def _mismatch(self, key: str, tensor: Any, hint: str) -> InvalidArgumentError:
        found = _spec_of(tensor)
        return self._refusal(f"Input {key!r} should be {self.inputs[key]}, but is {found}{hint}")


def _as_input(value: Any, dtype: DType) -> Any:
    """Scalars and lists take the declared dtype. An array keeps its own."""
    if isinstance(value, Variant):
        raise InvalidArgumentError(f"a {type(value).__name__} is not an array")
    return as_tensor(value.item() if isinstance(value, np.generic) else value, dtype)


def _as_traced_input(value: Any, dtype: DType) -> Any:
    from repertory.tracer import array

    if not array.holds_traced(value):
        return _as_input(value, dtype)
    traced = array.traced(value)
    is_array = array.is_traced(value) and not value.is_scalar
    can_round = dtype != STRING and np.can_cast(traced.dtype, dtype, "same_kind")
    return array.cast(traced, dtype) if can_round and not is_array else traced


def _ranked(result: Any, declared: TensorSpec) -> Any:
    """Traced code needs a rank, and the file may know one that we cannot infer."""
    from repertory.tracer import array

    if declared.shape is None or _spec_of(result).shape is not None:
        return result
    shape = (None,) * len(declared.shape)
    return array.TracedArray(ops.EnsureShape(result.as_value(), shape=shape))


def _spec_of(tensor: Any) -> TensorSpec:
    return spec_of(tensor) if type(tensor) is np.ndarray else tensor.as_value().spec


def _agree(declared: TensorSpec, shape: Shape) -> bool:
    """In a trace, sizes may be unknown."""
    if declared.shape is None or shape is None:
        return True
    pairs = zip(declared.shape, shape, strict=False)
    return len(declared.shape) == len(shape) and all(None in p or p[0] == p[1] for p in pairs)
