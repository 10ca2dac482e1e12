"""Traces a Python function for one call's arguments, and makes sure that the trace is true."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from repertory import errors
from repertory.errors import InvalidArgumentError
from repertory.graph import trees
from repertory.graph.attrs import FunctionRef
from repertory.graph.instantiate import add_graph
from repertory.graph.passes import prune
from repertory.graph.tensors import TensorSpec
from repertory.mailbox.breathing import breathe
from repertory.tracer import repeatability
from repertory.tracer.arguments import Arguments, first_places
from repertory.tracer.array import TracedArray, read_only, stand_in
from repertory.tracer.captures import Captures
from repertory.tracer.function_object import ConcreteFunction
from repertory.tracer.given_dtypes import USE_NATIVE_ORDER, note_array
from repertory.tracer.guards import Check
from repertory.tracer.results import Results
from repertory.tracer.trace import Attempt, Trace, recording, refuse
from repertory.tracer.user_code import line_of_failure, quote
from repertory.tracer.widening import check_copies, widened, would_notice_stand_ins

_MAX_ROUNDS = 4  # Other threads may change what the function reads while it is being traced.
_MAX_PINNED_ONE_BY_ONE = 8  # Each costs a trace.


class Recorded(NamedTuple):
    concrete: ConcreteFunction
    check: Check
    pinned: frozenset[int]
    """The scalar arguments whose values Python needed. The trace holds for those values only."""
    by_identity: bool
    """Whether the code may ask if two arguments are the same array, as in `if y is x`."""


class _Run(NamedTuple):
    attempt: Attempt
    ref: FunctionRef
    results: Results
    specs: Sequence[TensorSpec]


def graph_name(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_") or "function"


def _innermost(function: Any) -> Any:
    function = inspect.unwrap(function)
    return _innermost(function.func) if type(function) is functools.partial else function


class Recorder:
    def __init__(self, function: Callable[..., Any], name: str, arguments: Arguments) -> None:
        self._function = function
        self._name = name
        self._arguments = arguments
        self._names = arguments.names(function)
        self._pinned: frozenset[int] = frozenset()
        self._is_widened = False
        self._compared: set[type] = set()
        self._source = ""  # Where it went wrong.

    def record(self) -> Recorded:
        before = None
        try:
            self._arguments.check(self._names)
            before = self._captures()
            self._is_widened = would_notice_stand_ins(before.globals, before.names)
            self._compared = before.compared_by_identity
            return self._record_until_repeated(before)
        except (Exception, SystemExit) as exception:
            # No local holds the new error: with its traceback, that would keep the arguments.
            raise self._failure(exception, before)  # noqa: B904

    def _failure(self, exception: BaseException, before: Captures | None) -> errors.Error:
        error = errors.from_exception(exception)
        if before is not None and (replaced := before.restore()):
            error = InvalidArgumentError(
                f"it stores a traced array in {replaced[0]}, which would not happen when the "
                "trace runs; the old value has been put back. Return the new value, or keep "
                f"it in an rp.Variable. ({error})"
            )
        source = self._source or line_of_failure(exception) or self._definition()
        place = f"function {self._name!r}" + (f", {quote(source)}" if source else "")
        failure = error.reworded(f"Cannot trace {self._name}: {error}").within(place)
        failure.__cause__ = error.__cause__
        return failure.with_traceback(exception.__traceback__)

    def _definition(self) -> str:
        code = getattr(_innermost(self._function), "__code__", None)
        return f"{code.co_filename}:{code.co_firstlineno}" if code else ""

    def _captures(self) -> Captures:
        return Captures(
            [(self._name, self._function), *self._arguments.objects(self._names)],
            self._arguments.leaves,
        )

    def _record_until_repeated(self, before: Captures) -> Recorded:
        previous = self._run_until_accepted(before)
        for _ in range(_MAX_ROUNDS):
            captures = self._captures()
            check = captures.guards.compile()
            look = functools.partial(
                repeatability.generator_states, captures.generators, captures.names
            )
            states = look()
            run = self._run_until_accepted(before, captures)
            difference = self._difference(previous, run)
            changed = check.what_changed()
            for path, state in look().items():
                changed = changed if state == states[path] else f"the state of {path}"
            if difference is None and changed is None:
                self._check_open_types(run)
                self._check_open_order(run)
                library, variables = run.attempt.library, run.attempt.variables
                concrete = ConcreteFunction(library, run.ref, run.results.packer(), variables)
                concrete.context_vars = tuple(captures.context_vars)
                return Recorded(concrete, check, self._pinned, object in self._compared)
            previous = run
        self._source = difference or ""
        cause = f"{changed} changes each time it runs" if changed else "it differs from run to run"
        raise InvalidArgumentError(f"{cause}. {repeatability.WAY_OUT}")

    def _check_open_types(self, run: _Run) -> None:
        """A type that depends on values must make no difference to the results' types."""
        if not run.attempt.open_type:
            return
        with contextlib.suppress(Exception):
            other = self._run(Attempt(widened=True, tries_other_types=True))
            if (other.results.form, other.specs) == (run.results.form, run.specs):
                return
        self._source = run.attempt.open_type
        raise InvalidArgumentError(
            "max and min give one of their arguments, so here the type of the result depends on "
            "values. Use np.maximum or np.minimum"
        )

    def _check_open_order(self, run: _Run) -> None:
        """A byte order that had to be guessed must make no difference at all."""
        if not run.attempt.open_order:
            return
        with contextlib.suppress(Exception):
            other = self._run(Attempt(widened=self._is_widened, tries_other_order=True))
            if other.attempt.refusal is None and self._difference(run, other) is None:
                return
        self._source = run.attempt.open_order
        raise InvalidArgumentError(USE_NATIVE_ORDER)

    @staticmethod
    def _difference(one: _Run, other: _Run) -> str | None:
        if one.results.form != other.results.form:
            return ""
        return repeatability.first_difference(one.attempt.library, other.attempt.library)

    def _run_until_accepted(self, before: Captures, watched: Captures | None = None) -> _Run:
        """A refusal may be got round by fixing a scalar's value, or by widening."""
        seen = (watched.names, watched.files, watched.texts) if watched else (set(),) * 3
        while True:
            attempt = Attempt(widened=self._is_widened)
            try:
                with repeatability.refusing_the_outside_world(*seen):
                    run = self._run(attempt)
                if attempt.refusal is None:
                    return run
            except Exception:
                if attempt.refusal is None:
                    raise
            if watched or (self._is_widened and not attempt.needed_values):
                kind, message, self._source = attempt.refusal
                raise kind(message)
            before.restore()
            # Widening comes first: it may make the value unnecessary.
            if self._is_widened:
                self._pinned |= attempt.needed_values
            if len(self._pinned) > _MAX_PINNED_ONE_BY_ONE:
                self._pinned |= set(attempt.scalars.values())
            self._is_widened = True

    def _run(self, attempt: Attempt) -> _Run:
        trace = Trace(attempt)
        with contextlib.closing(trace), recording(trace), np.errstate(all="ignore"):
            leaves = [
                leaf if self._arguments.is_input(position) else widened(leaf)
                for position, leaf in enumerate(self._arguments.leaves)
            ]
            for position in self._arguments.inputs(self._pinned):
                leaves[position] = self._stand_in(trace, position)
            if object in self._compared:
                leaves = [leaves[place] for place in first_places(*self._arguments.leaves)]
            args, kwargs = given = trees.unflatten(self._arguments.structure, leaves)
            returned = widened(self._function)(*args, **kwargs)
            self._check_containers(given, leaves)
            breathe()  # The function may have swallowed a cancel.
            check_copies()
            if attempt.has_python_bool and bool in self._compared:
                raise refuse(
                    "`is True` and `is False` cannot test a traced bool. Use == or rp.cond"
                )
            results = Results(returned)
            graph = trace.builder.finish(graph_name(self._name), results.values_of(returned))
        return _Run(attempt, add_graph(attempt.library, prune(graph)), results, graph.output_specs)

    def _stand_in(self, trace: Trace, position: int) -> TracedArray:
        leaf, name = self._arguments.leaves[position], self._names[position]
        value = trace.builder.argument(graph_name(name), self._arguments.spec(position))
        array = stand_in(value, leaf)
        if isinstance(leaf, np.ndarray):
            note_array(leaf)
            array.given_dtype = leaf.dtype
        else:
            trace.attempt.scalars[value.node.name] = position
        return read_only(
            array,
            f"it writes to its argument {name}, or to a view of it, and arguments are never "
            "written to. Write to a .copy(), or use x = x + y in place of x += y",
        )

    def _check_containers(self, given: Any, leaves: list[Any]) -> None:
        now, structure = trees.flatten(given)
        if structure != self._arguments.structure or not all(map(operator.is_, now, leaves)):
            raise refuse(
                "it changes a list, dict or dataclass among its arguments, which would not happen "
                "when the trace runs. Change a copy, such as dict(params), and return that"
            )
