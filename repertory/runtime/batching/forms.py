"""Which of a call's arguments are joined, and at which sizes that has been shown to be right.

Whatever here traces or follows a graph is slow, and runs off the event loop.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from repertory.errors import Error
from repertory.graph import trees
from repertory.runtime.batching.arguments import Widths, leaf_key
from repertory.runtime.batching.proof import NotBatchable, Proof, refusal, require_stateless
from repertory.tracer.function_object import Bound, ConcreteFunction, FunctionObject

MAX_FORMS = 256


class Form:
    """Calls that differ only in their number of rows. `batched` are the leaves that are joined."""

    def __init__(
        self, function: FunctionObject, structure: trees.Structure, batched: tuple[int, ...]
    ) -> None:
        self._function = function
        self._structure = structure
        self.batched = batched
        self._proof: tuple[weakref.ref[ConcreteFunction], Proof] | None = None
        self._proved: weakref.WeakKeyDictionary[ConcreteFunction, dict[int, Widths]]
        self._proved = weakref.WeakKeyDictionary()
        self._only = function.only_concrete()
        assert structure is not None
        args, kwargs = structure.children
        assert args is not None and kwargs is not None
        self._is_flat = not kwargs.children and not any(args.children)

    def call_from(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (tuple(leaves), {}) if self._is_flat else trees.unflatten(self._structure, leaves)

    def widths_if_proved(self, args: Any, kwargs: Any, rows: int) -> Widths | None:
        """For the event loop. A traced function is a new one once a global of its has changed."""
        if (concrete := self._only) is None:
            if (bound := self._function.lookup(args, kwargs)) is None:
                return None
            concrete = bound[0]
        return self._proved.get(concrete, {}).get(rows)

    def prove(self, leaves: Sequence[Any], sizes: Iterable[int]) -> Widths:
        one = self._bind(leaves, 1)
        if self._proof is None or self._proof[0]() is not one[0]:
            two = self._bind(leaves, 2)
            self._proof = (weakref.ref(one[0]), Proof(self._function.name, one, two))
            for rows, (concrete, _) in ((1, one), (2, two)):
                self._proved.setdefault(concrete, {})[rows] = self._proof[1].widths
        proof = self._proof[1]
        for rows in sizes:
            bound = self._bind(leaves, rows)
            if rows not in self._proved.get(bound[0], ()):
                proof.extend(rows, bound)
                self._proved.setdefault(bound[0], {})[rows] = proof.widths
        return proof.widths

    def with_rows(self, leaves: Sequence[Any], rows: int) -> list[Any]:
        """The same call with its first row repeated, which takes no memory."""
        resized = list(leaves)
        for position in self.batched:
            x = leaves[position]
            row = (
                x[:1] if len(x) else np.full(x.shape[1:], b"" if x.dtype == object else 0, x.dtype)
            )
            resized[position] = np.broadcast_to(row, (rows, *x.shape[1:]))
        return resized

    def _bind(self, leaves: Sequence[Any], rows: int) -> Bound:
        try:
            return self._function.resolve(*self.call_from(self.with_rows(leaves, rows)))
        except Exception as error:
            raise DoesNotFit(
                f"Cannot batch {self._function.name}: it fails on {rows} row{'s' * (rows > 1)}, "
                f"so call it with runtime.run. {error}"
            ) from error


class DoesNotFit(NotBatchable):
    pass


class Forms:
    def __init__(self, function: FunctionObject, max_rows: int, is_trusted: bool) -> None:
        self._function = function
        self._max_rows = max_rows
        self._is_trusted = is_trusted
        self._known: dict[Hashable, Form] = {}

    def admit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Form, int]:
        """Return a call's form and its number of rows, or raise."""
        leaves, structure = trees.flatten((args, kwargs))
        choices = list(self._choices(leaves, structure))
        known = (self._known.get(_key(leaves, structure, batched)) for batched in choices)
        concrete, _ = self._function.resolve(args, kwargs)  # Its own faults come first.
        require_stateless(self._function.name, concrete, trust_opaque=self._is_trusted)
        if (form := next(filter(None, known), None)) is None:
            form = self._choose(leaves, structure, choices)
            if len(self._known) >= MAX_FORMS:
                self._known.pop(next(iter(self._known)), None)
            self._known[_key(leaves, structure, form.batched)] = form
        rows = len(leaves[form.batched[0]])
        if not self._is_trusted and 0 < rows <= self._max_rows:
            form.prove(leaves, [rows])
        return form, rows

    def forget(self) -> None:
        self._known = {}

    def _choose(
        self, leaves: list[Any], structure: trees.Structure, choices: list[tuple[int, ...]]
    ) -> Form:
        name, arrays = self._function.name, _with_an_axis(leaves)
        if not choices:
            raise refusal(
                name,
                "no argument has an axis 0 to be joined along",
                "Pass NumPy arrays with a batch axis, as in x[None]",
            )
        if self._is_trusted:
            if list(choices[0]) != arrays:
                raise refusal(
                    name,
                    "its arrays differ in length, and with assume_independent all are joined",
                    "Bind those that calls share with a closure or functools.partial",
                )
            return Form(self._function, structure, choices[0])
        failures: list[Error] = []
        for batched in choices:
            form = Form(self._function, structure, batched)
            try:
                form.prove(leaves, [self._max_rows])
            except DoesNotFit as error:
                failures.append(error)
            except NotBatchable as error:
                if list(batched) == arrays:  # Sharing some would only hide that it mixes rows.
                    raise
                failures.append(error)
            else:
                return form
        raise min(failures, key=lambda error: type(error) is DoesNotFit)

    def _choices(self, leaves: list[Any], structure: Any) -> Iterator[tuple[int, ...]]:
        """The arrays of each length, shortest first; then those of each argument by itself.

        The rest are shared, as weights are. A wrong guess cannot pass the proof and harm a result.
        """
        arrays = _with_an_axis(leaves)
        lengths = sorted({len(leaves[position]) for position in arrays})
        groups = [arrays]
        start = 0
        for argument in structure.children[0].children + structure.children[1].children:
            stop = start + sum(1 for _ in trees.paths(argument))
            groups.append([position for position in arrays if start <= position < stop])
            start = stop
        found = (
            tuple([position for position in group if len(leaves[position]) == length])
            for group in groups
            for length in lengths
        )
        return filter(None, dict.fromkeys(found))


def _with_an_axis(leaves: list[Any]) -> list[int]:
    return [
        i for i, leaf in enumerate(leaves) if type(leaf) in (np.ndarray, np.memmap) and leaf.ndim
    ]


def _key(leaves: list[Any], structure: trees.Structure, batched: tuple[int, ...]) -> Hashable:
    return structure, *[
        (leaf.shape[1:], leaf.dtype) if position in batched else leaf_key(leaf)
        for position, leaf in enumerate(leaves)
    ]
