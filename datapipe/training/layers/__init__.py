"""Layers for generative models that Keras lacks. All are channels-last, serializable and safe in float16.

A layer that mixes positions takes sequences `[rows, length, channels]` or images `[rows, height, width,
channels]`, and a boolean `mask` that is false on padding.
"""

from datapipe.training.layers.activations import (
    ConcatELU,
    ConcatReLU,
    Decayer,
    LeakyReLUSquare,
    MaskedReLU,
    Maxout,
    SinCos,
)
from datapipe.training.layers.blocks import (
    GatedResidualBlock,
    ImageGrid,
    JoinCondition,
    ReplicaDropout,
    ResidualBlock,
)
from datapipe.training.layers.normalization import (
    MaskedBatchNorm,
    WeightNormConv,
    WeightNormConvTranspose,
    WeightNormDense,
    initialize_from_data,
)

__all__ = [
    "ConcatELU",
    "ConcatReLU",
    "Decayer",
    "GatedResidualBlock",
    "ImageGrid",
    "JoinCondition",
    "LeakyReLUSquare",
    "MaskedBatchNorm",
    "MaskedReLU",
    "Maxout",
    "ReplicaDropout",
    "ResidualBlock",
    "SinCos",
    "WeightNormConv",
    "WeightNormConvTranspose",
    "WeightNormDense",
    "initialize_from_data",
]
