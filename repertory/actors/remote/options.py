"""How workers are started, watched and restarted."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from repertory.errors import InvalidArgumentError

_FIRST_BACKOFF = 0.1


def require_modules(what: str, names: object) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"{what} is a list of module names, not {names!r}")
    for name in names:
        if name.endswith(".py") or "/" in name or not all(name.split(".")):
            raise InvalidArgumentError(f"{what} takes a name as `import` does, and not {name!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    """Times are in seconds."""

    threads: int | None = None
    """For each worker's kernels. By default, as the environment says, or a share of the cores."""
    imports: Sequence[str] = ()
    """Modules that each local worker imports as it starts, such as those that register ops."""
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Added to each local worker's environment."""
    kill_after: float | None = None
    """Kill a local worker if a cancelled call has not stopped in this time. Its state is lost."""
    start_timeout: float = 60.0
    """For a local worker to start, or for Ray to place one."""
    connect_timeout: float = 10.0
    """For a worker at an address to answer."""
    heartbeat_interval: float = 1.0
    heartbeat_timeout: float = 10.0
    """A worker that is silent for this long, or a local one that is stopped, is given up."""
    max_backoff: float = 5.0
    """The longest pause between attempts to restart or to reconnect."""

    def __post_init__(self) -> None:
        times = "start_timeout connect_timeout heartbeat_interval heartbeat_timeout max_backoff"
        for name in times.split() + ([] if self.kill_after is None else ["kill_after"]):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 < value < math.inf:
                raise InvalidArgumentError(f"{name} must be a positive time, not {value!r}")
        if self.heartbeat_timeout < 2 * self.heartbeat_interval:
            # Lowering only the timeout should just work.
            object.__setattr__(self, "heartbeat_interval", self.heartbeat_timeout / 4)
        if self.threads is not None and (type(self.threads) is not int or self.threads < 1):
            raise InvalidArgumentError(f"threads must be a positive integer, not {self.threads!r}")
        require_modules("imports", self.imports)
        pairs = self.environment.items() if isinstance(self.environment, Mapping) else [(0, 0)]
        if not all(isinstance(name, str) and isinstance(value, str) for name, value in pairs):
            raise InvalidArgumentError("environment must map strings to strings")

    def backoff(self, failures: int) -> float:
        """The pause after this many failures in a row. The first retry is made at once."""
        if failures <= 1:
            return 0.0
        return min(self.max_backoff, _FIRST_BACKOFF * 2.0 ** min(failures - 2, 64))
