"""Trains a built-in model on a field of a dataset: what `datapipe train` does."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

import datapipe
from datapipe._core.checks import check_int
from datapipe.errors import DataError, UsageError
from datapipe.storage import join, locate, store_for
from datapipe.training.builtin import model_options
from datapipe.training.builtin.data.batch_sizes import training_batches
from datapipe.training.builtin.data.data_survey import check_enough, check_fields, survey
from datapipe.training.builtin.models import build_model
from datapipe.training.builtin.runs.run_config import RunConfig, is_foreign
from datapipe.training.checkpoints import Checkpoints
from datapipe.training.devices import is_chief
from datapipe.training.loop import fit
from datapipe.training.trainer import Trainer

_AFRESH = "or pass --overwrite or another -o to start afresh"


def train(
    model: str,
    path: str | os.PathLike[str],
    run: str | os.PathLike[str],
    *,
    field: str,
    label: str | None = None,
    split: str = "train",
    steps: int | None = None,
    strategy: tf.distribute.Strategy | None = None,
    xla: bool = True,
    overwrite: bool = False,
    checkpoint_every: int = 100,
    summary_every: int = 250,
    progress: bool = True,
    **options: Any,
) -> dict[str, float]:
    """Trains "acgan", "wgan" or "flow" on `field` of the dataset at `path`, into the folder `run`.

    If `run` has a checkpoint, training goes on from there with the options stored beside it.

    Args:
        label: A field of classes to condition on. "acgan" needs one.
        steps: The global step to stop at; by default the model's own number.
        strategy: From `make_strategy`; by default the current one.
        overwrite: Delete the run that is in the folder, and start afresh.
        options: The model's flags of `datapipe train`, as keywords. None stands for the default.

    For the other arguments and the result, see `Trainer` and `fit`.
    """
    given = model_options.check_options(model, options)
    steps = check_int("steps", model_options.DEFAULT_STEPS[model] if steps is None else steps)
    for name, value in (("checkpoint_every", checkpoint_every), ("summary_every", summary_every)):
        check_int(name, value)
    path, run, strategy = locate(path), locate(run), strategy or tf.distribute.get_strategy()
    records = datapipe.open_records(path, split)
    check_fields(model, records.schema, field, label)
    if records.schema[field].kind != "dna":
        for name in (name for name in model_options.FOR_DNA if name in given):
            raise UsageError(f"{model_options.flag(name)} is for DNA, and {field} is not DNA. Leave it out.")
    if is_foreign(run):
        raise UsageError(f"{run} exists and is no training run. Name a new or an empty folder with -o.")

    stored = None if overwrite else RunConfig.read(run)
    # Only a checkpoint binds a run to its options.
    if not Checkpoints(run).steps():
        stored = None
    examples = None
    if stored is None:
        chosen = model_options.with_defaults(model, given)
        check_enough(model, len(records), chosen, f"{path}: {split}")
        substeps = len(model_options.schedule_of(chosen).substeps)
        batching = training_batches(records, field, chosen, strategy.num_replicas_in_sync, substeps)
        subject, examples = survey(path, split, field, label, chosen)
        if model == "flow" and not subject.whole_numbers and (examples == examples.round()).all():
            warnings.warn(
                f"{field} holds whole numbers stored as floats, whose density has no bound. For bits per "
                'dimension that mean something, convert it with ",dtype=uint8" or another integer type.',
                stacklevel=2,
            )
        description = RunConfig(model, chosen, subject, path, split, records.fingerprint, batching)
    else:
        _check_same(run, stored, {"model": model, "field": field, "label": label, "split": split, **given})
        if stored.fingerprint != records.fingerprint:
            raise DataError(
                f"{path}: {split} is not the data that {run} was trained on. Name that, {_AFRESH}."
            )
        description = dataclasses.replace(stored, options=stored.options | given, dataset=path)
    batching = description.batching
    sizes = [batching] if isinstance(batching, int) else list(batching.batch_sizes)
    _check_shares(run, sizes, description.options, strategy.num_replicas_in_sync)

    if is_chief(strategy):
        for folder in ("checkpoints", "tensorboard") if stored is None else ():
            store_for(run).delete_tree(join(run, folder))
        description.write(run)
    return fit(
        make_trainer(description, examples, strategy, xla),
        path,
        run,
        steps=steps,
        checkpoint_every=checkpoint_every,
        summary_every=summary_every,
        progress=progress,
        split=split,
        batching=batching,
        fields=description.subject.fields,
        # Batch statistics of the few records left at an epoch's end are poor. With several buckets the
        # remainder stays, or a rare length would never be seen.
        drop_remainder=len(sizes) == 1 and sizes[0] <= len(records),
    )


def make_trainer(
    description: RunConfig, examples: Any, strategy: tf.distribute.Strategy, xla: bool
) -> Trainer:
    """A trainer at step 0. `examples` is from `survey`, or None if a checkpoint is to be restored."""
    options = description.options
    with strategy.scope():
        model = build_model(description.model, description.subject, options)
    if examples is not None:
        model.prepare(examples)
    return Trainer(
        model,
        model_options.schedule_of(options),
        strategy=strategy,
        seed=options["seed"],
        average_decay=options["average_decay"],
        xla=xla,
    )


def _check_same(run: str, stored: RunConfig, asked: Mapping[str, Any]) -> None:
    subject = stored.subject
    known = {"model": stored.model, "field": subject.field, "label": subject.label, "split": stored.split}
    for name, value in asked.items():
        if name not in model_options.ADJUSTABLE and (old := (known | stored.options)[name]) != value:
            raise UsageError(
                f"{run} was trained {_wording(name, old)}, not {_wording(name, value)}. Keep that to resume, "
                f"{_AFRESH}."
            )


def _wording(name: str, value: Any) -> str:
    if name == "model":
        return f"as {value}"
    if value is None or value is False:
        return f"without {model_options.flag(name)}"
    values = [] if value is True else value if isinstance(value, list) else [value]
    return " ".join(["with", model_options.flag(name), *map(str, values)])


def _check_shares(run: str, sizes: list[int], options: Mapping[str, Any], replicas: int) -> None:
    substeps = len(model_options.schedule_of(options).substeps)
    for size in sizes:
        if size % (replicas * substeps):
            raise UsageError(
                f"{run} has {size // substeps} rows in a substep, which {replicas} replicas cannot share. "
                f"Use a number of replicas that divides it, {_AFRESH}."
            )
