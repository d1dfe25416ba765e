"""The loss by which `--validate` picks a run's best checkpoint."""

from collections.abc import Mapping
from typing import Any

from datapipe.dataset.records import Records
from datapipe.errors import DataError
from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.data.split_reader import Rows, lengths_in, place_of
from datapipe.training.builtin.evaluation.pairs import Pairs
from datapipe.training.builtin.evaluation.record_features import pair_features
from datapipe.training.builtin.evaluation.scoring import MetricMeans, checked_rows
from datapipe.training.builtin.evaluation.two_sample import energy_distance
from datapipe.training.builtin.models.model import Model

# Of a large split, a fixed random part is measured: the first that has both this many values and this many rows.
_VALUES, _ROWS = 1 << 18, 200
_PAIRS = 1000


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
