"""Keras 3 exports, with random weights."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tests.models.recipes.recording import (
    floats,
    record_frozen,
    record_saved_model,
    serving,
    strings,
)

TOKENS = np.int32([[3, 7, 1, 0, 0], [0, 0, 0, 0, 0], [9, 2, 0, 4, 8]])


def shake(model):
    """Fresh biases and statistics are zeros and ones, which would hide mistakes."""
    for seed, weight in enumerate(model.weights):
        shape = tuple(getattr(weight, "shape", ()))
        if len(shape) == 1 and None not in shape and "float" in str(weight.dtype):
            weight.assign(weight + floats(*shape, seed=seed).clip(-3, 3) / 10)
    return model


def export(case, model, *calls):
    shake(model).export(str(case / "model"), verbose=False)
    record_saved_model(case, serving(*calls))


def cnn(case):
    keras.utils.set_random_seed(0)
    x = image = keras.Input((None, None, 3), name="image")
    for layer in (
        layers.Resizing(18, 15),
        layers.Rescaling(0.5, 0.1),
        layers.Conv2D(4, 4, 2, "same", activation="gelu"),
        layers.BatchNormalization(),
        layers.SeparableConv2D(6, 3, padding="same", dilation_rate=2, activation="silu"),
        layers.Conv2DTranspose(4, 3, 2, "same"),
        layers.GroupNormalization(2),
        layers.MaxPooling2D(3, 2, "same"),
        layers.ZeroPadding2D(((1, 0), (0, 2))),
        layers.UpSampling2D(2),
        layers.Conv2D(4, 3, groups=2),
        layers.PReLU(shared_axes=[1, 2]),
        layers.AveragePooling2D(3, padding="same"),
        layers.Dropout(0.5),
        layers.Flatten(),
        layers.Dense(5, "softmax"),
    ):
        x = layer(x)
    export(case, keras.Model(image, x), {"image": floats(2, 20, 11, 3)})


def mobilenet_v2(case):
    keras.utils.set_random_seed(0)
    image = keras.Input((64, 64, 3), name="image")
    model = keras.applications.MobileNetV2(
        input_tensor=image, alpha=0.35, weights=None, classes=10, classifier_activation=None
    )
    export(case, model, {"image": floats(2, 64, 64, 3)})


def recurrent_model(keras):
    layers = keras.layers
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(10, 4, mask_zero=True)(tokens)
    x = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)
    steps, state = layers.GRU(4, return_sequences=True, return_state=True)(x)
    last = layers.SimpleRNN(2, go_backwards=True)(steps)
    unmasked = layers.LSTM(3)(
        layers.Conv1D(2, 2, padding="causal")(layers.Embedding(10, 2)(tokens))
    )
    outputs = {"steps": steps, "state": state, "last": last, "unmasked": unmasked}
    return keras.Model(tokens, outputs)


def recurrent(case):
    export(case, recurrent_model(keras), {"tokens": TOKENS}, {"tokens": TOKENS[:1, :2]})


def frozen_recurrent(case):
    """Freezing lowers loops and conditionals to Switch and Merge, around tensor lists."""
    function = tf.function(shake(recurrent_model(keras)))
    traced = function.get_concrete_function(tf.TensorSpec((None, None), tf.int32, "tokens"))
    frozen = convert_variables_to_constants_v2(traced)
    outputs = [tensor.name for tensor in frozen.outputs]
    record_frozen(case, frozen.graph.as_graph_def(), "model.pb", outputs, [{"tokens:0": TOKENS}])


def attention(case):
    keras.utils.set_random_seed(0)
    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.Embedding(10, 8, mask_zero=True)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = layers.Attention()([layers.Dense(8, "gelu")(x), x])
    model = keras.Model(tokens, layers.GlobalAveragePooling1D()(x))
    export(case, model, {"tokens": TOKENS[::2]})


def text_model(keras):
    layers = keras.layers
    keras.utils.set_random_seed(0)
    corpus = ["The cat sat.", "A dog, a cat!", "dogs bark"]
    text, kind = (keras.Input((1,), dtype=tf.string, name=name) for name in ("text", "kind"))
    sequence = layers.TextVectorization(output_sequence_length=6, ngrams=2)
    weighted = layers.TextVectorization(output_mode="tf_idf")
    for layer in (sequence, weighted):
        layer.adapt(corpus)
    outputs = {
        "embedded": layers.Embedding(30, 3)(sequence(text)),
        "weighted": weighted(text),
        "one_hot": layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(kind),
        "hashed": layers.Hashing(7)(kind),
    }
    inputs = {"text": strings("the CAT barks?", "", "a dog")[:, None]}
    inputs["kind"] = strings("b", "z", "a")[:, None]
    return keras.Model([text, kind], outputs), inputs


def text_vectorization(case):
    export(case, *text_model(keras))
