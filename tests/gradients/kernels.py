"""Kernels at the top of a module, where a worker can find them."""

import numpy as np

import repertory as rp


@rp.kernel(outputs=lambda x: x, grad=lambda dy, y, x: dy * (1 + y * y), pure=True)
def tangent(x):
    return np.tan(x)
