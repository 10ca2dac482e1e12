"""Opening a runtime: its devices, its workers and its limits."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, Literal

from repertory.actors.device import DeviceActor
from repertory.actors.router import Limits, Router
from repertory.errors import InvalidArgumentError
from repertory.graph.library import FunctionLibrary
from repertory.mailbox.loop import current_loop
from repertory.runtime.core import Runtime

LOCAL_TASK = "/job:localhost/replica:0/task:0"
MAX_DEVICES = 4096


@contextlib.asynccontextmanager
async def open_runtime(
    *,
    cpus: int = 1,
    workers: int = 0,
    library: FunctionLibrary | None = None,
    cluster: Any = None,
    credentials: Any = None,
    worker_options: Any = None,
    max_calls: int = 256,
    max_bytes: int = 2**30,
    on_overload: Literal["wait", "shed"] = "wait",
    grace: float = 2.0,
    metadata: Mapping[str, Any] | None = None,
) -> AsyncIterator[Runtime]:
    """Open a runtime for the length of an `async with` block.

    It has `cpus` devices that are threads of this process, `workers` that are processes of their
    own, and one for each address of `cluster`, reached with `credentials`.

    Each device accepts `max_calls` calls and `max_bytes` of arguments at once. Further callers
    wait their turn or, with `on_overload="shed"`, get ResourceExhaustedError. On the way out, each
    stage of closing waits `grace` seconds at most. Kernels can read `metadata`.
    """
    _require_count("cpus", cpus, 1, MAX_DEVICES)
    _require_count("workers", workers, 0, MAX_DEVICES)
    _require_count("max_calls", max_calls, 1, 2**63)
    _require_count("max_bytes", max_bytes, 1, 2**63)
    if on_overload not in ("wait", "shed"):
        raise InvalidArgumentError(f"on_overload is 'wait' or 'shed', not {on_overload!r}")
    if library is not None and not isinstance(library, FunctionLibrary):
        raise InvalidArgumentError(f"library must be a FunctionLibrary, not {library!r:.80}")
    router = Router(
        current_loop(),
        FunctionLibrary() if library is None else library,
        limits=Limits(max_calls, max_bytes, shed_load=on_overload == "shed"),
        metadata=metadata,
    )
    for number in range(cpus):
        name = f"{LOCAL_TASK}/device:CPU:{number}"
        router.add_endpoint(
            DeviceActor(router.loop, name, router, budget=router.budget, metadata=router.metadata)
        )
    async with Runtime(router, grace) as runtime:
        if workers or cluster is not None:
            from repertory.actors.remote import open_links

            await open_links(
                router,
                workers=workers,
                cluster=cluster,
                credentials=credentials,
                options=worker_options,
            )
        yield runtime


def _require_count(name: str, value: Any, least: int, most: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        raise InvalidArgumentError(
            f"{name} must be a whole number from {least} to {most}, not {value!r}"
        )
