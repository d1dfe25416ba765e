"""`ReverseComplement`: the other strand of the DNA, and of everything that is measured along it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from datapipe._core.arrays import Array, backend_of, is_tensor, spread
from datapipe.errors import UsageError
from datapipe.format.genomes import lookalike_strands
from datapipe.format.schema import Field
from datapipe.transforms.base import BuiltIn, Draw, Setting, check_probability, is_below
from datapipe.transforms.batch_fields import FLIPPED, Batch, BatchFields, is_real_key
from datapipe.transforms.moves import changeable, reverse_records
from datapipe.transforms.positions import Positions

# A row of this many real numbers is more likely a profile than a label for each of some tasks.
_SHORTEST_PROFILE = 32


@dataclass(frozen=True)
class ReverseComplement(BuiltIn):
    """Gives a share of the records as their other strand. Padding stays on the right.

    Fields that follow the DNA are reversed with it, cropped ones too, and tracks are swapped with the partners
    that the schema gives them. Any other field that may have positions must be named in `reverse` or `keep`.
    The batch gains `record_flipped`, which is shaped like `record_id`, and true for the records that are turned.

    Args:
        field: the DNA field. By default the length field if it is DNA, or else the first that is.
        probability: that a record is turned. 1 turns all, for averaging the predictions of both strands.
        strand_pairs: for a field of stranded tracks, the partner of each track on its last axis, such as
            `{"targets": [1, 0, 2]}`. It takes the place of the stored pairs. It swaps, and does not reverse.
        reverse: further fields to reverse along their first axis, which were stored without `follows`.
        keep: fields that stay as they are on both strands.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, transforms=[ReverseComplement()])
    """

    field: str | None = None
    _: KW_ONLY
    probability: float = 0.5
    strand_pairs: Mapping[str, Sequence[int]] | None = None
    reverse: Sequence[str] = ()
    keep: Sequence[str] = ()

    _moves = True

    def __post_init__(self) -> None:
        check_probability(self.probability)
        for option in ("reverse", "keep"):
            if isinstance(getattr(self, option), str):
                object.__setattr__(self, option, (getattr(self, option),))
        for name, pairs in (self.strand_pairs or {}).items():
            is_permutation = sorted(pairs) == list(range(len(pairs)))
            if not is_permutation or any(pairs[partner] != track for track, partner in enumerate(pairs)):
                raise UsageError(f"In strand_pairs, each track of {name} must name a partner that names it.")
        for name in self.keep:
            if name in self.reverse or name in (self.strand_pairs or {}):
                raise UsageError(f"{name} is in keep, and also in reverse or strand_pairs. Choose one.")

    def _prepare(self, setting: Setting) -> BuiltIn:
        fields = setting.fields
        leader = fields.dna(self, self.field)
        fields.check_free(self, FLIPPED)
        kept = [fields.schema[name] for name in self.keep]
        if leader in kept:
            raise UsageError(f"{leader.name} is the DNA that is turned, so it cannot be in keep.")
        reversed_fields = self._reversed_fields(leader, fields)
        for field in reversed_fields:
            is_packed_apart = fields.packed and not fields.is_aligned(field)
            if field.name in fields.partial_bins or not field.shape or is_packed_apart:
                raise UsageError(
                    f"{field.name} cannot be reversed with {leader.name}: it needs an axis of positions, and "
                    "whole bins in every record. Leave it out of fields, or cut records to whole bins."
                )
        for name, pairs in (self.strand_pairs or {}).items():
            field = fields.array(name)
            if field.shape[-1:] != (len(pairs),):
                raise UsageError(
                    f"strand_pairs has {len(pairs)} tracks for {name}, which is {field.describe()}."
                )
        for field in reversed_fields:
            is_settled = field.strand_pairs is not None or field.name in (self.strand_pairs or {})
            names = None if is_settled else lookalike_strands(field.tracks or ())
            if names:
                raise UsageError(
                    f"In {field.name}, {names[0]} and {names[1]} look like two strands, and the dataset does not say "
                    f"whether they are. Pass strand_pairs={{{field.name!r}: [...]}} with each track's partner, or its "
                    "own number if it has none."
                )
        for field in fields.read:
            if field not in (*reversed_fields, *kept) and self._may_lie_along(field, leader):
                raise UsageError(
                    f"ReverseComplement turns {leader.name}, and cannot tell what to do with {field.name}, which is "
                    f"{field.describe()}. If it lies along {leader.name}, pass reverse=[{field.name!r}], or "
                    f"convert it with follows={leader.name} (and crop=, if it covers only the middle). If "
                    f"not, pass keep=[{field.name!r}]."
                )
        return self

    def _may_lie_along(self, field: Field, leader: Field) -> bool:
        if field.kind == "text" or not field.shape:
            return False
        if field.variable or len(field.shape) > 1 or field.shape == leader.shape:
            return True
        has_tracks_only = field.tracks or field.strand_pairs or field.name in (self.strand_pairs or {})
        is_profile = field.dtype.startswith("float") and field.unit_shape[0] >= _SHORTEST_PROFILE
        return is_profile and not has_tracks_only

    def _reversed_fields(self, leader: Field, fields: BatchFields) -> list[Field]:
        named = [fields.array(name) for name in self.reverse]
        by_name = {field.name: field for field in (leader, *fields.followers(leader), *named)}
        return [field for name, field in by_name.items() if name not in self.keep]

    def _swapped_tracks(self, leader: Field, fields: BatchFields) -> dict[str, Sequence[int]]:
        stored = {
            field.name: field.strand_pairs
            for field in fields.read
            if field.strand_pairs and field.follows in (None, leader.name) and field.name not in self.keep
        }
        all_pairs = {**stored, **(self.strand_pairs or {})}
        return {name: pairs for name, pairs in all_pairs.items() if list(pairs) != sorted(pairs)}

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        leader = fields.base_ids(self, self.field, batch)
        if self.probability == 1:
            turned = backend_of(batch["record_id"]).ones_like(batch["record_id"], "bool")
        else:
            turned = is_below(draw(), self.probability)
        flipped = turned & (batch["record_id"] >= 0)
        changed = {FLIPPED: flipped ^ batch[FLIPPED] if FLIPPED in batch else flipped}
        for field in self._reversed_fields(leader, fields):
            if field.name in batch:
                at = Positions(batch, field, fields)
                changed[field.name] = reverse_records(
                    changeable(batch[field.name], fields), at, turned, is_dna=field.kind == "dna"
                )
                if (key := is_real_key(field.name)) in batch and key not in fields.by_name:
                    changed[key] = reverse_records(changeable(batch[key], fields), at, turned, is_dna=False)
        for name, pairs in self._swapped_tracks(leader, fields).items():
            if name in batch:
                field = fields.by_name[name]
                values = changed[name] if name in changed else changeable(batch[name], fields)
                shares_rows = fields.packed and fields.is_aligned(field)
                chosen = Positions(batch, field, fields).of_record(turned) if shares_rows else turned
                changed[name] = _swap_tracks(values, chosen, name, list(pairs))
        return batch | changed


def _swap_tracks(values: Array, chosen: Array, name: str, pairs: list[int]) -> Array:
    """`chosen` has the leading axes of `values`."""
    if values.shape[-1] != len(pairs):
        raise UsageError(
            f"{name} has strand pairs for {len(pairs)} tracks, and a transform has left it {values.shape[-1]}. "
            "Put ReverseComplement before that transform."
        )
    if is_tensor(values):
        xp = backend_of(values)
        return xp.where(spread(chosen, values), xp.take(values, pairs, axis=-1), values)
    values[chosen] = np.take(values[chosen], pairs, axis=-1)
    return values
