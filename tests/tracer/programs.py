"""Numeric code as people write it. Each program gives a function and its arguments."""

import collections
import dataclasses
import enum
import functools
import math
import types
from math import sqrt

import numpy as np
from numpy import array, linalg

PROGRAMS = []
G = 9.81
SETTINGS = {"dt": 0.01, "steps": 4, "mass": np.array([1.0, 2.0])}


def program(make):
    PROGRAMS.append(make)
    return make


def softmax(x, axis=-1):
    e = np.exp(x - np.max(x, axis=axis, keepdims=True))
    return e / e.sum(axis=axis, keepdims=True)


def layer_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def sigmoid(z):
    out = np.empty_like(z)
    positive = z >= 0
    out[positive] = 1 / (1 + np.exp(-z[positive]))
    e = np.exp(z[~positive])
    out[~positive] = e / (1 + e)
    return out


@program
def k_means_with_masks(rng):
    def fit(points, centres, steps=3):
        for _ in range(steps):
            labels = np.linalg.norm(points[:, None] - centres, axis=2).argmin(1)
            centres = np.array([points[labels == k].mean(axis=0) for k in range(len(centres))])
        return centres, labels, float(((points - centres[labels]) ** 2).sum())

    points = rng.normal(size=(40, 2))
    return fit, points, points[:3]


@program
def k_means_with_counts(rng):
    def step(points, centres):
        labels = np.argmin(((points[:, None, :] - centres[None]) ** 2).sum(-1), axis=1)
        sums = np.zeros(centres.shape)
        np.add.at(sums, labels, points)
        counts = np.bincount(labels, minlength=len(centres))
        return sums / np.maximum(counts, 1)[:, None], np.eye(3)[labels]

    return step, rng.normal(size=(40, 2)), rng.normal(size=(3, 2))


@program
def kalman_filter(rng):
    def track(zs, dt, q=0.1):
        f, h = np.array([[1, dt], [0, 1]]), np.array([[1.0, 0.0]])
        x, p = np.zeros(2), np.eye(2)
        estimates = np.empty((len(zs), 2))
        for i, z in enumerate(zs):
            x, p = f.dot(x), f @ p @ f.T + q * np.eye(2)
            gain = p @ h.T @ linalg.inv(h @ p @ h.T + 0.5)
            x += gain @ (z - h @ x)
            p = (np.eye(2) - gain @ h) @ p
            estimates[i] = x
        return estimates, p

    return track, rng.normal(size=(5, 1)), 0.1


@program
def n_body(rng):
    def step(pos, vel, mass, dt):
        delta = pos[None] - pos[:, None]
        squares = (delta**2).sum(-1)
        np.fill_diagonal(squares, np.inf)
        vel = vel + dt * np.einsum("ijk,ij,j->ik", delta, squares**-1.5, mass)
        inverse = np.sqrt(squares)
        inverse[inverse > 0] = 1.0 / inverse[inverse > 0]
        return pos + dt * vel, vel, -np.sum(np.triu(np.outer(mass, mass) * inverse, 1))

    return step, rng.normal(size=(6, 3)), rng.normal(size=(6, 3)), rng.uniform(1, 2, 6), 0.01


@program
def transformer_block(rng):
    def block(tokens, params, n_head):
        x = params["wte"][tokens] + params["wpe"][range(len(tokens))]
        q, k, v = np.split(layer_norm(x) @ params["qkv"], 3, axis=-1)
        mask = (1 - np.tri(len(x), dtype=x.dtype)) * -1e10
        heads = zip(*(np.split(part, n_head, axis=-1) for part in (q, k, v)), strict=True)
        x = x + np.hstack([softmax(q @ k.T / sqrt(q.shape[-1]) + mask) @ v for q, k, v in heads])
        return gelu(layer_norm(x)) @ params["wte"].T

    shapes = {"wte": (20, 8), "wpe": (9, 8), "qkv": (8, 24)}
    params = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    return block, np.array([3, 1, 19, 4]), params, 2


@program
def black_scholes(rng):
    def cdf(x):
        return 0.5 * (1.0 + math.erf(x / math.sqrt(2.0)))

    def call(spot, strike, years, rate, sigma):
        d1 = (math.log(spot / strike) + (rate + sigma**2 / 2) * years) / (sigma * sqrt(years))
        return spot * cdf(d1) - strike * math.exp(-rate * years) * cdf(d1 - sigma * sqrt(years))

    return call, 100.0, 95.0, 0.5, 0.03, 0.2


@program
def monte_carlo_with_a_seed(rng):
    def price(spot, sigma, steps=5):
        shocks = np.random.default_rng(7).standard_normal((steps, 200))
        paths = np.zeros((steps + 1, 200))
        paths[0] = spot
        for t in range(1, steps + 1):
            paths[t] = paths[t - 1] * np.exp(-0.5 * sigma**2 + sigma * shocks[t - 1])
        payoff = np.maximum(paths[-1] - 100, 0)
        return {
            "price": payoff.mean(),
            "error": payoff.std(ddof=1),
            "var": np.percentile(payoff, 95),
        }

    return price, 100.0, 0.1


@program
def heat_equation(rng):
    def diffuse(u, alpha):
        u = u.copy()
        for _ in range(3):
            u[1:-1, 1:-1] += alpha * (
                u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            )
            u[0, :] = u[-1, :] = 0
            u[:, 0], u[:, -1] = u[:, 1], u[:, -2]
        return u

    return diffuse, rng.normal(size=(7, 6)), 0.2


@program
def game_of_life(rng):
    def step(board):
        shifts = [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j]
        neighbours = sum(np.roll(board, shift, (0, 1)) for shift in shifts)
        return ((neighbours == 3) | (board.astype(bool) & (neighbours == 2))).astype(np.uint8)

    return step, rng.integers(0, 2, (8, 8), np.uint8)


@program
def logistic_regression(rng):
    def fit(x, y, rate=0.1):
        w, b, losses = np.zeros(x.shape[1]), 0, []
        for _ in range(4):
            p = np.clip(sigmoid(x.dot(w) + b), 1e-9, 1 - 1e-9)
            losses.append(-np.mean(y * np.log(p) + (1 - y) * np.log(1 - p)))
            w -= rate * x.T @ (p - y) / len(y)
            b -= rate * np.mean(p - y)
        return w, b, np.array(losses), np.mean((p > 0.5) == y)

    return fit, rng.normal(size=(20, 3)), rng.integers(0, 2, 20)


@program
def backpropagation_by_hand(rng):
    def step(params, x, y):
        w1, w2 = params
        hidden = np.maximum(0, x @ w1)
        scores = softmax(hidden @ w2)
        loss = -np.log(scores[np.arange(len(y)), y]).mean()
        scores[range(len(y)), y] -= 1
        scores /= len(y)
        back = scores @ w2.T
        back[hidden <= 0] = 0
        return loss, [w1 - 0.1 * x.T @ back, w2 - 0.1 * hidden.T @ scores]

    params = [rng.normal(size=(4, 5)), rng.normal(size=(5, 3))]
    return step, params, rng.normal(size=(6, 4)), rng.integers(0, 3, 6)


class Dense:
    def __init__(self, rng, inputs, outputs, activation=None):
        self.w, self.b = rng.normal(size=(outputs, inputs)), np.zeros(outputs)
        self.activation = activation

    def __call__(self, x):
        y = self.w.dot(x) + self.b
        return y if self.activation is None else self.activation(y)


class Recurrent:
    def __init__(self, rng):
        self.embedding = rng.normal(size=(10, 3))
        self.layers = [Dense(rng, 7, 4, np.tanh), Dense(rng, 4, 4, sigmoid)]

    @property
    def initial(self):
        return np.zeros(4)

    def cell(self, h, token):
        h = np.concatenate([h, self.embedding[token]])
        for layer in self.layers:
            h = layer(h)
        return h

    def forward(self, tokens):
        states = np.zeros((len(tokens) + 1, 4))
        states[0] = self.initial
        for t, token in enumerate(tokens):
            states[t + 1] = self.cell(states[t], token)
        return states


class Pooled(Recurrent):
    def forward(self, tokens):
        return np.array([self.cell(self.initial, token) for token in tokens]).max(0)


@program
def method_of_a_model(rng):
    return Recurrent(rng).forward, np.array([1, 9, 4])


@program
def model_as_an_argument(rng):
    return lambda model, tokens: model.forward(tokens), Pooled(rng), np.array([1, 9, 4])


@program
def callable_object(rng):
    return Dense(rng, 3, 2, gelu), rng.normal(size=3)


class Mode(enum.Enum):
    EULER = 1
    HEUN = 2


@dataclasses.dataclass(frozen=True)
class Config:
    dt: float = 0.05
    steps: int = 3
    mode: Mode = Mode.HEUN


@dataclasses.dataclass
class State:
    y: np.ndarray
    time: float

    def advanced(self, slope, dt):
        return dataclasses.replace(self, y=self.y + dt * slope, time=self.time + dt)


def pendulum(y):
    theta, omega = y
    return array([omega, -G * np.sin(theta)])


@program
def dataclasses_in_and_out(rng):
    def integrate(state, config, slope_of):
        for _ in range(config.steps):
            slope = slope_of(state.y)
            if config.mode is Mode.HEUN:
                slope = (slope + slope_of(state.advanced(slope, config.dt).y)) / 2
            state = state.advanced(slope, config.dt)
        return state

    return integrate, State(np.array([1.0, 0.0]), 0.0), Config(), pendulum


@program
def runge_kutta_with_global_settings(rng):
    def solve(y):
        dt, path = SETTINGS["dt"], [y]
        for _ in range(SETTINGS["steps"]):
            k1 = pendulum(y)
            k2 = pendulum(y + dt / 2 * k1)
            y = y + dt * k2 / SETTINGS["mass"]
            path.append(y)
        return np.asarray(path)

    return solve, np.array([0.3, 0.1])


Fit = collections.namedtuple("Fit", "components ratio")


@program
def principal_components(rng):
    def pca(x, k):
        x = np.asarray(x, dtype=float)
        values, vectors = np.linalg.eigh(np.cov(x - x.mean(axis=0), rowvar=False))
        order = np.argsort(values)[::-1][:k]
        return Fit(np.abs(vectors[:, order]), values[order] / values.sum())

    return pca, rng.integers(0, 9, (30, 4)), 2


@program
def gaussian_process(rng):
    def rbf(a, b, scale):
        return np.exp(-0.5 * np.subtract.outer(a, b) ** 2 / scale**2)

    def posterior(x, y, at, scale):
        k = rbf(x, x, scale)
        k[np.diag_indices_from(k)] += 1e-2
        lower = np.linalg.cholesky(k)
        alpha = np.linalg.solve(lower.T, np.linalg.solve(lower, y))
        return rbf(at, x, scale) @ alpha, -0.5 * y @ alpha - np.log(np.diag(lower)).sum()

    return posterior, rng.normal(size=6), rng.normal(size=6), np.linspace(-1, 1, 4), 0.7


@program
def ridge_regression(rng):
    def fit(x, y, alpha):
        x = np.c_[np.ones(len(x)), x]
        gram = x.T @ x
        gram.flat[:: len(gram) + 1] += alpha
        return np.r_[np.linalg.solve(gram, x.T @ y), 0.0, np.linalg.lstsq(x, y, rcond=None)[0]]

    return fit, rng.normal(size=(9, 2)), rng.normal(size=9), 0.5


@program
def spectrogram(rng):
    def analyse(signal, rate, size=16):
        starts = np.arange(0, len(signal) - size + 1, size // 2)
        frames = np.stack([signal[i : i + size] for i in starts]) * np.hanning(size)
        power = np.abs(np.fft.rfft(frames)) ** 2
        frequencies = np.fft.rfftfreq(size, 1 / rate)
        spectrum = np.fft.fft(signal)
        spectrum[np.abs(np.fft.fftfreq(len(signal))) > 0.2] = 0
        return 10 * np.log10(power), frequencies[power.argmax(1)], np.fft.ifft(spectrum).real

    return analyse, rng.normal(size=64), 8000


@program
def image_filters(rng):
    sobel = np.array([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])

    def edges(image):
        grey = np.dot(image[..., :3], [0.299, 0.587, 0.114])
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(grey, 1, mode="edge"), (3, 3))
        size = np.hypot(*(np.einsum("ijkl,kl->ij", windows, k) for k in (sobel, sobel.T)))
        size *= 255 / size.max()
        return size.round().astype(np.uint8), grey.reshape(3, 2, 2, 2).max(axis=(1, 3))

    return edges, rng.integers(0, 256, (6, 4, 4), np.uint8)


@program
def histogram_equalisation(rng):
    def equalise(image):
        counts, _ = np.histogram(image.flatten(), 256, [0, 256])
        cdf = counts.cumsum()
        return (255 * cdf / cdf[-1]).astype("uint8")[image]

    return equalise, rng.integers(0, 256, (6, 6), np.uint8)


@program
def mandelbrot(rng):
    def escape(x, y):
        c = x[None, :] + 1j * y[:, None]
        z, counts = np.zeros_like(c), np.zeros(c.shape, dtype=int)
        for i in range(5):
            inside = np.abs(z) <= 2
            z[inside] = z[inside] ** 2 + c[inside]
            counts[inside] = i
        return counts

    return escape, np.linspace(-2, 1, 7), np.linspace(-1, 1, 5)


@program
def nearest_neighbours(rng):
    labels, train = rng.integers(0, 3, 30), rng.normal(size=(30, 4))

    def predict(x, k=5):
        distances = -2 * x @ train.T + np.sum(train**2, axis=1) + np.sum(x**2, axis=1)[:, None]
        nearest = np.argpartition(distances, k, axis=1)[:, :k]
        return np.array([np.bincount(row).argmax() for row in labels[nearest]])

    return predict, rng.normal(size=(4, 4))


@program
def viterbi(rng):
    model = types.SimpleNamespace(moves=rng.normal(size=(3, 3)), emits=rng.normal(size=(3, 4)))

    def decode(seen):
        best = np.full((len(seen), 3), -np.inf)
        came_from = np.zeros((len(seen), 3), dtype=np.int32)
        best[0] = model.emits[:, seen[0]]
        for t in range(1, len(seen)):
            scores = best[t - 1][:, np.newaxis] + model.moves
            came_from[t], best[t] = scores.argmax(0), scores.max(0) + model.emits[:, seen[t]]
        path = np.empty(len(seen), int)
        path[-1] = best[-1].argmax()
        for t in reversed(range(1, len(seen))):
            path[t - 1] = came_from[t, path[t]]
        return path

    return decode, np.array([0, 3, 1, 1, 2])


@program
def portfolio_statistics(rng):
    def report(prices, weights):
        returns = np.diff(np.log(prices), axis=0) @ weights
        wealth = np.cumprod(1 + returns)
        return {
            "sharpe": returns.mean() / returns.std() * np.sqrt(252),
            "drawdown": (wealth / np.maximum.accumulate(wealth) - 1).min(),
            "shortfall": returns[returns <= np.quantile(returns, 0.2)].mean(),
            "smooth": np.convolve(returns, np.ones(3) / 3, mode="valid"),
            "losses": len(returns[returns < 0]),
            "name": "daily",
        }

    return report, rng.uniform(90, 110, (20, 3)), np.array([0.2, 0.3, 0.5])


@program
def cleaning_data(rng):
    def clean(table):
        table = np.array(table, dtype=np.float64)
        holes = np.where(np.isnan(table))
        table[holes] = np.take(np.nanmedian(table, axis=0), holes[1])
        low, high = np.percentile(table, [25, 75], axis=0)
        return table[(np.abs(table - table.mean(0)) < 1.2 * (high - low)).all(axis=1)]

    table = rng.normal(size=(12, 3)).astype(np.float32)
    table[[1, 5], [0, 2]] = np.nan
    return clean, table


@program
def page_rank_and_conjugate_gradients(rng):
    def solve(links, b):
        rank = np.ones(len(links)) / len(links)
        for _ in range(4):
            rank = 0.85 * (links / links.sum(0)) @ rank + 0.15 / len(links)
        a, x, r = links @ links.T, np.zeros_like(b), b.copy()
        p = r.copy()
        for _ in range(3):
            old = r.dot(r)
            alpha = old / (p @ a @ p)
            x += alpha * p
            r -= alpha * a @ p
            p = r + np.dot(r, r) / old * p
        return rank, x

    return solve, rng.uniform(size=(5, 5)), rng.normal(size=5)


@program
def elimination_with_pivots(rng):
    def upper(matrix):
        a = matrix.astype(float)
        for k in range(len(a) - 1):
            pivot = k + np.argmax(abs(a[k:, k]))
            a[[k, pivot]] = a[[pivot, k]]
            for row in a[k + 1 :]:
                row -= row[k] / a[k, k] * a[k]
        return a

    return upper, rng.normal(size=(4, 4))


def _checked(function):
    @functools.wraps(function)
    def wrapper(x, *args, **kwargs):
        if not isinstance(x, np.ndarray) or not np.issubdtype(x.dtype, np.floating):
            raise TypeError("expected floats")
        return function(np.atleast_2d(x), *args, **kwargs)

    return wrapper


@functools.lru_cache
def _rotation(degrees):
    c, s = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[c, -s], [s, c]])


@program
def decorators_caches_and_partials(rng):
    @_checked
    def move(points, angle, *, scale):
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        return scale * points @ turn @ _rotation(30) + np.finfo(points.dtype).eps

    return functools.partial(move, scale=2), rng.normal(size=2), 0.4


@program
def adam_on_a_tree(rng):
    def update(params, grads, moments, step, rate=1e-3, betas=(0.9, 0.999)):
        norm = np.sqrt(sum(np.sum(g**2) for g in grads.values()))
        new_params, new_moments = {}, {}
        for name, (m, v) in moments.items():
            g = grads[name] * np.minimum(1.0, 1 / (norm + 1e-6))
            m, v = betas[0] * m + (1 - betas[0]) * g, betas[1] * v + (1 - betas[1]) * g * g
            change = m / (1 - betas[0] ** step) / (np.sqrt(v / (1 - betas[1] ** step)) + 1e-8)
            new_params[name], new_moments[name] = params[name] - rate * change, (m, v)
        return new_params, new_moments

    params = {"w": rng.normal(size=(2, 3)).astype("f4"), "b": np.ones(3, "f4")}
    return update, params, params, {name: (p * 0, p * p) for name, p in params.items()}, 3


@program
def boxes_and_metrics(rng):
    def score(boxes, truth, guess):
        corner = np.maximum(boxes[:, None, :2], boxes[:, :2])
        far = np.minimum(boxes[:, None, 2:], boxes[:, 2:])
        overlap = np.prod((far - corner).clip(0), axis=2)
        confusion = np.zeros((3, 3), dtype=int)
        for row, column in zip(truth, guess, strict=True):
            confusion[row, column] += 1
        return overlap, confusion, int((truth == guess).sum()), bool(overlap.any())

    return score, np.sort(rng.uniform(size=(4, 4))), *rng.integers(0, 3, (2, 6))


@program
def lists_for_arrays(rng):
    def distance(a, b):
        return np.linalg.norm(np.array(a) - np.asarray(b)), np.tanh(a), np.mean(b)

    return distance, [1.0, 2.0, 3.5], (0, 1, 2.0)
