"""Signs that a reading of a file may be the wrong one. Each is a reason to ask instead of guess."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from datapipe.sources.autodetect.candidates import Candidate
from datapipe.sources.autodetect.contents import Survey
from datapipe.sources.autodetect.folding import MANY
from datapipe.sources.path_patterns import stem
from datapipe.sources.wording import counted

_STRUCTURAL = {"codes", "data", "indices", "values", "mask"}  # every categorical or sparse matrix has these
_ID = re.compile("[0-9][0-9A-Za-z]")  # unlike a column such as pt1
_CHANNELS = ((), (1,), (3,), (4,))
_BLOCK_WORDS = re.compile("(chunk|block|batch|bucket|part|shard)[^a-z]?[*]", re.IGNORECASE)


def about_counts(taken: list[Candidate], rivals: list[Candidate]) -> Iterator[str]:
    """`rivals` have another record count or dimension than `taken`, and each needs an explanation."""
    count, weight = taken[0].count, sum(candidate.entry.size for candidate in taken)
    inner_sizes = {size for candidate in taken for size in candidate.inner}
    dimension = next(filter(None, (candidate.dimension for candidate in taken)), None)
    inner_dimensions = {scale for candidate in taken for scale in candidate.entry.dimensions}
    homes = {posixpath.dirname(candidate.entry.pattern) for candidate in taken}
    kinds = {_kind(candidate) for candidate in taken}
    records = {
        (posixpath.dirname(c.entry.pattern), c.entry.dtype, c.entry.shape[1:])
        for c in taken
        if c.entry.members
    }
    for rival in rivals:
        entry, home = rival.entry, posixpath.dirname(rival.entry.pattern)
        is_light = 10 * sum(other.entry.size for other in rivals if other.count == rival.count) < weight
        is_apart = (rival.count * 10 <= count or home not in homes) and _kind(rival) not in kinds
        is_inner_axis = rival.count in inner_sizes and rival.dimension in inner_dimensions
        if is_inner_axis and dimension not in entry.dimensions:
            continue
        if records and count > 1 and sum(other.entry.dtype == entry.dtype for other in rivals) == count:
            yield f"{entry.pattern} and its like are as many as the records, and would be left out"
        elif (home, entry.dtype, entry.shape[1:]) in records and len(entry.shape) > 1:
            yield f"{entry.pattern} is like the records {taken[0].entry.pattern}, and would be left out"
        elif rival.count == count:
            yield f"{taken[0].entry.pattern} and {entry.pattern} lie along different dimensions"
        elif count > 1 and not entry.members and rival.inner[-1:] == (count,):
            yield f"{entry.pattern} has {count:,} values along another axis than the records'; see axis"
        elif (
            entry.members
            or _is_block(entry.pattern)
            or not (rival.count in inner_sizes or (is_light and is_apart))
        ):
            yield f"{taken[0].entry.pattern} has {counted(count, 'record')}, but {entry.pattern} has {rival.count:,}"


def _kind(candidate: Candidate) -> tuple[object, ...]:
    return _family(candidate.entry.pattern), candidate.entry.dtype, candidate.inner


def _family(pattern: str) -> str:
    return re.sub("[0-9]+", "*", posixpath.basename(pattern))


def _is_block(pattern: str) -> bool:
    return bool(_BLOCK_WORDS.search(_family(pattern)))


def about_wildcards(taken: list[Candidate]) -> Iterator[str]:
    """What a wildcard matches may be blocks of records, and two wildcards may match different records."""
    stems = defaultdict(set)
    for candidate in taken:
        entry, spec = candidate.entry, candidate.spec
        if not entry.members or entry.attribute or not entry.shape or spec.column:
            continue
        stems[entry.dtype, entry.shape].add(stem(entry.pattern))
        holds_sequences = len(entry.shape) == 3 and entry.shape[0] is None and entry.shape[2] == 4
        is_a_pair = entry.members == 2 and stem(entry.pattern) == entry.pattern and len(entry.shape) > 1
        may_be_block = holds_sequences or (is_a_pair and entry.shape[0]) or _BLOCK_WORDS.search(entry.pattern)
        may_be_image = candidate.variable and len(taken) == 1
        if (spec.rows and may_be_image) or (not spec.rows and may_be_block):
            yield f"each {entry.pattern} may be a record, or a block of records"
    for alike in stems.values():
        if len(alike) > 1:
            yield f"{' and '.join(sorted(alike)[:2])} may be two fields of the same records, or different records"


def about_siblings(taken: list[Candidate]) -> Iterator[str]:
    """Siblings that would become fields may be records. Beside a field unlike them, a few are taken for fields."""
    by_type, by_name = defaultdict(list), defaultdict(set)
    for candidate in taken:
        entry, spec = candidate.entry, candidate.spec
        parent, leaf = posixpath.split(entry.pattern)
        if spec.lengths and "len" not in spec.lengths.lower():
            yield f"{spec.lengths} adds up to the rows of {entry.pattern}, and may be the records' lengths"
        if not (entry.members or spec.column or entry.is_column or spec.whole):
            inner = None if spec.axis or _is_block(entry.pattern) else candidate.inner
            by_type[entry.dtype, len(entry.shape), inner].append(entry.pattern)
            if parent and leaf not in _STRUCTURAL:
                by_name[posixpath.dirname(parent), leaf].add(parent)
    for (_, axes, _), patterns in by_type.items():
        names = [posixpath.basename(pattern) for pattern in patterns]
        ids = [name for name in names if _ID.search(name)]
        are_ids = 2 * len(ids) > len(names) or all(re.search("[0-9]", name) for name in names)
        is_suspect = _all_repeat(by_type, taken) and (are_ids or (axes > 1 and len(names) > 2))
        if is_suspect or max(Counter(map(posixpath.dirname, patterns)).values()) > MANY:
            yield f"{patterns[0]} and {len(patterns) - 1:,} like it may be fields, or records"
    for (home, leaf), parents in by_name.items():
        if len(parents) > 2 or _all_repeat(by_name, taken):
            every = posixpath.join(home, "*", leaf)
            yield f"{', '.join(sorted(parents)[:3])} are alike, and may be records ({every})"


def _all_repeat(groups: Mapping[Any, Sized], taken: list[Candidate]) -> bool:
    return sum(len(group) for group in groups.values() if len(group) > 1) == len(taken)


def is_one_image(taken: list[Candidate], several_files: bool) -> bool:
    """Whether the file seems to hold one image, with or without a mask, whose rows are no records."""
    entries = [candidate.entry for candidate in taken]
    if any(entry.members or entry.is_column or entry.shape[2:] not in _CHANNELS for entry in entries):
        return False
    planes = {entry.shape[:2] for entry in entries}
    if len(planes) != 1 or not (several_files or len(entries) > 1):
        return False
    (plane,) = planes
    is_named = any(re.search("(image|img)$", entry.pattern.lower()) for entry in entries)
    return len(plane) == 2 and min(plane) >= 8 and (plane[0] == plane[1] or is_named)


def about_losses(found: Survey, taken: list[Candidate], left_out: dict[str, str]) -> Iterator[str]:
    """What is left out should not outweigh what is taken, unless it describes or cuts that."""
    kept = {candidate.entry.pattern: candidate.entry.size for candidate in taken}
    explained = {c.spec.cut_by for c in taken} | {(size,) for c in taken for size in c.inner if size}
    lost = [e for e in found.entries if e.pattern in left_out and e.shape and not (e.attribute or e.aside)]
    lost = [e for e in lost if e.pattern not in explained and (e.members or e.shape not in explained)]
    if sum(entry.size for entry in lost) > sum(kept.values()):
        largest = max(lost, key=lambda entry: entry.size).pattern
        yield f"most of the data would be left out, such as {largest}: {left_out[largest]}"
