"""A set of functions by name, with the names of their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping

from repertory.errors import InvalidArgumentError, NotFoundError
from repertory.graph.attrs import SYMBOLIC_GRADIENT, FunctionRef, require_text
from repertory.graph.function_def import FunctionDef, referenced_names
from repertory.graph.graph import Graph
from repertory.graph.op import OPS

_tokens = itertools.count()


class FunctionLibrary:
    """`token` is unique in this process and never reused. `version` counts the edits."""

    def __init__(
        self, functions: Iterable[FunctionDef] = (), gradients: Mapping[str, str] | None = None
    ) -> None:
        self.token = next(_tokens)
        self.version = 0
        self._functions: dict[str, FunctionDef] = {}
        self._gradients: dict[str, str] = {}
        self._stateful: dict[tuple[int, str], bool] = {}
        self.derived: dict[FunctionRef, Graph] = {}
        """The gradients that have been worked out from it since the last edit."""
        for function in [functions] if isinstance(functions, FunctionDef) else functions:
            self.add(function)
        for name, gradient in (gradients or {}).items():
            self.add_gradient(name, gradient)

    def __contains__(self, name: object) -> bool:
        return name in self._functions

    def __iter__(self) -> Iterator[FunctionDef]:
        return iter(list(self._functions.values()))

    def __bool__(self) -> bool:
        return True  # An empty library is still a library.

    def __len__(self) -> int:
        return len(self._functions)

    def __getitem__(self, name: str) -> FunctionDef:
        if (function := self._functions.get(name)) is None:
            hint = " It is an op: run rp.extend.op_function(name)." if name in OPS else ""
            if name == SYMBOLIC_GRADIENT:
                hint = " Instantiate it with the attr f, and run the handle."
            raise NotFoundError(f"Function {name} is not defined.{hint}")
        return function

    def __repr__(self) -> str:
        names = ", ".join(itertools.islice(self._functions, 8)) + (", ..." * (len(self) > 8))
        return f"<FunctionLibrary of {len(self)} functions: {names}>"

    @property
    def gradients(self) -> Mapping[str, str]:
        return dict(self._gradients)

    def find(self, name: str) -> FunctionDef | None:
        return self._functions.get(name)

    def find_gradient(self, name: str) -> str | None:
        return self._gradients.get(name)

    def unused_name(self, wanted: str) -> str:
        """`wanted`, with a suffix if a function or an op has that name."""
        name, suffix = wanted, len(self)
        while name in self or name in OPS:
            name, suffix = f"{wanted}_{suffix}", suffix + 1
        return name

    def add(self, function: FunctionDef) -> None:
        """Adding an equal definition again does nothing."""
        self._check_function(function)
        if function.name not in self:
            self._functions[function.name] = function
            self._edited()

    def add_gradient(self, name: str, gradient: str) -> None:
        """Neither name has to exist yet."""
        self._check_gradient(name, gradient)
        self._gradients[name] = gradient
        self._edited()

    def replace(self, function: FunctionDef) -> None:
        """Live handles keep the old body."""
        self._check_type(function)
        self._require(function.name, self._functions, "function")
        self._functions[function.name] = function
        self._edited()

    def replace_gradient(self, name: str, gradient: str) -> None:
        require_text("The name of a gradient", gradient)
        self._require(name, self._gradients, "gradient")
        self._gradients[name] = gradient
        self._edited()

    def remove(self, name: str) -> None:
        self._require(name, self._functions, "function")
        del self._functions[name]
        self._edited()

    def remove_gradient(self, name: str) -> None:
        self._require(name, self._gradients, "gradient")
        del self._gradients[name]
        self._edited()

    def merge(self, other: FunctionLibrary) -> None:
        """Add all of `other`, or nothing if any of it clashes."""
        if not isinstance(other, FunctionLibrary):
            raise InvalidArgumentError(f"Only a FunctionLibrary can be merged, not {other!r:.80}")
        for function in other:
            self._check_function(function)
        for name, gradient in other._gradients.items():
            self._check_gradient(name, gradient)
        self._functions = other._functions | self._functions
        self._gradients |= other._gradients
        self._edited()

    def copy(self) -> FunctionLibrary:
        return FunctionLibrary(self, self._gradients)

    def reachable(self, names: Iterable[str]) -> FunctionLibrary:
        """The part of the library that `names` can come to need, gradients included."""
        found = self._closure(names, with_gradients=True)
        gradients = {
            name: gradient
            for name, gradient in self._gradients.items()
            if name in found or name in OPS
        }
        return FunctionLibrary(found.values(), gradients)

    def reachable_from(self, ref: FunctionRef) -> FunctionLibrary:
        return self.reachable(referenced_names([ref]))

    def spans_devices(self, ref: FunctionRef) -> bool:
        """Whether the body that `ref` instantiates asks for devices, and so has to be cut up."""
        function = self.definition_behind(ref)
        return function is not None and function.is_multi_device

    def definition_behind(self, ref: FunctionRef) -> FunctionDef | None:
        """The function that `ref` names, or that its gradient is made from."""
        name = ref.subject.name
        if ref.name == SYMBOLIC_GRADIENT:
            name = self._gradients.get(name, name)
        return self.find(name)

    def has_effects(self, ref: FunctionRef) -> bool:
        """As `is_stateful`, but also through the functions that its attrs refer to."""
        if not ref.attrs:
            return self.is_stateful(ref.name)
        names = list(referenced_names([ref]))
        if ref.name == SYMBOLIC_GRADIENT:
            names += [self._gradients[name] for name in names if name in self._gradients]
        return any(map(self.is_stateful, names))

    def is_stateful(self, name: str) -> bool:
        """Whether a primitive or a function has effects, through its callees too."""
        if name not in self:
            return name in OPS and OPS[name].kind.stateful
        key = (self.version, name)
        if (known := self._stateful.get(key)) is None:
            reached = self._closure([name], with_gradients=False)
            known = self._stateful[key] = any(f.has_own_effects for f in reached.values())
            if not known:
                self._stateful |= dict.fromkeys([(key[0], callee) for callee in reached], False)
        return known

    def _closure(self, names: Iterable[str], *, with_gradients: bool) -> dict[str, FunctionDef]:
        found: dict[str, FunctionDef] = {}
        pending = list(names)
        if with_gradients:
            pending += [gradient for name, gradient in self._gradients.items() if name in OPS]
        while pending:
            name = pending.pop()
            if name not in found and (function := self.find(name)):
                found[name] = function
                pending += function.callees
                if with_gradients and name in self._gradients:
                    pending.append(self._gradients[name])
        return found

    def _edited(self) -> None:
        self.version += 1
        self._stateful = {}
        self.derived = {}

    @staticmethod
    def _check_type(function: FunctionDef) -> None:
        if not isinstance(function, FunctionDef):
            raise InvalidArgumentError(
                f"A library holds FunctionDefs, not a {type(function).__name__}; "
                "a function object needs no library, so pass it straight to run or instantiate"
            )

    def _check_function(self, function: FunctionDef) -> None:
        self._check_type(function)
        refusal = f"Cannot add function {function.name!r} because"
        if function.name in OPS:
            raise InvalidArgumentError(f"{refusal} an op with the same name already exists")
        if self._functions.get(function.name, function) != function:
            raise InvalidArgumentError(
                f"{refusal} a different function with the same name already exists"
            )

    def _check_gradient(self, name: str, gradient: str) -> None:
        require_text("The name of a function or of its gradient", name, gradient)
        if (existing := self._gradients.get(name, gradient)) != gradient:
            raise InvalidArgumentError(
                f"Cannot assign gradient function {gradient!r} to {name!r} because it already has "
                f"gradient function {existing!r}"
            )

    @staticmethod
    def _require(name: str, table: Mapping[str, object], what: str) -> None:
        if name not in table:
            raise InvalidArgumentError(f"Tried to change non-existent {what} {name!r}")
