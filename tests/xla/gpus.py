"""Two GPU devices on any machine. Where JAX sees no GPU, its CPU device stands behind both."""

import contextlib

import pytest

from repertory.executors.xla import devices

GPUS = [f"/job:localhost/replica:0/task:0/device:GPU:{i}" for i in range(2)]


@contextlib.contextmanager
def two_gpus():
    pytest.importorskip("jax", reason="needs the xla extra")
    found = devices.gpus() or [devices.jax_device("/cpu:0")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "gpus", lambda: (found * 2)[:2])
        yield
