"""Seeded cases of each dense op. Their numbers are small integers, so that every sum is exact."""

import numpy as np

from repertory.graph.builder import Builder
from repertory.graph.tensors import spec_of
from repertory.graph.value import ops
from tests.native.compiling import check

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 10, 13, 16, 17, 24, 31, 33, 48, 64, 65, 100, 130]
CHANNELS = [1, 1, 2, 3, 4, 8, 12, 16, 20, 33, 70]


def whole_numbers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(dtype)


def result_shape(op, *arrays, **attrs):
    builder = Builder()
    return op(*[builder.argument("x", spec_of(array)) for array in arrays], **attrs).shape


class Case:
    def __init__(self, seed, cpu=None):
        self.rng = np.random.default_rng(seed)
        self.cpu = cpu
        self.dtype = self.pick([np.float32, np.float32, np.float64])

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def array(self, *shape):
        array = whole_numbers(*shape, dtype=self.dtype, seed=self.rng.integers(2**31))
        if array.dtype.kind == "f" and self.chance(0.2):
            array.flat[self.rng.integers(array.size)] = self.pick([np.nan, np.inf, -np.inf])
        return array

    def check(self, function, *arrays, whole=True):
        """One array may be a constant, and the result may go on through a bias and a ReLU."""
        fixed = self.pick([None, None, 1, 1, 1, 0]) if len(arrays) > 1 else None
        goes_on = self.chance(0.5)

        def wrapped(*values):
            values = list(values)
            if fixed is not None:
                values.insert(fixed, values[0].builder.constant(arrays[fixed]))
            y = function(*values)
            bias = whole_numbers(y.shape[-1], dtype=self.dtype)
            return ops.Maximum(y + bias, -20) if goes_on else y

        given = [array for number, array in enumerate(arrays) if number != fixed]
        return check(wrapped, *given, cpu=self.cpu, whole=whole)

    def product(self):
        self.dtype = self.pick([self.dtype] * 6 + [np.int32, np.int64])
        rows, depth, columns = (self.pick(SIZES) for _ in range(3))
        batch = [self.pick([2, 3, 5]) for _ in range(self.pick([0, 0, 1, 2]))]
        flips = self.chance(0.3), self.chance(0.3)
        arrays = []
        for shape, flip in zip([(rows, depth), (depth, columns)], flips, strict=True):
            own = [size if self.chance(0.7) else 1 for size in batch]
            arrays.append(self.array(*own, *(shape[::-1] if flip else shape)))
        self.check(lambda x, y: ops.BatchMatMulV2(x, y, adj_x=flips[0], adj_y=flips[1]), *arrays)

    def window(self, rank, *, dilates=True):
        """The window's sizes, the input's, and the attrs for an op whose channels come last."""
        sizes = [self.pick([1, 2, 3, 3, 5][: 6 - rank]) for _ in range(rank)]
        strides = [self.pick([1, 1, 1, 2, 3]) for _ in range(rank)]
        dilations = [self.pick([1, 1, 2]) if dilates and s == 1 else 1 for s in strides]
        image = [
            size * step + self.pick([0, 1, 4]) for size, step in zip(sizes, dilations, strict=True)
        ]
        image[-1] += self.pick([0, 3, 15, 70][: 5 - rank + 1])
        attrs = {"strides": [1, *strides, 1], "padding": self.pick(["SAME", "VALID", "EXPLICIT"])}
        if dilates:
            attrs["dilations"] = [1, *dilations, 1]
        if attrs["padding"] == "EXPLICIT":
            pads = [int(self.rng.integers(size + dilates)) for size in sizes for _ in range(2)]
            attrs["explicit_paddings"] = [0, 0, *pads, 0, 0]
        return sizes, image, attrs

    def _convolution(self):
        rank = self.pick([1, 2, 2, 2, 3])
        sizes, image, attrs = self.window(rank)
        depth, outputs = self.pick(CHANNELS), self.pick(CHANNELS)
        groups = self.pick([1, 1, 1, 2, 3])
        if self.chance(0.25):
            depth, outputs, groups = 1, self.pick([1, 1, 2]), depth
        x = self.array(self.pick([1, 2]), *image, depth * groups)
        return x, self.array(*sizes, depth, outputs * groups), attrs

    def convolution(self):
        x, filters, attrs = self._convolution()
        self.check(lambda x, w: ops.Conv(x, w, **attrs), x, filters)

    def transposed_convolution(self):
        x, filters, attrs = self._convolution()
        dy = self.array(*result_shape(ops.Conv, x, filters, **attrs))
        self.check(
            lambda dy, w: ops._ConvBackpropInput(x.shape, w, dy, **attrs),
            dy,
            filters,
            whole=np.isfinite(filters).all(),
        )

    def filter_gradient(self):
        x, filters, attrs = self._convolution()
        dy = self.array(*result_shape(ops.Conv, x, filters, **attrs))
        self.check(lambda x, dy: ops._ConvBackpropFilter(x, filters.shape, dy, **attrs), x, dy)

    def _pool(self):
        rank = self.pick([2, 2, 3])
        sizes, image, attrs = self.window(rank, dilates=False)
        if self.chance(0.2):
            sizes[-1] += image[-1] // 2
            image[-1] = max(image[-1], sizes[-1])
        name = self.pick(["MaxPool", "AvgPool"]) + "3D" * (rank == 3)
        x = self.array(self.pick([1, 2]), *image, self.pick(CHANNELS))
        return name, x, attrs | {"ksize": [1, *sizes, 1]}

    def pool(self):
        name, x, attrs = self._pool()
        self.check(lambda x: getattr(ops, name)(x, **attrs), x)

    def pool_gradient(self):
        name, x, attrs = self._pool()
        pool, gradient = getattr(ops, name), getattr(ops, f"{name}Grad")
        dy = self.array(*result_shape(pool, x, **attrs))
        if name.startswith("Avg"):  # Shares of a window are rounded, so the order of sums shows.
            check(lambda dy: gradient(x.shape, dy, **attrs), dy, cpu=self.cpu, rtol=1e-5, atol=1e-5)
            return
        types = {"TInput": x.dtype} if "3D" in name else {}
        is_native = np.prod(attrs["ksize"]) <= 16
        self.check(lambda x, dy: gradient(x, dy, dy, **attrs, **types), x, dy, whole=is_native)
