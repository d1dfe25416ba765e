"""Which groups a wildcard path matches, and how fields that share it are joined."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import h5py

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError
from datapipe.sources.hdf5.access import lookup, names_in, stored
from datapipe.sources.syntax import FieldSpec, natural_key, split_at, unescape

Key = tuple[str, ...]
"""What each wildcard of a path stands for."""


class Matches(NamedTuple):
    keys: list[Key]  # one for each record, in natural order
    strangers: list[str]  # groups that match, but are evidently no records


@functools.lru_cache(maxsize=1024)
def _literals(pattern: str) -> tuple[str, ...]:
    """What stands around the wildcards."""
    return tuple(map(unescape, split_at(pattern, "*")))


def fill(pattern: str, key: Key) -> str:
    first, *rest = _literals(pattern)
    return first + "".join(text + literal for text, literal in zip(key, rest))


def stem(pattern: str) -> str:
    """The path up to the end of its last part with a wildcard."""
    parts = pattern.split("/")
    return "/".join(parts[: max(i for i, part in enumerate(parts) if len(split_at(part, "*")) > 1) + 1])


def expression_of(pattern: str) -> re.Pattern[str]:
    return re.compile("([^/]*)".join(map(re.escape, _literals(pattern))))


def _expand(file: h5py.File, path: str, pattern: str) -> list[Key]:
    found: list[tuple[str, Key]] = [("", ())]
    for part in pattern.split("/"):
        literals = _literals(part)
        if len(literals) == 1:
            found = [(f"{prefix}{literals[0]}/", key) for prefix, key in found]
            continue
        expression = expression_of(part)
        groups = [(prefix, key, lookup(file, path, prefix.rstrip("/"))) for prefix, key in found]
        names = [
            (prefix, key, name)
            for prefix, key, g in groups
            if isinstance(g, h5py.Group)
            for name in names_in(g)
        ]
        found = [
            (f"{p}{name}/", key + m.groups()) for p, key, name in names if (m := expression.fullmatch(name))
        ]
        if not found:
            example = did_you_mean("".join(literals), (name for _, _, name in names[:1000]))
            raise DataError(
                f"{path}: nothing matches /{pattern}.{example} `datapipe inspect` shows what it holds."
            )
    return [key for _, key in found]


def match(file: h5py.File, path: str, specs: Sequence[FieldSpec]) -> Matches:
    """A record is whatever any field's wildcards match; a field with fewer of them is shared by several."""
    most = max(spec.wildcards for spec in specs)
    stems = dict.fromkeys(stem(spec.path) for spec in specs if spec.wildcards == most)
    keys: set[Key] = set()
    for pattern in stems:
        # Beside `img_*_mask`, `img_*` does not mean the masks.
        narrower = [
            expression_of(o) for o in stems if o != pattern and expression_of(pattern).fullmatch(unescape(o))
        ]
        found = _expand(file, path, pattern)
        keys.update(
            key for key in found if not any(other.fullmatch(fill(pattern, key)) for other in narrower)
        )
    strangers = []
    # `*/signal` also matches a `metadata` beside `0`, `1`, `2`. Among numbered groups it is no bad record.
    if unnumbered := [key for key in keys if not any(letter.isdigit() for letter in key[-1])]:
        for key in unnumbered:
            name = fill(next(iter(stems)), key)
            node = lookup(file, path, name)
            odd = node is not None and (2 * len(unnumbered) < len(keys) or isinstance(node, h5py.Dataset))
            if odd and not any(_has(file, path, spec, key) for spec in specs if spec.wildcards == most):
                keys.remove(key)
                strangers.append(name)
    return Matches(sorted(keys, key=lambda key: [natural_key(text) for text in key]), sorted(strangers))


def _has(file: h5py.File, path: str, spec: FieldSpec, key: Key) -> bool:
    node = lookup(file, path, fill(spec.path, key))
    return node is not None and (spec.attribute is None or stored(unescape(spec.attribute)) in node.attrs)
