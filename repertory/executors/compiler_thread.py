"""The one thread that specialises graphs, and that creates and frees every LLVM object."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

from repertory.mailbox.breathing import check_at_each_breath
from repertory.mailbox.lane import Lane

compiler = Lane("repertory-compiler")
_exiting = threading.Event()


class _Abandoned(BaseException):
    """Not an Exception, since compilers take those to mean that a node cannot be compiled."""


@contextlib.contextmanager
def abandoned_if(is_unwanted: Callable[[], bool]) -> Iterator[None]:
    """Leave the block at its next breath once its work is unwanted, or the program is ending."""

    def check() -> None:
        if is_unwanted() or _exiting.is_set():
            raise _Abandoned

    check_at_each_breath(check)
    try:
        with contextlib.suppress(_Abandoned):
            yield
    finally:
        check_at_each_breath(None)


async def rest() -> None:
    """End the threads that compile and run native code. They start again when they are needed."""
    await compiler.wait_until_ended()
    if (native := sys.modules.get("repertory.executors.native")) is not None:
        native.rest()


def _finish() -> None:
    """LLVM crashes if the process ends around it."""
    _exiting.set()
    compiler.join()


os.register_at_fork(after_in_child=compiler.forget_thread)
atexit.register(_finish)
