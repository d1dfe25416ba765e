"""From the options that divide records to a rule. It reads the fields that it needs before the job starts.

Records that must stay together share a draw: the groups of `--group-by`, or else mates, or else chains of
overlapping windows. A draw that the dataset has already stays in its split, and a holdout divides the others.
"""

import contextlib
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe._core.notices import counted, say
from datapipe._core.ragged import Column
from datapipe._core.threads import parallel_map
from datapipe.dataset.overlaps import PLACE_FIELDS, Places, has_coordinates
from datapipe.dataset.split import StoredSplit
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import Framing
from datapipe.format.index import Index
from datapipe.format.manifest import NextPart, read_sources
from datapipe.format.schema import Field, check_name
from datapipe.sources.fastx.parsers import first_word, fragment_of
from datapipe.sources.fastx.reader import first_records
from datapipe.sources.files.source import FileSource
from datapipe.sources.slab import Slab, origins
from datapipe.sources.source import Source
from datapipe.sources.split_words import HELD_OUT, TRAINING, WORDS, parent_of
from datapipe.sources.splits.options import EarlierDataset, SplitOptions
from datapipe.sources.splits.rule import (
    SplitRule,
    draws_for_groups,
    draws_for_records,
    group_keys,
    group_name,
    listed,
)
from datapipe.sources.syntax import field_flags, natural_key

_FIRST_READS = 64  # of each file
_MOST_MATES = 4  # two reads and two indexes. More reads of one file share a sample's name, not a fragment's
_FILES_AT_ONCE = 16
# Up to here the draws are counted first, so that shares are exact. Beyond, chance is as good.
_COUNTED_RECORDS = 1 << 22
_COUNTED_TEXT_BYTES = 16 << 20
_MOST_SPLITS = 1000
_MOST_OWN_SPLITS = 16
_MOST_NAMED_GROUPS = 100_000
_WIDE_MISS = 1.5  # a split has this many times its share, or as much too little
_NO_DRAWS = np.zeros(0, np.uint64)


def plan_splits(
    source: Source,
    options: SplitOptions,
    seed: int,
    earlier: EarlierDataset | None = None,
) -> SplitRule:
    """The rule for a source. Without options it leaves every slab as it is.

    Args:
        source: the records to divide.
        options: how to divide them.
        seed: of the holdout.
        earlier: the dataset that the records join. A split may then get no new record.
    """
    if source.layout:  # series are divided as they are laid out
        if earlier:
            earlier.tell_of_holdout(options)
        division = options.of_series(seed, earlier.manifest if earlier else None)
        return SplitRule(source.splits, source.splits[0], options, summary=division.describe())
    if earlier:
        options = earlier.keep_division(source, options)
    name = options.split_by or options.group_by
    if name:
        say(f"Reading the values of {name}, to divide the records.")
    return _Planner(source, options, seed, earlier).plan()


@dataclass
class _Groups:
    """The records of the parent split, by the draws that they share.

    Attributes:
        noun: what the groups are, in the plural.
        draws: of the groups, rising.
        counts: the records in each.
        stored: the draws that each split of the earlier dataset has.
        keys: the value of each draw, for as many as there is room to name.
    """

    noun: str
    draws: np.ndarray
    counts: np.ndarray
    stored: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    keys: dict[int, bytes] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, noun: str, draws: np.ndarray) -> "_Groups":
        """From the draw of each record."""
        return cls(noun, *np.unique(draws, return_counts=True))

    @classmethod
    def joined(cls, noun: str, parts: list["_Groups"]) -> "_Groups":
        draws, which = np.unique(
            np.concatenate([_NO_DRAWS, *(part.draws for part in parts)]), return_inverse=True
        )
        counts = np.zeros(len(draws), np.int64)
        np.add.at(counts, which, np.concatenate([counts[:0], *(part.counts for part in parts)]))
        return cls(noun, draws, counts)

    def among(self, draws: Collection[int]) -> np.ndarray:
        """Whether each group has one of these draws."""
        return np.isin(self.draws, np.fromiter(draws, np.uint64, len(draws)))


class _Planner:
    def __init__(
        self, source: Source, options: SplitOptions, seed: int, earlier: EarlierDataset | None
    ) -> None:
        self.source, self.options, self.seed, self.earlier = source, options, seed, earlier
        self.first_file = NextPart.after(earlier.manifest if earlier else None).first_file
        self.stored_splits = list(earlier.manifest.splits) if earlier else []

    def plan(self) -> SplitRule:
        options = self.options
        rule = SplitRule(self.source.splits, parent_of(self.source.splits), options, seed=self.seed)
        if options.split_by:
            rule = self._split_by(rule, options.split_by)
        elif len(rule.splits) == 1 and rule.parent.lower() in TRAINING:
            self._check_own_splits(rule)
        for name in (*options.assign, *options.holdout):
            if name in rule.splits and (name != rule.parent or name in options.holdout):
                raise UsageError(f"There is a split {name} already. Give the held-out records another name.")
        splits = [*rule.splits, *options.assign, *options.holdout, *self.stored_splits]
        rule = replace(rule, splits=list(dict.fromkeys(splits)))
        rule, groups = self._find_groups(rule)
        if groups is not None:
            rule = self._keep_stored(rule, groups)
        if groups is not None and options.assign:
            rule = self._assign(rule, groups)
        if options.holdout:
            rule = self._hold_out(rule, groups)
        if groups is not None and options.group_by:
            self._check_windows(rule)
            rule = rule.saying(*self._name_groups(rule, groups))
        return rule.with_fewest_placed()

    def _scan(self, names: Collection[str], rule: SplitRule) -> Iterator[Slab]:
        """The records with at least these fields, in the splits that the source or `split_by` gives them."""
        source = self.source.only([*names, *filter(None, [rule.split_by])])
        by_value = replace(rule, placed={}, limits={})
        for task in range(source.task_count):
            for slab in source.read(task, skip_bad_records=True):
                slab = replace(slab, file_number=slab.file_number + self.first_file)
                yield from filter(len, by_value.divide(slab))

    def _split_by(self, rule: SplitRule, name: str) -> SplitRule:
        field = self.source.schema[name]
        if len(rule.splits) > 1:
            raise UsageError(
                f"--split-by makes the splits, and there are {listed(rule.splits)}. Leave it out."
            )
        split_of: dict[bytes, str] = {}
        for slab in self._scan([name], rule):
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
        parent = parent_of([*self.stored_splits, *splits])  # although an append may have no record for it
        split_of = dict(sorted(split_of.items()))
        return replace(rule, splits=splits, parent=parent, split_by=name, split_of_value=split_of)

    def _check_own_splits(self, rule: SplitRule) -> None:
        """Raises if a field's values say that some of the records which would go to training are held out."""
        fields = [
            field
            for field in self.source.schema
            if (field.kind == "text" or (field.enum and not field.shape))
            and field.name not in (self.options.group_by, *PLACE_FIELDS)
        ]
        first = next(self._scan([field.name for field in fields], rule), None) if fields else None
        if first is None:
            return
        for field in fields:
            values = _few_values(field, [first.columns[field.name]])
            if field.name != "split" and not values.keys() & WORDS:
                continue
            values = _few_values(field, (slab.columns[field.name] for slab in self._scan([field.name], rule)))
            held_out = [values[word] for word in HELD_OUT if word in values]
            if held_out and self.earlier and rule.parent in self.stored_splits:
                values |= _few_values(field, [self.earlier.column(rule.parent, field.name)])
            if held_out and values.keys() & TRAINING:
                raise DataError(
                    f"The field {field.name} marks some records as {held_out[0]}, and they would go to {rule.parent}. "
                    f"To keep these splits, pass --split-by {field.name}. To join them, pass --split all."
                )

    def _drawn_splits(self, rule: SplitRule) -> list[str]:
        """The splits among which a holdout, this one or an earlier one, divides records like the parent's."""
        splits = list(self.options.holdout)
        if self.earlier:
            stored_parent = parent_of(self.stored_splits)
            if splits or (self.earlier.held_out and rule.parent == stored_parent):
                splits += [stored_parent, *self.earlier.held_out]
        return list(dict.fromkeys([rule.parent, *splits])) if splits else []

    def _find_groups(self, rule: SplitRule) -> tuple[SplitRule, _Groups | None]:
        """The rule with its way to draw. The groups are None if it needs none counted."""
        group_by, drawn = self.options.group_by, self._drawn_splits(rule)
        mates = _find_mates(self.source, self.earlier, bool(self.options.holdout)) if drawn else None
        if group_by:
            rule = replace(rule, group_by=self.source.schema[group_by].name)
            if mates and group_by != mates.field:
                raise DataError(
                    f"{mates.first} and {mates.second} are mates, and grouping by {group_by} would put such pairs "
                    "into different splits. Leave out --group-by, which keeps them together."
                )
        if mates:
            rule = replace(rule, group_by=mates.field, by_fragment=True)
            rule = rule.saying(f"Mates, such as {mates.first} and {mates.second}, stay in one split.")
            if not group_by and not self.earlier and self._is_large(rule):
                return rule, None
        elif drawn and not group_by and (field := self._field_of_fragments()):
            # Mates may lie anywhere, as in two files that were joined. A read without one is a group of its own.
            rule = replace(rule, group_by=field, by_fragment=True)
            if not self.earlier and self._is_large(rule):
                return rule, None
        if rule.group_by:
            return rule, self._groups_of_field(rule, self.stored_splits if group_by else drawn)
        if drawn and has_coordinates(self.source.schema):
            return self._groups_of_windows(rule)
        return rule, self._single_records(rule) if self.options.holdout else None

    def _field_of_fragments(self) -> str | None:
        """The field that tells each read's fragment, if all inputs are reads with names of their own."""
        stored = self.earlier.manifest.splits.values() if self.earlier else ()
        field, paths = _name_field(self.source), _sequence_files(self.source)
        if not field or not paths or sum(split.records for split in stored) > _COUNTED_RECORDS:
            return None
        by_file = parallel_map(_first_names, paths, _FILES_AT_ONCE)
        return field if all(names and list(_paired([names])) == names for names in by_file) else None

    def _is_large(self, rule: SplitRule) -> bool:
        inputs = [file for file in self.source.inputs if rule.split_by or file.split == rule.parent]
        text_bytes = sum(file.size for file in inputs if file.count is None)
        return sum(file.count or 0 for file in inputs) > _COUNTED_RECORDS or text_bytes > _COUNTED_TEXT_BYTES

    def _single_records(self, rule: SplitRule) -> _Groups | None:
        if self._is_large(rule):
            return None
        numbered = enumerate(self.source.inputs, self.first_file)
        counts = {number: file.count for number, file in numbered if file.split == rule.parent}
        if rule.split_by or None in counts.values():
            slabs = self._scan(self.source.schema.names[:1], rule)
            places = [slab.origins() for slab in slabs if slab.split == rule.parent]
        else:
            places = [origins(number, np.arange(count or 0)) for number, count in counts.items()]
        return _Groups.of("records", draws_for_records(np.concatenate([_NO_DRAWS, *places]), self.seed))

    def _groups_of_field(self, rule: SplitRule, splits: list[str]) -> _Groups:
        """`splits` are those of the earlier dataset whose groups count."""
        assert rule.group_by
        name, keys = rule.group_by, dict[int, bytes]()

        def draws_of(own_keys: list[bytes]) -> np.ndarray:
            draws = draws_for_groups(own_keys, self.seed)
            if self.options.assign or len(keys) <= _MOST_NAMED_GROUPS:
                keys.update(zip(draws.tolist(), own_keys))
            return draws

        noun = "fragments" if rule.by_fragment else f"values of {name}"
        parts: dict[str, list[_Groups]] = {rule.parent: []}
        for slab in self._scan([name], rule):
            if slab.split == rule.parent or self.options.group_by:
                draws = draws_of(rule.keys_of(slab.columns[name]))
                parts.setdefault(slab.split, []).append(_Groups.of(noun, draws))
        new = {split: _Groups.joined(noun, own) for split, own in parts.items()}
        groups = replace(new[rule.parent], keys=keys)
        for split in splits:
            if self.earlier and split in self.stored_splits:
                groups.stored[split] = np.unique(draws_of(rule.keys_of(self.earlier.column(split, name))))
        self._check_given_splits(rule, groups, {split: own.draws for split, own in new.items()})
        return groups

    def _check_given_splits(self, rule: SplitRule, groups: _Groups, new: Mapping[str, np.ndarray]) -> None:
        """No record leaves a split that the inputs give it, other than the parent. So none may part a group."""
        for split, draws in new.items():
            for other, other_draws in (*new.items(), *groups.stored.items()):
                if split not in (rule.parent, other) and len(shared := np.intersect1d(draws, other_draws)):
                    raise DataError(
                        f"{self._a_group(rule, groups, shared)} is in both {other} and {split}, and a group is never "
                        f"in two splits. Give {split} a dataset of its own, or read all records as one split."
                    )

    def _a_group(self, rule: SplitRule, groups: _Groups, draws: np.ndarray) -> str:
        key = next((groups.keys[draw] for draw in draws.tolist() if draw in groups.keys), None)
        if key is None or not rule.group_by:
            return f"One of the {groups.noun}"
        return f"The {rule.group_by} {group_name(self.source.schema[rule.group_by], key)}"

    def _chains(self, rule: SplitRule) -> tuple[list[Slab], np.ndarray, dict[str, np.ndarray]]:
        """The parent's windows, the chain of each, and the chains in each split of the earlier dataset."""
        places, slabs, spans = Places(), [], []
        for slab in self._scan([*PLACE_FIELDS, *filter(None, [rule.group_by])], rule):
            if slab.split == rule.parent:
                spans.append(
                    places.of_columns(self.source.schema, *(slab[name] for name in PLACE_FIELDS)).inputs
                )
                slabs.append(
                    replace(slab, columns={n: c for n, c in slab.columns.items() if n == rule.group_by})
                )
        parts = {"": np.concatenate([np.zeros((0, 2), np.int64), *spans])}
        for split in self._drawn_splits(rule):
            if self.earlier and split in self.stored_splits:
                stored = StoredSplit(self.earlier.folder, split, self.earlier.manifest)
                parts[split] = places.of_split(stored).inputs
        ends = np.cumsum([len(part) for part in parts.values()])
        chains = dict(zip(parts, np.split(_chains_of(np.concatenate(list(parts.values()))), ends)))
        return slabs, chains.pop(""), chains

    def _groups_of_windows(self, rule: SplitRule) -> tuple[SplitRule, _Groups]:
        slabs, chains, stored = self._chains(rule)
        places = np.concatenate([_NO_DRAWS, *(slab.origins() for slab in slabs)])
        distinct = np.unique(chains)
        if len(distinct) == len(chains) and not any(np.isin(distinct, own).any() for own in stored.values()):
            return rule, _Groups.of("records", draws_for_records(places, self.seed))
        draws = draws_for_records(chains, self.seed)
        groups = _Groups.of("chains of overlapping windows", draws)
        groups.stored = {split: np.unique(draws_for_records(own, self.seed)) for split, own in stored.items()}
        note = f"Windows that overlap stay in one split. They form {counted(len(distinct), 'chain')}."
        return rule.with_draws(places, draws).saying(note), groups

    def _check_windows(self, rule: SplitRule) -> None:
        """Raises if the holdout, with the groups that the user chose, parts windows that overlap."""
        drawn = self._drawn_splits(rule)
        if not drawn or rule.group_by == "chrom" or not has_coordinates(self.source.schema):
            return
        slabs, chains, stored = self._chains(rule)
        numbers = np.concatenate(
            [np.zeros(0, np.int64), *(rule.numbers_for(rule.draws_of(s)) for s in slabs)]
        )
        new = {split: chains[numbers == rule.splits.index(split)] for split in drawn if split in rule.splits}
        for split, own in new.items():
            for other, other_chains in (*new.items(), *stored.items()):
                if other != split and np.isin(own, other_chains).any():
                    raise DataError(
                        f"Grouping by {rule.group_by} puts windows that overlap into {split} and {other}. Leave out "
                        f"--group-by, which keeps them together. If each {rule.group_by} has a genome of its own, "
                        "give the field chrom another name."
                    )

    def _keep_stored(self, rule: SplitRule, groups: _Groups) -> SplitRule:
        placed: dict[int, str] = {}
        for split, draws in groups.stored.items():
            for draw in np.intersect1d(groups.draws, draws).tolist():
                if placed.setdefault(draw, split) != split:
                    raise DataError(
                        f"{self._a_group(rule, groups, np.array([draw], np.uint64))} that the new records belong to "
                        f"is in both {placed[draw]} and {split} of the dataset, so they would leak in either. "
                        "Convert all inputs anew."
                    )
        if placed:
            joining = counted(int(groups.counts[groups.among(placed)].sum()), "new record")
            rule = rule.saying(f"The dataset's own {groups.noun} settle the split of {joining}.")
        return replace(rule, placed=placed)

    def _assign(self, rule: SplitRule, groups: _Groups) -> SplitRule:
        assert rule.group_by
        field = self.source.schema[rule.group_by]
        known = np.concatenate([groups.draws, *groups.stored.values()]).tolist()
        name_of = {draw: group_name(field, groups.keys[draw]) for draw in known}
        split_of_name = {group: split for split, names in self.options.assign.items() for group in names}
        names = set(name_of.values())
        for group in split_of_name:
            if group not in names:
                raise DataError(
                    f"No record of {rule.parent} has the {field.name} {group}.{did_you_mean(group, names)} "
                    f"Its values are {listed(names)}."
                )
        assigned = {draw: split_of_name[group] for draw, group in name_of.items() if group in split_of_name}
        for split, draws in groups.stored.items():
            for draw in draws.tolist():
                if assigned.get(draw, split) != split:
                    raise UsageError(
                        f"{name_of[draw]} is in the dataset's split {split} already, and a group is never in two. "
                        "Assign it there, or convert all inputs anew."
                    )
        if not self.earlier and all(assigned.get(draw, rule.parent) != rule.parent for draw in known):
            raise DataError(
                f"Every value of {field.name} is assigned, so {rule.parent} would be empty. Leave some out of "
                "--assign."
            )
        return replace(rule, placed={**rule.placed, **assigned})

    def _hold_out(self, rule: SplitRule, groups: _Groups | None) -> SplitRule:
        shares = self.options.holdout
        basis = f"the values of {rule.group_by}" if rule.group_by else "the inputs and their order"
        rule = rule.saying(
            f"The holdout depends on the seed and on {basis}. To add inputs and move no record, use --append."
        )
        if groups is None:
            reached = zip(shares, np.cumsum(list(shares.values())))
            return replace(rule, limits={name: int(share * 2**64) for name, share in reached})
        is_free = ~groups.among(rule.placed)
        draws, counts = groups.draws[is_free], groups.counts[is_free]
        if not self.earlier and len(draws) <= len(shares):
            remedy = "Hold out fewer splits" + (
                ", or group by another field" if self.options.group_by else ""
            )
            if rule.draws_from:
                remedy = "For a tiled genome use datapipe genome, or give each split's windows as a split"
            raise DataError(
                f"{rule.parent} has only {len(draws)} {groups.noun}, too few for {len(shares) + 1} splits. {remedy}."
            )
        # Records that join a stored group count for its split, and those that are assigned for none.
        joining = {
            split: int(groups.counts[np.isin(groups.draws, groups.stored.get(split, _NO_DRAWS))].sum())
            for split in (*shares, rule.parent)
        }
        total = int(counts.sum()) + sum(joining.values())
        owed = self.earlier.owed if self.earlier else {}
        wanted = {name: owed.get(name, 0) + share * total - joining[name] for name, share in shares.items()}
        ends = _nearest_ends(counts, list(wanted.values()), least=0 if self.earlier else 1)
        taken = dict(zip(shares, (int(part.sum()) for part in np.split(counts, ends))))
        rule = replace(
            rule,
            limits={
                name: int(draws[end]) if end < len(draws) else 2**64 - 1 for name, end in zip(shares, ends)
            },
            owed={name: round(wanted[name] - taken[name], 6) for name in shares},
        )
        if self.earlier or groups.noun == "records":
            return rule
        return rule.saying(
            *self._wide_misses(rule, groups, {**taken, rule.parent: total - sum(taken.values())})
        )

    def _wide_misses(self, rule: SplitRule, groups: _Groups, sizes: Mapping[str, int]) -> Iterator[str]:
        asked = {**self.options.holdout, rule.parent: 1 - sum(self.options.holdout.values())}
        reached = {split: size / sum(sizes.values()) for split, size in sizes.items()}
        missed = [
            f"{split} has {share:.1%} of the records instead of {asked[split]:.1%}"
            for split, share in reached.items()
            if not 1 / _WIDE_MISS <= share / asked[split] <= _WIDE_MISS
        ]
        if missed:
            yield (
                f"Warning: {', and '.join(missed)}, since the {len(groups.draws):,} {groups.noun} stay whole. "
                "Choose the groups with --group-by and --assign, or try another --seed."
            )

    def _name_groups(self, rule: SplitRule, groups: _Groups) -> Iterator[str]:
        assert rule.group_by
        if not (self.options.holdout or self.options.assign) or not groups.among(groups.keys).all():
            return
        field, numbers = self.source.schema[rule.group_by], rule.numbers_for(groups.draws)
        for number, split in enumerate(rule.splits):
            names = [
                group_name(field, groups.keys[draw]) for draw in groups.draws[numbers == number].tolist()
            ]
            if names:
                yield f"{split} {'gets' if self.earlier else 'has'} the {field.name} {listed(names)}."


def _few_values(field: Field, columns: Iterable[Column]) -> dict[str, str]:
    """A field's values by their lower case, or none if they are too many to be the names of splits."""
    keys: set[bytes] = set()
    for column in columns:
        keys.update(group_keys(column))
        if len(keys) > _MOST_OWN_SPLITS:
            return {}
    return {name.lower(): name for name in sorted(group_name(field, key) for key in keys)}


def _nearest_ends(counts: np.ndarray, wanted: list[float], least: int) -> list[int]:
    """Cuts groups of these sizes into runs as near the wanted sizes as can be. Each, and the rest, gets `least`."""
    reached = np.concatenate([[0], np.cumsum(counts)])
    ends = [0]
    for number, size in enumerate(np.cumsum(np.maximum(wanted, 0))):
        latest = len(counts) - least * (len(wanted) - number)
        ends.append(int(np.clip(np.abs(reached - size).argmin(), ends[-1] + least, latest)))
    return ends[1:]


@dataclass(frozen=True)
class _Mates:
    """The names of two reads of one fragment, and the stored field that tells each read's fragment."""

    first: str
    second: str
    field: str


def _find_mates(source: Source, earlier: EarlierDataset | None, among_new: bool) -> _Mates | None:
    """Looks at the first reads of each file. Raises if there are mates, and no field tells them.

    Args:
        source: the new records.
        earlier: a dataset in which the mates of new reads may be.
        among_new: whether mates count that are both new.
    """
    field, paths = _name_field(source), _sequence_files(source)
    if not isinstance(source, FileSource) or not paths:
        return None
    name_of: dict[bytes, bytes] = {}
    if earlier:
        name_of = {fragment_of(name): name for name in _paired(_stored_names(earlier, field))}
    for name in _paired(parallel_map(_first_names, paths, _FILES_AT_ONCE)):
        if fragment_of(name) in name_of:
            first, second = (text.decode(errors="replace") for text in (name_of[fragment_of(name)], name))
            if field:
                return _Mates(first, second, field)
            flags = field_flags(*map(str, source.specs), "fragment=fragment")
            raise DataError(
                f"{first} and {second} are mates, and the holdout would put such pairs into different splits. It "
                f"keeps them together if their names are stored: convert all inputs with {flags}"
            )
        if among_new:
            name_of[fragment_of(name)] = name
    return None


def _sequence_files(source: Source) -> list[str]:
    inputs = source.inputs if isinstance(source, FileSource) else []
    return list(dict.fromkeys(file.path for file in inputs if file.format in ("FASTA", "FASTQ")))


def _name_field(source: Source) -> str | None:
    specs = source.specs if isinstance(source, FileSource) else []
    texts = {spec.path: spec.name for spec in specs if source.schema[spec.name].kind == "text"}
    return texts.get("fragment") or texts.get("name")


def _paired(names_by_file: Iterable[list[bytes]]) -> Iterable[bytes]:
    """The names that may be those of mates."""
    for names in names_by_file:
        counts = Counter(map(fragment_of, names))
        yield from (name for name in names if fragment_of(name) and counts[fragment_of(name)] <= _MOST_MATES)


def _first_names(path: str) -> list[bytes]:
    first = first_records(path)
    if first is None:
        return []
    names = first.records.names[:_FIRST_READS]
    if first.format == "FASTA":  # two genomes may both begin with chr1
        return [name for name in names if fragment_of(name) != first_word(name)]
    return names


def _stored_names(earlier: EarlierDataset, field: str | None) -> Iterable[list[bytes]]:
    """The first names of each of a dataset's inputs: from its records, or else from the files that are still there."""
    if field is None:
        for entry in read_sources(earlier.folder, earlier.manifest):
            with contextlib.suppress(OSError, DataError, UsageError):
                yield _first_names(entry.path) if entry.path else []
        return
    by_file = defaultdict(list)
    for name, split in earlier.manifest.splits.items():
        rows = Index(earlier.folder, split, Framing(earlier.manifest.schema)).rows
        rows = rows[rows["row"] < _FIRST_READS]
        if len(rows):
            names = group_keys(earlier.column(name, field, rows["id"].astype(np.int64)))
            for file, read_name in zip(rows["file"].tolist(), names):
                by_file[file].append(read_name)
    yield from by_file.values()


def _chains_of(spans: np.ndarray) -> np.ndarray:
    """A number for each of the spans `[count, 2]`. It is equal for those that overlap, or are linked by others."""
    order = np.argsort(spans[:, 0], kind="stable")
    starts, ends = spans[order].T
    begins_chain = np.ones(len(spans), bool)
    begins_chain[1:] = starts[1:] >= np.maximum.accumulate(ends)[:-1]
    chains = np.empty(len(spans), np.int64)
    chains[order] = np.cumsum(begins_chain)
    return chains
