"""Compares gradients with central differences of the function itself, run as plain NumPy."""

import numpy as np

import repertory as rp
from repertory.graph import trees
from tests.graph.helpers import slope


def leaves(tree):
    return trees.flatten(tree)[0]


def directions_like(args, seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=np.shape(leaf)) for leaf in leaves(args)]


def dot(tree, directions):
    return sum(np.sum(x * d) for x, d in zip(leaves(tree), directions, strict=True))


def along(function, args, seed=1):
    """The derivative of `function` in a fixed direction, as a function that has one in turn."""
    gradient, directions = rp.grad(function, range(len(args))), directions_like(args, seed)
    return lambda *args: dot(gradient(*args), directions)


def assert_matches_differences(gradients, function, args):
    flat, structure = trees.flatten(tuple(args))
    assert trees.flatten(gradients)[1] == structure
    assert [np.shape(dx) for dx in leaves(gradients)] == [np.shape(x) for x in flat]

    def of_leaves(*moved):
        return function(*trees.unflatten(structure, moved))

    for seed in (2, 3):
        directions = directions_like(args, seed)
        expected = slope(of_leaves, flat, directions)
        np.testing.assert_allclose(dot(gradients, directions), expected, rtol=1e-6, atol=1e-8)


def assert_trees_close(actual, expected, tolerance=1e-9):
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
