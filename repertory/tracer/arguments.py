"""Sorts a call's arguments into graph inputs and static values, and recognises them again."""

from __future__ import annotations

import collections
import inspect
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from repertory.errors import Error, InvalidArgumentError
from repertory.graph import trees
from repertory.graph.tensors import STRING, Tensor, TensorSpec, as_dtype, as_tensor
from repertory.tracer.array import TracedArray, plain
from repertory.tracer.function_object import SLOW, parameters_of
from repertory.tracer.given_dtypes import element_type
from repertory.tracer.guards import is_plain
from repertory.tracer.source import Source

_CONVERTED_ON_THE_LOOP = 2**16  # Bytes. A larger array that needs a copy gets it on a thread.
_ARRAYS = (np.ndarray, np.memmap)


class _Identity:
    """Keys an object by identity. It keeps the object, so that no other can take its place."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Identity and self.value is other.value

    def __hash__(self) -> int:
        return object.__hash__(self.value)


def static_key(value: Any) -> Hashable:
    if is_plain(value):
        return trees.exact_key(value)
    if type(value) is slice:
        return (slice, *map(static_key, (value.start, value.stop, value.step)))
    if type(value) is types.MethodType:  # Each look-up makes a new one.
        return (_Identity(value.__func__), _Identity(value.__self__))
    return _Identity(value)


def _is_scalar(value: Any) -> bool:
    return type(value) in (float, complex) or issubclass(type(value), np.number | np.bool_)


class Arguments:
    """One call's arguments, flattened. Calls with equal keys can share a trace."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves, self.structure = trees.flatten((args, kwargs))
        self._frozen: list[bool] = []
        _mark_frozen(self.structure, False, self._frozen)
        self.key = (self.structure, *map(self._leaf_key, self.leaves, self._frozen))

    @staticmethod
    def _leaf_key(leaf: Any, frozen: bool) -> Hashable:
        kind: Any = type(leaf)
        if kind in _ARRAYS:
            return (kind, leaf.dtype, leaf.shape, leaf.dtype == STRING and element_type(leaf))
        return (kind,) if _is_scalar(leaf) and not frozen else static_key(leaf)

    def is_input(self, position: int) -> bool:
        leaf = self.leaves[position]
        return type(leaf) in _ARRAYS or (_is_scalar(leaf) and not self._frozen[position])

    def spec(self, position: int) -> TensorSpec:
        leaf = self.leaves[position]
        dtype = np.dtype(type(leaf)) if type(leaf) in (float, complex) else leaf.dtype
        return TensorSpec(as_dtype(dtype), getattr(leaf, "shape", ()))

    def inputs(self, pinned: frozenset[int]) -> list[int]:
        """The leaves that the graph takes. `pinned` are scalars that this trace holds fixed."""
        return [i for i in range(len(self.leaves)) if self.is_input(i) and i not in pinned]

    def tensors(self, pinned: frozenset[int]) -> list[Tensor]:
        return [as_tensor(self.leaves[position]) for position in self.inputs(pinned)]

    def names(self, function: Callable[..., Any]) -> list[str]:
        """What the user would call each leaf."""
        assert self.structure is not None
        args, kwargs = self.structure.children
        assert args is not None and kwargs is not None
        roots = [*_positional_names(function, len(args.children)), *kwargs.labels]
        return [
            path.text
            for root, child in zip(roots, args.children + kwargs.children, strict=True)
            for path in trees.paths(child, trees.Path(root))
        ]

    def check(self, names: Sequence[str]) -> None:
        for position, leaf in enumerate(self.leaves):
            try:
                if type(leaf) is TracedArray:
                    leaf.as_value()
                elif self.is_input(position):
                    self.spec(position)
                elif not is_plain(leaf) and hasattr(type(leaf), "__array__"):
                    _check_not_array_like(leaf)
            except Error as error:
                raise error.reworded(f"argument {names[position]}: {error}") from None

    def objects(self, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        """The static values and the classes whose attributes the function may read."""
        for position, leaf in enumerate(self.leaves):
            if not self.is_input(position) and not is_plain(leaf):
                yield names[position], leaf
        for kind in dict.fromkeys(trees.kinds(self.structure)):
            if kind not in (tuple, list, dict):
                yield kind.__name__, kind

    def matcher(
        self, pinned: frozenset[int], changed: Callable[[], int], *, by_identity: bool
    ) -> Callable[..., Any]:
        """Generate `match(args, kwargs)`, which gives the graph's inputs, or None for a misfit.

        `by_identity` says that it matters which of the arguments are the very same array.
        """
        return _Matcher(self, pinned).compile(changed, by_identity)


def first_places(*leaves: Any) -> list[int]:
    """For each, where that very array first comes."""
    places: dict[int, int] = {}
    return [
        places.setdefault(id(leaf), place) if type(leaf) in _ARRAYS else place
        for place, leaf in enumerate(leaves)
    ]


def _check_not_array_like(leaf: Any) -> None:
    if not hasattr(leaf, "cell"):  # A Variable has `__array__` only to say how to use it.
        plain(leaf)
        raise InvalidArgumentError(f"a {type(leaf).__name__} cannot be traced")


def _mark_frozen(structure: trees.Structure, frozen: bool, marks: list[bool]) -> None:
    if structure is None:
        marks.append(frozen)
        return
    frozen = frozen or trees.is_frozen(structure.kind)
    for child in structure.children:
        _mark_frozen(child, frozen, marks)


def _positional_names(function: Callable[..., Any], count: int) -> list[str]:
    names = [p.name for p in parameters_of(function) if p.kind < inspect.Parameter.VAR_POSITIONAL]
    return names[:count] + [f"arg{position}" for position in range(len(names), count)]


class _Matcher:
    def __init__(self, arguments: Arguments, pinned: frozenset[int]) -> None:
        self._arguments = arguments
        self._inputs = set(arguments.inputs(pinned))
        self._source = Source(
            SLOW=SLOW,
            array=np.array,
            as_tensor=as_tensor,
            attributes=trees.attributes,
            exact_key=trees.exact_key,
            first_places=first_places,
            static_key=static_key,
        )
        self._tensors: list[str] = []
        self._leaves: list[str] = []
        self._is_slow = False

    def compile(self, changed: Callable[[], int], by_identity: bool) -> Callable[..., Any]:
        assert self._arguments.structure is not None
        args, kwargs = self._arguments.structure.children
        assert args is not None and kwargs is not None
        self._fail_if(f"len(args) != {len(args.children)}")
        self._children("args", args)
        if kwargs.children:
            self._tree("kwargs", kwargs)
        else:
            self._fail_if("kwargs")
        if by_identity:
            places = self._source.constant(first_places(*self._arguments.leaves))
            self._fail_if(f"first_places({', '.join(self._leaves)}) != {places}")
        self._fail_if(f"{self._source.constant(changed)}()")
        tensors = "".join(f"{tensor}, " for tensor in self._tensors)
        self._source.lines.append("return SLOW" if self._is_slow else f"return ({tensors})")
        return self._source.compile("match", "args, kwargs")

    def _fail_if(self, condition: str) -> None:
        self._source.lines.append(f"if {condition}: return None")

    def _children(self, items: str, branch: trees.Branch) -> None:
        if branch.children:
            names = [self._source.variable() for _ in branch.children]
            self._source.lines.append(f"{', '.join(names)}, = {items}")
            for name, child in zip(names, branch.children, strict=True):
                self._tree(name, child)

    def _tree(self, name: str, structure: trees.Structure) -> None:
        if structure is None:
            self._leaf(name, len(self._leaves))
            self._leaves.append(name)
            return
        constant, kind = self._source.constant, structure.kind
        self._fail_if(f"type({name}) is not {constant(kind)}")
        if issubclass(kind, tuple | list):
            self._fail_if(f"len({name}) != {len(structure.children)}")
            self._children(name, structure)
            return
        if kind is collections.defaultdict:
            self._fail_if(f"{name}.default_factory is not {constant(structure.factory)}")
        if trees.is_dataclass(kind):
            name = self._source.assign(f"attributes({name})")
        if structure.exact is None:
            self._fail_if(f"(*{name},) != {constant(structure.labels)}")
        else:
            self._fail_if(f"exact_key((*{name},)) != {constant(structure.exact)}")
        self._children(f"{name}.values()", structure)

    def _leaf(self, name: str, position: int) -> None:
        leaf, constant = self._arguments.leaves[position], self._source.constant
        other_type = f"type({name}) is not {constant(type(leaf))}"
        if position not in self._inputs:
            if type(leaf) in (int, str, bytes, bool):
                self._fail_if(f"{other_type} or {name} != {constant(leaf)}")
            else:
                key = constant(static_key(leaf))
                self._fail_if(f"{name} is not {constant(leaf)} and static_key({name}) != {key}")
        elif type(leaf) not in _ARRAYS:
            self._fail_if(other_type)
            self._tensors.append(f"array({name})")
        else:
            dtype, shape = constant(leaf.dtype), constant(leaf.shape)
            self._fail_if(f"{other_type} or {name}.dtype != {dtype} or {name}.shape != {shape}")
            if leaf.dtype == STRING:
                held = constant(element_type(leaf))
                self._fail_if(f"{constant(element_type)}({name}) is not {held}")
            is_ready = leaf.dtype == as_dtype(leaf.dtype) != STRING
            self._is_slow |= not is_ready and leaf.nbytes > _CONVERTED_ON_THE_LOOP
            is_plain_array = is_ready and type(leaf) is np.ndarray
            self._tensors.append(name if is_plain_array else f"as_tensor({name})")
