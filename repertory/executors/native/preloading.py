"""Loads LLVM's library without the GIL. Importing llvmlite would hold it for milliseconds."""

from __future__ import annotations

import ctypes
import importlib.util
import os
from pathlib import Path


def preload_llvm() -> None:
    """If this finds nothing, the import does the loading after all."""
    package = importlib.util.find_spec("llvmlite")
    dlopen = ctypes.CDLL(None).dlopen
    for folder in (package and package.submodule_search_locations) or ():
        for library in Path(folder, "binding").glob("libllvmlite.*"):
            dlopen(os.fsencode(library), os.RTLD_NOW | ctypes.DEFAULT_MODE)
