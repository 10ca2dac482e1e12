"""Which of JAX's devices stands behind each of ours. JAX is imported only when it is needed."""

from __future__ import annotations

import functools
import os
from importlib.util import find_spec
from typing import Any

from repertory import device_names
from repertory.errors import FailedPreconditionError

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def require_jax() -> None:
    if find_spec("jax") is None:
        raise FailedPreconditionError("XLA and GPUs need JAX: install repertory's `xla` extra")


def may_have_gpus() -> bool:
    """JAX drives GPUs through plugins, and looking for one costs far less than importing it."""
    return find_spec("jax_plugins") is not None


@functools.cache
def _started_jax() -> Any:
    """Left to itself, JAX would take three quarters of each GPU's memory as it starts."""
    require_jax()
    import jax

    is_ours = _PREALLOCATE not in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        jax.devices()
    finally:
        if is_ours:
            os.environ.pop(_PREALLOCATE, None)
    return jax


def gpus() -> list[Any]:
    return [device for device in _started_jax().local_devices() if device.platform == "gpu"]


def jax_device(name: str) -> Any:
    device = device_names.parse(name)
    if device.type == "GPU":
        return gpus()[device.id or 0]
    return _started_jax().local_devices(backend="cpu")[0]
