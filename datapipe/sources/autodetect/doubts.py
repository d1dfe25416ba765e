"""Signs that the likeliest choice of fields may be the wrong one. Each is a reason to ask instead of guess."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from datapipe.sources.autodetect.candidates import Candidate
from datapipe.sources.autodetect.contents import Survey
from datapipe.sources.hdf5.wildcards import stem

_MOST_LIKE_FIELDS = 32
_STRUCTURAL = {"codes", "data", "indices", "values", "mask"}  # every categorical or sparse matrix has these


def about_counts(taken: list[Candidate], rivals: list[Candidate]) -> Iterator[str]:
    """`rivals` have another record count or dimension than `taken`, and each needs an explanation."""
    if not taken:
        return
    count, weight = taken[0].count, sum(candidate.entry.size for candidate in taken)
    inner_sizes = {size for candidate in taken for size in candidate.inner}
    dimension = next(filter(None, (candidate.dimension for candidate in taken)), None)
    inner_dimensions = {scale for candidate in taken for scale in candidate.entry.dimensions}
    homes = {posixpath.dirname(candidate.entry.pattern) for candidate in taken}
    kinds = {_kind(candidate) for candidate in taken}
    for rival in rivals:
        entry = rival.entry
        light = 10 * sum(other.entry.size for other in rivals if other.count == rival.count) < weight
        aside = rival.count * 10 <= count or posixpath.dirname(entry.pattern) not in homes
        inner = rival.count in inner_sizes and rival.dimension in inner_dimensions
        if inner and dimension not in entry.dimensions:
            continue
        if rival.count == count:
            yield f"{taken[0].entry.pattern} and {entry.pattern} lie along different dimensions"
        elif count > 1 and not entry.members and rival.inner[-1:] == (count,):
            yield f"{entry.pattern} has {count:,} values along another axis than the records'; see axis"
        elif entry.members or not (
            rival.count in inner_sizes or (light and aside and _kind(rival) not in kinds)
        ):
            yield f"{taken[0].entry.pattern} has {count:,} records, but {entry.pattern} has {rival.count:,}"


def _kind(candidate: Candidate) -> tuple[object, ...]:
    return posixpath.basename(candidate.entry.pattern), candidate.entry.dtype, candidate.inner


def about_fields(taken: list[Candidate]) -> Iterator[str]:
    """Siblings that would become fields may really be records, or parts of the data."""
    alike, by_parent, by_type = defaultdict(list), defaultdict(set), defaultdict(set)
    for candidate in taken:
        entry = candidate.entry
        parent, leaf = posixpath.split(entry.pattern)
        if entry.members and not entry.attribute and entry.shape and not candidate.column:
            by_type[entry.dtype, entry.shape].add(stem(entry.pattern))
        elif not (entry.members or candidate.column or entry.is_column):
            alike[parent, entry.dtype, entry.shape].append(entry.pattern)
            if parent and leaf not in _STRUCTURAL:
                by_parent[posixpath.dirname(parent), leaf].add(parent)
    for patterns in alike.values():
        if len(patterns) > _MOST_LIKE_FIELDS:
            every = posixpath.join(posixpath.dirname(patterns[0]), "*")
            yield f"{patterns[0]} and {len(patterns) - 1:,} like it may be fields, or records ({every})"
    for (home, leaf), parents in by_parent.items():
        if len(parents) > 2:
            yield f"{', '.join(sorted(parents)[:3])} are alike, and may be records ({posixpath.join(home, '*', leaf)})"
    for stems in by_type.values():
        if len(stems) > 1:
            yield f"{' and '.join(sorted(stems)[:2])} may be two fields of the same records, or different records"


def about_losses(found: Survey, taken: list[Candidate], unfit: dict[str, str]) -> Iterator[str]:
    """What cannot be a field should not outweigh what is taken."""
    kept = {candidate.entry.pattern: candidate.entry.size for candidate in taken}
    for entry in found.entries:
        lost = entry.pattern in unfit and entry.shape and not (entry.attribute or entry.aside)
        if lost and entry.size > sum(kept.values()):
            yield f"{entry.pattern} is most of the data, and would be left out: {unfit[entry.pattern]}"
