"""Workers that Ray places, starts and restarts. Calls and tensors still take our own links."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import socket
import ssl
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio

from repertory.actors.remote.child import Child, thread_environment
from repertory.actors.remote.options import WorkerOptions, require_modules
from repertory.actors.remote.tcp import TcpConnector
from repertory.errors import Error, FailedPreconditionError, InvalidArgumentError, UnavailableError
from repertory.mailbox import wire_tls
from repertory.mailbox.call import Call
from repertory.mailbox.lane import Lane
from repertory.mailbox.loop import Loop


@dataclasses.dataclass(frozen=True)
class RayCluster:
    """Pass it as `cluster=`, once `ray.init` has been called. The workers end with the runtime."""

    workers: int
    _: dataclasses.KW_ONLY
    job: str = "worker"
    allow: Sequence[str] = ()
    """Modules that the workers import, and whose `@kernel` functions they may run."""
    actor_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Ray's options for each worker's actor, such as `num_cpus`, `resources` or `runtime_env`."""

    def __post_init__(self) -> None:
        if type(self.workers) is not int or self.workers < 1:
            raise InvalidArgumentError(f"workers must be a positive integer, not {self.workers!r}")
        require_modules("allow", self.allow)


@contextlib.contextmanager
def _as_file(credentials: bytes) -> Iterator[Path]:
    """OpenSSL, as Python offers it, reads keys from files only."""
    with tempfile.TemporaryDirectory(prefix="repertory-") as directory:
        path = Path(directory, "credentials")
        wire_tls.write_credentials(path, credentials)
        yield path


class Host:
    """The Ray actor. The worker is a child of it, and dies with it."""

    def __init__(self, credentials: bytes, allow: Sequence[str], threads: int) -> None:
        self._credentials = credentials
        self._allow = allow
        self._environment = thread_environment(threads, threads)
        self._child: Child | None = None

    def start(self) -> str:
        """Replace the worker with a new one, and return its address."""
        import ray

        from repertory.actors.remote.server import listen

        if self._child is not None:
            self._child.kill()
            self._child.process.wait()
        address = wire_tls.format_address(ray.util.get_node_ip_address(), 0)
        with listen(address) as listener, tempfile.TemporaryFile() as credentials:
            credentials.write(self._credentials)
            credentials.flush()
            descriptors = [listener.fileno(), credentials.fileno()]
            arguments = ["listener", *self._allow]
            self._child = Child(arguments, descriptors, self._environment)
            return wire_tls.format_address(*listener.getsockname()[:2])


class RayConnector(TcpConnector):
    """Ray's calls block, so they are made on a thread that the cluster's connectors share."""

    def __init__(self, cluster: _Cluster, options: WorkerOptions) -> None:
        super().__init__("an address that Ray has yet to give", cluster.context, options)
        self.timeout = options.start_timeout
        self._cluster = cluster
        self._actor: Any = None

    async def open(self, *, is_first: bool) -> tuple[socket.socket, socket.socket | None]:
        loop = self._cluster.loop
        address: Call[str] = Call(loop, quiet=True)

        def conclude(future: concurrent.futures.Future[str]) -> None:
            if (error := future.exception()) is None:
                loop.post(address.settle, future.result())
            else:
                loop.post(address.fail, UnavailableError(f"Ray could not start it: {error}"))

        def start() -> None:
            if self._actor is None:
                self._actor = self._cluster.create_actor()
            self._actor.start.remote().future().add_done_callback(conclude)

        await self._cluster.lane.ask(loop, start)
        self.address = await address
        return await super().open(is_first=False)

    async def finish(self, error: Error) -> str:
        hint = " Does the cluster have room for it?" * (":" not in self.address)
        return await super().finish(error) + hint

    async def close(self, grace: float) -> None:
        self._cluster.lane.submit(self._kill)
        with anyio.move_on_after(grace):
            await self._cluster.lane.wait_until_ended()

    def _kill(self) -> None:
        import ray

        actor, self._actor = self._actor, None
        if actor is not None and ray.is_initialized():
            ray.kill(actor, no_restart=True)


class _Cluster:
    """What the workers of one runtime share: credentials that are made for it alone."""

    context: ssl.SSLContext

    def __init__(self, loop: Loop, description: RayCluster, options: WorkerOptions) -> None:
        self.loop = loop
        self.lane = Lane("repertory-ray")
        self._description = description
        self._threads = options.threads

    def prepare(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise FailedPreconditionError("A RayCluster needs Ray: pip install 'repertory[ray]'")
        import ray

        if not ray.is_initialized():
            raise FailedPreconditionError("Call ray.init before opening a runtime on a RayCluster")
        self._credentials = wire_tls.generate_credentials()
        with _as_file(self._credentials) as path:
            self.context = wire_tls.load_credentials(path, server=False)

    def create_actor(self) -> Any:
        import ray

        defaults = {"num_cpus": 1, "max_restarts": -1, "max_task_retries": -1}
        options = {**defaults, **self._description.actor_options}
        threads = self._threads or max(1, int(options["num_cpus"]))
        actor_class = ray.remote(Host).options(**options)
        return actor_class.remote(self._credentials, list(self._description.allow), threads)


async def ray_connectors(
    loop: Loop, description: RayCluster, options: WorkerOptions
) -> list[RayConnector]:
    cluster = _Cluster(loop, description, options)
    await cluster.lane.ask(loop, cluster.prepare)
    return [RayConnector(cluster, options) for _ in range(description.workers)]
