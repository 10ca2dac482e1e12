"""Finds what a trace would freeze: random numbers, clocks, counters and files."""

from __future__ import annotations

import contextlib
import dis
import io
import itertools
import operator
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Set
from types import FrameType, GeneratorType
from typing import Any

from repertory.graph.attrs import attrs_key
from repertory.graph.function_def import NodeDef
from repertory.graph.library import FunctionLibrary
from repertory.tracer.guards import is_plain
from repertory.tracer.trace import refuse

WAY_OUT = (
    "A trace would freeze one value. Use rp.random with a key for random numbers, pass a time or a "
    "count as an argument, keep state in an rp.Variable made outside the function, or move this "
    "code into an @rp.kernel"
)

# Two traces in a row may well agree on `int(time.time())`, or on a coin from a new generator.
_TIMERS = ("time", "monotonic", "perf_counter", "process_time")
_CLOCKS = {*_TIMERS, *(f"{name}_ns" for name in _TIMERS)}
_CLOCKS |= {"localtime", "gmtime", "strftime", "ctime", "asctime", "now", "utcnow", "today"}
# NumPy and pandas read the clock in compiled code, for these words.
_MOMENTS = frozenset({"now", "today", "utcnow"})
_DATES = re.compile(r"datetime64.*|[<>=]?M8.*|(is_)?busday.*|Timestamp|to_datetime|date_range")
_FILES = re.compile(
    r"open|imread|read_.*|load.*|genfromtxt|fromfile|memmap|exists|is_?(file|dir)|stat"
    r"|get(size|mtime)|(list|scan|iter)dir|r?glob|walk"
)
_FILE_CALLS = (open, os.stat, os.listdir, os.scandir)
_ENTROPY = frozenset({"default_rng", "urandom", "secrets", "SystemRandom", "uuid4"})


@contextlib.contextmanager
def refusing_the_outside_world(names: Set[str], files: Set[str], texts: Set[str]) -> Iterator[None]:
    """Watch this thread's calls, if the code has any of the names that would warrant it.

    `files` hold that code. The garbage collector may run other code on this thread at any time.
    """
    # A RandomState draws entropy before it takes its seed.
    watches_entropy = bool(names & _ENTROPY) and "RandomState" not in names
    watches_files = any(map(_FILES.fullmatch, names))
    watches_dates = not _MOMENTS.isdisjoint(map(str.lower, texts | names))
    if (
        not (names & _CLOCKS or watches_files or watches_entropy or watches_dates)
        or sys.getprofile() is not None
    ):
        yield
        return

    def watch(frame: FrameType, event: str, function: Any) -> None:
        is_own = frame.f_code.co_filename in files
        if event == "call" and is_own and watches_dates and (line := _line_with_a_date(frame)):
            refuse(f"it reads the clock. {WAY_OUT}", source=line)
        if event != "c_call":
            return
        if is_own and function.__name__ in _CLOCKS and _is_clock(function):
            refuse(f"it reads the clock. {WAY_OUT}")
        elif function.__name__ == "urandom" and watches_entropy:
            refuse(f"it draws random numbers with no seed. {WAY_OUT}")
        elif watches_files and function in _FILE_CALLS and not _is_housekeeping(frame):
            refuse(
                "it reads a file, which a trace would do once. Do that outside, or in an @rp.kernel"
            )

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


def _line_with_a_date(frame: FrameType) -> str:
    for instruction in dis.get_instructions(frame.f_code):
        word, positions = instruction.argval, instruction.positions
        if type(word) is str and _DATES.fullmatch(word) and positions is not None:
            return f"{frame.f_code.co_filename}:{positions.lineno}"
    return ""


def _is_housekeeping(frame: FrameType) -> bool:
    """Python looks at files to import a module, to quote a line in a warning, and to log."""
    modules = {outer.f_globals.get("__name__") for outer, _ in traceback.walk_stack(frame)}
    return bool(modules & {"importlib._bootstrap", "linecache", "logging"})


def _is_clock(function: Any) -> bool:
    return function.__module__ == "time" or isinstance(function.__self__, type)


def generator_states(generators: Mapping[str, Any], names: Set[str]) -> dict[str, object]:
    """An iterator that hides its position counts as moved, if the code has the means to move it."""
    may_advance = bool(names & {"next", "__next__", "islice"})
    return {
        path: object() if may_advance and _hides_its_position(generator) else _state(generator)
        for path, generator in generators.items()
    }


def _hides_its_position(generator: Any) -> bool:
    shows_it = isinstance(generator, GeneratorType | itertools.count | io.IOBase)
    return isinstance(generator, Iterator) and not (
        shows_it or hasattr(generator, "__length_hint__")
    )


def _state(generator: Any) -> str:
    if type(generator) is GeneratorType and (frame := generator.gi_frame) is not None:
        return repr([frame.f_lasti, *filter(is_plain, frame.f_locals.values())])
    if isinstance(generator, Iterator):
        return f"{generator!r} {operator.length_hint(generator)}"
    if hasattr(generator, "get_state"):
        return repr(generator.get_state(legacy=False))
    if hasattr(generator, "getstate"):
        with contextlib.suppress(NotImplementedError):  # SystemRandom has none.
            return repr(generator.getstate())
    return repr(getattr(getattr(generator, "bit_generator", generator), "state", None))


def first_difference(one: FunctionLibrary, other: FunctionLibrary) -> str | None:
    """Where the user wrote the first node that differs, "" if that is unknown, or else None."""
    for before, after in zip(one, other, strict=False):
        if before is after:
            continue
        for position, (old, new) in enumerate(zip(before.nodes, after.nodes, strict=False)):
            if _key(old) != _key(new):
                return _source_of(new, after.nodes[position + 1 :])
        if len(before.nodes) != len(after.nodes) or before.ret != after.ret:
            return ""
    return None if len(one) == len(other) else ""


def _key(node: NodeDef) -> Any:
    return (node.name, node.op, node.inputs, attrs_key(node.attrs), node.device)


def _source_of(node: NodeDef, later: tuple[NodeDef, ...]) -> str:
    """A constant is made just before the node that uses it."""
    if node.op == "Const":
        users = (n for n in later if any(i.partition(":")[0] == node.name for i in n.inputs))
        return next(users, node).source
    return node.source
