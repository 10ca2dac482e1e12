"""Kernels for tests. They talk to the test through files, which works from any process."""

import ctypes
import decimal
import gc
import os
import resource
import sys
import threading
import time
from pathlib import Path

import numpy as np

import repertory as rp

MODULES = ["tests.workers.kernels", "tests.probes"]


class Gate:
    """Pass `gate.path` to a kernel below."""

    def __init__(self, directory, name="gate"):
        self.path = str(directory / name)

    def has(self, event):
        note = Path(f"{self.path}.{event}")
        return note.exists() and note.stat().st_size > 0

    async def reach(self, event):
        from tests.loops import until  # Not above: workers would import pytest and trio too.

        await until(lambda: self.has(event))

    def open(self):
        _note(self.path, "open")


def _note(path, event):
    with open(f"{path}.{event}", "a") as file:
        file.write("x")


@rp.kernel
def hold(path):
    """Waits until the gate opens or the call is cancelled."""
    _note(path, "entered")
    try:
        while not os.path.exists(f"{path}.open"):
            rp.check_cancelled()
            time.sleep(0.002)
    finally:
        _note(path, "left")
    return np.int64(1)


@rp.kernel
def maybe(action, argument):
    """It is quick until it is asked to do something."""
    actions = {"hold": hold, "crash": crash, "fill": np.ones, "divide": lambda n: 1 / n}
    return actions[action](argument) if action else np.uint64(threading.get_ident())


@rp.kernel
def precision(digits):
    decimal.getcontext().prec = digits or decimal.getcontext().prec
    return decimal.getcontext().prec


@rp.kernel
def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


@rp.kernel
def twice(x):
    return x + x, x


@rp.kernel
def hold_the_gil(path):
    _note(path, "entered")
    ctypes.PyDLL(None).sleep(100)
    return np.int64(1)


@rp.kernel
def crash(last_words):
    print(last_words, file=sys.stderr)
    os._exit(3)


@rp.kernel
def pid():
    return np.int64(os.getpid())


@rp.kernel
def environment(name):
    return np.array(os.environ.get(name, ""))


@rp.kernel
def has_imported(name):
    return np.bool_(name in sys.modules)


@rp.kernel
def describe(x, *, scale=1.0):
    return {"sorted": np.sort(x) * scale, "size": np.int64(x.size)}


@rp.kernel
def scribble(x):
    x[...] = 0
    return x


@rp.kernel
def stop_collecting_garbage():
    gc.disable()


@rp.kernel
def element(x, index):
    return x[index]


@rp.kernel
def divide_by_zero():
    return 1 / 0


def times_entered(gate):
    return len(Path(f"{gate.path}.entered").read_text())
