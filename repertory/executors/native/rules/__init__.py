"""How each op is lowered. Importing this package registers the rules."""

from repertory.executors.native.rules import (  # noqa: F401
    arithmetic,
    control_flow,
    indexing,
    layout,
    sampling,
    scattering,
    signals,
)
