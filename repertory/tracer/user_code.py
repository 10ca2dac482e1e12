"""Tells the user's code from libraries', to say where things happen and to know what to watch."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

OUTPUT_PACKAGES = frozenset(
    {"logging", "warnings", "io", "_io", "loguru", "structlog", "tqdm", "rich", "_pytest"}
)
"""What these hold has no bearing on a result, and changes all the time."""

_NUMERIC_PACKAGES = (
    "cupy dask jax jaxlib keras matplotlib numba numpy onnxruntime pandas polars repertory scipy "
    "sklearn sympy tensorflow torch xarray"
)
_TOOLS = ("attr", "pydantic", "pydantic_core", "pytest")
_LIBRARIES = OUTPUT_PACKAGES - sys.stdlib_module_names | {*_TOOLS, *_NUMERIC_PACKAGES.split()}


@functools.cache
def _standard_directory() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def package_of(namespace: Mapping[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def is_library(namespace: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is one whose behaviour users do not change."""
    package = package_of(namespace)
    if package in _LIBRARIES:
        return True
    if package not in sys.stdlib_module_names:
        return False
    # A user's module may have a standard module's name.
    return str(namespace.get("__file__") or _standard_directory()).startswith(_standard_directory())


def is_library_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_mutable = not kind.__flags__ & (1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE
    return not is_mutable or (module is not None and is_library(vars(module)))


def user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library(frame.f_globals):
        frame = frame.f_back
    return frame


def user_line() -> str:
    frame = user_frame()
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def line_of_failure(exception: BaseException) -> str:
    """The innermost line of the user's code that the exception passed through."""
    found = ""
    for frame, number in traceback.walk_tb(exception.__traceback__):
        if not is_library(frame.f_globals):
            found = f"{frame.f_code.co_filename}:{number}"
    return found


def quote(source: str) -> str:
    """Add the text of the line to `file:line`."""
    path, _, number = source.rpartition(":")
    text = linecache.getline(path, int(number)).strip() if number.isdecimal() else ""
    return f"{source}: {text}" if text else source
