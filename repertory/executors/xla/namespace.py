"""What kernels get as `xp` under XLA: `jax.numpy`, and the convolutions that NumPy lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from repertory.graph.tensors import Array
from repertory.kernels.windows import Sizes, Window


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)


def convolve_windows(x: Array, filters: Array, window: Window) -> Array:
    spatial = range(1, x.ndim - 1)
    layout = (0, x.ndim - 1, *spatial)
    filter_layout = (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))
    return lax.conv_general_dilated(
        x,
        filters,
        window.strides,
        window.pads,
        rhs_dilation=window.dilations,
        dimension_numbers=lax.ConvDimensionNumbers(layout, filter_layout, layout),
        feature_group_count=x.shape[-1] // filters.shape[-2],
    )


def pull_back(linear: Callable[[Array], Array], shape: Sizes, dy: Array) -> Array:
    """The gradient of a linear function whose argument has this shape."""
    return jax.linear_transpose(linear, jax.ShapeDtypeStruct(shape, dy.dtype))(dy)[0]
