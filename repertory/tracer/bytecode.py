"""What a function's code can read from outside itself."""

from __future__ import annotations

import dis
import itertools
import weakref
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ADDS_TO_A_LOG = ("append", "add", "extend", "appendleft")


class Step(NamedTuple):
    """`.key`, or `[key]` for a constant key."""

    is_item: bool
    key: Any


class Chain(NamedTuple):
    """A global or a closure cell, and the steps that the code takes straight from it."""

    is_global: bool
    name: str
    steps: tuple[Step, ...]
    is_tally: bool


class Reads(NamedTuple):
    chains: tuple[Chain, ...]
    attributes: frozenset[str]
    """Every attribute name that it reads from anything, but for those in `tallied`."""
    tallied: frozenset[str]
    imports: tuple[str, ...]


_known: weakref.WeakKeyDictionary[CodeType, Reads] = weakref.WeakKeyDictionary()


def reads_of(code: CodeType) -> Reads:
    """This covers nested functions.

    A tally is the target of `calls += 1` or of `calls.append(x)`: what is read there goes nowhere
    but back.
    """
    if (known := _known.get(code)) is None:
        chains: list[Chain] = []
        attributes: dict[bool, set[str]] = {False: set(), True: set()}
        imports: list[str] = []
        for inner, cells in _with_nested(code, frozenset(code.co_freevars)):
            instructions = [i for i in dis.get_instructions(inner) if i.opname != "EXTENDED_ARG"]
            tallies = _tally_starts(instructions)
            for position, instruction in enumerate(instructions):
                name, argument = instruction.opname, instruction.argval
                is_tally = _start(instruction) in tallies
                if name in _LOADS_GLOBAL or (name in _LOADS_CELL and argument in cells):
                    steps = tuple(_steps(instructions, position + 1))
                    chains.append(Chain(name in _LOADS_GLOBAL, argument, steps, is_tally))
                elif name in (*_LOADS_ATTRIBUTE, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                    attributes[is_tally].add(argument)
                elif name == "IMPORT_NAME":
                    imports.append(argument)
                elif name == "MATCH_CLASS":
                    attributes[False].add("__dict__")
        known = _known[code] = Reads(
            tuple(dict.fromkeys(chains)),
            frozenset(attributes[False]),
            frozenset(attributes[True]),
            tuple(imports),
        )
    return known


def rebinds_outer_names(code: CodeType) -> bool:
    """Whether it assigns to a name that it declares `global` or `nonlocal`."""
    return any(
        instruction.opname == "STORE_GLOBAL"
        or (instruction.opname == "STORE_DEREF" and instruction.argval in cells)
        for inner, cells in _with_nested(code, frozenset(code.co_freevars))
        for instruction in dis.get_instructions(inner)
    )


def only_called(code: CodeType) -> set[str]:
    """The global names that it calls and does nothing else with."""
    uses: dict[str, bool] = {}
    for inner, _ in _with_nested(code, frozenset()):
        for instruction in dis.get_instructions(inner):
            if instruction.opname in _LOADS_GLOBAL:
                is_call = instruction.opname == "LOAD_GLOBAL" and "NULL" in instruction.argrepr
                uses[instruction.argval] = uses.get(instruction.argval, True) and is_call
    return {name for name, is_only_called in uses.items() if is_only_called}


def _with_nested(
    code: CodeType, cells: frozenset[str]
) -> Iterator[tuple[CodeType, frozenset[str]]]:
    """Each code object, with the names that in it mean the outermost function's closure cells."""
    yield code, cells
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant, cells.intersection(constant.co_freevars))


def _steps(instructions: Sequence[dis.Instruction], position: int) -> Iterator[Step]:
    while position + 1 < len(instructions):
        this, following = instructions[position : position + 2]
        if this.opname in _LOADS_ATTRIBUTE:
            yield Step(False, this.argval)
            position += 1
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and (
            following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        ):
            yield Step(True, this.argval)
            position += 2
        else:
            return


def _start(instruction: dis.Instruction) -> tuple[int, int] | None:
    """Where its expression begins in the source, if Python has kept that."""
    positions = instruction.positions
    if positions is None or positions.lineno is None or not positions.col_offset:
        return None
    return positions.lineno, positions.col_offset


def _tally_starts(instructions: Sequence[dis.Instruction]) -> set[tuple[int, int]]:
    """The loads that lead to a tally's target begin where its statement does."""
    starts = set()
    last_attribute: dict[Any, str] = {}
    for instruction, following in itertools.pairwise(instructions):
        if (start := _start(instruction)) is None:
            continue
        if instruction.opname in _LOADS_ATTRIBUTE:
            last_attribute[start] = instruction.argval
        is_update = instruction.opname == "BINARY_OP" and instruction.argrepr in ("+=", "-=")
        is_statement = instruction.opname == "CALL" and following.opname == "POP_TOP"
        if is_update or (is_statement and last_attribute.get(start) in _ADDS_TO_A_LOG):
            starts.add(start)
    return starts
