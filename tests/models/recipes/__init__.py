"""Functions that each write one case with TensorFlow. This module does not import it."""

_BY_MODULE = {
    "tf1": "tf1_control_flow tf1_state tf1_text frozen frozen_optimized tf1_rnn tf1_estimator "
    "tf1_detector tf1_module tf1_random_programs",
    "tf2": "dense dense_retrained tf2_state tf2_signatures tf2_reloaded "
    "tf2_sharded tf2_gradients tf2_bfloat16 tf2_batched tf2_dense_table frozen_cases",
    "keras3": "cnn mobilenet_v2 recurrent attention text_vectorization frozen_recurrent",
    "keras2": "keras2_recurrent keras2_text keras2_trained",
    "text": "text_bert text_wordpiece text_sentencepiece",
    "from_jax": "jax_polymorphic",
}
RECIPES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
FIXTURES = (
    "dense",
    "dense_retrained",
    "frozen",
    "frozen_cases",
    "text_wordpiece",
    "tf1_control_flow",
    "tf1_module",
    "tf1_state",
    "tf1_text",
    "tf2_bfloat16",
    "tf2_gradients",
    "tf2_sharded",
    "tf2_signatures",
    "tf2_state",
)
FIXTURES_WITH_EXTRAS = {"text_sentencepiece": "sentencepiece", "jax_polymorphic": "jax"}
"""These are kept apart, since each runs only where its package is installed."""
