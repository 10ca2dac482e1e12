"""Wrappers that have a runtime's interface, and hooks around each run."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from repertory.actors.invocation import Invocation
from repertory.mailbox.call import Call
from repertory.runtime.dispatch import Runnable
from repertory.runtime.interface import RuntimeInterface
from repertory.runtime.profile import Profile
from repertory.runtime.settings import Settings, current_settings, run_options, using

_INTERFACE = ("instantiate", "run", "start", "release")
_RESERVED = ("target", "cancellation_manager", "done")


class RunAction(enum.Enum):
    PLAIN = "plain"
    DEBUG = "debug"
    """Fail at the first node to produce a NaN or an infinity."""
    PROFILE = "profile"


class RunRequest(NamedTuple):
    run_count: int
    """1 for the wrapper's first run."""
    fn: Runnable
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any


class RunOutcome(NamedTuple):
    action: RunAction
    result: Any
    error: BaseException | None
    profile: Profile | None


class DebugWrapper(RuntimeInterface):
    """Subclass it and override the hooks. It wraps a runtime, or anything like one, so it nests.

    Results and errors pass through unchanged. The hooks also see the calls of `map`, `prefetch`
    and `batcher`.
    """

    def __init__(self, runtime: Any) -> None:
        if not all(callable(getattr(runtime, method, None)) for method in _INTERFACE):
            raise TypeError(
                f"Expected type Runtime, or one with its {', '.join(_INTERFACE)}; got type "
                f"{type(runtime).__name__}"
            )
        self.runtime = runtime
        self.run_count = 0
        self.on_init(runtime)

    def on_init(self, runtime: Any) -> None:
        """Called once, at construction."""

    def on_run_start(self, request: RunRequest) -> RunAction:
        return RunAction.PLAIN

    def on_run_end(self, request: RunRequest, outcome: RunOutcome) -> None:
        """Called once for each run, however it ended."""

    async def run(self, fn: Runnable, /, *args: Any, **kwargs: Any) -> Any:
        with self._hooked(fn, args, kwargs) as end:
            result = await self.runtime.run(fn, *args, **kwargs)
        end(result, None)
        return result

    async def start(self, fn: Runnable, /, *args: Any, **kwargs: Any) -> Invocation:
        with self._hooked(fn, args, kwargs) as end:
            call: Invocation = await self.runtime.start(fn, *args, **kwargs)

        def report(call: Call[Any]) -> None:
            error = call.exception()
            end(None if error else call.result(), error)

        call.add_done_callback(report)
        return call

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "runtime"), name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.runtime!r})"

    @contextlib.contextmanager
    def _hooked(
        self, fn: Runnable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[Callable[[Any, BaseException | None], None]]:
        self.run_count += 1
        own = {name: value for name, value in kwargs.items() if name not in _RESERVED}
        request = RunRequest(self.run_count, fn, args, own, kwargs.get("target"))
        chosen = self.on_run_start(request)
        try:
            action = RunAction(chosen)
        except ValueError:
            raise ValueError(f"Invalid OnRunStartAction value: {chosen!r}") from None
        profile = Profile() if action is RunAction.PROFILE else None
        outer = current_settings.get() or Settings()

        def end(result: Any, error: BaseException | None) -> None:
            if profile is not None and outer.events is not None:
                outer.events.extend(profile.events)
            self.on_run_end(request, RunOutcome(action, result, error, profile))

        with contextlib.ExitStack() as stack:
            if profile is not None:
                stack.enter_context(using(outer.recording_to(profile.events)))
            elif action is RunAction.DEBUG:
                stack.enter_context(run_options(check_numerics=True))
            try:
                yield end
            except BaseException as error:
                end(None, error)
                raise


class CheckNumerics(DebugWrapper):
    """A run fails with an error that names the first node to produce a NaN or an infinity."""

    def on_run_start(self, request: RunRequest) -> RunAction:
        return RunAction.DEBUG
