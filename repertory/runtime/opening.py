"""Opening a runtime: its devices, its workers and its limits."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, Literal

from repertory.errors import InvalidArgumentError
from repertory.mailbox.loop import current_loop

# The rest is imported once worker processes have been started, while they too are importing.
if TYPE_CHECKING:
    from repertory.actors.router import Router
    from repertory.graph.library import FunctionLibrary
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
    loop = current_loop()
    async with contextlib.AsyncExitStack() as exits:
        if has_workers := workers or cluster is not None:
            from repertory.actors.remote.child import Launches

            launches = await exits.enter_async_context(
                contextlib.aclosing(Launches(worker_options))
            )
            await launches.start(loop, workers)
        from repertory.actors.router import Limits, Router
        from repertory.runtime.core import Runtime

        limits = Limits(max_calls, max_bytes, shed_load=on_overload == "shed")
        router = Router(loop, _checked(library), limits=limits, metadata=metadata)
        _add_devices(router, "CPU", cpus, "")
        runtime = await exits.enter_async_context(Runtime(router, grace))
        await _add_gpus(router, gpus)
        if has_workers:
            from repertory.actors.remote.opening import open_links

            loop.defer_interrupts(Runtime.run, Runtime.start)  # Or one could break a link.
            await open_links(router, launches, cluster, credentials)
        yield runtime


def _checked(library: FunctionLibrary | None) -> FunctionLibrary:
    from repertory.graph.library import FunctionLibrary

    if library is not None and not isinstance(library, FunctionLibrary):
        raise InvalidArgumentError(f"library must be a FunctionLibrary, not {library!r:.80}")
    return FunctionLibrary() if library is None else library


async def _add_gpus(router: Router, gpus: int | None) -> None:
    from repertory.executors.xla import devices as xla_devices

    if gpus or (gpus is None and xla_devices.may_have_gpus()):
        found = len(await router.lane.ask(router.loop, xla_devices.gpus).wait_or_cancel())
        if gpus and gpus > found:
            raise InvalidArgumentError(f"gpus={gpus}, but JAX sees {found} on this machine")
        _add_devices(router, "GPU", gpus or found, "XLA")


def _add_devices(router: Router, kind: str, count: int, executor: str) -> None:
    from repertory.actors.device import DeviceActor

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
