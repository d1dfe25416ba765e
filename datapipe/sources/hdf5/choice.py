"""Choosing the fields and the splits when the user names none: the one evident reading, or a few plausible ones."""

import contextlib
import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import h5py

from datapipe.errors import DataError
from datapipe.format.schema import collides
from datapipe.sources.file_reader import SERIES_FLAG, Choice, Item, Reading
from datapipe.sources.hdf5 import marked_splits
from datapipe.sources.hdf5.candidates import (
    Candidate,
    Way,
    about_records,
    about_rivals,
    about_siblings,
    candidates,
    is_long_vector,
    why_whole,
)
from datapipe.sources.hdf5.survey import FEW, MANY, MOST_COLUMNS, TOO_MUCH, Entry, Fold, Survey
from datapipe.sources.hdf5.types import name_of_type
from datapipe.sources.split_words import WORDS, finder
from datapipe.sources.syntax import FieldSpec, split_at

_ONE_HOT = "looks like one-hot DNA, and stays a plain array until you give its order, such as ,dna=ACGT."
_LIST = re.compile("idx|ind|ids|rows|mask|set|is_|(^|/)(train|test|val|valid)$", re.IGNORECASE)

_Splits = dict[str | None, list[Candidate]]


@dataclass
class _Guess(Reading):
    """A reading, with what speaks against it.

    Attributes:
        share: how much it keeps of the data that may hold records.
        may_be_whole: whether the same datasets may be one record.
        may_be_series: whether they may be one series.
        has_like_fields: whether its fields may be records instead.
        may_leak: whether it may put held-out records into training. It is then never offered.
    """

    doubts: list[str] = field(default_factory=list)
    share: float = 1.0
    may_be_whole: bool = False
    may_be_series: bool = False
    has_like_fields: bool = False
    may_leak: bool = False

    @property
    def is_fit(self) -> bool:
        """Whether it may be offered. One that drops most of the file is not."""
        return bool(self.fields) and self.share > 0.5 and not self.may_leak


def choose(file: h5py.File, path: str, splits: list[str], several_files: bool, are_steps: bool) -> Choice:
    found = Survey(file, path)

    def read(survey: Survey, way: Way) -> _Guess:
        return _read(survey, way, splits, several_files, are_steps)

    readings, doubt = (_series_readings if are_steps else _readings)(found, read)
    return Choice(path, list(readings), doubt, [_item(entry) for entry in found.entries], list(found.remarks))


def _item(entry: Entry) -> Item:
    return Item(
        path=entry.pattern,
        type=name_of_type(entry.dtype),
        shape=entry.shape,
        size=entry.size,
        is_attribute=entry.attribute is not None,
        members=entry.members,
        storage=entry.storage,
    )


def _readings(found: Survey, read: Callable[[Survey, Way], _Guess]) -> tuple[list[_Guess], str | None]:
    if TOO_MUCH in found.doubts:
        return [], TOO_MUCH
    usual, others = read(found, Way.FIRST_AXIS), []
    lengths = {entry.shape[:1] for entry in found.entries if not entry.attribute}
    if not (usual.fields or found.remarks or found.doubts) and (not lengths or (0,) in lengths):
        return [], None
    if found.transposed:  # the axis on which all agree is that of the records, and the last is likelier
        usual, *others = sorted([read(found, Way.LAST_AXIS), usual], key=lambda reading: bool(reading.doubts))
        if not others[0].doubts and others[0].fields != usual.fields:
            return [usual, *others], "records may lie along the last axis (axis=-1), or the first"
    # Numbered siblings with as many rows as the datasets beside them are fields, unless those may be their axes.
    plain = [entry for entry in found.arrays if not entry.members]
    most = max((entry.members or 0 for entry in found.arrays), default=0)
    rows = {entry.shape[:1] for entry in found.arrays}
    if plain and 0 < most <= MOST_COLUMNS and len(rows) == 1 and rows != {(most,)}:
        flat = read(Survey(found.file, found.path, Fold.NONE), Way.FIRST_AXIS)
        if flat.doubts:
            usual.doubts += flat.doubts
        elif most <= MANY and any(len(entry.shape) > 1 for entry in plain):
            return [flat], None
        else:
            pair = [flat, usual] if most <= FEW else [usual, flat]
            return [r for r in pair if r.is_fit], f"{plain[0].pattern} may describe an axis, or be a field"
    if not usual.doubts:
        return [usual], None
    if usual.may_be_whole:
        whole = replace(usual, fields=[replace(spec, whole=True, axis=0) for spec in usual.fields])
        series = [replace(usual, options=[SERIES_FLAG])] if usual.may_be_series else []
        return [whole, usual, *series] if usual.is_fit else [], usual.doubts[0]
    alike = Survey(found.file, found.path, Fold.ALL)
    ways = [(found, Way.BLOCKS), (alike, Way.FIRST_AXIS), (alike, Way.BLOCKS), (found, Way.LAST_AXIS)]
    for survey, way in ways:
        with contextlib.suppress(DataError):
            reading = read(survey, way)
            is_guess = way is Way.LAST_AXIS and (reading.doubts or reading.share < 1)
            if reading.fields and not is_guess and all(reading.fields != o.fields for o in [usual, *others]):
                others.append(reading)
    offered = [reading for reading in [usual, *others] if reading.is_fit]
    if usual.has_like_fields and offered == [usual]:
        offered = []  # alone it would seem to be the answer
    return sorted(offered, key=lambda reading: (reading.share < 0.9, len(reading.doubts))), usual.doubts[0]


def _series_readings(found: Survey, read: Callable[[Survey, Way], _Guess]) -> tuple[list[_Guess], str | None]:
    """Whatever a wildcard matches is a series, unless the matches may be the channels of one."""
    matched = [entry for entry in found.arrays if entry.members]
    if not matched or TOO_MUCH in found.doubts:
        return _readings(found, read)
    readings = [read(found, Way.BLOCKS)]
    doubts = readings[0].doubts
    for entry in matched:
        are_siblings = "*" in posixpath.basename(entry.pattern) and (entry.members or 0) <= MOST_COLUMNS
        if are_siblings and entry.shape and None not in entry.shape:
            doubts.insert(0, f"each {entry.pattern} may be a series, or a field of one")
            readings.append(read(Survey(found.file, found.path, Fold.NONE), Way.FIRST_AXIS))
            break
    if found.transposed:
        doubts.append("steps may lie along the last axis (axis=-1), or the first")
    return [reading for reading in readings if reading.is_fit or not doubts], next(iter(doubts), None)


def _read(found: Survey, way: Way, asked: list[str], several_files: bool, are_steps: bool) -> _Guess:
    """The likeliest fields if records are what `way` says, with the reasons to doubt them."""
    reading = _Guess(hints=list(found.remarks), doubts=list(found.doubts))
    pool = candidates(found, way, reading.left_out)
    if are_steps:
        pool, reading.options = _of_steps(pool, reading), [SERIES_FLAG]
    of_splits: dict[str | None, dict[FieldSpec, Candidate]] = {}
    for split, own in _by_split(found, pool, asked, reading).items():
        taken = _agreeing(own, found.transposed, are_steps, reading)
        if why := not are_steps and why_whole(taken, several_files):
            reading.doubts.insert(0, why)
            reading.may_be_whole = True
            reading.may_be_series = is_long_vector(taken) and not taken[0].is_text
        of_splits[split] = {_template(candidate.spec, split): candidate for candidate in taken}
    for (split, ours), (other, theirs) in itertools.permutations(of_splits.items(), 2):
        lacking = [theirs[spec].entry.pattern for spec in theirs if spec not in ours]
        reading.doubts += [f"{pattern} of {other} has no counterpart in {split}" for pattern in lacking]
        reading.left_out |= dict.fromkeys(lacking, "not in every split")
    first = next(iter(of_splits.values()))
    common = {spec: c for spec, c in first.items() if all(spec in ours for ours in of_splits.values())}
    if not common:
        why = "".join(f"; {pattern}: {reason}" for pattern, reason in list(reading.left_out.items())[:3])
        reading.doubts.append(f"nothing in it has one value for each record{why}")
    _weigh(found, [ours[spec] for ours in of_splits.values() for spec in common], reading)
    leaders: dict[object, str] = {}
    for (spec, candidate), name in zip(common.items(), _names(common, reading)):
        # What the same offsets cut is aligned, and must stay so when a record is cropped.
        cut = spec.cut_by, spec.lengths_column
        leader = leaders.setdefault(cut, name) if spec.cut_by and not candidate.is_text else name
        reading.fields.append(replace(spec, name=name, follows=None if leader == name else leader))
        if candidate.is_one_hot:
            reading.hints.append(f"{name} {_ONE_HOT}")
    return reading


def _of_steps(pool: list[Candidate], reading: _Guess) -> list[Candidate]:
    """Those that have numbers of one shape in each row."""
    kept = []
    for candidate in pool:
        has_rows = not candidate.spec.cut_by and (candidate.spec.rows or not candidate.entry.members)
        if has_rows and not candidate.is_text and not candidate.variable:
            kept.append(candidate)
        else:
            reading.left_out[candidate.entry.pattern] = "not numbers with a row for each step"
    return kept


def _agreeing(
    own: list[Candidate], are_transposed: bool, are_steps: bool, reading: _Guess
) -> list[Candidate]:
    """Those of one split that have the record count of most data. The doubts about them go into `reading`."""
    count = _heaviest(own, lambda candidate: candidate.count)
    # Where axes have names, equal lengths alone do not make them the same.
    named = [candidate for candidate in own if candidate.count == count and candidate.dimension]
    dimensions = (None, _heaviest(named, lambda candidate: candidate.dimension))
    taken = [c for c in own if c.count == count and c.dimension in dimensions]
    rivals = [c for c in own if c.count != count or c.dimension not in dimensions]
    reading.left_out |= {rival.entry.pattern: "not one for each record" for rival in rivals}
    rivals = [rival for rival in rivals if not h5py.check_ref_dtype(rival.entry.dtype)]  # cells of names
    if taken:
        alike = list(about_siblings(taken))
        reading.doubts += [*about_rivals(taken, rivals), *alike, *([] if are_steps else about_records(taken))]
        reading.has_like_fields |= bool(alike)
    if are_transposed and (rivals or count == 1):
        reading.doubts.append("its arrays agree on a record count along neither their first nor last axis")
    return taken


def _heaviest(pool: list[Candidate], key: Callable[[Candidate], object]) -> object:
    weights: Counter[object] = Counter()
    for candidate in pool:
        weights[key(candidate)] += candidate.entry.size
    return max(weights, key=lambda value: weights[value], default=None)


def _weigh(found: Survey, kept: list[Candidate], reading: _Guess) -> None:
    """What is left out should not outweigh what is kept, unless it cuts that or lists one of its axes."""
    size = sum({candidate.entry.pattern: candidate.entry.size for candidate in kept}.values())
    explained = {c.spec.cut_by for c in kept} | {(size,) for c in kept for size in c.inner if size}
    lost = [e for e in found.arrays if e.pattern in reading.left_out and e.pattern not in explained]
    lost = [entry for entry in lost if entry.members or entry.shape not in explained]
    reading.share = (size + 1) / (size + 1 + sum(entry.size for entry in lost))
    if reading.share < 0.5:
        largest = max(lost, key=lambda entry: entry.size).pattern
        reading.doubts.append(f"most of the data would be left out: {largest}: {reading.left_out[largest]}")


def _template(spec: FieldSpec, split: str | None) -> FieldSpec:
    return spec.with_paths(lambda text: finder([split]).sub("{split}", text)) if split else spec


def _by_split(found: Survey, pool: list[Candidate], asked: list[str], reading: _Guess) -> _Splits:
    """Finds the splits in the paths, unless the file lists its own."""
    if marked_splits.usual_names(found.file):
        return {None: [c for c in pool if not marked_splits.is_list(found.file, c.spec)]}
    expression = finder([*sorted(asked, key=len, reverse=True), *WORDS])
    groups: _Splits = defaultdict(list)
    for candidate in pool:
        word = expression.search(candidate.entry.pattern)
        groups[word and word[0]].append(candidate)
    rest = groups.pop(None, [])
    is_lighter = sum(c.entry.size for own in groups.values() for c in own) < sum(c.entry.size for c in rest)
    if not groups.keys() & asked and (len(groups) < 2 or is_lighter):
        return {None: _undivided(pool, expression, reading)}
    missing = [split for split in asked if split not in groups]
    if missing:
        raise DataError(f"{found.path} has no split {missing[0]}. It has {', '.join(filter(None, groups))}.")
    reading.splits = asked or sorted(filter(None, groups), key=lambda word: WORDS.index(word.lower()))
    first = groups[reading.splits[0]]
    if "*" in expression.split(first[0].entry.pattern)[0]:
        reading.doubts.append(f"each group of {first[0].entry.pattern} has its own splits, and may be a fold")
        reading.may_leak = True
    forms = [re.escape(_template(candidate.spec, reading.splits[0]).render()) for candidate in first]
    sibling = re.compile("|".join(forms).replace(re.escape("{split}"), "[^/]+"))
    for candidate in rest:
        reading.left_out[candidate.entry.pattern] = "of no split"
        if not asked and sibling.fullmatch(candidate.spec.render()):
            reading.doubts.append(f"{candidate.entry.pattern} may be a further split; name all with --split")
    return {split: groups[split] for split in reading.splits}


def _undivided(pool: list[Candidate], expression: re.Pattern[str], reading: _Guess) -> list[Candidate]:
    """Where the paths give no splits, a name such as `x_test` or `test_rows` still tells of one."""
    names = {_letters(candidate.entry.pattern) for candidate in pool}
    largest = max(pool, key=lambda candidate: candidate.entry.size, default=None)
    # A file of train_set_x and train_set_y is of one split, and its labels list none.
    of_file = expression.findall(largest.entry.pattern) if largest and largest.inner else None
    for candidate in pool:
        pattern = candidate.entry.pattern
        if not expression.search(posixpath.basename(pattern)):
            continue
        is_label = largest and candidate.count == largest.count and expression.findall(pattern) == of_file
        if _letters(expression.sub("", pattern)) in names:
            reading.doubts.append(f"{pattern} seems to be of a split of its own")
            reading.left_out[pattern] = "of another split"
        elif (
            candidate.entry.dtype.kind in "biu"
            and not (candidate.inner or is_label)
            and _LIST.search(pattern)
        ):
            reading.doubts.append(f"{pattern} seems to list a split, which would be ignored")
            reading.may_leak = True
    return [candidate for candidate in pool if candidate.entry.pattern not in reading.left_out]


def _letters(pattern: str) -> str:
    return re.sub(r"[\W_]", "", pattern).lower()


def _names(fields: dict[FieldSpec, Candidate], reading: _Guess) -> list[str]:
    """The last part of each path, and as many parts before it as tell the fields apart."""
    words = []
    for spec in fields:
        parts = [*split_at(spec.path.replace("{split}", ""), "/"), spec.attribute or "", spec.column or ""]
        cleaned = (re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_")[:40] for part in parts)
        words.append(tuple(filter(None, cleaned)) or ("data",))
    endings = Counter(own[start:] for own in words for start in range(len(own)))
    wanted = []
    for own in words:
        start = max((start for start in range(len(own)) if endings[own[start:]] == 1), default=0)
        wanted.append("_".join(own[start:])[-90:])
    variable = [name for name, candidate in zip(wanted, fields.values()) if candidate.variable]
    names: list[str] = []
    for first_choice, candidate in zip(wanted, fields.values()):
        name = first_choice
        while collides(name, variable) or name in names:
            name += "_"
        names.append(name)
        if name != first_choice:
            reading.hints.append(f"{candidate.entry.pattern} is named {name}, since {first_choice} is taken.")
    return names
