"""What the compute benchmark runs. `make(xp)` gives a workload's function in one vocabulary."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_rng = np.random.default_rng(0)


class Workload(NamedTuple):
    name: str
    make: Callable
    args: tuple
    target: float | None = None
    """The lead wanted over the fastest awaited peer."""
    matmuls: tuple = ()
    """For a workload bound by BLAS, the shapes of the operands of each product."""

    @property
    def is_small(self):
        return not self.matmuls and sum(arg.nbytes for arg in self.args) < 2**16


def floats(*shape, scale=1.0):
    return (_rng.standard_normal(shape) * scale).astype(np.float32)


def plain(function):
    """For a workload with no constants: `function(xp, *args)`."""
    return lambda xp: lambda *args: function(xp, *args)


def many_small_ops(xp, x):
    for step in range(50):
        x = xp.abs(x * (0.9 + step / 1000) - 0.25) + 0.01
    return x


def arithmetic_chain(xp, x, y):
    z = (x + y) * (x - y) + 0.5
    return xp.maximum(z * z - x, 0.0) / (xp.abs(y) + 1.0)


def gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def transcendental_chain(xp, x):
    return xp.log(1 + xp.exp(-xp.abs(x))) + xp.sin(x) * xp.sigmoid(x)


def mlp_weights(sizes):
    pairs = itertools.pairwise(sizes)
    return [(floats(m, n, scale=1 / math.sqrt(m)), floats(n, scale=0.1)) for m, n in pairs]


def mlp(name, batch, sizes, target):
    weights = mlp_weights(sizes)

    def make(xp):
        *hidden, (last_w, last_b) = [(xp.constant(w), xp.constant(b)) for w, b in weights]

        def forward(x):
            for w, b in hidden:
                x = xp.relu(x @ w + b)
            return x @ last_w + last_b

        return forward

    matmuls = tuple(((batch, m), (m, n)) for m, n in itertools.pairwise(sizes))
    return Workload(name, make, (floats(batch, sizes[0]),), target, matmuls if batch > 1 else ())


def attention(length, width, heads):
    weights = [floats(width, width, scale=1 / math.sqrt(width)) for _ in range(4)]
    depth = width // heads

    def make(xp):
        query, key, value, output = map(xp.constant, weights)

        def by_head(x, axes):
            return xp.transpose(xp.reshape(x, (length, heads, depth)), axes)

        def block(x):
            scores = by_head(x @ query, (1, 0, 2)) @ by_head(x @ key, (1, 2, 0))
            mixed = xp.softmax(scores * (1 / math.sqrt(depth))) @ by_head(x @ value, (1, 0, 2))
            return x + xp.reshape(xp.transpose(mixed, (1, 0, 2)), (length, width)) @ output

        return block

    matmuls = (
        *[((length, width), (width, width))] * 4,
        ((heads, length, depth), (heads, depth, length)),
        ((heads, length, length), (heads, length, depth)),
    )
    name = f"Attention block, {length} x {width}, {heads} heads"
    return Workload(name, make, (floats(length, width),), 1, matmuls)


def oscillators(xp, position, speed):
    def step(i, state):
        position, speed = state
        speed = speed - 0.01 * (position + 0.1 * position * position * position + 0.2 * speed)
        return position + 0.01 * speed, speed

    return xp.repeat_steps(1000, step, (position, speed))


def rnn(steps, batch, inputs, hidden):
    weights = (floats(inputs, hidden, scale=0.2), floats(hidden, hidden, scale=0.1), floats(hidden))

    def make(xp):
        w, u, b = map(xp.constant, weights)

        def run(xs, h):
            return xp.repeat_steps(
                steps, lambda i, s: (xp.tanh(xp.row(xs, i) @ w + s[0] @ u + b),), (h,)
            )

        return run

    name = f"RNN, {steps} steps, batch {batch}, {hidden} units"
    return Workload(name, make, (floats(steps, batch, inputs), floats(batch, hidden)), 2)


def small_calls():
    yield Workload("A tiny function", plain(lambda xp, x: x * 2.0 + 1.0), (floats(4),), 8)
    yield Workload("200 elementwise ops on 64 floats", plain(many_small_ops), (floats(64),), 8)
    yield mlp("MLP 784-256-128-10, batch 1", 1, (784, 256, 128, 10), 3)


def heavy_calls():
    size, rows = 2**22, (4096, 1024)
    yield Workload(
        "Arithmetic on 4M floats", plain(arithmetic_chain), (floats(size), floats(size)), 2
    )
    yield Workload("GELU on 4M floats", plain(gelu), (floats(size),), 2)
    yield Workload("log, exp and sin on 4M floats", plain(transcendental_chain), (floats(size),), 2)
    yield Workload(
        "Softmax on 4,096 x 1,024", plain(lambda xp, x: xp.softmax(x)), (floats(*rows),), 2
    )
    yield Workload(
        "Layer norm on 4,096 x 1,024",
        plain(lambda xp, x, scale, shift: xp.layer_norm(x, scale, shift)),
        (floats(*rows), floats(1024), floats(1024)),
        2,
    )
    yield Workload(
        "A 1,000-step loop on 16 floats", plain(oscillators), (floats(16), floats(16)), 2
    )
    yield rnn(100, 1, 16, 32)
    yield rnn(50, 8, 24, 64)
    yield mlp("MLP 784-256-128-10, batch 256", 256, (784, 256, 128, 10), 1)
    yield attention(256, 256, 4)


_FAMILIES = {
    "add": lambda xp, x: x + x,
    "exp": lambda xp, x: xp.exp(x),
    "erf": lambda xp, x: xp.erf(x),
    "power": lambda xp, x: xp.abs(x) ** 1.5,
    "select": lambda xp, x: xp.where(x > 0, x, 0.1 * x),
    "cast": lambda xp, x: xp.astype(x, np.int32),
    "sum of rows": lambda xp, x: xp.sum(x, axis=1),
    "max of columns": lambda xp, x: xp.max(x, axis=0),
    "argmax": lambda xp, x: xp.argmax(x, axis=1),
    "std": lambda xp, x: xp.std(x, axis=0),
    "cumsum": lambda xp, x: xp.cumsum(x, axis=1),
    "sort": lambda xp, x: xp.sort(x, axis=1),
    "matmul": lambda xp, x: x @ x,
    "einsum": lambda xp, x: xp.einsum("ij,kj->ik", x, x),
    "solve": lambda xp, x: xp.linalg.solve(x + 100 * np.eye(x.shape[0], dtype=np.float32), x),
    "fft": lambda xp, x: xp.abs(xp.fft.rfft(x)),
    "transpose": lambda xp, x: xp.transpose(x, (1, 0)) + x,
    "stencil": lambda xp, x: x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] - 3 * x[1:-1, 1:-1],
    "concatenate": lambda xp, x: xp.concatenate([x, x], axis=1),
    "pad": lambda xp, x: xp.pad(x, ((2, 2), (1, 1)), "constant"),
}


def op_families():
    for size in (12, 1000):
        x = floats(size, size)
        for name, function in _FAMILIES.items():
            yield Workload(f"{name}, {size} x {size}", plain(function), (x,))
        gather = plain(lambda xp, x, rows: xp.take(x, rows, axis=0))
        yield Workload(f"gather, {size} x {size}", gather, (x, _rng.integers(size, size=size)))


def black_scholes(xp, price, strike, years):
    spread = 0.3 * xp.sqrt(years)
    upper = (xp.log(price / strike) + 0.065 * years) / spread
    above, below = (0.5 + 0.5 * xp.erf(d * math.sqrt(0.5)) for d in (upper, upper - spread))
    return price * above - strike * xp.exp(-0.02 * years) * below


def gravity(xp, places):
    offsets = places[:, None] - places[None]
    squares = xp.sum(offsets * offsets, axis=2) + 0.1
    return xp.sum(offsets / (squares * xp.sqrt(squares))[:, :, None], axis=1)


def diffusion(xp, grid):
    def step(i, state):
        u = xp.pad(state[0], ((1, 1), (1, 1)), "constant")
        return (0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]),)

    return xp.repeat_steps(50, step, (grid,))


def nearest_centres(xp, points, centres):
    offsets = points[:, None] - centres
    return xp.argmin(xp.sum(offsets * offsets, axis=2), axis=1)


def standardized(xp, x):
    return (x - xp.mean(x, axis=0)) / xp.std(x, axis=0)


def scrambled(xp, n):
    return ((n ^ (n >> 7)) * 40503 + n // 13) % 1009


def image_to_tensor(xp, image):
    return xp.transpose((xp.astype(image, np.float32) / 255 - 0.45) / 0.22, (2, 0, 1))


def adam_step(xp, weights, slope, mean, square):
    mean, square = 0.9 * mean + 0.1 * slope, 0.999 * square + 0.001 * slope * slope
    return weights - 0.001 * mean / (xp.sqrt(square) + 1e-8), mean, square


def mean_embedding(xp, table, words):
    return xp.mean(xp.take(table, words, axis=0), axis=1)


def softmax_gradient(xp, x):
    return xp.gradient_of(lambda x: xp.sum(xp.softmax(x) * xp.tanh(x)))(x)


def programs():
    """Other dtypes, odd sizes and layouts, in the kind of code that people write."""
    for name, function, *args in [
        ("Black-Scholes on 500,001 doubles", black_scholes, *_rng.uniform(1, 2, (3, 500_001))),
        ("Gravity among 700 bodies", gravity, floats(700, 3)),
        ("50 steps of diffusion on 301 x 203", diffusion, floats(301, 203)),
        (
            "Nearest of 20 centres to 30,000 points",
            nearest_centres,
            floats(30_000, 6),
            floats(20, 6),
        ),
        ("Standardise 100,003 x 17 doubles", standardized, _rng.random((100_003, 17))),
        ("Standardise a Fortran-ordered table", standardized, floats(150, 9001).T),
        ("Hash 1M int32", scrambled, _rng.integers(0, 10**6, 10**6, np.int32)),
        ("A 720p image to a tensor", image_to_tensor, _rng.integers(0, 256, (720, 1280, 3), "u1")),
        ("An Adam step on 1M weights", adam_step, *abs(floats(4, 10**6))),
        (
            "Mean embeddings",
            mean_embedding,
            floats(30_000, 96),
            _rng.integers(0, 30_000, (500, 40)),
        ),
        ("Softmax on 50,000 x 10", lambda xp, x: xp.softmax(x), floats(50_000, 10)),
        ("Softmax on 8 x 50,257", lambda xp, x: xp.softmax(x), floats(8, 50_257)),
        ("The gradient of softmax on 777 x 999", softmax_gradient, floats(777, 999)),
    ]:
        yield Workload(name, plain(function), tuple(args))


SUITES = {"small": small_calls, "heavy": heavy_calls, "ops": op_families, "programs": programs}
