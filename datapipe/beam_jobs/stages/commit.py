"""Completing the staged dataset with its indexes, extracts and manifest, and swapping it into the output folder."""

import io
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.beam_jobs.job import RUN_CHOICES, SEAL, Job, JobPlan, RecordCounts, RunChoices, Seal, save
from datapipe.beam_jobs.stages.shards import (
    JobLayout,
    ShardDone,
    SplitLayout,
    load_layout,
    rows_path,
    shard_marker,
)
from datapipe.beam_jobs.stages.spill import SpillNote, load_notes
from datapipe.beam_jobs.staging import files_to_replace, refuse_foreign_files, swap
from datapipe.errors import DatapipeError
from datapipe.format import index
from datapipe.format.extract import ExtractWriter, section_keys
from datapipe.format.framing import crc32c
from datapipe.format.manifest import (
    MANIFEST,
    Manifest,
    Part,
    Split,
    StoredFile,
    append_part,
    extract_name,
    read_manifest,
)
from datapipe.format.schema import Schema
from datapipe.format.series import read_layout
from datapipe.sources.slab import Tally
from datapipe.storage import join, store_for

_SHARDS_AT_ONCE = 16
_SHARE_WORTH_SUGGESTING = 0.5


def commit(job: Job, _step: int) -> None:
    """May be repeated at any point, and then goes on where it was."""
    if not job.sealed:
        try:
            save(job.staged(SEAL), _stage_the_rest(job))
        except DatapipeError:
            if not job.sealed:  # or else a twin of this step has overtaken it, and removed what it needs
                raise
    swap(job)
    store_for(job.scratch).delete_tree(job.scratch)


def _stage_the_rest(job: Job) -> Seal:
    plan, layout = job.plan, load_layout(job)
    splits = {split.name: _stage_split(job, layout.schema, split) for split in layout.splits}
    totals = _Totals()
    listed = _stage(job, plan.next_part.skipped_name, map(totals.add, load_notes(job, layout.spills)), 0)
    skipped = StoredFile(listed.name, listed.size, listed.crc32c, totals.skipped) if totals.skipped else None
    files = totals.source_files(plan.next_part.first_file)
    sources = _stage(job, plan.next_part.sources_name, [json.dumps(files).encode() + b"\n"], len(files))
    counts = totals.counts(written=sum(split.records for split in splits.values()))
    base = _dataset_to_add_to(job)
    series = plan.divided.source.layout if plan.divided else None
    series_file = None
    if series:
        series_file = _stage(job, plan.next_part.series_name, [series.encode()], len(series.names))
    part = Part(sources, skipped, plan.made, plan.next_part.first_file, series_file)
    manifest = append_part(base, layout.schema, asdict(counts), splits, part)
    if base is None:
        old, kept = files_to_replace(job.output, job.load(RunChoices, job.staged(RUN_CHOICES)).overwrite), []
    else:
        old, kept = [], [file.name for file in base.files()]
        new = {file.name for file in manifest.files()}.difference(kept)
        refuse_foreign_files(job.output, new.intersection(store_for(job.output).names(job.output)))
    notes = [
        *(plan.divided.split_rule.summary if plan.divided else []),
        *_notes_on_values(plan, totals.tally),
    ]
    notes += _notes_on_compression(layout, plan.options.compress)
    steps = Counter(series.steps_by_split() if series else {})
    if series and base:
        steps.update(read_layout(job.output, base).steps_by_split())
    return Seal(manifest.encode().decode(), old, kept=kept, counts=counts, notes=notes, steps=dict(steps))


def _notes_on_values(plan: JobPlan, tally: Tally) -> list[str]:
    source = plan.divided.source if plan.divided else None
    if source is None or source.layout is None:
        return tally.lines()
    if source.layout.is_genome:  # its only NaN stand for the chromosomes that a track lacks, which was said
        return []
    first_file = plan.next_part.first_file
    return tally.lines(lambda at: source.place_of(at.file_number - first_file, at.row))


def _dataset_to_add_to(job: Job) -> Manifest | None:
    if job.plan.base_checksum is None:
        return None
    base = read_manifest(job.output)
    if crc32c(base.encode()) != job.plan.base_checksum:
        raise job.start_over(join(job.output, MANIFEST), "has changed since the job began")
    return base


def _notes_on_compression(layout: JobLayout, asked: bool) -> list[str]:
    if asked and not any(field.compressed for field in layout.schema):
        return ["No field would shrink by a tenth, so none is compressed."]
    if layout.compressed_share is None or layout.compressed_share > _SHARE_WORTH_SUGGESTING:
        return []
    share = max(layout.compressed_share, 0.01)
    return [f"With --compress the dataset would take about {share:.0%} of this space, and more time to read."]


def _stage(job: Job, name: str, pieces: Iterable[bytes], records: int) -> StoredFile:
    size = checksum = 0
    with store_for(job.output).create(job.staged(name)) as file:
        for piece in pieces:
            file.write(piece)
            size += len(piece)
            checksum = crc32c(piece, checksum)
    return StoredFile(name, size, checksum, records)


def _stage_split(job: Job, schema: Schema, split: SplitLayout) -> Split:
    """Joins the shards' shares of the index and of the extract."""
    store, next_part = store_for(job.scratch), job.plan.next_part
    markers = store.map(lambda file: job.load(ShardDone, shard_marker(job, file)), split.shard_files)
    keys = section_keys(schema, split.copied)

    def read_shares(done: ShardDone) -> list[np.ndarray]:
        path = rows_path(job, done.shard.name)
        try:
            data = store.read(path)
        except FileNotFoundError:
            raise job.start_over(path, "is a working file, and missing") from None
        if crc32c(data) != done.rows_checksum:
            raise job.start_over(path)
        edges = offsets_of(np.array(done.section_sizes)) + len(data) - sum(done.section_sizes)
        return np.split(np.frombuffer(data, np.uint8), edges[:-1])

    def index_pieces(writer: ExtractWriter) -> Iterator[bytes]:
        yield index.header(schema, split.records)
        for start in range(0, len(markers), _SHARDS_AT_ONCE):
            for rows, *sections in store.map(read_shares, markers[start : start + _SHARDS_AT_ONCE]):
                writer.add(sections)
                yield rows.tobytes()

    number = next_part.index_number(split.name)
    name = extract_name(split.name, number)
    with store_for(job.output).create(job.staged(name)) if keys else io.BytesIO() as file:
        writer = ExtractWriter(file, keys, [done.section_sizes for done in markers])
        staged = _stage(job, next_part.index_name(split.name), index_pieces(writer), split.records)
        extracts = (writer.finish(name, number, split.records),) if keys else ()
    return Split(split.records, (staged,), tuple(done.shard for done in markers), extracts)


class _Totals:
    """Adds up the notes of all spills, which come in source order."""

    def __init__(self) -> None:
        self.skipped = 0
        self.tally = Tally()
        self._paths: dict[int, str] = {}
        self._groups: dict[int, dict[int, str]] = defaultdict(dict)
        self._changes: dict[str, Counter[str]] = defaultdict(Counter)
        self._last_origin: tuple[int, int] | None = None

    def add(self, note: SpillNote) -> bytes:
        """Returns the note's lines of `skipped.jsonl`, which are too many to keep."""
        self.tally += note.tally
        if note.origin == self._last_origin:
            return b""
        self._last_origin = note.origin
        self._paths.update(note.files)
        for file, row, group in note.groups:
            self._groups[file][row] = group
        for field, kind, count in note.changes:
            self._changes[field][kind] += count
        self.skipped += len(note.skipped)
        return "".join(record.line_in_list() for record in note.skipped).encode()

    def source_files(self, first_file: int) -> list[dict[str, object]]:
        """The entries of `sources.json`."""
        entries: list[dict[str, object]] = []
        for file in range(first_file, max(self._paths) + 1):
            groups = self._groups[file]
            names = [groups.get(row) for row in range(max(groups, default=-1) + 1)]
            entries.append({"path": self._paths.get(file), "groups": names})
        return entries

    def counts(self, written: int) -> RecordCounts:
        changes = {field: dict(sorted(kinds.items())) for field, kinds in sorted(self._changes.items())}
        return RecordCounts(
            read=written + self.skipped, written=written, skipped=self.skipped, changes=changes
        )
