"""One vocabulary over NumPy, repertory, JAX and TensorFlow, so that a workload is written once.

Each library gets its own best spelling of softmax, layer norm, loops and the like.
"""

import numpy as np
import scipy.special

import repertory as rp


class Numpy:
    module = np
    erf = staticmethod(scipy.special.erf)

    def __getattr__(self, name):
        return getattr(self.module, name)

    def constant(self, array):
        return array

    def relu(self, x):
        return self.maximum(x, 0)

    def sigmoid(self, x):
        return 1 / (1 + self.exp(-x))

    def softmax(self, x):
        shifted = self.exp(x - x.max(axis=-1, keepdims=True))
        return shifted / shifted.sum(axis=-1, keepdims=True)

    def layer_norm(self, x, scale, shift):
        centred = x - self.mean(x, axis=-1, keepdims=True)
        variance = self.mean(centred * centred, axis=-1, keepdims=True)
        return centred / self.sqrt(variance + 1e-5) * scale + shift

    def repeat_steps(self, count, step, state):
        """Apply `state = step(i, state)` `count` times. The state is a tuple."""
        for i in range(count):
            state = step(i, state)
        return state

    def row(self, x, i):
        return x[i]

    def gradient_of(self, function):
        """Plain NumPy has none, so this is ours, called directly."""
        return rp.grad(function)


class Repertory(Numpy):
    def constant(self, array):
        return rp.constant(array)

    def repeat_steps(self, count, step, state):
        return rp.while_loop(
            lambda s: s[0] < count, lambda s: (s[0] + 1, step(s[0], s[1])), (np.int64(0), state)
        )[1]


class Jax(Numpy):
    def __init__(self):
        import jax
        import jax.scipy.special

        self.jax, self.module = jax, jax.numpy
        self.constant, self.erf = jax.numpy.asarray, jax.scipy.special.erf
        self.relu, self.sigmoid, self.softmax = jax.nn.relu, jax.nn.sigmoid, jax.nn.softmax
        self.gradient_of = jax.grad

    def repeat_steps(self, count, step, state):
        return self.jax.lax.fori_loop(0, count, step, state)


class TensorFlow(Numpy):
    def __init__(self):
        import tensorflow as tf

        self.tf, self.module = tf, tf.experimental.numpy
        self.constant, self.erf = tf.constant, tf.math.erf
        self.relu, self.sigmoid, self.softmax = tf.nn.relu, tf.nn.sigmoid, tf.nn.softmax
        self.maximum, self.minimum, self.where = tf.maximum, tf.minimum, tf.where
        self.astype = tf.cast

    def gradient_of(self, function):
        return lambda x: self.tf.gradients(function(x), x)[0]

    def repeat_steps(self, count, step, state):
        return self.tf.while_loop(
            lambda i, _: i < count, lambda i, s: (i + 1, step(i, s)), (0, state)
        )[1]
