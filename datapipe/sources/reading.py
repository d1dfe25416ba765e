"""Reading rows of any source as slabs: aligned, within the size limit, and without their bad records."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.schema import MAX_RECORD_BYTES, Field
from datapipe.sources.catalog import SOURCES, Catalog, SourceFile, Span
from datapipe.sources.file_reader import Reading, too_large
from datapipe.sources.slab import SkippedRecord, Slab, SlabNotes, first_axis
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.findings import count_in_each


def read_slabs(catalog: Catalog, span: Span, skip_bad_records: bool) -> Iterator[Slab]:
    number, start, stop = span
    file, schema = catalog.files[number], catalog.schema
    specs = [spec.in_split(file.split) for spec in catalog.specs]
    framing = Framing(schema)
    file.check_unchanged()
    for reading in SOURCES[file.format].read(file.path, specs, schema, start, stop):
        if len(reading.columns) == len(specs):
            for field in schema:
                _align(reading, field)
            sizes = framing.sizes(framing.lengths(reading.columns))
            for record in np.flatnonzero(sizes > MAX_RECORD_BYTES).tolist():
                reading.findings[specs[0].name].reject(record, too_large(int(sizes[record])))
        skipped = _bad_records(reading, specs, file, skip_bad_records)
        good = np.ones(reading.count, bool)
        good[[entry["row"] - reading.start for entry in skipped]] = False
        changes = Counter(
            {
                (name, what): int(counts[: reading.count][good].sum())
                for name, findings in reading.findings.items()
                for what, counts in findings.changes.items()
            }
        )
        rows = np.arange(reading.start, reading.start + reading.count)
        groups = dict(enumerate(reading.groups, reading.start))
        columns = {field.name: reading.columns.get(field.name, _blank(field)) for field in schema}
        listed = tuple(map(SkippedRecord.from_json, skipped))
        notes = SlabNotes(reading.start, groups, listed, +changes, frozenset(reading.linked))
        slab = Slab(schema, file.split, file.path, rows, number, columns, notes)
        yield slab.select(good) if skipped else slab
    file.check_unchanged()


def _blank(field: Field) -> np.ndarray | Ragged:
    """Stands in for one record that was too large to read."""
    nothing = np.zeros((), field.dtype)
    if field.variable:
        return Ragged(np.broadcast_to(nothing, (0, *field.unit_shape)), np.zeros(2, np.int64))
    return np.broadcast_to(nothing, (1, *field.unit_shape))


def _align(reading: Reading, field: Field) -> None:
    """Cuts a padded follower to its leader's length. One that has a length of its own must agree."""
    if not field.follows or not field.variable:
        return
    column, findings = reading.columns[field.name], reading.findings[field.name]
    leader = first_axis(reading.columns[field.follows])
    have, wanted = first_axis(column), -(-leader // field.bin)
    # A leader that was trimmed had as many positions as its follower has rows for.
    untrimmed = reading.findings[field.follows].untrimmed
    if untrimmed is not None:
        wrong = (have != -(-untrimmed // field.bin)) & (have != wanted)
    else:
        wrong = have != wanted if isinstance(column, Ragged) else have < wanted
    for record in np.flatnonzero(wrong).tolist():
        if record not in reading.findings[field.follows].bad:
            positions = (leader if untrimmed is None else untrimmed)[record]
            findings.reject(
                record,
                f"it has {have[record]:,} rows, not one for every {field.bin} of the {positions:,} positions "
                f"of {field.follows}. Correct bin, or leave out follows",
            )
    runs = column if isinstance(column, Ragged) else Ragged.of_matrix(column)
    if (have > wanted).any():
        edges = np.stack([runs.offsets[:-1] + np.minimum(have, wanted), runs.offsets[1:]], axis=1).reshape(-1)
        findings.changes["non-zero rows cut with the padding"] = count_in_each(
            runs.nonzero_positions(), edges
        )[::2]
        runs = runs.cut(np.minimum(have, wanted))
    reading.columns[field.name] = runs


def _bad_records(
    reading: Reading, specs: list[FieldSpec], file: SourceFile, skip: bool
) -> list[dict[str, Any]]:
    culprits = {record: spec for spec in reversed(specs) for record in reading.findings[spec.name].bad}
    entries = []
    for record, spec in sorted(culprits.items(), key=lambda item: item[0]):
        entry: dict[str, Any] = {"file": file.path, "split": file.split, "row": reading.start + record}
        where = f"{spec.place} row {entry['row']}"
        if reading.groups:
            entry["group"] = reading.groups[record]
            where += f" (group {entry['group']})"
        if reading.lines:
            entry["line"] = reading.lines[record]
            where = f"{spec.path} row {entry['row']} (the record at line {entry['line']})"
        reason = reading.findings[spec.name].bad[record]
        if not skip:
            named = "" if spec.name == spec.path else f"field {spec.name}, "
            raise DataError(f"{file.path}: {named}{where}: {reason}, or pass --skip-bad-records.")
        entries.append({**entry, "field": spec.name, "reason": reason.rpartition(". ")[0] or reason})
    return entries
