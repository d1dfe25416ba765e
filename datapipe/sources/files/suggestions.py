"""Choosing fields when the user names none, and reporting on a file. Each suggested command has been tried."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from datapipe._core.notices import counted, shell_command, some
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Schema
from datapipe.sources import paths, split_words
from datapipe.sources.fields import Mismatch
from datapipe.sources.file_reader import SERIES_FLAG, Choice, FileOptions, Item, Reading
from datapipe.sources.files.formats import READERS, format_of
from datapipe.sources.files.joining import Joined, SourceFile, check_names, join_files
from datapipe.sources.syntax import FieldSpec

_TRIED_FILES, _TRIED_RECORDS, _MOST_SCANNED_BYTES = 1000, 64, 256 << 20
_MOST_FIELDS = 100  # of a reading that is not the likeliest; nobody would paste more
_SHOWN_READINGS, _SHOWN_FIELDS, _SHOWN_LOSSES, _SHOWN_DATASETS = 3, 5, 4, 20
_MOST_NOTES = 20
_COMPARED_FILES = 4


@dataclass
class NamedInputs:
    """`patterns` are paths, URLs or globs, which may hold `{split}`. `splits` are those asked for, if any."""

    patterns: list[str]
    splits: list[str]
    _expanded: dict[tuple[str, ...], list[str]] = field(default_factory=dict)

    @property
    def has_splits_in_names(self) -> bool:
        return all("{split}" in pattern for pattern in self.patterns)

    @property
    def first_files(self) -> list[str]:
        return self.files_of((self.splits or ["train"])[0])

    def files_of(self, split: str) -> list[str]:
        filled = tuple(pattern.replace("{split}", split) for pattern in self.patterns)
        if filled not in self._expanded:
            self._expanded[filled] = paths.expand(filled)
        return self._expanded[filled]

    def _lists(self, specs: Sequence[FieldSpec]) -> tuple[list[str], list[str]]:
        """The splits that the first file lists and the usual ones among them, unless `{split}` tells them apart."""
        if self.has_splits_in_names or _have_splits(specs):
            return [], []
        path = self.first_files[0]
        return READERS[format_of(path)].listed_splits(path)

    def listed_splits(self, specs: Sequence[FieldSpec]) -> list[str]:
        """Those to keep if none is asked for. Lists of held-out records alone do not say what the rest is."""
        usual = self._lists(specs)[1]
        return [] if all(split.lower() in split_words.HELD_OUT for split in usual) else usual

    def are_marked(self, specs: Sequence[FieldSpec], splits: list[str]) -> bool:
        """Whether the files' own lists tell these splits apart. Raises if nothing does."""
        if not splits or self.has_splits_in_names or _have_splits(specs):
            return False
        if not set(self._lists(specs)[0]).isdisjoint(splits):
            return True
        if len(splits) > 1:
            raise UsageError(
                f"The splits {', '.join(splits)} would hold the same records. Write {{split}} in the fields' "
                "paths or in every input's name, or divide the records with --holdout."
            )
        return False


def _have_splits(specs: Sequence[FieldSpec]) -> bool:
    return any(spec.in_split("") != spec for spec in specs)


def choose_for_files(files: list[str], splits: list[str], options: FileOptions) -> Choice:
    """From the first file that has records. A few others must hold nothing more."""

    def suggest(path: str) -> Choice:
        return READERS[format_of(path)].suggest(path, splits, len(files) > 1, options)

    choices = (suggest(path) for path in files)
    first = next((choice for choice in choices if choice.readings or choice.doubt), None)
    if first is None:
        raise DataError(f"{files[0]} has no records: any datasets in it are empty. Name attributes with -f.")
    others = [] if first.doubt else files[files.index(first.path) + 1 :]
    for path in others[:: max(len(others) // _COMPARED_FILES, 1)]:
        other = suggest(path)
        if other.doubt:
            return other
        places = {spec.place for reading in other.readings for spec in reading.fields}
        extra = places - {spec.place for spec in first.readings[0].fields}
        if extra:
            raise DataError(f"{path} has {min(extra)}, which {first.path} lacks. Name the fields with -f.")
    return first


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
    datasets = [item for item in choice.items if not item.is_attribute]
    shown = sorted(datasets, key=lambda item: -item.size)[:_SHOWN_DATASETS]
    lines = ["It holds:"] if shown else []
    for item in sorted(shown, key=datasets.index):
        shape = ", ".join("*" if size is None else str(size) for size in item.shape)
        matches = f" ({counted(item.members, 'time')})" if item.members else ""
        lines.append(f"  /{item.path}: {item.type[:80]} [{shape}]{matches}")
    if len(datasets) > len(shown):
        lines.append(f"  and {len(datasets) - len(shown):,} more")
    return lines


def tried(reading: Reading, inputs: NamedInputs) -> Reading:
    """The reading with its result, and with the options that make its files agree. Raises if it fails."""
    splits = inputs.splits or reading.splits or inputs.listed_splits(reading.fields)
    if reading.result:
        return replace(reading, splits=splits)
    if not splits:
        check_names(inputs.first_files)
    options = FileOptions(
        marked_splits=inputs.are_marked(reading.fields, splits), are_steps=SERIES_FLAG in reading.options
    )
    every = [(path, split) for split in splits or ["train"] for path in inputs.files_of(split)]
    sample = [(path, split) for split in splits or ["train"] for path in _sample(inputs.files_of(split))]
    specs, joined = _joined(sample, reading.fields, options)
    for split in splits or ["train"]:
        filled = [file for file in joined.files if file.split == split and file.runs]
        for file in filled[:: max(len(filled) - 1, 1)]:  # the first and the last
            _read_first_records(file, joined, options)
    count = _count(joined.files, "step" if options.are_steps else "record", name_splits=bool(splits))
    if options.are_steps:
        count = f"{sum(len(file.blocks) or 1 for file in joined.files):,} series with {count}"
    result = f"{count} of {_fields(specs, joined.schema)}"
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
                raise DataError(f"{place}: {problem}.")
        return


def _count(files: list[SourceFile], noun: str, name_splits: bool) -> str:
    counts: Counter[str] = Counter()
    for file in files:
        counts[file.split] += sum(stop - start for start, stop in file.runs or [])
    if not name_splits:
        return counted(counts.total(), noun)
    *others, (last, count) = counts.items()
    return " and ".join([*(f"{n:,} {split}" for split, n in others), counted(count, f"{last} {noun}")])


def _fields(specs: list[FieldSpec], schema: Schema) -> str:
    shown = [f"{spec.name} {replace(schema[spec.name], follows=None).describe()}" for spec in specs]
    if len(shown) > _SHOWN_FIELDS + 1:
        shown[_SHOWN_FIELDS:] = [f"{len(shown) - _SHOWN_FIELDS:,} more fields"]
    return "; ".join(shown)


def inspect_source(pattern: str) -> dict[str, Any]:
    """Of a file, or the first that a glob matches.

    `ambiguous` says why `command` is doubtful, if it is. `readings` has it and the other plausible ones.
    """
    given, command = NamedInputs([pattern], []), paths.gen_command([pattern], "dataset")
    path = given.first_files[0]
    file_format = format_of(path)
    choice = READERS[file_format].suggest(path, [], len(given.first_files) > 1, FileOptions())
    readings, doubt = _tried(choice, given)
    if not readings:
        doubt = doubt or "it has no records"
    notes = [*choice.remarks[:_MOST_NOTES], *(readings[0].notes() if readings else ())]
    commands = [shell_command([*command, *reading.flags()]) for reading in readings]
    return {
        "path": path,
        "format": file_format,
        "entries": [_entry(item) for item in choice.items],
        "ambiguous": doubt,
        "notes": list(dict.fromkeys(notes)),
        "readings": [{"gives": reading.result, "command": line} for reading, line in zip(readings, commands)],
        "command": commands[0] if commands else shell_command([*command, "-f", "NAME=PATH"]),
    }


def _tried(choice: Choice, given: NamedInputs) -> tuple[list[Reading], str | None]:
    """The readings with what they give, and the doubt. An evident reading that fails is kept, with the cause."""
    if choice.doubt:
        return that_work(choice.readings, given), choice.doubt
    try:
        return [tried(reading, given) for reading in choice.readings], None
    except (DataError, UsageError) as error:
        return choice.readings, str(error).removeprefix(f"{choice.path}: ").rstrip(".")


def _entry(item: Item) -> dict[str, Any]:
    return {
        "path": item.path,
        "attribute": item.is_attribute,
        "type": item.type,
        "shape": list(item.shape),
        "members": item.members,
        "storage": item.storage,
    }
