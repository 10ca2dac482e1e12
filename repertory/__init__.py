"""An async actor runtime for tensor functions: NumPy code and TensorFlow models."""

import importlib
from typing import TYPE_CHECKING, Any

from repertory import errors
from repertory import kernels as _kernels  # noqa: F401 (importing it registers the ops)

if TYPE_CHECKING:
    from repertory import extend, testing
    from repertory.actors.directory import Pool
    from repertory.actors.handles import Handle, InstantiateOptions
    from repertory.actors.remote.options import WorkerOptions
    from repertory.actors.remote.ray_cluster import RayCluster
    from repertory.drawing import draw
    from repertory.executors.registry import register_executor
    from repertory.formats.graph_def import load_graph_def
    from repertory.formats.saved_model import load_saved_model
    from repertory.graph.attrs import FunctionRef
    from repertory.graph.function_def import FunctionDef, node
    from repertory.graph.library import FunctionLibrary
    from repertory.mailbox.call import Call
    from repertory.mailbox.cancellation import CancellationManager
    from repertory.runtime import debug
    from repertory.runtime.blocking import BlockingRuntime, open_blocking_runtime
    from repertory.runtime.core import Runtime
    from repertory.runtime.opening import open_runtime
    from repertory.runtime.settings import run_options
    from repertory.tracer import random
    from repertory.tracer.constants import constant
    from repertory.tracer.control_flow import cond, while_loop
    from repertory.tracer.devices import device, remote_call
    from repertory.tracer.function import function
    from repertory.tracer.grad import grad, stop_gradient, value_and_grad
    from repertory.tracer.kernel import check_cancelled, kernel
    from repertory.tracer.variable import Variable

__version__ = "0.1.0"

# These load on first use, so that a program, or a worker, pays only for the parts that it needs.
_LAZY_MODULES = {
    "debug": "runtime.debug",
    "extend": "extend",
    "random": "tracer.random",
    "testing": "testing",
}
_LAZY_NAMES = {
    "BlockingRuntime": "runtime.blocking",
    "Call": "mailbox.call",
    "CancellationManager": "mailbox.cancellation",
    "FunctionDef": "graph.function_def",
    "FunctionLibrary": "graph.library",
    "FunctionRef": "graph.attrs",
    "Handle": "actors.handles",
    "InstantiateOptions": "actors.handles",
    "Pool": "actors.directory",
    "RayCluster": "actors.remote.ray_cluster",
    "Runtime": "runtime.core",
    "Variable": "tracer.variable",
    "WorkerOptions": "actors.remote.options",
    "check_cancelled": "tracer.kernel",
    "cond": "tracer.control_flow",
    "constant": "tracer.constants",
    "device": "tracer.devices",
    "draw": "drawing",
    "function": "tracer.function",
    "grad": "tracer.grad",
    "kernel": "tracer.kernel",
    "load_graph_def": "formats.graph_def",
    "load_saved_model": "formats.saved_model",
    "node": "graph.function_def",
    "open_blocking_runtime": "runtime.blocking",
    "open_runtime": "runtime.opening",
    "register_executor": "executors.registry",
    "remote_call": "tracer.devices",
    "run_options": "runtime.settings",
    "stop_gradient": "tracer.grad",
    "value_and_grad": "tracer.grad",
    "while_loop": "tracer.control_flow",
}

__all__ = [
    "BlockingRuntime",
    "Call",
    "CancellationManager",
    "FunctionDef",
    "FunctionLibrary",
    "FunctionRef",
    "Handle",
    "InstantiateOptions",
    "Pool",
    "RayCluster",
    "Runtime",
    "Variable",
    "WorkerOptions",
    "check_cancelled",
    "cond",
    "constant",
    "debug",
    "device",
    "draw",
    "errors",
    "extend",
    "function",
    "grad",
    "kernel",
    "load_graph_def",
    "load_saved_model",
    "node",
    "open_blocking_runtime",
    "open_runtime",
    "random",
    "register_executor",
    "remote_call",
    "run_options",
    "stop_gradient",
    "testing",
    "value_and_grad",
    "while_loop",
]


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        value = importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}")
    elif name in _LAZY_NAMES:
        value = getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
