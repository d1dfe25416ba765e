"""Opening every input before a job starts. All must mean the same, and keep the splits that they have."""

import dataclasses
import itertools
import posixpath
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import NamedTuple

from datapipe._core.notices import say
from datapipe._core.processes import ProcessPool, core_count
from datapipe._core.typed_json import NOT_STORED
from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.manifest import MAX_RECORDS
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.sources import split_words
from datapipe.sources.fields import Mismatch, common_field
from datapipe.sources.file_reader import PACKING, UNITS, FileInfo, FileOptions, Legend
from datapipe.sources.files.formats import READERS, format_of
from datapipe.sources.hdf5.marked_splits import Runs
from datapipe.sources.paths import does_not_exist
from datapipe.sources.slab import too_large
from datapipe.sources.source import Input, Stamp, stamp_of
from datapipe.sources.syntax import FieldSpec, field_flags
from datapipe.storage import Stat, is_remote, store_for
from datapipe.storage.streams import opening_as

_BATCH_FILES = 16
# h5py lets one thread of a process in at a time, even while it waits for a store. So many files take
# processes: one for so many files, which repays its start.
_REMOTE_FILES_PER_PROCESS, _LOCAL_FILES_PER_PROCESS = 64, 256
_LEAST_REMOTE_PROCESSES = 6
_PROGRESS_SECONDS = 3.0
_MOST_SHOWN = 8
_MOST_BYTES = 1 << 50
_MOST_NOTICES = 30


@dataclass(frozen=True)
class SourceFile(Input):
    """One file as one split reads it.

    Attributes:
        format: its key in `READERS`.
        runs: the rows to read, as `(start, stop)`, or None if it can be read only from start to end.
        chunk_rows: tasks should start at multiples of this.
        least_rows: shorter tasks would decompress the same chunks again and again.
        stamps: of every file that holds its data.
        blocks: as in `FileInfo`, but kept only for series.
    """

    format: str
    runs: list[tuple[int, int]] | None
    chunk_rows: int
    least_rows: int
    stamps: dict[str, Stamp]
    blocks: Sequence[tuple[str, str, int]] = dataclasses.field(default=(), metadata=NOT_STORED)

    @property
    def stat(self) -> Stat:
        size, version = self.stamps[self.path]
        return Stat(int(size), str(version))


@dataclass(frozen=True)
class DescribedFile:
    file: SourceFile
    info: FileInfo


def _describe_files(
    inputs: Sequence[tuple[str, str]],
    specs: Sequence[FieldSpec],
    options: FileOptions,
) -> Iterator[DescribedFile]:
    """Each `(path, split)`, in order. If it takes long, it says now and then how far it is."""
    done, last_said = 0, time.monotonic()
    for batch in _batches(inputs, specs, options):
        yield from batch
        done += len(batch)
        if done < len(inputs) and time.monotonic() - last_said > _PROGRESS_SECONDS:
            say(f"Checked {done:,} of {len(inputs):,} files.")
            last_said = time.monotonic()


def _batches(
    inputs: Sequence[tuple[str, str]], specs: Sequence[FieldSpec], options: FileOptions
) -> Iterator[list[DescribedFile]]:
    batches = [inputs[start : start + _BATCH_FILES] for start in range(0, len(inputs), _BATCH_FILES)]
    if is_remote(inputs[0][0]):
        processes = min(len(inputs) // _REMOTE_FILES_PER_PROCESS, max(core_count(), _LEAST_REMOTE_PROCESSES))
    else:
        processes = min(len(inputs) // _LOCAL_FILES_PER_PROCESS, core_count())
    if processes < 2:
        for batch in batches:
            yield _describe_batch(batch, specs, options)
        return
    with ProcessPool(processes) as pool:
        waiting: list[Future[list[DescribedFile]]] = []
        for batch in batches:
            waiting.append(pool.submit(_describe_batch, batch, specs, options))
            if len(waiting) > 4 * processes:  # results are held only until they are compared
                yield waiting.pop(0).result()
        for future in waiting:
            yield future.result()


def _describe_batch(
    inputs: Sequence[tuple[str, str]], specs: Sequence[FieldSpec], options: FileOptions
) -> list[DescribedFile]:
    return store_for(inputs[0][0]).map(lambda named: describe_file(*named, specs, options), inputs)


def describe_file(path: str, split: str, specs: Sequence[FieldSpec], options: FileOptions) -> DescribedFile:
    stat = store_for(path).stat(path)
    if stat is None:
        raise does_not_exist(path)
    with opening_as(path, stat):
        file_format = format_of(path)
        info = READERS[file_format].describe(path, [spec.in_split(split) for spec in specs], options)
    stamps: dict[str, Stamp] = {path: [stat.size, stat.version]}
    stamps |= {other: stamp_of(other) for other in sorted(info.linked)}
    count, size, runs = info.count, info.size, None
    if count is not None:
        runs = [(0, count)] if count else []
    if count and options.marked_splits:
        runs = info.marked_runs.get(split)
        if runs is None:
            raise DataError(
                f"{path} lists no split {split} that has these fields. It lists "
                f"{', '.join(info.marked_runs) or 'none'}. Choose from those with --split, or take every "
                "record with --split all."
            )
        if runs and runs[-1][1] > count:
            raise DataError(
                f"{path} lists rows up to {runs[-1][1]:,} for {split}, and has {count:,}. Mend the file."
            )
        size = size * sum(stop - start for start, stop in runs) // count
        count = None  # a count would say that its rows are numbered from 0, without gaps
    file = SourceFile(path, split, count, size, file_format, runs, info.chunk_rows, info.least_rows, stamps)
    return DescribedFile(replace(file, blocks=info.blocks) if options.are_steps else file, info)


def check_names(paths: Sequence[str]) -> None:
    """For inputs that go to `train` only because no split was named."""
    home = posixpath.dirname(posixpath.commonprefix(list(paths)))
    pair = split_words.parted([path.removeprefix(home).lstrip("/") for path in paths])
    if pair:
        raise DataError(
            f"{pair[0]} and {pair[1]} seem to be of different splits, and both would go to train. To keep them "
            "apart, write {split} in the inputs' names and give each --split. To join them, give --split train."
        )


class OwnSplits:
    """Checks each file against the splits that it lists or names.

    Args:
        are_marked: whether each split has only the records that the files list for it.
        are_named: whether the splits were asked for or found, and are not `train` for want of any.
    """

    def __init__(self, are_marked: bool, are_named: bool) -> None:
        self._are_marked, self._are_named = are_marked, are_named
        self._taken: dict[str, dict[str, Runs]] = defaultdict(dict)
        self._counts: dict[str, int] = {}

    def add(self, described: DescribedFile) -> None:
        file, info = described.file, described.info
        if self._are_marked:
            self._taken[file.path][file.split], self._counts[file.path] = file.runs or [], info.count or 0
            return
        held_out = [split for split in info.marked_runs if split.lower() in split_words.HELD_OUT]
        if held_out and file.split.lower() in split_words.TRAINING:
            flags = " ".join(f"--split {split}" for split in list(info.marked_runs)[:_MOST_SHOWN])
            raise DataError(
                f"{file.path} lists records for {held_out[0]}, which would go to {file.split}. Convert it apart "
                f"from files that list none, and choose from: {flags}. Or take every record with --split all."
            )
        if info.parted_groups and not self._are_named:
            first, second = info.parted_groups
            raise DataError(
                f"{file.path}: /{first} and /{second} seem to be of different splits, and both would go to train. "
                "To keep them apart, write {split} in the fields' paths and give each --split. To join them, "
                "give --split train."
            )

    def finish(self) -> Iterator[str]:
        """Raises if a file lists a record both for training and as held out, and gives the notices."""
        for path, runs_of in self._taken.items():
            for ours, theirs in itertools.permutations(runs_of, 2):
                both = runs_of[ours] + runs_of[theirs]
                shared = sum(stop - start for start, stop in both) - _covered(both)
                if shared and split_words.parted([ours, theirs]):
                    raise DataError(
                        f"{path} lists {shared:,} of its records for both {ours} and {theirs}. Mend the lists, or "
                        "name only one of the two with --split."
                    )
            left = self._counts[path] - _covered([run for runs in runs_of.values() for run in runs])
            notice = f"Each split has the records that {path} lists for it."
            yield f"{notice} {left:,} are in none of these, and are left out." if left else notice


def _covered(runs: Runs) -> int:
    """How many rows lie in any of these runs."""
    count, reached = 0, 0
    for start, stop in sorted(runs):
        count += max(stop - max(start, reached), 0)
        reached = max(reached, stop)
    return count


class Joined(NamedTuple):
    """`specs` have `physical` where the files call for it. `legends` are brief, one for each field and topic."""

    specs: list[FieldSpec]
    schema: Schema
    files: list[SourceFile]
    legends: list[Legend]
    notices: list[str]


class _LegendCheck:
    """Compares what each file's numbers stand for with the dataset's legends, or the first file that said."""

    def __init__(self, specs: Sequence[FieldSpec], of_dataset: Sequence[Legend]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._of_dataset = {(legend.field, legend.topic): legend for legend in of_dataset}
        self._first: dict[tuple[str, str], tuple[str, Legend]] = {}

    @property
    def legends(self) -> list[Legend]:
        return [legend.brief() for _, legend in self._first.values()]

    def add(self, path: str, info: FileInfo) -> None:
        for dataset, legend in info.legends:
            key, place, spec = (legend.field, legend.topic), f"{path} {dataset}", self._specs[legend.field]
            if legend.topic == UNITS and spec.raw:
                continue  # one unit has many spellings, so the user can vouch for them
            first_place, first = self._first.setdefault(key, (place, legend))
            if legend.entries != first.entries:
                mended = {PACKING: [replace(spec, raw=False, physical=True, as_typed=None)], UNITS: []}
                message = f"{_difference(first_place, first, place, legend)} {legend.remedy}."
                raise Mismatch(message, spec.name, mended.get(legend.topic, [spec]))
            stored = self._of_dataset.get(key)
            if first is legend and stored and stored.entries != legend.brief().entries:
                remedy = legend.remedy
                if legend.topic == PACKING and stored.entries:
                    raw = field_flags(replace(spec, raw=True, physical=False).render())
                    remedy = (
                        "The dataset holds the numbers as they were stored. Convert all inputs anew, or, if the "
                        f"new files have the same attributes, give all fields with -f and this one as {raw}"
                    )
                raise DataError(f"{_difference('the dataset', stored, place, legend.brief())} {remedy}.")


def _difference(first_place: str, first: Legend, place: str, legend: Legend) -> str:
    pairs = enumerate(itertools.zip_longest(first.entries, legend.entries, fillvalue="nothing"))
    number, (ours, theirs) = next((n, pair) for n, pair in pairs if pair[0] != pair[1])
    position = f"At position {number:,}, the" if len(first.entries) > 1 else "The"
    return (
        f"The values of {legend.field} mean different things in {first_place} and {place}: their "
        f"{legend.topic} differ. {position} first has {ours} and the second {theirs}."
    )


def join_files(
    inputs: Sequence[tuple[str, str]],
    specs: Sequence[FieldSpec],
    options: FileOptions,
    *,
    own_splits: OwnSplits | None = None,
    length_field: str | None = None,
    of_dataset: Sequence[Legend] = (),
) -> Joined:
    """Opens each `(path, split)`, and raises for whatever can be known to be wrong.

    If any file calls for `physical`, all are opened again with it, since it decides a field's type.
    """
    files: list[SourceFile] = []
    legends = _LegendCheck(specs, of_dataset)
    types: dict[str, dict[Field, str]] = {spec.name: {} for spec in specs}
    notices: dict[str, None] = {}
    packed: dict[str, tuple[str, ...]] = {}
    for described in _describe_files(inputs, specs, options):
        file, info = described.file, described.info
        files.append(file)
        packed = info.packed | packed
        if own_splits:
            own_splits.add(described)
        if file.runs == []:
            notices[f"{file.path} has no records for the split {file.split}."] = None
        elif not packed:
            legends.add(file.path, info)
            for name, field in info.fields.items():
                types[name].setdefault(field, f"{file.path} ({file.split})")
            notices.update(dict.fromkeys(info.notices))
    if packed:
        joined = join_files(
            inputs,
            [spec.with_option("physical") if spec.name in packed else spec for spec in specs],
            options,
            own_splits=own_splits,
            length_field=length_field,
            of_dataset=of_dataset,
        )
        joined.notices[:0] = [
            f"{name} is decoded by its attributes {', '.join(attributes)}. The option raw keeps the stored numbers."
            for name, attributes in packed.items()
        ]
        return joined
    for split in dict.fromkeys(split for _, split in inputs):
        _check_amount(split, [file for file in files if file.split == split], options.are_steps)
    said = [*notices, *(own_splits.finish() if own_splits else ())]
    if len(said) > _MOST_NOTICES:
        said[_MOST_NOTICES:] = [f"{len(said) - _MOST_NOTICES:,} more such notices are not shown."]
    fields = [common_field(spec, [(at, field) for field, at in types[spec.name].items()]) for spec in specs]
    return Joined(
        list(specs), _schema(specs, fields, length_field, files[0].path), files, legends.legends, said
    )


def _check_amount(split: str, files: list[SourceFile], are_steps: bool) -> None:
    if all(file.runs == [] for file in files):
        raise DataError(
            f"{files[0].path} has no records for the split {split}. Check the fields and the file."
        )
    count, size = sum(file.count or 0 for file in files), sum(file.size for file in files)
    if count > MAX_RECORDS and not are_steps:
        raise DataError(
            f"{split} has {count:,} records, above the limit of {MAX_RECORDS:,}. Make several splits."
        )
    if size > _MOST_BYTES:
        largest = max(files, key=lambda file: file.size)
        raise DataError(
            f"{split} would have {size:,} bytes, above the limit of {_MOST_BYTES:,} for a split. Check the "
            f"shapes that {largest.path} declares, with `datapipe inspect`."
        )


def _schema(specs: Sequence[FieldSpec], fields: list[Field], length_field: str | None, path: str) -> Schema:
    unaligned, stored = Schema.of(fields), []
    for spec, field in zip(specs, fields):
        stored.append(_aligned(spec, field, unaligned[spec.follows], path) if spec.follows else field)
        if spec.pad:
            stored.append(Field(spec.shape_field, "array", "int32", (len(spec.pad),)))
    schema = Schema.of(stored, length_field)
    size = Framing(schema).empty_size
    if size > MAX_RECORD_BYTES:
        raise DataError(f"{path}: every record is too large: {too_large(size)}.")
    return schema


def _aligned(spec: FieldSpec, field: Field, leader: Field, path: str) -> Field:
    follower = replace(field, follows=leader.name, bin=spec.bin, crop=spec.crop)
    if not field.shape or not leader.shape:
        return follower  # which the schema refuses
    if leader.variable:
        return replace(follower, shape=(None, *field.shape[1:]))
    positions, rows = leader.unit_shape[0], field.shape[0]
    covered = positions - 2 * spec.crop
    if rows == -(-covered // spec.bin):
        return follower
    remedy = "Correct bin, or leave out follows"
    uncovered = positions - (rows or 0) * spec.bin
    if rows and uncovered > 0 and uncovered % 2 == 0:
        remedy += f". If it covers only the middle, write crop={uncovered // 2}"
    raise DataError(
        f"{path}: {spec.place} is {field.describe()}, which is not one row for every {spec.bin} of the "
        f"{covered:,} {'middle ' if spec.crop else ''}positions of {leader.name}. {remedy}."
    )
