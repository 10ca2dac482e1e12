"""Functions as data: ops, graphs, libraries and the passes over them. No I/O and no async."""
