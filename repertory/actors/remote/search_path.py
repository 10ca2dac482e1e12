"""Keeping a local worker's module search path in step with its parent's."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Sequence


def search_path(kept: Sequence[str] = ()) -> list[str]:
    """`sys.path`, spelt for a process that may be in another folder, then the rest of `kept`."""
    entries = []
    for entry in sys.path:
        with contextlib.suppress(FileNotFoundError):  # It is relative to a folder that has gone.
            entries.append(os.path.abspath(str(entry)))
    return [*entries, *(entry for entry in kept if entry not in entries)]


def follow(old: Sequence[str], new: Sequence[str]) -> None:
    """In the worker. Entries that are its own stay ahead of its parent's, or else behind."""
    if new != old:
        own = [entry for entry in sys.path if entry not in old and entry not in new]
        ahead = list(itertools.takewhile(own.__contains__, sys.path))
        sys.path = [*ahead, *new, *own[len(ahead) :]]  # A new list: an import may be reading it.
    for entry in new:  # A folder that was missing when it was last tried may be there now.
        if sys.path_importer_cache.get(entry, False) is None:
            sys.path_importer_cache.pop(entry, None)
