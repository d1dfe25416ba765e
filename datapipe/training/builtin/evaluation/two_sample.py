"""Two measures of how far generated records are from real ones. Both take `[pairs, features]` of each."""

import numpy as np

from datapipe._core.extras import require

FEWEST_PAIRS = 20


def classifier_auc(real: np.ndarray, generated: np.ndarray) -> float | None:
    """The area under the ROC curve of gradient-boosted trees that tell the two apart, or None for too few pairs.

    It is 0.5 if they cannot, and 1 if they always can. Trees that learnt on one half of the pairs judge the other.
    A pair stays in one half: its rows share a condition, and trees that knew one would guess the other wrong.
    """
    if len(real) < FEWEST_PAIRS:
        return None
    ensemble, metrics = require("sklearn.ensemble", "train"), require("sklearn.metrics", "train")
    features = np.concatenate([real, generated])
    is_real = np.repeat([True, False], len(real))
    halves = np.tile(np.arange(len(real)) % 2, 2)
    areas = []
    # OpenMP's threads spin while they wait, which on a busy machine is many times slower than one thread.
    with require("threadpoolctl", "train").threadpool_limits(1, "openmp"):
        for half in (0, 1):
            learnt, judged = halves != half, halves == half
            trees = ensemble.HistGradientBoostingClassifier(
                max_leaf_nodes=15,
                min_samples_leaf=min(len(real) // 10, 20),
                early_stopping=False,
                random_state=0,
            )
            trees.fit(features[learnt], is_real[learnt])
            areas.append(metrics.roc_auc_score(is_real[judged], trees.decision_function(features[judged])))
    return float(np.mean(areas))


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
