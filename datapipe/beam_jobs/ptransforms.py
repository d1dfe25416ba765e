"""The two ends of a conversion, for a Beam pipeline of the user's own."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from datapipe._core.notices import reporting, warn
from datapipe.beam_jobs import lock, staging
from datapipe.beam_jobs.graph import OnBeamWorker, billing_settings, cut_range, run_after
from datapipe.beam_jobs.job import (
    PLAN,
    RUN_CHOICES,
    SOURCE_FOLDER,
    Job,
    RunChoices,
    WriteOptions,
    exists,
    save,
)
from datapipe.beam_jobs.planner import dataset_in, plan_for_slabs, plan_job
from datapipe.beam_jobs.runners.dataflow import find_live_job
from datapipe.beam_jobs.stages import STAGES
from datapipe.beam_jobs.stages.spill import TaskDone, spill_slab, task_marker
from datapipe.beam_jobs.staging import files_to_replace
from datapipe.errors import DataError, UsageError
from datapipe.format.manifest import Manifest
from datapipe.format.schema import check_name
from datapipe.sources.files.opening import open_files
from datapipe.sources.paths import Inputs, as_list
from datapipe.sources.python.spool import Spool, SpooledSource, SpoolWriter, schema_of_spools
from datapipe.sources.registry import decode_source, encode_source
from datapipe.sources.slab import Slab
from datapipe.storage import locate

__all__ = ["ReadHDF5", "Slab", "WriteDataset"]

Received = str | Spool | None
"""The name of a slab's spill, a spool of dicts, or nothing."""


class ReadHDF5(beam.PTransform):
    """Reads HDF5, FASTA or FASTQ files as a PCollection of `Slab`s of a few MB each.

    The inputs are checked at once, before the pipeline runs.

    Args:
        inputs: files or globs, local or on `gs://` or `s3://`.
        fields: what to read, each as `NAME=PATH[,OPTION]...`. By default they are chosen, with a warning.
        splits: the names that replace `{split}` in inputs and fields. The default is `train` alone.
        length_field: the field by whose length batches are planned. By default the first of variable length.
        skip_bad_records: leaves bad records out, for `WriteDataset` to list, instead of failing at the first.
        quality_offset: what FASTQ's quality characters are counted from: 33, or 64 in old files. By default
            33, and a file that looks like 64 stops the job.

    Example:
        slabs = pipeline | ReadHDF5("reads.h5", ["s=sequence,dna", "q=mean_quality"])
        good = slabs | beam.Map(lambda slab: slab.select(slab["q"] > 10))
    """

    def __init__(
        self,
        inputs: Inputs,
        fields: Sequence[str] | None = None,
        *,
        splits: Sequence[str] | None = None,
        length_field: str | None = None,
        skip_bad_records: bool = False,
        quality_offset: int | None = None,
    ) -> None:
        super().__init__()
        with reporting() as notices:
            self._source = open_files(
                inputs, fields, splits, length_field=length_field, quality_offset=quality_offset
            )
        for notice in notices:
            warn(notice)
        self._skip_bad_records = skip_bad_records

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        """Called by Beam.

        Args:
            pipeline: the pipeline that the transform is applied to.
        """
        tasks = pipeline | beam.Create(cut_range(self._source.task_count))
        # A fresh source has not cached its tasks, which would make the graph grow with the data.
        return tasks | "Read" >> beam.ParDo(_ReadTasks(encode_source(self._source), self._skip_bad_records))


class _ReadTasks(beam.DoFn):
    def __init__(self, encoded_source: dict[str, Any], skip_bad_records: bool) -> None:
        self._encoded_source, self._skip_bad_records = encoded_source, skip_bad_records
        self._billing = billing_settings()

    def start_bundle(self) -> None:
        os.environ.update(self._billing)
        self._source = decode_source(self._encoded_source)

    def process(self, tasks: tuple[int, int]) -> Iterator[Slab]:
        for task in range(*tasks):
            yield from self._source.read(task, self._skip_bad_records)


class WriteDataset(beam.PTransform):
    """Writes a PCollection of dicts or of `Slab`s as a dataset, and gives one element: its path.

    A dict is one record, as `datapipe.write` takes it. A PCollection has no order, so the ids of dicts have
    none either; those of slabs follow their source. The folder is locked from the moment that the transform
    is applied. A pipeline that is run again starts over, since your steps may have changed.

    Args:
        output: the dataset's folder: local, `gs://` or `s3://`. Every worker must reach it.
        dna: the fields of the dicts that are DNA, given as text or as base ids from 1 to 5.
        split: the split that the dicts go to. A slab names its own.
        num_shards: files for each split. By default each has about 128 MiB.
        seed: of the shuffle.
        shuffle: whether the records are stored in a seeded random order.
        overwrite: replaces the dataset in `output`, once the new one is whole.
        append: adds the dicts to the dataset in `output`, whose fields they must have.
        compress: stores each field of the dicts that gains by it as a zlib stream inside its record.

    Example:
        with beam.Pipeline(FnApiRunner()) as pipeline:
            reads = pipeline | beam.Create([{"sequence": "ACGT", "label": 1}])
            reads | WriteDataset("made", dna=["sequence"])
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        dna: str | Sequence[str] = (),
        split: str = "train",
        num_shards: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        overwrite: bool = False,
        append: bool = False,
        compress: bool = False,
    ) -> None:
        super().__init__()
        check_name("split", split)
        self._output, self._dna, self._split = locate(output), as_list(dna), split
        self._options = WriteOptions.among(locals())

    def expand(self, slabs: beam.PCollection) -> beam.PCollection:
        """Called by Beam.

        Args:
            slabs: the dicts or the slabs.
        """
        job = self._begin(slabs.pipeline)
        received = slabs | "Receive" >> beam.ParDo(_Receive(job, self._options, self._dna, self._split))
        nothing = slabs.pipeline | "Start" >> beam.Create([None])  # the stages begin even without a record
        planned = (
            (received, nothing)
            | beam.Flatten()
            | "Key" >> beam.Map(lambda item: (0, item))
            | "AwaitRecords" >> beam.GroupByKey()
            | "Plan" >> beam.Map(_plan, job, self._options, self._split)
        )
        committed = run_after(planned, OnBeamWorker(job, STAGES, _unlocking_on_failure))
        # If Clear were retried together with Commit, that would miss its files.
        return committed | "AwaitCommit" >> beam.GroupByKey() | "Clear" >> beam.Map(_clear, job)

    def _begin(self, pipeline: beam.Pipeline) -> Job:
        job = staging.new_job(self._output, uuid.uuid4().hex[:16], None)
        lock.hold_for_pipeline(job, pipeline)
        with _unlocking_on_failure(job), reporting(warn):
            find_live_job(job, None)
            staging.settle_swaps(job, self._options.overwrite)
            if _base(job, self._options) is None:
                files_to_replace(job.output, self._options.overwrite)
            staging.discard_other_jobs(job)
            save(job.staged(RUN_CHOICES), RunChoices(None, self._options.overwrite))
        return job


def _base(job: Job, options: WriteOptions) -> Manifest | None:
    """The dataset that the job adds to, if it does."""
    return dataset_in(job.output) if options.append else None


class _Receive(beam.DoFn):
    """Spills each slab, and spools the dicts of each bundle."""

    def __init__(self, job: Job, options: WriteOptions, dna: list[str], split: str) -> None:
        self._job, self._options, self._dna, self._split = job, options, dna, split
        base = _base(job, options)
        self._declared = base.schema if base else ()
        self._writer: SpoolWriter | None = None

    def start_bundle(self) -> None:
        folder = self._job.spilled(SOURCE_FOLDER)
        self._writer = SpoolWriter(
            folder, self._split, self._dna, self._declared, place_of=lambda _: "A record"
        )

    def process(self, element: object) -> Iterator[Received]:
        assert self._writer
        if isinstance(element, Slab):
            if self._options.append or self._options.compress:
                raise UsageError(
                    "append and compress are for dicts. Write the slabs as a dataset of their own, and pass "
                    "its records to datapipe.write with these keywords."
                )
            yield spill_slab(self._job, self._options, element)
        elif isinstance(element, Mapping):
            self._writer.add(element)
        else:
            raise DataError(
                f"WriteDataset takes dicts or the Slab objects of ReadHDF5, not {type(element).__name__}."
            )

    def finish_bundle(self) -> Iterator[object]:
        assert self._writer
        spools = self._writer.finish()
        self._writer = None
        return map(GlobalWindows.windowed_value, spools)

    def teardown(self) -> None:
        if self._writer is not None:  # the bundle has failed, here or in one of the user's steps
            lock.release_if_held_here(self._job)


@contextlib.contextmanager
def _unlocking_on_failure(job: Job) -> Iterator[None]:
    try:
        yield
    except BaseException:
        lock.release_if_held_here(job)
        raise


def _plan(
    received: tuple[int, Iterable[Received]], job: Job, options: WriteOptions, split: str
) -> tuple[int, int]:
    with _unlocking_on_failure(job), reporting(warn):
        _save_plan(job, options, split, list(received[1]))
    return 0, 0


def _save_plan(job: Job, options: WriteOptions, split: str, items: list[Received]) -> None:
    """Writes the plan for the stages, now that it is known what has arrived."""
    job.load(RunChoices, job.staged(RUN_CHOICES))  # raises if another job has taken the folder over
    spills = [item for item in items if isinstance(item, str)]
    spools = sorted((item for item in items if isinstance(item, Spool)), key=lambda spool: spool.name)
    if spills and spools:
        raise DataError("WriteDataset was given both slabs and dicts. Give it only one of the two.")
    if not spools:
        save(task_marker(job, 0), TaskDone(sorted(spills), linked={}))
        save(job.staged(PLAN), plan_for_slabs(options))
        return
    source = SpooledSource.of(job.spilled(SOURCE_FOLDER), spools, split, schema_of_spools(spools))
    save(job.staged(PLAN), plan_job(job.output, _base(job, options), source, options))


def _clear(_committed: object, job: Job) -> str:
    still_ours = exists(job.staged(RUN_CHOICES))  # or else this step has run before
    with contextlib.suppress(OSError):  # the dataset is complete, and the next job clears up
        staging.clear(job)
    if not lock.release_if_held_here(job) and still_ours:
        lock.remove_lock_file(job)
    return job.output
