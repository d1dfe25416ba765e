"""Choosing the fields and the splits of a file, when the user names none."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import h5py

from datapipe.errors import DataError
from datapipe.records.schema import collides
from datapipe.sources import fastx, paths
from datapipe.sources.hdf5.candidates import Candidate, candidates
from datapipe.sources.hdf5.files import open_hdf5
from datapipe.sources.hdf5.survey import Survey, survey

_SPLIT_WORDS = ("training", "train", "validation", "valid", "val", "dev", "testing", "test")


@dataclass
class Choice:
    fields: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    hints: list[str] = field(default_factory=list)

    def explain(self) -> Iterator[str]:
        yield "Taking " + " ".join(
            [*(f"-f {f}" for f in self.fields), *(f"--split {s}" for s in self.splits)]
        )
        by_reason = defaultdict(list)
        for pattern, reason in self.left_out.items():
            by_reason[reason].append(pattern)
        for reason, patterns in by_reason.items():
            more = f" and {len(patterns) - 6} more" if len(patterns) > 6 else ""
            yield f"Leaving out {', '.join(patterns[:6])}{more}: {reason}."
        yield from self.hints


class Ambiguous(DataError):
    """More than one choice is plausible. `guess` is the likeliest, for a person to check."""

    def __init__(self, path: str, reason: str, guess: Choice | None = None) -> None:
        super().__init__(
            f"{path}: {reason}. Name the fields with -f; `datapipe inspect` shows what there is."
        )
        self.reason, self.guess = reason, guess


def choose(path: str, splits: list[str]) -> Choice:
    if (kind := paths.format_of(path)) != "HDF5":
        return Choice(fastx.default_fields(kind))
    with open_hdf5(path) as file:
        return choose_among(file, path, survey(file, path), splits)


def choose_among(file: h5py.File, path: str, found: Survey, splits: list[str]) -> Choice:
    choice = Choice(hints=list(found.remarks))
    pool = candidates(file, path, found, choice.left_out)
    doubts = [] if found.complete else ["it holds too many objects to look at them all"]
    if (
        found.matlab
        and len({c.entry.shape[:1] for c in pool}) == 1
        and any(len(c.entry.shape) > 1 for c in pool)
    ):
        doubts.append("MATLAB stores arrays transposed, so records may lie along the last axis (axis=-1)")
    by_split = _by_split(pool, splits, choice)
    taken = {split: _per_record(own, choice, doubts) for split, own in by_split.items()}
    templates = {split: {_template(c.field, split): c for c in own} for split, own in taken.items()}
    first = next(iter(templates.values()))
    for split, own in templates.items():
        for other, theirs in templates.items():
            for text in theirs.keys() - own.keys():
                doubts.append(f"{theirs[text].entry.pattern} of {other} has no counterpart in {split}")
    common = {
        text: candidate for text, candidate in first.items() if all(text in t for t in templates.values())
    }
    if not common:
        raise Ambiguous(path, doubts[0] if doubts else "nothing in it has one value for each record")
    names = _names(common, choice)
    choice.fields = [f"{names[text]}={text}" for text in common]
    choice.hints += [
        f"{names[text]} {candidate.hint}" for text, candidate in common.items() if candidate.hint
    ]
    if doubts:
        raise Ambiguous(path, f"the choice of fields is ambiguous: {doubts[0]}", choice)
    return choice


def _split_word(words: tuple[str, ...] | list[str]) -> re.Pattern[str]:
    # `trainxdata` is a split's, and `values` or `latest` is not.
    whole = "|".join(re.escape(w) + ("" if len(w) > 3 else "(?![a-z])") for w in words)
    return re.compile(f"(?<![A-Za-z])(?:{whole})", re.IGNORECASE)


def _template(text: str, split: str | None) -> str:
    return text if split is None else _split_word([split]).sub("{split}", text)


def _by_split(pool: list[Candidate], asked: list[str], choice: Choice) -> dict[str | None, list[Candidate]]:
    expression = _split_word(asked or _SPLIT_WORDS)
    groups: dict[str | None, list[Candidate]] = defaultdict(list)
    for candidate in pool:
        word = expression.search(candidate.entry.pattern)
        groups[word and word[0]].append(candidate)
    rest = groups.pop(None, [])
    lighter = sum(c.entry.size for own in groups.values() for c in own) < sum(c.entry.size for c in rest)
    if len(groups) < max(len(asked), 1 if asked else 2) or lighter:
        return {None: pool}
    choice.left_out.update({candidate.entry.pattern: "of no split" for candidate in rest})
    rank = {word: number for number, word in enumerate(_SPLIT_WORDS)}
    choice.splits = asked or sorted(filter(None, groups), key=lambda word: rank[word.lower()])
    return {split: groups[split] for split in choice.splits}


def _per_record(pool: list[Candidate], choice: Choice, doubts: list[str]) -> list[Candidate]:
    """The candidates that have the record count of most of the data. Any other count needs an explanation."""
    by_count = defaultdict(list)
    for candidate in pool:
        by_count[candidate.count].append(candidate)
    weights = {count: sum(candidate.entry.size for candidate in own) for count, own in by_count.items()}
    count = max(weights, key=lambda count: weights[count], default=0)
    taken = by_count.pop(count, [])
    inner_sizes = {size for candidate in taken for size in candidate.inner}
    homes = {candidate.entry.pattern.rpartition("/")[0] for candidate in taken}
    for other, rivals in by_count.items():
        light = weights[other] * 10 < weights[count]
        for rival in rivals:
            pattern = rival.entry.pattern
            if count > 1 and rival.entry.members is None and rival.entry.shape[1:][-1:] == (count,):
                doubts.append(f"{pattern} has {count:,} values along its last axis (axis=-1), not its first")
            elif not (
                other in inner_sizes
                or (light and (other * 10 <= count or pattern.rpartition("/")[0] not in homes))
            ):
                doubts.append(f"{taken[0].entry.pattern} has {count:,} records, but {pattern} has {other:,}")
            choice.left_out[pattern] = "not one for each record"
    return taken


def _names(fields: dict[str, Candidate], choice: Choice) -> dict[str, str]:
    """The last part of each path, and as many parts before it as tell the fields apart."""
    words = {}
    for text, candidate in fields.items():
        path = re.split(r"(?<!\\),", text)[0].replace("{split}", "")
        parts = [*re.split(r"/|(?<!\\)@", path), candidate.column or ""]
        cleaned = (re.sub(r"[^A-Za-z0-9]+", "_", part).strip("_")[:40] for part in parts)
        words[text] = [word for word in cleaned if word] or ["data"]
    names = {}
    for text, own in words.items():
        rivals = [theirs for other, theirs in words.items() if other != text]
        depth = next(
            (n for n in range(1, len(own)) if all(own[-n:] != theirs[-n:] for theirs in rivals)), len(own)
        )
        names[text] = "_".join(own[-depth:])[-90:]
    variable = [names[text] for text, candidate in fields.items() if candidate.variable]
    used: set[str] = set()
    for text, name in names.items():
        while collides(names[text], variable) or names[text] in used:
            names[text] += "_"
        used.add(names[text])
        if names[text] != name:
            choice.hints.append(
                f"{fields[text].entry.pattern} is named {names[text]}, since {name} is taken."
            )
    return names
