"""Models that jax2tf converted, which hold StableHLO in the place of TensorFlow's ops."""

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf

from tests.models.recipes.recording import floats, record_function


def jax_polymorphic(case):
    jax.config.update("jax_traceback_in_locations_limit", 0)  # It would record local paths.

    def predict(w, x, ids):
        scores = jax.nn.softmax(jax.nn.gelu(x @ w, approximate=False) + w[ids])
        totals = jax.lax.scan(lambda total, row: (total + row, total), x[0], x)[1]
        return scores, jax.lax.top_k(scores, 2), totals > 0, x.astype(jnp.bfloat16)

    converted = jax2tf.convert(
        predict,
        polymorphic_shapes=[None, "b, 8", "b"],
        with_gradient=False,
        native_serialization_platforms=["cuda", "cpu"],
    )
    root = tf.Module()
    root.w = tf.Variable(floats(8, 3))

    def serve(x, ids):
        *results, narrow = converted(root.w, x, ids)
        return results, tf.cast(narrow, tf.float32)

    calls = [
        {"x": floats(n, 8), "ids": np.arange(m, dtype=np.int32)}
        for n, m in ((2, 2), (5, 5), (2, 3))
    ]
    record_function(case, root, serve, *calls)
