"""What must be said of a dataset before it is read: notices for the user, and what its numbers stand for."""

from collections.abc import Sequence

import h5py

from datapipe.errors import DataError
from datapipe.sources.file_reader import FileInfo, Legend
from datapipe.sources.hdf5 import access, conventions
from datapipe.sources.hdf5.readable import MissingValues, check_readable
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.findings import Unsuitable
from datapipe.sources.wording import field_flags

_MOST_SHOWN_COLUMNS, _MOST_NEIGHBOURS = 32, 64


def check_field(dataset: h5py.Dataset, path: str, spec: FieldSpec) -> set[str]:
    """Like `check_readable`, for a field's dataset. What the field's options can mend raises Unsuitable."""
    conventions.check_type(dataset)
    try:
        return check_readable(dataset, path, fill=spec.fill)
    except MissingValues as error:
        remedy = f"If that is meant, write {field_flags(f'{spec},fill')}. Or else write the missing values"
        raise Unsuitable(error.reason, remedy) from None


def describe_dataset(
    dataset: h5py.Dataset, path: str, spec: FieldSpec, specs: Sequence[FieldSpec], info: FileInfo
) -> None:
    """Adds to `info` for the field `spec`, which is one of `specs`. Raises Unsuitable as `check_field` does."""
    info.linked |= check_field(dataset, path, spec)
    bits = conventions.packed_bits(dataset) if spec.order and not spec.bits else 0
    if bits:
        raise DataError(
            f"{path}: {spec.place} holds {bits:,} positions as packed bits. "
            f"Write {field_flags(f'{spec},bits={bits}')}"
        )
    caveats = conventions.caveats(dataset, spec.physical, bool(spec.bits))
    info.notices += [f"{spec.place} {caveat}." for caveat in caveats]
    legends = [_packing(dataset, spec, specs), _units(dataset, spec)]
    if conventions.name_of(dataset):
        legends += [
            _columns(dataset, path, spec, info),
            _categories(dataset, path, spec),
            _sparse(dataset, spec),
        ]
    info.legends += [(conventions.name_of(dataset), legend) for legend in legends if legend]


def _packing(dataset: h5py.Dataset, spec: FieldSpec, specs: Sequence[FieldSpec]) -> Legend | None:
    if spec.physical:
        return None
    carried = {other.attribute for other in specs if other.path == spec.path}
    entries = [
        f"{name}={', '.join(map(str, values))}"
        for name, values in conventions.packing_of(dataset).items()
        if name not in carried
    ]
    remedy = f"Apply each one's own with {field_flags(f'{spec},physical')}"
    return Legend(spec.name, "packing attributes", tuple(entries), remedy, is_packing=True)


def _units(dataset: h5py.Dataset, spec: FieldSpec) -> Legend | None:
    """One unit has many spellings, so a difference is only a warning."""
    units = conventions.text_of(dataset, "units") or conventions.text_of(dataset, "unit")
    remedy = "Leave the field out unless they mean the same"
    return Legend(spec.name, "units", (units,), remedy, must_agree=False) if units else None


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
