"""An async actor runtime for tensor functions."""

from repertory import errors, kernels

__all__ = ["errors", "kernels"]
