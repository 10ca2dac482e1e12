"""Opening a runtime: its devices, its workers and its limits."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import AsyncIterator, Mapping
from typing import Any, Literal

from repertory.actors.device import DeviceActor
from repertory.actors.router import Limits, Router
from repertory.errors import InvalidArgumentError
from repertory.executors.xla import devices as xla_devices
from repertory.graph.library import FunctionLibrary
from repertory.mailbox.loop import current_loop
from repertory.runtime.core import Runtime

LOCAL_TASK = "/job:localhost/replica:0/task:0"
MAX_DEVICES = 4096


@contextlib.asynccontextmanager
async def open_runtime(
    *,
    cpus: int = 1,
    gpus: int | None = None,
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
    own, and one for each address of `cluster`, reached with `credentials`. Each GPU that JAX sees
    is a device too, or only the first `gpus` of them.

    Each device accepts `max_calls` calls and `max_bytes` of arguments at once. Further callers
    wait their turn or, with `on_overload="shed"`, get ResourceExhaustedError. On the way out, each
    stage of closing waits `grace` seconds at most. Kernels can read `metadata`.
    """
    require_count("cpus", cpus, 1, MAX_DEVICES)
    require_count("gpus", 0 if gpus is None else gpus, 0, MAX_DEVICES)
    require_count("workers", workers, 0, MAX_DEVICES)
    require_count("max_calls", max_calls, 1, 2**63)
    require_count("max_bytes", max_bytes, 1, 2**63)
    if not (isinstance(grace, numbers.Real) and grace >= 0):
        raise InvalidArgumentError(f"grace must be a number of seconds, not {grace!r}")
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
    _add_devices(router, "CPU", cpus, "")
    async with Runtime(router, grace) as runtime:
        if gpus or (gpus is None and xla_devices.may_have_gpus()):
            found = len(await router.lane.ask(router.loop, xla_devices.gpus).wait_or_cancel())
            if gpus and gpus > found:
                raise InvalidArgumentError(f"gpus={gpus}, but JAX sees {found} on this machine")
            _add_devices(router, "GPU", gpus or found, "XLA")
        if workers or cluster is not None:
            from repertory.actors.remote.opening import open_links

            router.loop.defer_interrupts(Runtime.run, Runtime.start)  # Or one could break a link.
            await open_links(
                router,
                workers=workers,
                cluster=cluster,
                credentials=credentials,
                options=worker_options,
            )
        yield runtime


def _add_devices(router: Router, kind: str, count: int, executor: str) -> None:
    for number in range(count):
        device = DeviceActor(
            router.loop,
            f"{LOCAL_TASK}/device:{kind}:{number}",
            router,
            budget=router.budget,
            metadata=router.metadata,
            default_executor=executor,
        )
        router.add_endpoint(device)


def require_count(name: str, value: Any, least: int, most: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        raise InvalidArgumentError(
            f"{name} must be a whole number from {least} to {most}, not {value!r}"
        )
