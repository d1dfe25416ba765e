"""What a job is told: what to write, where to run, and the sizes that it works with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.format.manifest import MAX_SHARDS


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

    def __post_init__(self) -> None:
        if self.workers is not None:
            check_int("workers", self.workers)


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
