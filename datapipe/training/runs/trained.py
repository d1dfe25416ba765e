"""A trained built-in model: what `datapipe sample`, `evaluate`, `score` and `export` use."""

import contextlib
import dataclasses
import math
import os
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from datapipe._core.checks import check_int
from datapipe.dataset.records import Records, open_records
from datapipe.errors import DataError, DatapipeError, UsageError
from datapipe.storage import locate, store_for
from datapipe.training.checkpoints import Checkpoints, weight_paths, weights_by_name
from datapipe.training.data.spec import ConditionSpec, DataSpec
from datapipe.training.data.survey import class_values, place_of, refuse
from datapipe.training.models import build_model
from datapipe.training.models.model import SampleDrawer
from datapipe.training.objective import networks_of
from datapipe.training.runs.config import FILE, RunConfig
from datapipe.training.runs.evaluation import (
    MetricMeans,
    Pairs,
    auc_of,
    check_context,
    check_like_training,
    checked_rows,
    classifier_auc,
    classifier_verdicts,
    pair_features,
    record_scores,
)
from datapipe.training.runs.mixture import mixture_samples, suits_mixture
from datapipe.training.runs.outputs import write_saved_model
from datapipe.training.runs.plot import plot_format, write_comparison
from datapipe.training.runs.quantities import Derived, auc_with, columns_of, derived_of

_VALUES_PER_CALL = 1 << 16
_JUDGED_PAIRS = 10_000


def load_run(run: str | os.PathLike[str], *, averaged: bool = True, best: bool = True) -> "Run":
    """Loads a trained model. It computes in float32 on one device.

    Args:
        run: The folder that `train` wrote.
        averaged: Use the generator's Polyak average, not its weights after the checkpoint's last step.
        best: If the run was validated, use the checkpoint with the lowest validation loss, not the newest.

    Example:
        run = load_run("runs/flow")
        print(run.evaluate("test")["classifier_auc"], run.sample(4)["samples"].shape)
    """
    return Run(locate(run), averaged, best)


class Run:
    """A trained model, from `load_run`.

    Attributes:
        model: "acgan", "wgan" or "flow".
        step: The step of the checkpoint.
    """

    def __init__(self, folder: str, averaged: bool, best: bool) -> None:
        config = RunConfig.read(folder)
        if config is None:
            raise DataError(
                f"{folder} is no training run: it has no {FILE} of ours. Name the -o folder of datapipe train."
            )
        checkpoint = (Checkpoints.best(folder).read() if best else None) or Checkpoints(folder).read()
        if checkpoint is None:
            raise DataError(f"{folder} has no checkpoint yet. Let datapipe train run for longer.")
        self.model, self.step = config.model, checkpoint.step
        self._folder, self._config, self._spec = folder, config, config.spec
        self._model = build_model(self.model, self._spec, config.options | {"precision": "float32"})
        networks = networks_of(self._model)
        checkpoint.weights_only(averaged).restore(weights_by_name(networks), weight_paths(networks))

    def __repr__(self) -> str:
        return f"<the {self.model} of {self._spec.field} at step {self.step:,} in {self._folder}>"

    def sample(
        self,
        count: int | None = None,
        *,
        seed: int = 0,
        label: int | None = None,
        length: int | None = None,
        condition: ArrayLike | None = None,
        like: str | None = None,
        path: str | os.PathLike[str] | None = None,
    ) -> dict[str, np.ndarray]:
        """Draws records. The first ones are the same whatever the count.

        Args:
            count: How many. Leave it out with `like`.
            seed: Of the noise.
            label: The class of all samples. By default they take the classes in turn.
            length: Of all samples of DNA or of variable length. By default lengths are like the training records'.
            condition: In its own units: one for all samples, or one for each. By default they are those of
                training records.
            like: A split. One sample is drawn for each of its records, in order, with that record's label,
                condition and length.
            path: The dataset of that split; by default the one that the model was trained on.

        Returns:
            `samples`, `[count, ...]` in the field's own units and dtype, with DNA as base ids. Where the model has
            them, also `labels`, `conditions`, and `lengths`, beyond which samples are padded with 0.
        """
        check_int("seed", seed, minimum=0)
        if like is None:
            if path is not None:
                raise UsageError(
                    "--dataset says where the split of --like is. Pass that too, or leave it out."
                )
            count = check_int("The number of samples", count)
            given = _given_inputs(self._spec, count, label, length, condition)
        else:
            if any(value is not None for value in (count, label, length, condition)):
                raise UsageError("--like sets the count, labels, conditions and lengths. Leave those out.")
            records = self._open(like, path)
            count, given = len(records), _inputs_like(self._spec, records)
        drawer = SampleDrawer(self._model)
        completed = drawer.complete(tf.range(count), seed, given)
        inputs = {name: np.asarray(values) for name, values in completed.items()}
        return {"samples": _draw_in_parts(drawer, self._spec, count, seed, inputs), **inputs}

    def evaluate(
        self,
        split: str = "test",
        *,
        path: str | os.PathLike[str] | None = None,
        plot: str | os.PathLike[str] | None = None,
        derived: Derived | None = None,
    ) -> dict[str, Any]:
        """Measures the model on every record of a split, and compares samples with up to 10,000 of them.

        Args:
            split: Best one that the model has not learnt from.
            path: The dataset; by default the one that the model was trained on.
            plot: A .png, .svg or .pdf file, in which to draw real against generated records.
            derived: Gives quantities to compare, such as a mass. It gets `float64 [records, *shape]` (a list if the
                length varies; base ids for DNA), and returns a dict with one number for each record under each name.

        Returns:
            `model`, `step`, `split` and `records`. Then `bits_per_dim` for a flow (per base for DNA),
            `critic_distance` for a wgan, or `class_accuracy_real` and `class_accuracy_fake` for an acgan with a
            label. Then `classifier_auc`: 0.5 if an independent classifier cannot tell samples from real records,
            1 if it always can, and None for a split of fewer than 20 records.

            For vectors and images of up to 512 values, `gaussian_mixture_auc` is the same for a mixture that is fitted
            to the training split, or None if that is gone. For a table, `column_distances` has each column's
            Kolmogorov-Smirnov distance, the worst first.

            With `derived`, `classifier_auc_with_derived` is of a classifier that sees those quantities too. By their
            names, `derived` has the `distance`, and for `real` and `generated` the `median`, the
            `interquartile_range` and how many values are `not_finite`.

        Example:
            report = run.evaluate("test", plot="table.png", derived=lambda x: {"gap": x[:, 0] - x[:, 1]})
        """
        if plot is not None:
            plot_format(plot)
        if derived is not None and not callable(derived):
            raise UsageError(f"derived must be a function of the records, not a {type(derived).__name__}.")
        records = self._open(split, path)
        metrics, pairs = MetricMeans(self._model), Pairs(self._spec, _JUDGED_PAIRS)
        for rows in checked_rows(records, self._spec, self._config.options):
            for name, values in metrics.add(rows).items():
                if not np.isfinite(values).all():
                    message = f"its {name} is not finite. Look for values far outside those of the training records."
                    refuse(rows, ~np.isfinite(values), place_of(records), message)
            pairs.add(self._model, rows)
        if not metrics.positions:
            raise DataError(
                f"{place_of(records)}: {self._spec.field} is empty in every record. Evaluate another."
            )
        quantities = [] if derived is None else derived_of(derived, pairs)
        features = pair_features(pairs)
        verdicts = classifier_verdicts(*features)
        report: dict[str, Any] = {
            "model": self.model,
            "step": self.step,
            "split": split,
            "records": len(records),
        }
        report |= {**metrics.means(), "classifier_auc": auc_of(verdicts)}
        if suits_mixture(self._spec):
            report["gaussian_mixture_auc"] = None if verdicts is None else self._mixture_auc(pairs, path)
        if self._spec.is_table:
            report["column_distances"] = {column.name: column.distance for column in columns_of(pairs)}
        if quantities:
            report["classifier_auc_with_derived"] = auc_with(quantities, *features)
            report["derived"] = {quantity.name: quantity.summary() for quantity in quantities}
        if plot is not None:
            write_comparison(plot, pairs, quantities, verdicts, _title(report, len(pairs)))
        return report

    def score(
        self, split: str = "test", *, path: str | os.PathLike[str] | None = None
    ) -> dict[str, np.ndarray]:
        """Says how typical each record of a split is, given its label and condition. Higher is more typical.

        A flow's score is its log density in bits for each value, so records of different lengths compare. A GAN's
        is its discriminator's output, which is a far weaker guide.

        Args:
            split: The records to score.
            path: Their dataset; by default the one that the model was trained on.

        Returns:
            `score`, float32, and `record_id`, in the order of the source. An empty record scores NaN.
        """
        records = self._open(split, path)
        all_rows = checked_rows(records, self._spec, self._config.options)
        scores = record_scores(self._model, all_rows, len(records))
        return {"score": scores, "record_id": records.column("record_id")}

    def export(self, folder: str | os.PathLike[str]) -> list[str]:
        """Writes a SavedModel, which needs only TensorFlow. Returns its files.

        Its `sample(count, seed)`, which is also its default signature, gives what `sample` gives here.
        `sample_given(numbers, seed, inputs)` draws the samples with these numbers, counted from 0, for a dict with
        those of `labels`, `conditions` and `lengths` that the model has.

        Args:
            folder: A new or empty folder, or an earlier SavedModel, which is replaced.
        """
        return write_saved_model(self._model, locate(folder))

    def _mixture_auc(self, pairs: Pairs, path: str | os.PathLike[str] | None) -> float | None:
        records = self._training_records(path)
        if records is None:
            return None
        rows = checked_rows(records, self._spec, self._config.options)
        samples = mixture_samples(self._model, rows, np.array(pairs.contexts))
        if samples is None:
            return None
        return classifier_auc(*pair_features(dataclasses.replace(pairs, generated=list(samples))))

    def _training_records(self, path: str | os.PathLike[str] | None) -> Records | None:
        """Those that the model learnt, if they are in `path` or still where they were."""
        for folder in [self._config.dataset] if path is None else [path, self._config.dataset]:
            with contextlib.suppress(DatapipeError, OSError):
                records = open_records(folder, self._config.split)
                if records.fingerprint == self._config.fingerprint:
                    return records
        return None

    def _open(self, split: str, path: str | os.PathLike[str] | None) -> Records:
        if not isinstance(split, str):
            raise UsageError(f"A split is one name, such as 'test', not {split!r}.")
        folder = self._config.dataset if path is None else locate(path)
        if path is None and not store_for(folder).names(folder):
            raise DataError(f"The run was trained on {folder}, which is gone. Pass --dataset with its place.")
        records = open_records(folder, split)
        check_like_training(self.model, self._spec, records)
        return records


def spec_of(run: Run) -> DataSpec:
    """What the commands need of a run, and users do not."""
    return run._spec


def _title(report: dict[str, Any], pairs: int) -> str:
    title = f"The {report['model']} at step {report['step']:,} against {pairs:,} records of {report['split']}"
    if report["classifier_auc"] is not None:
        title += f": classifier AUC {report['classifier_auc']:.3f}"
    if report.get("gaussian_mixture_auc") is not None:
        title += f" (a Gaussian mixture: {report['gaussian_mixture_auc']:.3f}; 0.5 is best)"
    return title


def _given_inputs(
    spec: DataSpec, count: int, label: int | None, length: int | None, condition: ArrayLike | None
) -> dict[str, np.ndarray]:
    """A row for each sample, of those arguments of `Run.sample` that are not None."""
    inputs = {}
    if label is not None:
        if label not in spec.classes:
            known = f"The classes are {spec.classes}." if spec.label else "It was trained without a label."
            raise UsageError(f"The model has no class {label!r}. {known}")
        inputs["labels"] = np.full(count, label, np.int64)
    if length is not None:
        if not spec.has_lengths:
            raise UsageError(f"{spec.field} has a fixed shape, so its samples take no length. Leave it out.")
        inputs["lengths"] = np.full(count, check_int("length", length), np.int32)
    if condition is not None:
        if spec.condition is None:
            raise UsageError("The model was trained without a condition. Leave it out.")
        inputs["conditions"] = _conditions(spec.condition, count, condition)
    return inputs


def _inputs_like(spec: DataSpec, records: Records) -> dict[str, np.ndarray]:
    """Those of each record, in the order of their ids."""
    rows = {name: records.column(name) for name in ("record_id", *spec.fields[1:])}
    check_context(rows, spec, place_of(records))
    inputs = {}
    if spec.label is not None:
        inputs["labels"] = class_values(rows, spec.label, place_of(records))
    if spec.condition is not None:
        inputs["conditions"] = rows[spec.condition.field].astype(np.float32)
    if spec.has_lengths:
        inputs["lengths"] = records.lengths_of(spec.field).astype(np.int32)
    return inputs


def _conditions(spec: ConditionSpec, count: int, condition: ArrayLike) -> np.ndarray:
    try:
        values = np.asarray(condition, np.float32)
    except (TypeError, ValueError):
        values = np.array([np.nan], np.float32)
    if not np.isfinite(values).all():
        raise UsageError(f"The condition must be finite numbers, not {condition!r}.")
    if values.size == spec.size:
        return np.repeat(values.reshape(1, *spec.shape), count, 0)
    if values.shape[:1] == (count,) and values.size == count * spec.size:
        return values.reshape(count, *spec.shape)
    raise UsageError(
        f"The condition {spec.field} has {spec.size} value(s), and {values.size} were given. Give one condition "
        f"for all samples, or from Python one for each of the {count:,}."
    )


def _draw_in_parts(
    drawer: SampleDrawer, spec: DataSpec, count: int, seed: int, inputs: dict[str, np.ndarray]
) -> np.ndarray:
    """Takes samples of about one length together, and few enough for their hidden layers to fit in memory."""
    lengths = inputs.get("lengths", np.ones(count, np.int32))
    unit_shape = [] if spec.dna else spec.sizes
    samples = np.zeros([count, *([lengths.max()] if spec.has_lengths else []), *unit_shape], spec.dtype)
    waiting = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    while len(waiting):
        longest = int(lengths[waiting[0]])
        part, waiting = np.split(waiting, [max(_VALUES_PER_CALL // (longest * math.prod(unit_shape)), 1)])
        own_inputs = {name: tf.constant(values[part]) for name, values in inputs.items()}
        place = (part, slice(longest)) if spec.has_lengths else part
        samples[place] = drawer.draw(tf.constant(part), seed, own_inputs).numpy()
    return samples
