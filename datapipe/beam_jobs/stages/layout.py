"""Between the passes: record ids, shard counts, and which runs hold which stretch of the final order.

The final order of a split is a list of *stretches*, each made by merging some runs. With a shuffle there is
one stretch over all runs. When that would mean too many small reads, an extra pass first regroups the runs
into stretches that each cover a range of keys. Without a shuffle each run is a stretch.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from datapipe.beam_jobs.job.state import Job, exists, save
from datapipe.beam_jobs.stages.run_files import BIN_BITS, BINS, gather, open_runs, write_run
from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.manifest import MAX_RECORDS, MAX_SHARDS
from datapipe.format.schema import Schema
from datapipe.planning.long_records import round_up
from datapipe.storage import is_remote, store_for

LAYOUT = "layout.json"
_SHARD_BYTES = 128 << 20
_MOST_LOCAL_RUNS, _MOST_REMOTE_RUNS = 1024, 128
_NOTES_AT_ONCE = 256


def notes_of(job: Job, parts: list[str]) -> Iterator[dict[str, Any]]:
    for start in range(0, len(parts), _NOTES_AT_ONCE):
        paths = [job.spilled("parts", name) for name in parts[start : start + _NOTES_AT_ONCE]]
        yield from store_for(job.scratch).map(job.load, paths)


def shard_count(records: int, size: int, asked: int | None) -> int:
    """Of about 128 MiB. Above 16 MiB a multiple of 8, which suits most counts of workers and hosts."""
    automatic = 1 if size <= 16 << 20 else round_up(math.ceil(size / _SHARD_BYTES), 8)
    return min(asked or automatic, records, MAX_SHARDS)


def lay_out(names: Iterable[str], job: Job) -> int:
    """Writes the layout, given the names of all parts. Returns the number of regrouping steps."""
    if job.sealed:
        return 0
    parts = sorted(set(names) - {""})
    runs: dict[str, list[tuple[str, int, int]]] = defaultdict(list)
    schema = skipped = None
    files: dict[int, str] = {}
    for name, note in zip(parts, notes_of(job, parts)):
        schema, skipped = schema or note["schema"], skipped or note["skipped"]
        if note["schema"] not in (None, schema):
            raise DataError(
                f"The slabs of {note['files'][0][1]} differ in their fields from others. Treat all alike."
            )
        if any(files.setdefault(number, path) != path for number, path in note["files"]):
            raise DataError("These slabs come from several ReadHDF5 steps. Give all inputs to one of them.")
        for split, (records, size) in note["runs"].items():
            runs[split].append((f"{name}.{split}", records, size))
    for split in job.settings["splits"] or list(runs) or ["the dataset"]:
        if not runs[split]:
            cause = f" The first that was skipped: {skipped[0][1]['reason']}." if skipped else ""
            raise DataError(
                f"There are no records to write for {split}.{cause} Check the inputs and the fields."
            )
    splits = {
        split: _lay_out_split(job, split, runs[split]) for split in job.settings["splits"] or sorted(runs)
    }
    save(job.spilled(LAYOUT), {"schema": schema, "parts": parts, "splits": splits})
    return sum(split["regroupings"] for split in splits.values())


def _lay_out_split(job: Job, split: str, runs: list[tuple[str, int, int]]) -> dict[str, Any]:
    counts = [records for _, records, _ in runs]
    if sum(counts) > MAX_RECORDS:
        raise DataError(
            f"{split} has {sum(counts):,} records, above the limit of {MAX_RECORDS:,}. Divide it."
        )
    entries = list(zip([name for name, _, _ in runs], np.cumsum([0, *counts]).tolist()))
    size = sum(size for _, _, size in runs)
    bits = 0
    stretches = [sum(counts)] if job.settings["shuffle"] else counts
    if len(stretches) == 1 and len(runs) > (
        _MOST_REMOTE_RUNS if is_remote(job.scratch) else _MOST_LOCAL_RUNS
    ):
        bits = min(round(math.log2(len(runs)) / 2), BIN_BITS)
        reached = np.zeros((1 << bits) + 1, np.int64)
        for start in range(0, len(entries), _NOTES_AT_ONCE):
            for run in open_runs(job, entries[start : start + _NOTES_AT_ONCE]):
                reached += run.directory["records"][:: BINS >> bits]
        stretches = np.diff(reached).tolist()
    return {
        "records": sum(counts),
        "size": size,
        "shards": shard_count(sum(counts), size, job.settings["num_shards"]),
        "runs": entries,
        "stretches": stretches,
        "bits": bits,
        "regroupings": round_up(len(runs), 1 << bits) if bits else 0,
    }


def load_layout(job: Job) -> tuple[dict[str, Any], Framing]:
    layout = job.load_once(job.spilled(LAYOUT))
    return layout, Framing(Schema._from_json(layout["schema"]))


def locate_step(layout: dict[str, Any], kind: str, step: int) -> tuple[str, int]:
    """The split and the number within it of one of all splits' "shards" or "regroupings"."""
    for name, split in layout["splits"].items():
        if step < split[kind]:
            return name, step
        step -= split[kind]
    raise IndexError(step)


def runs_of_stretch(name: str, split: dict[str, Any], stretch: int) -> list[tuple[str, int]]:
    if split["bits"]:
        return [(f"{group}-{stretch}.{name}", 0) for group in range(split["regroupings"] >> split["bits"])]
    return split["runs"] if len(split["stretches"]) == 1 else [split["runs"][stretch]]


def regroup(steps: range, job: Job) -> None:
    """Each step merges one range of keys from one group of runs into a new run."""
    opened = None
    for step in () if not steps or job.sealed else steps:
        layout, framing = load_layout(job)
        name, number = locate_step(layout, "regroupings", step)
        split = layout["splits"][name]
        bits = split["bits"]
        group, stretch = divmod(number, 1 << bits)
        path = job.spilled("runs", runs_of_stretch(name, split, stretch)[group][0])
        if exists(path):
            continue
        if opened != (name, group):
            opened, runs = (name, group), open_runs(job, split["runs"][group << bits : (group + 1) << bits])
        block = gather(job, framing, runs, range(stretch * BINS >> bits, (stretch + 1) * BINS >> bits))
        block.table["key"] <<= np.uint64(bits)  # the bits that they share make room for finer bins
        write_run(path, block)


def count_shards(job: Job) -> int:
    return 0 if job.sealed else sum(split["shards"] for split in load_layout(job)[0]["splits"].values())
