"""The base of the ops that stand on an optional package."""

from __future__ import annotations

import importlib.util
from typing import Any, ClassVar

from repertory.errors import UnimplementedError
from repertory.graph.op import Op

_PACKAGES = {
    "images": ("PIL", "simplejpeg"),
    "science": ("scipy",),
    "text": ("sentencepiece",),
    "xla": ("jax",),
}


class NeedsExtra(Op):
    """A missing package is reported when the graph is built, before anything runs."""

    extra: ClassVar[str] = "science"
    portable = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not all(map(importlib.util.find_spec, _PACKAGES[self.extra])):
            raise UnimplementedError(
                f"{self.definition.name} needs an optional package: "
                f"pip install 'repertory[{self.extra}]'"
            )
