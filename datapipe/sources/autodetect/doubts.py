"""Signs that a reading of a file may be the wrong one. Each is a reason to ask instead of guess."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from datapipe.sources.autodetect.candidates import Candidate
from datapipe.sources.autodetect.contents import MANY, Entry
from datapipe.sources.path_patterns import stem
from datapipe.sources.wording import counted

_LONG = 100  # numbers, of a vector that may be a signal or a stream of tokens
_ID = re.compile("[0-9][0-9A-Za-z]")  # unlike a column such as pt1
_CHANNELS = ((), (1,), (3,), (4,))
_BLOCK = re.compile("(chunk|block|batch|bucket|part|shard)[^a-z]?[*0-9]", re.IGNORECASE)


def about_rivals(taken: list[Candidate], rivals: list[Candidate]) -> Iterator[str]:
    """`rivals` have another record count or dimension. Each must describe an axis of `taken`, or be slight."""
    first, weight = taken[0], sum(candidate.entry.size for candidate in taken)
    inner_sizes = {size for candidate in taken for size in candidate.inner}
    dimension = next(filter(None, (candidate.dimension for candidate in taken)), None)
    scales = {scale for candidate in taken for scale in candidate.entry.dimensions}
    homes = {posixpath.dirname(candidate.entry.pattern) for candidate in taken}
    kinds = {_kind(candidate) for candidate in taken}
    weights: Counter[int] = Counter()
    for rival in rivals:
        weights[rival.count] += rival.entry.size
    types = Counter(rival.entry.dtype for rival in rivals)
    for rival in rivals:
        entry = rival.entry
        if rival.count in inner_sizes and rival.dimension in scales and dimension not in entry.dimensions:
            continue
        is_apart = rival.count * 10 <= first.count or posixpath.dirname(entry.pattern) not in homes
        is_harmless = rival.count in inner_sizes or (is_apart and 10 * weights[rival.count] < weight)
        if rival.count == first.count:
            yield f"{first.entry.pattern} and {entry.pattern} lie along different dimensions"
        elif first.count > 1 and rival.inner[-1:] == (first.count,) and not entry.members:
            yield f"{entry.pattern} has {first.count:,} values along another axis than the records'; see axis"
        elif first.entry.members and types[entry.dtype] == first.count > 1:
            yield f"{entry.pattern} and its like are as many as the records, and would be left out"
        elif entry.members or _kind(rival) in kinds or not is_harmless:
            yield f"{first.entry.pattern} has {counted(first.count, 'record')}, but {entry.pattern} has {rival.count:,}"


def _kind(candidate: Candidate) -> tuple[object, ...]:
    """What a dataset shares with one that holds further records of the same field."""
    entry = candidate.entry
    return re.sub("[0-9]+", "*", posixpath.basename(entry.pattern)), entry.dtype, len(entry.shape)


def about_records(taken: list[Candidate]) -> Iterator[str]:
    """What a wildcard matches may be blocks of records, and need not go with the other fields' records."""
    stems = defaultdict(set)
    rows = [c for c in taken if not c.entry.members]
    matched = [c for c in taken if c.entry.members and c.entry.shape and not c.entry.attribute]
    seem_blocks = any(_seems_a_block(candidate.entry) for candidate in matched)
    may_be_image = len(taken) == 1 and taken[0].variable
    if (may_be_image or not seem_blocks) if any(c.spec.rows for c in matched) else seem_blocks:
        yield f"each {matched[0].entry.pattern} may be a record, or a block of records"
    for spec in (candidate.spec for candidate in taken):
        if spec.lengths and "len" not in spec.lengths.lower():
            yield f"{spec.lengths} adds up to the rows of {spec.path}, and may be the records' lengths"
    for entry in (candidate.entry for candidate in matched):
        stems[entry.dtype, entry.shape].add(stem(entry.pattern))
        has_any_names = "*" in entry.pattern.split("/") and not re.search(r"(^|/)\d+(/|$)", entry.example)
        if rows and has_any_names and not any(c.is_text for c in rows):
            yield f"nothing says which row of {rows[0].entry.pattern} goes with which of {entry.pattern}"
    for alike in stems.values():
        if len(alike) > 1:
            yield f"{' and '.join(sorted(alike)[:2])} may be two fields of the same records, or different records"


def _seems_a_block(entry: Entry) -> bool:
    holds_sequences = len(entry.shape) == 3 and entry.shape[0] is None and entry.shape[2] == 4
    is_said_to_be = entry.is_column or bool(_BLOCK.search(entry.pattern))
    return holds_sequences or is_said_to_be or entry.shape.count(None) > 1


def about_siblings(taken: list[Candidate]) -> Iterator[str]:
    """Like siblings alone may be fields, records or blocks. Beside a field that is unlike them, they are fields."""
    if any(c.entry.members or c.entry.is_column or c.spec.column or c.spec.cut_by for c in taken):
        return
    by_type, by_name = defaultdict(list), defaultdict(list)
    for candidate in taken:
        entry = candidate.entry
        parent, leaf = posixpath.split(entry.pattern)
        inner = None if candidate.spec.axis or _BLOCK.search(leaf) else candidate.inner
        kind = entry.dtype, len(entry.shape), inner
        by_type[kind].append(entry.pattern)
        by_name[posixpath.dirname(parent), leaf, kind].append(entry.pattern)
    first, *others = next(iter(by_type.values()))
    if all(_may_be_records(patterns, axes) for (_, axes, _), patterns in by_type.items()):
        yield f"{first} and {len(others):,} like it may be fields, or records"
    elif all(len(patterns) > 1 for patterns in by_name.values()):
        yield f"{' and '.join(next(iter(by_name.values()))[:2])} lie in like groups, which may be records"


def _may_be_records(patterns: list[str], axes: int) -> bool:
    """Of like datasets: they are named by numbers or ids, or are more than a table usually has."""
    names = [posixpath.basename(pattern) for pattern in patterns]
    are_ids = 2 * sum(bool(_ID.search(name)) for name in names) > len(names)
    are_numbered = all(re.search("[0-9]", name) for name in names)
    return len(names) > (1 if are_ids or are_numbered else 2 if axes > 1 else MANY)


def why_whole(taken: list[Candidate], several_files: bool) -> str | None:
    """Why the file may be one record: it holds one long vector, or one image with or without a mask."""
    entries = [candidate.entry for candidate in taken]
    if not taken or any(c.entry.members or c.spec.cut_by or c.spec.column for c in taken):
        return None
    first = entries[0]
    is_one_value = taken[0].inner in ((), (1,)) and (not taken[0].variable or first.dtype == "S1")
    if len(taken) == 1 and is_one_value and taken[0].count > _LONG:
        return f"{first.pattern} is one long vector, which may be one signal or {taken[0].count:,} records"
    plane = first.shape[:2]
    if any(e.is_column or e.shape[2:] not in _CHANNELS or e.shape[:2] != plane for e in entries):
        return None
    is_named = any(re.search("(image|img)$", entry.pattern.lower()) for entry in entries)
    is_image = len(plane) == 2 and min(plane) >= 8 and (plane[0] == plane[1] or is_named)
    return "the file may be one image, or many rows" if is_image and (several_files or entries[1:]) else None
