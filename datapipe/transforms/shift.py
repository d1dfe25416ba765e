"""`Shift`: small random moves of the DNA within its window."""

from dataclasses import dataclass

from datapipe._core.base_ids import N
from datapipe._core.checks import check_int
from datapipe.transforms.base import BuiltIn, Draw, Setting
from datapipe.transforms.batch_fields import Batch, BatchFields, is_real_key
from datapipe.transforms.moves import changeable, shift_records
from datapipe.transforms.positions import Positions


@dataclass(frozen=True)
class Shift(BuiltIn):
    """Moves each record's DNA a few bases to either side, within its length, and fills with N.

    Fields that follow it base by base move with it and are filled with 0. For each, the batch gains
    `<field>_is_real`, which is false there, and as labels they have no weight there. Binned ones stay, as in Basenji.
    For shifts that bring in real flanks, see `Jitter`.

    Args:
        max_shift: the largest move, in bases. All from `-max_shift` to `max_shift` are equally likely.
        field: the DNA field. By default the length field if it is DNA, or else the first that is.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, transforms=[Shift(3)])
    """

    max_shift: int
    field: str | None = None

    _moves = True

    def __post_init__(self) -> None:
        check_int("max_shift", self.max_shift, 0)

    def _prepare(self, setting: Setting) -> BuiltIn:
        setting.fields.check_free(self, *(is_real_key(field.name) for field in setting.fields.read))
        return self

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        leader = fields.base_ids(self, self.field, batch)
        shifts = draw() % (2 * self.max_shift + 1) - self.max_shift
        changed = {}
        for field in (leader, *fields.followers(leader)):
            if field.name in batch and (field is leader or field.bin == 1):
                at = Positions(batch, field, fields)
                filler = N if field.kind == "dna" else 0
                changed[field.name] = shift_records(changeable(batch[field.name], fields), at, shifts, filler)
                if field is not leader:
                    key = is_real_key(field.name)
                    is_real = changeable(batch.get(key, at.real), fields)
                    changed[key] = shift_records(is_real, at, shifts, False)
        return batch | changed
