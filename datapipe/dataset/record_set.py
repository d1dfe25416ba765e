"""What readers and views work on: some records of some parts, each with a weight."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.hashing import derive, digest
from datapipe._core.ragged import Column, Ragged, group_by, offsets_of
from datapipe.dataset.frames import Values, Window
from datapipe.dataset.part import Part, merged
from datapipe.errors import UsageError
from datapipe.format.genomes import genome_settings
from datapipe.format.schema import Field, Schema
from datapipe.planning.sampler import Weights


def why_not_joinable(parts: Sequence[Part], name: str) -> str | None:
    """Why one model input cannot take this field from all the parts, or None if it can. Sizes may differ."""
    having = [part for part in parts if name in part.schema]
    for part in parts:
        if name not in part.schema:
            return f"{having[0]} has a field {name}, and {part} has none"
    first = parts[0].schema[name]
    for part in parts[1:]:
        field = part.schema[name]
        if _meaning(field) != _meaning(first):
            return f"{name} is {first.describe()} in {parts[0]}, but {field.describe()} in {part}"
    # Each kind of part is compared with each other one: two may have the same tracks, and the first have others.
    kinds = {(part.schema[name], _scaling_option(part)): part for part in parts}
    for one, other in itertools.combinations(kinds.values(), 2):
        ours, theirs = one.schema[name], other.schema[name]
        if ours.enum and theirs.enum and set(ours.enum) != set(theirs.enum):
            return f"{name} is {ours.describe()} in {one}, but {theirs.describe()} in {other}"
        if reason := _why_tracks_disagree(one, other, name):
            return reason
    return None if first.follows is None else why_not_joinable(parts, first.follows)


def _why_tracks_disagree(one: Part, other: Part, name: str) -> str | None:
    """Parts with the same tracks train one head, so each channel must hold the same track in the same units."""
    ours, theirs = one.schema[name], other.schema[name]
    if not ours.tracks or not theirs.tracks or sorted(ours.tracks) != sorted(theirs.tracks):
        return None
    for channel, (track, their_track) in enumerate(zip(ours.tracks, theirs.tracks)):
        if track != their_track:
            return f"channel {channel} of {name} is the track {track} in {one}, but {their_track} in {other}"
    if ours.scaling and theirs.scaling:
        scalings = list(zip(ours.tracks, ours.scaling, theirs.scaling))
    else:
        scalings = [(ours.tracks[0], _scaling_option(one), _scaling_option(other))]
    for track, scaling, their_scaling in scalings:
        if scaling and their_scaling and scaling != their_scaling:
            return f"the track {track} of {name} is scaled as {scaling!r} in {one}, but as {their_scaling!r} in {other}"
    return None


def _scaling_option(part: Part) -> str:
    """All that a dataset of format 2 says of its scaling. "exact" has the formulas of "baskerville"."""
    settings = genome_settings(part.manifest)
    return settings[0]["scaling"].replace("exact", "baskerville") if settings else ""


def _meaning(field: Field) -> tuple[object, ...]:
    return (
        field.kind,
        field.dtype,
        field.variable,
        len(field.shape),
        field.follows,
        field.alphabet,
        field.sizes,
        field.time_dtype,
    )


def common_schema(parts: Sequence[Part]) -> Schema:
    """The fields that can be read from all the parts, as the first part has them."""
    first = parts[0].schema
    if len(parts) == 1:
        return first
    for part in parts[1:]:
        if part.schema.length_field != first.length_field:
            raise UsageError(
                f"These fields cannot be joined: the length field of {parts[0]} is {first.length_field}, and "
                f"that of {part} is {part.schema.length_field}. Convert both with the same field names and kinds."
            )
    reasons = {name: why_not_joinable(parts, name) for name in first.names}
    fields = tuple(field for field in first if reasons[field.name] is None)
    essential = first.length_field or first.names[0]
    if not fields or (first.length_field and reasons[first.length_field]):
        raise UsageError(
            f"These fields cannot be joined: {reasons[essential]}. Convert both with the same field names, "
            "dtypes and options."
        )
    return Schema(fields, first.length_field)


def check_joinable(parts: Sequence[Part], names: Sequence[str]) -> None:
    """Raises unless each of these fields, which some part has, can be read from them all."""
    for name in names:
        reason = why_not_joinable(parts, name)
        if reason:
            raise UsageError(
                f"These fields cannot be joined: {reason}. Read only fields that all parts have alike, as with "
                f"fields={common_schema(parts).names}, or convert the parts with the same fields."
            )


def fields_without_strand(parts: Sequence[Part]) -> tuple[str, ...] | None:
    """The fields to read by default, if only some parts of a genome's windows have `strand`, as tiled ones do not."""
    if len({"strand" in part.schema for part in parts}) == 1:
        return None
    if not all(genome_settings(part.manifest) for part in parts if "strand" in part.schema):
        return None
    return tuple(dict.fromkeys(name for part in parts for name in part.schema.names if name != "strand"))


def batch_layout(part: Part, names: Sequence[str]) -> tuple[object, ...]:
    """Rows of two parts can share a batch if this is equal: their arrays, tracks and transforms are then alike."""
    fields = [part.schema[name] for name in names]
    return tuple(
        (field.shape, field.bin, field.crop, field.margin, field.strand_pairs, field.tracks)
        for field in fields
    )


@dataclass(frozen=True, eq=False)
class RecordSet:
    """A whole split, or any view of one or several. A record's *index* is its place in the set.

    Attributes:
        parts: stored splits, or what is computed from them. One of these may be several parts.
        rows: which records these are, counted through all the parts, each at most once; or None for all.
        weights: how often each comes in an epoch, or None for once.
        dataset_ids: each part's `dataset_id`, or None if batches have no such key.
    """

    parts: tuple[Part, ...]
    rows: np.ndarray | None = None
    weights: Weights | None = None
    dataset_ids: tuple[int, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordSet, (self.parts, self.rows, self.weights, self.dataset_ids)

    def __len__(self) -> int:
        return int(self.part_starts[-1]) if self.rows is None else len(self.rows)

    @property
    def is_view(self) -> bool:
        """Whether it is anything but one whole split."""
        is_chosen = self.rows is not None or self.weights is not None or self.dataset_ids is not None
        return is_chosen or self.parts[0].is_view

    @property
    def has_repeats(self) -> bool:
        """Whether an epoch can have two records with one id, so that draws need more than the id."""
        return len(self.parts) > 1 or (self.weights is not None and bool(self.weights.times.max() > 1))

    @property
    def epoch_size(self) -> float:
        """How many records an epoch has, on average."""
        return len(self) if self.weights is None else float(self.weights.times.sum())

    @cached_property
    def part_starts(self) -> np.ndarray:
        """The row at which each part begins, and the number of all rows."""
        return offsets_of(np.array([len(part) for part in self.parts]))

    @cached_property
    def part_sizes(self) -> np.ndarray:
        """How many of the records are in each part."""
        if self.rows is None:
            return np.diff(self.part_starts)
        return np.diff([np.count_nonzero(self.rows < start) for start in self.part_starts])

    @cached_property
    def used_parts(self) -> list[Part]:
        return [part for part, size in zip(self.parts, self.part_sizes) if size]

    @cached_property
    def schema(self) -> Schema:
        return common_schema(self.used_parts)

    @cached_property
    def lengths(self) -> np.ndarray:
        lengths = self.by_record(lambda part: part.lengths)
        lengths.flags.writeable = False
        return lengths

    def lengths_of(self, name: str) -> np.ndarray:
        self.check_field(name)
        return self.by_record(lambda part: part.lengths_of(name))

    @cached_property
    def fingerprint(self) -> str:
        if not self.is_view and len(self.parts) == 1:
            return self.parts[0].fingerprint
        arrays = [] if self.rows is None else [self.rows]
        if self.weights is not None:
            arrays += [self.weights.times, self.weights.groups]
        stored = [part.fingerprint for part in self.parts]
        return (
            f"{derive(*stored, str(self.dataset_ids), *(digest(array.tobytes()) for array in arrays)):016x}"
        )

    def check_field(self, name: str) -> None:
        """Raises with the cause unless all the records have this field."""
        if any(name in part.schema for part in self.used_parts):
            check_joinable(self.used_parts, [name])
        self.schema[name]

    def by_record(self, values_of: Callable[[Part], np.ndarray]) -> np.ndarray:
        """A number for each record, given a function that has one for each id of a part."""
        arrays = [
            values_of(part) if size else np.zeros(len(part), np.uint8)
            for part, size in zip(self.parts, self.part_sizes)
        ]
        values = arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        return values if self.rows is None else values[self.rows]

    def masks(self) -> list[np.ndarray]:
        """For each part, which of its ids are among the records, with a weight above 0."""
        is_coming = np.zeros(self.part_starts[-1], bool)
        is_coming[slice(None) if self.rows is None else self.rows] = (
            self.weights is None or self.weights.times > 0
        )
        return np.split(is_coming, self.part_starts[1:-1])

    def stored_positions(self) -> np.ndarray:
        """Where each record is stored, counted through the shards of all the parts."""
        positions = self.parts[0].positions
        if len(self.parts) > 1:
            positions = np.concatenate(
                [start + part.positions.astype(np.int64) for start, part in zip(self.part_starts, self.parts)]
            )
        return positions if self.rows is None else positions[self.rows]

    def locate(self, indices: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The part of each of these records, by default of all, and its id there."""
        if indices is None:
            rows = np.arange(len(self)) if self.rows is None else self.rows
        else:
            rows = indices if self.rows is None else self.rows[indices]
        if len(self.parts) == 1:
            return np.zeros(len(rows), np.int64), rows
        parts = self.part_starts.searchsorted(rows, side="right") - 1
        return parts, rows - self.part_starts[parts]

    def name_of(self, index: int) -> str:
        """For messages: a record's stored id, and its part if there are several."""
        (part,), (record_id,) = self.locate(np.array([index]))
        return str(record_id) if len(self.parts) == 1 else f"{record_id} of {self.parts[part]}"

    def by_part(self, indices: np.ndarray | None = None) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """For each part that has some of these records: the part, their places among them, and their ids."""
        parts, ids = self.locate(indices)
        if len(self.parts) == 1:
            yield self.parts[0], np.arange(len(ids)), ids
            return
        for part, places in zip(self.parts, group_by(parts, len(self.parts))):
            if len(places):
                yield part, places, ids[places]

    def take(self, indices: np.ndarray) -> "RecordSet":
        """The records at these distinct indices, with their weights."""
        rows = indices.astype(np.int64) if self.rows is None else self.rows[indices]
        weights = None if self.weights is None else self.weights.take(indices)
        return replace(self, rows=rows, weights=weights)

    def with_parts(self, parts: Sequence[Part]) -> "RecordSet":
        """All records of these parts, each in place of one of `used_parts` and with its `dataset_id`."""
        numbers = np.flatnonzero(self.part_sizes)[[len(part) > 0 for part in parts]]
        ids = self.dataset_ids and tuple(self.dataset_ids[number] for number in numbers)
        return RecordSet(tuple(filter(len, parts)), dataset_ids=ids)

    def unweighted(self) -> "RecordSet":
        """The same records, once each."""
        return replace(self, weights=None)

    def read(
        self, indices: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None = None
    ) -> dict[str, Values]:
        """As `Part.read`, of at least one record."""
        members, fetched = [], []
        for part, places, ids in self.by_part(indices):
            members.append(places)
            fetched.append(
                part.read(ids, names, {name: w.part(places) for name, w in (windows or {}).items()})
            )
        return fetched[0] if len(fetched) == 1 else merged(members, fetched)

    def column(self, name: str, indices: np.ndarray | None = None) -> Column:
        """One field of these records, by default of all."""
        self.check_field(name)
        places, columns = [], []
        for part, part_places, ids in self.by_part(indices):
            places.append(part_places)
            columns.append(part.column(ids, name))
        if len(columns) == 1:
            return columns[0]
        order = np.empty(sum(map(len, places)), np.int64)
        order[np.concatenate(places)] = np.arange(len(order))
        return _concatenate(name, columns)[order]


def _concatenate(name: str, columns: Sequence[Column]) -> Column:
    arrays = [column.values if isinstance(column, Ragged) else column for column in columns]
    shapes = sorted({array.shape[1:] for array in arrays})
    if len(shapes) > 1:
        raise UsageError(
            f"The values of {name} do not make one array: they are {list(shapes[0])} in one part and "
            f"{list(shapes[1])} in another. Take each part by itself."
        )
    lengths = [column.lengths for column in columns if isinstance(column, Ragged)]
    values = np.concatenate(arrays)
    return Ragged(values, offsets_of(np.concatenate(lengths))) if lengths else values
