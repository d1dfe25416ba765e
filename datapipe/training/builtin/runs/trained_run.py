"""A trained built-in model: what `datapipe sample` and `datapipe evaluate` use."""

import collections
import os
from typing import Any

import numpy as np
import tensorflow as tf

import datapipe
from datapipe._core.checks import check_int
from datapipe.errors import DataError, UsageError
from datapipe.storage import locate, store_for
from datapipe.training.builtin.data.batch_sizes import reading_batches
from datapipe.training.builtin.data.data_survey import check_fields, class_values
from datapipe.training.builtin.models import build_model
from datapipe.training.builtin.runs.run_config import FILE, RunConfig
from datapipe.training.checkpoints import Checkpoints
from datapipe.training.noise import Noise
from datapipe.training.objective import networks_of, row_weights, weighted_sum
from datapipe.training.variable_paths import weight_paths, weights_by_name

_VALUES_PER_CALL = 1 << 16
# Keeps these streams of noise apart from each other and from the training steps', which count from 0.
_SAMPLES, _LENGTHS, _SCORES = -4, -5, -6


def load_run(run: str | os.PathLike[str], *, averaged: bool = True) -> "Run":
    """Loads the newest checkpoint of a folder that `train` wrote. It computes in float32 on one device.

    Args:
        averaged: Use the generator's Polyak average, not the weights of the last step.
    """
    return Run(locate(run), averaged)


class Run:
    """A trained model, from `load_run`.

    Attributes:
        model: "acgan", "wgan" or "flow".
        step: The step of the checkpoint.
    """

    def __init__(self, folder: str, averaged: bool) -> None:
        description = RunConfig.read(folder)
        if description is None:
            raise DataError(
                f"{folder} is no training run: it has no {FILE} of ours. Name the -o folder of datapipe train."
            )
        checkpoint = Checkpoints(folder).read()
        if checkpoint is None:
            raise DataError(f"{folder} has no checkpoint yet. Let datapipe train run for longer.")
        self.model, self.step = description.model, checkpoint.step
        self._description, self._subject = description, description.subject
        self._model = build_model(self.model, self._subject, description.options | {"precision": "float32"})
        networks = networks_of(self._model)
        checkpoint.weights_only(averaged).restore(weights_by_name(networks), weight_paths(networks))

    def sample(
        self, count: int, *, seed: int = 0, label: int | None = None, length: int | None = None
    ) -> dict[str, np.ndarray]:
        """Draws `count` records. The first ones are the same whatever the count.

        Args:
            label: The class of all samples. By default they take the classes in turn.
            length: Of all DNA samples. By default lengths are drawn like those of the training records.

        Returns:
            `samples`, `[count, ...]` in the field's own units and dtype; for DNA, base ids padded with 0,
            and `lengths`; for a model with a label, `labels`.
        """
        subject, numbers = self._subject, np.arange(check_int("The number of samples", count))
        check_int("seed", seed, minimum=0)
        result, classes = {}, np.zeros((count, 0), np.float32)
        if label is not None and label not in subject.classes:
            known = (
                f"The classes are {subject.classes}." if subject.label else "It was trained without a label."
            )
            raise UsageError(f"The model has no class {label!r}. {known}")
        if subject.label is not None:
            result["labels"] = np.resize(subject.classes if label is None else label, count).astype(np.int64)
            classes = (result["labels"][:, None] == subject.classes).astype(np.float32)
        if subject.dna:
            lengths = result["lengths"] = self._lengths(numbers, seed, length)
            return {"samples": self._sample_dna(classes, lengths, seed), **result}
        if length is not None:
            raise UsageError(f"Only DNA has a length, and {subject.field} has a fixed shape. Leave it out.")
        rows = max(_VALUES_PER_CALL // int(np.prod(subject.sizes)), 1)
        parts = [
            self._model.sample(Noise([seed, _SAMPLES], part), tf.constant(classes[part]), None).numpy()
            for part in np.split(numbers, range(rows, count, rows))
        ]
        return {"samples": _stored(np.concatenate(parts), np.dtype(subject.dtype)), **result}

    def evaluate(self, split: str = "test", *, path: str | os.PathLike[str] | None = None) -> dict[str, Any]:
        """Scores every record of a split once. The result does not depend on how records are batched.

        Args:
            path: The dataset; by default the one that the model was trained on.

        Returns:
            `model`, `step`, `split`, `records`, and the means of the model's scores: `bits_per_dim` for a
            flow (per base for DNA), `class_accuracy_real` and `class_accuracy_fake` for an acgan, and
            `critic_distance` for a wgan.
        """
        subject, folder = self._subject, self._description.dataset if path is None else locate(path)
        if path is None and not store_for(folder).names(folder):
            raise DataError(f"The run was trained on {folder}, which is gone. Pass --dataset with its place.")
        records = datapipe.open_records(folder, split)
        found = records.schema[subject.field]
        same_shape = found.kind == "array" and list(found.shape) == subject.shape
        same_sort = ("float" not in found.dtype) == subject.whole_numbers
        if not (found.kind == "dna" if subject.dna else same_shape and same_sort):
            learnt = "DNA" if subject.dna else f"{subject.dtype} {subject.shape}"
            raise DataError(
                f"{folder}: {found.name} is {found.describe()}, and the model learnt {learnt}. Convert it like "
                "the training data."
            )
        check_fields(self.model, records.schema, subject.field, subject.label)
        batching = reading_batches(records, subject.field, self._description.options)
        totals: dict[str, float] = collections.defaultdict(float)
        positions = 0.0
        for arrays in datapipe.numpy_batches(
            folder, split, batching=batching, fields=subject.fields, shuffle=False
        ):
            arrays = {key: value[arrays["row_mask"]] for key, value in arrays.items()}
            self._check_classes(arrays, f"{folder}: {split}")
            batch = {key: tf.constant(value) for key, value in arrays.items()}
            weights = row_weights(self._model, batch)
            for name, values in self._model.scores(batch, Noise([0, _SCORES], batch["record_id"])).items():
                if (bad := ~np.isfinite(values) & (weights.numpy() > 0)).any():
                    raise DataError(
                        f"{folder}: {split} record {arrays['record_id'][bad][0]} has a non-finite {name}. "
                        "Look for NaNs in it, or for values far outside those of the training records."
                    )
                totals[name] += float(weighted_sum(values, weights))
            positions += float(tf.reduce_sum(weights))
        if not positions:
            raise DataError(
                f"{folder}: {subject.field} is empty in every record of {split}. Evaluate another."
            )
        means = {name: total / positions for name, total in totals.items()}
        return {"model": self.model, "step": self.step, "split": split, "records": len(records), **means}

    def _check_classes(self, batch: dict[str, np.ndarray], place: str) -> None:
        if (label := self._subject.label) is not None:
            values = class_values(batch, label, place)
            if (new := ~np.isin(values, self._subject.classes)).any():
                raise DataError(
                    f"{place} record {batch['record_id'][new][0]}: {label} is {values[new][0]}, a class that "
                    "training never saw. Train on a split that has every class."
                )

    def _lengths(self, numbers: np.ndarray, seed: int, length: int | None) -> np.ndarray:
        if length is not None:
            return np.full(len(numbers), check_int("length", length), np.int32)
        known = np.array(self._subject.lengths, np.int32)
        return known[(Noise([seed, _LENGTHS], numbers).uniform().numpy() * len(known)).astype(int)]

    def _sample_dna(self, classes: np.ndarray, lengths: np.ndarray, seed: int) -> np.ndarray:
        samples = np.zeros((len(lengths), lengths.max()), np.uint8)
        left = np.argsort(-lengths, kind="stable")
        while len(left):
            longest = lengths[left[0]]
            part, left = np.split(left, [max(_VALUES_PER_CALL // longest, 1)])
            real = tf.sequence_mask(lengths[part], longest)
            noise = Noise([seed, _SAMPLES], part)
            samples[part, :longest] = self._model.sample(noise, tf.constant(classes[part]), real).numpy()
        return samples


def _stored(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`values` in `dtype`, clipped to what that can hold."""
    if dtype.kind == "b":
        return values > 0.5
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    # The largest 64-bit integers round up as floats, past the limit.
    top = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else float(limits.max)
    return np.clip(values.astype(np.float64), float(limits.min), top).astype(dtype)
