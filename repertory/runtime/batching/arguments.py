"""Taking calls' arguments apart, joining them, and cutting a batch's results up again."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from repertory.graph import trees
from repertory.graph.tensors import Array

Widths: TypeAlias = Sequence[int | None]
"""For each array of a result: how much of axis 0 one row has, or None if all callers get all."""

_shape_and_dtype = operator.attrgetter("shape", "dtype")
_ONLY_ARRAYS = {np.ndarray}


def take_apart_quickly(args: Any, kwargs: Any) -> tuple[Hashable, Sequence[Array]] | None:
    """A key and the leaves, for the usual calls: arrays by position, by keyword or in one dict."""
    names: Any = None
    if kwargs:
        names, args = (None, *kwargs), (*args, *kwargs.values())
    elif len(args) == 1:
        (x,) = args
        if type(x) is np.ndarray:
            return (x.shape, x.dtype), args
        if type(x) is dict:
            names, args = ((), *x), (*x.values(),)
    if {*map(type, args)} != _ONLY_ARRAYS:
        return None
    return (names, *map(_shape_and_dtype, args)), args


def leaf_key(leaf: Any) -> Any:
    """Calls that differ only in what this leaves out can share a proof."""
    if isinstance(leaf, np.ndarray):
        return type(leaf), leaf.shape, leaf.dtype
    return type(leaf) if isinstance(leaf, float | complex | np.number) else identity(leaf)


def identity(leaf: Any) -> Hashable:
    """Equal for two values that one can stand for the other. The caller keeps `leaf` alive."""
    if leaf is None or isinstance(leaf, int | float | complex | str | bytes | np.generic):
        return trees.exact_key(leaf)
    if type(leaf) is np.ndarray and not leaf.ndim and not leaf.dtype.hasobject:
        return leaf.dtype, leaf.tobytes()
    return id(leaf)


def join(calls: Sequence[Sequence[Any]], batched: Sequence[int]) -> list[Any]:
    leaves = list(calls[0])
    if len(calls) > 1:
        for position in batched:
            leaves[position] = np.concatenate([call[position] for call in calls])
    return leaves


def cut(results: Sequence[Any], widths: Widths, counts: Sequence[int]) -> list[Any]:
    """Share out the results of consecutive runs among callers with `counts` rows, as copies."""
    leaves, structure = trees.flatten(results[0])
    if len(results) > 1:
        every = list(zip(*[trees.flatten(result)[0] for result in results], strict=True))
    remaining = iter(widths)
    columns = []
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, np.ndarray):
            columns.append([leaf] * len(counts))
        elif (width := next(remaining)) is None:
            columns.append([leaf.copy() for _ in counts])
        else:
            whole = leaf if len(results) == 1 else np.concatenate(every[position])
            stop = 0
            columns.append([whole[stop : (stop := stop + n * width)].copy() for n in counts])
    if structure is None:
        return columns[0]
    if not columns:
        return [trees.unflatten(structure, ()) for _ in counts]
    if structure.kind is dict and structure.children == (None,):
        (name,) = structure.labels
        return [{name: part} for part in columns[0]]
    if not any(structure.children):
        return [trees.assemble(structure, [*parts]) for parts in zip(*columns, strict=True)]
    return [trees.unflatten(structure, parts) for parts in zip(*columns, strict=True)]
