"""From the records that a reader gives to a slab: aligned, within the size limit, and without the bad ones."""

import functools
from collections.abc import Sequence

import numpy as np

from datapipe._core.ragged import Column, Ragged
from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.sources.file_reader import FileLimits, RawRecords
from datapipe.sources.slab import SkippedRecord, Slab, SlabNotes, first_axis, rows_to_follow
from datapipe.sources.source import Input
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.findings import count_in_each

_framing_of = functools.lru_cache(maxsize=8)(Framing)  # making one costs as much as reading a small block


def make_slab(
    records: RawRecords,
    specs: Sequence[FieldSpec],
    schema: Schema,
    file: Input,
    file_number: int,
    skip_bad_records: bool,
) -> Slab:
    """A bad record raises DataError, or with `skip_bad_records` is listed in the slab's notes."""
    if len(records.columns) == len(specs):  # or else its one record was too large to read
        _add_true_shapes(records, specs)
        _let_lengths_vary(records, schema)
        for field in schema:
            _align(records, field)
        _check_sizes(records, schema)
    skipped = _bad_records(records, specs, file, skip_bad_records)
    good = np.ones(records.count, bool)
    good[[entry.row - records.start for entry in skipped]] = False
    rows = np.arange(records.start, records.start + records.count)
    notes = SlabNotes(
        first_row=records.start,
        groups=dict(enumerate(records.groups, records.start)),
        skipped=tuple(skipped),
        changes=_changes(records, good),
        linked=frozenset(records.linked),
    )
    columns = {
        field.name: records.columns[field.name] if field.name in records.columns else _blank(field)
        for field in schema
    }
    slab = Slab(schema, file.split, file.path, rows, file_number, columns, notes)
    return slab.select(good) if skipped else slab


def _blank(field: Field) -> Column:
    """Stands in for one record that was too large to read."""
    nothing = np.zeros((), field.dtype)
    if field.variable:
        return Ragged(np.broadcast_to(nothing, (0, *field.unit_shape)), np.zeros(2, np.int64))
    return np.broadcast_to(nothing, (1, *field.unit_shape))


def _add_true_shapes(records: RawRecords, specs: Sequence[FieldSpec]) -> None:
    for spec in specs:
        if spec.pad:
            sizes = records.findings[spec.name].unpadded
            if sizes is None:  # every record is empty or bad
                sizes = np.zeros((records.count, len(spec.pad)), np.int32)
            records.columns[spec.shape_field] = sizes[: records.count]


def _let_lengths_vary(records: RawRecords, schema: Schema) -> None:
    """The rows of one block or file have one length, and those of the next may have another."""
    for field in schema.variable_fields:
        column = records.columns[field.name]
        if isinstance(column, np.ndarray) and not field.follows:
            records.columns[field.name] = Ragged.of_matrix(column)


def _align(records: RawRecords, field: Field) -> None:
    """Cuts a padded follower to its leader's length. One that has a length of its own must agree."""
    if not field.follows or not field.variable:
        return
    column, findings = records.columns[field.name], records.findings[field.name]
    of_leader = records.findings[field.follows]
    positions = first_axis(records.columns[field.follows])
    have, wanted = first_axis(column), rows_to_follow(field, positions)
    if of_leader.untrimmed is not None:
        positions = of_leader.untrimmed[: records.count]
        wrong = (have != rows_to_follow(field, positions)) & (have != wanted)
    else:
        wrong = have != wanted if isinstance(column, Ragged) else have < wanted
    for record in np.flatnonzero(wrong).tolist():
        if record not in of_leader.bad:
            cropped = f", less {field.crop:,} at each end" if field.crop else ""
            findings.reject(
                record,
                f"it has {have[record]:,} rows, not one for every {field.bin} of the {positions[record]:,} "
                f"positions of {field.follows}{cropped}",
                "Correct bin or crop, or leave out follows",
            )
    runs = column if isinstance(column, Ragged) else Ragged.of_matrix(column)
    if (have > wanted).any():
        kept = np.minimum(have, wanted)
        tails = np.stack([runs.offsets[:-1] + kept, runs.offsets[1:]], axis=1).reshape(-1)
        lost = count_in_each(runs.nonzero_positions(), tails)[::2]
        findings.changes["non-zero rows cut with the padding"] = lost
        runs = runs.cut(kept)
    records.columns[field.name] = runs


def _check_sizes(records: RawRecords, schema: Schema) -> None:
    framing = _framing_of(schema)
    sizes = framing.sizes(framing.lengths(records.columns))
    for record in np.flatnonzero(sizes > MAX_RECORD_BYTES).tolist():
        records.findings[schema.names[0]].reject(record, *FileLimits().oversize(int(sizes[record])))


def _changes(records: RawRecords, good: np.ndarray) -> dict[tuple[str, str], int]:
    totals = {
        (name, what): int(counts[: records.count][good].sum())
        for name, findings in records.findings.items()
        for what, counts in findings.changes.items()
    }
    return {key: total for key, total in totals.items() if total}


def _bad_records(
    records: RawRecords, specs: Sequence[FieldSpec], file: Input, skip: bool
) -> list[SkippedRecord]:
    """Each with the first field that is at fault."""
    culprits = {record: spec for spec in reversed(specs) for record in records.findings[spec.name].bad}
    skipped = []
    for record in sorted(culprits):
        spec = culprits[record]
        problem = records.findings[spec.name].bad[record]
        if not skip:
            other_way = ", or pass --skip-bad-records" if problem.is_rare else ""
            place = _place(records, spec, record)
            raise DataError(f"{file.path}: {place}: {problem.reason}. {problem.remedy}{other_way}.")
        group = records.block[0] if records.block else records.groups[record] if records.groups else None
        line = records.lines[record] if records.lines else None
        row = records.start + record
        skipped.append(SkippedRecord(file.path, file.split, row, spec.name, problem.reason, group, line))
    return skipped


def _place(records: RawRecords, spec: FieldSpec, record: int) -> str:
    row = records.start + record
    if records.lines:
        place = f"{spec.path} row {row} (the record at line {records.lines[record]})"
    elif records.block:
        place = f"{spec.place} row {row} (row {records.block[1] + record} of {records.block[0]})"
    elif records.groups:
        place = f"{spec.place} row {row} (group {records.groups[record]})"
    else:
        place = f"{spec.place} row {row}"
    return place if spec.name == spec.path else f"field {spec.name}, {place}"
