"""What a judge of samples sees of each record. None of it comes from the model that is judged."""

from collections.abc import Sequence

import numpy as np

from datapipe.training.builtin.data.data_spec import SEQUENCE, DataSpec
from datapipe.training.builtin.evaluation.pairs import Pairs

_MAX_FEATURE_VALUES = 400
_MAX_CHANNELS = 16
_FIRST_POSITIONS = 16
_LAGS = (1, 2, 4, 8, 16, 32)
_QUANTILES = (0, 0.1, 0.5, 0.9, 1)
_LONGEST_KMER = 4


def pair_features(pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
    """`[pairs, features]` of the real records, and of the generated ones."""
    labels = np.array(pairs.labels) if pairs.labels else None
    conditions = np.array(pairs.conditions) if pairs.conditions else None
    return (
        features_of(pairs.real, pairs.spec, labels, conditions),
        features_of(pairs.generated, pairs.spec, labels, conditions),
    )


def features_of(
    records: Sequence[np.ndarray], spec: DataSpec, labels: np.ndarray | None, conditions: np.ndarray | None
) -> np.ndarray:
    """`float64 [records, features]`: values and summaries of each record, then its label and its condition."""
    if spec.layout == SEQUENCE:
        describe = _dna_features if spec.dna else _signal_features
        parts = [np.array([describe(record) for record in records])]
    else:
        parts = [_fixed_features(np.array(records, np.float64))]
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


def _fixed_features(records: np.ndarray) -> np.ndarray:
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
