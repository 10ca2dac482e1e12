"""Devices in other processes: the client's links, and the worker's sessions."""
