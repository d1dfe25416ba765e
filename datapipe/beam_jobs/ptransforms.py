"""The Beam graph. Its elements are names and ranges of step numbers; the records travel through files.

It is one linear chain without side inputs, which is the only form that Beam's Dask runner runs correctly.
"""

import os
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam

from datapipe.beam_jobs.job import staging
from datapipe.beam_jobs.job.failures import marked
from datapipe.beam_jobs.job.lock import locked
from datapipe.beam_jobs.job.state import Job
from datapipe.beam_jobs.job_options import writing_settings
from datapipe.beam_jobs.stages.commit import commit
from datapipe.beam_jobs.stages.layout import count_shards, lay_out, regroup
from datapipe.beam_jobs.stages.shards import write_shards
from datapipe.beam_jobs.stages.spill import spill_slab, spill_tasks
from datapipe.sources.catalog import Catalog, Inputs, make_catalog
from datapipe.sources.reading import read_slabs
from datapipe.sources.slab import Slab
from datapipe.storage import locate

_MOST_ELEMENTS = 1024
_LEAST_ELEMENTS = 16  # on Dask, every later step has as many partitions as the first

Steps = tuple[int, int]


def _deal(count: int, least: int = 1) -> list[Steps]:
    """Cuts `range(count)` into a bounded number of ranges."""
    hands = min(max(count, least), _MOST_ELEMENTS)
    return [(count * hand // hands, count * (hand + 1) // hands) for hand in range(hands)]


def _spill(tasks: Steps, job: Job) -> Iterator[str]:
    yield ""  # the later steps must run even if there is no part
    with marked():
        yield from spill_tasks(range(*tasks), job)


def _spill_slab(slab: Slab, job: Job) -> str:
    with marked():
        return spill_slab(slab, job)


def _lay_out(names: tuple[int, Iterable[str]], job: Job) -> list[tuple[int, Steps]]:
    with marked():
        return list(enumerate(_deal(lay_out(names[1], job))))


def _deal_shards(_: Any, job: Job) -> list[tuple[int, Steps]]:
    with marked():
        return list(enumerate(_deal(count_shards(job))))


def _work(hand: tuple[int, Iterable[Steps]], work: Callable[[range, Job], None], job: Job) -> tuple[int, int]:
    with marked():
        for steps in hand[1]:
            work(range(*steps), job)
    return 0, hand[0]


def _commit(_: Any, job: Job) -> str:
    with marked():
        commit(job)
    return job.output


def _finish(parts: Any, job: Job) -> Any:
    """From the names of parts to a dataset. Each GroupByKey either waits for a step or spreads the next."""
    return (
        parts
        | "Key" >> beam.Map(lambda name: (0, name))
        | "AwaitSpills" >> beam.GroupByKey()
        | "LayOut" >> beam.FlatMap(_lay_out, job)
        | "SpreadRegrouping" >> beam.GroupByKey()
        | "Regroup" >> beam.Map(_work, regroup, job)
        | "AwaitRegrouping" >> beam.GroupByKey()
        | "DealShards" >> beam.FlatMap(_deal_shards, job)
        | "SpreadShards" >> beam.GroupByKey()
        | "WriteShards" >> beam.Map(_work, write_shards, job)
        | "AwaitShards" >> beam.GroupByKey()
        | "Commit" >> beam.Map(_commit, job)
    )


def build_conversion(pipeline: Any, job: Job, tasks: int) -> None:
    hands = pipeline | "DealTasks" >> beam.Create(_deal(tasks, _LEAST_ELEMENTS))
    _finish(hands | "Spill" >> beam.FlatMap(_spill, job), job)


def _read(tasks: Steps, catalog: Catalog, skip_bad_records: bool) -> Iterator[Slab]:
    for task in catalog.tasks[slice(*tasks)]:
        for span in task:
            yield from read_slabs(catalog, span, skip_bad_records)


class ReadHDF5(beam.PTransform):
    """Reads source files as a PCollection of `Slab`s of a few MB each.

    The arguments are those of `datapipe.convert`. The inputs are checked at once, before the pipeline runs.
    """

    def __init__(
        self,
        inputs: Inputs,
        fields: Sequence[str] | None = None,
        *,
        splits: Sequence[str] | None = None,
        length_field: str | None = None,
        skip_bad_records: bool = False,
    ) -> None:
        super().__init__()
        self._catalog = make_catalog(inputs, fields, splits, warnings.warn, length_field=length_field)
        self._skip = skip_bad_records

    def expand(self, pipeline: Any) -> Any:
        hands = pipeline | beam.Create(_deal(len(self._catalog.tasks)))
        # A fresh catalog has not cached its tasks, which would make the graph grow with the data.
        catalog = Catalog.from_json(self._catalog.to_json())
        return hands | "Read" >> beam.FlatMap(_read, catalog, self._skip)


def _clear(output: str, job: Job) -> str:
    staging.clear(job)
    return output


class WriteDataset(beam.PTransform):
    """Writes a PCollection of `Slab`s as a dataset, and gives one element: its path, once it is complete.

    The arguments are those of `datapipe.convert`. Ids follow the source order of the slabs. A pipeline that
    is run again starts over, since your steps may have changed.
    """

    def __init__(
        self,
        output: str | os.PathLike[str],
        *,
        num_shards: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        overwrite: bool = False,
    ) -> None:
        super().__init__()
        self._output, self._overwrite = locate(output), overwrite
        self._settings = writing_settings(num_shards, seed, shuffle)

    def expand(self, slabs: Any) -> Any:
        with locked(self._output):
            settings = {**self._settings, "pipeline": uuid.uuid4().hex}
            job = staging.begin(self._output, settings, None, self._overwrite, warnings.warn)
        nothing = slabs.pipeline | "Start" >> beam.Create([""])
        parts = (slabs | "Spill" >> beam.Map(_spill_slab, job), nothing) | beam.Flatten()
        return _finish(parts, job) | "Clear" >> beam.Map(_clear, job)
