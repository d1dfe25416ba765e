"""How the dataset that a job adds to was divided, so that the new records go on in the same way."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from datapipe._core.ragged import Column
from datapipe.dataset.records import open_records, record_set_of
from datapipe.errors import UsageError
from datapipe.format.manifest import Manifest
from datapipe.sources.source import Source
from datapipe.sources.splits.split_options import SplitOptions

OWED = "holdout_owed"
"""The key of a part's `made` that has `SplitRule.owed`."""


@dataclass(frozen=True)
class EarlierDataset:
    folder: str
    manifest: Manifest

    @property
    def held_out(self) -> list[str]:
        """The splits that a holdout has filled, or was to."""
        return list(
            dict.fromkeys(name for part in self.manifest.parts for name in part.made.get("holdout", ()))
        )

    @property
    def owed(self) -> dict[str, float]:
        return {
            name: count for part in self.manifest.parts for name, count in part.made.get(OWED, {}).items()
        }

    def column(self, split: str, field: str, ids: np.ndarray | None = None) -> Column:
        return record_set_of(open_records(self.folder, split)).column(field, ids)

    def keep_division(self, source: Source, asked: SplitOptions, say: Callable[[str], None]) -> SplitOptions:
        """Takes over the fields by which the dataset was divided, so that no group leaks into another split."""
        made = [part.made for part in reversed(self.manifest.parts)]
        group_by, split_by, shares = (
            next((part[key] for part in made if part.get(key)), None)
            for key in ("group_by", "split_by", "holdout")
        )
        if group_by and asked.group_by not in (None, group_by):
            raise UsageError(
                f"{self.folder} keeps equal values of {group_by} in one split, which grouping by {asked.group_by} "
                f"would part. Pass --group-by {group_by}, or convert all inputs anew."
            )
        if group_by and not asked.group_by:
            say(f"As in the dataset, records with equal values of {group_by} stay in one split.")
            asked = replace(asked, group_by=group_by)
        if split_by and not asked.split_by and source.splits == ["train"]:  # or else the user named a split
            say(f"As in the dataset, the value of {split_by} names each record's split.")
            asked = replace(asked, split_by=split_by)
        if shares and not asked.holdout:
            flags = " ".join(f"--holdout {split}={share}" for split, share in shares.items())
            say(f"No share of the new records is held out. The dataset was made with {flags}.")
        return asked
