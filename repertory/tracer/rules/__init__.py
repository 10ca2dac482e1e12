"""How each of NumPy's functions becomes ops. Importing this package fills `table`."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
