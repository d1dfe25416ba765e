"""The fields that the entries of a file could give, each with its record count."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import h5py
import numpy as np

from datapipe._core.ragged import Column, Ragged
from datapipe.sources.autodetect.contents import Entry, Survey
from datapipe.sources.hdf5 import access as files
from datapipe.sources.hdf5 import types
from datapipe.sources.hdf5.rows import holds_only_ends
from datapipe.sources.hdf5.wildcards import stem
from datapipe.sources.syntax import FieldSpec, escape, split_at
from datapipe.sources.values import field_options as values
from datapipe.sources.values.findings import Findings, Unsuitable
from datapipe.sources.values.letters import looks_like_dna

_BOOKKEEPING = {
    "CLASS",
    "VERSION",
    "TITLE",
    "FLAVOR",
    "FILTERS",
    "EXTDIM",
    "NROWS",
    "DIMENSION_LIST",
    "MATLAB_class",
}
_PEEK_BYTES = 1 << 20
_PEEK_CHUNK_BYTES = 256 << 20


@dataclass
class Candidate:
    """`field` is `PATH[,OPTION]...`. `inner` has the sizes that lists describing its axes would have."""

    entry: Entry
    field: str
    count: int
    variable: bool
    inner: tuple[int | None, ...]
    column: str | None = None
    hint: str | None = None
    dimension: object = None  # the scale of the records' axis, if it has one
    offsets: str | None = None


class _Cut(NamedTuple):
    offsets: Entry
    records: int
    matrix_shape: tuple[int, ...]  # and 2, the size of the dataset that states it


def candidates(
    file: h5py.File, path: str, found: Survey, transposed: bool, left_out: dict[str, str]
) -> list[Candidate]:
    """What cannot be a field goes into `left_out`, with the reason."""
    offsets = _offsets(file, path, found.entries)
    fewest = min((_wildcards(e) for e in found.entries if e.members and not e.attribute), default=1)
    data = [entry.pattern + "/" for entry in found.entries if not entry.attribute and not _is_deep(entry)]
    pool = []
    for entry in found.entries:
        if entry.attribute and not entry.members:
            continue
        if reason := entry.aside or entry.problem or _why_not(entry, fewest, offsets, data):
            left_out[entry.pattern] = reason
            continue
        last = max(len(entry.shape) - 1, 0)
        axis = entry.axis if entry.axis is not None else last if transposed else 0
        for column in _columns(entry.dtype):
            try:
                pool.append(_candidate(file, path, entry, column, offsets.get(entry.pattern), axis))
            except Unsuitable as error:
                place = entry.pattern + (f" column {column}" if column else "")
                left_out[place] = f"it {error}".split(". ")[0]
    return pool


def _wildcards(entry: Entry) -> int:
    return len(split_at(entry.pattern, "*")) - 1


def _is_deep(entry: Entry) -> bool:
    return bool(entry.members) and entry.pattern.removeprefix(stem(entry.pattern)).count("/") > 2


def _why_not(entry: Entry, fewest: int, offsets: dict[str, _Cut], data: list[str]) -> str | None:
    if any(entry is cut.offsets for cut in offsets.values()):
        return "it serves as offsets"
    if not entry.members:
        return None if entry.shape and entry.shape[0] else "not one for each record"
    if _wildcards(entry) > fewest:
        return "several in each record"
    if entry.presence <= 0.5:
        return "most groups lack it"
    # An attribute counts if it is on a record's data or above it.
    owner = split_at(entry.pattern, "@")[0] + "/"
    if not any(pattern.startswith(owner) for pattern in data) or entry.attribute in _BOOKKEEPING:
        return "metadata, which -f can add"
    return None


def _columns(dtype: np.dtype, prefix: str = "") -> Iterator[str | None]:
    element = h5py.check_vlen_dtype(dtype.base)
    dtype = element if isinstance(element, np.dtype) else dtype.base
    if not dtype.names:
        yield prefix.rstrip(".") or None
    for name in dtype.names or ():
        yield from _columns(dtype[name], f"{prefix}{name}.")


def _offsets(file: h5py.File, path: str, entries: list[Entry]) -> dict[str, _Cut]:
    """For each dataset that a sibling cuts into runs, how it does."""
    found = {}
    plain = [e for e in entries if e.shape and not (e.members or e.attribute or e.aside or e.problem)]
    for cutter in plain:
        home, _, name = cutter.example.rpartition("/")
        owner = next((entry for entry in plain if f"{entry.example}_index" == cutter.example), None)
        named = owner or any(word in name.lower() for word in ("ptr", "offset", "splits")) or name == "jc"
        if not named or cutter.dtype.kind not in "iu" or len(cutter.shape) != 1 or cutter.shape[0] < 2:
            continue
        group, offsets = files.find(file, path, home), files.find(file, path, cutter.example)
        files.check_readable(offsets, path)
        stated = group.get("shape")
        shape = np.ravel(stated[()] if isinstance(stated, h5py.Dataset) else group.attrs.get("shape", ()))
        count = len(offsets) - (not holds_only_ends(offsets))
        for entry in [owner] if owner else plain:
            beside = entry is not cutter and entry.example.rpartition("/")[0] == home
            if beside and offsets[-1] == entry.shape[0] and (owner or offsets[0] == 0):
                found[entry.pattern] = _Cut(cutter, count, (*shape[:2].tolist(), 2))
    return found


def _candidate(
    file: h5py.File,
    path: str,
    entry: Entry,
    column: str | None,
    offsets: _Cut | None,
    axis: int,
) -> Candidate:
    options = [f"column={escape(column)}"] if column else []
    axis = 0 if entry.members or offsets else axis
    if entry.members:
        count, shape = entry.members, entry.shape
        if None in shape[1:] and shape.count(None) == 1:
            options.append(f"axis={shape.index(None)}")
            shape = (None, *(size for size in shape if size is not None))
    elif offsets:
        count, shape = offsets.records, (None, *entry.shape[1:])
        options.append(f"offsets={offsets.offsets.pattern}")
    else:
        count, shape = entry.shape[axis], entry.shape[:axis] + entry.shape[axis + 1 :]
        if axis:
            options.append(f"axis={-1 if axis == len(shape) else axis}")
    if None in shape[1:]:
        raise Unsuitable("varies along several axes")
    raw = types.raw_type(entry.dtype, shape, column)
    values.field_for(FieldSpec("candidate", entry.pattern), raw)
    hint = None
    with contextlib.suppress(Unsuitable, ValueError, *files.READ_ERRORS):
        if raw.text and looks_like_dna(_peek(file, path, entry, column, axis, whole=bool(offsets))):
            options.append("dna")
        elif not raw.text and _is_one_hot(raw, lambda: _peek(file, path, entry, column, axis)):
            hint = (
                "looks like one-hot DNA, and stays a plain array until you give its order, such as ,dna=ACGT."
            )
    inner = (*shape, *(offsets.matrix_shape if offsets else ()))
    dimension = (
        entry.dimensions[axis] if axis < len(entry.dimensions) and not (entry.members or offsets) else None
    )
    text = ",".join([entry.pattern, *options])
    cutter = offsets.offsets.pattern if offsets and not raw.text else None
    return Candidate(entry, text, count, raw.variable, inner, column, hint, dimension, cutter)


def _peek(
    file: h5py.File,
    path: str,
    entry: Entry,
    column: str | None,
    axis: int,
    *,
    whole: bool = False,
) -> Column:
    """A few records' values. With `whole`, the rows that are read count as one record."""
    dataset = files.find(file, path, entry.example)
    if entry.attribute:
        return types.to_column(types.read_attribute(dataset, entry.attribute)[None], column)
    files.check_readable(dataset, path)
    row_bytes = dataset.nbytes // max(dataset.shape[axis], 1) if dataset.shape else 1
    if max(row_bytes, np.prod(dataset.chunks or 1) * dataset.dtype.itemsize) > _PEEK_CHUNK_BYTES:
        raise Unsuitable("is too large to look at")
    if not dataset.shape:
        return types.to_column(dataset[...][None], column)
    count = 16 if dataset.dtype.hasobject else min(max(_PEEK_BYTES // max(row_bytes, 1), 1), 256)
    rows = np.moveaxis(dataset[(slice(None),) * axis + (slice(count),)], axis, 0)
    return types.to_column(rows[None] if whole or entry.members else rows, column)


def _is_one_hot(raw: values.RawType, peek: Callable[[], Column]) -> bool:
    spec = FieldSpec("candidate", "", dna=True, order="ACGT")
    values.field_for(spec, raw)
    findings = Findings()
    column = peek()
    try:
        values.convert(spec, raw, column, findings)
    except ValueError:
        return False
    return not findings.bad and bool((column.values if isinstance(column, Ragged) else column).any())
