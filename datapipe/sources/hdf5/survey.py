"""A quick look at what a file holds. It reads only structure, and folds like siblings into one pattern."""

import enum
import itertools
import math
import posixpath
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from datapipe.errors import DataError
from datapipe.sources import split_words
from datapipe.sources.hdf5 import access, conventions, readable
from datapipe.sources.hdf5.conventions import name_of, text_of
from datapipe.sources.hdf5.object_fields import CellField
from datapipe.sources.syntax import count_wildcards, escape, expression_of, natural_key
from datapipe.sources.values import BadRecord

_NAMES = "the names of the codes beside it"
_GENES = "it describes the genes"
_PAIRS = "it relates pairs of records"
_ANNDATA = {r"(raw[/.])?var(m|p|map)?": _GENES, "obsp": _PAIRS, "uns": "it describes the whole file"}
FEW, MANY, MOST_COLUMNS = 7, 32, 1000  # siblings
_SAMPLES = 24  # of a folded pattern's members, this many are opened
_MOST_OBJECTS, _MOST_DEPTH = 10_000, 16
TOO_MUCH = "its objects are too many, or lie too deep, to look at them all"
_NUMBER = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|[0-9]+")


class Tables:
    """The groups whose members are the columns of one table, however alike their names are."""

    def __init__(self) -> None:
        # Each group's pattern and a slash, with expressions for its members that are not per record and for
        # those whose records lie along the last axis.
        self._found: list[tuple[str, dict[str, str], str]] = []

    def add(self, pattern: str, group: h5py.Group) -> None:
        """Notes a group, if it has the marks of such a table."""
        var = group.get("var") if "obs" in group else None
        is_compound = isinstance(var, h5py.Dataset) and var.id.get_type().get_class() == h5py.h5t.COMPOUND
        transposed = ""
        if "pandas_type" in group.attrs:
            asides = {
                r"axis0\w*|block\d+_items\w*": "the names of the columns",
                r"meta|(axis1|index)_level\d+": _NAMES,
            }
        elif is_variable(group):
            asides, transposed = {"type": "the type of the value beside it"}, "value"
        elif "codes" in group and "categories" in group:
            asides = {"categories": _NAMES}
        elif "col_attrs" in group and "matrix" in group:  # loom
            asides, transposed = (
                {"row_(attrs|graphs|edges)": _GENES, "col_(graphs|edges)": _PAIRS},
                "matrix|layers",
            )
        elif "barcodes" in group and "indptr" in group:  # 10x Genomics
            asides = {"features|genes|gene_names": _GENES, "shape": "it describes the matrix"}
        elif var is not None and (is_compound or "_index" in var.attrs):
            asides = _ANNDATA | {"obs/__categories": _NAMES}
        else:
            return
        self._found.append((f"{pattern}/".lstrip("/"), asides, transposed))

    def holds(self, pattern: str) -> bool:
        return any(f"{pattern}/".startswith(home) for home, _, _ in self._found)

    def why_aside(self, pattern: str) -> str | None:
        found = ((home, *aside) for home, asides, _ in self._found for aside in asides.items())
        return next((reason for home, members, reason in found if _is_under(pattern, home, members)), None)

    def is_transposed(self, pattern: str) -> bool:
        return any(members and _is_under(pattern, home, members) for home, _, members in self._found)


def _is_under(pattern: str, home: str, members: str) -> bool:
    return pattern.startswith(home) and bool(re.match(f"({members})($|/)", pattern.removeprefix(home)))


def is_variable(group: h5py.Group) -> bool:
    """Whether a group is one of Octave's variables, and so a field whatever its name."""
    return "OCTAVE_NEW_FORMAT" in group.attrs


def _is_hidden(group: h5py.Group) -> bool:
    """Whether a group is its producer's own machinery: MATLAB's cells, or PyTables' indexes and undo logs."""
    name = posixpath.basename(name_of(group))
    return name in ("#refs#", "#subsystem#") or (name.startswith(("_i_", "_p_")) and "CLASS" in group.attrs)


def why_aside(dataset: h5py.Dataset) -> str | None:
    """Why a dataset is not per record, whatever its length."""
    attributes, kind = dataset.attrs, text_of(dataset, "MATLAB_class")
    if kind and (dataset.size == 1 or "MATLAB_empty" in attributes):
        return "not one for each record"
    if kind == "char" and dataset.shape[1:] == (1,):
        return "a single string"
    # A dimension scale, as NetCDF has them, is per record only if it labels a first axis.
    labels_others = "REFERENCE_LIST" in attributes and all(axis for _, axis in attributes["REFERENCE_LIST"])
    return (
        "it describes an axis"
        if labels_others or "not a netCDF variable" in text_of(dataset, "NAME")
        else None
    )


def _record_axis(dataset: h5py.Dataset) -> int | None:
    """The axis along which PyTables appends, the long one of a MATLAB vector, or NetCDF's first."""
    if "DIMENSION_LIST" in dataset.attrs:
        return 0
    if "MATLAB_class" in dataset.attrs and dataset.ndim == 2 and 1 in dataset.shape:
        return int(np.argmax(dataset.shape))
    axis = dataset.attrs.get("EXTDIM")
    return int(axis) if isinstance(axis, np.integer) and 0 < axis < dataset.ndim else None


def dimensions(dataset: h5py.Dataset) -> tuple[Any, ...]:
    """What identifies the dimension scale of each axis, or () unless each has exactly one."""
    if "REFERENCE_LIST" in dataset.attrs and dataset.ndim == 1:
        return (dataset.id,)
    try:
        return tuple(dataset.file[reference].id for (reference,) in dataset.attrs["DIMENSION_LIST"])
    except (KeyError, OSError, TypeError, ValueError):
        return ()  # also where a copy left the references dangling


class Fold(enum.Enum):
    """Which like siblings are taken for records."""

    NONE = "none"
    EVIDENT = "numbered groups, many siblings, or numbered datasets of differing lengths"
    ALL = "also any groups, and any datasets whose names hold numbers"


@dataclass
class Entry:
    """A dataset or an attribute, or all those that one pattern stands for.

    Attributes:
        pattern: its path in the field syntax.
        example: the real path of the first, without any attribute.
        shapes: of the members that were opened. `shape` is None along an axis in which they differ.
        members: how many the pattern stands for, if it has a wildcard.
        presence: the share of the opened groups that have it.
        problem: why it cannot be a field.
        aside: why it is not per record, whatever its length.
        axis: along which its records lie, if its producer says.
        dimensions: the dimension scale of each axis, if it has them.
        is_column: whether its producer says that it is part of a table, and so no record by itself.
    """

    pattern: str
    example: str
    shapes: list[tuple[int, ...]]
    members: int | None
    presence: float
    attribute: str | None
    dtype: np.dtype = field(default_factory=lambda: np.dtype("V1"))
    size: int = 0
    storage: str = ""
    problem: str | None = None
    aside: str | None = None
    axis: int | None = None
    dimensions: tuple[Any, ...] = ()
    is_column: bool = False

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.shapes))


class Survey:
    """The entries of an open file. `transposed` says that its producer stores every array so, as MATLAB does."""

    def __init__(self, file: h5py.File, path: str, fold: Fold = Fold.EVIDENT) -> None:
        self.file, self.path, self._fold = file, path, fold
        self.entries: list[Entry] = []
        self.remarks: dict[str, None] = {}
        self.doubts: list[str] = []
        self.transposed = False
        self._opened = 0
        self._groups: set[Any] = set()
        self._tables = Tables()
        self._visit("", [("", file)], None, 1)

    @property
    def arrays(self) -> list[Entry]:
        """The datasets that may hold records."""
        return [e for e in self.entries if (e.shape or e.members) and not (e.attribute or e.aside)]

    def _visit(self, pattern: str, nodes: list[tuple[str, Any]], members: int | None, sampled: int) -> None:
        """`nodes` are the objects at `pattern`, with their paths, in `sampled` of the `members` places."""
        name, first = nodes[0]
        if name.count("/") >= _MOST_DEPTH:
            self.doubts[:1] = [TOO_MUCH]
            return
        nodes = [(own, node) for own, node in nodes if type(node) is type(first)]
        if isinstance(first, h5py.Group):
            if self._groups.issuperset(node.id for _, node in nodes):
                self.remarks[f"/{name} is another name of a group that is shown already."] = None
                return
            self._groups.update(node.id for _, node in nodes)
            self._tables.add(pattern, first)
        elif isinstance(first, h5py.Dataset):
            self._add_marks(self._add(pattern, name, [node for _, node in nodes], members, sampled), first)
        for attribute in dict.fromkeys(key for _, node in nodes for key in access.names_in(node.attrs)):
            key = access.stored(attribute)
            found = [node.attrs.get_id(key) for _, node in nodes if key in node.attrs]
            entry = self._add(f"{pattern}@{escape(attribute)}", name, found, members, sampled, attribute)
            entry.aside = "its producer's bookkeeping" if self._tables.holds(pattern) else None
        if not isinstance(first, h5py.Group) or _is_hidden(first):
            return
        children: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        counts: Counter[str] = Counter()
        for own, group in nodes:
            for part, names in self._parts(pattern, own, list(access.names_in(group))).items():
                counts[part] += len(names)
                children[part] += self._sample(own, names, max(_SAMPLES // len(nodes), 1))
        for part, found in children.items():
            inner = f"{pattern}/{part}".lstrip("/")
            if found and count_wildcards(part):
                self._visit(inner, found, (members or 1) * counts[part] // len(nodes), len(found))
            elif found:
                self._visit(inner, found, members, sampled)

    def _sample(self, home: str, names: list[str], count: int) -> list[tuple[str, Any]]:
        """Some of a group's children, from the first to the last, with their paths."""
        opened = []
        for place in np.unique(np.linspace(0, len(names) - 1, min(count, len(names))).astype(int)):
            self._opened += 1
            if self._opened > _MOST_OBJECTS:
                self.doubts[:1] = [TOO_MUCH]
                break
            name = f"{home}/{names[place]}".lstrip("/")
            try:
                opened.append((name, access.find(self.file, self.path, name)))
            except DataError as error:
                self._remark(error)
        return opened

    def _remark(self, error: DataError) -> None:
        """Damage stops the choice, since nobody can tell what is lost. A link that leads nowhere does not."""
        remark = str(error).removeprefix(f"{self.path}: ")
        self.remarks[remark] = None
        if isinstance(error, access.DamagedFile):
            self.doubts.insert(0, remark.rstrip("."))

    def _parts(self, pattern: str, home: str, names: list[str]) -> dict[str, list[str]]:
        """A group's children by the pattern that stands for them."""
        if self._fold is Fold.NONE or (self._tables.holds(pattern) and not self._tables.why_aside(pattern)):
            return {escape(name): [name] for name in names}
        families: dict[str, list[str]] = defaultdict(list)
        for name in sorted(names, key=natural_key):
            families[_NUMBER.sub("\0", name)].append(name)
        any_names = len(families) > (1 if self._fold is Fold.ALL else MANY) and not split_words.parted(names)
        if any_names and self._are_records(home, names, any_names=True):
            return {"*": names}
        parts = {}
        for members in families.values():
            is_fast5_read = _NUMBER.search(members[0]) and members[0].lower().startswith("read_")
            if (len(members) > 1 or is_fast5_read) and self._are_records(home, members):
                parts[_pattern_of(members)] = members
            else:
                parts |= {escape(member): [member] for member in members}
        for part, other in itertools.product(filter(count_wildcards, parts), parts):
            if not count_wildcards(other) and expression_of(part).fullmatch(parts[other][0]):
                self.doubts.append(f"{part} also matches {other}, which is unlike the others")
        return parts

    def _are_records(self, home: str, names: list[str], any_names: bool = False) -> bool:
        """Whether siblings are alike, and so many or so named that they are no fields."""
        nodes = [node for _, node in self._sample(home, names, 8)]
        is_bold = self._fold is Fold.ALL
        if nodes and all(isinstance(node, h5py.Group) and not is_variable(node) for node in nodes):
            contents = [
                frozenset(_NUMBER.sub("\0", str(name)) for name in node or node.attrs) for node in nodes
            ]
            shared = max(Counter(name for own in contents for name in own).values(), default=len(nodes))
            return is_bold or (2 * shared > len(nodes) and (not any_names or len(set(contents)) <= 2))
        if not all(isinstance(node, h5py.Dataset) and node.shape is not None for node in nodes):
            return False
        if len({(node.id.get_type().get_class(), node.ndim) for node in nodes}) != 1:
            return False
        if len({dimensions(node) for node in nodes} - {()}) == 1 and nodes[0].ndim:
            return False  # variables on the same axes
        are_vectors, lengths = nodes[0].ndim == 1, {node.shape[:1] for node in nodes}
        if is_bold:
            return len(names) > MANY or all(map(_NUMBER.search, names))
        if any_names:
            return len(names) > MOST_COLUMNS or not are_vectors or len(lengths) > 1
        return len(names) > (MANY if are_vectors else FEW) or (len(names) > 2 and len(lengths) > 1)

    def _add(
        self,
        pattern: str,
        example: str,
        found: list[Any],
        members: int | None,
        sampled: int,
        attribute: Any = None,
    ) -> Entry:
        """`found` are datasets, or the ids of an attribute."""
        valued = [item for item in found if item.shape is not None]
        filled = next((item.shape for item in valued if 0 not in item.shape), None)
        # A record saved from `[]` has one axis, whatever the others have.
        shapes = [(0, *filled[1:]) if filled and 0 in item.shape else item.shape for item in valued]
        shapes = [shape for shape in shapes if len(shape) == len(shapes[0])]
        entry = Entry(pattern, example, shapes, members, len(found) / sampled, attribute)
        try:
            entry.dtype = found[0].dtype
            entry.size = sum(map(math.prod, shapes)) * entry.dtype.itemsize // len(found) * (members or 1)
        except (TypeError, ValueError) as error:
            entry.problem = f"its type cannot be read ({error})"
        classes = {(item if attribute else item.id).get_type().get_class() for item in valued}
        if not shapes:
            entry.problem = "it has no value"
        elif h5py.h5t.STRING in classes and len(classes) > 1:
            entry.problem = "it is text in some groups, and numbers in others"
        self.entries.append(entry)
        return entry

    def _add_marks(self, entry: Entry, dataset: h5py.Dataset) -> None:
        """What only a dataset has."""
        self.transposed |= "MATLAB_class" in dataset.attrs
        try:
            conventions.check_type(dataset)
            readable.load_filters(dataset, self.path)
            if h5py.check_ref_dtype(entry.dtype) and "#refs#" in self.file:
                entry.size *= max(CellField.typical_bytes(dataset) // entry.dtype.itemsize, 1)
        except BadRecord as error:
            entry.problem = str(error)
        except DataError as error:
            self._remark(error)
        entry.aside = self._tables.why_aside(entry.pattern) or why_aside(dataset)
        entry.axis = dataset.ndim - 1 if self._tables.is_transposed(entry.pattern) else _record_axis(dataset)
        entry.dimensions = dimensions(dataset)
        entry.is_column = self._tables.holds(entry.pattern) or bool(entry.dimensions)
        entry.storage = readable.describe_storage(dataset)


def _pattern_of(names: list[str]) -> str:
    """Of names that differ only in their numbers. One that all of several share stays as it is."""
    first, *literals = map(escape, _NUMBER.split(names[0]))
    numbers = zip(*map(_NUMBER.findall, names))
    fixed = (own[0] if len(own) > 1 and len(set(own)) == 1 else "*" for own in numbers)
    return first + "".join(number + literal for number, literal in zip(fixed, literals))
