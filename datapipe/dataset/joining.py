"""`Records.join`: which records belong together, what shows that they do not, and the fields of the result."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from datapipe._core.notices import some
from datapipe._core.ragged import Column, Ragged, group_by
from datapipe.dataset.joined import Columns, Joined, Recut
from datapipe.dataset.part import Part
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.steps import Steps
from datapipe.dataset.windows import Windows, windows_in
from datapipe.errors import UsageError
from datapipe.format.genomes import genome_settings, lookalike_strands
from datapipe.format.schema import DTYPES, Field, Schema
from datapipe.format.series import Layout

_COMPARED_BYTES = 64 << 20
_COMPARED_SOURCES = 64


def joined(left: RecordSet, right: RecordSet) -> RecordSet:
    """Each record of `left`, with its id and weight, and the fields of the one at the same index of `right`."""
    if right.weights is not None and (
        left.weights is None or not np.array_equal(left.weights.times, right.weights.times)
    ):
        raise UsageError("The records to join have weights of their own. Join first, and weigh the result.")
    if any(part.holds_pieces for part in (*left.parts, *right.parts)):
        _check_are_whole_series(left, right)
        return replace(left, parts=tuple(map(_joined_series, left.parts, right.parts)))
    if len(left) != len(right):
        raise UsageError(
            f"There are {len(left):,} records in {_place(left)}, and {len(right):,} in {_place(right)}. A join needs "
            "one for each record, in the same order. Select the same records of both, or convert both with the same "
            "splits. Of series, join the datasets, and take the windows of that."
        )
    if left.rows is None and right.rows is None and np.array_equal(left.part_sizes, right.part_sizes):
        return replace(left, parts=tuple(map(_joined_parts, left.parts, right.parts)))
    # Each pair of parts that share records becomes a part.
    (our_parts, our_ids), (their_parts, their_ids) = left.locate(), right.locate()
    pairs, pair_of_record = np.unique(our_parts * len(right.parts) + their_parts, return_inverse=True)
    parts: list[Part] = []
    rows = np.empty(len(left), np.int64)
    for places in group_by(pair_of_record, len(pairs)):
        ours, theirs = left.parts[our_parts[places[0]]], right.parts[their_parts[places[0]]]
        rows[places] = our_ids[places] + sum(map(len, parts))
        parts.append(_joined_parts(ours, theirs, our_ids[places], their_ids[places]))
    ids = left.dataset_ids and tuple(left.dataset_ids[number] for number in pairs // len(right.parts))
    return RecordSet(tuple(parts), rows, left.weights, ids)


def joined_with_arrays(records: RecordSet, arrays: Mapping[str, Any]) -> RecordSet:
    """`record_id` and, in a mixture, `dataset_id` are compared like a common field."""
    if any(part.holds_pieces for part in records.parts):
        raise UsageError(
            f"{_place(records)} holds series. Take its windows, and join arrays with a value for each; or store "
            "values for each step with datapipe.write(..., series=True) and the same splits, and join that."
        )
    fields, columns = {}, {}
    for name, values in arrays.items():
        fields[name], columns[name] = _as_column(name, values)
        if len(columns[name]) != len(records):
            raise UsageError(
                f"{name} has {len(columns[name]):,} values, and there are {len(records):,} records. Give one for "
                "each record of the view that it is joined to, in its order."
            )
    for name in ("record_id", "dataset_id"):
        if name in columns and name not in records.schema and (name == "record_id" or records.dataset_ids):
            parts, ids = records.locate()
            own = ids if name == "record_id" else np.array(records.dataset_ids)[parts]
            place = _first_difference(
                fields.pop(name), columns.pop(name), Field(name, "array", "int64", ()), own
            )
            if place is not None:
                raise UsageError(
                    f"The given {name} differs from that of the records, first at index {place}. Give the values of "
                    "these very records, in their order."
                )
    if not columns:
        raise UsageError('join needs a field to add, as in records.join({"score": scores}).')
    return joined(records, RecordSet((Columns(list(fields.values()), columns, records.used_parts[0]),)))


def _place(records: RecordSet) -> str:
    return " and ".join(map(str, records.used_parts))


def _as_column(name: str, values: Any) -> tuple[Field, Column]:
    """A copy, since a view must not change. A list of arrays of different lengths has a variable length."""
    if np.ma.is_masked(values):
        raise UsageError(
            f"{name} has masked values. Put a number in their place, with {name}.filled(number)."
        )
    is_list = isinstance(values, list | tuple)
    if not is_list:
        values = np.asarray(values)
        if not values.ndim:
            raise UsageError(f"{name} is a single value. Give an array or a list with one for each record.")
    if not is_list and values.dtype.kind not in "OSUT":
        return _as_numbers(name, values, values.shape[1:])
    if all(isinstance(value, str | bytes) for value in values):
        texts = [v.encode(errors="surrogateescape") if isinstance(v, str) else v for v in values]
        return Field(name, "text", "uint8", (None,)), Ragged.of_bytes(texts)
    try:
        rows = [np.asarray(value) for value in values]
        if len({row.shape for row in rows}) == 1:
            return _as_numbers(name, np.stack(rows), rows[0].shape)
        filled = [row for row in rows if len(row)]  # an empty list has no dtype and no inner axes
        field, flat = _as_numbers(name, np.concatenate(filled), (None, *filled[0].shape[1:]))
    except (ValueError, TypeError) as error:
        if isinstance(error, UsageError):
            raise
        raise UsageError(
            f"The values of {name} differ in more than their length. Give each record the same axes, of which only "
            "the first may vary."
        ) from None
    return field, Ragged(flat, np.cumsum([0, *map(len, rows)]))


def _as_numbers(name: str, values: np.ndarray, shape: tuple[int | None, ...]) -> tuple[Field, np.ndarray]:
    values = values.astype(values.dtype.newbyteorder("="), order="C")
    if values.dtype.kind in "mM":
        return Field(name, "array", "int64", shape, time_dtype=values.dtype.name), values.view(np.int64)
    if values.dtype.name not in DTYPES:
        raise UsageError(
            f"{name} holds values of type {values.dtype}, such as None or a mix of text and numbers. Give only "
            "numbers, only arrays of numbers, or only text."
        )
    return Field(name, "array", values.dtype.name, shape), values


def _joined_parts(
    left: Part, right: Part, ids: np.ndarray | None = None, right_ids: np.ndarray | None = None
) -> Part:
    """Record `ids[i]` of `left` is `right_ids[i]` of `right`. Without them, all records have the same ids in both."""
    margins = [windows.shape.margin for windows in map(windows_in, (left, right)) if windows]
    if len(set(margins)) > 1:
        raise UsageError(
            f"The margin is {margins[0]:,} in {left}, and {margins[1]:,} in {right}, so Jitter would move them apart. "
            "Cut both with the same margin."
        )
    mapping = None
    if (
        ids is not None
        and right_ids is not None
        and not (len(left) == len(right) and np.array_equal(ids, right_ids))
    ):
        mapping = np.full(len(left), right_ids[0], np.uint32)
        mapping[ids] = right_ids
    if (
        mapping is None
        and isinstance(left, Windows)
        and isinstance(right, Windows)
        and _lie_alike(left, right)
    ):
        # The series are compared and joined once, and not again for each window that overlaps.
        both = _joined_series(left.steps.records.parts[0], right.steps.records.parts[0])
        return Windows(Steps.of_series(both), left.shape, left.sites, left.note)
    ids = np.arange(len(left)) if ids is None else ids
    right_ids = ids if right_ids is None else right_ids
    if mapping is None:
        _check_sources(left, right, ids)
    fields, common = _fields_of_both(left, right)
    for name in common:
        place = _first_differing_record(left, right, name, ids, right_ids)
        if place is not None:
            raise UsageError(
                f"{name} differs between record {ids[place]} of {left} and record {right_ids[place]} of {right}, so "
                "the two do not belong together. Join records in the same order, or give a new field a name of its own."
            )
    return Joined(
        left, right, Schema.of(fields, left.schema.length_field or _new_length(left, right)), mapping
    )


def _new_length(left: Part, right: Part) -> str | None:
    return None if right.schema.length_field in left.schema else right.schema.length_field


def _lie_alike(left: Windows, right: Windows) -> bool:
    """Whether they are what the same call of `windows` would give on the join of their series."""
    sets = [left.steps.records, right.steps.records]
    are_whole = all(s.rows is None and len(s.parts) == 1 and s.parts[0].holds_pieces for s in sets)
    crop_alike = not left.shape.crop or sets[0].schema.length_field == sets[1].schema.length_field
    return (
        are_whole
        and crop_alike
        and (left.shape, left.sites.fingerprint) == (right.shape, right.sites.fingerprint)
    )


def _check_sources(left: Part, right: Part, ids: np.ndarray) -> None:
    """Two conversions of one input may have divided it differently, and need have no field in common to show that."""
    if left.is_view or right.is_view:
        return
    ours, theirs = left.manifest.parts[0], right.manifest.parts[0]
    are_drawn = ours.made.holdout and theirs.made.holdout and ours.sources.records == theirs.sources.records
    are_of_files = ours.made.source and theirs.made.source
    for record_id in ids[:: max(len(ids) // _COMPARED_SOURCES, 1)].tolist():
        one, other = left.source(record_id), right.source(record_id)
        if (are_drawn or (are_of_files and one["file"] == other["file"])) and one["row"] != other["row"]:
            raise UsageError(
                f"Record {record_id} of {left} is row {one['row']} of its source, and that of {right} is row "
                f"{other['row']}, so the two do not belong together. Convert both with the same splits and seed."
            )


def _fields_of_both(left: Part, right: Part) -> tuple[list[Field], list[str]]:
    """The fields of the join, and the names of those that must be equal, smallest first."""
    fields = {field.name: field for field in left.schema}
    common = []
    for field in right.schema:
        ours = fields.get(field.name)
        if ours is None:
            fields[field.name] = field
        elif _has_tracks(left, ours) and _has_tracks(right, field) and ours.tracks != field.tracks:
            fields[field.name] = _with_tracks_of_both(left, right, ours, field)
        else:
            common.append(ours)
    common.sort(key=lambda field: (field.variable and field.kind != "text", field.unit_bytes))
    return list(fields.values()), [field.name for field in common]


def _has_tracks(part: Part, field: Field) -> bool:
    return bool(field.tracks and field.follows and part.schema[field.follows].kind == "dna")


def _with_tracks_of_both(left: Part, right: Part, ours: Field, theirs: Field) -> Field:
    name, tracks = ours.name, (*(ours.tracks or ()), *(theirs.tracks or ()))
    if len({(f.shape[:-1], f.follows, f.bin, f.crop, f.margin) for f in (ours, theirs)}) > 1:
        raise UsageError(
            f"{name} is {ours.describe()} in {left}, but {theirs.describe()} in {right}, so their tracks cannot be "
            "joined. Make both with the same bin, length, crop and margin."
        )
    if twice := [track for track in ours.tracks or () if track in (theirs.tracks or ())]:
        raise UsageError(
            f"Both {left} and {right} have the tracks {some(twice)} in {name}. Convert only the new tracks, and give "
            "each an identifier of its own."
        )
    pairs = None
    if ours.strand_pairs and theirs.strand_pairs and not _may_be_two_strands(ours, theirs):
        pairs = (*ours.strand_pairs, *(len(ours.strand_pairs) + pair for pair in theirs.strand_pairs))
    return replace(
        ours,
        dtype=np.result_type(ours.dtype, theirs.dtype).name,
        shape=(*ours.shape[:-1], len(tracks)),
        tracks=tracks,
        strand_pairs=pairs,
        scaling=ours.scaling and theirs.scaling and ours.scaling + theirs.scaling,
    )


def _may_be_two_strands(ours: Field, theirs: Field) -> bool:
    """Tracks that were converted apart count as unstranded, also if one has each strand. Their pairs are in doubt."""
    sides = [
        [
            track
            for place, track in enumerate(field.tracks or ())
            if (field.strand_pairs or ())[place] == place
        ]
        for field in (ours, theirs)
    ]
    while pair := lookalike_strands(sides[0] + sides[1]):
        if (pair[0] in sides[0]) != (pair[1] in sides[0]):
            return True
        sides = [[track for track in side if track not in pair] for side in sides]
    return False


def _first_differing_record(
    left: Part, right: Part, name: str, ids: np.ndarray, right_ids: np.ndarray
) -> int | None:
    """Its place in `ids`."""
    ours, theirs = left.schema[name], right.schema[name]
    size = max(
        part.record_bytes if f.variable else f.unit_bytes for part, f in ((left, ours), (right, theirs))
    )
    step = max(_COMPARED_BYTES // size, 1)
    for start in range(0, len(ids), step):
        chosen = slice(start, start + step)
        columns = left.column(ids[chosen], name), right.column(right_ids[chosen], name)
        place = _first_difference(ours, columns[0], theirs, columns[1])
        if place is not None:
            return start + place
    return None


def _first_difference(field: Field, column: Column, other_field: Field, other: Column) -> int | None:
    """The first record whose values differ, whatever their dtypes. NaN equals NaN."""
    ours, theirs = (
        c if isinstance(c, Ragged) else Ragged.of_matrix(c.reshape(len(c), -1, *c.shape[2:]))
        for c in (column, other)
    )
    meanings = {(f.kind == "text", f.time_dtype is None) for f in (field, other_field)}
    if len(meanings) > 1 or ours.values.shape[1:] != theirs.values.shape[1:]:
        return 0
    if len(unequal := np.flatnonzero(ours.lengths != theirs.lengths)):
        return int(unequal[0])
    first, second = (
        c.values.view(f.time_dtype or f.dtype) for c, f in ((ours, field), (theirs, other_field))
    )
    differs = (first != second) & ((first == first) | (second == second))
    if not differs.any():
        return None
    return int(ours.offsets.searchsorted(np.argwhere(differs)[0, 0], side="right")) - 1


def _check_are_whole_series(left: RecordSet, right: RecordSet) -> None:
    if not all(part.holds_pieces for part in (*left.parts, *right.parts)):
        raise UsageError(
            f"Of {_place(left)} and {_place(right)}, only some hold series. Take the windows of those first, and "
            "join records of the same count."
        )
    if left.rows is not None or right.rows is not None or len(left.parts) != len(right.parts):
        raise UsageError(
            "Series are joined split by split. Open the same splits of both datasets, join them, and select afterwards."
        )


def _joined_series(left: Part, right: Part) -> Part:
    """They are joined step by step, however each is cut into pieces."""
    ours, theirs = left.series, right.series
    assert ours is not None and theirs is not None
    if reason := _why_series_differ(left, right, ours, theirs):
        raise UsageError(f"{left} and {right} do not belong together: {reason}.")
    pieces = ours.pieces(left.name)
    if ours.piece != theirs.piece:
        right = Recut(right, pieces)
    leader = left.schema.length_field
    fields, common = _fields_of_both(left, right)
    fields = [field if field.name == leader else replace(field, follows=leader) for field in fields]
    if ours.is_genome and _landmarks(left) == _landmarks(right):
        common.remove(str(leader))  # its checksums are equal, so gigabytes need not be read
    ids = np.arange(len(left))
    for name in common:
        place = _first_differing_record(left, right, name, ids, ids)
        if place is not None:
            series, start, end, _ = pieces[place].tolist()
            raise UsageError(
                f"{name} differs between {left} and {right}, first in {ours.names[series]} from {start:,} to {end:,}, "
                "so the two do not belong together. Convert both from the same series, or give a new field a name of "
                "its own."
            )
    return Joined(left, right, Schema(tuple(fields), leader))


def _landmarks(part: Part) -> object:
    return genome_settings(part.manifest)[0]["landmarks"]


def _why_series_differ(left: Part, right: Part, ours: Layout, theirs: Layout) -> str | None:
    """With the remedy. Series of different files have different names, which then show nothing."""
    if ours.is_genome != theirs.is_genome:
        return "only one of them is a genome. Convert further tracks with datapipe genome"
    remedy = "Convert both from the same " + ("genome" if ours.is_genome else "series, in the same order")
    if len(ours.names) != len(theirs.names):
        return f"the first has {len(ours.names):,} series, and the second {len(theirs.names):,}. {remedy}"
    our_names = set(ours.names)
    for name, length, their_name, their_length in zip(ours.names, ours.lengths, theirs.names, theirs.lengths):
        if name != their_name and (ours.is_genome or their_name in our_names):
            return f"the first has {name} where the second has {their_name}. {remedy}"
        if length != their_length:
            return f"{name} has {length:,} steps in the first, and {their_length:,} in the second. {remedy}"
    if ours.bin != theirs.bin:
        return f"the first has bins of {ours.bin:,}, and the second of {theirs.bin:,}. Convert both with the same bin"
    stretches = [
        layout.stretches_of(part.name)[["series", "start", "end"]]
        for part, layout in ((left, ours), (right, theirs))
    ]
    if stretches[0].tolist() != stretches[1].tolist():
        return (
            "the splits hold different steps. Open the same split of both, and convert both with the same --holdout, "
            "--assign or --folds, and --seed"
        )
    return None
