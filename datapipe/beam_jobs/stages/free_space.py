"""Giving the shuffle's disk space back while the shards are written, so that the two together barely grow.

Shards are written from the last to the first, so what they have used up lies at the end of each run, and can
be cut off. A repeated step would miss it, so this is done only on runners that repeat none.
"""

import os

from datapipe.beam_jobs.job.state import Job
from datapipe.beam_jobs.stages.layout import SplitLayout
from datapipe.beam_jobs.stages.run_files import RunFile, bin_places, open_runs
from datapipe.format.framing import Framing
from datapipe.storage import is_remote

# Cutting a file takes a disk as long for a little as for a lot.
_CUTS = 8


def free_after_shard(job: Job, framing: Framing, split: SplitLayout, number: int) -> None:
    if not job.steps_run_once or is_remote(job.scratch):
        return
    if number % max(split.shards // _CUTS, 1):
        return
    done = set(os.listdir(job.spilled("done")))
    unfinished = [shard for shard, file in enumerate(split.shard_files) if file not in done]
    end = split.shard_start(max(unfinished, default=-1) + 1)  # no place from here on is needed
    edges = split.stretch_edges
    for stretch in range(edges.searchsorted(end, side="right") - 1, len(split.stretches)):
        _cut_stretch(job, framing, split, stretch, end)
    if split.regroup_bits:
        # The runs that were regrouped keep their directories, which a rerun reads.
        for entry in split.runs:
            _cut(open_runs(job, [entry])[0], framing, 0)


def _cut_stretch(job: Job, framing: Framing, split: SplitLayout, stretch: int, end: int) -> None:
    runs = open_runs(job, split.runs_of_stretch(stretch))
    first_bin = int(bin_places(runs, split.stretch_edges[stretch]).searchsorted(end))
    for run in runs:
        _cut(run, framing, first_bin)


def _cut(run: RunFile, framing: Framing, first_bin: int) -> None:
    # Two workers may cut at once. One that lengthens the file again adds only a hole that nobody reads.
    size = run.frames_at(framing, first_bin)
    if os.path.getsize(run.path) > size:
        os.truncate(run.path, size)
