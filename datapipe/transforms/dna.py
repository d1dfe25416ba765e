"""The transforms of DNA: the other strand, shifts, windows within a margin, one-hots and k-mers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.arrays import Array, backend_of, is_tensor, numpy_dtype, spread
from datapipe._core.base_ids import MASKED, KmerNumbers, N, channel_ids, one_hot_table
from datapipe._core.checks import check_int
from datapipe._core.runs import Runs
from datapipe.dna import KmerEncoder
from datapipe.errors import DataError, UsageError
from datapipe.format.genomes import lookalike_strands
from datapipe.format.schema import Field, Schema
from datapipe.transforms.base import (
    FLIPPED,
    LABELS,
    Batch,
    BatchFields,
    BuiltIn,
    Draw,
    Setting,
    check_probability,
    is_below,
    is_real_key,
)
from datapipe.transforms.positions import Positions, cut_records, reverse_records, shift_records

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

    _moves = _takes_runs = True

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
        fields.check_not_indexed(self, reversed_fields)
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
            doubt = None if is_settled else _why_stranded(field.tracks or ())
            if doubt:
                raise UsageError(
                    f"In {field.name}, {doubt}, and the dataset does not say whether they are. Pass "
                    f"strand_pairs={{{field.name!r}: [...]}} with each track's partner, or its own number if "
                    "it has none."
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
                at, is_dna = Positions(batch, field, fields), _is_dna(self, field, batch, fields)
                changed[field.name] = reverse_records(batch[field.name], at, turned, is_dna=is_dna)
                if (key := is_real_key(field.name)) in batch and key not in fields.by_name:
                    changed[key] = reverse_records(batch[key], at, turned, is_dna=False)
        for name, pairs in self._swapped_tracks(leader, fields).items():
            if name in batch:
                field, values = fields.by_name[name], changed.get(name, batch[name])
                shares_rows = fields.packed and fields.is_aligned(field) and not isinstance(values, Runs)
                chosen = Positions(batch, field, fields).of_record(turned) if shares_rows else turned
                changed[name] = _swap_tracks(values, chosen, name, list(pairs))
        return batch | changed


def _is_dna(user: BuiltIn, field: Field, batch: Batch, fields: BatchFields) -> bool:
    """DNA can be moved only while it is base ids."""
    return field.kind == "dna" and bool(fields.base_ids(user, field.name, batch))


def _swap_tracks(values: Array, chosen: Array, name: str, pairs: list[int]) -> Array:
    """`chosen` has the leading axes of `values`."""
    if values.shape[-1] != len(pairs):
        raise UsageError(
            f"{name} has strand pairs for {len(pairs)} tracks, and a transform has left it {values.shape[-1]}. "
            "Put ReverseComplement before that transform."
        )
    if isinstance(values, Runs):
        return values.swapped(chosen, pairs)
    xp = backend_of(values)
    return xp.where(spread(chosen, values), xp.take(values, pairs, axis=-1), values)


@dataclass(frozen=True)
class Shift(BuiltIn):
    """Moves each record's DNA a few bases to either side, within its length, and fills with N.

    Fields that follow it base by base move with it and are filled with 0. For each, the batch gains
    `<field>_is_real`, which is false there, and as labels they have no weight there. Binned ones stay, as in Basenji.
    Any other field that may have a value for each base must be named in `move` or `keep`.
    For shifts that bring in real flanks, see `Jitter`.

    Args:
        max_shift: the largest move, in bases. All from `-max_shift` to `max_shift` are equally likely.
        field: the DNA field. By default the length field if it is DNA, or else the first that is.
        move: further fields to move along their first axis, which were stored without `follows`.
        keep: fields that stay where they are.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, transforms=[Shift(3)])
    """

    max_shift: int
    field: str | None = None
    _: KW_ONLY
    move: Sequence[str] = ()
    keep: Sequence[str] = ()

    _moves = _takes_runs = True

    def __post_init__(self) -> None:
        check_int("max_shift", self.max_shift, 0)
        for option in ("move", "keep"):
            if isinstance(getattr(self, option), str):
                object.__setattr__(self, option, (getattr(self, option),))

    def _prepare(self, setting: Setting) -> BuiltIn:
        fields = setting.fields
        leader = fields.dna(self, self.field)
        fields.check_free(self, *(is_real_key(field.name) for field in fields.read))
        kept = [fields.schema[name] for name in self.keep]
        for field in kept:
            if field is leader or field.name in self.move:
                raise UsageError(f"{field.name} is moved by this Shift, so it cannot be in keep.")
        length = None if leader.variable else leader.unit_shape[0] - 2 * leader.margin
        for field in map(fields.array, self.move):
            if field.shape[:1] != (length,) or (fields.packed and not fields.is_aligned(field)):
                raise UsageError(
                    f"{field.name} cannot be moved with {leader.name}: its first axis must count the bases, and in "
                    f"packed batches it must be converted with follows={leader.name}."
                )
        fields.check_not_indexed(self, self._moved_fields(leader, fields))
        settled = (*self._moved_fields(leader, fields), *fields.followers(leader), *kept)
        for field in fields.read:
            is_as_long = length in field.shape and (leader.name, field.name) not in fields.unlike_lengths
            if field not in settled and field.kind != "text" and is_as_long:
                raise UsageError(
                    f"Shift moves {leader.name}, and cannot tell what to do with {field.name}, which is "
                    f"{field.describe()}. If it has a value for each base, pass move=[{field.name!r}], or convert "
                    f"it with follows={leader.name}. If not, pass keep=[{field.name!r}]."
                )
        return self

    def _moved_fields(self, leader: Field, fields: BatchFields) -> list[Field]:
        by_base = [field for field in fields.followers(leader) if field.bin == 1]
        by_name = {field.name: field for field in (leader, *by_base, *map(fields.array, self.move))}
        return [field for name, field in by_name.items() if name not in self.keep]

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        leader = fields.base_ids(self, self.field, batch)
        shifts = draw() % (2 * self.max_shift + 1) - self.max_shift
        changed = {}
        for field in self._moved_fields(leader, fields):
            if field.name in batch:
                at, values = Positions(batch, field, fields), batch[field.name]
                changed[field.name] = shift_records(
                    values, at, shifts, is_dna=_is_dna(self, field, batch, fields)
                )
                if field is not leader:
                    key = is_real_key(field.name)
                    is_real = batch.get(key, values.real() if isinstance(values, Runs) else at.real)
                    changed[key] = shift_records(is_real, at, shifts, is_dna=False)
        return batch | changed


@dataclass(frozen=True)
class Jitter(BuiltIn):
    """Cuts a random window of the asked length from records that were stored with `--margin`.

    The sequence and the targets move together, by whole bins, up to the margin to either side. What comes into
    the window is the real flank. Without this transform, readers give the middle window.

    The batch gains `record_offset`, the window's start within the stored sequence, from 0 to twice the margin.
    Fields such as `start` and `end` stay those of the middle window: add `record_offset - margin` to them.

    Args:
        keep: fields that are as long as a window of a series, but have no value for each step, and stay as they are.

    Example:
        batches = datapipe.numpy_batches("yeast", batching=8, transforms=[Jitter(), ReverseComplement()])
    """

    _: KW_ONLY
    keep: Sequence[str] = ()

    _moves = _takes_runs = True

    def _prepare(self, setting: Setting) -> BuiltIn:
        if not any(field.margin for field in setting.fields.read):
            raise UsageError(
                "Jitter needs a field that was stored with a margin, and the batch has none. Pass margin= to "
                "windows, make the dataset with datapipe genome --margin, or use Shift, which fills with N."
            )
        if setting.fields.packed:
            raise UsageError("Jitter cannot cut packed records. Pass a batch size or Buckets as batching.")
        if any(isinstance(earlier, Jitter) for earlier in setting.earlier):
            raise UsageError("Jitter is listed twice, and the first leaves no margin. List it once.")
        self._check_none_is_left_behind(setting)
        return self

    def _check_none_is_left_behind(self, setting: Setting) -> None:
        """An array that was joined to windows does not say whether it lies along them."""
        schema = setting.fields.schema
        kept = [schema[name] for name in ([self.keep] if isinstance(self.keep, str) else self.keep)]
        moved = [field for field in schema if field.margin and field.name in setting.windowed]
        lengths = {field.unit_shape[0] - cut for field in moved for cut in (0, 2 * field.margin // field.bin)}
        for field in setting.fields.read:
            if not field.margin and field not in kept and field.shape and field.shape[0] in lengths - {1}:
                raise UsageError(
                    f"Jitter moves the windows, and cannot tell what to do with {field.name}, which is "
                    f"{field.describe()}. If it lies along them, store it as a series or a track, and join that before "
                    f"you cut the windows. If not, pass keep=[{field.name!r}]."
                )

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        xp = backend_of(batch["record_id"])
        draws = draw() * xp.cast(batch["record_id"] >= 0, "int64")
        changed = {}
        for field in fields.read:
            if field.margin and field.name in batch:
                step = _whole_bins(fields.schema)
                offsets = xp.cast(draws % (2 * field.margin // step + 1) * step, "int32")
                width = _cut_width(field, batch)
                changed[field.name] = cut_records(batch[field.name], offsets // field.bin, width)
                if "record_offset" not in batch:
                    changed.setdefault("record_offset", offsets)
        return batch | changed


class CutMargins(BuiltIn):
    """The middle window. A reader without `Jitter` runs this first."""

    _moves = _takes_runs = True

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        changed = {}
        for field in fields.read:
            if field.margin:
                values, start = batch[field.name], field.margin // field.bin
                width = field.unit_shape[0] - 2 * start
                middle = (*[slice(None)] * fields.record_axes, slice(start, start + width))
                changed[field.name] = values.cut(start, width) if isinstance(values, Runs) else values[middle]
        return batch | changed


def _whole_bins(schema: Schema) -> int:
    """The least move that keeps all bins whole. Fields that are not read count, so as not to change the draw."""
    return math.lcm(*(field.bin for field in schema if field.margin))


def _cut_width(field: Field, batch: Batch) -> int:
    stored = field.unit_shape[0]
    if batch[field.name].shape[1] != stored:
        raise UsageError(
            f"Jitter needs {field.name} with its margins, {stored:,} long, and it is "
            f"{batch[field.name].shape[1]}. Put Jitter first among the reader's transforms."
        )
    return stored - 2 * field.margin // field.bin


@dataclass(frozen=True)
class OneHot(BuiltIn):
    """Replaces base ids `[rows, length]` by one-hot rows `[rows, length, 4]`.

    Padding, and bases that `MaskTokens` has hidden, are all zeros. Put it last among the transforms of DNA.

    Args:
        field: the DNA field. By default the length field if it is DNA, or else the first that is.
        order: the base of each channel. An order that names N, such as ACGTN, gives N a fifth channel.
        dtype: of the result. A narrower one, such as "float16", is quicker to make and to send to a device.
        n_value: what N has in every channel, if it has no channel of its own. 0 and 0.25 are usual.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, transforms=[OneHot(dtype="float16")])
    """

    field: str | None = None
    _: KW_ONLY
    order: str = "ACGT"
    dtype: Any = "float32"
    n_value: float = 0.0

    _takes_runs = True

    def __post_init__(self) -> None:
        channel_ids(self.order)

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        name = fields.base_ids(self, self.field, batch).name
        ids = batch[name]
        if is_tensor(ids):
            xp = backend_of(ids)
            table = one_hot_table(self.order, self.n_value)[: MASKED + 1]
            return batch | {name: xp.take(xp.cast(table, self.dtype), ids)}
        if isinstance(ids, Runs):
            return batch | {name: ids.looked_up(self._table)}
        if ids.max(initial=0) > MASKED:
            raise DataError(f"A transform has put the id {ids.max()} into {name}. Base ids run from 0 to 5.")
        return batch | {name: Runs.of_rows(ids).looked_up(self._table).made()}

    @cached_property
    def _table(self) -> np.ndarray:
        return one_hot_table(self.order, self.n_value).astype(numpy_dtype(self.dtype))

    def _is_n(self, rows: Array) -> Array:
        """An N is the same in the channels of all four bases, and so is padding."""
        xp = backend_of(rows)
        a, c, g, t = (rows[..., at] for at, base in enumerate(channel_ids(self.order)) if base != N)
        return xp.equal(a, c) & xp.equal(c, g) & xp.equal(g, t)


@dataclass(frozen=True)
class Kmers(BuiltIn):
    """Replaces base ids by the int32 tokens of `KmerEncoder(k)`, and the field's length by their number.

    Fields that follow it keep one row for each base. It cannot be used on packed batches.

    Args:
        k: the bases in a token, or a `datapipe.dna.KmerEncoder`.
        field: the DNA field. By default the length field if it is DNA, or else the first that is.

    Example:
        batches = datapipe.numpy_batches("reads", batching=32, transforms=[Kmers(6)])
    """

    k: int | KmerEncoder
    field: str | None = None

    @property
    def _encoder(self) -> KmerEncoder:
        return self.k if isinstance(self.k, KmerEncoder) else KmerEncoder(self.k)

    def _prepare(self, setting: Setting) -> BuiltIn:
        if setting.fields.packed:
            raise UsageError("K-mers would join the ends of packed records. Use Buckets with Kmers.")
        if any(isinstance(earlier, BuiltIn) and LABELS in earlier._adds for earlier in setting.earlier):
            raise UsageError("Kmers would leave the labels as bases. Put it before MaskTokens and NextToken.")
        return self

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        field = fields.base_ids(self, self.field, batch)
        encoder, ids = self._encoder, batch[field.name]
        # `PadValues` may have filled the padding with bases.
        ids = ids * backend_of(ids).cast(Positions(batch, field, fields).real, "uint8")
        changed = {field.name: KmerNumbers(encoder.k, encoder.delimiter).tokens(ids)}
        length_key = f"{field.name}_length"
        if length_key in batch:
            changed[length_key] = (batch[length_key] + encoder.k - 1) // encoder.k
        return batch | changed


def _why_stranded(tracks: Sequence[str]) -> str | None:
    if names := lookalike_strands(tracks):
        return f"{names[0]} and {names[1]} look like two strands"
    if len(tracks) > 1 and all(name.isdigit() for name in tracks):
        return "the tracks have only numbers, so any two may be strands"
    return None


def is_n(
    values: Array, axes: int, field: Field, fields: BatchFields, steps: Sequence[object]
) -> Array | None:
    """Where a DNA field has an N after these transforms, as a mask of so many axes. None if it cannot be told."""
    rank = len(values.shape)
    for step in steps:
        if isinstance(step, Kmers) and fields.dna(step, step.field) is field:
            is_tokens = rank == axes and numpy_dtype(values.dtype).kind == "i"
            return KmerNumbers(step._encoder.k, step._encoder.delimiter).has_n(values) if is_tokens else None
        if isinstance(step, OneHot) and fields.dna(step, step.field) is field:
            return step._is_n(values) if rank == axes + 1 and values.shape[-1] == len(step.order) else None
    return backend_of(values).equal(values, N) if rank == axes else None
