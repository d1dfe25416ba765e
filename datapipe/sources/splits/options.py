"""How a user asks for records to be divided among splits, and how a dataset that is added to was divided."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datapipe._core.notices import say
from datapipe._core.ragged import Column
from datapipe.dataset.records import open_records, record_set_of
from datapipe.errors import UsageError
from datapipe.format.manifest import Manifest
from datapipe.format.schema import check_name
from datapipe.sources.series import GROUP, Division
from datapipe.sources.source import Source

Shares = Mapping[str, float] | str | Sequence[str]
"""`{"valid": 0.05}`, or texts such as `valid=0.05`."""
Assignments = Mapping[str, str | int | Sequence[str | int]] | str | Sequence[str]
"""`{"test": ["chr8", "chr9"]}`, or texts such as `test=chr8,chr9`."""


@dataclass(frozen=True)
class SplitOptions:
    """The flags that divide records.

    Attributes:
        holdout: the share of the training records that each held-out split takes.
        group_by: a field whose equal values stay in one split.
        assign: the values of `group_by` that form each named split.
        split_by: a field whose value names each record's split.
    """

    holdout: dict[str, float] = field(default_factory=dict)
    group_by: str | None = None
    assign: dict[str, tuple[str, ...]] = field(default_factory=dict)
    split_by: str | None = None

    @classmethod
    def parse(
        cls,
        holdout: Shares | None = None,
        group_by: str | None = None,
        assign: Assignments | None = None,
        split_by: str | None = None,
    ) -> "SplitOptions":
        options = cls(parse_shares(holdout), group_by, parse_assignments(assign), split_by)
        if group_by and not (options.holdout or options.assign):
            raise UsageError(
                "--group-by needs --holdout or --assign, such as --holdout valid=0.05 or --assign test=chr8."
            )
        if options.assign and not group_by:
            raise UsageError(
                "--assign needs the field that holds these values, such as --group-by chrom; or for whole "
                "series, --group-by series."
            )
        check_made_once(options.assign, options.holdout)
        return options

    def of_series(self, seed: int, earlier: Manifest | None) -> Division:
        """If the dataset `earlier` keeps series whole, so does an append."""
        if self.split_by or self.group_by not in (None, GROUP):
            raise UsageError(
                "Series are divided into stretches, and not by the values of a field. Use --holdout for the last "
                f"steps of each, or --group-by {GROUP} with --holdout or --assign for whole series."
            )
        groups = [self.group_by, *(part.made.group_by for part in (earlier.parts if earlier else ()))]
        return Division(self.holdout, self.assign, is_whole=GROUP in groups, seed=seed)


def check_made_once(assigned: Iterable[str], drawn: Collection[str]) -> None:
    """Of the splits that are given by name, and those that get a share."""
    for name in assigned:
        if name in drawn:
            raise UsageError(f"The split {name} is both assigned and drawn. Give one of them another name.")


def holdout_flags(shares: Mapping[str, float]) -> list[str]:
    return [f"--holdout {split}={share}" for split, share in shares.items()]


def check_as_in_dataset(subject: str, stored: object, asked: object, rule: str) -> None:
    """Raises if an append asks for another setting than the dataset has. `rule` says why it must not."""
    if stored != asked:
        there, here = ("not set" if value is None else value for value in (stored, asked))
        raise UsageError(
            f"{subject} is {there} in the dataset, and {here} here, but {rule}. Use the dataset's setting, or "
            "convert all inputs anew."
        )


def _texts(value: str | Sequence[str] | None) -> Sequence[str]:
    return [value] if isinstance(value, str) else value or []


def parse_shares(holdout: Shares | None) -> dict[str, float]:
    try:
        if isinstance(holdout, Mapping):
            pairs: list[Any] = list(holdout.items())
        else:
            pairs = [part.split("=") for text in _texts(holdout) for part in text.split(",")]
        shares = {name: float(share) for name, share in pairs}
    except (AttributeError, TypeError, ValueError):
        raise UsageError(f"Write a holdout as NAME=SHARE, such as valid=0.05, not {holdout!r}.") from None
    for name in shares:
        check_name("split", name)
    positive = all(share > 0 for share in shares.values())
    if len(shares) < len(pairs) or not positive or sum(shares.values()) >= 1:
        raise UsageError(
            "Held-out splits need distinct names, and shares above 0 that add up to less than 1."
        )
    return shares


def parse_assignments(assign: Assignments | None) -> dict[str, tuple[str, ...]]:
    """The groups of each split. No group is in two."""
    pairs = assign.items() if isinstance(assign, Mapping) else map(_assignment, _texts(assign))
    split_of: dict[str, str] = {}
    for split, value in pairs:
        check_name("split", split)
        for group in _groups(split, value):
            if split_of.setdefault(group, split) != split:
                raise UsageError(f"{group} is assigned to both {split_of[group]} and {split}. Name it once.")
    splits = dict.fromkeys(split_of.values())
    return {split: tuple(group for group in split_of if split_of[group] == split) for split in splits}


def _assignment(text: str) -> tuple[str, str]:
    if not isinstance(text, str) or "=" not in text:
        raise UsageError(f"Write an assignment as SPLIT=GROUP,..., such as test=chr8,chr9, not {text!r}.")
    split, _, groups = text.partition("=")
    return split, groups


def _groups(split: str, value: Any) -> list[str]:
    if isinstance(value, str):
        groups = [group.strip() for group in value.split(",") if group.strip()]
    elif hasattr(value, "__iter__"):
        groups = [str(group) for group in value]
    else:
        groups = [str(value)]
    if not groups:
        raise UsageError(f"No group is assigned to {split}. Name some, such as {split}=chr8,chr9.")
    return groups


@dataclass(frozen=True)
class EarlierDataset:
    folder: str
    manifest: Manifest

    @property
    def held_out(self) -> list[str]:
        """The splits that a holdout has filled, or was to."""
        return list(dict.fromkeys(name for part in self.manifest.parts for name in part.made.holdout))

    @property
    def owed(self) -> dict[str, float]:
        return {name: count for part in self.manifest.parts for name, count in part.made.holdout_owed.items()}

    def column(self, split: str, field: str, ids: np.ndarray | None = None) -> Column:
        return record_set_of(open_records(self.folder, split)).column(field, ids)

    def keep_division(self, source: Source, asked: SplitOptions) -> SplitOptions:
        """Takes over the fields by which the dataset was divided, so that no group leaks into another split."""
        newest_first = [part.made for part in reversed(self.manifest.parts)]
        group_by = next((made.group_by for made in newest_first if made.group_by), None)
        split_by = next((made.split_by for made in newest_first if made.split_by), None)
        if group_by and asked.group_by:
            check_as_in_dataset("--group-by", group_by, asked.group_by, "each group must stay in one split")
        if group_by and not asked.group_by:
            say(f"As in the dataset, records with equal values of {group_by} stay in one split.")
            asked = replace(asked, group_by=group_by)
        if split_by and not asked.split_by and source.splits == ["train"]:  # or else the user named a split
            say(f"As in the dataset, the value of {split_by} names each record's split.")
            asked = replace(asked, split_by=split_by)
        self.tell_of_holdout(asked)
        return asked

    def tell_of_holdout(self, asked: SplitOptions) -> None:
        shares = next(
            (part.made.holdout for part in reversed(self.manifest.parts) if part.made.holdout), None
        )
        if shares and not asked.holdout:
            flags = " ".join(holdout_flags(shares))
            say(f"No share of the new records is held out. The dataset was made with {flags}.")
