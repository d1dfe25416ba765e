"""An extra pass for large jobs, which keeps the reads of the last pass large.

The runs of a split are taken in groups, and each group is merged into one new run for each range of keys. A
shard then reads only the new runs of its range: about the square root of the number of the first ones.
"""

import numpy as np

from datapipe.beam_jobs.job.state import Job, StepCounts, exists
from datapipe.beam_jobs.stages.layout import load_layout
from datapipe.beam_jobs.stages.run_files import BINS, merge_runs, open_runs, run_path, write_run
from datapipe.format.framing import Framing


def regroup(job: Job, step: int) -> StepCounts | None:
    """Writes some of the new runs of one group, unless that was done before."""
    if job.sealed:
        return None
    layout = load_layout(job)
    split, number = layout.find_regrouping(step)
    group, stretches = split.regrouping(number)
    framing = Framing(layout.schema)
    runs = open_runs(job, split.runs_of_group(group))
    bins_in_stretch = BINS >> split.regroup_bits
    records = size = 0
    for stretch in stretches:
        path = run_path(job, split.runs_of_stretch(stretch)[group].name)
        if exists(path):
            continue
        bins = range(stretch * bins_in_stretch, (stretch + 1) * bins_in_stretch)
        block = merge_runs(job, framing, runs, bins)
        # The bits that these keys share make room for finer bins.
        block.table["key"] <<= np.uint64(split.regroup_bits)
        write_run(path, block)
        records += len(block.table)
        size += len(block.frames)
    return StepCounts(records, size)
