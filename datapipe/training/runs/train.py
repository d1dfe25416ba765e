"""Trains a built-in model on a field of a dataset, or only compiles its step for a TPU: what `datapipe train` does."""

import dataclasses
import math
import os
import sys
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe import tpu_padding
from datapipe._core.checks import check_int
from datapipe.dataset.records import Records, as_records, open_records
from datapipe.errors import UsageError
from datapipe.reading.readers import numpy_batches
from datapipe.storage import join, locate, store_for
from datapipe.tpu import compiler
from datapipe.training.checkpoints import Checkpoints
from datapipe.training.devices import describe_devices, is_chief, warn_of_cpu_fallback
from datapipe.training.loop import LoopOptions, TrainingLoop, Validation
from datapipe.training.models import build_model
from datapipe.training.models.acgan import as_on_accelerator
from datapipe.training.models.model import Model
from datapipe.training.runs import model_options, setup
from datapipe.training.runs.config import RunConfig, is_foreign
from datapipe.training.runs.evaluation import ValidationLoss
from datapipe.training.step import OneProgram, StepParts
from datapipe.training.trainer import Trainer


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
    request = setup.RunRequest(model, _dataset_folder(path), split, field, label, condition, given)
    run, strategy = locate(run), strategy or tf.distribute.get_strategy()
    records = as_records(request.dataset, split)
    request.check(records)

    stored = _stored_config(run, overwrite)
    held_out_split = _validation_split(validate, patience, split, stored)
    held_out = None if held_out_split is None else open_records(request.dataset, held_out_split)
    if stored is None:
        config, examples = setup.new_config(request, records, strategy.num_replicas_in_sync)
    else:
        config, examples = setup.resumed_config(request, records, run, stored), None
    setup.check_shares(run, config, strategy)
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
                *setup.describe_choices(config),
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
        records, setup.load_options(config, records)
    )


def dry_run(
    model: str,
    path: str | os.PathLike[str],
    *,
    field: str,
    label: str | None = None,
    condition: str | None = None,
    split: str = "train",
    tpu: str = "v5e",
    replicas: int = 1,
    **options: Any,
) -> dict[str, Any]:
    """Compiles the whole step that `train` would run on a TPU, once for each bucket. It trains and writes nothing.

    It needs the extra `tpu-compiler`, and no TPU.

    Args:
        model: "acgan", "wgan" or "flow".
        path: The dataset's folder.
        field: The field to learn.
        label: A field of classes to condition on.
        condition: A field of real numbers to condition on.
        split: The split to learn from.
        tpu: "v4", "v5e", "v5p" or "v6e".
        replicas: The chips that would share each batch. One chip's program is compiled, without the sum over them.
        **options: The model's flags of `datapipe train`, as keywords.

    Returns:
        `fits`, which is true if every program does; `tpu`; `programs`, the dicts of `tpu_padding.dry_run`, whose
        `tokens_per_batch` is that of a substep as in `train`; and `advice`, which is None if all fit.

    Example:
        report = dry_run("wgan", "reads", field="sequence", tpu="v5e", replicas=8)
        print(report["fits"], [program["memory_bytes"] for program in report["programs"]])
    """
    given = model_options.check_options(model, options)
    check_int("replicas", replicas)
    compiler.chip_named(tpu)
    request = setup.RunRequest(model, _dataset_folder(path), split, field, label, condition, given)
    records = as_records(request.dataset, split)
    request.check(records)
    compiler.check_installed()
    config, _ = setup.new_config(request, records, replicas)

    schedule = model_options.schedule_of(config.options)
    objective = build_model(model, config.spec, config.options)
    parts = StepParts(objective, schedule, config.options["seed"], config.options["average_decay"])
    step = tf.function(OneProgram(parts, tf.distribute.get_strategy()).replica_step, autograph=False)
    batches = numpy_batches(records, **setup.load_options(config, records))
    with as_on_accelerator(), warnings.catch_warnings():
        # Its advice counts the positions of a whole step, and ours those of a substep.
        warnings.filterwarnings("ignore", f"A {tpu} chip has")
        programs = tpu_padding.dry_run(step, batches, tpu, replicas=replicas)
    for program in programs:
        if program["tokens_per_batch"] is not None:
            program["tokens_per_batch"] //= len(schedule.substeps)
    too_large = [program for program in programs if not program["fits"]]
    advice = _advice(too_large, config, replicas) if too_large else None
    return {"fits": not too_large, "tpu": tpu, "programs": programs, "advice": advice}


def _dataset_folder(path: str | os.PathLike[str]) -> str:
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


def _advice(too_large: list[Any], config: RunConfig, replicas: int) -> str:
    shapes = ", ".join(" x ".join(map(str, program["shape"])) for program in too_large)
    tokens = min(program["tokens_per_batch"] or 0 for program in too_large)
    longest = max(program["shape"][1] if program["shape"][1:] else 1 for program in too_large)
    # A substep's rows are a multiple of this, however few tokens are asked for.
    fewest_rows = math.lcm(replicas, 2)
    rows = tokens // longest // fewest_rows * fewest_rows
    if not rows:
        shorter = " or --max-length" if config.spec.variable else ""
        return f"{shapes} is too large, and so is any smaller batch. Lower --width{shorter}, or take a larger TPU."
    if config.spec.has_lengths and config.options["batch_size"] is None:
        return f"{shapes} is too large. --tokens-per-batch {tokens} would fit."
    return f"{shapes} is too large. --batch-size {rows} would fit."
