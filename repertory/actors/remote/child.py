"""Starting a worker process on this machine.

It imports little, so that a runtime can start its workers first and load the rest meanwhile.
"""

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

from repertory.actors.remote.options import WorkerOptions
from repertory.actors.remote.search_path import search_path
from repertory.errors import InvalidArgumentError, UnavailableError
from repertory.mailbox.loop import Loop, run_to_the_end
from repertory.mailbox.wire_watch import Watch, close_in_forks

_BLAS_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
# OpenBLAS's idle threads spin for 2 ** this many cycles, from the moment that it is loaded. Its own
# choice is a tenth of a second, for which they would take cores from the parent and other workers.
_BLAS_SPIN = "OPENBLAS_THREAD_TIMEOUT"
# Collecting garbage during the imports would find none, and take a tenth of their time.
_PROGRAM = "import gc; gc.disable(); import repertory.worker; repertory.worker.main()"
_TAIL_CHARACTERS = 4000
_SECONDS_TO_DIE = 10.0


def thread_environment(threads: int | None, default: int) -> dict[str, str]:
    """BLAS and our native code read these when they are loaded, and never again."""
    environment: dict[str, str] = {}
    for names in (_BLAS_VARIABLES, ["REPERTORY_NUM_THREADS"]):
        if threads is not None or not any(name in os.environ for name in names):
            environment |= dict.fromkeys(names, str(threads or default))
    if _BLAS_SPIN not in os.environ:
        environment[_BLAS_SPIN] = "22"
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
        self.path = None if "PYTHONPATH" in environment else search_path()
        """Ours, as it was given to the child. None if that has one of its own."""
        path = os.pathsep.join(self.path or ())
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

    async def wait(self, timeout: float, *, unless_stopped: bool = False) -> bool:
        """Return whether it has ended."""
        delay = 0.0005
        with anyio.move_on_after(timeout):
            while self.process.poll() is None and not (unless_stopped and self.is_stopped()):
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
        self._watch = Watch(loop, self._descriptor)
        try:
            self._watch.when_readable(self._read)
        except OSError:  # Watching may take a descriptor too.
            os.close(self._descriptor)
            os.close(self.their_end)
            raise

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


class Launch:
    """A new worker process, and our ends of its sockets: for messages, and for descriptors."""

    def __init__(self, loop: Loop, options: WorkerOptions, siblings: int) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        environment = thread_environment(options.threads, max(1, cores // siblings))
        environment.update(options.environment)
        kinds = [socket.SOCK_STREAM, *([socket.SOCK_SEQPACKET] * hasattr(os, "memfd_create"))]
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as undo:
            self.sockets, descriptors = [], []
            for kind in kinds:
                our_end, their_end = socket.socketpair(type=kind)
                self.sockets.append(undo.enter_context(close_in_forks(our_end)))
                descriptors.append(theirs.enter_context(their_end).fileno())
            self._stderr = undo.enter_context(contextlib.closing(_Stderr(loop)))
            theirs.callback(os.close, self._stderr.their_end)
            arguments = ["parent", *options.imports]
            self.child = Child(arguments, descriptors, environment, self._stderr.their_end)
            undo.pop_all()

    async def reap(self) -> str:
        """Return the end of its stderr. The sockets must be unwatched by now."""
        self.child.kill()
        await self.child.wait(_SECONDS_TO_DIE)
        for sock in self.sockets:
            sock.close()
        self._stderr.close()
        return self._stderr.tail.rstrip()


class Launches:
    """A runtime's first worker processes. Whoever pops one of them has to reap it."""

    def __init__(self, options: WorkerOptions | None) -> None:
        self.options = WorkerOptions() if options is None else options
        if not isinstance(self.options, WorkerOptions):
            raise InvalidArgumentError(
                f"worker_options must be a WorkerOptions, not {options!r:.80}"
            )
        self.unclaimed: list[Launch] = []

    async def start(self, loop: Loop, count: int) -> None:
        for task in range(count):
            if task:
                await loop.checkpoint()
            try:
                self.unclaimed.append(Launch(loop, self.options, count))
            except (OSError, ValueError) as error:
                raise UnavailableError(f"Could not start worker {task}: {error}") from None

    async def aclose(self) -> None:
        if self.unclaimed:
            await run_to_the_end(self._reap_all)

    async def _reap_all(self) -> None:
        while self.unclaimed:
            await self.unclaimed.pop().reap()
