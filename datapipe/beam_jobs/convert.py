"""`datapipe.convert`: check everything that can be checked, run the pipeline, and account for every record."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from datapipe._core.checks import check_int
from datapipe.beam_jobs.job import progress_bar as progress
from datapipe.beam_jobs.job import staging
from datapipe.beam_jobs.job.failures import RESUME, explain
from datapipe.beam_jobs.job.lock import locked
from datapipe.beam_jobs.job.state import Job
from datapipe.beam_jobs.job_options import writing_settings
from datapipe.beam_jobs.runners import local_runner as local
from datapipe.beam_jobs.runners.beam_options import parse_options, quiet_beam
from datapipe.beam_jobs.runners.remote_runner import RemoteRunner
from datapipe.beam_jobs.stages.commit import files_to_replace
from datapipe.errors import DataError, DatapipeError, UsageError
from datapipe.format.manifest import SKIPPED, Manifest, read_manifest
from datapipe.sources.catalog import Inputs, as_list, make_catalog
from datapipe.sources.holdout import parse_shares, plan_holdout
from datapipe.storage import is_remote, join, locate

# Below this, starting worker processes takes longer than they save.
_IN_PROCESS_BYTES = 48 << 20


def convert(
    inputs: Inputs,
    output: str | os.PathLike[str],
    fields: Sequence[str] | None = None,
    *,
    splits: Sequence[str] | None = None,
    split: str | Sequence[str] | None = None,
    num_shards: int | None = None,
    workers: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    no_shuffle: bool = False,
    overwrite: bool = False,
    skip_bad_records: bool = False,
    length_field: str | None = None,
    holdout: Mapping[str, float] | str | Sequence[str] | None = None,
    group_by: str | None = None,
    preset: str | None = None,
    base_order: str | None = None,
    runner: str = "local",
    beam_options: Sequence[str] = (),
    scratch: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Converts HDF5, FASTA or FASTQ files into a dataset. The keywords are the flags of `datapipe-gen`.

    `split` and `no_shuffle` are the flags' own spellings of `splits` and `shuffle=False`.

    Returns:
        `path`; `splits`, with each one's `records`, `shards` and `bytes`; the counts `read`, `written` and
        `skipped`; and `changes`, by field. After a Dataflow dry run, only `path`.

    Raises:
        UsageError: for a wrong call. DataError: for a problem with the data. DatapipeError: if the job
        failed otherwise, in which case the same call resumes it.
    """

    def say(line: str) -> None:
        if not quiet:
            print(line, flush=True)

    output, elsewhere = locate(output), None if scratch is None else locate(scratch)
    settings = writing_settings(num_shards, seed, shuffle and not no_shuffle)
    workers = None if workers is None else check_int("workers", workers)
    shares = parse_shares(holdout, group_by)
    flags, remote = as_list(beam_options), None
    if runner != "local":
        paths = [*map(locate, as_list(inputs)), output, *filter(None, [elsewhere])]
        remote = RemoteRunner(runner, flags, paths, workers)
    elif flags:
        with quiet_beam():
            parse_options(flags)
    if not is_remote(output) and os.path.isfile(output):
        raise UsageError(f"{output} already exists and is a file. Name a folder for the dataset.")
    if not staging.has_unfinished_work(output):
        files_to_replace(output, overwrite)
    named = as_list(splits) + as_list(split)
    catalog = make_catalog(
        inputs, fields, named, say, length_field=length_field, preset=preset, base_order=base_order
    )
    lots = asdict(plan_holdout(catalog, shares, group_by, seed)) if shares else None
    settings |= {"catalog": catalog.to_json(), "splits": [*catalog.splits, *shares], "holdout": lots}
    settings["skip_bad_records"] = bool(skip_bad_records)
    settings["made"] |= {
        "fields": catalog.fields,
        "inputs": [[file.path, file.split] for file in catalog.files],
        "holdout": shares,
        "group_by": group_by,
    }
    tasks = len(catalog.tasks)

    def run(job: Job) -> bool:
        with contextlib.nullcontext() if quiet else progress.shown(job, tasks):
            if remote:
                return remote.run(job, tasks, say)
            job = replace(job, steps_run_once=True)
            if workers == 1 or (workers is None and catalog.size < _IN_PROCESS_BYTES):
                local.run_in_process(job, tasks, flags)
            else:
                with local.Cluster() as cluster:
                    cluster.run(job, tasks, workers or local.core_count(), flags)
            return True

    place = elsewhere or staging.default_scratch(output, one_machine=remote is None)
    if not _supervise(output, lambda: staging.begin(output, settings, place, overwrite, say), run):
        say("The job is prepared, and was not submitted.")
        return {"path": output}
    return _report(output, read_manifest(output), num_shards, say)


def _supervise(output: str, begin: Callable[[], Job], run: Callable[[Job], bool]) -> bool:
    try:
        with locked(output):
            job = begin()
            try:
                if not job.sealed and not run(job):
                    return False
            except DataError:
                if not job.sealed:
                    staging.clear(job)  # the input or the settings must change, so nothing here can be kept
                raise
            if not staging.is_complete(job):
                raise DatapipeError(
                    f"The runner ended without completing {output}. It may have been cancelled, or its workers "
                    f"may not see the same folder. {RESUME}"
                )
            staging.clear(job)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(f"Interrupted. {RESUME}") from None
    except OSError as error:
        raise explain(error) from error
    return True


def _report(
    output: str, manifest: Manifest, asked_shards: int | None, say: Callable[[str], None]
) -> dict[str, Any]:
    counts = manifest.counts
    say(
        f"Read {counts['read']:,} records: {counts['written']:,} written to {output}, {counts['skipped']:,} skipped."
    )
    splits = {}
    for name, split in manifest.splits.items():
        shards = len(split.shards)
        splits[name] = {"records": split.records, "shards": shards, "bytes": split.size}
        files = f"{shards:,} shard{'s' * (shards > 1)}"
        fewer = " (fewer than asked for, so that none is empty)" if shards < (asked_shards or 0) else ""
        say(f"  {name}: {split.records:,} records, {split.size / 1e6:,.1f} MB in {files}{fewer}")
    for field in manifest.schema:
        changes = "".join(
            f"; {count:,} {what}" for what, count in counts["changes"].get(field.name, {}).items()
        )
        say(f"  {field.name}: {field.describe()}{changes}")
    if counts["skipped"]:
        say(f"The skipped records and their reasons are listed in {join(output, SKIPPED)}.")
    return {"path": output, "splits": splits, **counts}
