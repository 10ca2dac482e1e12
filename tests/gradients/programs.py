"""Scalar functions as people write them, each with float64 arguments to differentiate it by.

`xp` is NumPy and `flow` is repertory, or else JAX's counterparts of those.
"""

import collections

import numpy as np

PROGRAMS = {}
Layer = collections.namedtuple("Layer", "w b")
_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.normal(size=shape) / 2


def program(*args):
    def register(function):
        PROGRAMS[function.__name__] = (function, args)
        return function

    return register


def softmax(xp, logits):
    weights = xp.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


LABELS = np.array([0, 2, 1, 2, 0])


@program([Layer(normal(4, 6), normal(6)), Layer(normal(6, 3), normal(3))], normal(5, 4))
def classifier(xp, flow, layers, x):
    for layer in layers[:-1]:
        x = xp.maximum(x @ layer.w + layer.b, 0)
    chances = softmax(xp, x @ layers[-1].w + layers[-1].b)
    decay = sum((layer.w**2).sum() for layer in layers)
    return -xp.log(chances[np.arange(5), LABELS]).mean() + 1e-2 * decay


@program({"table": normal(3, 4), "qkv": normal(4, 12), "norm": (normal(4), normal(4))})
def attention(xp, flow, weights):
    x = xp.take(weights["table"], LABELS, axis=0)
    gain, bias = weights["norm"]
    h = (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias
    q, k, v = (m.reshape(5, 2, 2).transpose(1, 0, 2) for m in xp.split(h @ weights["qkv"], 3, 1))
    scores = xp.where(np.tri(5, dtype=bool), q @ k.swapaxes(1, 2), -np.inf)
    mixed = xp.einsum("hts,hsd->thd", softmax(xp, scores), v).reshape(5, 4)
    return xp.tanh(x + mixed).sum()


@program(normal(6, 2), normal(6), {"scale": 0.7, "noise": 0.3})
def gaussian_process(xp, flow, x, y, settings):
    distances = ((x[:, None] - x[None]) ** 2).sum(-1)
    covariance = xp.exp(-distances / settings["scale"]) + settings["noise"] * np.eye(6)
    factor = xp.linalg.cholesky(covariance)
    return y @ xp.linalg.solve(covariance, y) / 2 + xp.log(xp.diag(factor)).sum()


@program(normal(5, 5), normal(3, 3))
def smoothed_image(xp, flow, image, kernel):
    padded = xp.pad(image, 1)
    windows = [padded[i : i + 5, j : j + 5] * kernel[i, j] for i in range(3) for j in range(3)]
    smooth = xp.stack(windows).sum(0)
    return xp.abs(xp.diff(smooth, axis=0)).mean() + xp.linalg.norm(smooth[::2, ::-1])


@program(normal(8))
def spectrum(xp, flow, signal):
    power = xp.abs(xp.fft.rfft(signal * np.hanning(8))) ** 2
    return xp.log1p(xp.cumsum(xp.sort(power))).sum() + xp.clip(signal, -0.3, 0.3).prod()


@program({"w": normal(3, 3), "u": normal(2, 3)}, normal(4, 2))
def recurrent(xp, flow, weights, xs):
    def step(state):
        t, h, total = state
        h = xp.tanh(h @ weights["w"] + xs[t] @ weights["u"])
        return t + 1, h, total + (h * h).sum()

    return flow.while_loop(lambda state: state[0] < 4, step, (0, np.zeros(3), 0.0))[2]


@program(normal(9, 2), normal(3, 9))
def lookups(xp, flow, table, grid):
    def step(state):
        t, total = state
        rows = xp.take(table, xp.stack([t, t, 2 - 3 * t]), axis=0)
        cells = grid[xp.stack([t, t]), xp.stack([-t, -t])]
        return t + 1, xp.sin(total + (rows**2).sum() * cells.sum()) + grid[:, t - 1].prod()

    unrolled = sum(table[i] @ table[i + 1] for i in range(8))
    return flow.while_loop(lambda state: state[0] < 3, step, (0, unrolled))[1]


@program(np.array([2.0, 0.3]))
def newton(xp, flow, a):
    return flow.while_loop(
        lambda x: xp.abs(x * x - a).max() > 1e-12, lambda x: (x + a / x) / 2, a
    ).prod()


@program({"height": 0.3, "speed": -1.0}, 0.8)
def bouncing_ball(xp, flow, start, bounce):
    def step(ball):
        speed = flow.cond(
            ball["height"] < 0, lambda v: -bounce * v, lambda v: v - 0.5, ball["speed"]
        )
        return {"t": ball["t"] + 1, "height": ball["height"] + 0.17 * speed, "speed": speed}

    ball = flow.while_loop(lambda ball: ball["t"] < 6, step, {"t": 0, **start})
    return ball["height"] ** 2 + xp.sin(ball["speed"])


@program(normal(3), 0.9)
def triangular_loops(xp, flow, x, rate):
    def outer(state):
        i, y = state
        inner = flow.while_loop(
            lambda s: s[0] < i, lambda s: (s[0] + 1, xp.sin(s[1] * rate)), (0, y)
        )
        return i + 1, inner[1] + x * y

    return flow.while_loop(lambda state: state[0] < 3, outer, (0, x))[1].sum()


@program(normal(3), normal(3))
def branches(xp, flow, x, y):
    def huber(error):
        size = xp.linalg.norm(error)
        return flow.cond(size < 1, lambda: (error**2).sum() / 2, lambda: size - 0.5)

    # The branch that is not taken would give NaN.
    safe = flow.cond(x @ x > 0, lambda: xp.exp(x @ y), lambda: xp.log(-(x @ x)))
    return huber((x - y) / 10) * huber(x + 10 * y) + safe
