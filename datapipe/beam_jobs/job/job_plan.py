"""What every worker of a job must agree on."""

from dataclasses import dataclass, field
from typing import Any

from datapipe.beam_jobs.job_options import WriteOptions
from datapipe.format.parts import NextPart
from datapipe.format.schema import Schema
from datapipe.sources.registry import decode_source, encode_source
from datapipe.sources.source import Source
from datapipe.sources.splits.rule import SplitRule


@dataclass(frozen=True)
class DividedSource:
    """The source of a job, and how its records are divided into splits."""

    source: Source
    split_rule: SplitRule

    def to_json(self) -> dict[str, Any]:
        return {"source": encode_source(self.source), "split_rule": self.split_rule.to_json()}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "DividedSource":
        return cls(decode_source(data["source"]), SplitRule.from_json(data["split_rule"]))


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
    made: dict[str, object]
    divided: DividedSource | None = None
    schema: Schema | None = None
    next_part: NextPart = field(default_factory=NextPart)
    base_checksum: int | None = None
