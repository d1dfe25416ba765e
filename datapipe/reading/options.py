"""The keywords that all readers take."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from datapipe._core.checks import check_int
from datapipe.batching import Buckets, Packing
from datapipe.errors import UsageError
from datapipe.transforms.base import Transform

Batching = Buckets | Packing | int
Label = str | Sequence[str] | None
Transforms = Sequence[Transform]
Window = int | Literal["auto"] | None


@dataclass(frozen=True)
class ReadOptions:
    """The checked keywords of a reader. `datapipe.numpy_batches` explains each."""

    batching: Batching
    fields: Sequence[str] | None = None
    label: Label = None
    weight: str | None = None
    transforms: Transforms = ()
    shuffle: bool = True
    shuffle_window: Window = "auto"
    seed: int = 0
    epochs: int | None = 1
    start_step: int = 0
    drop_remainder: bool = False
    host_index: int = 0
    host_count: int = 1
    static_shapes: bool = True
    gives_weights: bool = True  # false for an estimator that gets only features and labels

    @staticmethod
    def of(arguments: Mapping[str, Any], **others: Any) -> "ReadOptions":
        """Those among a reader's `locals()`. Each reader spells its keywords out, for `help` and for editors."""
        names = {option.name for option in dataclasses.fields(ReadOptions)}
        return ReadOptions(**{name: value for name, value in arguments.items() if name in names} | others)

    def __post_init__(self) -> None:
        if not isinstance(self.batching, Buckets | Packing):
            check_int("batching, unless it is Buckets or Packing,", self.batching)
        for name, minimum in (("seed", 0), ("start_step", 0), ("host_index", 0), ("host_count", 1)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), minimum))
        if self.epochs is not None:
            check_int("epochs, unless it is None,", self.epochs)
        if self.shuffle_window not in (None, "auto"):
            window = check_int('shuffle_window, unless it is None or "auto",', self.shuffle_window)
            object.__setattr__(self, "shuffle_window", window)
        if self.host_index >= self.host_count:
            raise UsageError(f"host_index={self.host_index} must be below host_count={self.host_count}.")
        self._check_labels()
        if isinstance(self.fields, str):
            object.__setattr__(self, "fields", [self.fields])
        object.__setattr__(self, "transforms", _as_tuple(self.transforms))

    def _check_labels(self) -> None:
        label = self.label
        if not isinstance(label, str | None):
            if (
                not isinstance(label, Sequence)
                or not label
                or not all(isinstance(name, str) for name in label)
            ):
                raise UsageError(f"label must be a field's name or a list of such names, not {label!r}.")
            object.__setattr__(self, "label", tuple(dict.fromkeys(label)))
        if not isinstance(self.weight, str | None):
            raise UsageError(
                f"weight must be the name of a field, not {self.weight!r}. To draw some records more often "
                "than others, use records.weighted."
            )
        if self.weight is not None and label is None:
            raise UsageError(f"weight={self.weight!r} weighs a label, and there is none. Pass label too.")

    @property
    def window(self) -> int | None:
        """`shuffle_window` if that is a number. `Batches` puts one in place of "auto" where it suits."""
        return self.shuffle_window if isinstance(self.shuffle_window, int) else None

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Their names, however many there are."""
        if self.label is None:
            return ()
        return (self.label,) if isinstance(self.label, str) else tuple(self.label)

    @cached_property
    def set_apart(self) -> tuple[str, ...]:
        """The keys that are not among the features."""
        return self.labels if self.weight is None else (*self.labels, self.weight)

    def steps(self, steps_per_epoch: int) -> range | None:
        """The steps that are asked for, or None if they have no end."""
        if self.epochs is None:
            return None
        end = self.epochs * steps_per_epoch
        if self.start_step > end:
            raise UsageError(
                f"start_step={self.start_step} lies beyond the {end:,} steps of epochs={self.epochs}, which "
                "count from step 0. Raise epochs, or pass epochs=None."
            )
        return range(self.start_step, end)


def _as_tuple(transforms: Any) -> tuple[Any, ...]:
    if transforms is None:
        return ()
    return tuple(transforms) if isinstance(transforms, Sequence) else (transforms,)
