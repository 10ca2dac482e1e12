"""A worker process on this machine: starting it, watching it and reaping it."""

from __future__ import annotations

import codecs
import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

import anyio

from repertory.actors.remote.connection import Connection
from repertory.actors.remote.link import Connector
from repertory.actors.remote.options import WorkerOptions
from repertory.errors import Error
from repertory.mailbox import wire_memory
from repertory.mailbox.loop import Loop
from repertory.mailbox.wire_socket import HangUp, close_in_forks
from repertory.mailbox.wire_watch import watch

_BLAS_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# Collecting garbage during the imports would find none, and take a tenth of their time.
_PROGRAM = "import gc; gc.disable(); import repertory.worker; repertory.worker.main()"
_TAIL_CHARACTERS = 4000
_SECONDS_TO_EXIT = 0.5
_SECONDS_TO_DIE = 10.0


def thread_environment(threads: int | None, default: int) -> dict[str, str]:
    """BLAS and our native code read these when they are loaded, and never again."""
    environment: dict[str, str] = {}
    for names in (_BLAS_VARIABLES, ["REPERTORY_NUM_THREADS"]):
        if threads is not None or not any(name in os.environ for name in names):
            environment |= dict.fromkeys(names, str(threads or default))
    return environment


class Child:
    """A worker process, in a group of its own, out of reach of a terminal's Ctrl-C.

    It inherits one end of a *lifeline*, and Linux kills its process group when the other end
    closes. Unlike a watchdog, that needs no GIL. Unlike PR_SET_PDEATHSIG, it follows this process,
    not the thread that started the child.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        descriptors: Sequence[int],
        environment: Mapping[str, str],
        stderr: int | None = None,
    ) -> None:
        path = os.pathsep.join(os.path.abspath(entry) for entry in map(str, sys.path))
        arguments = [",".join(map(str, descriptors)), *arguments]
        lifeline, their_end = socket.socketpair()
        self._lifeline = close_in_forks(lifeline)
        with their_end, contextlib.ExitStack() as undo:
            undo.enter_context(lifeline)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-Xfaulthandler", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stderr=stderr,
                pass_fds=[*descriptors, their_end.fileno()],
                env={**os.environ, "PYTHONPATH": path, **environment},
                process_group=0,  # With a new session, Linux would let it escape our `nice`.
            )
            if sys.platform == "linux":
                fcntl.fcntl(their_end, fcntl.F_SETOWN, -self.process.pid)
                fcntl.fcntl(their_end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(their_end, fcntl.F_SETFL, os.O_ASYNC)
            undo.pop_all()

    def is_stopped(self) -> bool:
        """By SIGSTOP, or the like."""
        if not hasattr(os, "waitid") or self.process.poll() is not None:
            return False
        with contextlib.suppress(ChildProcessError):
            return bool(
                os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            )
        return False

    def kill(self) -> None:
        self.process.kill()
        self._lifeline.close()

    async def wait(self, timeout: float) -> bool:
        delay = 0.0005
        with anyio.move_on_after(timeout):
            while self.process.poll() is None:
                await anyio.sleep(delay)
                delay = min(2 * delay, 0.02)
        return self.process.poll() is not None


class _Stderr:
    """Passes a worker's stderr on to ours, and keeps the end of it."""

    def __init__(self, loop: Loop) -> None:
        self.tail = ""
        self._descriptor, self.their_end = os.pipe()
        os.set_blocking(self._descriptor, False)
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._watch = watch(loop, self._descriptor)
        self._watch.when_readable(self._read)

    def _read(self) -> None:
        try:
            data = os.read(self._descriptor, 1 << 16)  # All that a pipe holds.
        except BlockingIOError:
            return
        if not data:
            self._watch.close()
        text = self._decode(data)
        self.tail = (self.tail + text)[-_TAIL_CHARACTERS:]
        with contextlib.suppress(AttributeError, OSError, ValueError):  # Ours is absent or closed.
            sys.stderr.write(text)

    def close(self) -> None:
        self._read()
        self._watch.close()
        os.close(self._descriptor)


class ProcessConnector(Connector):
    """Each connection is to a new process."""

    can_kill = True

    def __init__(self, loop: Loop, options: WorkerOptions, siblings: int) -> None:
        self.timeout = options.start_timeout
        self._loop = loop
        self._options = options
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._environment = thread_environment(options.threads, max(1, cores // siblings))
        self._environment.update(options.environment)
        self._child: Child | None = None
        self._stderr: _Stderr | None = None

    async def open(self, *, is_first: bool) -> tuple[socket.socket, socket.socket | None]:
        kinds = [socket.SOCK_STREAM, *([socket.SOCK_SEQPACKET] * wire_memory.IS_AVAILABLE)]
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            ours, descriptors = [], []
            for kind in kinds:
                our_end, their_end = socket.socketpair(type=kind)
                ours.append(undo.enter_context(close_in_forks(our_end)))
                descriptors.append(theirs.enter_context(their_end).fileno())
            self._stderr = _Stderr(self._loop)
            theirs.callback(os.close, self._stderr.their_end)
            arguments = ["parent", *self._options.imports]
            self._child = Child(arguments, descriptors, self._environment, self._stderr.their_end)
            undo.pop_all()
        return ours[0], ours[1] if wire_memory.IS_AVAILABLE else None

    async def watch(self, connection: Connection) -> None:
        """A worker that is only busy is left alone, even if its kernel never lets go of the GIL."""
        child, stopped = self._child, 0.0
        assert child is not None
        interval, timeout = self._options.heartbeat_interval, self._options.heartbeat_timeout
        while not connection.ended.done():
            with anyio.move_on_after(interval):
                await connection.ended
            stopped = stopped + interval if child.is_stopped() else 0.0
            if stopped >= timeout:
                connection.channel.fail(Error(f"It had been stopped for {timeout:g} seconds"))
            elif child.process.poll() is not None:  # Some child of its own has the socket.
                connection.channel.fail(HangUp("It ended"))

    async def finish(self, error: Error) -> str:
        child = self._child
        has_ended = child is not None and await child.wait(
            _SECONDS_TO_EXIT if isinstance(error, HangUp) else 0
        )
        tail = await self._reap()
        if child is None:
            return str(error)
        fate = _describe(child.process.returncode) if has_ended else f"was killed. {error}"
        story = f"the worker process (pid {child.process.pid}) {fate}."
        return f"{story}\nThe end of its stderr:\n{tail}" if tail else story

    async def close(self, grace: float) -> None:
        """A worker ends by itself when its socket closes, once its kernel has returned."""
        try:
            if self._child is not None and not self._child.is_stopped():
                await self._child.wait(grace)
        finally:
            await self._reap()

    async def _reap(self) -> str:
        """Return the end of its stderr."""
        if (child := self._child) is not None:
            child.kill()
            await child.wait(_SECONDS_TO_DIE)
        stderr, self._child, self._stderr = self._stderr, None, None
        if stderr is None:
            return ""
        stderr.close()
        return stderr.tail.rstrip()


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by signal {-status} ({names.get(-status, 'unnamed')})"
