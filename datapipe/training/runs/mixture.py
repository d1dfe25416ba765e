"""The baseline of `evaluate`: a Gaussian mixture, which a scientist would fit first, and which a model must beat."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe._core.extras import require
from datapipe.training.data.columns import choose_columns
from datapipe.training.data.preprocessor import Preprocessor, in_parts, standardized
from datapipe.training.data.spec import SEQUENCE, DataSpec
from datapipe.training.data.survey import Rows
from datapipe.training.models.model import Model, as_stored

_MOST_VALUES, _MOST_RECORDS, _FEWEST_RECORDS = 512, 10_000, 10
_COMPONENTS = (1, 2, 4, 8, 16, 32, 64)
# Added to each variance. Within one class, its one-hot has none.
_VARIANCE_FLOOR = 1e-3


def suits_mixture(spec: DataSpec) -> bool:
    """Whether a record is a vector that is short enough, with its context, for full covariances."""
    return spec.layout != SEQUENCE and math.prod(spec.sizes) + spec.context_size <= _MOST_VALUES


def mixture_samples(model: Model, training_rows: Iterable[Rows], contexts: np.ndarray) -> np.ndarray | None:
    """A record for each of `contexts`, from a mixture that is fitted to records and their contexts together.

    The mixture gets the default preprocessing of a wgan of vectors, whatever the model got. So its samples keep the
    limits, zeros and levels too, and it is the same for all models. Returns None for too few training records.
    """
    spec = model.spec
    values, known = _gathered(model, training_rows)
    if len(values) < _FEWEST_RECORDS:
        return None
    preprocessor = Preprocessor(standardized(choose_columns(values, spec.field), values, None, normal=True))
    mixture = _fitted(np.column_stack([known, preprocessor.encode_all(values)]).astype(np.float64))
    drawn = _draw(mixture, contexts.astype(np.float64)).astype(np.float32)
    parts = [preprocessor.decode(drawn[rows]) for rows in in_parts(drawn)]
    return as_stored(
        model.to_records(tf.reshape(tf.concat(parts, 0), [-1, *spec.network_shape])), spec
    ).numpy()


def _gathered(model: Model, training_rows: Iterable[Rows]) -> tuple[np.ndarray, np.ndarray]:
    """The flat values of the first records, in the order in which the networks see them, and their contexts."""
    values, contexts = [], []
    for rows in training_rows:
        records = np.asarray(model.from_records(rows[model.spec.field]))
        values.append(records.reshape(len(records), -1))
        contexts.append(model.context_of({key: tf.constant(value) for key, value in rows.items()}).numpy())
        if sum(map(len, values)) >= _MOST_RECORDS:
            break
    return np.concatenate(values)[:_MOST_RECORDS], np.concatenate(contexts)[:_MOST_RECORDS]


def _fitted(points: np.ndarray) -> Any:
    """Its components are doubled for as long as that raises the likelihood of a fifth that is set aside."""
    mixtures, exceptions = require("sklearn.mixture", "train"), require("sklearn.exceptions", "train")
    set_aside, learnt = np.split(points, [len(points) // 5])
    settings = {"reg_covar": _VARIANCE_FLOOR, "tol": 0.01, "warm_start": True, "random_state": 0}
    best: Any = None
    # Threads spin while they wait, which on a busy machine is many times slower than one thread.
    with require("threadpoolctl", "train").threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", exceptions.ConvergenceWarning)
        for count in (count for count in _COMPONENTS if count <= len(learnt)):
            mixture = mixtures.GaussianMixture(count, **settings).fit(learnt)
            if best is not None and mixture.score(set_aside) <= best.score(set_aside):
                break
            best = mixture
        return best.fit(points)


def _draw(mixture: Any, contexts: np.ndarray) -> np.ndarray:
    """For each context, the other values of a point of the mixture that starts with it."""
    rng, size = np.random.default_rng(0), contexts.shape[1]
    log_chances = []
    for weight, mean, covariance in zip(mixture.weights_, mixture.means_, mixture.covariances_):
        own, offsets = covariance[:size, :size], contexts - mean[:size]
        distances = np.sum(offsets * np.linalg.solve(own, offsets.T).T, 1)
        log_chances.append(np.log(weight) - (distances + np.linalg.slogdet(own)[1]) / 2)
    chosen = np.argmax(log_chances + rng.gumbel(size=np.shape(log_chances)), 0)

    drawn = np.empty([len(contexts), mixture.means_.shape[1] - size])
    for number, (mean, covariance) in enumerate(zip(mixture.means_, mixture.covariances_)):
        rows = np.flatnonzero(chosen == number)
        slopes = np.linalg.solve(covariance[:size, :size], covariance[:size, size:])
        left_over = covariance[size:, size:] - covariance[size:, :size] @ slopes
        scatter = rng.multivariate_normal(mean[size:], left_over, len(rows), method="cholesky")
        drawn[rows] = scatter + (contexts[rows] - mean[:size]) @ slopes
    return drawn
