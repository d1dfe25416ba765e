"""The fields that the entries of a file could give, each with its record count."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import h5py
import numpy as np

from datapipe._ragged import Column, Ragged
from datapipe.errors import DataError
from datapipe.sources import values
from datapipe.sources.findings import Findings, Unsuitable
from datapipe.sources.hdf5 import files, types
from datapipe.sources.hdf5.matching import stem
from datapipe.sources.hdf5.survey import Entry, Survey
from datapipe.sources.syntax import FieldSpec, escape, split_at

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


def candidates(file: h5py.File, path: str, found: Survey, left_out: dict[str, str]) -> list[Candidate]:
    """What cannot be a field goes into `left_out`, with the reason."""
    offsets = _offsets(file, found.entries)
    fewest = min((_wildcards(e) for e in found.entries if e.members and not e.attribute), default=1)
    last_axes = {entry.shape[-1] for entry in found.entries if entry.shape and not entry.attribute}
    first_axes = {entry.shape[0] for entry in found.entries if entry.shape and not entry.attribute}
    transposed = found.matlab and len(last_axes) == 1 and len(first_axes) > 1
    data = [entry.pattern + "/" for entry in found.entries if not entry.attribute and not _is_deep(entry)]
    pool = []
    for entry in found.entries:
        if entry.attribute and not entry.members:
            continue
        if reason := entry.problem or _why_not(entry, fewest, offsets, data):
            left_out[entry.pattern] = reason
            continue
        for column in _columns(entry.dtype):
            try:
                pool.append(_candidate(file, path, entry, column, offsets.get(entry.pattern), transposed))
            except Unsuitable as error:
                left_out[entry.pattern + (f" column {column}" if column else "")] = f"it {error}".split(". ")[
                    0
                ]
    return pool


def _wildcards(entry: Entry) -> int:
    return len(split_at(entry.pattern, "*")) - 1


def _is_deep(entry: Entry) -> bool:
    return bool(entry.members) and entry.pattern.removeprefix(stem(entry.pattern)).count("/") > 2


def _why_not(
    entry: Entry, fewest: int, offsets: dict[str, tuple[Entry, tuple[int, ...]]], data: list[str]
) -> str | None:
    if any(entry is cutter for cutter, _ in offsets.values()):
        return "it serves as offsets"
    if not entry.members:
        return None if entry.shape and entry.shape[0] else "not one for each record"
    if _wildcards(entry) > fewest:
        return "several in each record"
    if entry.presence <= 0.5:
        return "most groups lack it"
    # An attribute counts if it is on a record's data or above it. PyTables' own are in capitals.
    owner = split_at(entry.pattern, "@")[0] + "/"
    if not any(pattern.startswith(owner) for pattern in data) or (entry.attribute or "").isupper():
        return "metadata, which -f can add"
    return None


def _columns(dtype: np.dtype, prefix: str = "") -> Iterator[str | None]:
    element = h5py.check_vlen_dtype(dtype.base)
    dtype = element if isinstance(element, np.dtype) else dtype.base
    if not dtype.names:
        yield prefix.rstrip(".") or None
    for name in dtype.names or ():
        yield from _columns(dtype[name], f"{prefix}{name}.")


def _offsets(file: h5py.File, entries: list[Entry]) -> dict[str, tuple[Entry, tuple[int, ...]]]:
    """For each dataset that a sibling cuts into runs: that sibling, and the shape of their sparse matrix."""
    found = {}
    plain = [entry for entry in entries if entry.shape and not entry.members and not entry.attribute]
    for cutter in plain:
        home, _, name = cutter.example.rpartition("/")
        named = any(word in name.lower() for word in ("ptr", "offset", "splits"))
        if not named or cutter.dtype.kind not in "iu" or len(cutter.shape) != 1 or cutter.shape[0] < 2:
            continue
        first, last = file[cutter.example][0], file[cutter.example][-1]
        group = file[home or "/"]
        shape = (
            group["shape"][()]
            if isinstance(group.get("shape"), h5py.Dataset)
            else group.attrs.get("shape", ())
        )
        for entry in plain:
            if (
                entry is not cutter
                and entry.example.rpartition("/")[0] == home
                and (first, last) == (0, entry.shape[0])
            ):
                found[entry.pattern] = (cutter, (*np.ravel(shape)[:2].tolist(), 2))
    return found


def _candidate(
    file: h5py.File,
    path: str,
    entry: Entry,
    column: str | None,
    offsets: tuple[Entry, tuple[int, ...]] | None,
    transposed: bool,
) -> Candidate:
    options = [f"column={escape(column)}"] if column else []
    if entry.members:
        count, shape = entry.members, entry.shape
        if None in shape[1:] and shape.count(None) == 1:
            options.append(f"axis={shape.index(None)}")
            shape = (None, *(size for size in shape if size is not None))
    elif offsets:
        count, shape = offsets[0].shape[0] - 1, (None, *entry.shape[1:])
        options.append(f"offsets={offsets[0].pattern}")
    elif transposed:
        count, shape = entry.shape[-1], entry.shape[:-1]
        options.append("axis=-1")
    else:
        count, shape = entry.shape[0], entry.shape[1:]
    if None in shape[1:]:
        raise Unsuitable("varies along several axes")
    raw = types.raw_type(entry.dtype, shape, column)
    values.field_for(FieldSpec("candidate", entry.pattern), raw)
    hint = None
    with contextlib.suppress(Unsuitable, DataError, *files.READ_ERRORS):
        if raw.text and _is_dna(_peek(file, path, entry, column, whole=bool(offsets))):
            options.append("dna")
        elif not raw.text and _is_one_hot(
            raw, lambda: _peek(file, path, entry, column, transposed=transposed)
        ):
            hint = (
                "looks like one-hot DNA, and stays a plain array until you give its order, such as ,dna=ACGT."
            )
    inner = (*shape, *(offsets[1] if offsets else ()))
    return Candidate(entry, ",".join([entry.pattern, *options]), count, raw.variable, inner, column, hint)


def _peek(
    file: h5py.File,
    path: str,
    entry: Entry,
    column: str | None,
    *,
    whole: bool = False,
    transposed: bool = False,
) -> Column:
    """A few records' values. With `whole`, the rows that are read count as one record."""
    if entry.attribute:
        return types.to_column(
            types.attribute_array(file[entry.example].attrs[entry.attribute])[None], column
        )
    dataset = file[entry.example]
    files.check_readable(dataset, path)
    axis = dataset.ndim - 1 if transposed else 0
    row_bytes = dataset.nbytes // max(dataset.shape[axis], 1) if dataset.shape else 1
    if max(row_bytes, np.prod(dataset.chunks or 1) * dataset.dtype.itemsize) > _PEEK_CHUNK_BYTES:
        raise Unsuitable("is too large to look at")
    if not dataset.shape:
        return types.to_column(dataset[...][None], column)
    count = 16 if dataset.dtype.hasobject else min(max(_PEEK_BYTES // max(row_bytes, 1), 1), 256)
    rows = np.moveaxis(dataset[(slice(None),) * axis + (slice(count),)], axis, 0)
    return types.to_column(rows[None] if whole or entry.members else rows, column)


def _is_dna(text: Column) -> bool:
    """Long enough to be no label, all IUPAC, and mostly plain bases."""
    letters = text.values.tobytes().upper() if isinstance(text, Ragged) else b""
    codes = letters.translate(None, b"ACGTUN")
    return len(letters) >= 8 * len(text) and not codes.strip(b"RYSWKMBDHV") and len(codes) * 10 < len(letters)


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
