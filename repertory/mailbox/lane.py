"""A thread of our own that does slow jobs in order, so that the event loop does not have to."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import anyio

from repertory.mailbox.breathing import breathe, count_as_breath, start_breathing, working
from repertory.mailbox.call import Call
from repertory.mailbox.loop import Loop, run_logged

T = TypeVar("T")


class Lane:
    """Its thread starts with the first job, and ends after `linger` idle seconds."""

    def __init__(self, name: str, linger: float = 2.0) -> None:
        self._name = name
        self._linger = linger
        self._jobs: queue.SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]] | None]
        self._jobs = queue.SimpleQueue()
        self._lock = threading.RLock()  # Finalizers may submit from inside `submit`.
        self._thread: threading.Thread | None = None
        self._fed_at = 0.0

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def submit(self, function: Callable[..., object], *args: Any) -> None:
        """From any thread. An exception is logged."""
        with self._lock:
            working.add(self)
            self._jobs.put((function, args))
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._thread.start()
            elif threading.get_ident() != self._thread.ident:
                self._fed_at = perf_counter()  # Another thread has just had the GIL.

    def ask(self, loop: Loop, function: Callable[..., T], *args: Any) -> Call[T]:
        """Submit a job whose outcome comes back on `loop`. It is skipped if cancelled in time."""
        call: Call[T] = Call(loop, quiet=True)

        def job() -> None:
            if not call.done():
                try:
                    loop.post(call.settle, function(*args))
                except BaseException as error:
                    loop.post(call.fail, error)

        self.submit(job)
        return call

    def rest(self) -> None:
        """Have the thread end as soon as it has no jobs."""
        with self._lock:
            if self._thread is not None:
                self._jobs.put(None)

    async def wait_until_ended(self) -> None:
        self.rest()
        thread, delay = self._thread, 0.0002
        while thread is not None and thread.is_alive():
            await anyio.sleep(delay)
            delay = min(2 * delay, 0.02)

    def join(self, timeout: float | None = None) -> None:
        self.rest()
        if (thread := self._thread) is not None:
            thread.join(timeout)

    def forget_thread(self) -> None:
        """For the child of a fork, which has neither the thread nor a use for its jobs."""
        self._jobs, self._lock, self._thread = queue.SimpleQueue(), threading.RLock(), None

    def _serve(self) -> None:
        resting = False
        start_breathing()
        while True:
            if was_idle := self._jobs.empty():
                working.discard(self)
            try:
                job = self._jobs.get(block=not resting, timeout=self._linger)
            except queue.Empty:
                with self._lock:
                    thread, self._thread = self._thread, None
                    if self._jobs.empty():
                        return
                    self._thread = thread
                continue
            if was_idle:
                start_breathing()
            if job is None:
                resting = True
            else:
                working.add(self)
                count_as_breath(self._fed_at)
                breathe()
                run_logged(job[0], *job[1])
            del job
