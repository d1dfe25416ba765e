"""From the options that divide records to a rule. It reads the fields that it needs before the job starts."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import check_name
from datapipe.sources.genome.leakage import overlap_warnings
from datapipe.sources.path_patterns import natural_key
from datapipe.sources.slab import Slab, origins
from datapipe.sources.source import Source
from datapipe.sources.splits.group_keys import (
    draws_for_groups,
    draws_for_records,
    group_keys,
    group_name,
    listed,
)
from datapipe.sources.splits.rule import SplitRule
from datapipe.sources.splits.split_options import SplitOptions

# Up to here the draws are counted first, so that shares are exact. Beyond, chance is as good.
_COUNTED_RECORDS = 1 << 22
_COUNTED_TEXT_BYTES = 16 << 20
_MOST_SPLITS = 1000
_MOST_NAMED_GROUPS = 100_000
_WIDE_MISS = 1.5  # a split has this many times its share, or as much too little


def plan_splits(
    source: Source,
    options: SplitOptions,
    seed: int,
    say: Callable[[str], None],
    known: Mapping[bytes, str] | None = None,
    first_file: int = 0,
) -> SplitRule:
    """The rule for a source. Without options it leaves every slab as it is.

    Args:
        source: the records to divide.
        options: how to divide them.
        seed: of the holdout.
        say: takes a line of progress.
        known: when appending, the split of each group that the dataset has. These groups stay there.
        first_file: when appending, the number that the source's first input gets. A split may then get no
            new record.
    """
    field = options.split_by or options.group_by
    if field:
        say(f"Reading the values of {field}, to divide the records.")
    return _Planner(source, options, seed, known or {}, first_file).plan()


@dataclass
class _Draws:
    """The distinct draws of the records that a holdout divides, rising, and how many records have each."""

    values: np.ndarray
    counts: np.ndarray
    keys: set[bytes] | None = None  # the groups, unless there are too many to name


@dataclass
class _Planner:
    source: Source
    options: SplitOptions
    seed: int
    known: Mapping[bytes, str]
    first_file: int

    def plan(self) -> SplitRule:
        options = self.options
        rule = SplitRule(self.source.splits, _parent(self.source.splits), seed=self.seed)
        if options.split_by:
            rule = self._split_by(rule, options.split_by)
        for name in (*options.assign, *options.holdout):
            if name in rule.splits and (name != rule.parent or name in options.holdout):
                raise UsageError(f"There is a split {name} already. Give the held-out records another name.")
        splits = [*rule.splits, *options.assign, *options.holdout, *self.known.values()]
        rule = replace(rule, splits=list(dict.fromkeys(splits)))
        if options.group_by:
            rule = replace(
                rule, group_by=self.source.schema[options.group_by].name, split_of_group=self.known
            )
        if options.assign:
            rule = self._assign(rule)
        if options.holdout:
            rule = self._hold_out(rule)
        if "split" in self.source.schema and len(self.source.splits) == 1 and not options.split_by:
            hint = "The field split is stored like any other. To divide the records by it, pass --split-by split."
            rule = replace(rule, summary=[*rule.summary, hint])
        return rule

    def _scan(self, name: str, rule: SplitRule) -> Iterator[Slab]:
        """The parent split under `rule`, with at least the field `name`."""
        source = self.source.only([field for field in (name, rule.split_by) if field])
        by_value = replace(rule, split_of_group={}, group_by=None)
        for task in range(source.task_count):
            for slab in source.read(task, skip_bad_records=True):
                slab = replace(slab, file_number=slab.file_number + self.first_file)
                for piece in by_value.divide(slab):
                    if piece.split == rule.parent and len(piece):
                        yield piece

    def _split_by(self, rule: SplitRule, name: str) -> SplitRule:
        field = self.source.schema[name]
        if len(rule.splits) > 1:
            raise UsageError(
                f"--split-by makes the splits, and there are {listed(rule.splits)}. Leave it out."
            )
        split_of: dict[bytes, str] = {}
        for slab in self._scan(name, rule):
            for key in set(group_keys(slab.columns[name])) - split_of.keys():
                split_of[key] = group_name(field, key)
            if len(split_of) > _MOST_SPLITS:
                raise DataError(
                    f"{name} has more than {_MOST_SPLITS:,} values, too many to be splits. To keep equal values "
                    f"together, use --group-by {name} with --holdout or --assign."
                )
        splits = sorted(set(split_of.values()), key=lambda split: (split != "train", natural_key(split)))
        for split in splits:
            try:
                check_name("split", split)
            except UsageError as error:
                raise DataError(
                    f"The field {name}: {error} Name the splits yourself, with --group-by {name} --assign."
                ) from None
        if not splits:
            return rule
        split_of = dict(sorted(split_of.items()))
        return replace(rule, splits=splits, parent=_parent(splits), split_by=name, split_of_value=split_of)

    def _assign(self, rule: SplitRule) -> SplitRule:
        assert rule.group_by
        field = self.source.schema[rule.group_by]
        keys: set[bytes] = set()
        for slab in self._scan(field.name, rule):
            keys.update(group_keys(slab.columns[field.name]))
        name_of = {key: group_name(field, key) for key in keys | self.known.keys()}
        split_of_name = {group: split for split, groups in self.options.assign.items() for group in groups}
        names = set(name_of.values())
        for group in split_of_name:
            if group not in names:
                raise DataError(
                    f"No record of {rule.parent} has the {field.name} {group}.{did_you_mean(group, names)} "
                    f"Its values are {listed(names)}."
                )
        placed = dict(self.known)
        for key, group in sorted(name_of.items()):
            if (
                group in split_of_name
                and placed.setdefault(key, split_of_name[group]) != split_of_name[group]
            ):
                raise UsageError(
                    f"{group} is in the dataset's split {placed[key]} already, and a group is never in two. "
                    "Assign it there, or convert all inputs anew."
                )
        staying = [name_of[key] for key in keys if placed.get(key, rule.parent) == rule.parent]
        if not staying and not self.first_file:
            raise DataError(
                f"Every value of {field.name} is assigned, so {rule.parent} would be empty. Leave some out of "
                "--assign."
            )
        groups = {split: list(groups) for split, groups in self.options.assign.items()}
        if staying and not self.options.holdout:
            groups[rule.parent] = staying
        summary = [_groups_line(split, field.name, members) for split, members in groups.items()]
        return replace(rule, split_of_group=placed, summary=summary)

    def _hold_out(self, rule: SplitRule) -> SplitRule:
        shares = self.options.holdout
        draws = self._group_draws(rule) if rule.group_by else self._record_draws(rule)
        summary = [*rule.summary, *self.source.holdout_warnings(rule.group_by)]
        summary += overlap_warnings(self.source, rule.parent, rule.group_by)
        too_few = draws is not None and len(draws.values) <= len(shares)
        if draws is not None and too_few and not self.first_file:
            raise _too_few(rule, len(draws.values), len(shares))
        if draws is None or too_few:
            ends = np.cumsum(list(shares.values()))
            rule = replace(rule, limits={name: int(end * 2**64) for name, end in zip(shares, ends)})
        else:
            rule = replace(rule, limits=_nearest_limits(draws, shares))
            summary += self._describe(rule, draws)
        basis = f"the values of {rule.group_by}" if rule.group_by else "the inputs and their order"
        summary.append(
            f"The holdout depends on the seed and on {basis}. To add inputs and move no record, use --append."
        )
        return replace(rule, summary=summary)

    def _record_draws(self, rule: SplitRule) -> _Draws | None:
        """None if there are too many records for counting to matter."""
        inputs = list(enumerate(self.source.inputs, self.first_file))
        if not rule.split_by:
            inputs = [(number, file) for number, file in inputs if file.split == rule.parent]
        uncounted = [file for _, file in inputs if file.count is None]
        if sum(file.count or 0 for _, file in inputs) > _COUNTED_RECORDS:
            return None
        if sum(file.size for file in uncounted) > _COUNTED_TEXT_BYTES:
            return None
        counted = {number: file.count for number, file in inputs if file.count is not None}
        if rule.split_by:
            counted = {}
        places = [origins(number, np.arange(count)) for number, count in counted.items()]
        if len(counted) < len(inputs):
            slabs = self._scan(self.source.schema.names[0], rule)
            places += [slab.origins() for slab in slabs if slab.file_number not in counted]
        values = np.sort(draws_for_records(np.concatenate([np.zeros(0, np.uint64), *places]), self.seed))
        return _Draws(values, np.ones(len(values), np.int64))

    def _group_draws(self, rule: SplitRule) -> _Draws:
        assert rule.group_by
        values, counts = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)]
        keys: set[bytes] | None = set()
        for slab in self._scan(rule.group_by, rule):
            sizes = Counter(group_keys(slab.columns[rule.group_by]))
            free = [key for key in sizes if key not in rule.split_of_group]
            values.append(draws_for_groups(free, self.seed))
            counts.append(np.array([sizes[key] for key in free], np.int64))
            if keys is not None:
                keys.update(free)
                keys = keys if len(keys) <= _MOST_NAMED_GROUPS else None
        distinct, which = np.unique(np.concatenate(values), return_inverse=True)
        return _Draws(distinct, np.bincount(which, np.concatenate(counts)), keys)

    def _describe(self, rule: SplitRule, draws: _Draws) -> Iterator[str]:
        """The groups of each split, and a warning for each share that whole groups cannot come near."""
        if not rule.group_by:
            return
        splits = [*rule.limits, rule.parent]
        limits = np.array(list(rule.limits.values()), np.uint64)
        if draws.keys is not None:
            field, keys = self.source.schema[rule.group_by], list(draws.keys)
            numbers = limits.searchsorted(draws_for_groups(keys, self.seed)).tolist()
            for number, split in enumerate(splits):
                names = [group_name(field, key) for key, found in zip(keys, numbers) if found == number]
                yield _groups_line(split, field.name, names)
        reached = np.bincount(limits.searchsorted(draws.values), draws.counts) / draws.counts.sum()
        asked = [*self.options.holdout.values(), 1 - sum(self.options.holdout.values())]
        missed = [
            f"{split} has {share:.1%} of the records instead of {wanted:.1%}"
            for split, share, wanted in zip(splits, reached, asked)
            if not 1 / _WIDE_MISS <= share / wanted <= _WIDE_MISS
        ]
        if missed:
            yield (
                f"Warning: {', and '.join(missed)}, since the {len(draws.values):,} groups of {rule.group_by} "
                "stay whole. Choose the groups with --assign, or try another --seed."
            )


def _parent(splits: list[str]) -> str:
    return "train" if "train" in splits else splits[0]


def _groups_line(split: str, field: str, names: list[str]) -> str:
    return f"{split} has the {field} {listed(names)}."


def _too_few(rule: SplitRule, count: int, held_out: int) -> DataError:
    if rule.group_by:
        what, remedy = f"values of {rule.group_by}", "Hold out fewer splits, or group by another field"
    else:
        what, remedy = "records", "Hold out fewer splits"
    return DataError(f"{rule.parent} has only {count} {what}, too few for {held_out + 1} splits. {remedy}.")


def _nearest_limits(draws: _Draws, shares: Mapping[str, float]) -> dict[str, int]:
    """Each split comes as near its share as whole groups can, and every split gets at least one."""
    reached = np.cumsum(draws.counts) / draws.counts.sum()
    limits, last = {}, -1
    for number, (name, end) in enumerate(zip(shares, np.cumsum(list(shares.values())))):
        latest = len(draws.values) - 1 - len(shares) + number
        last = int(np.clip(np.abs(reached - end).argmin(), last + 1, latest))
        limits[name] = int(draws.values[last])
    return limits
