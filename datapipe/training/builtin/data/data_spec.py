"""What a built-in model must know of the data that it learns. It is stored with the run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataSpec:
    """A field of a dataset, and optionally its label.

    Attributes:
        field: Its name.
        dna: Whether it holds base ids.
        dtype: The NumPy name of its stored type.
        shape: Of one record; `[None]` for variable-length DNA.
        low: The smallest value found.
        high: The largest value found.
        base_counts: For DNA, how often A, C, G, T and N were found.
        lengths: For DNA, evenly spaced quantiles of the records' lengths, which samples take theirs from.
        label: The name of the label field.
        classes: The label's values that were found, in ascending order; a class is a place in this list. A
            one-hot vector's value is the place of its 1.
    """

    field: str
    dna: bool
    dtype: str
    shape: list[int | None]
    low: float
    high: float
    base_counts: list[int]
    lengths: list[int]
    label: str | None
    classes: list[int]

    @property
    def fields(self) -> list[str]:
        """The fields that a batch must hold."""
        return [self.field] if self.label is None else [self.field, self.label]

    @property
    def sizes(self) -> list[int]:
        """The shape of a record that is not DNA."""
        return [size for size in self.shape if size is not None]

    @property
    def whole_numbers(self) -> bool:
        return "float" not in self.dtype

    @property
    def image_shape(self) -> list[int] | None:
        """`[height, width, channels]`, or None if the field is no image."""
        if self.dna or len(self.shape) not in (2, 3):
            return None
        return [*self.sizes[1:], self.sizes[0]] if self.channels_first else [*self.sizes, 1][:3]

    @property
    def channels_first(self) -> bool:
        """Whether the field is an image whose first axis, and not its last, is short enough for colours."""
        return len(self.shape) == 3 and self.sizes[0] <= 4 < self.sizes[2]
