"""Giving the shuffle's disk space back while the shards are written, so that the two together barely grow.

Shards are written from the last to the first, so what they have used up lies at the end of each run, and can
be cut off. A repeated step would miss it; it would fail its checksums and ask to start over.
"""

import os
from typing import Any

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.beam_jobs.job.state import Job
from datapipe.beam_jobs.stages.layout import runs_of_stretch
from datapipe.beam_jobs.stages.run_files import Run, open_runs
from datapipe.format.framing import Framing
from datapipe.format.manifest import shard_name
from datapipe.storage import is_remote

# Cutting a file takes a disk as long for a little as for a lot.
_CUTS = 8


def free_after_shard(job: Job, framing: Framing, name: str, split: dict[str, Any], number: int) -> None:
    count = split["shards"]
    if not job.steps_run_once or is_remote(job.scratch) or number % max(count // _CUTS, 1):
        return
    done = set(os.listdir(job.spilled("done")))
    needed = next((n + 1 for n in reversed(range(count)) if shard_name(name, n, count) not in done), 0)
    end = split["records"] * needed // count  # no place of the final order from here on is needed
    edges = offsets_of(np.array(split["stretches"]))
    for stretch in range(max(edges.searchsorted(end, side="right") - 1, 0), len(edges) - 1):
        runs = open_runs(job, runs_of_stretch(name, split, stretch))
        places = sum((run.directory["records"] for run in runs), edges[stretch : stretch + 1])
        for run in runs:
            _cut(run, framing, int(places.searchsorted(end)))
    # The runs that were regrouped into these keep their directories, which a rerun reads.
    for entry in split["runs"] if split["bits"] else ():
        _cut(open_runs(job, [entry])[0], framing, 0)


def _cut(run: Run, framing: Framing, first_bin: int) -> None:
    # Two workers may cut at once. One that lengthens the file again adds only a hole that nobody reads.
    if os.path.getsize(run.path) > (size := run.frames_at(framing, first_bin)):
        os.truncate(run.path, size)
