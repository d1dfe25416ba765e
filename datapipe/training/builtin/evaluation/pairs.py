"""Real records, each beside a generated one with the same label, condition and length."""

from dataclasses import dataclass, field

import numpy as np

from datapipe.training.builtin.data.data_spec import SEQUENCE, DataSpec
from datapipe.training.builtin.data.split_reader import Rows, class_values, lengths_in
from datapipe.training.builtin.evaluation.scoring import as_tensors
from datapipe.training.builtin.models.model import Model
from datapipe.training.builtin.models.sample_drawer import as_stored
from datapipe.training.noise import Noise

_PAIR_NOISE = -8
_MAX_VALUES = 1 << 24


@dataclass
class Pairs:
    """Gathers pairs until it has `limit` of them, or 16 million real values.

    Attributes:
        real: Each record without padding, in its stored shape and dtype.
        generated: The same of the samples.
        labels: The class value of each pair, if the model has a label.
        conditions: Its flat condition, if the model has one.
    """

    spec: DataSpec
    limit: int
    real: list[np.ndarray] = field(default_factory=list)
    generated: list[np.ndarray] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    conditions: list[np.ndarray] = field(default_factory=list)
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
        batch = as_tensors(rows)
        noise = Noise([0, _PAIR_NOISE], len(self) + np.arange(len(records)))
        samples = as_stored(model.sample(noise, model.context_of(batch), model.real_of(batch)), spec).numpy()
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
