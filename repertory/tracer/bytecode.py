"""What a function's code can read from outside itself."""

from __future__ import annotations

import bisect
import dis
import itertools
import operator
import re
import weakref
from collections.abc import Iterable, Iterator, Sequence, Set
from types import CodeType, FrameType
from typing import Any, NamedTuple

CALLED = "()"
ATTRIBUTE_FUNCTIONS = frozenset({"getattr", "hasattr"})

_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_CALLS = ("PRECALL", "CALL")
_OFFSET = operator.attrgetter("offset")
_FIELD = re.compile(r"{([^{}:!]*)")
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
    texts: frozenset[str]
    compared_by_identity: frozenset[type]
    """What stands to the right of an `is`: the type of a constant, or `object` for a variable."""


_known: weakref.WeakKeyDictionary[CodeType, Reads] = weakref.WeakKeyDictionary()


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]


def reads_of(code: CodeType) -> Reads:
    """This covers nested functions.

    A tally is the target of `calls += 1` or of `calls.append(x)`: what is read there goes nowhere
    but back.
    """
    if (known := _known.get(code)) is None:
        chains: list[Chain] = []
        attributes: dict[bool, set[str]] = {False: set(), True: set()}
        imports: list[str] = []
        texts: set[str] = set()
        compared: set[type] = set()
        for inner, cells in _with_nested(code, frozenset(code.co_freevars)):
            instructions = instructions_of(inner)
            texts |= texts_in(inner.co_consts)
            tallies = _tally_starts(instructions)
            for position, instruction in enumerate(instructions):
                name, argument = instruction.opname, instruction.argval
                is_tally = start_of(instruction) in tallies
                if name in _LOADS_GLOBAL or (name in _LOADS_CELL and argument in cells):
                    steps = tuple(_steps(instructions, position + 1))
                    chains.append(Chain(name in _LOADS_GLOBAL, argument, steps, is_tally))
                    if argument in ATTRIBUTE_FUNCTIONS:
                        attributes[False].add(_name_asked_for(instructions, position) or "__dict__")
                elif name in (*_LOADS_ATTRIBUTE, "LOAD_SUPER_ATTR", "IMPORT_FROM"):
                    attributes[is_tally].add(argument)
                elif name == "IMPORT_NAME":
                    imports.append(argument)
                elif name == "IS_OP" and (right := instructions[position - 1]).arg is not None:
                    is_variable = right.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
                    compared.add(object if is_variable else type(right.argval))
                elif name == "MATCH_CLASS":
                    attributes[False].add("__dict__")
        known = _known[code] = Reads(
            tuple(dict.fromkeys(chains)),
            frozenset(attributes[False]),
            frozenset(attributes[True]),
            tuple(imports),
            frozenset(texts),
            frozenset(compared),
        )
    return known


def texts_in(values: Iterable[Any]) -> set[str]:
    """The strings among these, and in their tuples."""
    found = set()
    for value in values:
        if type(value) is str:
            found.add(value)
        elif type(value) in (tuple, frozenset):
            found |= texts_in(value)
    return found


def fields_in(template: str) -> list[str]:
    """The attributes that `template.format` would read, as `rate` for "{0.rate}"."""
    return [name for field in _FIELD.findall(template) for name in re.findall(r"\.(\w+)", field)]


def rebound_names(code: CodeType) -> set[str]:
    """Those that it declares `global` or `nonlocal`, and assigns to."""
    return {
        instruction.argval
        for inner, cells in _with_nested(code, frozenset(code.co_freevars))
        for instruction in dis.get_instructions(inner)
        if instruction.opname == "STORE_GLOBAL"
        or (instruction.opname == "STORE_DEREF" and instruction.argval in cells)
    }


def with_calls_marked(code: CodeType, callees: Set[str]) -> CodeType:
    """A copy that adds `CALLED` to the name of a global where it calls one of `callees`, a
    class or a class's function through it: in `int(x)`, `np.int8(x)`, `Model()` and `Model.f(x)`,
    but not in `x.astype(int)`."""
    names, changed = list(code.co_names), bytearray(code.co_code)
    instructions = instructions_of(code)
    calls = {start_of(i) for i in instructions if i.opname.startswith("CALL")} - {None}
    for load, following in itertools.pairwise(instructions):
        if load.opname != "LOAD_GLOBAL" or start_of(load) not in calls or load.arg is None:
            continue
        if load.argval.endswith(CALLED):  # The function was defined inside such a copy.
            continue
        is_member = following.opname in _LOADS_ATTRIBUTE
        may_be_class = load.argval.lstrip("_")[:1].isupper()
        if may_be_class or (following if is_member else load).argval in callees:
            marked = load.argval + CALLED
            names += [marked] * (marked not in names)
            if (operand := names.index(marked) << 1 | load.arg & 1) < 256:
                changed[load.offset + 1] = operand
    constants = [
        with_calls_marked(c, callees) if type(c) is CodeType else c for c in code.co_consts
    ]
    return code.replace(co_code=bytes(changed), co_names=tuple(names), co_consts=tuple(constants))


def answer_that_goes_on(frame: FrameType, is_equality: bool) -> bool | None:
    """For a frame that is testing a condition, as in `assert ok` or `if bad: raise`: the answer
    that it needs so as not to raise. None if it is doing anything else."""
    code = instructions_of(frame.f_code)
    position = bisect.bisect_right(code, frame.f_lasti, key=_OFFSET) - 1
    # `a.shape != b.shape` asks whether each pair of items is equal.
    is_reversed = is_equality and code[position].argval == "!="
    position += code[position].opname in ("TO_BOOL", "COMPARE_OP")
    jump = code[position]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_if = jump.opname.endswith("TRUE")
    if _must_raise(code, position + 1):
        return jumps_if != is_reversed
    target = bisect.bisect_left(code, jump.argval, key=_OFFSET)
    return jumps_if == is_reversed if _must_raise(code, target) else None


def is_in_a_call(frame: FrameType) -> bool:
    """Whether compiled code stands between this frame and the one above it."""
    code = instructions_of(frame.f_code)
    return "CALL" in code[bisect.bisect_right(code, frame.f_lasti, key=_OFFSET) - 1].opname


def _must_raise(code: Sequence[dis.Instruction], position: int) -> bool:
    resumes_at = 0
    for instruction in code[position:]:
        if instruction.offset < resumes_at:
            continue
        if instruction.opname == "JUMP_FORWARD":
            resumes_at = instruction.argval
        elif any(end in instruction.opname for end in ("JUMP", "RETURN", "RAISE", "YIELD", "FOR_")):
            return instruction.opname == "RAISE_VARARGS"
    return False


def _with_nested(
    code: CodeType, cells: frozenset[str]
) -> Iterator[tuple[CodeType, frozenset[str]]]:
    """Each code object, with the names that in it mean the outermost function's closure cells."""
    yield code, cells
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _with_nested(constant, cells.intersection(constant.co_freevars))


def _ends_call_of(callee: dis.Instruction, instruction: dis.Instruction) -> bool:
    return instruction.opname in _CALLS and start_of(callee) in {start_of(instruction)} - {None}


def _name_asked_for(instructions: Sequence[dis.Instruction], position: int) -> str | None:
    """The name in a plain `getattr(a.b, "name", default)`, whose function is loaded here."""
    callee, *rest = instructions[position : position + 10]
    rest = list(itertools.dropwhile(lambda i: i.opname in _LOADS_ATTRIBUTE, rest[1:]))
    if len(rest) < 3 or rest[0].opname != "LOAD_CONST" or type(rest[0].argval) is not str:
        return None
    has_default = rest[1].opname.startswith("LOAD_") and rest[1].opname not in _LOADS_ATTRIBUTE
    return rest[0].argval if _ends_call_of(callee, rest[1 + has_default]) else None


def _steps(instructions: Sequence[dis.Instruction], position: int) -> Iterator[Step]:
    before = instructions[position - 2]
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
            if before.argval == "len" and _ends_call_of(before, this):
                yield Step(False, "__len__")
            return


def start_of(instruction: dis.Instruction) -> tuple[int, int] | None:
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
        if (start := start_of(instruction)) is None:
            continue
        if instruction.opname in _LOADS_ATTRIBUTE:
            last_attribute[start] = instruction.argval
        is_update = instruction.opname == "BINARY_OP" and instruction.argrepr in ("+=", "-=")
        is_statement = instruction.opname == "CALL" and following.opname == "POP_TOP"
        if is_update or (is_statement and last_attribute.get(start) in _ADDS_TO_A_LOG):
            starts.add(start)
    return starts
