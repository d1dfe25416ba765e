"""Views: subsets, weights and mixtures, each as a function from record sets to a record set."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from datapipe._core.ragged import offsets_of
from datapipe.dataset.overlaps import check_held_out
from datapipe.dataset.record_set import RecordSet, common_schema
from datapipe.errors import UsageError
from datapipe.planning.sampler import Weights

MOST_EPOCH_RECORDS = 2**31 - 1
_FEW_RECORDS = 100  # for which an epoch of one record may be meant
_NO_PROBABILITY = (
    "A weight is how many times a record comes in an epoch, and not a probability: multiply the weights by the "
    "size that an epoch should have."
)


def selected(records: RecordSet, ids_or_mask: ArrayLike) -> RecordSet:
    """The records at some indices, in that order, or where a mask is true."""
    chosen = _as_array("select", ids_or_mask)
    if isinstance(ids_or_mask, tuple) and chosen.ndim == 2 and len(chosen) == 1:  # as np.where gives them
        chosen = chosen[0]
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "biu"):
        raise UsageError(
            f"select takes a flat list of whole numbers or a mask of bools, not {chosen.dtype} {list(chosen.shape)}. "
            'To keep the records that meet a condition, pass it as in select(records.column("pt") > 20).'
        )
    if chosen.dtype == bool:
        _check_size("The mask", chosen, len(records))
        chosen = np.flatnonzero(chosen)
    if not len(chosen):
        raise UsageError(f"The selection is empty: it keeps none of the {len(records):,} records.")
    outside = (chosen < 0) | (chosen >= len(records))
    if outside.any():
        raise UsageError(
            f"There is no record {chosen[outside][0]} to select: these {len(records):,} records count from 0, "
            "whatever their stored ids are."
        )
    chosen = chosen.astype(np.int64)
    counts = np.bincount(chosen)
    if counts.max() > 1:
        raise UsageError(
            f"Record {counts.argmax()} is selected {counts.max():,} times. To repeat records, use weighted. "
            "If this is a mask, pass it as bools."
        )
    return _checked(records.take(chosen))


def weighted(records: RecordSet, times: ArrayLike) -> RecordSet:
    """Each record's weight is multiplied by its `times`, or all by one number."""
    factors = _as_amounts("weighted", "weight", times)
    if factors.ndim:
        _check_size("The list of weights", factors, len(records))
    weights = _weights_of(records)
    view = _checked(replace(records, weights=Weights(weights.times * factors, weights.groups)))
    if len(view) > _FEW_RECORDS and math.isclose(view.epoch_size, 1, rel_tol=1e-4):
        raise UsageError(
            f"The weights add up to 1, so an epoch would have one of these {len(view):,} records. {_NO_PROBABILITY}"
        )
    return view


def balanced(records: RecordSet, name: str, labels: np.ndarray) -> RecordSet:
    """Scales the weights of each class, so that all have an equal share of an epoch of the same size."""
    if labels.size != len(labels) or labels.dtype.kind == "c":
        raise UsageError(
            f"{name} is {labels.dtype} {list(labels.shape[1:])}, and balanced needs one class for each record. "
            f'Work out weights from records.column("{name}"), and pass them to weighted.'
        )
    labels = labels.reshape(-1)
    if labels.dtype.kind == "f":
        continuous = np.flatnonzero(~np.isfinite(labels) | (labels != np.round(labels)))
        if len(continuous):
            raise UsageError(
                f"{name} holds no classes: record {continuous[0]} has {labels[continuous[0]]}. Put its values in "
                "bins with np.digitize, and pass the inverse of each bin's count to weighted."
            )
    classes = _class_numbers(labels)
    times = _weights_of(records).times
    class_sizes = np.bincount(classes, times)
    present = class_sizes > 0
    factors = np.zeros(len(class_sizes))
    factors[present] = records.epoch_size / present.sum() / class_sizes[present]
    return _checked(replace(records, weights=Weights(times * factors[classes], classes)))


def _class_numbers(labels: np.ndarray) -> np.ndarray:
    """For each label, its place among the distinct ones in rising order."""
    if labels.dtype == object:  # text, which NumPy would sort a pair at a time in Python
        texts = labels.tolist()
        number_of = {text: number for number, text in enumerate(sorted(set(texts)))}
        return np.fromiter(map(number_of.__getitem__, texts), np.int32, len(texts))
    return np.searchsorted(np.unique(labels), labels).astype(np.int32)


def mixed(members: Sequence[RecordSet], shares: ArrayLike | None = None) -> RecordSet:
    """The members' records one after another. Shares scale their weights, and keep the sum of all."""
    parts = tuple(part for member in members for part in member.parts)
    dataset_ids = tuple(number for number, member in enumerate(members) for _ in member.parts)
    common_schema([part for member in members for part in member.used_parts])
    check_held_out(members)
    rows = None
    if any(member.rows is not None for member in members):
        starts = offsets_of(np.array([member.part_starts[-1] for member in members]))
        rows = np.concatenate([start + _rows_of(member) for start, member in zip(starts, members)])
    if shares is None and all(member.weights is None for member in members):
        return RecordSet(parts, rows, None, dataset_ids)
    factors = np.ones(len(members)) if shares is None else _factors_for(members, shares)
    times, groups = [], []
    first_group = 0
    for member, factor in zip(members, factors):
        weights = _weights_of(member)
        times.append(weights.times * factor)
        groups.append(weights.groups + np.int32(first_group))
        first_group += int(weights.groups.max()) + 1
    return _checked(
        RecordSet(parts, rows, Weights(np.concatenate(times), np.concatenate(groups)), dataset_ids)
    )


def _factors_for(members: Sequence[RecordSet], shares: ArrayLike) -> np.ndarray:
    amounts = _as_amounts("shares=", "share", shares)
    if amounts.shape != (len(members),):
        raise UsageError(f"Give one share for each of the {len(members)} parts, not {amounts.tolist()}.")
    if not amounts.any():
        raise UsageError("All shares are 0, so nothing is left to read. Give some part a share above 0.")
    sizes = np.array([member.epoch_size for member in members])
    return amounts / amounts.sum() * sizes.sum() / sizes


def _rows_of(records: RecordSet) -> np.ndarray:
    return np.arange(len(records)) if records.rows is None else records.rows


def _weights_of(records: RecordSet) -> Weights:
    return records.weights or Weights(np.ones(len(records)), np.zeros(len(records), np.int32))


def _as_array(what: str, values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UsageError(f"{what} needs a flat list or array, and these values do not make one.") from error
    if array.dtype == object and not array.ndim:
        raise UsageError(f"{what} needs a flat list or array, and takes no {type(values).__name__}.")
    return array[:, 0] if array.shape[1:] == (1,) else array  # many files store numbers as [records, 1]


def _as_amounts(argument: str, noun: str, values: ArrayLike) -> np.ndarray:
    """Finite float64 of at least 0."""
    given = _as_array(argument, values)
    if given.dtype.kind not in "biuf":
        raise UsageError(f"Each {noun} must be a number, in a list or an array, not {given.dtype}.")
    amounts = given.astype(np.float64)
    for bad, fault in (
        (np.isnan(amounts), "NaN"),
        (amounts < 0, "negative"),
        (np.isinf(amounts), "infinite"),
    ):
        if bad.any():
            place = np.flatnonzero(bad)[0]
            raise UsageError(
                f"The {noun} at index {place} is {fault} ({amounts.flat[place]}), and {bad.sum():,} in all are. "
                f"Each {noun} must be a finite number of at least 0."
            )
    if given.dtype == np.float32:  # so that its 0.1 is one epoch in ten, and not a little more
        rounded = np.round(amounts, 6)
        amounts = np.where(rounded.astype(np.float32) == given, rounded, amounts)
    return amounts


def _check_size(what: str, values: np.ndarray, count: int) -> None:
    if values.shape != (count,):
        raise UsageError(
            f"{what} has the shape {list(values.shape)}, and there are {count:,} records. Give one value for "
            "each record of the view that it is applied to."
        )


def _checked(records: RecordSet) -> RecordSet:
    size = records.epoch_size
    if size == 0:
        raise UsageError("All weights are 0, so nothing is left to read. Give some record a weight above 0.")
    if size < 1 - 1e-9:
        raise UsageError(
            f"The weights add up to {size:.3g}, so some epochs would be empty. {_NO_PROBABILITY}"
        )
    if size > MOST_EPOCH_RECORDS:
        raise UsageError(
            f"The weights add up to {size:.3g} records an epoch, and the limit is {MOST_EPOCH_RECORDS:,}. "
            "Divide them all by one number, and read more epochs."
        )
    return records
