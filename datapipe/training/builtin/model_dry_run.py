"""Compiles a built-in model's step for a TPU without one: what `datapipe train --dry-run` does."""

import math
import os
import warnings
from typing import Any

import tensorflow as tf

from datapipe import tpu_padding
from datapipe._core.checks import check_int
from datapipe.dataset.records import open_records
from datapipe.reading.adapters.numpy_batches import numpy_batches
from datapipe.tpu import compiler
from datapipe.training.builtin import model_options, run_setup
from datapipe.training.builtin.models import build_model
from datapipe.training.builtin.models.acgan.strided import as_on_accelerator
from datapipe.training.builtin.runs.run_config import RunConfig
from datapipe.training.builtin.train_model import dataset_folder
from datapipe.training.step_parts import StepParts
from datapipe.training.step_programs import OneProgram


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
    request = run_setup.RunRequest(model, dataset_folder(path), split, field, label, condition, given)
    records = open_records(request.dataset, split)
    request.check(records)
    compiler.check_installed()
    config, _ = run_setup.new_config(request, records, replicas)

    schedule = model_options.schedule_of(config.options)
    objective = build_model(model, config.spec, config.options)
    parts = StepParts(objective, schedule, config.options["seed"], config.options["average_decay"])
    step = tf.function(OneProgram(parts, tf.distribute.get_strategy()).replica_step, autograph=False)
    batches = numpy_batches(records, **run_setup.load_options(config, records))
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
