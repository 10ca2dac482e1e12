"""Linking a runtime to its worker processes, and to the workers of its cluster."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from repertory import device_names
from repertory.actors.remote.child import Launches
from repertory.actors.remote.link import Connector, WorkerLink
from repertory.actors.remote.options import WorkerOptions
from repertory.actors.remote.process import ProcessConnector
from repertory.actors.router import Router
from repertory.errors import InvalidArgumentError
from repertory.mailbox.call import Call, gather
from repertory.mailbox.loop import run_to_the_end

if TYPE_CHECKING:
    from repertory.mailbox.wire_tls import FilePath

_EXAMPLE = "{'worker': ['node1:7000', 'node2:7000']}"


async def open_links(
    router: Router, launches: Launches, cluster: Any, credentials: FilePath | None
) -> None:
    """Add an endpoint for each worker once all are ready, or raise and close those it claimed."""
    loop, options, count = router.loop, launches.options, len(launches.unclaimed)
    names = [_device_name("worker", task) for task in range(count)]
    remote = await _connectors(router, cluster, credentials, options)
    if taken := remote.keys() & {*names, *router.directory.members}:
        raise InvalidArgumentError(
            f"{min(taken)} is both in the cluster and on this machine; give the cluster's job "
            "another name"
        )
    local = {
        name: ProcessConnector(loop, options, count, launches.unclaimed.pop(0)) for name in names
    }
    links = [
        WorkerLink(loop, name, router, connector, options, router.metadata)
        for name, connector in {**local, **remote}.items()
    ]

    async def close_all() -> None:
        for task in [loop.spawn(link.close, 0.5) for link in links]:
            await task.wait()

    try:
        if local and "repertory.tracer.function" in sys.modules:
            router.lane.submit(_warm_up_the_tracer)
        await _until_ready(router, links)
    except BaseException:
        await run_to_the_end(close_all)
        raise
    for link in links:
        router.add_endpoint(link)


def _warm_up_the_tracer() -> None:
    """A first trace imports and looks up much, and this process has only to wait meanwhile."""
    from repertory.tracer.function import function

    function(lambda x: -x).resolve((np.zeros(1),), {})


async def _until_ready(router: Router, links: Sequence[WorkerLink]) -> None:
    ready: Call[None] = gather(router.loop, [link.ready for link in links])
    for link in links:  # The first failure is enough.
        link.ready.when_settled(lambda call: (error := call.exception()) and ready.fail(error))
    await ready


async def _connectors(
    router: Router, cluster: Any, credentials: FilePath | None, options: WorkerOptions
) -> Mapping[str, Connector]:
    if cluster is None:
        return {}
    from repertory.actors.remote.tcp import TcpConnector
    from repertory.mailbox import wire_tls

    if hasattr(cluster, "as_dict"):  # TensorFlow's ClusterSpec.
        cluster = cluster.as_dict()
    if not isinstance(cluster, Mapping):
        from repertory.actors.remote.ray_cluster import RayCluster, ray_connectors

        if not isinstance(cluster, RayCluster):
            raise InvalidArgumentError(
                f"cluster is a RayCluster or a mapping such as {_EXAMPLE}, not {cluster!r:.80}"
            )
        if credentials is not None:
            raise InvalidArgumentError("A RayCluster makes its own credentials; pass none")
        names = [_device_name(cluster.job, task) for task in range(cluster.workers)]
        return dict(zip(names, await ray_connectors(router.loop, cluster, options), strict=True))
    addresses = _addresses(cluster)
    if not addresses:
        return {}
    if credentials is None:
        raise InvalidArgumentError(
            "A cluster needs credentials=, the file that its workers were started with; "
            "`repertory keygen FILE` makes one. There is no unauthenticated mode."
        )
    context = wire_tls.load_credentials(credentials, server=False)
    return {name: TcpConnector(address, context, options) for name, address in addresses.items()}


def _addresses(cluster: Mapping[Any, Any]) -> dict[str, str]:
    """A job's tasks are a list of addresses, or a mapping from task numbers to them."""
    from repertory.mailbox import wire_tls

    addresses = {}
    for job, tasks in cluster.items():
        if isinstance(tasks, str | bytes) or not isinstance(tasks, Mapping | Sequence):
            raise InvalidArgumentError(f"Job {job!r} needs a list of addresses, as in {_EXAMPLE}")
        for task, address in tasks.items() if isinstance(tasks, Mapping) else enumerate(tasks):
            wire_tls.parse_address(address)
            addresses[_device_name(job, task)] = address
    return addresses


def _device_name(job: Any, task: Any) -> str:
    name = device_names.DeviceName(job, 0, task, "CPU", 0)
    if not name.is_complete or device_names.parse_full(str(name)) != name:
        raise InvalidArgumentError(f"Job {job!r} and task {task!r} do not make a device name")
    return str(name)
