"""Every op, one module a family. Importing this package makes them all known by name."""

import functools
import importlib

from repertory.graph.op import defer
from repertory.graph.tensors import Variant
from repertory.kernels._catalogue import ON_FIRST_USE, VARIANTS

for _name, _ops in ON_FIRST_USE.items():
    defer(f"{__name__}.{_name}", _ops)

_import = functools.cache(importlib.import_module)


def find_variant(name: str) -> type[Variant] | None:
    if name in VARIANTS:
        _import(f"{__name__}.{VARIANTS[name]}")
    return Variant.kinds.get(name)
