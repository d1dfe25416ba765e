"""From what a user asks for to a run's configuration: a new one from the data, or the stored one, checked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from datapipe._core.notices import warn
from datapipe.batching import shapes_of
from datapipe.dataset.records import Records
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Field, Schema
from datapipe.reading.batches import window_for_store
from datapipe.training.data.columns import SPARSE, choose_columns, describe_columns
from datapipe.training.data.preprocessor import standardized
from datapipe.training.data.spec import IMAGE, MAX_CONDITION_SIZE, SEQUENCE, VECTOR, DataSpec
from datapipe.training.data.survey import (
    Examples,
    check_max_length,
    has_lengths,
    looks_like_signal,
    place_of,
    survey,
    training_batches,
)
from datapipe.training.runs.config import RunConfig
from datapipe.training.runs.model_options import ADJUSTABLE, DEFAULT_STEPS, flag, schedule_of, with_defaults

_LONGEST_WHOLE_SIGNAL, _SIGNAL_WINDOW = 4096, 1024
# Up to this size a spline flow takes an image as a vector, so that each value has its own preprocessing.
_LARGEST_FLAT_IMAGE = 512
_LONGEST_AUTOREGRESSION = 32
# A generator must be able to take its direct noise out again, which needs hidden layers well wider than that.
_MOST_DIRECT_NOISE = 64
_TREATING = ["preprocess", "bounds", "column"]
_ROWS = 64
_AFRESH = "or pass --overwrite or another -o to start afresh"


@dataclass(frozen=True)
class RunRequest:
    """The arguments of `train` that shape a run. `options` holds only those that were given, checked."""

    model: str
    dataset: str
    split: str
    field: str
    label: str | None
    condition: str | None
    options: Mapping[str, Any]

    def check(self, records: Records) -> None:
        check_fields(self.model, records.schema, self.field, self.label, self.condition)
        _check_length_options(records, self.field, self.options)


def new_config(request: RunRequest, records: Records, replicas: int) -> tuple[RunConfig, np.ndarray | None]:
    """Surveys the records. Also returns some of them, unless they are DNA, for `Model.prepare`."""
    model, field, given = request.model, request.field, dict(request.options)
    _check_enough(model, len(records), with_defaults(model, given), place_of(records))
    check_max_length(records, field, given.get("max_length"))
    chosen: dict[str, Any] = {"shuffle_window": window_for_store(records) or 0}
    if model != "acgan":
        chosen["max_length"] = given.get("max_length") or _default_max_length(records, field)
    spec, examples = survey(records, field, request.label, request.condition, chosen.get("max_length"))
    spec = complete_spec(model, spec, examples, given)
    if model != "acgan":
        chosen["layout"] = spec.layout
    defaults = defaults_for(model, spec, len(records), given)
    options = with_defaults(model, chosen | defaults.options | given)
    substeps = len(schedule_of(options).substeps)
    config = RunConfig(
        model=model,
        options=options,
        spec=spec,
        dataset=request.dataset,
        split=request.split,
        fingerprint=records.fingerprint,
        batching=training_batches(records, field, options, replicas, substeps, defaults.rows),
        default_steps=defaults.steps,
    )
    return config, None if examples is None else examples.values


def resumed_config(request: RunRequest, records: Records, run: str, stored: RunConfig) -> RunConfig:
    """The stored configuration with the options that may change. Raises if another has."""
    asked = {"model": request.model, "field": request.field, "label": request.label}
    asked |= {"condition": request.condition, "split": request.split, **request.options}
    known = {"model": stored.model, "field": stored.spec.field, "label": stored.spec.label}
    known |= {"condition": stored.spec.condition_field, "split": stored.split, **stored.options}
    for name, value in asked.items():
        if name not in ADJUSTABLE and known[name] != value:
            raise UsageError(
                f"{run} was trained {_wording(name, known[name])}, not {_wording(name, value)}. Keep that to "
                f"resume, {_AFRESH}."
            )
    if stored.fingerprint != records.fingerprint:
        raise DataError(
            f"{place_of(records)} is not the data that {run} was trained on. Name that, {_AFRESH}."
        )
    return replace(stored, options=stored.options | dict(request.options), dataset=request.dataset)


def check_shares(run: str, config: RunConfig, strategy: tf.distribute.Strategy) -> None:
    """Raises unless the replicas can share the run's batches."""
    substeps = len(schedule_of(config.options).substeps)
    replicas = strategy.num_replicas_in_sync
    for size in shapes_of(config.batching).batch_sizes:
        if size % (replicas * substeps):
            raise UsageError(
                f"{run} has {size // substeps} rows in a substep, which {replicas} replicas cannot share. "
                f"Use a number of replicas that divides it, {_AFRESH}."
            )


def load_options(config: RunConfig, records: Records) -> dict[str, Any]:
    """The keywords of `datapipe.load` that give a run's batches."""
    sizes = shapes_of(config.batching).batch_sizes
    return {
        "batching": config.batching,
        "fields": config.spec.fields,
        "shuffle_window": config.options["shuffle_window"] or None,
        # Batch statistics of the few records left at an epoch's end are poor. With several buckets the
        # remainder stays, or a rare length would never be seen.
        "drop_remainder": len(sizes) == 1 and sizes[0] <= len(records),
    }


def describe_choices(config: RunConfig) -> list[str]:
    """A line for each thing that was, or could have been, chosen from the data."""
    spec, options = config.spec, config.options
    seen_as = "DNA" if spec.dna else f"{'an' if spec.layout == IMAGE else 'a'} {spec.layout}"
    if options.get("max_length") is not None:
        seen_as += f", in windows of up to {options['max_length']:,}"
    if config.model == "flow":
        seen_as += f", by {options['coupling']} couplings"
    lines = [f"Learning {spec.field} as {seen_as}."]
    if spec.columns is not None:
        lines.append("Treatment of each column, which --column overrides:")
        lines += [
            f"  {line}" for line in describe_columns(spec.columns, spec.column_names(len(spec.columns)))
        ]
    if spec.condition is not None:
        lines.append(f"Condition: {spec.condition.describe()}.")
    return lines


def _wording(name: str, value: Any) -> str:
    if name == "model":
        return f"as {value}"
    if value is None or value is False:
        return f"without {flag(name)}"
    if value is True:
        return f"with {flag(name)}"
    if isinstance(value, dict):
        return "with " + " ".join(f"{flag(name)} {column}={how}" for column, how in value.items())
    values = value if isinstance(value, list) else [value]
    return f"with {flag(name)} {' '.join(map(str, values))}"


def check_fields(model: str, schema: Schema, field: str, label: str | None, condition: str | None) -> None:
    """Raises unless `model` can learn `field`, given `label` and `condition`."""
    _check_learnable(model, schema, schema[field])
    if label is not None and (label == field or not _may_label(schema[label])):
        hint = ""
        if label != field and _may_condition(schema[label]):
            hint = f" For real numbers, pass --condition {label} instead."
        raise UsageError(
            f"{label} ({schema[label].describe()}) cannot label {field}. A label is another field that holds "
            f"one whole number or one one-hot vector for each record.{hint}"
        )
    if condition is not None and (condition in (field, label) or not _may_condition(schema[condition])):
        raise UsageError(
            f"{condition} ({schema[condition].describe()}) cannot be the condition of {field}. A condition is "
            f"another field than that and the label, with up to {MAX_CONDITION_SIZE:,} real numbers of a fixed shape."
        )
    if model == "acgan" and label is None and condition is None:
        candidates = [other.name for other in schema if _may_label(other) and "float" not in other.dtype]
        hint = f", such as {' or '.join(candidates)}" if candidates else ""
        raise UsageError(
            f"acgan learns images by class or by condition. Pass --label with a field of classes{hint}. Or pass "
            "--condition with a field of real numbers. For images alone, train wgan or flow."
        )


def _check_enough(model: str, records: int, options: Mapping[str, Any], place: str) -> None:
    """Raises if some substep would never get the rows that it needs to learn."""
    substeps = len(schedule_of(options).substeps)
    # Batch norm turns a single row into a constant.
    rows = 2 if model == "acgan" else 1
    if (options["batch_size"] or rows) < rows:
        raise UsageError(f"The batch norm of {model} needs {rows} rows. Raise --batch-size.")
    if records < rows * substeps:
        raise DataError(
            f"{place} has too few records, {records}: a step of {model} needs {rows * substeps}, as each "
            "substep takes its own. Train on a larger split."
        )


def _check_learnable(model: str, schema: Schema, field: Field) -> None:
    if field.kind != "dna" and not _is_real(field):
        learnable = [other.name for other in schema if other.kind == "dna" or _is_real(other)]
        remedy = f"Choose {' or '.join(learnable)}." if learnable else "Convert a field of that kind."
        if field.kind == "text":
            remedy += f' If {field.name} is DNA, convert it with ",dna".'
        raise UsageError(
            f"The models learn DNA or real numbers, and {field.name} is {field.describe()}. {remedy}"
        )
    if model == "acgan" and (field.variable or len(field.shape) not in (2, 3)):
        raise UsageError(
            f"acgan learns images, [height, width] or [height, width, channels], and {field.name} is "
            f"{field.describe()}. Train wgan or flow, which learn vectors, sequences and DNA."
        )


def _is_real(field: Field) -> bool:
    """Letters of an alphabet are stored as numbers, but have no order."""
    return field.kind == "array" and "complex" not in field.dtype and field.alphabet is None


def _may_label(field: Field) -> bool:
    return _is_real(field) and not field.variable and len(field.shape) <= 1


def _may_condition(field: Field) -> bool:
    return _is_real(field) and not field.variable and math.prod(field.unit_shape) <= MAX_CONDITION_SIZE


class Defaults(NamedTuple):
    """`rows` are those of a substep, for records of a fixed shape."""

    options: dict[str, Any]
    rows: int
    steps: int


def _default_max_length(records: Records, field: str) -> int | None:
    """The networks see a few dozen positions at a time, so whole long signals would only make steps slow."""
    found = records.schema[field]
    is_signal = found.kind == "array" and field == records.schema.length_field
    return _SIGNAL_WINDOW if is_signal and records.lengths_of(field).max() > _LONGEST_WHOLE_SIGNAL else None


def _check_length_options(records: Records, field: str, given: Mapping[str, Any]) -> None:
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
        _refuse(given, [*_TREATING, "pixel_range", "direct_noise"], f"numbers, and {spec.field} is DNA")
        _check_coupling(spec, given, f"{spec.field} is DNA")
        return spec
    spec = replace(spec, layout=_layout(model, spec, examples, given))
    seen_as = f"{spec.field} is seen as {'an' if spec.layout == IMAGE else 'a'} {spec.layout}"
    if spec.layout != SEQUENCE:
        _refuse(given, ["landmarks"], f"sequences, and {seen_as}")
    else:
        _refuse(given, ["direct_noise"], f"vectors and images, and {seen_as}")
    if spec.layout != IMAGE:
        _refuse(given, ["pixel_range"], f"images, and {seen_as}")
    _check_coupling(spec, given, seen_as)
    if "pixel_range" in given:
        _refuse(given, _TREATING, "images that --pixel-range does not scale")
        return spec
    # An affine flow has its own map for pixels, and so has a GAN of images.
    pixels = spec.few_levels and spec.layout != SEQUENCE and not given.keys() & _TREATING
    if pixels and (_coupling(spec, given) == "affine" if model == "flow" else spec.layout == IMAGE):
        return spec
    return _with_columns(model, spec, examples, given)


def _check_coupling(spec: DataSpec, given: Mapping[str, Any], seen_as: str) -> None:
    if given.get("coupling") == "autoregressive" and spec.layout != VECTOR:
        raise UsageError(f"--coupling autoregressive is for vectors, and {seen_as}. Leave it out.")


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
    direct = _suits_direct_noise(spec)
    if model != "flow":
        options["direct_noise"] = float(direct)
    if model == "acgan" and direct:
        options |= {"discriminator_learning_rate": 1e-3, "width": 16}
        rows = 128
    if model == "wgan" and spec.layout == IMAGE:
        options |= {"learning_rate": 1e-3, "discriminator_learning_rate": 1e-3}
        rows, steps = 32, 1500
    if model == "wgan" and spec.layout == VECTOR and direct:
        options |= {"learning_rate": 1e-3, "penalty_weight": 0.1, "average_decay": 0.997}
        rows, steps = 128, 5000
    elif model == "wgan" and spec.layout == VECTOR:
        options |= {"learning_rate": 2e-4, "discriminator_learning_rate": 1e-3}
        rows, steps = 128, 4000
    if model == "flow":
        options |= {"coupling": _coupling(spec, given), "dropout": 0.5}
    if options.get("coupling") == "spline":
        options["dropout"], rows, steps = _spline_defaults(spec, record_count, rows, steps, epochs=40)
    if options.get("coupling") == "autoregressive":
        options["dropout"], rows, steps = _spline_defaults(spec, record_count, rows, steps, epochs=60)
        options |= {"depth": 2, "learning_rate": 1e-2}
    return Defaults(options, rows, steps)


def _suits_direct_noise(spec: DataSpec) -> bool:
    """Convolutions hardly take it out again, so an image gets it only if most cells are noise where they are zero."""
    if spec.layout == SEQUENCE or spec.columns is None or math.prod(spec.sizes) > _MOST_DIRECT_NOISE:
        return False
    return spec.layout == VECTOR or 2 * sum(column.kind == SPARSE for column in spec.columns) > len(
        spec.columns
    )


def _spline_defaults(
    spec: DataSpec, record_count: int, rows: int, steps: int, epochs: int
) -> tuple[float, int, int]:
    """The dropout, rows and steps. Splines soon learn a small split by heart, so that gets few steps."""
    if spec.layout == SEQUENCE:
        return 0.1, rows, steps
    if spec.layout == IMAGE:
        return 0.1, 32, steps
    size = math.prod(spec.sizes)
    rows = 256 if size <= 64 else 128 if size <= 128 else _ROWS
    if record_count < 10 * rows:
        rows = _ROWS
    steps = min(max(int(round(epochs * record_count / rows, -2)), 300), 4000)
    records_per_value = record_count / size
    dropout = 0.0 if records_per_value >= 200 else 0.1 if records_per_value >= 50 else 0.3
    return dropout, rows, steps


def _coupling(spec: DataSpec, given: Mapping[str, Any]) -> str:
    pixels = spec.few_levels and spec.layout != SEQUENCE and spec.condition is None
    short = spec.layout == VECTOR and math.prod(spec.sizes) <= _LONGEST_AUTOREGRESSION
    return given.get("coupling", "affine" if spec.dna or pixels else "autoregressive" if short else "spline")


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
    return VECTOR if model == "flow" and small and _coupling(spec, given) != "affine" else spec.layout


def _with_columns(model: str, spec: DataSpec, examples: Examples, given: Mapping[str, Any]) -> DataSpec:
    choice = given.get("preprocess", "auto")
    values, lengths = examples.values, examples.lengths
    if spec.layout == SEQUENCE and lengths is None:
        lengths = np.full(len(values), values.shape[1])
    if spec.layout == IMAGE and spec.channels_first:
        values = np.moveaxis(values, 1, -1)
    # The cells of a small detector differ, so each is a column for a GAN too, as it is for a flow.
    by_value = model != "flow" and spec.layout == IMAGE and math.prod(spec.sizes) <= _LARGEST_FLAT_IMAGE
    count = math.prod(spec.sizes) if by_value else spec.network_shape[-1]
    values = values.reshape(-1, count)
    if values.dtype == bool:
        values = values.astype(np.uint8)
    columns = choose_columns(
        values, spec.field, choice, given.get("bounds"), given.get("column"), spec.names_for(count)
    )
    if choice == "none" and not spec.whole_numbers and (values == values.round()).all():
        warn(
            f"{spec.field} holds whole numbers stored as floats, whose density has no bound. For bits per "
            "dimension that mean something, leave out --preprocess none."
        )
    # A flow's splines learn a column's shape themselves, and a GAN does so badly. An image keeps the gap between its
    # dark and its bright values, without which strokes get holes.
    normal = model != "flow" and spec.layout == VECTOR and choice != "none"
    return replace(spec, columns=standardized(columns, values, lengths, normal))


def _refuse(given: Mapping[str, Any], names: list[str], reason: str) -> None:
    for name in names:
        if name in given:
            raise UsageError(f"{flag(name)} is for {reason}. Leave it out.")
