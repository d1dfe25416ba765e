"""What the quality checks of all models share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.quality_data import dataset_of
from datapipe import training


def trained(model: str, splits: Mapping[str, Any], folder: Path, steps: int | None, **options: Any) -> Any:
    """A run that has learnt the field `x`."""
    dataset = dataset_of(folder, splits)
    training.train(model, dataset, folder / "run", field="x", steps=steps, progress=False, **options)
    return training.load_run(folder / "run")


def judge_showers(real: Mapping[str, np.ndarray], generated: np.ndarray) -> dict[str, Any]:
    """Compares showers with real ones of the same energies. The classifier is not that of `evaluate`."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score

    cells, energy = real["x"], real["energy"]
    errors = []
    for fifth in np.array_split(np.argsort(energy), 5):
        wanted, found = (np.median(x[fifth].sum(1) / energy[fifth]) for x in (cells, generated))
        errors.append(abs(float(found / wanted) - 1))
    features = np.concatenate([np.column_stack([x, x.sum(1), energy]) for x in (cells, generated)])
    is_real, learnt = np.repeat([True, False], len(cells)), np.tile(np.arange(len(cells)) % 4 > 0, 2)
    judge = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
    judge.fit(features[learnt], is_real[learnt])
    return {
        "worst_response_error": max(errors),
        "zeros": float(np.mean(generated == 0)),
        "zeros_in_real": float(np.mean(cells == 0)),
        "negative_values": int(np.sum(generated < 0)),
        "judge_auc": roc_auc_score(is_real[~learnt], judge.decision_function(features[~learnt])),
    }
