"""Larger models to train, each written once for NumPy and for `jax.numpy`.

`repeat(count, step, state)` is the framework's own loop.
"""

import itertools

import numpy as np

_rng = np.random.default_rng(0)


def _normal(*shape):
    return _rng.standard_normal(shape, np.float32) / shape[0] ** 0.5


def _integers(limit, *shape):
    return _rng.integers(0, limit, shape, np.int32)


def _cross_entropy(xp, logits, labels):
    logits = logits - logits.max(-1, keepdims=True)
    return xp.mean(xp.log(xp.exp(logits).sum(-1)) - logits[np.arange(len(labels)), labels])


def wide_mlp(xp, repeat, weights, x, labels):
    w1, b1, w2, b2, w3, b3 = weights
    hidden = xp.maximum(xp.maximum(x @ w1 + b1, 0) @ w2 + b2, 0)
    return _cross_entropy(xp, hidden @ w3 + b3, labels)


def lstm(xp, repeat, weights, tokens, labels):
    embeddings, w, b, readout = weights

    def sigmoid(z):
        return 1 / (1 + xp.exp(-z))

    def step(t, state):
        h, c = state
        i, f, g, o = xp.split(xp.concatenate([h, embeddings[tokens[t]]], 1) @ w + b, 4, 1)
        c = sigmoid(f) * c + sigmoid(i) * xp.tanh(g)
        return sigmoid(o) * xp.tanh(c), c

    zeros = np.zeros((len(labels), len(readout)), np.float32)
    return _cross_entropy(xp, repeat(len(tokens), step, (zeros, zeros))[0] @ readout, labels)


def transformer_block(xp, repeat, weights, x, labels):
    gain, qkv, up, down, readout = weights
    h = (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain
    q, k, v = (m.reshape(*x.shape[:2], 4, -1).swapaxes(1, 2) for m in xp.split(h @ qkv, 3, -1))
    scores = q @ k.swapaxes(2, 3) / 4
    attention = xp.exp(scores - scores.max(-1, keepdims=True))
    x = x + (attention / attention.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(x.shape)
    x = x + xp.maximum(x @ up, 0) @ down
    return _cross_entropy(xp, x.mean(1) @ readout, labels)


def adam(xp, weight, mean, square, gradient):
    """The new weight and its two running averages."""
    mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient * gradient
    return weight - 1e-5 * mean / (xp.sqrt(square) + 1e-4), mean, square


def _weights(*shapes):
    return [_normal(*shape) for shape in shapes]


_LAYERS = [shape for pair in itertools.pairwise((784, 256, 128, 10)) for shape in (pair, pair[1:])]

# Each has a loss, its weights and one batch.
LEARNERS = {
    "784-256-128-10 MLP, batch 128": (
        wide_mlp,
        _weights(*_LAYERS),
        (_normal(128, 784), _integers(10, 128)),
    ),
    "LSTM of 64 over 50 tokens, batch 16": (
        lstm,
        _weights((5000, 32), (96, 256), (256,), (64, 10)),
        (_integers(5000, 50, 16), _integers(10, 16)),
    ),
    "Transformer block of 64 over 32 tokens, batch 8": (
        transformer_block,
        _weights((64,), (64, 192), (64, 256), (256, 64), (64, 10)),
        (_normal(8, 32, 64), _integers(10, 8)),
    ),
}
