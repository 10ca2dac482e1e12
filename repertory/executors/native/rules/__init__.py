"""How each op is lowered. Importing this package registers the rules."""

from repertory.executors.native.rules import (
    arithmetic,
    control_flow,
    indexing,
    layout,
    sampling,
    scattering,
)

__all__ = ["arithmetic", "control_flow", "indexing", "layout", "sampling", "scattering"]
