"""From what a user asks for to a run's configuration: a new one from the data, or the stored one, checked."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe.batching import shapes_of
from datapipe.dataset.records import Records
from datapipe.errors import DataError, UsageError
from datapipe.reading.batches import window_for_store
from datapipe.training.builtin import model_defaults, model_options
from datapipe.training.builtin.data.batch_sizes import check_max_length, training_batches
from datapipe.training.builtin.data.columns import describe_columns
from datapipe.training.builtin.data.data_spec import IMAGE
from datapipe.training.builtin.data.data_survey import survey
from datapipe.training.builtin.data.split_reader import place_of
from datapipe.training.builtin.field_roles import check_enough, check_fields
from datapipe.training.builtin.runs.run_config import RunConfig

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
        model_defaults.check_length_options(records, self.field, self.options)


def new_config(request: RunRequest, records: Records, replicas: int) -> tuple[RunConfig, np.ndarray | None]:
    """Surveys the records. Also returns some of them, unless they are DNA, for `Model.prepare`."""
    model, field, given = request.model, request.field, dict(request.options)
    check_enough(model, len(records), model_options.with_defaults(model, given), place_of(records))
    check_max_length(records, field, given.get("max_length"))
    chosen: dict[str, Any] = {"shuffle_window": window_for_store(records) or 0}
    if model != "acgan":
        chosen["max_length"] = given.get("max_length") or model_defaults.default_max_length(records, field)
    spec, examples = survey(records, field, request.label, request.condition, chosen.get("max_length"))
    spec = model_defaults.complete_spec(model, spec, examples, given)
    if model != "acgan":
        chosen["layout"] = spec.layout
    defaults = model_defaults.defaults_for(model, spec, len(records), given)
    options = model_options.with_defaults(model, chosen | defaults.options | given)
    substeps = len(model_options.schedule_of(options).substeps)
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
        if name not in model_options.ADJUSTABLE and known[name] != value:
            raise UsageError(
                f"{run} was trained {_wording(name, known[name])}, not {_wording(name, value)}. Keep that to "
                f"resume, {_AFRESH}."
            )
    if stored.fingerprint != records.fingerprint:
        raise DataError(
            f"{place_of(records)} is not the data that {run} was trained on. Name that, {_AFRESH}."
        )
    return dataclasses.replace(
        stored, options=stored.options | dict(request.options), dataset=request.dataset
    )


def check_shares(run: str, config: RunConfig, strategy: tf.distribute.Strategy) -> None:
    """Raises unless the replicas can share the run's batches."""
    substeps, replicas = (
        len(model_options.schedule_of(config.options).substeps),
        strategy.num_replicas_in_sync,
    )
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
        lines.append(
            f"Preprocessing: {describe_columns(spec.columns)}. --preprocess and --bounds override it."
        )
    if spec.condition is not None:
        lines.append(f"Condition: {spec.condition.describe()}.")
    return lines


def _wording(name: str, value: Any) -> str:
    if name == "model":
        return f"as {value}"
    if value is None or value is False:
        return f"without {model_options.flag(name)}"
    if value is True:
        return f"with {model_options.flag(name)}"
    values = value if isinstance(value, list) else [value]
    return f"with {model_options.flag(name)} {' '.join(map(str, values))}"
