"""`Seeded`: random transforms of your own that repeat after a resume."""

from collections.abc import Callable
from dataclasses import dataclass

from datapipe._core.arrays import Array, backend_of
from datapipe.errors import UsageError
from datapipe.transforms.base import BuiltIn, Draw
from datapipe.transforms.batch_fields import Batch, BatchFields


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
