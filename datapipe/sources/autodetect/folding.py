"""Which siblings are taken for records, so that one wildcard stands for them."""

import enum
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import h5py

from datapipe.sources.autodetect import producers
from datapipe.sources.hdf5.access import names_in
from datapipe.sources.path_patterns import ANY_DEPTH, escape, natural_key

MANY = 32
_MOST_COLUMNS, _MOST_CLASSIFIED = 1000, 20_000
_NUMBER = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{16,}|[0-9]+")


class Fold(enum.Enum):
    EVIDENT = "numbered groups, many datasets, or numbered datasets of differing lengths"
    NUMBERED = "also any like datasets whose names differ only in their numbers"
    ALL = "any siblings that are alike"
    DEEP = "all datasets at any depth, if they are alike"


def fold(names: list[str], open_child: Callable[[str], Any], mode: Fold) -> dict[str, list[str]]:
    """A group's children by the pattern that stands for them."""
    families: dict[str, list[str]] = defaultdict(list)
    for name in names:
        families[_NUMBER.sub("\0", name)].append(name)
    any_names = len(families) > MANY or (mode is Fold.ALL and len(families) > 1)
    if mode is Fold.DEEP or any_names or (len(families) == 1 and len(names) > MANY):
        leaves = _like_leaves(names, open_child, any_names, mode)
        if leaves:
            return {ANY_DEPTH: leaves}
    if any_names and _are_records(_sample(names, open_child), len(names), True, mode):
        return {"*": names}
    parts = {}
    for members in sorted(families.values(), key=lambda members: natural_key(members[0])):
        is_fast5_read = _NUMBER.search(members[0]) and members[0].lower().startswith("read_")
        may_repeat = len(members) > 1 or is_fast5_read
        if may_repeat and _are_records(_sample(members, open_child), len(members), False, mode):
            parts[_pattern_of(members)] = members
        else:
            parts.update({escape(member): [member] for member in sorted(members, key=natural_key)})
    return parts


def _like_leaves(
    names: list[str], open_child: Callable[[str], Any], any_names: bool, mode: Fold
) -> list[str]:
    """A key with a slash makes a group. If that seems to have happened here, these are the datasets."""
    if mode is not Fold.DEEP and all(isinstance(node, h5py.Group) for node in _sample(names, open_child)):
        return []
    leaves: list[str] = []
    inner: list[str] = []
    queue = names[:_MOST_CLASSIFIED]
    for name in itertools.islice(queue, 2 * _MOST_CLASSIFIED):
        node = open_child(name)
        if isinstance(node, h5py.Group):
            queue += [f"{name}/{child}" for child in names_in(node)]
        elif node is not None:
            (inner if "/" in name else leaves).append(name)
    if not inner or (mode is not Fold.DEEP and 3 * len(inner) > len(leaves)):
        return []
    sample = _sample(leaves, open_child) + _sample(inner, open_child)
    return leaves + inner if _are_records(sample, len(names), any_names, mode) else []


def _sample(names: list[str], open_child: Callable[[str], Any]) -> list[Any]:
    return [node for node in map(open_child, names[:: max(len(names) // 8, 1)]) if node is not None]


def _are_records(nodes: list[Any], count: int, any_names: bool, mode: Fold) -> bool:
    """Of a sample of `count` siblings."""
    if nodes and all(isinstance(node, h5py.Group) for node in nodes):
        contents = [frozenset(_NUMBER.sub("\0", str(name)) for name in node or node.attrs) for node in nodes]
        shared = max(Counter(name for names in contents for name in names).values(), default=len(nodes))
        return 2 * shared > len(nodes) and (not any_names or len(set(contents)) <= 2)
    if not all(isinstance(node, h5py.Dataset) and node.shape is not None for node in nodes):
        return False
    if len({(node.id.get_type().get_class(), node.ndim) for node in nodes}) != 1:
        return False
    if len({producers.dimensions(node) for node in nodes} - {()}) == 1 and nodes[0].ndim:
        return False  # variables on the same axes
    if mode is not Fold.EVIDENT:
        return True
    if any_names:
        may_be_columns = nodes[0].ndim == 1 and len({node.shape for node in nodes}) == 1
        return count > _MOST_COLUMNS or not may_be_columns
    return count > (MANY if nodes[0].ndim == 1 else 7) or (
        count > 2 and len({n.shape[:1] for n in nodes}) > 1
    )


def _pattern_of(names: list[str]) -> str:
    """Of names that differ only in their numbers. One that all of several share stays as it is."""
    first, *literals = map(escape, _NUMBER.split(names[0]))
    numbers = zip(*map(_NUMBER.findall, names))
    fixed = (own[0] if len(own) > 1 and len(set(own)) == 1 else "*" for own in numbers)
    return first + "".join(number + literal for number, literal in zip(fixed, literals))
