"""Devices in other processes: the client's links, and the worker's sessions."""

from repertory.actors.remote.opening import open_links

__all__ = ["open_links"]
