"""A quick look at what a file holds. It reads structure and a few values, and folds repeated groups."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from datapipe.errors import DataError
from datapipe.sources.autodetect import producers
from datapipe.sources.autodetect.folding import Fold, fold
from datapipe.sources.hdf5 import access, conventions, readable
from datapipe.sources.hdf5.object_fields import CellField
from datapipe.sources.path_patterns import count_wildcards, escape, expression_of
from datapipe.sources.values.findings import Unsuitable

_SAMPLES = 24  # of a folded pattern's members, this many are opened
_MOST_OBJECTS, _MOST_DEPTH = 20_000, 16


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
    dtype: np.dtype
    shapes: list[tuple[int, ...]]
    members: int | None
    presence: float
    attribute: str | None = None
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


@dataclass
class Survey:
    entries: list[Entry] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    matlab: bool = False


def survey(file: h5py.File, path: str, mode: Fold = Fold.EVIDENT) -> Survey:
    walker = _Walker(file, path, mode)
    walker.visit("", [("", file)], None, 1, ())
    return walker.result


@dataclass
class _Walker:
    file: h5py.File
    path: str
    mode: Fold
    result: Survey = field(default_factory=Survey)
    visited: int = 0
    layouts: dict[str, producers.Layout] = field(default_factory=dict)  # by a group's pattern and a slash

    def visit(
        self,
        pattern: str,
        nodes: list[tuple[str, Any]],
        members: int | None,
        sampled: int,
        above: tuple[Any, ...],
    ) -> None:
        """`nodes` are the objects at `pattern`, with their paths, in `sampled` of the `members` places."""
        self.visited += len(nodes)
        if self.visited > _MOST_OBJECTS:
            self.result.doubts[:1] = ["it holds too many objects to look at them all"]
            return
        name, first = nodes[0]
        nodes = [(own, node) for own, node in nodes if type(node) is type(first)]
        if isinstance(first, h5py.Dataset):
            entry = self._add(pattern, name, [node for _, node in nodes], members, sampled)
            self._add_marks(entry, first)
        for attribute in dict.fromkeys(key for _, node in nodes for key in access.names_in(node.attrs)):
            key = access.stored(attribute)
            found = [node.attrs.get_id(key) for _, node in nodes if key in node.attrs]
            self._add(f"{pattern}@{escape(attribute)}", name, found, members, sampled).attribute = attribute
        if not isinstance(first, h5py.Group) or producers.is_hidden(first):
            return
        if first.id in above or len(above) >= _MOST_DEPTH:
            self.result.remarks.append(f"/{name} leads back to a group above it, or too deep; not followed.")
            return
        layout = producers.layout_of(first)
        if layout:
            self.layouts[f"{pattern}/".lstrip("/")] = layout
        children: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        counts: Counter[str] = Counter()
        for own, group in nodes:
            for part, names in self._parts(pattern, own, group, members).items():
                counts[part] += len(names)
                places = np.unique(np.linspace(0, len(names) - 1, max(_SAMPLES // len(nodes), 1)).astype(int))
                opened = [(f"{own}/{names[i]}".lstrip("/"), self._open(own, names[i])) for i in places]
                children[part] += [(child, node) for child, node in opened if node is not None]
        for part, found in children.items():
            inner, below = f"{pattern}/{part}".lstrip("/"), (*above, first.id)
            if found and count_wildcards(part):
                self.visit(inner, found, (members or 1) * counts[part] // len(nodes), len(found), below)
            elif found:
                self.visit(inner, found, members, sampled, below)

    def _parts(self, pattern: str, name: str, group: h5py.Group, members: int | None) -> dict[str, list[str]]:
        """A group's children by the pattern that stands for them."""
        names = list(access.names_in(group))
        if self._layouts_of(f"{pattern}/") and not self._aside(pattern):
            return {escape(child): [child] for child in names}
        parts = fold(names, lambda child: self._open(name, child), Fold.EVIDENT if members else self.mode)
        for part in filter(count_wildcards, parts):
            for other in parts:
                if not count_wildcards(other) and expression_of(part).fullmatch(parts[other][0]):
                    self.result.doubts.append(f"{part} also matches {other}, which is unlike the others")
        return parts

    def _layouts_of(self, pattern: str) -> list[tuple[producers.Layout, str]]:
        """Those of the groups above, each with the rest of the pattern."""
        homes = [home for home in self.layouts if pattern.startswith(home)]
        return [(self.layouts[home], pattern.removeprefix(home)) for home in homes]

    def _aside(self, pattern: str) -> str | None:
        for layout, rest in self._layouts_of(pattern):
            for members, reason in layout.asides.items():
                if _is_under(rest, members):
                    return reason
        return None

    def _open(self, parent: str, child: str) -> Any:
        try:
            return access.find(self.file, self.path, f"{parent}/{child}".lstrip("/"))
        except DataError as error:
            self._remark(error)
            return None

    def _remark(self, error: DataError) -> None:
        """Damage stops the choice, since nobody can tell what is lost. A link that leads nowhere does not."""
        remark = str(error).removeprefix(f"{self.path}: ")
        if remark not in self.result.remarks:
            self.result.remarks.append(remark)
            if isinstance(error, access.DamagedFile):
                self.result.doubts.insert(0, remark.rstrip("."))

    def _add(self, pattern: str, example: str, found: list[Any], members: int | None, sampled: int) -> Entry:
        """`found` are datasets, or the ids of attributes."""
        valued = [item for item in found if item.shape is not None]
        filled = next((item.shape for item in valued if 0 not in item.shape), None)
        # A record saved from `[]` has one axis, whatever the others have.
        shapes = [
            (0, *filled[1:]) if filled is not None and 0 in item.shape else item.shape for item in valued
        ]
        shapes = [shape for shape in shapes if len(shape) == len(shapes[0])]
        entry = Entry(pattern, example, np.dtype("V1"), shapes, members, len(found) / sampled)
        entry.aside = self._aside(pattern)
        try:
            entry.dtype = found[0].dtype
            entry.size = sum(map(math.prod, shapes)) * entry.dtype.itemsize // len(found) * (members or 1)
        except (TypeError, ValueError) as error:
            entry.problem = f"its type cannot be read ({error})"
        classes = {
            (item.id if isinstance(item, h5py.Dataset) else item).get_type().get_class() for item in valued
        }
        if not shapes:
            entry.problem = "it has no value"
        elif h5py.h5t.STRING in classes and len(classes) > 1:
            entry.problem = "it is text in some groups, and numbers in others"
        self.result.entries.append(entry)
        return entry

    def _add_marks(self, entry: Entry, dataset: h5py.Dataset) -> None:
        """What only a dataset has."""
        self.result.matlab |= "MATLAB_class" in dataset.attrs
        try:
            conventions.check_type(dataset)
            readable.load_filters(dataset, self.path)
            if h5py.check_ref_dtype(entry.dtype) and "#refs#" in self.file:
                entry.size *= max(CellField.typical_bytes(dataset) // entry.dtype.itemsize, 1)
        except Unsuitable as error:
            entry.problem = f"it {error}"
        except DataError as error:
            self._remark(error)
        layouts = self._layouts_of(entry.pattern)
        entry.aside = entry.aside or producers.why_aside(dataset)
        entry.axis, entry.dimensions = producers.record_axis(dataset), producers.dimensions(dataset)
        entry.is_column = bool(layouts or entry.dimensions)
        if any(layout.transposed and _is_under(rest, layout.transposed) for layout, rest in layouts):
            entry.axis = len(entry.shape) - 1
        entry.storage = readable.describe_storage(dataset)


def _is_under(pattern: str, expression: str) -> bool:
    return bool(re.match(f"({expression})($|[/@])", pattern))
