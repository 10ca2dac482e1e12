"""Keras 2 models saved whole, with their training and GPU functions. Keras 3 cannot load these."""

import tf_keras as keras
from tf_keras import layers

from tests.models.recipes.keras3 import TOKENS, recurrent_model, shake, text_model
from tests.models.recipes.recording import floats, record_saved_model, serving


def save(case, model, *calls):
    shake(model).save(str(case / "model"))
    record_saved_model(case, serving(*calls))


def keras2_recurrent(case):
    save(case, recurrent_model(keras), {"tokens": TOKENS})


def keras2_text(case):
    save(case, *text_model(keras))


def keras2_trained(case):
    keras.utils.set_random_seed(0)
    x = image = keras.Input((8, 8, 1), name="image")
    for layer in (
        layers.RandomFlip(),
        layers.Normalization(mean=0.5, variance=2.0),
        layers.Conv2D(3, 3, dilation_rate=2),
        layers.BatchNormalization(),
        layers.GlobalMaxPooling2D(),
        layers.Dense(2),
    ):
        x = layer(x)
    model = keras.Model(image, x)
    model.compile("adam", "mse")
    model.train_on_batch(floats(4, 8, 8, 1), floats(4, 2))
    save(case, model, {"image": floats(2, 8, 8, 1)})
