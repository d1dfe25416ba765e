"""One reading of a file: the fields and splits that result when one thing is taken for a record."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import h5py

from datapipe.errors import DataError
from datapipe.format.schema import collides
from datapipe.sources import split_words
from datapipe.sources.autodetect import doubts
from datapipe.sources.autodetect.candidates import Candidate, Way, candidates
from datapipe.sources.autodetect.contents import Survey
from datapipe.sources.hdf5 import marked_splits
from datapipe.sources.path_patterns import split_at
from datapipe.sources.syntax import FieldSpec


@dataclass
class Reading:
    """`size` is about how many bytes it takes of the file. `result` says what it gives, once it has been tried."""

    fields: list[FieldSpec] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    hints: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    size: int = 0
    result: str = ""

    @property
    def doubt_count(self) -> int:
        """Lengths that add up are seldom chance, even where they are doubted."""
        return 0 if any(spec.lengths for spec in self.fields) else len(self.doubts)

    def flags(self) -> list[str]:
        pairs = [*(("-f", str(spec)) for spec in self.fields), *(("--split", split) for split in self.splits)]
        return list(itertools.chain(*pairs, self.options))

    def notes(self) -> Iterator[str]:
        for reason in dict.fromkeys(self.left_out.values()):
            patterns = [pattern for pattern, own in self.left_out.items() if own == reason]
            more = f" and {len(patterns) - 6} more" if len(patterns) > 6 else ""
            yield f"Leaving out {', '.join(patterns[:6])}{more}: {reason}."
        yield from self.hints


def read_as(
    way: Way, file: h5py.File, path: str, found: Survey, asked: list[str], several_files: bool
) -> Reading:
    """The likeliest fields if records are what `way` says, with the reasons to doubt them."""
    reading = Reading(hints=list(found.remarks), doubts=list(found.doubts))
    pool = candidates(file, path, found, way, reading.left_out)
    of_splits: dict[str | None, dict[FieldSpec, Candidate]] = {}
    for split, own in _by_split(file, path, pool, asked, reading).items():
        taken = _agreeing(own, way, found, several_files, reading)
        of_splits[split] = {_template(candidate.spec, split): candidate for candidate in taken}
    for (split, ours), (other, theirs) in itertools.permutations(of_splits.items(), 2):
        lacking = [theirs[spec].entry.pattern for spec in theirs if spec not in ours]
        reading.doubts += [f"{pattern} of {other} has no counterpart in {split}" for pattern in lacking]
        reading.left_out |= dict.fromkeys(lacking, "not in every split")
    first = next(iter(of_splits.values()))
    common = {spec: c for spec, c in first.items() if all(spec in ours for ours in of_splits.values())}
    kept = [ours[spec] for ours in of_splits.values() for spec in common]
    if not common:
        why = "".join(f"; {pattern}: {reason}" for pattern, reason in list(reading.left_out.items())[:3])
        reading.doubts.append(f"nothing in it has one value for each record{why}")
    reading.doubts += doubts.about_losses(found, kept, reading.left_out)
    used = {candidate.entry.pattern for candidate in kept} | {candidate.spec.cut_by for candidate in kept}
    reading.size = sum(entry.size for entry in found.entries if entry.pattern in used)
    leaders: dict[object, str] = {}
    for (spec, candidate), name in zip(common.items(), _names(common, reading)):
        # What the same offsets cut is aligned, and must stay so when a record is cropped.
        cut = spec.cut_by, spec.lengths_column
        leader = leaders.setdefault(cut, name) if spec.cut_by and not candidate.is_text else name
        reading.fields.append(replace(spec, name=name, follows=None if leader == name else leader))
        if candidate.is_one_hot:
            hint = (
                "looks like one-hot DNA, and stays a plain array until you give its order, such as ,dna=ACGT."
            )
            reading.hints.append(f"{name} {hint}")
    return reading


def _agreeing(
    own: list[Candidate], way: Way, found: Survey, several_files: bool, reading: Reading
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
        reading.doubts += [*doubts.about_counts(taken, rivals), *doubts.about_siblings(taken)]
        reading.doubts += doubts.about_wildcards(taken)
    if doubts.is_one_image(taken, several_files) != (way is Way.WHOLE):
        reading.doubts.append("the file may be one record, or its rows may be")
    if (found.matlab or way is Way.LAST_AXIS) and (rivals or count == 1):
        axis = "last" if way is Way.LAST_AXIS else "first"
        reading.doubts.append(f"its arrays do not agree on a record count along their {axis} axis")
    return taken


def _heaviest(pool: list[Candidate], key: Callable[[Candidate], object]) -> object:
    weights: Counter[object] = Counter()
    for candidate in pool:
        weights[key(candidate)] += candidate.entry.size
    return max(weights, key=lambda value: weights[value], default=None)


def _template(spec: FieldSpec, split: str | None) -> FieldSpec:
    return (
        spec
        if split is None
        else spec.with_paths(lambda text: split_words.finder([split]).sub("{split}", text))
    )


def _by_split(
    file: h5py.File, path: str, pool: list[Candidate], asked: list[str], reading: Reading
) -> dict[str | None, list[Candidate]]:
    """Finds the splits in the file's own lists, or else in the paths."""
    marked = marked_splits.usual_names(file)
    if marked:
        reading.splits = asked or marked
        return {None: [candidate for candidate in pool if not marked_splits.is_list(file, candidate.spec)]}
    expression = split_words.finder([*sorted(asked, key=len, reverse=True), *split_words.WORDS])
    groups: dict[str | None, list[Candidate]] = defaultdict(list)
    for candidate in pool:
        word = expression.search(candidate.entry.pattern)
        groups[word and word[0]].append(candidate)
    rest = groups.pop(None, [])
    is_lighter = sum(c.entry.size for own in groups.values() for c in own) < sum(c.entry.size for c in rest)
    if not groups.keys() & asked and (len(groups) < 2 or is_lighter):
        lists = [own[0].entry.pattern for own in groups.values() if not own[0].inner]
        if len(lists) > 1:
            reading.doubts.append(f"{' and '.join(lists)} seem to list splits, which would be ignored")
        return {None: pool}
    missing = [split for split in asked if split not in groups]
    if missing:
        raise DataError(f"{path} has no split {missing[0]}. It has {', '.join(filter(None, groups))}.")
    reading.splits = asked or sorted(
        filter(None, groups), key=lambda word: split_words.WORDS.index(word.lower())
    )
    forms = [re.escape(_template(c.spec, reading.splits[0]).render()) for c in groups[reading.splits[0]]]
    sibling = re.compile("|".join(forms).replace(re.escape("{split}"), "[^/]+"))
    for candidate in rest:
        reading.left_out[candidate.entry.pattern] = "of no split"
        if not asked and sibling.fullmatch(candidate.spec.render()):
            reading.doubts.append(
                f"{candidate.entry.pattern} may be of a further split; name all with --split"
            )
    return {split: groups[split] for split in reading.splits}


def _names(fields: dict[FieldSpec, Candidate], reading: Reading) -> list[str]:
    """The last part of each path, and as many parts before it as tell the fields apart."""
    words = []
    for spec in fields:
        parts = [*split_at(spec.path, "/"), spec.attribute or "", spec.column or ""]
        cleaned = (
            re.sub(r"[^A-Za-z0-9]+", "_", part.replace("{split}", "")).strip("_")[:40] for part in parts
        )
        words.append([word for word in cleaned if word] or ["data"])
    wanted = []
    for own in words:
        telling = (
            n
            for n in range(1, len(own))
            if all(own[-n:] != other[-n:] for other in words if other is not own)
        )
        wanted.append("_".join(own[-next(telling, len(own)) :])[-90:])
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
