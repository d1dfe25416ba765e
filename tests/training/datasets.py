"""Datasets that take no conversion to make, and specs that take no dataset."""

import dataclasses

import numpy as np

from datapipe import Field, Schema, dna
from datapipe.training.data.spec import SEQUENCE, ConditionSpec, DataSpec, layout_by_shape
from datapipe.training.data.survey import Examples
from datapipe.training.models import build_model
from datapipe.training.runs import model_options, setup
from tests.format.handmade import write_part


def _field(name, values):
    if isinstance(values[0], str):
        return Field(name, "dna", "uint8", (None,))
    if isinstance(values[0], bytes):
        return Field(name, "text", "uint8", (None,))
    if isinstance(values, list):
        return Field(name, "array", values[0].dtype.name, (None, *values[0].shape[1:]))
    return Field(name, "array", values.dtype.name, values.shape[1:])


def stored_splits(folder, splits, shards=1):
    """From columns by split and name. A list holds DNA as strings, text as bytes, or arrays of any length."""
    for split, columns in splits.items():
        schema = Schema.of([_field(name, values) for name, values in columns.items()])
        records = [
            {
                name: dna.encode(value) if isinstance(value, str) else value
                for name, value in zip(columns, row)
            }
            for row in zip(*columns.values())
        ]
        write_part(folder / "dataset", schema, records, split, shards)
    return folder / "dataset"


def spec_of(shape, dtype="uint8", low=0, high=16, classes=(), counts=(), conditions=None):
    """Of a field `x` with the label `y` and the condition `c`, without preprocessing."""
    layout = SEQUENCE if shape[:1] == [None] else layout_by_shape(shape)
    label = "y" if classes else None
    spec = DataSpec(
        "x", bool(counts), dtype, shape, layout, low, high, list(counts), [8], label, list(classes)
    )
    if conditions is None:
        return spec
    places = np.arange(len(conditions)) % (len(classes) or 1)
    return dataclasses.replace(spec, condition=ConditionSpec.fit("c", conditions, places))


def model_of(name, spec, examples=None, **given):
    """A small model with the defaults that suit `spec`. With `examples` it has their layout and preprocessing."""
    if examples is not None:
        examples = Examples(examples, np.array([len(examples)]) if spec.variable else None)
        spec = setup.complete_spec(name, spec, examples, given)
    small = {"width": 4} | ({} if name == "acgan" else {"depth": 2})
    options = setup.defaults_for(name, spec, 100, given).options | small | given
    return build_model(name, spec, model_options.with_defaults(name, options))
