"""Choosing the fields and the splits of a file, when the user names none."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import h5py

from datapipe.errors import DataError
from datapipe.format.schema import collides
from datapipe.sources import paths
from datapipe.sources.autodetect import doubts
from datapipe.sources.autodetect.candidates import Candidate, candidates
from datapipe.sources.autodetect.contents import Survey, survey
from datapipe.sources.fastx import fastx_reader as fastx
from datapipe.sources.hdf5.access import open_hdf5

_SPLIT_WORDS = ("training", "train", "validation", "valid", "val", "dev", "eval", "testing", "test")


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
    if paths.format_of(path) != "HDF5":
        return Choice(fastx.default_fields(path))
    with open_hdf5(path) as file:
        return choose_among(file, path, survey(file, path), splits)


def choose_among(file: h5py.File, path: str, found: Survey, splits: list[str]) -> Choice:
    choice, reasons = _attempt(file, path, found, splits, transposed=False)
    if reasons or found.matlab:
        turned, against = _attempt(file, path, found, splits, transposed=True)
        if found.matlab and bool(reasons) == bool(against) and turned.fields != choice.fields:
            if not reasons or len(turned.fields) >= len(choice.fields):
                choice, reasons = (
                    turned,
                    against or ["records may lie along the last axis (axis=-1), or the first"],
                )
        elif reasons and not against:
            # MATLAB transposes all that it stores. In other files this is only the better guess.
            choice, reasons = turned, [] if found.matlab else reasons
    if not choice.fields:
        raise Ambiguous(path, reasons[0])
    if reasons:
        raise Ambiguous(path, f"the choice of fields is ambiguous: {reasons[0]}", choice)
    return choice


def _attempt(
    file: h5py.File, path: str, found: Survey, splits: list[str], transposed: bool
) -> tuple[Choice, list[str]]:
    """The likeliest choice with records along the first axis or the last, and the reasons to doubt it."""
    choice, reasons = Choice(hints=list(found.remarks)), list(found.doubts)
    pool = candidates(file, path, found, transposed, choice.left_out)
    unfit = dict(choice.left_out)
    templates: dict[str | None, dict[str, Candidate]] = {}
    for split, own in _by_split(path, pool, splits, choice, reasons).items():
        count = _heaviest(own, lambda candidate: candidate.count)
        # Where axes have names, equal lengths alone do not make them the same.
        named = [candidate for candidate in own if candidate.count == count and candidate.dimension]
        dimensions = (None, _heaviest(named, lambda candidate: candidate.dimension))
        taken, rivals = (
            [c for c in own if (c.count == count and c.dimension in dimensions) == wanted]
            for wanted in (True, False)
        )
        reasons += [*doubts.about_counts(taken, rivals), *doubts.about_fields(taken)]
        if found.matlab and (rivals or count == 1):
            reasons.append(
                f"its arrays do not agree on a record count along their {'last' if transposed else 'first'} axis"
            )
        choice.left_out.update({rival.entry.pattern: "not one for each record" for rival in rivals})
        templates[split] = {_template(candidate.field, split): candidate for candidate in taken}
    for (split, ours), (other, theirs) in itertools.permutations(templates.items(), 2):
        lacking = (candidate for text, candidate in theirs.items() if text not in ours)
        reasons += (
            f"{candidate.entry.pattern} of {other} has no counterpart in {split}" for candidate in lacking
        )
    first = next(iter(templates.values()))
    common = {text: c for text, c in first.items() if all(text in ours for ours in templates.values())}
    reasons += doubts.about_losses(found, [c for ours in templates.values() for c in ours.values()], unfit)
    if not common:
        why = "".join(f"; {pattern}: {reason}" for pattern, reason in list(unfit.items())[:3])
        reasons.append(f"nothing in it has one value for each record{why}")
    names = _names(common, choice)
    leaders: dict[str, str] = {}
    for text, candidate in common.items():
        # What the same offsets cut is aligned, and must stay so when a record is cropped.
        leader = leaders.setdefault(candidate.offsets, text) if candidate.offsets else text
        choice.fields.append(
            f"{names[text]}={text}" + (f",follows={names[leader]}" if leader != text else "")
        )
    choice.hints += [f"{names[text]} {c.hint}" for text, c in common.items() if c.hint]
    return choice, reasons


def _heaviest(pool: list[Candidate], key: Callable[[Candidate], object]) -> object:
    weights: Counter[object] = Counter()
    for candidate in pool:
        weights[key(candidate)] += candidate.entry.size
    return max(weights, key=lambda value: weights[value], default=None)


def _split_word(words: Sequence[str]) -> re.Pattern[str]:
    # `trainxdata`, `xTrain` and `ytest` are a split's, and `values`, `latest` and `interval` are not.
    begins = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z])|(?<=(?<![A-Za-z])[XYxy]))"
    whole = "|".join(
        f"(?i:{re.escape(word)})" + ("" if len(word) > 3 and word != "eval" else "(?![a-z])")
        for word in words
    )
    return re.compile(f"{begins}(?:{whole})")


def _template(text: str, split: str | None) -> str:
    return text if split is None else _split_word([split]).sub("{split}", text)


def _by_split(
    path: str, pool: list[Candidate], asked: list[str], choice: Choice, reasons: list[str]
) -> dict[str | None, list[Candidate]]:
    expression = _split_word([*sorted(asked, key=len, reverse=True), *_SPLIT_WORDS])
    groups: dict[str | None, list[Candidate]] = defaultdict(list)
    for candidate in pool:
        word = expression.search(candidate.entry.pattern)
        groups[word and word[0]].append(candidate)
    rest = groups.pop(None, [])
    lighter = sum(c.entry.size for own in groups.values() for c in own) < sum(c.entry.size for c in rest)
    if (
        not groups
        or (lighter and not groups.keys() & asked)
        or (len(groups) == 1 and not groups.keys() & asked)
    ):
        return {None: pool}
    if missing := [split for split in asked if split not in groups]:
        raise DataError(f"{path} has no split {missing[0]}. It has {', '.join(filter(None, groups))}.")
    rank = {word: number for number, word in enumerate(_SPLIT_WORDS)}
    choice.splits = asked or sorted(filter(None, groups), key=lambda word: rank[word.lower()])
    forms = [re.escape(_template(c.field, choice.splits[0])) for c in groups[choice.splits[0]]]
    sibling = re.compile("|".join(forms).replace(re.escape("{split}"), "[^/]+"))
    for candidate in rest:
        choice.left_out[candidate.entry.pattern] = "of no split"
        if not asked and sibling.fullmatch(candidate.field):
            reasons.append(
                f"{candidate.entry.pattern} seems to belong to a further split; name all with --split"
            )
    return {split: groups[split] for split in choice.splits}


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
