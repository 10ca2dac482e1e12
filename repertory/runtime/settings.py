"""Options for the runs that a block of code begins."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from repertory.actors.invocation import PLAIN, Event
from repertory.graph.running import RunOptions


class Settings(NamedTuple):
    options: RunOptions = PLAIN
    events: list[Event] | None = None

    def recording_to(self, events: list[Event]) -> Settings:
        return Settings(self.options._replace(collect_stats=True), events)


current_settings: contextvars.ContextVar[Settings | None]
current_settings = contextvars.ContextVar("repertory.settings", default=None)


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    token = current_settings.set(settings)
    try:
        yield
    finally:
        current_settings.reset(token)


def run_options(
    *,
    compile_first: bool | None = None,
    check_numerics: bool | None = None,
    run_all_kernels_inline: bool | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Set options for the runs that this task, and tasks that it starts, begin in a `with` block.

    With `compile_first`, a run waits for native code for its shapes: use it to warm a service up.
    With `check_numerics`, it fails at the first node to produce a NaN or an infinity.
    `run_all_kernels_inline` is passed on for custom ops and executors to read.
    """
    given = {
        "compile_first": compile_first,
        "check_numerics": check_numerics,
        "run_all_kernels_inline": run_all_kernels_inline,
    }
    outer = current_settings.get() or Settings()
    options = outer.options._replace(**{k: v for k, v in given.items() if v is not None})
    return using(outer._replace(options=options))
