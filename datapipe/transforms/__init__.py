"""Transforms of whole batches, for the `transforms` of any reader. All keep shapes static.

Random ones draw for each record from the seed, the epoch and its id. A record thus gets the same treatment
on any host, in any batch, after a resume, and in NumPy as in TensorFlow. Any function from a batch's dict to
a dict is a transform too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from datapipe import dna
from datapipe._core.arrays import backend_of, spread
from datapipe._core.checks import check_int
from datapipe._core.hashing import draw
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.reading.spec import BatchSpec
from datapipe.transforms.positions import Positions

__all__ = ["Kmers", "OneHot", "PadValues", "ReverseComplement", "Shift"]

_Batch = dict[str, Any]


class _Transform:
    def _apply(self, batch: _Batch, spec: BatchSpec, epoch: Any, key: int) -> _Batch:
        """The entries that change."""
        raise NotImplementedError


def _dna_field(transform: object, name: str | None, batch: _Batch, spec: BatchSpec) -> Field:
    """By default the length field if it is DNA, or else the first that is."""
    candidates = sorted((f for f in spec.fields if f.kind == "dna"), key=lambda f: not spec.is_aligned(f))
    field = next((f for f in candidates if name in (None, f.name)), None)
    if field is None or field.name not in batch:
        raise UsageError(
            f"{type(transform).__name__} needs a DNA field{f' named {name}' * bool(name)}, and the batch has none. "
            'Convert with ",dna", and list the field in fields.'
        )
    if len(batch[field.name].shape) != 2 or "uint8" not in str(batch[field.name].dtype):
        raise UsageError(
            f"{type(transform).__name__} needs {field.name} as rows of base ids. Put it before OneHot and Kmers; "
            "in packed batches, use it on the length field."
        )
    return field


def _present(name: str, batch: _Batch, spec: BatchSpec) -> Field:
    field = spec.schema[name]
    if name not in batch or field.kind == "text":
        raise UsageError(f"{name} is not among the batch's arrays. List it in fields.")
    return field


@dataclass(frozen=True)
class ReverseComplement(_Transform):
    """Gives a share of the records as their other strand. Padding stays on the right.

    Fields that follow the DNA are reversed with it.

    Attributes:
        strand_pairs: for a field of stranded tracks, the partner of each track on its last axis, such as
            `{"targets": [1, 0, 2]}`.
        reverse: further fields to reverse, such as targets that cover only the middle of the sequence.
    """

    field: str | None = None
    _: KW_ONLY
    probability: float = 0.5
    strand_pairs: Mapping[str, Sequence[int]] | None = None
    reverse: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not 0 <= self.probability <= 1:
            raise UsageError(f"probability must be from 0 to 1, not {self.probability!r}.")
        for name, pairs in (self.strand_pairs or {}).items():
            if sorted(pairs) != list(range(len(pairs))) or any(
                pairs[pair] != i for i, pair in enumerate(pairs)
            ):
                raise UsageError(f"In strand_pairs, each track of {name} must name a partner that names it.")

    def _apply(self, batch: _Batch, spec: BatchSpec, epoch: Any, key: int) -> _Batch:
        leader = _dna_field(self, self.field, batch, spec)
        xp = backend_of(batch["record_id"])
        flipped = draw(batch["record_id"], epoch, key) < int(self.probability * 2**32)
        followers = [f for f in spec.fields if f.follows == leader.name and f.name in batch]
        changed = {}
        for field in dict.fromkeys(
            [leader, *followers, *(_present(name, batch, spec) for name in self.reverse)]
        ):
            if (
                field.name in spec.partial_bins
                or not field.shape
                or (spec.slots and not spec.is_aligned(field))
            ):
                raise UsageError(
                    f"{field.name} cannot be reversed with {leader.name}: it needs an axis of positions, and "
                    "whole bins in every record. Leave it out of fields, or cut records to whole bins."
                )
            at = Positions(batch, field, spec)
            turned = at.of_record(flipped) & at.real
            values = at.moved(
                batch[field.name], xp.where(turned, at.lengths - 1 - at.positions, at.positions)
            )
            changed[field.name] = (
                xp.where(turned, xp.take(dna._COMPLEMENT, values), values) if field.kind == "dna" else values
            )
        for name, pairs in (self.strand_pairs or {}).items():
            field, values = _present(name, batch, spec), changed.get(name, batch.get(name))
            if field.shape[-1:] != (len(pairs),):
                raise UsageError(
                    f"strand_pairs has {len(pairs)} tracks for {name}, which is {field.describe()}."
                )
            turned = Positions(batch, field, spec).of_record(flipped) if field.variable else flipped
            changed[name] = xp.where(spread(turned, values), xp.take(values, list(pairs), axis=-1), values)
        return changed


@dataclass(frozen=True)
class Shift(_Transform):
    """Moves each record's DNA by up to `max_shift` bases either way, within its length, and fills with N.

    Fields that follow it base by base move with it and are filled with 0. Binned ones stay, as in Basenji.
    """

    max_shift: int
    field: str | None = None

    def __post_init__(self) -> None:
        check_int("max_shift", self.max_shift, 0)

    def _apply(self, batch: _Batch, spec: BatchSpec, epoch: Any, key: int) -> _Batch:
        leader = _dna_field(self, self.field, batch, spec)
        xp = backend_of(batch["record_id"])
        shifts = xp.cast(
            draw(batch["record_id"], epoch, key) % (2 * self.max_shift + 1) - self.max_shift, "int32"
        )
        at = Positions(batch, leader, spec)
        sources = at.positions - at.of_record(shifts)
        inside = (sources >= 0) & (sources < at.lengths)
        changed = {}
        for field in spec.fields:
            if field.name in batch and (field == leader or (field.follows, field.bin) == (leader.name, 1)):
                values = batch[field.name]
                filler = xp.scalar(dna._N if field.kind == "dna" else 0, values)
                shifted = xp.where(spread(inside, values), at.moved(values, sources), filler)
                changed[field.name] = xp.where(spread(at.real, values), shifted, values)
        return changed


@dataclass(frozen=True)
class OneHot(_Transform):
    """Replaces base ids by `[..., 4]`; see `datapipe.dna.one_hot`."""

    field: str | None = None
    _: KW_ONLY
    order: str = "ACGT"
    dtype: Any = "float32"
    n_value: float = 0.0

    def __post_init__(self) -> None:
        dna._channel_ids(self.order)

    def _apply(self, batch: _Batch, spec: BatchSpec, epoch: Any, key: int) -> _Batch:
        name = _dna_field(self, self.field, batch, spec).name
        return {name: dna.one_hot(batch[name], self.order, dtype=self.dtype, n_value=self.n_value)}


@dataclass(frozen=True)
class Kmers(_Transform):
    """Replaces base ids by the int32 tokens of `KmerEncoder(k)`, and the field's length by their number.

    Fields that follow it keep one row for each base.
    """

    k: int | dna.KmerEncoder
    field: str | None = None

    def _apply(self, batch: _Batch, spec: BatchSpec, epoch: Any, key: int) -> _Batch:
        field = _dna_field(self, self.field, batch, spec)
        name = field.name
        if spec.slots is not None:
            raise UsageError("K-mers would join the ends of packed records. Use Buckets with Kmers.")
        encoder = self.k if isinstance(self.k, dna.KmerEncoder) else dna.KmerEncoder(self.k)
        changed = {
            name: encoder._tokens(
                batch[name] * backend_of(batch[name]).cast(Positions(batch, field, spec).real, "uint8")
            )
        }
        if (length := f"{name}_length") in batch:
            changed[length] = (batch[length] + encoder.k - 1) // encoder.k
        return changed


@dataclass(frozen=True)
class PadValues(_Transform):
    """Pads with other values than 0, such as `PadValues({"labels": -1})`. Filler rows get them too."""

    values: Mapping[str, float]

    def _apply(self, batch: _Batch, spec: BatchSpec, epoch: Any, key: int) -> _Batch:
        changed = {}
        for name, value in self.values.items():
            field, values = _present(name, batch, spec), batch.get(name)
            xp = backend_of(values)
            real = Positions(batch, field, spec).real if field.variable else batch["record_id"] >= 0
            changed[name] = xp.where(spread(real, values), values, xp.scalar(value, values))
        return changed
