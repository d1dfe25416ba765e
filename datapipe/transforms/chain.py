"""A reader's list of transforms, checked once and then run on every batch; and `Seeded`, for the user's own."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from datapipe._core.arrays import Array, backend_of
from datapipe._core.hashing import REPEAT_KEY, derive, draw
from datapipe.errors import UsageError
from datapipe.transforms.base import Batch, BatchFields, BuiltIn, Draw, Setting, Transform, entry
from datapipe.transforms.dna import CutMargins, Jitter


@dataclass(frozen=True)
class Seeded(BuiltIn):
    """Calls a function of your own with a seed for each record, so that its augmentation can be repeated.

    A seed follows from the reader's seed, the epoch, the record and this transform's place in the list. It is
    the same on any host, in any batch and after a resume. Each window and each repeat of a record has its own.

    Args:
        function: `function(batch, seeds)` returns the batch's new dict. `seeds` is uint32, and has the shape of
            `record_id`. Both are tensors in `load` and `stream`, and NumPy arrays elsewhere.

    Example:
        def mirror(batch, seeds):
            flipped = (seeds % 2 == 1)[:, None, None]
            return batch | {"image": np.where(flipped, batch["image"][:, :, ::-1], batch["image"])}

        batches = datapipe.numpy_batches("digits", batching=32, transforms=[Seeded(mirror)])
    """

    function: Callable[[Batch, Array], Batch]

    _rowwise = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise UsageError(f"Seeded takes a function of a batch and its seeds, not {self.function!r}.")

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        seeds = backend_of(batch["record_id"]).cast(draw(), "uint32")
        result = self.function(dict(batch), seeds)
        if not isinstance(result, dict):
            raise UsageError(
                f"The function of Seeded returned {type(result).__name__}. It must return the batch's dict."
            )
        return result


class Chain:
    """The steps that a batch goes through: the user's transforms, and before them any cut of stored margins.

    Args:
        seed: the reader's.
        has_windows: whether long records are split, so that `record_offset` tells a record's rows apart.

    Attributes:
        rowwise_steps: how many of the first steps may run in NumPy on the rows of several batches at once.
        unpadded_steps: how many of those may run before the records are padded.
    """

    def __init__(
        self,
        transforms: Sequence[Transform],
        setting: Setting,
        *,
        seed: int,
        has_windows: bool,
    ) -> None:
        self._fields = fields = setting.fields
        self._has_windows = has_windows
        self._steps: list[Transform] = []
        self._keys: list[int] = []
        has_jitter = any(isinstance(transform, Jitter) for transform in transforms)
        if not has_jitter and any(field.margin for field in fields.read):
            self._steps.append(CutMargins())
            self._keys.append(0)
        for number, transform in _with_jitter_first(transforms):
            self._steps.append(_prepared(transform, replace(setting, earlier=tuple(self._steps))))
            self._keys.append(derive(seed, "transform", number))
        self.rowwise_steps = self._count_leading(lambda step: step._rowwise)
        self.unpadded_steps = self._count_leading(lambda step: step._takes_runs)

    def _count_leading(self, holds: Callable[[BuiltIn], bool]) -> int:
        leading = itertools.takewhile(lambda step: isinstance(step, BuiltIn) and holds(step), self._steps)
        return len(list(leading))

    def __len__(self) -> int:
        return len(self._steps)

    def run(self, batch: Batch, epoch: Array, start: int = 0, stop: int | None = None) -> Batch:
        """Runs the steps from `start` up to `stop`. The result keeps `REPEAT_KEY`, which no step sees."""
        batch = dict(batch)
        repeat = batch.pop(REPEAT_KEY, None)
        for number, step in list(enumerate(self._steps))[start:stop]:
            before = batch
            if isinstance(step, BuiltIn):
                entry(batch, "record_id", type(step).__name__)
                draw_records = functools.partial(self._draw, batch, epoch, self._keys[number], repeat)
                batch = step._apply(batch, self._fields, draw_records)
            else:
                batch = step(dict(batch))
                if not isinstance(batch, dict):
                    raise _no_transform(step)
            if calls_user_code([step]):
                self._check_measured_fields(number, before, batch)
        return batch if repeat is None else batch | {REPEAT_KEY: repeat}

    def _check_measured_fields(self, number: int, before: Batch, after: Batch) -> None:
        for later in self._steps[number + 1 :]:
            name = later._measured if isinstance(later, BuiltIn) else None
            if name is not None and after.get(name) is not before.get(name):
                raise UsageError(
                    f"A transform of your own replaces {name} before Normalize, whose statistics are those of the "
                    "stored values. Put Normalize first, or pass it mean= and std=."
                )

    def _draw(self, batch: Batch, epoch: Array, key: int, repeat: Array | None) -> Array:
        window = entry(batch, "record_offset", "A random transform") if self._has_windows else None
        return draw(batch["record_id"], epoch, key, window, repeat)


def _with_jitter_first(transforms: Sequence[Transform]) -> list[tuple[int, Transform]]:
    """Numbered. `Jitter` goes before the others that move positions, so that its offset counts in the stored record."""
    numbered = list(enumerate(transforms))
    movers = [number for number, step in numbered if isinstance(step, BuiltIn) and step._moves]
    for number in movers:
        if isinstance(transforms[number], Jitter):
            numbered.insert(movers[0], numbered.pop(number))
    return numbered


def keys_added_by(transforms: Sequence[Transform]) -> set[str]:
    """Those that the built-in transforms add."""
    return {key for transform in transforms if isinstance(transform, BuiltIn) for key in transform._adds}


def calls_user_code(transforms: Sequence[Transform]) -> bool:
    """Whether there is a function that may add any key."""
    return not all(isinstance(transform, BuiltIn) and transform._rowwise for transform in transforms)


def _prepared(transform: object, setting: Setting) -> Transform:
    if isinstance(transform, type) and issubclass(transform, BuiltIn):
        name = transform.__name__
        raise UsageError(f"{name} is a class, and so no transform. Write {name}().")
    if not callable(transform):
        raise _no_transform(transform)
    if not isinstance(transform, BuiltIn):
        return transform
    added = keys_added_by(setting.earlier)
    if transform._moves and added:
        raise UsageError(
            f"{type(transform).__name__} would move the tokens away from their {' and '.join(sorted(added))}. "
            "Put it before MaskTokens and NextToken."
        )
    return transform._prepare(setting)


def _no_transform(transform: object) -> UsageError:
    return UsageError(
        f"{transform!r} is no transform. Use those of datapipe.transforms, or a function that takes a "
        "batch's dict and returns a dict."
    )
