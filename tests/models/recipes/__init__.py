"""Functions that each write one case with TensorFlow. This module does not import it."""

_BY_MODULE = {
    "tf1": "tf1_control_flow tf1_state tf1_text frozen frozen_optimized tf1_rnn tf1_estimator "
    "tf1_detector",
    "tf2": "dense tf2_state tf2_signatures tf2_reloaded tf2_sharded tf2_gradients",
    "keras3": "cnn mobilenet_v2 recurrent attention text_vectorization",
    "keras2": "keras2_recurrent keras2_text keras2_trained",
}
RECIPES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
FIXTURES = (
    "dense",
    "frozen",
    "tf1_control_flow",
    "tf1_state",
    "tf1_text",
    "tf2_signatures",
    "tf2_state",
)
