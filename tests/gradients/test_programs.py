"""Gradients of whole programs, against finite differences and against JAX."""

import functools
import types

import numpy as np
import pytest

import repertory as rp
from tests.gradients.checking import along, assert_matches_differences, assert_trees_close
from tests.gradients.programs import PROGRAMS

each_program = pytest.mark.parametrize("name", PROGRAMS)


def program(name):
    function, args = PROGRAMS[name]
    return functools.partial(function, np, rp), args


@each_program
async def test_first_order(name):
    function, args = program(name)
    async with rp.open_runtime() as runtime:
        value, gradients = await runtime.run(rp.value_and_grad(function, range(len(args))), *args)
    np.testing.assert_allclose(value, function(*args), rtol=1e-12)
    assert_matches_differences(gradients, function, args)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("classifier", "recurrent") else pytest.param(name, marks=pytest.mark.slow)
        for name in PROGRAMS
    ],
)
def test_second_order(name):
    function, args = program(name)
    first = along(function, args)
    assert_matches_differences(rp.grad(first, range(len(args)))(*args), first, args)


@pytest.mark.slow
@each_program
async def test_compiled_code_gives_the_same(name):
    function, args = program(name)
    both = rp.value_and_grad(function, range(len(args)))
    async with rp.open_runtime() as runtime:
        with rp.run_options(compile_first=True):
            assert_trees_close(await runtime.run(both, *args), both(*args))


@pytest.mark.slow
@each_program
def test_jax_agrees(name):
    jax = pytest.importorskip("jax")

    def while_loop(cond, body, state):  # JAX's own has no reverse-mode gradient.
        while cond(state):
            state = body(state)
        return state

    flow = types.SimpleNamespace(cond=jax.lax.cond, while_loop=while_loop)
    function, args = program(name)
    positions = tuple(range(len(args)))
    with jax.enable_x64():
        theirs = functools.partial(PROGRAMS[name][0], jax.numpy, flow)
        expected = jax.grad(theirs, positions)(*jax.tree.map(jax.numpy.asarray, args))
    assert_trees_close(*map(jax.tree.leaves, (rp.grad(function, positions)(*args), expected)))
