"""The models behind `datapipe train`."""

import random
from collections.abc import Mapping
from typing import Any

import keras

from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.models.acgan import ACGAN
from datapipe.training.builtin.models.flow import Flow
from datapipe.training.builtin.models.model import Model
from datapipe.training.builtin.models.wgan import WGAN

__all__: list[str] = []

_CLASSES: dict[str, Any] = {"acgan": ACGAN, "wgan": WGAN, "flow": Flow}


def build_model(name: str, subject: DataSpec, options: Mapping[str, Any]) -> Model:
    """A model with the initial weights of its seed. Call it under the strategy's scope."""
    # Keras takes a layer's precision from a global policy, and its initialiser's seed from `random`.
    policy, state = keras.config.dtype_policy(), random.getstate()
    keras.config.set_dtype_policy(options["precision"])
    random.seed(options["seed"])
    try:
        return _CLASSES[name](subject, options)
    finally:
        keras.config.set_dtype_policy(policy)
        random.setstate(state)
