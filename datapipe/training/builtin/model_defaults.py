"""What is chosen from the data when a run starts: the layout, the preprocessing and the options that suit them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.notices import warn
from datapipe.dataset.records import Records
from datapipe.errors import UsageError
from datapipe.training.builtin.data.batch_sizes import has_lengths
from datapipe.training.builtin.data.columns import choose_columns
from datapipe.training.builtin.data.data_spec import IMAGE, SEQUENCE, VECTOR, DataSpec
from datapipe.training.builtin.data.data_survey import Examples, looks_like_signal
from datapipe.training.builtin.data.preprocessor import standardized
from datapipe.training.builtin.model_options import DEFAULT_STEPS, flag

_LONGEST_WHOLE_SIGNAL, _SIGNAL_WINDOW = 4096, 1024
# Up to this size a spline flow takes an image as a vector, so that each value has its own preprocessing.
_LARGEST_FLAT_IMAGE = 512
_ROWS = 64


class Defaults(NamedTuple):
    """`rows` are those of a substep, for records of a fixed shape."""

    options: dict[str, Any]
    rows: int
    steps: int


def default_max_length(records: Records, field: str) -> int | None:
    """The networks see a few dozen positions at a time, so whole long signals would only make steps slow."""
    found = records.schema[field]
    is_signal = found.kind == "array" and field == records.schema.length_field
    return _SIGNAL_WINDOW if is_signal and records.lengths_of(field).max() > _LONGEST_WHOLE_SIGNAL else None


def check_length_options(records: Records, field: str, given: Mapping[str, Any]) -> None:
    found = records.schema[field]
    if has_lengths(found):
        _refuse(given, ["layout"], f"numbers of a fixed shape, and {field} is {found.describe()}")
    else:
        names = ["tokens_per_batch", "max_shapes", "max_length"]
        _refuse(given, names, f"DNA or variable lengths, and {field} is {found.describe()}")


def complete_spec(
    model: str, spec: DataSpec, examples: Examples | None, given: Mapping[str, Any]
) -> DataSpec:
    """The surveyed `spec` with its layout and preprocessing."""
    if examples is None:
        _refuse(given, ["preprocess", "bounds", "pixel_range"], f"numbers, and {spec.field} is DNA")
        return spec
    spec = replace(spec, layout=_layout(model, spec, examples, given))
    seen_as = f"{spec.field} is seen as {'an' if spec.layout == IMAGE else 'a'} {spec.layout}"
    if spec.layout != SEQUENCE:
        _refuse(given, ["landmarks"], f"sequences, and {seen_as}")
    if spec.layout != IMAGE:
        _refuse(given, ["pixel_range"], f"images, and {seen_as}")
    elif model != "flow":
        _refuse(given, ["preprocess", "bounds"], f"a flow, or a wgan of vectors or sequences, and {seen_as}")
        return spec
    # An affine flow has its own map for pixels.
    pixels = spec.few_levels and spec.layout != SEQUENCE and not {"preprocess", "bounds"} & given.keys()
    if model == "flow" and pixels and _coupling(spec, given) == "affine":
        return spec
    return _with_columns(spec, examples, given.get("preprocess", "auto"), given.get("bounds"))


def defaults_for(model: str, spec: DataSpec, record_count: int, given: Mapping[str, Any]) -> Defaults:
    """They replace those of `model_options`, and yield to the options that are given."""
    options: dict[str, Any] = {}
    rows, steps = _ROWS, DEFAULT_STEPS[model]
    if spec.layout == SEQUENCE and not spec.dna:
        options["max_shapes"] = 2
        if not spec.variable:
            rows = max(2048 // spec.sizes[0], 2)
    if model != "flow":
        options["noise_size"] = 8 if spec.layout == SEQUENCE else 32
    if model == "wgan" and spec.layout == IMAGE:
        options |= {"learning_rate": 1e-3, "discriminator_learning_rate": 1e-3}
        rows, steps = 32, 1500
    if model == "wgan" and spec.layout == VECTOR:
        options |= {"learning_rate": 2e-4, "discriminator_learning_rate": 1e-3}
        rows, steps = 128, 4000
    if model == "flow":
        options |= {"coupling": _coupling(spec, given), "dropout": 0.5}
    if options.get("coupling") == "spline":
        options["dropout"], rows, steps = _spline_defaults(spec, record_count, rows, steps)
    return Defaults(options, rows, steps)


def _spline_defaults(spec: DataSpec, record_count: int, rows: int, steps: int) -> tuple[float, int, int]:
    """The dropout, rows and steps. Splines soon learn a small split by heart, so that gets few steps."""
    if spec.layout == SEQUENCE:
        return 0.1, rows, steps
    if spec.layout == IMAGE:
        return 0.1, 32, steps
    size = math.prod(spec.sizes)
    rows = 256 if size <= 64 else 128 if size <= 128 else _ROWS
    if record_count < 10 * rows:
        rows = _ROWS
    forty_epochs = int(round(40 * record_count / rows, -2))
    steps = min(max(forty_epochs, 300), 4000)
    records_per_value = record_count / size
    dropout = 0.0 if records_per_value >= 200 else 0.1 if records_per_value >= 50 else 0.3
    return dropout, rows, steps


def _coupling(spec: DataSpec, given: Mapping[str, Any]) -> str:
    pixels = spec.few_levels and spec.layout != SEQUENCE and spec.condition is None
    return given.get("coupling", "affine" if spec.dna or pixels else "spline")


def _layout(model: str, spec: DataSpec, examples: Examples, given: Mapping[str, Any]) -> str:
    if model == "acgan" or spec.variable:
        return spec.layout
    if "layout" in given:
        axes = {VECTOR: True, SEQUENCE: len(spec.shape) > 0, IMAGE: len(spec.shape) in (2, 3)}
        if not axes[given["layout"]]:
            raise UsageError(
                f"{spec.field} has the shape {spec.shape}, so it is no {given['layout']}. Leave out --layout, or "
                'convert it with ",shape=...".'
            )
        return given["layout"]
    if looks_like_signal(examples.values):
        return SEQUENCE
    small = math.prod(spec.sizes) <= _LARGEST_FLAT_IMAGE
    return VECTOR if model == "flow" and small and _coupling(spec, given) == "spline" else spec.layout


def _with_columns(spec: DataSpec, examples: Examples, choice: str, bounds: list[float] | None) -> DataSpec:
    values, lengths = examples.values, examples.lengths
    if spec.layout == SEQUENCE and lengths is None:
        lengths = np.full(len(values), values.shape[1])
    if spec.layout == IMAGE and spec.channels_first:
        values = np.moveaxis(values, 1, -1)
    values = values.reshape(-1, spec.network_shape[-1])
    if values.dtype == bool:
        values = values.astype(np.uint8)
    columns = choose_columns(values, spec.field, choice, bounds)
    if choice == "none" and not spec.whole_numbers and (values == values.round()).all():
        warn(
            f"{spec.field} holds whole numbers stored as floats, whose density has no bound. For bits per "
            "dimension that mean something, leave out --preprocess none."
        )
    return replace(spec, columns=standardized(columns, values, lengths))


def _refuse(given: Mapping[str, Any], names: list[str], reason: str) -> None:
    for name in names:
        if name in given:
            raise UsageError(f"{flag(name)} is for {reason}. Leave it out.")
