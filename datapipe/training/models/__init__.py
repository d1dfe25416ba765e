"""The models behind `datapipe train`."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import keras

from datapipe.training.data.spec import IMAGE, SEQUENCE, VECTOR, DataSpec
from datapipe.training.models.acgan import ACGAN
from datapipe.training.models.flow import Flow
from datapipe.training.models.model import Model
from datapipe.training.models.wgan import DnaWGAN, ImageWGAN, SignalWGAN, VectorWGAN

__all__: list[str] = []

_Constructor = Callable[[DataSpec, Mapping[str, Any]], Model]
_WGANS: dict[str, _Constructor] = {VECTOR: VectorWGAN, SEQUENCE: SignalWGAN, IMAGE: ImageWGAN}


def build_model(name: str, spec: DataSpec, options: Mapping[str, Any]) -> Model:
    """A model with the initial weights of its seed. Call it under the strategy's scope."""
    wgan = DnaWGAN if spec.dna else _WGANS[spec.layout]
    constructors: dict[str, _Constructor] = {"acgan": ACGAN, "wgan": wgan, "flow": Flow}
    # Keras takes a layer's precision from a global policy, and its initialiser's seed from `random`.
    policy, state = keras.config.dtype_policy(), random.getstate()
    keras.config.set_dtype_policy(options["precision"])
    random.seed(options["seed"])
    try:
        return constructors[name](spec, options)
    finally:
        keras.config.set_dtype_policy(policy)
        random.setstate(state)
