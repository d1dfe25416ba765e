"""The fields that the entries of a file could give, and the signs that they are the wrong ones."""

import contextlib
import enum
import math
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import h5py
import numpy as np

from datapipe._core.notices import counted
from datapipe._core.ragged import Column, Ragged
from datapipe.sources.fields import apply_options, field_for
from datapipe.sources.hdf5 import access, conventions, readable, types
from datapipe.sources.hdf5.object_fields import holds_cells, pad_of_matches
from datapipe.sources.hdf5.row_fields import holds_only_ends
from datapipe.sources.hdf5.survey import FEW, MANY, Entry, Survey
from datapipe.sources.slab import values_of
from datapipe.sources.syntax import FieldSpec, count_wildcards, parse_field, split_at, stem
from datapipe.sources.values import BadRecord, Findings, looks_like_dna

_BOOKKEEPING = "CLASS|VERSION|TITLE|FLAVOR|FILTERS|EXTDIM|NROWS|DIMENSION_LIST|MATLAB_class"
_SPARSE_PARTS = ("data", "indices", "values", "ir")
_OFFSET_NAMES, _LENGTH_NAMES = "ptr|offset|splits|^jc$", "len|size|count|num|^n_"
_LIST_SHAPES = ((), (1,), (2,), (3,), (4,))  # of a list, or of a table with a list in its first column
_MOST_LENGTHS, _PEEK_BYTES, _LARGEST_CHUNK_BYTES = 1 << 24, 1 << 20, 256 << 20
_LONG = 100  # numbers, of a vector that may be a signal or a stream of tokens
_ID = re.compile("[0-9][0-9A-Za-z]")  # unlike a column such as pt1
_CHANNELS = ((), (1,), (3,), (4,))
_BLOCK = re.compile("(chunk|block|batch|bucket|part|shard)[^a-z]?[*0-9]", re.IGNORECASE)


class Way(enum.Enum):
    """What is taken for a record."""

    FIRST_AXIS = "a row, a group, or a run that offsets or lengths cut"
    LAST_AXIS = "a step along the last axis"
    BLOCKS = "a row of any dataset that a wildcard matches"


@dataclass
class Candidate:
    """`inner` has the sizes that lists describing its axes would have, and `dimension` is the records' scale."""

    entry: Entry
    spec: FieldSpec
    count: int
    inner: tuple[int | None, ...] = ()
    variable: bool = False
    is_text: bool = False
    is_one_hot: bool = False
    dimension: object = None


def candidates(found: Survey, way: Way, left_out: dict[str, str]) -> list[Candidate]:
    """What cannot be a field goes into `left_out`, with the reason."""
    file, path, cuts = found.file, found.path, _cuts(found)
    in_groups = [entry for entry in found.entries if entry.members and not entry.attribute]
    fewest = min((count_wildcards(entry.pattern) for entry in in_groups), default=1)
    block = max(in_groups, key=lambda entry: entry.size, default=None) if way is Way.BLOCKS else None
    data = [entry.pattern + "/" for entry in found.entries if not entry.attribute and not _is_deep(entry)]
    pool, cutters = [], {cut.spec.cut_by for cut in cuts.values()}
    for entry in found.entries:
        if entry.attribute and not entry.members:
            continue
        reason = entry.aside or entry.problem or _why_not(entry, fewest, data)
        if entry.pattern in cutters:
            reason = "it serves as offsets or lengths"
        if reason:
            left_out[entry.pattern] = reason
            continue
        for column in _columns(entry.dtype):
            try:
                placed = cuts.get(entry.pattern) or _placed(file, path, entry, way, block)
                pool.append(_typed(file, path, replace(placed, spec=replace(placed.spec, column=column))))
            except BadRecord as error:
                left_out[entry.pattern + (f" column {column}" if column else "")] = error.reason
    return pool


def _is_deep(entry: Entry) -> bool:
    return bool(entry.members) and entry.pattern.removeprefix(stem(entry.pattern)).count("/") > 2


def _why_not(entry: Entry, fewest: int, data: list[str]) -> str | None:
    if not entry.members:
        return None if entry.shape and entry.shape[0] else "not one for each record"
    if count_wildcards(entry.pattern) > fewest:
        return "several in each record"
    if entry.presence <= 0.5:
        return "most groups lack it"
    if entry.attribute in conventions.CF_ATTRIBUTES:
        return "it is applied to the values"
    # An attribute counts if it is on a record's data or above it.
    owner = split_at(entry.pattern, "@")[0] + "/"
    if not any(own.startswith(owner) for own in data) or re.fullmatch(_BOOKKEEPING, entry.attribute or ""):
        return "metadata, which -f can add"
    return None


def _columns(dtype: np.dtype, prefix: str = "") -> Iterator[str | None]:
    element = h5py.check_vlen_dtype(dtype.base)
    dtype = element if isinstance(element, np.dtype) else dtype.base
    if not dtype.names:
        yield prefix.rstrip(".") or None
    for name in dtype.names or ():
        yield from _columns(dtype[name], f"{prefix}{name}.")


def _cuts(found: Survey) -> dict[str, Candidate]:
    """The datasets that a sibling's offsets, or lengths beside or above them, cut into runs, by pattern."""
    cuts: dict[str, Candidate] = {}
    plain = [entry for entry in found.arrays if not (entry.members or entry.problem)]
    lists = [e for e in plain if e.dtype.kind in "iu" and e.shape[0] > 1 and e.shape[1:] in _LIST_SHAPES]
    indexed = {f"{entry.example}_index": [entry] for entry in plain}  # as in NWB
    for cutter in lists:
        home, name = posixpath.split(cutter.example)
        owners = indexed.get(cutter.example, [])
        if not owners and not re.search(f"{_OFFSET_NAMES}|{_LENGTH_NAMES}", name.lower()):
            continue
        dataset = access.find(found.file, found.path, cutter.example)
        readable.check_readable(dataset, found.path, fill=True)
        sizes = conventions.matrix_shape(dataset.parent)
        if dataset.ndim == 1 and (owners or (re.search(_OFFSET_NAMES, name.lower()) and dataset[0] == 0)):
            cut = FieldSpec("data", "", offsets=cutter.pattern)
            count = len(dataset) - (not holds_only_ends(dataset))
            if conventions.is_stored_by_column(dataset.parent):
                cut, count = replace(cut, axis=1), sizes[0] if sizes else 0
            by_total = {dataset[-1]: cut}
            near = owners or [entry for entry in plain if posixpath.dirname(entry.example) == home]
        elif len(dataset) <= _MOST_LENGTHS:
            totals, count = dataset[()].reshape(len(dataset), -1).sum(axis=0), len(dataset)
            cut, by_total = FieldSpec("data", "", lengths=cutter.pattern), {}
            for number, total in enumerate(totals):
                by_total.setdefault(total, replace(cut, lengths_column=number) if dataset.ndim > 1 else cut)
            near = owners or [entry for entry in plain if entry.example.startswith(posixpath.join(home, ""))]
        else:
            continue
        for entry in near:
            if entry is cutter or entry.shape[0] not in by_total:
                continue
            cut, is_sparse = by_total[entry.shape[0]], posixpath.basename(entry.example) in _SPARSE_PARTS
            # With as many values as records, only its name tells a matrix's part from a value for each record.
            if entry.shape[0] == count and not (owners or (cut.offsets and is_sparse)):
                continue
            if cut.offsets or entry.pattern not in cuts:
                spec = replace(cut, path=entry.pattern)
                cuts[entry.pattern] = Candidate(entry, spec, count, (None, *entry.shape[1:], *sizes, 2))
    return cuts


def _placed(file: h5py.File, path: str, entry: Entry, way: Way, block: Entry | None) -> Candidate:
    """Where an entry's records lie. `inner` is a record's shape."""
    spec, shape = replace(parse_field(f"data={entry.pattern}"), as_typed=None), entry.shape
    if block and entry.members and _rows_of(entry) == _rows_of(block) and not entry.attribute:
        axis = _row_axis(entry)
        inner = shape[axis + 1 :]
        squeezed = tuple(size or -1 for size in inner) if axis else None
        return Candidate(entry, replace(spec, rows=True, axis=axis, shape=squeezed), entry.members, inner)
    if entry.members and shape.count(None) > 1:
        pad = pad_of_matches(file, path, spec) or ()
        return Candidate(entry, replace(spec, pad=pad), entry.members, shape[: len(shape) - len(pad)] + pad)
    if entry.members:
        axis = shape.index(None) if shape.count(None) == 1 else 0
        moved = (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])
        return Candidate(entry, replace(spec, axis=axis), entry.members, moved)
    last = len(shape) - 1
    axis = entry.axis if entry.axis is not None else last if way is Way.LAST_AXIS else 0
    inner = shape[:axis] + shape[axis + 1 :]
    dimension = entry.dimensions[axis] if axis < len(entry.dimensions) else None
    spec = replace(spec, axis=-1 if axis and axis == last else axis)
    return Candidate(entry, spec, shape[axis], inner, dimension=dimension)


def _row_axis(entry: Entry) -> int:
    """Of a block, which may be wrapped in a list of one."""
    return int(len(entry.shape) > 2 and entry.shape[0] == 1)


def _rows_of(entry: Entry) -> list[int]:
    return [shape[_row_axis(entry)] for shape in entry.shapes if shape]


def _typed(file: h5py.File, path: str, candidate: Candidate) -> Candidate:
    """Checks that it can be a field, and looks at a few values for DNA."""
    entry, spec = candidate.entry, candidate.spec
    if not entry.members and h5py.check_ref_dtype(entry.dtype) and holds_cells(file, path, spec):
        return replace(candidate, spec=replace(spec, axis=0), count=max(entry.shape), inner=(), variable=True)
    shape = candidate.inner[: len(entry.shape)]
    if not entry.members and entry.dtype == np.uint8 and spec.axis == 0:
        spec = replace(spec, bits=conventions.packed_bits(access.find(file, path, entry.example)) or None)
    raw = types.raw_type(entry.dtype, (*shape[:1], *(size or 1 for size in shape[1:])), spec.column)
    field_for(FieldSpec(spec.name, spec.path), raw)
    candidate = replace(candidate, spec=spec, variable=raw.variable, is_text=raw.text)
    with contextlib.suppress(BadRecord, ValueError, *access.READ_ERRORS):
        if raw.text:
            text = _first_values(file, path, entry, spec)
            candidate.spec = replace(spec, dna=isinstance(text, Ragged) and looks_like_dna(text))
        else:
            as_dna, findings = FieldSpec(spec.name, spec.path, dna=True, order="ACGT"), Findings()
            field_for(as_dna, raw)  # raises for most shapes
            column = _first_values(file, path, entry, spec)
            apply_options(as_dna, raw, column, findings)
            candidate.is_one_hot = not findings.bad and bool(values_of(column).any())
    return candidate


def _first_values(file: h5py.File, path: str, entry: Entry, spec: FieldSpec) -> Column:
    """Those of the first few records, or the start of the first if its rows are positions."""
    dataset = access.find(file, path, entry.example)
    if entry.attribute or not dataset.shape:
        value = types.read_attribute(dataset, entry.attribute) if entry.attribute else dataset[...]
        return types.to_column(value[None], spec.column)
    axis = spec.axis % dataset.ndim
    row_bytes = max(dataset.nbytes // max(dataset.shape[axis], 1), 1)
    if max(row_bytes, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize) > _LARGEST_CHUNK_BYTES:
        raise BadRecord("it is too large to look at", "Name its options")
    count = 16 if dataset.dtype.hasobject else min(max(_PEEK_BYTES // row_bytes, 1), 256)
    rows = np.moveaxis(dataset[(slice(None),) * axis + (slice(count),)], axis, 0)
    is_one_record = spec.cut_by or (entry.members and not spec.rows)
    return types.to_column(rows[None] if is_one_record else rows, spec.column)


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
    return holds_sequences or is_said_to_be or entry.shape.count(None) > 1 or _is_one_of_few_tables(entry)


def _is_one_of_few_tables(entry: Entry) -> bool:
    """Such as `X0` to `X3`, or a group for each class: a few, with many rows each. Numbered groups are records."""
    is_in_numbered_group = bool(re.search("[0-9]/", entry.example))
    has_rows = len(entry.shape) > 3 or (len(entry.shape) > 1 and entry.shape[0] is None)
    if is_in_numbered_group or not has_rows or (entry.members or 0) > FEW:
        return False
    return min(_rows_of(entry)) > MANY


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


def is_long_vector(taken: list[Candidate]) -> bool:
    first = taken[0]
    is_one_value = first.inner in ((), (1,)) and (not first.variable or first.entry.dtype == "S1")
    return len(taken) == 1 and is_one_value and first.count > _LONG


def why_whole(taken: list[Candidate], several_files: bool) -> str | None:
    """Why the file may be one record: it holds one long vector, or one image with or without a mask."""
    entries = [candidate.entry for candidate in taken]
    if not taken or any(c.entry.members or c.spec.cut_by or c.spec.column for c in taken):
        return None
    first = entries[0]
    if is_long_vector(taken):
        return f"{first.pattern} is one long vector, which may be a series, one record or {taken[0].count:,} records"
    plane = first.shape[:2]
    if any(e.is_column or e.shape[2:] not in _CHANNELS or e.shape[:2] != plane for e in entries):
        return None
    is_named = any(re.search("(image|img)$", entry.pattern.lower()) for entry in entries)
    is_image = len(plane) == 2 and min(plane) >= 8 and (plane[0] == plane[1] or is_named)
    return "the file may be one image, or many rows" if is_image and (several_files or entries[1:]) else None
