"""A quick look at what a file holds. It reads structure and a few values, and folds repeated groups."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from datapipe.errors import DataError
from datapipe.sources.hdf5 import access as files
from datapipe.sources.hdf5 import conventions
from datapipe.sources.hdf5.wildcards import expression_of
from datapipe.sources.syntax import escape, natural_key
from datapipe.sources.values.findings import Unsuitable

_SAMPLES = 24  # of a folded pattern's members, this many are opened
_MOST_OBJECTS = 20_000
_MOST_DEPTH = 16
_MANY = 32
_NUMBER = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|[0-9]+")


@dataclass
class Entry:
    """A dataset or an attribute, or all those that one pattern stands for.

    Attributes:
        pattern: its path in the field syntax.
        example: the real path of the first, without any attribute.
        shape: None along an axis in which the members differ.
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
    shape: tuple[Any, ...]
    size: int
    members: int | None
    presence: float
    attribute: str | None = None
    storage: str = ""
    problem: str | None = None
    aside: str | None = None
    axis: int | None = None
    dimensions: tuple[Any, ...] = ()
    is_column: bool = False


@dataclass
class Survey:
    entries: list[Entry] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    matlab: bool = False


def survey(file: h5py.File, path: str) -> Survey:
    walker = _Walker(file, path)
    walker.visit("", [("", file)], None, 1, ())
    return walker.result


def _pattern_of(names: list[str]) -> str:
    """Of names that differ only in their numbers. One that all of several share stays as it is."""
    first, *literals = map(escape, _NUMBER.split(names[0]))
    numbers = zip(*map(_NUMBER.findall, names))
    fixed = (own[0] if len(own) > 1 and len(set(own)) == 1 else "*" for own in numbers)
    return first + "".join(number + literal for number, literal in zip(fixed, literals))


def _is_under(pattern: str, expression: str) -> bool:
    return bool(re.match(f"({expression})($|[/@])", pattern))


def _is_text(item: Any) -> bool:
    """Of a dataset, or of an attribute's id."""
    return (item.id if isinstance(item, h5py.Dataset) else item).get_type().get_class() == h5py.h5t.STRING


def _mean_target_bytes(references: h5py.Dataset) -> int:
    """Of what the first and the last reference lead to."""
    ends = (references[(end,) * references.ndim] for end in (0, -1))
    try:
        return sum(getattr(references.file[end], "nbytes", 0) for end in ends) // 2
    except (TypeError, ValueError, *files.READ_ERRORS):
        return 0


@dataclass
class _Walker:
    file: h5py.File
    path: str
    result: Survey = field(default_factory=Survey)
    opened: int = 0
    layouts: dict[str, conventions.Layout] = field(default_factory=dict)  # by a group's pattern and a slash

    def visit(
        self,
        pattern: str,
        nodes: list[tuple[str, Any]],
        members: int | None,
        sampled: int,
        above: tuple[Any, ...],
    ) -> None:
        """`nodes` are the objects at `pattern` in `sampled` of the `members` places where it may be."""
        name, first = nodes[0]
        nodes = [(own, node) for own, node in nodes if type(node) is type(first)]
        if isinstance(first, h5py.Dataset):
            self.result.matlab |= "MATLAB_class" in first.attrs
            self._add(pattern, name, [node for _, node in nodes], members, sampled)
        for attribute in dict.fromkeys(key for _, node in nodes for key in files.names_in(node.attrs)):
            key = files.stored(attribute)
            found = [node.attrs.get_id(key) for _, node in nodes if key in node.attrs]
            self._add(f"{pattern}@{escape(attribute)}", name, found, members, sampled, attribute)
        if not isinstance(first, h5py.Group) or conventions.is_hidden(first):
            return
        if first.id in above or len(above) >= _MOST_DEPTH:
            self.result.remarks.append(f"/{name} leads back to a group above it, or too deep; not followed.")
            return
        if conventions.is_stored_by_column(first) and not self._aside(pattern):
            reason = "stored by column (CSC), so its runs are not the observations"
            self.result.doubts.append(f"/{name} is {reason}; save it as CSR")
            self.layouts[f"{pattern}/".lstrip("/")] = conventions.Layout({".*": reason})
        elif layout := conventions.layout_of(first):
            self.layouts[f"{pattern}/".lstrip("/")] = layout
        columns = bool(self._layouts_of(f"{pattern}/")) and not self._aside(pattern)
        children: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        counts: Counter[str] = Counter()
        for own, group in nodes:
            parts = {escape(n): [n] for n in files.names_in(group)} if columns else self._fold(own, group)
            for part, names in parts.items():
                counts[part] += len(names)
                most = max(_SAMPLES // len(nodes), 1)
                chosen = [names[i] for i in np.unique(np.linspace(0, len(names) - 1, most).astype(int))]
                children[part] += filter(None, (self._open(own, child) for child in chosen))
        for part, found in children.items():
            if not found:
                continue
            folded = "*" in part.replace("\\*", "")
            count = (members or 1) * counts[part] // len(nodes) if folded else members
            inner = f"{pattern}/{part}".lstrip("/")
            self.visit(inner, found, count, len(found) if folded else sampled, (*above, first.id))

    def _layouts_of(self, pattern: str) -> list[tuple[conventions.Layout, str]]:
        """Those of the groups above, each with the rest of the pattern."""
        return [
            (layout, pattern.removeprefix(home))
            for home, layout in self.layouts.items()
            if pattern.startswith(home)
        ]

    def _aside(self, pattern: str) -> str | None:
        for layout, rest in self._layouts_of(pattern):
            for members, reason in layout.asides.items():
                if _is_under(rest, members):
                    return reason
        return None

    def _open(self, parent: str, child: str) -> tuple[str, Any] | None:
        name = f"{parent}/{child}".lstrip("/")
        self.opened += 1
        if self.opened > _MOST_OBJECTS:
            self.result.doubts[:1] = ["it holds too many objects to look at them all"]
            return None
        try:
            return name, files.find(self.file, self.path, name)
        except DataError as error:
            self._remark(error)
            return None

    def _remark(self, error: DataError) -> None:
        if (remark := str(error).removeprefix(f"{self.path}: ")) not in self.result.remarks:
            self.result.remarks.append(remark)

    def _fold(self, name: str, group: h5py.Group) -> dict[str, list[str]]:
        """A group's children by the pattern that stands for them."""
        families: dict[str, list[str]] = defaultdict(list)
        names = list(files.names_in(group))
        for child in names:
            families[_NUMBER.sub("\0", child)].append(child)
        if len(families) > _MANY and self._repeat(name, names, alike=True):
            return {"*": names}
        parts = {}
        for members in sorted(families.values(), key=lambda members: natural_key(members[0])):
            if self._repeat(name, members, alike=False):
                parts[_pattern_of(members)] = members
            else:
                parts.update({escape(member): [member] for member in sorted(members, key=natural_key)})
        folded = {part: set(members) for part, members in parts.items() if len(members) > 1}
        claimed = set().union(*folded.values())
        for part in folded:
            if stray := next(
                (n for n in names if n not in claimed and expression_of(part).fullmatch(n)), None
            ):
                self.result.doubts.append(f"{part} also matches {stray}, which is unlike the others")
        return parts

    def _repeat(self, parent: str, names: list[str], alike: bool) -> bool:
        """Whether siblings are records: numbered groups, many datasets, or datasets of differing lengths."""
        if len(names) == 1 and not (_NUMBER.search(names[0]) and names[0].lower().startswith("read_")):
            return False
        found = [self._open(parent, child) for child in names[:: max(len(names) // 8, 1)]]
        nodes = [item[1] for item in found if item]
        if nodes and all(isinstance(node, h5py.Group) for node in nodes):
            return not alike or len({tuple(node) for node in nodes}) <= 2
        if not all(isinstance(node, h5py.Dataset) and node.shape is not None for node in nodes):
            return False
        if len({(node.id.get_type().get_class(), node.ndim) for node in nodes}) != 1:
            return False
        if len({conventions.dimensions(node) for node in nodes} - {()}) == 1 and nodes[0].ndim:
            return False  # variables on the same axes
        columns = nodes[0].ndim == 1 and len({node.shape for node in nodes}) == 1
        if alike:
            return not columns
        return len(names) > (_MANY if nodes[0].ndim == 1 else 7) or (
            len(names) > 2 and len({node.shape[:1] for node in nodes}) > 1
        )

    def _add(
        self,
        pattern: str,
        example: str,
        found: list[Any],
        members: int | None,
        sampled: int,
        attribute: str | None = None,
    ) -> None:
        shapes = [item.shape for item in found if item.shape is not None]
        if filled := [shape for shape in shapes if 0 not in shape]:
            # A record saved from `[]` has one axis, whatever the others have.
            shapes = [(0, *filled[0][1:]) if 0 in shape else shape for shape in shapes]
        shapes = [shape for shape in shapes if len(shape) == len(shapes[0])]
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes))
        entry = Entry(pattern, example, np.dtype("V1"), shape, 0, members, len(found) / sampled, attribute)
        try:
            entry.dtype = found[0].dtype
            mean = sum(int(np.prod(shape)) for shape in shapes) * entry.dtype.itemsize // len(found)
            entry.size = mean * (members or 1)
        except (TypeError, ValueError) as error:
            entry.problem = f"its type cannot be read ({error})"
        if not shapes:
            entry.problem = "it has no value"
        elif not entry.problem and len({_is_text(item) for item in found if item.shape is not None}) > 1:
            entry.problem = "it is text in some groups, and numbers in others"
        entry.aside = self._aside(pattern)
        if attribute is None:
            self._add_marks(entry, found[0])
        self.result.entries.append(entry)

    def _add_marks(self, entry: Entry, dataset: h5py.Dataset) -> None:
        """What only a dataset has."""
        try:
            conventions.check_type(dataset)
            files.load_filters(dataset, self.path)
        except Unsuitable as error:
            entry.problem = f"it {error}"
        except DataError as error:
            self._remark(error)
        else:
            if h5py.check_ref_dtype(entry.dtype) and dataset.size and "#refs#" in self.file:  # MATLAB cells
                entry.size *= max(_mean_target_bytes(dataset) // entry.dtype.itemsize, 1)
        layouts = self._layouts_of(entry.pattern)
        entry.aside = entry.aside or conventions.why_aside(dataset)
        entry.axis, entry.dimensions = conventions.record_axis(dataset), conventions.dimensions(dataset)
        entry.is_column = bool(layouts or entry.dimensions)
        if any(layout.transposed and _is_under(rest, layout.transposed) for layout, rest in layouts):
            entry.axis = len(entry.shape) - 1
        if dataset.chunks:
            names = [
                name.decode(errors="replace").split()[:1] or [str(code)]
                for code, *_, name in files.filters_of(dataset)
            ]
            entry.storage = " ".join(["chunks " + "x".join(map(str, dataset.chunks)), *(n[0] for n in names)])
