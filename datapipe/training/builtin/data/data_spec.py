"""What a built-in model must know of the data that it learns. It is stored with the run."""

import math
from dataclasses import dataclass
from typing import Any

from datapipe.training.builtin.data.columns import Column
from datapipe.training.builtin.data.conditions import ConditionSpec

VECTOR, SEQUENCE, IMAGE = "vector", "sequence", "image"
_MAX_LEVELS = 256


def layout_by_shape(shape: list[int | None]) -> str:
    """Of numbers with a fixed shape."""
    return IMAGE if len(shape) in (2, 3) else VECTOR


@dataclass(frozen=True)
class DataSpec:
    """A field of a dataset, with its label and its condition if it has them.

    Attributes:
        field: Its name.
        dna: Whether it holds base ids.
        dtype: The NumPy name of its stored type.
        shape: Of one record. The first size is None if the length varies.
        layout: How the networks see a record: as a "vector", a "sequence" or an "image".
        low: The smallest value found.
        high: The largest value found.
        base_counts: For DNA, how often A, C, G, T and N were found.
        lengths: For a sequence, evenly spaced quantiles of the records' lengths, which samples take theirs from.
        label: The name of the label field.
        classes: The label's values that were found, in ascending order; a class is a place in this list. A
            one-hot vector's value is the place of its 1.
        condition: The continuous condition.
        columns: The preprocessing of each value of a vector, or else of each channel. None if there is none.
    """

    field: str
    dna: bool
    dtype: str
    shape: list[int | None]
    layout: str
    low: float
    high: float
    base_counts: list[int]
    lengths: list[int]
    label: str | None
    classes: list[int]
    condition: ConditionSpec | None = None
    columns: list[Column] | None = None

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "DataSpec":
        content = dict(content)
        if content.get("condition") is not None:
            content["condition"] = ConditionSpec(**content["condition"])
        if content.get("columns") is not None:
            content["columns"] = [Column(**column) for column in content["columns"]]
        return cls(**content)

    @property
    def condition_field(self) -> str | None:
        return None if self.condition is None else self.condition.field

    @property
    def fields(self) -> list[str]:
        """The fields that a batch must hold."""
        return [name for name in (self.field, self.label, self.condition_field) if name is not None]

    @property
    def context_size(self) -> int:
        """The size of the vector that holds a record's one-hot class and its scaled condition."""
        return len(self.classes) + (0 if self.condition is None else self.condition.size)

    @property
    def variable(self) -> bool:
        return self.shape[:1] == [None]

    @property
    def has_lengths(self) -> bool:
        """Whether samples can be of any length."""
        return self.dna or self.variable

    @property
    def sizes(self) -> list[int]:
        """The shape of a record, or of one position if the length varies."""
        return [size for size in self.shape if size is not None]

    @property
    def network_shape(self) -> list[Any]:
        """Numbers as the networks see them: `[values]`, `[None, channels]` or `[height, width, channels]`."""
        if self.layout == SEQUENCE:
            return [None, math.prod(self.sizes if self.variable else self.sizes[1:])]
        if self.layout == IMAGE and self.image_shape is not None:
            return self.image_shape
        return [math.prod(self.sizes)]

    @property
    def whole_numbers(self) -> bool:
        return "float" not in self.dtype

    @property
    def few_levels(self) -> bool:
        """Whether the values are whole numbers of a narrow range, as pixels are."""
        return self.whole_numbers and self.high - self.low < _MAX_LEVELS

    @property
    def image_shape(self) -> list[int] | None:
        """`[height, width, channels]`, or None if a record cannot be shown as an image."""
        if self.layout == SEQUENCE or len(self.shape) not in (2, 3):
            return None
        return [*self.sizes[1:], self.sizes[0]] if self.channels_first else [*self.sizes, 1][:3]

    @property
    def channels_first(self) -> bool:
        """Whether the field has three axes, of which the first, and not the last, is short enough for colours."""
        return len(self.sizes) == len(self.shape) == 3 and self.sizes[0] <= 4 < self.sizes[2]
