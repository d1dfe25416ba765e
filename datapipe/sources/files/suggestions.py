"""Trying readings on the inputs, so that the commands which are suggested work and give what is said."""

import contextlib
from collections import Counter
from dataclasses import replace

from datapipe._core.notices import shell_command
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Schema
from datapipe.sources.autodetect.choice import Choice, Reading
from datapipe.sources.file_reader import FileOptions
from datapipe.sources.files.joining import Joined, join_files
from datapipe.sources.files.named_inputs import NamedInputs
from datapipe.sources.files.own_splits import check_names
from datapipe.sources.files.source_file import READERS, SourceFile
from datapipe.sources.hdf5.types import name_of_type
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.common_field import Mismatch
from datapipe.sources.wording import counted, some

_TRIED_FILES, _TRIED_RECORDS, _MOST_SCANNED_BYTES = 1000, 64, 256 << 20
_MOST_FIELDS = 100  # of a reading that is not the likeliest; nobody would paste more
_SHOWN_READINGS, _SHOWN_FIELDS, _SHOWN_LOSSES, _SHOWN_DATASETS = 3, 5, 4, 20


def that_work(readings: list[Reading], inputs: NamedInputs) -> list[Reading]:
    """The first few that work and give different records."""
    working: dict[object, Reading] = {}
    for reading in readings:
        if not working or (len(working) < _SHOWN_READINGS and len(reading.fields) <= _MOST_FIELDS):
            with contextlib.suppress(DataError, UsageError):
                found = tried(reading, inputs)
                working.setdefault((found.result, *(spec.axis for spec in found.fields)), found)
    return list(working.values())


def offers(readings: list[Reading], command: list[str]) -> list[str]:
    """Lines that give each reading with its command."""
    lines = []
    for reading in readings:
        cutters = {spec.cut_by for spec in reading.fields}
        lost = [name for name in reversed(reading.left_out) if name not in cutters]  # metadata last
        without = f" (without {some(lost, _SHOWN_LOSSES)})" if lost else ""
        lines.append(f"To read it as {reading.result}{without}:")
        lines.append(f"  {shell_command([*command, *reading.flags()])}")
    return lines


def tree(choice: Choice) -> list[str]:
    """Lines that show a file's datasets. Of many, they are the largest."""
    datasets = [entry for entry in choice.entries if not entry.attribute]
    shown = sorted(datasets, key=lambda entry: -entry.size)[:_SHOWN_DATASETS]
    lines = ["It holds:"] if shown else []
    for entry in sorted(shown, key=datasets.index):
        shape = ", ".join("*" if size is None else str(size) for size in entry.shape)
        matches = f" ({counted(entry.members, 'time')})" if entry.members else ""
        lines.append(f"  /{entry.pattern}: {name_of_type(entry.dtype)[:80]} [{shape}]{matches}")
    return lines + [f"  and {len(datasets) - len(shown):,} more"] * (len(datasets) > len(shown))


def tried(reading: Reading, inputs: NamedInputs) -> Reading:
    """The reading with its result, and with the options that make its files agree. Raises if it fails."""
    splits = inputs.splits or reading.splits or inputs.listed_splits(reading.fields)
    if reading.result:
        return replace(reading, splits=splits)
    if not splits:
        check_names(inputs.first_files)
    options = FileOptions(marked_splits=inputs.are_marked(reading.fields, splits))
    every = [(path, split) for split in splits or ["train"] for path in inputs.files_of(split)]
    sample = [(path, split) for split in splits or ["train"] for path in _sample(inputs.files_of(split))]
    specs, joined = _joined(sample, reading.fields, options)
    for split in splits or ["train"]:
        filled = [file for file in joined.files if file.split == split and file.runs]
        for file in filled[:: max(len(filled) - 1, 1)]:  # the first and the last
            _read_first_records(file, joined, options)
    result = f"{_count(joined.files, name_splits=bool(splits))} of {_fields(specs, joined.schema)}"
    if len(sample) < len(every):
        result += f", from a sample of {len(sample):,} of the {len(every):,} files"
    dropped = {spec.path for spec in reading.fields} - {spec.path for spec in specs}
    left_out = reading.left_out | dict.fromkeys(sorted(dropped), "its units differ between the files")
    return replace(reading, fields=specs, splits=splits, result=result, left_out=left_out)


def _sample(files: list[str]) -> list[str]:
    return files[:: -(-len(files) // _TRIED_FILES)]


def _joined(
    named: list[tuple[str, str]], specs: list[FieldSpec], options: FileOptions
) -> tuple[list[FieldSpec], Joined]:
    while True:
        try:
            return specs, join_files(named, specs, options)
        except Mismatch as error:
            mended = error.mend(specs)
            if mended == specs or not mended:
                raise
            specs = mended


def _read_first_records(file: SourceFile, joined: Joined, options: FileOptions) -> None:
    may_be_spread = any(spec.whole or (spec.axis and not spec.wildcards) for spec in joined.specs)
    if may_be_spread and file.size > _MOST_SCANNED_BYTES:
        return  # one record may need the whole file
    rows = [range(start, stop)[:_TRIED_RECORDS] for start, stop in (file.runs or [])[:1]]
    own = [spec.in_split(file.split) for spec in joined.specs]
    for records in READERS[file.format].read(file.path, own, joined.schema, rows, options):
        for name, findings in records.findings.items():
            if findings.bad:
                row, problem = min(findings.bad.items())
                place = f"{file.path}: field {name}, row {records.start + row}"
                raise DataError(f"{place}: {problem.reason}. {problem.remedy}.")
        return


def _count(files: list[SourceFile], name_splits: bool) -> str:
    counts: Counter[str] = Counter()
    for file in files:
        counts[file.split] += sum(stop - start for start, stop in file.runs or [])
    if not name_splits:
        return counted(counts.total(), "record")
    *others, (last, count) = counts.items()
    return " and ".join([*(f"{n:,} {split}" for split, n in others), counted(count, f"{last} record")])


def _fields(specs: list[FieldSpec], schema: Schema) -> str:
    shown = [f"{spec.name} {replace(schema[spec.name], follows=None).describe()}" for spec in specs]
    if len(shown) > _SHOWN_FIELDS + 1:
        shown[_SHOWN_FIELDS:] = [f"{len(shown) - _SHOWN_FIELDS:,} more fields"]
    return "; ".join(shown)
