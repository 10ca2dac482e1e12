"""Every op, one module a family. Importing this package makes them all known by name."""

import importlib
import pkgutil

from repertory.graph.op import defer
from repertory.kernels._catalogue import ON_FIRST_USE

for _name, _ops in ON_FIRST_USE.items():
    defer(f"{__name__}.{_name}", _ops)
for _module in pkgutil.iter_modules(__path__):
    if _module.name not in ON_FIRST_USE:
        importlib.import_module(f"{__name__}.{_module.name}")
