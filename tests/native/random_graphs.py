"""Seeded graphs whose results are exact, so that any difference from the interpreter is a fault."""

import math

import numpy as np

from repertory.graph.value import ops
from repertory.kernels.slicing import strided_slice, strided_slice_update
from tests.native.compiling import build

DTYPES = [np.dtype(name) for name in ("int32", "int64", "int8", "uint16", "float32", "float64")]
SIZES = [1, 2, 3, 4, 5, 8, 12, 16, 33, 70, 130]
MAX_ELEMENTS = 20_000


def random_arguments(rng):
    shape = [int(size) for size in rng.choice(SIZES, rng.integers(1, 4))]
    while math.prod(shape) > MAX_ELEMENTS:
        shape[np.argmax(shape)] //= 3
    dtype = DTYPES[rng.integers(len(DTYPES))]
    return [laid_out_anyhow(rng, rng.integers(-50, 50, shape).astype(dtype)) for _ in range(2)]


def laid_out_anyhow(rng, x):
    if rng.random() < 0.5:
        return x
    order, steps = rng.permutation(x.ndim), rng.choice([1, 1, 1, -1, 2], x.ndim)
    room = np.zeros(np.take(x.shape, order) * abs(steps), x.dtype)
    view = room[tuple(slice(None, None, step) for step in steps)].transpose(order.argsort())
    view[...] = x
    view.flags.writeable = False
    return view


class Grower:
    """Each `step_` method makes one value from `x`, and perhaps from earlier values."""

    def __init__(self, rng, values, depth=0):
        self.rng = rng
        self.values = list(values)
        self.depth = depth

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def grow(self, count):
        steps = [name for name in dir(self) if name.startswith("step_")] + ["step_binary"] * 6
        for _ in range(count):
            x = self.pick(self.values[-3:] if self.rng.random() < 0.7 else self.values)
            value = getattr(self, self.pick(steps))(x)
            if value is not None and math.prod(value.shape) <= MAX_ELEMENTS:
                self.values.append(value)
        return self.values

    def partner(self, x, shape=None):
        """A value that broadcasts to the shape."""
        shape = x.shape if shape is None else shape
        fitting = [
            y
            for y in self.values
            if len(y.shape) <= len(shape)
            and all(a in (1, b) for a, b in zip(y.shape[::-1], shape[::-1], strict=False))
        ]
        if fitting and self.rng.random() < 0.8:
            return self.cast(self.pick(fitting), x.dtype)
        sizes = [self.pick([1, size]) for size in shape]
        return x.builder.constant(self.rng.integers(0, 9, sizes).astype(x.dtype))

    def cast(self, x, dtype):
        if x.dtype.kind == "f" and dtype.kind != "f":
            x = ops.SelectV2(ops.Less(ops.Abs(x), 100), ops.Abs(x), 7)
        return ops.Cast(x, DstT=dtype)

    def axis(self, x):
        return int(self.rng.integers(len(x.shape)))

    def index(self, count, shape=()):
        """Known only at run time."""
        source = self.cast(self.pick(self.values[:2]), np.dtype("int32"))
        start = strided_slice(ops.Reshape(source, [-1]), (0,))
        return ops.FloorMod(start + self.rng.integers(0, 99, shape).astype(np.int32), count)

    def key(self, x):
        starts = [int(self.rng.integers(size // 2 + 1)) for size in x.shape]
        return tuple(slice(self.pick([None, a]), None, self.pick([1, 1, 2, -1])) for a in starts)

    def step_binary(self, x):
        name = self.pick(["AddV2", "Sub", "Mul", "Maximum", "Minimum"])
        return getattr(ops, name)(x, self.partner(x))

    def step_select(self, x):
        return ops.SelectV2(ops.Less(x, self.partner(x)), self.partner(x), x)

    def step_cast(self, x):
        return self.cast(x, self.pick(DTYPES))

    def step_reduce(self, x):
        names = ["Max", "Min"] if x.dtype.kind == "f" else ["Max", "Sum", "Sum", "Prod"]
        axes = np.flatnonzero(self.rng.random(len(x.shape)) < 0.5)
        return getattr(ops, self.pick(names))(x, axes, keep_dims=bool(self.rng.random() < 0.7))

    def step_center_rows(self, x):
        return x - ops.Max(x, -1, keep_dims=True) if x.shape else None

    def step_position(self, x):
        return ops._ArgMax(x, self.axis(x)) if x.shape else None

    def step_transpose(self, x):
        return ops.Transpose(x, self.rng.permutation(len(x.shape)))

    def step_reshape(self, x):
        size = math.prod(x.shape)
        rows = self.pick([n for n in range(1, 71) if size % n == 0])
        return ops.Reshape(x, self.pick([[size], [rows, -1], [-1, rows], [rows, 1, -1]]))

    def step_broadcast(self, x):
        return ops.BroadcastTo(x, [3, *x.shape]) if len(x.shape) < 3 else None

    def step_slice(self, x):
        return strided_slice(x, self.key(x)) if x.shape else None

    def step_update(self, x):
        if not x.shape:
            return None
        key = self.key(x)
        return strided_slice_update(x, key, self.partner(x, strided_slice(x, key).shape))

    def step_add_to_part(self, x):
        if not x.shape:
            return None
        part = strided_slice(x, key := self.key(x))
        other = self.pick([self.partner(part), ops.ReverseV2(part, [0])])
        return strided_slice_update(x, key, part + other)

    def step_update_row(self, x):
        if not x.shape:
            return None
        return strided_slice_update(x, (self.index(x.shape[0]),), self.partner(x, x.shape[1:]))

    def step_concatenate(self, x):
        return ops.ConcatV2([x, x + self.partner(x)], self.axis(x)) if x.shape else None

    def step_stack(self, x):
        return ops.Pack([x * x, x], axis=self.pick([0, -1])) if len(x.shape) < 3 else None

    def step_pad(self, x):
        return ops.PadV2(x, self.rng.integers(0, 3, (len(x.shape), 2)), 3)

    def step_stencil(self, x):
        """Rolls, of `x` or of each other."""
        total = x
        for _ in range(self.rng.integers(1, 4) if x.shape else 0):
            y, axis = self.pick([x, total]), self.axis(x)
            at, before = int(self.rng.integers(x.shape[axis])), (slice(None),) * axis
            parts = [strided_slice(y, (*before, key)) for key in (slice(at, None), slice(at))]
            rolled = ops.ConcatV2(parts, axis) if at else y
            total = self.pick([rolled, total - rolled])
        return total + x

    def step_gather(self, x):
        if not x.shape or len(x.shape) > 3:
            return None
        axis = self.axis(x)
        return ops.GatherV2(x, self.index(x.shape[axis], self.pick([(), (3,), (40,)])), axis)

    def step_leave_native_code(self, x):
        return ops._Sort(x, axis=0) if x.shape and self.rng.random() < 0.5**self.depth else None

    def step_scan(self, x):
        flags = {name: bool(self.rng.integers(2)) for name in ("exclusive", "reverse")}
        return ops.Cumsum(x, self.axis(x), **flags) if x.shape else None

    def step_scatter(self, x):
        if not x.shape:
            return None
        count = self.pick([1, 5, 90])
        shape = (count, *x.shape[1:])
        updates = ops.BroadcastTo(self.partner(x, shape), shape)
        scatter = getattr(ops, f"TensorScatter{self.pick(['Update', 'Add', 'Max'])}")
        return scatter(x, self.index(x.shape[0], (count, 1)), updates)

    def step_swap_rows(self, x):
        if not x.shape:
            return None
        i, j = ((self.index(x.shape[0]),) for _ in range(2))
        first, second = strided_slice(x, i), strided_slice(x, j)
        return strided_slice_update(strided_slice_update(x, i, second), j, first)

    def step_through_another_dtype(self, x):
        """Elements move as complex numbers or as halves."""
        dtype = np.dtype(self.pick(["float16", "complex64", "complex128"]))
        small = self.cast(self.cast(x, DTYPES[0]), DTYPES[2])
        grower = Grower(self.rng, [ops.Cast(small, DstT=dtype)], self.depth)
        grower.index = self.index
        names = ["transpose", "reshape", "slice", "update", "swap_rows", "pad", "gather", "stack"]
        y = grower.values[0]
        for _ in range(3):
            y = getattr(grower, f"step_{self.pick(names)}")(y) or y
        return ops.Cast(y + y, DstT=DTYPES[4])

    def step_divide(self, x):
        divisor = ops.Maximum(ops.Abs(self.partner(x)), 1)
        return self.pick([ops.FloorMod, ops.FloorDiv])(x, divisor)

    def changed(self, state, count):
        """New values with the shapes and dtypes of `state`."""
        grower = Grower(self.rng, state, self.depth + 1)
        grower.grow(count)
        results = []
        for x in state:
            alike = [y for y in grower.values if y.spec == x.spec]
            choices = [x + grower.partner(x), grower.step_update_row(x) or x, self.pick(alike)]
            results.append(
                self.pick([*choices, grower.step_swap_rows(x) or x, grower.step_stencil(x)])
            )
        return results

    def step_loop(self, x):
        if self.depth > 1:
            return None
        state = [x, x + self.partner(x), self.pick(self.values)]
        counter, limit = x.builder.constant(np.int32(0)), self.index(4)
        limit = self.pick([limit, x.builder.constant(np.int32(3))])
        inputs = [counter, limit, *state]
        cond = build(lambda i, n, *xs: ops.Less(i, n), *inputs)
        body = build(lambda i, n, *xs: [i + 1, n, *self.changed(xs, 4)], *inputs)
        results = ops.While(inputs, cond=cond, body=body)
        self.values += results[3:]
        return results[2]

    def step_branch(self, x):
        if self.depth > 1:
            return None
        inputs = [x, self.pick(self.values)]
        branches = tuple(build(lambda *xs: self.changed(xs, 2), *inputs) for _ in range(2))
        dtypes = tuple(value.dtype for value in inputs)
        return ops.Case(self.index(3) - 1, inputs, branches=branches, Tout=dtypes)[0]


def random_function(rng):
    def function(*args):
        grower = Grower(rng, args)
        values = grower.grow(int(rng.integers(3, 16)))
        return [values[-1], *(grower.pick(values) for _ in range(rng.integers(3)))]

    return function
