"""Which objects a wildcard path matches, and how they are joined with each other and with rows."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import h5py

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError
from datapipe.sources import split_words
from datapipe.sources.hdf5 import access
from datapipe.sources.hdf5.access import DEEPEST, lookup, names_in, stored
from datapipe.sources.hdf5.readable import load_filters
from datapipe.sources.syntax import (
    ANY_DEPTH,
    FieldSpec,
    Key,
    expression_of,
    fill,
    literals,
    natural_key,
    stem,
    unescape,
)
from datapipe.storage import is_remote

_MOST_REPEATED = 10_000
_MOST_NEIGHBOURS = 200


class Matches(NamedTuple):
    keys: list[Key]  # one for each record or block, in natural order
    strangers: list[str]  # objects that match, but are evidently no records
    stem: str  # the pattern that gives each key's group or dataset
    is_file_order: bool  # whether the file lists them in natural order too

    def name(self, number: int) -> str:
        return fill(self.stem, self.keys[number])

    def parted(self) -> tuple[str, str] | None:
        """A match that is named for training and one that is named as held out, if there are both."""
        key_of = {"/".join(key): key for key in self.keys}
        pair = split_words.parted(list(key_of))
        return pair and (fill(self.stem, key_of[pair[0]]), fill(self.stem, key_of[pair[1]]))


def match(file: h5py.File, path: str, specs: Sequence[FieldSpec]) -> Matches:
    """A record is whatever any field's wildcards match. A field with fewer of them is shared by several."""
    most = max(spec.wildcards for spec in specs)
    deciding = [spec for spec in specs if spec.wildcards == most]
    path_of_stem = {stem(spec.path): spec.path for spec in deciding}
    keys: dict[Key, None] = {}
    for pattern, whole_path in path_of_stem.items():
        # Beside `img_*_mask`, `img_*` does not mean the masks.
        narrower = [
            expression_of(other)
            for other in path_of_stem
            if other != pattern and expression_of(pattern).fullmatch(unescape(other))
        ]
        for key in _Walk(file, path).expand(whole_path):
            if not any(other.fullmatch(fill(pattern, key)) for other in narrower):
                keys[key] = None
    first_stem = stem(deciding[0].path)
    strangers = _strangers(file, path, deciding, set(keys))
    listed = [key for key in keys if key not in strangers]
    ordered = sorted(listed, key=lambda key: [natural_key(text) for text in key])
    return Matches(ordered, sorted(fill(first_stem, key) for key in strangers), first_stem, ordered == listed)


class _Walk:
    """Lists the groups of one file. Links can make a small file endless, so it limits what it meets again."""

    def __init__(self, file: h5py.File, path: str) -> None:
        self._file, self._path = file, path
        self._listed: set[object] = set()
        self._repeated = 0

    def expand(self, pattern: str) -> list[Key]:
        found: list[tuple[str, Key]] = [("", ())]
        parts = pattern.split("/")
        for number, part in enumerate(stem(pattern).split("/")):
            if len(literals(part)) == 1:
                found = [(f"{prefix}{unescape(part)}/", key) for prefix, key in found]
                continue
            expression, matched, seen = expression_of(part), [], []
            for prefix, key in found:
                if part == ANY_DEPTH:
                    names = self.descendants(prefix, parts[number + 1 :])
                    matched += [(f"{prefix}{name}/", (*key, name)) for name in names]
                    continue
                for name in self._children(prefix):
                    seen.append(name)
                    wildcards = expression.fullmatch(name)
                    if wildcards:
                        matched.append((f"{prefix}{name}/", key + wildcards.groups()))
            if not matched:
                hint = did_you_mean("".join(literals(part)), seen[:1000])
                raise DataError(
                    f"{self._path}: nothing matches /{stem(pattern)}.{hint} `datapipe inspect` shows what it holds."
                )
            found = matched
        return [key for _, key in found]

    def descendants(self, prefix: str, rest: Sequence[str] = ()) -> Iterator[str]:
        """What `**` stands for: each dataset if nothing follows, or else each topmost group that holds `rest`."""
        if prefix.count("/") > DEEPEST:
            raise DataError(
                f"{self._path}: /{prefix} lies more than {DEEPEST} groups deep, or leads in a circle. Narrow the "
                "wildcard."
            )
        for name in self._children(prefix):
            node = lookup(self._file, self._path, prefix + name)
            if not isinstance(node, h5py.Group):
                if not rest or node is None:
                    yield name
            elif rest and any(map(expression_of(rest[0]).fullmatch, names_in(node))):
                yield name
            else:
                below = [f"{name}/{inner}" for inner in self.descendants(f"{prefix}{name}/", rest)]
                yield from below or ([name] if rest else [])  # the latter is a record that lacks the field

    def _children(self, prefix: str) -> list[str]:
        group = lookup(self._file, self._path, prefix.rstrip("/"))
        if not isinstance(group, h5py.Group):
            return []
        names, place = list(names_in(group)), h5py.h5g.get_objinfo(group.id)
        if (place.fileno, place.objno) in self._listed:
            self._repeated += len(names)
        self._listed.add((place.fileno, place.objno))
        if self._repeated > _MOST_REPEATED:
            raise DataError(
                f"{self._path}: links lead to the same groups again and again, such as /{prefix.rstrip('/')}. The "
                f"limit is {_MOST_REPEATED:,} repeated members. Narrow the wildcard."
            )
        return names


def _strangers(file: h5py.File, path: str, specs: Sequence[FieldSpec], keys: set[Key]) -> set[Key]:
    """`*/signal` also matches a `metadata` beside `0`, `1`, `2`. Among numbered groups it is no bad record."""
    unnumbered = [key for key in keys if not any(letter.isdigit() for letter in key[-1])]
    are_few = 2 * len(unnumbered) < len(keys)
    strangers = set()
    for key in unnumbered:
        node = lookup(file, path, fill(stem(specs[0].path), key))
        stands_out = node is not None and (are_few or isinstance(node, h5py.Dataset))
        if stands_out and not any(_has(file, path, spec, key) for spec in specs):
            strangers.add(key)
    return strangers


def _has(file: h5py.File, path: str, spec: FieldSpec, key: Key) -> bool:
    node = lookup(file, path, fill(spec.path, key))
    return node is not None and (spec.attribute is None or stored(unescape(spec.attribute)) in node.attrs)


def pair_with_rows(
    file: h5py.File, path: str, rows: Sequence[FieldSpec], matches: Matches
) -> tuple[Matches, str]:
    """The matches in the order of the rows, and a notice that says how it was found.

    A list beside the rows that holds exactly the groups' names gives the order. Otherwise it is the natural one,
    if numbers or the file's own order speak for that.
    """
    names = [matches.name(number) for number in range(len(matches.keys))]
    spellings = [
        names,
        [f"/{name}" for name in names],
        [posixpath.basename(name) for name in names],
        ["/".join(key) for key in matches.keys],
    ]
    for place, listed in _lists_of_text(file, path, rows, len(names)):
        for spelled in spellings:
            key_of = dict(zip(spelled, matches.keys))
            if len(key_of) == len(listed) and key_of.keys() == set(listed):
                notice = f"Rows of {rows[0].place} are paired with groups by their names in {place}."
                return matches._replace(keys=[key_of[name] for name in listed]), notice
    if not matches.is_file_order and len({re.sub("[0-9]+", "0", name) for name in names}) > 1:
        raise DataError(
            f"{path}: nothing says which row of {rows[0].place} goes with which of /{matches.stem}: they are not "
            "numbered, and the file lists them in another order than their names have. Save their names as a "
            "list of text beside the rows."
        )
    return (
        matches,
        f"Rows of {rows[0].place} are paired with groups in natural order: {', '.join(names[:3])}, ...",
    )


def _lists_of_text(
    file: h5py.File, path: str, rows: Sequence[FieldSpec], count: int
) -> Iterator[tuple[str, list[str]]]:
    """The datasets of the row fields and their neighbours, and their columns, that hold `count` strings."""
    names = [unescape(spec.path) for spec in rows]
    for home in dict.fromkeys(map(posixpath.dirname, list(names))):
        neighbours = islice(access.names_in(access.find(file, path, home)), _MOST_NEIGHBOURS)
        names += [posixpath.join(home, name) for name in neighbours]
    for name in dict.fromkeys(names):
        if is_remote(path) and isinstance(
            file.get(access.stored(name or "."), getlink=True), h5py.ExternalLink
        ):
            continue
        dataset = access.lookup(file, path, name)
        if not isinstance(dataset, h5py.Dataset) or dataset.shape != (count,):
            continue
        if dataset.id.get_type().get_class() not in (h5py.h5t.STRING, h5py.h5t.COMPOUND):
            continue
        load_filters(dataset, path)
        for column in dataset.dtype.names or [None]:
            if h5py.check_string_dtype(dataset.dtype[column] if column else dataset.dtype):
                values = dataset[column] if column else dataset[()]
                yield f"/{name}", [value.decode(errors="surrogateescape") for value in values.tolist()]
