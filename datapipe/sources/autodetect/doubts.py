"""Signs that a reading of a file may be the wrong one. Each is a reason to ask instead of guess."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from datapipe.sources.autodetect.candidates import Candidate
from datapipe.sources.autodetect.contents import Survey
from datapipe.sources.autodetect.folding import MANY
from datapipe.sources.path_patterns import stem

_STRUCTURAL = {"codes", "data", "indices", "values", "mask"}  # every categorical or sparse matrix has these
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
        if (
            rival.count in inner_sizes
            and rival.dimension in inner_dimensions
            and dimension not in entry.dimensions
        ):
            continue
        if (home, entry.dtype, entry.shape[1:]) in records and len(entry.shape) > 1:
            yield f"{entry.pattern} is like the records {taken[0].entry.pattern}, and would be left out"
        elif rival.count == count:
            yield f"{taken[0].entry.pattern} and {entry.pattern} lie along different dimensions"
        elif count > 1 and not entry.members and rival.inner[-1:] == (count,):
            yield f"{entry.pattern} has {count:,} values along another axis than the records'; see axis"
        elif entry.members or not (rival.count in inner_sizes or (is_light and is_apart)):
            yield f"{taken[0].entry.pattern} has {count:,} records, but {entry.pattern} has {rival.count:,}"


def _kind(candidate: Candidate) -> tuple[object, ...]:
    return posixpath.basename(candidate.entry.pattern), candidate.entry.dtype, candidate.inner


def about_fields(taken: list[Candidate]) -> Iterator[str]:
    """Siblings that would become fields may really be records, and records may be blocks of records."""
    alike, by_parent, by_type = defaultdict(list), defaultdict(set), defaultdict(set)
    for candidate in taken:
        entry, spec = candidate.entry, candidate.spec
        parent, leaf = posixpath.split(entry.pattern)
        if spec.lengths and "len" not in spec.lengths.lower():
            yield f"{spec.lengths} adds up to the rows of {entry.pattern}, and may be the records' lengths"
        if entry.members and not entry.attribute and entry.shape and not spec.column:
            by_type[entry.dtype, entry.shape].add(stem(entry.pattern))
            holds_sequences = len(entry.shape) == 3 and entry.shape[0] is None and entry.shape[2] == 4
            if not spec.rows and (holds_sequences or _BLOCK_WORDS.search(entry.pattern)):
                yield f"each {entry.pattern} may be a record, or a block of records"
        elif not (entry.members or spec.column or entry.is_column or spec.whole):
            alike[parent, entry.dtype, len(entry.shape) if spec.axis else candidate.inner].append(
                entry.pattern
            )
            if parent and leaf not in _STRUCTURAL:
                by_parent[posixpath.dirname(parent), leaf].add(parent)
    for patterns in alike.values():
        # Names with numbers are often ids. Beside a field of another type, such as a label, they are columns.
        numbered = [pattern for pattern in patterns if re.search("[0-9]", posixpath.basename(pattern))]
        are_ids = 2 * len(numbered) > len(patterns) > 1 and sum(
            len(p) for p in alike.values() if len(p) > 1
        ) == len(taken)
        if are_ids or len(patterns) > MANY:
            yield f"{patterns[0]} and {len(patterns) - 1:,} like it may be fields, or records"
    for (home, leaf), parents in by_parent.items():
        if len(parents) > 2:
            every = posixpath.join(home, "*", leaf)
            yield f"{', '.join(sorted(parents)[:3])} are alike, and may be records ({every})"
    for stems in by_type.values():
        if len(stems) > 1:
            yield f"{' and '.join(sorted(stems)[:2])} may be two fields of the same records, or different records"


def is_one_image(taken: list[Candidate], several_files: bool) -> bool:
    """Whether the file seems to hold one image, with or without a mask, whose rows are no records."""
    entries = [candidate.entry for candidate in taken]
    if (
        len({entry.shape for entry in entries}) != 1
        or len(entries[0].shape) != 2
        or not (several_files or entries[1:])
    ):
        return False
    if (
        any(entry.members or entry.is_column for entry in entries)
        or min(size or 0 for size in entries[0].shape) < 8
    ):
        return False
    return len(set(entries[0].shape)) == 1 or any(
        re.search("(image|img)$", e.pattern.lower()) for e in entries
    )


def about_losses(found: Survey, taken: set[str], left_out: dict[str, str]) -> Iterator[str]:
    """What is left out, but for what its producer sets aside, should not outweigh what is taken."""
    kept = sum(entry.size for entry in found.entries if entry.pattern in taken)
    lost = [e for e in found.entries if e.pattern in left_out and e.shape and not (e.attribute or e.aside)]
    if sum(entry.size for entry in lost) > kept:
        largest = max(lost, key=lambda entry: entry.size).pattern
        yield f"most of the data would be left out, such as {largest}: {left_out[largest]}"
