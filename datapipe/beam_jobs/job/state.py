"""A job's working files, through which its steps pass each other everything but step numbers.

Every file appears whole or not at all, and has the same bytes whoever writes it. So a step may run twice, and
a rerun keeps what is there.
"""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from datapipe.beam_jobs.job import typed_json
from datapipe.beam_jobs.job.job_plan import JobPlan
from datapipe.beam_jobs.job_options import Limits
from datapipe.errors import DatapipeError
from datapipe.format.manifest import STAGING
from datapipe.storage import join, store_for

Value = TypeVar("Value")

PLAN = "plan.json"
RUN_CHOICES = "choices.json"
SEAL = "seal.json"
SOURCE_FOLDER = "source"  # in the scratch folder, for whatever the source wants to keep there


@dataclass(frozen=True)
class RunChoices:
    """The choices of a job's latest run that do not affect the result.

    Attributes:
        request: of a job with a random key, a hash of its records and settings.
    """

    scratch: str | None
    overwrite: bool = False
    request: str | None = None


@dataclass(frozen=True)
class RecordCounts:
    """What became of a job's records. `changes` counts the values changed on purpose, by field and kind."""

    read: int
    written: int
    skipped: int
    changes: dict[str, dict[str, int]]


@dataclass(frozen=True)
class Seal:
    """Written once the new dataset is wholly staged. From then on only the swap is left to do.

    Attributes:
        manifest: the text of the new manifest.
        old: the files of the dataset that it replaces.
        kept: the files that it takes over from the dataset that it adds to.
        counts: of this job alone, where the manifest has those of the whole dataset.
        notes: sentences for the summary.
    """

    manifest: str
    old: list[str]
    kept: list[str] = field(default_factory=list)
    counts: RecordCounts | None = None
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class StepCounts:
    """What one step has handled, for the runner's counters."""

    records: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Job:
    """Where one conversion keeps its files. It is small, and travels with the Beam graph.

    Attributes:
        key: a hash of the inputs and the settings, so that the files of two jobs never mix.
        scratch: the folder of the shuffle's files.
        attempt: tells apart the runs of one job.
        steps_run_once: whether the runner never repeats a step, so that what a step has used up can be freed.
    """

    output: str
    key: str
    scratch: str
    attempt: str
    limits: Limits
    steps_run_once: bool = False

    def staged(self, *names: str) -> str:
        return join(self.output, STAGING, self.key, *names)

    def spilled(self, *names: str) -> str:
        return join(self.scratch, *names)

    @property
    def sealed(self) -> bool:
        return exists(self.staged(SEAL))

    @property
    def seal(self) -> Seal:
        return self.load(Seal, self.staged(SEAL))

    @property
    def plan(self) -> JobPlan:
        return self.load_once(JobPlan, self.staged(PLAN))

    def load_once(self, kind: type[Value], path: str) -> Value:
        """Like `load`, for a file that many steps need and that does not change during an attempt."""
        return _load_once(self, cast(Hashable, kind), path)

    def load(self, kind: type[Value], path: str) -> Value:
        try:
            data = store_for(path).read(path)
        except FileNotFoundError:
            raise DatapipeError(
                f"{path} has vanished: another job was started on {self.output}, or the file was removed. "
                "Run the command again once nothing else writes there."
            ) from None
        try:
            return typed_json.decode(kind, data)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise self.start_over(path) from error

    def start_over(self, path: str, trouble: str = "is a working file, and damaged") -> DatapipeError:
        """Makes the next run begin anew, and gives the error that says so."""
        store_for(self.output).delete(self.staged(PLAN))
        return DatapipeError(f"{path} {trouble}. Run the command again; it will start over.")


@functools.lru_cache(maxsize=4)
def _load_once(job: Job, kind: Any, path: str) -> Any:
    return job.load(kind, path)


def exists(path: str) -> bool:
    return store_for(path).stat(path) is not None


def save(path: str, value: object) -> None:
    store_for(path).write(path, typed_json.encode(value))
