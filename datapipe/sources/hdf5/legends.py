"""What must be said of a dataset before it is read: notices for the user, and what its numbers stand for."""

from collections.abc import Sequence
from dataclasses import replace

import h5py

from datapipe.sources.file_reader import PACKING, UNITS, FileInfo, Legend
from datapipe.sources.hdf5 import access, conventions, packing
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
        flags = field_flags(str(spec.with_option("fill")))
        raise Unsuitable(error.reason, f"Write the missing values, or accept those with {flags}") from None


def describe_dataset(
    dataset: h5py.Dataset, path: str, spec: FieldSpec, specs: Sequence[FieldSpec], info: FileInfo
) -> None:
    """Adds to `info` for the field `spec`, which is one of `specs`. Raises Unsuitable as `check_field` does."""
    info.linked |= check_field(dataset, path, spec)
    if packing.check_meaning(dataset, path, spec, specs):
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
