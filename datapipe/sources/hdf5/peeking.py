"""Looking at a few values of a dataset or an attribute, to tell whether they are DNA."""

import math

import h5py
import numpy as np

from datapipe._core.ragged import Column, Ragged
from datapipe.sources.hdf5 import access, types
from datapipe.sources.hdf5.readable import check_readable
from datapipe.sources.path_patterns import unescape
from datapipe.sources.slab import values_of
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.field_options import RawType, apply_options, field_for
from datapipe.sources.values.findings import Findings, Unsuitable
from datapipe.sources.values.letters import looks_like_dna

_PEEK_BYTES, _MOST_ROWS, _MOST_VARYING_ROWS = 1 << 20, 256, 16
_LARGEST_CHUNK_BYTES = 256 << 20


def holds_dna_letters(file: h5py.File, path: str, name: str, spec: FieldSpec) -> bool:
    """`name` is the real path of one object that `spec` reads."""
    text = _peek(file, path, name, spec)
    return isinstance(text, Ragged) and looks_like_dna(text)


def holds_one_hots(file: h5py.File, path: str, name: str, spec: FieldSpec, raw: RawType) -> bool:
    """Raises Unsuitable if the shape alone says no."""
    as_dna, findings = FieldSpec(spec.name, spec.path, dna=True, order="ACGT"), Findings()
    field_for(as_dna, raw)
    column = _peek(file, path, name, spec)
    apply_options(as_dna, raw, column, findings)
    return not findings.bad and bool(values_of(column).any())


def _peek(file: h5py.File, path: str, name: str, spec: FieldSpec) -> Column:
    """The values of the first few records, or the start of the first if its rows are positions."""
    dataset = access.find(file, path, name)
    if spec.attribute:
        return types.to_column(types.read_attribute(dataset, unescape(spec.attribute))[None], spec.column)
    check_readable(dataset, path, fill=True)
    if not dataset.shape:
        return types.to_column(dataset[...][None], spec.column)
    axis = spec.axis % dataset.ndim
    row_bytes = max(dataset.nbytes // max(dataset.shape[axis], 1), 1)
    if max(row_bytes, math.prod(dataset.chunks or ()) * dataset.dtype.itemsize) > _LARGEST_CHUNK_BYTES:
        raise Unsuitable("is too large to look at", "Name its options")
    count = (
        _MOST_VARYING_ROWS if dataset.dtype.hasobject else min(max(_PEEK_BYTES // row_bytes, 1), _MOST_ROWS)
    )
    rows = np.moveaxis(dataset[(slice(None),) * axis + (slice(count),)], axis, 0)
    is_one_record = spec.cut_by or spec.whole or (spec.wildcards and not spec.rows)
    return types.to_column(rows[None] if is_one_record else rows, spec.column)
