"""Python's operators on a traced array. Each goes to its rule."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeAlias

_Method: TypeAlias = Callable[..., Any]


@functools.cache
def rules() -> Any:
    """There are many rules, so they are imported when the first function is traced."""
    return importlib.import_module("repertory.tracer.rules")


def _unary(name: str) -> _Method:
    return lambda a: rules().operators.unary(name, a)


def _binary(name: str) -> _Method:
    return lambda a, b: rules().operators.binary(name, a, b)


def _forms(name: str) -> tuple[_Method, _Method, _Method]:
    """Plain, reflected and in place."""
    plain = _binary(name)
    return plain, lambda a, b: plain(b, a), lambda a, b: rules().operators.in_place(name, a, b)


class Operand:
    __slots__ = ()

    __add__, __radd__, __iadd__ = _forms("add")
    __sub__, __rsub__, __isub__ = _forms("sub")
    __mul__, __rmul__, __imul__ = _forms("mul")
    __truediv__, __rtruediv__, __itruediv__ = _forms("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _forms("floordiv")
    __mod__, __rmod__, __imod__ = _forms("mod")
    __divmod__, __rdivmod__ = _forms("divmod")[:2]
    __pow__, __rpow__, __ipow__ = _forms("pow")
    __matmul__, __rmatmul__, __imatmul__ = _forms("matmul")
    __and__, __rand__, __iand__ = _forms("and")
    __or__, __ror__, __ior__ = _forms("or")
    __xor__, __rxor__, __ixor__ = _forms("xor")
    __lshift__, __rlshift__, __ilshift__ = _forms("lshift")
    __rshift__, __rrshift__, __irshift__ = _forms("rshift")
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _binary, ("eq", "ne", "lt", "le", "gt", "ge")
    )
    __neg__, __pos__, __abs__, __invert__ = map(_unary, ("neg", "pos", "abs", "invert"))
