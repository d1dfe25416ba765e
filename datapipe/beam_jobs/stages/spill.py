"""The first pass: slabs become frames, sorted by their shuffle key, in run files.

A *part* is what one worker spills at once: a run for each split, and a note of what went into them. Parts
are named so that they sort in source order.
"""

import functools
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datapipe._core.hashing import derive, scramble
from datapipe._core.ragged import offsets_of
from datapipe.beam_jobs.job.state import Job, exists, save
from datapipe.beam_jobs.stages.run_files import Block, sort_keys, table_dtype, write_run
from datapipe.errors import DataError
from datapipe.format.framing import Framing, crc32c
from datapipe.format.schema import MAX_RECORD_BYTES, check_name
from datapipe.sources.catalog import Catalog, stamp_of
from datapipe.sources.holdout import Holdout, origins
from datapipe.sources.reading import read_slabs
from datapipe.sources.slab import Slab
from datapipe.sources.source import too_large


@functools.lru_cache(maxsize=1)
def _catalog_of(job: Job) -> Catalog:
    return Catalog.from_json(job.settings["catalog"])


def spill_tasks(tasks: range, job: Job) -> Iterator[str]:
    """Converts the rows of these tasks, unless that was done before, and gives the names of their parts."""
    for task in () if job.sealed else tasks:
        marker = job.spilled("done", f"task-{task}")
        if not exists(marker):
            linked: dict[str, Any] = {}
            save(marker, {"parts": list(_spill_task(task, job, linked)), "linked": linked})
        done = job.load(marker)
        # Each group may link to a file of its own, which only the task that reads it finds out.
        for path, stamp in done["linked"].items():
            if stamp_of(path) != stamp:
                raise job.start_over(path, "has changed since it was read")
        yield from done["parts"]


def _spill_task(task: int, job: Job, linked: dict[str, Any]) -> Iterator[str]:
    catalog, settings = _catalog_of(job), job.settings
    holdout = settings["holdout"] and Holdout(**settings["holdout"])
    framing = Framing(catalog.schema)
    held: list[Slab] = []
    size = 0
    for span in catalog.tasks[task]:
        for slab in read_slabs(catalog, span, settings["skip_bad_records"]):
            if size > catalog.task_bytes * 5 // 4 + (8 << 20):
                yield _write_part(held, job, holdout)
                held, size = [], 0
            held.append(slab)
            linked.update({path: stamp_of(path) for path in slab.notes.linked - linked.keys()})
            size += int(framing.sizes(framing.lengths(slab.columns)).sum()) + 256 * len(slab.notes.skipped)
    if held:
        yield _write_part(held, job, holdout)


def spill_slab(slab: Slab, job: Job) -> str:
    """Spills a slab that has been through a user's steps, which may have altered or repeated it."""
    if not isinstance(slab, Slab):
        raise DataError(f"WriteDataset takes the Slab objects of ReadHDF5, not {type(slab).__name__}.")
    check_name("split", slab.split)
    slab.check()
    framing = Framing(slab.schema)
    if len(slab) and (size := int(framing.sizes(framing.lengths(slab.columns)).max())) > MAX_RECORD_BYTES:
        raise DataError(f"{slab.file}: a record near row {slab.rows[0]} is too large: {too_large(size)}.")
    return _write_part([slab], job, None, unique=True)


def _write_part(slabs: Sequence[Slab], job: Job, holdout: Holdout | None, unique: bool = False) -> str:
    by_split = defaultdict(list)
    for slab in slabs:
        for piece in holdout.divide(slab) if holdout else [slab]:
            if len(piece):
                by_split[piece.split].append(piece)
    blocks = {split: _encode(own, job.settings) for split, own in by_split.items()}
    first = slabs[0]
    name = f"{first.file_number:08x}{first.notes.first_row:08x}"
    if unique:
        content = sum(crc32c(block.frames.data) for block in blocks.values())
        name += f"{int(first.rows[:1].sum()):08x}{content:08x}{uuid.uuid4().hex}"
    for split, block in blocks.items():
        write_run(job.spilled("runs", f"{name}.{split}"), block)
    changes = sum((Counter(slab.notes.changes) for slab in slabs), Counter())
    note = {
        "schema": first.schema._to_json() if blocks else None,
        "runs": {split: [len(block.table), len(block.frames)] for split, block in blocks.items()},
        "files": list({(slab.file_number, slab.file) for slab in slabs}),
        "groups": [
            [slab.file_number, row, group] for slab in slabs for row, group in slab.notes.groups.items()
        ],
        "skipped": [[slab.file_number, entry.to_json()] for slab in slabs for entry in slab.notes.skipped],
        "changes": [[*key, count] for key, count in changes.items()],
    }
    save(job.spilled("parts", name), note)
    return name


def _encode(slabs: Sequence[Slab], settings: dict[str, Any]) -> Block:
    framing = Framing(slabs[0].schema)
    edges = offsets_of(np.array([len(slab) for slab in slabs])).tolist()
    table = np.empty(edges[-1], table_dtype(framing))
    table["id"] = np.arange(len(table))
    for slab, start in zip(slabs, edges):
        rows = table[start : start + len(slab)]
        rows["file"], rows["row"], rows["lengths"] = (
            slab.file_number,
            slab.rows,
            framing.lengths(slab.columns),
        )
        # A key depends on where a record is in the source alone, and so the order on nothing else.
        rows["key"] = scramble(origins(slab.file_number, slab.rows), derive(settings["seed"], slab.split))
    if not settings["shuffle"]:
        table["key"] = table["id"].astype(np.uint64) * np.uint64((2**64 - 1) // len(table))
    order = sort_keys(table["key"])
    table = table.take(order)
    offsets = offsets_of(framing.sizes(table["lengths"]))
    starts = np.empty(len(table), np.int64)
    starts[order] = offsets[:-1]
    frames = np.empty(offsets[-1], np.uint8)
    for slab, start in zip(slabs, edges):
        framing.write(slab.columns, frames, starts[start : start + len(slab)])
    return Block(table, frames, offsets)
