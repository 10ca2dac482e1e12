"""Checks, on each call, that what a trace read from outside is still as it was."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory.errors import InvalidArgumentError
from repertory.graph.tensors import Array
from repertory.graph.trees import exact_key
from repertory.tracer.constants import is_immutable
from repertory.tracer.source import Source

MAX_CHECKED_BYTES = 10**6
MAX_CHECKED_ITEMS = 20_000

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether this is immutable data, all through."""
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return depth < 20 and all(is_plain(item, depth + 1) for item in value)
    return kind in _PLAIN or issubclass(kind, np.number | np.bool_ | np.str_ | np.dtype)


def _same(now: Any, then: Any) -> bool:
    return is_plain(now) and exact_key(now) == exact_key(then)


def _same_items(now: Iterable[Any], then: Sequence[Any]) -> bool:
    """The lengths are known to be equal."""
    return all(map(operator.is_, now, then)) or all(
        a is b or (is_plain(b) and _same(a, b)) for a, b in zip(now, then, strict=True)
    )


def _same_bytes(array: Array, then: bytes) -> bool:
    return then.startswith(array) if array.flags.c_contiguous else bool(array.tobytes() == then)


class Found(NamedTuple):
    """A value, the variable that holds it in the generated check, and the user's name for it."""

    value: Any
    code: str
    path: str


class Guards:
    """A list of conditions, compiled into one function."""

    def __init__(self) -> None:
        self.source = Source(same=_same, same_items=_same_items, same_bytes=_same_bytes)
        self.heavy: set[int] = set()
        """The constants and variables that it keeps alive, by `id`, which is thus never stale."""
        self._paths = ["something that it reads"]
        self._bytes: dict[str, int] = {}
        self._total_bytes = 0
        self._items: dict[str, int] = {}

    def fetch(self, value: Any, expression: str, path: str) -> Found:
        self._paths.append(path)
        self.source.lines.append(f"at = {len(self._paths) - 1}")
        return Found(value, self.source.assign(expression), path)

    def fixed(self, value: Any, path: str) -> Found:
        """For a value that is not looked up again."""
        return Found(value, self.source.constant(value), path)

    def fail_if(self, condition: str, path: str) -> None:
        self._paths.append(path)
        self.source.lines.append(f"if {condition}: return {len(self._paths) - 1}")

    def identical(self, found: Found) -> None:
        self.fail_if(f"{found.code} is not {self.source.constant(found.value)}", found.path)

    def same_type(self, found: Found) -> None:
        kind = self.source.constant(type(found.value))
        self.fail_if(f"type({found.code}) is not {kind}", found.path)

    def equal(self, found: Found) -> None:
        then = self.source.constant(found.value)
        self.fail_if(f"{found.code} is not {then} and not same({found.code}, {then})", found.path)

    def same_length(self, found: Found) -> None:
        self.fail_if(f"len({found.code}) != {len(found.value)}", found.path)

    def same_items(self, found: Found, expression: str, items: Iterable[Any]) -> None:
        """The items are the very same objects, or equal plain ones."""
        then = tuple(items)
        self._items[found.path] = self._items.get(found.path, 0) + len(then)
        self.fail_if(f"not same_items({expression}, {self.source.constant(then)})", found.path)

    def same_layout(self, found: Found) -> None:
        array, code, constant = found.value, found.code, self.source.constant
        self.same_type(found)
        self.fail_if(
            f"{code}.shape != {constant(array.shape)} or {code}.dtype != {constant(array.dtype)}",
            found.path,
        )

    def same_array(self, found: Found) -> None:
        array = found.value
        if is_immutable(array):
            self.identical(found)
            self.heavy.add(id(array))
            return
        self.same_layout(found)
        self._bytes[found.path] = array.nbytes
        self._total_bytes += array.nbytes
        if self._total_bytes > MAX_CHECKED_BYTES:
            return  # `compile` refuses, so there is no need for a copy.
        if array.dtype.kind == "O":
            self.same_items(found, f"{found.code}.flat", array.flat)
        elif array.dtype.kind in "biufc" and array.nbytes > 4096:
            then = self.source.constant(array.tobytes())
            self.fail_if(f"not same_bytes({found.code}, {then})", found.path)
        else:
            then = self.source.constant(array.tobytes())
            self.fail_if(f"{found.code}.tobytes() != {then}", found.path)

    def compile(self) -> Check:
        self._check_size()
        source = self.source
        body = [f"    {line}" for line in source.lines]
        source.lines = [
            "try:",
            "    at = 1",
            *body,
            "except Exception:",
            "    return at",
            "return 0",
        ]
        return Check(source.compile("changed"), self._paths, frozenset(self.heavy))

    def _check_size(self) -> None:
        if self._total_bytes > MAX_CHECKED_BYTES:
            largest = sorted(self._bytes, key=self._bytes.__getitem__, reverse=True)[:4]
            listed = ", ".join(f"{path} ({self._bytes[path]:,} bytes)" for path in largest)
            raise InvalidArgumentError(
                f"it reads arrays from outside that are too large to check for changes on every "
                f"call: {listed}; the limit is {MAX_CHECKED_BYTES:,} bytes in all. If they never "
                f"change, write `{largest[0]} = rp.constant({largest[0]})` where each is made, or "
                "give rp.constant a whole list or dict of them. Otherwise pass them as arguments, "
                "which costs no copy, or keep each in an rp.Variable"
            )
        if len(self._paths) // 4 + sum(self._items.values()) > MAX_CHECKED_ITEMS:
            largest_path = max(self._items, key=self._items.__getitem__, default=self._paths[-1])
            raise InvalidArgumentError(
                f"it reads more than {MAX_CHECKED_ITEMS:,} Python objects from outside, such as "
                f"those in {largest_path}: too many to check for changes on every call. Pass what "
                "it needs as arguments, or make numbers into an array with rp.constant"
            )


class Check(NamedTuple):
    changed: Callable[[], int]
    """Zero if nothing has changed, and otherwise a position in `paths`."""
    paths: Sequence[str]
    heavy: frozenset[int]

    def what_changed(self) -> str | None:
        position = self.changed()
        return self.paths[position] if position else None
