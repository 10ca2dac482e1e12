"""The one thread that specialises graphs, and that creates and frees every LLVM object."""

from __future__ import annotations

import atexit
import os

from repertory.mailbox.lane import Lane

compiler = Lane("repertory-compiler")

os.register_at_fork(after_in_child=compiler.forget_thread)
atexit.register(compiler.join, 10.0)  # LLVM crashes if the process ends around it.
