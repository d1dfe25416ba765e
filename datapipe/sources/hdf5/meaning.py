"""What a dataset's numbers stand for: which a field decodes unasked, where the user must choose, and their legends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import h5py
import numpy as np

from datapipe.errors import DataError
from datapipe.sources.file_reader import PACKING, UNITS, FileInfo, Legend
from datapipe.sources.hdf5 import access, conventions
from datapipe.sources.hdf5.readable import MissingValues, check_readable
from datapipe.sources.syntax import FieldSpec, field_flags
from datapipe.sources.values import BadRecord

_MOST_SCANNED_BYTES, _BYTES_AT_ONCE = 64 << 20, 16 << 20
_LARGEST_EXACT = 1 << 53  # of the integers that float64 holds
_MOST_SHOWN_COLUMNS, _MOST_NEIGHBOURS = 32, 64


def with_carried_packing(specs: Sequence[FieldSpec]) -> list[FieldSpec]:
    """Whoever stores a dataset's scale as another field means to apply it, so that dataset stays raw."""
    carried = {spec.path for spec in specs if spec.attribute in conventions.PACKING_ATTRIBUTES}
    return [
        spec.with_option("raw") if spec.path in carried and _is_undecided(spec) else spec for spec in specs
    ]


def _is_undecided(spec: FieldSpec) -> bool:
    return not (spec.raw or spec.physical or spec.has_letters or spec.bits or spec.attribute or spec.column)


def _holds_numbers(dataset: h5py.Dataset) -> bool:
    element = h5py.check_vlen_dtype(dataset.dtype)
    dtype = element if isinstance(element, np.dtype) else dataset.dtype.base
    return dtype.kind in "iuf" and not h5py.check_enum_dtype(dtype)


def is_packed(dataset: h5py.Dataset, spec: FieldSpec) -> bool:
    """Whether a field that has neither `raw` nor `physical` needs its dataset's attributes applied."""
    if not _is_undecided(spec) or not conventions.packing_of(dataset) or not _holds_numbers(dataset):
        return False
    calibration = conventions.calibration_of(dataset)
    if (calibration.scale, calibration.offset) != (1, 0) or (
        calibration.unsigned and dataset.dtype.kind == "i"
    ):
        return True
    # Labels and ids stay integers if their fill value does not occur. Of groups, only a sample is seen here.
    if spec.wildcards or dataset.dtype.kind not in "iu" or dataset.nbytes > _MOST_SCANNED_BYTES:
        return bool(calibration.fill_values)
    return _first_where(dataset, calibration.is_missing) is not None


def check_not_packed(dataset: h5py.Dataset, spec: FieldSpec) -> None:
    """For a match of a wildcard, which the sample that decided the field's type may not have held."""
    if spec.wildcards and is_packed(dataset, spec):
        raise BadRecord(
            f"it has the attributes {', '.join(conventions.packing_of(dataset))}, unlike the first records",
            f"Apply each one's own with {field_flags(str(spec.with_option('physical')))}",
            is_rare=False,
        )


def _check_meaning(dataset: h5py.Dataset, path: str, spec: FieldSpec, specs: Sequence[FieldSpec]) -> bool:
    """Raises where the stored numbers would be misread unless the user chooses. Returns `is_packed`."""

    def stop(reason: str, remedy: str) -> DataError:
        raw = field_flags(str(replace(spec, physical=False, as_typed=None).with_option("raw")))
        return DataError(f"{path}: {spec.place} {reason}. {remedy}; or keep the stored numbers, with {raw}")

    bits = 0 if spec.bits or spec.raw else conventions.packed_bits(dataset)
    if bits:
        remedy = f"Write {field_flags(str(spec.with_option(f'bits={bits}')))}"
        raise stop(f"holds {bits:,} positions as packed bits, as Selene writes them", remedy)
    mask = None if spec.raw else conventions.mask_of(dataset)
    if mask is not None and not any(
        other.path == f"{spec.path.removesuffix('values')}mask" for other in specs
    ):
        check_readable(mask, path)
        if _first_where(mask, lambda values: values != 0) is not None:
            flags = field_flags(f"{spec.name}_missing={spec.path.removesuffix('values')}mask")
            raise stop("has missing values, which the mask beside it marks", f"Store that too, with {flags}")
    if not _is_undecided(spec) or not _holds_numbers(dataset):
        return False
    try:
        packed = is_packed(dataset, spec)
    except BadRecord as error:
        raise stop(error.reason.removeprefix("it "), "Mend them") from None
    physical = field_flags(str(spec.with_option("physical")))
    plain_words = [name for name in conventions.packing_of(dataset) if name not in conventions.CF_ATTRIBUTES]
    is_nwb = "conversion" in plain_words and "unit" in dataset.attrs
    if plain_words and not is_nwb:
        reason = (
            f"has the attributes {', '.join(plain_words)}, which may scale its values or only describe them"
        )
        raise stop(reason, f"To apply them, write {physical}")
    if packed and spec.trim:
        raise stop(
            "has a scale, an offset or fill values", f"To trim the zeros that those give, write {physical}"
        )
    low, high = conventions.valid_range_of(dataset)
    if dataset.dtype.kind not in "iuf" or not (packed or low > -math.inf or high < math.inf):
        return packed
    calibration = conventions.calibration_of(dataset)

    def first_value(is_wanted: Callable[[np.ndarray], np.ndarray]) -> float | None:
        return _first_where(dataset, lambda values: is_wanted(values) & ~calibration.is_missing(values))

    if low > -math.inf or high < math.inf:
        value = first_value(lambda values: (values < low) | (values > high))
        if value is not None:
            reason = f"holds {value}, beyond its valid range of {low} to {high}, and that is no declared fill value"
            raise stop(reason, f"To store such values like the others, as xarray does, write {physical}")
    if packed and dataset.dtype.kind in "iu" and dataset.dtype.itemsize == 8:
        value = first_value(lambda values: (values > _LARGEST_EXACT) | (values < -_LARGEST_EXACT))
        if value is not None:
            reason = f"holds {value}, which would be rounded in the floats that its attributes call for"
            raise stop(reason, f"To accept that, write {physical}")
    return packed


def _first_where(dataset: h5py.Dataset, is_wanted: Callable[[np.ndarray], np.ndarray]) -> float | None:
    """The first such value in as many rows as may be scanned before a job starts."""
    if not dataset.size:
        return None
    parts: list[slice | tuple[()]] = [()]
    if dataset.shape:
        row_bytes = dataset.nbytes // len(dataset)
        end = min(len(dataset), _MOST_SCANNED_BYTES // row_bytes)
        step = max(_BYTES_AT_ONCE // row_bytes, (dataset.chunks or (1,))[0])
        parts = [slice(start, min(start + step, end)) for start in range(0, end, step)]
    for part in parts:
        values = np.atleast_1d(dataset[part])
        values = values.astype(values.dtype.name, copy=False)  # in native byte order
        found = values[is_wanted(values)]
        if len(found):
            return found[0].item()
    return None


def check_field(dataset: h5py.Dataset, path: str, spec: FieldSpec) -> set[str]:
    """Like `check_readable`, for a field's dataset. What the field's options can mend raises BadRecord."""
    conventions.check_type(dataset)
    try:
        return check_readable(dataset, path, fill=spec.fill)
    except MissingValues as error:
        flags = field_flags(str(spec.with_option("fill")))
        raise BadRecord(
            f"it {error.reason}", f"Write the missing values, or accept those with {flags}"
        ) from None


def describe_dataset(
    dataset: h5py.Dataset, path: str, spec: FieldSpec, specs: Sequence[FieldSpec], info: FileInfo
) -> None:
    """Adds to `info` for the field `spec`, which is one of `specs`. Raises BadRecord as `check_field` does."""
    info.linked |= check_field(dataset, path, spec)
    if _check_meaning(dataset, path, spec, specs):
        info.packed[spec.name] = tuple(conventions.packing_of(dataset))
    info.notices += [f"{spec.place} {remark}." for remark in conventions.remarks(dataset)]
    legends = [_packing(dataset, spec, specs), _units(dataset, spec)]
    if conventions.name_of(dataset):
        legends += [
            _columns(dataset, path, spec, info),
            _categories(dataset, path, spec),
            _sparse(dataset, spec),
        ]
    info.legends += [(conventions.name_of(dataset), legend) for legend in legends if legend]


def _packing(dataset: h5py.Dataset, spec: FieldSpec, specs: Sequence[FieldSpec]) -> Legend:
    """The attributes that are neither applied nor stored as fields."""
    carried = {other.attribute for other in specs if other.path == spec.path}
    entries = [
        f"{name}={', '.join(map(str, values))}"
        for name, values in conventions.packing_of(dataset).items()
        if name not in carried and not spec.physical
    ]
    physical = replace(spec, raw=False, physical=True).render()
    return Legend(spec.name, PACKING, tuple(entries), f"Apply each one's own with {field_flags(physical)}")


def _units(dataset: h5py.Dataset, spec: FieldSpec) -> Legend | None:
    units = conventions.text_of(dataset, "units") or conventions.text_of(dataset, "unit")
    if not units:
        return None
    remedy = "Leave the field out, or save both with the same units"
    if not spec.physical and not spec.raw:
        remedy += f". If the two mean the same, write {field_flags(str(spec.with_option('raw')))}"
    return Legend(spec.name, UNITS, (" ".join(units.split()),), remedy)


def _sparse(dataset: h5py.Dataset, spec: FieldSpec) -> Legend | None:
    if not spec.offsets or not conventions.matrix_shape(dataset.parent):
        return None
    layout = "CSC" if conventions.is_stored_by_column(dataset.parent) else "CSR"
    return Legend(spec.name, "sparse layouts", (layout,), "Save both as CSR, or convert them apart")


def _names_beside(dataset: h5py.Dataset, spec: FieldSpec) -> tuple[str, h5py.Dataset] | None:
    """A list of strings beside a matrix that has one for each of its columns, and not for each of its rows."""
    if spec.wildcards or spec.whole or dataset.ndim < 2 or len(dataset.parent) > _MOST_NEIGHBOURS:
        return None
    columns = dataset.shape[0 if spec.axis else -1]
    if columns < 2 or columns == dataset.shape[spec.axis]:
        return None
    for name in access.names_in(dataset.parent):
        if not isinstance(dataset.parent.get(access.stored(name), getlink=True), h5py.HardLink):
            continue
        node = dataset.parent[access.stored(name)]
        is_list = isinstance(node, h5py.Dataset) and node.shape == (columns,)
        if is_list and node.id.get_type().get_class() == h5py.h5t.STRING:
            return f"column names ({name})", node
    return None


def _columns(dataset: h5py.Dataset, path: str, spec: FieldSpec, info: FileInfo) -> Legend | None:
    topic, names = conventions.column_names_of(dataset) or _names_beside(dataset, spec) or ("", None)
    if names is None:
        return None
    if isinstance(names, h5py.Dataset):
        check_readable(names, path, fill=True)
    entries = conventions.texts(names[()])
    if topic == "columns" and len(entries) <= _MOST_SHOWN_COLUMNS:
        info.notices.append(f"{spec.place} holds the columns {', '.join(entries)}.")
    return Legend(
        spec.name, topic, entries, f"Save both with the same {topic} in one order, or convert them apart"
    )


def _categories(dataset: h5py.Dataset, path: str, spec: FieldSpec) -> Legend | None:
    """For those that are too many for the schema, too."""
    names = category_names(dataset, path)
    remedy = "Save both with the same categories, leave the field out, or convert them apart"
    return Legend(spec.name, "categories", names, remedy) if names else None


def category_names(dataset: h5py.Dataset, path: str) -> tuple[str, ...]:
    categories = conventions.categories_of(dataset)
    if categories is None:
        return ()
    check_readable(categories, path)
    return conventions.texts(categories[()])
