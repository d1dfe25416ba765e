"""One job: its options, its plan, its working files and its failures.

The steps pass each other everything but step numbers through the working files. Each appears whole or not at all, and
has the same bytes whoever writes it. So a step may run twice, and a rerun keeps what is there.
"""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self, TypeVar, cast
from urllib.parse import quote, unquote

from datapipe._core import typed_json
from datapipe._core.checks import check_int
from datapipe._core.processes import WorkerDied
from datapipe.errors import DataError, DatapipeError, UsageError
from datapipe.format.manifest import MAX_SHARDS, STAGING, Made, NextPart
from datapipe.format.schema import Schema
from datapipe.sources.paths import as_list
from datapipe.sources.registry import decode_source
from datapipe.sources.source import Source
from datapipe.sources.splits.options import SplitOptions
from datapipe.sources.splits.rule import SplitRule
from datapipe.storage import join, store_for

Value = TypeVar("Value")
PLAN = "plan.json"
RUN_CHOICES = "choices.json"
SEAL = "seal.json"
SOURCE_FOLDER = "source"  # in the scratch folder, for whatever the source wants to keep there
RESUME = "Finished work is kept: run the same command again to resume."


@dataclass(frozen=True)
class WriteOptions:
    """What to write. The attributes are explained with the keywords of `datapipe.convert`."""

    num_shards: int | None = None
    seed: int = 0
    shuffle: bool = True
    skip_bad_records: bool = False
    compress: bool = False
    append: bool = False
    overwrite: bool = False
    split_options: SplitOptions = field(default_factory=SplitOptions)

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """From the keywords of a public function, or the flags of a command. It passes over all others."""
        own = _own_keywords(cls, keywords)
        if keywords.get("no_shuffle"):
            own["shuffle"] = False
        return cls(**own, split_options=SplitOptions.parse(**_own_keywords(SplitOptions, keywords)))

    def __post_init__(self) -> None:
        # The values go into the manifest, so NumPy's numbers and truthy objects become plain ones.
        object.__setattr__(self, "seed", check_int("seed", self.seed, 0))
        for name in ("shuffle", "skip_bad_records", "compress", "append", "overwrite"):
            object.__setattr__(self, name, bool(getattr(self, name)))
        if self.num_shards is not None:
            object.__setattr__(self, "num_shards", check_int("num_shards", self.num_shards))
            if self.num_shards > MAX_SHARDS:
                raise UsageError(f"A split has at most {MAX_SHARDS:,} shards, not {self.num_shards:,}.")
        if self.append and self.overwrite:
            raise UsageError("--append keeps the dataset and --overwrite replaces it. Pass one of them.")


@dataclass(frozen=True)
class RunOptions:
    """Where to run, which never changes the dataset. The attributes are keywords of `datapipe.convert`."""

    runner: str = "local"
    workers: int | None = None
    beam_options: Sequence[str] = ()
    scratch: str | os.PathLike[str] | None = None
    quiet: bool = False

    @classmethod
    def among(cls, keywords: Mapping[str, Any]) -> Self:
        """Like `WriteOptions.among`."""
        own = _own_keywords(cls, keywords)
        own["beam_options"] = as_list(keywords.get("beam_options"))
        return cls(**own)

    def __post_init__(self) -> None:
        if self.workers is not None:
            check_int("workers", self.workers)


def _own_keywords(kind: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {option.name: keywords[option.name] for option in fields(kind) if option.name in keywords}


@dataclass(frozen=True)
class Limits:
    """The sizes and times that a job works with. None of them changes the dataset.

    Attributes:
        spill_bytes: a task spills what it holds above this. None is a little more than the source's task size.
        most_runs: the runs that one shard is merged from. A split with more is regrouped first.
        read_bytes: the size that one read from a run should have.
        most_block_bytes: of the records that are merged at once.
        patience_seconds: how long a Dataflow job may be out of sight before the command stops waiting.
    """

    spill_bytes: int | None = None
    most_runs: int = 1024
    read_bytes: int = 128 << 10
    most_block_bytes: int = 32 << 20
    patience_seconds: float = 60


DISK_LIMITS = Limits()
OBJECT_STORE_LIMITS = Limits(most_runs=128, read_bytes=1 << 20, most_block_bytes=128 << 20)


@dataclass(frozen=True)
class DividedSource:
    """The source of a job, as `encode_source` gives it, and how its records are divided into splits."""

    encoded: dict[str, Any]
    split_rule: SplitRule

    @functools.cached_property
    def source(self) -> Source:
        return decode_source(self.encoded)


@dataclass(frozen=True)
class JobPlan:
    """Everything that decides the bytes that a job writes.

    Attributes:
        made: the settings, as the manifest will give them.
        divided: None if the slabs come from a user's pipeline, and were spilled as they arrived.
        schema: as stored, which may compress fields of the source's. None likewise.
        next_part: the ids and the file names with which the job begins.
        base_checksum: of the manifest of the dataset that the job adds to, if it does.
    """

    options: WriteOptions
    made: Made
    divided: DividedSource | None = None
    schema: Schema | None = None
    next_part: NextPart = field(default_factory=NextPart)
    base_checksum: int | None = None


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
        steps: of each split, if the dataset is one of series.
    """

    manifest: str
    old: list[str]
    kept: list[str]
    counts: RecordCounts
    notes: list[str]
    steps: dict[str, int] = field(default_factory=dict)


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


class PassingFailure(DatapipeError):
    """A failure that lies with neither the input nor the call, so that the same job may succeed later."""


_KINDS = {kind.__name__: kind for kind in (DataError, UsageError, PassingFailure, DatapipeError)}
_ENVELOPE = re.compile(r"\[datapipe (\w+) ([\w%.~/-]+)\]")


def explain(error: Exception) -> DatapipeError:
    """Any error of a step as one of ours."""
    if isinstance(error, WorkerDied):
        return PassingFailure(str(error))
    if isinstance(error, DatapipeError):
        return error
    if isinstance(error, MemoryError):
        return PassingFailure("A worker ran out of memory. Use fewer --workers.")
    if not isinstance(error, OSError):
        return PassingFailure(f"A worker failed: {type(error).__name__}: {str(error).rstrip('.')}.")
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return PassingFailure(
            f"{error.filename} cannot be written: {error.strerror}. Free some disk space (converting needs up to "
            "twice the dataset's size, and more on a cluster; --scratch puts the shuffle's share elsewhere)."
        )
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) and error.filename:
        return DatapipeError(
            f"{error.filename}: {error.strerror}. Change the permissions, or name a place that you may use."
        )
    return PassingFailure(f"{str(error).rstrip('.')}.")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns the failures of disks, stores and memory into errors of ours."""
    try:
        yield
    except (OSError, MemoryError, WorkerDied) as error:
        raise explain(error) from error


@contextlib.contextmanager
def enveloped() -> Iterator[None]:
    """Adds to an error of ours an encoded copy, which `recover` finds in any runner's report."""
    try:
        with explained():
            yield
    except DatapipeError as error:
        kind = next(kind for kind in _KINDS.values() if isinstance(error, kind))
        raise kind(f"{error} [datapipe {kind.__name__} {quote(str(error), errors='replace')}]") from error


def recover(report: str) -> DatapipeError | None:
    """The error that `enveloped` put into a runner's report, if there is one."""
    match = _ENVELOPE.search(report)
    if match is None:
        return None
    return _KINDS.get(match[1], DatapipeError)(unquote(match[2]))


def failure_in(report: str) -> DatapipeError:
    """The error in a runner's report of a failed job: ours if it has one, or else its last line."""
    last_line = report.strip().rpartition("\n")[2].strip() or "no reason given"
    return recover(report) or PassingFailure(f"A worker failed: {last_line[:500].rstrip('.')}.")
