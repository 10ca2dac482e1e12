"""Starting a runtime's workers, and reaching those of its cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from repertory import device_names
from repertory.actors.remote.link import Connector, WorkerLink
from repertory.actors.remote.options import WorkerOptions
from repertory.actors.remote.process import ProcessConnector
from repertory.actors.remote.tcp import TcpConnector
from repertory.actors.router import Router
from repertory.errors import InvalidArgumentError
from repertory.mailbox import wire_tls
from repertory.mailbox.call import Call, gather
from repertory.mailbox.loop import run_to_the_end

_EXAMPLE = "{'worker': ['node1:7000', 'node2:7000']}"


async def open_links(
    router: Router,
    *,
    workers: int = 0,
    cluster: Any = None,
    credentials: wire_tls.FilePath | None = None,
    options: WorkerOptions | None = None,
) -> None:
    """Add an endpoint for each worker once all are ready, or raise and leave nothing behind."""
    options = WorkerOptions() if options is None else options
    if not isinstance(options, WorkerOptions):
        raise InvalidArgumentError(f"worker_options must be a WorkerOptions, not {options!r:.80}")
    loop = router.loop
    connectors: dict[str, Connector] = {
        _device_name("worker", task): ProcessConnector(loop, options, workers)
        for task in range(workers)
    }
    for name, connector in (await _connectors(router, cluster, credentials, options)).items():
        if (
            connectors.setdefault(name, connector) is not connector
            or name in router.directory.members
        ):
            raise InvalidArgumentError(
                f"{name} is both in the cluster and on this machine; give the cluster's job "
                "another name"
            )
    links = [
        WorkerLink(loop, name, router, connector, options, router.metadata)
        for name, connector in connectors.items()
    ]

    async def close_all() -> None:
        for task in [loop.spawn(link.close, 0.5) for link in links]:
            await task.wait()

    ready: Call[None] = gather(loop, [link.ready for link in links])
    for link in links:  # The first failure is enough.
        link.ready.when_settled(lambda call: (error := call.exception()) and ready.fail(error))
    try:
        await ready
    except BaseException:
        await run_to_the_end(close_all)
        raise
    for link in links:
        router.add_endpoint(link)


async def _connectors(
    router: Router, cluster: Any, credentials: wire_tls.FilePath | None, options: WorkerOptions
) -> Mapping[str, Connector]:
    if cluster is None:
        return {}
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
