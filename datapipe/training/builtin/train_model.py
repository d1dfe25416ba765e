"""Trains a built-in model on a field of a dataset: what `datapipe train` does."""

import dataclasses
import os
import sys
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe._core.checks import check_int
from datapipe.dataset.records import Records, open_records
from datapipe.errors import UsageError
from datapipe.storage import join, locate, store_for
from datapipe.training.builtin import model_options, run_setup
from datapipe.training.builtin.evaluation.validation_loss import ValidationLoss
from datapipe.training.builtin.models import build_model
from datapipe.training.builtin.models.model import Model
from datapipe.training.builtin.runs.run_config import RunConfig, is_foreign
from datapipe.training.checkpoints import Checkpoints
from datapipe.training.devices import describe_devices, is_chief, warn_of_cpu_fallback
from datapipe.training.loop import LoopOptions, TrainingLoop
from datapipe.training.trainer import Trainer
from datapipe.training.validation import Validation


def train(
    model: str,
    path: str | os.PathLike[str],
    run: str | os.PathLike[str],
    *,
    field: str,
    label: str | None = None,
    condition: str | None = None,
    split: str = "train",
    validate: str | None = None,
    patience: int | None = None,
    steps: int | None = None,
    strategy: tf.distribute.Strategy | None = None,
    xla: bool = True,
    overwrite: bool = False,
    checkpoint_every: int = 100,
    summary_every: int = 250,
    progress: bool = True,
    **options: Any,
) -> dict[str, float]:
    """Trains a built-in model on one field of a dataset. `load_run` opens the result.

    If `run` has a checkpoint, training goes on from there with the options stored beside it.

    Args:
        model: "acgan" for images with a label or a condition; "wgan" or "flow" for vectors, images, signals or DNA.
        path: The dataset's folder.
        run: The folder for the configuration, checkpoints and TensorBoard files.
        field: The field to learn.
        label: A field of classes to condition on: whole numbers or one-hot vectors.
        condition: A field of real numbers to condition on, such as an energy. It is scaled from the data.
        split: The split to learn from.
        validate: Another split, which is measured at each checkpoint. The best checkpoint is kept, and is the one
            that `load_run` opens. A resumed run goes on validating.
        patience: Stop after this many validations without a better one. Start with 5.
        steps: The global step to stop at. By default it is chosen from the model and the data.
        strategy: From `make_strategy`; by default the current one.
        xla: Compile the steps, which takes seconds for each bucket and makes them several times as fast.
        overwrite: Delete the run that is in the folder, and start afresh.
        checkpoint_every: Steps between checkpoints, and so between validations.
        summary_every: Steps between histograms and pictures in TensorBoard.
        progress: Show the devices, what was chosen from the data, and the progress on standard error.
        **options: The model's flags of `datapipe train`, as keywords. None stands for the default.

    Returns:
        The losses of the last step, or nothing if no step was left to do.

    Raises:
        DivergedError: A loss or a gradient stayed infinite or NaN.

    Example:
        train("flow", "showers", "runs/flow", field="cells", condition="energy", validate="valid", patience=5)
    """
    given = model_options.check_options(model, options)
    loop_options = LoopOptions(1 if steps is None else steps, checkpoint_every, summary_every, progress)
    if patience is not None:
        check_int("patience", patience)
    request = run_setup.RunRequest(model, dataset_folder(path), split, field, label, condition, given)
    run, strategy = locate(run), strategy or tf.distribute.get_strategy()
    records = open_records(request.dataset, split)
    request.check(records)

    stored = _stored_config(run, overwrite)
    held_out_split = _validation_split(validate, patience, split, stored)
    held_out = None if held_out_split is None else open_records(request.dataset, held_out_split)
    if stored is None:
        config, examples = run_setup.new_config(request, records, strategy.num_replicas_in_sync)
    else:
        config, examples = run_setup.resumed_config(request, records, run, stored), None
    run_setup.check_shares(run, config, strategy)
    validation_loss = None
    if held_out is not None:
        validation_loss = ValidationLoss(config.model, config.spec, config.options, held_out)
        config = dataclasses.replace(
            config, validation_split=held_out_split, validation_fingerprint=held_out.fingerprint
        )

    warn_of_cpu_fallback(strategy)
    if is_chief(strategy):
        _prepare_folder(run, config, stored)
        if progress:
            lines = [
                f"Training {model} on {describe_devices(strategy)}.",
                *run_setup.describe_choices(config),
            ]
            print("\n".join(lines), file=sys.stderr)
    objective, trainer = make_trainer(config, examples, strategy, xla)
    validation = None
    if validation_loss is not None:
        patience_steps = None if patience is None else patience * checkpoint_every
        validation = Validation(
            run, validation_loss.name, lambda: validation_loss.of(objective), patience_steps
        )
    loop_options = dataclasses.replace(loop_options, steps=steps or config.default_steps)
    return TrainingLoop(trainer, run, loop_options, validation).run(
        records, run_setup.load_options(config, records)
    )


def dataset_folder(path: str | os.PathLike[str]) -> str:
    if isinstance(path, Records):
        raise UsageError(
            "A run keeps the path of its dataset, to resume and evaluate on, so it takes no records. Store them "
            "with datapipe.write(records, folder) and pass that, or train networks of your own with fit."
        )
    return locate(path)


def make_trainer(
    config: RunConfig, examples: np.ndarray | None, strategy: tf.distribute.Strategy, xla: bool
) -> tuple[Model, Trainer]:
    """A model and its trainer at step 0. `examples` is from `new_config`, or None if a checkpoint will follow."""
    options = config.options
    with strategy.scope():
        model = build_model(config.model, config.spec, options)
    if examples is not None:
        model.prepare(examples)
    trainer = Trainer(
        model,
        model_options.schedule_of(options),
        strategy=strategy,
        seed=options["seed"],
        average_decay=options["average_decay"],
        xla=xla,
    )
    return model, trainer


def _stored_config(run: str, overwrite: bool) -> RunConfig | None:
    """The configuration to resume with, or None to start afresh."""
    if is_foreign(run):
        raise UsageError(f"{run} exists and is no training run. Name a new or an empty folder with -o.")
    stored = None if overwrite else RunConfig.read(run)
    # Only a checkpoint binds a run to its options.
    return stored if Checkpoints(run).steps() else None


def _validation_split(
    validate: str | None, patience: int | None, split: str, stored: RunConfig | None
) -> str | None:
    if validate is None and stored is not None:
        validate = stored.validation_split
    if validate is None and patience is not None:
        raise UsageError("--patience counts validations. Pass --validate with a held-out split too.")
    if validate is not None and validate in ([split] if isinstance(split, str) else split):
        raise UsageError(
            f"--validate {validate} is the split that is learnt, and cannot show overfitting. Name another, or "
            "convert with --holdout valid=0.1 to get one."
        )
    return validate


def _prepare_folder(run: str, config: RunConfig, stored: RunConfig | None) -> None:
    if stored is None:
        Checkpoints(run).delete_all()
        store_for(run).delete_tree(join(run, "tensorboard"))
    # Losses on other records do not compare with those to come.
    if stored is None or stored.validation_fingerprint != config.validation_fingerprint:
        Checkpoints.best(run).delete_all()
    config.write(run)
