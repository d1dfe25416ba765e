"""Whether a model has learnt: its metrics on a split, and how far its samples are from the real records."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe._core.extras import require
from datapipe.dataset.records import Records
from datapipe.errors import DataError
from datapipe.training.data.spec import SEQUENCE, DataSpec
from datapipe.training.data.survey import (
    Rows,
    check_finite,
    class_values,
    lengths_in,
    place_of,
    read_rows,
    refuse,
)
from datapipe.training.models.model import Model, as_stored
from datapipe.training.noise import Noise
from datapipe.training.objective import row_weights
from datapipe.training.runs.setup import check_fields

_METRIC_NOISE, _SCORE_NOISE = -6, -7
_SCORE_DRAWS = 4
_PAIR_NOISE = -8
_MAX_VALUES = 1 << 24
_MAX_FEATURE_VALUES = 400
_MAX_CHANNELS = 16
_FIRST_POSITIONS = 16
_LAGS = (1, 2, 4, 8, 16, 32)
_QUANTILES = (0, 0.1, 0.5, 0.9, 1)
_LONGEST_KMER = 4
_FEWEST_PAIRS = 20
# Of a large split, a fixed random part is measured: the first that has both this many values and this many rows.
_VALUES, _ROWS = 1 << 18, 200
_PAIRS = 1000


def check_like_training(model: str, spec: DataSpec, records: Records) -> None:
    """Raises unless the records have the fields that the model was trained with."""
    place, found = place_of(records), records.schema[spec.field]
    same_shape = found.kind == "array" and list(found.shape) == spec.shape
    same_sort = ("float" not in found.dtype) == spec.whole_numbers
    if not (found.kind == "dna" if spec.dna else same_shape and same_sort):
        learnt = "DNA" if spec.dna else f"{spec.dtype} {spec.shape}"
        raise DataError(
            f"{place}: {found.name} is {found.describe()}, and the model learnt {learnt}. Convert it like the "
            "training data."
        )
    check_fields(model, records.schema, spec.field, spec.label, spec.condition_field)
    if (
        spec.condition is not None
        and list(records.schema[spec.condition.field].shape) != spec.condition.shape
    ):
        raise DataError(
            f"{place}: {spec.condition.field} is {records.schema[spec.condition.field].describe()}, and the "
            f"model's condition has the shape {spec.condition.shape}. Convert it like the training data."
        )


def check_context(rows: Rows, spec: DataSpec, place: str) -> None:
    """Raises for a label or a condition that the model cannot be given."""
    if spec.condition is not None:
        check_finite(rows, spec.condition.field, place)
    if spec.label is not None:
        values = class_values(rows, spec.label, place)
        new = ~np.isin(values, spec.classes)
        if new.any():
            first = values[new][rows["record_id"][new].argmin()]
            remedy = "Train on a split that has every class."
            refuse(rows, new, place, f"{spec.label} is {first}, a class that training never saw. {remedy}")


def checked_rows(records: Records, spec: DataSpec, options: Mapping[str, Any]) -> Iterator[Rows]:
    place = place_of(records)
    for rows in read_rows(records, spec.fields, options.get("max_length")):
        check_context(rows, spec, place)
        if not spec.dna:
            check_finite(rows, spec.field, place)
        yield rows


class MetricMeans:
    """The means of a model's metrics over the positions of all rows that are added."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._totals: dict[str, float] = collections.defaultdict(float)
        self.positions = 0.0

    def add(self, rows: Rows) -> dict[str, np.ndarray]:
        """Returns the metrics of each row, which are 0 for an empty one."""
        batch = _as_tensors(rows)
        weights = row_weights(self._model, batch).numpy()
        metrics = self._model.metrics(batch, Noise([0, _METRIC_NOISE], batch["record_id"]))
        by_row = {name: np.where(weights > 0, values, 0.0) for name, values in metrics.items()}
        for name, values in by_row.items():
            self._totals[name] += float(np.sum(values * weights, dtype=np.float64))
        self.positions += float(weights.sum(dtype=np.float64))
        return by_row

    def means(self) -> dict[str, float]:
        return {name: total / self.positions for name, total in self._totals.items()}


def record_scores(model: Model, all_rows: Iterable[Rows], record_count: int) -> np.ndarray:
    """`float32 [records]` by record id: the mean typicality over all windows of each. It is NaN for an empty one."""
    totals, positions = np.zeros(record_count), np.zeros(record_count)
    draws = _SCORE_DRAWS if model.noisy_typicality else 1
    for rows in all_rows:
        batch = _as_tensors(rows)
        weights = row_weights(model, batch).numpy()
        # All records get the same noise, so that a score depends on nothing but the record.
        same = np.zeros(len(weights), np.int32)
        scores = [model.typicality(batch, Noise([draw, _SCORE_NOISE], same)) for draw in range(draws)]
        np.add.at(totals, rows["record_id"], np.where(weights > 0, np.mean(scores, 0), 0.0) * weights)
        np.add.at(positions, rows["record_id"], weights)
    return np.divide(totals, positions, out=np.full(record_count, np.nan), where=positions > 0).astype(
        np.float32
    )


def _as_tensors(rows: Rows) -> dict[str, tf.Tensor]:
    return {key: tf.constant(value) for key, value in rows.items()}


@dataclass
class Pairs:
    """Gathers pairs until it has `limit` of them, or 16 million real values.

    Attributes:
        real: Each record without padding, in its stored shape and dtype.
        generated: The same of the samples.
        labels: The class value of each pair, if the model has a label.
        conditions: Its flat condition, if the model has one.
        contexts: Its label and its condition as the model sees them.
    """

    spec: DataSpec
    limit: int
    real: list[np.ndarray] = field(default_factory=list)
    generated: list[np.ndarray] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    conditions: list[np.ndarray] = field(default_factory=list)
    contexts: list[np.ndarray] = field(default_factory=list)
    _values: int = 0

    def __len__(self) -> int:
        return len(self.real)

    @property
    def full(self) -> bool:
        return len(self) >= self.limit or self._values >= _MAX_VALUES

    def add(self, model: Model, rows: Rows) -> None:
        """Draws a sample for each of the rows that is not empty, as far as there is room."""
        spec = self.spec
        rows = {key: value[: self.limit - len(self)] for key, value in rows.items()}
        if spec.layout == SEQUENCE:
            rows = {key: value[lengths_in(rows, spec.field) > 0] for key, value in rows.items()}
        records = rows[spec.field]
        if self.full or not len(records):
            return
        batch = _as_tensors(rows)
        noise = Noise([0, _PAIR_NOISE], len(self) + np.arange(len(records)))
        context = model.context_of(batch)
        samples = as_stored(model.sample(noise, context, model.real_of(batch)), spec).numpy()
        self.contexts += list(context.numpy())
        for kept, values in ((self.real, records), (self.generated, samples)):
            if spec.layout == SEQUENCE:
                kept += [row[:length] for row, length in zip(values, lengths_in(rows, spec.field))]
            else:
                kept += list(values)
        if spec.label is not None:
            self.labels += class_values(rows, spec.label, "").tolist()
        if spec.condition is not None:
            self.conditions += list(rows[spec.condition.field].reshape(len(records), -1))
        self._values += records.size


def pair_features(pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
    """`[pairs, features]` of the real records, and of the generated ones."""
    labels = np.array(pairs.labels) if pairs.labels else None
    conditions = np.array(pairs.conditions) if pairs.conditions else None
    return (
        _features_of(pairs.real, pairs.spec, labels, conditions),
        _features_of(pairs.generated, pairs.spec, labels, conditions),
    )


def _features_of(
    records: Sequence[np.ndarray], spec: DataSpec, labels: np.ndarray | None, conditions: np.ndarray | None
) -> np.ndarray:
    """`float64 [records, features]`: values and summaries of each record, then its label and its condition."""
    if spec.layout == SEQUENCE:
        describe = _dna_features if spec.dna else _signal_features
        parts = [np.array([describe(record) for record in records])]
    else:
        parts = [fixed_features(np.array(records, np.float64))]
    if labels is not None:
        parts.append(labels[:, None])
    if conditions is not None:
        parts.append(conditions[:, :_MAX_FEATURE_VALUES])
    if conditions is not None and conditions.shape[1] == 1 and (conditions > 0).all():
        # Trees cannot divide, and a detector's response is the first thing that a physicist would check.
        parts.append(totals_of(records, spec)[:, None] / conditions)
    return np.nan_to_num(np.concatenate(parts, 1, dtype=np.float64), posinf=1e38, neginf=-1e38)


def totals_of(records: Sequence[np.ndarray], spec: DataSpec) -> np.ndarray:
    """One number for each record: its sum; or a signal's mean, or the share of G and C in DNA."""
    if spec.dna:
        return np.array([np.mean((record == 2) | (record == 3)) for record in records])
    total = np.mean if spec.layout == SEQUENCE else np.sum
    return np.array([total(record, dtype=np.float64) for record in records])


def kmer_shares(bases: np.ndarray, k: int) -> np.ndarray:
    """`[4 ** k]`: the share of the windows that hold each k-mer, in alphabetical order. An N is in none."""
    if len(bases) < k:
        return np.zeros(4**k)
    windows = np.lib.stride_tricks.sliding_window_view(bases.astype(np.int64) - 1, k)
    codes = windows[(windows < 4).all(1)] @ 4 ** np.arange(k - 1, -1, -1)
    return np.bincount(codes, minlength=4**k) / len(windows)


def fixed_features(records: np.ndarray) -> np.ndarray:
    """What the classifier sees of vectors or images."""
    flat = records.reshape(len(records), -1)
    summaries = [flat.sum(1), flat.std(1), np.mean(flat == 0, 1), *np.quantile(flat, _QUANTILES, axis=1)]
    for axis in range(1, records.ndim):
        if records.shape[axis] > 1:
            summaries.append(np.abs(np.diff(records, axis=axis)).reshape(len(records), -1).mean(1))
    return np.column_stack([flat[:, _evenly(flat.shape[1], _MAX_FEATURE_VALUES)], *summaries])


def _signal_features(record: np.ndarray) -> np.ndarray:
    x = record.reshape(len(record), -1).astype(np.float64)
    x = x[:, _evenly(x.shape[1], _MAX_CHANNELS)]
    steps = np.diff(x, axis=0) if len(x) > 1 else np.zeros_like(x)
    rows = [x.mean(0), x.std(0), np.mean(x == 0, 0), x[0], x[-1], x[len(x) // 2]]
    rows += [*np.quantile(x, _QUANTILES, axis=0), *np.quantile(steps, _QUANTILES, axis=0)]
    for lag in _LAGS:
        rows.append(np.abs(x[lag:] - x[:-lag]).sum(0) / max(len(x) - lag, 1))
    centred = (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)
    rows.append(np.mean(centred * np.roll(centred, 1, axis=1), 0))
    return np.concatenate([[len(x)], *rows])


def _dna_features(bases: np.ndarray) -> np.ndarray:
    start = np.pad(bases[:_FIRST_POSITIONS], (0, max(_FIRST_POSITIONS - len(bases), 0)))
    return np.concatenate(
        [[len(bases)], start, *(kmer_shares(bases, k) for k in range(1, _LONGEST_KMER + 1))]
    )


def _evenly(size: int, most: int) -> np.ndarray:
    return np.linspace(0, size - 1, min(size, most)).round().astype(int)


def classifier_auc(real: np.ndarray, generated: np.ndarray) -> float | None:
    """The area under the ROC curve of gradient-boosted trees that tell the two apart, or None for too few pairs.

    It is 0.5 if they cannot, and 1 if they always can.
    """
    return auc_of(classifier_verdicts(real, generated))


def classifier_verdicts(real: np.ndarray, generated: np.ndarray) -> np.ndarray | None:
    """The log-odds that each row is real, for those of `real` and then of `generated`. None for too few pairs.

    Trees that learnt on one half of the pairs judge the other. A pair stays in one half: its rows share a condition,
    and trees that knew one would guess the other wrong.
    """
    if len(real) < _FEWEST_PAIRS:
        return None
    ensemble = require("sklearn.ensemble", "train")
    features = np.concatenate([real, generated])
    is_real, first_half = _sides_and_halves(len(real))
    verdicts = np.zeros(len(features))
    # OpenMP's threads spin while they wait, which on a busy machine is many times slower than one thread.
    with require("threadpoolctl", "train").threadpool_limits(1, "openmp"):
        for judged in (first_half, ~first_half):
            trees = ensemble.HistGradientBoostingClassifier(
                max_leaf_nodes=15,
                min_samples_leaf=min(len(real) // 10, 20),
                early_stopping=False,
                random_state=0,
            )
            trees.fit(features[~judged], is_real[~judged])
            verdicts[judged] = trees.decision_function(features[judged])
    return verdicts


def auc_of(verdicts: np.ndarray | None) -> float | None:
    """The mean over the two halves, each of which other trees have judged."""
    if verdicts is None:
        return None
    area = require("sklearn.metrics", "train").roc_auc_score
    is_real, first_half = _sides_and_halves(len(verdicts) // 2)
    return float(np.mean([area(is_real[half], verdicts[half]) for half in (first_half, ~first_half)]))


def _sides_and_halves(pairs: int) -> tuple[np.ndarray, np.ndarray]:
    return np.repeat([True, False], pairs), np.tile(np.arange(pairs) % 2 == 0, 2)


def energy_distance(real: np.ndarray, generated: np.ndarray) -> float:
    """`2 E|r - g| - E|r - r'| - E|g - g'|` over different pairs: about 0 if the two are alike, or else higher.

    Each feature is first replaced by its rank among the real values, so that no scale or outlier rules the result.
    """
    distances = require("sklearn.metrics.pairwise", "train").euclidean_distances
    ordered = np.sort(real, 0)

    def ranks(features: np.ndarray) -> np.ndarray:
        columns = [
            np.searchsorted(known, values, "left") + np.searchsorted(known, values, "right")
            for known, values in zip(ordered.T, features.T)
        ]
        return np.column_stack(columns) / (2 * len(real))

    def mean_distance(first: np.ndarray, second: np.ndarray) -> float:
        table = distances(first, second)
        return float(table.sum() - table.trace()) / (len(table) * (len(table) - 1))

    real, generated = ranks(real), ranks(generated)
    return (
        2 * mean_distance(real, generated) - mean_distance(real, real) - mean_distance(generated, generated)
    )


class ValidationLoss:
    """A flow's bits per dimension, or the energy distance between a GAN's samples and the held-out records.

    A GAN's own losses will not do: they are those of a judge that changes from one checkpoint to the next.
    The records are read and checked at once, so that a fault in them stops a run before its first step.
    """

    def __init__(self, model: str, spec: DataSpec, options: Mapping[str, Any], records: Records) -> None:
        self.name = "bits_per_dim" if model == "flow" else "energy_distance"
        self._batches: list[Rows] = []
        values = count = 0
        for rows in checked_rows(records, spec, options):
            self._batches.append(rows)
            values += rows[spec.field].size
            count += (
                int((lengths_in(rows, spec.field) > 0).sum()) if spec.variable else len(rows["record_id"])
            )
            if values >= _VALUES and count >= _ROWS:
                break
        if count < 2:
            raise DataError(
                f"{place_of(records)} has too few records to validate on, {count}. Name a larger split."
            )

    def of(self, model: Model) -> float:
        """With the same noise each time, so that only the weights make a difference."""
        if self.name == "bits_per_dim":
            metrics = MetricMeans(model)
            for rows in self._batches:
                metrics.add(rows)
            return metrics.means()[self.name]
        pairs = Pairs(model.spec, _PAIRS)
        for rows in self._batches:
            pairs.add(model, rows)
        return energy_distance(*pair_features(pairs))
